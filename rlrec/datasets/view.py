"""Episodes of any tables, in any order, read as if they lay end to end in one."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from rlrec.base.errors import DamagedError
from rlrec.base.types import Progress, silent
from rlrec.datasets.table import ChecksumError, StoredTable, Table
from rlrec.values.columns import (
    JSON,
    MINARI_OPTIONS,
    RESET_OPTIONS,
    SOURCES,
    Block,
    Column,
    Schema,
    blank,
    is_episode_path,
    rows_of,
    text_array,
)
from rlrec.values.schema import (
    concatenate,
    conform,
    episode_paths,
    merge_schemas,
    paths_feeding,
    presence,
    step_paths,
)

MAX_RECENT = 4
MAX_PARTLY_READ_BYTES = 1 << 28

BLOCK_BYTES = 1 << 22
MAX_BLOCK_ROWS = 1 << 14
# Rows this close together are read in one go, with the unwanted ones between them.
_GAP_BYTES = 1 << 13


class OpenTables:
    """Limits which of a view's tables stay open and keep rows in memory.

    It keeps the few tables used last, and as many partly read ones as fit in a memory budget.
    Episodes that ran side by side lie in many tables, which are then read in turns, and releasing
    one between its turns would mean reading its current block again.
    """

    def __init__(self) -> None:
        self._recent: dict[int, None] = {}
        self._partly_read: dict[int, int] = {}
        self._partly_read_bytes = 0

    def use(self, tables: Sequence[Table], index: int) -> Table:
        """Returns the table at `index`, and releases others to make room for it."""
        self._partly_read_bytes -= self._partly_read.pop(index, 0)
        self._recent[index] = self._recent.pop(index, None)
        if len(self._recent) > MAX_RECENT:
            oldest = next(iter(self._recent))
            del self._recent[oldest]
            if size := tables[oldest].partly_read_bytes:
                self._partly_read[oldest] = size
                self._partly_read_bytes += size
            else:
                tables[oldest].release()
        while self._partly_read_bytes > MAX_PARTLY_READ_BYTES:
            oldest = next(iter(self._partly_read))
            self._partly_read_bytes -= self._partly_read.pop(oldest)
            tables[oldest].release()
        return tables[index]


def rows_in_block(row_bytes: int) -> int:
    return min(max(1, BLOCK_BYTES // max(1, row_bytes)), MAX_BLOCK_ROWS)


@dataclass(frozen=True, eq=False)
class View:
    """A list of episodes, read as if their steps lay end to end in one table.

    The episodes can lie in any order in several `tables`, such as stored datasets. A step column
    has a row for each step, and an episode column has one for each episode. A block is a dict of
    columns by their paths.
    """

    tables: Sequence[Table]
    schema: Schema
    table_of: np.ndarray
    """For each episode, the index of its table."""
    row_of: np.ndarray
    """For each episode, its row in its table's episode columns."""
    origins: np.ndarray
    """For each episode, its first row in its table's step columns."""
    lengths: np.ndarray
    source_maps: Sequence[np.ndarray] | None = None
    """For each table, an array that maps its sources' numbers to this view's."""
    change_options: Callable[[str], str] | None = None
    """A function that is applied to the JSON of each episode's reset options as it is read."""
    _open: OpenTables = field(default_factory=OpenTables)

    @classmethod
    def of(cls, table: StoredTable) -> "View":
        return cls.over(table, table.lengths())

    @classmethod
    def over(cls, table: Table, lengths: np.ndarray) -> "View":
        """Returns a view of all the episodes of one table, which have these lengths."""
        table_of = np.broadcast_to(np.int32(0), len(lengths))
        rows = np.arange(len(lengths), dtype=np.int32)
        return cls([table], table.schema, table_of, rows, np.cumsum(lengths) - lengths, lengths)

    @classmethod
    def joined(cls, views: Sequence["View"], source_maps: Sequence[np.ndarray]) -> "View":
        """Concatenates views. `source_maps` has, for each, the new index of each of its sources."""
        firsts = np.cumsum([0] + [len(view.tables) for view in views]).tolist()
        return cls(
            [table for view in views for table in view.tables],
            merge_schemas(view.schema for view in views if len(view)),
            np.concatenate([view.table_of + first for view, first in zip(views, firsts)]),
            np.concatenate([view.row_of for view in views]),
            np.concatenate([view.origins for view in views]),
            np.concatenate([view.lengths for view in views]),
            [
                new if view.source_maps is None else new[view.source_maps[index]]
                for view, new in zip(views, source_maps)
                for index in range(len(view.tables))
            ],
        )

    def __len__(self) -> int:
        return len(self.lengths)

    @functools.cached_property
    def offsets(self) -> np.ndarray:
        """The row of each episode's first step, followed by the total number of steps."""
        offsets = np.zeros(len(self) + 1, np.int64)
        np.cumsum(self.lengths, out=offsets[1:])
        return offsets

    @property
    def steps(self) -> int:
        return int(self.offsets[-1])

    def select(self, episodes: slice | np.ndarray) -> "View":
        return replace(
            self,
            table_of=self.table_of[episodes],
            row_of=self.row_of[episodes],
            origins=self.origins[episodes],
            lengths=self.lengths[episodes],
        )

    def stretches(self, starts: np.ndarray, stops: np.ndarray) -> "View":
        """Returns some steps of each episode, with its episode columns as they are."""
        return replace(self, origins=self.origins + starts, lengths=stops - starts)

    def with_schema(self, schema: Schema) -> "View":
        """Returns the same rows with fewer columns, or in other types that hold their values."""
        view = replace(self, schema=schema)
        vars(view)["offsets"] = self.offsets  # shared, since a sampler has a view for each column
        return view

    def read_steps(self, start: int, stop: int, paths: Sequence[str] | None = None) -> Block:
        """Returns rows `start` to `stop` of some step columns, or of all of them."""
        paths = step_paths(self.schema) if paths is None else paths
        if start >= stop or not paths:
            return self._empty(paths)
        first, last = (self.offsets.searchsorted((start, stop - 1), "right") - 1).tolist()
        which = slice(first, last + 1)
        begins, counts = self.origins[which].copy(), self.lengths[which].copy()
        skipped = start - self.offsets[first]
        begins[0] += skipped
        counts[0] -= skipped
        counts[-1] -= self.offsets[last + 1] - stop
        return self._gather(self.table_of[which], begins, counts, paths)

    def read_episodes(self, start: int, stop: int, paths: Sequence[str] | None = None) -> Block:
        """Returns rows `start` to `stop` of some episode columns, or of all of them."""
        paths = episode_paths(self.schema) if paths is None else paths
        if start >= stop or not paths:
            return self._empty(paths)
        rows = self.row_of[start:stop].astype(np.int64)
        return self._gather(self.table_of[start:stop], rows, np.ones_like(rows), paths)

    def scattered(
        self, path: str, rows: np.ndarray, at_once: int
    ) -> Iterator[tuple[np.ndarray, Column]]:
        """Reads some rows of a column, and yields pairs of positions in `rows` and their values.

        The pieces have `at_once` rows at most, and come in the order in which they are stored.
        """
        if is_episode_path(path):
            tables, own = self.table_of[rows], self.row_of[rows].astype(np.int64)
        else:
            episodes = self.episodes_at(rows)
            tables = self.table_of[episodes]
            own = rows - self.offsets[episodes] + self.origins[episodes]
        order = np.lexsort((own, tables))
        is_cut = np.diff(tables[order]) != 0
        for positions in np.split(order, np.flatnonzero(is_cut) + 1) if len(rows) else ():
            index = int(tables[positions[0]])
            for first in range(0, len(positions), at_once):
                piece, table = (
                    positions[first : first + at_once],
                    self._open.use(self.tables, index),
                )
                is_new = np.diff(own[piece], prepend=-1) != 0  # an episode can be selected twice
                block = table.take(paths_feeding(table.schema, [path]), own[piece][is_new])
                block = block if is_new.all() else rows_of(block, np.cumsum(is_new) - 1)
                yield piece, self._adapted(index, block, len(piece), [path])[path]

    def step_blocks(
        self, paths: Sequence[str] | None = None, start: int = 0, stop: int | None = None
    ) -> Iterator[tuple[int, Block]]:
        """Yields step columns in blocks of bounded size, each after the index of its first row."""
        paths = step_paths(self.schema) if paths is None else paths
        size, stop = self.block_rows(paths), self.steps if stop is None else stop
        for first in range(start, stop if paths else 0, size):
            yield first, self.read_steps(first, min(first + size, stop), paths)

    def episode_blocks(self, paths: Sequence[str] | None = None) -> Iterator[tuple[int, Block]]:
        paths = episode_paths(self.schema) if paths is None else paths
        size = self.block_rows(paths)
        for first in range(0, len(self) if paths else 0, size):
            yield first, self.read_episodes(first, min(first + size, len(self)), paths)

    def blocks(self, paths: Sequence[str]) -> Iterator[tuple[int, Block]]:
        """Yields blocks of the step columns among `paths`, and then of the episode columns."""
        schema = {path: self.schema[path] for path in paths}
        yield from self.step_blocks(step_paths(schema))
        yield from self.episode_blocks(episode_paths(schema))

    def column(self, path: str) -> Column:
        total = len(self) if is_episode_path(path) else self.steps
        values, mask = blank(self.schema[path], total), np.empty(total, bool)
        self.check_wide_rows_too()
        for first, block in self.blocks([path]):
            rows = slice(first, first + len(block[path].values))
            values[rows], mask[rows] = block[path].values, presence(block[path])
        return Column(values, None if mask.all() else mask, self.schema[path].dtype == JSON)

    def groups(self) -> Iterator[tuple[int, int]]:
        """Yields ranges of episodes that fit in one block. A longer episode has its own range."""
        steps = self.block_rows(step_paths(self.schema))
        episodes, start = self.block_rows(episode_paths(self.schema)), 0
        while start < len(self):
            stop = int(self.offsets.searchsorted(self.offsets[start] + steps, "right")) - 1
            stop = min(max(stop, start + 1), start + episodes)
            yield start, stop
            start = stop

    def episodes_at(self, rows: np.ndarray) -> np.ndarray:
        """Returns the episode that each of these rows of the step columns belongs to."""
        return self.offsets.searchsorted(rows, "right") - 1

    def locate(self, row: int) -> tuple[int, int]:
        """Returns the episode and the step that a row of the step columns belongs to."""
        episode = int(self.offsets.searchsorted(row, "right")) - 1
        return episode, row - int(self.offsets[episode])

    def check_wide_rows_too(self) -> None:
        """From now on, checks the checksums of columns with wide rows too, such as frames."""
        for table in self._stored_tables():
            if table.checks_rows_below:
                table.checks_rows_below = math.inf

    @contextlib.contextmanager
    def unchecked(self) -> Iterator[None]:
        """Turns off the checksums for a while, for a caller that works them out itself."""
        limits = {table: table.checks_rows_below for table in self._stored_tables()}
        try:
            for table in limits:
                table.checks_rows_below = 0
            yield
        finally:
            for table, limit in limits.items():
                table.checks_rows_below = limit

    def begin_last_pass(self) -> None:
        """Notes that the rows will be read only once more, so the system need not cache them.

        Writing can then reuse the freed memory, which is cheaper than getting new pages.
        """
        for table in self.tables:
            table.is_on_last_pass = True

    def _stored_tables(self) -> list[StoredTable]:
        return [table for table in self.tables if isinstance(table, StoredTable)]

    def check(self, progress: Progress = silent) -> None:
        """Raises unless the stored datasets that hold the episodes pass all their checksums.

        Only what has not been read yet is read. If the view has only some of a dataset's episodes,
        an unreadable chunk is ignored here, so that the readable episodes can be saved.
        """
        self.check_wide_rows_too()
        for index, episodes in enumerate(np.bincount(self.table_of).tolist()):
            if not episodes or not isinstance(table := self.tables[index], StoredTable):
                continue
            for path, rows in table.unchecked_rows().items():
                size = rows_in_block(table.schema[path].row_bytes)
                try:
                    for start in rows[::size]:
                        table.read([path], start, min(start + size, rows.stop))
                        progress("rows checked", start, rows.stop)
                except DamagedError as error:
                    if isinstance(error, ChecksumError) or episodes >= table.manifest.episodes:
                        raise
            table.release()

    def block_rows(self, paths: Sequence[str]) -> int:
        """Returns how many rows of these columns to read at a time."""
        return rows_in_block(self._row_bytes(paths))

    def release(self) -> None:
        """Closes the tables' open files and frees their caches. Reading opens them again."""
        for table in self.tables:
            table.release()

    def _row_bytes(self, paths: Sequence[str]) -> int:
        return max(1, sum(self.schema[path].row_bytes for path in paths))

    def _empty(self, paths: Sequence[str]) -> Block:
        nothing = conform({}, 0, {path: self.schema[path] for path in paths})
        return {path: column._replace(mask=None) for path, column in nothing.items()}

    def _gather(
        self, tables: np.ndarray, begins: np.ndarray, counts: np.ndarray, paths: Sequence[str]
    ) -> Block:
        """Reads ranges of rows from the tables, and joins them in the order given.

        Range i has `counts[i]` rows from row `begins[i]` of table `tables[i]`. Ranges that lie
        close together are read in one call.
        """
        ends = begins + counts
        if (tables == tables[0]).all() and (begins[1:] == ends[:-1]).all():
            index = int(tables[0])
            table = self._open.use(self.tables, index)
            block = table.read(paths_feeding(table.schema, paths), int(begins[0]), int(ends[-1]))
            return self._adapted(index, block, int(counts.sum()), paths)
        order = np.lexsort((begins, tables))
        tables, begins, ends = tables[order], begins[order], ends[order]
        gaps = begins[1:] - ends[:-1]
        starts_new_span = (
            (np.diff(tables) != 0) | (gaps < 0) | (gaps > _GAP_BYTES // self._row_bytes(paths))
        )
        firsts = np.flatnonzero(np.append(True, starts_new_span))
        lasts = np.append(firsts[1:], len(order)) - 1
        spans = zip(tables[firsts].tolist(), begins[firsts].tolist(), ends[lasts].tolist())
        read = [self._pieces(*span, paths) for span in spans]
        if (
            starts_new_span | ((gaps == 0) & (np.diff(order) == 1))
        ).all():  # no span needs sorting inside
            pieces = [piece for span in np.argsort(order[firsts]).tolist() for piece in read[span]]
            return concatenate(pieces, copy=True)
        block = concatenate([piece for pieces in read for piece in pieces])
        del read

        sizes = ends[lasts] - begins[firsts]
        shifts = np.repeat(np.cumsum(sizes) - sizes - begins[firsts], lasts - firsts + 1)
        positions = np.empty_like(begins)
        positions[order] = begins + shifts
        output_starts = np.cumsum(counts) - counts
        return rows_of(
            block, np.repeat(positions - output_starts, counts) + np.arange(counts.sum())
        )

    def _pieces(self, index: int, start: int, stop: int, paths: Sequence[str]) -> list[Block]:
        """Returns rows of the table at `index` in consecutive blocks, in this view's types."""
        table = self._open.use(self.tables, index)
        own = paths_feeding(table.schema, paths)
        if not own:
            return [self._adapted(index, table.read(own, start, stop), stop - start, paths)]
        pieces = table.pieces(own, start, stop)
        return [self._adapted(index, each, len(each[own[0]].values), paths) for each in pieces]

    def _adapted(self, index: int, block: Block, rows: int, paths: Sequence[str]) -> Block:
        """Returns rows of the table at `index` with this view's sources, options and types."""
        if self.source_maps is not None and SOURCES in block:
            block[SOURCES] = Column(self.source_maps[index][block[SOURCES].values])
        if self.change_options:
            for path in block.keys() & {RESET_OPTIONS, MINARI_OPTIONS}:
                if block[path].is_json:
                    texts = text_array(map(self.change_options, block[path].values))
                    block[path] = block[path]._replace(values=texts)
        return conform(block, rows, {path: self.schema[path] for path in paths})
