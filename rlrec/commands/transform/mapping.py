"""Calling a transform's function on episodes, and converting what it returns to columns."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from rlrec.base.errors import USERS_ERRORS, Notify, RlrecError, WarnOnce, describe_error, suggest
from rlrec.base.generators import seed_globals
from rlrec.base.keys import escape, unescape
from rlrec.base.loading import load_function, name_of
from rlrec.base.tree import flatten
from rlrec.base.types import Spec
from rlrec.base.wording import counted, is_printable
from rlrec.datasets.contents import Contents
from rlrec.datasets.episode import Episode, episodes_between, steps_within
from rlrec.datasets.view import BLOCK_BYTES
from rlrec.values import columns
from rlrec.values.columns import (
    ACTIONS,
    EXTRAS,
    INFOS,
    OBSERVATIONS,
    REWARDS,
    STEP_TASKS,
    Block,
    Column,
    final_path,
    paths_under,
    spread,
    text_array,
    under_mask,
)
from rlrec.values.infos import pack_dicts, pack_values
from rlrec.values.numbers import BadValue, show
from rlrec.values.packing import pack_leaf
from rlrec.values.schema import join_blocks
from rlrec.values.snapshot import as_numpy, snapshot_info
from rlrec.values.spaces import ARRAY_SPACES, CustomSpace, space_leaves
from rlrec.values.types import Batch, Value
from rlrec.writing.encoder import final_values_column, tasks_column

FINAL, TASK = "final_observation", "task"
_DTYPES = {REWARDS: np.float64, columns.LOG_PROBS: np.float32, columns.VALUES: np.float32}
_GROUPS = (OBSERVATIONS, FINAL, ACTIONS, EXTRAS, INFOS)
_NAMES = (*_DTYPES, *_GROUPS, TASK, STEP_TASKS)


class Changes(NamedTuple):
    """The changes to one episode, or to several episodes whose changes have the same columns."""

    replaced: tuple[str, ...]
    """The paths of the columns or groups to remove. `steps` and `episodes` hold the new columns."""
    steps: Block
    episodes: Block


_NO_CHANGES = Changes((), {}, {})


class ChangeReader:
    """Converts the dict that a user's `transform` function returns for an episode to `Changes`.

    Its error messages start with a verb, since the caller puts the function's name before them.
    """

    def __init__(self, contents: Contents, notify: Notify) -> None:
        self._leaves = space_leaves(contents.observation_space, contents.action_space)
        self._schema, self._agents, self._notify = contents.view.schema, contents.agents, notify

    def read(self, result: object, episode: Episode) -> Changes:
        """Returns the changes that a function's `result` asks for, or raises if it is malformed."""
        length = len(episode)
        if not isinstance(result, Mapping):
            raise RlrecError(
                f"returned {show(result)}. Return a dict of columns, episode[a:b], a list of such "
                "stretches, or None to drop the episode"
            )
        replaced, steps, episodes, finals = [], Block(), Block(), dict[str, Value]()
        for path, value in self._entries(result):
            root = path.partition("/")[0]
            if root == FINAL:
                finals |= flatten(value, OBSERVATIONS + path.removeprefix(FINAL))
            elif root in (TASK, STEP_TASKS):
                if columns.TASKS in replaced:
                    raise RlrecError(f"gave both {TASK} and {STEP_TASKS}. Return one of them")
                replaced += [columns.TASKS, STEP_TASKS]
                first, others = (value, {}) if root == TASK else _step_tasks(value, length)
                steps |= others
                episodes |= _episode_task(first)
            else:
                replaced.append(path)
                steps |= {} if value is None else self._columns(path, value, length)
        for path in paths_under(steps, OBSERVATIONS):
            has_final = len(steps[path].values) > length or paths_under([path], *finals)
            if not has_final and episode.final_observation is not None:
                raise RlrecError(
                    f"gave no row after the last step for {path}, so the final observation would "
                    f"be lost. Return T+1 rows, or also {FINAL}, which can be None"
                )
            steps[path], episodes[final_path(path)] = self._split_final(
                path, steps[path], length, finals
            )
        if columns.VALUES in replaced:
            replaced.append(columns.FINAL_VALUES)
        if columns.VALUES in steps:
            episodes |= _final_value(steps[columns.VALUES], episode)
            steps[columns.VALUES] = steps[columns.VALUES].rows(slice(length))
        if stray := [path for path, value in finals.items() if value is not None]:
            raise RlrecError(f"gave a {FINAL} without its {stray[0]}. Return both")
        replaced += map(final_path, paths_under(replaced, OBSERVATIONS))
        return Changes(tuple(replaced), steps, episodes)

    def _entries(self, result: Mapping[object, Batch]) -> Iterator[tuple[str, Batch]]:
        """Yields each entry's path and value, with dicts of infos and extras split by key."""
        for key, value in result.items():
            root, *names = str(key).split("/")
            if root not in _NAMES or (names and root not in _GROUPS):
                raise RlrecError(
                    f"gave the key {key!r}.{suggest(root, _NAMES)} The keys are "
                    f"{', '.join(_NAMES)}. A column of your own goes under extras/"
                )
            if self._agents and root in (OBSERVATIONS, ACTIONS, REWARDS):
                raise RlrecError(f"gave {root} for several agents. Put them under extras/")
            path = "/".join([root, *(escape(unescape(name)) for name in names)])
            if value is None and path in (OBSERVATIONS, ACTIONS, REWARDS):
                raise RlrecError(f"gave None for {path}, which every dataset needs")
            yield from flatten(value, path).items() if root in (EXTRAS, INFOS) else [(path, value)]

    def _columns(self, path: str, value: Batch, length: int) -> Block:
        """Converts the value that the function gave for `path` to one or more columns."""
        root = path.partition("/")[0]
        if path in _DTYPES:
            is_vector = path == REWARDS and bool(self._schema[REWARDS].shape)
            return {path: _number_column(path, *_copy_rows(path, value, length), is_vector)}
        if root in (OBSERVATIONS, ACTIONS):
            leaves = flatten(value, path).items()
            return {
                leaf: self._space_column(leaf, *_copy_rows(leaf, each, length))
                for leaf, each in leaves
            }
        rows, mask = _copy_rows(path, value, length)
        if rows.dtype.kind in "biufc":
            block = {path: Column(rows)}
        else:
            values = list(map(snapshot_info, rows.tolist()))
            are_dicts = any(type(each) is dict and each for each in values)
            block = pack_dicts(values, path, self._notify) if are_dicts else {}
            block = block or {path: pack_values(values, path, self._notify)}
        if path == root and path in block:
            raise RlrecError(f"gave {root} without a name. Write it as {root}/NAME")
        return {each: under_mask(column, mask) for each, column in block.items()}

    def _space_column(self, path: str, rows: np.ndarray, mask: np.ndarray | None) -> Column:
        """Converts the rows of one part of the observations or actions to a column."""
        if rows.dtype.kind in "biuf":
            return under_mask(Column(rows), mask)
        space = self._leaves.get(path)
        if space is None or isinstance(space, ARRAY_SPACES):
            if not all(isinstance(row, str) for row in rows):
                raise RlrecError(f"gave {path} that is neither text nor real numbers of one shape")
            space = CustomSpace("text")
        try:
            return under_mask(pack_leaf(space, rows.tolist(), path, self._notify), mask)
        except BadValue as bad:
            raise RlrecError(f"gave a row {bad.row} in which {bad}") from None

    def _split_final(
        self, path: str, column: Column, length: int, finals: dict[str, Value]
    ) -> tuple[Column, Column]:
        """Splits an observation column into the rows of the steps and the final observation.

        If the column has no extra row, the final one is removed from `finals`, or else is absent.
        """
        steps, final = column.rows(slice(length)), column.rows(slice(length, None))
        if steps.mask is not None and not steps.mask.all():
            raise RlrecError(f"gave {path} with masked rows. Fill them")
        if not len(final.values) and (given := finals.pop(path, None)) is not None:
            is_text = steps.values.dtype == object
            row = text_array([given]) if is_text else as_numpy(given)[None].copy()
            final = self._space_column(path, row, None)
            if final.values.shape[1:] != steps.values.shape[1:]:
                raise RlrecError(
                    f"gave a {FINAL} of shape {final.values.shape[1:]} for {path} of shape "
                    f"{steps.values.shape[1:]}"
                )
        elif not len(final.values):
            final = spread(final, np.zeros(1, bool))
        return steps._replace(mask=None), final


