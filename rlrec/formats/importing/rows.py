"""Arrays that are read a slice at a time, and other arrangements of their rows."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np

from rlrec.base.errors import RlrecError
from rlrec.datasets.view import rows_in_block

MAX_UNWRITTEN_BYTES = 1 << 28
Places = Callable[[np.ndarray], np.ndarray]
"""A function from the indices of some rows to their indices in another array."""


class Rows(Protocol):
    """An array that is read by slicing, and may lie in a file."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype: ...

    def __getitem__(self, rows: Any, /) -> np.ndarray: ...


def block_rows(arrays: Iterable[Rows]) -> int:
    """Returns how many rows of all these arrays to read at once."""
    return rows_in_block(sum(each.dtype.itemsize * math.prod(each.shape[1:]) for each in arrays))


def blocks_of(array: Rows) -> Iterator[tuple[int, np.ndarray]]:
    """Yields an array's rows in blocks of bounded size, each after the index of its first row."""
    size = block_rows([array])
    for start in range(0, array.shape[0], size):
        yield start, array[start : start + size]


def check_written(
    name: str, array: Rows, chunk: Sequence[int] | None, count_chunks: Callable[[], int]
) -> None:
    """Refuses a large array that is nearly all unwritten, as a tiny file can declare any size."""
    sizes = [max(1, size) for size in array.shape]
    declared = math.prod(sizes) * array.dtype.itemsize
    if declared <= MAX_UNWRITTEN_BYTES:
        return
    written = count_chunks() * math.prod(chunk or sizes) * array.dtype.itemsize
    if declared - written > max(MAX_UNWRITTEN_BYTES, 100 * written):
        raise RlrecError(
            f"{name} is declared with {array.shape[0]:,} rows, of which almost none were written. "
            "Resize it to the rows that it has."
        )


def as_flags(values: np.ndarray, name: str) -> np.ndarray:
    """Returns a boolean for each row, and raises unless each row is a single 0 or 1."""
    if values.size != len(values) or not are_flags(values):
        raise RlrecError(f"{name} must hold a 0 or a 1 for each step, and does not. Correct it.")
    return values.reshape(-1).astype(bool)


def are_flags(values: np.ndarray) -> bool:
    return values.dtype.kind in "biuf" and bool(((values == 0) | (values == 1)).all())


class Taken:
    """An array of `count` rows, whose row i is row `places(i)` of another array."""

    def __init__(self, array: Rows, count: int, places: Places) -> None:
        self._array, self._places = array, places
        self.shape, self.dtype = (count, *array.shape[1:]), array.dtype

    def __getitem__(self, rows: slice) -> np.ndarray:
        array, places = self._array, self._places(np.arange(*rows.indices(self.shape[0])))
        if isinstance(array, np.ndarray):
            return array[places]
        if not len(places):
            return np.empty((0, *self.shape[1:]), self.dtype)
        # The file is read forwards, and no more than a block of it at once.
        order = np.argsort(places, kind="stable")
        ascending = places[order]
        spans = np.split(ascending, np.flatnonzero(np.diff(ascending // block_rows([array]))) + 1)
        found = [array[int(span[0]) : int(span[-1]) + 1][span - span[0]] for span in spans]
        return np.concatenate(found)[np.argsort(order, kind="stable")]


class Joined:
    """The first `counts` rows of several arrays, end to end. `part` opens one when it is read."""

    def __init__(
        self, part: Callable[[int], Rows], counts: np.ndarray, row: tuple[int, ...], dtype: np.dtype
    ) -> None:
        self._part, self._offsets = part, np.append(0, np.cumsum(counts))
        self.shape, self.dtype = (int(self._offsets[-1]), *row), dtype

    def __getitem__(self, rows: slice) -> np.ndarray:
        start, stop, _ = rows.indices(self.shape[0])
        found = np.empty((max(0, stop - start), *self.shape[1:]), self.dtype)
        first, last = self._offsets.searchsorted((start, stop - 1), "right") - 1
        for at in range(first, last + 1) if len(found) else ():
            offset, end = self._offsets[at : at + 2].tolist()
            low, high = max(start, offset), min(stop, end)
            found[low - start : high - start] = self._part(at)[low - offset : high - offset]
        return found


class SideBySide:
    """Arrays joined along their last axis. An array of single numbers counts as one column."""

    def __init__(self, arrays: Sequence[Rows]) -> None:
        axes = max(2, *(len(each.shape) for each in arrays))
        shapes = [(*each.shape, 1)[:axes] for each in arrays]
        if len({shape[: axes - 1] for shape in shapes}) > 1 or min(map(len, shapes)) < axes:
            raise ValueError(f"their shapes are {', '.join(str(each.shape) for each in arrays)}")
        self._arrays = [(each, len(each.shape) < axes) for each in arrays]
        self.shape = (*shapes[0][:-1], sum(shape[-1] for shape in shapes))
        self.dtype = np.result_type(*{each.dtype for each in arrays})

    def __getitem__(self, rows: Any) -> np.ndarray:
        found = [
            each[rows][..., None] if lacks_last_axis else each[rows]
            for each, lacks_last_axis in self._arrays
        ]
        return np.concatenate(found, axis=-1, dtype=self.dtype)


class Merged:
    """An array with its first two axes merged into one."""

    def __init__(self, array: Rows) -> None:
        self._array, self._width = array, array.shape[1]
        self.shape, self.dtype = (array.shape[0] * self._width, *array.shape[2:]), array.dtype

    def __getitem__(self, rows: slice) -> np.ndarray:
        (start, stop, _), width = rows.indices(self.shape[0]), self._width
        first, last = start // width, (stop - 1) // width
        if last - first > 1:
            merged = ((last + 1 - first) * width, *self.shape[1:])
            whole = self._array[first : last + 1].reshape(merged)
            return whole[start - first * width : stop - first * width]
        # A whole row of the unmerged array may not fit in memory, so only parts of rows are read.
        spans = (slice(max(0, start - row * width), stop - row * width) for row in (first, last))
        return np.concatenate([self._array[at] for at in zip(range(first, last + 1), spans)])


class Mapped:
    """An array whose blocks are passed through a function that keeps the number of rows."""

    def __init__(self, array: Rows, function: Callable[[np.ndarray], np.ndarray]) -> None:
        self._array, self._function = array, function
        sample = function(np.zeros((0, *array.shape[1:]), array.dtype))
        self.shape, self.dtype = (array.shape[0], *sample.shape[1:]), sample.dtype

    def __getitem__(self, rows: Any) -> np.ndarray:
        return self._function(self._array[rows])
