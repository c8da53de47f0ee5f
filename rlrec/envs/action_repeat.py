"""Holding each action for several steps of the environment."""

from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.utils import RecordConstructorArgs
from gymnasium.wrappers import TimeLimit

from rlrec.values.snapshot import snapshot


class ActionRepeat(gymnasium.Wrapper, RecordConstructorArgs):
    """Sums the rewards, stops at an episode's end, and gives the last step's info.

    The keys in `reward_infos` hold rewards too, and are summed likewise.
    """

    def __init__(self, env: gymnasium.Env, times: int, reward_infos: Sequence[str] = ()) -> None:
        RecordConstructorArgs.__init__(self, times=times, reward_infos=list(reward_infos))
        gymnasium.Wrapper.__init__(self, env)
        self.times = times
        self.reward_infos = tuple(reward_infos)

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        total: Any = 0.0
        info_totals = dict.fromkeys(self.reward_infos, 0.0)
        for _ in range(self.times):
            # A copy each time, since some environments change the action in place.
            observation, reward, terminated, truncated, info = self.env.step(snapshot(action))
            # In float64, as rewards are stored: a sum of float32 ones would be rounded.
            is_plain = isinstance(reward, float | int)
            total = total + (reward if is_plain else np.asarray(reward, np.float64))
            for key in info_totals:
                info_totals[key] += info[key]
            if terminated or truncated:
                break
        if info_totals:
            info = {**info, **info_totals}
        return observation, total, terminated, truncated, info


class OuterTimeLimit(TimeLimit):
    """A limit around wrappers that skip frames, which `gymnasium.make(env.spec)` leaves there.

    A plain TimeLimit would be rebuilt innermost, where it counts frames and not steps.
    """

    spec = gymnasium.Wrapper.spec  # type: ignore[assignment]
