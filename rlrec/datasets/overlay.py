"""A view with further columns, whose rows are worked out as they are read."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from rlrec.datasets.table import Table
from rlrec.datasets.view import View
from rlrec.values.columns import Block, Column, ColumnType, is_episode_path


class Added(NamedTuple):
    """A column that is computed as it is read, and not stored."""

    type: ColumnType
    read: Callable[[int, int], Column]
    """A function that returns the column's rows from a start up to a stop."""


def constant(column: Column) -> Added:
    """Returns an added column whose rows are all in memory."""
    return Added(column.type(), lambda start, stop: column.rows(np.arange(start, stop)))


def with_columns(view: View, added: Mapping[str, Added]) -> View:
    """Returns the episodes of `view` with the `added` columns beside, or in place of, their own."""
    return View.over(_Overlay(view, dict(added)), view.lengths) if added else view


class _Overlay(Table):
    """A table that has the columns of a view, and some more that are computed as they are read."""

    def __init__(self, view: View, added: dict[str, Added]) -> None:
        self._view, self._added = view, added
        self.schema = view.schema | {path: each.type for path, each in added.items()}

    def read(self, paths: Sequence[str], start: int, stop: int) -> Block:
        own = [path for path in paths if path not in self._added]
        is_of_episodes = any(map(is_episode_path, own))
        read = self._view.read_episodes if is_of_episodes else self._view.read_steps
        added = {path: self._added[path].read(start, stop) for path in paths if path not in own}
        return read(start, stop, own) | added

    def release(self) -> None:
        self._view.release()
