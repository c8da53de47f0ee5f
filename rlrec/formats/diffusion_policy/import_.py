"""Diffusion Policy's replay buffer, in a Zarr folder or a zip of one."""

import contextlib
import itertools
import math
import os
import zipfile
from collections.abc import Iterator

import numpy as np

from rlrec.base.errors import DamagedError
from rlrec.formats.arrays.import_ import imported_as_laid_out
from rlrec.formats.containers.archives import PICKLED, open_zarr
from rlrec.formats.diffusion_policy.layout import DATA, ENDS, EPISODE_META, META, TASKS, Details
from rlrec.formats.importing import layouts
from rlrec.formats.importing.file import Array, ArrayFile, side_by_side
from rlrec.formats.importing.roles import FLAGS, role_named
from rlrec.formats.importing.source import Imported, Request
from rlrec.values import columns
from rlrec.values.columns import ACTIONS, OBSERVATIONS, REWARDS, paths_under

FORMAT = "diffusion-policy"
_UMI_POSE = ("eef_pos", "eef_rot_axis_angle", "gripper_width")
_MOST_CONSTANT_BYTES = 1 << 18


def recognises(path: str) -> bool:
    if os.path.isdir(path):
        return all(os.path.isdir(f"{path}/{name}") for name in (ENDS, DATA))
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return all(zipfile.Path(archive, f"{name}/").exists() for name in (ENDS, DATA))


@contextlib.contextmanager
def read(request: Request) -> Iterator[Imported]:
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
    """Arrays with a row for each episode become columns, and other small ones stay in `details`."""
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
            and math.prod(array.shape) * dtype.itemsize <= _MOST_CONSTANT_BYTES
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
    """Every array of numbers under `data` that has no other role is a part of the observation."""
    names = [n for n in paths_under(file.arrays, DATA) if file.arrays[n].is_numbers]
    roles = {name: role_named(name.removeprefix(f"{DATA}/")) for name in names}
    keys = {role: name for name, role in roles.items() if role in (ACTIONS, REWARDS, *FLAGS)}
    if (usual := f"{DATA}/action") in names:
        keys[ACTIONS] = usual
    # A camera whose codec is missing is named too, so that it is not left out unasked.
    names += [name for name in paths_under(file.unread, DATA) if file.unread[name] is not PICKLED]
    seen = [name for name in sorted(names) if name not in (*keys.values(), *request.keys.values())]
    for name in seen:
        keys[OBSERVATIONS + (file.as_path(name).removeprefix(DATA) if seen[1:] else "")] = name
    return keys


def _umi_actions(file: ArrayFile) -> dict[str, str]:
    """UMI stores no actions. Its loader takes each robot's pose and gripper, in the same row."""
    parts: list[str] = []
    for robot in itertools.count():
        own = [f"{DATA}/robot{robot}_{part}" for part in _UMI_POSE]
        if own[0] not in file.arrays:
            break
        parts += [name for name in own if name in file.arrays]
    if not parts:
        return {}
    file.arrays[name := ",".join(parts)] = side_by_side([file.arrays[each] for each in parts])
    return {ACTIONS: name}
