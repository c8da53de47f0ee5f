"""A memory-mapped TensorDict: a folder for each level, with a raw file for each leaf."""

import json
import os
import re
from collections import defaultdict

import numpy as np

from rlrec.base.types import JsonObject
from rlrec.base.wording import listed
from rlrec.formats.exchange import NEXT_OBSERVATIONS
from rlrec.formats.exporting import fit
from rlrec.formats.exporting.endings import settle_endings
from rlrec.formats.exporting.job import Job
from rlrec.formats.exporting.reading import EPISODE, STEP, transition_schema, transitions
from rlrec.stores.codecs import as_bytes
from rlrec.values import columns
from rlrec.values.columns import REWARDS, TERMINATEDS, TRUNCATEDS, Block, paths_under
from rlrec.values.numbers import narrowed
from rlrec.values.schema import presence

Key = tuple[str, ...]
_KEYS: dict[str, Key] = {
    columns.OBSERVATIONS: ("observation",),
    columns.ACTIONS: ("action",),
    EPISODE: ("episode",),
    STEP: ("step_count",),
    columns.LOG_PROBS: ("action_log_prob",),
    columns.VALUES: ("value",),
    columns.EXTRAS: ("extras",),
    NEXT_OBSERVATIONS: ("next", "observation"),
    REWARDS: ("next", "reward"),
    TERMINATEDS: ("next", "terminated"),
    TRUNCATEDS: ("next", "truncated"),
    columns.INFOS: ("next", "info"),
}
# The columns to which TorchRL gives a last axis of 1.
_SIGNALS = (STEP, REWARDS, TERMINATEDS, TRUNCATEDS)
# A level's own metadata lies among its keys, and would hide those of the same name.
_RESERVED = ("shape", "device", "_type", "_class", "_names", "_format_version")
_LONGEST_NAME = 100


def write(job: Job) -> None:
    """Exports the dataset's transitions as the folder of a memory-mapped TensorDict."""
    fit.need_numbers(job, [*job.observations, *job.actions])
    settle_endings(job)
    view, schema = job.view, transition_schema(job.view)
    keys = _keys(job, [p for p, kind in schema.items() if not kind.is_text and all(kind.shape)])
    job.report_left_out(keys)
    reward_dtype = _reward_dtype(job)
    masked = [path for path in keys if schema[path].masked]

    def tensors(block: Block) -> dict[Key, np.ndarray]:
        arrays = {path: column.values for path, column in block.items()}
        arrays[REWARDS] = arrays[REWARDS].astype(reward_dtype)
        arrays |= {path: arrays[path].reshape(len(arrays[path]), -1) for path in _SIGNALS}
        found = {keys[path]: array for path, array in arrays.items()}
        found["next", "done"] = arrays[TERMINATEDS] | arrays[TRUNCATEDS]
        return found | {("masks", *keys[path]): presence(block[path]) for path in masked}

    for done, block in transitions(view, list(keys)):
        found = tensors(block)
        if not os.path.exists(job.path):
            _write_metadata(job.path, view.steps, found)
        for key, array in found.items():
            with open(os.path.join(job.path, *key) + ".memmap", "ab") as file:
                file.write(as_bytes(array).data)
        job.report(done)


def _keys(job: Job, paths: list[str]) -> dict[str, Key]:
    """Returns each column's nested key, made of names that TensorDict can use for files."""
    keys = {}
    names: dict[Key, dict[str, str]] = defaultdict(dict)
    for root, start in _KEYS.items():
        for path in paths_under(paths, root):
            key = start
            for part in path.removeprefix(root).split("/")[1:]:
                if part not in (siblings := names[key]):
                    name = re.sub(r"[^A-Za-z0-9_-]", "_", part)[:_LONGEST_NAME]
                    while name.lower() in (*_RESERVED, *map(str.lower, siblings.values())):
                        name += "_"
                    siblings[part] = name
                    if name != part and root != NEXT_OBSERVATIONS:
                        job.notes.append(
                            f"A TensorDict cannot have the key {part!r} of {path}. It is {name!r}."
                        )
                key = (*key, siblings[part])
            keys[path] = key
    return keys


def _reward_dtype(job: Job) -> np.dtype:
    """Returns float32 if that changes no reward, or else float64. Notes what stays float64."""
    single, schema = np.dtype(np.float32), job.view.schema
    blocks = job.view.step_blocks([REWARDS])
    exact = all(narrowed(block[REWARDS].values, single) is not None for _, block in blocks)
    doubles = [p for p in [*job.observations, *job.actions] if schema[p].dtype == "float64"]
    if not exact:
        doubles.append(REWARDS)
    if doubles:
        job.notes.append(
            f"Kept as float64: {listed(doubles)}. For float32 networks, give the replay "
            "buffer TorchRL's DoubleToFloat transform."
        )
    return single if exact else np.dtype(np.float64)


def _write_metadata(folder: str, steps: int, tensors: dict[Key, np.ndarray]) -> None:
    """Makes a folder with a meta.json for each level of the TensorDict."""
    levels: dict[Key, JsonObject] = defaultdict(dict)
    for key, array in tensors.items():
        for depth, name in enumerate(key[:-1]):
            levels[key[:depth]][name] = {"type": "TensorDict"}
        levels[key[:-1]][key[-1]] = {
            "device": "cpu",
            "shape": [steps, *array.shape[1:]],
            "dtype": f"torch.{array.dtype.name}",
            "is_nested": False,
        }
    own = {"shape": [steps], "device": "cpu", "_type": "<class 'tensordict._td.TensorDict'>"}
    for key, entries in levels.items():
        os.makedirs(os.path.join(folder, *key), exist_ok=True)
        with open(os.path.join(folder, *key, "meta.json"), "w") as file:
            json.dump(entries | own, file)
