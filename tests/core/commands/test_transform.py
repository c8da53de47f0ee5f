"""`transform`, against the same changes made to arrays that plain h5py read."""

import hashlib
import os
import warnings

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import rlrec
from rlrec.commands.transform import mapping
from rlrec.datasets import view
from tests.core.commands.helpers import arrays, assert_same, by_episode
from tests.support.envs import Chatty, Steered, walk
from tests.support.shell import run, run_json

RELABEL = """
import rlrec

def relabel(episode, bonus=1.0):
    if len(episode) < 15:
        return None
    rewards = bonus - abs(episode.observations[:, 2])
    to_go = rewards[::-1].cumsum()[::-1]
    return {"rewards": rewards, "extras/to_go": to_go, "task": f"last {len(episode)} steps"}
"""


@pytest.fixture(scope="module")
def pole(tmp_path_factory):
    return rlrec.collect("CartPole-v1", tmp_path_factory.mktemp("pole") / "a.h5", episodes=40)


@pytest.fixture(params=[None, 7], ids=["whole", "in pieces"])
def blocks(request, monkeypatch):
    if request.param:
        monkeypatch.setattr(view, "MAX_BLOCK_ROWS", request.param)
        monkeypatch.setattr(mapping, "BLOCK_BYTES", 0)


@pytest.mark.parametrize("workers", [1, 2])
def test_relabelled_rewards_at_the_shell(pole, workers, tmp_path):
    (tmp_path / "fix.py").write_text(RELABEL)
    words = ["--map", "fix.py:relabel(bonus=2)", "--workers", workers, "--meta", "by=me"]
    summary = run_json("transform", pole.path, "-o", "b.h5", *words, cwd=tmp_path)
    before, after = arrays(pole.path), arrays(tmp_path / "b.h5")
    kept = before["episodes/lengths"] >= 15
    rows = kept.repeat(before["episodes/lengths"])
    expected = {p: v[kept if p.startswith("episodes/") else rows] for p, v in before.items()}
    expected["rewards"] = (2 - abs(expected["observations"][:, 2])).astype(float)
    rewards = by_episode(expected, "rewards")
    np.testing.assert_allclose(after.pop("episodes/returns"), list(map(np.sum, rewards)))
    to_go = [each[t:].sum() for each in rewards for t in range(len(each))]
    np.testing.assert_allclose(after.pop("extras/to_go"), to_go, rtol=1e-5)
    assert after.pop("episodes/tasks").tolist() == [f"last {len(r)} steps" for r in rewards]
    del expected["episodes/returns"]
    assert_same(after, expected)
    assert 0 < kept.sum() < 40 and summary["meta"] == {"by": "me"}
    entry = summary["history"][-1]
    assert entry["options"]["map"] == "fix.py:relabel(bonus=2)"
    script = (tmp_path / "fix.py").read_bytes()
    assert entry["script_hash"] == "sha256:" + hashlib.sha256(script).hexdigest()
    report = rlrec.verify(tmp_path / "b.h5", replay=True)
    assert report["ok"] and report["replay"]["episodes"] == kept.sum()
    assert report["warnings"] == ["A transform changed rewards, so the replay cannot check it."]


def test_returning_what_is_there_changes_nothing(motley, blocks, tmp_path):
    def same(episode):
        names = ("observations", "final_observation", "actions", "rewards", "infos", "extras")
        return {name: getattr(episode, name) for name in (*names, "log_probs", "values", "task")}

    for function in (same, lambda episode: {}):
        made = rlrec.transform(motley, tmp_path / "b.h5", map=function, overwrite=True)
        assert_same(arrays(made.path), arrays(motley))
        assert made.manifest["spaces"] == rlrec.open(motley).manifest["spaces"]


def embed(observations):
    return np.float16(observations["image"].mean(axis=(-3, -2)))


def all_observations(episode):
    return {
        key: np.concatenate([rows, episode.final_observation[key][None]])
        for key, rows in episode.observations.items()
    }


@pytest.mark.parametrize(
    "function",
    [
        lambda e: {"observations/code": embed(all_observations(e)), "observations/image": None},
        lambda e: {
            "observations": {"walk": e.observations["walk"], "code": embed(e.observations)},
            "final_observation": {
                "walk": e.final_observation["walk"], "code": embed(e.final_observation)
            },
        },
    ],
)  # fmt: skip
def test_an_embedding_takes_the_place_of_an_image(function, blocks, tmp_path):
    before = rlrec.collect(Chatty, tmp_path / "a.h5", episodes=9)
    after = rlrec.transform(before, tmp_path / "b.zarr", map=function)
    code = spaces.Box(-np.inf, np.inf, (3,), np.float16)
    assert after.observation_space == spaces.Dict(walk=Chatty.observation_space["walk"], code=code)
    for old, new in zip(before, after, strict=True):
        np.testing.assert_equal(new.observations["code"], embed(old.observations))
        np.testing.assert_equal(new.next_observations["code"], embed(old.next_observations))
        np.testing.assert_equal(new.next_observations["walk"], old.next_observations["walk"])
    assert rlrec.verify(after)["ok"]


