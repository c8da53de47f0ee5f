"""Which array of a file is which, by the usual names or by --key."""

import fnmatch
import re
from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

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
"""Each of these can be a group of arrays."""

# The names of each role, the surest first.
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
"""Before the name of an array of flags in --key."""
AFTER_ENDS = "after-ends"
"""In place of an array for `final_rows`, it means the row after each end flag."""
_NOT_DONE = ("notdone", "notdones", "nonterminal", "nonterminals")
_NEEDED = (OBSERVATIONS, ACTIONS, REWARDS, *FLAGS)
_NOT_SEARCHED = (INFOS, "extras", "metadata", "episodes")
_MOST_LISTED = 40


def _folded(name: str) -> str:
    return re.sub(r"[\s_.-]", "", name).casefold()


_RANKS = {
    role: {_folded(name): rank for rank, name in enumerate(names.split())}
    for role, names in _USUAL_NAMES.items()
}


def role_named(name: str) -> str | None:
    folded = _folded(name)
    return next((r for r, ranks in _RANKS.items() if folded in ranks or folded == _folded(r)), None)


def parse_keys(keys: Any) -> dict[str, str]:
    """From a dict, or from texts NAME=PATH: each PATH by its role, or by its place in one."""
    pairs = keys.items() if isinstance(keys, Mapping) else map(_split, as_tuple(keys))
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
        others = _settings(parsed) if _settings({target: str(path).strip()}) else ()
        if any(paths_under([target], each) or paths_under([each], target) for each in others):
            raise UsageError(f"--key sets {role} twice. Keep one.")
        parsed[target] = str(path).strip()
    return parsed


def _settings(keys: Mapping[str, str]) -> dict[str, str]:
    """The keys that fill or empty a role. The others leave out an array, or a part of a role."""
    return {path: text for path, text in keys.items() if text or path in _USUAL_NAMES}


def _split(text: Any) -> tuple[str, str]:
    name, equals, path = str(text).partition("=")
    if not equals:
        raise UsageError(f"--key takes NAME=PATH, such as observations=data/state, not {text!r}.")
    return name, path


def with_layouts_keys(own: Mapping[str, str], given: Mapping[str, str]) -> dict[str, str]:
    """A known layout's keys under the user's. No role is left to be found by a usual name."""
    roles = {path.partition("/")[0] for path in _settings(given)}
    keys = {
        path: name
        for path, name in own.items()
        if path.partition("/")[0] not in roles and name not in given.values()
    }
    roles |= {path.partition("/")[0] for path in keys}
    # A part that the layout names is left out by its array's name, so that both keys can stay.
    given = {
        keys.get(path, path) if path not in _settings(given) else path: t
        for path, t in given.items()
    }
    return keys | {role: "" for role in _USUAL_NAMES if role not in roles} | given


