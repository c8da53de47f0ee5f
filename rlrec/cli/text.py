"""Pieces of plain text for a terminal."""

import re
from collections.abc import Sequence
from typing import Any

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Text from a dataset or an environment must not command the terminal."""
    return _CONTROL.sub(lambda match: ascii(match.group())[1:-1], _COLOUR.sub("", text))


def table(rows: Sequence[Sequence[Any]], right: Sequence[int] = ()) -> str:
    """Aligned columns. Those numbered in `right` are aligned to the right."""
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells)]
    return "\n".join(
        "  ".join(
            cell.rjust(width) if index in right else cell.ljust(width)
            for index, (cell, width) in enumerate(zip(row, widths))
        ).rstrip()
        for row in cells
    )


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


def spread(statistics: dict[str, Any]) -> str:
    mean, std, low, high = (number(statistics[name]) for name in ("mean", "std", "min", "max"))
    return f"mean {mean}, std {std}, from {low} to {high}"
