"""Reading and changing files without rlrec."""

import hashlib
import json
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import zarr
from hypothesis import settings

ENVS = Path(__file__).with_name("envs.py")
MOTLEY, COUNTER, PLANES = (f"{ENVS}:{name}" for name in ("Motley", "Counter", "Planes"))
VALUED = f"{ENVS}:valued"
CHECKPOINT = Path(__file__).parents[3] / "examples" / "ppo-cartpole.zip"
TRANSITIONS = (
    "observations", "actions", "rewards", "terminateds", "truncateds",
    "episodes/lengths", "episodes/final_observations",
)  # fmt: skip


def quick(examples):
    return settings(max_examples=examples, deadline=None, derandomize=True, database=None)


def arrays(path):
    """Returns every array of a file by its path, with text as Python strings."""
    path = Path(path)
    if path.suffix == ".npz":
        with np.load(path) as file:
            found = {name: file[name] for name in file if name != "rlrec_padded"}
    elif path.suffix == ".zarr":
        members = zarr.open_group(path, mode="r").members(max_depth=None)
        found = {name: each[...] for name, each in members if isinstance(each, zarr.Array)}
    else:
        with h5py.File(path) as file:
            names = []
            file.visit(names.append)
            stored = {name: file[name] for name in names if isinstance(file[name], h5py.Dataset)}
            found = {
                name: (each.asstr() if h5py.check_string_dtype(each.dtype) else each)[...]
                for name, each in stored.items()
            }
    return {k: v.astype(object) if v.dtype.kind in "UT" else v for k, v in found.items()}


def manifest(path):
    with h5py.File(path) as file:
        return json.loads(file.attrs["rlrec"])


def by_episode(columns, path):
    return np.split(columns[path], np.cumsum(columns["episodes/lengths"])[:-1])


def assert_same(first, second):
    assert first.keys() == second.keys()
    for path in first:
        np.testing.assert_array_equal(first[path], second[path], err_msg=path, strict=True)


def change(path, column, index, value):
    with h5py.File(path, "r+") as file:
        file[column][index] = value


def edit_manifest(path, edit):
    """Changes the manifest, and gives it the checksum that docs/format.md describes."""
    found = manifest(path)
    edit(found)
    del found["checksum"]
    text = json.dumps(found, sort_keys=True, separators=(",", ":"))
    found["checksum"] = hashlib.sha256(text.encode()).hexdigest()
    with h5py.File(path, "r+") as file:
        file.attrs["rlrec"] = json.dumps(found)


def forge(path, column, index, value):
    """Changes a number, and makes its checksum and the digest agree with it."""
    change(path, column, index, value)

    def recompute(found):
        columns = found["columns"]
        columns[column]["checksum"] = hashlib.sha256(arrays(path)[column].tobytes()).hexdigest()
        named = [
            [name, *map(columns[name].get, ("dtype", "shape", "checksum", "mask_checksum"))]
            for name in sorted(columns)
            if name.startswith(TRANSITIONS)
        ]
        text = json.dumps(named, separators=(",", ":"))
        found["digest"] = hashlib.sha256(text.encode()).hexdigest()

    edit_manifest(path, recompute)


def run(*arguments, **options):
    command = [sys.executable, "-m", "rlrec", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, **options)
