"""The episodes in Minari's two kinds of storage, as arrays by name."""

import contextlib
import glob
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PureWindowsPath
from typing import Any

import h5py
import numpy as np

from rlrec.base.errors import RlrecError
from rlrec.base.optional import require
from rlrec.formats.containers.hdf5 import hdf5_arrays
from rlrec.formats.importing.rows import Rows
from rlrec.stores.hdf5 import open_file
from rlrec.values.columns import RESET_INFOS, text_array

HDF5_FILE = "main_data.hdf5"
OPTIONS = "options"
_PURPOSE = "A Minari dataset in Arrow or Parquet"
_MOST_LINKS = 16
_PADDED = ("actions", "rewards", "terminations", "truncations")
STATISTICS = {f"rewards_{each}": getattr(np, each) for each in ("sum", "mean", "std", "min", "max")}
"""The attributes that Minari's collector works out from the rewards, each with its function."""
METADATA = f"{RESET_INFOS}/episode_metadata"
"""Where an import puts the further attributes of an episode."""
MINARIS_OWN = ("id", "total_steps", *STATISTICS)


@dataclass
class StoredEpisode:
    attributes: dict[str, Any]
    arrays: dict[str, Rows]


def hdf5_episodes(folder: str) -> Iterator[StoredEpisode]:
    with contextlib.ExitStack() as stack:
        files: dict[str, h5py.File] = {}

        def opened(path: str) -> Any:
            if path not in files:
                files[path] = stack.enter_context(open_file(path, path))
            return files[path].id

        root = opened(f"{folder}/{HDF5_FILE}")
        links: dict[bytes, int] = {}
        root.links.iterate(lambda name, link: links.update({name: link.type}), info=True)
        for number in sorted(int(name[8:]) for name in links if name.startswith(b"episode_")):
            file, name = root, b"episode_%d" % number
            holder, kind = folder, links[name]
            # Before 0.5, a combined dataset linked to the episodes of others, combined ones too.
            for _ in range(_MOST_LINKS):
                if kind == h5py.h5l.TYPE_EXTERNAL:
                    target, name = file.links.get_val(name)
                    holder = _linked_folder(os.fsdecode(target), holder)
                    file = opened(f"{holder}/{HDF5_FILE}")
                    kind = file.links.get_info(name).type
            if kind != h5py.h5l.TYPE_HARD:
                raise ValueError(f"episode_{number} is a link that leads to no episode")
            group = h5py.h5g.open(file, name)
            arrays, inner_links = hdf5_arrays(group)
            if inner_links:
                raise RlrecError(
                    f"{inner_links[0]} of episode {number} is a link, which is not followed. "
                    "Make the file self-contained, as with h5repack --merge."
                )
            yield StoredEpisode(_attributes(group), {**arrays})


def _linked_folder(target: str, holder: str) -> str:
    """The link is a path on the machine that made it. That dataset may now lie beside this one."""
    path = PureWindowsPath(target)  # which reads both kinds of slash
    if path.parts[-2:] != ("data", HDF5_FILE) or len(path.parts) < 3:
        raise RlrecError(
            f"{holder} links to {target}, which is no Minari dataset and is not opened. "
            "Make the file self-contained, as with h5repack --merge."
        )
    beside = os.path.normpath(f"{os.path.abspath(holder)}/../../{path.parts[-3]}/data")
    for folder in (beside, os.path.dirname(os.path.join(holder, target))):
        if os.path.isfile(f"{folder}/{HDF5_FILE}"):
            return folder
    raise RlrecError(
        f"{holder} links to episodes of the dataset {path.parts[-3]}, which is missing. "
        f"Put it at {os.path.dirname(beside)}."
    )


def _attributes(group: Any) -> dict[str, Any]:
    names: list[str] = []
    h5py.h5a.iterate(group, lambda name: names.append(name.decode()))
    stored, found = h5py.Group(group).attrs, dict[str, Any]()
    for name in names:
        *parents, key = name.split("/")
        branch = found
        for parent in parents:
            branch = branch.setdefault(parent, {})
        # Reading an attribute costs as much as reading an array, and these follow from the arrays.
        branch[key] = None if name in MINARIS_OWN else stored[name]
    return found


def arrow_episodes(folder: str, format: str) -> Iterator[StoredEpisode]:
    arrow = require("pyarrow", _PURPOSE)
    for number in sorted(int(name) for name in os.listdir(folder) if name.isdecimal()):
        with open(f"{folder}/{number}/metadata.json", "rb") as file:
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
        self.dtype = self[:0].dtype

    def __getitem__(self, rows: slice) -> np.ndarray:
        column = self._column[rows].combine_chunks()
        count = len(column)
        if self._types.is_fixed_size_list(column.type):
            column = column.flatten()
        elif self._column.null_count or not self._types.is_primitive(column.type):
            return text_array(column.to_pylist())
        return column.to_numpy(zero_copy_only=False).reshape(count, *self.shape[1:])
