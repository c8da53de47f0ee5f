"""Whole columns as arrays for random access: in memory, or mapped from files in a cache."""

import hashlib
import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from rlrec.base.cache import cache_folder
from rlrec.base.tree import Tree, map_leaves
from rlrec.datasets.contents import Contents
from rlrec.datasets.table import StoredTable
from rlrec.values.columns import JSON, Column, ColumnType, blank, is_episode_path
from rlrec.values.packing import unpack_column
from rlrec.values.schema import merge_types, presence
from rlrec.values.spaces import space_leaves

UNFINISHED = "new"
"""The name of a file that is being written, in a temporary folder of its own."""
_ABANDONED_SECONDS = 3600


def take(tree: Tree, rows: np.ndarray) -> Tree:
    if type(tree) is np.ndarray:
        return tree.take(rows, 0)
    return map_leaves(lambda values: values.take(rows, 0), tree)


class ColumnArrays:
    """Loads whole columns. With a `cache` folder, it writes them there once and maps the files."""

    def __init__(self, contents: Contents, cache: Path | None) -> None:
        self.contents, self.view, self._cache = contents, contents.view, cache
        self._spaces = space_leaves(contents.observation_space, contents.action_space)
        self.earlier_steps = np.broadcast_to(0, len(self.view))
        """For each episode that is a piece of a longer one, the number of steps before it."""
        self.returns_after: Callable[[float], np.ndarray] | None = None
        """A function of the discount that gives the return after each piece of a long episode."""

    def load(self, *paths: str) -> np.ndarray:
        """Returns all the rows of one column, or of a step column and then an episode column."""
        kind = self.type_of(paths)
        rows = sum(len(self.view) if is_episode_path(path) else self.view.steps for path in paths)
        if self._cache is None or kind.is_text or not kind.row_bytes:
            whole, start = blank(kind, rows), 0
            for values in self._blocks(paths, kind):
                whole[start : start + len(values)] = values
                start += len(values)
            column = Column(whole, is_json=kind.dtype == JSON)
            return unpack_column(column, self._spaces.get(paths[0]))
        if not (file := self.file_of(paths)).exists():
            self._cache.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self._cache) as folder:
                with open(f"{folder}/{UNFINISHED}", "wb") as new:
                    header = {"descr": kind.numpy_dtype.str, "fortran_order": False}
                    np.lib.format.write_array_header_2_0(
                        new, header | {"shape": (rows, *kind.shape)}
                    )
                    for values in self._blocks(paths, kind):
                        new.write(np.ascontiguousarray(values).data)
                    new.flush()
                    os.fsync(new.fileno())
                if place := self.contents.place:
                    label_of(file).write_bytes(os.fsencode(place.resolved().path))
                # Another process may have been first, and Windows replaces no mapped file.
                if not file.exists():
                    os.replace(new.name, file)
        return np.asarray(np.load(file, mmap_mode="r"))

    def presence(self, *paths: str) -> np.ndarray | None:
        """Flags each row of `load` that is present, or returns None if all are."""
        schema = self.view.schema
        if all(path in schema and not schema[path].masked for path in paths):
            return None
        parts = []
        for path in paths:
            view = self.view.with_schema({path: schema.get(path) or self.type_of(paths)})
            parts += [presence(block[path]) for _, block in view.blocks([path])]
        return np.concatenate(parts)

    def type_of(self, paths: tuple[str, ...]) -> ColumnType:
        """Returns the type that holds the values of one column, or of two that are joined."""
        first, *others = (self.view.schema[path] for path in paths if path in self.view.schema)
        return merge_types(first, others[0]) if others else first

    def file_of(self, paths: tuple[str, ...]) -> Path:
        """Returns the cache file of some columns, named by their content so it is never stale."""
        view, name = self.view, hashlib.sha256(repr((paths, self.type_of(paths))).encode())
        for table in view.tables:
            if not isinstance(table, StoredTable):
                name.update(f"{self.contents.digest} {self.contents.place}".encode())
                break
            columns = table.manifest.columns
            name.update(repr([columns.get(path) for path in paths]).encode())
        for index in (view.table_of, view.row_of, view.origins, view.lengths):
            name.update(np.ascontiguousarray(index).data)
        return cache_folder(self._cache) / f"{name.hexdigest()[:32]}.npy"

    def _blocks(self, paths: tuple[str, ...], kind: ColumnType) -> Iterator[np.ndarray]:
        self.view.check_wide_rows_too()
        for path in paths:
            for _, block in self.view.with_schema({path: kind}).blocks([path]):
                yield block[path].values


def free_bytes(folder: Path) -> int:
    return shutil.disk_usage(next(p for p in [folder, *folder.parents] if p.exists())).free


def label_of(file: Path) -> Path:
    """Returns the file, beside a cache file, that holds the path of the cached dataset."""
    return file.with_suffix(".dataset")


def cached_files(folder: Path) -> list[Path]:
    """Returns the files in a folder that the samplers wrote. The user's own are left out."""
    whole = [file for file in folder.glob("*.npy") if re.fullmatch(r"[0-9a-f]{32}", file.stem)]
    abandoned = [
        file
        for file in folder.glob(f"tmp????????/{UNFINISHED}")
        if file.stat().st_mtime < time.time() - _ABANDONED_SECONDS
    ]
    return sorted(whole + abandoned)
