"""Where the episodes of flat arrays end, and how."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rlrec.base.errors import RlrecError, warn
from rlrec.base.wording import counted
from rlrec.formats.arrays.file import ArrayFile
from rlrec.formats.arrays.markers import (
    NO_STOPS,
    chain_breaks,
    marked_stops,
    stops_of,
    tell_every_end,
)
from rlrec.formats.arrays.roles import DONES, FLAGS, MARKERS, Roles
from rlrec.formats.exchange import NEXT_OBSERVATIONS
from rlrec.formats.importing.rows import as_flags
from rlrec.formats.importing.source import Request
from rlrec.values.columns import OBSERVATIONS, TERMINATEDS, TRUNCATEDS

_USES = {TERMINATEDS: TERMINATEDS, TRUNCATEDS: TRUNCATEDS, DONES: "where episodes end"}


class Ends(NamedTuple):
    """With a row for each episode."""

    stops: np.ndarray
    """One past its last step."""
    terminated: np.ndarray
    truncated: np.ndarray
    unfinished: np.ndarray


class EndFinder:
    """Gathers the stops that each array gives, counted in steps, and settles them."""

    def __init__(self, file: ArrayFile, roles: Roles, request: Request, rows: int) -> None:
        self._file, self._roles, self._request, self._rows = file, roles, request, rows
        self._final_rows = NO_STOPS if file.final_rows is None else file.final_rows
        self.steps = rows - len(self._final_rows)
        marked = marked_stops(file, roles, rows)
        self.partly_used: list[str] = []
        """The flags that stay set for some steps before an episode ends."""
        self._flags = {role: self._flag_stops(role, marked) for role in FLAGS if role in roles}
        self.after_finals = self._final_rows - np.arange(len(self._final_rows))
        """For each row that holds a final observation, how many steps come before it."""
        stops = self._in_steps(
            np.append(self._final_rows + 1, NO_STOPS if marked is None else marked)
        )
        self.marked = stops if len(stops) else None
        self._goals = self._flags.get(TERMINATEDS, NO_STOPS)
        if request.split_on_timeouts:
            self._flags.pop(TERMINATEDS, None)

    def _in_steps(self, stops: np.ndarray) -> np.ndarray:
        stops = np.unique(stops - self._final_rows.searchsorted(stops))
        return stops[stops > 0]

    def _flag_stops(self, role: str, marked: np.ndarray | None) -> np.ndarray:
        name, flags = self._roles.names[role], self._roles.first(role)
        self._file.uses[name] = _USES[role]
        if flags.length == self._rows:
            return self._in_steps(self._without_early(role, stops_of(flags.rows, name)))
        if marked is None or flags.length != len(marked):
            raise rows_misfit(self._file, name, self._rows)
        self._file.uses[name] += ", for each episode"
        return self._in_steps(marked[as_flags(flags.rows[:], name)])

    def _without_early(self, role: str, stops: np.ndarray) -> np.ndarray:
        """As robomimic's `dones`, which are set from a success to the end of its group."""
        file = self._file
        if file.cuts is None or not (file.is_grouped or file.has_whole_episodes):
            return stops
        ends = file.cuts[file.cuts.searchsorted(stops)]
        flags_to_end = stops.searchsorted(ends, "right") - np.arange(len(stops)) - 1
        is_early = (stops < ends) & (file.has_whole_episodes | (flags_to_end == ends - stops))
        if is_early.any():
            self.partly_used.append(role)
            warn(
                f"{self._roles.names[role]} in {file.name} is set on some steps before an episode "
                "ends. Only the flag of its last step counts, and all are kept in extras."
            )
        return stops[~is_early]

    def settle(self) -> Ends:
        flags, length, steps = self._flags, self._request.episode_length, self.steps
        flagged = np.unique(np.concatenate([NO_STOPS, *flags.values()]))
        marked = NO_STOPS if self.marked is None else self.marked
        stops, breaks = np.union1d(flagged, marked), self._breaks()
        if not (len(stops) or length or NEXT_OBSERVATIONS in self._roles):
            self._refuse_endless()
        if length:
            stops = np.union1d(stops, _at_limit(np.union1d(stops, breaks), steps, length))
        self._warn_of_breaks(np.setdiff1d(breaks, stops))
        has_tail = steps not in stops
        stops = np.union1d(np.union1d(stops, breaks), [steps])
        at_limit = np.diff(stops, prepend=0) == (length or -1)
        terminated, timed_out, done = (np.isin(stops, flags.get(role, ())) for role in FLAGS)

        # The recording stopped where no flag is set, if the file has one for every kind of end.
        unfinished = (stops == steps) & has_tail & bool(flags or length)
        if tell_every_end(flags) and not self._file.has_whole_episodes:
            unflagged = np.isin(stops, marked) & ~np.isin(stops, flagged) & ~at_limit
            unfinished |= unflagged
            self._warn_of_markers(unflagged)
        if TERMINATEDS not in flags and {DONES, TRUNCATEDS} <= flags.keys():
            terminated = done & ~timed_out
        elif TERMINATEDS not in flags and not self._request.split_on_timeouts:
            told = done if DONES in flags else np.isin(stops, marked) | (not flags)
            terminated = self._assumed_terminations(
                told & ~(timed_out | at_limit | unfinished), stops
            )
        ends = Ends(stops, terminated, ~terminated | timed_out, unfinished)
        self._warn_of_likely_misreadings(ends)
        return ends

    def _breaks(self) -> np.ndarray:
        arrays, names = self._file.arrays, self._roles.names
        pairs = [
            (arrays[names[OBSERVATIONS + path.removeprefix(NEXT_OBSERVATIONS)]], arrays[name])
            for path, name in self._roles.under(NEXT_OBSERVATIONS).items()
        ]
        return self._in_steps(chain_breaks(pairs))

    def _refuse_endless(self) -> None:
        flags = "timeouts" if self._request.split_on_timeouts else "terminals or timeouts"
        raise RlrecError(
            f"No row of {self._file.name} has {flags} set, so its episodes cannot be told apart. "
            f"Give their length with --episode-length N, which is {self.steps} if it is one "
            "episode. Or name an array that tells, as with --key dones=PATH or "
            "--key episode_ids=PATH."
        )

    def _warn_of_markers(self, unflagged: np.ndarray) -> None:
        used = [role for role in MARKERS if role in self._roles and role not in self._roles.given]
        if used and unflagged[:-1].sum() * 2 >= len(unflagged):
            warn(
                f"{self._roles.names[used[0]]} in {self._file.name} ends {unflagged.sum():,} of "
                f"{len(unflagged):,} episodes where no flag is set. If it means something else, "
                f"add --key {used[0]}=."
            )

    def _warn_of_breaks(self, unflagged: np.ndarray) -> None:
        if len(unflagged) and (self._flags or self.marked is not None):
            warn(
                f"In {len(unflagged):,} of {self.steps:,} rows, the first being row "
                f"{unflagged[0] - 1}, no flag is set but next_observations is not the following "
                "observation. An episode is truncated at each, so that every transition is kept "
                "as it is."
            )

    def _assumed_terminations(self, unknown: np.ndarray, stops: np.ndarray) -> np.ndarray:
        """Of the ends for which the file does not say whether a time limit caused them."""
        request, has_dones = self._request, DONES in self._flags
        assumed = request.unknown_ends or ("terminated" if has_dones else "truncated")
        if unknown.any() and not request.unknown_ends:
            longest = np.diff(stops, prepend=0).max()
            limit = f"If {longest:,} steps is the time limit, add --episode-length {longest}. "
            cause = f"{self._file.name} does not say how its episodes end"
            advice = "If they terminated, add --unknown-ends terminated, and --episode-length N "
            advice += "for those that met a time limit."
            if has_dones:
                cause = f"{self._roles.names[DONES]} cannot tell a time limit from a termination"
                advice = "If all are time limits, add --unknown-ends truncated."
                advice = advice if request.episode_length else limit + advice
            count = counted(int(unknown.sum()), "episode")
            warn(f"{cause}. Taken as {assumed}: {count}. {advice}")
        return unknown & (assumed == "terminated")

    def _warn_of_likely_misreadings(self, ends: Ends) -> None:
        request, file = self._request, self._file
        repeated = np.count_nonzero(np.diff(self._goals) == 1)
        if repeated and not (request.split_on_timeouts or file.is_own or self.marked is not None):
            warn(
                f"Terminals in consecutive rows make one-step episodes: {repeated:,} of "
                f"{len(ends.stops):,}. If terminals mark a goal, as in D4RL's mazes, add "
                "--split-on-timeouts."
            )
        knows_limits = self._flags.keys() & {TRUNCATEDS, DONES} or request.episode_length
        if not (knows_limits or self.marked is not None or NEXT_OBSERVATIONS in self._roles):
            warn(
                f"{file.name} has no timeouts, so an episode that met a time limit runs on into "
                f"the next. The longest has {np.diff(ends.stops, prepend=0).max():,} steps. "
                "If there was a limit, give it with --episode-length N."
            )


def rows_misfit(file: ArrayFile, name: str, rows: int) -> RlrecError:
    return RlrecError(
        f"{file.name} has {rows:,} actions but {max(0, file.arrays[name].length):,} rows of "
        f"{name}. Each array needs a row for each step, and the observations may have one more "
        "for each episode."
    )


def _at_limit(stops: np.ndarray, steps: int, length: int) -> np.ndarray:
    """The stops that a time limit adds between the known ones."""
    starts, ends = np.append(0, stops), np.append(stops, steps + 1)
    long = ends - starts > length
    spans: Iterator[tuple[int, int]] = zip(starts[long].tolist(), ends[long].tolist())
    return np.concatenate([NO_STOPS, *(np.arange(a + length, b, length) for a, b in spans)])
