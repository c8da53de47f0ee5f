"""--start-from in real environments that count their own steps, or hide their goal."""

import numpy as np
import pytest

import rlrec

pytestmark = pytest.mark.filterwarnings("ignore")
WORLD = {"env_name": "reach-v3", "num_goals": 2}


@pytest.mark.parametrize(
    ("env", "arguments", "limit"),
    [
        ("Meta-World/MT1", WORLD, 500),
        ("MiniGrid-FourRooms-v0", {}, 100),
        ("dm_control/cartpole-balance-v0", {}, 1000),
        ("highway-fast-v0", {"config": {"duration": 4, "vehicles_count": 0}}, 4),
        ("mpe2.simple_tag_v4:parallel_env", {}, 25),
    ],
)
def test_the_time_limit_starts_afresh(env, arguments, limit, tmp_path):
    old = rlrec.collect(env, tmp_path / "a.h5", env_args=arguments, episodes=1)
    new = rlrec.collect(env, tmp_path / "b.h5", start_from=old, start_step=-2, episodes=1)
    assert len(old[0]) == len(new[0]) == limit
    assert rlrec.verify(new, replay=True, trust_code=True)["problems"] == []


def test_an_expert_that_takes_over_finds_each_episodes_own_goal(tmp_path):
    options = {"policy": "heuristic", "end_on_success": 0, "episodes": 3}
    old = rlrec.collect("Meta-World/MT1", tmp_path / "a.h5", env_args=WORLD, **options)
    new = rlrec.collect(None, tmp_path / "b.h5", start_from=old, start_step=-20, seed=9, **options)
    for before, after in zip(old, new, strict=True):
        np.testing.assert_array_equal(after.rewards, before.rewards[-20:])


def test_the_rewards_of_push_t_repeat_to_the_last_bit(tmp_path):
    old = rlrec.collect("gym_pusht/PushT-v0", tmp_path / "a.h5", episodes=40, max_episode_steps=40)
    assert np.count_nonzero(old.column("rewards")) > 100
    new = rlrec.collect(None, tmp_path / "b.h5", start_from=old, start_step=-1, episodes=80)
    assert rlrec.verify(new, replay=True, allow_anomalies=True)["problems"] == []
