"""Demonstrations in the environments that people use for them."""

import subprocess
import sys

import gymnasium
import h5py
import minari
import numpy as np
import pytest

import rlrec
from tests.support import plain
from tests.support.shell import ROOT, committed, run, run_json, start, wait_until

pytestmark = pytest.mark.filterwarnings("ignore:The wrapper RecordEpisodeStatistics")
EXAMPLE = ROOT / "examples/meta-world.toml"


def test_the_meta_world_recipe(tmp_path):
    """Rendering is slow, so this takes only the first few episodes of each task."""
    job = ["collect", "--config", EXAMPLE]
    run(*job, "-o", tmp_path / "all.h5", "--workers", 2, "--episodes-per-source", 2)
    dataset = rlrec.open(tmp_path / "all.h5")
    assert rlrec.verify(dataset, replay=True, sample=2)["problems"] == []

    job += ["--episodes-per-source", 2, "-o", tmp_path / "few.zarr"]
    with start(*job) as killed:
        wait_until(lambda: committed(tmp_path / "few.zarr"), 300)
        killed.kill()
    assert not rlrec.open(tmp_path / "few.zarr").complete
    assert run_json(*job, "--resume")["digest"] == dataset.digest

    sources = rlrec.inspect(dataset)["sources"]
    assert [(each["episodes"], each["success_rate"]) for each in sources] == [(2, 1)] * 3
    assert len({episode.task for episode in dataset}) == 3
    assert len({episode.observations["state"][0].tobytes() for episode in dataset}) == 6
    for episode in dataset:
        assert episode.infos["success"].tolist() == [0] * (len(episode) - 1) + [1]
        for frames in episode.observations["pixels"].values():
            assert frames.shape[1:] == (64, 64, 3) and (frames[0] != frames[-1]).any()


MUJOCOS_OWN = """
import sys, gymnasium, mujoco, numpy
env, frames = gymnasium.make("Hopper-v5").unwrapped, {}
env.reset(seed=int(sys.argv[1]))
with mujoco.Renderer(env.model, 32, 48) as renderer:
    for key in ("pixels", "depth"):
        for name, camera in (("track", "track"), ("free", -1)):
            renderer.update_scene(env.data, camera)
            frames[f"{key} {name}"] = renderer.render()
        renderer.enable_depth_rendering()
numpy.savez(sys.argv[2], **frames)
"""


def test_cameras_and_depth_equal_mujocos_own_renderer(tmp_path):
    options = {"cameras": ["track", "free"], "depth": True, "pixel_size": "48x32"}
    (episode,) = rlrec.collect("Hopper-v5", tmp_path / "a.h5", steps=3, **options)
    command = [sys.executable, "-c", MUJOCOS_OWN, str(episode.seed), tmp_path / "theirs.npz"]
    subprocess.run(command, check=True)  # with the MUJOCO_GL that the recording set
    theirs = np.load(tmp_path / "theirs.npz")
    for name in options["cameras"]:
        pixels, depth = (episode.observations[key][name][0] for key in ("pixels", "depth"))
        np.testing.assert_array_equal(pixels, theirs[f"pixels {name}"])
        np.testing.assert_allclose(depth, theirs[f"depth {name}"], rtol=1e-3)
    with h5py.File(tmp_path / "a.h5") as file:
        assert file["observations/pixels/track"].shape == (3, 32, 48, 3)


def test_a_wrong_camera_lists_the_right_ones(tmp_path):
    job = ["collect", "Hopper-v5", "--episodes", 1, "--camera", "trak", "-o", tmp_path / "a.h5"]
    assert "The cameras are: track, free." in run(*job, status=2).stderr


def test_search_first_and_render_later(tmp_path):
    job = ["collect", "Hopper-v5", "--episodes", 3, "--max-length", 14]
    frames = ["--camera", "track", "--fast-frames", "--pixel-size", 32, "--sim-state"]
    run(*job, "-o", tmp_path / "state.h5")
    later = run_json(
        "replay", tmp_path / "state.h5", "-o", tmp_path / "a.h5", *frames, "--workers", 2
    )
    assert later["digest"] == run_json(*job, *frames, "-o", tmp_path / "b.h5")["digest"]
    plain.assert_same_arrays(tmp_path / "a.h5", tmp_path / "b.h5")


