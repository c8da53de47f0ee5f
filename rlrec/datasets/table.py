"""Tables, in which episodes lie end to end, and the table of a finished dataset."""

import bisect
import contextlib
import itertools
import os
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from rlrec.base.errors import DamagedError, RlrecError, describe_error
from rlrec.base.threads import in_threads
from rlrec.datasets.checksums import ColumnChecksum
from rlrec.datasets.manifest import ATTRIBUTE, PADDED_ATTRIBUTE, Manifest, mask_name
from rlrec.stores.kinds import open_reader
from rlrec.stores.place import Place
from rlrec.stores.store import CHUNK_BYTES, MAX_CHUNK_ROWS, ArraySpec, StoredArray, StoreReader
from rlrec.values.columns import (
    JSON,
    LENGTHS,
    Block,
    Column,
    ColumnType,
    Schema,
    is_episode_path,
    rows_of,
)
from rlrec.values.schema import concatenate

WIDE_ROW_BYTES = 1024
"""Rows of this size and more, such as frames, take far longer to hash than to read."""


class Table(ABC):
    """Storage from which rows of columns are read, and in which episodes lie end to end.

    A step column has a row for each step, and an episode column has one for each episode.
    """

    schema: Schema
    partly_read_bytes = 0
    """How many bytes the table holds that the next read in order would need again."""
    is_on_last_pass = False
    """Whether the table's rows are being read in order, and will not be needed again."""

    @abstractmethod
    def read(self, paths: Sequence[str], start: int, stop: int) -> Block:
        """Returns rows `start` to `stop` as new arrays, of only step or only episode columns."""

    def pieces(self, paths: Sequence[str], start: int, stop: int) -> list[Block]:
        """Returns the rows that `read` would, in consecutive blocks that must not be changed.

        A table can override this to lend its own arrays, so that a view copies the rows only once.
        """
        return [self.read(paths, start, stop)]

    def take(self, paths: Sequence[str], rows: np.ndarray) -> Block:
        """Returns some scattered rows, which must ascend, as `read` would."""
        near = max(1, CHUNK_BYTES // max(1, sum(self.schema[path].row_bytes for path in paths)))
        groups = np.split(rows, np.flatnonzero(np.diff(rows // min(near, MAX_CHUNK_ROWS))) + 1)
        return concatenate(
            [rows_of(self.read(paths, int(g[0]), int(g[-1]) + 1), g - g[0]) for g in groups]
        )

    @abstractmethod
    def release(self) -> None:
        """Closes files and forgets cached rows. A later `read` opens them again."""


class PaddedFileError(RlrecError):
    """The file is a padded batch, which only `inspect` takes."""


class ChecksumError(DamagedError):
    """A column can be read, but is not what was written."""


class StoredTable(Table):
    """Reads the columns of a finished dataset from its HDF5 or Zarr store.

    A column that is read in order is compared with its checksum when its last row is read.
    """

    def __init__(self, place: Place) -> None:
        self.checks_rows_below: float = WIDE_ROW_BYTES
        """Only columns whose rows have fewer bytes than this are checked, since hashing is slow."""
        self._checksums: dict[str, ColumnChecksum] = {}
        self._checked: set[str] = set()
        self.name = str(place)
        self.place = place.resolved()
        self._version, self._is_folder = place.version(), place.is_folder()
        self._reader: StoreReader | None = open_reader(place)
        self._process = os.getpid()
        _opened.add(self)
        self._last_chunks: dict[str, tuple[int, np.ndarray]] = {}
        try:
            self.manifest = self._read_manifest(self._reader)
        except BaseException:
            self.release()
            raise
        self.schema = self.manifest.schema()

    def _read_manifest(self, reader: StoreReader) -> Manifest:
        with self._as_damage("the manifest"):
            text, padded = reader.attribute(ATTRIBUTE), reader.attribute(PADDED_ATTRIBUTE)
        if padded is not None:
            raise PaddedFileError(
                f"{self.name} is a padded batch, not a dataset. Use the dataset it was made from."
            )
        if text is None:
            raise RlrecError(
                f"{self.name} is not an rlrec dataset: it has no manifest. "
                "If it is Minari's or D4RL's, convert it with `rlrec import`."
            )
        return Manifest.from_text(text, self.name)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_reader": None, "_last_chunks": {}, "_checksums": {}}

    def lengths(self) -> np.ndarray:
        """Returns the episodes' lengths, checked in full since every other read trusts them."""
        with self._as_damage(LENGTHS):
            column = self.read([LENGTHS], 0, self.manifest.episodes)[LENGTHS]
            if column.values.sum() != self.manifest.steps or (column.values < 1).any():
                raise ValueError(f"they are not positive, or do not sum to {self.manifest.steps}")
        return column.values

    def read(self, paths: Sequence[str], start: int, stop: int) -> Block:
        block = {path: self._column(path, range(start, stop)) for path in paths}
        for path in paths:
            if self.schema[path].row_bytes < self.checks_rows_below and path not in self._checked:
                self._hash(path, block[path], start)
        return block

    def take(self, paths: Sequence[str], rows: np.ndarray) -> Block:
        """Returns some scattered rows, and decompresses only the chunks that hold them."""
        return {path: self._column(path, rows) for path in paths}

    def _column(self, path: str, wanted: range | np.ndarray) -> Column:
        kind, name = self.schema[path], self.manifest.stored_name(path)
        total = self._row_count(path)
        values, mask = self._rows(name, kind, total, wanted), None
        if kind.masked:
            mask = self._rows(mask_name(name), ColumnType("bool"), total, wanted)
        return Column(values, mask, kind.dtype == JSON)

    def _row_count(self, path: str) -> int:
        return self.manifest.episodes if is_episode_path(path) else self.manifest.steps

    def _hash(self, path: str, column: Column, start: int) -> None:
        """Adds rows from `start` on to a column's checksum, unless earlier rows are missing."""
        if path not in self._checksums:
            self._checksums[path] = ColumnChecksum(self.schema[path])
        checksum = self._checksums[path]
        if start <= checksum.rows:
            checksum.update(column.rows(slice(checksum.rows - start, None)))
        if checksum.rows == self._row_count(path):
            self.accept(path, checksum)

    def accept(self, path: str, checksum: ColumnChecksum) -> None:
        """Marks a column as checked, or raises if its whole `checksum` is not the manifest's."""
        if checksum.mismatches(self.manifest.columns[path], path):
            raise ChecksumError(
                f"{self.name} is damaged: {path} fails its checksum. Copy it again, or record it "
                "again."
            )
        self._checked.add(path)
        self._checksums.pop(path, None)

    def unchecked_rows(self) -> dict[str, range]:
        """Returns for each column that is not checked yet the rows that its check still needs."""
        hashed = {path: checksum.rows for path, checksum in self._checksums.items()}
        return {
            # Reading the last row again makes a column that has failed fail again.
            path: range(min(hashed.get(path, 0), self._row_count(path) - 1), self._row_count(path))
            for path in self.schema
            if path not in self._checked
        }

    def described(self, name: str) -> StoredArray:
        """Returns the shape, dtype and chunking of the stored array `name`."""
        with self._as_damage(name):
            return self._open().describe(name)

    def encoded_chunks(self, name: str, count: int) -> Iterator[bytes]:
        """Yields the first `count` chunks of the array `name` as they are stored."""
        array = self.described(name)
        for group in self._grouped(range(count), array):
            with self._as_damage(name):
                yield from self._open().encoded_chunks(name, group)
        self._check_folder_unchanged()

    def _grouped(self, indices: Sequence[int], array: StoredArray) -> list[Sequence[int]]:
        """Splits the indices of chunks into groups that are each worth a thread's time."""
        spec = ArraySpec(array.shape, array.dtype, chunk_rows=array.chunk_rows)
        size = spec.chunks_in_a_group
        if self.place.reads_at_once:  # chunks that lie apart take a request each
            return [list(each) for _, each in itertools.groupby(indices, lambda i: i // size)]
        return [indices[first : first + size] for first in range(0, len(indices), size)]

    def _rows(
        self, name: str, kind: ColumnType, total: int, wanted: range | np.ndarray
    ) -> np.ndarray:
        """Returns the `wanted` rows, which ascend, of the array `name`, which has `total` rows."""
        reader, array = self._open(), self.described(name)
        shape, dtype, size, compression = array
        if (shape, dtype) != ((total, *kind.shape), kind.numpy_dtype):
            with self._as_damage(name):
                raise ValueError(
                    f"it is {dtype} {shape}, but the manifest says "
                    f"{kind.dtype} {(total, *kind.shape)}"
                )
        rows = np.empty((len(wanted), *kind.shape), dtype)
        if not rows.size:
            return rows

        def copy_from(index: int, chunk: np.ndarray) -> None:
            first = index * size
            low, high = (bisect.bisect_left(wanted, row) for row in (first, first + size))
            if (start := wanted[low] - first) + high - low == wanted[high - 1] - first + 1:
                rows[low:high] = chunk[start : start + high - low]
            else:
                rows[low:high] = chunk[np.subtract(wanted[low:high], first)]

        def copy_group(group: Sequence[int]) -> tuple[int, np.ndarray]:
            for last in zip(group, self._decoded(reader, name, array, group)):
                copy_from(*last)
            return last

        indices: Sequence[int] = range(wanted[0] // size, wanted[-1] // size + 1)
        if isinstance(wanted, np.ndarray):
            indices = np.unique(wanted // size).tolist()
        if (held := self._last_chunks.get(name)) and held[0] == indices[0]:
            copy_from(*held)
            indices = indices[1:]
        if groups := self._grouped(indices, array):
            threads = self.place.reads_at_once if compression and len(groups) > 2 else 1
            for last in in_threads(copy_group, groups, threads):
                self._last_chunks[name] = last
            self._check_folder_unchanged()
        return rows

    def _decoded(
        self, reader: StoreReader, name: str, array: StoredArray, indices: Sequence[int]
    ) -> Iterator[np.ndarray]:
        """Yields the rows of each of these chunks, and reports any failure as damage to it."""
        encoded = reader.encoded_chunks(name, indices)
        for index in indices:
            try:
                if array.compression:
                    content = np.frombuffer(reader.decode(next(encoded), array), array.dtype)
                    yield content.reshape(array.chunk_rows, *array.shape[1:])
                else:
                    yield reader.read_chunk(name, index)
            except Exception:
                with self._as_damage(f"{name}, from row {index * array.chunk_rows},"):
                    raise

    def copy_to(self, place: Place, manifest: Manifest, scratch: str) -> None:
        """Copies the dataset to a store of the same format, with a new manifest."""
        self._open().copy_to(place, {ATTRIBUTE: manifest.to_text()}, scratch)
        self._check_unchanged()

    def stored_bytes(self, name: str) -> int:
        with self._as_damage(name):
            return self._open().stored_bytes(name)

    def _open(self) -> StoreReader:
        if self._reader is None or self._process != os.getpid():  # a forked child needs its own
            self._check_unchanged()
            self._reader, self._process = open_reader(self.place), os.getpid()
        return self._reader

    def _check_folder_unchanged(self) -> None:
        if self._is_folder:  # an open file stays what it was, but a folder is read by name
            self._check_unchanged()

    def _check_unchanged(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            if self.place.version() == self._version:
                return
        raise RlrecError(f"{self.name} has changed since it was opened. Open it again.")

    def release(self) -> None:
        """Closes the file and forgets cached chunks. A later read opens the file again."""
        if self._reader is not None:
            self._reader.close()
        self._reader = None
        self._last_chunks = {}

    @contextlib.contextmanager
    def _as_damage(self, what: str) -> Iterator[None]:
        """Turns an error of the store's library into a `DamagedError` that names `what`."""
        try:
            yield
        except (RlrecError, MemoryError):
            raise
        except Exception as error:  # each library has its own errors for corrupt data
            raise DamagedError(
                f"{self.name} is damaged: {what} cannot be read ({describe_error(error)}). "
                "Copy it again, or record it again."
            ) from error


_opened: weakref.WeakSet[StoredTable] = weakref.WeakSet()


def release_tables_at(place: Place) -> None:
    """Closes every file that this process has open of the dataset at `place`."""
    for table in list(_opened):
        if table.place.resolved() == place:
            table.release()
