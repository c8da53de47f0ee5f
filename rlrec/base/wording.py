"""Numbers and lists as people read them, in a terminal, a message or a page."""

import itertools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeGuard

from rlrec.base.types import Json

MOST_LISTED = 8
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Removes colour codes and escapes control characters, which a terminal would obey."""
    return _CONTROL.sub(lambda match: ascii(match.group())[1:-1], _COLOUR.sub("", text))


def is_printable(text: object) -> TypeGuard[str]:
    """Returns whether `text` is a string without control characters, apart from newlines."""
    return isinstance(text, str) and text.replace("\n", "").isprintable()


def number(value: Json) -> str:
    """Formats a number, or a list or dict of them, to about four digits. None is a dash."""
    if isinstance(value, list):
        return f"[{', '.join(map(number, value))}]"
    if isinstance(value, dict):
        return f"{{{', '.join(f'{key}: {number(member)}' for key, member in value.items())}}}"
    if isinstance(value, float):
        return f"{value:,.0f}" if 1e4 <= abs(value) < 1e12 else f"{value:.4g}"
    return "-" if value is None else str(value)


def percent(share: float) -> str:
    return f"{share:.1%}"


def with_interval(
    value: Json, interval: Sequence[float] | None, show: Callable[[Json], str] = number
) -> str:
    """Formats a value and its interval, as in 5 (3 to 8). Without a value it returns ""."""
    if value is None:
        return ""
    return f"{show(value)} ({' to '.join(map(show, interval))})" if interval else show(value)


def score_cells(scores: Mapping[str, Json]) -> dict[str, str]:
    """Returns a table's cells for the return, the success rate and any cost, by their headings."""
    mean, rate = scores["returns"]["mean"], scores["success_rate"]
    cells = {
        "mean return (95%)": with_interval(mean, scores["return_interval"]) or "-",
        "success (95%)": with_interval(rate, scores["success_interval"], percent),
    }
    if costs := scores["costs"]:
        cells["mean cost (95%)"] = with_interval(costs["mean"], scores["cost_interval"])
    return cells


def size(count: float | None) -> str:
    """Formats a count of bytes, as in 1.5 MB. None is a dash."""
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
    """Returns the first `most` things with commas between, and how many more there are."""
    remaining = iter(things)
    first = ", ".join(map(str, itertools.islice(remaining, most)))
    more = sum(1 for _ in remaining)
    return f"{first} and {more:,} more" if more else first
