"""The statistics of each dimension of the observations, actions and rewards."""

import math
import warnings
from collections.abc import Iterator, Sequence

import numpy as np

from rlrec.base.types import Progress
from rlrec.datasets.view import View
from rlrec.values.columns import ACTIONS, OBSERVATIONS, REWARDS, Column, paths_under

MAX_GRID_DIMENSIONS = 1024
"""A larger array of several axes counts as an image, and is measured by channel or whole."""
MAX_CHANNELS = 4
_VALUES_AT_ONCE = 1 << 18
_MAX_SAMPLED_VALUES = 1 << 24
"""Quantiles are exact up to this many values in all columns, and then come from a sample."""


class Dimensions:
    """The running statistics of each dimension of one column, over its finite values."""

    def __init__(self, path: str, row_shape: tuple[int, ...]) -> None:
        self.path, self.shape, self.over = path, row_shape, "dimension"
        if len(row_shape) > 1 and math.prod(row_shape) > MAX_GRID_DIMENSIONS:
            by_channel = row_shape[-1] <= MAX_CHANNELS
            self.shape, self.over = (row_shape[-1:], "channel") if by_channel else ((), "array")
        self.size = math.prod(self.shape)
        self.count, self.not_finite = np.zeros((2, self.size), np.int64)
        self.mean, self._squares = np.zeros((2, self.size))
        self.min, self.max = np.full((2, self.size), np.nan)
        self._sampled_share, self._sample = 0.0, list[np.ndarray]()

    def keep_sample(self, share: float, rng: np.random.Generator) -> None:
        """From now on keeps this share of each dimension's values, for `quantiles`."""
        self._sampled_share, self._rng = share, rng

    def pieces(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        """Yields the rows as float64 of shape (dimensions, samples), a bounded amount at a time."""
        samples = rows.reshape(-1, self.size)
        step = max(1, _VALUES_AT_ONCE // self.size)
        for start in range(0, len(samples), step):
            yield samples[start : start + step].T.astype(np.float64, order="C")

    def update(self, rows: np.ndarray) -> None:
        """Merges more rows into the count, mean, squared deviations, minimum and maximum."""
        if self._sampled_share:
            samples = rows.reshape(-1, self.size)
            self._sample.append(samples[self._rng.random(len(samples)) < self._sampled_share])
        for values in self.pieces(rows):
            finite = np.isfinite(values)
            count = np.count_nonzero(finite, axis=1)
            total = np.maximum(self.count + count, 1)
            with np.errstate(all="ignore"):
                mean = values.sum(axis=1, where=finite) / np.maximum(count, 1)
                squares = np.square(values - mean[:, None]).sum(axis=1, where=finite)
                # Deviations are merged, since a sum of raw squares cancels when the mean is large.
                shift = mean - self.mean
                self._squares += squares + np.square(shift) * (self.count / total * count)
                self.mean += shift * (count / total)
            self.min = np.fmin(self.min, np.fmin.reduce(values, 1, where=finite, initial=np.nan))
            self.max = np.fmax(self.max, np.fmax.reduce(values, 1, where=finite, initial=np.nan))
            self.count += count
            self.not_finite += values.shape[1] - count

    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the mean and the standard deviation of each dimension, exact for a constant."""
        constant = self.min == self.max
        with np.errstate(all="ignore"):
            std = np.where(constant, 0, np.sqrt(self._squares / self.count))
        return np.where(constant | (self.count == 0), self.min, self.mean), std

    def quantiles(self, levels: Sequence[float]) -> np.ndarray:
        """Returns a row for each level, with that quantile of each dimension's finite values."""
        sample = np.concatenate([np.empty((0, self.size), bool), *self._sample])
        found = np.full((len(levels), self.size), np.nan)
        with warnings.catch_warnings(action="ignore"):  # of a difference that overflows
            for dimension, values in enumerate(sample.T):
                if len(finite := values[np.isfinite(values)]):
                    found[:, dimension] = np.quantile(finite.astype(np.float64), levels)
        return found

    def label(self, dimension: int) -> str:
        """Returns a dimension's index as text, such as `[3]`, or '' for a column of one number."""
        index = list(map(int, np.unravel_index(dimension, self.shape))) if self.shape else []
        return f"[..., {dimension}]" if self.over == "channel" else str(index or "")


def present_values(column: Column) -> np.ndarray:
    return column.values if column.mask is None else column.values[column.mask]


def measure(view: View, progress: Progress, for_quantiles: bool = False) -> dict[str, Dimensions]:
    """Returns the statistics of each numeric column of observations, actions and rewards."""
    columns = {
        path: Dimensions(path, kind.shape)
        for path in paths_under(view.schema, OBSERVATIONS, ACTIONS, REWARDS)
        if (kind := view.schema[path]).numpy_dtype.kind in "biuf" and kind.row_bytes
    }
    kept = _MAX_SAMPLED_VALUES / sum(each.size for each in columns.values())
    for path, each in columns.items() if for_quantiles else ():
        values = view.steps * math.prod(view.schema[path].shape) / each.size
        each.keep_sample(kept / values, np.random.default_rng(0))
    for first, block in view.step_blocks(list(columns)):
        for path, column in block.items():
            columns[path].update(present_values(column))
        progress("steps measured", first + len(block[REWARDS].values), view.steps)
    return columns
