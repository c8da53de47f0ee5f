"""Ending an episode soon after its first success, for environments that never end one."""

from collections.abc import Mapping
from typing import Any, SupportsFloat

import numpy as np

from rlrec.envs.wrapper import RebuildableWrapper
from rlrec.values.agents import TeamReward
from rlrec.values.types import Env, ResetOptions, ResetResult, StepResult, Value

SUCCESS_KEYS = ("is_success", "success")


class EndOnSuccess(RebuildableWrapper):
    """Truncates an episode `steps` steps after its info first reports success.

    That is a true `is_success` or `success`. With several agents and neither key at the top of the
    info, every agent that has taken part must report success in its own info.
    """

    def __init__(self, env: Env, steps: int) -> None:
        super().__init__(env, steps=steps)
        self._steps = steps
        self._steps_left: int | None = None
        self._succeeded: dict[Any, bool] = {}
        """For each of several agents that has taken part, whether it counts as successful now."""
        self._has_top_level_key = False

    def reset(self, *, seed: int | None = None, options: ResetOptions | None = None) -> ResetResult:
        self._steps_left, self._succeeded, self._has_top_level_key = None, {}, False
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
        self._has_top_level_key |= any(key in info for key in SUCCESS_KEYS)
        if self._has_top_level_key or not isinstance(reward, TeamReward):
            return any(np.any(info.get(key)) for key in SUCCESS_KEYS)
        for agent in reward.results:
            self._succeeded.setdefault(agent, False)
        for agent in self._succeeded:
            agent_info = info[agent] if isinstance(info.get(agent), Mapping) else {}
            if "is_success" in agent_info:
                self._succeeded[agent] = bool(np.any(agent_info["is_success"]))
            else:
                self._succeeded[agent] |= bool(np.any(agent_info.get("success")))
        return bool(self._succeeded) and all(self._succeeded.values())
