"""The base classes of the filters in a chain, which map whole batches."""

import functools
import math
from typing import Any, Self

import numpy as np
from gymnasium import spaces

from rlrec.base.errors import UsageError
from rlrec.base.tree import KeyPath, map_part, name_path, part_at, split_key
from rlrec.values.spaces import leaves_by_keys, members, replace_space
from rlrec.values.types import Batch, Space

MAX_VALUES = 2**26


class BatchFilter:
    """The base class of the filters that change what is stored, many steps at a time.

    Each method maps a batch, whose first axis is time, and by default leaves it unchanged.
    """

    changes: frozenset[str] = frozenset()
    """Which of "observations", "actions", "rewards" and "infos" the filter changes."""
    stateful = False
    restores_exactly = True
    """Whether `restore_actions` undoes `actions` bit for bit."""
    log_prob_shift = 0.0
    """What the filter's change of actions adds to their log-density."""

    def bind(self, observation_space: Space, action_space: Space) -> tuple[Space, Space]:
        """Takes the incoming spaces, once, and returns the spaces of the filtered values."""
        return observation_space, action_space

    def start(self) -> Self:
        """Returns the filter with the state of a new episode."""
        return self

    def observations(self, batch: Batch) -> Batch:
        return batch

    def actions(self, batch: Batch) -> Batch:
        return batch

    def rewards(self, rewards: np.ndarray) -> np.ndarray:
        return rewards

    def restore_actions(self, batch: Batch) -> Batch:
        return batch

    def keeps_info(self, keys: KeyPath) -> bool:
        return True


def find_path(space: Space, key: str | None) -> KeyPath:
    """Returns the key path that a filter's `key=a/b` names in the space, or () for no key."""
    path: KeyPath = ()
    for name in split_key(key) if key is not None else ():
        by_name = {str(each): each for each in members(part_at(space, path)) or {}}
        if name not in by_name:
            raise UsageError(f"The observation has no key {key!r}. It is {outline(space)}.")
        path = (*path, by_name[name])
    return path


def outline(space: Space) -> str:
    """Describes a space in a few words, for a message."""

    def describe(path: KeyPath, leaf: Space) -> str:
        kind = f"{leaf.dtype} {leaf.shape}" if isinstance(leaf, spaces.Box) else type(leaf).__name__
        return f"{name_path(path)}: {kind}" if path else kind

    return ", ".join(describe(*each) for each in leaves_by_keys(space))


def check_size(shape: tuple[int, ...]) -> None:
    """Refuses the shape of an observation that would hold more than `MAX_VALUES` values."""
    if (count := math.prod(shape)) > MAX_VALUES:
        raise UsageError(
            f"One observation would hold {count:,} values, and the limit is {MAX_VALUES:,}."
        )


class LeafFilter(BatchFilter):
    """A filter that maps some of the arrays in an observation, each on its own."""

    changes = frozenset({"observations"})
    needs: str
    """A description of what the filter works on, for the error when an observation has none."""

    def __init__(self, *, key: str | None = None) -> None:
        self.key = key
        self.chosen: dict[KeyPath, Any] = {}

    def accepts(self, space: Any) -> bool:
        """Returns whether the filter can map a leaf of this space. By default it takes any Box."""
        return isinstance(space, spaces.Box)

    def map_space(self, space: Any) -> Space:
        """Returns the space that a leaf has after the filter."""
        raise NotImplementedError

    def map_leaf(self, path: KeyPath, leaf: np.ndarray) -> np.ndarray:
        """Returns the filtered rows of the leaf at `path`."""
        raise NotImplementedError

    def candidates(self, space: Space) -> dict[KeyPath, Space]:
        """Returns the leaves that the filter's `key` covers, by key path."""
        root = find_path(space, self.key)
        return dict(leaves_by_keys(part_at(space, root), root))

    def choose(self, space: Space) -> dict[KeyPath, Any]:
        """Returns the leaves that the filter will map, by key path. It raises if there are none."""
        chosen = {path: leaf for path, leaf in self.candidates(space).items() if self.accepts(leaf)}
        if not chosen:
            where = f" at {self.key}" if self.key else ""
            raise UsageError(
                f"It needs {self.needs}{where}, and the observation is {outline(space)}."
            )
        return chosen

    def bind(self, observation_space: Space, action_space: Space) -> tuple[Space, Space]:
        self.chosen = self.choose(observation_space)
        for path, leaf in self.chosen.items():
            observation_space = replace_space(observation_space, path, self.map_space(leaf))
        return observation_space, action_space

    def observations(self, batch: Batch) -> Any:
        for path in self.chosen:
            batch = map_part(batch, path, functools.partial(self.map_leaf, path))
        return batch
