"""What every kind of checkpoint is loaded as: a network, and the steps that make its inputs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from gymnasium import spaces

from rlrec.base.devices import CPU
from rlrec.base.errors import RlrecError
from rlrec.base.tree import map_leaves
from rlrec.base.types import JsonObject
from rlrec.policies.checkpoints.statistics import Statistics, ValueUnit
from rlrec.policies.distributions import Distribution
from rlrec.policies.policy import Turn
from rlrec.values.batches import stack_rows
from rlrec.values.types import Batch, Space

Memory = dict[str, Any]
"""What a checkpoint keeps from one step of an episode to the next."""
GPU_ROWS = 64
"""A GPU gets this many rows however few there are, so that no result depends on their number."""

Key = str | None
"""A key of a Dict observation, or None for an observation that is one array."""


Prediction = tuple[Distribution, np.ndarray | None]
"""A network's distribution over actions for a batch, and its values if it has a critic."""


def padded_to(inputs: Batch, rows: int) -> Batch:
    """Returns a batch with its last row repeated until there are `rows`."""
    return map_leaves(lambda leaf: leaf.take(np.arange(rows), 0, mode="clip"), inputs)


class NeedsTrust(RlrecError):
    """A checkpoint loads only if its code runs. The message says which part needs that."""


class Network(ABC):
    """A checkpoint's model, whichever runtime runs it."""

    can_sample = False
    has_values = False
    recurrent = False
    needs_mask = False
    batch_size = 1
    """How many episodes to run at once by default."""
    max_rows: int | None = 1
    """The most rows that `evaluate` takes, or None for any. The last bits can depend on it."""
    device = CPU

    @abstractmethod
    def evaluate(self, inputs: Batch, memories: Sequence[Memory]) -> Prediction:
        """Returns the distribution over actions for a batch of inputs, and any values."""


@dataclass
class Inputs:
    """The preprocessing that turns observations into a checkpoint's inputs.

    In order: a time feature, the images' axes, normalisation and frame stacking. A turn is a
    running episode, whose `state` keeps its earlier frames.
    """

    space: Space
    """The environment's own observation space."""
    horizon: float | None = None
    """The number of steps that an appended time feature counts down from, or None for none."""
    layouts: dict[Key, Callable[[np.ndarray], np.ndarray]] = field(default_factory=dict)
    """How the axes of a batch of images are rearranged."""
    statistics: Statistics | None = None
    stacked_frames: int = 1
    stack_axes: dict[Key, int] = field(default_factory=dict)
    normalises_stack: bool = False
    """Whether the statistics apply to the stacked frames, and not to each frame."""

    def of_turns(self, turns: Sequence[Turn]) -> Batch:
        batch = stack_rows(self.space, [turn.observation for turn in turns])
        return self.of_batch(batch, [turn.step for turn in turns] if self.horizon else (), turns)

    def of_batch(
        self, batch: Batch, steps: Sequence[int] | np.ndarray, turns: Sequence[Turn] = ()
    ) -> Batch:
        """Returns the checkpoint's inputs for a batch. `turns` keep any earlier frames."""
        if self.horizon:
            key = time_key(self.space)
            leaf = _part(batch, key)
            left = np.maximum(1 - np.asarray(steps) / self.horizon, 0).astype(leaf.dtype)
            batch = _with_part(batch, key, np.concatenate([leaf, left[:, None]], axis=1))
        for key, rearrange in self.layouts.items():
            batch = _with_part(batch, key, rearrange(_part(batch, key)))
        if self.statistics and not self.normalises_stack:
            batch = _normalised(batch, self.statistics)
        for key, axis in self.stack_axes.items():
            rows = [
                self._stacked(turn, key, axis, row) for turn, row in zip(turns, _part(batch, key))
            ]
            batch = _with_part(batch, key, np.array(rows))
        if self.statistics and self.normalises_stack:
            batch = _normalised(batch, self.statistics)
        return batch

    def _stacked(self, turn: Turn, key: Key, axis: int, frame: np.ndarray) -> np.ndarray:
        """Adds a frame to an episode's latest frames and concatenates them, like VecFrameStack."""
        earlier = turn.state.get(("frames", key)) or [np.zeros_like(frame)] * self.stacked_frames
        frames = turn.state["frames", key] = [*earlier[1:], frame]
        return np.concatenate(frames, axis=axis)


@dataclass(frozen=True)
class Checkpoint:
    """A loaded checkpoint: its network, its preprocessing, and the scale of its values."""

    network: Network
    inputs: Inputs
    description: JsonObject = field(default_factory=dict)
    """The checkpoint's entry in the manifest."""
    unit: ValueUnit = field(default_factory=ValueUnit)


def parts_by_key(space: Space) -> dict[Key, Space]:
    """Returns the members of a Dict space by key, or any other space under the key None."""
    return dict(space.items()) if isinstance(space, spaces.Dict) else {None: space}


def time_key(space: Space) -> Key:
    """Returns the key of the array to which the Zoo appends its time feature."""
    return "observation" if isinstance(space, spaces.Dict) else None


def _normalised(batch: Batch, statistics: Statistics) -> Batch:
    for key in statistics.means:
        batch = _with_part(batch, key, statistics.normalise(key, _part(batch, key)))
    return batch


def _part(batch: Batch, key: Key) -> np.ndarray:
    return np.asarray(batch if key is None else batch[key])


def _with_part(batch: Batch, key: Key, leaf: np.ndarray) -> Batch:
    return leaf if key is None else {**batch, key: leaf}
