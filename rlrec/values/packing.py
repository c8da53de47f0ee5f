"""The values of a space as columns, and columns as values again."""

import copy
import json
import re
from collections.abc import Mapping, Sequence

import numpy as np
from gymnasium import spaces

from rlrec.base.errors import Notify
from rlrec.values.columns import Block, Column, spread, text_array
from rlrec.values.infos import pack_values
from rlrec.values.jsontext import dumps, from_json
from rlrec.values.numbers import BadValue, show, stack
from rlrec.values.ragged import decode_ragged, encode_ragged
from rlrec.values.snapshot import snapshot_info
from rlrec.values.spaces import (
    ARRAY_SPACES,
    RAGGED_SPACES,
    AgentDict,
    map_space,
    members,
    split_members,
)
from rlrec.values.types import Batch, Space, Value

_UNSTORABLE_TEXT = re.compile("[\0\ud800-\udfff]")


def pack_rows(space: Space, rows: Sequence[Value], root: str, notify: Notify) -> Block:
    """Returns a column under `root` for each leaf of `space`, with a row for each value."""
    inside = members(space)
    if inside is None:
        return {root: pack_leaf(space, rows, root, notify)}
    split = [split_members(space, value, row, root) for row, value in enumerate(rows)]
    block: Block = {}
    for index, (name, member) in enumerate(inside.values()):
        pack = _pack_present_rows if isinstance(space, AgentDict) else pack_rows
        block |= pack(member, [parts[index] for parts in split], f"{root}/{name}", notify)
    return block


def _pack_present_rows(space: Space, rows: list[Value], root: str, notify: Notify) -> Block:
    """Turns one agent's values into columns, with a masked row for each None."""
    present = np.array([row is not None for row in rows])
    # A sample gives the columns their types where no row is present.
    values = [row for row in rows if row is not None] or [copy.deepcopy(space).sample()]
    try:
        block = pack_rows(space, values, root, notify)
    except BadValue as bad:
        bad.row = int(np.flatnonzero(present)[bad.row])
        raise
    if present.all():
        return block
    return {path: spread(each.rows(slice(present.sum())), present) for path, each in block.items()}


def pack_leaf(
    space: Space, rows: Sequence[Value] | np.ndarray, path: str, notify: Notify
) -> Column:
    """Returns the values of a space that is neither a Dict nor a Tuple as one column."""
    if isinstance(space, ARRAY_SPACES):
        values = stack(rows, space.shape, np.dtype(space.dtype), path)
        if values.dtype != space.dtype:
            notify(
                "widened " + path.replace("episodes/final_", ""),
                f"{path} has values that its space's {space.dtype} cannot hold, "
                f"so it is stored as {values.dtype}.",
            )
        return Column(values)
    if isinstance(space, RAGGED_SPACES):
        encoded = (encode_ragged(space, value, row, path) for row, value in enumerate(rows))
        return Column(text_array(map(dumps, encoded)), is_json=True)
    others = (row for row, value in enumerate(rows) if not isinstance(value, str))
    if (row := next(others, None)) is None:
        if any(map(_UNSTORABLE_TEXT.search, rows)):
            return Column(text_array(map(dumps, rows)), is_json=True)
        return Column(text_array(map(str, rows)))
    if isinstance(space, spaces.Text):
        raise BadValue(row, path, f"is {show(rows[row])}, not text")
    return pack_values([snapshot_info(value) for value in rows], path, notify)


def unpack_batch(space: Space, block: Mapping[str, Column], root: str) -> Batch:
    """Returns the columns under `root` as dicts and tuples of arrays, shaped like `space`."""
    return map_space(lambda path, leaf: unpack_column(block[path], leaf), space, root)


def unpack_column(column: Column, space: Space | None = None) -> np.ndarray:
    """Returns a column as users get it, with JSON decoded into objects and absent rows masked."""
    values = column.values
    if column.is_json and isinstance(space, RAGGED_SPACES):
        values = text_array(text and decode_ragged(space, json.loads(text)) for text in values)
    elif column.is_json:
        values = text_array(from_json(text) if text else None for text in values)
    if column.mask is None:
        return values
    absent = np.broadcast_to(~column.mask.reshape(-1, *[1] * (values.ndim - 1)), values.shape)
    return np.ma.MaskedArray(values, absent.copy())
