"""Wrote the zips here. Each holds what a tool saved, and in `truth.npz` what the tool was given.

Run `python make.py TOOL` where these are installed:

    lerobot     lerobot 0.3.3, datasets 3.6
    mani_skill  mani_skill 3.0.1, sapien 3.0, and a Vulkan driver such as lavapipe
    robomimic   robomimic 0.3.0, robosuite 1.4.1, mujoco 3.1, numpy 1, pynput
                (without a screen, set PYNPUT_BACKEND=dummy and MUJOCO_GL=disable)
    envlogger   envlogger 1.2, tensorflow 2.15, tensorflow-datasets 4.9.4, on Python 3.10

In `truth.npz`, `lengths`, `seeds`, `final_*` and `episode_metadata/*` have a row for each episode.
The rest have a row for each step, and `observations/*` is from before the action.
"""

import collections
import json
import os
import runpy
import shutil
import sys
import tempfile
import warnings
from importlib.metadata import version
from unittest import mock

import numpy as np

HERE = os.path.dirname(os.path.abspath(__file__))
TRUTH = collections.defaultdict(list)


def note(**rows):
    """Add a row to each of the truth's arrays. The members of a dict are named `NAME/KEY`."""
    for name, row in rows.items():
        if isinstance(row, dict):
            note(**{f"{name}/{key}": member for key, member in row.items()})
        else:
            TRUTH[name].append(np.array(row))


def picture(height, width, step):
    """A smooth picture that is far from those of other steps."""
    y, x = np.mgrid[:height, :width]
    waves = [3 * x / width + 0.9 * step, 3 * y / height + 1.7 * step, x * 0 + 0.37 * step]
    return (128 + 100 * np.sin(np.stack(waves, axis=-1))).astype(np.uint8)


def lerobot():
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    axes = ["height", "width", "channels"]
    features = {
        "observation.state": {"dtype": "float32", "shape": (3,), "names": ["pan", "lift", "grip"]},
        "action": {"dtype": "float32", "shape": (2,), "names": ["pan", "lift"]},
        "observation.images.top": {"dtype": "video", "shape": (64, 64, 3), "names": axes},
        "observation.images.wrist": {"dtype": "image", "shape": (12, 16, 3), "names": axes},
    }
    dataset = LeRobotDataset.create("rlrec/tiny", 10, features, "dataset", robot_type="toy")
    rng, step = np.random.default_rng(0), 0
    for length, task in [(5, "Pick up the cube."), (8, "Open the door."), (4, "Pick up the cube.")]:
        for _ in range(length):
            observation = {
                "observation.state": rng.normal(size=3).astype(np.float32),
                "observation.images.top": picture(64, 64, step),
                "observation.images.wrist": picture(12, 16, 100 - step),
            }
            action = rng.uniform(-1, 1, 2).astype(np.float32)
            note(observations=observation, actions=action, tasks=task)
            dataset.add_frame({**observation, "action": action}, task=task)
            step += 1
        dataset.save_episode()
        note(lengths=length)


def mani_skill():
    """The same episodes twice. The time limit ends the second, and a reset cuts off the others."""
    import gymnasium
    from mani_skill.utils.wrappers import RecordEpisode

    def first(batch):
        if isinstance(batch, dict):
            return {key: first(member) for key, member in batch.items()}
        return batch[0].numpy().copy()

    for name, obs_mode in [("none", "none"), ("trajectory", "state_dict")]:
        TRUTH.clear()
        options = {"sim_backend": "physx_cpu", "render_backend": "none", "max_episode_steps": 8}
        env = gymnasium.make("PickCube-v1", obs_mode=obs_mode, **options)
        env = RecordEpisode(env, ".", trajectory_name=name, save_video=False)
        rng, state = np.random.default_rng(0), env.unwrapped.get_state_dict
        for seed, length in [(11, 5), (22, 8), (33, 4)]:
            observation, _ = env.reset(seed=seed)
            for _ in range(length):
                action = rng.uniform(-1, 1, env.action_space.shape).astype(np.float32)
                note(observations=first(observation), env_states=first(state()), actions=action)
                observation, reward, terminated, truncated, info = env.step(action)
                note(rewards=first(reward), success=first(info["success"]))
                note(terminated=first(terminated), truncated=first(truncated))
            note(final_observations=first(observation), final_env_states=first(state()))
            note(lengths=length, seeds=seed)
        env.close()


