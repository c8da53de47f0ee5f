"""The user's own filters: the class that they extend, and its adapter for a chain."""

import copy
import functools
from collections.abc import Callable, Mapping
from typing import Any, Self, cast

import numpy as np
from gymnasium import spaces

from rlrec.base.errors import RlrecError, UsageError
from rlrec.base.tree import KeyPath, part_at
from rlrec.base.types import Keywords, Spec
from rlrec.filters.batch_filter import BatchFilter
from rlrec.values.batches import batch_of, count_rows, row_of
from rlrec.values.snapshot import snapshot
from rlrec.values.spaces import leaves_by_keys, widest_box
from rlrec.values.types import Batch, Space, Value

_METHODS = {
    "observations": "observation",
    "actions": "action",
    "rewards": "reward",
    "infos": "keeps_info",
}


class Filter:
    """The base class of a filter of your own.

    Override `observation`, `action`, `reward` or `keeps_info`; the rest passes through. Each
    episode works on fresh copies of the filter: one for its observations, one for its actions and
    one for its rewards. So state kept on `self` needs no resetting.
    """

    stateful = True
    """Set this to False if each value is mapped on its own. The filter is then never copied."""

    restores_exactly = False
    """Whether `restore_action` undoes `action` bit for bit."""

    def observation_space(self, space: Space) -> Space | None:
        """Returns the space of the stored observations, or None to have it inferred from a sample.

        Args:
            space: The space of the observations that come in.
        """
        return None

    def action_space(self, space: Space) -> Space | None:
        """Returns the space of the stored actions, or None to have it inferred from a sample.

        Args:
            space: The space of the actions that come in.
        """
        return None

    def observation(self, observation: Value) -> Value:
        """Returns the observation to store.

        Args:
            observation: A copy of the episode's next observation.
        """
        return observation

    def action(self, action: Value) -> Value:
        """Returns the action to store.

        Args:
            action: A copy of the action that the environment took.
        """
        return action

    def reward(self, reward: Any) -> Any:
        """Returns the reward to store.

        Args:
            reward: The reward that the environment gave.
        """
        return reward

    def restore_action(self, action: Value) -> Value:
        """Undoes `action`, so that a replay can give a stored action to the environment.

        Args:
            action: The action as it was stored.
        """
        raise NotImplementedError

    def keeps_info(self, keys: KeyPath) -> bool:
        """Returns whether to store one value of the infos.

        Args:
            keys: The keys that lead to the value, as in `info[keys[0]][keys[1]]`.
        """
        return True

    def start(self) -> Self:
        """Returns the filter for a new episode. Override this if a deep copy costs too much."""
        return copy.deepcopy(self) if self.stateful else self


class _FunctionFilter(Filter):
    """A filter that applies the user's function to each observation."""

    stateful = False

    def __init__(self, function: Callable[[Value], Value]) -> None:
        self.function = function

    def observation(self, observation: Value) -> Value:
        return self.function(observation)