def test_baby_ai_with_its_bot(tmp_path):
    options = {"episodes": 8, "policy": "heuristic", "task_from": "mission"}
    dataset = rlrec.collect("BabyAI-PickupLoc-v0", tmp_path / "a.h5", **options)
    env = gymnasium.make("BabyAI-PickupLoc-v0")
    plain.assert_matches_a_plain_loop(dataset.path, env)
    assert [each.task for each in dataset] == [
        env.reset(seed=e.seed)[0]["mission"] for e in dataset
    ]
    assert (dataset.returns > 0).all() and len({each.task for each in dataset}) > 1


def test_push_t(tmp_path):
    def towards_the_block(observation, env):
        return np.array(env.unwrapped.block.position, np.float32)

    name, options = "gym_pusht/PushT-v0", {"episodes": 3, "max_episode_steps": 8}
    dataset = rlrec.collect(name, tmp_path / "a.h5", policy=towards_the_block, **options)
    plain.assert_matches_a_plain_loop(dataset.path, gymnasium.make(name, max_episode_steps=8))
    drawn = rlrec.replay(dataset, tmp_path / "b.h5", pixels=True)
    for episode in drawn:  # each in a new environment, which has no earlier action to mark
        env = gymnasium.make(name, render_mode="rgb_array")
        env.reset(seed=episode.seed)
        np.testing.assert_array_equal(episode.observations["pixels"][0], env.render())


def at_the_goal(number):
    return {"goal_cell": [1, 1 + number % 3], "reset_cell": [1, 1]}


def test_gymnasium_robotics_with_reset_options(tmp_path, monkeypatch):
    def towards_the_goal(observation):
        return np.clip(10 * (observation["desired_goal"] - observation["achieved_goal"]), -1, 1)

    dataset = rlrec.collect(
        "PointMaze_UMaze-v3", tmp_path / "a.h5", episodes=4, policy=towards_the_goal, success=True,
        end_on_success=2, reset_options_from=at_the_goal, max_episode_steps=40,
    )  # fmt: skip
    assert rlrec.verify(dataset, replay=True)["problems"] == []
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    rlrec.export(dataset, tmp_path / "maze-v0", format="minari")
    theirs = minari.load_dataset("maze-v0")
    env = theirs.recover_environment()
    for episode, metadata in zip(dataset, theirs.storage.get_episode_metadata(range(4))):
        assert list(metadata["options"]["goal_cell"]) == at_the_goal(episode.number)["goal_cell"]
        first, _ = env.reset(seed=int(metadata["seed"]), options=metadata["options"])
        np.testing.assert_array_equal(
            first["desired_goal"], episode.observations["desired_goal"][0]
        )


@pytest.mark.parametrize("frames", [["--pixels"], ["--camera", "side", "--depth"]])
def test_dm_control(frames, tmp_path):
    from dm_control import suite

    job = ["collect", "dm_control/walker-walk-v0", "--episodes", 2, "--max-episode-steps", 3]
    done = run(*job, *frames, "--pixel-size", 32, "--sim-state", "-o", tmp_path / "a.h5")
    assert "Warning" not in done.stderr
    run("verify", tmp_path / "a.h5", "--replay")
    for episode in rlrec.open(tmp_path / "a.h5"):
        theirs = suite.load("walker", "walk", task_kwargs={"random": episode.seed})
        theirs.reset()
        for action, qpos in zip(episode.actions, episode.infos["qpos"]):
            theirs.step(action)
            np.testing.assert_array_equal(theirs.physics.data.qpos, qpos)
        pixels = episode.observations["pixels"]
        pixels = pixels["side"] if frames[1:] else pixels
        assert pixels.shape == (3, 32, 32, 3) and (pixels[0] != pixels[2]).any()
