"""What is stored is what the simulator did: its scene, its state, its rate and its rewards."""

import os
import subprocess
import sys

import ale_py  # noqa: F401
import gymnasium
import h5py
import numpy as np
import pytest
from gymnasium.envs.mujoco.reacher_v5 import ReacherEnv
from gymnasium.wrappers import AddRenderObservation

import rlrec
from rlrec.envs.headless import opengl_backend
from rlrec.envs.lookup import find_env
from tests.support import plain
from tests.support.restoring import assert_restores_exactly, without_the_step_before
from tests.support.shell import run

pytestmark = pytest.mark.filterwarnings("ignore")
FREE = {"cameras": ["free"], "pixel_size": "32", "steps": 2}


def test_a_camera_leaves_the_environments_own_frames_alone(tmp_path):
    opengl_backend()
    arguments = {"render_mode": "rgb_array", "camera_name": "track", "width": 40, "height": 40}
    options = {"env_args": arguments, "wrappers": [AddRenderObservation]}
    alone = rlrec.collect("Hopper-v5", tmp_path / "a.h5", steps=2, **options)
    beside = rlrec.collect("Hopper-v5", tmp_path / "b.h5", **options, **FREE)
    np.testing.assert_array_equal(beside.column("observations/state"), alone.column("observations"))


def test_a_camera_has_the_environments_visual_options(tmp_path):
    import mujoco

    opengl_backend()
    arguments = {"visual_options": {int(mujoco.mjtVisFlag.mjVIS_JOINT): True}}
    options = FREE | {"cameras": ["track"]}
    (episode,) = rlrec.collect("Hopper-v5", tmp_path / "a.h5", env_args=arguments, **options)
    view = {"render_mode": "rgb_array", "camera_name": "track", "width": 32, "height": 32}
    with gymnasium.make("Hopper-v5", **arguments, **view) as env:
        env.reset(seed=episode.seed)
        np.testing.assert_array_equal(episode.observations["pixels"]["track"][0], env.render())


DM_CONTROLS_OWN = """
import sys, numpy, rlrec
from dm_control import suite
episode = rlrec.open(sys.argv[1])[0]
env = suite.load("quadruped", "escape", task_kwargs={"random": episode.seed})
env.reset()
assert numpy.array_equal(episode.observations["pixels"][0], env.physics.render(48, 48, camera_id=1))
"""


def test_dm_control_hides_its_rangefinders(tmp_path):
    variables = os.environ | {"MUJOCO_GL": "osmesa"}
    job = ["collect", "dm_control/quadruped-escape-v0", "--steps", 1, "-o", tmp_path / "a.h5"]
    view = ["--pixels", "--pixel-size", 48, "--env-arg", "render_kwargs={'camera_id': 1}"]
    run(*job, *view, env=variables)
    check = [sys.executable, "-c", DM_CONTROLS_OWN, tmp_path / "a.h5"]
    subprocess.run(check, env=variables, check=True)


RESUMES_DM_CONTROL = """
import gymnasium, shimmy
from OpenGL import osmesa
from rlrec.envs.simulator import simulator_of

env = gymnasium.make("dm_control/cartpole-swingup-v0", render_mode="rgb_array")
env.reset(seed=0)
env.render()
simulator_of(env, "--camera").resume_own_context()
assert not osmesa.OSMesaGetCurrentContext()
"""


def test_the_context_of_dm_controls_drawing_thread_is_not_made_current_in_ours():
    variables = os.environ | {"MUJOCO_GL": "osmesa"}
    subprocess.run([sys.executable, "-c", RESUMES_DM_CONTROL], env=variables, check=True)


class Marked(ReacherEnv):
    def render(self):
        self.mujoco_renderer._get_viewer("rgb_array").add_marker(pos=np.zeros(3))
        return super().render()


def test_markers_that_a_camera_cannot_draw_are_refused(tmp_path):
    opengl_backend()
    with pytest.raises(rlrec.RlrecError, match="adds markers.*--pixels"):
        rlrec.collect(Marked, tmp_path / "a.h5", **FREE)


@pytest.mark.parametrize("name", ["Ant-v5", "Humanoid-v5", "AntMaze_UMaze-v5", "AdroitHandPen-v1"])
def test_a_restored_step_is_exact(name, tmp_path):
    (episode,) = rlrec.collect(name, tmp_path / "a.h5", steps=12, sim_state=True)
    env = gymnasium.make(name)
    robot = getattr(env.unwrapped, "ant_env", env.unwrapped)
    assert_restores_exactly(episode, env, lambda: (robot.model, robot.data))


