"""Diffusion Policy's replay buffer, in a Zarr folder or a zip of one."""

import contextlib
import os
import zipfile
from collections.abc import Iterator

import numpy as np

from rlrec.base.errors import DamagedError
from rlrec.formats.arrays.containers import open_zarr
from rlrec.formats.arrays.file import Array
from rlrec.formats.arrays.import_ import imported_as_laid_out
from rlrec.formats.arrays.roles import FLAGS, role_named
from rlrec.formats.diffusion_policy.export import ENDS, TASKS
from rlrec.formats.importing.layouts import DIFFUSION_POLICY
from rlrec.formats.importing.source import Imported, Request
from rlrec.values import columns
from rlrec.values.columns import ACTIONS, OBSERVATIONS, REWARDS, paths_under

FORMAT = "diffusion-policy"


def recognises(path: str) -> bool:
    if os.path.isdir(path):
        return all(os.path.isdir(f"{path}/{name}") for name in (ENDS, "data"))
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return all(zipfile.Path(archive, f"{name}/").exists() for name in (ENDS, "data"))


@contextlib.contextmanager
def read(request: Request) -> Iterator[Imported]:
    with open_zarr(request) as file:
        file.layout = DIFFUSION_POLICY
        names = paths_under(file.arrays, "data")
        ends = file.arrays.pop(ENDS).rows[:].astype(np.int64)
        rows = max((file.arrays[name].length for name in names), default=0)
        if (np.diff(ends, prepend=0) < 0).any() or ends.max(initial=0) != rows:
            raise DamagedError(
                f"{ENDS} in {request.name} does not rise to its {rows:,} rows. Copy it again."
            )
        has_steps = np.diff(ends, prepend=0) > 0
        file.cuts, file.uses[ENDS] = ends[has_steps], "where episodes end"
        if TASKS in file.arrays and file.arrays[TASKS].shape == ends.shape:
            tasks = file.arrays.pop(TASKS).rows[:][has_steps]
            file.episodes[columns.TASKS], file.uses[TASKS] = (
                Array(tasks, tasks != ""),
                columns.TASKS,
            )

        roles = {name: role_named(name.removeprefix("data/")) for name in names}
        keys = {role: name for name, role in roles.items() if role in (ACTIONS, REWARDS, *FLAGS)}
        seen = [name for name in names if name not in [*keys.values(), *request.keys.values()]]
        for name in seen:
            key = file.as_path(name).removeprefix("data") if seen[1:] else ""
            keys[OBSERVATIONS + key] = name
        yield imported_as_laid_out(file, keys, request)
