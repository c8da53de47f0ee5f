"""Infos, extras and simulator states, shifted so that each exported row has its own value."""

import functools
import json
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from rlrec.datasets.contents import Contents
from rlrec.datasets.labels import every_task_type
from rlrec.datasets.overlay import Added
from rlrec.datasets.view import View, rows_in_block
from rlrec.envs.simulator import MUJOCO_INFO
from rlrec.formats.exporting.job import Job
from rlrec.formats.exporting.tasks import tasks_to_write
from rlrec.values import columns
from rlrec.values.columns import Column, ColumnType, paths_under
from rlrec.values.schema import conform, merge_types, presence

NEXT_INFOS = "next_infos"
"""The name in --key of the infos as their steps returned them, not shifted by a row."""
_ADDED, _CONVERTED = "exported/", "converted/"

JOINTS = (f"{columns.INFOS}/qpos", f"{columns.INFOS}/qvel")
WHOLE_STATE = f"{columns.INFOS}/{MUJOCO_INFO}/state"
"""The column of MuJoCo's integration state, which begins with the time."""


class Aligned:
    """A dataset's column as an export writes it, with a value for every step.

    An info is shifted by a row if resets give it too, so that row t has the info that came with
    observation t. Under the name `next_infos/...` it is not shifted. An episode's value is repeated
    for each of its steps.
    """

    def __init__(self, job: Job, name: str) -> None:
        self._job, self.name, self.column = job, name, own_path(name)
        view = job.contents.view
        self._reset = reset_path(name)
        self.is_shifted = bool(paths_under([name], columns.INFOS)) and self._reset in view.schema
        """Whether each row has the info that came with its observation."""
        self._stored = (
            every_task_type(view) if name == columns.STEP_TASKS else view.schema[self.column]
        )
        if self.is_shifted:
            self._stored = merge_types(self._stored, view.schema[self._reset])
        self.has_gaps = self._stored.masked and not all(
            presence(each).all() for each in self._blocks(view)
        )
        self._is_quoted = self._stored.dtype == columns.JSON and all(
            text[:1] in ("", '"') for each in self._blocks(view) for text in each.values
        )
        dtype = columns.TEXT if self._is_quoted else self._stored.dtype
        self.type: ColumnType = self._stored._replace(dtype=dtype, masked=False)

    @property
    def filling(self) -> str | None:
        """The value that fills an absent row, in words. None for whole numbers and flags."""
        if self.type.is_text:
            return "empty text"
        return "NaN" if self.type.numpy_dtype.kind == "f" else None

    def add(self, convert: Callable[[np.ndarray], np.ndarray] | None = None) -> str:
        """Adds the column to the job's view, and returns its path. `convert` maps its rows."""
        job, path = self._job, _ADDED + (_CONVERTED if convert else "") + self.name
        job.used |= {self.column, self._reset} if self.is_shifted else {self.column}

        def column(is_final: bool, contents: Contents) -> Added:
            read = self._after_last_steps if is_final else self._rows

            def rows(start: int, stop: int) -> Column:
                found = self._filled(read(contents.view, start, stop))
                return Column(convert(found.values)) if convert else found

            return Added(self.type, rows)

        job.added[path] = functools.partial(column, False)
        if self.is_shifted:
            job.added[final_of_shifted_info(path)] = functools.partial(column, True)
        return path

    def _blocks(self, view: View) -> Iterator[Column]:
        size = rows_in_block(self._stored.row_bytes)
        for start in range(0, view.steps, size):
            yield self._rows(view, start, min(start + size, view.steps))

    def _rows(self, view: View, start: int, stop: int) -> Column:
        """Reads these steps of the column, shifted or repeated as needed, with its mask."""
        if self.name == columns.STEP_TASKS:
            return Column(tasks_to_write(self._job, view, start, stop))
        if columns.is_episode_path(self.column):
            return _repeated_for_steps(view, self.column, start, stop)
        if self.is_shifted:
            return with_observations(view, self.column, self._stored, start, stop)
        return view.read_steps(start, stop, [self.column])[self.column]

    def _after_last_steps(self, view: View, start: int, stop: int) -> Column:
        """Returns the info that the last step of each episode from `start` to `stop` returned."""
        view = view.select(slice(start, stop))
        ones = np.ones_like(view.lengths)
        lasts = replace(view, origins=view.origins + view.lengths - 1, lengths=ones)
        column = lasts.read_steps(0, len(view), [self.column])[self.column]
        return conformed(column, self._stored)

    def _filled(self, column: Column) -> Column:
        """Returns a column without its mask: absent floats are NaN, and JSON strings are text."""
        values = column.values
        if self._is_quoted:
            decoded = (json.loads(text) if text[:1] == '"' else "" for text in values)
            return Column(columns.text_array(decoded))
        if column.mask is not None and values.dtype.kind == "f":
            values = values.copy()
            values[~column.mask] = np.nan
        return Column(values, None, column.is_json)


