"""Several agents succeed if each that takes part does."""

import gymnasium
import pytest

import rlrec
from rlrec.envs.agents import ParallelAgents
from tests.support.games import Shifts

ALWAYS = range(15)
# `early` acts in steps 0, 1 and 9 to 13, and `late` in 5 to 10. Step t gives the info t + 1.
CASES = {
    "all at their own ends": ("is_success", [14], [14], [11], True, 14),
    "one not at its end": ("is_success", [14], [14], [10], False, 14),
    "for a while": ("is_success", [7, 8], [2], [7], False, 7),
    "each at some time": ("success", [3], [10], [8], True, 10),
    "one never": ("success", [7], ALWAYS, [], False, 14),
    "one does not tell": ("success", [7], ALWAYS, None, False, 14),
    "before another joins": ("success", [3], [1], [], False, 3),
}


@pytest.mark.parametrize("block_rows", [3, 1000])
@pytest.mark.parametrize("case", CASES)
def test_the_commands_agree(tmp_path, monkeypatch, case, block_rows):
    monkeypatch.setattr("rlrec.datasets.view.MAX_BLOCK_ROWS", block_rows)
    key, *steps, succeeds, length = CASES[case]
    goals = {a: list(own) for a, own in zip(("steady", "early", "late"), steps) if own is not None}
    options = {"episodes": 2, "env_args": {"key": key, "goals": goals}}
    dataset = rlrec.collect("tests.support.games:shifts", tmp_path / "a.h5", **options)
    assert rlrec.inspect(dataset)["success_rate"] == succeeds
    assert rlrec.verify(dataset)["problems"] == []
    assert len(rlrec.select(dataset, tmp_path / "b.h5", success=succeeds)) == 2

    cut = rlrec.collect(
        "tests.support.games:shifts", tmp_path / "c.h5", end_on_success=0, **options
    )
    assert cut.lengths.tolist() == [length] * 2
    assert rlrec.inspect(cut)["success_rate"] == (succeeds or length < 14)


class Lucky(Shifts):
    """`late` reaches its goal only with an even seed, and the others always do."""

    def reset(self, seed=None, options=None):
        self.goals = {"steady": ALWAYS, "early": ALWAYS, "late": [] if seed % 2 else [11]}
        return super().reset(seed, options)


def lucky():
    return ParallelAgents(Lucky())


@pytest.mark.parametrize("success", [True, False])
def test_collect_keeps_episodes_by_it(tmp_path, success):
    every = rlrec.collect(lucky, tmp_path / "every.h5", episodes=20)
    seeds = [episode.seed for episode in every if episode.seed % 2 != success]
    kept = rlrec.collect(lucky, tmp_path / "kept.h5", episodes=4, success=success)
    assert [episode.seed for episode in kept] == seeds[:4]
    assert rlrec.inspect(every)["success_rate"] == sum(1 - e.seed % 2 for e in every) / 20


class NeverInCommon(gymnasium.Wrapper):
    def step(self, action):
        *results, info = self.env.step(action)
        return *results, info | {"is_success": False}


def test_a_key_of_the_whole_game_comes_first(tmp_path):
    options = {"episodes": 4, "wrappers": [NeverInCommon], "end_on_success": 0}
    dataset = rlrec.collect(lucky, tmp_path / "a.h5", **options)
    assert dataset.lengths.tolist() == [14] * 4 and rlrec.inspect(dataset)["success_rate"] == 0
