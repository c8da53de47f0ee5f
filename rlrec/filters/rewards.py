"""Filters that clip or scale rewards."""

import math

import numpy as np

from rlrec.base.errors import UsageError
from rlrec.filters.batch_filter import BatchFilter


class ClipRewards(BatchFilter):
    changes = frozenset({"rewards"})

    def __init__(self, low: float = -1.0, high: float = 1.0) -> None:
        if not low < high:
            raise UsageError("The low bound must be below the high one, as in clip-rewards:-1,1.")
        self.low, self.high = low, high

    def rewards(self, rewards: np.ndarray) -> np.ndarray:
        return np.clip(rewards, self.low, self.high)


class ScaleRewards(BatchFilter):
    changes = frozenset({"rewards"})

    def __init__(self, factor: float, *, shift: float = 0.0) -> None:
        if not (math.isfinite(factor) and math.isfinite(shift)):
            raise UsageError("The factor and the shift must be finite.")
        self.factor, self.shift = factor, shift

    def rewards(self, rewards: np.ndarray) -> np.ndarray:
        return rewards * self.factor + self.shift
