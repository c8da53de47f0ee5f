"""Exports as LeRobot reads them, and imports of what LeRobot wrote."""

import json
import re
import subprocess
import sys

import numpy as np
import pytest
import torch
from lerobot.datasets import dataset_tools
from lerobot.datasets.lerobot_dataset import LeRobotDataset

import rlrec
from rlrec.datasets import view
from rlrec.formats.lerobot import tables, video
from tests.core.formats.support import assert_same, quietly
from tests.support import robot
from tests.support.failed_writes import assert_fails_cleanly

MOST_VIDEO_ERROR = 4
"""The mean over a frame, in levels of 255. A frame of the next step is over 20 away."""


def pixels(tensor):
    return (tensor.movedim(-3, -1).numpy() * 255).round()


def exported(dataset, path, loading=None, **options):
    rlrec.export(dataset, path, format="lerobot", **options)
    return LeRobotDataset("local/dataset", root=path, **(loading or {}))


@pytest.fixture(params=["one file", "many files"])
def files(request, monkeypatch):
    if request.param == "many files":
        monkeypatch.setattr(video, "FILE_FRAMES", 12)
        monkeypatch.setattr(tables, "EPISODES_IN_FILE", 4)
        monkeypatch.setattr(view, "MAX_BLOCK_ROWS", 4)
    return request.param


@pytest.mark.parametrize("backend", ["pyav", "torchcodec"])
def test_a_batch_of_its_loader_equals_the_rows(demos, tmp_path, files, backend):
    loaded = exported(demos, tmp_path / "out", {"video_backend": backend})
    for pattern in ("videos/*top/*/*.mp4", "data/*/*", "meta/episodes/*/*"):
        assert (len(list(tmp_path.glob(f"out/{pattern}"))) > 1) == (files == "many files")
    steps = robot.steps_of(demos)
    assert (loaded.fps, loaded.num_episodes, len(loaded)) == (robot.FPS, len(demos), len(steps))
    (batch,) = torch.utils.data.DataLoader(loaded, len(steps), shuffle=True)
    for row, index in enumerate(batch["index"].tolist()):
        episode, t, step = steps[index]
        wanted = {
            "observation.state": step.observation["state"],
            "action": step.action,
            "next.reward": step.reward,
            "next.done": t == len(episode) - 1,
            "next.truncated": step.truncated,
            "next.success": step.info["success"],
            "episode_index": episode.index,
            "frame_index": t,
            "timestamp": np.float32(t / robot.FPS),
            "task": episode.task,
        }
        assert_same({name: np.asarray(batch[name][row]) for name in wanted}, wanted)
        for camera, size in robot.CAMERAS.items():
            frame = pixels(batch[f"observation.images.{camera}"][row])
            assert robot.error(frame, step.observation["pixels"][camera]) < MOST_VIDEO_ERROR
            for shift in (-1, 1):
                assert robot.error(frame, robot.picture(size, episode.seed, t + shift)) > 20


def test_windows_stop_at_the_ends_of_a_chosen_episode(demos, tmp_path, files):
    deltas = {"action": [0, 1 / robot.FPS], "observation.images.top": [-1 / robot.FPS, 0]}
    loaded = exported(demos, tmp_path / "out", {"episodes": [4], "delta_timestamps": deltas})
    episode = demos[4]
    first, last = loaded[0], loaded[len(episode) - 1]
    assert_same(first["action"].numpy(), episode.actions[:2])
    assert last["action_is_pad"].tolist() == [False, True]
    frames = episode.observations["pixels"]["top"]
    assert robot.error(pixels(first["observation.images.top"]), frames[[0, 0]]) < MOST_VIDEO_ERROR
    assert robot.error(pixels(last["observation.images.top"]), frames[-2:]) < MOST_VIDEO_ERROR


def test_lossless_images_depth_and_names(tmp_path):
    dataset = robot.record(tmp_path / "in.h5", depth=True)
    keys = {"observation.images.front": "pixels/top"}
    options = {"lossless": True, "keys": keys, "fps": 12.5, "task": "wave"}
    loaded = exported(dataset, tmp_path / "out", {"depth_output_unit": "m"}, **options)
    assert loaded.fps == 12.5
    for (_, _, step), item in zip(robot.steps_of(dataset), loaded, strict=False):
        assert item["task"] == "wave"
        assert_same(pixels(item["observation.images.front"]), step.observation["pixels"]["top"])
        depth = item["observation.images.top_depth"].movedim(0, -1).numpy()
        assert_same(depth, step.observation["depth"]["top"])


def test_the_highest_rate_of_video(demos, tmp_path):
    assert exported(demos, tmp_path / "video", fps=240)[3]["frame_index"] >= 0
    with pytest.raises(rlrec.RlrecError, match="at most 240.*--lossless"):
        rlrec.export(demos, tmp_path / "out", format="lerobot", fps=240.5, progress=pytest.fail)
    assert exported(demos, tmp_path / "out", fps=250, lossless=True).fps == 250


