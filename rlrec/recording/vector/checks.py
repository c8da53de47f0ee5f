"""Catching a batched simulator that steps or resets in a way that would falsify transitions."""

import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorRewardWrapper

from rlrec.base.errors import UnresumableError
from rlrec.envs.batched.batches import NEXT_STEP, SAME_STEP
from rlrec.envs.wrapper import layers
from rlrec.recording.vector.held_steps import Rows
from rlrec.values.types import VectorEnvLike

# Gymnasium's JAX environments skip steps, up to version 1.4 at least.
_KNOWN_CLASS = "FunctionalJaxVectorEnv"
_MIN_RESETS, _MAX_CHANCE = 3, 1e-9
_ALWAYS_COMPARED, _THEN_EVERY = 16, 32
"""Steps without a reset only show how often lanes halt anyway, so a sample of them is enough."""


class AutoresetCheck:
    """Stops a run whose vector environment does not reset as its autoreset mode says.

    A wrong mode would falsify every episode's end. A lane is a sub-environment.
    """

    def __init__(self, env: VectorEnvLike, mode: str) -> None:
        self._mode = mode
        *wrappers, inner = layers(env)
        is_gymnasiums = type(inner).__module__.startswith("gymnasium.")
        is_known = is_gymnasiums or isinstance(inner, SyncVectorEnv | AsyncVectorEnv)
        self.must_be_tested = mode != SAME_STEP and not is_known
        self._has_own_rewards = not any(isinstance(w, VectorRewardWrapper) for w in wrappers)

    def see_other_finals(self) -> None:
        """Raises, because a step's info had a final observation that the step did not return."""
        raise UnresumableError(
            f"The vector environment resets in the step that ends an episode, since its info has "
            f"the final observation, so its autoreset mode is not {self._mode}. Give "
            f"--autoreset-mode {SAME_STEP}, and mend any mode that it declares."
        )

    def see_reset_step(self, rewards: np.ndarray, ends: np.ndarray) -> None:
        """Raises if lanes got a reward or an end in a step that should only have reset them."""
        if ends.any() or (self._has_own_rewards and (np.abs(rewards) > 0).any()):
            raise UnresumableError(
                f"The vector environment's autoreset mode is not {NEXT_STEP}: the step after an "
                f"episode's end gave {'another end' if ends.any() else 'a reward'}, where it "
                f"should only reset. If it resets at once, give --autoreset-mode {SAME_STEP}, "
                "which needs info['final_obs']. If it waits for a call of reset, give "
                "--autoreset-mode disabled."
            )


class SkippedStepCheck:
    """Stops a run whose vector environment skips the other lanes' step whenever one resets.

    A lane is a sub-environment, and it halts if its observation stops changing. The check compares
    how often lanes halt when another resets with how often they halt otherwise. It is over once a
    lane is seen to move while another resets, which is usually the first time.
    """

    def __init__(self, env: VectorEnvLike) -> None:
        inner = getattr(env, "unwrapped", env)
        self._is_suspect = any(each.__name__ == _KNOWN_CLASS for each in type(inner).__mro__)
        self.is_over = isinstance(inner, SyncVectorEnv | AsyncVectorEnv)
        self._last_step: tuple[Rows, Rows, np.ndarray] | None = None
        self._steps = 0
        self._ordinary_steps = self._ordinary_halts = 0
        self._resets = self._halts_at_resets = 0

    def see(self, before: Rows, after: Rows, under_way: np.ndarray, some_reset: bool) -> None:
        """Takes the observations before and after a step, and the lanes whose episodes went on."""
        last_step, self._last_step = self._last_step, (before, after, under_way)
        self._steps += 1
        if not some_reset and self._steps > _ALWAYS_COMPARED and self._steps % _THEN_EVERY:
            return
        if any(values.dtype == object for values in after.values()):
            self.is_over = True
            return
        moved = _moving(before, after, under_way)
        watched = under_way & (_moving(*last_step) if last_step else False)
        halts = int(np.count_nonzero(watched & ~moved))
        if not some_reset:
            self._ordinary_steps += int(np.count_nonzero(watched))
            self._ordinary_halts += halts
        elif moved.any():
            self.is_over = True
        elif halts:
            self._resets += 1
            self._halts_at_resets += halts
            chance = (
                (self._ordinary_halts + 1) / (self._ordinary_steps + 1)
            ) ** self._halts_at_resets
            if self._is_suspect or (self._resets >= _MIN_RESETS and chance < _MAX_CHANCE):
                raise UnresumableError(
                    "The vector environment skips the step of its other environments whenever one "
                    "of them resets, so its transitions are false. Record the single environment: "
                    "drop --vector, and use --workers."
                )


def _moving(before: Rows, after: Rows, under_way: np.ndarray) -> np.ndarray:
    """Flags each sub-environment that was in an episode and whose observation changed."""
    moved = np.zeros(len(under_way), bool)
    for path, values in after.items():
        moved |= (values != before[path]).reshape(len(moved), -1).any(axis=1)
    return np.asarray(moved & under_way)
