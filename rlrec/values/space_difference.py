"""Where two spaces differ, in words, and a space that holds both."""

from typing import Any

import numpy as np
from gymnasium import spaces

from rlrec.values.columns import ACTIONS, OBSERVATIONS
from rlrec.values.spaces import members, space_to_json
from rlrec.values.types import Space

Difference = tuple[str, str, str]
"""The thing in which two spaces differ, its value in the first, and its value in the second."""
_BOUNDS = ("low", "high")


def pair_difference(
    first: tuple[Space, Space], second: tuple[Space, Space], bounds: bool
) -> Difference | None:
    """Returns the first difference between two (observation space, action space) pairs, or None.

    The bounds of a Box count only with `bounds`.
    """
    found = map(first_difference, first, second, (OBSERVATIONS, ACTIONS), (bounds, bounds))
    return next(filter(None, found), None)


def first_difference(
    first: Space, second: Space, path: str, bounds: bool = True
) -> Difference | None:
    """Returns the first difference between two spaces, or None.

    The order of a Dict's keys does not count. The bounds of a Box count only with `bounds`.
    """
    one, other = space_to_json(first), space_to_json(second)
    kinds = [each["type"] + (" of agents" if "agents" in each else "") for each in (one, other)]
    if kinds[0] != kinds[1]:
        return f"the space of {path}", kinds[0], kinds[1]
    inside, other_inside = members(first), members(second)
    if inside is not None and other_inside is not None:
        for key, (name, member) in (inside | other_inside).items():
            if key not in inside or key not in other_inside:
                there, here = ("present", "absent") if key in inside else ("absent", "present")
                return f"{path}/{name}", there, here
            if found := first_difference(inside[key][1], member, f"{path}/{name}", bounds):
                return found
        return None
    compared = [field for field in one if bounds or field not in _BOUNDS]
    field = next((field for field in compared if one[field] != other[field]), None)
    if field is None:
        return None
    if isinstance(first, spaces.Box) and field in _BOUNDS:
        sides = getattr(first, field), getattr(second, field)
        index = tuple(np.argwhere(sides[0] != sides[1])[0].tolist())
        at = str(list(index)) if index else ""
        return f"the {field} bound of {path}{at}", str(sides[0][index]), str(sides[1][index])
    return f"the {field} of {path}", f"{one[field]!s:.200}", f"{other[field]!s:.200}"


def with_widest_bounds(first: Space, second: Any) -> Space:
    """Returns the space that holds two spaces which differ only in their bounds."""
    if isinstance(first, spaces.Box):
        low, high = np.minimum(first.low, second.low), np.maximum(first.high, second.high)
        return spaces.Box(np.asarray(low), np.asarray(high), first.shape, first.dtype.type)
    if isinstance(first, spaces.Dict):
        return type(first)([(key, with_widest_bounds(first[key], second[key])) for key in first])
    if isinstance(first, spaces.Tuple):
        return spaces.Tuple(map(with_widest_bounds, first, second))
    return first
