"""Made-up environments that misbehave as real ones rarely do."""

import os
import random
import signal
import time

import gymnasium
import numpy as np
from gymnasium import spaces

ANY = spaces.Box(-np.inf, np.inf, (2,), np.float64)


class Walk(gymnasium.Env):
    """Observes its step and a draw from its own generator. Subclasses change one thing."""

    observation_space = ANY
    action_space = spaces.Discrete(3)

    def __init__(self, length=None, pause=0.0):
        self.fixed_length, self.pause = length, pause

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.seed, self.t, self.options = seed, 0, options
        self.length = self.fixed_length or int(self.np_random.integers(1, 12))
        return self.observe(), self.info()

    def step(self, action):
        self.t += 1
        if self.pause:
            time.sleep(self.pause)
        return self.observe(), self.reward(), self.t == self.length, False, self.info()

    def observe(self):
        return np.array([self.t, self.np_random.random()])

    def reward(self):
        return 0.1 * self.t

    def info(self):
        return {}


def walk(length=None, **members):
    """A subclass of Walk with some members replaced."""
    kind = type("Changed", (Walk,), members)
    return lambda: kind(length)


class Trap(Walk):
    """Goes wrong in the episodes of some seeds, for as long as a file exists if one is named."""

    def __init__(self, seeds, how, armed=None, once=False, **arguments):
        super().__init__(**arguments)
        self.seeds, self.how, self.armed, self.once = seeds, how, armed, once

    def observe(self):
        at = 0 if self.how == "reset" else 1
        if self.seed in self.seeds and self.t == at and os.path.exists(self.armed or "/"):
            if self.once:
                os.unlink(self.armed)
            if self.how == "die":
                os.kill(os.getpid(), getattr(signal, "SIGKILL", 9))  # Windows takes any number
            elif self.how == "hang":
                time.sleep(600)
            else:
                raise ValueError("the trap sprang")
        return super().observe()


class GlobalDraws(Walk):
    def __init__(self):
        super().__init__()
        self.built_with = np.random.random()

    def observe(self):
        return np.array([random.random() + self.built_with, np.random.random()])


class Noisy(Walk):
    """Prints in every way that reaches standard output."""

    def observe(self):
        print("from Python")
        os.write(1, b"from C\n")
        return super().observe()


class Chatty(Walk):
    """Has infos of each stored kind, and wide rows."""

    observation_space = spaces.Dict(
        [("walk", ANY), ("image", spaces.Box(0, 255, (24, 24, 3), np.uint8))]
    )

    def observe(self):
        image = self.np_random.integers(0, 256, (24, 24, 3), np.uint8)
        return {"walk": super().observe(), "image": image}

    def info(self):
        return {"t": self.t, "name": f"step {self.t}", **({"odd": 0.5} if self.t % 2 else {})}


class CountToThree(gymnasium.Env):
    observation_space = spaces.Discrete(4)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = 0
        return 0, {"fresh": True}

    def step(self, action):
        self.count += 1
        return self.count, 1.0, self.count == 3, False, {"count": self.count}


def noisy_script(observation):
    return int(np.random.randint(3)) if random.random() < 0.5 else 0


class Steered(Walk):
    """Takes real actions, which it adds to what it observes."""

    action_space = spaces.Box(-1, 1, (2,), np.float32)

    def step(self, action):
        observation, *rest = super().step(action)
        return observation + action, *rest


def steer_left(observation):
    return np.array([-0.5, 0], np.float32)


class Goal(Walk):
    """In some episodes it succeeds from halfway on. It can note each reset's seed in a file."""

    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012

    def __init__(self, length=None, pause=0.0, log=None, render_mode=None):
        super().__init__(length, pause)
        self.log, self.render_mode = log, render_mode

    def reset(self, *, seed=None, options=None):
        self.wins = random.Random(seed).random() < 0.4
        if self.log:
            with open(self.log, "a") as file:
                print(seed, file=file)
        return super().reset(seed=seed, options=options)

    def info(self):
        return {"is_success": self.wins and 2 * self.t >= self.length}

    def render(self):
        return np.full((4, 4, 3), (self.seed + self.t) % 256, np.uint8)


def with_unseeded_bonus(env):
    """Adds to every reward a number that is drawn anew for each instance of the environment."""
    bonus = 1000 * np.random.default_rng().random()
    return gymnasium.wrappers.TransformReward(env, lambda reward: reward + bonus)


class Frames(Walk):
    """Frames of 64 KiB. They are all new, or else one picture in which a line changes."""

    observation_space = spaces.Box(0, 255, (128, 128, 4), np.uint8)

    def __init__(self, still=False):
        super().__init__()
        self.still = still

    def observe(self):
        rng = np.random.default_rng(0) if self.still else self.np_random
        frame = rng.integers(4, size=(128, 128, 4), dtype=np.uint8)
        frame[self.t] = 255
        return frame