def reset_path(path: str) -> str:
    """Returns the path at which resets give the info `path`."""
    return columns.RESET_INFOS + path.removeprefix(columns.INFOS)


def with_observations(view: View, path: str, kind: ColumnType, start: int, stop: int) -> Column:
    """Returns the info `path` as it came with these steps' observations, in the type `kind`.

    An episode's first row is absent if its reset gave no such info, or one that `kind` cannot hold.
    """
    rows, earlier = np.arange(start, stop), max(0, start - 1)
    stored = conformed(view.read_steps(earlier, stop, [path])[path], kind)
    shifted, is_first = (
        stored.rows(rows - earlier - 1),
        rows == view.offsets[view.episodes_at(rows)],
    )
    resets = Column(columns.blank(kind, len(rows)), np.zeros(len(rows), bool))
    reset_type = view.schema.get(reset_path(path))
    if reset_type and (
        kind.dtype == columns.JSON or merge_types(reset_type, kind).dtype != columns.JSON
    ):
        resets = conformed(_repeated_for_steps(view, reset_path(path), start, stop), kind)
    shifted.values[is_first] = resets.values[is_first]
    return shifted._replace(mask=np.where(is_first, presence(resets), presence(shifted)))


def _repeated_for_steps(view: View, path: str, start: int, stop: int) -> Column:
    """Returns an episode column with a row for each of these steps."""
    episodes = view.episodes_at(np.arange(start, stop))
    first, last = int(episodes[0]), int(episodes[-1])
    return view.read_episodes(first, last + 1, [path])[path].rows(episodes - first)


def conformed(column: Column, kind: ColumnType) -> Column:
    """Returns a column converted to the column type `kind`."""
    return conform({columns.INFOS: column}, len(column.values), {columns.INFOS: kind})[
        columns.INFOS
    ]


def own_path(name: str) -> str:
    """Returns the dataset's column behind an export's name, as `infos/x` for `next_infos/x`."""
    name = name.removeprefix(_ADDED).removeprefix(_CONVERTED)
    return (
        columns.INFOS + name.removeprefix(NEXT_INFOS) if paths_under([name], NEXT_INFOS) else name
    )


def final_of_shifted_info(path: str) -> str:
    """Returns the episode column that holds a shifted info's value at each final observation."""
    return f"episodes/{path}"


def state_paths(contents: Contents) -> list[str]:
    """Returns the columns of numbers among the infos that --sim-state adds."""
    schema = contents.view.schema
    paths = [path for path in JOINTS if path in schema]
    paths += paths_under(schema, f"{columns.INFOS}/{MUJOCO_INFO}")
    return [path for path in paths if not schema[path].is_text]


def imported_sources(contents: Contents) -> np.ndarray:
    """Returns for each source whether another tool recorded it."""
    return np.array([each["policy"]["kind"] == "imported" for each in contents.manifest.sources])


def states_before(contents: Contents, path: str, start: int, stop: int) -> Column:
    """Returns for these steps the simulator state in the info `path`, from before each action."""
    view = contents.view
    states = with_observations(view, path, view.schema[path], start, stop)
    if not (is_imported := imported_sources(contents)).any():
        return states
    # An imported info without a reset value was stored unshifted, and D4RL's are already the
    # states before the actions.
    episodes = view.episodes_at(np.arange(start, stop))
    paths = [each for each in (columns.SOURCES, reset_path(path)) if each in view.schema]
    rows = view.read_episodes(int(episodes[0]), int(episodes[-1]) + 1, paths)
    is_unshifted = is_imported[rows[columns.SOURCES].values]
    if reset_path(path) in rows:
        is_unshifted &= ~presence(rows[reset_path(path)])
    is_unshifted, stored = (
        is_unshifted[episodes - episodes[0]],
        view.read_steps(start, stop, [path])[path],
    )
    states.values[is_unshifted] = stored.values[is_unshifted]
    return Column(states.values, np.where(is_unshifted, presence(stored), presence(states)))


def lacks_some(contents: Contents, path: str) -> bool:
    """Returns whether the state in the info `path` is unknown before some step."""
    view = contents.view
    size = view.block_rows([path])
    spans = ((start, min(start + size, view.steps)) for start in range(0, view.steps, size))
    return not all(presence(states_before(contents, path, *span)).all() for span in spans)
