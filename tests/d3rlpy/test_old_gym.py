"""d3rlpy brings the old gym package, whose environments get a cause and a way out."""

import gym
import gymnasium
import pytest

import rlrec


class GymsSpaces(gymnasium.Env):
    observation_space = action_space = gym.spaces.Discrete(2)


class GymsReset(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(2)

    def reset(self):
        return 0


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    entry_point = "gym.envs.classic_control:CartPoleEnv"
    monkeypatch.setitem(gym.envs.registry, "Old-v0", gym.spec("CartPole-v1"))
    spec = gymnasium.envs.registration.EnvSpec("Mixed-v0", entry_point)
    monkeypatch.setitem(gymnasium.registry, "Mixed-v0", spec)


@pytest.mark.parametrize(
    "env", [lambda: gym.make("CartPole-v1"), "Old-v0", "Mixed-v0", GymsSpaces, GymsReset]
)
def test_collect(tmp_path, env):
    with pytest.raises(rlrec.RlrecError, match="old gym package"):
        rlrec.collect(env, tmp_path / "a.h5", episodes=1)


def test_recorder(tmp_path):
    with pytest.raises(rlrec.UsageError, match="old gym package.*shimmy"):
        rlrec.Recorder(gym.make("CartPole-v1"), tmp_path / "a.h5")