def test_without_a_final_observation_none_is_made_up(pole, tmp_path):
    def narrowed(episode):
        return {"observations": episode.observations[:, :2], "final_observation": None}

    made = rlrec.transform(pole, tmp_path / "b.h5", map=narrowed)
    assert made.observation_space.shape == (2,) and made[0].final_observation is None
    assert rlrec.verify(made, replay=True)["ok"]
    with pytest.warns(rlrec.RlrecWarning, match="A transform changed observations"):
        made.make_env()


@pytest.mark.parametrize(("factor", "high"), [(0.5, 1), (3, np.inf)])
def test_a_space_stays_while_the_values_fit_it(factor, high, tmp_path):
    before = rlrec.collect(Steered, tmp_path / "a.h5", episodes=5)
    after = rlrec.transform(
        before, tmp_path / "b.h5", map=lambda e: {"actions": e.actions * np.float32(factor)}
    )
    assert after.action_space == spaces.Box(-high, high, (2,), np.float32)
    assert "changed the actions" in rlrec.verify(after, replay=True, trust_code=True)["problems"][0]


def test_a_replay_still_checks_the_other_columns(pole, tmp_path):
    made = rlrec.transform(pole, tmp_path / "b.h5", map=lambda e: {"rewards": -e.rewards})
    again = rlrec.replay(made, tmp_path / "c.h5", drop_transforms=True)
    assert again.digest == pole.digest and "transformed" not in again.manifest["sources"][0]
    spec = gymnasium.registry["CartPole-v1"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(spec, "max_episode_steps", 3)
        assert "truncateds" in rlrec.verify(made, replay=True)["problems"][0]


def test_columns_of_some_episodes_are_masked_and_none_removes(tmp_path):
    def function(episode):
        notes = [{"at": t, "word": "x" * t} for t in range(len(episode))]
        own = {"extras": {"note": notes}} if episode.index % 2 else {}
        return own | {"infos/name": None, "infos": {"twice": 2 * episode.infos["t"]}}

    before = rlrec.collect(Chatty, tmp_path / "a.h5", episodes=6)
    after = rlrec.transform(before, tmp_path / "b.h5", map=function)
    assert after.digest == before.digest and after[0].infos.keys() == {"t", "odd", "twice"}
    assert after[0].extras["note"]["at"].mask.all()
    assert after[1].extras["note"]["word"].tolist() == ["x" * t for t in range(len(after[1]))]


def test_a_function_that_draws_and_reuses_a_buffer_gives_one_digest(pole, tmp_path):
    buffer = np.zeros(500)

    def noisy(episode):
        buffer[:] = np.random.normal(size=500)
        return {"rewards": buffer[: len(episode)]}

    state = np.random.get_state()[1].copy()
    first, second = (
        rlrec.transform(pole, tmp_path / f"{n}.h5", map=noisy, workers=n) for n in (1, 2)
    )
    assert first.digest == second.digest and len(set(first.column("rewards"))) == first.steps
    assert (np.random.get_state()[1] == state).all()


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda e: {"rewards": e.rewards[: -(e.index == 3) or None]},
         r"Episode 3: .* gave \d+ rows for rewards, and the episode has \d+ steps"),
        (lambda e: {"extras/a": 1.5}, "the single value 1.5 for extras/a"),
        (lambda e: {"observations": e.observations[2:]}, "rows for observations"),
        (lambda e: {"reward": e.rewards}, "Did you mean rewards"),
        (lambda e: {"terminateds": e.terminateds}, "The keys are"),
        (lambda e: e.rewards, "Return a dict"),
        (lambda e: None, "None for every episode"),
        (lambda e: 1 / 0, "Episode 0: .* raised ZeroDivisionError"),
        (lambda e: {"rewards": None}, "which every dataset needs"),
        (lambda e: {"observations": {}}, "left no observations"),
        (lambda e: {"rewards": ["a"] * len(e)}, "a number for each step"),
        (lambda e: {"task": ["a"] * len(e)}, "one printable text"),
        (lambda e: {"infos": e.rewards}, "infos/NAME"),
        (lambda e: {"observations/a": np.ones(len(e) + 1)}, "observations is one column"),
        (lambda e: {"final_observation": e.final_observation}, "Return both"),
        (lambda e: {"observations": e.observations, "final_observation": 1}, "of shape"),
        (lambda e: {"actions": e.actions[:, None]} if e.index == 5 else {},
         r"Episode 5: .* left actions of shape \(1,\), and in episode 0"),
    ],
)  # fmt: skip
def test_a_bad_result_is_named_and_nothing_is_written(function, message, pole, tmp_path):
    with pytest.raises(rlrec.RlrecError, match=message):
        rlrec.transform(pole, tmp_path / "b.h5", map=function)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda e: {"rewards": e.rewards[1:]} if e.index > 20 else {}, "Episode 21: .* rewards"),
        (lambda e: os.kill(os.getpid(), 9), "A worker was ended (by SIGKILL|with status 9)"),
        ("nowhere.py:f", "There is no file nowhere.py"),
    ],
)
def test_what_goes_wrong_in_a_worker_comes_back(function, message, pole, tmp_path):
    with pytest.raises(rlrec.RlrecError, match=message):
        rlrec.transform(pole, tmp_path / "b.h5", map=function, workers=2)
    assert not list(tmp_path.iterdir())


