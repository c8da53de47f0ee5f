"""Where the episodes of flat arrays end, and how."""

import os
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rlrec.base.errors import RlrecError
from rlrec.base.wording import counted
from rlrec.formats.arrays import markers
from rlrec.formats.exchange import NEXT_OBSERVATIONS
from rlrec.formats.importing.file import ArrayFile, key_flag
from rlrec.formats.importing.roles import AFTER_ENDS, DONES, FINAL_ROWS, FLAGS, Roles
from rlrec.formats.importing.rows import as_flags
from rlrec.formats.importing.source import Request
from rlrec.formats.table import AFTER, TERMINATED
from rlrec.values.columns import OBSERVATIONS, REWARDS, TERMINATEDS, TRUNCATEDS

_USES = {TERMINATEDS: TERMINATEDS, TRUNCATEDS: TRUNCATEDS, DONES: "where episodes end"}
_ROUND_LENGTH = 50
"""The number that most time limits are a multiple of."""
_SHORTEST_LIMIT = 10


class Ends(NamedTuple):
    """Where and how the episodes end. Each array has a row for each episode."""

    stops: np.ndarray
    """One past each episode's last step."""
    terminated: np.ndarray
    truncated: np.ndarray
    unfinished: np.ndarray


class EndFinder:
    """Finds where and how an imported file's episodes end.

    A stop is the index one past an episode's last step. `flagged` has the stops from end flags,
    `marked` those from groups, ids or lengths, and `breaks` those where a next observation differs
    from the following row's observation. A final row holds a final observation, and is no step.
    `file.cuts` has the ends of the groups of rows that the file keeps apart, and a lane is such a
    group that holds one environment's log of many episodes.
    """

    def __init__(self, file: ArrayFile, roles: Roles, request: Request, rows: int) -> None:
        self._file, self._roles, self._request, self._rows = file, roles, request, rows
        cuts = markers.NO_STOPS if file.cuts is None else file.cuts
        by_markers = markers.marked_stops(file, roles, rows)
        marked = np.union1d(cuts, by_markers)
        self.partly_used: list[str] = []
        """The roles whose flags stay set for some steps before an episode ends."""
        flags = {role: self._flag_stops(role, marked) for role in FLAGS if role in roles}
        if request.split_on_timeouts:
            flags.pop(TERMINATEDS, None)
        flagged = np.unique(np.concatenate([markers.NO_STOPS, *flags.values()]))
        has_lanes = bool(flags) and (file.layout.has_lanes or not np.isin(flagged, cuts).all())
        self.are_marked = bool(len(by_markers) or (len(cuts) and not has_lanes))
        """Whether something other than the flags tells where every episode ends."""
        self.final_rows = self._final_rows(marked, flagged)
        self.steps = rows - len(self.final_rows)
        self.stops_from_final_rows: np.ndarray = self.final_rows - np.arange(len(self.final_rows))
        """For each row that holds a final observation, how many steps come before it."""
        self.flags = {role: self._in_steps(stops) for role, stops in flags.items()}
        self.flagged, self.breaks = self._in_steps(flagged), self._breaks()
        self.marked = self._in_steps(np.append(self.final_rows + 1, marked))
        self.differing_steps = markers.NO_STOPS
        """The breaks that end nothing, since they lie within what is known to be one episode."""
        if file.layout.has_whole_episodes:
            self.differing_steps, self.breaks = (
                np.setdiff1d(self.breaks, self.marked),
                markers.NO_STOPS,
            )
        self.are_marked |= FINAL_ROWS in roles
        if file.layout.has_lanes:
            may_end_mid_episode = bool(flags) or bool(len(by_markers))
        else:
            may_end_mid_episode = not self.are_marked and bool(flags or request.episode_length)
        self._recording_ends = self._in_steps(
            np.append(cuts, rows) if may_end_mid_episode else markers.NO_STOPS
        )
        """Where a recording stopped, whether or not an episode had ended there."""

    def _in_steps(self, stops: np.ndarray) -> np.ndarray:
        """Converts stops from row indices to step indices, by leaving out the final rows."""
        stops = np.unique(stops - self.final_rows.searchsorted(stops))
        return stops[stops > 0]

    def _flag_stops(self, role: str, marked: np.ndarray) -> np.ndarray:
        """Returns the stops from one array of flags, which has a row for each step or episode."""
        name, flags = self._roles.names[role], self._roles.first(role)
        self._file.uses[name] = _USES[role]
        if flags.length == self._rows:
            return self._without_early_flags(role, markers.stops_of(flags.rows, name))
        if not len(marked) or flags.length != len(marked):
            raise rows_misfit(self._file, name, self._rows)
        self._file.uses[name] += ", for each episode"
        return np.asarray(marked[as_flags(flags.rows[:], name)])

    def _without_early_flags(self, role: str, stops: np.ndarray) -> np.ndarray:
        """Returns the stops without those of flags that are set before their episode's last row.

        Demonstrations often keep `done` set from the moment of success to the end.
        """
        file, is_whole = self._file, self._file.layout.has_whole_episodes
        if file.cuts is None or not (file.stretch_names or is_whole):
            return stops
        ends = file.cuts[file.cuts.searchsorted(stops)]
        flags_to_end = stops.searchsorted(ends, "right") - np.arange(len(stops)) - 1
        is_early = (stops < ends) & (is_whole | (flags_to_end == ends - stops))
        if is_early.any():
            self.partly_used.append(role)
        return np.asarray(stops[~is_early])

    def _final_rows(self, marked: np.ndarray, flagged: np.ndarray) -> np.ndarray:
        """Returns the indices of the rows that hold an episode's final observation, and no step."""
        file, roles, rows = self._file, self._roles, self._rows
        if file.layout.alignment == AFTER or file.layout.has_late_rewards:
            stops = np.union1d(marked, flagged)
            if limit := self._unflagged_time_limit():
                stops = np.union1d(stops, _at_limit(stops, rows, limit + 1))
            return np.asarray(np.union1d(stops, [rows]) - 1)
        if self._request.keys.get(FINAL_ROWS) == AFTER_ENDS:
            return np.setdiff1d(flagged, [rows] if file.cuts is None else file.cuts)
        if FINAL_ROWS in roles:
            if roles.first(FINAL_ROWS).length != rows:
                roles.drop(FINAL_ROWS, f"has no flag for each of the {rows:,} rows")
            file.uses[roles.names[FINAL_ROWS]] = (
                "the rows that hold a final observation, and no step"
            )
            return np.asarray(
                markers.stops_of(roles.first(FINAL_ROWS).rows, roles.names[FINAL_ROWS]) - 1
            )
        return markers.NO_STOPS if file.final_rows is None else file.final_rows

    def _breaks(self) -> np.ndarray:
        """Returns the stops at which a next observation differs from the following observation."""
        arrays, names = self._file.arrays, self._roles.names
        pairs = [
            (arrays[names[OBSERVATIONS + path.removeprefix(NEXT_OBSERVATIONS)]], arrays[name])
            for path, name in self._roles.under(NEXT_OBSERVATIONS).items()
        ]
        return self._in_steps(markers.chain_breaks(pairs))

    @property
    def shows_time_limits(self) -> bool:
        """Whether the file would show the end of an episode that met a time limit."""
        signs = (TRUNCATEDS, DONES, NEXT_OBSERVATIONS, FINAL_ROWS)
        return self.are_marked or any(role in self._roles for role in signs)

    def _unflagged_time_limit(self) -> int | None:
        """Returns the limit of --episode-length or --env, if the file shows no timeouts."""
        request = self._request
        if self.shows_time_limits:
            return None
        return request.episode_length or (request.env_limit if TERMINATEDS in self._roles else None)

    def settle(self) -> Ends:
        """Returns where each episode ends, and whether it terminated, was truncated or unfinished.

        An episode is unfinished if the recording stopped in it, with no end flag and not at the
        time limit. If the flags do not say which episodes terminated, that is inferred or the user
        is asked.
        """
        request, flags, steps = self._request, self.flags, self.steps
        stops = np.union1d(np.union1d(self.flagged, self.marked), self.breaks)
        limit = request.episode_length or self._unflagged_time_limit()
        if limit:
            stops = np.union1d(stops, _at_limit(stops, steps, limit))
        else:
            self._need_every_end()
        stops = np.union1d(stops, [steps])
        lengths = np.diff(stops, prepend=0)
        # The time limit of --env is assumed, unless a longer episode shows that it did not apply.
        if not limit and request.env_limit and lengths.max() <= request.env_limit:
            limit = request.env_limit
        at_limit = lengths == limit
        terminated, timed_out, done = (np.isin(stops, flags.get(role, ())) for role in FLAGS)

        # If the file flags both terminations and timeouts, a marked end without a flag is also a
        # place where the recording stopped.
        recording_ends = self._recording_ends
        if markers.tell_every_end(flags) and not self._file.layout.has_whole_episodes:
            recording_ends = np.union1d(recording_ends, self.marked)
        unfinished = np.isin(stops, recording_ends) & ~np.isin(stops, self.flagged) & ~at_limit
        if TERMINATEDS not in flags and {DONES, TRUNCATEDS} <= flags.keys():
            terminated = done & ~timed_out
        elif TERMINATEDS not in flags and not request.split_on_timeouts:
            is_unclear = (done | (DONES not in flags)) & ~(timed_out | at_limit | unfinished)
            if is_unclear.any() and self._unclear_ending(lengths[~unfinished], limit) == TERMINATED:
                terminated = is_unclear
        return Ends(stops, terminated, ~terminated | timed_out, unfinished)

    def _need_every_end(self) -> None:
        """Refuses a file in which, without a time limit, episodes could run into each other."""
        file, roles, request = self._file, self._roles, self._request
        if not (len(self.flagged) or self.are_marked or NEXT_OBSERVATIONS in roles):
            if file.cuts is not None and self.shows_time_limits:  # no lane saw an episode end
                return
            flags = "timeouts" if request.split_on_timeouts else "terminals or timeouts"
            raise RlrecError(
                f"No row of {file.name} has {flags} set, so its episodes cannot be told apart. "
                f"Give their length with --episode-length N, which is {self.steps} if it is one "
                "episode. Or name an array that tells, as with --key dones=PATH or "
                f"--key episode_ids=PATH.{self._advice_on_files()}"
            )
        # With `--key terminals=terminals` the user says that every episode did terminate.
        is_settled = TRUNCATEDS in roles.given or request.keys.get(TERMINATEDS) == "terminals"
        if not (self.shows_time_limits or is_settled or request.spaces):
            name = roles.names[TERMINATEDS]
            readings = {
                "there was a limit of N steps": "--episode-length N, or --env ENV for its limit",
                "every episode terminated": key_flag("timeouts", ""),
            }
            if REWARDS not in roles:
                readings[f"{name} marks the rows of final observations, as OGBench's does"] = (
                    f"{key_flag(FINAL_ROWS, name)} --unknown-ends truncated"
                )
            file.ask(
                f"{file.name} has only {name}, so an episode that met a time limit would run on "
                f"into the next.{self._advice_on_files()}",
                readings,
            )

    def _advice_on_files(self) -> str:
        if self._file.container != "Parquet" or not os.path.isdir(self._request.path):
            return ""
        pattern = os.path.join(self._file.name, "*.parquet")
        return f" If each file is an episode, import '{pattern}'."

    def _unclear_ending(self, lengths: np.ndarray, limit: int | None) -> str:
        """Returns "terminated" or "truncated" for ends whose flags do not say, or asks the user."""
        file, request, has_dones = self._file, self._request, DONES in self.flags
        stated = file.layout.done_means if has_dones else file.layout.unflagged_means
        if meaning := request.unknown_ends or stated:
            return meaning
        longest = int(lengths.max())
        if has_dones and (request.episode_length or longest == limit):
            return TERMINATED
        contradicts_env = request.env_limit and not limit
        knows_env = bool(request.spaces)
        if has_dones and not contradicts_env and not may_show_a_limit(lengths, knows_env):
            return TERMINATED
        readings = {
            "they terminated": "--unknown-ends terminated",
            "they were all cut off": "--unknown-ends truncated",
        }
        if longest != limit:
            readings[f"those of {longest:,} steps met a time limit, and the others terminated"] = (
                f"--episode-length {longest} --unknown-ends terminated"
            )
        if contradicts_env:
            readings["the limit of --env also ended episodes, where no flag is set"] = (
                f"--episode-length {request.env_limit} --unknown-ends terminated"
            )
        cause = f"{file.name} does not say how its episodes end"
        if has_dones:
            name = self._roles.names[DONES]
            cause = f"{name} in {file.name} does not tell a time limit from a termination"
        sharing = counted(int((lengths == longest).sum()), "episode")
        return file.ask(
            f"{cause}. The longest length, {longest:,}, is that of {sharing}.", readings
        )


