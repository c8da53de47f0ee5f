"""A file of named arrays: it is opened, brought to a row for each step, and read as columns."""

import contextlib
import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import h5py
import numpy as np

from rlrec.base.errors import RlrecError, warn
from rlrec.base.plain import to_plain
from rlrec.base.wording import listed
from rlrec.datasets.manifest import Source
from rlrec.datasets.provenance import distinct
from rlrec.formats.arrays import arrow_tables, containers, csv_table, pickled
from rlrec.formats.arrays.columns import Columns
from rlrec.formats.arrays.file import ArrayFile
from rlrec.formats.arrays.padded import unpad
from rlrec.formats.arrays.per_episode import join_episodes
from rlrec.formats.arrays.pieces import PieceReader
from rlrec.formats.arrays.roles import Roles, with_layouts_keys
from rlrec.formats.arrays.tasks import add_own_tasks
from rlrec.formats.importing.rows import blocks_of
from rlrec.formats.importing.source import Imported, Request, unknown_source
from rlrec.formats.importing.spaces import spaces_of
from rlrec.values.columns import ACTIONS, OBSERVATIONS, REWARDS, SOURCES, paths_under
from rlrec.values.spaces import leaves, space_from_json

FORMAT = "d4rl"
"""In a dataset's history, where the layout is named beside it."""
_Opener = Callable[[Request], contextlib.AbstractContextManager[ArrayFile]]
_BY_FIRST_BYTES: dict[bytes, _Opener] = {
    b"PK\x03\x04": containers.open_zip,
    b"PK\x05\x06": containers.open_zip,
    b"PAR1": arrow_tables.open_parquet,
    b"\x80": pickled.open_pickle,
}
_NOT_IMPORTED = "not imported"


def _opener(path: str) -> _Opener | None:
    if os.path.isdir(path):
        if set(containers.ZARR_MARKS) & set(os.listdir(path)):
            return containers.open_zarr
        if os.path.isfile(f"{path}/{arrow_tables.SAVED_STATE}"):
            return arrow_tables.open_saved_dataset
        return arrow_tables.open_parquet if arrow_tables.parquet_files(path) else None
    if h5py.is_hdf5(path):
        return containers.open_hdf5
    if path.lower().endswith(csv_table.SUFFIXES):
        return csv_table.open_csv
    with open(path, "rb") as file:
        head = file.read(4)
    if head.startswith((b"(", b"c")) and path.lower().endswith((".pkl", ".pickle")):  # protocol 0
        return pickled.open_pickle
    return next((each for start, each in _BY_FIRST_BYTES.items() if head.startswith(start)), None)


def recognises(path: str) -> bool:
    return _opener(path) is not None


@contextlib.contextmanager
def read(request: Request) -> Iterator[Imported]:
    opener = _opener(request.path)
    assert opener
    with opener(request) as file:
        join_episodes(file, request.keys)
        yield imported(file, request)


def imported_as_laid_out(file: ArrayFile, keys: dict[str, str], request: Request) -> Imported:
    """For a format that keeps episodes apart. Of `keys`, those count that name an array."""
    file.has_whole_episodes = True
    own = {path: name for path, name in keys.items() if paths_under(file.arrays, name)}
    return imported(file, replace(request, keys=with_layouts_keys(own, request.keys)))


def imported(file: ArrayFile, request: Request) -> Imported:
    roles = Roles(file, request.keys)
    unpad(file, roles, request)
    add_own_tasks(file)
    found = Columns(file, roles, request)
    spaces = _spaces(file, found, request)
    if not (request.spaces or file.spaces or file.is_own) and hasattr(spaces[1], "n"):
        file.uses[roles.names[ACTIONS]] += f", taken for {spaces[1]}"
    if file.container == csv_table.CONTAINER:
        csv_table.restore_float32(found, spaces)
    if REWARDS not in roles:
        warn(f"{file.name} has no rewards, so they are masked. --key rewards=PATH names them.")
    meta = file.kept.meta | _single_values(file)
    _report_left_out(file)
    pieces = iter(PieceReader(found, spaces, request.notify, file.is_own))
    layout = f"{file.layout} ({file.container})"
    uses = {file.joined.get(name, name): use for name, use in file.uses.items()}
    names = {
        path: name
        for name, use in file.uses.items()
        for path in use.split(", and ")
        if path in found.steps or path in found.episodes
    }
    sources = _sources(file, found)
    return Imported(*spaces, sources, meta, found.count, pieces, layout, uses, names, file.details)


def _spaces(file: ArrayFile, found: Columns, request: Request) -> tuple[Any, Any]:
    arrays = {path: found.steps[path] for path in paths_under(found.steps, OBSERVATIONS, ACTIONS)}
    spaces = request.spaces or file.spaces
    if not spaces and (kept := file.kept.spaces):
        spaces = space_from_json(kept["observation"]), space_from_json(kept["action"])
    wanted = leaves(spaces[0], OBSERVATIONS) | leaves(spaces[1], ACTIONS) if spaces else {}
    for path, array in arrays.items():
        if array.flaw and getattr(wanted.get(path), "shape", ()) is not None:
            raise RlrecError(f"{array.flaw}, where {path} need numbers. Mend it.")
    if not spaces:
        rows = {path: array.rows for path, array in arrays.items()}
        return spaces_of(rows, lambda: (block for _, block in blocks_of(rows[ACTIONS])))
    if wanted.keys() != arrays.keys():
        raise RlrecError(
            f"{file.name} has {', '.join(arrays)}, but the environment has {', '.join(wanted)}. "
            "Check --env."
        )
    return spaces


def _sources(file: ArrayFile, found: Columns) -> list[Source]:
    sources = file.kept.sources
    if SOURCES in found.episodes:
        numbers = found.episodes[SOURCES].rows[:]
        if not np.isin(numbers, np.arange(len(sources))).all():
            raise ValueError("an episode has no source")
    elif len(sources) != 1:
        recipes = distinct(source["recipe"] for source in sources)
        return [unknown_source(recipes[0] if len(recipes) == 1 else {})]
    return sources


def _single_values(file: ArrayFile) -> dict[str, Any]:
    """Such as D4RL's metadata/algorithm."""
    meta = {}
    for name, array in file.arrays.items():
        if array.shape == () and array.rows.dtype.kind in "biufSUTO" and name not in file.uses:
            value = np.asarray(array.rows[()]).item()
            value = value.decode(errors="replace") if isinstance(value, bytes) else value
            meta[name.removeprefix("metadata/")], file.uses[name] = value, "meta"
    return to_plain(meta)


def _report_left_out(file: ArrayFile) -> None:
    for name in file.arrays:
        file.uses.setdefault(name, f"{_NOT_IMPORTED}: it has no row for each step")
    file.uses |= dict.fromkeys(file.unread, f"{_NOT_IMPORTED}: it is pickled objects or a link")
    if left_out := [name for name, use in file.uses.items() if use.startswith(_NOT_IMPORTED)]:
        warn(
            "These arrays are pickled, linked, of changing shape or have no row for each step, and "
            f"are not imported: {listed(left_out)}."
        )
