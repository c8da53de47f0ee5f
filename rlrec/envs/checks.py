"""Checks of single settings."""

import numbers
from typing import Any

from rlrec.base.errors import UsageError


def check_whole(name: str, value: Any, least: int, most: int) -> None:
    is_whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if not is_whole or not least <= value <= most:
        raise UsageError(f"{name} takes a whole number from {least} to {most:,}, not {value!r}.")


def check_flag(name: str, value: Any) -> None:
    if value not in (True, False):
        raise UsageError(f"{name} takes true or false, not {value!r}.")
