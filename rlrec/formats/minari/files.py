"""The episodes in Minari's two kinds of storage, as arrays by name."""

import glob
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import h5py
import numpy as np

from rlrec.base.optional import require
from rlrec.formats.importing.flat_files import hdf5_arrays
from rlrec.formats.importing.source import Rows
from rlrec.values.columns import text_array

HDF5_FILE = "main_data.hdf5"
_PURPOSE = "A Minari dataset in Arrow or Parquet"
_PADDED = ("actions", "rewards", "terminations", "truncations")


@dataclass
class StoredEpisode:
    attributes: dict[str, Any]
    arrays: dict[str, Rows]


def hdf5_episodes(folder: str) -> Iterator[StoredEpisode]:
    with h5py.File(f"{folder}/{HDF5_FILE}", "r", locking=False) as file:
        numbers = [int(name[8:]) for name in file if name.startswith("episode_")]
        for name in (f"episode_{number}" for number in sorted(numbers)):
            if not isinstance(file.get(name, getlink=True), h5py.HardLink):
                raise ValueError(f"{name} is a link")
            group = file[name]
            attributes = dict(group.attrs)
            options = {
                key.removeprefix("options/"): value
                for key, value in attributes.items()
                if key.startswith("options/")
            }
            yield StoredEpisode(attributes | {"options": options}, {**hdf5_arrays(group)})


def arrow_episodes(folder: str, format: str) -> Iterator[StoredEpisode]:
    arrow = require("pyarrow", _PURPOSE)
    for number in sorted(int(name) for name in os.listdir(folder) if name.isdecimal()):
        with open(f"{folder}/{number}/metadata.json") as file:
            attributes = json.load(file)
        parts = glob.glob(f"{glob.escape(folder)}/{number}/part-*")
        table = arrow.concat_tables(
            require("pyarrow.parquet", _PURPOSE).ParquetFile(part).read()
            if format == "parquet"
            else arrow.ipc.open_file(arrow.memory_map(part)).read_all()
            for part in sorted(parts, key=lambda part: (len(part), part))
        )
        steps = attributes.get("total_steps", len(table) - 1)
        arrays: dict[str, Rows] = {}
        for field, column in zip(table.schema, table.columns):
            # Each column has as many rows as the observations, so these end in padding.
            column = column[:steps] if field.name in _PADDED else column
            arrays |= _arrow_leaves(arrow, field.name, field, column)
        yield StoredEpisode(attributes, arrays)


def _arrow_leaves(arrow: Any, name: str, field: Any, column: Any) -> dict[str, Rows]:
    if not arrow.types.is_struct(field.type):
        return {name: _ArrowRows(arrow, field, column)}
    arrays: dict[str, Rows] = {}
    for member, values in zip(field.type, column.flatten()):
        arrays |= _arrow_leaves(arrow, f"{name}/{member.name}", member, values)
    return arrays


class _ArrowRows:
    """Arrays come flat, unless the field's metadata has their shape, as those of infos do."""

    def __init__(self, arrow: Any, field: Any, column: Any) -> None:
        self._types, self._column = arrow.types, column
        row_shape: tuple[int, ...] = ()
        if arrow.types.is_fixed_size_list(field.type):
            sizes = (field.metadata or {}).get(b"shape", str(field.type.list_size).encode())
            row_shape = tuple(int(size) for size in sizes.split(b",") if size)
        self.shape = (len(column), *row_shape)

    def __getitem__(self, rows: slice) -> np.ndarray:
        column = self._column[rows].combine_chunks()
        count = len(column)
        if self._types.is_fixed_size_list(column.type):
            column = column.flatten()
        elif column.null_count or not self._types.is_primitive(column.type):
            return text_array(column.to_pylist())
        return column.to_numpy(zero_copy_only=False).reshape(count, *self.shape[1:])
