"""Bringing the rows of a buffer or a log into the order in which each environment made them."""

from dataclasses import replace

import numpy as np

from rlrec.base.wording import counted
from rlrec.formats.arrays.markers import (
    blank_rows,
    chain_breaks,
    changes_of,
    flagged_stops,
    is_column,
    is_fractional,
)
from rlrec.formats.exchange import NEXT_OBSERVATIONS
from rlrec.formats.importing import layouts
from rlrec.formats.importing.file import Array, ArrayFile, key_flag
from rlrec.formats.importing.roles import IDS, LANES, STEP_NUMBERS, Roles, role_named
from rlrec.formats.importing.source import Request, several_datasets
from rlrec.values.columns import ACTIONS, OBSERVATIONS, REWARDS

_POSITIONS = ("ptr", "_pointer", "pointer", "insert_index", "idx", "pos")
_SIZES = ("size", "_size")
_SAMPLED_ROWS = 1 << 14


def put_in_order(file: ArrayFile, roles: Roles, request: Request) -> None:
    """Reorders a file's rows so that each episode's steps follow each other, oldest first."""
    if file.is_own or file.layout.has_whole_episodes:
        return
    _unroll_ring(file, roles)
    if file.cuts is None:
        _drop_unfilled_rows(file, roles)
    elif file.layout == layouts.EPISODE_LIST:
        _transpose_vector_steps(file, roles, request)
    if file.cuts is None or (file.stretch_names and not file.episodes):
        _sort_by_episode(file, roles)


def _keep_rows(file: ArrayFile, roles: Roles, rows: np.ndarray) -> None:
    """Selects these rows, in this order, in every array that has a row for each step."""
    count = roles.first(ACTIONS).length
    for name, array in file.arrays.items():
        if array.length == count:
            file.arrays[name] = array.at(rows)


def _unroll_ring(file: ArrayFile, roles: Roles) -> None:
    """Keeps only a replay buffer's filled rows, oldest first, if it has a position and a size."""
    capacity, files = roles.first(ACTIONS).length, len(file.stretch_names)
    counters = {
        name: array
        for name, array in file.arrays.items()
        if name in (*_POSITIONS, *_SIZES, "full") and array.rows.dtype.kind in "biu"
        if array.shape == ((files,) if files else ())
    }
    position_name = next((name for name in _POSITIONS if name in counters), None)
    size_name = next((name for name in (*_SIZES, "full") if name in counters), None)
    if not (position_name and size_name):
        return
    if files:
        raise several_datasets(f"Each file of {file.name} is a replay buffer.")
    position, size = (int(counters[name].rows[()]) for name in (position_name, size_name))
    if size_name == "full":
        size = capacity if size else position
    if 0 < size <= capacity and position in range(size + 1):
        _keep_rows(file, roles, (position + np.arange(size)) % size)


def _drop_unfilled_rows(file: ArrayFile, roles: Roles) -> None:
    """Drops the rows of zeros at the end of arrays that were made larger than needed."""
    rows, observations = roles.first(ACTIONS).length, roles.first(OBSERVATIONS)
    if observations.rows.dtype.kind != "f" or observations.length != rows:
        return
    blank = np.arange(max(0, rows - 2), rows)
    arrays = [roles.first(role) for role in (ACTIONS, REWARDS, OBSERVATIONS) if role in roles]
    if not all(each.length == rows and len(blank_rows(each.at(blank))) == 2 for each in arrays):
        return
    filled = (
        max(np.setdiff1d(np.arange(rows), blank_rows(each)).max(initial=-1) for each in arrays) + 1
    )
    # An inverted flag such as `not_done` is set in all of those rows, and any other in none.
    ends = np.count_nonzero(flagged_stops(roles, rows) > filled)
    if filled and ends in (0, rows - filled) and len(blank_rows(observations)) < rows:
        _keep_rows(file, roles, np.arange(filled))
        file.uses[f"the last {counted(rows - filled, 'row')}"] = "left out: they hold only zeros"