def _copy_rows(path: str, value: Batch, length: int) -> tuple[np.ndarray, np.ndarray | None]:
    """Copies a value into an array with a row for each step, or raises if its length is wrong.

    Returns the array, and a flag for each row that is present, or None if all are.
    """
    try:
        rows = np.array(np.ma.getdata(value) if np.ma.isMA(value) else as_numpy(value), order="C")
    except (ValueError, TypeError, RuntimeError):
        rows = np.empty(0, object)
    if rows.dtype.kind not in "biufc" and isinstance(
        value, list
    ):  # NumPy turns mixed types to text
        rows = text_array(value)
    may_have_final = paths_under([path], OBSERVATIONS, columns.VALUES)
    allowed = (length, length + 1) if may_have_final else (length,)
    if not rows.ndim or len(rows) not in allowed:
        found = counted(len(rows), "row") if rows.ndim else f"the single value {show(value)}"
        raise RlrecError(
            f"gave {found} for {path}, and the episode has {counted(length, 'step')}. Return a "
            "row for each step"
        )
    if rows.dtype.kind in "biufc":
        rows = rows.astype(rows.dtype.newbyteorder("="), copy=False)
    if not np.ma.is_masked(value):
        return rows, None
    return rows, ~np.asarray(np.ma.getmaskarray(value).reshape(len(rows), -1).any(axis=1))


