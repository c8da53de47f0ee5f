"""Values of a space as one batch, and back, with no check and no change of dtype."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from rlrec.values.columns import text_array
from rlrec.values.spaces import ARRAY_SPACES, members


def stack_rows(space: Any, values: Sequence[Any]) -> Any:
    """Nested like the space. A leaf that is no array, such as text, is an array of objects."""
    if (inside := members(space)) is None:
        return np.array(values) if isinstance(space, ARRAY_SPACES) else text_array(values)
    parts = {key: stack_rows(s, [each[key] for each in values]) for key, (_, s) in inside.items()}
    return parts if isinstance(space, spaces.Dict) else tuple(parts.values())


def unstack_rows(space: Any, batch: Any) -> list[Any]:
    """The other way round."""
    if (inside := members(space)) is None:
        return list(batch)
    rows = zip(*(unstack_rows(member, batch[key]) for key, (_, member) in inside.items()))
    return [dict(zip(inside, row)) if isinstance(space, spaces.Dict) else row for row in rows]
