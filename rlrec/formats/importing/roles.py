"""The role of each array of a file, such as the rewards, found by its name or by --key."""

import fnmatch
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NoReturn

from rlrec.base.checks import as_tuple
from rlrec.base.errors import RlrecError, UsageError, suggest
from rlrec.base.keys import escape
from rlrec.base.wording import listed
from rlrec.formats.exchange import NEXT_OBSERVATIONS
from rlrec.formats.importing.file import Array, ArrayFile, key_flag, side_by_side
from rlrec.formats.importing.rows import Mapped, are_flags
from rlrec.values.columns import (
    ACTIONS,
    INFOS,
    LOG_PROBS,
    OBSERVATIONS,
    REWARDS,
    TERMINATEDS,
    TRUNCATEDS,
    VALUES,
    paths_under,
)

DONES = "dones"
STARTS, ENDS, LENGTHS, IDS = "episode_starts", "episode_ends", "lengths", "episode_ids"
STEP_NUMBERS, LANES, MASK, SEEDS = "step_numbers", "env_ids", "mask", "seeds"
FINAL_OBSERVATIONS, FINAL_ROWS = "final_observations", "final_rows"
FLAGS = (TERMINATEDS, TRUNCATEDS, DONES)
MARKERS = (STARTS, ENDS, LENGTHS, IDS)
TREES = (OBSERVATIONS, NEXT_OBSERVATIONS, FINAL_OBSERVATIONS, ACTIONS, INFOS)
"""The roles that can be a group of arrays."""

# The usual names of each role, the surest first.
_USUAL_NAMES = {
    ACTIONS: "actions action acts act acs",
    OBSERVATIONS: "observations observation obs ob obses states state",
    NEXT_OBSERVATIONS: "next_observations next_observation next_obs next_ob next_obses new_obs "
    "observations_next obs_next obs2 next_states next_state new_state",
    REWARDS: "rewards reward rews rew next.reward",
    TERMINATEDS: "terminals terminateds terminations terminal terminated termination is_terminal "
    "is_terminated terms term",
    TRUNCATEDS: "timeouts truncateds truncations timeout truncated truncation is_truncated "
    "truncs trunc timed_out",
    DONES: "episode_terminals dones done is_done dones_float is_last next.done",
    STARTS: "episode_starts episode_start is_first starts",
    ENDS: "episode_ends episode_end ends indices",
    LENGTHS: "lengths episode_lengths ep_lengths ep_lens traj_lengths trajectory_lengths",
    IDS: "episode_ids episode_id episode_index episode_idx episode_number episode episodes ep_id "
    "eps_id ep trajectory_id traj_id trajectory",
    STEP_NUMBERS: "step_numbers step steps timestep timesteps step_id step_index frame_index t",
    LANES: "env_ids env_id env_idx env_index env_num env worker_id worker lane agent_id agent",
    MASK: "mask masks valid valids attention_mask",
    FINAL_OBSERVATIONS: "final_observations final_observation final_obs",
    INFOS: "infos info",
    LOG_PROBS: "log_probs log_prob",
    VALUES: "values value",
    FINAL_ROWS: "",
    SEEDS: "",
}
INVERTED = "not:"
"""The prefix in --key that inverts an array of flags."""
AFTER_ENDS = "after-ends"
"""The value of `--key final_rows` which means the row after each end flag."""
_NOT_DONE = ("notdone", "notdones", "nonterminal", "nonterminals")
_NEEDED = (OBSERVATIONS, ACTIONS, REWARDS, *FLAGS)
_NOT_SEARCHED = (INFOS, "extras", "metadata", "episodes")
_MAX_LISTED = 40


def _normalised(name: str) -> str:
    return re.sub(r"[\s_.-]", "", name).casefold()


_RANKS = {
    role: {_normalised(name): rank for rank, name in enumerate(names.split())}
    for role, names in _USUAL_NAMES.items()
}


