"""Values of changing shape (Sequence, Graph and OneOf) as JSON that their space explains."""

from typing import Any

import numpy as np
from gymnasium import spaces

from rlrec.base.types import Json
from rlrec.values.jsontext import from_json, to_json
from rlrec.values.numbers import BadValue, as_array, fit, show
from rlrec.values.snapshot import snapshot_info
from rlrec.values.spaces import ARRAY_SPACES, members, split_members
from rlrec.values.types import Space, Value

_LINKS = spaces.Box(0, np.iinfo(np.int32).max, (2,), np.int32)


def encode_ragged(space: Space, value: Value, row: int, path: str) -> Json:
    """Returns a value of a Sequence, Graph or OneOf space as JSON, or raises BadValue."""
    try:
        return _encode(space, value, row, path, stacked=0)
    except (TypeError, ValueError, IndexError, AttributeError) as error:
        raise BadValue(row, path, f"is {show(value)}, which does not fit {space}") from error


def _encode(space: Space, value: Value, row: int, path: str, stacked: int) -> Json:
    """Returns a value as JSON. A Graph or a stacked Sequence adds `stacked` axes to each leaf."""
    if (inside := members(space)) is not None:
        parts = split_members(space, value, row, path)
        return [
            _encode(member, part, row, f"{path}/{name}", stacked)
            for (name, member), part in zip(inside.values(), parts)
        ]
    if isinstance(space, ARRAY_SPACES):
        shape = (*np.shape(value)[:stacked], *space.shape)
        return fit(as_array(value, shape, row, path), np.dtype(space.dtype)).tolist()
    if stacked:  # Gymnasium stacks the values of all other spaces as a tuple
        return [_encode(space, each, row, path, stacked - 1) for each in value]
    if isinstance(space, spaces.Sequence):
        if space.stack:
            return _encode(space.feature_space, value, row, path, 1)
        return [_encode(space.feature_space, each, row, path, 0) for each in value]
    if isinstance(space, spaces.OneOf):
        index, chosen = value
        return [int(index), _encode(space.spaces[index], chosen, row, path, 0)]
    if isinstance(space, spaces.Graph):
        return [
            None if part is None else _encode(member, part, row, path, 1)
            for member, part in zip(_graph_spaces(space), value, strict=True)
        ]
    return str(value) if isinstance(space, spaces.Text) else to_json(snapshot_info(value))


def decode_ragged(space: Space, plain: Json, stacked: int = 0) -> Value:
    """Returns the value that `encode_ragged` turned into `plain`."""
    if (inside := members(space)) is not None:
        parts = [decode_ragged(s, part, stacked) for (_, s), part in zip(inside.values(), plain)]
        return dict(zip(inside, parts)) if isinstance(space, spaces.Dict) else tuple(parts)
    if isinstance(space, ARRAY_SPACES):
        array = _array(plain, np.dtype(space.dtype))
        array = array.reshape((len(plain), *space.shape) if stacked else space.shape)
        return array[()] if isinstance(space, spaces.Discrete) else array
    if stacked:
        return tuple(decode_ragged(space, each, stacked - 1) for each in plain)
    if isinstance(space, spaces.Sequence):
        if space.stack:
            return decode_ragged(space.feature_space, plain, 1)
        return tuple(decode_ragged(space.feature_space, each) for each in plain)
    if isinstance(space, spaces.OneOf):
        return np.int64(plain[0]), decode_ragged(space.spaces[plain[0]], plain[1])
    if isinstance(space, spaces.Graph):
        parts = [
            None if part is None else decode_ragged(member, part, 1)
            for member, part in zip(_graph_spaces(space), plain)
        ]
        return spaces.GraphInstance(*parts)
    return plain if isinstance(space, spaces.Text) else from_json(plain)


def _array(plain: Json, dtype: np.dtype) -> np.ndarray:
    """Returns numbers from JSON as an array of `dtype`, or of a wider one if they need it."""
    # NumPy would make floats of a list that has integers on both sides of 2**63.
    if dtype == np.uint64 and (exact := np.array(plain, object)).size and exact.max() >= 2**63:
        return exact.astype(dtype)
    return fit(np.array(plain), dtype)


def _graph_spaces(space: spaces.Graph) -> tuple[Any, ...]:
    return space.node_space, space.edge_space, _LINKS
