"""The costs of safe RL, as environments report them: in the info, or as a sixth value of a step."""

import contextlib
from collections.abc import Mapping
from typing import Any, cast

import gymnasium
import numpy as np

from rlrec.base.tree import KeyPath
from rlrec.envs.wrapper import layers
from rlrec.values.snapshot import as_dict
from rlrec.values.types import Env, Info, StepResult, Value

COST = "cost"


def with_cost_in_info(result: Any) -> StepResult:
    """Turns Safety-Gymnasium's step of six values into Gymnasium's. Any other is left as it is."""
    if type(result) is tuple and len(result) == 6:
        observation, reward, cost, terminated, truncated, info = result
        return observation, reward, terminated, truncated, as_dict(info) | {COST: cost}
    return cast(StepResult, result)


def allow_six_values(env: Env) -> None:
    """Makes a step of six values give five, below Gymnasium's own wrappers, which take only those.

    Only a step shows how many values it has, and a wrapper would slow down every environment.
    """
    own = (each for each in layers(env) if not type(each).__module__.startswith("gymnasium."))
    if (layer := next(own, None)) is not None and "step" not in vars(layer):
        layer.step = _StepOfSixValues(layer)


class _StepOfSixValues:
    """Stands in for an environment's `step`, and removes itself if that gives five values."""

    def __init__(self, env: gymnasium.Env[Any, Any]) -> None:
        self._env = env

    def __call__(self, action: Value, *others: Any, **options: Any) -> StepResult:
        result = type(self._env).step(self._env, action, *others, **options)
        converted = with_cost_in_info(result)
        if converted is result and vars(self._env).get("step") is self:
            del self._env.step
        return converted


class CostSums:
    """Adds up the costs at some key paths, over the infos of the steps that an action is held."""

    def __init__(self, paths: list[KeyPath]) -> None:
        self._paths, self._sums = paths, dict[KeyPath, Any]()

    def add(self, info: Info) -> None:
        for path in self._paths:
            cost: Any = info
            for key in path:
                cost = cost.get(key) if isinstance(cost, Mapping) else None
            with contextlib.suppress(ValueError):  # lists of several lengths
                if cost is not None and (numbers := np.asarray(cost)).dtype.kind in "biuf":
                    self._sums[path] = self._sums.get(path, 0.0) + numbers.astype(np.float64)

    def put_in(self, info: Info) -> Info:
        """Returns the last step's info with the sums in place of its own costs."""
        for path, total in self._sums.items():
            info = _with_value(info, path, total)
        return info


def _with_value(info: object, path: KeyPath, value: object) -> Info:
    own = dict(info) if isinstance(info, Mapping) else {}
    return own | {path[0]: _with_value(own.get(path[0]), path[1:], value) if path[1:] else value}
