"""Flat arrays as the columns of a dataset, which are read when they are asked for."""

import re

import numpy as np

from rlrec.base.errors import RlrecError, warn
from rlrec.formats.arrays import roles as role
from rlrec.formats.arrays.ends import EndFinder, rows_misfit
from rlrec.formats.arrays.file import Array, ArrayFile
from rlrec.formats.arrays.known_tools import read_as_its_tool_does
from rlrec.formats.arrays.markers import NO_STOPS, drop_lookalikes, holds_flags, sort_by_episode
from rlrec.formats.arrays.roles import Roles
from rlrec.formats.arrays.tasks import settle_tasks
from rlrec.formats.exchange import D4RL_NEXT_INFOS, NEXT_OBSERVATIONS
from rlrec.formats.importing.rows import Mapped, as_flags
from rlrec.formats.importing.source import Request
from rlrec.values import columns
from rlrec.values.columns import (
    ACTIONS,
    EXTRAS,
    INFOS,
    OBSERVATIONS,
    RESET_INFOS,
    REWARDS,
    TERMINATEDS,
    final_path,
    is_episode_path,
    paths_under,
)

_POLICY_COLUMNS = (columns.LOG_PROBS, columns.VALUES)
_OWN_EPISODE_ROOTS = (
    columns.SEEDS, columns.UNFINISHED, columns.SOURCES, RESET_INFOS, columns.RESET_OPTIONS,
    columns.NUMBERS, columns.TASKS, columns.FINAL_VALUES, columns.SPLITS,
)  # fmt: skip
_LIKE_A_FLAG = re.compile(
    r"done|termina|time.?(out|limit)|trunc|(^|[^a-z])(end|last|first|start|reset|mask|valid)s?$",
    re.IGNORECASE,
)
_LIKELY_KEYS = {
    r"\bnot|mask|valid": f"dones={role.INVERTED}",
    "time|trunc": "timeouts=",
    "termina": "terminals=",
    "first|start|reset": "episode_starts=",
    "": "dones=",
}
_LIKE_A_LANE = re.compile(r"(env|worker|lane)_?(id|idx|index)?", re.IGNORECASE)
_ROWS_TO_TELL_LANES = 1000


