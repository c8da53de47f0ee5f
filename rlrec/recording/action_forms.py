"""Stored actions as an environment takes them again.

Storage keeps an action's value but not its dtype, which an environment's rounding follows. So each
dtype that the policy may have used gets a try.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces

from rlrec.base.tree import map_leaves
from rlrec.filters.rows import row_of
from rlrec.values.columns import ACTIONS, Block, Schema, paths_under
from rlrec.values.packing import unpack_batch
from rlrec.values.spaces import leaves

ActionForm = Callable[[Any, Any, int], Any]
"""Takes a space, a batch of stored actions and a row, and gives that action."""


def _as_stored(space: Any, batch: Any, row: int, floats: Any = None) -> Any:
    if type(space) is spaces.Discrete and batch.dtype == space.dtype:  # the usual, and quicker
        return batch[row]

    def pick(leaf: np.ndarray, member: Any) -> Any:
        if not isinstance(member, spaces.Box):
            return row_of(member, leaf, row)
        return np.array(leaf[row], floats if leaf.dtype.kind == "f" else None)

    return map_leaves(pick, batch, space)


def _as_float64(space: Any, batch: Any, row: int) -> Any:
    return _as_stored(space, batch, row, np.float64)


def action_forms(space: Any, schema: Schema) -> list[ActionForm]:
    forms: list[ActionForm] = [_as_stored]
    for path, leaf in leaves(space, ACTIONS).items():
        if isinstance(leaf, spaces.Box) and leaf.dtype.kind == "f":
            widened = schema[path].dtype != leaf.dtype.name
            if widened or leaf.dtype != np.float64:
                forms.append(row_of if widened else _as_float64)
    return list(dict.fromkeys(forms))


def stored_actions(space: Any, block: Block) -> Any:
    """As a batch. An absent agent has zeros, which its environment does not read."""
    bare = {path: block[path]._replace(mask=None) for path in paths_under(block, ACTIONS)}
    return unpack_batch(space, bare, ACTIONS)
