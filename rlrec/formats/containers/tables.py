"""Tables with a row for each step, which are read in batches and copied to a scratch file."""

import contextlib
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator

import h5py
import numpy as np

from rlrec.base.errors import RlrecError
from rlrec.base.keys import escape
from rlrec.formats.importing.file import Array, ArrayFile, side_by_side
from rlrec.formats.importing.roles import role_named
from rlrec.formats.importing.rows import Mapped
from rlrec.formats.importing.source import Request
from rlrec.stores.array_files import new_hdf5
from rlrec.values.columns import EXTRAS, JSON, Block, Column, Schema, text_array
from rlrec.values.schema import conform, merge_types, presence

MAX_COLUMNS = 100_000
_NUMBERED = re.compile(r"(?P<stem>.*[^\W\d_])[ _./-]?(?:\[(?P<index>\d{1,6})]|(?P<number>\d{1,6}))")
Batches = Callable[[], Iterable[Block]]
"""A function that reads a table anew, and yields its columns in blocks."""


def check_names(names: list[str], table: str) -> None:
    if len(names) > MAX_COLUMNS:
        raise RlrecError(f"{table} has more than {MAX_COLUMNS:,} columns. Save arrays as lists.")
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise RlrecError(f"{table} has several columns named {repeated[0]!r}. Rename them.")


@contextlib.contextmanager
def copied(batches: Batches, request: Request) -> Iterator[dict[str, Array]]:
    """Copies a table to a scratch HDF5 file, in two passes, and yields its columns as arrays."""
    schema: Schema = {}
    counts: Counter[str] = Counter()
    for block in batches():
        for name, column in block.items():
            kind = column.type()
            schema[name] = merge_types(schema.get(name, kind), kind)
            counts[name] += len(column.values)
    with new_hdf5(f"{request.scratch}/table.h5") as file:
        arrays = {}
        for number, (name, kind) in enumerate(schema.items()):
            dtype = h5py.string_dtype() if kind.is_text else kind.dtype
            rows = file.create_dataset(str(number), (counts[name], *kind.shape), dtype)
            mask = file.create_dataset(f"{number}?", counts[name], bool) if kind.masked else None
            arrays[name] = Array(rows, mask, kind.dtype == JSON)
        done: Counter[str] = Counter()
        for block in batches():
            for name, column in block.items():
                count, path = len(column.values), f"{EXTRAS}/{escape(name)}"
                column = conform({path: column}, count, {path: schema[name]})[path]
                _write(arrays[name], slice(done[name], done[name] + count), column)
                done[name] += count
        yield {name: _decoded(array) for name, array in arrays.items()}


def _write(array: Array, rows: slice, column: Column) -> None:
    values: h5py.Dataset = array.rows
    values[rows] = column.values
    if array.mask is not None:
        mask: h5py.Dataset = array.mask
        mask[rows] = presence(column)


def _decoded(array: Array) -> Array:
    """Returns the array with its text, which h5py reads as bytes, decoded to strings."""

    def decode(rows: np.ndarray) -> np.ndarray:
        return text_array(each.decode() for each in rows)

    return array if array.is_numbers else array._replace(rows=Mapped(array.rows, decode))


def join_numbered(file: ArrayFile, keys: dict[str, str]) -> None:
    """Makes one array of the columns `obs_0, obs_1, ...`, or of `obs[0]`, `obs.0` or `obs0`."""
    named = {part.strip() for path in keys.values() for part in path.split(",")}
    groups: dict[str, dict[int, str]] = defaultdict(dict)
    for name, array in file.arrays.items():
        match = _NUMBERED.fullmatch(name)
        if match and len(array.shape) == 1 and name not in named:
            groups[match["stem"]][int(match["index"] or match["number"])] = name
    for stem, members in groups.items():
        numbers, is_needed = sorted(members), stem in named or role_named(stem) is not None
        names = [members[number] for number in numbers]
        gaps = set(range(min(1, numbers[0]), numbers[-1])) - set(numbers)
        if stem in file.arrays:
            continue
        if gaps and is_needed:
            raise RlrecError(
                f"{file.name} has {names[-1]}, but no such column numbered {min(gaps)}. Add it, or "
                f"list the columns, as with --key {role_named(stem) or 'observations'}=A,B,C."
            )
        are_several = len(names) > 1
        if is_needed or (
            are_several and not gaps and all(file.arrays[n].is_numbers for n in names)
        ):
            file.arrays[stem] = side_by_side([file.arrays.pop(name) for name in names])
            file.joined[stem] = f"{names[0]} to {names[-1]}" if are_several else names[0]
