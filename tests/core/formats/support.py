"""A small environment whose every value can be worked out, and datasets to exchange."""

import shlex
import tempfile
import warnings
from pathlib import Path
from typing import NamedTuple

import gymnasium
import h5py
import numpy as np
import zarr
from click.testing import CliRunner
from gymnasium import spaces

import rlrec
from rlrec.base.tree import flatten
from rlrec.cli.main import cli

# Each episode's length, and whether it is terminated and truncated.
PLANS = [(1, True, False), (1, False, True), (3, True, True), (5, False, True), (9, True, False)]
VECTOR = spaces.Box(-1e6, 1e6, (2,), np.float32)
IMAGE = spaces.Box(0, 255, (36, 40, 3), np.uint8)
NESTED = spaces.Dict(
    [
        ("z", spaces.Tuple([spaces.Discrete(5, start=-2), spaces.MultiBinary(3)])),
        ("a", spaces.Dict({"grid": spaces.MultiDiscrete([[3, 4], [5, 6]]), "v": VECTOR})),
    ]
)


class Planned(gymnasium.Env):
    """Its seed picks a plan. It observes samples of its space, and its infos come and go."""

    def __init__(self, observation_space, action_space, plans, reward_size):
        self.observation_space, self.action_space = observation_space, action_space
        self.plans, self.reward_size = plans, reward_size

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(seed)
        self.plan, self.time = self.plans[(seed or 0) % len(self.plans)], 0
        return self.observation_space.sample(), {"time": 0, "start": "here"}

    def step(self, action):
        self.time += 1
        length, terminated, truncated = self.plan
        info = {"time": self.time, "deep": {"pair": np.array([0.5, self.time])}}
        if self.time == 2:
            info |= {"rare": np.ones((2, 3), np.int16), "word": "größe", "a/b": 1, "a%2Fb": 2}
        is_last, reward = self.time == length, self.np_random.normal(size=self.reward_size)
        flags = is_last and terminated, is_last and truncated
        return self.observation_space.sample(), reward, *flags, info


def record(path, observations=VECTOR, actions=None, plans=PLANS, reward_size=None, **options):
    def make():
        return Planned(observations, actions or spaces.Discrete(3), plans, reward_size)

    dataset = rlrec.collect(make, path, **(options or {"episodes": 24}))
    assert options or set(dataset.lengths) == {plan[0] for plan in plans}
    return dataset


def quietly(function, *arguments, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", rlrec.RlrecWarning)
        return function(*arguments, **options)


def steps_of(dataset):
    """The oracle: every step, read one at a time, with its episode and its number."""
    return [(episode, t, episode[t]) for episode in dataset for t in range(len(episode))]


def all_observations(episode):
    return np.concatenate([episode.observations, [episode.final_observation]])


def assert_same(found, expected):
    found, expected = flatten(found, ""), flatten(expected, "")
    assert found.keys() == expected.keys()
    for path in expected:
        np.testing.assert_array_equal(found[path], expected[path], err_msg=path)


def write_flat(path, **arrays):
    if path.suffix == ".npz":
        np.savez_compressed(path, **arrays)
    elif path.suffix == ".zarr":
        root = zarr.open_group(path, mode="w", zarr_format=2)
        for name, array in arrays.items():
            root.create_array(name, data=np.asarray(array))
    else:
        with h5py.File(path, "w") as file:
            file.update(arrays)
    return path


def endings(dataset):
    return [(len(e), e.terminateds[-1], e.truncateds[-1], e.unfinished) for e in dataset]


def _episode(rng, length, terminated):
    is_last = np.arange(length) == length - 1
    return {
        "observations": rng.normal(size=(length + 1, 3)).astype(np.float32),
        "actions": rng.normal(size=(length, 2)).astype(np.float32),
        "rewards": rng.normal(size=length),
        "terminals": is_last & terminated,
        "timeouts": is_last & (not terminated),
    }


_RNG = np.random.default_rng(0)
EPISODES = [_episode(_RNG, *each) for each in [(3, True), (5, False), (1, False), (2, True)]]


def flat(*names):
    """`EPISODES` as D4RL has them, or those of its arrays that are named."""

    def joined(name, rows=slice(None)):
        return np.concatenate([episode[name][rows] for episode in EPISODES])

    arrays = {
        "observations": joined("observations", slice(-1)),
        "actions": joined("actions"),
        "rewards": joined("rewards"),
        "next_observations": joined("observations", slice(1, None)),
        "terminals": joined("terminals"),
        "timeouts": joined("timeouts"),
    }
    return {name: arrays[name] for name in names or arrays}


def assert_episodes(dataset, has_finals=True):
    for found, wanted in zip(dataset, EPISODES, strict=True):
        final = wanted["observations"][-1] if has_finals else None
        assert_same(
            (found.observations, found.final_observation, found.actions, found.rewards),
            (wanted["observations"][:-1], final, wanted["actions"], wanted["rewards"]),
        )
        assert_same(
            (found.terminateds, found.truncateds), (wanted["terminals"], wanted["timeouts"])
        )
        assert not found.unfinished


def counting(steps, **others):
    """D4RL's columns, in which row i observes i + 1."""
    rows = np.arange(1, steps + 1, dtype=np.float32)
    return {"observations": rows[:, None], "actions": rows[:, None] / 100, "rewards": rows} | others


def without_finals(folder):
    """Observations 1 2 3 (truncated), 4 5 (terminated), 6 (truncated) and 7 8 (unfinished)."""
    flags = {"terminals": [0, 0, 0, 0, 1, 0, 0, 0], "timeouts": [0, 0, 1, 0, 0, 1, 0, 0]}
    source = write_flat(folder / "bare.hdf5", **counting(8, **flags))
    return rlrec.import_dataset(source, folder / "bare.h5")


def imports(source, *flags):
    """What `rlrec import` makes of `source`, or else the readings that its refusal offers."""
    output = Path(tempfile.mkdtemp(dir=Path(source).parent.parent), "out.h5")
    done = CliRunner().invoke(cli, ["import", str(source), "-o", str(output), *flags])
    if not done.exit_code:
        return rlrec.open(output)
    assert isinstance(done.exception, SystemExit) and not output.exists(), done.exception
    return Refusal(source, flags, done.output)


class Refusal(NamedTuple):
    source: Path
    flags: tuple
    message: str

    def follow(self, words):
        """Imports again, with the flags that the message gives on the line that has `words`."""
        (line,) = [line for line in self.message.splitlines() if words in line]
        return imports(self.source, *self.flags, *shlex.split(line.rpartition(" add ")[2]))
