"""Oracles that owe nothing to rlrec: plain h5py and zarr, and a plain Gymnasium loop."""

import copy
import json
from urllib.parse import unquote

import h5py
import numpy as np
import zarr


def read(path):
    """Every array of a dataset by its path."""
    if str(path).endswith(".zarr"):
        members = zarr.open_group(str(path), mode="r").members(max_depth=None)
        return {name: each[...] for name, each in members if isinstance(each, zarr.Array)}
    arrays = {}

    def visit(name, each):
        if isinstance(each, h5py.Dataset):
            arrays[name] = each.asstr()[...] if h5py.check_string_dtype(each.dtype) else each[...]

    with h5py.File(path) as file:
        file.visititems(visit)
    return arrays


def manifest(path):
    if str(path).endswith(".zarr"):
        return json.loads(zarr.open_group(str(path), mode="r").attrs["rlrec"])
    with h5py.File(path) as file:
        return json.loads(file.attrs["rlrec"])


def row(arrays, root, index):
    """One row of the arrays under `root`, nested by name, without its absent leaves."""
    if root in arrays:
        return arrays[root][index]
    tree = {}
    for path, values in arrays.items():
        if path.startswith(root + "/") and (
            f"masks/{path}" not in arrays or arrays[f"masks/{path}"][index]
        ):
            *parents, last = map(unquote, path[len(root) + 1 :].split("/"))
            branch = tree
            for parent in parents:
                branch = branch.setdefault(parent, {})
            branch[last] = values[index]
    return tree


def assert_equal(stored, given, where=""):
    """`stored` is from `row`, and `given` is as an environment gave it."""
    if isinstance(stored, dict):
        given = given if isinstance(given, dict) else {str(i): v for i, v in enumerate(given)}
        assert stored.keys() == given.keys(), where
        for key in stored:
            assert_equal(stored[key], given[key], f"{where}/{key}")
    elif isinstance(stored, str) and stored != given:
        assert json.loads(stored) == given, where
    else:
        np.testing.assert_array_equal(stored, given, where)
        assert np.shape(stored) == np.shape(given), where


def assert_matches_a_plain_loop(path, env, skip_in_reset_info=()):
    arrays, step = read(path), 0
    assert len(arrays["rewards"]) == arrays["episodes/lengths"].sum() > 0
    for episode, seed in enumerate(arrays["episodes/seeds"]):
        observation, info = env.reset(seed=int(seed))
        stored_info = row(arrays, "episodes/reset_infos", episode)
        for key in skip_in_reset_info:
            del info[key], stored_info[key]
        assert_equal(stored_info, info, "reset info")
        total = 0.0
        for left in reversed(range(arrays["episodes/lengths"][episode])):
            assert_equal(row(arrays, "observations", step), observation, f"observation {step}")
            action = copy.deepcopy(row(arrays, "actions", step))
            observation, reward, terminated, truncated, info = env.step(action)
            cut = not left and arrays["episodes/unfinished"][episode]
            assert_equal(arrays["rewards"][step], reward, f"reward {step}")
            assert arrays["terminateds"][step] == terminated
            assert arrays["truncateds"][step] == (truncated or cut)
            assert bool(terminated or truncated or cut) == (not left)
            assert_equal(row(arrays, "infos", step), info, f"info {step}")
            total, step = total + np.asarray(reward, np.float64), step + 1
        assert_equal(row(arrays, "episodes/final_observations", episode), observation, "final")
        assert_equal(arrays["episodes/returns"][episode], total, "return")


def assert_same_arrays(first, second):
    first, second = read(first), read(second)
    assert first.keys() == second.keys()
    for path in first:
        np.testing.assert_array_equal(first[path].tolist(), second[path].tolist(), path)
