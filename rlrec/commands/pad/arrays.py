"""The rows and arrays of a padded batch.

An array is read in tiles, so it need not fit in memory.
"""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from rlrec.base.errors import RlrecError
from rlrec.base.keys import stored_names
from rlrec.base.wording import counted
from rlrec.datasets.labels import with_every_task
from rlrec.datasets.manifest import mask_name
from rlrec.datasets.view import View
from rlrec.formats.exchange import STEP_TASK_NAMES
from rlrec.stores.store import CHUNK_BYTES
from rlrec.values.columns import (
    FINAL_OBSERVATIONS,
    FINAL_VALUES,
    LENGTHS,
    OBSERVATIONS,
    RETURNS,
    STEP_TASKS,
    TASKS,
    Column,
    ColumnType,
    paths_under,
)
from rlrec.values.padding import as_rows
from rlrec.values.schema import episode_paths, presence, step_paths

OVERLONG = ("error", "cut", "split")

_MAX_TILE_STEPS = 1 << 17
_MAX_TILE_ROWS = 1 << 14
_BYTES_PER_CHARACTER = 4
_Part = Callable[[Column], np.ndarray]
"""A function that returns either the values or the mask of a column."""


@dataclass(frozen=True)
class Rows:
    """Which steps of which episode each row of a padded batch holds.

    Each array has an item for each row. A tile is a block of the batch that is read at once.
    """

    length: int
    """The number of steps in a row, padding included."""
    episodes: np.ndarray
    """The index of the episode that the row is taken from."""
    starts: np.ndarray
    """The step of that episode at which the row begins."""
    valids: np.ndarray
    """The number of real steps in the row."""

    @classmethod
    def of(cls, lengths: np.ndarray, length: int | None, overlong: str) -> "Rows":
        """Lays out episodes of these `lengths` in rows of `length`, by default the longest.

        `overlong` says whether a longer episode is an "error", is "cut", or is "split" over several
        rows.
        """
        length = length or int(lengths.max())
        too_long = np.flatnonzero(lengths > length)
        if len(too_long) and overlong == "error":
            raise RlrecError(
                f"--length {length} is too short for {counted(len(too_long), 'episode')}: episode "
                f"{too_long[0]} has {lengths[too_long[0]]} steps. Give --length {lengths.max()}, "
                "or --overlong cut or --overlong split."
            )
        episodes = np.arange(len(lengths))
        starts = np.zeros(len(lengths), np.int64)
        if len(too_long) and overlong == "split":
            counts = (lengths + length - 1) // length
            episodes = np.repeat(episodes, counts)
            starts = (np.arange(len(episodes)) - (np.cumsum(counts) - counts)[episodes]) * length
        valids = np.minimum(lengths[episodes] - starts, length).astype(np.int32)
        return cls(length, episodes, starts, valids)

    def __len__(self) -> int:
        return len(self.valids)

    def tiles(self, rows: int, steps: int) -> Iterator[tuple[slice, slice]]:
        """Yields the rows and the steps of each tile of the batch, in C order.

        A tile is either several whole rows or a part of one row.
        """
        for first in range(0, len(self), rows):
            for start in range(0, self.length, steps):
                yield (
                    slice(first, min(first + rows, len(self))),
                    slice(start, min(start + steps, self.length)),
                )

    def valids_in(self, rows: slice, steps: slice) -> np.ndarray:
        """Returns how many real steps each of these rows has within this range of steps."""
        counts: np.ndarray = self.valids[rows].astype(np.int64) - steps.start
        return counts.clip(0, steps.stop - steps.start)

    def read_steps(self, view: View, path: str, rows: slice, steps: slice) -> Column:
        """Reads the real steps of one tile from a column, end to end and without padding."""
        starts = self.starts[rows] + steps.start
        return _read_runs(view, path, self.episodes[rows], starts, self.valids_in(rows, steps))

    def read_episodes(self, view: View, path: str, rows: slice) -> Column:
        """Reads an episode column for these rows.

        If a row stops before its episode ends, its final observation is that of the following step.
        """
        episodes = self.episodes[rows]
        column = view.select(episodes).read_episodes(0, len(episodes), [path])[path]
        if not paths_under([path], FINAL_OBSERVATIONS):
            return column
        stops = self.starts[rows] + self.valids[rows]
        early = stops < view.lengths[episodes]
        observations = OBSERVATIONS + path.removeprefix(FINAL_OBSERVATIONS)
        ones = np.ones(early.sum(), np.int64)
        following = _read_runs(view, observations, episodes[early], stops[early], ones)
        column.values[early] = following.values
        return column._replace(mask=presence(column) | early)


