"""--start-from: episodes that begin in the middle of stored ones."""

import os

import gymnasium
import numpy as np
import pytest
from click.testing import CliRunner

import rlrec
from rlrec.cli.main import cli
from tests.support import envs, games, plain, simulators

POINT = f"{simulators.__file__}:Point"


@pytest.fixture
def record(tmp_path):
    names = (tmp_path / f"{number}.h5" for number in range(99))
    return lambda env=None, episodes=6, **more: rlrec.collect(
        env, next(names), episodes=episodes, **more
    )


def replays(dataset, **options):
    found = rlrec.verify(dataset, replay=True, trust_code=True, **options)
    assert found["problems"] == []
    return found["replay"]["episodes"] == len(dataset)


def assert_branches(new, old):
    for episode in new:
        index, step = episode.branch
        np.testing.assert_equal(episode[0].observation, old[index][step].observation)


def test_episodes_are_taken_in_turn_and_short_ones_are_counted(record):
    old = record("CartPole-v1", 10)
    step = int(np.median(old.lengths))
    long = np.flatnonzero(old.lengths > step).tolist()
    new = record(start_from=old, start_step=step, episodes=2 * len(long))
    assert [each.branch for each in new] == [(index, step) for index in long * 2]
    assert_branches(new, old)
    shown = CliRunner().invoke(cli, ["inspect", new.path]).output
    assert f"from {len(long)} stored episodes; {10 - len(long)} more were skipped" in shown


def test_a_plain_loop_gives_the_same_steps(record):
    old = record("Pendulum-v1", 2, env_args={"g": 5}, reset_options={"y_init": 0.2})
    new, env = (
        record(start_from=old, start_step=-20, episodes=3),
        gymnasium.make("Pendulum-v1", g=5),
    )
    assert new.lengths.tolist() == [200] * 3  # the time limit starts afresh
    for episode in new:
        stored = old[episode.index % 2]
        env.unwrapped.reset(seed=stored.seed, options={"y_init": 0.2})
        seen = [env.unwrapped.step(each)[0] for each in (*stored.actions[:180], *episode.actions)]
        np.testing.assert_array_equal(episode.observations, seen[179:-1])


@pytest.mark.slow
def test_random_steps_and_a_function_of_the_episode(record):
    old = record("CartPole-v1", 2)
    new = record(start_from=old, start_step="random", episodes=400)
    assert {each.branch[1] for each in new if not each.branch[0]} == set(range(len(old[0])))
    assert_branches(new, old)
    new = record(start_from=old, start_step=lambda episode: -3 if episode.index else None)
    assert {each.branch for each in new} == {(1, len(old[1]) - 3)}


def test_the_new_dataset_replays_and_branches_without_the_old_one(record, tmp_path):
    old = record("Pendulum-v1", 2, max_episode_steps=30, filters=["scale-actions"], policy=turn)
    new = record(start_from=old, start_step=20)
    os.remove(old.path)
    newer = record(start_from=new, start_step=25)
    assert_branches(newer, new)
    os.remove(new.path)
    assert newer.lengths.tolist() == [30] * 6 and replays(newer)
    plain.assert_same_arrays(rlrec.replay(newer, tmp_path / "again.h5").path, newer.path)
    first, _ = newer.make_env().reset(seed=newer[3].seed, options=newer[3].reset_options)
    np.testing.assert_array_equal(first, newer[3][0].observation)


def turn(observation):
    return np.float32([1 if observation[2] > 0 else -1])


def test_actions_are_taken_in_the_dtype_that_they_had(record):
    old = record("Pendulum-v1", 2, policy=lambda observation: observation[:1].astype(float))
    assert old.column("actions").dtype == np.float32
    assert_branches(record(start_from=old, start_step=150), old)


def test_each_episode_brings_its_environment_task_and_reset_options(record):
    def start(number):
        return {"start": number / 100}

    sources = [
        {"env_args": {"push": 0.1}, "task": "gently", "episodes": 2},
        {"env_args": {"push": 0.2}, "task": "firmly", "episodes": 4},
    ]
    old = record(POINT, None, sources=sources, reset_options_from=start)
    with pytest.raises(rlrec.RlrecError, match="--trust-code"):
        record(start_from=old, start_step=2)
    for env in ({"trust_code": True}, {"env": POINT}):
        new = record(start_from=old, start_step=2, **env)
        assert sorted(each.branch[0] for each in new) == list(range(6))
        assert [each.task for each in new] == [old[each.branch[0]].task for each in new]
        assert_branches(new, old)
    assert replays(new)


def test_the_recipe_of_the_first_run_serves_where_a_task_has_no_failure(record, tmp_path):
    sources = [{"task": name, "env_args": {"push": 0.1 * len(name)}} for name in ("a", "bb", "ccc")]
    old = record(POINT, 9, sources=sources)
    some = rlrec.select(old, tmp_path / "some.h5", where=lambda episode: episode.task != "bb")
    new = record(POINT, sources=sources, start_from=some, start_step=-1)
    assert sorted(each.task for each in new) == ["a"] * 3 + ["ccc"] * 3
    assert_branches(new, some)


