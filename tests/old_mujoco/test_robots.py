"""Cameras and simulator state in the environments that need an older MuJoCo."""

import gymnasium
import gymnasium_robotics  # noqa: F401
import h5py
import mujoco
import numpy as np
import pytest
import robosuite
from robosuite.wrappers import GymWrapper

import rlrec
from tests.support.restoring import assert_restores_exactly, without_the_step_before

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize(
    ("name", "camera"), [("FetchPickAndPlace-v4", "external_camera_0"), ("HandReach-v3", "free")]
)
def test_a_camera_shows_what_render_would(name, camera, tmp_path):
    options = {"episodes": 2, "max_episode_steps": 3}
    drawn = rlrec.collect(name, tmp_path / "a.h5", cameras=[camera], pixel_size="64", **options)
    plain = rlrec.collect(name, tmp_path / "b.h5", **options)
    np.testing.assert_equal(drawn.column("observations/state"), plain.column("observations"))

    with gymnasium.make(name, render_mode="rgb_array", width=64, height=64) as env:
        model, renderer = env.unwrapped.model, env.unwrapped.mujoco_renderer
        mujoco.mjv_defaultFreeCamera(model, renderer._get_viewer("rgb_array").cam)
        renderer.camera_id = -1 if camera == "free" else model.camera(camera).id
        for episode, t in ((drawn[0], 0), (drawn[1], 0), (drawn[1], 2)):
            env.reset(seed=episode.seed)  # for each frame, since `render` changes the next step
            for action in episode.actions[:t]:
                env.step(action)
            np.testing.assert_array_equal(episode.observations["pixels"][camera][t], env.render())


def test_a_step_of_fetch_is_restored_exactly(tmp_path):
    name = "FetchPickAndPlace-v4"
    (episode,) = rlrec.collect(name, tmp_path / "a.h5", steps=15, sim_state=True)
    assert_restores_exactly(episode, gymnasium.make(name))


def test_a_step_of_meta_world_is_restored_exactly_on_the_mujoco_that_it_pins(tmp_path):
    arguments = {"env_name": "push-v3", "num_goals": 2}
    dataset = rlrec.collect(
        "Meta-World/MT1", tmp_path / "a.h5", env_args=arguments, steps=15, sim_state=True
    )
    assert_restores_exactly(dataset[0], dataset.make_env(), compared=without_the_step_before)


def lift(seed, **options):
    sizes = {"camera_heights": 48, "camera_widths": 48}
    return robosuite.make("Lift", robots="Panda", seed=seed, hard_reset=False, **sizes, **options)


def wrapped_lift(seed=0):
    return GymWrapper(
        lift(seed, ignore_done=True, has_offscreen_renderer=False, use_camera_obs=False)
    )


def test_robosuite_in_its_own_wrapper(tmp_path):
    options = {"cameras": ["agentview"], "pixel_size": "48", "sim_state": True}
    dataset = rlrec.collect(
        wrapped_lift, tmp_path / "a.h5", episodes=1, max_episode_steps=2, **options
    )
    assert dataset.manifest["sources"][0]["fps"] == 20
    episode, env = dataset[0], GymWrapper(lift(dataset[0].seed))
    env.reset(seed=episode.seed)
    for t, frame in enumerate(episode.observations["pixels"]["agentview"]):
        np.testing.assert_array_equal(frame, env.sim.render(48, 48, camera_name="agentview")[::-1])
        env.step(episode.actions[t])
        np.testing.assert_array_equal(episode.infos["qpos"][t], env.sim.data.qpos)

    rlrec.export(dataset, tmp_path / "demos.hdf5", format="robomimic")
    with h5py.File(tmp_path / "demos.hdf5") as file:
        env.sim.set_state_from_flattened(file["data/demo_0/states"][1])
    assert env.sim.data.time == pytest.approx(1 / 20)
    np.testing.assert_array_equal(env.sim.data.qpos, episode.infos["qpos"][0])
    np.testing.assert_array_equal(env.sim.data.qvel, episode.infos["qvel"][0])


class Adapter(gymnasium.Env):
    """It observes the image that robosuite draws itself."""

    observation_space = gymnasium.spaces.Box(0, 255, (48, 48, 3), np.uint8)
    action_space = gymnasium.spaces.Box(-1, 1, (7,))

    def __init__(self):
        self.task = lift(0)
        self.model, self.data = self.task.sim.model._model, self.task.sim.data._data

    def reset(self, *, seed=None, options=None):
        return self.task.reset()["agentview_image"][::-1], {}

    def step(self, action):
        observation, reward, _, info = self.task.step(action)
        return observation["agentview_image"][::-1], reward, False, False, info


def test_a_camera_beside_robosuites_own(tmp_path):
    options = {"cameras": ["agentview"], "pixel_size": "48"}
    (episode,) = rlrec.collect(Adapter, tmp_path / "a.h5", steps=2, **options)
    observations = episode.observations
    np.testing.assert_array_equal(observations["pixels"]["agentview"], observations["state"])