def role_named(name: str) -> str | None:
    """Returns the role that an array of this name usually has, or None if there is none."""
    folded = _normalised(name)
    return next(
        (r for r, ranks in _RANKS.items() if folded in ranks or folded == _normalised(r)), None
    )


def parse_keys(keys: Mapping[str, str] | Sequence[str]) -> dict[str, str]:
    """Parses the options --key NAME=PATH, or a dict of them, as `{column: array's name}`.

    NAME says what the array holds, such as `rewards` or `observations/image`. An empty PATH says
    that no array holds that, or leaves out the array or the part that NAME names.
    """
    pairs = keys.items() if isinstance(keys, Mapping) else map(_split_key, as_tuple(keys))
    parsed: dict[str, str] = {}
    for name, path in pairs:
        first, *inside = str(name).strip().split("/")
        if (role := role_named(first)) is None and not str(path).strip():
            parsed[str(name).strip()] = ""  # an array to leave out
            continue
        if role is None:
            raise UsageError(
                f"--key knows no {first!r}.{suggest(first, _USUAL_NAMES)} "
                f"NAME is one of {', '.join(_USUAL_NAMES)}."
            )
        if inside and role not in TREES:
            raise UsageError(f"Only {', '.join(TREES)} have parts, so --key cannot take {name}.")
        target = "/".join([role, *map(escape, inside)])
        others = _role_keys(parsed) if _role_keys({target: str(path).strip()}) else ()
        if any(paths_under([target], each) or paths_under([each], target) for each in others):
            raise UsageError(f"--key sets {role} twice. Keep one.")
        parsed[target] = str(path).strip()
    return parsed


def _role_keys(keys: Mapping[str, str]) -> dict[str, str]:
    """Returns the --key options that assign a role, such as `rewards`, or leave a role empty.

    The other options only leave an array out.
    """
    return {path: text for path, text in keys.items() if text or path in _USUAL_NAMES}


def _split_key(text: object) -> tuple[str, str]:
    name, equals, path = str(text).partition("=")
    if not equals:
        raise UsageError(f"--key takes NAME=PATH, such as observations=data/state, not {text!r}.")
    return name, path


def with_layouts_keys(
    layout_keys: Mapping[str, str], user_keys: Mapping[str, str]
) -> dict[str, str]:
    """Merges a layout's default --key options with the user's, which take precedence.

    Every role (such as `rewards`) that neither names gets an empty key, so that no array takes that
    role by its name alone.
    """
    roles = {path.partition("/")[0] for path in _role_keys(user_keys)}
    keys = {
        path: name
        for path, name in layout_keys.items()
        if path.partition("/")[0] not in roles and name not in user_keys.values()
    }
    roles |= {path.partition("/")[0] for path in keys}
    # A part that the layout names is left out by its array's name, so that both keys can stay.
    user_keys = {
        keys.get(path, path) if path not in _role_keys(user_keys) else path: t
        for path, t in user_keys.items()
    }
    return keys | {role: "" for role in _USUAL_NAMES if role not in roles} | user_keys


