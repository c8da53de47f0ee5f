"""What a store must do: hold named arrays, in chunks, and some text."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from rlrec.base.types import Json
from rlrec.stores.codecs import Bytes
from rlrec.stores.place import Place

TEXT = np.dtype(object)
CHUNK_BYTES = 1 << 20
MAX_CHUNK_ROWS = 1 << 14


@dataclass(frozen=True)
class ArraySpec:
    """An array about to be written. The dtype `TEXT` stands for strings."""

    shape: tuple[int, ...]
    dtype: np.dtype
    longest_text: int = 0
    """The UTF-8 bytes in the longest string."""
    total_text: int = 0
    """The UTF-8 bytes in all the strings together."""
    chunks: tuple[int, ...] | None = None
    """The shape of a chunk, if the array is cut along more axes than the first."""
    chunk_rows: int | None = None
    """The rows in a chunk, if it has fewer than `most_chunk_rows`."""

    @property
    def most_chunk_rows(self) -> int:
        item_bytes = self.longest_text if self.dtype == TEXT else self.dtype.itemsize
        row_bytes = max(1, item_bytes * math.prod(self.shape[1:]))
        return max(1, min(CHUNK_BYTES // row_bytes, MAX_CHUNK_ROWS, self.shape[0]))

    @property
    def chunk_shape(self) -> tuple[int, ...]:
        rows = self.chunk_rows or self.most_chunk_rows
        return self.chunks or tuple(max(1, size) for size in (rows, *self.shape[1:]))

    @property
    def chunks_in_a_group(self) -> int:
        """How many chunks together have about `most_chunk_rows`, and are worth a thread's time."""
        return max(1, self.most_chunk_rows // self.chunk_rows) if self.chunk_rows else 1

    def chunk_position(self, index: int) -> tuple[int, ...]:
        """Returns the position along each axis of the chunk with this index in C order."""
        if not self.chunks:
            return index, *[0] * len(self.shape[1:])
        grid = [-(-size // chunk) for size, chunk in zip(self.shape, self.chunk_shape)]
        return tuple(map(int, np.unravel_index(index, grid)))


class StoredArray(NamedTuple):
    """The shape, dtype and chunking of an array in a store."""

    shape: tuple[int, ...]
    dtype: np.dtype
    chunk_rows: int
    compression: str | None = None
    """The compression, if `encoded_chunks` and `decode` can bypass the store's library."""


class ArrayWriter(ABC):
    """Writes one array of a store, a chunk at a time."""

    @abstractmethod
    def encode(self, rows: np.ndarray) -> Any:
        """Returns one chunk's rows, ready for `write`. This is slow, and may run in any thread."""

    @abstractmethod
    def write(self, index: int, encoded: Any) -> None:
        """Stores an encoded chunk. Chunks come in order."""

    def write_group(self, first: int, group: list[Any]) -> None:
        """Stores several encoded chunks that follow one another."""
        for index, encoded in enumerate(group, first):
            self.write(index, encoded)


class StoreWriter(ABC):
    """Writes named arrays and root attributes in one format, such as HDF5 or Zarr."""

    @abstractmethod
    def __init__(self, place: Place, compression: str, scratch: str) -> None: ...

    @abstractmethod
    def create(self, name: str, spec: ArraySpec) -> ArrayWriter: ...

    @abstractmethod
    def compress(self, chunk: np.ndarray) -> bytes:
        """Returns a whole chunk of numbers as it would be stored. This may run in any thread."""

    @abstractmethod
    def finish(self, attributes: dict[str, str]) -> None:
        """Writes the root's attributes, last of all."""

    def close(self) -> None:  # noqa: B027
        """Closes the files, whether or not they are finished."""


class StoreReader(ABC):
    """Reads named arrays and root attributes in one format, such as HDF5 or Zarr."""

    @abstractmethod
    def __init__(self, place: Place) -> None: ...

    @abstractmethod
    def attribute(self, name: str) -> Json:
        """Returns an attribute of the root, or None if it is missing."""

    @abstractmethod
    def describe(self, name: str) -> StoredArray: ...

    @abstractmethod
    def read_chunk(self, name: str, index: int) -> np.ndarray:
        """Returns the rows of one chunk of an array. Raises if the chunk is corrupt or missing."""

    @abstractmethod
    def encoded_chunks(self, name: str, indices: Sequence[int]) -> Iterator[bytes]:
        """Yields the stored bytes of some chunks, for `decode` or a writer. Any thread may ask.

        The `indices` must ascend, and `describe` must have given the array's `compression`.
        """

    @staticmethod
    @abstractmethod
    def decode(encoded: bytes, array: StoredArray) -> Bytes:
        """Decompresses a chunk from `encoded_chunks`. This is slow, and may run in any thread."""

    @abstractmethod
    def stored_bytes(self, name: str) -> int: ...

    @abstractmethod
    def copy_to(self, place: Place, attributes: dict[str, str], scratch: str) -> None:
        """Copies every array to `place` without decoding, and sets these attributes of the root."""

    def close(self) -> None:  # noqa: B027
        """Closes the files."""


def padded(values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Pads `values` to the shape of a whole chunk, as both stores keep one at an array's edge."""
    if values.shape == shape:
        return np.ascontiguousarray(values)
    chunk = np.full(shape, "", TEXT) if values.dtype == TEXT else np.zeros(shape, values.dtype)
    chunk[tuple(map(slice, values.shape))] = values
    return chunk
