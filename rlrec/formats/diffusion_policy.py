"""The export and import of Diffusion Policy's replay buffer: flat arrays in Zarr format 2."""

import contextlib
import itertools
import math
import os
import zipfile
from collections.abc import Iterator
from typing import TypedDict, cast

import numpy as np

from rlrec.base.errors import DamagedError
from rlrec.base.keys import unescape
from rlrec.datasets.outcomes import Outcomes
from rlrec.datasets.overlay import Added
from rlrec.datasets.provenance import changes_to
from rlrec.formats.arrays.import_ import imported_as_laid_out
from rlrec.formats.containers.archives import PICKLED, open_zarr
from rlrec.formats.exchange import PROVENANCE, provenance_of_meta
from rlrec.formats.exporting import demonstrations
from rlrec.formats.exporting.features import (
    ARRAY,
    OTHER,
    Convention,
    Feature,
    features_of,
    in_original_type,
    paths_of,
)
from rlrec.formats.exporting.job import Job
from rlrec.formats.exporting.tasks import episode_tasks
from rlrec.formats.importing import layouts
from rlrec.formats.importing.file import Array, ArrayFile, side_by_side
from rlrec.formats.importing.roles import DONES, FLAGS, role_named
from rlrec.formats.importing.source import Imported, Request
from rlrec.stores.chunks import ChunkWriter
from rlrec.stores.store import ArraySpec
from rlrec.stores.zarr2 import Zarr2Writer
from rlrec.values import columns
from rlrec.values.columns import ACTIONS, OBSERVATIONS, REWARDS, paths_under
from rlrec.values.jsontext import from_json
from rlrec.values.numbers import narrowed

FORMAT = "diffusion-policy"
DATA, META = "data", "meta"
ENDS, TASKS = f"{META}/episode_ends", f"{META}/task"
EPISODE_META = f"episodes/reset_infos/{META}"
"""The columns in which an import puts the arrays under `meta` with a row for each episode."""

_SIGNALS = {REWARDS: "reward", columns.TERMINATEDS: "terminated", columns.TRUNCATEDS: "truncated"}
_CONVENTION = Convention(
    "state", "action", "img", "{}_img", "{}_depth",
    names_a_sole_camera=False, joins_state=True, reserved=tuple(_SIGNALS.values()),
    keeps_origin=True, group=f"{DATA}/",
)  # fmt: skip

_UMI_POSE = ("eef_pos", "eef_rot_axis_angle", "gripper_width")
_MAX_CONSTANT_BYTES = 1 << 18


class Details(TypedDict, total=False):
    """The `details` of a dataset's origin."""

    types: dict[str, tuple[str, list[int]]]
    """The dtype of each array, and the shape of its rows."""
    flags: dict[str, str]
    """Maps the role of each end flag, such as `terminateds`, to its array's name in the buffer."""
    constants: dict[str, tuple[str, list[int], str]]
    """The dtype, the shape and the bytes in hexadecimal of each further array under `meta`."""
    lacks_actions: bool
    """Whether the actions were made of the robots' poses, as UMI's loader makes them."""


def write(job: Job) -> None:
    """Exports the dataset as Diffusion Policy's replay buffer, in a Zarr folder."""
    details = cast(Details, job.imported_details)
    arrays = {_array_name(each): _of_one_width(job, each) for each in features_of(job, _CONVENTION)}
    if details.get("lacks_actions") and not changes_to(job.sources, ACTIONS):
        arrays = {name: each for name, each in arrays.items() if each.paths != [ACTIONS]}
        job.notes.append(
            "The import made the actions of the robots' poses, so they are not stored."
        )
    arrays = _signal_features(job, details) | arrays
    episode_arrays = _episode_arrays(job, details)
    job.report_left_out([columns.TASKS])
    job.leave_out(job.paths(columns.FINAL_OBSERVATIONS))
    view, store = job.view, Zarr2Writer(job.output.building, "zstd", job.output.scratch)
    with ChunkWriter(store) as writer:
        for name, values in episode_arrays.items():
            writer.create(name, ArraySpec(values.shape, values.dtype))
            writer.append(name, values)
        constants = job.unanimous(lambda each: each.get("constants", {}))
        for name, (dtype, shape, content) in constants.items():
            if name.startswith(f"{META}/") and ".." not in name and name not in episode_arrays:
                values = np.frombuffer(bytes.fromhex(content), dtype).reshape(shape)
                store.write_whole(name, values)
        for name, each in arrays.items():
            writer.create(name, ArraySpec((view.steps, *each.shape), each.dtype))
        paths = list(dict.fromkeys([*paths_of(list(arrays.values())), columns.TERMINATEDS]))
        for first, block in view.step_blocks(paths):
            for name, each in arrays.items():
                writer.append(name, each.rows(block))
            job.report(first + len(block[columns.TERMINATEDS].values))
        writer.finish({PROVENANCE: provenance_of_meta(demonstrations.kept_meta(job))})


