"""Values that can be stored but should not have occurred: out of bounds, or NaN."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from rlrec.values.columns import ACTIONS, REWARDS, Block, Column, label_path
from rlrec.values.numbers import show
from rlrec.values.packing import unpack_column
from rlrec.values.spaces import ARRAY_SPACES, RAGGED_SPACES, leaves, space_leaves
from rlrec.values.types import Space

OUT_OF_BOUNDS, NAN = "out_of_bounds", "nan"


class Anomaly(NamedTuple):
    """The rows of one column that have one kind of anomaly."""

    path: str
    kind: str
    rows: np.ndarray

    @property
    def problem(self) -> str:
        return "is NaN" if self.kind == NAN else "is outside its space"


class AnomalyFinder:
    """Finds NaN in rewards, and NaN or values outside their space in observations and actions.

    An expert's labels count as actions.
    """

    def __init__(self, observation_space: Space, action_space: Space) -> None:
        self._leaves = space_leaves(observation_space, action_space)
        actions = leaves(action_space, ACTIONS).items()
        self._labels = {
            label_path(p): leaf for p, leaf in actions if isinstance(leaf, ARRAY_SPACES)
        }
        self._bounds = {
            path: _bounds(leaf)
            for path, leaf in (self._leaves | self._labels).items()
            if isinstance(leaf, ARRAY_SPACES)
        }

    def find(self, block: Block) -> Iterator[Anomaly]:
        for path, column in block.items():
            values = column.values
            is_label = path in self._labels and values.shape[1:] == self._labels[path].shape
            if path not in self._leaves and path != REWARDS and not is_label:
                continue
            flags_by_kind = {OUT_OF_BOUNDS: self._outside(path, column)}
            if values.dtype.kind == "f" and values.size and np.isnan(values.min()):
                flags_by_kind[NAN] = _any_in_row(np.isnan(values))
            for kind, flags in flags_by_kind.items():
                if flags is not None:
                    rows = np.flatnonzero(flags if column.mask is None else flags & column.mask)
                    if len(rows):
                        yield Anomaly(path, kind, rows)

    def describe(self, anomaly: Anomaly, column: Column) -> str:
        """Describes an anomaly's first row: the element, its value and the bound that it passes."""
        row = column.values[anomaly.rows[0]]
        if column.values.dtype == object:
            return show(row)
        wrong, bound = np.isnan(row), ""
        if anomaly.kind != NAN:
            low, high = (
                np.broadcast_to(side, row.shape) for side in self._bounds[anomaly.path][:2]
            )
            with np.errstate(over="ignore"):
                compared = row.astype(low.dtype) if row.dtype.kind == low.dtype.kind == "f" else row
            wrong = (compared < low) | (compared > high)
        index = tuple(np.argwhere(wrong)[0].tolist())
        if anomaly.kind != NAN:
            is_low = row[index] < low[index]
            side = (
                f"below the bound {low[index]!s}" if is_low else f"above the bound {high[index]!s}"
            )
            bound = f", {side}"
        return f"{f'element {list(index)} is ' if index else ''}{row[index]!s}{bound}"

    def _outside(self, path: str, column: Column) -> np.ndarray | None:
        """Flags each row of a column that is outside its space. It may return None if none is."""
        space, values = self._leaves.get(path), column.values
        if isinstance(space, (spaces.Text, *RAGGED_SPACES)):
            decoded = unpack_column(column._replace(mask=None), space)
            return np.array([not space.contains(value) for value in decoded], bool)
        if path not in self._bounds or not values.size or values.dtype == object:
            return None
        low, high, inner_low, inner_high = self._bounds[path]
        if values.dtype.kind == low.dtype.kind == "f":
            with np.errstate(over="ignore"):  # a float64 0.1 is inside a float32 bound of 0.1
                values = values.astype(low.dtype, copy=False)
        if values.dtype == np.uint8 and (inner_low, inner_high) == (0, 255):  # images
            return None
        if (inner_low, inner_high) == (-np.inf, np.inf):
            return None
        if values.min() >= inner_low and values.max() <= inner_high:
            return None
        outside = (values < low) | (values > high)
        return _any_in_row(outside) if outside.any() else None


def _bounds(space: Any) -> tuple[np.ndarray, np.ndarray, float, float]:
    """Returns a space's low and high bounds, then the highest low and the lowest high."""
    if isinstance(space, spaces.Box):
        low, high = space.low, space.high
    elif isinstance(space, spaces.MultiBinary):
        low, high = np.array(0), np.array(1)
    else:
        count = space.n if isinstance(space, spaces.Discrete) else space.nvec
        low, high = np.array(space.start), np.array(space.start + (count - 1))
    return (low, high, low.max(), high.min()) if low.size else (low, high, 0, 0)


def _any_in_row(flags: np.ndarray) -> np.ndarray:
    return np.asarray(flags.reshape(len(flags), -1).any(axis=1))
