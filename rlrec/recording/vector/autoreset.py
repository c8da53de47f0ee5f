"""Catching a simulator that resets in another way than it declares, or than the user said."""

from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorRewardWrapper

from rlrec.base.errors import UnresumableError
from rlrec.envs.batched.batches import NEXT_STEP, SAME_STEP, vector_layers


class AutoresetCheck:
    """Under a wrong mode, every final observation or every first step would be false."""

    def __init__(self, env: Any, mode: str) -> None:
        self._mode = mode
        *wrappers, inner = vector_layers(env)
        is_gymnasiums = type(inner).__module__.startswith("gymnasium.")
        is_known = is_gymnasiums or isinstance(inner, SyncVectorEnv | AsyncVectorEnv)
        self.is_needed = mode != SAME_STEP and not is_known
        self._has_own_rewards = not any(isinstance(w, VectorRewardWrapper) for w in wrappers)

    def see_other_finals(self) -> None:
        """The infos of a step hold final observations, and the step returned different ones."""
        raise UnresumableError(
            f"The vector environment resets in the step that ends an episode, since its info has "
            f"the final observation, so its autoreset mode is not {self._mode}. Give "
            f"--autoreset-mode {SAME_STEP}, and mend any mode that it declares."
        )

    def see_reset_step(self, rewards: np.ndarray, ends: np.ndarray) -> None:
        """Takes what some lanes returned in a step that should have only reset them."""
        if ends.any() or (self._has_own_rewards and (np.abs(rewards) > 0).any()):
            raise UnresumableError(
                f"The vector environment's autoreset mode is not {NEXT_STEP}: the step after an "
                f"episode's end gave {'another end' if ends.any() else 'a reward'}, where it "
                f"should only reset. If it resets at once, give --autoreset-mode {SAME_STEP}, "
                "which needs info['final_obs']. If it waits for a call of reset, give "
                "--autoreset-mode disabled."
            )