def test_a_workers_warning_comes_once(pole, tmp_path):
    with pytest.warns(rlrec.RlrecWarning, match="careful") as caught:
        rlrec.transform(
            pole,
            tmp_path / "b.h5",
            map=lambda e: warnings.warn("careful", stacklevel=1) or {},
            workers=2,
        )
    assert len(caught) == 1


def test_notes_alone_leave_the_digest_and_the_run(tmp_path):
    options = {"episodes": 4, "meta": {"a": 1, "b": 2}, "compression": "none"}
    before = rlrec.collect("CartPole-v1", tmp_path / "a.h5", **options)
    run("transform", before.path, "-o", tmp_path / "b.h5", "--meta", "a=none", "--meta", "c=[3]")
    after = rlrec.open(tmp_path / "b.h5")
    assert after.meta == {"b": 2, "c": [3]}
    changed = {key for key, value in after.manifest.items() if value != before.manifest[key]}
    assert changed == {"meta", "checksum"}
    assert "Say what to change" in run("transform", before.path, "-o", "c.h5", status=2).stderr


def test_normalize_uses_the_datasets_statistics_and_so_does_its_environment(pole, tmp_path):
    made = rlrec.transform(pole, tmp_path / "b.h5", filters=["normalize"])
    raw = arrays(pole.path)
    mean, std = (f(raw["observations"].astype(float), axis=0) for f in (np.mean, np.std))
    for path in ("observations", "episodes/final_observations"):
        np.testing.assert_allclose(made.column(path), (raw[path] - mean) / std, 1e-6, 1e-7)
    env, episode = made.make_env(), made[3]
    np.testing.assert_equal(env.reset(seed=episode.seed)[0], episode.observations[0])
    np.testing.assert_equal(env.step(episode.actions[0])[0], episode.observations[1])
    assert rlrec.verify(made, replay=True)["ok"]

    # The same statistics serve for other data.
    filters = made.manifest["sources"][0]["recipe"]["filters"]
    again = rlrec.collect("CartPole-v1", tmp_path / "c.h5", episodes=40, filters=filters)
    assert again.digest == made.digest
    assert "mean=[...],std=[...]" in run("inspect", made.path).stdout


def test_normalize_sees_what_the_filters_before_it_gave(tmp_path):
    space = spaces.Dict(
        {"a, [=/": spaces.Box(-9, 99, (2,), float), "b": spaces.Box(0, 9, (), np.uint8)}
    )
    env = walk(
        observation_space=space,
        observe=lambda self: {"a, [=/": np.array([self.t, 5.0]), "b": np.uint8(self.t % 3)},
    )
    before = rlrec.collect(env, tmp_path / "a.h5", episodes=9)
    alone = rlrec.select(before, tmp_path / "b.h5", filters=["normalize"]).column("observations")
    np.testing.assert_allclose(alone["a, [=/"].std(axis=0), [1, 0])
    np.testing.assert_allclose(alone["a, [=/"].mean(axis=0), 0, atol=1e-9)
    np.testing.assert_equal(alone["b"], before.column("observations/b"))
    flat = rlrec.select(before, tmp_path / "c.h5", filters=["flatten", "normalize"])
    np.testing.assert_allclose(flat.column("observations").std(axis=0), [1, 0, 1], 1e-6)
    with pytest.raises(rlrec.UsageError, match="Apply it afterwards"):
        rlrec.collect(env, tmp_path / "d.h5", episodes=1, filters=["normalize"])


def test_a_filter_on_transformed_values_stays_out_of_the_recipe(pole, tmp_path):
    def function(episode):
        return {
            "observations": episode.observations[:, :2],
            "final_observation": episode.final_observation[:2],
        }

    filters = ["normalize", "scale-rewards:2"]
    made = rlrec.transform(pole, tmp_path / "b.h5", map=function, filters=filters)
    (source,) = made.manifest["sources"]
    assert len(source["recipe"]["filters"]) == 1 and "mean=" in source["later_filters"][0]
    assert rlrec.verify(made, replay=True)["ok"]


def test_a_fraction_and_its_inverse_split_a_dataset(pole, tmp_path):
    for name, more in (("test.h5", []), ("train.h5", ["--invert"])):
        run("select", pole.path, "-o", tmp_path / name, "--sample", "0.1", *more)
    test, train = (rlrec.open(tmp_path / name).seeds.tolist() for name in ("test.h5", "train.h5"))
    assert len(test) == 4 and sorted(test + train) == sorted(pole.seeds)
    assert len(rlrec.select(pole, tmp_path / "one.h5", sample=1)) == 1
    with pytest.raises(rlrec.UsageError, match="a fraction such as"):
        rlrec.select(pole, tmp_path / "b.h5", sample=2.5)
