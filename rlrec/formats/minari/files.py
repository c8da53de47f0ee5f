"""The episodes in Minari's HDF5 and Arrow files, as arrays by name, alone or in groups."""

import contextlib
import glob
import json
import math
import os
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass
from pathlib import PureWindowsPath
from types import ModuleType
from typing import TYPE_CHECKING

import h5py
import numpy as np

from rlrec.base.errors import RlrecError
from rlrec.base.optional import require
from rlrec.base.types import JsonObject
from rlrec.datasets.view import rows_in_block
from rlrec.formats.containers.hdf5 import hdf5_arrays
from rlrec.formats.importing.rows import Rows, Taken
from rlrec.stores.hdf5 import open_file
from rlrec.values.columns import RESET_INFOS, REWARDS, text_array

if TYPE_CHECKING:
    import pyarrow as pa


HDF5_FILE = "main_data.hdf5"
OPTIONS = "options"
_PURPOSE = "A Minari dataset in Arrow or Parquet"
_MAX_LINKS = 16
_PADDED = ("actions", "rewards", "terminations", "truncations")
STATISTICS = {f"rewards_{each}": getattr(np, each) for each in ("sum", "mean", "std", "min", "max")}
"""The attributes that Minari's collector works out from the rewards, each with its function."""
METADATA = f"{RESET_INFOS}/episode_metadata"
"""The columns in which an import puts an episode's further attributes."""
DERIVED_ATTRIBUTES = ("id", "total_steps", *STATISTICS)


@dataclass
class StoredEpisode:
    attributes: JsonObject
    arrays: dict[str, Rows]


def hdf5_episodes(folder: str) -> Generator[StoredEpisode, None, None]:
    """Yields the episodes of Minari's HDF5 file in order, following links to other datasets."""
    with contextlib.ExitStack() as stack:
        files: dict[str, h5py.File] = {}

        def opened(path: str) -> h5py.h5f.FileID:
            if path not in files:
                files[path] = stack.enter_context(open_file(path, path))
            return files[path].id

        root = opened(f"{folder}/{HDF5_FILE}")
        links: dict[bytes, int] = {}
        root.links.iterate(lambda name, link: links.update({name: link.type}), info=True)
        for number in sorted(int(name[8:]) for name in links if name.startswith(b"episode_")):
            file, name = root, b"episode_%d" % number
            linked_folder, kind = folder, links[name]
            # Before 0.5, a combined dataset linked to the episodes of others, combined ones too.
            for _ in range(_MAX_LINKS):
                if kind == h5py.h5l.TYPE_EXTERNAL:
                    target, name = file.links.get_val(name)
                    linked_folder = _linked_folder(os.fsdecode(target), linked_folder)
                    file = opened(f"{linked_folder}/{HDF5_FILE}")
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
    """Returns the data folder of the Minari dataset that an HDF5 link in `holder` points to.

    It looks for a dataset of that name beside `holder`'s, and then at the link's own path.
    """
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


def _attributes(group: h5py.h5g.GroupID) -> JsonObject:
    """Returns an episode's HDF5 attributes, as nested dicts where their names have slashes."""
    names: list[str] = []
    h5py.h5a.iterate(group, lambda name: names.append(name.decode()))
    stored, found = h5py.Group(group).attrs, JsonObject()
    for name in names:
        *parents, key = name.split("/")
        branch = found
        for parent in parents:
            branch = branch.setdefault(parent, {})
        # Reading an attribute costs as much as reading an array, and these follow from the arrays.
        branch[key] = None if name in DERIVED_ATTRIBUTES else stored[name]
    return found


def arrow_episodes(folder: str, format: str) -> Generator[StoredEpisode, None, None]:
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


def _arrow_leaves(
    arrow: ModuleType, name: str, field: "pa.Field", column: "pa.ChunkedArray"
) -> dict[str, Rows]:
    if not arrow.types.is_struct(field.type):
        return {name: _ArrowRows(arrow, field, column)}
    arrays: dict[str, Rows] = {}
    for member, values in zip(field.type, column.flatten()):
        arrays |= _arrow_leaves(arrow, f"{name}/{member.name}", member, values)
    return arrays


