"""Infos, extras and other columns, with a value in each row of an export that belongs to it."""

import functools
import json
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from rlrec.datasets.contents import Contents
from rlrec.datasets.overlay import Added
from rlrec.datasets.view import View
from rlrec.formats.exporting.job import Job
from rlrec.values.columns import (
    INFOS,
    JSON,
    RESET_INFOS,
    TEXT,
    Column,
    ColumnType,
    is_episode_path,
    paths_under,
    text_array,
)
from rlrec.values.schema import conform, merge_types, presence

NEXT_INFOS = "next_infos"
"""What --key calls the infos in the rows of the steps that returned them."""
_ADDED = "exported/"


class Aligned:
    """One column as an export holds it. `name` is its path, or one under `NEXT_INFOS`."""

    def __init__(self, job: Job, name: str) -> None:
        self._job, self.name, self.column = job, name, own_path(name)
        view = job.contents.view
        self._reset = RESET_INFOS + name.removeprefix(INFOS)
        self.is_shifted = bool(paths_under([name], INFOS)) and self._reset in view.schema
        """Whether each row has the info that came with its observation."""
        self._stored = view.schema[self.column]
        if self.is_shifted:
            self._stored = merge_types(self._stored, view.schema[self._reset])
        self.has_gaps = self._stored.masked and not all(
            presence(each).all() for each in self._blocks(view)
        )
        self._is_quoted = self._stored.dtype == JSON and all(
            text[:1] in ("", '"') for each in self._blocks(view) for text in each.values
        )
        dtype = TEXT if self._is_quoted else self._stored.dtype
        self.type: ColumnType = self._stored._replace(dtype=dtype, masked=False)

    @property
    def filling(self) -> str | None:
        """What stands in an absent row, in words. Whole numbers and flags have nothing for it."""
        if self.type.is_text:
            return "empty text"
        return "NaN" if self.type.numpy_dtype.kind == "f" else None

    def add(self) -> str:
        """Add the column to the job's view, and return its path there."""
        job, path = self._job, _ADDED + self.name
        job.used |= {self.column, self._reset} if self.is_shifted else {self.column}

        def column(is_final: bool, contents: Contents) -> Added:
            read = self._after_last_steps if is_final else self._rows
            return Added(self.type, lambda *span: self._filled(read(contents.view, *span)))

        job.added[path] = functools.partial(column, False)
        if self.is_shifted:
            job.added[final_of_added(path)] = functools.partial(column, True)
        return path

    def _blocks(self, view: View) -> Iterator[Column]:
        size = view.block_rows([self.column])
        for start in range(0, view.steps, size):
            yield self._rows(view, start, min(start + size, view.steps))

    def _rows(self, view: View, start: int, stop: int) -> Column:
        rows = np.arange(start, stop)
        episodes = view.episodes_at(rows)

        def of_episodes(path: str) -> Column:
            first, last = int(episodes[0]), int(episodes[-1])
            own = view.read_episodes(first, last + 1, [path])[path]
            return self._conformed(own).rows(episodes - first)

        if is_episode_path(self.column):
            return of_episodes(self.column)
        if not self.is_shifted:
            return view.read_steps(start, stop, [self.column])[self.column]
        earlier = max(0, start - 1)
        stored = self._conformed(view.read_steps(earlier, stop, [self.column])[self.column])
        found, resets = stored.rows(rows - earlier - 1), of_episodes(self._reset)
        is_first = rows == view.offsets[episodes]
        found.values[is_first] = resets.values[is_first]
        return found._replace(mask=np.where(is_first, presence(resets), presence(found)))

    def _after_last_steps(self, view: View, start: int, stop: int) -> Column:
        view = view.select(slice(start, stop))
        ones = np.ones_like(view.lengths)
        lasts = replace(view, origins=view.origins + view.lengths - 1, lengths=ones)
        return self._conformed(lasts.read_steps(0, len(view), [self.column])[self.column])

    def _conformed(self, column: Column) -> Column:
        return conform({INFOS: column}, len(column.values), {INFOS: self._stored})[INFOS]

    def _filled(self, column: Column) -> Column:
        values = column.values
        if self._is_quoted:
            decoded = (json.loads(text) if text[:1] == '"' else "" for text in values)
            return Column(text_array(decoded))
        if column.mask is not None and values.dtype.kind == "f":
            values = values.copy()
            values[~column.mask] = np.nan
        return Column(values, None, column.is_json)


def own_path(name: str) -> str:
    """Returns the path of the dataset's column, for a name that --key or `Aligned.add` gives it."""
    name = name.removeprefix(_ADDED)
    return INFOS + name.removeprefix(NEXT_INFOS) if paths_under([name], NEXT_INFOS) else name


def final_of_added(path: str) -> str:
    """Returns where a shifted info has the value that came with each final observation."""
    return f"episodes/{path}"
