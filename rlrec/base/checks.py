"""Checks of arguments that many functions share."""

import operator
from typing import Any

from rlrec.base.errors import UsageError


def whole_number(value: Any, name: str, least: int, most: int = 2**62) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        number = None
    if number is None or isinstance(value, bool) or number < least:
        raise UsageError(f"{name} takes a whole number from {least} up, not {value!r}.")
    if number > most:
        raise UsageError(f"{name} takes a whole number from {least} to {most:,}, not {number:,}.")
    return number


def as_tuple(value: Any) -> tuple[Any, ...]:
    """Nothing, one thing or a list of things, as a tuple."""
    if value is None:
        return ()
    return tuple(value) if isinstance(value, list | tuple) else (value,)


def check_flag(name: str, value: Any) -> None:
    if value not in (True, False):
        raise UsageError(f"{name} takes true or false, not {value!r}.")
