"""Stored actions as an environment takes them again.

Storage keeps an action's value but not its dtype, which an environment's rounding follows. So each
dtype that the policy may have used gets a try.
"""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import DTypeLike

from rlrec.base.tree import map_leaves
from rlrec.datasets.contents import Contents
from rlrec.filters.chain import FilterChain
from rlrec.policies.policy import NO_OUTPUTS, Outputs, Policy, Turn
from rlrec.values.batches import row_of
from rlrec.values.columns import ACTIONS, Block, Schema, paths_under
from rlrec.values.packing import unpack_batch
from rlrec.values.spaces import leaves
from rlrec.values.types import Batch, Space, Value

_MOST_BLOCK_ROWS = 4096
ActionForm = Callable[[Space, Batch, int], Value]
"""A function of a space, a batch of stored actions and a row, which returns that action."""


def _as_stored(space: Space, batch: Batch, row: int, floats: DTypeLike | None = None) -> Value:
    """Returns one row of a batch of stored actions, with float Boxes cast to `floats` if given."""
    if type(space) is spaces.Discrete and batch.dtype == space.dtype:  # the usual, and quicker
        return batch[row]

    def pick(leaf: np.ndarray, member: Space) -> Value:
        if not isinstance(member, spaces.Box):
            return row_of(member, leaf, row)
        return np.array(leaf[row], floats if leaf.dtype.kind == "f" else None)

    return map_leaves(pick, batch, space)


def _as_float64(space: Space, batch: Batch, row: int) -> Value:
    return _as_stored(space, batch, row, np.float64)


def action_forms(space: Space, schema: Schema) -> list[ActionForm]:
    """Returns functions that read a stored action, one for each dtype that it may have had.

    Storage does not keep the dtype that the environment got, so a replay tries each.
    """
    forms: list[ActionForm] = [_as_stored]
    for path, leaf in leaves(space, ACTIONS).items():
        if isinstance(leaf, spaces.Box) and leaf.dtype.kind == "f":
            widened = schema[path].dtype != leaf.dtype.name
            if widened or leaf.dtype != np.float64:
                forms.append(row_of if widened else _as_float64)
    return list(dict.fromkeys(forms))


def stored_actions(space: Space, block: Block) -> Batch:
    """Returns a block's actions as a batch, with zeros for an agent that is absent."""
    bare = {path: block[path]._replace(mask=None) for path in paths_under(block, ACTIONS)}
    return unpack_batch(space, bare, ACTIONS)


class StoredActions(Policy):
    """A policy that replays a dataset's actions in a single environment.

    An episode's number is its index in the dataset.
    """

    # So that the global generators are seeded for each episode, as they may have been at first.
    runs_user_code = True

    def __init__(
        self,
        contents: Contents,
        reading: AbstractContextManager[object],
        filters_of: Callable[[int], FilterChain],
    ) -> None:
        """`reading` is a lock on the dataset. `filters_of` gives an episode's filters by number."""
        self._contents, self._view, self._space = contents, contents.view, contents.action_space
        self._reading, self._filters_of = reading, filters_of
        self.forms = action_forms(self._space, self._view.schema)
        """The ways to give a stored action to the environment. The first is the one in use."""
        self._paths = paths_under(self._view.schema, ACTIONS)
        self._block_rows = min(_MOST_BLOCK_ROWS, self._view.block_rows(self._paths))
        self._block = functools.lru_cache(2)(self._read_block)

    def _read_block(self, index: int) -> Batch:
        start = index * self._block_rows
        with self._reading:
            stop = min(start + self._block_rows, self._view.steps)
            return stored_actions(self._space, self._view.read_steps(start, stop, self._paths))

    def start(self, turn: Turn) -> None:
        """Notes the episode's first row, and how to undo any filter that changed its actions."""
        chain = self._filters_of(turn.number)
        restore = chain.start().restore_action if "actions" in chain.changes else None
        turn.state = self._view.offsets.item(turn.number), restore

    def act(self, turns: Sequence[Turn]) -> Sequence[tuple[Value, Outputs]]:
        """Returns the stored action for the episode's current step, as the environment took it."""
        (turn,) = turns
        first_row, restore = turn.state
        index, row = divmod(first_row + turn.step, self._block_rows)
        action = self.forms[0](self._space, self._block(index), row)
        if agents := self._contents.agents:
            acting = turn.own_environment("A replay").get_wrapper_attr("agents")
            action = {agent: action[agent] if agent in acting else None for agent in agents}
        return ((restore(action) if restore else action, NO_OUTPUTS),)

    def describe(self) -> list[dict[str, Any]]:
        return [dict(source["policy"]) for source in self._contents.manifest.sources]
