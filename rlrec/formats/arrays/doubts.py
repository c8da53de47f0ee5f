"""Checks that refuse a file whose values suggest another reading than its names do.

Each error lists the flags with which the user chooses a reading, and then the check passes.
"""

import numpy as np

from rlrec.formats.arrays.ends import EndFinder, Ends, may_show_a_limit
from rlrec.formats.arrays.markers import blank_rows, holds_flags, stops_of, tell_every_end
from rlrec.formats.exchange import NEXT_OBSERVATIONS
from rlrec.formats.importing import layouts
from rlrec.formats.importing.file import ArrayFile, key_flag
from rlrec.formats.importing.roles import (
    AFTER_ENDS,
    DONES,
    FINAL_ROWS,
    INVERTED,
    MARKERS,
    STARTS,
    Roles,
)
from rlrec.formats.importing.rows import Mapped
from rlrec.formats.importing.source import Request
from rlrec.values.columns import ACTIONS, OBSERVATIONS, REWARDS, TERMINATEDS, TRUNCATEDS

_MOSTLY = 0.9
_LONG_EPISODE = 20


class Doubts:
    """Refuses a file of arrays whose rows or episode ends could be read in several ways.

    Each check raises through `file.ask`, which lists the options that choose a reading. A role is
    what an array holds, such as the rewards, and a stop is the index one past an episode's end.
    """

    def __init__(self, file: ArrayFile, roles: Roles, request: Request, finder: EndFinder) -> None:
        self._file, self._roles, self._request, self._finder = file, roles, request, finder
        self._rows = roles.first(ACTIONS).length

    def check_rows(self) -> None:
        """Raises if it is unclear what a row is, before the episodes' ends are settled."""
        self._check_unnamed_flags()
        is_stated = self._request.alignment or FINAL_ROWS in self._roles.given
        surplus = self._roles.first(OBSERVATIONS).length - self._finder.steps
        if not is_stated and surplus < max(1, len(self._finder.flagged)):
            self._check_autoreset_rows()
            if not (surplus or NEXT_OBSERVATIONS in self._roles):
                self._check_rows_without_a_step()
                self._check_early_dones()

    def check_ends(self, ends: Ends) -> None:
        """Raises if the episode ends that were found suggest that an array was misread."""
        self._check_markers(ends)
        self._check_limit_of_env(ends)
        if TERMINATEDS in self._finder.flags and TERMINATEDS not in self._roles.given:
            self._check_goals(ends)
            self._check_terminals_at_a_limit(ends)

    def _check_unnamed_flags(self) -> None:
        """Raises if an unused array looks like end flags, and marks ends that no others do."""
        file, roles, finder = self._file, self._roles, self._finder
        has_every_end = finder.are_marked or NEXT_OBSERVATIONS in roles
        if has_every_end or tell_every_end([*finder.flags, *roles.names]) or DONES in roles.given:
            return
        for name, array in file.arrays.items():
            is_used = name in roles.parts or name in roles.names.values()
            if is_used or array.length != self._rows or not holds_flags(array):
                continue
            stops, path = stops_of(array.rows, name), name
            if len(stops) * 2 > self._rows:
                stops, path = stops_of(Mapped(array.rows, np.logical_not), name), INVERTED + name
            are_single = np.count_nonzero(np.diff(stops) == 1) * 4 <= len(stops)
            if are_single and len(np.setdiff1d(stops, finder.flagged)):
                readings = {"it marks every end": key_flag(DONES, path)}
                if TERMINATEDS not in roles:
                    readings["it marks terminations"] = key_flag("terminals", path)
                if TRUNCATEDS not in roles:
                    readings["it marks time limits"] = key_flag("timeouts", path)
                readings["it marks first steps"] = key_flag(STARTS, path)
                readings["it ends no episode"] = key_flag(DONES, "")
                file.ask(f"{name} in {file.name} looks like a flag that ends episodes.", readings)

    def _blankness(self, rows: np.ndarray, role: str) -> int:
        """Scores how strongly it stands out that these `rows` of an array hold only zeros or NaN.

        The score is 0 if some of them are not blank, 2 if few other rows are blank, and else 1.
        """
        if role not in self._roles or len(rows) < 2:
            return 0
        array = self._roles.first(role)
        if len(blank_rows(array.at(rows))) < len(rows):
            return 0
        others = len(blank_rows(array)) - len(rows)
        return 2 if others <= (1 - _MOSTLY) * (self._rows - len(rows)) else 1

    def _check_autoreset_rows(self) -> None:
        """Raises if the row after each end looks like a vector environment's automatic reset."""
        file, roles, finder = self._file, self._roles, self._finder
        following = np.setdiff1d(finder.flagged, np.append(finder.marked, self._rows))
        if np.isin(following, finder.breaks).any() or len(following) < 2:
            return
        blankness = self._blankness(following, REWARDS)
        is_vector_log = file.layout.has_lanes and file.layout != layouts.SB3_BUFFER
        readings = {
            "that row holds the final observation, as in a log of a Gymnasium vector environment": (
                key_flag(FINAL_ROWS, AFTER_ENDS)
            ),
            "it is the next episode's first step": key_flag(FINAL_ROWS, ""),
        }
        if is_vector_log and NEXT_OBSERVATIONS in roles:
            readings["it is the next episode's first step"] += f" {key_flag(NEXT_OBSERVATIONS, '')}"
            doubt = "the next observation at each end is the observation of the following row"
        elif blankness == 2 and 0 not in blank_rows(roles.first(REWARDS)):
            doubt = "the row after each end has no reward"
        else:
            return
        file.ask(f"In {file.name}, {doubt}.", readings)

    def _check_rows_without_a_step(self) -> None:
        """Raises if each episode's first or last row may hold only an observation, and no step."""
        file, roles, finder = self._file, self._roles, self._finder
        has_both_flags = {TERMINATEDS, TRUNCATEDS} <= finder.flags.keys()
        if len(finder.final_rows):
            return
        readings = {
            "each row is a step, with the action taken from its observation": "--alignment before",
            "the first row is the reset, and each other has the action that led to it": (
                "--alignment after"
            ),
        }
        if roles.names.get(DONES) == "is_last" and not (has_both_flags or DONES in roles.given):
            readings["the last row holds only the final observation, as in RLDS"] = key_flag(
                FINAL_ROWS, "is_last"
            )
            file.ask(
                f"Tools that write is_last differ in what the rows of {file.name} mean.", readings
            )
        firsts = np.setdiff1d(np.union1d(finder.flagged, np.append(finder.marked, 0)), self._rows)
        blankness = [self._blankness(firsts, role) for role in (ACTIONS, REWARDS)]
        # Demonstrations often begin at rest, so a file with both flags needs a higher score.
        if min(blankness) and sum(blankness) >= (4 if has_both_flags else 3):
            file.ask(f"Each episode of {file.name} begins with a zero action and reward.", readings)

    def _check_early_dones(self) -> None:
        """Raises if `dones` may mark each episode's first row, as in CleanRL's rollouts."""
        file, roles = self._file, self._roles
        has_only_dones = list(self._finder.flags) == [DONES]
        if "logprobs" in file.arrays and has_only_dones and not roles.given & {DONES, STARTS}:
            name = roles.names[DONES]
            file.ask(
                f"{file.name} has the names of CleanRL's rollouts, whose {name} come a row late.",
                {
                    f"{name} marks each episode's first step, as there": key_flag(STARTS, name),
                    "it marks the last step": key_flag(DONES, name),
                },
            )

    def _check_markers(self, ends: Ends) -> None:
        """Raises if an array named like episode ids or starts mostly disagrees with the flags."""
        file, roles, finder = self._file, self._roles, self._finder
        used = [role for role in MARKERS if role in roles and role not in roles.given]
        if not used or ends.unfinished[:-1].sum() * 2 < len(ends.stops):
            return
        unflagged = ends.stops[ends.unfinished]
        goes_on = NEXT_OBSERVATIONS in roles and not np.isin(unflagged, finder.breaks).any()
        if goes_on or np.median(np.diff(ends.stops, prepend=0)) == 1:
            name = roles.names[used[0]]
            file.ask(
                f"{name} in {file.name} ends {len(unflagged):,} of {len(ends.stops):,} episodes "
                "where no flag is set.",
                {
                    "it does mark the episodes": key_flag(used[0], name),
                    "it means something else": key_flag(used[0], ""),
                },
            )

    def _check_limit_of_env(self, ends: Ends) -> None:
        """Raises if only `terminals` ends episodes, and one is longer than the limit of --env."""
        limit, longest = self._request.env_limit, int(np.diff(ends.stops, prepend=0).max())
        is_unflagged = (
            list(self._finder.flags) == [TERMINATEDS] and not self._request.episode_length
        )
        if is_unflagged and limit and longest > limit and NEXT_OBSERVATIONS not in self._roles:
            self._file.ask(
                f"{self._file.name} has {longest:,} steps without an end, and --env a limit of "
                f"{limit:,}.",
                {
                    "episodes ended at that limit": f"--episode-length {limit}",
                    "they were recorded with a longer one": f"--episode-length {longest}",
                },
            )

    def _check_goals(self, ends: Ends) -> None:
        """Raises if `terminals` may mark each step spent at a goal, as in D4RL's mazes."""
        file, finder = self._file, self._finder
        timeouts, lengths = finder.flags.get(TRUNCATEDS, ()), np.diff(ends.stops, prepend=0)
        repeated = finder.flags[TERMINATEDS][:-1][np.diff(finder.flags[TERMINATEDS]) == 1]
        if finder.are_marked or not len(timeouts) or not len(repeated):
            return
        if NEXT_OBSERVATIONS in self._roles and (
            np.isin(repeated, finder.breaks).any() or lengths.max() < _LONG_EPISODE
        ):
            return
        # A limit that counted from each reset would not come at even gaps.
        are_even = len(timeouts) > 1 and len(set(np.diff(timeouts, prepend=0))) == 1
        if are_even or len(repeated) * 2 >= len(lengths):
            name = self._roles.names[TERMINATEDS]
            file.ask(
                f"{name} in {file.name} is set in rows that follow each other, which would make "
                f"{len(repeated):,} of {len(lengths):,} episodes one step long.",
                {
                    "it marks a goal, as in D4RL's mazes": "--split-on-timeouts",
                    "each does end an episode": key_flag("terminals", name),
                },
            )

    def _check_terminals_at_a_limit(self, ends: Ends) -> None:
        """Raises if `terminals` may really be `done`, which a time limit sets too."""
        file, finder = self._file, self._finder
        if list(finder.flags) != [TERMINATEDS] or not ends.terminated[:-1].all():
            return
        lengths = np.diff(ends.stops, prepend=0)[ends.terminated]
        name, longest = self._roles.names[TERMINATEDS], int(lengths.max(initial=0))
        is_env_limit = longest == self._request.env_limit
        if longest > 1 and (is_env_limit or may_show_a_limit(lengths, knows_env=True)):
            file.ask(
                f"{name} in {file.name} is set at every end, also after {longest:,} steps, which "
                "looks like a time limit.",
                {
                    "it is one": f"{key_flag(DONES, name)} --episode-length {longest}",
                    "those episodes terminated too": key_flag("terminals", name),
                },
            )
