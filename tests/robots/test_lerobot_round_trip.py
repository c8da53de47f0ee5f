"""An import and then an export give LeRobot's loader the dataset that LeRobot wrote."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from lerobot.datasets import language
from lerobot.datasets.lerobot_dataset import LeRobotDataset

import rlrec
from tests.core.formats.support import quietly
from tests.robots.test_lerobot import MOST_VIDEO_ERROR, change_info, exported, pixels
from tests.support import robot

AXES = ["height", "width", "channels"]
ARRAYS = {
    "observation.effort": ("float64", (1,)),
    "observation.agent_pos": ("float32", (2,)),
    "observation.stamp": ("int64", (1,)),
    "observation.touch": ("uint8", (16, 16, 3)),
    "action.raw": ("float32", (2, 3)),
    "complementary_info.token": ("int32", (2,)),
    "is_intervention": ("bool", (1,)),
    "next.reward": ("float32", (1,)),
    "next.done": ("bool", (1,)),
    "next.truncated": ("bool", (1,)),
    "next.success": ("bool", (1,)),
    "remark": ("string", (1,)),
}
SPLITS = [{"train": "0:4"}, {"train": "0:2", "val": "2:3", "test": "3:4"}, {"a": "0:3", "b": "2:4"}]


def random_features(rng, seed):
    features = {
        "observation.state": {"dtype": "float32", "shape": (3,), "names": {"motors": list("xyz")}},
        "action": {"dtype": "float32", "shape": (2,), "names": ["left", "right"]},
    }
    if seed % 3 == 2:
        features["action"] = {"dtype": "int32", "shape": (1,), "names": None}
    for name, (dtype, shape) in ARRAYS.items():
        if not seed or rng.random() < 0.5:
            features[name] = {"dtype": dtype, "shape": shape, "names": None}
    kind = "video" if seed < 2 else "image"
    features["observation.images.top"] = {"dtype": kind, "shape": (48, 64, 3), "names": AXES}
    if seed % 2:
        depth = {"dtype": "image", "shape": (48, 64, 1), "names": AXES}
        features["observation.depth.top"] = depth | {"info": {"is_depth_map": True}}
    return features


def random_value(rng, feature, episode, t):
    dtype, shape = feature["dtype"], feature["shape"]
    if "info" in feature and feature["info"].get("is_depth_map"):
        return rng.integers(200, 4000, shape).astype(np.uint16)
    if dtype in ("video", "image"):
        return robot.picture(shape[:2], episode, t)
    if dtype == "string":
        return f'"größe" {t}'
    if dtype == "int64":
        return 2**60 + rng.integers(1000, size=shape)
    return (rng.random(shape) < 0.4 if dtype == "bool" else 9 * rng.random(shape)).astype(dtype)


def written(root, seed):
    rng = np.random.default_rng(seed)
    features = random_features(rng, seed)
    writer = LeRobotDataset.create("local/made", 15, dict(features), root, robot_type="arm")
    for episode in range(4):
        for t in range(rng.integers(2, 6)):
            frame = {name: random_value(rng, each, episode, t) for name, each in features.items()}
            writer.add_frame(frame | {"task": f"task {rng.integers(3)}"})
        writer.save_episode(parallel_encoding=False)
    writer.finalize()
    change_info(root, splits=SPLITS[seed % 3])
    return LeRobotDataset("local/made", root=root, video_backend="pyav")


def assert_same_dataset(found, wanted):
    def facts(dataset):
        described = [(n, f["dtype"], f["shape"], f["names"]) for n, f in dataset.features.items()]
        tasks = [sorted(each["tasks"]) for each in dataset.meta.episodes]
        info = dataset.meta.info
        return described, tasks, info.fps, info.robot_type, info.splits, len(dataset)

    assert facts(found) == facts(wanted)
    for row in range(len(wanted)):
        here, there = found[row], wanted[row]
        assert here.keys() == there.keys()
        for name, value in there.items():
            if name in wanted.meta.video_keys:
                assert robot.error(pixels(here[name]), pixels(value)) < MOST_VIDEO_ERROR
            elif isinstance(value, torch.Tensor):
                torch.testing.assert_close(here[name], value, rtol=0, atol=0, msg=name)
            else:
                assert here[name] == value


@pytest.mark.parametrize("seed", range(6))
def test_a_round_trip_loses_nothing(tmp_path, seed):
    wanted = written(tmp_path / "made", seed)
    dataset = quietly(rlrec.import_dataset, tmp_path / "made", tmp_path / "in.h5")
    assert_same_dataset(exported(dataset, tmp_path / "out", {"video_backend": "pyav"}), wanted)


@pytest.mark.parametrize("dtype", [np.uint16, np.float32])
def test_millimetres_become_metres_and_stay_the_same_distance(tmp_path, dtype):
    info = {"is_depth_map": True, "depth_unit": "mm"}
    features = random_features(np.random.default_rng(0), 1)
    features = {name: features[name] for name in ("action", "observation.depth.top")}
    features["observation.depth.top"]["info"] = info
    writer = LeRobotDataset.create("local/made", 15, features, tmp_path / "made")
    frame = {"observation.depth.top": np.full((48, 64, 1), 1500, dtype), "task": "look"}
    writer.add_frame(frame | {"action": np.zeros(2, np.float32)})
    writer.save_episode()
    writer.finalize()
    dataset = quietly(rlrec.import_dataset, tmp_path / "made", tmp_path / "in.h5")
    assert set(dataset[0].observations["depth"]["depth.top"].ravel()) == {1.5}
    loaded = exported(dataset, tmp_path / "out", {"depth_output_unit": "m"})
    assert loaded[0]["observation.depth.top"].unique().tolist() == [1.5]


def test_the_columns_of_language_come_back(tmp_path):
    written(root := tmp_path / "made", 2)
    table = pq.read_table(path := next(root.glob("data/*/*.parquet")))
    said = {"role": "user", "content": "faster", "style": "interjection", "camera": None}
    rows = [[said | {"tool_calls": None}] * (row % 3) for row in range(len(table))]
    kind = language.language_events_arrow_type()
    plain = pa.list_(
        pa.struct([*((n, pa.string()) for n in said), ("tool_calls", pa.list_(pa.string()))])
    )
    rows[1] = [said | {"tool_calls": [json.dumps({"name": "say"})]}]
    table = table.append_column("language_events", pa.array(rows, plain).cast(kind))
    pq.write_table(table.replace_schema_metadata(), path)
    features = json.loads((root / "meta/info.json").read_text())["features"]
    features["language_events"] = language.language_feature_info()["language_events"]
    change_info(root, features=features)
    dataset = quietly(rlrec.import_dataset, root, tmp_path / "in.h5")
    assert_same_dataset(exported(dataset, tmp_path / "out"), LeRobotDataset("a/b", root=root))


def test_a_validation_split_is_a_range_that_the_printed_call_leaves_out(demos, tmp_path):
    keys = ["expert=next_infos/qpos", "observation.sim=infos/qpos"]
    result = rlrec.export(demos, tmp_path / "out", format="lerobot", validation=1 / 3, keys=keys)
    train = eval(result["notes"][-1].removeprefix("Load it with ").removesuffix("."))
    assert (train.meta.info.splits, train.num_episodes) == ({"train": "0:4", "val": "4:6"}, 4)
    assert train[1]["observation.sim"].tolist() == train[1]["observation.state"][:2].tolist()
    back = quietly(rlrec.import_dataset, tmp_path / "out", tmp_path / "back.h5")
    assert {each.task for each in back if each.splits == ("val",)} == {e.task for e in demos}
    assert sorted(e.actions.tobytes() for e in back) == sorted(e.actions.tobytes() for e in demos)


def test_a_filtered_import_is_exported_under_its_names(tmp_path):
    wanted = written(tmp_path / "made", 4)
    dataset = quietly(rlrec.import_dataset, tmp_path / "made", tmp_path / "in.h5")
    chosen = rlrec.select(
        dataset, tmp_path / "few.h5", episodes="1:", filters=["resize:32", "grey"]
    )
    found = exported(chosen, tmp_path / "out")
    assert list(found.features) == list(wanted.features)
    assert (
        found[0]["observation.images.top"].shape
        == found.features["observation.images.top"]["shape"][::-1]
    )
    assert found.meta.info.splits == {"train": "0:1", "val": "1:2", "test": "2:3"}
