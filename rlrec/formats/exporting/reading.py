"""Reading a dataset for an export in bounded memory: by episodes, or as flat transitions."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from rlrec.datasets.labels import every_task_type, step_tasks
from rlrec.datasets.view import View
from rlrec.formats.exchange import NEXT_OBSERVATIONS
from rlrec.formats.exporting.job import Job
from rlrec.values.columns import (
    OBSERVATIONS,
    STEP_TASKS,
    TERMINATEDS,
    Block,
    Column,
    ColumnType,
    Schema,
    blank,
    final_path,
    is_episode_path,
    paths_under,
    rows_of,
)
from rlrec.values.schema import presence

EPISODE, STEP = "episode", "step"


@dataclass
class EpisodeRows:
    """One episode of an export, whose steps are read in blocks."""

    index: int
    length: int
    row: Block
    """The episode's row of the episode columns."""
    _view: View
    _steps: Block | None
    """All the episode's steps, or None if it may be too long to hold in memory."""
    _report: Callable[[int], None]
    _step_bytes: int
    """The size of one step, in all the columns that the export reads."""
    _bytes_read: int = 0

    def blocks(self, paths: Sequence[str]) -> Iterator[Block]:
        """Yields the episode's steps, in blocks that have at least the columns `paths`."""
        if self._steps is not None:
            yield self._steps
            return
        start = int(self._view.offsets[self.index])
        for _, block in self._view.step_blocks(paths, start, start + self.length):
            yield block
            # Progress goes by the bytes read, since a long episode is read once for each column.
            for path, column in block.items():
                self._bytes_read += len(column.values) * self._view.schema[path].row_bytes
            self._report(start + min(self._bytes_read // self._step_bytes, self.length))

    def values(self, path: str) -> Iterator[np.ndarray]:
        """Yields the episode's values of one step column, in blocks."""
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


def each_episode(job: Job, paths: Sequence[str]) -> Iterator[EpisodeRows]:
    """Yields each episode, whose step columns `paths` can be read, and reports progress."""
    view, paths = job.view, list(dict.fromkeys([*paths, TERMINATEDS]))
    step_bytes = sum(view.schema[path].row_bytes for path in paths)
    for start, stop in view.groups():
        offsets = view.offsets[start : stop + 1].tolist()
        rows = view.read_episodes(start, stop)
        steps = view.read_steps(offsets[0], offsets[-1], paths) if stop - start > 1 else None
        for at, (first, last) in enumerate(itertools.pairwise(offsets)):
            span = slice(first - offsets[0], last - offsets[0])
            own = None if steps is None else rows_of(steps, span)
            row = rows_of(rows, slice(at, at + 1))
            yield EpisodeRows(start + at, last - first, row, view, own, job.report, step_bytes)
            job.report(last)


def transition_schema(view: View) -> Schema:
    """Returns the view's schema with next observations, and episode and step numbers, added.

    Where tasks change within episodes, every row of `tasks` is present.
    """
    tasks = {STEP_TASKS: every_task_type(view)} if STEP_TASKS in view.schema else {}
    following = {}
    for path in paths_under(view.schema, OBSERVATIONS):
        final = view.schema[final_path(path)]
        masked = final.masked or view.schema[path].masked  # one of several agents can be absent
        key = path.removeprefix(OBSERVATIONS)
        following[NEXT_OBSERVATIONS + key] = final._replace(masked=masked)
    return view.schema | tasks | following | dict.fromkeys((EPISODE, STEP), ColumnType("int64"))


def transitions(view: View, paths: Sequence[str]) -> Iterator[tuple[int, Block]]:
    """Yields `(rows so far, block)` for blocks of the `transition_schema` columns `paths`."""
    size = view.with_schema(transition_schema(view)).block_rows(paths)
    observed = {
        path: OBSERVATIONS + path.removeprefix(NEXT_OBSERVATIONS)
        for path in paths_under(paths, NEXT_OBSERVATIONS)
    }
    episode_paths = [path for path in paths if is_episode_path(path)]
    step_paths = [path for path in paths if path in view.schema and not is_episode_path(path)]
    step_paths = list(dict.fromkeys([*step_paths, *observed.values()]))
    for start in range(0, view.steps, size):
        stop = min(start + size, view.steps)
        rows = np.arange(start, stop)
        episodes = view.episodes_at(rows)
        first = int(episodes[0])
        with_one_more = view.read_steps(start, min(stop + 1, view.steps), step_paths)
        block = {path: column.rows(slice(len(rows))) for path, column in with_one_more.items()}
        block |= {EPISODE: Column(episodes), STEP: Column(rows - view.offsets[episodes])}
        for path, column in view.read_episodes(first, int(episodes[-1]) + 1, episode_paths).items():
            block[path] = column.rows(episodes - first)
        if STEP_TASKS in paths:
            block[STEP_TASKS] = Column(step_tasks(view, start, stop))
        ends = np.flatnonzero(rows + 1 == view.offsets[episodes + 1])
        finals = view.read_episodes(first, first + len(ends), [*map(final_path, observed.values())])
        for path, own in observed.items():
            values = blank(view.schema[own], len(rows))
            later = with_one_more[own].values[1:]
            values[: len(later)] = later
            final = finals[final_path(own)]
            values[ends], mask = final.values, None
            if final.mask is not None or with_one_more[own].mask is not None:
                mask = np.ones(len(rows), bool)
                mask[: len(later)] = presence(with_one_more[own])[1:]
                mask[ends] = presence(final)
            block[path] = Column(values, mask, final.is_json)
        yield stop, {path: block[path] for path in paths}
