"""A histogram of each dimension, and how often it lies on a bound of its space."""

from typing import Any

import numpy as np
from gymnasium import spaces

from rlrec.base.types import Progress
from rlrec.datasets.contents import Contents
from rlrec.datasets.dimensions import Dimensions, present_values
from rlrec.values.columns import ACTIONS, REWARDS
from rlrec.values.spaces import leaves

BINS = 32
# A squashed policy comes this near to a bound without touching it. As a share of the range.
_NEAR_BOUND = 0.005


class Distribution:
    def __init__(self, dimensions: Dimensions, is_whole: bool, action_space: Any) -> None:
        self.dimensions = dimensions
        # Halved, so that the range of the largest floats does not overflow.
        self._low = np.nan_to_num(dimensions.min) / 2
        span = np.nan_to_num(dimensions.max) / 2 - self._low + (0.5 if is_whole else 0)
        # Each bin of whole numbers holds equally many of them.
        width = np.ceil(span * 2 / BINS) / 2 if is_whole else span / BINS
        self._width = np.where(width > 0, width, 1)
        self.bins = np.clip(np.ceil(span / self._width), 1, BINS).astype(int)
        self.counts = np.zeros((dimensions.size, BINS), np.int64)
        self.saturated = np.zeros(dimensions.size, np.int64)
        self._inner: tuple[np.ndarray, np.ndarray] | None = None
        if isinstance(action_space, spaces.Box) and not is_whole and dimensions.over == "dimension":
            low, high = (
                side.reshape(-1, 1).astype(float) for side in (action_space.low, action_space.high)
            )
            with np.errstate(all="ignore"):
                margin = np.nan_to_num((high - low) * _NEAR_BOUND, posinf=0)
            self._inner = low + margin, high - margin

    def update(self, rows: np.ndarray) -> None:
        firsts = np.arange(len(self.counts))[:, None] * BINS
        for values in self.dimensions.pieces(rows):
            finite = np.isfinite(values)
            places = (np.where(finite, values / 2 - self._low[:, None], 0)) / self._width[:, None]
            bins = np.clip(places, 0, self.bins[:, None] - 1).astype(np.intp) + firsts
            self.counts += np.bincount(bins[finite], minlength=self.counts.size).reshape(-1, BINS)
            if self._inner:
                low, high = self._inner
                self.saturated += np.count_nonzero((values <= low) | (values >= high), axis=1)


def distribute(
    contents: Contents, measured: dict[str, Dimensions], progress: Progress
) -> dict[str, Distribution]:
    view, actions = contents.view, leaves(contents.action_space, ACTIONS)
    columns = {
        path: Distribution(each, view.schema[path].numpy_dtype.kind != "f", actions.get(path))
        for path, each in measured.items()
    }
    for first, block in view.step_blocks(list(columns)):
        for path, column in block.items():
            columns[path].update(present_values(column))
        progress("steps binned", first + len(block[REWARDS].values), view.steps)
    return columns