def _array_name(feature: Feature) -> str:
    is_meta = feature.is_original and feature.name.startswith(f"{META}/")
    return feature.name if is_meta else f"{DATA}/{feature.name}"


def _of_one_width(job: Job, feature: Feature) -> Feature:
    """Returns a text feature with a fixed-width dtype, which Zarr 2 reads without a codec."""
    if feature.kind != columns.TEXT:
        return feature
    blocks = (feature.rows(block) for _, block in job.view.step_blocks(feature.paths))
    return feature._replace(dtype=np.dtype(f"U{max(1, *(max(map(len, b)) for b in blocks))}"))


def _signal_features(job: Job, details: Details) -> dict[str, Feature]:
    """Returns the rewards and end flags to export, by array name.

    A dataset that was imported from this format gets the flags that it came with. If it came
    without any, it gets none, unless some episode has terminated.
    """
    names = {path: f"{DATA}/{name}" for path, name in _SIGNALS.items()}
    rewards_name = job.imported_names.get(REWARDS, names.pop(REWARDS))
    flags = details.get("flags", {})
    if job.origin and (flags or not Outcomes.of(job.view).terminated.any()):
        names = {role: name for role, name in flags.items() if ".." not in name}
    signals = {}
    for role, name in names.items():
        path = _add_dones(job, columns.TRUNCATEDS in names) if role == DONES else role
        feature = Feature(name, [path], ARRAY, (), job.view.schema[path].numpy_dtype, OTHER)
        signals[name] = in_original_type(job, feature, name)
    if rewards := demonstrations.reward_feature(job, rewards_name):
        signals[rewards_name] = rewards
    return signals


def _add_dones(job: Job, has_truncations: bool) -> str:
    """Returns the path of the column to export as `dones`.

    Beside a flag for truncations, `dones` marks every episode's end. Else it marks terminations.
    """
    if not has_truncations:
        return columns.TERMINATEDS
    path, stops = "exported/dones", job.view.offsets[1:]
    job.added[path] = lambda contents: Added(
        contents.view.schema[columns.TERMINATEDS],
        lambda start, stop: columns.Column(np.isin(np.arange(start, stop) + 1, stops)),
    )
    return path


def _episode_arrays(job: Job, details: Details) -> dict[str, np.ndarray]:
    """Returns the arrays under `meta` that have a row for each episode."""
    view = job.view
    arrays = {ENDS: view.offsets[1:]}
    for path in job.paths(EPISODE_META) if job.origin else ():
        values, mask, is_json = view.column(path)
        with contextlib.suppress(ValueError):  # rows of several shapes
            values = np.array(list(map(from_json, values))) if is_json and mask is None else values
        name = "/".join([META, *(str(unescape(part)) for part in path.split("/")[3:])])
        if mask is None and values.dtype != object and ".." not in name:
            arrays[name] = values
            job.used.add(path)
    if any(tasks := episode_tasks(job)):
        arrays[TASKS] = np.array(tasks)
    for name, (dtype, _) in details.get("types", {}).items():
        if name in arrays and (kinds := arrays[name].dtype.kind + np.dtype(dtype).kind) == "US":
            arrays[name] = np.char.encode(arrays[name], "utf-8", "surrogateescape")
        elif name in arrays and not set(kinds) & set("US"):
            cast_back = narrowed(arrays[name], np.dtype(dtype))
            arrays[name] = arrays[name] if cast_back is None else cast_back
    return arrays


def recognises(path: str) -> bool:
    if os.path.isdir(path):
        return all(os.path.isdir(f"{path}/{name}") for name in (ENDS, DATA))
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return all(zipfile.Path(archive, f"{name}/").exists() for name in (ENDS, DATA))


