"""Diffusion Policy is on no package index. Its loader is a few calls of Zarr 2, made here."""

import os
import subprocess
import sys

import numpy as np
import pytest

import rlrec
from tests.core.formats.support import assert_same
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
    root.array(name, values, chunks=(5, *values.shape[1:]))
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
