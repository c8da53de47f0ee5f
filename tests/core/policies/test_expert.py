"""--expert: labels for every step, interventions, and training data with the expert's actions."""

import numpy as np
import pytest
from gymnasium import spaces

import rlrec
from tests.support import games, plain
from tests.support.envs import Goal, Steered, steer_left, walk

WIDE = spaces.Box(-2, 2, (2,), np.float32)
Wide = type("Wide", (Steered,), {"action_space": WIDE})


def advise(observation):
    return np.tanh(observation) / 2


def spoil(observation):
    action, observation[:] = np.cos(observation) / 3, 0
    return action


def is_far(observation):
    return observation[1] > 0.5


@pytest.fixture
def record(tmp_path):
    names = (tmp_path / f"{number}.h5" for number in range(99))
    return lambda env=Steered, episodes=30, **more: rlrec.collect(
        env, next(names), episodes=episodes, **more
    )


def labels(dataset):
    return dataset.column("extras/expert_actions")


@pytest.mark.parametrize("policy", ["random", spoil])
def test_the_expert_labels_each_observation_and_changes_no_episode(policy, record):
    alone = record(policy=policy, action_noise=0.1)
    watched = record(policy=policy, action_noise=0.1, expert=advise)
    assert watched.digest == alone.digest and not watched.column("extras/is_intervention").any()
    np.testing.assert_array_equal(labels(watched), advise(watched.column("observations")))
    assert record(policy=policy, action_noise=0.1, expert="random").digest == alone.digest


def test_a_random_expert_does_not_draw_what_a_random_policy_draws(record):
    dataset = record(expert="random")
    assert not (labels(dataset) == dataset.column("actions")).any()


@pytest.mark.parametrize(("share", "when"), [(0.3, None), (0, is_far), (0.3, is_far), (1, None)])
def test_the_expert_acts_in_its_share_of_the_steps_and_when_asked(share, when, record):
    options = {"expert": advise, "expert_share": share, "expert_when": when}
    dataset = record(episodes=300, policy=steer_left, **options)
    taken, actions = dataset.column("extras/is_intervention"), dataset.column("actions")
    asked = (dataset.column("observations")[:, 1] > 0.5) & bool(when)
    assert taken[asked].all() and taken[~asked].mean() == pytest.approx(share, abs=0.03)
    np.testing.assert_array_equal(actions[taken], labels(dataset)[taken])
    assert (actions[~taken] == steer_left(None)).all()
    plain.assert_matches_a_plain_loop(dataset.path, Steered())


def test_actions_of_two_dtypes_replay(record):
    options = {"expert": lambda observation: [float(observation[2]) / 7], "expert_share": 0.5}
    dataset = record("Pendulum-v1", 2, **options)
    assert rlrec.verify(dataset, replay=True)["problems"] == []


def test_only_the_policys_own_actions_have_its_log_probability(record):
    assert "log_probs" not in plain.read(record(expert=advise, expert_share=0.1).path)
    dataset = record(expert=advise, expert_when=is_far)
    taken = dataset.column("extras/is_intervention")
    np.testing.assert_array_equal(dataset.column("log_probs").mask, taken)


@pytest.mark.parametrize("is_object", [False, True])
def test_a_script_that_is_both_policy_and_expert_keeps_two_memories(is_object, record):
    class Count:
        def reset(self):
            self.calls = -1

        def act(self, observation):
            self.calls += 1
            return self.calls % 3

    script = Count() if is_object else Count
    for episode in record(walk(), policy=script, expert=script):
        wanted = [step % 3 for step in range(len(episode))]
        assert episode.actions.tolist() == episode.extras["expert_actions"].tolist() == wanted


def test_the_expert_has_its_own_options_frames_and_task(record):
    options = {"squashed": True, "action-chunk": 1}
    dataset = record(Wide, expert=lambda _: [[0.5, -1], [0, 0]], expert_options=options)
    assert (labels(dataset) == [1, -2]).all()

    def look(observation, pixels, task):
        return (int(pixels[0, 0, 0]) + len(task)) % 3

    dataset = record(Goal, expert=look, pixels=True, task="Go")
    wanted = (dataset.column("observations/pixels")[:, 0, 0, 0].astype(int) + 2) % 3
    np.testing.assert_array_equal(labels(dataset), wanted)


def test_labels_are_filtered_with_the_actions_and_a_replay_undoes_that(record, tmp_path):
    options = {"env": "Pendulum-v1", "episodes": 2, "expert": "heuristic"}
    raw, scaled = record(**options), record(**options, filters=["scale-actions"])
    np.testing.assert_allclose(labels(scaled), labels(raw) / 2, atol=1e-7)
    later = rlrec.transform(raw, tmp_path / "later.h5", filters=["scale-actions"])
    np.testing.assert_array_equal(labels(later), labels(scaled))
    np.testing.assert_allclose(labels(rlrec.replay(scaled, tmp_path / "r.h5")), labels(raw), 1e-6)


def test_labels_take_the_place_of_actions_beside_plain_demonstrations(record, tmp_path):
    shown, corrected = record(Wide, policy=advise), record(Wide, expert=advise, seed=1)
    inputs, options = [shown.path, corrected.path], {"expert_labels": True}
    rlrec.export(inputs, tmp_path / "a.npz", format="npz", filters=["scale-actions"], **options)
    arrays = np.load(tmp_path / "a.npz")
    assert len(arrays["actions"]) == shown.steps + corrected.steps
    np.testing.assert_allclose(arrays["actions"], advise(arrays["observations"]) / 2, atol=1e-7)

    relabelled = rlrec.transform(corrected, tmp_path / "b.h5", **options)
    np.testing.assert_array_equal(relabelled.column("actions"), labels(corrected))
    assert "log_probs" not in plain.read(relabelled.path)
    assert rlrec.verify(rlrec.concat([shown, relabelled], tmp_path / "c.h5"))["ok"]


