"""Where episodes end, by the arrays that mark it: flags, starts, ends, lengths and ids."""

from collections.abc import Callable, Collection

import numpy as np

from rlrec.base.errors import warn
from rlrec.formats.arrays.file import Array, ArrayFile
from rlrec.formats.arrays.roles import DONES, ENDS, FLAGS, IDS, LENGTHS, STARTS, STEP_NUMBERS, Roles
from rlrec.formats.importing.rows import Rows, are_flags, as_flags, block_rows, blocks_of
from rlrec.values.columns import TERMINATEDS, TRUNCATEDS

_VAGUE_NAMES = ("starts", "ends", "indices")
NO_STOPS = np.zeros(0, np.int64)
"""A stop is one past the last row of an episode."""


def stops_of(flags: Rows, name: str) -> np.ndarray:
    found = [start + 1 + np.flatnonzero(as_flags(each, name)) for start, each in blocks_of(flags)]
    return np.concatenate([NO_STOPS, *found])


def holds_flags(array: Array) -> bool:
    is_column = array.is_numbers and array.shape[1:] in ((), (1,))
    return is_column and all(are_flags(block) for _, block in blocks_of(array.rows))


def marks_long_episodes(roles: Roles, rows: int) -> bool:
    """Whether a marker groups `rows` rows into fewer episodes, so that a row is a step."""
    found = (read(roles.first(role), rows) for role, (read, _) in _READERS.items() if role in roles)
    return any(each is not None and len(np.setdiff1d(each, [0, rows])) < rows - 1 for each in found)


def drop_lookalikes(file: ArrayFile, roles: Roles, rows: int) -> None:
    """Arrays that have a marker's name, and by their values or by the flags are none."""
    flags = {role: roles.first(role) for role in FLAGS if role in roles}
    flags = {role: array for role, array in flags.items() if array.length == rows}
    if tell_every_end(flags):
        for role in {STARTS, ENDS} - roles.given:
            if roles.names.get(role, "").rpartition("/")[2].casefold() in _VAGUE_NAMES:
                del roles.names[role]
    if IDS not in roles or (ids := roles.first(IDS)).length != rows:
        return
    is_fractional = ids.rows.dtype.kind == "f" and any(
        (block % 1 > 0).any() for _, block in blocks_of(ids.rows)
    )
    if is_fractional and IDS not in roles.given:
        del roles.names[IDS]
    elif STEP_NUMBERS in roles and STEP_NUMBERS not in roles.given:
        # Flags that end each id's rows show that those are whole and in order.
        stops = np.append(changes(ids.rows, ids.rows, differ), rows)
        flagged = [stops_of(each.rows, role) for role, each in flags.items() if holds_flags(each)]
        if np.array_equal(np.unique(np.concatenate([NO_STOPS, *flagged])), stops):
            del roles.names[STEP_NUMBERS]


def tell_every_end(flags: Collection[str]) -> bool:
    return DONES in flags or (TERMINATEDS in flags and TRUNCATEDS in flags)


def marked_stops(file: ArrayFile, roles: Roles, rows: int) -> np.ndarray | None:
    """Those that the layout and the markers give, the last row's included. None if none do."""
    found = [] if file.cuts is None else [file.cuts]
    for role, (read, use) in _READERS.items():
        if role not in roles:
            continue
        if (stops := read(roles.first(role), rows)) is None:
            roles.drop(role, f"does not tell {use}, for {rows:,} steps")
        else:
            found.append(stops)
            file.uses[roles.names[role]] = use
    # Alone beside other signs, an array of that name may count something else.
    counts_steps = IDS in roles or not (found or any(role in roles for role in FLAGS))
    if STEP_NUMBERS in roles:
        numbers = roles.first(STEP_NUMBERS)
        stops = NO_STOPS
        if _is_column(numbers, rows) and (counts_steps or STEP_NUMBERS in roles.given):
            # A number that repeats is an episode of one step only where nothing else tells.
            repeats_end = IDS not in roles and numbers.rows.dtype.kind != "f"
            stops = changes(numbers.rows, numbers.rows, np.less_equal if repeats_end else np.less)
        if len(stops):
            found.append(stops)
            file.uses[roles.names[STEP_NUMBERS]] = "the number of each step in its episode"
    if not found:
        return None
    stops = np.unique(np.concatenate([*found, [rows]]))
    return stops[stops > 0]


def _is_column(array: Array, rows: int) -> bool:
    return array.is_numbers and array.shape in ((rows,), (rows, 1))


