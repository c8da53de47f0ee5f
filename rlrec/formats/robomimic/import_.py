"""The HDF5 files of robomimic, and of those that follow it: LIBERO, Isaac Lab and ManiSkill."""

import contextlib
import functools
import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np

from rlrec.base.errors import RlrecError, UsageError, warn
from rlrec.base.plain import to_plain
from rlrec.base.types import Json, JsonObject
from rlrec.base.wording import listed
from rlrec.datasets.manifest import FPS
from rlrec.formats.arrays.import_ import imported_as_laid_out
from rlrec.formats.containers.hdf5 import arrays_of_groups, arrays_of_hdf5, is_group
from rlrec.formats.containers.per_episode import in_numeric_order, join
from rlrec.formats.exchange import NEXT_OBSERVATIONS, PROVENANCE
from rlrec.formats.importing import layouts
from rlrec.formats.importing.file import Array, ArrayFile
from rlrec.formats.importing.roles import DONES, role_named
from rlrec.formats.importing.rows import Joined, Mapped, Rows
from rlrec.formats.importing.source import Imported, Request, unknown_source
from rlrec.formats.robomimic import layout
from rlrec.formats.robomimic.layout import Original
from rlrec.formats.table import AFTER
from rlrec.stores.hdf5 import open_file
from rlrec.values import columns
from rlrec.values.columns import ACTIONS, OBSERVATIONS, REWARDS, SPARE_ROW, paths_under

FORMAT = "robomimic"

_DEMOS, _TRAJECTORY = "data/", "traj_"
_SIGNALS = {ACTIONS: "actions", REWARDS: "rewards", DONES: "dones"}
_SIGNALS |= {columns.TERMINATEDS: "terminated", columns.TRUNCATEDS: "truncated"}
_SIGNALS |= {f"{columns.INFOS}/{name}": name for name in ("success", "fail")}


def recognises(path: str) -> bool:
    if not h5py.is_hdf5(path):
        return False
    with open_file(path, path) as file:
        return _prefix(file) is not None


def _prefix(file: h5py.File) -> str | None:
    """Returns the start of the episodes' group names, or None for another kind of file."""
    if is_group(file, "data"):
        data = file["data"]
        if {layout.ENV_ARGS, "env_info", *layout.LIBERO_SIGNATURE} & set(data.attrs):
            return _DEMOS
        # robomimic's loader asks for no attribute but each demonstration's length.
        first = next(iter(data), "")
        if first.startswith("demo_") and is_group(data, first):
            names = set(data[first])
            has_own_names = {"obs", "actions"} <= names and not names & {"terminals", "timeouts"}
            return _DEMOS if has_own_names and "num_samples" in data[first].attrs else None
    first = next(iter(file), "")
    is_trajectory = re.fullmatch(rf"{_TRAJECTORY}\d+", first) and is_group(file, first)
    if is_trajectory and {"obs", "actions", "terminated", "truncated"} <= set(file[first]):
        return _TRAJECTORY
    return None


@contextlib.contextmanager
def read(request: Request) -> Iterator[Imported]:
    """Opens a file of robomimic, LIBERO, Isaac Lab or ManiSkill for import."""
    with open_file(request.path, request.name) as hdf5:
        prefix = str(_prefix(hdf5))
        file = arrays_of_hdf5(request, hdf5, but_for=prefix)
        parent = hdf5["data"] if prefix == _DEMOS else hdf5
        masks, original = _take_masks(file), Original(is_after=False)
        names = _episode_names(file, parent, prefix, masks, request.split)
        _join_groups(file, parent, names, original)
        for name, members in masks.items():
            path = f"{columns.SPLITS}/{file.as_path(name)}"
            flags = np.array([each in members for each in file.stretch_names])
            file.add_episode_column(path, f"mask/{name}", Array(flags))
        if prefix == _TRAJECTORY:
            _read_maniskill_notes(file, Path(request.path).with_suffix(".json"))
            yield imported_as_laid_out(file, _keys(file, request), request)
            return
        _check_total(file, parent, request)
        _read_attributes(file, parent, original)
        keys = _keys(file, request)
        is_after = (request.alignment or file.layout.alignment) == AFTER
        _keep_for_an_export(file, original, is_after)
        kept_flags = _fill_flags(file, is_after)
        found = imported_as_laid_out(file, keys, request)
        found.names |= kept_flags
        original.is_after = file.layout.alignment == AFTER
        rows = found.steps + len(file.stretch_names)
        original.long = {name: True for name, array in file.arrays.items() if array.length == rows}
        yield replace(found, details=vars(original))