@pytest.mark.parametrize(
    "options",
    [
        {"env": envs.GlobalDraws},
        {"env": envs.Walk, "policy": envs.noisy_script},
        {"env": envs.Goal, "pixels": True, "filters": ["resize:2"]},
        {"env": games.shifts},
    ],
)
def test_other_kinds_of_episode(options, record):
    old = record(**options)
    new = record(**options, start_from=old, start_step=-1, episodes=12)
    assert_branches(new, old)
    assert replays(new) or "policy" in options


def test_a_script_that_draws_from_numpy_acts_anew_in_each_branch(record):
    old = record("CartPole-v1", 1)
    new = record(start_from=old, start_step=2, policy=lambda _: np.random.randint(2))
    assert len({each.actions.tobytes() for each in new}) == 6 and replays(new)


def test_the_environment_is_built_as_it_was_and_checked_through_its_filters(record, tmp_path):
    options = {"env": envs.GlobalDraws, "filters": ["stack:2"]}
    old = record(**options, seed=3)
    new = record(**options, start_from=old, start_step=0, seed=4)
    assert_branches(new, old)
    assert replays(new)
    built_with = [each.make_env(trust_code=True).unwrapped.built_with for each in (old, new)]
    assert built_with[0] == built_with[1]
    joined = rlrec.concat([old, record(**options, seed=5)], tmp_path / "joined.h5")
    with pytest.raises(rlrec.RlrecError, match="episode 6 of .* At step 0, observations"):
        record(**options, start_from=joined, episodes=12)


def test_a_function_that_draws_its_step_repeats(record):
    options = {"start_from": record("CartPole-v1"), "start_step": lambda _: np.random.randint(9)}
    assert record(**options).digest == record(**options).digest


def test_each_policy_of_a_mixture_gets_every_start(record):
    new = record(start_from=record("CartPole-v1", 4), policy=["random", "heuristic"], episodes=8)
    assert len({(each.source, each.branch[0]) for each in new}) == 8


def test_only_branches_with_the_same_lead_in_are_pairs(record):
    first, second = (record("Pendulum-v1", policy=each) for each in ("random", "heuristic"))
    one, again, other = (
        record(start_from=each, start_step=9, seed=seed)
        for seed, each in enumerate([first, first, second])
    )
    assert [d["paired"] for d in rlrec.inspect(one, again, other)["differences"]] == [True, False]


def test_several_time_limits_of_one_environment_are_refused(record):
    old = record("Pendulum-v1", sources=[{"max_episode_steps": each} for each in (5, 9)])
    with pytest.raises(rlrec.UsageError, match="several time limits"):
        record(start_from=old)
    assert set(record(start_from=old, max_episode_steps=7).lengths) == {7}


def test_starts_that_come_round_again_with_nothing_random_are_reported(record):
    old = record("CartPole-v1", 4)
    with pytest.warns(rlrec.RlrecWarning, match="2 episodes came out as an earlier one did"):
        record(start_from=old, start_step=2, policy="heuristic")


@pytest.mark.slow
def test_a_search_with_workers_shards_and_a_resume(record, tmp_path):
    old = record(POINT, 12, env_args={"push": 0.1})
    options = {"env": POINT, "start_from": old.path, "start_step": "random", "episodes": 20}
    batched = {"policy": f"{simulators.__file__}:sampling", "num_envs": 3}
    whole = record(**options, **batched)
    assert record(**options, **batched, workers=2).digest == whole.digest
    assert (
        rlrec.collect(output=tmp_path / "s", shards=2, **options, **batched).digest == whole.digest
    )
    found, part = record(**options, success=True), record(**options | {"episodes": 5}, success=True)
    resumed = rlrec.collect(output=part.path, resume=True, success=True, workers=2, **options)
    assert resumed.digest == found.digest and replays(resumed)
    (recipe := tmp_path / "recipe.toml").write_text(rlrec.recipe_of(found))
    assert (
        rlrec.collect(output=tmp_path / "r.h5", **rlrec.read_recipe(recipe)).digest == found.digest
    )


def test_a_resume_from_another_dataset_is_refused(record):
    new = record(start_from=record("CartPole-v1"), start_step=3)
    options = {"start_from": record("CartPole-v1", seed=1), "start_step": 3, "resume": True}
    with pytest.raises(rlrec.RlrecError, match="digest of start_from"):
        rlrec.collect(None, new.path, episodes=9, **options)


