"""Diffusion Policy is on no package index. Its loader is a few calls of Zarr 2, made here."""

import json
import os
import shutil
import subprocess
import sys

import imagecodecs
import numpy as np
import pytest
import zarr

import rlrec
from tests.core.formats.support import assert_same, quietly
from tests.support.robot import joined

READ = """
root = zarr.open(sys.argv[1], "r")
arrays = {f"{top}/{key}": each[:] for top in ("meta", "data") for key, each in root[top].items()}
# ReplayBuffer.copy_from_path also copies the compressed chunks as they are.
copy = zarr.MemoryStore()
zarr.copy_store(root.store, copy, source_path="/data/action", dest_path="/data/action")
assert np.array_equal(zarr.open_array(copy, path="data/action")[:], arrays["data/action"])
np.savez(sys.argv[2], **arrays)
"""
WRITE = """
store = zarr.ZipStore(sys.argv[1], mode="w") if sys.argv[1].endswith(".zip") else sys.argv[1]
root = zarr.group(store)
for name, values in np.load(sys.argv[2]).items():
    root.array(name, values, chunks=(5, *values.shape[1:])[: values.ndim])
root.store.close()
"""


def with_zarr_2(script, *arguments):
    start = "import sys, zarr, numpy as np\nassert zarr.__version__.startswith('2.')\n"
    environment = os.environ | {"PYTHONPATH": f"{sys.prefix}/zarr2"}
    subprocess.run([sys.executable, "-c", start + script, *arguments], env=environment, check=True)


def test_its_arrays_equal_the_rows(demos, tmp_path):
    rlrec.export(demos, tmp_path / "out.zarr", format="diffusion-policy", keys=["img=pixels/top"])
    with_zarr_2(READ, tmp_path / "out.zarr", tmp_path / "read.npz")
    seen = joined(demos, "observations")
    wanted = {
        "meta/episode_ends": np.cumsum(demos.lengths),
        "meta/task": np.array([episode.task for episode in demos]),
        "data/state": seen["state"],
        "data/img": seen["pixels"]["top"],
        "data/wrist_img": seen["pixels"]["wrist"],
    }
    for name in ("action", "reward", "terminated", "truncated"):
        wanted[f"data/{name}"] = joined(demos, f"{name}s")
    assert_same(dict(np.load(tmp_path / "read.npz")), wanted)


@pytest.mark.parametrize("name", ["pusht.zarr", "pusht.zarr.zip"])
def test_import_of_the_layout_of_push_t(tmp_path, name):
    rng = np.random.default_rng(0)
    shapes = {"img": (8, 8, 3), "keypoint": (9, 2), "state": (5,), "action": (2,)}
    data = {key: rng.random((12, *shape), np.float32) for key, shape in shapes.items()}
    arrays = {f"data/{key}": each for key, each in data.items()}
    np.savez(tmp_path / "given.npz", **arrays, **{"meta/episode_ends": np.array([7, 8, 12])})
    with_zarr_2(WRITE, tmp_path / name, tmp_path / "given.npz")
    with pytest.warns(rlrec.RlrecWarning, match="no rewards|Taken as truncated"):
        found = rlrec.import_dataset(tmp_path / name, tmp_path / "out.h5")
    assert found.lengths.tolist() == [7, 1, 4]
    assert_same(joined(found, "actions"), data.pop("action"))
    assert_same(found[2].observations, {key: each[8:] for key, each in data.items()})


COMPARE = """
first, second = (zarr.open(path, "r") for path in sys.argv[1:])
for top in ("meta", "data"):
    assert sorted(first[top]) == sorted(second[top]), sorted(second[top])
    for name, array in first[top].items():
        np.testing.assert_array_equal(second[top][name][...], array[...], name, strict=True)
"""


@pytest.mark.parametrize("seed", range(4))
def test_a_round_trip_loses_nothing(tmp_path, seed):
    rng = np.random.default_rng(seed)
    ends = np.array([4, 5, 12], np.int32 if seed % 2 else np.int64)
    is_last = np.isin(np.arange(12) + 1, ends)
    optional = {
        "data/img": rng.random((12, 16, 16, 3), np.float32),
        "data/grey": rng.integers(256, size=(12, 16, 16), dtype=np.uint8),
        "data/camera_0": rng.integers(256, size=(12, 3, 16, 16), dtype=np.uint8),
        "data/stamp": 2**60 + np.arange(12),
        "data/n_contacts": rng.random((12, 1)),
        "data/stage": np.array([f"stage {t}" for t in range(12)]),
        "data/reward": rng.random((12, 1), np.float32),
        "data/done": (is_last & (rng.random(12) < 0.7)).astype(np.float32),
        "meta/task": np.array([b"go", b"", b"stop"]) if seed % 2 else np.array([3, 1, 2]),
        "meta/goal": rng.random((3, 2), np.float32),
        "meta/operator": np.array(["Ada", "Bo", "Ada"]),
        "meta/camera_matrix": rng.random((4, 4)),
        "meta/frequency": np.array(10),
    }
    arrays = {name: each for name, each in optional.items() if not seed or rng.random() < 0.6}
    arrays |= {"data/state": rng.random((12, 5), np.float32), "meta/episode_ends": ends}
    arrays["data/action"] = (
        rng.random((12, 2)) if seed else rng.integers(4, size=(12, 1), dtype="i2")
    )
    np.savez(tmp_path / "given.npz", **arrays)
    with_zarr_2(WRITE, tmp_path / "in.zarr", tmp_path / "given.npz")
    dataset = quietly(rlrec.import_dataset, tmp_path / "in.zarr", tmp_path / "in.h5")
    rlrec.export(dataset, tmp_path / "out.zarr", format="diffusion-policy")
    with_zarr_2(COMPARE, tmp_path / "in.zarr", tmp_path / "out.zarr")


