"""Values of a space as one batch, and back, with no change of dtype."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from rlrec.values.columns import text_array
from rlrec.values.numbers import BadValue, show
from rlrec.values.ragged import split_members
from rlrec.values.spaces import ARRAY_SPACES, members


def stack_rows(space: Any, values: Sequence[Any]) -> Any:
    """Nested like the space. A leaf that is no array, such as text, is an array of objects."""
    if (inside := members(space)) is None:
        return np.array(values) if isinstance(space, ARRAY_SPACES) else text_array(values)
    parts = {key: stack_rows(s, [each[key] for each in values]) for key, (_, s) in inside.items()}
    return parts if isinstance(space, spaces.Dict) else tuple(parts.values())


def unstack_rows(space: Any, batch: Any, path: str) -> list[Any]:
    """The other way round. Raises BadValue unless each part of the space has as many rows."""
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
