"""Reading a dataset an episode at a time, and an episode in blocks, in bounded memory."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from rlrec.datasets.view import View
from rlrec.formats.exporting.job import Job
from rlrec.values.columns import TERMINATEDS, Block, final_path, rows_of


@dataclass
class EpisodeRows:
    """One episode that is being exported."""

    index: int
    length: int
    row: Block
    """The episode's row of the episode columns."""
    _view: View
    _steps: Block | None
    """All the episode's steps, or None if it may be too long to hold in memory."""
    _on_read: Callable[[Block], None]

    def blocks(self, paths: Sequence[str]) -> Iterator[Block]:
        """Yields the episode's steps, in blocks that have at least the columns `paths`."""
        if self._steps is not None:
            yield self._steps
            return
        start = int(self._view.offsets[self.index])
        for _, block in self._view.step_blocks(paths, start, start + self.length):
            yield block
            self._on_read(block)

    def values(self, path: str) -> Iterator[np.ndarray]:
        return (block[path].values for block in self.blocks([path]))

    def with_final(self, path: str) -> Iterator[np.ndarray]:
        """Yields a leaf of the observations in blocks, and last its final observation."""
        yield from self.values(path)
        yield self.row[final_path(path)].values

    @property
    def terminated(self) -> bool:
        if self._steps is not None:
            return bool(self._steps[TERMINATEDS].values[-1])
        stop = int(self._view.offsets[self.index + 1])
        return bool(self._view.read_steps(stop - 1, stop, [TERMINATEDS])[TERMINATEDS].values[0])


class _ProgressMeter:
    """Reports progress by the bytes read, since a long episode is read once for each column."""

    def __init__(self, job: Job, paths: Sequence[str], first: int, last: int) -> None:
        self._job, self._paths, self._first, self._last = job, paths, first, last
        self._bytes = 0

    def __call__(self, block: Block) -> None:
        schema = self._job.view.schema
        self._bytes += sum(len(each.values) * schema[p].row_bytes for p, each in block.items())
        steps = self._bytes // sum(schema[path].row_bytes for path in self._paths)
        self._job.report(min(self._first + steps, self._last))


def each_episode(job: Job, paths: Sequence[str]) -> Iterator[EpisodeRows]:
    """Yields each episode, whose step columns `paths` can be read, and reports progress."""
    view, paths = job.view, list(dict.fromkeys([*paths, TERMINATEDS]))
    for start, stop in view.groups():
        offsets = view.offsets[start : stop + 1].tolist()
        rows = view.read_episodes(start, stop)
        steps = view.read_steps(offsets[0], offsets[-1], paths) if stop - start > 1 else None
        for at, (first, last) in enumerate(itertools.pairwise(offsets)):
            span = slice(first - offsets[0], last - offsets[0])
            own = None if steps is None else rows_of(steps, span)
            row, meter = rows_of(rows, slice(at, at + 1)), _ProgressMeter(job, paths, first, last)
            yield EpisodeRows(start + at, last - first, row, view, own, meter)
            job.report(last)
