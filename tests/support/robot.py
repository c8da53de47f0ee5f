"""A made-up robot whose frames tell their episode and their step."""

import gymnasium
import numpy as np
from gymnasium import spaces

import rlrec
from rlrec.base.tree import flatten, map_leaves
from tests.core.formats.support import assert_same

FPS = 20
CAMERAS = {"top": (48, 64), "wrist": (40, 32)}


def picture(shape, seed, t):
    """Smooth, as a camera's is, with a bar that moves by its own width at each step."""
    down, across = np.indices(shape)
    frame = np.stack([3 * down, 2 * across, np.full(shape, 40 * (seed % 4))], axis=-1)
    frame[(across // 8) == t % (shape[1] // 8)] = 230
    return frame.astype(np.uint8)


class Arm(gymnasium.Env):
    """An odd seed terminates, with a success. `qpos` and `qvel` make up the state."""

    metadata = {"render_fps": FPS}  # noqa: RUF012
    action_space = spaces.Box(-1, 1, (2,), np.float32)

    def __init__(self, cameras=True, depth=False):
        self.cameras, self.depth = cameras, depth
        state = spaces.Box(-1000, 1000, (3,), np.float32)
        frames = {name: spaces.Box(0, 255, (*size, 3), np.uint8) for name, size in CAMERAS.items()}
        parts = {"state": state, "pixels": spaces.Dict(frames)}
        if depth:
            parts["depth"] = spaces.Dict(top=spaces.Box(0, 10, (48, 64, 1), np.float32))
        self.observation_space = spaces.Dict(parts) if cameras else state

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.number, self.t, self.length = seed, 0, int(self.np_random.integers(3, 12))
        self.state = self.np_random.normal(size=3).astype(np.float32)
        return self.observe(), self.info()

    def step(self, action):
        self.t += 1
        self.state = self.state + np.append(action, np.float32(1))
        is_last, is_odd = self.t == self.length, self.number % 2 == 1
        info = self.info() | {"success": is_last and is_odd}
        return self.observe(), self.t / 8, is_last and is_odd, is_last and not is_odd, info

    def observe(self):
        frames = {name: picture(size, self.number, self.t) for name, size in CAMERAS.items()}
        parts = {"state": self.state, "pixels": frames}
        if self.depth:
            parts["depth"] = {"top": (frames["top"][..., :1] / 100 + 0.5).astype(np.float32)}
        return parts if self.cameras else self.state

    def info(self):
        return {"qpos": self.state[:2].astype(float), "qvel": self.state[2:].astype(float)}


def record(path, cameras=True, depth=False, **options):
    """Six episodes of two tasks."""
    sources = [{"task": "push the cube"}, {"task": "lift the größe cup"}]
    options = {"episodes": 6, "seed": 0, "sources": sources} | options
    env_args = {"cameras": cameras, "depth": depth}
    dataset = rlrec.collect(f"{__name__}:Arm", path, env_args=env_args, **options)
    assert len({bool(episode.terminateds[-1]) for episode in dataset}) == 2
    return dataset


def steps_of(dataset):
    return [(episode, t, episode[t]) for episode in dataset for t in range(len(episode))]


def joined(dataset, name):
    """A member of every episode, end to end."""
    return map_leaves(lambda *each: np.concatenate(each), *(getattr(e, name) for e in dataset))


def assert_holds(dataset, truth):
    """`truth` has arrays under paths such as `observations/image`."""
    finals = map_leaves(lambda *each: np.stack(each), *(e.final_observation for e in dataset))
    found = {"lengths": dataset.lengths, **flatten(finals, "final_observations")}
    for name in ("observations", "actions", "rewards"):
        found |= flatten(joined(dataset, name), name)
    assert_same(found, {path: truth[path] for path in found})


def error(found, wanted):
    """The mean, in levels of 255."""
    return np.abs(np.asarray(found, float) - wanted).mean()
