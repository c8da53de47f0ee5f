"""Uncompressed copies of columns in a folder, which processes map and share."""

import contextlib
import hashlib
import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from rlrec.base.progress import Reporter
from rlrec.base.wording import size
from rlrec.datasets.contents import Contents
from rlrec.datasets.sampling.columns import SampledColumn
from rlrec.datasets.table import StoredTable

CACHE_BYTES = 32 << 30
_UNFINISHED = "new"
"""The name of a file that is being written, in a temporary folder of its own."""
_ABANDONED_SECONDS = 3600
_HEADER_BYTES = 256
_USABLE_SHARE_OF_DISK = 0.8


class Cache:
    """The files of one sampler's columns, in a folder that holds `limit` bytes at most."""

    def __init__(
        self, folder: Path, limit: int, contents: Contents, columns: Sequence[SampledColumn]
    ) -> None:
        self._folder, self._limit, self._contents = folder, limit, contents
        self._files = {
            column: folder / _name_of(column, contents)
            for column in columns
            if column.paths[0] in contents.view.schema
            and column.bytes
            and not (column.kind.is_text or column.is_presence)
        }
        self.bytes = _bytes_of(list(self._files))

    def has_room(self) -> bool:
        """Returns whether the columns fit under the limit, and on the disk."""
        there = next(each for each in [self._folder, *self._folder.parents] if each.exists())
        free = shutil.disk_usage(there).free + sum(size for _, size in self._to_drop())
        fits = _bytes_of(self._missing()) <= _USABLE_SHARE_OF_DISK * free
        return fits and self.bytes <= self._limit

    def map(self) -> None:
        """Gives each column its `whole` from a file. It writes those files that are missing."""
        for file, _ in self._to_drop():
            with contextlib.suppress(PermissionError):  # Windows deletes no file that is mapped
                delete(file)
        missing, reporter, done = self._missing(), Reporter(), 0
        total = sum(column.bytes for column in missing)
        if missing:
            reporter.say(f"Unpacking {size(total)} of {self._contents.place} into {self._folder}.")

        def count(written: int) -> None:
            nonlocal done
            done += written
            reporter("MB unpacked", done // 10**6, total // 10**6)

        with contextlib.closing(reporter):
            for column, file in self._files.items():
                try:
                    column.whole = _mapped(file)
                except (FileNotFoundError, EOFError, ValueError) as error:
                    if not isinstance(error, FileNotFoundError):  # it was cut off
                        delete(file)
                    self._write(column, file, count)
                    column.whole = _mapped(file)

    def _missing(self) -> list[SampledColumn]:
        return [column for column, file in self._files.items() if not file.exists()]

    def _to_drop(self) -> list[tuple[Path, int]]:
        """Returns the files that must make room, with their sizes: those unused for longest."""
        others, held, dropped = [], self.bytes, []
        for file in set(cached_files(self._folder)) - set(self._files.values()):
            with contextlib.suppress(FileNotFoundError):  # another process dropped it
                others.append(((status := file.stat()).st_mtime, file, status.st_size))
        for _, file, length in sorted(others, reverse=True):
            if (held := held + length) > self._limit:
                dropped.append((file, length))
        return dropped

    def _write(self, column: SampledColumn, file: Path, count: Callable[[int], None]) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        header = {"descr": column.kind.numpy_dtype.str, "fortran_order": False}
        with tempfile.TemporaryDirectory(dir=self._folder) as folder:
            with open(f"{folder}/{_UNFINISHED}", "wb") as new:
                np.lib.format.write_array_header_2_0(new, header | {"shape": column.shape})
                for values in column.blocks():
                    count(new.write(np.ascontiguousarray(values).data))
                new.flush()
                os.fsync(new.fileno())
            if place := self._contents.place:
                label_of(file).write_bytes(os.fsencode(place.resolved().path))
            # Another process may have been first, and Windows replaces no mapped file.
            if not file.exists():
                os.replace(new.name, file)


def _mapped(file: Path) -> np.ndarray:
    with contextlib.suppress(PermissionError):  # it may be another user's
        os.utime(file)
    return np.asarray(np.load(file, mmap_mode="r"))


def _bytes_of(columns: list[SampledColumn]) -> int:
    return sum(column.bytes + _HEADER_BYTES for column in columns)


def _name_of(column: SampledColumn, contents: Contents) -> str:
    """Returns the name of a column's file. It comes from the content, so it is never stale."""
    view, name = contents.view, hashlib.sha256(repr((column.paths, column.kind)).encode())
    for table in view.tables:
        if not isinstance(table, StoredTable):
            name.update(f"{contents.digest} {contents.place}".encode())
            break
        name.update(repr([table.manifest.columns.get(path) for path in column.paths]).encode())
    for index in (view.table_of, view.row_of, view.origins, view.lengths):
        name.update(np.ascontiguousarray(index).data)
    return f"{name.hexdigest()[:32]}.npy"


def label_of(file: Path) -> Path:
    """Returns the file, beside a cache file, that holds the path of the cached dataset."""
    return file.with_suffix(".dataset")


def cached_files(folder: Path) -> list[Path]:
    """Returns the files in a folder that the samplers wrote. The user's own are left out."""
    files = [file for file in folder.glob("*.npy") if re.fullmatch(r"[0-9a-f]{32}", file.stem)]
    for file in folder.glob(f"tmp????????/{_UNFINISHED}"):
        with contextlib.suppress(FileNotFoundError):  # it was finished just now
            files += [file] if file.stat().st_mtime < time.time() - _ABANDONED_SECONDS else []
    return sorted(files)


def delete(file: Path) -> None:
    """Deletes one of the `cached_files`, and what belongs to it."""
    file.unlink(missing_ok=True)
    label_of(file).unlink(missing_ok=True)
    if file.name == _UNFINISHED:
        with contextlib.suppress(OSError):
            file.parent.rmdir()
