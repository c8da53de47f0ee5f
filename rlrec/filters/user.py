"""The user's own filter, which maps one value at a time, as a link of a chain."""

import copy
import functools
from collections.abc import Callable, Mapping
from typing import Any, Self

import numpy as np
from gymnasium import spaces
from gymnasium.spaces import Space

from rlrec.base.errors import RlrecError, UsageError
from rlrec.filters.batch_filter import BatchFilter
from rlrec.filters.filter import Filter
from rlrec.filters.parts import leaves, part_at
from rlrec.filters.rows import batch_of, count_rows, row_of
from rlrec.values.snapshot import snapshot

_METHODS = {
    "observations": "observation",
    "actions": "action",
    "rewards": "reward",
    "infos": "keeps_info",
}


class _FunctionFilter(Filter):
    stateful = False

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self.function = function

    def observation(self, observation: Any) -> Any:
        return self.function(observation)


class UserFilter(BatchFilter):
    def __init__(self, target: Any, arguments: Mapping[str, Any]) -> None:
        self.filter = _as_filter(target, arguments)
        self.stateful = bool(self.filter.stateful)
        self.changes = frozenset(what for what, name in _METHODS.items() if self._defines(name))
        if not self.changes:
            raise UsageError(f"It defines none of the methods {', '.join(_METHODS.values())}.")
        self.restores_exactly = "actions" not in self.changes or (
            self._defines("restore_action") and self.filter.restores_exactly
        )

    def _defines(self, method: str) -> bool:
        return getattr(type(self.filter), method) is not getattr(Filter, method)

    def bind(self, observation_space: Space, action_space: Space) -> tuple[Space, Space]:
        self.given = {"observation": observation_space, "action": action_space}
        self.stored = {kind: self._map_space(kind, space) for kind, space in self.given.items()}
        return self.stored["observation"], self.stored["action"]

    def _map_space(self, kind: str, space: Space) -> Space:
        declared = getattr(self.filter, f"{kind}_space")(copy.deepcopy(space))
        if isinstance(declared, Space):
            return declared
        if declared is not None:
            raise UsageError(f"Its {kind}_space gave a {type(declared).__name__}, not a space.")
        if not self._defines(kind):
            return space
        sampler = copy.deepcopy(space)
        sampler.seed(0)
        example = sampler.sample()
        passed_on = [(part_at(example, path), leaf) for path, leaf in leaves(space)]
        with np.errstate(all="ignore"):
            return _space_of(getattr(self.filter.start(), kind)(example), passed_on, kind)

    def start(self) -> Self:
        fresh = copy.copy(self)
        fresh.filter = self.filter.start()
        return fresh

    def observations(self, batch: Any) -> Any:
        given, stored = self.given["observation"], self.stored["observation"]
        return _map_rows(self.filter.observation, batch, given, stored)

    def actions(self, batch: Any) -> Any:
        return _map_rows(self.filter.action, batch, self.given["action"], self.stored["action"])

    def rewards(self, rewards: np.ndarray) -> np.ndarray:
        mapped = np.array([snapshot(self.filter.reward(reward)) for reward in rewards.copy()])
        if mapped.dtype.kind not in "biuf" or mapped.ndim > 2:
            raise RlrecError(f"Its reward must give a number or a vector, not {mapped[0]!r:.60}.")
        return mapped.astype(np.float64)

    def restore_actions(self, batch: Any) -> Any:
        if not self._defines("restore_action"):
            raise RlrecError("It changes actions and cannot undo that. Give it a restore_action.")
        stored, given = self.stored["action"], self.given["action"]
        return _map_rows(self.filter.restore_action, batch, stored, given)

    def keeps_info(self, keys: tuple[Any, ...]) -> bool:
        return bool(self.filter.keeps_info(keys))


def _as_filter(target: Any, arguments: Mapping[str, Any]) -> Filter:
    if isinstance(target, Filter) and not arguments:
        return target
    made_by = getattr(target, "func", target)
    if isinstance(made_by, type) and issubclass(made_by, Filter):
        return target(**arguments)
    if isinstance(made_by, type) or not callable(target):
        raise UsageError("Name a subclass of rlrec.Filter, or a function of one observation.")
    return _FunctionFilter(functools.partial(target, **arguments))


def _map_rows(function: Callable[[Any], Any], batch: Any, before: Space, after: Space) -> Any:
    rows = range(count_rows(before, batch))
    return batch_of(after, [snapshot(function(row_of(before, batch, row))) for row in rows])


def _space_of(value: Any, passed_on: list[tuple[Any, Space]], kind: str) -> Space:
    """The widest space with the form of `value`. A leaf that is no number must be one passed on."""
    if type(value) is tuple:
        return spaces.Tuple([_space_of(member, passed_on, kind) for member in value])
    if isinstance(value, Mapping):
        return spaces.Dict([(key, _space_of(each, passed_on, kind)) for key, each in value.items()])
    for original, space in passed_on:
        if value is original and not isinstance(value, np.ndarray | np.generic):
            return space
    array = np.asarray(value)
    dtype = array.dtype
    if dtype.kind == "f":
        return spaces.Box(-np.inf, np.inf, array.shape, dtype.type)
    if dtype.kind in "iu":
        return spaces.Box(np.iinfo(dtype).min, np.iinfo(dtype).max, array.shape, dtype.type)
    if dtype.kind == "b":
        return spaces.Box(0, 1, array.shape, dtype.type)
    raise UsageError(
        f"It gave {value!r:.60}, whose space cannot be worked out. "
        f"Return numbers, or subclass rlrec.Filter and define {kind}_space."
    )