def _keep_for_an_export(file: ArrayFile, original: Original, is_after: bool) -> None:
    """Keeps the demonstrations' names and single values as columns, for an export to restore."""
    assert file.cuts is not None
    names, starts = file.stretch_names, np.append(0, file.cuts[:-1])
    if names != [f"demo_{index}" for index in range(len(names))]:
        file.episodes[layout.DEMO_NAMES] = Array(columns.text_array(names))
    for name in original.once:
        array = file.arrays.get(name)
        if array and array.length == len(names) < file.cuts[-1] and not role_named(name):
            path = f"{columns.RESET_INFOS}/{file.as_path(name)}"
            file.add_episode_column(path, name, file.arrays.pop(name))
    states, dones = file.arrays.get(layout.STATES), file.arrays.get("dones")
    if is_after and states and not states.is_numbers and states.length == file.cuts[-1]:
        file.episodes.setdefault(f"{SPARE_ROW}/{layout.STATES}", states.at(starts))
    if dones and dones.is_numbers and dones.length == file.cuts[-1]:
        original.are_all_done = bool(dones.at(file.cuts - 1).rows[:].all())


def _fill_flags(file: ArrayFile, is_after: bool) -> dict[str, str]:
    """Treats an end flag as false in the demonstrations that lack its array.

    Such a flag is also kept as an extra, with its gaps. Returns `{extra's path: flag's name}`.
    """
    assert file.cuts is not None
    kept, cuts = {}, file.cuts
    for name in map(_SIGNALS.__getitem__, (DONES, columns.TERMINATEDS, columns.TRUNCATEDS)):
        if (flags := file.arrays.get(name)) and flags.mask is not None and flags.is_numbers:
            file.arrays[name], kept[f"{columns.EXTRAS}/{name}"] = Array(flags.rows), name
            if is_after:
                flags = flags.at(np.delete(np.arange(cuts[-1]), np.append(0, cuts[:-1])))
            file.steps[f"{columns.EXTRAS}/{name}"] = flags
    return kept


def _take_masks(file: ArrayFile) -> dict[str, set[str]]:
    """Removes robomimic's `mask/*` arrays (its splits), and returns the demonstrations in each."""
    return {
        name.removeprefix("mask/"): set(map(_text, file.arrays.pop(name).rows[:]))
        for name in paths_under(file.arrays, "mask")
    }


def _episode_names(
    file: ArrayFile, parent: h5py.Group, prefix: str, masks: dict[str, set[str]], split: str | None
) -> list[str]:
    """Returns the names of the groups to import, in order: all, or those of the mask `split`."""
    if split is not None and split not in masks:
        known = listed(masks) or "none"
        raise UsageError(f"{file.name} has no mask {split!r}. It has {known}. Check --split.")
    members = [name for name in parent if prefix == _DEMOS or name.startswith(prefix)]
    groups = {name for name in members if is_group(parent, name)}
    file.unread |= {
        name: "is no group of arrays in this file" for name in members if name not in groups
    }
    return in_numeric_order(groups if split is None else groups & masks[split], file.name)