@contextlib.contextmanager
def read(request: Request) -> Iterator[Imported]:
    """Opens Diffusion Policy's replay buffer, in a Zarr folder or a zip, for import."""
    with open_zarr(request) as file:
        file.layout = layouts.DIFFUSION_POLICY
        details = Details(types={}, constants={})
        for name, array in file.arrays.items():
            if array.rows.dtype.kind in "biufS":
                details["types"][name] = array.rows.dtype.str, list(array.shape[1:])
        ends = file.arrays.pop(ENDS).rows[:].astype(np.int64)
        rows = max((file.arrays[name].length for name in paths_under(file.arrays, DATA)), default=0)
        if (np.diff(ends, prepend=0) < 0).any() or ends.max(initial=0) != rows:
            raise DamagedError(
                f"{ENDS} in {request.name} does not rise to its {rows:,} rows. Copy it again."
            )
        has_steps = np.diff(ends, prepend=0) > 0
        file.cuts, file.uses[ENDS] = ends[has_steps], "where episodes end"
        _take_meta(file, has_steps, details)
        keys = _keys(file, request)
        details["flags"] = {role: keys[role] for role in FLAGS if role in keys}
        if ACTIONS not in keys and not paths_under(request.keys, ACTIONS):
            keys |= _umi_actions(file)
            details["lacks_actions"] = True
        file.details = dict(details)
        yield imported_as_laid_out(file, keys, request)


def _take_meta(file: ArrayFile, has_steps: np.ndarray, details: Details) -> None:
    """Takes the arrays under `meta` out of the buffer.

    Those with a row for each episode become episode columns, and other small ones are saved in
    `details` for an export. `has_steps` is false for the empty episodes, which are skipped.
    """
    kept = np.flatnonzero(has_steps)
    for name in paths_under(file.arrays, META):
        array, dtype = file.arrays[name], file.arrays[name].rows.dtype
        if array.length == len(has_steps):
            array, path = array.at(kept), columns.TASKS
            if name == TASKS and dtype.kind in "SUTO" and len(array.shape) == 1:
                tasks = array.rows[:]
                array = Array(tasks, np.array([bool(each) for each in tasks.tolist()]))
            else:
                path = EPISODE_META + file.as_path(name).removeprefix(META)
            file.add_episode_column(path, name, array)
        elif (
            dtype.kind in "biufSU"
            and math.prod(array.shape) * dtype.itemsize <= _MAX_CONSTANT_BYTES
        ):
            content = np.asarray(array.rows[...], dtype).tobytes().hex()
            details["constants"][name] = dtype.str, list(array.shape), content
            if not array.shape:
                continue  # a single value also goes to the dataset's `meta`
            file.uses[name] = "kept for an export to this format"
        else:
            continue
        del file.arrays[name]


def _keys(file: ArrayFile, request: Request) -> dict[str, str]:
    """Returns `{column: array's name}`. All but actions, rewards and flags are observations."""
    names = [n for n in paths_under(file.arrays, DATA) if file.arrays[n].is_numbers]
    roles = {name: role_named(name.removeprefix(f"{DATA}/")) for name in names}
    keys = {role: name for name, role in roles.items() if role in (ACTIONS, REWARDS, *FLAGS)}
    if (usual := f"{DATA}/action") in names:
        keys[ACTIONS] = usual
    # A camera whose codec is missing is named too, so that it is not left out unasked.
    names += [name for name in paths_under(file.unread, DATA) if file.unread[name] is not PICKLED]
    observed = [
        name for name in sorted(names) if name not in (*keys.values(), *request.keys.values())
    ]
    for name in observed:
        keys[
            OBSERVATIONS + (file.as_path(name).removeprefix(DATA) if len(observed) > 1 else "")
        ] = name
    return keys


def _umi_actions(file: ArrayFile) -> dict[str, str]:
    """Adds actions made of the robots' poses and grippers, as UMI's loader does.

    Returns `{"actions": the new array's name}`, or {} if the buffer has no such poses.
    """
    parts: list[str] = []
    for robot in itertools.count():
        own = [f"{DATA}/robot{robot}_{part}" for part in _UMI_POSE]
        if own[0] not in file.arrays:
            break
        parts += [name for name in own if name in file.arrays]
    if not parts:
        return {}
    name = ",".join(parts)
    file.arrays[name] = side_by_side([file.arrays[each] for each in parts])
    return {ACTIONS: name}
