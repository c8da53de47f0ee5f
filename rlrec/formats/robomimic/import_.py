"""The HDF5 files of robomimic, and of those that follow it: LIBERO, Isaac Lab and ManiSkill."""

import contextlib
import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from rlrec.base.errors import UsageError, warn
from rlrec.base.plain import to_plain
from rlrec.base.wording import listed
from rlrec.formats.arrays.containers import arrays_of_hdf5
from rlrec.formats.arrays.file import Array, ArrayFile
from rlrec.formats.arrays.import_ import imported_as_laid_out
from rlrec.formats.arrays.per_episode import join_groups
from rlrec.formats.arrays.roles import DONES
from rlrec.formats.exchange import FPS, NEXT_OBSERVATIONS
from rlrec.formats.importing.rows import Mapped
from rlrec.formats.importing.source import Imported, Request, unknown_source
from rlrec.formats.robomimic.export import ENV_ARGS, EPISODE_META, FLAT, STATES, json_object
from rlrec.stores.hdf5 import open_file
from rlrec.values.columns import (
    ACTIONS,
    INFOS,
    OBSERVATIONS,
    RESET_INFOS,
    REWARDS,
    SEEDS,
    TASKS,
    TERMINATEDS,
    TRUNCATEDS,
    paths_under,
    text_array,
)

FORMAT = "robomimic"
_DEMO, _TRAJECTORY = "data/demo_", "traj_"
_SIGNALS = {ACTIONS: "actions", REWARDS: "rewards", DONES: "dones"}
_SIGNALS |= {TERMINATEDS: "terminated", TRUNCATEDS: "truncated"}
_SIGNALS |= {f"{INFOS}/{name}": name for name in ("success", "fail")}


def recognises(path: str) -> bool:
    if not h5py.is_hdf5(path):
        return False
    with open_file(path, path) as file:
        return _group_name(file) is not None


def _group_name(file: h5py.File) -> str | None:
    """What comes before each episode's number."""

    def is_group(name: str) -> bool:
        is_own = isinstance(file.get(name, getlink=True), h5py.HardLink)
        return is_own and isinstance(file[name], h5py.Group)

    if is_group("data") and {ENV_ARGS, "env_info"} & set(file["data"].attrs):
        return _DEMO
    first = next(iter(file), "")
    if re.fullmatch(rf"{_TRAJECTORY}\d+", first) and is_group(first):
        return (
            _TRAJECTORY
            if {"obs", "actions", "terminated", "truncated"} <= set(file[first])
            else None
        )
    return None


@contextlib.contextmanager
def read(request: Request) -> Iterator[Imported]:
    with open_file(request.path, request.name) as hdf5:
        file, group = arrays_of_hdf5(request, hdf5), str(_group_name(hdf5))
        masks = _take_masks(file, request.split)
        numbers = join_groups(file, group, ACTIONS)
        for name in [name for name, array in file.arrays.items() if 0 in array.shape]:
            file.discard(name, "it is empty")
        for name, members in masks.items():
            path = f"{RESET_INFOS}/{file.as_path(name)}"
            flags = np.array([f"demo_{number}" in members for number in numbers])
            file.episodes[path], file.uses[name] = Array(flags), path
        if group == _TRAJECTORY:
            _read_maniskill_notes(file, numbers, Path(request.path).with_suffix(".json"))
        else:
            _read_attributes(file, hdf5["data"], numbers)
        yield imported_as_laid_out(file, _keys(file), request)


def _take_masks(file: ArrayFile, split: str | None) -> dict[str, set[str]]:
    """The names of the demonstrations in each. With a `split`, all others leave the file."""
    masks = {
        name: set(map(_text, file.arrays.pop(name).rows[:]))
        for name in paths_under(file.arrays, "mask")
    }
    if split is not None:
        if (chosen := masks.get(f"mask/{split}")) is None:
            known = listed(name.removeprefix("mask/") for name in masks) or "none"
            raise UsageError(f"{file.name} has no mask {split!r}. It has {known}. Check --split.")
        for name in paths_under(file.arrays, "data"):
            if name.split("/")[1] not in chosen:
                del file.arrays[name]
    return masks


