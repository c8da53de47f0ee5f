"""A batched simulator that costs nothing, and the least that storing its rows could cost."""

import hashlib
import os

import gymnasium
import numpy as np
from numcodecs import Zstd

STATES = gymnasium.spaces.Box(-np.inf, np.inf, (48,), np.float32)
FRAMES = gymnasium.spaces.Box(0, 255, (96, 96, 3), np.uint8)
STACKED_STEPS = 200


class FreeSimulator(gymnasium.vector.VectorEnv):
    """A simulator that cycles through `batches` of noise, with one info and same-step resets.

    With `uneven`, each environment's first episode has a random length up to `length`.
    """

    single_action_space = gymnasium.spaces.Box(-1, 1, (12,), np.float32)
    metadata = {"autoreset_mode": "SameStep"}  # noqa: RUF012

    def __init__(self, num_envs, space=STATES, length=200, batches=256, uneven=False):
        self.num_envs, self.single_observation_space, self._length = num_envs, space, length
        rng, shape = np.random.default_rng(0), (batches, num_envs)
        if space.dtype == np.uint8:
            self._shown = rng.integers(0, 256, shape + space.shape, np.uint8)
        else:
            self._shown = rng.standard_normal(shape + space.shape, np.float32)
        self._rewards, self._speeds = rng.standard_normal((2, *shape), np.float32)
        self._phases = rng.integers(length if uneven else 1, size=num_envs)
        self._never = np.zeros(num_envs, bool)

    def reset(self, *, seed=None, options=None):
        self._time = 0
        return self._shown[0], {}

    def step(self, actions):
        self._time += 1
        now, ended = self._time % len(self._shown), self._phases == self._time % self._length
        infos = {"speed": self._speeds[now]}
        if ended.any():
            infos |= {"final_obs": self._shown[now - 2], "final_info": dict(infos)}
            infos |= {"_final_obs": ended, "_final_info": ended, "_speed": ~ended}
        return self._shown[now], self._rewards[now], self._never, ended, infos


def floor(env, calls, file):
    """Stores random steps at the least possible cost, and returns their number.

    It stacks the steps, and then compresses, hashes and writes them once.
    """
    rng, digest, codec = np.random.default_rng(0), hashlib.sha256(), Zstd(1)
    observations, _ = env.reset()
    with open(file, "wb") as out:
        for _ in range(calls // STACKED_STEPS):
            rows = []
            for _ in range(STACKED_STEPS):
                actions = rng.uniform(-1, 1, (env.num_envs, 12)).astype(np.float32)
                following, *results, infos = env.step(actions)
                rows.append((observations, actions, *results, infos["speed"]))
                observations = following
            for column in map(np.stack, zip(*rows)):
                digest.update(column)
                out.write(codec.encode(column))
            out.flush()
            os.fsync(out.fileno())
    return calls * env.num_envs
