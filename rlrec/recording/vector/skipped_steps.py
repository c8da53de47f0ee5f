"""Catching a simulator that skips the other lanes' step whenever one lane resets."""

from typing import Any

import numpy as np

from rlrec.base.errors import UnresumableError
from rlrec.recording.vector.buffer import Rows

# Gymnasium's JAX environments do it, up to version 1.4 at least.
_KNOWN_CLASS = "FunctionalJaxVectorEnv"
_MIN_RESETS, _MAX_CHANCE = 3, 1e-9
_ORDINARY_STEPS = 64


class SkippedStepCheck:
    """Compares how often lanes stand still while others reset with how often they do otherwise.

    It is over once a lane is seen to move while another resets, which is usually the first time.
    """

    def __init__(self, env: Any) -> None:
        classes = type(getattr(env, "unwrapped", env)).__mro__
        self._is_suspect = any(each.__name__ == _KNOWN_CLASS for each in classes)
        self.is_over = False
        self._ordinary_steps = self._ordinary_lanes = self._ordinary_still = 0
        self._resets = self._still_at_resets = 0

    def see(self, before: Rows, after: Rows, under_way: np.ndarray, some_reset: bool) -> None:
        """Take the observations around a step, and which lanes were in an episode that went on."""
        if not under_way.any() or (not some_reset and self._ordinary_steps >= _ORDINARY_STEPS):
            return
        if any(values.dtype == object for values in after.values()):
            self.is_over = True
            return
        still = under_way.copy()
        for path, values in after.items():
            still &= (values == before[path]).reshape(len(still), -1).all(axis=1)
        if not some_reset:
            self._ordinary_steps += 1
            self._ordinary_lanes += int(under_way.sum())
            self._ordinary_still += int(still.sum())
        elif (still != under_way).any():
            self.is_over = True
        else:
            self._resets += 1
            self._still_at_resets += int(still.sum())
            chance = (
                (self._ordinary_still + 1) / (self._ordinary_lanes + 1)
            ) ** self._still_at_resets
            if self._is_suspect or (self._resets >= _MIN_RESETS and chance < _MAX_CHANCE):
                raise UnresumableError(
                    "The vector environment skips the step of its other environments whenever one "
                    "of them resets, so its transitions are false. Record the single environment: "
                    "drop --vector, and use --workers."
                )
