"""Where episodes end, by the arrays that mark it: flags, starts, ends, lengths and ids."""

from collections.abc import Callable, Collection

import numpy as np

from rlrec.formats.importing.file import Array, ArrayFile
from rlrec.formats.importing.roles import (
    DONES,
    ENDS,
    FLAGS,
    IDS,
    LENGTHS,
    STARTS,
    STEP_NUMBERS,
    Roles,
)
from rlrec.formats.importing.rows import Mapped, Rows, are_flags, as_flags, block_rows, blocks_of
from rlrec.values.columns import TERMINATEDS, TRUNCATEDS

_VAGUE_NAMES = ("starts", "ends", "indices")
NO_STOPS = np.zeros(0, np.int64)
"""An empty array of stops. A stop is the index one past an episode's last row."""


def stops_of(flags: Rows, name: str) -> np.ndarray:
    """Returns the index one past each row whose flag is set. `name` is for the error message."""
    found = [start + 1 + np.flatnonzero(as_flags(each, name)) for start, each in blocks_of(flags)]
    return np.concatenate([NO_STOPS, *found])


def holds_flags(array: Array) -> bool:
    is_narrow = array.is_numbers and array.shape[1:] in ((), (1,))
    return is_narrow and all(are_flags(block) for _, block in blocks_of(array.rows))


def marks_long_episodes(roles: Roles, rows: int) -> bool:
    """Returns whether starts, ends, lengths or ids group `rows` rows into fewer episodes."""
    found = (read(roles.first(role), rows) for role, (read, _) in _READERS.items() if role in roles)
    return any(each is not None and len(np.setdiff1d(each, [0, rows])) < rows - 1 for each in found)


def drop_lookalikes(roles: Roles, rows: int) -> None:
    """Stops treating arrays as episode starts, ends, ids or step numbers if only the name fits.

    Arrays that the user named with --key keep their meaning.
    """
    flags = {role: roles.first(role) for role in FLAGS if role in roles}
    flags = {role: array for role, array in flags.items() if array.length == rows}
    if tell_every_end(flags):
        for role in {STARTS, ENDS} - roles.given:
            if roles.names.get(role, "").rpartition("/")[2].casefold() in _VAGUE_NAMES:
                del roles.names[role]
    if IDS not in roles or (ids := roles.first(IDS)).length != rows:
        return
    if is_fractional(ids) and IDS not in roles.given:
        del roles.names[IDS]
    elif STEP_NUMBERS in roles and STEP_NUMBERS not in roles.given:
        # If the flags end exactly each id's rows, the rows are in order without step numbers.
        stops = np.append(changes_of(ids), rows)
        if np.array_equal(flagged_stops(roles, rows), stops):
            del roles.names[STEP_NUMBERS]


def tell_every_end(flags: Collection[str]) -> bool:
    """Returns whether these kinds of end flags together mark both terminations and timeouts."""
    return DONES in flags or (TERMINATEDS in flags and TRUNCATEDS in flags)


def marked_stops(file: ArrayFile, roles: Roles, rows: int) -> np.ndarray:
    """Returns the index one past each episode, by the arrays that mark episodes without flags.

    Those are starts, ends, lengths, ids and step numbers. The result is empty if there are none.
    """
    found = []
    if ENDS in roles and roles.names[ENDS] != "indices":
        _make_exclusive(file, roles.names[ENDS], rows)
    for role, (read, use) in _READERS.items():
        if role not in roles:
            continue
        if (stops := read(roles.first(role), rows)) is None:
            roles.drop(role, f"does not tell {use}, for {rows:,} steps")
        else:
            found.append(stops)
            file.uses[roles.names[role]] = use
    # An array named like step numbers may count something else, so it ends episodes only beside
    # ids, or if nothing else does.
    has_others = found or file.cuts is not None or any(role in roles for role in FLAGS)
    counts_steps = IDS in roles or not has_others
    if STEP_NUMBERS in roles:
        numbers = roles.first(STEP_NUMBERS)
        stops = NO_STOPS
        if is_column(numbers, rows) and (counts_steps or STEP_NUMBERS in roles.given):
            # A number that repeats is an episode of one step only if there are no episode ids.
            repeats_end = IDS not in roles and numbers.rows.dtype.kind != "f"
            stops = changes(numbers.rows, numbers.rows, np.less_equal if repeats_end else np.less)
        if len(stops):
            found.append(stops)
            file.uses[roles.names[STEP_NUMBERS]] = "the number of each step in its episode"
    if not found:
        return NO_STOPS
    stops = np.unique(np.concatenate([*found, [rows]]))
    return stops[stops > 0]


def _make_exclusive(file: ArrayFile, name: str, rows: int) -> None:
    """Adds 1 to an array of episode ends, if it holds the index of each episode's last row."""
    ends = file.arrays[name]
    is_list = ends.is_numbers and len(ends.shape) == 1 and 0 < ends.length < rows
    if is_list and (values := ends.rows[:])[-1] == rows - 1:
        file.arrays[name] = Array(values.astype(np.int64) + 1)