class _ArrowRows:
    """An Arrow column as an array. Its rows are flat, unless the field's metadata has a shape."""

    def __init__(self, arrow: ModuleType, field: "pa.Field", column: "pa.ChunkedArray") -> None:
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
        return np.reshape(column.to_numpy(zero_copy_only=False), (count, *self.shape[1:]))


class EpisodeGroup:
    """Consecutive Minari episodes with matching arrays, concatenated to be read at once."""

    def __init__(self, index: int, episodes: list[StoredEpisode], block_rows: int) -> None:
        self.index, self.block_rows = index, block_rows
        """The number of the first episode, and how many steps to read at once."""
        self.attributes = [episode.attributes for episode in episodes]
        self.first = episodes[0].arrays
        self.lengths = np.array([_length(episode) for episode in episodes], np.int64)
        self.stops = np.cumsum(self.lengths)
        self._arrays = dict(self.first)
        if len(episodes) > 1:
            for name in filter(lambda name: self.surplus(name) is not None, self.first):
                self._arrays[name] = np.concatenate([each.arrays[name][:] for each in episodes])

    def surplus(self, name: str) -> int | None:
        """Returns 0 for an array of T rows in each episode, 1 for T+1 rows, and else None."""
        return _surplus(self.first[name], int(self.lengths[0]))

    def steps(self, name: str, start: int, stop: int, shift: int = 0) -> np.ndarray:
        """Returns an array's rows for these steps, or with a `shift` of 1 the rows after."""
        if len(self.stops) == 1 or not self.surplus(name):
            return self._arrays[name][start + shift : stop + shift]
        rows = np.arange(start, stop)
        return self._arrays[name][rows + shift + self.stops.searchsorted(rows, "right")]

    def ends(self, name: str, last: bool) -> np.ndarray:
        """Returns each episode's first or last row of an array of T+1 rows."""
        rows = self.stops + np.arange(len(self.stops)) - (0 if last else self.lengths)
        return Taken(self._arrays[name], len(rows), rows.take)[:]


def _length(episode: StoredEpisode) -> int:
    rewards = episode.arrays.get(REWARDS)
    return rewards.shape[0] if rewards is not None and rewards.shape else 0


def _surplus(array: Rows, length: int) -> int | None:
    """Returns 0 for an array of `length` rows, 1 for one with a row more, and else None."""
    surplus = array.shape[0] - length if array.shape else None
    return surplus if surplus in (0, 1) else None


def grouped(episodes: Iterable[StoredEpisode], leaf_bytes: int) -> Iterator[EpisodeGroup]:
    """Yields the episodes in groups of bounded size, within which the arrays are alike.

    `leaf_bytes` is the size of a step's observation and action, once images are decoded.
    """
    waiting: list[StoredEpisode] = []
    waiting_layout: object = None
    first = steps = size = 0
    for index, episode in enumerate(episodes):
        length, arrays = _length(episode), episode.arrays
        layout = {n: (a.dtype, a.shape[1:], _surplus(a, length)) for n, a in arrays.items()}
        if waiting and (layout != waiting_layout or steps + length > size or 0 in (steps, length)):
            yield EpisodeGroup(first, waiting, size)
            waiting = []
        if not waiting:
            stored = sum(dtype.itemsize * math.prod(shape) for dtype, shape, _ in layout.values())
            size = rows_in_block(max(stored, leaf_bytes))
            waiting_layout, first, steps = layout, index, 0
        if length > size:  # a long episode is read in blocks, while its file is still open
            yield EpisodeGroup(index, [episode], size)
            continue
        for name, array in arrays.items():  # now, so that few arrays are open at once
            arrays[name] = array[:] if layout[name][2] is not None else array
        waiting.append(episode)
        steps += length
    if waiting:
        yield EpisodeGroup(first, waiting, size)
