"""Random nested spaces and unruly infos come back as they went in."""

import copy
import warnings

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence
from hypothesis import given, settings
from hypothesis import strategies as st

import rlrec

keys = st.sampled_from(["a", "A", "b", "", "..", "a/b", "zarr.json", "%", "%=1", "c", "x\0", "ß"])
shapes = st.sampled_from([(), (1,), (3,), (2, 2), (0,)])
arrays = st.one_of(
    st.builds(
        lambda shape, dtype: spaces.Box(0, 100, shape, dtype),
        shapes,
        st.sampled_from([np.float16, np.float32, np.float64, np.uint8, np.int32, np.int64]),
    ),
    st.builds(spaces.Discrete, st.integers(1, 5), start=st.integers(-3, 3)),
    st.just(spaces.MultiDiscrete([[2, 3], [4, 5]])),
    st.just(spaces.MultiBinary(3)),
)
leaves = st.one_of(
    arrays,
    st.builds(
        lambda charset: spaces.Text(5, min_length=0, charset=charset),
        st.sampled_from(["ab", "é\0"]),
    ),
    st.just(spaces.Graph(spaces.Box(0, 1, (2,)), spaces.Discrete(3))),
    st.just(spaces.Graph(spaces.Discrete(3), None)),
    st.builds(spaces.Sequence, arrays, stack=st.just(True)),
)
any_space = st.recursive(
    leaves,
    lambda inner: st.one_of(
        st.dictionaries(keys, inner, max_size=3).map(lambda each: spaces.Dict(list(each.items()))),
        st.lists(inner, max_size=3).map(spaces.Tuple),
        st.lists(inner, min_size=1, max_size=2).map(spaces.OneOf),
        st.builds(spaces.Sequence, inner),
    ),
    max_leaves=4,
)
scalars = st.one_of(
    st.none(), st.booleans(), st.integers(), st.integers(-3, 3), st.floats(), st.text(max_size=3),
    st.floats(width=32).map(np.float32), st.integers(0, 2**64 - 1).map(np.uint64),
    shapes.map(np.ones), st.just(np.arange(3)),
)  # fmt: skip
info_keys = st.sampled_from(["a", "A", "", "a/b", "%=1", 2, "2"])
values = st.recursive(
    scalars,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(info_keys, inner, max_size=2),
    max_leaves=4,
)
infos = st.lists(st.dictionaries(info_keys, values, max_size=3), min_size=4, max_size=4)


class Playback(gymnasium.Env):
    """Episodes of three steps, whose infos are drawn from a list by the seed."""

    def __init__(self, observation_space, action_space, infos, seen):
        self.observation_space, self.action_space = observation_space, action_space
        self.infos, self.seen = infos, seen

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        self.log = self.seen[seed] = []
        self.seed = seed
        return self.emit(None)

    def step(self, action):
        observation, info = self.emit(action)
        return observation, 1.0, len(self.log) == 4, False, info

    def emit(self, action):
        info = self.infos[(self.seed + len(self.log) * (self.seed % 2)) % 4]
        self.log.append(copy.deepcopy((action, self.observation_space.sample(), info)))
        return copy.deepcopy(self.log[-1][1:])


def same_value(space, stored, given):
    """Equal in structure, shape, dtype and value, where a scalar equals an array of no axes."""
    if isinstance(given, dict):
        return list(stored) == list(given) and all(
            same_value(space, stored[k], given[k]) for k in given
        )
    if isinstance(given, tuple):
        return len(stored) == len(given) and all(
            map(same_value, [space] * len(given), stored, given)
        )
    if given is None or isinstance(given, str):
        return stored == given
    return data_equivalence(np.asarray(stored), np.asarray(given), exact=True)


def plainly(value):
    if isinstance(value, dict):
        return {key: plainly(member) for key, member in value.items()}
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list):
        return [plainly(member) for member in value]
    return "not a number" if value != value else value


@pytest.mark.slow
@settings(max_examples=30)
@given(any_space, any_space, infos, st.sampled_from([".h5", ".h5", ".zarr"]))
def test_round_trip(tmp_path_factory, observation_space, action_space, infos, suffix):
    seen, folder = {}, tmp_path_factory.mktemp("trip")

    def env():
        return Playback(copy.deepcopy(observation_space), action_space, infos, seen)

    with warnings.catch_warnings(action="ignore"):
        # In three sittings, so that columns which were packed apart must be united.
        for count in (1, 2, 4):
            dataset = rlrec.collect(env, folder / f"a{suffix}", episodes=count, resume=True)
        assert rlrec.collect(env, folder / "b.h5", episodes=4).digest == dataset.digest
    assert (dataset.observation_space, dataset.action_space) == (observation_space, action_space)
    for episode in dataset:
        log = seen[episode.seed]
        assert plainly(episode.reset_info) == plainly(log[0][2])
        for t in range(3):
            step, (action, next_observation, info) = episode[t], log[t + 1]
            assert same_value(observation_space, step.observation, log[t][1])
            assert same_value(observation_space, step.next_observation, next_observation)
            assert same_value(action_space, step.action, action)
            assert plainly(step.info) == plainly(info)