def _transpose_vector_steps(file: ArrayFile, roles: Roles, request: Request) -> None:
    """Regroups by environment a list whose items are each one step of a vector environment.

    Without --time-major, it asks the user if the list only looks like that.
    """
    assert file.cuts is not None
    steps, envs = len(file.cuts), int(file.cuts[0])
    if (np.diff(file.cuts) != envs).any() or request.time_major is False:
        return
    if not request.time_major:
        flagged = flagged_stops(roles, steps * envs)
        ends_with_items = np.isin(flagged, file.cuts).all()
        if min(steps, envs) < 2 or ends_with_items or np.isin(file.cuts, flagged).mean() > 0.5:
            return
        file.ask(
            f"Each of the {steps:,} items of {file.name} has {envs:,} rows, with ends among them.",
            {
                f"an item is one step of {envs:,} environments": "--time-major",
                "an item is a stretch of one environment": "--no-time-major",
            },
        )
    _keep_rows(file, roles, np.arange(steps * envs).reshape(steps, envs).T.ravel())
    file.layout, file.cuts = layouts.TIME_MAJOR, np.arange(1, envs + 1) * steps
    file.stretch_names = []


def _sort_by_episode(file: ArrayFile, roles: Roles) -> None:
    """Sorts interleaved rows by environment or agent id, episode id and step number.

    It raises if the same ids and step number come twice, unless the rows are already in order.
    """
    rows = roles.first(ACTIONS).length
    flagged, cuts = flagged_stops(roles, rows), np.array([rows]) if file.cuts is None else file.cuts
    env_ids = _interleaved_env_ids(file, roles, np.union1d(flagged, cuts))
    has_ids = IDS in roles and roles.first(IDS).length == rows
    names = [*env_ids, roles.names[IDS]] if has_ids else env_ids
    if not names:
        return
    changing = [changes_of(file.arrays[name]) for name in names]
    starts = np.unique(np.concatenate([[0], cuts[:-1], *changing]))
    labels = [_first_occurrences(file.arrays[name].at(starts).rows[:]) for name in names]
    runs = _first_occurrences(np.stack([cuts.searchsorted(starts, "right"), *labels], axis=1))
    groups, step_numbers = np.repeat(runs, np.diff(starts, append=rows)), np.arange(rows)
    if has_ids and STEP_NUMBERS in roles and is_column(roles.first(STEP_NUMBERS), rows):
        step_numbers = roles.first(STEP_NUMBERS).rows[:].ravel()
        names = [*names, roles.names[STEP_NUMBERS]]
    elif not env_ids and _ids_count_again(file, roles, starts, runs, flagged):
        return
    order = np.lexsort((step_numbers, groups))
    is_sorted = bool((np.diff(order) > 0).all())
    repeats = (np.diff(groups[order]) == 0) & (np.diff(step_numbers[order]) == 0)
    if repeats.any() and not _are_in_order(roles, step_numbers, starts, flagged, is_sorted):
        file.ask(
            f"In {file.name}, the same {' and '.join(names)} come more than once.",
            {
                "several environments or agents take turns, as PATH tells": "--key env_ids=PATH",
                "the rows are in order": f"{key_flag(IDS, '')} {key_flag(STEP_NUMBERS, '')}",
            },
        )
    if is_sorted or repeats.any():
        return
    _keep_rows(file, roles, order)
    file.cuts, file.stretch_names = np.append(np.flatnonzero(np.diff(groups[order])) + 1, rows), []
    name = f"{file.layout.name}, sorted by {' and '.join(names)}"
    file.layout = replace(file.layout, name=name, has_lanes=not has_ids)


def _first_occurrences(labels: np.ndarray) -> np.ndarray:
    """Returns for each label the index at which that label first occurs."""
    labels = labels.astype(str) if labels.dtype == object else labels
    _, firsts, inverse = np.unique(labels, return_index=True, return_inverse=True, axis=0)
    return firsts[inverse.ravel()]


