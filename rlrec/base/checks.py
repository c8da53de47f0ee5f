"""Checks of arguments that many functions share."""

import math
import operator
from collections.abc import Collection
from numbers import Real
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


def as_tuple(value: object) -> tuple[Any, ...]:
    """Returns the members of a list or tuple, `(value,)` for anything else, and `()` for None."""
    if value is None:
        return ()
    return tuple(value) if isinstance(value, list | tuple) else (value,)


def check_flag(name: str, value: object) -> None:
    if value not in (True, False):
        raise UsageError(f"{name} takes true or false, not {value!r}.")


def lenient_flag(name: str, value: object) -> bool:
    """Returns `bool(value)`, but refuses text, since Python takes "false" as true."""
    if isinstance(value, str):
        check_flag(name, value)
    return bool(value)


def real_number(
    value: object, name: str, least: float = -math.inf, most: float = math.inf
) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not least <= float(value) <= most:
        span = f" from {least:g} to {most:g}" if math.isfinite(least) else ""
        raise UsageError(f"{name} takes a number{span}, not {value!r}.")
    return float(value)


def check_flags(**flags: object) -> None:
    """Refuses any value but a boolean, so that the text "false" never trusts code or overwrites."""
    for name, value in flags.items():
        check_flag("--" + name.replace("_", "-"), value)


def one_of(value: str, name: str, choices: Collection[str]) -> str:
    if value not in choices:
        raise UsageError(f"{name} is one of {', '.join(choices)}, not {value!r}.")
    return value
