"""Small environments and scripts with the awkward traits that the jobs must survive."""

import time

import gymnasium
import numpy as np
from gymnasium import spaces


class Motley(gymnasium.Env):
    """An environment with nested spaces, text, changing infos and every kind of ending."""

    observation_space = spaces.Dict(
        position=spaces.Box(-1, 1, (2,), np.float32),
        pair=spaces.Tuple([spaces.Discrete(5), spaces.Text(9, charset="abé")]),
    )
    action_space = spaces.Box(-1, 1, (2,), np.float32)

    def __init__(self, longest=9, key="late", shortest=1):
        self.lengths, self.key = (shortest, longest + 1), key

    def observe(self):
        count = int(self.np_random.integers(5))
        position = self.np_random.uniform(-1, 1, 2).astype(np.float32)
        return {"position": position, "pair": (count, "aé" * count + "b")}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = int(self.np_random.integers(*self.lengths))
        self.ending = int(self.np_random.integers(3))
        return self.observe(), {"length": self.left}

    def step(self, action):
        self.left -= 1
        done = self.left == 0
        info = {"deep": {"left": self.left}, "is_success": done and self.ending == 0}
        if self.left == 2:
            info |= {self.key: 0.5, "note": ["two", None]}
        reward = float(action[0]) + self.np_random.normal()
        return self.observe(), reward, done and self.ending != 1, done and self.ending != 0, info


class Counter(gymnasium.Env):
    observation_space = spaces.Box(-100, 100, (2,), np.float32)
    action_space = spaces.Discrete(2)

    def __init__(self, trait=None):
        self.trait, self.episodes = trait, 0

    def observe(self):
        leak = self.episodes if self.trait == "leaks" and self.t >= 2 else 0
        odd = {"nan": np.nan, "outside": 500}.get(self.trait, 0) if self.t == 3 else 0
        drawn = np.random.random() if self.trait == "globals" else self.np_random.random()
        return np.array([drawn + leak, odd], np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if self.trait == "raises" and seed % 3 == 0:
            raise ValueError("a bad seed")
        self.t, self.episodes = 0, self.episodes + 1
        return self.observe(), {}

    def step(self, action):
        self.t += 1
        reward = np.array([1.0, action]) if self.trait == "vector" else float(action)
        info = {"time": time.perf_counter_ns()} if self.trait == "clock" else {}
        return self.observe(), reward, self.t == 5, False, info


class Planes(gymnasium.Env):
    action_space = spaces.Discrete(2)

    def __init__(self, shape=(2, 64, 64), length=4):
        self.observation_space, self.length = spaces.Box(0, 255, tuple(shape), np.uint8), length

    def observe(self):
        frame = np.full(self.observation_space.shape, 40 * self.t % 256, np.uint8)
        frame[0] = 255 - frame[0]
        return frame

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.observe(), {}

    def step(self, action):
        self.t += 1
        return self.observe(), float(action), self.t == self.length, False, {}


def valued(observation):
    import rlrec

    position = observation["position"]
    return rlrec.Decision(-position, log_prob=float(position[0]), value=float(position[1]))


def full_throttle(observation):
    """Returns an action as float64, with values that float32 can hold exactly."""
    return np.array([1.75 if observation[2] > 0 else -1.75])
