"""Where the episodes of a flat file end, and how."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from rlrec.base.errors import RlrecError, warn
from rlrec.formats.importing.source import Request, Rows

_FLAG_ROWS = 1 << 18


class Boundaries(NamedTuple):
    """With a row for each episode."""

    stops: np.ndarray
    """One past its last row."""
    terminated: np.ndarray
    truncated: np.ndarray
    unfinished: np.ndarray


def flag_rows(array: Rows, name: str, start: int, stop: int) -> np.ndarray:
    values = np.asarray(array[start:stop])
    is_numbers = values.dtype.kind in "biuf" and values.size == len(values)
    if not is_numbers or not np.isin(values, (0, 1)).all():
        raise RlrecError(f"{name} must hold a 0 or a 1 for each step, and does not. Correct it.")
    return values.reshape(-1).astype(bool)


def stops_of(array: Rows | None, name: str) -> np.ndarray:
    """One past each row whose flag is set."""
    found = [np.zeros(0, np.int64)]
    if array is None:
        return found[0]
    for start in range(0, array.shape[0], _FLAG_ROWS):
        found.append(start + 1 + np.flatnonzero(flag_rows(array, name, start, start + _FLAG_ROWS)))
    return np.concatenate(found)


def jumps(pairs: list[tuple[Rows, Rows]], present: Any, steps: int, size: int) -> np.ndarray:
    """One past each row whose next observation is not the observation of the row after it."""
    found = [np.zeros(0, np.int64)]
    for start in range(0, steps - 1 if pairs else 0, size):
        stop = min(start + size, steps - 1)
        differs = np.zeros(stop - start, bool)
        for observations, following in pairs:
            later, claimed = observations[start + 1 : stop + 1], following[start:stop]
            unequal = (later != claimed) & ((later == later) | (claimed == claimed))  # NaN
            differs |= unequal.reshape(len(differs), -1).any(axis=1)
        if present is not None:
            differs &= present[start:stop].astype(bool)
        found.append(start + 1 + np.flatnonzero(differs))
    return np.concatenate(found)


def find_boundaries(
    request: Request, steps: int, terminals: np.ndarray, timeouts: np.ndarray, jumped: np.ndarray
) -> Boundaries:
    """From the stops that the two flags and the jumps in the observations give."""
    if request.split_on_timeouts:
        terminals = terminals[:0]
    stops = np.union1d(terminals, timeouts)
    if not len(stops) and request.episode_length is None:
        flags = "timeouts" if request.split_on_timeouts else "terminals or timeouts"
        raise RlrecError(
            f"No row of {request.name} has {flags} set, so its episodes cannot be told apart. "
            f"Give their length with --episode-length N, which is {steps} if it is one episode."
        )
    limited = np.zeros(0, np.int64)
    if request.episode_length is not None:
        known = np.union1d(stops, jumped)
        limited = np.concatenate([limited, *_at_limit(known, steps, request.episode_length)])
        stops = np.union1d(stops, limited)
    if len(unflagged := np.setdiff1d(jumped, stops)):
        warn(
            f"In {len(unflagged):,} of {steps:,} rows, the first being row {unflagged[0] - 1}, no "
            "flag is set but next_observations is not the following observation. "
            "An episode is truncated at each, so that every transition is kept as it is."
        )
        stops = np.union1d(stops, unflagged)
    has_tail = not len(stops) or stops[-1] < steps
    stops = np.append(stops, steps) if has_tail else stops
    terminated = np.isin(stops, terminals)
    unfinished = (stops == steps) & has_tail
    return Boundaries(stops, terminated, ~terminated | np.isin(stops, timeouts), unfinished)


def _at_limit(stops: np.ndarray, steps: int, length: int) -> Iterator[np.ndarray]:
    """The stops that a time limit adds between the known ones."""
    starts, ends = np.append(0, stops), np.append(stops, steps + 1)
    long = ends - starts > length
    for start, end in zip(starts[long].tolist(), ends[long].tolist()):
        yield np.arange(start + length, end, length)
