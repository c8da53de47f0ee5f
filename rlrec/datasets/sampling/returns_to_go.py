"""The returns-to-go of a dataset's steps, worked out for the rows that are read."""

import numpy as np

from rlrec.datasets.overlay import Added, with_columns
from rlrec.datasets.view import MAX_BLOCK_ROWS, View
from rlrec.values.columns import REWARDS, Column, ColumnType
from rlrec.values.returns import sums_to_go

RETURNS_TO_GO = "returns_to_go"


def with_returns_to_go(view: View, discount: float) -> View:
    """Returns the view with each step's discounted sum of its episode's rewards from there on."""
    # The sums at evenly spaced rows, so that a long episode is summed from its end only once.
    marked: dict[int, np.ndarray] = {}

    def sums(start: int, stop: int) -> np.ndarray:
        rewards = view.read_steps(start, stop, [REWARDS])[REWARDS].values
        is_last = np.diff(view.episodes_at(np.arange(start, stop + 1))) != 0
        return sums_to_go(rewards, discount, is_last, marked.get(stop, 0.0))

    def read(start: int, stop: int) -> Column:
        end = int(view.offsets[view.offsets.searchsorted(stop)])
        marks = range(stop + -stop % MAX_BLOCK_ROWS, end, MAX_BLOCK_ROWS)
        for mark in reversed(marks) if marks and marks[0] not in marked else ():
            if mark not in marked:
                marked[mark] = sums(mark, min(mark + MAX_BLOCK_ROWS, end))[0].copy()
        return Column(sums(start, marks[0] if marks else end)[: stop - start])

    kind = ColumnType("float64", view.schema[REWARDS].shape)
    return with_columns(view, {RETURNS_TO_GO: Added(kind, read)})