def _join_groups(file: ArrayFile, parent: h5py.Group, names: list[str], original: Original) -> None:
    """Puts the groups' arrays end to end in `file`, and notes their types in `original`."""
    with_several_rows: set[str] = set()
    open_group = arrays_of_groups(file, parent, names)

    def arrays_of(index: int, wanted: str | None) -> Mapping[str, Array]:
        arrays = open_group(index, wanted)
        for name, (rows, *_) in () if wanted else arrays.items():
            if rows.dtype.kind in "biuf" and rows.shape[:1] != (0,):
                original.types.setdefault(name, [rows.dtype.name, list(rows.shape[1:])])
                original.once[name] = bool(rows.shape)
            if rows.shape[:1] not in ((), (1,)):
                with_several_rows.add(name)
        return arrays

    join(file, names, arrays_of, ACTIONS, may_run_over=[layout.STATES])
    original.once = {
        name: each for name, each in original.once.items() if name not in with_several_rows
    }
    for name in [name for name, array in file.arrays.items() if 0 in array.shape]:
        file.discard(name, "it is empty")


def _check_total(file: ArrayFile, data: h5py.Group, request: Request) -> None:
    """Raises if the file has fewer steps than its attribute `total` states, unless allowed."""
    stated, rows = data.attrs.get(layout.TOTAL), 0 if file.cuts is None else int(file.cuts[-1])
    is_whole = request.split is None and not request.allow_incomplete
    if is_whole and isinstance(stated, np.integer) and rows < stated:
        raise RlrecError(
            f"{file.name} has {rows:,} of the {stated:,} steps that its attribute `total` states. "
            "If demonstrations were taken out on purpose, add --allow-incomplete."
        )


def _observation_keys(file: ArrayFile, obs_names: list[str], request: Request) -> dict[str, str]:
    """Returns by path the arrays under `obs` and `next_obs` that can be observations.

    Text, arrays that some demonstrations lack, and a `next_obs` that lacks a part become extras.
    """

    def is_whole(name: str) -> bool:
        array = file.arrays.get(name)
        return bool(array and array.mask is None and (array.is_numbers or request.spaces))

    complete = [name for name in obs_names if is_whole(name) or name in file.unread] or obs_names
    following = [f"next_{name}" for name in complete]
    if complete == [f"obs/{layout.FLAT}"]:
        parts = {"": complete[0]}
    elif complete == obs_names and set(following) >= set(paths_under(file.arrays, "next_obs")):
        parts = {"": "obs"}
    else:
        parts = {file.as_path(name).removeprefix("obs"): name for name in complete}
    keys = {OBSERVATIONS + key: name for key, name in parts.items()}
    if all(is_whole(name) or name in file.unread for name in following):
        keys |= {NEXT_OBSERVATIONS + key: f"next_{name}" for key, name in parts.items()}
    return keys


def _keys(file: ArrayFile, request: Request) -> dict[str, str]:
    """Returns `{column: array's name}` for the actions, rewards, flags and observations.

    It also turns Isaac Lab's `initial_state` into a reset info, or into the states' first rows.
    """
    keys = dict(_SIGNALS)
    if {"terminated", "truncated"} <= file.arrays.keys():
        file.discard("dones", "terminated and truncated tell more")
    obs_names = paths_under([*file.arrays, *file.unread], "obs")
    if obs_names:
        keys |= _observation_keys(file, obs_names, request)
    else:  # as these tools record, before observations are rendered from the states
        keys[OBSERVATIONS] = (
            layout.STATES if paths_under(file.arrays, layout.STATES) else "env_states"
        )
    # Isaac Lab notes the scene after the reset, and after each step.
    for name in paths_under(file.arrays, layout.INITIAL_STATE):
        file.layout, key = layouts.ISAAC_LAB, name.removeprefix(layout.INITIAL_STATE)
        if file.cuts is None or file.arrays[name].length != len(file.cuts):
            continue
        if obs_names:
            keys[f"{columns.INFOS}/{layout.STATES}"] = layout.STATES
            path = f"{columns.RESET_INFOS}/{file.as_path(layout.STATES + key)}"
            file.add_episode_column(path, name, file.arrays.pop(name))
        elif layout.STATES + key in file.arrays:
            firsts, later = file.arrays[name].rows, file.arrays[layout.STATES + key].rows
            file.arrays[layout.STATES + key] = _with_first_rows(firsts, later, file.cuts)
            file.discard(name, f"it is the first row of {layout.STATES}{key}")
    return keys


