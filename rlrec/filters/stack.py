"""The filter that stores each observation with those just before it."""

import copy
from typing import Any, Self

import numpy as np
from gymnasium.vector.utils import batch_space

from rlrec.base.errors import UsageError
from rlrec.filters.leafwise import LeafFilter
from rlrec.filters.parts import ARRAY_SPACES, Path, check_size
from rlrec.values.types import Space

MAX_STACK = 256


class Stack(LeafFilter):
    needs = "an array"
    stateful = True

    def __init__(self, count: int, *, key: str | None = None) -> None:
        super().__init__(key)
        if not 1 <= count <= MAX_STACK:
            raise UsageError(f"The count must be from 1 to {MAX_STACK}.")
        self.count = count
        self.earlier: dict[Path, np.ndarray] = {}

    def start(self) -> Self:
        fresh = copy.copy(self)
        fresh.earlier = {}
        return fresh

    def accepts(self, space: Space) -> bool:
        return isinstance(space, ARRAY_SPACES)

    def map_space(self, space: Any) -> Space:
        check_size((self.count, *space.shape))
        return batch_space(space, self.count)

    def map_leaf(self, path: Path, leaf: np.ndarray) -> np.ndarray:
        if not len(leaf):
            return np.empty((0, self.count, *leaf.shape[1:]), leaf.dtype)
        if path not in self.earlier:
            self.earlier[path] = np.repeat(leaf[:1], self.count - 1, axis=0)
        rows = np.concatenate([self.earlier[path], leaf])
        self.earlier[path] = rows[len(leaf) :].copy()
        return rows[np.arange(len(leaf))[:, None] + np.arange(self.count)]
