"""The filters that reshape observations: flatten and stack."""

import copy
import math
from typing import Self

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import batch_space

from rlrec.base.errors import RlrecError, UsageError
from rlrec.base.tree import KeyPath, map_part, name_path, part_at
from rlrec.filters.batch_filter import BatchFilter, LeafFilter, check_size, find_path
from rlrec.values.numbers import narrowed_if_exact
from rlrec.values.spaces import ARRAY_SPACES, leaves_by_keys, replace_space
from rlrec.values.types import Batch, Space

MAX_STACK = 256


class Flatten(BatchFilter):
    """Stores an observation as one vector, as `gymnasium.spaces.flatten` would."""

    changes = frozenset({"observations"})

    def __init__(self, *, key: str | None = None) -> None:
        self.key = key

    def bind(self, observation_space: Space, action_space: Space) -> tuple[Space, Space]:
        self.root = find_path(observation_space, self.key)
        part = part_at(observation_space, self.root)
        self.leaves = dict(leaves_by_keys(part))
        for path, leaf in self.leaves.items():
            if not isinstance(leaf, (*ARRAY_SPACES, spaces.Text)):
                name = name_path(self.root + path)
                advice = f" Put drop:{name} before it." if name else ""
                raise UsageError(f"A {type(leaf).__name__} has no flat form.{advice}")
        check_size((spaces.flatdim(part),))
        flat = spaces.flatten_space(part)
        self.dtype = flat.dtype
        return replace_space(observation_space, self.root, flat), action_space

    def observations(self, batch: Batch) -> Batch:
        return map_part(batch, self.root, self._join)

    def _join(self, batch: Batch) -> np.ndarray:
        """Concatenates a batch's arrays into one vector for each row."""
        columns = [_columns(leaf, part_at(batch, path)) for path, leaf in self.leaves.items()]
        dtype = np.result_type(self.dtype, *columns)
        for each in columns:
            is_large = each.dtype.kind in "iu" and each.dtype.itemsize == 8
            if is_large and narrowed_if_exact(each, dtype).dtype != dtype:
                raise RlrecError(
                    f"{dtype} cannot hold the observation's large integers exactly. "
                    "Drop them, or allow the loss with cast:float64 before it."
                )
        return np.concatenate(columns, axis=1, dtype=dtype)


def _columns(space: Space, leaf: np.ndarray) -> np.ndarray:
    """Returns a leaf's rows as flat vectors, with discrete values one-hot."""
    if isinstance(space, spaces.Text):
        try:
            codes = [spaces.flatten(space, text) for text in leaf]
        except (KeyError, IndexError):
            raise RlrecError(f"A text is not in its space, {space}. Drop its key.") from None
        return np.array(codes, np.int32).reshape(len(leaf), space.max_length)
    rows = leaf.reshape(len(leaf), math.prod(leaf.shape[1:]))
    if isinstance(space, spaces.Discrete):
        return _one_hot(space, rows, np.ravel(space.start), np.ravel(space.n))
    if isinstance(space, spaces.MultiDiscrete):
        return _one_hot(space, rows, space.start.ravel(), space.nvec.ravel())
    return rows


def _one_hot(space: Space, rows: np.ndarray, starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    starts, counts = starts.astype(np.int64), counts.astype(np.int64)
    valid = (rows >= starts) & (rows < starts + counts) & (rows == np.floor(rows))
    if not valid.all():
        raise RlrecError(
            f"The value {rows[~valid][0]} is not in {space}, so it has no one-hot form. "
            "Correct the environment's space."
        )
    hot = np.zeros((len(rows), counts.sum()), space.dtype)
    places = rows.astype(np.int64) - starts + (np.cumsum(counts) - counts)
    np.put_along_axis(hot, places, 1, axis=1)
    return hot


class Stack(LeafFilter):
    """Stores each observation with the `count - 1` before it.

    At the start of an episode, its first observation stands in for those that are missing.
    """

    needs = "an array"
    stateful = True

    def __init__(self, count: int, *, key: str | None = None) -> None:
        super().__init__(key=key)
        if not 1 <= count <= MAX_STACK:
            raise UsageError(f"The count must be from 1 to {MAX_STACK}.")
        self.count = count
        self.earlier: dict[KeyPath, np.ndarray] = {}

    def start(self) -> Self:
        fresh = copy.copy(self)
        fresh.earlier = {}
        return fresh

    def accepts(self, space: Space) -> bool:
        return isinstance(space, ARRAY_SPACES)

    def map_space(self, space: Space) -> Space:
        check_size((self.count, *(space.shape or ())))
        return batch_space(space, self.count)

    def map_leaf(self, path: KeyPath, leaf: np.ndarray) -> np.ndarray:
        if not len(leaf):
            return np.empty((0, self.count, *leaf.shape[1:]), leaf.dtype)
        if path not in self.earlier:
            self.earlier[path] = np.repeat(leaf[:1], self.count - 1, axis=0)
        rows = np.concatenate([self.earlier[path], leaf])
        self.earlier[path] = rows[len(leaf) :].copy()
        return np.asarray(rows[np.arange(len(leaf))[:, None] + np.arange(self.count)])