def _with_first_rows(initial: Rows, after_steps: Rows, episode_ends: np.ndarray) -> Array:
    """Puts each episode's initial state before the states after its steps, giving T+1 rows.

    `initial` has a row for each episode, and `after_steps` a row for each step. `episode_ends` has
    the index one past each episode's last step.
    """
    starts = np.append(0, episode_ends[:-1]) + np.arange(len(episode_ends))
    counts = np.array([len(episode_ends), episode_ends[-1]])
    both = Joined(
        (initial, after_steps).__getitem__, counts, after_steps.shape[1:], after_steps.dtype
    )

    def places(rows: np.ndarray) -> np.ndarray:
        episodes = starts.searchsorted(rows, "right") - 1
        return np.asarray(
            np.where(rows == starts[episodes], episodes, len(episode_ends) + rows - episodes - 1)
        )

    return Array(both).taken(both.shape[0], places)


def _read_attributes(file: ArrayFile, data: h5py.Group, original: Original) -> None:
    """Reads the file's attributes into its `meta`, and those of demonstrations into columns."""
    # LIBERO's converter stores what each step returned. Its raw recordings have only states.
    is_libero = layout.LIBERO_SIGNATURE & set(data.attrs) and paths_under(file.arrays, "obs")
    is_shifted = is_libero and not paths_under(file.arrays, "next_obs")
    file.layout = layouts.LIBERO if is_shifted else layouts.ROBOMIMIC
    meta = _file_attributes(file, data, original)
    env_args, demos = layout.json_object(meta.get(layout.ENV_ARGS)), file.stretch_names
    _set_source(file, env_args.get("env_name", meta.get("env")), meta | _frame_rate(meta, env_args))

    def stored(index: int, name: str) -> object:
        demo, owner = data[demos[index]], original.owners.get(name)
        if owner is None:
            return demo.attrs.get(name)
        return demo[owner].attrs.get(name.removeprefix(f"{owner}@")) if owner in demo else None

    def of_demos(name: str, indices: np.ndarray) -> np.ndarray:
        return columns.text_array(_text(stored(index, name)) for index in indices)

    has_attribute: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(len(demos), bool))
    for index, demo in enumerate(map(data.__getitem__, demos)):
        inner = {
            f"{each}@{key}": each for each in _with_attributes(demo) for key in demo[each].attrs
        }
        original.owners |= inner
        for name in (*demo.attrs, *inner):
            has_attribute[name][index] = True
    for name, is_present in has_attribute.items():
        if _note_type(file, original, f"@{name}", stored(int(is_present.argmax()), name)):
            original.attributes[name] = True
    for name in sorted(original.attributes.keys() - {layout.LENGTH}):
        # The values are read late, since a model's file is large.
        values = Mapped(np.arange(len(demos)), functools.partial(of_demos, name))
        if name == "seed":
            _add_seeds(file, name, values[:].tolist())
        elif name == layout.SUCCESS and name not in file.arrays and file.cuts is not None:
            flags = np.zeros(file.cuts[-1], bool)
            flags[file.cuts - 1] = values[:]
            file.arrays[name] = Array(flags)
        else:
            path = f"{columns.RESET_INFOS}/{file.as_path(name)}"
            file.add_episode_column(path, name, Array(values, has_attribute[name]))

    shared = layout.shared_task(meta)
    tasks = (
        layout.json_object(_text(stored(at, layout.EPISODE_META))).get("lang", shared)
        for at in range(len(demos))
    )
    texts = columns.text_array(task if isinstance(task, str) else "" for task in tasks)
    if any(texts):
        file.episodes[columns.TASKS] = Array(texts, texts != "")


