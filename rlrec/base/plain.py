"""Settings as strict JSON, back to the types that they had, and checks of JSON's structure."""

import functools
import math
import os
import re
import types
import typing
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeGuard

import numpy as np

from rlrec.base.errors import RlrecError, UsageError
from rlrec.base.loading import name_of
from rlrec.base.types import Json

MAX_DEPTH = 32
PAIRS_KEY = "%items"
"""The only key of a dict that holds another dict as a list of pairs, because of its keys."""


@dataclass(frozen=True)
class Unrebuildable:
    """Stands in for a Python object in a setting, of which only the `repr` was stored."""

    text: str

    def __repr__(self) -> str:
        return self.text


def to_plain(value: object, depth: int = 0) -> Json:
    """Returns `value` as JSON. Types that JSON lacks become dicts of one key, such as %tuple."""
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
        return dict(items) if are_text and not looks_wrapped else {PAIRS_KEY: items}
    # The memory address is dropped, so that a recipe reads the same in the next process.
    text = name_of(value) if hasattr(value, "__qualname__") else repr(value)
    return {"%object": re.sub(r" at 0x[0-9a-f]+", "", text)}


def from_plain(plain: Json, allow_objects: bool = False) -> Any:
    """Returns the value that `to_plain` was given.

    A Python object in it raises an error or, with `allow_objects`, becomes an `Unrebuildable`.
    """
    inner = functools.partial(from_plain, allow_objects=allow_objects)
    match plain:
        case list():
            return [inner(member) for member in plain]
        case dict() if len(plain) > 1:
            return {key: inner(member) for key, member in plain.items()}
        case {"%float": text}:
            return float(text)
        case {"%none": _}:
            return None
        case {"%tuple": members}:
            return tuple(inner(members))
        case {"%array": [members, dtype]}:
            return np.array(inner(members), dtype)
        case {"%items": items}:
            return dict(inner(items))
        case {"%object": text} if allow_objects:
            return Unrebuildable(text)
        case {"%object": text}:
            raise RlrecError(f"The recipe holds the Python object {text}, which cannot be rebuilt.")
        case dict():
            return {key: inner(member) for key, member in plain.items()}
    return plain


def is_list_of_pairs(plain: Json) -> TypeGuard[list[list[Json]]]:
    return type(plain) is list and all(type(pair) is list and len(pair) == 2 for pair in plain)


def check_shape(value: Json, wanted: Any, where: str) -> None:
    """Raises a `ValueError` unless JSON fits the annotations of a TypedDict or a dataclass.

    `wanted` is that type. The error names the first part that is missing or of another type,
    starting from `where`. Unknown keys are allowed.
    """
    origin, arguments = typing.get_origin(wanted), typing.get_args(wanted)
    if wanted is Any:
        return
    if origin in (types.UnionType, typing.Union):  # the only unions here are `X | None`
        if value is not None:
            check_shape(value, arguments[0], where)
        return
    members = {} if origin else _members(wanted)
    kind = dict if members else origin or wanted
    if type(value) is not kind:
        raise ValueError(f"{where} is {type(value).__name__}, not {kind.__name__}")
    if origin:
        for key, member in value.items() if kind is dict else enumerate(value):
            check_shape(member, arguments[-1], f"{where}[{key!r}]")
    for key, member in members.items():
        if key in value:
            check_shape(value[key], member, f"{where}[{key!r}]")
        elif key not in getattr(wanted, "__optional_keys__", ()):
            raise ValueError(f"{where} lacks {key!r}")


_members = functools.cache(typing.get_type_hints)