def _whole_numbers(array: Array, rows: int) -> np.ndarray | None:
    """Of an array that has a number from 0 to `rows` for each episode."""
    if not 0 <= array.length <= rows + 1 or not _is_column(array, array.length):
        return None
    values = np.concatenate([NO_STOPS, *(block.ravel() for _, block in blocks_of(array.rows))])
    fits = (values == np.round(values)) & (values >= 0) & (values <= rows)
    return values.astype(np.int64) if fits.all() else None


def _from_starts(array: Array, rows: int) -> np.ndarray | None:
    if array.length == rows and holds_flags(array):
        return stops_of(array.rows, STARTS) - 1
    starts = _whole_numbers(array, rows)
    return None if starts is None or (np.diff(starts) <= 0).any() else starts


def _from_ends(array: Array, rows: int) -> np.ndarray | None:
    if array.length == rows and holds_flags(array):
        return stops_of(array.rows, ENDS)
    ends = _whole_numbers(array, rows)
    return None if ends is None or (np.diff(ends) <= 0).any() else ends


def _from_lengths(array: Array, rows: int) -> np.ndarray | None:
    lengths = _whole_numbers(array, rows)
    return None if lengths is None or lengths.sum() != rows else np.cumsum(lengths)


def _from_ids(array: Array, rows: int) -> np.ndarray | None:
    return changes(array.rows, array.rows, differ) if array.length == rows else None


_READERS: dict[str, tuple[Callable[[Array, int], np.ndarray | None], str]] = {
    STARTS: (_from_starts, "where episodes start"),
    ENDS: (_from_ends, "where episodes end"),
    LENGTHS: (_from_lengths, "the length of each episode"),
    IDS: (_from_ids, "the episode of each step"),
}


def differ(later: np.ndarray, earlier: np.ndarray) -> np.ndarray:
    """NaN counts as equal to itself."""
    return (later != earlier) & ((later == later) | (earlier == earlier))


def changes(later: Rows, earlier: Rows, compare: Callable[..., np.ndarray]) -> np.ndarray:
    """Each row of `later` that `compare` sets apart from the row before it in `earlier`."""
    found, size, count = [NO_STOPS], block_rows([later, earlier]), earlier.shape[0]
    for start in range(0, count - 1, size):
        stop = min(start + size, count - 1)
        differs = compare(later[start + 1 : stop + 1], earlier[start:stop])
        found.append(start + 1 + np.flatnonzero(differs.reshape(stop - start, -1).any(axis=1)))
    return np.concatenate(found)


def chain_breaks(pairs: list[tuple[Array, Array]]) -> np.ndarray:
    """The rows whose observation is not the next observation of the row before."""
    found = NO_STOPS
    for observations, following in pairs:
        breaks = changes(observations.rows, following.rows, differ)
        if following.mask is not None:
            breaks = np.intersect1d(breaks, stops_of(following.mask, "a mask"))
        found = np.union1d(found, breaks)
    return found


def sort_by_episode(file: ArrayFile, roles: Roles, rows: int) -> None:
    """Bring each episode's rows together, as a log of several environments at once needs."""
    if IDS not in roles or roles.first(IDS).length != rows or file.cuts is not None:
        return
    ids = roles.first(IDS).rows
    starts = np.append(0, changes(ids, ids, differ))
    labels = Array(ids).taken(len(starts), starts.__getitem__).rows[:]
    labels = labels.astype(str) if labels.dtype == object else labels
    _, firsts, episodes = np.unique(labels, return_index=True, return_inverse=True, axis=0)
    steps = None
    if STEP_NUMBERS in roles and _is_column(numbers := roles.first(STEP_NUMBERS), rows):
        steps = numbers.rows
    goes_back = steps is not None and len(np.setdiff1d(changes(steps, steps, np.less), starts))
    if len(firsts) == len(starts) and not goes_back:
        return
    ranks = np.repeat(firsts[episodes.ravel()], np.diff(starts, append=rows))
    times = np.arange(rows) if steps is None else steps[:].ravel()
    order, name = np.lexsort((times, ranks)), roles.names[IDS]
    if ((np.diff(ranks[order]) == 0) & (np.diff(times[order]) == 0)).any():
        warn(
            f"In {file.name}, the same {name} and {roles.names[STEP_NUMBERS]} come more than once, "
            "so the rows keep their order. If several environments take turns, name the column "
            f"that tells them apart too, as with --key episode_ids=env,{name}."
        )
        return
    by = name if steps is None else f"{name} and {roles.names[STEP_NUMBERS]}"
    warn(
        f"The rows of {file.name} are not in order, so they are sorted by {by}. To keep their "
        "order, add --key episode_ids= --key step_numbers=."
    )
    for each, array in file.arrays.items():
        if array.length == rows:
            file.arrays[each] = array.taken(rows, order.__getitem__)
