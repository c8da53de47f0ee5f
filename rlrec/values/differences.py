"""Where two blocks of rows differ."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rlrec.base.checks import real_number
from rlrec.values.columns import Block, Column
from rlrec.values.jsontext import from_json
from rlrec.values.numbers import show
from rlrec.values.schema import conform, merge_schemas, presence, schema_of
from rlrec.values.snapshot import same


class Difference(NamedTuple):
    """The rows in which one column differs between two blocks."""

    rows: np.ndarray
    path: str
    first: str
    """The first block's value where the two first differ, as text. `second` is the other's."""
    second: str
    amount: float | None
    """The distance between those two values, if they are finite numbers."""
    largest: float | None
    """The largest distance between two values of the column that differ, if it is finite."""


def check_tolerance(tolerance: object) -> float | None:
    return None if tolerance is None else real_number(tolerance, "--tolerance", 0, 1)


def differences(
    one: Block, other: Block, count: int, start: int, tolerance: float | None
) -> Iterator[Difference]:
    """Yields a `Difference` for each column in which two blocks of `count` rows differ.

    A block is a dict of columns. The rows are numbered from `start`. With a tolerance of None, even
    0 differs from -0.
    """
    if _dtypes_and_shapes(one) != _dtypes_and_shapes(
        other
    ):  # a dataset's types come from all of its episodes
        schema = merge_schemas([schema_of(one), schema_of(other)])
        one, other = conform(one, count, schema), conform(other, count, schema)
    for path, first in one.items():
        second = other[path]
        unequal = _unequal(first, second, tolerance)
        if not unequal.any() and first.mask is second.mask is None:
            continue
        one_absent = presence(first) != presence(second)
        unequal[one_absent] = False
        if len(rows := np.flatnonzero(unequal.reshape(count, -1).any(axis=1) | one_absent)):
            row, gaps = rows[0], _distances(first.values[unequal], second.values[unequal])
            index = [] if one_absent[row] else np.argwhere(unequal[row : row + 1])[0, 1:].tolist()
            shown = _shown(first, row, *index) + (f" at {index}" if index else "")
            amount = None if one_absent[row] else _finite(gaps[0])
            largest = _finite(np.fmax.reduce(gaps, initial=np.nan))
            yield Difference(
                start + rows, path, shown, _shown(second, row, *index), amount, largest
            )


def _unequal(first: Column, second: Column, tolerance: float | None) -> np.ndarray:
    """Flags each element that differs by more than the tolerance. NaN equals NaN."""
    a, b = first.values, second.values
    unequal: np.ndarray = a != b
    if first.is_json:
        for row in np.flatnonzero(unequal & presence(first) & presence(second)):
            unequal[row] = not same(from_json(a[row]), from_json(b[row]))  # such as 1 and 1.0
    elif a.dtype.kind == "f" and tolerance is None:
        unequal |= np.signbit(a) != np.signbit(b)
    if a.dtype.kind in "fc" and unequal.any():
        unequal &= ~(np.isnan(a) & np.isnan(b))
        if tolerance:
            scale = np.maximum(1, np.maximum(np.abs(a), np.abs(b)), dtype=np.float64)
            unequal &= ~(np.isfinite(scale) & (_distances(a, b) <= tolerance * scale))
    return unequal


def _distances(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    if a.dtype == object:
        return np.full(a.shape, np.nan)
    with np.errstate(all="ignore"):
        return np.asarray(np.abs(np.subtract(a, b, dtype=np.result_type(a, np.float64))))


def _finite(gap: float) -> float | None:
    return float(gap) if math.isfinite(gap) else None


def _dtypes_and_shapes(block: Block) -> dict[str, object]:
    return {path: (c.values.dtype, c.values.shape, c.is_json) for path, c in block.items()}


def _shown(column: Column, row: int, *index: int) -> str:
    if not presence(column)[row]:
        return "nothing"
    return show(np.asarray(column.values[(row, *index)]).tolist())
