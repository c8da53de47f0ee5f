"""Pieces of plain text for a terminal."""

import re
from collections.abc import Sequence
from typing import Any

from rlrec.base.wording import number
from rlrec.commands.results import Statistics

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


def spread(statistics: Statistics) -> str:
    mean, std, low, high = (number(statistics.get(name)) for name in ("mean", "std", "min", "max"))
    return f"mean {mean}, std {std}, from {low} to {high}"
