"""Spaces for a file that has none, from its arrays."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from rlrec.base.errors import RlrecError
from rlrec.base.tree import nest
from rlrec.formats.importing.rows import Rows
from rlrec.values.columns import ACTIONS, OBSERVATIONS
from rlrec.values.spaces import widest_box
from rlrec.values.types import Space

_AllActions = Callable[[], Iterable[np.ndarray]]


def spaces_of(arrays: Mapping[str, Rows], actions: _AllActions) -> tuple[Space, Space]:
    """Returns the observation space and the action space that fit arrays, given by column path.

    `actions` reads all the actions in blocks. It is called only if an action is one whole number.
    """
    found = {path: _leaf_space(path, array, actions) for path, array in arrays.items()}
    return _as_space(nest(found, OBSERVATIONS)), _as_space(nest(found, ACTIONS))


def _leaf_space(path: str, array: Rows, actions: _AllActions) -> Space:
    """Returns a Sequence for ragged rows, a Discrete for whole-number actions, or else a Box."""
    dtype, shape = array.dtype, array.shape[1:]
    first = array[:1][0] if dtype.kind == "O" else None
    if (
        path != ACTIONS
        and isinstance(first, np.ndarray)
        and first.dtype.kind in "biuf"
        and first.ndim == 1
    ):
        return spaces.Sequence(widest_box((), first.dtype), stack=True)
    if dtype.kind not in "biuf":
        raise RlrecError(
            f"{path} holds no numbers, but such as {array[:1].tolist()[0]!r:.60}, so its space is "
            "unknown. Give --env."
        )
    dtype = dtype.newbyteorder("=")
    if dtype.kind in "iu" and path == ACTIONS and shape in ((), (1,)):
        lows, highs = zip(*((int(block.min()), int(block.max())) for block in actions()))
        first = min(0, *lows)
        if max(highs) - first < np.iinfo(np.int64).max:
            return spaces.Discrete(max(highs) - first + 1, start=first)
    return widest_box(shape, dtype)


def _as_space(tree: Space | dict[str, Any]) -> Space:
    """Returns nested dicts of spaces as a Dict space."""
    if not isinstance(tree, dict):
        return tree
    return spaces.Dict([(key, _as_space(member)) for key, member in tree.items()])
