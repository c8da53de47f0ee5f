"""Reading the columns, a block of whole episodes at a time."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from rlrec.base.errors import Notify
from rlrec.formats.arrays.columns import Columns
from rlrec.formats.importing.file import Array
from rlrec.formats.importing.rows import block_rows
from rlrec.formats.importing.source import absent, file_rewards, masked
from rlrec.values import columns
from rlrec.values.columns import (
    OBSERVATIONS,
    REWARDS,
    Block,
    Column,
    final_path,
    paths_under,
)
from rlrec.writing.derive import EpisodeBlocks
from rlrec.writing.encoder import Encoder


class PieceReader:
    def __init__(
        self, found: Columns, spaces: tuple[Any, Any], notify: Notify, is_own: bool
    ) -> None:
        self._found, self._ends, self._is_own = found, found.ends, is_own
        self._encode = Encoder(spaces, notify).file_column

    def __iter__(self) -> Iterator[EpisodeBlocks]:
        stops = self._ends.stops
        size = block_rows(array.rows for array in self._found.steps.values())
        episode = start = 0
        while episode < len(stops):
            last = max(episode + 1, int(stops.searchsorted(start + size, "right")))
            stop = int(stops[last - 1])
            if stop - start <= size:
                steps = self._steps(start, stop)
                yield EpisodeBlocks(steps, self._episodes(episode, last, start, steps))
            else:
                for first in range(start, stop, size):
                    yield EpisodeBlocks(steps := self._steps(first, min(first + size, stop)), {})
                yield EpisodeBlocks({}, self._episodes(episode, last, start, steps))
            episode, start = last, stop

    def _read(self, path: str, array: Array, rows: slice) -> Column:
        mask = None if array.mask is None else array.mask[rows]
        if path == REWARDS:
            return file_rewards(array.rows[rows], mask, self._is_own)
        return masked(self._encode(path, array.rows[rows], array.is_json), mask)

    def _steps(self, start: int, stop: int) -> Block:
        ends, count = self._ends, stop - start
        block = {
            path: self._read(path, array, slice(start, stop))
            for path, array in self._found.steps.items()
        }
        if REWARDS not in block:
            block[REWARDS] = file_rewards(np.zeros(count), np.zeros(count, bool), self._is_own)
        ending = slice(*ends.stops.searchsorted((start, stop), "right"))
        for path, flags in (
            (columns.TERMINATEDS, ends.terminated),
            (columns.TRUNCATEDS, ends.truncated),
        ):
            block[path] = Column(np.zeros(count, bool))
            block[path].values[ends.stops[ending] - 1 - start] = flags[ending]
        return block

    def _episodes(self, first: int, last: int, start: int, steps: Block) -> Block:
        rows, count = slice(first, last), last - first
        block = {
            columns.LENGTHS: Column(np.diff(self._ends.stops[rows], prepend=start)),
            columns.SEEDS: Column(np.zeros(count, np.int64), np.zeros(count, bool)),
            columns.UNFINISHED: Column(np.zeros(count, bool)),
            columns.SOURCES: Column(np.zeros(count, np.int32)),
            **{final_path(p): absent(steps[p], count) for p in paths_under(steps, OBSERVATIONS)},
            **{path: self._read(path, each, rows) for path, each in self._found.episodes.items()},
        }
        unfinished = block[columns.UNFINISHED].values | self._ends.unfinished[rows]
        return block | {columns.UNFINISHED: Column(unfinished)}