def is_column(array: Array, rows: int) -> bool:
    return array.is_numbers and array.shape in ((rows,), (rows, 1))


def _whole_numbers(array: Array, rows: int) -> np.ndarray | None:
    """Returns an array's values if each row is one whole number from 0 to `rows`, or else None."""
    if not 0 <= array.length <= rows + 1 or not is_column(array, array.length):
        return None
    values = np.concatenate([NO_STOPS, *(block.ravel() for _, block in blocks_of(array.rows))])
    fits = (values == np.round(values)) & (values >= 0) & (values <= rows)
    return values.astype(np.int64) if fits.all() else None


def _stops_from_starts(array: Array, rows: int) -> np.ndarray | None:
    """Reads episode boundaries from first-step flags or indices. Returns None if it is neither."""
    if array.length == rows and holds_flags(array):
        return np.asarray(stops_of(array.rows, STARTS) - 1)
    starts = _whole_numbers(array, rows)
    return None if starts is None or (np.diff(starts) <= 0).any() else starts


def _stops_from_ends(array: Array, rows: int) -> np.ndarray | None:
    """Reads episode boundaries from last-step flags or end indices. Returns None if neither."""
    if array.length == rows and holds_flags(array):
        return stops_of(array.rows, ENDS)
    ends = _whole_numbers(array, rows)
    return None if ends is None or (np.diff(ends) <= 0).any() else ends


def _stops_from_lengths(array: Array, rows: int) -> np.ndarray | None:
    lengths = _whole_numbers(array, rows)
    return None if lengths is None or lengths.sum() != rows else np.cumsum(lengths)


def _stops_from_ids(array: Array, rows: int) -> np.ndarray | None:
    return changes_of(array) if array.length == rows else None


_READERS: dict[str, tuple[Callable[[Array, int], np.ndarray | None], str]] = {
    STARTS: (_stops_from_starts, "where episodes start"),
    ENDS: (_stops_from_ends, "where episodes end"),
    LENGTHS: (_stops_from_lengths, "the length of each episode"),
    IDS: (_stops_from_ids, "the episode of each step"),
}


def differ(later: np.ndarray, earlier: np.ndarray) -> np.ndarray:
    """Returns where two arrays differ. NaN equals NaN, and floats compare in the narrower type."""
    if later.dtype != earlier.dtype and later.dtype.kind == earlier.dtype.kind == "f":
        narrower = min(later.dtype, earlier.dtype, key=lambda dtype: dtype.itemsize)
        with np.errstate(over="ignore"):
            later, earlier = later.astype(narrower), earlier.astype(narrower)
    return np.asarray((later != earlier) & ((later == later) | (earlier == earlier)))


def changes(later: Rows, earlier: Rows, compare: Callable[..., np.ndarray]) -> np.ndarray:
    """Returns each index i at which `compare(later[i], earlier[i - 1])` holds for any element."""
    found, size, count = [NO_STOPS], block_rows([later, earlier]), earlier.shape[0]
    for start in range(0, count - 1, size):
        stop = min(start + size, count - 1)
        differs = compare(later[start + 1 : stop + 1], earlier[start:stop])
        found.append(start + 1 + np.flatnonzero(differs.reshape(stop - start, -1).any(axis=1)))
    return np.concatenate(found)


def chain_breaks(pairs: list[tuple[Array, Array]]) -> np.ndarray:
    """Returns the rows whose observation differs from the previous row's next observation.

    Each pair is `(observations, next observations)` for one part of the observation.
    """
    found = NO_STOPS
    for observations, following in pairs:
        breaks = changes(observations.rows, following.rows, differ)
        if following.mask is not None:
            breaks = np.intersect1d(breaks, stops_of(following.mask, "a mask"))
        found = np.union1d(found, breaks)
    return found


def changes_of(array: Array) -> np.ndarray:
    """Returns the indices of the rows that differ from the row before."""
    return changes(array.rows, array.rows, differ)


def is_fractional(array: Array) -> bool:
    is_float = array.rows.dtype.kind == "f"
    return is_float and any((block % 1 > 0).any() for _, block in blocks_of(array.rows))


def flagged_stops(roles: Roles, rows: int) -> np.ndarray:
    """Returns the index one past each row that has any end flag set."""
    flags = (roles.first(role) for role in FLAGS if role in roles)
    found = [stops_of(each.rows, "") for each in flags if each.length == rows and holds_flags(each)]
    return np.unique(np.concatenate([NO_STOPS, *found]))


def blank_rows(array: Array) -> np.ndarray:
    """Returns the indices of the rows that hold only zeros or NaN."""

    def are_blank(rows: np.ndarray) -> np.ndarray:
        return np.asarray(((rows == 0) | (rows != rows)).all(axis=tuple(range(1, rows.ndim))))

    return stops_of(Mapped(array.rows, are_blank), "") - 1 if array.is_numbers else NO_STOPS
