"""Ending an episode soon after its first success, for environments that never end one."""

from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium.utils import RecordConstructorArgs

SUCCESS_KEYS = ("is_success", "success")


class EndOnSuccess(gymnasium.Wrapper, RecordConstructorArgs):
    """Truncates `steps` steps after the first whose info has a true `is_success` or `success`."""

    def __init__(self, env: gymnasium.Env, steps: int) -> None:
        RecordConstructorArgs.__init__(self, steps=steps)
        gymnasium.Wrapper.__init__(self, env)
        self._steps = steps
        self._steps_left: int | None = None

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        self._steps_left = None
        return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if self._steps_left is not None:
            self._steps_left -= 1
        elif isinstance(info, Mapping) and any(np.any(info.get(key)) for key in SUCCESS_KEYS):
            self._steps_left = self._steps
        is_cut = self._steps_left == 0 and not terminated
        return observation, reward, terminated, truncated or is_cut, info
