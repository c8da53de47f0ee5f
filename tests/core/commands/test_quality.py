"""The quality scores find the bad episodes that were planted among good ones."""

import numpy as np
import pytest

import rlrec
from rlrec.datasets import view
from tests.core.commands.helpers import PLANES
from tests.support.shell import run, run_json

IDLE, JERKY, SATURATED, LONG, FAILED, COPY = PLANTED = 5, 12, 23, 31, 44, 57
ORIGINAL = 8


def demonstration(rng, length):
    """Returns the target angles of an arm that goes smoothly through four random poses."""
    poses, along = rng.uniform(-60, 60, (4, 6)), np.linspace(0, 3, length, endpoint=False)
    blend = (1 - np.cos(np.pi * (along % 1)))[:, None] / 2
    return poses[along.astype(int)] * (1 - blend) + poses[along.astype(int) + 1] * blend


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    rng, folder = np.random.default_rng(0), tmp_path_factory.mktemp("planted")
    targets = [demonstration(rng, int(rng.integers(90, 130))) for _ in range(60)]
    targets[IDLE][20:] = targets[IDLE][20]
    targets[JERKY] += rng.normal(0, 1, targets[JERKY].shape)
    targets[SATURATED] = (targets[SATURATED] * 3).clip(-65, 65)
    targets[LONG] = demonstration(rng, 300)
    targets[COPY] = targets[ORIGINAL][:-1]
    ends, actions = np.cumsum(list(map(len, targets))), np.concatenate(targets)
    actions += rng.normal(0, 0.03, actions.shape)
    rewards, terminals = np.zeros(len(actions)), np.isin(np.arange(len(actions)), ends - 1)
    rewards[ends - 1] = rng.normal(10, 1, 60) * (np.arange(60) != FAILED)
    observations = actions + rng.normal(0, 0.05, actions.shape)
    arrays = {"observations": observations, "actions": actions, "rewards": rewards}
    np.savez(folder / "arm.npz", **arrays, terminals=terminals, timeouts=terminals & False)
    return rlrec.import_dataset(folder / "arm.npz", folder / "arm.h5")


@pytest.mark.parametrize("rows", [view.MAX_BLOCK_ROWS, 50])
def test_each_score_ranks_its_planted_episode_first(planted, rows, monkeypatch):
    monkeypatch.setattr(view, "MAX_BLOCK_ROWS", rows)
    scores = rlrec.inspect(planted)["quality"]
    twins = scores.pop("duplicate_of")
    assert {index: twin for index, twin in enumerate(twins) if twin is not None} == {COPY: ORIGINAL}
    assert [np.abs(each).argmax() for each in scores.values()] == list(PLANTED[:5])
    length = len(planted[IDLE])
    assert scores["idle"][IDLE] == pytest.approx((length - 20) / length, abs=0.02)


def test_the_scores_are_conditions_that_drop_only_the_planted(planted, tmp_path):
    limits = "--max-idle 0.5 --max-jerk 5 --max-saturated 0.3 --max-unusual 5 --drop-duplicates"
    run("select", planted.path, "-o", tmp_path / "good.h5", *limits.split())
    good = planted[[index for index in range(60) if index not in PLANTED]]
    assert rlrec.open(tmp_path / "good.h5").digest == good.digest


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_value_that_is_no_number_spoils_only_its_own_episode(bad, planted, tmp_path):
    def spoil(episode):
        actions = episode.actions.copy()
        actions[50, 0] = bad if episode.index == 1 else actions[50, 0]
        return {"actions": actions}

    before = rlrec.inspect(planted)["quality"]
    after = rlrec.inspect(rlrec.transform(planted, tmp_path / "a.h5", map=spoil))["quality"]
    for name in ("idle", "jerk", "saturated"):
        np.testing.assert_allclose(after[name][2:], before[name][2:], rtol=0.02)
    assert np.argmax(after["jerk"]) == 1


def test_at_the_shell(planted):
    assert run_json("inspect", planted.path)["quality"] == rlrec.inspect(planted)["quality"]
    text = run("inspect", planted.path, "--quality").stdout
    assert (
        f"duplicate_of    {COPY} (like {ORIGINAL})" in text and f"jerk            {JERKY} (" in text
    )


def test_jerk_and_saturation_equal_their_definitions(tmp_path):
    dataset = rlrec.collect("Pendulum-v1", tmp_path / "a.h5", episodes=5, policy="heuristic")
    scores, actions = rlrec.inspect(dataset)["quality"], [e.actions.astype(float) for e in dataset]
    jerks = np.array([np.sqrt(np.mean(np.diff(each, 3, axis=0) ** 2)) for each in actions])
    np.testing.assert_allclose(scores["jerk"], jerks / np.median(jerks), atol=1e-4)
    np.testing.assert_allclose(
        scores["saturated"], [np.mean(abs(each) >= 1.98) for each in actions]
    )


def test_a_dataset_of_frames_alone_is_judged_by_them(tmp_path):
    moving = rlrec.collect(
        PLANES, tmp_path / "a.h5", episodes=3, env_args={"length": 30}, policy=lambda observation: 0
    )

    def freeze(episode):
        frames = np.array([*episode.observations, episode.final_observation])
        frames[:20] = frames[20] if episode.index == 1 else frames[:20]
        return {"observations": frames}

    frozen = rlrec.transform(moving, tmp_path / "b.h5", map=freeze)
    assert rlrec.inspect(frozen)["quality"]["idle"] == [0, 0.7, 0]
    assert rlrec.transform(frozen, tmp_path / "c.h5", trim_idle=True).lengths.tolist() == [
        30,
        10,
        30,
    ]


def test_a_score_that_a_dataset_lacks_is_refused(motley, tmp_path):
    pole = rlrec.collect("CartPole-v1", tmp_path / "a.h5", episodes=3)
    assert rlrec.inspect(pole)["quality"]["saturated"] == [None] * 3
    with pytest.raises(rlrec.RlrecError, match="--max-saturated needs real-valued actions"):
        rlrec.select(pole, tmp_path / "b.h5", max_saturated=0.5)
    with pytest.raises(rlrec.UsageError, match="from 0 to 1, not 50"):
        rlrec.select(motley, tmp_path / "b.h5", max_idle=50)
