"""Environments that the seed of `reset` does not determine."""

import functools
import itertools
import sys
import warnings

import gymnasium
import h5py
import numpy as np
import pytest
from gymnasium.envs.toy_text import frozen_lake

import rlrec
from tests.support.envs import Walk

THIS = __file__


class SeededWhenBuilt(Walk):
    """As Meta-World's are."""

    def __init__(self, seed=0):
        super().__init__(length=4)
        self.rng = np.random.default_rng(seed)

    def observe(self):
        return self.rng.random(2)


class NeverSeeded(SeededWhenBuilt):
    def __init__(self):
        super().__init__()


class SeededBothWays(Walk):
    built = 0

    def __init__(self, seed=None):
        super().__init__()
        type(self).built += 1


def still(observation):
    return 0


@pytest.fixture(params=["factory", "registered"])
def seeded_when_built(request):
    if request.param == "factory":
        yield f"{THIS}:SeededWhenBuilt"
        return
    gymnasium.register("SeededWhenBuilt-v0", SeededWhenBuilt)
    yield "SeededWhenBuilt-v0"
    del gymnasium.registry["SeededWhenBuilt-v0"]


@pytest.mark.parametrize("given", [0, 5])
def test_an_environment_seeded_when_built_gives_distinct_repeatable_episodes(
    seeded_when_built, given, tmp_path
):
    def collect(name, **options):
        arguments = {"seed": given} if given else {}
        with pytest.warns(rlrec.RlrecWarning, match="built anew for each episode"):
            return rlrec.collect(seeded_when_built, tmp_path / name, env_args=arguments, **options)

    whole = collect("whole.h5", episodes=6)
    for episode in whole:
        expected = np.random.default_rng(episode.seed ^ given).random((4, 2))
        np.testing.assert_array_equal(episode.observations, expected)
    shards = [collect(f"{index}.h5", episodes=6, shard=(index, 2)) for index in range(2)]
    assert rlrec.concat(shards, tmp_path / "joined.h5").digest == whole.digest
    collect("resumed.h5", episodes=2)
    assert collect("resumed.h5", episodes=6, resume=True).digest == whole.digest
    with pytest.warns(rlrec.RlrecWarning, match="built anew"):
        assert rlrec.verify(whole.path, replay=True, trust_code=True)["problems"] == []


@pytest.mark.filterwarnings("ignore:.*built anew")
def test_workers_give_those_episodes_too(tmp_path):
    env = f"{THIS}:SeededWhenBuilt"
    spread = rlrec.collect(env, tmp_path / "a.h5", episodes=8, workers=2)
    assert spread.digest == rlrec.collect(env, tmp_path / "b.h5", episodes=8).digest


def test_an_environment_that_heeds_reset_is_not_built_for_each_episode(out):
    SeededBothWays.built = 0
    with warnings.catch_warnings(action="error"):
        rlrec.collect(SeededBothWays, out, episodes=50)
    assert SeededBothWays.built < 10


def test_repeats_under_other_seeds_are_named_by_concat_and_verify(tmp_path):
    with pytest.warns(rlrec.RlrecWarning, match="cannot be repeated"):
        shards = [
            rlrec.collect(NeverSeeded, tmp_path / f"{i}.h5", episodes=6, shard=(i, 2), policy=still)
            for i in range(2)
        ]
    with pytest.warns(rlrec.RlrecWarning, match="3 repeats. Their seeds differ"):
        joined = rlrec.concat(shards, tmp_path / "joined.h5")
    (warning,) = rlrec.verify(joined.path)["warnings"]
    assert (
        "3 episodes of 6 only repeat earlier ones: episode 3 has the content of episode 0"
        in warning
    )


class DrawsWhenBuilt(Walk):
    def __init__(self):
        super().__init__()
        self.layout = np.random.default_rng().random()

    def reward(self):
        return self.layout


@pytest.mark.parametrize("options", [{}, {"episode_timeout": 60}], ids=["here", "in a worker"])
def test_a_constructor_that_draws_unseeded_numbers_warns(tmp_path, options):
    with pytest.warns(rlrec.RlrecWarning, match="constructor draws unseeded numbers"):
        rlrec.collect(f"{THIS}:DrawsWhenBuilt", tmp_path / "a.h5", episodes=9, **options)


def test_frozen_lake_warns_of_a_random_map_and_not_of_a_named_one(out, monkeypatch):
    seeds, generate = iter(range(100)), frozen_lake.generate_random_map
    monkeypatch.setattr(frozen_lake, "generate_random_map", lambda: generate(seed=next(seeds)))
    with pytest.warns(rlrec.RlrecWarning, match="constructor draws unseeded numbers"):
        rlrec.collect("FrozenLake-v1", out, episodes=20, env_args={"map_name": None})
    with warnings.catch_warnings(action="error"):
        rlrec.collect(
            "FrozenLake-v1", out, episodes=20, env_args={"map_name": "8x8"}, overwrite=True
        )


class Maze(Walk):
    """Its layout is the constructor's. It heeds the seed of reset, and also counts its episodes."""

    open_instances = 0

    def __init__(self, seed=0):
        super().__init__(length=2)
        assert not Maze.open_instances, "only one at a time"
        Maze.open_instances += 1
        self.goal, self.resets = np.random.default_rng(seed).random(), itertools.count()

    def reset(self, **arguments):
        self.count = next(self.resets)
        return super().reset(**arguments)

    def observe(self):
        return np.array([self.goal, self.count + self.np_random.random()])

    def close(self):
        Maze.open_instances -= 1


def test_an_environment_that_heeds_reset_keeps_its_constructors_seed_and_is_alone(out):
    with pytest.warns(rlrec.RlrecWarning, match="state carries over"):
        dataset = rlrec.collect(Maze, out, episodes=3, env_args={"seed": 7})
    assert set(dataset.column("observations")[:, 0]) == {np.random.default_rng(7).random()}


class Logged(gymnasium.Wrapper):
    def __init__(self, env, path, how):
        super().__init__(env)
        self.path, self.resets = path, 0
        self.file = h5py.File(path, "w") if how == "held open" else path.write_text("")

    def reset(self, **arguments):
        self.resets += 1
        return self.env.reset(**arguments)

    def close(self):
        if self.file:
            self.file.close()
        with open(self.path, "a") as file:
            file.write(f"{self.resets} resets")


@pytest.mark.parametrize("how", ["held open", "opened each time"])
def test_probing_leaves_the_log_that_the_run_wrote(tmp_path, how):
    wrapper = functools.partial(Logged, path=tmp_path / "log", how=how)
    with warnings.catch_warnings(action="error"):
        rlrec.collect(Walk, tmp_path / "a.h5", episodes=100, wrappers=[wrapper])
    assert (tmp_path / "log").read_bytes().endswith(b"101 resets")  # one is the probe's


def test_a_second_instance_that_exits_does_not_cost_the_run(out):
    builds = itertools.count()
    assert len(rlrec.collect(lambda: sys.exit(1) if next(builds) else Walk(), out, episodes=3)) == 3
