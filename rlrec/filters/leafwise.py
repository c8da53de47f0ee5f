"""The frame of a filter that maps some of an observation's arrays, each on its own."""

import functools
from typing import Any

import numpy as np

from rlrec.base.errors import UsageError
from rlrec.filters.batch_filter import BatchFilter
from rlrec.filters.parts import (
    Path,
    find_path,
    leaves,
    map_part,
    outline,
    part_at,
    replace_space,
)
from rlrec.values.types import Space


class LeafFilter(BatchFilter):
    changes = frozenset({"observations"})
    needs: str
    """What the filter works on, for the message when an observation has none."""

    def __init__(self, key: str | None = None) -> None:
        self.key = key
        self.chosen: dict[Path, Any] = {}

    def accepts(self, space: Any) -> bool:
        raise NotImplementedError

    def map_space(self, space: Any) -> Space:
        raise NotImplementedError

    def map_leaf(self, path: Path, leaf: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def candidates(self, space: Space) -> dict[Path, Space]:
        root = find_path(space, self.key)
        return dict(leaves(part_at(space, root), root))

    def choose(self, space: Space) -> dict[Path, Any]:
        """The leaves that it maps, of which there must be some."""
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

    def observations(self, batch: Any) -> Any:
        for path in self.chosen:
            batch = map_part(batch, path, functools.partial(self.map_leaf, path))
        return batch