def _read_runs(
    view: View, path: str, episodes: np.ndarray, starts: np.ndarray, counts: np.ndarray
) -> Column:
    """Reads `counts[i]` steps from step `starts[i]` of each of `episodes`, end to end."""
    runs = view.select(episodes)
    runs = replace(runs, origins=runs.origins + starts, lengths=counts)
    return runs.read_steps(0, runs.steps, [path])[path]


@dataclass(frozen=True)
class Array:
    """One array of a padded batch. It is read in tiles, which are blocks of rows and steps."""

    name: str
    type: ColumnType
    """The type of one step, or of one row if there are no steps. Text has its longest size."""
    rows: Rows
    has_steps: bool
    read: Callable[..., np.ndarray]
    """Returns a tile, given a slice of the rows and, if `has_steps`, a slice of the steps."""

    @property
    def shape(self) -> tuple[int, ...]:
        steps = (self.rows.length,) if self.has_steps else ()
        return (len(self.rows), *steps, *self.type.shape)

    @property
    def chunks(self) -> tuple[int, ...]:
        """The shape of a tile: several whole rows if rows are small, and else a part of one row."""
        size = self.type.row_bytes * (_BYTES_PER_CHARACTER if self.type.is_text else 1)
        cells = max(1, min(CHUNK_BYTES // max(1, size), _MAX_TILE_STEPS))
        steps = (min(cells, self.rows.length),) if self.has_steps else ()
        rows = min(cells // math.prod(steps), len(self.rows), _MAX_TILE_ROWS)
        return (rows, *steps, *(max(1, size) for size in self.type.shape))

    def tiles(self) -> Iterator[np.ndarray]:
        """Yields the values of each tile, in C order."""
        steps = self.chunks[1] if self.has_steps else self.rows.length
        for tile in self.rows.tiles(self.chunks[0], steps):
            yield self.read(*(tile if self.has_steps else tile[:1]))


def arrays_of(
    view: View, rows: Rows, longest_texts: dict[str, int], targets: dict[str, tuple[View, str]]
) -> list[Array]:
    """Returns all the arrays of a padded batch.

    `longest_texts` has the longest size in each text column. `targets` gives the view and the path
    of each computed column, such as the returns.
    """

    def padded(packed: np.ndarray, which: slice, steps: slice) -> np.ndarray:
        return as_rows(packed, rows.valids_in(which, steps), steps.stop - steps.start)

    def of_steps(holder: View, path: str, part: _Part, *at: slice) -> np.ndarray:
        return padded(part(rows.read_steps(holder, path, *at)), *at)

    def of_episodes(holder: View, path: str, part: _Part, at: slice) -> np.ndarray:
        return part(rows.read_episodes(holder, path, at))

    def mask(which: slice, steps: slice) -> np.ndarray:
        return np.arange(steps.start, steps.stop) < rows.valids[which, None]

    by_step = {path: (view, path) for path in step_paths(view.schema)} | targets
    if by_step.pop(STEP_TASKS, None):  # the name `tasks` is taken by the episodes' tasks
        by_step[STEP_TASK_NAMES["padded"]] = with_every_task(view), STEP_TASKS
        longest = max(longest_texts[STEP_TASKS], longest_texts.get(TASKS, 0))
        longest_texts = longest_texts | {STEP_TASKS: longest}
    by_row = {
        path.removeprefix("episodes/"): (view, path)
        for path in episode_paths(view.schema)
        if path not in (LENGTHS, RETURNS, FINAL_VALUES)
    }
    arrays, names = [], stored_names([*by_step, *by_row])
    for key, (holder, path) in (by_step | by_row).items():
        has_steps = key in by_step
        read = functools.partial(of_steps if has_steps else of_episodes, holder, path)
        kind = holder.schema[path]
        if kind.is_text:
            # A row's final observation can be one of the steps' observations.
            longest_of_steps = longest_texts.get(key.removeprefix("final_"), 0)
            kind = kind._replace(text_bytes=max(1, longest_texts[path], longest_of_steps))
        values = functools.partial(read, lambda column: column.values)
        arrays.append(Array(names[key], kind, rows, has_steps, values))
        if kind.masked:
            present = functools.partial(read, presence)
            arrays.append(
                Array(mask_name(names[key]), ColumnType("bool"), rows, has_steps, present)
            )
    arrays.append(Array("mask", ColumnType("bool"), rows, True, mask))
    index = {"valids": rows.valids, "episode_indices": rows.episodes, "start_steps": rows.starts}
    for name, column in index.items():
        arrays.append(Array(name, ColumnType(column.dtype.name), rows, False, column.__getitem__))
    return arrays