def _file_attributes(file: ArrayFile, data: h5py.Group, original: Original) -> JsonObject:
    """Returns the attributes of `data`, of the root and of the masks, for the dataset's `meta`."""
    root, values = data.file, dict(data.attrs)
    masks = ["mask", *_with_attributes(root["mask"], "mask/")] if is_group(root, "mask") else []
    for owner in ("", *masks):
        for key, value in root[owner or "."].attrs.items():
            if key != PROVENANCE:
                values[f"{owner}@{key}"], original.owners[f"{owner}@{key}"] = value, owner
    kept = {n: each for n, each in values.items() if _note_type(file, original, f"@@{n}", each)}
    original.file_attributes = dict.fromkeys(kept, True)
    return dict(
        to_plain({name: _text(each) for name, each in kept.items() if name != layout.TOTAL})
    )


def _with_attributes(group: h5py.Group, prefix: str = "") -> list[str]:
    """Returns the paths of the members of a group, at any depth, that have attributes."""
    found: list[str] = []

    def note(name: bytes, info: h5py.h5o.ObjInfo) -> None:
        if info.num_attrs:
            found.append(prefix + name.decode())

    h5py.h5o.visit(group.id, note, info=True)
    return found


def _note_type(file: ArrayFile, original: Original, name: str, value: object) -> bool:
    """Notes the dtype of an attribute for an export, and returns whether it can be imported."""
    array = np.asarray(value)
    if array.dtype.kind in "biuf":
        original.types[name] = [array.dtype.name, []]
    elif not all(isinstance(each, str | bytes) for each in array.flat):
        file.unread[name.lstrip("@")] = "is an attribute of neither numbers nor text"
        return False
    elif array.shape:
        original.types[name] = [array.dtype.kind, []]
    return True


def _text(value: object) -> Json:
    """Returns HDF5's bytes as text, an array of them as a tuple, and other values as they are."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "OS":
        return tuple(map(_text, value))
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else value


def _frame_rate(meta: JsonObject, env_args: JsonObject) -> dict[str, float]:
    """Returns `{FPS: rate}` from robosuite's or Isaac Lab's settings, or {} if they lack it."""
    match env_args or {"env_kwargs": layout.json_object(meta.get("env_info"))}:
        case {"env_kwargs": {"control_freq": int(rate) | float(rate)}}:
            return {FPS: rate}
        case {"sim_args": {"dt": float(seconds), "decimation": int(count)}} if seconds * count > 0:
            return {FPS: round(1 / (seconds * count), 6)}
    return {}


def _read_maniskill_notes(file: ArrayFile, path: Path) -> None:
    """Reads the seeds and settings from the JSON file that ManiSkill writes beside its HDF5."""
    file.layout = layouts.MANISKILL
    if not path.is_file():
        warn(f"There is no {path.name} beside {file.name}, so its seeds and settings are unknown.")
        return
    notes = json.loads(path.read_bytes())
    by_name = {f"{_TRAJECTORY}{each['episode_id']}": each for each in notes.pop("episodes")}
    episodes = [by_name.get(name, {}) for name in file.stretch_names]
    _set_source(file, (notes.get("env_info") or {}).get("env_id"), to_plain(notes))
    _add_seeds(file, "episode_seed", [each.get("episode_seed") for each in episodes])
    for name in ("control_mode", "reset_kwargs"):
        values = columns.text_array(each.get(name) for each in episodes)
        present = np.array([name in each for each in episodes])
        file.add_episode_column(f"{columns.RESET_INFOS}/{name}", name, Array(values, present))


def _add_seeds(file: ArrayFile, name: str, seeds: Sequence[int | None]) -> None:
    present = np.array([seed is not None for seed in seeds])
    values = np.array([seed or 0 for seed in seeds], np.int64)
    file.add_episode_column(columns.SEEDS, name, Array(values, present))


def _set_source(file: ArrayFile, env: object, meta: JsonObject) -> None:
    """Gives the file one source, in the environment `env` if that is a name, and adds `meta`."""
    source = unknown_source({"env": env} if env and isinstance(env, str) else {})
    file.kept = replace(file.kept, sources=[source], meta=meta | file.kept.meta)