def test_branches_pass_through_the_other_commands(record, tmp_path):
    old = record("CartPole-v1")
    new = record(start_from=old, start_step=3, seed=1)
    joined = rlrec.concat([old, new], tmp_path / "joined.zarr")
    assert [each.branch for each in joined] == [None] * 6 + [(index, 3) for index in range(6)]
    assert replays(joined)
    rlrec.pad(joined, tmp_path / "padded.npz")
    rlrec.export(joined, tmp_path / "flat.npz", format="npz")
    assert len(np.load(tmp_path / "flat.npz")["actions"]) == joined.steps
    assert not rlrec.inspect(old, new)["differences"][0]["paired"]


def test_an_environment_that_does_not_repeat_is_refused(record):
    options = {"env": envs.Walk, "env_args": {"length": 5}, "wrappers": [envs.with_unseeded_bonus]}
    with pytest.warns(rlrec.RlrecWarning, match="cannot be repeated"):
        old = record(**options)
    with pytest.raises(rlrec.RlrecError, match="episode 0 of .* cannot be reached. At step 0, rew"):
        record(**options, start_from=old, start_step=2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"start_step": 999}, "skips every episode"),
        ({"start_step": "middle"}, "takes a whole number, random or file.py:name"),
        ({"start_step": lambda episode: 0.5}, "gave 0.5. Return a whole number"),
        ({"env": "Acrobot-v1"}, 'env was "CartPole-v1" and is now "Acrobot-v1"'),
        ({"env_args": {"sutton_barto_reward": True}}, "env_args was not set"),
        ({"vector": True}, "batched simulator steps many together"),
        ({"reset_options_from": dict}, "Drop --reset-options-from"),
        ({"start_from": None, "env": "CartPole-v1", "start_step": 3}, "Add --start-from"),
    ],
)
def test_what_has_no_meaning_is_refused(options, message, record):
    with pytest.raises(rlrec.RlrecError, match=message):
        record(**{"start_from": record("CartPole-v1")} | options)


def test_a_batched_recording_and_the_output_itself_are_no_start(record):
    with pytest.raises(rlrec.UsageError, match="a batched simulator recorded it"):
        record(start_from=record("CartPole-v1", vector=True))
    old = record("CartPole-v1")
    with pytest.raises(rlrec.UsageError, match="takes a stored dataset"):
        record(start_from=old[2:])
    with pytest.raises(rlrec.UsageError, match="is also an input"):
        rlrec.collect(None, old.path, episodes=1, start_from=old, overwrite=True)


def test_branches_of_one_reset_count_as_one_in_intervals_and_in_the_gate(record):
    old = record("Pendulum-v1", 2, max_episode_steps=20)
    left, right = (
        record(
            start_from=old, policy=lambda _, torque=torque: [torque], action_noise=0.01, episodes=40
        )
        for torque in (-1.0, 1.0)
    )
    means = [left.returns[left.seeds == seed].mean() for seed in old.seeds]
    low, high = rlrec.inspect(left)["return_interval"]
    assert high - low == pytest.approx(12.706 * abs(means[0] - means[1]), rel=1e-3)  # Student's
    report = rlrec.verify(left, baseline=right)
    gap = report["baseline"]["returns"]
    assert (gap["episodes"], gap["resets"]) == (40, 2) and gap["interval"][0] < 0 < gap["interval"][
        1
    ]
    assert "too few" in report["problems"][0]


def test_the_gate_fails_a_policy_that_crashes_and_a_baseline_of_another_environment(record):
    def fragile(observation):
        assert observation[0] < 0.03
        return 0

    old = record("CartPole-v1", 20, policy=lambda _: 0)
    with pytest.warns(rlrec.RlrecWarning, match="Skipped"):
        new = record("CartPole-v1", 20, policy=fragile, max_failures=50)
    assert "raised an error" in rlrec.verify(new, baseline=old)["problems"][0]
    assert rlrec.verify(new, baseline=new)["ok"]
    other = record("Pendulum-v1", 9, max_episode_steps=5, expert="heuristic", expert_share=1)
    report = rlrec.verify(old, baseline=other)
    assert "Check --baseline" in report["problems"][0]
    assert ["expert took over" in report["warnings"][0], "steps" in report["warnings"][1]] == [1, 1]


def test_a_named_environment_gets_the_stored_time_limit(record):
    old = record("Pendulum-v1", 2, max_episode_steps=7)
    assert set(record("Pendulum-v1", start_from=old, start_step=3).lengths) == {7}


def test_an_export_without_the_lead_ins_has_no_seeds_for_them(record, tmp_path):
    old = record("Pendulum-v1", 3, max_episode_steps=7)
    both = [old, record(start_from=old, start_step=3, episodes=3)]
    for name, file, kept in (("robomimic", "a.hdf5", 3), ("npz", "a.npz", 6)):
        rlrec.export(both, tmp_path / file, format=name, raw_actions=name != "npz")
        back = rlrec.import_dataset(tmp_path / file, tmp_path / f"{name}.h5")
        assert np.ma.count(back.seeds) == kept
