"""Flat arrays as the columns of a dataset, which are read when they are asked for."""

from dataclasses import replace

import numpy as np

from rlrec.base.errors import RlrecError
from rlrec.base.wording import counted
from rlrec.formats.arrays.doubts import Doubts
from rlrec.formats.arrays.ends import EndFinder, rows_misfit
from rlrec.formats.arrays.markers import NO_STOPS, drop_lookalikes
from rlrec.formats.arrays.ordering import put_in_order
from rlrec.formats.exchange import D4RL_NEXT_INFOS, NEXT_OBSERVATIONS, STEP_TASK_NAMES
from rlrec.formats.importing import roles as role
from rlrec.formats.importing.file import Array, ArrayFile, key_flag
from rlrec.formats.importing.roles import Roles
from rlrec.formats.importing.rows import Mapped, SideBySide, Taken, as_flags, blocks_of
from rlrec.formats.importing.source import Request, warn_of_empty_episodes
from rlrec.formats.table import AFTER, BEFORE
from rlrec.values import columns
from rlrec.values.columns import (
    ACTIONS,
    EXTRAS,
    INFOS,
    OBSERVATIONS,
    RESET_INFOS,
    REWARDS,
    SPARE_ROW,
    STEP_TASKS,
    TASKS,
    TERMINATEDS,
    final_path,
    is_episode_path,
    paths_under,
)

_POLICY_COLUMNS = (columns.LOG_PROBS, columns.VALUES)
_OWN_EPISODE_ROOTS = (
    columns.SEEDS, columns.UNFINISHED, columns.SOURCES, RESET_INFOS, columns.RESET_OPTIONS,
    columns.NUMBERS, columns.TASKS, columns.FINAL_VALUES, columns.SPLITS, columns.BRANCHES,
    columns.TRIMS,
)  # fmt: skip


