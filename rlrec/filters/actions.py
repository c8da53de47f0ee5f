"""The filter that stores continuous actions on the scale of -1 to 1."""

import functools
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Space

from rlrec.base.errors import UsageError
from rlrec.filters.batch_filter import BatchFilter
from rlrec.filters.parts import leaves, map_part, outline, replace_space
from rlrec.filters.rows import map_by_dtype


class _Scale:
    """Between one Box and [-1, 1]. What is out of bounds on one side is so on the other."""

    def __init__(self, box: Box) -> None:
        self.dtype = box.dtype
        self.low, self.high = box.low.astype(np.float64), box.high.astype(np.float64)
        self.centre = self.low / 2 + self.high / 2
        self.reach = np.where(self.high > self.low, self.high / 2 - self.low / 2, 1.0)
        # Only a power of two scales a float without rounding.
        self.is_exact = not self.centre.any() and bool((np.frexp(self.reach)[0] == 0.5).all())

    def to_unit(self, actions: np.ndarray) -> np.ndarray:
        unit = (actions - self.centre) / self.reach
        inside = (actions >= self.low) & (actions <= self.high)
        return np.where(inside, np.clip(unit, -1, 1), unit).astype(actions.dtype)

    def from_unit(self, unit: np.ndarray) -> np.ndarray:
        actions = unit * self.reach + self.centre
        inside = np.abs(unit) <= 1
        return np.where(inside, np.clip(actions, self.low, self.high), actions).astype(unit.dtype)


class ScaleActions(BatchFilter):
    changes = frozenset({"actions"})

    def bind(self, observation_space: Space, action_space: Space) -> tuple[Space, Space]:
        boxes = {
            path: leaf
            for path, leaf in leaves(action_space)
            if isinstance(leaf, Box) and leaf.dtype.kind == "f"
        }
        if not boxes:
            raise UsageError(f"It needs continuous actions, and these are {outline(action_space)}.")
        for path, box in boxes.items():
            if not box.is_bounded():
                raise UsageError(f"It needs finite bounds, and the actions are {box}.")
            unit = Box(-1.0, 1.0, box.shape, box.dtype.type)
            action_space = replace_space(action_space, path, unit)
        self.scales = {path: _Scale(box) for path, box in boxes.items()}
        self.restores_exactly = all(scale.is_exact for scale in self.scales.values())
        self.log_prob_shift = sum(float(np.log(each.reach).sum()) for each in self.scales.values())
        return observation_space, action_space

    def actions(self, batch: Any) -> Any:
        for path, scale in self.scales.items():
            convert = functools.partial(map_by_dtype, scale.to_unit, dtype=scale.dtype)
            batch = map_part(batch, path, convert)
        return batch

    def restore_actions(self, batch: Any) -> Any:
        for path, scale in self.scales.items():
            convert = functools.partial(map_by_dtype, scale.from_unit, dtype=scale.dtype)
            batch = map_part(batch, path, convert)
        return batch
