"""Ending an episode soon after its first success, for environments that never end one."""

from collections.abc import Mapping
from typing import Any, SupportsFloat

import numpy as np

from rlrec.envs.wrapper import RebuildableWrapper
from rlrec.values.agents import TeamReward
from rlrec.values.types import Env, ResetOptions, ResetResult, StepResult, Value

SUCCESS_KEYS = ("is_success", "success")


class EndOnSuccess(RebuildableWrapper):
    """Truncates `steps` steps after the first whose info has a true `is_success` or `success`.

    If the common info of several agents has neither key, success means that every agent that has
    taken part has succeeded by its own info.
    """

    def __init__(self, env: Env, steps: int) -> None:
        super().__init__(env, steps=steps)
        self._steps = steps
        self._steps_left: int | None = None
        self._succeeded: dict[Any, bool] = {}
        """For each of several agents that has taken part, whether it counts as successful now."""
        self._is_told_in_common = False

    def reset(self, *, seed: int | None = None, options: ResetOptions | None = None) -> ResetResult:
        self._steps_left, self._succeeded, self._is_told_in_common = None, {}, False
        return self.env.reset(seed=seed, options=options)

    def step(self, action: Value) -> StepResult:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if self._steps_left is not None:
            self._steps_left -= 1
        elif isinstance(info, Mapping) and self._is_success(reward, info):
            self._steps_left = self._steps
        is_cut = self._steps_left == 0 and not terminated
        return observation, reward, terminated, truncated or is_cut, info

    def _is_success(self, reward: SupportsFloat, info: Mapping[Any, Any]) -> bool:
        self._is_told_in_common |= any(key in info for key in SUCCESS_KEYS)
        if self._is_told_in_common or not isinstance(reward, TeamReward):
            return any(np.any(info.get(key)) for key in SUCCESS_KEYS)
        for agent in reward.results:
            self._succeeded.setdefault(agent, False)
        for agent in self._succeeded:
            own = info[agent] if isinstance(info.get(agent), Mapping) else {}
            if "is_success" in own:
                self._succeeded[agent] = bool(np.any(own["is_success"]))
            else:
                self._succeeded[agent] |= bool(np.any(own.get("success")))
        return bool(self._succeeded) and all(self._succeeded.values())
