"""gymnax, Craftax, Brax and Playground, each against a plain loop over its own calls."""

import contextlib
import functools

import gymnax
import jax
import numpy as np
import pytest
from brax import envs
from craftax.craftax_env import make_craftax_env_from_name
from mujoco_playground import registry

import rlrec
from rlrec.envs.functional import compiling
from rlrec.envs.headless import new_opengl_context
from tests.core.recording.test_every_loop import replays
from tests.jax.plain_loops import QUICK_COMPILING, assert_follows, key_at
from tests.support.shell import run

CRAFTAX = "Craftax-Classic-Symbolic-v1"


@pytest.mark.parametrize(
    ("task", "settings"),
    [("CartPole-v1", {"gravity": 5.0}), ("Catch-bsuite", {}), ("FourRooms-misc", {})],
)
def test_gymnax(tmp_path, task, settings):
    options = {"episodes": 30, "num_envs": 20, "max_episode_steps": 20}
    dataset = rlrec.collect(f"gymnax/{task}", tmp_path / "a.zarr", env_args=settings, **options)
    env, parameters = gymnax.make(task)
    parameters = parameters.replace(max_steps_in_episode=20, **settings)

    def step(state, action, key):
        _, state, reward, terminated, _, info = env.step(key, state, action, parameters)
        own = {
            name: info[name]
            for name in info.keys() - {"terminated", "truncated", "final_observation"}
        }
        return state, info["final_observation"], reward, terminated, own

    for episode in dataset:
        assert_follows(episode, lambda key: env.reset(key, parameters)[::-1], step)
        assert episode.truncateds[-1] == (len(episode) == 20)
    assert rlrec.verify(dataset, replay=True)["ok"]


def test_craftax_in_late_lanes_and_at_its_time_limit(tmp_path):
    options = {"episodes": 24, "num_envs": 24, "max_episode_steps": 130}
    dataset = rlrec.collect(f"craftax/{CRAFTAX}", tmp_path / "a.h5", **options)
    env = make_craftax_env_from_name(CRAFTAX, auto_reset=False)
    parameters = env.default_params.replace(max_timesteps=130)
    own_reset, own_step = (
        jax.jit(functools.partial(call, params=parameters), compiler_options=QUICK_COMPILING)
        for call in (env.reset, env.step)
    )

    def step(state, action, key):
        observation, state, reward, done, info = own_step(key, state, action)
        is_in_lava = state.map[tuple(state.player_position)] == 14
        has_died = (state.player_health <= 0) | is_in_lava
        assert done == (has_died or state.timestep == 130)
        return state, observation, reward, has_died, info

    ended = [
        next(e for e in list(dataset)[8:] if e.terminateds[-1] == each) for each in (True, False)
    ]
    for episode in ended:
        assert_follows(episode, lambda key: own_reset(key)[::-1], step)
    assert [each.truncateds[-1] for each in ended] == [False, True]

    one = rlrec.select(dataset, tmp_path / "one.h5", where=lambda e: e.index == ended[0].index)
    frames = rlrec.replay(one, tmp_path / "drawn.h5", pixels=True)[0].observations["pixels"]
    assert (
        frames.shape[1:] == (144, 144, 3) and frames.std() > 20 and (frames[0] != frames[-1]).any()
    )


def test_craftax_is_refused_if_it_is_compiled_as_jax_would(tmp_path, monkeypatch):
    """If this fails with a later JAX, that has mended the fault, and the option can go."""
    monkeypatch.setattr(compiling, "compiler_options", lambda device: QUICK_COMPILING)
    with pytest.raises(rlrec.RlrecError, match="compiles it wrongly"):
        rlrec.collect(f"craftax/{CRAFTAX}", tmp_path / "a.h5", episodes=1)


def test_xla_knows_the_options_for_a_gpu():
    lowered = jax.jit(lambda x: x + 1).lower(1)
    assert lowered.compile(compiling.compiler_options("cuda"))(1) == 2