class Columns:
    """Maps an imported file's arrays to a dataset's columns, by path, in `steps` and `episodes`.

    A role is what an array holds, such as the rewards. A stop is the index one past an episode's
    last step. "Finals" are the extra rows that hold final observations, and a "long" array has
    those as well as a row for each step. `file.cuts` has the ends of the groups of rows that the
    file itself keeps apart, such as HDF5 groups.
    """

    def __init__(self, file: ArrayFile, roles: Roles, request: Request) -> None:
        self._file, self._roles = file, roles
        self.steps: dict[str, Array] = {}
        self.episodes: dict[str, Array] = {}
        self.names: dict[str, str] = {}
        """Maps each column's path to the name of the file's array that it is read from."""
        self._rows = roles.first(ACTIONS).length
        if self._rows < 1:
            raise RlrecError(f"{file.name} holds no steps.")
        self._check_roles()
        drop_lookalikes(roles, self._rows)
        put_in_order(file, roles, request)
        self._rows = rows = roles.first(ACTIONS).length
        self._align(request)
        finder = EndFinder(file, roles, request, rows)
        if not finder.steps:
            raise RlrecError(f"{file.name} holds no steps.")
        # rlrec's own files and the formats of demonstrations leave no doubt what a row means.
        may_be_ambiguous = not (
            file.is_own or file.layout.has_whole_episodes or file.layout.unflagged_means
        )
        doubts = Doubts(file, roles, request, finder)
        if may_be_ambiguous:
            doubts.check_rows()
        self.count, self.ends = finder.steps, finder.settle()
        if may_be_ambiguous:
            doubts.check_ends(self.ends)
        self._finals = self._stops_with_finals(finder)
        """The stops at which an array of T+1 rows for each episode has its additional row."""
        self._have_all_finals = np.array_equal(np.setdiff1d(self._finals, 0), self.ends.stops)
        if empty := int((np.diff(self._finals, prepend=0) == 0).sum()):
            file.uses[counted(empty, "episode")] = "left out: one row alone is no step"
            warn_of_empty_episodes(file.name, counted(empty, "episode"))
        self._add_transitions()
        self._add_episode_columns()
        self._keep_other_next_observations(finder.differing_steps)
        self.steps |= {path: self._without_finals(each) for path, each in file.steps.items()}
        settle_tasks(self.steps, self.episodes, self.ends.stops)
        self._shift_early_infos()
        self._add_others(finder.partly_used)
        self._add_layouts_episode_columns(finder.final_rows)
        if request.split_on_timeouts and TERMINATEDS in roles:
            self._add_goals()

    def _align(self, request: Request) -> None:
        """Settles whether a row's action came before or after its observation."""
        file, roles = self._file, self._roles
        if request.alignment:
            file.layout = replace(file.layout, alignment=request.alignment, has_late_rewards=False)
        if file.layout.alignment == AFTER and NEXT_OBSERVATIONS in roles:
            file.ask(
                f"{file.name} has next observations, so a row's action came after its observation.",
                {"that is so": "--alignment before", "not": key_flag(NEXT_OBSERVATIONS, "")},
            )
        if request.keys.get(role.FINAL_ROWS) == role.AFTER_ENDS:
            self._split_long_observations()
        # One more observation than actions is the reset's, so both alignments come to the same.
        if roles.first(OBSERVATIONS).length > self._rows:
            file.layout = replace(file.layout, alignment=BEFORE, has_late_rewards=False)

    def _split_long_observations(self) -> None:
        """Splits observations with T+1 rows in each group into observations and next ones."""
        file, roles, rows = self._file, self._roles, self._rows
        cuts = np.array([rows]) if file.cuts is None else file.cuts
        step_rows = np.arange(rows) + cuts.searchsorted(np.arange(rows), "right")
        for path, name in roles.under(OBSERVATIONS).items():
            if (array := file.arrays[name]).length == rows + len(cuts):
                following = f"{name}, a row later"
                file.arrays[name], file.arrays[following] = (
                    array.at(step_rows),
                    array.at(step_rows + 1),
                )
                roles.names[NEXT_OBSERVATIONS + path.removeprefix(OBSERVATIONS)] = following

    def _check_roles(self) -> None:
        """Raises if observations, actions, rewards, flags or ids have gaps or wrong shapes."""
        file, roles = self._file, self._roles
        for each in (OBSERVATIONS, *role.FLAGS, role.IDS):
            for path, name in roles.under(each).items():
                array = file.arrays[name]
                has_gaps = array.mask is not None and not file.is_own
                if array.flaw and (has_gaps or (each in role.FLAGS and not array.is_numbers)):
                    is_needed = path == OBSERVATIONS
                    way_out = "." if is_needed else f", or leave it out with {key_flag(path, '')}"
                    raise RlrecError(
                        f"{array.flaw}, and {each} need a value in each row. Mend it{way_out}"
                    )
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
                cause = f"{flaw}. " if (flaw := roles.first(each).flaw) else ""
                raise RlrecError(
                    f"{cause}The next_observations of {file.name} are not shaped like its "
                    "observations. Correct them, or leave them out with --key next_observations=."
                )

    def _shapes(self, root: str, like: str = "") -> dict[str, tuple[object, ...]]:
        """Returns the kinds and shapes of a role's arrays, to compare with the role `like`."""
        first = 1 if (like or root) == role.FINAL_OBSERVATIONS else 0  # finals have fewer rows
        arrays = {path: self._file.arrays[name] for path, name in self._roles.under(root).items()}
        return {
            path.removeprefix(root): (array.is_numbers, *array.shape[first:])
            for path, array in arrays.items()
        }

    def _stops_with_finals(self, finder: EndFinder) -> np.ndarray:
        """Returns the stops after which the observations have a row for a final observation."""
        if len(finder.stops_from_final_rows):
            return finder.stops_from_final_rows
        extra_rows = self._roles.first(OBSERVATIONS).length - self.count
        marked = finder.marked if len(finder.marked) else None
        candidates = (self._file.cuts, marked, self.ends.stops, self.ends.stops[-1:])
        fitting = [each for each in candidates if each is not None and len(each) == extra_rows]
        if fitting:
            return fitting[0]
        return NO_STOPS if extra_rows else self.ends.stops

    def _is_long(self, array: Array) -> bool:
        """Returns whether an array has a row for each step and each final observation."""
        return bool(len(self._finals)) and array.length == self.count + len(self._finals)

    def _without_finals(self, array: Array, shift: int = 0) -> Array:
        """Returns an array's row for each step, or with a `shift` of 1 the row after it."""
        if array.length == self.count:
            return array
        finals = self._finals  # `self` would make a cycle, which keeps a mapped input open

        def places(rows: np.ndarray) -> np.ndarray:
            shifted = rows + shift + finals.searchsorted(rows, "right")
            # The last episode may lack its final row.
            return np.asarray(np.minimum(shifted, array.length - 1))

        return array.taken(self.count, places)

    def _add(self, path: str, array: Array, name: str) -> None:
        """Fills a column from the file's array `name`."""
        (self.episodes if is_episode_path(path) else self.steps)[path] = array
        self.names[path], uses = name, self._file.uses
        uses[name] = f"{uses[name]}, and {path}" if name in uses else path

    def _add_with_action(self, path: str, name: str) -> None:
        """Adds the array `name` as a step column, aligned like the actions.

        If it has T+1 rows in each episode, the rows that belong to no step become an episode
        column, unless they are all zeros.
        """
        file, stops = self._file, self.ends.stops
        array, layout = file.arrays[name], file.layout
        is_late = layout.alignment == AFTER or (path == REWARDS and layout.has_late_rewards)
        self._add(path, self._without_finals(array, int(is_late)), name)
        if self._is_long(array) and self._have_all_finals and array.is_numbers:
            lasts = stops + self._finals.searchsorted(stops)
            spare = array.at(lasts - np.diff(stops, prepend=0) if is_late else lasts)
            if any(block.any() for _, block in blocks_of(spare.rows)):
                self._add(f"{SPARE_ROW}/{path.removeprefix(f'{EXTRAS}/')}", spare, name)

    def _add_transitions(self) -> None:
        """Adds the columns of actions, rewards, observations and final observations."""
        file, roles, stops = self._file, self._roles, self.ends.stops
        for path, name in (roles.under(ACTIONS) | roles.under(REWARDS)).items():
            self._add_with_action(path, name)
            if path != REWARDS:
                self._need_every_action(path)
        finals = roles.under(role.FINAL_OBSERVATIONS)
        if finals and roles.first(role.FINAL_OBSERVATIONS).length != len(stops):
            roles.drop(role.FINAL_OBSERVATIONS, f"has no row for each of {len(stops):,} episodes")
        for path, name in roles.under(OBSERVATIONS).items():
            array, key, final = file.arrays[name], path.removeprefix(OBSERVATIONS), final_path(path)
            if array.length != self.count and not self._is_long(array):
                raise rows_misfit(file, name, self._rows)
            self._add(path, self._without_finals(array), name)
            if source := roles.names.get(role.FINAL_OBSERVATIONS + key):
                self._add(final, file.arrays[source], source)
            elif source := roles.names.get(NEXT_OBSERVATIONS + key):
                self._add(final, self._without_finals(file.arrays[source]).at(stops - 1), source)
                file.uses[source] += ", and a check that the steps follow on"
            elif self._is_long(array):
                last = self._without_finals(array, 1).at(stops - 1)
                self._add(final, last._replace(mask=np.isin(stops, self._finals)), name)

    def _need_every_action(self, path: str) -> None:
        """Raises if a table leaves the action empty in a row that is a step."""
        array = self.steps[path]
        if not array.flaw or array.mask is None or self._file.is_own:
            return
        if not all(block.all() for _, block in blocks_of(array.mask)):
            raise RlrecError(
                f"{array.flaw}, and actions need a value in each step. Mend it. If each episode's "
                "first row is the reset, add --alignment after. If its last row holds only the "
                "final observation, name the flags on those rows with --key final_rows=PATH."
            )
        self.steps[path] = array._replace(mask=None, flaw="" if array.is_numbers else array.flaw)

    def _keep_other_next_observations(self, differing_steps: np.ndarray) -> None:
        """Keeps the next observations as extras, if some differ from the next row's observation."""
        if not len(differing_steps):
            return
        file = self._file
        for name in self._roles.under(NEXT_OBSERVATIONS).values():
            path = f"{EXTRAS}/{file.as_path(name)}"
            self.steps[path] = self._without_finals(file.arrays[name])
            file.uses[name] += f", which {len(differing_steps):,} do not. So it is kept as {path}"

    def _add_episode_columns(self) -> None:
        """Adds the seeds, and the episode columns that rlrec's own export left in the file."""
        file, stops = self._file, self.ends.stops
        if name := self._roles.names.get(role.SEEDS):
            seeds = file.arrays[name]
            if seeds.length == self._rows:
                seeds = self._without_finals(seeds).at(stops - 1)
            if seeds.shape != stops.shape or not np.can_cast(seeds.rows.dtype, np.int64):
                self._roles.drop(role.SEEDS, "has no whole number for each episode or step")
            self._add(columns.SEEDS, seeds._replace(rows=seeds.rows[:].astype(np.int64)), name)
        # The exported episode columns are valid only if the episodes still end where they did.
        lengths = file.arrays.get(columns.LENGTHS)
        own_stops = file.cuts if lengths is None else np.cumsum(lengths.rows[:])
        if file.is_own and own_stops is not None and np.array_equal(own_stops, stops):
            has_next = self._roles.under(NEXT_OBSERVATIONS)
            finals = (
                [] if has_next else list(map(final_path, paths_under(self.steps, OBSERVATIONS)))
            )
            for name in filter(is_episode_path, file.arrays):
                file.uses[name] = "not needed: it follows from the other arrays"
                if paths_under([name], *_OWN_EPISODE_ROOTS):
                    self.episodes.setdefault(name, file.arrays[name])
                    file.uses[name] = name
                elif name in finals:  # only these can say that some episodes have one
                    self.episodes[name], file.uses[name] = file.arrays[name], name

    def _add_layouts_episode_columns(self, final_rows: np.ndarray) -> None:
        """Adds the values that the file has for each group of rows, to the group's episodes."""
        file, stops = self._file, self.ends.stops
        if file.cuts is None:
            return
        cuts = file.cuts - final_rows.searchsorted(file.cuts)
        group_of_episode = cuts.searchsorted(stops)
        # Where --episode-length cut up a group, only its first episode began with a reset.
        is_first = np.diff(group_of_episode, prepend=-1) > 0
        for path, array in file.episodes.items():
            taken = array.at(group_of_episode)
            present = np.ones(len(stops), bool) if taken.mask is None else taken.mask[:]
            is_for_whole_group = paths_under([path], columns.TASKS, columns.SPLITS)
            mask = present if is_for_whole_group else present & is_first
            self.episodes.setdefault(path, taken._replace(mask=mask))
        self.names |= file.episode_names

    def _shift_early_infos(self) -> None:
        """Shifts back the infos that describe their own row's observation, as D4RL's qpos does.

        rlrec stores an info with the step or reset that returned that observation.
        """
        file, stops = self._file, self.ends.stops
        firsts, count = np.append(0, stops[:-1]), self.count
        # rlrec's d4rl export also has each state after its step.
        for name in paths_under(file.arrays, D4RL_NEXT_INFOS) if file.is_own else ():
            key = name.removeprefix(D4RL_NEXT_INFOS)
            self._add(RESET_INFOS + key, file.arrays[INFOS + key].at(firsts), INFOS + key)
            self._add(INFOS + key, file.arrays[name], name)
        goes_on = Taken(
            np.array([True, False]), count, lambda rows: np.isin(rows + 1, stops).astype(int)
        )
        for name in paths_under(file.arrays, *file.layout.early_infos):
            array, path = file.arrays[name], file.as_path(name)
            if array.length == self._rows == count and name not in file.uses:
                following = array.taken(count, lambda rows: np.minimum(rows + 1, count - 1))
                self._add(RESET_INFOS + path.removeprefix(INFOS), array.at(firsts), name)
                self._add(path, following._replace(mask=goes_on), name)

    def _add_others(self, partly_used: list[str]) -> None:
        """Adds the remaining arrays as infos, extras or policy outputs, if their rows fit."""
        file, roles = self._file, self._roles
        # Arrays of these roles are also kept, since they say more than the episodes' ends do.
        kept_roles = list(partly_used)
        if not file.is_own:
            kept_roles += [role.IDS, role.STEP_NUMBERS]
        if all(each in roles for each in role.FLAGS):
            kept_roles.append(role.DONES)
        also_kept = [roles.names[each] for each in kept_roles if each in roles]
        paths = {name: path for path, name in roles.names.items()}
        for name, array in file.arrays.items():
            if name in roles.parts:
                file.uses[name] = "a part of what --key names"
            if name in file.uses and name not in also_kept:
                continue
            is_of_stretches = file.cuts is not None and array.length == len(file.cuts) != self._rows
            if is_of_stretches and not (file.is_own or name in paths or array.length == self.count):
                path = f"{RESET_INFOS}/{file.as_path(name)}"
                file.add_episode_column(path, name, file.episodes.get(path, array))
                continue
            if is_episode_path(name) or name.startswith("metadata/"):
                continue
            path = self._path_for_other(name, paths.get(name, ""), array)
            is_output = paths.get(name, "").startswith(_POLICY_COLUMNS)
            is_with_action = is_output or name in (*file.layout.with_actions, *also_kept)
            if self._is_long(array) and not is_with_action:
                self._add_long(path, name)
            elif array.length in (self.count, self._rows) or self._is_long(array):
                self._add_with_action(path, name)

    def _path_for_other(self, name: str, role_path: str, array: Array) -> str:
        """Returns the column path for a remaining array: an info, a policy output or an extra."""
        path = self._file.as_path(name)
        if self._file.is_own and paths_under([path], columns.AGENTS):
            return path
        # Another tool's `value` or `info` may be anything, unless the user says what it is.
        if not (self._file.is_own or role_path.partition("/")[0] in self._roles.given):
            role_path = path
        if role_path in _POLICY_COLUMNS and array.rows.dtype == "f4" and not array.shape[1:]:
            return role_path
        if role_path.startswith(f"{INFOS}/") or (role_path == INFOS and array.is_json):
            return role_path
        is_whole = path == EXTRAS and array.is_json
        return path if is_whole or path.startswith(f"{EXTRAS}/") else f"{EXTRAS}/{path}"

    def _add_long(self, path: str, name: str) -> None:
        """Adds an array that, like the observations, has a row for the reset and for each step."""
        array, stops, key = self._file.arrays[name], self.ends.stops, path.partition("/")[2]
        if not self._have_all_finals:
            self._add(path, self._without_finals(array), name)
            return
        self._add(f"{INFOS}/{key}", self._without_finals(array, 1), name)
        firsts = np.append(0, stops[:-1])
        self._add(f"{RESET_INFOS}/{key}", self._without_finals(array).at(firsts), name)

    def _add_goals(self) -> None:
        """Keeps the terminals as an info, since with --split-on-timeouts they only mark a goal."""
        name, path = self._roles.names[TERMINATEDS], f"{INFOS}/terminals"
        path = f"{EXTRAS}/terminals" if path in self.steps else path
        goals = self._file.arrays[name]
        if goals.length == self._rows:
            flags = Mapped(self._without_finals(goals).rows, lambda rows: as_flags(rows, name))
            del self._file.uses[name]
            self._add(path, Array(flags), name)