class UserFilter(BatchFilter):
    """Runs a user's `Filter` or function, which maps one value at a time, on batches."""

    def __init__(self, target: Spec, arguments: Keywords) -> None:
        self.filter = _as_filter(target, arguments)
        self.stateful = bool(self.filter.stateful)
        self.changes = frozenset(what for what, name in _METHODS.items() if self._defines(name))
        if not self.changes:
            raise UsageError(f"It defines none of the methods {', '.join(_METHODS.values())}.")
        self.restores_exactly = "actions" not in self.changes or (
            self._defines("restore_action") and self.filter.restores_exactly
        )

    def _defines(self, method: str) -> bool:
        """Returns whether the user's class overrides this method of `Filter`."""
        return getattr(type(self.filter), method) is not getattr(Filter, method)

    def bind(self, observation_space: Space, action_space: Space) -> tuple[Space, Space]:
        self.given = {"observation": observation_space, "action": action_space}
        self.stored = {kind: self._map_space(kind, space) for kind, space in self.given.items()}
        return self.stored["observation"], self.stored["action"]

    def _map_space(self, kind: str, space: Space) -> Space:
        """Returns the space of the filtered `kind`, as declared or as inferred from a sample."""
        declared = getattr(self.filter, f"{kind}_space")(copy.deepcopy(space))
        if isinstance(declared, spaces.Space):
            return declared
        if declared is not None:
            raise UsageError(f"Its {kind}_space gave a {type(declared).__name__}, not a space.")
        if not self._defines(kind):
            return space
        sampler = copy.deepcopy(space)
        sampler.seed(0)
        example = sampler.sample()
        passed_on = [(part_at(example, path), leaf) for path, leaf in leaves_by_keys(space)]
        with np.errstate(all="ignore"):
            return _space_of(getattr(self.filter.start(), kind)(example), passed_on, kind)

    def start(self) -> Self:
        fresh = copy.copy(self)
        fresh.filter = self.filter.start()
        return fresh

    def observations(self, batch: Batch) -> Batch:
        given, stored = self.given["observation"], self.stored["observation"]
        return _map_rows(self.filter.observation, batch, given, stored)

    def actions(self, batch: Batch) -> Batch:
        return _map_rows(self.filter.action, batch, self.given["action"], self.stored["action"])

    def rewards(self, rewards: np.ndarray) -> np.ndarray:
        mapped = np.array([snapshot(self.filter.reward(reward)) for reward in rewards.copy()])
        if mapped.dtype.kind not in "biuf" or mapped.ndim > 2:
            raise RlrecError(f"Its reward must give a number or a vector, not {mapped[0]!r:.60}.")
        return mapped.astype(np.float64)

    def restore_actions(self, batch: Batch) -> Batch:
        if not self._defines("restore_action"):
            raise RlrecError("It changes actions and cannot undo that. Give it a restore_action.")
        stored, given = self.stored["action"], self.given["action"]
        return _map_rows(self.filter.restore_action, batch, stored, given)

    def keeps_info(self, keys: KeyPath) -> bool:
        return bool(self.filter.keeps_info(keys))


def _as_filter(target: Spec, arguments: Keywords) -> Filter:
    if isinstance(target, Filter) and not arguments:
        return target
    made_by = getattr(target, "func", target)
    if isinstance(made_by, type) and issubclass(made_by, Filter):
        return cast(Filter, target(**arguments))
    if isinstance(made_by, type) or not callable(target):
        raise UsageError("Name a subclass of rlrec.Filter, or a function of one observation.")
    return _FunctionFilter(functools.partial(target, **arguments))


def _map_rows(
    function: Callable[[Value], Value], batch: Batch, before: Space, after: Space
) -> Batch:
    """Applies `function` to each value in a batch of the space `before`, giving one of `after`."""
    rows = range(count_rows(before, batch))
    return batch_of(after, [snapshot(function(row_of(before, batch, row))) for row in rows])


def _space_of(value: Value, passed_on: list[tuple[Value, Space]], kind: str) -> Space:
    """Returns the widest space that has the structure, shapes and dtypes of a filter's output.

    A non-numeric leaf must be one of the input's leaves in `passed_on`, whose space it keeps.
    """
    if type(value) is tuple:
        return spaces.Tuple([_space_of(member, passed_on, kind) for member in value])
    if isinstance(value, Mapping):
        return spaces.Dict([(key, _space_of(each, passed_on, kind)) for key, each in value.items()])
    for original, space in passed_on:
        if value is original and not isinstance(value, np.ndarray | np.generic):
            return space
    array = np.asarray(value)
    if array.dtype.kind in "biuf":
        return widest_box(array.shape, array.dtype)
    raise UsageError(
        f"It gave {value!r:.60}, whose space cannot be worked out. "
        f"Return numbers, or subclass rlrec.Filter and define {kind}_space."
    )