def test_a_relabelled_dataset_does_not_claim_to_replay(record, tmp_path):
    dataset = record("CartPole-v1", expert="heuristic")
    relabelled = rlrec.transform(dataset, tmp_path / "a.h5", expert_labels=True)
    assert "holds an expert's actions" in rlrec.verify(relabelled, replay=True)["problems"][0]


def test_nested_actions_and_several_agents_are_labelled(record, tmp_path):
    nested = spaces.Dict(arm=spaces.Tuple([spaces.Discrete(3), WIDE]), grip=spaces.Discrete(2))
    for number, env in enumerate([walk(action_space=nested), games.shifts]):
        dataset = record(env, expert="random", expert_share=0.5)
        relabelled = rlrec.transform(dataset, tmp_path / f"r{number}.h5", expert_labels=True)
        before, after = plain.read(dataset.path), plain.read(relabelled.path)
        paths = [path for path in before if path.startswith("actions/")]
        for path in paths:
            np.testing.assert_array_equal(after[path], before[f"extras/expert_{path}"])
        assert any((after[path] != before[path]).any() for path in paths)


def test_several_experts_serve_every_source(record):
    options = {"sources": [{"task": "a"}, {"task": "b"}], "expert": [lambda _: 0, lambda _: 1]}
    dataset = record(walk(), **options)
    assert len({(each.task, each.extras["expert_actions"][0]) for each in dataset}) == 4


def test_labels_in_other_units_than_the_actions_are_refused(record, tmp_path):
    def halve(episode):
        return {"actions": episode.actions / 2}

    halved = rlrec.transform(record(expert=advise), tmp_path / "a.h5", map=halve)
    with pytest.raises(
        rlrec.RlrecError, match="changed the actions.*but not extras/expert_actions"
    ):
        rlrec.transform(halved, tmp_path / "b.h5", expert_labels=True)


def test_a_resume_with_an_edited_expert_is_refused(tmp_path):
    script, output = tmp_path / "teacher.py", tmp_path / "a.h5"
    options = {"expert": f"{script}:act", "resume": True}
    script.write_text("def act(observation):\n    return 0\n")
    rlrec.collect("CartPole-v1", output, episodes=2, **options)
    script.write_text("def act(observation):\n    return 1  # edited\n")
    with pytest.raises(rlrec.RlrecError, match="teacher.py|expert was"):
        rlrec.collect("CartPole-v1", output, episodes=4, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"expert_share": 0.5}, "need an --expert"),
        ({"expert": advise, "expert_share": 2}, "--expert-share is a probability"),
        ({"expert": advise, "expert_share": 1, "action_noise": 0.1}, "none is sent"),
        ({"expert": advise, "expert_options": {"squash": True}}, "Did you mean squashed"),
        ({"expert": "nobody"}, "Unknown policy 'nobody'(.|\n)*about --expert"),
        ({"expert": lambda _: [0, 0, 0]}, r"in --expert, .*shape \(3,\)"),
        ({"expert": lambda _: 1 / 0}, "in --expert, ZeroDivisionError"),
        ({"expert": advise, "expert_when": advise}, "--expert-when gave .* not True or False"),
    ],
)
def test_what_has_no_meaning_is_refused(options, message, record):
    with pytest.raises(rlrec.RlrecError, match=message):
        record(**options)


def test_labels_that_are_not_there_are_refused(record, tmp_path):
    with pytest.raises(rlrec.RlrecError, match="no extras/expert_actions.*Record with --expert"):
        rlrec.export(record(), tmp_path / "a.npz", format="npz", expert_labels=True)


@pytest.mark.parametrize(("label", "problem"), [(np.nan, "is NaN"), (5.0, "outside its space")])
def test_labels_are_checked_as_actions_are(label, problem, tmp_path):
    options = {"episodes": 1, "max_episode_steps": 3, "expert": lambda _: [label]}
    with pytest.warns(rlrec.RlrecWarning, match=f"extras/expert_actions.*{problem}"):
        dataset = rlrec.collect("Pendulum-v1", tmp_path / "a.h5", **options)
    assert not rlrec.verify(dataset)["ok"]
    with pytest.raises(rlrec.RlrecError, match=problem):
        rlrec.collect("Pendulum-v1", tmp_path / "b.h5", strict=True, **options)


def test_the_experts_options_are_written_and_blamed_as_its_own(tmp_path):
    options = {"env": "CartPole-v1", "episodes": 1, "expert": ["random", "heuristic"]}
    rlrec.collect(output=tmp_path / "a.h5", expert_options={"weights": "1,3"}, **options)
    with pytest.raises(rlrec.UsageError, match="For the expert.*--squashed"):
        rlrec.collect(output=tmp_path / "b.h5", expert_options={"squashed": "no"}, **options)
    clashing = rlrec.Decision(0, extras={"expert_actions": 1})
    with pytest.raises(rlrec.RlrecError, match="which --expert fills"):
        rlrec.collect(output=tmp_path / "b.h5", policy=lambda _: clashing, **options)