def assert_follows_states(episode, reset, step):
    """Compares an episode of Brax or Playground with a loop over the simulator's own states."""

    def begin(key):
        state = reset(key)
        return state, state.obs

    def advance(state, action, key):
        state = step(state, action)
        return state, state.obs, state.reward, state.done, state.metrics | state.info

    assert_follows(episode, begin, advance, tolerance=1e-3)


def test_brax(tmp_path):
    options = {"episodes": 40, "num_envs": 12, "env_args": {"backend": "spring"}}
    dataset = rlrec.collect("brax/hopper", tmp_path / "a.h5", max_episode_steps=25, **options)
    env = envs.get_environment("hopper", backend="spring")
    reset, step = jax.jit(env.reset), jax.jit(env.step)
    for episode in list(dataset)[9:15]:
        assert_follows_states(episode, reset, step)
    assert {(each.terminateds[-1], each.truncateds[-1]) for each in dataset} == {
        (True, False),
        (False, True),
    }
    assert len({each.observations[0].tobytes() for each in dataset}) == 40
    assert replays(dataset) == 40
    source = dataset.manifest["sources"][0]
    assert source["fps"] == 125 and {"jax", "jaxlib", "brax", "mujoco"} <= source["versions"].keys()


def test_playground_and_its_frames(tmp_path, monkeypatch):
    monkeypatch.setenv("MUJOCO_GL", "osmesa")
    options = {"episodes": 3, "num_envs": 3, "env_args": {"episode_length": 30, "ctrl_dt": 0.02}}
    dataset = rlrec.collect("playground/CartpoleBalance", tmp_path / "a.h5", **options)
    env = registry.load("CartpoleBalance", config_overrides={"impl": "jax", "ctrl_dt": 0.02})
    reset, step = jax.jit(env.reset), jax.jit(env.step)
    for episode in dataset:
        assert_follows_states(episode, reset, step)
        assert len(episode) == 30 and episode.truncateds[-1] and not episode.terminateds[-1]

    flags = "--camera", "fixed", "--pixel-size", 64
    assert "Exception" not in run("replay", dataset.path, *flags, "-o", tmp_path / "b.h5").stderr
    drawn = rlrec.open(tmp_path / "b.h5")[2]
    np.testing.assert_array_equal(drawn.observations["state"], dataset[2].observations)
    states = [reset(key_at(drawn, "reset"))]
    for action in drawn.actions:
        states.append(step(states[-1], action))
    with contextlib.ExitStack() as stack:  # MuJoCo chose no OpenGL library when it was imported
        stack.callback(new_opengl_context(64, 64).free)
        first, last = env.render([states[0], states[-1]], 64, 64, camera="fixed")
    frame = drawn.final_observation["pixels"]["fixed"].astype(int)
    assert abs(frame - last).mean() < 0.1 * abs(frame - first).mean()


def test_a_factory_may_give_a_librarys_environment_but_not_its_training_wrappers(tmp_path):
    assert (
        len(rlrec.collect(lambda: envs.get_environment("fast"), tmp_path / "a.h5", episodes=2)) == 2
    )
    assert (
        len(rlrec.collect(lambda: gymnax.make("Catch-bsuite"), tmp_path / "b.h5", episodes=2)) == 2
    )
    with pytest.raises(rlrec.RlrecError, match="training wrapper AutoResetWrapper"):
        rlrec.collect(lambda: envs.create("fast"), tmp_path / "c.h5", episodes=2)


def test_the_families_are_listed():
    listed = rlrec.list_envs()
    ids = {each["id"] for each in listed["envs"]}
    assert {"gymnax/Pendulum-v1", f"craftax/{CRAFTAX}", "brax/ant", "playground/CheetahRun"} <= ids
    assert {"ManiSkill", "mjlab", "Isaac Lab"} <= {each["family"] for each in listed["missing"]}
    assert {each["id"].split("/")[0] for each in rlrec.list_envs("brax")["envs"]} == {"brax"}