def test_the_call_that_is_printed_loads_a_very_long_episode(tmp_path):
    dataset = rlrec.collect(
        "CartPole-v1", tmp_path / "a.h5", steps=90, policy="heuristic", pixels=True, pixel_size="32"
    )
    notes = rlrec.export(dataset, tmp_path / "out", format="lerobot", fps=0.013, task="go")["notes"]
    loaded = eval(notes[-1].removeprefix("Load it with ").removesuffix("."))
    assert [int(loaded[t]["frame_index"]) for t in range(80, 90)] == list(range(80, 90))


def test_the_statistics_are_those_of_the_rows(demos, tmp_path):
    statistics = exported(demos, tmp_path / "out").meta.stats
    actions = np.concatenate([episode.actions for episode in demos]).astype(float)
    for name in ("min", "max", "mean", "std"):
        np.testing.assert_allclose(statistics["action"][name], getattr(np, name)(actions, 0))
    np.testing.assert_allclose(statistics["action"]["q99"], np.quantile(actions, 0.99, 0))
    frames = np.concatenate([episode.observations["pixels"]["top"] for episode in demos]) / 255
    for name in ("mean", "std"):
        wanted = getattr(np, name)(frames, (0, 1, 2)).reshape(3, 1, 1)
        np.testing.assert_allclose(statistics["observation.images.top"][name], wanted, atol=0.02)


def test_lerobots_own_tools_can_rework_it(demos, tmp_path):
    loaded = exported(demos, tmp_path / "out")
    rest = dataset_tools.delete_episodes(loaded, [0], tmp_path / "rest", "local/rest")
    assert len(rest) == demos.lengths[1:].sum()
    assert_same(rest[0]["action"].numpy(), demos[1].actions[0])
    frame = demos[1][0].observation["pixels"]["top"]
    assert robot.error(pixels(rest[0]["observation.images.top"]), frame) < 2 * MOST_VIDEO_ERROR


def test_lerobot_trains_on_it(demos, tmp_path):
    rlrec.export(demos, tmp_path / "out", format="lerobot", filters=["resize:64"])
    policy = {"type": "act", "device": "cpu", "push_to_hub": "false", "dim_model": 32}
    policy |= {"dim_feedforward": 32, "chunk_size": 4, "n_action_steps": 4}
    policy["pretrained_backbone_weights"] = "null"
    command = [sys.executable, "-m", "lerobot.scripts.lerobot_train", "--steps=3", "--log_freq=1"]
    command += ["--dataset.repo_id=local/dataset", f"--dataset.root={tmp_path}/out"]
    command += [
        "--trackio.enable=false",
        "--batch_size=4",
        "--num_workers=0",
        f"--output_dir={tmp_path}/run",
    ]
    command += [f"--policy.{name}={value}" for name, value in policy.items()]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    losses = [float(each) for each in re.findall(r" loss:(\S+)", done.stdout + done.stderr)]
    assert len(losses) == 3
    assert np.isfinite(losses).all()
    assert list(tmp_path.glob("run/checkpoints/*/pretrained_model/model.safetensors"))