def _interleaved_env_ids(file: ArrayFile, roles: Roles, stops: np.ndarray) -> list[str]:
    """Returns the names of the arrays of environment or agent ids that change within episodes."""
    rows = roles.first(ACTIONS).length
    if LANES in roles.given:
        return [roles.names[LANES]] if LANES in roles and roles.first(LANES).length == rows else []

    def take_turns(ids: Array) -> bool:
        if ids.shape not in ((rows,), (rows, 1)) or is_fractional(ids):
            return False
        turns = np.setdiff1d(changes_of(ids), stops)
        return bool(len(turns)) and not _follow_on(roles, turns)

    found = [
        name for name, ids in file.arrays.items() if role_named(name) == LANES and take_turns(ids)
    ]
    for name, ids in file.arrays.items() if file.layout == layouts.TABLE and not found else ():
        if name not in roles.names.values() and _cycles(ids, stops) and take_turns(ids):
            file.ask(
                f"In {file.name}, {name} goes through the same values over and over.",
                {
                    "it tells apart environments or agents that take turns": key_flag(LANES, name),
                    "the rows are in order": key_flag(LANES, ""),
                },
            )
    return found


def _cycles(ids: Array, stops: np.ndarray) -> bool:
    """Returns whether a column cycles through a few values, and does not just count the steps."""
    if ids.rows.dtype.kind not in "iuO" or len(ids.shape) != 1:
        return False
    sample = ids.rows[:_SAMPLED_ROWS]
    period = len(set(sample.tolist()))
    is_periodic = 1 < period <= len(sample) // 4 and (sample[period:] == sample[:-period]).all()
    return bool(is_periodic and (stops % period).any())


def _follow_on(roles: Roles, rows: np.ndarray) -> bool:
    """Returns whether the next observations show that each of these rows follows the row before."""
    if NEXT_OBSERVATIONS not in roles:
        return False
    pair = roles.first(OBSERVATIONS), roles.first(NEXT_OBSERVATIONS)
    return not np.isin(rows, chain_breaks([pair])).any()


def _ids_count_again(
    file: ArrayFile, roles: Roles, starts: np.ndarray, runs: np.ndarray, flagged: np.ndarray
) -> bool:
    """Returns whether an id that comes back belongs to another episode, as in two joined logs.

    `starts` has the first row of each run of one id, and `runs` the first run with that id.
    """
    is_last = np.isin(
        np.arange(len(runs)), len(runs) - 1 - np.unique(runs[::-1], return_index=True)[1]
    )
    if is_last.all() or IDS in roles.given:
        return False
    if LANES in roles.given or np.isin(starts[1:][~is_last[:-1]], flagged).any():
        return True
    if len(flagged) or np.median(np.diff(starts)) < 2:
        return False
    name = roles.names[IDS]
    return file.ask(
        f"In {file.name}, values of {name} come back after others.",
        {
            "the rows of one value are one episode": key_flag(IDS, name),
            "the count starts again, and the rows are in order": key_flag(LANES, ""),
        },
    )


def _are_in_order(
    roles: Roles, times: np.ndarray, starts: np.ndarray, flagged: np.ndarray, is_sorted: bool
) -> bool:
    """Returns whether a log with repeated step numbers is from one environment, and in order.

    `times` has each row's step number, `starts` the rows where an id changes, and `flagged` the
    index after each end flag. The alternative is that agents or environments share each step.
    """
    repeating = np.flatnonzero(np.diff(times) == 0) + 1
    repeating = np.setdiff1d(repeating, starts)
    if not len(repeating):  # whole episodes, of runs that each count from 0
        return bool((times[starts] == times.min()).all())
    # Agents that share a step also share its flag. If only some rows have it, they are different
    # steps.
    is_shared = np.isin(repeating, flagged) == np.isin(repeating + 1, flagged)
    return is_sorted and (_follow_on(roles, repeating) or not is_shared.all())
