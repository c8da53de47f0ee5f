"""Batched simulators that do not keep their contract are refused, and nothing false is stored."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import rlrec
from tests.core.recording.test_vector import MODES, batch
from tests.support.envs import CountToThree


class Counters(gymnasium.vector.VectorEnv):
    """Each lane counts to 3 + its number, resets in the same step, and declares no mode."""

    single_observation_space, single_action_space = spaces.Discrete(99), spaces.Discrete(2)

    def __init__(self, num_envs, change=lambda *result: result, has_finals=True):
        self.num_envs, self.change, self.has_finals = num_envs, change, has_finals

    def reset(self, *, seed=None, options=None):
        self.counts = np.zeros(self.num_envs, int)
        return self.counts, {"lives": self.counts + 3}

    def step(self, actions):
        counts = self.counts + 1
        ended = counts == 3 + np.arange(self.num_envs)
        self.counts = np.where(ended, 0, counts)
        infos = {"lives": 3 + 0 * counts, "count": counts}
        infos |= {"final_obs": counts} if self.has_finals else {}
        return self.change(self.counts, 1.0 * counts, ended, ended & False, infos)


def collect(out, mode="same-step", **arguments):
    options = {"vector": True, "num_envs": 4, "episodes": 8, "autoreset_mode": mode}
    return rlrec.collect(lambda num_envs: Counters(num_envs, **arguments), out, **options)


def short_of(place):
    def change(*result):
        result, is_due = list(result), result[1][0] == 2
        short = [{}] * 3 if place == 4 else result[place][:3]
        result[place] = short if is_due else result[place]
        return result

    return change


@pytest.mark.parametrize(
    "place, what", [(1, "rewards"), (2, "terminations"), (3, "truncations"), (4, "infos")]
)
def test_a_batch_that_is_short_is_an_error(out, tmp_path, place, what):
    with pytest.raises(rlrec.RlrecError, match=f"3 {what} for its 4 environments"):
        collect(out, change=short_of(place))
    with rlrec.Recorder(
        Counters(4, short_of(place)), tmp_path / "r.h5", autoreset_mode="same-step"
    ) as env:
        env.reset()
        env.step(np.zeros(4, int))
        with pytest.raises(rlrec.RlrecError, match=f"3 {what}"):
            env.step(np.zeros(4, int))
    assert [each.rewards.tolist() for each in rlrec.open(tmp_path / "r.h5")] == [[1]] * 4


@pytest.mark.parametrize(
    "mode, has_finals", [("next-step", True), ("next-step", False), ("disabled", True)]
)
def test_a_same_step_simulator_is_refused_under_another_mode(out, mode, has_finals):
    with pytest.raises(rlrec.RlrecError, match="--autoreset-mode same-step"):
        collect(out, mode, has_finals=has_finals)
    assert not out.exists()


def test_a_wrong_mode_is_found_also_if_all_lanes_end_together(out):
    with pytest.raises(rlrec.RlrecError, match="--autoreset-mode same-step"):
        rlrec.collect(
            lambda num_envs: Counters(1, has_finals=False), out, vector=True, num_envs=1,
            episodes=1, autoreset_mode="next-step",
        )  # fmt: skip
    assert not out.exists()


def test_an_info_that_no_reset_gives_stays_with_the_step_that_ended_the_episode(out):
    for episode in collect(out):
        assert episode.infos["count"].tolist() == list(range(1, len(episode) + 1))
        assert episode.reset_info == {"lives": 3} and episode.final_observation == len(episode)


@pytest.mark.parametrize("mode", MODES[:2])
@pytest.mark.filterwarnings("ignore:All .* episodes are the same")
def test_an_episodes_statistics_are_in_its_own_last_info(out, mode):
    def make(num_envs):
        inner = batch(CountToThree, mode)(num_envs)
        return gymnasium.wrappers.vector.RecordEpisodeStatistics(inner, stats_key="summary")

    for episode in rlrec.collect(make, out, vector=True, num_envs=2, episodes=6):
        assert episode[2].info["summary"]["r"] == episode.total_reward
        assert episode[2].info["count"] == 3 and episode.reset_info == {"fresh": True}
