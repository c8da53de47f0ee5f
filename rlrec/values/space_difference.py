"""Where two spaces differ, in words."""

from typing import Any

import numpy as np
from gymnasium import spaces

from rlrec.values.spaces import members, space_to_json


def first_difference(first: Any, second: Any, path: str) -> tuple[str, str, str] | None:
    """What differs, and what it is in each. The order of a Dict's keys makes no difference."""
    one, other = space_to_json(first), space_to_json(second)
    if one["type"] != other["type"]:
        return f"the space of {path}", one["type"], other["type"]
    inside, other_inside = members(first), members(second)
    if inside is not None and other_inside is not None:
        for key, (name, member) in (inside | other_inside).items():
            if key not in inside or key not in other_inside:
                there, here = ("present", "absent") if key in inside else ("absent", "present")
                return f"{path}/{name}", there, here
            if found := first_difference(inside[key][1], member, f"{path}/{name}"):
                return found
        return None
    field = next((field for field in one if one[field] != other[field]), None)
    if field is None:
        return None
    if isinstance(first, spaces.Box) and field in ("low", "high"):
        bounds = getattr(first, field), getattr(second, field)
        index = tuple(np.argwhere(bounds[0] != bounds[1])[0].tolist())
        at = str(list(index)) if index else ""
        return f"the {field} bound of {path}{at}", str(bounds[0][index]), str(bounds[1][index])
    return f"the {field} of {path}", f"{one[field]!s:.200}", f"{other[field]!s:.200}"