def add_tasks(file: ArrayFile, name: str) -> None:
    """Uses the array `name` as the task of each row. Empty text stands for no task."""
    file.steps[STEP_TASKS] = Array(file.arrays[name].rows)
    file.uses[name] = f"{TASKS}, and {STEP_TASKS}"


def add_own_tasks(file: ArrayFile) -> None:
    """Takes the steps' tasks from a file that rlrec wrote, once it has a row for each step."""
    for name in file.arrays.keys() & STEP_TASK_NAMES.values() if file.is_own else ():
        add_tasks(file, name)


def settle_tasks(steps: dict[str, Array], episodes: dict[str, Array], stops: np.ndarray) -> None:
    """Gives each episode its first step's task, and masks the steps that have that same task.

    `steps` and `episodes` are a dataset's columns, and `stops` one past each episode's last step.
    """
    if (texts := steps.get(STEP_TASKS)) is None:
        return
    firsts = texts.at(np.append(0, stops[:-1])).rows[:]
    episodes[TASKS] = Array(firsts, firsts != "")
    of_episode = Taken(firsts, texts.length, lambda rows: stops.searchsorted(rows, "right"))
    differs = Mapped(SideBySide([texts.rows, of_episode]), lambda pair: pair[:, 0] != pair[:, 1])
    steps[STEP_TASKS] = Array(texts.rows, differs)
