"""Settings as strict JSON, and back with the types that they had."""

import math
import os
import re
from collections.abc import Mapping
from typing import Any, TypeGuard

import numpy as np

from rlrec.base.errors import RlrecError, UsageError
from rlrec.base.loading import name_of

MAX_DEPTH = 32
ITEMS = "%items"
"""The one key of a dict that stands for another, which it holds as a list of pairs."""


def to_plain(value: Any, depth: int = 0) -> Any:
    """`value` as JSON. What JSON lacks is wrapped in a dict whose one key starts with `%`."""
    if depth > MAX_DEPTH:
        raise UsageError(f"A setting is nested more than {MAX_DEPTH} deep. Flatten it.")
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"%float": str(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, list | tuple):
        members = [to_plain(member, depth + 1) for member in value]
        return members if isinstance(value, list) else {"%tuple": members}
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return {"%array": [to_plain(value.tolist()), value.dtype.name]}
    if isinstance(value, Mapping):
        items = [[to_plain(key), to_plain(member, depth + 1)] for key, member in value.items()]
        are_text = all(isinstance(key, str) for key in value)
        looks_wrapped = are_text and len(value) == 1 and next(iter(value)).startswith("%")
        return dict(items) if are_text and not looks_wrapped else {ITEMS: items}
    # Without its address, so that the same recipe reads the same in the next process.
    text = name_of(value) if hasattr(value, "__qualname__") else repr(value)
    return {"%object": re.sub(r" at 0x[0-9a-f]+", "", text)}


def from_plain(plain: Any) -> Any:
    match plain:
        case list():
            return [from_plain(member) for member in plain]
        case dict() if len(plain) > 1:
            return {key: from_plain(member) for key, member in plain.items()}
        case {"%float": text}:
            return float(text)
        case {"%none": _}:
            return None
        case {"%tuple": members}:
            return tuple(from_plain(members))
        case {"%array": [members, dtype]}:
            return np.array(from_plain(members), dtype)
        case {"%items": items}:
            return dict(from_plain(items))
        case {"%object": text}:
            raise RlrecError(f"The recipe holds the Python object {text}, which cannot be rebuilt.")
        case dict():
            return {key: from_plain(member) for key, member in plain.items()}
    return plain


def is_list_of_pairs(plain: Any) -> TypeGuard[list[list[Any]]]:
    return type(plain) is list and all(type(pair) is list and len(pair) == 2 for pair in plain)