def robomimic():
    """Only demonstrations that succeed are gathered, so long strides lift the cube in a few steps.

    The truth is from the live simulator. robomimic works out observations and rewards afresh.
    """
    # robomimic imports this only to name an exception, and robosuite 1.4 does not run on it.
    sys.modules["mujoco_py"] = mock.Mock()

    import robosuite
    from robosuite.scripts.collect_human_demonstrations import gather_demonstrations_as_hdf5
    from robosuite.wrappers import DataCollectionWrapper

    controller = robosuite.load_controller_config(default_controller="OSC_POSE")
    controller["output_max"][:3], controller["output_min"][:3] = [0.3] * 3, [-0.3] * 3
    config = {
        "env_name": "Lift",
        "robots": ["Panda"],
        "controller_configs": controller,
        "control_freq": 2,
    }
    np.random.seed(0)
    env = robosuite.make(**config, has_offscreen_renderer=False, use_camera_obs=False)
    with tempfile.TemporaryDirectory() as raw:
        env = DataCollectionWrapper(env, raw)
        for hovers, lifts in [(1, 1), (2, 3), (2, 1)]:
            observation = env.reset()
            cube = observation["cube_pos"].copy()
            plan = [(0.08, -1)] * hovers + [(-0.01, -1)] * 2 + [(-0.01, 1)] + [(0.15, 1)] * lifts
            for height, grip in plan:
                move = (cube + np.array([0, 0, height]) - observation["robot0_eef_pos"]) / 0.3
                action = np.array([*move.clip(-1, 1), 0, 0, 0, grip])
                note(observations=observation, states=env.sim.get_state().flatten(), actions=action)
                observation, reward, _, _ = env.step(action)
                note(rewards=reward, success=env._check_success())
            note(final_observations=observation, lengths=len(plan))
        env.close()
        # Demonstrations are numbered in the order of `os.listdir`, which is any order.
        with mock.patch("os.listdir", return_value=sorted(os.listdir(raw))):
            gather_demonstrations_as_hdf5(raw, ".", json.dumps(config))
    for script, options in [
        ("conversion.convert_robosuite", []),
        ("dataset_states_to_obs", ["--output_name", "low_dim.hdf5", "--done_mode", "2"]),
    ]:
        with mock.patch("sys.argv", [script, "--dataset", "demo.hdf5", *options]):
            runpy.run_module(f"robomimic.scripts.{script}", run_name="__main__")


def envlogger():
    """The second episode is truncated, and the others terminate."""
    import dm_env
    import tensorflow_datasets as tfds
    from envlogger import EnvLogger
    from envlogger.backends.tfds_backend_writer import TFDSBackendWriter

    rng = np.random.default_rng(0)

    class Drift(dm_env.Environment):
        episode, clock = -1, 0

        def observe(self):
            self.clock += 1
            return {"position": self.position.copy(), "image": picture(12, 16, self.clock)}

        def reset(self):
            self.episode += 1
            self.left, self.position = (5, 8, 4)[self.episode], rng.random(3, np.float32)
            return dm_env.restart(self.observe())

        def step(self, action):
            self.left -= 1
            self.position[:2] += action
            end = dm_env.truncation if self.episode == 1 else dm_env.termination
            return (dm_env.transition if self.left else end)(rng.random(), self.observe())

        def observation_spec(self):
            return {
                "position": dm_env.specs.Array((3,), np.float32),
                "image": dm_env.specs.Array((12, 16, 3), np.uint8),
            }

        def action_spec(self):
            return dm_env.specs.BoundedArray((2,), np.float32, -1, 1)

    config = tfds.rlds.rlds_base.DatasetConfig(
        name="drift",
        observation_info={
            "position": tfds.features.Tensor(shape=(3,), dtype=np.float32),
            "image": tfds.features.Image(shape=(12, 16, 3), encoding_format="png"),
        },
        action_info=tfds.features.Tensor(shape=(2,), dtype=np.float32),
        reward_info=np.float64,
        discount_info=np.float64,
        step_metadata_info={"clock": np.int64},
        episode_metadata_info={"episode_id": np.int64, "operator": tfds.features.Text()},
    )

    def about(drift):
        return {"episode_id": 100 + drift.episode, "operator": ("ann", "bob")[drift.episode % 2]}

    os.mkdir("dataset")
    drift = Drift()
    with EnvLogger(
        drift,
        step_fn=lambda *_: {"clock": drift.clock},
        episode_fn=lambda step, *_: about(drift) if step.first() else None,
        backend=TFDSBackendWriter("dataset", config, max_episodes_per_file=2, split_name="train"),
    ) as env:
        for _ in range(3):
            step = env.reset()
            note(lengths=drift.left, episode_metadata=about(drift))
            while not step.last():
                action = rng.uniform(-1, 1, 2).astype(np.float32)
                note(observations=step.observation, actions=action)
                note(step_metadata={"clock": drift.clock})
                step = env.step(action)
                note(rewards=step.reward, discounts=step.discount)
                note(terminated=step.discount == 0, truncated=step.last() and step.discount > 0)
            note(final_observations=step.observation)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    tool = sys.argv[1]
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        globals()[tool]()
        np.savez_compressed("truth.npz", **TRUTH)
        shutil.make_archive(f"{HERE}/{tool}-{version(tool)}", "zip", folder)
