"""Where the steps of a vector environment wait for the ends of their episodes."""

import contextlib
import os
import pickle
import sys
import tempfile
from collections.abc import Iterator

import numpy as np

from rlrec.base.errors import RlrecError
from rlrec.stores import codecs

Rows = dict[str, np.ndarray]
"""Raw arrays by path. The policy's outputs, and irregular infos, have one dict to a row."""


class StepRing:
    """A ring buffer of the latest `capacity` steps of every sub-environment (lane).

    Where a step lacks a column, an object column holds None, and any other holds a stale number.
    """

    def __init__(self, lanes: int, capacity: int) -> None:
        self._lanes, self.capacity = lanes, capacity
        self._columns: Rows = {}
        self.time = 0
        """How many steps have been appended."""

    def append(self, step: Rows, numbers: np.ndarray) -> None:
        """Adds a step of all lanes. It drops the objects of those whose episode number is -1."""
        place = self.time % self.capacity
        for path, values in step.items():
            column = self._columns.get(path)
            if column is None or column.dtype != values.dtype or column.shape[1:] != values.shape:
                column = self._columns[path] = self._fitted(column, values, path)
            column[place] = values
            if column.dtype.hasobject:
                column[place, numbers < 0] = None
        if len(step) < len(self._columns):
            for path, column in self._columns.items():
                if path not in step and column.dtype.hasobject:
                    column[place] = None
        self.time += 1

    def extend(self, steps: Rows, most: int) -> int:
        """Adds up to `most` steps of numbers like the last one appended, and returns how many."""
        place = self.time % self.capacity
        count = max(0, min(most, self.capacity - place))
        for path, values in steps.items():
            self._columns[path][place : place + count] = values[:count]
        self.time += count
        return count

    def _fitted(self, column: np.ndarray | None, values: np.ndarray, path: str) -> np.ndarray:
        """Returns the ring's array for a column, made or widened to hold `values`."""
        if column is None:
            return np.empty((self.capacity, *values.shape), values.dtype)
        if column.shape[1:] != values.shape:
            raise RlrecError(
                f"A batch of {path} has shape {values.shape}, and earlier ones had "
                f"{column.shape[1:]}. Mend the vector environment."
            )
        with np.errstate(invalid="ignore"):  # rows that were never written hold any bits
            return column.astype(np.result_type(column, values), copy=False)

    def take(self, lanes: np.ndarray, stops: np.ndarray, counts: np.ndarray) -> Rows:
        """Removes and joins, for each of `lanes`, the `counts` steps before the time in `stops`."""
        ends = np.cumsum(counts)
        times = np.repeat(stops - ends, counts) + np.arange(ends[-1])
        places = times % self.capacity * self._lanes + np.repeat(lanes, counts)
        rows = {}
        for path, column in self._columns.items():
            flat = column.reshape(self.capacity * self._lanes, *column.shape[2:])
            rows[path] = flat.take(places, axis=0)
            if column.dtype == object:
                flat[places] = None
        return rows


class SpilledSteps:
    """Keeps the earlier steps of episodes on disk, in a temporary file for each episode."""

    def __init__(self, scratch: str) -> None:
        self._scratch = scratch
        self._files: dict[int, str] = {}

    def append(self, number: int, rows: Rows) -> None:
        if number not in self._files:
            descriptor, self._files[number] = tempfile.mkstemp(dir=self._scratch)
            os.close(descriptor)
        content = pickle.dumps(rows, pickle.HIGHEST_PROTOCOL)
        # Narrow rows seldom shrink, and trying would take longer than writing them.
        is_wide = len(content) >= 1024 * len(next(iter(rows.values())))
        is_compressed = is_wide and codecs.halves(content)
        with open(self._files[number], "ab") as file:
            pickle.dump(
                (is_compressed, codecs.zstd(content, 1) if is_compressed else content), file
            )

    def take(self, number: int) -> Iterator[Rows]:
        """Removes an episode's steps from the disk, and yields them as they were appended."""
        if number in self._files:
            with open(self._files[number], "rb") as file:
                while file.peek(1):
                    is_compressed, content = pickle.load(file)
                    yield pickle.loads(codecs.unzstd(content) if is_compressed else content)
            os.remove(self._files.pop(number))

    def clear(self) -> None:
        for file in list(self._files.values()):
            with contextlib.suppress(FileNotFoundError):
                os.remove(file)


def step_bytes(step: Rows) -> int:
    """Estimates the memory of a vector environment's step. Objects are sized from three samples."""
    size = 0
    for values in step.values():
        size += values.nbytes
        if values.dtype.hasobject:
            sample = values[0], values[len(values) // 2], values[-1]
            size += sorted(map(_object_bytes, sample))[1] * len(values)
    return size


def _object_bytes(value: object) -> int:
    if value is None:
        return 0
    if isinstance(value, np.ndarray):
        return value.nbytes + 128
    members = value.values() if type(value) is dict else value if type(value) is list else ()
    return sys.getsizeof(value) + sum(map(_object_bytes, members))
