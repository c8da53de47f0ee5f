"""The arrays of a batch, each as a stream of tiles."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from rlrec.base.keys import stored_names
from rlrec.commands.pad.rows import Rows
from rlrec.datasets.labels import with_every_task
from rlrec.datasets.manifest import mask_name
from rlrec.datasets.view import View
from rlrec.formats.exchange import STEP_TASK_NAMES
from rlrec.stores.store import CHUNK_BYTES
from rlrec.values.columns import (
    FINAL_VALUES,
    LENGTHS,
    RETURNS,
    STEP_TASKS,
    TASKS,
    Column,
    ColumnType,
)
from rlrec.values.padding import as_rows
from rlrec.values.schema import episode_paths, presence, step_paths

_MAX_TILE_STEPS = 1 << 17
_MAX_TILE_ROWS = 1 << 14
_BYTES_PER_CHARACTER = 4
_Part = Callable[[Column], np.ndarray]
"""Gives a column's values, or its mask."""


@dataclass(frozen=True)
class Array:
    name: str
    type: ColumnType
    """Of one step, or of one row. For text, `text_bytes` is the longest."""
    rows: Rows
    has_steps: bool
    read: Callable[..., np.ndarray]
    """Takes a slice of the rows, and one of the steps if it has steps."""

    @property
    def shape(self) -> tuple[int, ...]:
        steps = (self.rows.length,) if self.has_steps else ()
        return (len(self.rows), *steps, *self.type.shape)

    @property
    def chunks(self) -> tuple[int, ...]:
        """Whole rows where they are small. A row is an episode, which may not fit in memory."""
        size = self.type.row_bytes * (_BYTES_PER_CHARACTER if self.type.is_text else 1)
        cells = max(1, min(CHUNK_BYTES // max(1, size), _MAX_TILE_STEPS))
        steps = (min(cells, self.rows.length),) if self.has_steps else ()
        rows = min(cells // math.prod(steps), len(self.rows), _MAX_TILE_ROWS)
        return (rows, *steps, *(max(1, size) for size in self.type.shape))

    def tiles(self) -> Iterator[np.ndarray]:
        """Each chunk's values, in C order."""
        steps = self.chunks[1] if self.has_steps else self.rows.length
        for tile in self.rows.tiles(self.chunks[0], steps):
            yield self.read(*(tile if self.has_steps else tile[:1]))


def arrays_of(
    view: View, rows: Rows, longest_texts: dict[str, int], targets: dict[str, tuple[View, str]]
) -> list[Array]:
    def padded(packed: np.ndarray, which: slice, steps: slice) -> np.ndarray:
        return as_rows(packed, rows.valids_in(which, steps), steps.stop - steps.start)

    def of_steps(holder: View, path: str, part: _Part, *at: slice) -> np.ndarray:
        return padded(part(rows.read_steps(holder, path, *at)), *at)

    def of_episodes(holder: View, path: str, part: _Part, at: slice) -> np.ndarray:
        return part(rows.read_episodes(holder, path, at))

    def mask(which: slice, steps: slice) -> np.ndarray:
        return np.arange(steps.start, steps.stop) < rows.valids[which, None]

    by_step = {path: (view, path) for path in step_paths(view.schema)} | targets
    if by_step.pop(STEP_TASKS, None):  # `tasks` is the name of the episodes' own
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
            twin = longest_texts.get(key.removeprefix("final_"), 0)
            kind = kind._replace(text_bytes=max(1, longest_texts[path], twin))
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