def test_writing_imports_no_framework_and_is_repeatable(demos, tmp_path):
    script = f"""
import sys, rlrec
for name in ("lerobot", "rlds"):
    for number in "12":
        rlrec.export({demos.path!r}, f"{tmp_path}/{{number}}/{{name}}", format=name)
assert not {{"torch", "tensorflow", "lerobot"}} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    first, second = (
        {path.relative_to(root): path.read_bytes() for path in root.rglob("*.*") if path.is_file()}
        for root in (tmp_path / "1", tmp_path / "2")
    )
    assert first == second


@pytest.mark.parametrize("name", ["lerobot", "rlds"])
def test_a_full_disk_leaves_nothing(demos, tmp_path, name):
    arguments = ["export", demos.path, "--format", name, "-o"]
    assert_fails_cleanly(arguments, tmp_path / "out", 3000)


def test_a_lossless_export_comes_back(demos, tmp_path, files):
    rlrec.export(demos, tmp_path / "out", format="lerobot", lossless=True)
    back = rlrec.import_dataset(tmp_path / "out", tmp_path / "back.h5")
    assert back.meta == {"fps": robot.FPS}
    for found, wanted in zip(back, demos, strict=True):
        for name in ("observations", "actions", "rewards", "terminateds", "truncateds", "task"):
            assert_same(getattr(found, name), getattr(wanted, name))
        assert_same(found.infos, {"success": wanted.infos["success"]})
        assert (found.final_observation, found.extras) == (None, {})


def write_with_lerobot(dataset, root, kind):
    features = {
        "observation.state": {"dtype": "float32", "shape": (3,), "names": ["x", "y", "time"]},
        "observation.effort": {"dtype": "float32", "shape": (1,), "names": None},
        "action": {"dtype": "float32", "shape": (2,), "names": None},
        "grade": {"dtype": "int64", "shape": (1,), "names": None},
    }
    axes = ["height", "width", "channels"]
    for name, size in robot.CAMERAS.items():
        features[f"observation.images.{name}"] = {"dtype": kind, "shape": (*size, 3), "names": axes}
    depth = {"dtype": kind, "shape": (48, 64, 1), "names": axes, "info": {"is_depth_map": True}}
    features["observation.images.top_depth"] = depth
    writer = LeRobotDataset.create("local/made", robot.FPS, features, root, robot_type="arm")
    for episode in dataset:
        for t, step in enumerate(episode[t] for t in range(len(episode))):
            seen = step.observation
            frame = {f"observation.images.{name}": each for name, each in seen["pixels"].items()}
            frame |= {"observation.state": seen["state"], "observation.effort": seen["state"][:1]}
            frame |= {"observation.images.top_depth": seen["depth"]["top"], "action": step.action}
            task = "let go" if (episode.index, t) == (2, 2) else episode.task
            writer.add_frame(frame | {"grade": np.array([t]), "task": task})
        writer.save_episode(parallel_encoding=False)
    writer.finalize()
    # Its reader misses frames of its own depth videos, so those are held to what it was given.
    return LeRobotDataset("local/made", root=root, video_backend="pyav", tolerance_s=1)


@pytest.mark.parametrize("kind", ["video", "image"])
def test_import_equals_lerobots_own_reading(tmp_path, kind):
    dataset = robot.record(tmp_path / "in.h5", depth=True)
    loaded = write_with_lerobot(dataset, tmp_path / "made", kind)
    with pytest.warns(rlrec.RlrecWarning) as heard:
        found = rlrec.import_dataset(tmp_path / "made", tmp_path / "out.zarr")
    assert any("lossy" in str(each.message) for each in heard) == (kind == "video")
    assert [(len(each), each.task) for each in found] == [
        (len(each), each.task) for each in dataset
    ]
    for (episode, t, step), item in zip(robot.steps_of(found), loaded, strict=False):
        seen = dict(step.observation)
        depth = dataset[episode.index].observations["depth"]["top"][t]
        np.testing.assert_allclose(seen.pop("depth")["top"], depth, atol=0.002 * (kind == "video"))
        frames = {name: pixels(item[f"observation.images.{name}"]) for name in robot.CAMERAS}
        state = item["observation.state"].numpy()
        assert_same(seen, {"state": state, "effort": state[:1], "pixels": frames})
        assert_same(step.action, item["action"].numpy())
        assert_same({k: v[t] for k, v in episode.extras.items()}, {"grade": t})
        assert episode.tasks[t] == item["task"]

    again = exported(found, tmp_path / "again")
    assert again.meta.robot_type == "arm"
    for name in (name for name in loaded.features if name.startswith(("observation", "action"))):
        for fact in ("shape", "names"):
            assert again.features[name][fact] == loaded.features[name][fact]


def test_import_of_version_2_1(unpack, tmp_path):
    folder, truth = unpack("lerobot-0.3.3")
    found = quietly(rlrec.import_dataset, folder / "dataset", tmp_path / "out.h5")
    assert found.lengths.tolist() == truth["lengths"].tolist()
    assert [episode.task for episode, _, _ in robot.steps_of(found)] == truth["tasks"].tolist()
    for row, (_, _, step) in enumerate(robot.steps_of(found)):
        seen, wanted = (
            step.observation,
            {name: each[row] for name, each in truth.items() if len(each) > row},
        )
        assert_same(step.action, wanted["actions"])
        assert_same(seen["state"], wanted["observations/observation.state"])
        assert_same(seen["pixels"]["wrist"], wanted["observations/observation.images.wrist"])
        errors = [
            robot.error(seen["pixels"]["top"], each)
            for each in truth["observations/observation.images.top"]
        ]
        assert np.argmin(errors) == row


def change_info(root, **changes):
    info = root / "meta/info.json"
    info.write_text(json.dumps(json.loads(info.read_text()) | changes))


def cut_off(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda root: next(root.rglob("*.mp4")).unlink(), "lacks videos/.*Download the whole"),
        (lambda root: cut_off(next(root.rglob("*.mp4"))), "Copy it again"),
        (lambda root: cut_off(next(root.glob("data/*/*"))), "damaged"),
        (lambda root: change_info(root, total_episodes=7), "6 of its 7 episodes"),
        (lambda root: change_info(root, codebase_version="v4.0"), "version 4.0.*upgrade"),
        (lambda root: change_info(root, video_path="../other.mp4"), "outside it"),
    ],
)
def test_import_of_a_damaged_dataset(demos, tmp_path, damage, message):
    rlrec.export(demos, tmp_path / "in", format="lerobot")
    damage(tmp_path / "in")
    with pytest.raises(rlrec.RlrecError, match=message):
        quietly(rlrec.import_dataset, tmp_path / "in", tmp_path / "out.h5")
    assert [path.name for path in tmp_path.iterdir()] == ["in"]