class Columns:
    """`steps` and `episodes` hold an array for each path that the file fills."""

    def __init__(self, file: ArrayFile, roles: Roles, request: Request) -> None:
        self._file, self._roles = file, roles
        self.steps: dict[str, Array] = {}
        self.episodes: dict[str, Array] = {}
        self._rows = rows = roles.first(ACTIONS).length
        if rows < 1:
            raise RlrecError(f"{file.name} holds no steps.")
        self._check_roles()
        drop_lookalikes(file, roles, rows)
        sort_by_episode(file, roles, rows)
        read_as_its_tool_does(file, roles, rows)
        finder = EndFinder(file, roles, request, rows)
        self.count, self.ends = finder.steps, finder.settle()
        if not self.count:
            raise RlrecError(f"{file.name} holds no steps.")
        self._finals = self._stops_with_finals(finder)
        """The stops after which an array of T+1 rows has its further row."""
        self._add_transitions()
        self._add_episode_columns()
        self._add_layouts_episode_columns()
        self.steps |= {path: self._without_finals(each) for path, each in file.steps.items()}
        settle_tasks(self.steps, self.episodes, self.ends.stops)
        self._restore_sim_states()
        self._add_others(finder.partly_used)
        if request.split_on_timeouts and TERMINATEDS in roles:
            self._add_goals()

    def _check_roles(self) -> None:
        file, roles = self._file, self._roles
        for each in (OBSERVATIONS, ACTIONS, *role.FLAGS, role.IDS):
            for name in roles.under(each).values():
                array = file.arrays[name]
                has_gaps = array.mask is not None and not file.is_own
                if array.flaw and (has_gaps or (each in role.FLAGS and not array.is_numbers)):
                    raise RlrecError(f"{array.flaw}, and {each} need a value in each row. Mend it.")
        for name in [*roles.under(ACTIONS).values(), *roles.under(REWARDS).values()]:
            if file.arrays[name].length != self._rows:
                raise rows_misfit(file, name, self._rows)
        if REWARDS in roles:
            rewards = roles.first(REWARDS)
            if not rewards.is_numbers or len(rewards.shape) > 2:
                cause = f"{rewards.flaw}. " if rewards.flaw else ""
                raise RlrecError(
                    f"{cause}The rewards of {file.name} are neither numbers nor vectors. "
                    "Correct them."
                )
        for each in (NEXT_OBSERVATIONS, role.FINAL_OBSERVATIONS):
            if each in roles and self._shapes(each) != self._shapes(OBSERVATIONS, each):
                if each == role.FINAL_OBSERVATIONS:
                    roles.drop(each, "is not shaped like the observations")
                    continue
                flaw = next((a.flaw + ". " for a in [roles.first(each)] if a.flaw), "")
                raise RlrecError(
                    f"{flaw}The next_observations of {file.name} are not shaped like its "
                    "observations. Correct them, or leave them out with --key next_observations=."
                )

    def _shapes(self, root: str, like: str = "") -> dict[str, tuple[object, ...]]:
        """Of a role's arrays, for comparing. Final observations have another number of rows."""
        first = int((like or root) == role.FINAL_OBSERVATIONS)
        arrays = {path: self._file.arrays[name] for path, name in self._roles.under(root).items()}
        return {
            path.removeprefix(root): (array.is_numbers, *array.shape[first:])
            for path, array in arrays.items()
        }

    def _stops_with_finals(self, finder: EndFinder) -> np.ndarray:
        if len(finder.after_finals):
            return finder.after_finals
        surplus = self._roles.first(OBSERVATIONS).length - self.count
        candidates = (self._file.cuts, finder.marked, self.ends.stops, self.ends.stops[-1:])
        fitting = [each for each in candidates if each is not None and len(each) == surplus]
        if fitting or surplus:
            return fitting[0] if fitting else NO_STOPS
        return self.ends.stops

    def _is_long(self, array: Array) -> bool:
        return bool(len(self._finals)) and array.length == self.count + len(self._finals)

    def _without_finals(self, array: Array, shift: int = 0) -> Array:
        """The rows of the steps. With a `shift` of 1, the rows after them."""
        if array.length == self.count:
            return array
        finals = self._finals  # `self` would make a cycle, which keeps a mapped input open

        def places(rows: np.ndarray) -> np.ndarray:
            shifted = rows + shift + finals.searchsorted(rows, "right")
            return np.minimum(shifted, array.length - 1)  # the last episode may lack its final row

        return array.taken(self.count, places)

    def _at_episodes(self, array: Array, rows: np.ndarray) -> Array:
        return array.taken(len(rows), rows.__getitem__)

    def _add_transitions(self) -> None:
        file, roles, stops = self._file, self._roles, self.ends.stops
        for path, name in (roles.under(ACTIONS) | roles.under(REWARDS)).items():
            self.steps[path], file.uses[name] = self._without_finals(file.arrays[name]), path
        finals = roles.under(role.FINAL_OBSERVATIONS)
        if finals and roles.first(role.FINAL_OBSERVATIONS).length != len(stops):
            roles.drop(role.FINAL_OBSERVATIONS, f"has no row for each of {len(stops):,} episodes")
        for path, name in roles.under(OBSERVATIONS).items():
            array, key, final = file.arrays[name], path.removeprefix(OBSERVATIONS), final_path(path)
            if array.length != self.count and not self._is_long(array):
                raise rows_misfit(file, name, self._rows)
            self.steps[path], file.uses[name] = self._without_finals(array), path
            if source := roles.names.get(role.FINAL_OBSERVATIONS + key):
                self.episodes[final], file.uses[source] = file.arrays[source], final
            elif source := roles.names.get(NEXT_OBSERVATIONS + key):
                following = self._without_finals(file.arrays[source])
                self.episodes[final] = self._at_episodes(following, stops - 1)
                file.uses[source] = f"{final}, and a check that the steps follow on"
            elif self._is_long(array):
                last = self._at_episodes(self._without_finals(array, 1), stops - 1)
                self.episodes[final] = last._replace(mask=np.isin(stops, self._finals))
                file.uses[name] = f"{path}, and {final}"

    def _add_episode_columns(self) -> None:
        file, stops = self._file, self.ends.stops
        if name := self._roles.names.get(role.SEEDS):
            seeds = file.arrays[name]
            if seeds.length == self._rows:
                seeds = self._at_episodes(self._without_finals(seeds), stops - 1)
            if seeds.shape != stops.shape or not np.can_cast(seeds.rows.dtype, np.int64):
                self._roles.drop(role.SEEDS, "has no whole number for each episode or step")
            self.episodes[columns.SEEDS] = seeds._replace(rows=seeds.rows[:].astype(np.int64))
            file.uses[name] = columns.SEEDS
        # Those of rlrec's own files hold as long as the episodes are still the same.
        lengths = file.arrays.get(columns.LENGTHS)
        own_stops = file.cuts if lengths is None else np.cumsum(lengths.rows[:])
        if file.is_own and own_stops is not None and np.array_equal(own_stops, stops):
            for name in filter(is_episode_path, file.arrays):
                file.uses[name] = "not needed: it follows from the other arrays"
                if paths_under([name], *_OWN_EPISODE_ROOTS):
                    self.episodes.setdefault(name, file.arrays[name])
                    file.uses[name] = name

    def _add_layouts_episode_columns(self) -> None:
        file, stops = self._file, self.ends.stops
        if file.cuts is None:
            return
        finals = NO_STOPS if file.final_rows is None else file.final_rows
        cuts = file.cuts - finals.searchsorted(file.cuts)
        stretches = cuts.searchsorted(stops)
        # Where --episode-length cut one up, only the first piece began with a reset.
        is_first = np.diff(stretches, prepend=-1) > 0
        for path, array in file.episodes.items():
            taken = self._at_episodes(array, stretches)
            present = np.ones(len(stops), bool) if taken.mask is None else taken.mask[:]
            mask = (
                present
                if paths_under([path], columns.TASKS, columns.SPLITS)
                else present & is_first
            )
            self.episodes.setdefault(path, taken._replace(mask=mask))

    def _restore_sim_states(self) -> None:
        """rlrec's d4rl export has the state before a step where the dataset has the one after."""
        file = self._file
        for name in paths_under(file.arrays, D4RL_NEXT_INFOS) if file.is_own else ():
            key = name.removeprefix(D4RL_NEXT_INFOS)
            firsts = np.append(0, self.ends.stops[:-1])
            self.episodes[RESET_INFOS + key] = self._at_episodes(file.arrays[INFOS + key], firsts)
            self.steps[INFOS + key] = file.arrays[name]
            file.uses |= {name: INFOS + key, INFOS + key: RESET_INFOS + key}

    def _add_others(self, partly_used: list[str]) -> None:
        file, roles = self._file, self._roles
        # These say more than where episodes end, or did not go into the end flags.
        also_kept = [role.IDS, role.STEP_NUMBERS] * (not file.is_own) + partly_used
        also_kept += [role.DONES] * all(each in roles for each in role.FLAGS)
        also_kept = [roles.names[each] for each in also_kept if each in roles]
        paths = {name: path for path, name in roles.names.items()}
        for name, array in file.arrays.items():
            if name in roles.parts:
                file.uses[name] = "a part of what --key names"
            if name in file.uses and name not in also_kept:
                continue
            if is_episode_path(name) or name.startswith("metadata/"):
                continue
            path = self._free_path(name, paths.get(name, ""), array)
            if self._is_long(array) and not paths.get(name, "").startswith(_POLICY_COLUMNS):
                use = self._add_long(path, array, name in also_kept)
            elif array.length in (self.count, self._rows):
                self.steps[path], use = self._without_finals(array), path
            else:
                continue
            if name not in file.uses and not file.is_own:
                self._warn_if_like_a_marker(name, array, path)
            file.uses[name] = ", and ".join(filter(None, [file.uses.get(name), use]))

    def _free_path(self, name: str, role_path: str, array: Array) -> str:
        path = self._file.as_path(name)
        # Another tool's `value` or `info` may be anything, unless the user says what it is.
        if not (self._file.is_own or role_path.partition("/")[0] in self._roles.given):
            role_path = path
        if role_path in _POLICY_COLUMNS and (array.rows.dtype, array.shape[1:]) == ("f4", ()):
            return role_path
        if role_path.startswith(f"{INFOS}/") or (role_path == INFOS and array.is_json):
            return role_path
        is_whole = path == EXTRAS and array.is_json
        return path if is_whole or path.startswith(f"{EXTRAS}/") else f"{EXTRAS}/{path}"

    def _add_long(self, path: str, array: Array, is_marker: bool) -> str:
        """Like the observations, it has a row for the reset and one after each step."""
        stops = self.ends.stops
        if is_marker or not np.array_equal(self._finals, stops):
            self.steps[path] = self._without_finals(array)
            return f"{path}, without the rows of the final observations"
        key = path.partition("/")[2]
        self.steps[f"{INFOS}/{key}"] = self._without_finals(array, 1)
        firsts = np.append(0, stops[:-1])
        self.episodes[f"{RESET_INFOS}/{key}"] = self._at_episodes(
            self._without_finals(array), firsts
        )
        return f"{INFOS}/{key}, and {RESET_INFOS}/{key}"

    def _warn_if_like_a_marker(self, name: str, array: Array, path: str) -> None:
        if _LIKE_A_FLAG.search(name) and holds_flags(array):
            key = next(key for sign, key in _LIKELY_KEYS.items() if re.search(sign, name, re.I))
            warn(
                f"{name} looks like an end flag, but is only kept as {path}. If it is one, name it "
                f"as with --key {key}{name}."
            )
        is_lane = _LIKE_A_LANE.fullmatch(name) and role.IDS not in self._roles
        if is_lane and len(np.unique(array.rows[:_ROWS_TO_TELL_LANES])) > 1:
            warn(
                f"The rows of {self._file.name} keep their order, though {name} changes. If "
                f"environments take turns, add --key episode_ids={name}."
            )

    def _add_goals(self) -> None:
        name, path = self._roles.names[TERMINATEDS], f"{INFOS}/terminals"
        path = f"{EXTRAS}/terminals" if path in self.steps else path
        goals = self._file.arrays[name]
        if goals.length == self._rows:
            flags = Mapped(self._without_finals(goals).rows, lambda rows: as_flags(rows, name))
            self.steps[path], self._file.uses[name] = Array(flags), path
