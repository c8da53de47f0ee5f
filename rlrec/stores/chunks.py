"""Filling a store's arrays from rows that come in any amounts."""

import math
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from rlrec.base.threads import executor, thread_count
from rlrec.stores.store import ArraySpec, ArrayWriter, StoreWriter


@dataclass
class _Array:
    """An array that is being written: its rows that wait to fill a chunk, and its totals."""

    writer: ArrayWriter
    spec: ArraySpec
    group_rows: int
    """The rows of the chunks that one thread compresses in one go."""
    waiting: list[np.ndarray] = field(default_factory=list)
    rows: int = 0
    chunks: int = 0
    values: int = 0


class ChunkWriter:
    """Cuts rows into chunks, compresses those in threads, and writes them in order."""

    def __init__(self, store: StoreWriter) -> None:
        self._store = store
        self._arrays: dict[str, _Array] = {}
        self.pool = executor()
        self._most_under_way = 4 * thread_count()
        self._under_way: deque[tuple[ArrayWriter, int, Future[list[Any]]]] = deque()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.pool.shutdown(cancel_futures=True)
        self._store.close()

    def create(self, name: str, spec: ArraySpec) -> None:
        group_rows = spec.chunk_shape[0] * spec.chunks_in_a_group
        self._arrays[name] = _Array(self._store.create(name, spec), spec, group_rows)

    def append(self, name: str, rows: np.ndarray) -> None:
        """Adds rows to an array. They are not copied, so the caller must not change them."""
        array = self._arrays[name]
        if (rows.dtype, rows.shape[1:]) != (array.spec.dtype, array.spec.shape[1:]):
            raise TypeError(f"{name} is {array.spec}, but got {rows.dtype} {rows.shape}")
        size = array.spec.chunk_shape[0]
        while len(rows):
            room = array.group_rows - (array.rows - array.chunks * size)
            piece, rows = rows[:room], rows[room:]
            array.waiting.append(piece)
            array.rows += len(piece)
            if len(piece) == room or array.rows == array.spec.shape[0]:
                group = np.concatenate(array.waiting) if len(array.waiting) > 1 else piece
                array.waiting = []
                self.append_chunks(name, [group[i : i + size] for i in range(0, len(group), size)])

    def append_chunks(self, name: str, chunks: list[np.ndarray]) -> None:
        """Adds an array's next chunks in C order. A chunk at an edge may be smaller."""
        array = self._arrays[name]
        if values := sum(chunk.size for chunk in chunks):
            future = self.pool.submit(lambda: list(map(array.writer.encode, chunks)))
            self._under_way.append((array.writer, array.chunks, future))
            array.values += values
            self._write_down_to(self._most_under_way)
        array.chunks += len(chunks)

    def append_encoded(self, name: str, encoded: bytes) -> None:
        """Adds a whole chunk that is already compressed. This must come before any `append`."""
        array = self._arrays[name]
        array.writer.write(array.chunks, encoded)
        array.chunks, array.rows = array.chunks + 1, array.rows + array.spec.chunk_shape[0]
        array.values += math.prod(array.spec.chunk_shape)

    def finish(self, attributes: dict[str, str]) -> None:
        """Checks that every array is full, and writes the last chunks and the attributes."""
        for name, array in self._arrays.items():
            if array.values != math.prod(array.spec.shape):
                raise ValueError(
                    f"{name} got {array.values} values for the shape {array.spec.shape}"
                )
        self._write_down_to(0)
        self._store.finish(attributes)

    def _write_down_to(self, count: int) -> None:
        """Writes the oldest compressed chunks until only `count` groups are under way."""
        while len(self._under_way) > count:
            writer, first, future = self._under_way.popleft()
            writer.write_group(first, future.result())
