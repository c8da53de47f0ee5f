"""From an environment's observations to what a checkpoint saw in training."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from gymnasium import spaces

from rlrec.policies.checkpoints.statistics import Statistics
from rlrec.policies.policy import Turn
from rlrec.values.batches import stack_rows
from rlrec.values.types import Space

Key = str | None
"""A key of a Dict observation, or None for an observation that is one array."""


@dataclass
class Inputs:
    """The changes, in the order in which they are applied. The observations stay as they are."""

    space: Space
    """The environment's own."""
    horizon: float | None = None
    """If set, the fraction that is left of this many steps is appended."""
    layouts: dict[Key, Callable[[np.ndarray], np.ndarray]] = field(default_factory=dict)
    """How the axes of a batch of images are rearranged."""
    statistics: Statistics | None = None
    stacked_frames: int = 1
    stack_axes: dict[Key, int] = field(default_factory=dict)
    normalises_stack: bool = False
    """If so, the statistics are applied last."""

    def of_turns(self, turns: Sequence[Turn]) -> Any:
        batch = stack_rows(self.space, [turn.observation for turn in turns])
        return self.of_batch(batch, [turn.step for turn in turns] if self.horizon else (), turns)

    def of_batch(self, batch: Any, steps: Any, turns: Sequence[Turn] = ()) -> Any:
        """`turns` keep the earlier frames, if frames are stacked."""
        if self.horizon:
            key = time_key(self.space)
            leaf = _get(batch, key)
            left = np.maximum(1 - np.asarray(steps) / self.horizon, 0).astype(leaf.dtype)
            batch = _put(batch, key, np.concatenate([leaf, left[:, None]], axis=1))
        for key, rearrange in self.layouts.items():
            batch = _put(batch, key, rearrange(_get(batch, key)))
        if self.statistics and not self.normalises_stack:
            batch = _normalised(batch, self.statistics)
        for key, axis in self.stack_axes.items():
            rows = [self._push(turn, key, axis, row) for turn, row in zip(turns, _get(batch, key))]
            batch = _put(batch, key, np.array(rows))
        if self.statistics and self.normalises_stack:
            batch = _normalised(batch, self.statistics)
        return batch

    def _push(self, turn: Turn, key: Key, axis: int, frame: np.ndarray) -> np.ndarray:
        """The latest frames side by side, with zeros before the first, as in VecFrameStack."""
        earlier = turn.state.get(("frames", key)) or [np.zeros_like(frame)] * self.stacked_frames
        frames = turn.state["frames", key] = [*earlier[1:], frame]
        return np.concatenate(frames, axis=axis)


def members(space: Space) -> dict[Key, Space]:
    return dict(space.items()) if isinstance(space, spaces.Dict) else {None: space}


def time_key(space: Space) -> Key:
    return "observation" if isinstance(space, spaces.Dict) else None


def _normalised(batch: Any, statistics: Statistics) -> Any:
    for key in statistics.means:
        batch = _put(batch, key, statistics.normalise(key, _get(batch, key)))
    return batch


def _get(batch: Any, key: Key) -> np.ndarray:
    return batch if key is None else batch[key]


def _put(batch: Any, key: Key, leaf: np.ndarray) -> Any:
    return leaf if key is None else {**batch, key: leaf}
