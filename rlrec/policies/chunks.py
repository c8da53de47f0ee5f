"""Scripts that give several actions at once, which --action-chunk takes one after another."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from rlrec.base.errors import RlrecError
from rlrec.policies.batched import BatchedPolicy
from rlrec.policies.policy import Choice, PolicyWrapper, Turn
from rlrec.policies.script import Decision, ScriptPolicy
from rlrec.values.columns import ACTIONS, LOG_PROBS
from rlrec.values.numbers import BadValue
from rlrec.values.snapshot import as_numpy
from rlrec.values.spaces import members, split_members
from rlrec.values.types import Space, Value


class ChunkedPolicy(PolicyWrapper):
    """Asks a script every `size` steps for at least that many actions, and takes them in order."""

    def __init__(self, script: ScriptPolicy | BatchedPolicy, space: Space, size: int) -> None:
        super().__init__(script)
        self._script, self._space, self._size = script, space, size
        self._name = script.describe()[0]["name"]
        self._is_batched = isinstance(script, BatchedPolicy)
        # Every row of a batch is then due in the same step, so one call serves them all.
        self.starts_together = self._is_batched and size > 1
        self._chunks: dict[Turn, Sequence[Choice]] = {}

    def act(self, turns: Sequence[Turn]) -> Sequence[Choice]:
        if due := [turn for turn in turns if not turn.step % self._size]:
            self._chunks.update(zip(due, self._script.act_ahead(due, self._by_step)))
        return [self._chunks[turn][turn.step % self._size] for turn in turns]

    def final_value(self, turn: Turn) -> float | None:
        return None

    def _by_step(self, chunk: Decision) -> list[Decision]:
        """Splits a script's result into one for each step. The first has its value and extras."""
        actions = self._actions(self._space, chunk.action, ACTIONS)
        log_probs: Sequence[Any] = [None] * self._size
        if chunk.log_prob is not None:
            log_probs = self._steps(chunk.log_prob, (), LOG_PROBS)
        first = Decision(actions[0], log_probs[0], chunk.value, chunk.extras)
        return [first, *map(Decision, actions[1:], log_probs[1:])]

    def _actions(self, space: Space, given: Value, path: str) -> Sequence[Value]:
        """Returns the action of each step, or for a batched script its batch of actions."""
        if (inside := members(space)) is None:
            return self._steps(given, space.shape or (), path)
        if type(given) is list and not self._is_batched:  # a list of whole actions
            self._steps(np.zeros(len(given)), (), path)
            return given[: self._size]
        try:
            parts = split_members(space, given, 0, path)
        except BadValue as bad:
            raise RlrecError(f"{self._name}'s chunk of {bad}") from None
        by_part = [
            self._actions(member, part, f"{path}/{name}")
            for (name, member), part in zip(inside.values(), parts)
        ]
        is_dict = isinstance(space, spaces.Dict)
        return [dict(zip(inside, step)) if is_dict else step for step in zip(*by_part)]

    def _steps(self, given: Value, shape: tuple[int, ...], path: str) -> list[np.ndarray]:
        """Returns the first steps of an array, and raises unless it has enough of this shape."""
        rows, axis = as_numpy(given), int(self._is_batched)
        if rows.ndim <= axis or rows.shape[axis] < self._size or rows.shape[axis + 1 :] != shape:
            wanted = ", ".join(map(str, [*["rows"] * axis, f"{self._size} or more", *shape]))
            raise RlrecError(
                f"{self._name} gave {path} of shape {rows.shape}, where --action-chunk "
                f"{self._size} takes ({wanted})"
            )
        return list(rows.swapaxes(0, axis)[: self._size])
