"""No resume, worker or shard records another policy or environment under an existing source."""

import os
from pathlib import Path

import numpy as np
import pytest

import rlrec
from tests.core.commands.helpers import edit_manifest
from tests.support.envs import Walk
from tests.support.shell import ENVS, run

AGENT = """
import numpy as np

def act(observation):
    return int(np.load("w.npy") @ observation > 0)
"""
PLANET = """
import gymnasium
from constants import GRAVITY

def make():
    return gymnasium.make("Pendulum-v1", g=GRAVITY)
"""
GOOD, BAD = [0.1, 0.3, 3, 1], [0, 0, -1, 0]
SCRIPTED = {"env": "CartPole-v1", "policy": "agent.py:act", "max_episode_steps": 40}
# Two random maps can be alike near the start, which is all that a few trial episodes visit.
DISTINCT_MAP = {
    "env": "FrozenLake-v1",
    "env_args": {"map_name": None},
    "wrappers": [f"{ENVS}:with_unseeded_bonus"],
}

pytestmark = pytest.mark.filterwarnings("ignore::rlrec.RlrecWarning")


@pytest.fixture(autouse=True)
def scripts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")  # an edit can come within the same second
    Path("agent.py").write_text(AGENT)
    np.save("w.npy", GOOD)


def files_under(folder="."):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize("episodes", [4, 8])
@pytest.mark.parametrize("options", [{}, {"workers": 2}, {"vector": True, "num_envs": 2}], ids=str)
@pytest.mark.slow
def test_a_resume_with_other_weights_is_refused(episodes, options):
    digest = rlrec.collect(output="a.h5", episodes=4, **SCRIPTED, **options).digest
    np.save("w.npy", BAD)
    with pytest.raises(rlrec.RlrecError, match="the policy acts differently.*--allow-changes"):
        rlrec.collect(output="a.h5", episodes=episodes, resume=True, **SCRIPTED, **options)
    assert rlrec.open("a.h5").digest == digest
    np.save("w.npy", GOOD)
    resumed = rlrec.collect(output="a.h5", episodes=episodes, resume=True, **SCRIPTED, **options)
    assert resumed.lengths.tolist() == [40] * episodes


@pytest.mark.parametrize("options", [{}, {"workers": 2}, {"min_length": 2}], ids=str)
@pytest.mark.slow
def test_allow_changes_goes_on_as_a_new_source(options):
    def resume(episodes, **more):
        return rlrec.collect(output="a.h5", episodes=episodes, resume=True, **recipe, **more)

    recipe = SCRIPTED | options
    resume(3)
    np.save("w.npy", BAD)
    assert len(resume(3, allow_changes=True, meta={"a": 1}).manifest["sources"]) == 1
    resume(5, allow_changes=True)
    dataset = resume(7)  # the change is now the run's own
    assert dataset.column("episodes/sources").tolist() == [0] * 3 + [1] * 4
    assert dataset[3:].digest == rlrec.collect(output="b.h5", episodes=7, **recipe)[3:].digest
    assert rlrec.verify(dataset, replay=True)["ok"]
    assert len(rlrec.concat([dataset[:4], dataset[4:]], "c.h5").manifest["sources"]) == 2
    with pytest.raises(rlrec.RlrecError, match="with one recipe"):
        rlrec.recipe_of(dataset)


def test_allow_changes_takes_another_argument_but_not_another_seed():
    rlrec.collect("Pendulum-v1", "a.h5", episodes=1)
    more = {"episodes": 2, "resume": True, "allow_changes": True}
    with pytest.raises(rlrec.RlrecError, match="seed was 0") as refusal:
        rlrec.collect("Pendulum-v1", "a.h5", seed=1, **more)
    assert "--allow-changes" not in str(refusal.value)
    dataset = rlrec.collect("Pendulum-v1", "a.h5", env_args={"g": 2.0}, **more)
    assert dataset.make_env(dataset[1].source).unwrapped.g == 2
    assert rlrec.verify(dataset, replay=True)["ok"]


@pytest.mark.slow
def test_an_edit_to_an_imported_module_is_named_and_a_harmless_one_goes_on():
    Path("planet.py").write_text(PLANET)
    Path("constants.py").write_text("GRAVITY = 10.0")
    job = "collect", "planet.py:make", "--resume", "-o", "a.h5", "--episodes"
    run(*job, 2)
    for gravity in (2.0, 10.00001):
        Path("constants.py").write_text(f"GRAVITY = {gravity}")
        refusal = run(*job, 4, status=1).stderr
        assert "the environment gives another" in refusal and "constants.py was edited" in refusal
    Path("constants.py").write_text("GRAVITY = 10.0  # as on Earth, nearly")
    run(*job, 4)
    assert rlrec.open("a.h5").digest == rlrec.collect("Pendulum-v1", "b.h5", episodes=4).digest