class Roles:
    """The name of the array at each path, such as `rewards` or `observations/image`."""

    def __init__(self, file: ArrayFile, keys: dict[str, str]) -> None:
        self._file = file
        self.names: dict[str, str] = {}
        self.given = {path.partition("/")[0] for path in _settings(keys)}
        """The roles that the user named, or left empty."""
        self.parts: set[str] = set()
        """Arrays that --key set side by side, or inverted."""
        for path, text in keys.items():
            if text and (path, text) != (FINAL_ROWS, AFTER_ENDS):
                self.names |= self._given(path, text)
        for role in _USUAL_NAMES:
            if role not in self.given:
                self.names |= self._usual(role)
        self._find_inverted_flags()
        for part in keys.keys() - _settings(keys).keys():
            self._leave_out(part)
        self._refuse_unread()
        self._check_next_states()
        if missing := [role for role in (OBSERVATIONS, ACTIONS) if not self.under(role)]:
            self._refuse(missing)

    def under(self, role: str) -> dict[str, str]:
        return {path: self.names[path] for path in paths_under(self.names, role)}

    def first(self, role: str) -> Array:
        """Of a role that the file has."""
        return self._file.arrays[next(iter(self.under(role).values()))]

    def __contains__(self, role: str) -> bool:
        return bool(self.under(role))

    def drop(self, role: str, why: str) -> None:
        """The array does not fit the role. If only its name suggested that, it has none."""
        if role in self.given and role in self:
            raise RlrecError(f"{self.names[role]} in {self._file.name} {why}. Check --key {role}.")
        for path in self.under(role):
            del self.names[path]

    def _find_inverted_flags(self) -> None:
        """TD3's `not_done`, and `masks` beside jaxrl's `dones_float`, are 0 at a termination."""
        arrays, role = self._file.arrays, DONES if TRUNCATEDS in self else TERMINATEDS
        if TERMINATEDS in self or role in self or self.given & {role, DONES}:
            return
        for name in [name for name in arrays if name not in self.parts]:
            last = _folded(name.rpartition("/")[2])
            if last in _NOT_DONE or (name == "masks" and "dones_float" in arrays):
                self.names = {path: each for path, each in self.names.items() if each != name}
                self.names |= self._given(role, INVERTED + name)

    def _leave_out(self, part: str) -> None:
        """`part` is the path of a column, such as observations/top, or the name of an array."""
        file = self._file
        key = part.removeprefix(OBSERVATIONS)
        paths = paths_under(self.names, part, NEXT_OBSERVATIONS + key, FINAL_OBSERVATIONS + key)
        names = {self.names[path] for path in paths}
        names.update(paths_under([*file.arrays, *file.unread], part))
        if not names:
            known = [*_USUAL_NAMES, *self.names, *file.arrays]
            raise UsageError(
                f"--key knows no {part!r} in {file.name}.{suggest(part, known)} "
                f"It holds {self._contents()}."
            )
        self.names = {path: name for path, name in self.names.items() if name not in names}
        for name in names:
            file.arrays.pop(name, None)
            file.unread.pop(name, None)
            file.uses[name] = "left out by --key"

    def _refuse_unread(self) -> None:
        """An array that cannot be read loses its role, unless the transitions need it."""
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

    def _check_next_states(self) -> None:
        """Beside `obs`, `next_states` may be the simulator's, and follow `states`."""
        arrays = self._file.arrays
        seen, following = (self.names.get(role, "") for role in (OBSERVATIONS, NEXT_OBSERVATIONS))
        is_of_states = "state" in following.casefold() and "state" not in seen.casefold()
        if seen and is_of_states and NEXT_OBSERVATIONS not in self.given:
            has_states = any(re.search(r"(^|/)states?$", name, re.I) for name in arrays)
            if has_states or arrays[seen].shape != arrays[following].shape:
                del self.names[NEXT_OBSERVATIONS]

    def _given(self, path: str, text: str) -> dict[str, str]:
        file, root = self._file, text.strip("/")
        is_tree = path.partition("/")[0] in TREES
        if found := self._tree(path, root, is_tree):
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
                    f"It holds {self._contents()}."
                )
            parts += names
        try:
            file.arrays[root] = side_by_side([file.arrays[name] for name in parts])
        except (ValueError, TypeError) as error:
            raise UsageError(f"--key cannot set {listed(parts)} side by side: {error}.") from error
        self.parts.update(parts)
        return {path: root}

    def _tree(self, path: str, root: str, is_tree: bool) -> dict[str, str]:
        """The array `root`, or else those inside it."""
        names = [*self._file.arrays, *self._file.unread]
        if root in names:
            return {path: root}
        found = {}
        for name in names if is_tree else ():
            if name.startswith((f"{root}/", f"{root}.")):
                found[f"{path}/{self._file.as_path(name[len(root) + 1 :])}"] = name
        return found

    def _usual(self, role: str) -> dict[str, str]:
        ranks, taken = _RANKS[role], {*self.names.values(), *self.parts}
        found: dict[str, tuple[int, int, bool]] = {}
        for name in [*self._file.arrays, *self._file.unread]:
            for parent, last in () if name in taken else self._readings(role, name):
                if (rank := ranks.get(_folded(last))) is not None:
                    found[parent + last] = parent.count("/"), rank, not last.islower()
        if not found:
            return {}
        best, *equals = (root for root, rank in found.items() if rank == min(found.values()))
        if equals:
            raise RlrecError(
                f"{listed([best, *equals])} in {self._file.name} could each be the {role}. "
                f"Choose one, as with --key {role}={best}."
            )
        return self._tree(role, best, role in TREES)

    def _readings(self, role: str, name: str) -> Iterable[tuple[str, str]]:
        """The groups that an array lies in and the name that may tell its role, for each way."""
        beside = next(iter(self.under(ACTIONS).values()), "")
        parent = ""
        for part in name.split("/"):
            is_near = role == ACTIONS or beside.startswith(parent) or parent == "meta/"
            if is_near and (role in TREES or parent + part == name):
                yield parent, part
                if role in TREES and "." in part:
                    yield parent, part.partition(".")[0]
            if part in _NOT_SEARCHED or role_named(part) in TREES:
                return
            parent += f"{part}/"

    def _refuse(self, missing: list[str]) -> NoReturn:
        flags = " ".join(f"--key {role}=PATH" for role in missing)
        raise RlrecError(
            f"{self._file.name} lacks {' and '.join(missing)} under any usual name. "
            f"It holds {self._contents()}. Say which is which, as with {flags}."
        )

    def _contents(self) -> str:
        described = [f"{name} {array.shape}" for name, array in self._file.arrays.items()]
        return listed([*described, *self._file.unread], _MOST_LISTED) or "no arrays"
