"""The columns that samples are cut from, and the rows of them that a minibatch needs."""

import os
import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from rlrec.base.tree import Tree
from rlrec.datasets.view import View
from rlrec.values.columns import JSON, TEXT, Column, ColumnType, blank, is_episode_path
from rlrec.values.packing import unpack_column
from rlrec.values.schema import merge_types, presence
from rlrec.values.types import Space


class SampledColumn:
    """The rows of one column, or those of a step column followed by an episode column's.

    So the final observations follow the observations of all the steps.
    """

    def __init__(
        self, view: View, *paths: str, space: Space | None = None, is_presence: bool = False
    ) -> None:
        """With `is_presence`, a row is the flag that says whether the stored row is present."""
        first, *others = (view.schema[path] for path in paths if path in view.schema)
        stored = merge_types(first, others[0]) if others else first
        self.view, self.paths = view.with_schema(dict.fromkeys(paths, stored)), paths
        self.is_presence, self._space = is_presence, space
        self.kind = ColumnType("bool") if is_presence else stored
        self._counts = [len(view) if is_episode_path(path) else view.steps for path in paths]
        self.shape = (sum(self._counts), *self.kind.shape)
        self.bytes = self.shape[0] * self.kind.row_bytes
        self.whole: np.ndarray | None = None
        """All the rows, if they are held in memory or mapped from a cache."""

    def blocks(self) -> Iterator[np.ndarray]:
        """Yields all the rows in order, and checks them against their checksums."""
        self.view.check_wide_rows_too()
        for path in self.paths:
            yield from (self._rows_of(block[path]) for _, block in self.view.blocks([path]))

    def hold(self) -> None:
        """Reads all the rows into `whole`."""
        whole, start = blank(self.kind, self.shape[0]), 0
        for values in self.blocks():
            whole[start : start + len(values)] = values
            start += len(values)
        self.whole = self._unpacked(whole)

    def gather(self, rows: np.ndarray, piece_bytes: int, stop: threading.Event) -> np.ndarray:
        """Reads the `rows`, which ascend, in pieces. Once `stop` is set, the rest stay blank."""
        found, at_once = blank(self.kind, len(rows)), piece_bytes // max(1, self.kind.row_bytes)
        border = int(rows.searchsorted(self._counts[0]))
        parts = (rows[:border], found[:border]), (rows[border:] - self._counts[0], found[border:])
        for path, (own, target) in zip(self.paths, parts):
            pieces = self.view.scattered(path, own, max(1, at_once))
            while not stop.is_set():
                with READING:
                    piece = next(pieces, None)
                if piece is None:
                    break
                target[piece[0]] = self._rows_of(piece[1])
        return self._unpacked(found)

    def _rows_of(self, column: Column) -> np.ndarray:
        return presence(column) if self.is_presence else column.values

    def _unpacked(self, rows: np.ndarray) -> np.ndarray:
        return unpack_column(Column(rows, is_json=self.kind.dtype == JSON), self._space)


READING = threading.Lock()
"""Held while a sampler's thread reads. A process that forked then would find HDF5 locked."""
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=READING.acquire, after_in_parent=READING.release, after_in_child=READING.release
    )


def presence_of(view: View, *paths: str) -> SampledColumn | None:
    """Returns the flags of the rows that are present, or None if all are."""
    is_whole = all(path in view.schema and not view.schema[path].masked for path in paths)
    return None if is_whole else SampledColumn(view, *paths, is_presence=True)


class Rows(NamedTuple):
    """An array of several minibatches that is not built yet: which rows of a column it has."""

    column: SampledColumn
    indices: np.ndarray
    """The first axis has an entry for each sample. Further axes are time."""
    is_real: np.ndarray | None = None
    """Flags along the first axes of `indices`. Where one is false, the array has zeros."""
    reduce: Callable[[np.ndarray], np.ndarray] | None = None
    """A last step, such as the sum over an axis of time."""
    values: np.ndarray | None = None
    """The array that `indices` refer to, once it is at hand."""


_PADDING = {TEXT: "", JSON: None}
Cut = dict[str, Tree]
"""The samples of several minibatches. A leaf is `Rows`, or an array with a row for each sample."""


def samples_at(cut: Tree, span: slice) -> Tree:
    """Returns some of the samples of a cut whose `Rows` have their values, in new arrays."""
    kind = type(cut)
    if kind is Rows:
        column, indices, is_real, reduce, values = cut
        rows = values.take(indices[span], 0)
        if is_real is not None:
            rows[~is_real[span]] = _PADDING.get(column.kind.dtype, 0)
        return reduce(rows) if reduce else rows
    if kind is dict:
        return {key: samples_at(part, span) for key, part in cut.items()}
    return tuple(samples_at(part, span) for part in cut) if kind is tuple else cut[span].copy()