def test_a_change_that_shows_only_late_in_an_episode_is_found(monkeypatch):
    rlrec.collect(Walk, "a.h5", episodes=2, env_args={"length": 300})
    monkeypatch.setattr(Walk, "reward", lambda self: 0.1 * self.t + self.t // 300)
    with pytest.raises(rlrec.RlrecError, match="step 299 of episode 0.*another reward"):
        rlrec.collect(Walk, "a.h5", episodes=2, env_args={"length": 300}, resume=True)


class Chaotic(Walk):
    """The logistic map, in which a difference in the last bit soon takes over."""

    nudge = 0.0

    def observe(self):
        self.x = 3.99 * self.x * (1 - self.x) if self.t else self.np_random.random()
        self.x *= 1 + self.nudge
        return np.array([self.t, self.x])


@pytest.mark.parametrize("nudge", [2e-16, 1e-7])
def test_the_rounding_of_another_processor_does_not_block_a_resume(nudge, monkeypatch):
    options = {"env_args": {"length": 200}, "resume": True}
    before = rlrec.collect(Chaotic, "a.h5", episodes=4, **options).column("observations")
    monkeypatch.setattr(Chaotic, "nudge", nudge)
    after = rlrec.collect(Chaotic, "b.h5", episodes=4, **options).column("observations")
    assert np.abs(before - after).max() > 0.5
    assert len(rlrec.collect(Chaotic, "a.h5", episodes=5, **options).manifest["sources"]) == 1


class Unseeded(Walk):
    def observe(self):
        return np.array([self.t, os.urandom(1)[0]], float)


class Leaky(Walk):
    resets = 0

    def observe(self):
        self.resets += not self.t
        return np.array([self.t, self.resets], float)


@rlrec.batched
def sampling(observations):
    return np.random.randint(3, size=len(observations))


@pytest.mark.parametrize(
    "recipe", [{"env": Unseeded}, {"env": Leaky}, {"env": Walk, "policy": sampling, "num_envs": 4}]
)
@pytest.mark.parametrize("options", [{}, {"workers": 2}], ids=str)
@pytest.mark.slow
def test_a_source_that_never_repeated_does_not_block_a_resume(recipe, options):
    rlrec.collect(output="a.h5", episodes=12, **recipe, **options)
    assert len(rlrec.collect(output="a.h5", episodes=16, resume=True, **recipe, **options)) == 16


def test_a_source_that_never_repeated_does_not_hide_a_change_to_another():
    noisy = {"policy": lambda observation: os.urandom(1)[0] % 2}
    recipe = SCRIPTED | {"sources": [noisy, {}], "resume": True}
    rlrec.collect(output="a.h5", episodes=8, **recipe)
    np.save("w.npy", BAD)
    with pytest.raises(rlrec.RlrecError, match="the policy acts differently"):
        rlrec.collect(output="a.h5", episodes=10, **recipe)


@pytest.mark.parametrize(
    "options", [{"workers": 2}, {"shards": 2}, {"shard": (0, 2)}, {"num_envs": 2}], ids=str
)
def test_a_random_map_is_not_drawn_several_times_for_one_source(options):
    output = "out" if "shards" in options else "out.h5"
    with pytest.raises(rlrec.RlrecError, match="when it is built|each time that it is built"):
        rlrec.collect(output=output, episodes=20_000, **DISTINCT_MAP, **options)
    assert not os.path.exists(output) or not os.listdir(output)


def test_a_random_map_does_not_resume():
    rlrec.collect(output="a.h5", episodes=50, **DISTINCT_MAP)
    with pytest.raises(rlrec.RlrecError, match="another policy or environment"):
        rlrec.collect(output="a.h5", episodes=100, resume=True, **DISTINCT_MAP)


def holes_by_source(dataset):
    """For each source, the cells that have both ended an episode and been walked through."""
    for source in np.unique(dataset.column("episodes/sources")):
        own = dataset.filter(lambda episode, source=source: episode.source == source)
        holes = {int(each.final_observation) for each in own if each.terminateds[-1]}
        yield holes & set(own.column("observations").tolist())


@rlrec.batched
def wandering(observations, rngs):
    return np.array([rng.integers(4) for rng in rngs])


def test_episodes_do_not_run_side_by_side_on_different_maps_unasked():
    dataset = rlrec.collect(output="a.h5", episodes=200, policy=wandering, **DISTINCT_MAP)
    assert list(holes_by_source(dataset)) == [set()]


@pytest.mark.parametrize("options", [{"workers": 2}, {"shards": 2}], ids=str)
@pytest.mark.slow
def test_allow_changes_makes_a_source_of_each_map(options):
    output = "out" if "shards" in options else "out.h5"
    dataset = rlrec.collect(
        output=output, episodes=10_000, allow_changes=True, **DISTINCT_MAP, **options
    )
    assert dataset.complete and not any(holes_by_source(dataset))


def test_a_map_that_is_drawn_again_after_a_failure_is_refused():
    def stumbling(observation, rng, step):
        return int(rng.integers(4)) // (step > 0 or rng.random() > 0.1)

    with pytest.raises(rlrec.RlrecError, match="built again after an episode failed"):
        rlrec.collect(output="a.h5", episodes=60, policy=stumbling, max_failures=60, **DISTINCT_MAP)


def test_running_statistics_are_not_started_again_under_one_source():
    recipe = {"env": "CartPole-v1", "wrappers": "gymnasium.wrappers:NormalizeObservation"}
    rlrec.collect(output="a.h5", episodes=3, **recipe)
    assert len(rlrec.collect(output="a.h5", episodes=3, resume=True, **recipe)) == 3
    for output, more in (("a.h5", {"resume": True}), ("b.h5", {"workers": 2})):
        with pytest.raises(rlrec.RlrecError, match="wrapper NormalizeObservation"):
            rlrec.collect(output=output, episodes=6, **recipe, **more)


def test_a_shard_with_other_weights_is_refused_beside_its_run_and_when_they_are_joined():
    rlrec.collect(output="parts/0.h5", episodes=4, shard=(0, 2), **SCRIPTED)
    np.save("w.npy", BAD)
    second = SCRIPTED | {"episodes": 4, "shard": (1, 2)}
    with pytest.raises(rlrec.RlrecError, match="Shard 1 would not record what the other shards"):
        rlrec.collect(output="parts/1.h5", **second)
    rlrec.collect(output="elsewhere/1.h5", **second)
    apart = ["parts/0.h5", "elsewhere/1.h5"]
    with pytest.raises(rlrec.RlrecError, match="the policy acts differently.*--allow-mixed"):
        rlrec.concat(apart, "all.h5")
    rlrec.collect(output="parts/1.h5", allow_changes=True, **second)
    for joined in (rlrec.open("parts"), rlrec.concat(apart, "all.h5", allow_mixed=True)):
        assert joined.complete and joined.column("episodes/sources").tolist() == [0, 0, 1, 1]


@pytest.mark.parametrize("change", ["weights", "script"])
@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.slow
def test_a_refused_resume_of_a_folder_writes_nothing(change, workers):
    options = SCRIPTED | {"episodes": 6, "shards": 3, "resume": True, "workers": workers}
    rlrec.collect(output="sh", **options)
    os.remove("sh/shard-00000-of-00003.h5")
    before = files_under("sh")
    if change == "weights":
        np.save("w.npy", BAD)
    else:
        Path("agent.py").write_text(AGENT.replace(">", "<"))
    with pytest.raises(rlrec.RlrecError, match="Cannot resume.*--allow-changes"):
        rlrec.collect(output="sh", **options)
    assert files_under("sh") == before
    dataset = rlrec.collect(output="sh", allow_changes=True, **options)
    assert dataset.complete and dataset.column("episodes/sources").tolist() == [0, 0, 1, 1, 1, 1]


def test_shards_that_were_drawn_by_different_renderers_are_not_joined():
    rlrec.collect("CartPole-v1", "sh", episodes=2, shards=2)
    for shard, renderer in zip(sorted(Path("sh").iterdir()), ("osmesa", "egl")):
        edit_manifest(shard, lambda m, r=renderer: m["sources"][0]["versions"].update(opengl=r))
    assert "egl in place of osmesa" in run("verify", "sh", status=1).stderr


PAINTED = """
import numpy as np
from gymnasium.envs.classic_control import CartPoleEnv

class Painted(CartPoleEnv):
    def render(self):
        return np.full((48, 48, 3), np.load("shade.npy"), np.uint8)
"""


@pytest.mark.parametrize(
    ("first", "then"),
    [
        ({"output": "a.h5", "episodes": 2}, {"output": "a.h5", "episodes": 4, "resume": True}),
        ({"output": "0.h5", "episodes": 4, "shard": (0, 2)},
         {"output": "1.h5", "episodes": 4, "shard": (1, 2)}),
    ],
    ids=["resume", "shard"],
)  # fmt: skip
def test_a_change_to_the_frames_alone_is_refused(first, then):
    Path("painted.py").write_text(PAINTED)
    np.save("shade.npy", 100)
    rlrec.collect("painted.py:Painted", pixels=True, **first)
    np.save("shade.npy", 120)
    with pytest.raises(rlrec.RlrecError, match="another observation"):
        rlrec.collect("painted.py:Painted", pixels=True, **then)
    np.save("shade.npy", 100)
    assert rlrec.collect("painted.py:Painted", pixels=True, **then).complete