def test_a_restored_step_of_dm_control_is_exact(tmp_path):
    name = "dm_control/walker-walk-v0"
    (episode,) = rlrec.collect(name, tmp_path / "a.h5", steps=12, sim_state=True)
    physics = (env := gymnasium.make(name)).unwrapped.physics
    assert_restores_exactly(episode, env, lambda: (physics.model.ptr, physics.data.ptr))


@pytest.fixture(scope="module")
def meta_world(tmp_path_factory):
    """Two tasks, whose models differ in size."""
    return rlrec.collect(
        "Meta-World/MT1", tmp_path_factory.mktemp("meta-world") / "a.h5", episodes_per_source=3,
        env_args={"num_goals": 2}, sweep={"env_name": ["reach-v3", "handle-press-v3"]},
        max_episode_steps=15, sim_state=True,
    )  # fmt: skip


def test_meta_world_starts_and_goes_on_as_recorded(meta_world):
    episodes, env = [each for each in meta_world if each.source == 0], meta_world.make_env()
    for episode in episodes:
        np.testing.assert_array_equal(env.reset(seed=episode.seed)[0], episode.observations[0])
    assert len({env.reset()[0][-3:].tobytes() for _ in range(3)}) == 3
    assert_restores_exactly(episodes[0], env, compared=without_the_step_before)


def test_the_whole_state_goes_with_its_own_observation_in_d4rl(tmp_path):
    dataset = rlrec.collect("Hopper-v5", tmp_path / "a.h5", episodes=2, sim_state=True)
    rlrec.export(dataset, tmp_path / "d4rl.h5", format="d4rl")
    with h5py.File(tmp_path / "d4rl.h5") as file:  # the state starts with the time, and then qpos
        np.testing.assert_array_equal(
            file["infos/mujoco/state"][:, 2:7], file["observations"][:, :5]
        )
    back = rlrec.import_dataset(tmp_path / "d4rl.h5", tmp_path / "b.h5")
    np.testing.assert_equal(back.column("infos/mujoco"), dataset.column("infos/mujoco"))
    rlrec.export(dataset, tmp_path / "mimic.h5", format="robomimic")
    with h5py.File(tmp_path / "mimic.h5") as file:
        assert file["data/demo_0/states"].shape[1] == 13  # the time, qpos and qvel


@pytest.mark.parametrize(
    ("name", "clock"),
    [
        ("PointMaze_UMaze-v3", lambda env: env.point_env.data.time),
        ("AntMaze_UMaze-v5", lambda env: env.ant_env.data.time),
        ("Humanoid-v5", lambda env: env.data.time),
        ("dm_control/walker-walk-v0", lambda env: env.physics.data.time),
        ("parking-v0", lambda env: env.time),
        ("ALE/Pong-v5", lambda env: env.ale.getEpisodeFrameNumber() / 60),
    ],
)
def test_the_rate_is_that_of_the_simulators_clock(name, clock, tmp_path):
    dataset = rlrec.collect(name, tmp_path / "a.h5", steps=1)
    env = gymnasium.make(find_env(name))
    env.reset(seed=0)
    before = clock(env.unwrapped)
    env.step(dataset[0].actions[0])
    seconds = clock(env.unwrapped) - before
    assert dataset.manifest["sources"][0]["fps"] == pytest.approx(1 / seconds)


@pytest.mark.parametrize(("name", "rate"), [("gym_pusht/PushT-v0", 10), ("phys2d/Pendulum-v0", 20)])
def test_rates_that_are_kept_elsewhere(name, rate, tmp_path):
    assert rlrec.collect(name, tmp_path / "a.h5", steps=1).manifest["sources"][0]["fps"] == rate


def test_the_rate_of_a_stable_baselines3_run(tmp_path):
    from stable_baselines3.common.env_util import make_vec_env

    env = rlrec.Recorder(make_vec_env("Pendulum-v1", 2), tmp_path / "a.h5")
    env.reset()
    env.step(np.zeros((2, 1), np.float32))
    env.close()
    assert plain.manifest(tmp_path / "a.h5")["sources"][0]["fps"] == 20


def test_a_batched_atari_game_is_the_single_one(tmp_path):
    name, arguments = "ALE/SpaceInvaders-v5", {"repeat_action_probability": 0.0}

    def record(file, **more):
        return rlrec.collect(
            name, tmp_path / file, vector=True, num_envs=1, episodes=1, max_episode_steps=200,
            env_args=arguments | {"noop_max": 0} | more,
        )  # fmt: skip

    dataset, env = record("a.h5"), gymnasium.make(name, **arguments)
    env.reset(seed=0)
    rewards = [env.step(action)[1] for action in dataset[0].actions]
    assert dataset[0].rewards.tolist() == rewards and max(rewards) > 1
    assert dataset.manifest["sources"][0]["fps"] == 15
    assert record("b.h5", reward_clipping=True)[0].rewards.tolist() == np.sign(rewards).tolist()
