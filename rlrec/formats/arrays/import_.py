"""A file of named arrays: it is opened, brought to a row for each step, and read as columns."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from rlrec.base.errors import RlrecError, warn
from rlrec.base.plain import to_plain
from rlrec.base.wording import listed
from rlrec.datasets.manifest import Source
from rlrec.datasets.provenance import distinct
from rlrec.formats.arrays.columns import Columns
from rlrec.formats.arrays.padded import unpad
from rlrec.formats.arrays.pieces import PieceReader
from rlrec.formats.arrays.signatures import recognise
from rlrec.formats.arrays.tasks import add_own_tasks
from rlrec.formats.containers import csv_table
from rlrec.formats.containers.images import decode_images
from rlrec.formats.containers.opening import open_arrays, opener_of
from rlrec.formats.exchange import SINGLE_VALUES, TYPES
from rlrec.formats.importing.file import ArrayFile
from rlrec.formats.importing.roles import Roles, role_named, with_layouts_keys
from rlrec.formats.importing.rows import Mapped, blocks_of
from rlrec.formats.importing.source import Imported, Request, unknown_source
from rlrec.formats.importing.spaces import spaces_of
from rlrec.values.columns import ACTIONS, OBSERVATIONS, REWARDS, SOURCES, paths_under
from rlrec.values.spaces import leaves, space_from_json, space_leaves

FORMAT = "d4rl"
"""In a dataset's history, where the layout is named beside it."""
_NO_FORMAT = "arrays"
_NOT_IMPORTED = "not imported"


def recognises(path: str) -> bool:
    return opener_of(path) is not None


@contextlib.contextmanager
def read(request: Request) -> Iterator[Imported]:
    with open_arrays(request) as file:
        keys = recognise(file, request)
        format = file.layout.format or _NO_FORMAT
        file.details[TYPES] = {
            name: [array.rows.dtype.name, list(array.shape[1:])]
            for name, array in file.arrays.items()
            if role_named(name) == REWARDS and array.is_numbers
        }
        yield replace(_imported(file, keys, request), format=format)


def imported_as_laid_out(file: ArrayFile, keys: dict[str, str], request: Request) -> Imported:
    """Import a file whose format says which array is which column.

    `keys` maps column paths to array names. A name that the file lacks is ignored.
    """
    names = [*file.arrays, *file.unread]
    own = {path: name for path, name in keys.items() if paths_under(names, name)}
    return _imported(file, with_layouts_keys(own, request.keys), request)


def _imported(file: ArrayFile, keys: dict[str, str], request: Request) -> Imported:
    if not file.is_own:
        decode_images(file)
    roles = Roles(file, keys)
    unpad(file, roles, request)
    add_own_tasks(file)
    found = Columns(file, roles, request)
    spaces = _spaces(file, found, request)
    if not (request.spaces or file.spaces or file.is_own) and hasattr(spaces[1], "n"):
        file.uses[roles.names[ACTIONS]] += f", taken for {spaces[1]}"
    if file.container == csv_table.CONTAINER:
        _restore_float32(found, spaces)
    if REWARDS not in roles:
        warn(f"{file.name} has no rewards, so they are masked. --key rewards=PATH names them.")
    meta = file.kept.meta | _single_values(file)
    _report_left_out(file)
    pieces = iter(PieceReader(found, spaces, request.notify, file.is_own))
    layout = f"{file.layout.name} ({file.container})"
    uses = {file.joined.get(name, name): use for name, use in file.uses.items()}
    return Imported(
        *spaces, _sources(file, found), meta, found.count, pieces, layout, uses, found.names,
        file.details, file.layout.format,
    )  # fmt: skip


def _spaces(file: ArrayFile, found: Columns, request: Request) -> tuple[Any, Any]:
    arrays = {path: found.steps[path] for path in paths_under(found.steps, OBSERVATIONS, ACTIONS)}
    spaces = request.spaces or file.spaces
    if not spaces and (kept := file.kept.spaces):
        spaces = space_from_json(kept["observation"]), space_from_json(kept["action"])
    wanted = leaves(spaces[0], OBSERVATIONS) | leaves(spaces[1], ACTIONS) if spaces else {}
    for path, array in arrays.items():
        is_absent_agent = file.is_own and array.is_numbers
        if (
            array.flaw
            and not is_absent_agent
            and getattr(wanted.get(path), "shape", ()) is not None
        ):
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


def _restore_float32(found: Columns, spaces: tuple[Any, Any]) -> None:
    """Text such as 0.1 is no float32, but it is how one is written. Such values become that."""

    def restore(values: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            singles = values.astype(np.float32)
        return np.where(singles.astype(str).astype(np.float64) == values, singles, values)

    for path, space in space_leaves(*spaces).items():
        arrays = found.steps if path in found.steps else found.episodes
        if path in arrays and space.dtype == np.float32 and arrays[path].rows.dtype == np.float64:
            arrays[path] = arrays[path]._replace(rows=Mapped(arrays[path].rows, restore))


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
            file.details.setdefault(SINGLE_VALUES, []).append(name)
    return to_plain(meta)


def _report_left_out(file: ArrayFile) -> None:
    for name in file.arrays:
        file.uses.setdefault(name, f"{_NOT_IMPORTED}: it has no row for each step")
    file.uses |= {name: f"{_NOT_IMPORTED}: it {why}" for name, why in file.unread.items()}
    if left_out := [name for name, use in file.uses.items() if use.startswith(_NOT_IMPORTED)]:
        warn(
            "These arrays cannot be read or fit no step, and are not imported: "
            f"{listed(left_out)}. The dataset's history says why."
        )
