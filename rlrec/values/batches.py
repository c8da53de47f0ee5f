"""Joining the values of a space into a batch, and splitting a batch into values."""

from collections.abc import Sequence

import numpy as np
from gymnasium import spaces

from rlrec.base.errors import RlrecError
from rlrec.base.tree import map_leaves, part_at
from rlrec.values.columns import text_array
from rlrec.values.numbers import BadValue, as_array, map_by_dtype, narrowed_if_exact, show
from rlrec.values.snapshot import snapshot
from rlrec.values.spaces import ARRAY_SPACES, leaves_by_keys, members, split_members
from rlrec.values.types import Batch, Space, Value


def stack_rows(space: Space, values: Sequence[Value]) -> Batch:
    """Stacks values of a space into a batch, unchecked and in their own dtypes."""
    if (inside := members(space)) is None:
        return np.array(values) if isinstance(space, ARRAY_SPACES) else text_array(values)
    parts = {key: stack_rows(s, [each[key] for each in values]) for key, (_, s) in inside.items()}
    return parts if isinstance(space, spaces.Dict) else tuple(parts.values())


def unstack_rows(space: Space, batch: Batch, path: str) -> list[Value]:
    """Returns the values in a batch. Raises BadValue unless all its parts have as many rows."""
    if (inside := members(space)) is None:
        if not np.iterable(batch):
            raise BadValue(0, path, f"is {show(batch)}, not a batch")
        return list(batch)
    parts = [
        unstack_rows(member, part, f"{path}/{name}")
        for (name, member), part in zip(inside.values(), split_members(space, batch, 0, path))
    ]
    if len(counts := sorted(set(map(len, parts)))) > 1:
        raise BadValue(0, path, f"has parts of {counts[0]:,} and of {counts[-1]:,} rows")
    rows = list(zip(*parts))
    return [dict(zip(inside, row)) for row in rows] if isinstance(space, spaces.Dict) else rows


def batch_of(space: Space, values: Sequence[Value]) -> Batch:
    """Returns values as a checked batch, in the space's dtypes where those hold them exactly."""
    try:
        return _batch_of(space, values, "value")
    except BadValue as bad:
        raise RlrecError(f"The {bad}.") from None


def _batch_of(space: Space, values: Sequence[Value], path: str) -> Batch:
    if (inside := members(space)) is not None:
        rows = [split_members(space, value, row, path) for row, value in enumerate(values)]
        parts = {
            key: _batch_of(member, [each[index] for each in rows], f"{path}/{name}")
            for index, (key, (name, member)) in enumerate(inside.items())
        }
        return parts if isinstance(space, spaces.Dict) else tuple(parts.values())
    if not isinstance(space, ARRAY_SPACES):
        return text_array(values)
    arrays = [as_array(value, space.shape, row, path) for row, value in enumerate(values)]
    return narrowed_if_exact(np.array(arrays).reshape(len(arrays), *space.shape), space.dtype)


def row_of(space: Space, batch: Batch, index: int) -> Value:
    """Returns a copy of one value of a batch, in dtypes that do not depend on the other rows."""

    def copied(leaf: np.ndarray, member: Space) -> Value:
        if not isinstance(member, ARRAY_SPACES):
            return snapshot(leaf[index])
        row = map_by_dtype(np.copy, leaf[index : index + 1], member.dtype)
        return row[0, ...] if isinstance(member, spaces.Box) else row[0]

    return map_leaves(copied, batch, space)


def count_rows(space: Space, batch: Batch) -> int:
    return next((len(part_at(batch, path)) for path, _ in leaves_by_keys(space)), 0)
