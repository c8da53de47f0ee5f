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


def small(root, first=0, joints="abc", camera="image", dones=None, **more):
    """Returns the import of two episodes of three steps. `more` has a feature's three rows."""
    more |= {"next.done": np.array(dones, bool)} if dones else {}
    vector = {"dtype": "float32", "shape": (3,), "names": list(joints)}
    features = {"observation.state": vector, "action": vector}
    features |= {n: {"dtype": v.dtype.name, "shape": (1,), "names": None} for n, v in more.items()}
    features["observation.images.top"] = {"dtype": camera, "shape": (48, 64, 3), "names": AXES}
    writer = LeRobotDataset.create("local/made", 15, features, root)
    for episode in range(first, first + 2):
        for t in range(3):
            frame = dict.fromkeys(("observation.state", "action"), np.float32([episode, t, 0]))
            frame["observation.images.top"] = robot.picture((48, 64), episode, t)
            writer.add_frame(frame | {n: v[t : t + 1] for n, v in more.items()} | {"task": "go"})
        writer.save_episode(parallel_encoding=False)
    writer.finalize()
    return quietly(rlrec.import_dataset, root, root.with_suffix(".h5"))


def test_joined_imports_keep_their_camera_and_flags_and_get_nothing_made_up(tmp_path):
    success = {"next.success": np.ones(3, bool)}
    first = small(tmp_path / "a", camera="video", dones=[0, 1, 1], **success)
    joined = quietly(
        rlrec.concat, [first, small(tmp_path / "b", 2, dones=[0, 0, 1])], tmp_path / "j.h5"
    )
    loaded = exported(joined, tmp_path / "out")
    assert loaded.meta.camera_keys == ["observation.images.top"]
    assert "next.success" not in loaded.features
    assert [int(loaded[row]["next.done"]) for row in range(3, 9)] == [0, 1, 1, 0, 0, 1]


def test_the_names_of_joints_guard_a_join_and_outlive_a_key(tmp_path):
    both = [small(tmp_path / "a", grip=np.ones(3, "f4")), small(tmp_path / "b", 2, "cba")]
    with pytest.raises(rlrec.RlrecError, match=r"'c', 'b', 'a'.*--allow-mixed"):
        rlrec.concat(both, tmp_path / "j.h5")
    quietly(rlrec.concat, both, tmp_path / "j.h5", allow_mixed=True)
    loaded = exported(both[0], tmp_path / "out", keys=["observation.state=state,extras/grip"])
    assert loaded.features["observation.state"]["names"] == ["a", "b", "c", "grip.0"]


def test_sparse_subtasks_and_splits_of_other_names(tmp_path):
    small(root := tmp_path / "a", subtask_index=np.array([0, 5, 1]))
    table = pa.table({"subtask_index": [0, 1, 5], "subtask": ["u", "v", "q"]})
    pq.write_table(table, root / "meta/subtasks.parquet")
    change_info(root, splits={"training": "0:1", "validation": "1:2"})
    (held_out,) = quietly(rlrec.import_dataset, root, tmp_path / "v.h5", split="validation")
    assert held_out.actions[:, 0].tolist() == [1, 1, 1]
    dataset, out = quietly(rlrec.import_dataset, root, tmp_path / "all.h5"), tmp_path / "out"
    result = rlrec.export(dataset, out, format="lerobot", validation=0.5)
    assert "episodes=list(range(" in result["notes"][-1]
    assert list(json.loads((out / "meta/info.json").read_text())["splits"]) == [
        "training",
        "validation",
    ]
    texts = pq.read_table(out / "meta/subtasks.parquet").to_pandas().index
    numbers = pq.read_table(next(out.glob("data/*/*")))["subtask_index"].to_numpy()
    assert list(texts[numbers[:3]]) == ["u", "q", "v"]


def test_a_picture_of_floats_is_advised_a_cast(demos, tmp_path):
    floats = rlrec.select(demos, tmp_path / "f.h5", filters=["cast:float32"])
    with pytest.raises(rlrec.RlrecError, match="--filter cast:uint8,key=pixels/"):
        rlrec.export(floats, tmp_path / "out", format="lerobot")


def test_the_end_flags_of_a_cut_import_are_those_of_its_new_steps(tmp_path):
    whole = small(tmp_path / "a", camera="video", dones=[0, 1, 1])
    for name, edit in (("every", {"every": 3}), ("cut", {"map": lambda episode: episode[1:]})):
        cut = rlrec.transform(whole, tmp_path / f"{name}.h5", **edit)
        rows = list(exported(cut, tmp_path / name))[: len(cut[0])]
        assert [bool(row["next.done"]) for row in rows] == [False] * (len(rows) - 1) + [True]
        assert [int(row["frame_index"]) for row in rows] == list(range(len(rows)))
