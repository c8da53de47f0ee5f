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
    chunk_rows: int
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
        self._under_way: deque[tuple[ArrayWriter, int, Future[Any]]] = deque()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.pool.shutdown(cancel_futures=True)
        self._store.close()

    def create(self, name: str, spec: ArraySpec) -> None:
        self._arrays[name] = _Array(self._store.create(name, spec), spec, spec.chunk_shape[0])

    def append(self, name: str, rows: np.ndarray) -> None:
        """Adds rows to an array. They are not copied, so the caller must not change them."""
        array = self._arrays[name]
        if (rows.dtype, rows.shape[1:]) != (array.spec.dtype, array.spec.shape[1:]):
            raise TypeError(f"{name} is {array.spec}, but got {rows.dtype} {rows.shape}")
        while len(rows):
            held = array.rows % array.chunk_rows
            piece, rows = rows[: array.chunk_rows - held], rows[array.chunk_rows - held :]
            array.waiting.append(piece)
            array.rows += len(piece)
            if array.rows % array.chunk_rows == 0 or array.rows == array.spec.shape[0]:
                chunk = np.concatenate(array.waiting) if held else piece
                array.waiting = []
                self.append_chunk(name, chunk)

    def append_chunk(self, name: str, chunk: np.ndarray) -> None:
        """Adds an array's next chunk in C order. A chunk at an edge may be smaller."""
        array = self._arrays[name]
        if chunk.size:
            future = self.pool.submit(array.writer.encode, chunk)
            self._under_way.append((array.writer, array.chunks, future))
            array.chunks, array.values = array.chunks + 1, array.values + chunk.size
            self._write_down_to(self._most_under_way)

    def append_encoded(self, name: str, encoded: bytes) -> None:
        """Adds a whole chunk that is already compressed. This must come before any `append`."""
        array = self._arrays[name]
        array.writer.write(array.chunks, encoded)
        array.chunks, array.rows = array.chunks + 1, array.rows + array.chunk_rows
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
        """Writes the oldest compressed chunks until only `count` are under way."""
        while len(self._under_way) > count:
            writer, index, future = self._under_way.popleft()
            writer.write(index, future.result())