def _keys(file: ArrayFile) -> dict[str, str]:
    keys = dict(_SIGNALS)
    if {"terminated", "truncated"} <= file.arrays.keys():
        file.discard("dones", "terminated and truncated tell more")
    if seen := paths_under(file.arrays, "obs"):
        key = f"/{FLAT}" if seen == [f"obs/{FLAT}"] else ""
        keys |= {OBSERVATIONS: f"obs{key}", NEXT_OBSERVATIONS: f"next_obs{key}"}
    else:  # as these tools record, before observations are rendered from the states
        keys[OBSERVATIONS] = STATES if STATES in file.arrays else "env_states"
    # Isaac Lab notes the scene after the reset, and after each step.
    if initial := paths_under(file.arrays, "initial_state"):
        file.layout = "Isaac Lab's demonstrations"
        keys[f"{INFOS}/{STATES}"] = STATES
        for name in initial:
            path = f"{RESET_INFOS}/{STATES}{file.as_path(name).removeprefix('initial_state')}"
            if file.cuts is not None and file.arrays[name].length == len(file.cuts):
                file.episodes[path], file.uses[name] = file.arrays.pop(name), path
    return keys


def _read_attributes(file: ArrayFile, data: h5py.Group, numbers: list[int]) -> None:
    file.layout = "robomimic's demonstrations"
    meta = to_plain({name: _text(each) for name, each in data.attrs.items() if name != "total"})
    env_args = json_object(meta.get(ENV_ARGS))
    _describe(file, env_args.get("env_name", meta.get("env")), meta | _frame_rate(meta, env_args))

    def attribute(index: int, name: str) -> Any:
        return _text(data[f"demo_{numbers[index]}"].attrs.get(name))

    owned = [set(data[f"demo_{number}"].attrs) for number in numbers]
    for name in sorted(set.union(*owned) - {"num_samples"}):
        present = np.array([name in each for each in owned])
        # They are read late, since a model's file is large.
        values = _of_each(len(numbers), lambda index, name=name: attribute(index, name))
        if name == "seed":
            file.uses[name] = _add_seeds(file, values[:].tolist())
        elif name == "success" and name not in file.arrays and file.cuts is not None:
            flags = np.zeros(file.cuts[-1], bool)
            flags[file.cuts - 1] = values[:]
            file.arrays[name] = Array(flags)
        else:
            file.uses[name] = path = f"{RESET_INFOS}/{file.as_path(name)}"
            file.episodes[path] = Array(values, present)

    shared = json_object(meta.get("problem_info")).get("language_instruction")  # LIBERO's
    tasks = (
        json_object(attribute(at, EPISODE_META)).get("lang", shared) for at in range(len(numbers))
    )
    texts = text_array(task if isinstance(task, str) else "" for task in tasks)
    if any(texts):
        file.episodes[TASKS] = Array(texts, texts != "")


def _of_each(count: int, value_at: Callable[..., Any]) -> Mapped:
    return Mapped(np.arange(count), lambda indices: text_array(map(value_at, indices)))


def _text(value: Any) -> Any:
    """HDF5 gives text as bytes or as a string, by how it was written."""
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else value


def _frame_rate(meta: dict[str, Any], env_args: dict[str, Any]) -> dict[str, float]:
    match env_args or {"env_kwargs": json_object(meta.get("env_info"))}:
        case {"env_kwargs": {"control_freq": int(rate) | float(rate)}}:
            return {FPS: rate}
        case {"sim_args": {"dt": float(seconds), "decimation": int(count)}} if seconds * count > 0:
            return {FPS: round(1 / (seconds * count), 6)}
    return {}


def _read_maniskill_notes(file: ArrayFile, numbers: list[int], path: Path) -> None:
    file.layout = "ManiSkill's trajectories"
    if not path.is_file():
        warn(f"There is no {path.name} beside {file.name}, so its seeds and settings are unknown.")
        return
    notes = json.loads(path.read_bytes())
    by_number = {each["episode_id"]: each for each in notes.pop("episodes")}
    episodes = [by_number.get(number, {}) for number in numbers]
    _describe(file, (notes.get("env_info") or {}).get("env_id"), to_plain(notes))
    file.uses["episode_seed"] = _add_seeds(file, [each.get("episode_seed") for each in episodes])
    for name in ("control_mode", "reset_kwargs"):
        file.uses[name] = column = f"{RESET_INFOS}/{name}"
        values = text_array(each.get(name) for each in episodes)
        file.episodes[column] = Array(values, np.array([name in each for each in episodes]))


def _add_seeds(file: ArrayFile, seeds: Sequence[Any]) -> str:
    present = np.array([seed is not None for seed in seeds])
    file.episodes[SEEDS] = Array(np.array([seed or 0 for seed in seeds], np.int64), present)
    return SEEDS


def _describe(file: ArrayFile, env: Any, meta: dict[str, Any]) -> None:
    source = unknown_source({"env": env} if env and isinstance(env, str) else {})
    file.kept = replace(file.kept, sources=[source], meta=meta | file.kept.meta)
