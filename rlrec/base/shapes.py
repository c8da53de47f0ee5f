"""Checking JSON against the annotations of a TypedDict or a dataclass."""

import functools
import types
import typing
from typing import Any


def check_shape(value: Any, wanted: Any, where: str) -> None:
    """Raise a `ValueError` that names the first part of `value` that is missing or of another type.

    Keys that `wanted` does not know are allowed.
    """
    origin, arguments = typing.get_origin(wanted), typing.get_args(wanted)
    if wanted is Any:
        return
    if origin in (types.UnionType, typing.Union):  # always of one type and None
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
