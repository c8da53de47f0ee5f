"""ManiSkill's contract, as its release 3.0.1 has it, on classes that stand in for its own."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector.utils import batch_space

import rlrec


class Tensor:
    """What rlrec uses of PyTorch's, with a batch axis of 1."""

    def __init__(self, row):
        self._array = np.array([row])

    def detach(self):
        return self

    def numpy(self, force=False):
        return self._array


class BaseEnv(gymnasium.Env):
    """Succeeds in step `goal`, and still seems to hold its object after an ordinary reset."""

    __module__ = "mani_skill.envs.sapien_env"
    control_freq = 20

    def __init__(self, num_envs=1, goal=None, render_mode=None):
        self.num_envs, self.goal, self.render_mode = num_envs, goal, render_mode
        joints, grasped = spaces.Box(0, np.inf, (1,)), spaces.Box(0, 1, (), bool)
        self.single_observation_space = spaces.Dict({"joints": joints, "is_grasped": grasped})
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = spaces.Box(-1, 1, (2,))
        self.is_grasped = False

    def reset(self, *, seed=None, options=None):
        self.t, reconfigure = 0, (options or {}).get("reconfigure", False)
        self.is_grasped &= not reconfigure
        return self._observation(), {"success": Tensor(False), "reconfigure": reconfigure}

    def step(self, action):
        self.t, self.is_grasped = self.t + 1, True
        success = Tensor(self.t == self.goal)
        return self._observation(), Tensor(self.t / 2), success, Tensor(False), {"success": success}

    def _observation(self):
        return {"joints": Tensor(np.float32([self.t])), "is_grasped": Tensor(self.is_grasped)}

    def render(self):
        return Tensor(np.zeros((6, 8, 3), np.uint8))


class TimeLimitWrapper(gymnasium.Wrapper):
    __module__ = "mani_skill.utils.registration"
    _max_episode_steps = 5

    def step(self, action):
        observation, reward, terminated, _, info = self.env.step(action)
        return observation, reward, terminated, Tensor(self.env.t >= self._max_episode_steps), info


def task(**arguments):
    return TimeLimitWrapper(BaseEnv(**arguments))


def record(tmp_path, **options):
    return rlrec.collect(f"{__file__}:task", tmp_path / "a.h5", episodes=2, **options)


def test_only_the_batch_axis_goes(tmp_path):
    dataset = record(tmp_path, env_args={"goal": 3}, success=True, pixels=True)
    for episode in dataset:
        assert episode.observations["state"]["joints"].tolist() == [[0], [1], [2]]
        assert episode.observations["state"]["is_grasped"].tolist() == [False, True, True]
        assert episode.observations["pixels"].shape == (3, 6, 8, 3)
        assert episode.rewards.tolist() == [0.5, 1, 1.5]
        assert episode.infos["success"].tolist() == episode.terminateds.tolist() == [0, 0, 1]
    assert rlrec.verify(dataset, replay=True, trust_code=True)["problems"] == []
    assert rlrec.inspect(dataset)["sources"][0]["fps"] == 20


@pytest.mark.filterwarnings("ignore:This run cannot be repeated")
def test_the_user_can_keep_the_scene(tmp_path):
    dataset = record(tmp_path, reset_options={"reconfigure": False})
    assert dataset[1][0].observation["is_grasped"]


@pytest.mark.parametrize("limit, length", [(None, 5), (3, 3), (8, 8)])
def test_its_time_limit_can_be_replaced(tmp_path, limit, length):
    assert record(tmp_path, max_episode_steps=limit).lengths.tolist() == [length] * 2


def test_a_batch_is_refused(tmp_path):
    with pytest.raises(rlrec.RlrecError, match="num_envs=2.*Drop that argument"):
        record(tmp_path, env_args={"num_envs": 2})