class Roles:
    """Which array of an imported file has which role, such as the rewards or the end flags.

    `names` maps a role's path, such as `rewards` or `observations/image`, to an array's name. A
    role comes from --key, and is then in `given`, or else from the array's usual name.
    """

    def __init__(self, file: ArrayFile, keys: dict[str, str]) -> None:
        self._file = file
        self.names: dict[str, str] = {}
        self.given = {path.partition("/")[0] for path in _role_keys(keys)}
        """The roles that the user named, or left empty."""
        self.parts: set[str] = set()
        """The names of the arrays that --key set side by side, or inverted."""
        for path, text in keys.items():
            if text and (path, text) != (FINAL_ROWS, AFTER_ENDS):
                self.names |= self._named_by_key(path, text)
        for role in _USUAL_NAMES:
            if role not in self.given:
                self.names |= self._find_by_usual_name(role)
        self._find_inverted_flags()
        for part in keys.keys() - _role_keys(keys).keys():
            self._leave_out(part)
        self._refuse_unread()
        self._drop_simulator_next_states()
        if missing := [role for role in (OBSERVATIONS, ACTIONS) if not self.under(role)]:
            self._refuse_missing(missing)

    def under(self, role: str) -> dict[str, str]:
        """Returns the name of each array that has this role, by its path."""
        return {path: self.names[path] for path in paths_under(self.names, role)}

    def first(self, role: str) -> Array:
        """Returns the first array that has this role. The role must be filled."""
        return self._file.arrays[next(iter(self.under(role).values()))]

    def __contains__(self, role: str) -> bool:
        return bool(self.under(role))

    def drop(self, role: str, why: str) -> None:
        """Unassigns a role whose array does not fit, or raises with `why` if --key chose it."""
        if role in self.given and role in self:
            raise RlrecError(f"{self.names[role]} in {self._file.name} {why}. Check --key {role}.")
        for path in self.under(role):
            del self.names[path]

    def _find_inverted_flags(self) -> None:
        """Takes end flags from an array that is 0 at an end, such as TD3's `not_done`."""
        arrays, role = self._file.arrays, DONES if TRUNCATEDS in self else TERMINATEDS
        if TERMINATEDS in self or role in self or self.given & {role, DONES}:
            return
        for name in [name for name in arrays if name not in self.parts]:
            last = _normalised(name.rpartition("/")[2])
            if last in _NOT_DONE or (name == "masks" and "dones_float" in arrays):
                self.names = {path: each for path, each in self.names.items() if each != name}
                self.names |= self._named_by_key(role, INVERTED + name)

    def _leave_out(self, part: str) -> None:
        """Removes the arrays of `part`, which is a column's path or an array's name."""
        file = self._file
        key = part.removeprefix(OBSERVATIONS)
        paths = paths_under(self.names, part, NEXT_OBSERVATIONS + key, FINAL_OBSERVATIONS + key)
        names = {self.names[path] for path in paths}
        names.update(paths_under([*file.arrays, *file.unread], part))
        if not names:
            known = [*_USUAL_NAMES, *self.names, *file.arrays]
            raise UsageError(
                f"--key knows no {part!r} in {file.name}.{suggest(part, known)} "
                f"It holds {self._describe_arrays()}."
            )
        self.names = {path: name for path, name in self.names.items() if name not in names}
        for name in names:
            file.arrays.pop(name, None)
            file.unread.pop(name, None)
            file.uses[name] = "left out by --key"

    def _refuse_unread(self) -> None:
        """Raises if an array that the transitions need is unreadable. Any other loses its role."""
        file = self._file
        for path, name in list(self.names.items()):
            if name in file.unread and paths_under([path], *_NEEDED):
                is_optional = len(self.under(OBSERVATIONS)) > 1 or not path.startswith(OBSERVATIONS)
                way_out = f"To import the rest, add {key_flag(path, '')}"
                raise RlrecError(
                    f"{name} in {file.name} {file.unread[name]}. "
                    + (way_out if is_optional and path != ACTIONS else "Mend it.")
                )
            if name in file.unread:
                del self.names[path]

    def _drop_simulator_next_states(self) -> None:
        """Unassigns `next_states` as the next observations, if it holds simulator states."""
        arrays = self._file.arrays
        obs_name, next_name = (
            self.names.get(role, "") for role in (OBSERVATIONS, NEXT_OBSERVATIONS)
        )
        is_of_states = "state" in next_name.casefold() and "state" not in obs_name.casefold()
        if obs_name and is_of_states and NEXT_OBSERVATIONS not in self.given:
            has_states = any(re.search(r"(^|/)states?$", name, re.I) for name in arrays)
            if has_states or arrays[obs_name].shape != arrays[next_name].shape:
                del self.names[NEXT_OBSERVATIONS]

    def _named_by_key(self, path: str, text: str) -> dict[str, str]:
        """Returns `{role's path: array's name}` for the option `--key path=text`.

        If `text` asks to invert flags or to set arrays side by side, that new array is added to the
        file.
        """
        file, root = self._file, text.strip("/")
        is_tree = path.partition("/")[0] in TREES
        if found := self._arrays_at(path, root, is_tree):
            return found
        if (name := root.removeprefix(INVERTED)) in file.arrays:
            # What is no flag stays as it is, and is refused where flags are read.
            flags = Mapped(file.arrays[name].rows, lambda x: x == 0 if are_flags(x) else x)
            file.arrays[root] = file.arrays[name]._replace(rows=flags)
            self.parts.add(name)
            return {path: root}
        parts = []
        for pattern in map(str.strip, root.split(",")):
            if pattern in file.unread:
                raise RlrecError(f"{pattern} in {file.name} {file.unread[pattern]}. Mend it.")
            names = [pattern] if pattern in file.arrays else fnmatch.filter(file.arrays, pattern)
            if not names:
                raise UsageError(
                    f"{file.name} has no array {pattern!r}.{suggest(pattern, file.arrays)} "
                    f"It holds {self._describe_arrays()}."
                )
            parts += names
        try:
            file.arrays[root] = side_by_side([file.arrays[name] for name in parts])
        except (ValueError, TypeError) as error:
            raise UsageError(f"--key cannot set {listed(parts)} side by side: {error}.") from error
        self.parts.update(parts)
        return {path: root}

    def _arrays_at(self, path: str, root: str, is_tree: bool) -> dict[str, str]:
        """Returns `{path: root}` if `root` is an array.

        If it is a group and `is_tree` allows one, returns its members' names by paths below `path`.
        """
        names = [*self._file.arrays, *self._file.unread]
        if root in names:
            return {path: root}
        found = {}
        for name in names if is_tree else ():
            if name.startswith((f"{root}/", f"{root}.")):
                found[f"{path}/{self._file.as_path(name[len(root) + 1 :])}"] = name
        return found

    def _find_by_usual_name(self, role: str) -> dict[str, str]:
        """Returns by path the arrays whose name best fits a role, and raises if several tie."""
        ranks, taken = _RANKS[role], {*self.names.values(), *self.parts}
        scores: dict[str, tuple[int, int, bool]] = {}
        for name in [*self._file.arrays, *self._file.unread]:
            for parent, last in () if name in taken else self._candidates(role, name):
                if (rank := ranks.get(_normalised(last))) is not None:
                    scores[parent + last] = parent.count("/"), rank, not last.islower()
        if not scores:
            return {}
        best, *ties = (root for root, rank in scores.items() if rank == min(scores.values()))
        if ties:
            raise RlrecError(
                f"{listed([best, *ties])} in {self._file.name} could each be the {role}. "
                f"Choose one, as with --key {role}={best}."
            )
        return self._arrays_at(role, best, role in TREES)

    def _candidates(self, role: str, name: str) -> Iterable[tuple[str, str]]:
        """Yields `(enclosing groups, part)` for each part of an array's name that can name a role.

        Other roles are only looked for in the groups that enclose the actions, and in `meta`.
        """
        actions_name = next(iter(self.under(ACTIONS).values()), "")
        parent = ""
        for part in name.split("/"):
            is_near = role == ACTIONS or actions_name.startswith(parent) or parent == "meta/"
            if is_near and (role in TREES or parent + part == name):
                yield parent, part
                if role in TREES and "." in part:
                    yield parent, part.partition(".")[0]
            if part in _NOT_SEARCHED or role_named(part) in TREES:
                return
            parent += f"{part}/"

    def _refuse_missing(self, missing: list[str]) -> NoReturn:
        flags = " ".join(f"--key {role}=PATH" for role in missing)
        raise RlrecError(
            f"{self._file.name} lacks {' and '.join(missing)} under any usual name. "
            f"It holds {self._describe_arrays()}. Say which is which, as with {flags}."
        )

    def _describe_arrays(self) -> str:
        described = [f"{name} {array.shape}" for name, array in self._file.arrays.items()]
        return listed([*described, *self._file.unread], _MAX_LISTED) or "no arrays"
