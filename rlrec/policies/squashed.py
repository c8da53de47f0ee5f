"""The actions of a script under --squashed, which go from -1 to 1."""

import functools
from dataclasses import replace
from typing import Any

import numpy as np

from rlrec.base.errors import RlrecError, UsageError
from rlrec.base.tree import map_part
from rlrec.filters.numeric import ScaleActions
from rlrec.policies.policy import Task
from rlrec.values.batches import batch_of, row_of

_ROUNDING = 1e-3


class SquashedActions:
    """Scales actions to their bounds. It undoes the filter `scale-actions`, by the same code."""

    def __init__(self, name: str, task: Task) -> None:
        self._name, self._space, self._filter = name, task.action_space, ScaleActions()
        try:
            _, unit_space = self._filter.bind(task.observation_space, task.action_space)
        except UsageError:
            raise needs_bounds(task) from None
        self.task = replace(task, action_space=unit_space)
        """The task as the script sees it, with actions from -1 to 1."""
        self.log_prob_shift = -self._filter.log_prob_shift
        """What to add to the log-density of a squashed action, to get that of the scaled one."""

    def scale_batch(self, actions: Any) -> Any:
        for path, scale in self._filter.scales.items():
            actions = map_part(actions, path, functools.partial(self._checked, scale.dtype))
        return self._filter.restore_actions(actions)

    def scale(self, action: Any) -> Any:
        try:
            batch = batch_of(self._space, [action])
        except RlrecError as error:
            raise RlrecError(f"{self._name} gave an action that does not fit. {error}") from None
        return row_of(self._space, self.scale_batch(batch), 0)

    def _checked(self, dtype: Any, unit: np.ndarray) -> np.ndarray:
        if (outside := np.abs(unit) > 1 + _ROUNDING).any():
            raise RlrecError(
                f"--squashed takes actions from -1 to 1, but {self._name} gave "
                f"{unit[outside][0]:.4g}. Clip them in the script, or drop --squashed if they are "
                "in the environment's units"
            )
        return np.clip(unit, -1, 1).astype(dtype)


def needs_bounds(task: Task) -> UsageError:
    return UsageError(
        f"--squashed needs continuous actions with finite bounds, and {task.name} takes "
        f"{task.action_space}. Drop it."
    )
