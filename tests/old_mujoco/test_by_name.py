"""robosuite and ALOHA by name, against those packages' own environments and robomimic's."""

import json
import os
import shlex
import subprocess
import sys
import types

import gymnasium
import h5py
import numpy as np
import pytest
import robosuite

import rlrec
from tests.support.pages import blocks_of, with_our_python

pytestmark = pytest.mark.filterwarnings("ignore")


def as_in_the_docs(name, folder):
    """Runs the commands that the docs show for an environment, as a user with no MUJOCO_GL."""
    (block,) = [text for _, text in blocks_of("docs/pixels.md") if f"collect {name}" in text]
    variables = with_our_python()
    del variables["MUJOCO_GL"]
    variables.pop("PYOPENGL_PLATFORM", None)
    for line in block.replace("steps 20", "steps 4").splitlines():
        command = [sys.executable, "-m", *shlex.split(line)]
        subprocess.run(command, cwd=folder, env=variables, check=True)


@pytest.fixture(scope="module")
def lift(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lift")
    as_in_the_docs("robosuite/Lift", folder)
    with h5py.File(folder / "lift.hdf5") as file:
        yield rlrec.open(folder / "lift.h5"), file["data"]


def test_an_export_of_robosuite_plays_back_and_rolls_out(lift, monkeypatch):
    dataset, data = lift
    assert os.path.dirname(robosuite.__file__) not in data["demo_1"].attrs["model_file"]
    plays_back_as_robosuites_script_does(data)
    rolls_out_in_robomimic(data, monkeypatch)
    assert rlrec.inspect(dataset)["success_rate"] == 0
    assert rlrec.verify(dataset, replay=True)["problems"] == []


def plays_back_as_robosuites_script_does(data):
    fixed = {"ignore_done": True, "reward_shaping": True, "control_freq": 20}
    unseen = {"has_offscreen_renderer": False, "use_camera_obs": False}
    env, demo = (
        robosuite.make(**json.loads(data.attrs["env_info"]), **fixed, **unseen),
        data["demo_1"],
    )
    env.reset()
    env.reset_from_xml_string(env.edit_model_xml(demo.attrs["model_file"]))
    env.sim.reset()
    env.sim.set_state_from_flattened(demo["states"][0])
    env.sim.forward()
    for action, following in zip(demo["actions"][:-1], demo["states"][1:], strict=True):
        env.step(action)
        np.testing.assert_array_equal(env.sim.get_state().flatten(), following)


def rolls_out_in_robomimic(data, monkeypatch):
    # robomimic imports these to name an exception and to find a GPU. Neither can be built here.
    monkeypatch.setitem(sys.modules, "mujoco_py", types.SimpleNamespace())
    probe = types.SimpleNamespace(get_available_devices=list)
    monkeypatch.setitem(sys.modules, "egl_probe", probe)
    from robomimic.utils import env_utils, obs_utils

    demo = data["demo_0"]
    kinds = {
        "low_dim": [key for key in demo["obs"] if "image" not in key],
        "rgb": ["agentview_image"],
    }
    obs_utils.initialize_obs_utils_with_obs_specs({"obs": kinds})
    env = env_utils.create_env_from_metadata(json.loads(data.attrs["env_args"]), use_image_obs=True)
    env.postprocess_visual_obs = False
    seen = env.reset_to({"model": demo.attrs["model_file"], "states": demo["states"][0]})
    for step, action in enumerate(demo["actions"]):
        stored = {key: rows[step] for key, rows in demo["obs"].items()}
        # After a step, robosuite's frame is from a few steps of the physics before its end.
        gaps = seen.pop("agentview_image").astype(int) - stored.pop("agentview_image")
        assert np.abs(gaps).mean() <= (0.5 if step else 0)
        np.testing.assert_equal(dict(seen), stored)
        seen, *_ = env.step(action)
    assert env.is_success() == {"task": False}


def lifting(observation, state):
    """Opens the gripper above the cube, goes down, closes it and lifts."""
    offset = observation["object"][:3] - observation["robot0_eef_pos"]
    state["closing"] = state.get("closing") or np.abs(offset).max() < 0.01
    state["held"] = state.get("held", 0) + state["closing"]
    move = [0, 0, 1] if state["held"] > 8 else np.clip(20 * offset, -1, 1)
    return np.float32([*move, 0, 0, 0, 1 if state["closing"] else -1])


def test_a_lift_succeeds_also_from_the_middle(tmp_path):
    options = {"policy": lifting, "episodes": 1, "max_episode_steps": 60, "end_on_success": 0}
    whole = rlrec.collect("robosuite/Lift", tmp_path / "a.h5", **options)
    rest = rlrec.collect(None, tmp_path / "b.h5", start_from=whole, start_step=5, **options)
    assert whole[0].infos["success"][-1] and whole[0].rewards[-1] == 1
    np.testing.assert_array_equal(rest[0].actions, whole[0].actions[5:])
    with pytest.raises(rlrec.UsageError, match="Drop --env-arg horizon. Use --max-episode-steps"):
        rlrec.collect("robosuite/Lift", tmp_path / "c.h5", env_args={"horizon": 5}, episodes=1)


def test_aloha_is_gym_alohas_without_its_frames(tmp_path):
    as_in_the_docs("aloha/TransferCube", tmp_path)
    dataset = rlrec.open(tmp_path / "aloha.h5")
    assert (
        dataset.manifest["sources"][0]["fps"] == 50 and rlrec.inspect(dataset)["success_rate"] == 0
    )
    assert rlrec.verify(dataset, replay=True)["problems"] == []
    env = gymnasium.make("gym_aloha/AlohaTransferCube-v0", obs_type="pixels_agent_pos")
    episode, physics = dataset[1], env.unwrapped._env.physics
    observation, _ = env.reset(seed=episode.seed)
    for step in (episode[0], episode[1]):
        np.testing.assert_array_equal(
            step.observation["state"]["agent_pos"], observation["agent_pos"]
        )
        np.testing.assert_array_equal(
            step.observation["pixels"]["top"], physics.render(120, 160, "top")
        )
        observation, *_ = env.step(step.action)
        np.testing.assert_array_equal(step.info["qpos"], physics.data.qpos)


def test_a_camera_beside_gym_alohas_own(tmp_path):
    options = {"cameras": ["top"], "pixel_size": "640x480", "sim_state": True, "steps": 2}
    (episode,) = rlrec.collect("gym_aloha/AlohaInsertion-v0", tmp_path / "a.h5", **options)
    observations = episode.observations
    np.testing.assert_array_equal(observations["pixels"]["top"], observations["state"]["top"])
    assert observations["pixels"]["top"].std() > 10
