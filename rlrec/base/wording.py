"""Numbers and lists as people read them, in a terminal, a message or a page."""

import itertools
from collections.abc import Iterable
from typing import Any

MOST_LISTED = 8


def is_printable(text: Any) -> bool:
    """Whether it is text, of any number of lines, without control characters."""
    return isinstance(text, str) and text.replace("\n", "").isprintable()


def number(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(number, value))}]"
    if isinstance(value, dict):
        return f"{{{', '.join(f'{key}: {number(member)}' for key, member in value.items())}}}"
    if isinstance(value, float):
        return f"{value:,.0f}" if 1e4 <= abs(value) < 1e12 else f"{value:.4g}"
    return "-" if value is None else str(value)


def size(count: float | None) -> str:
    if count is None:
        return "-"
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if count < 999.5 or unit == "TB":
            break
        count /= 1000
    return f"{count:.3g} {unit}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(things: Iterable[object], most: int = MOST_LISTED) -> str:
    """The first few, with commas between."""
    remaining = iter(things)
    first = ", ".join(map(str, itertools.islice(remaining, most)))
    more = sum(1 for _ in remaining)
    return f"{first} and {more:,} more" if more else first