@pytest.fixture
def umi(tmp_path):
    """A buffer as UMI's pipeline writes it, with no actions and a JPEG XL file for each frame."""
    rng = np.random.default_rng(0)
    widths = {"eef_pos": 3, "eef_rot_axis_angle": 3, "gripper_width": 1}
    data = {f"robot0_{name}": rng.random((6, size), np.float32) for name, size in widths.items()}
    data["camera0_rgb"] = frames = rng.integers(256, size=(6, 16, 16, 3), dtype=np.uint8)
    root = zarr.open_group(tmp_path / "umi.zarr", mode="w", zarr_format=2)
    root.create_array("meta/episode_ends", data=np.array([2, 6]))
    for name, rows in data.items():
        root.create_array(f"data/{name}", data=rows, chunks=(1, *rows.shape[1:]))
    folder = tmp_path / "umi.zarr/data/camera0_rgb"
    codec = {"id": "imagecodecs_jpegxl", "level": 99, "lossless": False, "numthreads": 1}
    described = json.loads((folder / ".zarray").read_text()) | {"compressor": codec}
    (folder / ".zarray").write_text(json.dumps(described))
    for row, frame in enumerate(frames):
        (folder / f"{row}.0.0.0").write_bytes(imagecodecs.jpegxl_encode(frame, lossless=True))
    return shutil.make_archive(tmp_path / "umi.zarr", "zip", tmp_path / "umi.zarr"), data


def test_import_of_umis_buffer(umi, tmp_path):
    path, data = umi
    found = quietly(rlrec.import_dataset, path, tmp_path / "out.h5")
    assert_same(joined(found, "observations"), data)
    assert_same(joined(found, "actions"), np.hstack(list(data.values())[:3]))
    rlrec.export(found, tmp_path / "out.zarr", format="diffusion-policy")
    assert_same({n: a[:] for n, a in zarr.open_group(tmp_path / "out.zarr")["data"].arrays()}, data)


def test_a_missing_codec_is_named_and_its_camera_can_be_left_out(umi, tmp_path, monkeypatch):
    path, data = umi
    monkeypatch.setitem(sys.modules, "imagecodecs", None)
    advice = "pip install imagecodecs.*add --key observations/camera0_rgb=$"
    with pytest.raises(rlrec.RlrecError, match=advice):
        rlrec.import_dataset(path, tmp_path / "out.h5")
    found = quietly(
        rlrec.import_dataset, path, tmp_path / "out.h5", keys=["observations/camera0_rgb="]
    )
    del data["camera0_rgb"]
    assert_same(joined(found, "observations"), data)


def test_pickled_chunks_are_not_loaded(umi, tmp_path):
    described = tmp_path / "umi.zarr/data/camera0_rgb/.zarray"
    described.write_text(described.read_text().replace("imagecodecs_jpegxl", "pickle"))
    with pytest.raises(rlrec.RlrecError, match="has the codec pickle"):
        rlrec.import_dataset(tmp_path / "umi.zarr", tmp_path / "out.h5")


def test_a_constant_that_joined_buffers_differ_in_is_named(tmp_path):
    def imported(number):
        buffer = zarr.open_group(tmp_path / f"{number}.zarr", mode="w", zarr_format=2)
        buffer["data/action"] = buffer["data/state"] = np.full((4, 2), number, np.float32)
        buffer["meta/episode_ends"] = np.array([4])
        buffer["meta/same"], buffer["meta/calibration"] = np.eye(3), number * np.eye(3)
        return quietly(rlrec.import_dataset, tmp_path / f"{number}.zarr", tmp_path / f"{number}.h5")

    joined = rlrec.concat([imported(1), imported(2)], tmp_path / "joined.h5")
    result = rlrec.export(joined, tmp_path / "out.zarr", format="diffusion-policy")
    assert any("differ in it: meta/calibration" in note for note in result["notes"])
    assert set(zarr.open_group(tmp_path / "out.zarr")["meta"]) == {"episode_ends", "same"}
