"""One small task, as a single environment and as batched simulators of several kinds.

A point starts at random, and is pushed left or right under noise until it passes ±1.
"""

import gymnasium
import numpy as np
from gymnasium import spaces

import rlrec

PLACE = spaces.Box(-np.inf, np.inf, (4,), np.float64)
# Gymnasium 1.0 has only the first.
MODES = ["NextStep", "SameStep", "Disabled"][
    : 3 if hasattr(gymnasium.vector, "AutoresetMode") else 1
]


class Point(gymnasium.Env):
    observation_space, action_space = PLACE, spaces.Discrete(2)

    def __init__(self, push=0.3, trap=None):
        """It raises at the second step of each episode whose seed is `trap` modulo 9."""
        self.push, self.trap = push, trap

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.t = (options or {}).get("start", self.np_random.uniform(-0.5, 0.5)), 0
        self.is_trapped = seed is not None and seed % 9 == self.trap
        return np.full(4, self.x), {"side": "left" if self.x < 0 else "right"}

    def step(self, action):
        self.x += self.push * (2 * action - 1) + self.np_random.normal(0, 0.1)
        self.t += 1
        if self.is_trapped and self.t == 2:
            raise ValueError("the trap sprang")
        return np.full(4, self.x), self.x, abs(self.x) > 1, False, {"success": self.x > 0.6}


def together(num_envs, mode="NextStep", processes=False, **arguments):
    kind = gymnasium.vector.AsyncVectorEnv if processes else gymnasium.vector.SyncVectorEnv
    modes = {"autoreset_mode": mode} if MODES[1:] else {}
    # Importing torchrl changes the default, and a spawned process cannot import a script's module.
    context = {"context": "fork"} if processes else {}
    return kind([lambda: Point(**arguments)] * num_envs, **modes, **context)


class Points(gymnasium.vector.VectorEnv):
    """Its lanes share one generator, so each lane's noise depends on when the others end."""

    single_observation_space, single_action_space = PLACE, Point.action_space
    metadata = {"autoreset_mode": "SameStep"}  # noqa: RUF012

    def __init__(self, num_envs, push=0.3):
        self.num_envs, self.push = num_envs, push

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x = self.np_random.uniform(-0.5, 0.5, self.num_envs)
        return self.observe(), {}

    def step(self, actions):
        self.x += self.push * (2 * actions - 1) + self.np_random.normal(0, 0.1, self.num_envs)
        ended, rewards = abs(self.x) > 1, self.x.copy()
        infos = {"success": self.x > 0.6, "final_obs": self.observe(), "_final_obs": ended}
        self.x[ended] = self.np_random.uniform(-0.5, 0.5, ended.sum())
        return self.observe(), rewards, ended, np.zeros_like(ended), infos

    def observe(self):
        return self.x[:, None].repeat(4, axis=1)


class SeededWhenBuilt(Points):
    def __init__(self, num_envs, seed, push=0.3):
        super().__init__(num_envs, push)
        self.np_random = np.random.default_rng(seed)

    def reset(self, *, seed=None, options=None):
        return super().reset()


WEIGHTS = np.random.default_rng(0).normal(size=(4, 33)).astype(np.float32)


@rlrec.batched
def sampling(observations):
    """Draws from NumPy's global generator, and lets each row bear on the others."""
    scores = np.tanh(observations.astype(np.float32) @ WEIGHTS).mean(axis=1)
    return scores - scores.mean() + np.random.normal(size=len(scores)) > 0


@rlrec.batched
def planning(observations):
    """Gives a chunk of three actions for each row."""
    return np.stack([sampling(observations) for _ in range(3)], axis=1)
