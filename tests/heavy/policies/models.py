"""Small models made by the installed Stable-Baselines3."""

import gymnasium
import numpy as np
import sb3_contrib
import stable_baselines3
import torch

OFF_POLICY = ("DQN", "QRDQN", "SAC", "TQC", "TD3", "DDPG", "CrossQ")
torch.set_num_threads(1)


class Spaces(gymnasium.Env):
    """Shows random observations."""

    def __init__(self, seen, done):
        self.observation_space, self.action_space = seen, done

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 1.0, False, False, {}


def make_model(algorithm, env, policy=None, spread=0.3, options=None, **policy_kwargs):
    """A model whose weights are shaken, so that no output is near zero or constant."""
    make = getattr(stable_baselines3, algorithm, None) or getattr(sb3_contrib, algorithm)
    options = {**({"buffer_size": 1} if algorithm in OFF_POLICY else {}), **(options or {})}
    if policy is None:
        nested = isinstance(env.observation_space, gymnasium.spaces.Dict)
        policy = "MultiInputPolicy" if nested else "MlpPolicy"
    model = make(policy, env, policy_kwargs=policy_kwargs, seed=0, device="cpu", **options)
    with torch.no_grad():
        for weight in model.policy.parameters():
            weight += spread * torch.randn_like(weight)
    return model


def saved(model, folder):
    model.save(folder / "model.zip")
    return folder / "model.zip"


def samples(space, count=24):
    space.seed(0)
    return [space.sample() for _ in range(count)]


def batched(observations):
    if isinstance(observations[0], dict):
        return {key: np.array([row[key] for row in observations]) for key in observations[0]}
    return np.array(observations)
