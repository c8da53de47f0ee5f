"""A script that JAX can trace, and so compile into a simulator's rollout."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from rlrec.base.errors import RlrecError, UsageError
from rlrec.base.generators import draws_refused
from rlrec.base.optional import require
from rlrec.base.tree import Tree, map_leaves
from rlrec.base.types import JsonObject
from rlrec.policies.batched import Target
from rlrec.policies.policy import Choice, Policy, Task, Turn
from rlrec.policies.script import Decision, Script
from rlrec.values.columns import ACTIONS, EXTRAS, LOG_PROBS, VALUES
from rlrec.values.spaces import map_space
from rlrec.values.types import Value

_MARK = "rlrec_jitted"


def jitted(function: Target | None = None) -> Target:
    """Marks a JAX function as a policy that is compiled into a JAX simulator's rollout.

    Write `@rlrec.jitted` above it, without brackets.

    Args:
        function: A pure function of `(observations, key)`, which returns actions or a `Decision`.
            Both observations and actions have a batch axis. The batch holds one episode, and `key`
            is that episode's for the step. rlrec maps the function over all episodes with `vmap`.

    Returns:
        The same function.
    """
    if not callable(function) or isinstance(function, type):
        raise UsageError("Write @rlrec.jitted above a function, with no arguments.")
    setattr(function, _MARK, True)
    return function


def is_jitted(script: Script) -> bool:
    return hasattr(getattr(script.target, "func", script.target), _MARK)


class JittedPolicy(Policy):
    """Runs a user's `@rlrec.jitted` function.

    A JAX simulator's rollout traces `choose`. Any other loop calls `act`, which compiles it alone.
    """

    runs_user_code = True

    def __init__(self, script: Script, task: Task) -> None:
        self._script, self._space = script, task.action_space
        self._jax = require("jax", "@rlrec.jitted")
        self._at_step = self._jax.jit(
            lambda seen, key, step: self.choose(seen, self._jax.random.fold_in(key, step))
        )

    def choose(self, observation: Value, key: Any) -> tuple[Value, dict[str, Tree]]:
        """Returns one episode's action, and what to store beside it, as JAX arrays."""
        batch = self._jax.tree.map(lambda leaf: leaf[None], observation)
        with draws_refused(self._script.name):
            result = self._script.target(batch, key, **self._script.settings)
        decision = result if type(result) is Decision else Decision(result)
        if isinstance(decision.action, tuple) and not isinstance(self._space, spaces.Tuple):
            raise RlrecError(
                f"{self._script.name} gave a tuple, as Brax's inference function does. Return its "
                "first item, or an rlrec.Decision."
            )
        wanted = map_space(lambda _, space: space, self._space, ACTIONS)
        outputs = {
            name: self._jax.numpy.reshape(each, ()).astype("float32")
            for name, each in ((LOG_PROBS, decision.log_prob), (VALUES, decision.value))
            if each is not None
        }
        if decision.extras:
            outputs[EXTRAS] = map_leaves(self._only_row, dict(decision.extras))
        return map_leaves(self._checked_action, wanted, decision.action), outputs

    def _only_row(self, rows: Any) -> Any:
        if np.shape(rows)[:1] != (1,):
            raise RlrecError(
                f"{self._script.name} gave an extra of shape {np.shape(rows)}. Give it a first "
                "axis of 1, as the observations have."
            )
        return rows[0]

    def _checked_action(self, space: Any, rows: Any) -> Any:
        """Returns the one action in a batch, and raises unless it fits its space."""
        rows, shape = self._jax.numpy.asarray(rows), (1, *space.shape)
        if rows.shape != shape or not np.can_cast(rows.dtype, space.dtype, "same_kind"):
            raise RlrecError(
                f"{self._script.name} gave actions of {rows.dtype} and shape {rows.shape}, where "
                f"{space.dtype} and {shape} are expected. It gets a batch of one observation."
            )
        return rows[0].astype(self._jax.dtypes.canonicalize_dtype(space.dtype))

    def start(self, turn: Turn) -> None:
        turn.state = self._jax.random.PRNGKey(int(turn.rng.integers(2**31)))

    def act(self, turns: Sequence[Turn]) -> Sequence[Choice]:
        choices = [self._at_step(turn.observation, turn.state, turn.step) for turn in turns]
        return [map_leaves(lambda leaf: np.array(leaf)[()], each) for each in choices]

    def describe(self) -> list[JsonObject]:
        return [self._script.describe() | {"packages": ["jax"]}]