def may_show_a_limit(lengths: np.ndarray, knows_env: bool) -> bool:
    """Returns whether the longest of these episode lengths looks like a time limit.

    It does if several episodes share it, or it is a round number. `knows_env` says that --env was
    given and its limit was not met, in which case more evidence is needed.
    """
    longest = int(lengths.max())
    sharing, is_round = int((lengths == longest).sum()), longest % _ROUND_LENGTH == 0
    if knows_env:
        return sharing > 2 or (sharing == 2 and (is_round or len(lengths) == 2))
    return sharing > 1 or is_round or (len(lengths) == 1 and longest >= _SHORTEST_LIMIT)


def rows_misfit(file: ArrayFile, name: str, rows: int) -> RlrecError:
    """Returns the error for an array whose number of rows does not match the `rows` actions."""
    return RlrecError(
        f"{file.name} has {rows:,} actions but {max(0, file.arrays[name].length):,} rows of "
        f"{name}. Each array needs a row for each step, and the observations may have one more "
        "for each episode."
    )


def _at_limit(stops: np.ndarray, steps: int, length: int) -> np.ndarray:
    """Returns the stops that a time limit of `length` steps adds between the known `stops`."""
    starts, ends = np.append(0, stops), np.append(stops, steps + 1)
    long = ends - starts > length
    spans: Iterator[tuple[int, int]] = zip(starts[long].tolist(), ends[long].tolist())
    return np.concatenate([markers.NO_STOPS, *(np.arange(a + length, b, length) for a, b in spans)])
