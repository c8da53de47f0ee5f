"""Files with arrays of their own for each episode: d3rlpy 2's, and numbered groups."""

import re
from collections import defaultdict
from collections.abc import Callable

import numpy as np

from rlrec.base.errors import DamagedError, RlrecError
from rlrec.base.tree import is_under
from rlrec.base.wording import listed
from rlrec.formats.arrays.file import Array, ArrayFile
from rlrec.formats.arrays.roles import role_named
from rlrec.formats.exchange import D3RLPY_FINAL_ROWS
from rlrec.formats.importing.rows import Joined, Rows
from rlrec.values.columns import ACTIONS

_IN_GROUP = re.compile(r"(?P<group>(?:[^/]*/)*?[^/\d]*)(?P<number>\d{1,18})/(?P<name>.+)")
_OF_D3RLPY = re.compile(r"(?P<name>.*?\D)_(?P<number>\d{1,18})(?:_(?P<member>\d+))?")
_Split = Callable[[str], tuple[int, str] | None]
"""From an array's name to its episode's number and its name there, if it belongs to one."""


def join_episodes(file: ArrayFile, keys: dict[str, str]) -> None:
    """Put each array's episodes end to end, if the file has them apart."""
    if {"columns", "num_episodes"} <= file.arrays.keys():
        _join_d3rlpy(file)
        return
    actions = keys.get(ACTIONS)
    matches = [match for name in file.arrays if (match := _IN_GROUP.fullmatch(name))]
    with_actions = {
        (match["group"], root)
        for match in matches
        for root in [match["name"].partition("/")[0] if actions is None else match["name"]]
        if (role_named(root) == ACTIONS if actions is None else root == actions)
    }
    if len({group for group, _ in with_actions}) != 1 or ACTIONS in map(role_named, file.arrays):
        return
    join_groups(file, *min(with_actions))


def join_groups(file: ArrayFile, group: str, actions: str) -> list[int]:
    """Those that are named `group` and a number. Returns the numbers of those that have steps."""

    def split(name: str) -> tuple[int, str] | None:
        match = _IN_GROUP.fullmatch(name)
        return (int(match["number"]), match["name"]) if match and match["group"] == group else None

    numbers = _join(file, split, actions)
    file.is_grouped = True
    file.layout = f"arrays for each episode, in {group}N/" if group else "a list of episodes"
    return numbers


def _join_d3rlpy(file: ArrayFile) -> None:
    def split(name: str) -> tuple[int, str] | None:
        if not (match := _OF_D3RLPY.fullmatch(name)):
            return None
        return int(match["number"]), "/".join(filter(None, match.group("name", "member")))

    stated = int(file.arrays.pop("num_episodes").rows[()])
    version = file.arrays.pop("version").rows[()].decode() if "version" in file.arrays else "2"
    if version.partition(".")[0] != "2":
        raise RlrecError(
            f"{file.name} is in version {version} of d3rlpy's format, and rlrec reads 1 and 2. "
            "Upgrade rlrec."
        )
    del file.arrays["columns"]
    if (count := len(_join(file, split, ACTIONS))) < stated:
        raise DamagedError(f"{file.name} has {count} of its {stated} episodes. Copy it again.")
    file.layout = "d3rlpy 2's dump"
    if file.attributes.get(D3RLPY_FINAL_ROWS) and file.cuts is not None:
        file.final_rows = file.cuts[~file.arrays["terminated"].rows[:]] - 1


def _join(file: ArrayFile, split: _Split, actions: str) -> list[int]:
    by_name: dict[str, dict[int, Rows]] = defaultdict(dict)
    for stored in list(file.arrays):
        if found := split(stored):
            rows = file.arrays.pop(stored).rows
            by_name[found[1]][found[0]] = rows if rows.shape else np.array([rows[()]])
    file.unread = list(dict.fromkeys((split(each) or (0, each))[1] for each in file.unread))
    counted = next((each for name, each in by_name.items() if is_under(name, actions)), {})
    numbers = sorted(number for number, rows in counted.items() if rows.shape[0])
    if not numbers:
        raise RlrecError(f"{file.name} holds no steps.")
    if lacking := {number for each in by_name.values() for number in each} - counted.keys():
        raise RlrecError(f"Episode {listed(sorted(lacking))} of {file.name} lacks {actions}.")
    lengths = np.array([counted[number].shape[0] for number in numbers])
    for name, episodes in by_name.items():
        parts = [episodes[number] for number in numbers if number in episodes]
        if problem := _misfit(parts, lengths):
            if role_named(name.partition("/")[0]) not in (None, "infos"):
                raise RlrecError(f"{name} in {file.name} {problem}. Correct it.")
            file.uses[name] = f"not imported: it {problem}"
        else:
            file.arrays[name] = Array(Joined(parts))
    file.cuts = np.cumsum(lengths)
    return numbers


def _misfit(parts: list[Rows], lengths: np.ndarray) -> str | None:
    if len(parts) < len(lengths):
        return "is missing from some episodes"
    if len({(part.shape[1:], part.dtype.kind in "biuf") for part in parts}) > 1:
        return "has rows of several shapes or kinds"
    counts = np.array([part.shape[0] for part in parts])
    if not any((counts == wanted).all() for wanted in (lengths, lengths + 1, 1)):
        return "has neither T rows in each episode of T actions, nor T+1 in each"
    return None
