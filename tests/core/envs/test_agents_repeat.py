"""An action repeat over several agents."""

import pytest

import rlrec
from rlrec.envs.agents import ParallelAgents
from tests.support.games import Shifts, assert_repeats_like_a_plain_loop, shifts


@pytest.mark.parametrize("greets", [False, True])
@pytest.mark.parametrize("times", [3, 4])
def test_it_matches_a_plain_loop(out, times, greets):
    options = {"episodes": 2, "action_repeat": times, "env_args": {"greets": greets}}
    dataset = rlrec.collect("tests.support.games:shifts", out, **options)
    left_early, joins = assert_repeats_like_a_plain_loop(out, Shifts(greets=greets), times)
    assert left_early and joins
    report = rlrec.verify(dataset, replay=True, trust_code=True)
    assert report["problems"] + report["warnings"] == []


class Lingering(Shifts):
    """`second` terminates in the second step, and stays among the agents."""

    def step(self, actions):
        observations, rewards, terminated, truncated, infos = super().step(actions)
        return observations, rewards, terminated | {"second": self.t >= 2}, truncated, infos


def test_an_agent_that_ends_but_stays_keeps_its_final_observation(tmp_path):
    def make():
        return ParallelAgents(Lingering({"first": [(0, 8)], "second": [(0, 8)]}))

    dataset = rlrec.collect(make, tmp_path / "a.h5", episodes=1, action_repeat=3)
    assert dataset[0].infos["first"]["t"].tolist() == [2, 5, 8]
    (life,) = rlrec.select(dataset, tmp_path / "b.h5", agent="second")
    assert life.terminateds.tolist() == [True] and int(life.final_observation["place"][0]) == 2


def test_an_agent_cannot_leave_and_return_in_one_step(tmp_path):
    arguments = {"shifts": {"first": [(0, 8)], "second": [(0, 1), (3, 8)]}}
    with pytest.raises(rlrec.RlrecError, match="second left and came back.*--action-repeat"):
        rlrec.collect(shifts, tmp_path / "a.h5", episodes=1, action_repeat=4, env_args=arguments)