def _number_column(path: str, rows: np.ndarray, mask: np.ndarray | None, is_vector: bool) -> Column:
    """Converts rewards, log-probabilities or values to a column of the format's dtype."""
    rows = rows[:, 0] if not is_vector and rows.shape[1:] == (1,) else rows
    max_axes = 2 if path == REWARDS else 1
    if rows.dtype.kind not in "biuf" or rows.ndim > max_axes:
        raise RlrecError(
            f"gave {path} of dtype {rows.dtype} and shape {rows.shape}. Return a number for each "
            "step"
        )
    rows = rows.astype(_DTYPES[path])
    return columns.rewards_column(rows, mask) if path == REWARDS else under_mask(Column(rows), mask)


def _final_value(values: Column, episode: Episode) -> Block:
    """Returns the column with the value of an episode's final observation, given new `values`.

    That is their last row if they have T+1. Else the stored final value is kept only if the values
    are unchanged.
    """
    if len(values.values) > len(episode):
        return {columns.FINAL_VALUES: values.rows(slice(-1, None))}
    is_unchanged = np.array_equal(values.values, episode.values)
    return final_values_column([episode.final_value if is_unchanged else None])


def _step_tasks(value: Batch, length: int) -> tuple[str | None, Block]:
    """Returns the first step's task, and a column for any steps whose task differs from it."""
    if value is None:
        return None, {}
    rows, mask = _copy_rows(STEP_TASKS, value, length)
    given = (rows if mask is None else np.where(mask, rows.astype(object), "")).tolist()
    for task in given:
        if task is not None and task != "" and not is_printable(task):
            raise RlrecError(f"gave the task {show(task)}. Return a printable text for each step")
    tasks = text_array(str(task or "") for task in given)
    differs = tasks != tasks[0]
    others = {STEP_TASKS: under_mask(Column(tasks), differs)} if differs.any() else {}
    return tasks[0] or None, others


def _episode_task(task: object) -> Block:
    if task is not None and not is_printable(task):
        raise RlrecError(f"gave the task {show(task)}. Return one printable text for the episode")
    return tasks_column([None if task is None else str(task)])


class Changed(NamedTuple):
    """The indices of some episodes that are kept, and their changes joined end to end."""

    episodes: list[int]
    changes: Changes
    stretches: list[list[range]]
    """For each of the episodes, the steps of each new episode that it gives."""


class _Result(NamedTuple):
    """What the function asked for one episode."""

    changes: Changes
    stretches: list[range]


def _stretches_in(result: object, episode: Episode) -> list[range] | None:
    """Returns the steps of the stretches that a function gave, or None if it gave other things."""
    given: list[Any] = list(result) if isinstance(result, list | tuple) else [result]
    if not all(isinstance(each, Episode) for each in given):
        return None
    found = [steps_within(each, episode) for each in given]
    if None in found:
        raise RlrecError("returned steps of another episode. Return episode[a:b] of the given one")
    return list(filter(None, found))


class EpisodeMapper:
    """A callable that applies a transform's function to a range of episodes.

    It loads the function at its first call, so a process that only starts workers never loads it.
    """

    def __init__(self, contents: Contents, function: Spec) -> None:
        self._contents, self._given = contents, function

    @functools.cached_property
    def _function(self) -> Callable[[Episode], object]:
        seed_globals(0)
        return load_function(self._given)

    @functools.cached_property
    def _reader(self) -> ChangeReader:
        return ChangeReader(self._contents, WarnOnce())

    def __call__(self, episodes: range) -> Iterator[Changed]:
        """Yields the episodes' changes, joined while their new columns have the same shapes."""
        waiting: dict[int, _Result] = {}
        last_form, size = None, 0
        for episode in episodes_between(self._contents, episodes.start, episodes.stop):
            changes, stretches = result = self._result_of(episode)
            if not stretches:
                continue
            columns = changes.steps | changes.episodes
            form = changes.replaced, [(p, c.values.shape[1:]) for p, c in columns.items()]
            if waiting and (form != last_form or size > BLOCK_BYTES):
                yield _joined(waiting)
                waiting, size = {}, 0
            waiting[episode.index], last_form = result, form
            size += sum(each.values.nbytes for each in columns.values())
        if waiting:
            yield _joined(waiting)

    def _result_of(self, episode: Episode) -> _Result:
        """Calls the function on an episode, and returns its changes and the steps to keep."""
        function, where = self._function, f"Episode {episode.index}: {name_of(self._given)}"
        seed_globals(episode.index)
        try:
            result = function(episode)
        except USERS_ERRORS as error:
            raise RlrecError(
                f"{where} raised {describe_error(error)}. --debug shows where."
            ) from error
        try:
            if (stretches := _stretches_in([] if result is None else result, episode)) is not None:
                return _Result(_NO_CHANGES, stretches)
            return _Result(self._reader.read(result, episode), [range(len(episode))])
        except RlrecError as error:
            raise RlrecError(f"{where} {error}.") from None


def _joined(waiting: dict[int, _Result]) -> Changed:
    """Concatenates the changes of several episodes, which are given by each episode's index."""
    changes, stretches = zip(*waiting.values())
    replaced, *blocks = zip(*changes)
    steps, episodes = (join_blocks(each) if each[0] else {} for each in blocks)
    return Changed(list(waiting), Changes(replaced[0], steps, episodes), list(stretches))
