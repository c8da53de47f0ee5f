"""Rendering without a display, and MuJoCo's state."""

import gc
import os
import subprocess
import sys

import cv2
import gymnasium
import h5py
import numpy as np
import pytest

import rlrec
from rlrec.base.literals import Size
from rlrec.envs.make import make_env
from rlrec.filters.resample import resize
from rlrec.options.recipe import EnvSettings


def with_pixels(name, size="48x32", **settings):
    return make_env(EnvSettings(name, pixels=True, pixel_size=size, **settings))


def frames(env, seed, steps=3):
    env.action_space.seed(seed)
    yield env.reset(seed=seed)[0]["pixels"]
    for _ in range(steps):
        yield env.step(env.action_space.sample())[0]["pixels"]


def run_without_display(folder, command, **variables):
    unset = ("DISPLAY", "WAYLAND_DISPLAY", "MUJOCO_GL", "PYOPENGL_PLATFORM", "SDL_")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(unset)}
    return subprocess.run(
        [sys.executable, "-m", "rlrec", "collect", *command.split()],
        cwd=folder,
        env=kept | variables,
        capture_output=True,
        text=True,
    )


def test_resizing_agrees_with_opencv_but_for_rounding():
    frame = np.random.default_rng(0).integers(0, 256, (210, 160, 3), np.uint8)
    theirs = cv2.resize(frame, (84, 64), interpolation=cv2.INTER_AREA).astype(int)
    assert np.abs(resize(frame[None], Size(84, 64), 1)[0] - theirs).max() <= 1


def test_a_state_based_expert_yields_the_frames_of_its_own_run(tmp_path):
    options = {"policy": "heuristic", "episodes": 1, "max_episode_steps": 30}
    rlrec.collect("CartPole-v1", tmp_path / "state.h5", **options).close()
    out = tmp_path / "pixels.h5"
    rlrec.collect("CartPole-v1", out, pixels=True, pixel_size="60x40", **options).close()
    env = gymnasium.make("CartPole-v1", render_mode="rgb_array")
    with h5py.File(tmp_path / "state.h5") as plain, h5py.File(out) as file:
        np.testing.assert_array_equal(file["observations/state"], plain["observations"])
        env.reset(seed=int(file["episodes/seeds"][0]))
        stored = [*file["observations/pixels"], file["episodes/final_observations/pixels"][0]]
        for frame, action in zip(stored, [None, *file["actions"]], strict=True):
            if action is not None:
                env.step(action)
            means = env.render().reshape(40, 10, 60, 10, 3).mean(axis=(1, 3))
            np.testing.assert_array_equal(frame, np.floor(means + 0.5))


@pytest.mark.parametrize("name", ["Pendulum-v1", "Taxi", "Reacher-v5", "InvertedDoublePendulum-v5"])
def test_frames_depend_on_the_seed_alone(name):
    with with_pixels(name) as alone:
        expected = list(frames(alone, seed=1))
    assert np.ptp(expected[0]) > 50 and not np.array_equal(expected[0], expected[-1])

    used, other = with_pixels(name), with_pixels("Pusher-v5", "20x20")
    list(frames(used, seed=2))
    in_turn = [frame for frame, _ in zip(frames(used, seed=1), frames(other, seed=3))]
    np.testing.assert_array_equal(in_turn, expected)

    used.reset(seed=0)
    other.close()
    del other
    gc.collect()
    np.testing.assert_array_equal(list(frames(used, seed=1)), expected)
    used.close()


def test_mujoco_renders_in_software_what_gymnasium_would(tmp_path):
    command = "HalfCheetah-v5 -o out.h5 --steps 3 --pixels --pixel-size 48x32"
    result = run_without_display(tmp_path, command)
    assert result.returncode == 0, result.stderr
    assert os.listdir(tmp_path) == ["out.h5"]

    arguments = {"width": 48, "height": 32, "camera_name": "track"}
    # Gymnasium's own frames. The wrapper around them is there to manage the OpenGL context.
    with with_pixels("HalfCheetah-v5", None, env_args=arguments) as env:
        with h5py.File(tmp_path / "out.h5") as file:
            stored, actions = file["observations/pixels"][:], file["actions"][:]
            env.unwrapped.reset(seed=int(file["episodes/seeds"][0]))
        for frame, action in zip(stored, actions, strict=True):
            np.testing.assert_array_equal(frame, env.unwrapped.render())
            env.unwrapped.step(action)


def test_the_camera_follows_a_robot_that_has_run_off():
    with with_pixels("Hopper-v5") as env:
        robot = env.unwrapped
        robot.set_state(robot.data.qpos + np.eye(6)[0] * 10, robot.data.qvel)
        red, green, _ = np.moveaxis(env.render().astype(int), -1, 0)
    assert (red > green + 20).sum() > 5  # nothing but the robot is brown


@pytest.mark.parametrize(
    ("variables", "library"),
    [
        ({"MUJOCO_GL": "egl", "__EGL_VENDOR_LIBRARY_FILENAMES": "none.json"}, "libEGL"),
        ({"MUJOCO_GL": "glfw"}, "libOSMesa"),
    ],
)
def test_a_renderer_that_cannot_start_names_the_library(tmp_path, variables, library):
    result = run_without_display(tmp_path, "Reacher-v5 -o a.h5 --steps 1 --pixels", **variables)
    assert result.returncode == 1
    assert library in result.stderr and "Traceback" not in result.stderr


def test_any_step_is_restored_from_the_simulators_state(tmp_path):
    out = tmp_path / "hopper.h5"
    rlrec.collect("Hopper-v5", out, episodes=1, sim_state=True).close()
    robot = gymnasium.make("Hopper-v5").unwrapped
    with h5py.File(out) as file:
        qpos, qvel = (
            np.concatenate([file[f"episodes/reset_infos/{key}"], file[f"infos/{key}"]])
            for key in ("qpos", "qvel")
        )
        after = np.concatenate([file["observations"][1:], file["episodes/final_observations"]])
        for step in reversed(range(len(after))):
            robot.reset(seed=0)
            robot.set_state(qpos[step], qvel[step])
            observation, reward, *_ = robot.step(file["actions"][step])
            np.testing.assert_allclose(observation, after[step], atol=1e-6)
            assert reward == pytest.approx(file["rewards"][step], abs=1e-6)


def test_a_frame_is_rendered_again_from_the_simulators_state():
    with with_pixels("Reacher-v5", "64x64", sim_state=True) as env:
        first, info = env.reset(seed=4)
        assert not np.array_equal(env.reset(seed=5)[0]["pixels"], first["pixels"])
        env.unwrapped.set_state(info["qpos"], info["qvel"])
        np.testing.assert_array_equal(env.render(), first["pixels"])


def test_the_spec_rebuilds_pixels_and_state():
    with with_pixels("Reacher-v5", sim_state=True, action_repeat=2) as env:
        expected = list(frames(env, seed=1))
        spec = type(env.spec).from_json(env.spec.to_json())
    with gymnasium.make(spec) as rebuilt:
        np.testing.assert_array_equal(list(frames(rebuilt, seed=1)), expected)
        assert "qpos" in rebuilt.reset(seed=0)[1]
