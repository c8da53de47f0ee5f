"""What a store must do: hold named arrays, in chunks, and some text."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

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
    total_text: int = 0
    """With `longest_text`, in UTF-8 bytes."""
    chunks: tuple[int, ...] | None = None
    """For an array that is cut along more axes than the first."""

    @property
    def chunk_shape(self) -> tuple[int, ...]:
        if self.chunks:
            return self.chunks
        item_bytes = self.longest_text if self.dtype == TEXT else self.dtype.itemsize
        row_bytes = max(1, item_bytes * math.prod(self.shape[1:]))
        rows = min(CHUNK_BYTES // row_bytes, MAX_CHUNK_ROWS, self.shape[0])
        return tuple(max(1, size) for size in (rows, *self.shape[1:]))

    def chunk_position(self, index: int) -> tuple[int, ...]:
        """Along each axis, the place of a chunk. They are counted in C order."""
        if not self.chunks:
            return index, *[0] * len(self.shape[1:])
        grid = [-(-size // chunk) for size, chunk in zip(self.shape, self.chunk_shape)]
        return tuple(map(int, np.unravel_index(index, grid)))


class StoredArray(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype
    chunk_rows: int
    is_direct: bool = False
    """Whether it holds numbers, encoded just as its store's writer does by default."""


class ArrayWriter(ABC):
    @abstractmethod
    def encode(self, rows: np.ndarray) -> Any:
        """One chunk's rows, ready to store. This is the slow part, and may run in any thread."""

    @abstractmethod
    def write(self, index: int, encoded: Any) -> None:
        """Store a chunk. They come in order."""


class StoreWriter(ABC):
    @abstractmethod
    def __init__(self, place: Place, compression: str, scratch: str) -> None: ...

    @abstractmethod
    def create(self, name: str, spec: ArraySpec) -> ArrayWriter: ...

    @abstractmethod
    def finish(self, attributes: dict[str, str]) -> None:
        """Write the root's attributes, last of all."""

    def close(self) -> None:  # noqa: B027
        """Let go of the files, finished or not."""


class StoreReader(ABC):
    @abstractmethod
    def __init__(self, place: Place) -> None: ...

    @abstractmethod
    def attribute(self, name: str) -> Any:
        """An attribute of the root, or None."""

    @abstractmethod
    def describe(self, name: str) -> StoredArray: ...

    @abstractmethod
    def read_chunk(self, name: str, index: int) -> np.ndarray:
        """The rows of one chunk of any array. It raises if the chunk is corrupt or missing."""

    @abstractmethod
    def encoded_chunk(self, name: str, index: int) -> bytes:
        """Of a direct array, for `decode` or for a writer of this store."""

    @staticmethod
    @abstractmethod
    def decode(encoded: bytes, array: StoredArray) -> Any:
        """A whole chunk's bytes. This is the slow part, and may run in any thread."""

    @abstractmethod
    def stored_bytes(self, name: str) -> int: ...

    @abstractmethod
    def copy_to(self, place: Place, attributes: dict[str, str], scratch: str) -> None:
        """All that it holds, with nothing decoded, and with these attributes of the root."""

    def close(self) -> None:  # noqa: B027
        """Let go of the files."""


def padded(values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """`values` as a whole chunk, which is how both stores keep one at the edge of an array."""
    if values.shape == shape:
        return np.ascontiguousarray(values)
    chunk = np.full(shape, "", TEXT) if values.dtype == TEXT else np.zeros(shape, values.dtype)
    chunk[tuple(map(slice, values.shape))] = values
    return chunk
