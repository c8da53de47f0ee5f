"""Tables and other pieces of plain text for a terminal."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from rlrec.base.wording import number

if TYPE_CHECKING:
    from rlrec.commands.results import Statistics

Row = Sequence[object]
MAX_ROWS = 20
"""How many rows of a long table are printed. --json has them all."""


def table(rows: Sequence[Row], right: Sequence[int] = ()) -> str:
    """Formats rows as aligned columns. The columns whose indices are in `right` align right."""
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
    """Formats statistics as "mean 1, std 2, from 0 to 5"."""
    mean, std, low, high = (number(statistics.get(name)) for name in ("mean", "std", "min", "max"))
    return f"mean {mean}, std {std}, from {low} to {high}"


def more_in_json(count: int) -> str:
    """Returns a line to append to a table that lacks `count` rows, or "" if it lacks none."""
    return f"\n{count:,} more, which --json lists" if count > 0 else ""
