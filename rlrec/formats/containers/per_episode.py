"""Joining episodes that have arrays of their own: numbered groups, files, and d3rlpy 2's."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import IO

import numpy as np

from rlrec.base.errors import DamagedError, RlrecError
from rlrec.base.keys import escape
from rlrec.base.tree import is_under
from rlrec.base.wording import listed
from rlrec.formats.exchange import D3RLPY_FINAL_ROWS
from rlrec.formats.importing import layouts
from rlrec.formats.importing.file import Array, ArrayFile
from rlrec.formats.importing.roles import role_named
from rlrec.formats.importing.rows import Joined, Mapped, Rows
from rlrec.formats.importing.source import warn_of_empty_episodes
from rlrec.values.columns import ACTIONS, SPARE_ROW, SPLITS, text_array

ArraysOf = Callable[[int, str | None], Mapping[str, Array]]
"""Opens an episode's arrays by its index. Given an array's name too, it may open only that one."""
_MAX_SPOOLED_BYTES = 1 << 18
_IN_GROUP = re.compile(r"(?P<group>(?:[^/]*/)*?[^/\d]*)(?P<number>\d{1,18})/(?P<name>.+)")
_D3RLPY_NAME = re.compile(r"(?P<name>.*?\D)_(?P<number>\d{1,18})(?:_(?P<member>\d+))?")


def numeric_order(name: str) -> str:
    """Returns a sort key that puts episode_2 before episode_10."""
    return re.sub(r"\d+", lambda number: number[0].zfill(20), name)


def join_episodes(file: ArrayFile, keys: dict[str, str]) -> None:
    """Concatenates the episodes of a file whose arrays have names such as `demo_3/actions`.

    Any other file is left as it is. `keys` has the options --key.
    """
    if {"columns", "num_episodes"} <= file.arrays.keys():
        _join_d3rlpy(file)
        return
    actions = keys.get(ACTIONS)
    with_actions = {
        (match["group"], root)
        for match in filter(None, map(_IN_GROUP.fullmatch, file.arrays))
        for root in [match["name"].partition("/")[0] if actions is None else match["name"]]
        if (role_named(root) == ACTIONS if actions is None else root == actions)
    }
    groups = {group for group, _ in with_actions}
    # Lists under several names, such as train and val, are the splits of one dataset.
    are_splits = len(groups) > 1 and all(group.endswith("/") for group in groups)
    if not (len(groups) == 1 or are_splits) or ACTIONS in map(role_named, file.arrays):
        return
    group, actions = min(with_actions)

    def split(name: str) -> tuple[str, str] | None:
        match = _IN_GROUP.fullmatch(name)
        if not match or match["group"] not in groups:
            return None
        return match["group"] + match["number"], match["name"]

    _join_by_name(file, split, actions)
    file.layout = layouts.in_groups(group)
    for each in sorted(groups) if are_splits else ():
        members = np.array([name.startswith(each) for name in file.stretch_names])
        file.episodes[f"{SPLITS}/{escape(each[:-1])}"] = Array(members)


def _join_d3rlpy(file: ArrayFile) -> None:
    """Concatenates the episodes of a d3rlpy 2 dump, whose arrays have names like `actions_7`."""

    def split(name: str) -> tuple[str, str] | None:
        match = _D3RLPY_NAME.fullmatch(name)
        if match is None:
            return None
        return match["number"], "/".join(filter(None, match.group("name", "member")))

    stated = int(file.arrays.pop("num_episodes").rows[()])
    version = (
        bytes(file.arrays.pop("version").rows[()]).decode() if "version" in file.arrays else "2"
    )
    if version.partition(".")[0] != "2":
        raise RlrecError(
            f"{file.name} is in version {version} of d3rlpy's format, and rlrec reads 1 and 2. "
            "Upgrade rlrec."
        )
    del file.arrays["columns"]
    _join_by_name(file, split, ACTIONS)
    if (count := len(file.stretch_names)) < stated:
        raise DamagedError(f"{file.name} has {count} of its {stated} episodes. Copy it again.")
    file.layout = layouts.D3RLPY_2
    if file.attributes.get(D3RLPY_FINAL_ROWS) and file.cuts is not None:
        file.final_rows = file.cuts[~file.arrays["terminated"].rows[:]] - 1


def _join_by_name(
    file: ArrayFile, split: Callable[[str], tuple[str, str] | None], actions: str
) -> None:
    """Puts episodes end to end. `split` maps a stored name to `(episode, array's name)` or None."""
    episodes: dict[str, dict[str, Array]] = defaultdict(dict)
    for stored in list(file.arrays):
        if found := split(stored):
            episodes[found[0]][found[1]] = file.arrays.pop(stored)
    file.unread = {(split(name) or ("", name))[1]: why for name, why in file.unread.items()}
    names = in_numeric_order(episodes, file.name)
    join(file, names, lambda index, _: episodes[names[index]], actions)


def in_numeric_order(names: Collection[str], file_name: str) -> list[str]:
    """Returns the names of episodes sorted by their numbers, and raises if two have one number."""
    if twice := [key for key, count in Counter(map(numeric_order, names)).items() if count > 1]:
        same = listed(name for name in names if numeric_order(name) == twice[0])
        raise RlrecError(f"{same} in {file_name} have the same number. Rename one.")
    return sorted(names, key=numeric_order)


def join(
    file: ArrayFile,
    names: Sequence[str],
    arrays_of: ArraysOf,
    actions: str,
    may_run_over: Collection[str] = (),
    spool: IO[bytes] | None = None,
) -> None:
    """Adds each array to `file`, concatenated over the episodes `names` and read on demand.

    An array needs T rows, T+1 rows or one row in each episode of T actions. Those in `may_run_over`
    can have any number more than T, and the extra rows become a reset info. Small arrays are copied
    to the scratch file `spool`, for episodes that are slow to reopen.
    """
    by_name: dict[str, _Gathered] = {}
    for index in range(len(names)):
        for name, array in arrays_of(index, None).items():
            if name not in by_name:
                by_name[name] = _Gathered(name, len(names), arrays_of, spool)
            by_name[name].note(index, array)
    of_actions = next((each for name, each in by_name.items() if is_under(name, actions)), None)
    if of_actions is None or (of_actions.counts <= 0).all():
        raise RlrecError(f"{file.name} holds no steps.")
    has_rows = np.any([each.counts > 1 for each in by_name.values()], axis=0)
    if len(lacking := np.flatnonzero(has_rows & (of_actions.counts < 0))):
        raise RlrecError(
            f"{listed(names[at] for at in lacking.tolist())} of {file.name} lacks {actions}."
        )
    kept = np.flatnonzero(of_actions.counts > 0)
    if empty := [name for name, count in zip(names, of_actions.counts) if count <= 0]:
        file.uses |= dict.fromkeys(empty, "left out: it has no step")
        warn_of_empty_episodes(file.name, listed(empty))
    lengths = of_actions.counts[kept]
    file.cuts, file.stretch_names = np.cumsum(lengths), [names[at] for at in kept.tolist()]
    for name, gathered in by_name.items():
        counts = gathered.counts[kept]
        for wanted in (lengths, lengths + 1, np.ones_like(lengths)):
            if ((counts == wanted) | (counts < 0)).all():
                file.arrays[name] = gathered.joined(kept, wanted, names)
                break
        else:
            if name in may_run_over and (counts >= lengths).all():
                file.arrays[name] = gathered.joined(kept, lengths, names)
                file.episodes[f"{SPARE_ROW}/{name}"] = gathered.rests(kept, lengths)
            elif (counts > 0).any():
                file.unread[name] = (
                    "has neither T rows in each episode of T actions, nor T+1 in each"
                )


class _Gathered:
    """One named array across all episodes: its number of rows in each, and how to read it again.

    The spool is a scratch file with copies of small arrays, which saves reopening their episodes.
    """

    def __init__(
        self, name: str, episodes: int, arrays_of: ArraysOf, spool: IO[bytes] | None
    ) -> None:
        self._name, self._arrays_of, self._spool = name, arrays_of, spool
        self._offsets = np.full(episodes if spool else 0, -1)
        """The offset of each episode's rows in the spool, or -1 if they are not there."""
        self._spooled: np.dtype | None = None
        """The type of a whole row in the spool, which is that of the first rows put there."""
        self.counts = np.full(episodes, -1)
        """The array's rows in each episode: 1 for a single value, and -1 if it is missing."""
        self._shapes: set[tuple[int, ...]] = set()
        self._dtypes: set[np.dtype] = set()
        self._has_masks, self._flaw = False, ""

    def _array(self, index: int) -> Array:
        """Returns the array of one episode, from the spool if it was copied there."""
        if not (self._spool and self._spooled is not None and self._offsets[index] >= 0):
            return self._arrays_of(index, self._name)[self._name]
        self._spool.seek(self._offsets[index])
        content = self._spool.read(self.counts[index] * self._spooled.itemsize)
        return Array(np.frombuffer(content, self._spooled))

    def _copy_to(self, spool: IO[bytes], index: int, array: Array) -> None:
        """Copies an episode's array to the spool, if it is small and typed like the rest."""
        size = math.prod(array.shape) * array.rows.dtype.itemsize
        if array.is_numbers and array.mask is None and 0 < size <= _MAX_SPOOLED_BYTES:
            row = np.dtype((array.rows.dtype, array.shape[1:]))
            self._spooled = row if self._spooled is None else self._spooled
            if row == self._spooled:
                self._offsets[index] = spool.tell()
                spool.write(np.asarray(array.rows[slice(None) if array.shape else ()]).tobytes())

    def note(self, index: int, array: Array) -> None:
        """Records the length, shape and type of the array in episode `index`."""
        self.counts[index] = array.length if array.shape else 1
        if self._spool:
            self._copy_to(self._spool, index, array)
        if self.counts[index]:
            self._shapes.add(array.shape[1:])
            self._dtypes.add(array.rows.dtype)
            self._has_masks |= array.mask is not None
            self._flaw = self._flaw or array.flaw

    def joined(self, kept: np.ndarray, counts: np.ndarray, names: Sequence[str]) -> Array:
        """Concatenates the first `counts` rows of each episode whose index is in `kept`.

        Episodes that lack the array are masked. Rows of differing shapes or kinds become objects.
        """
        is_mixed = len({dtype.kind in "biuf" for dtype in self._dtypes}) > 1
        is_ragged = is_mixed or len(self._shapes) > 1
        flaw = self._flaw or (f"{self._name} is not numbers in every episode" if is_mixed else "")
        shape = () if is_ragged else next(iter(self._shapes))
        dtype = np.dtype(object) if is_ragged else np.result_type(*self._dtypes)

        def values(at: int) -> Rows:
            if self.counts[kept[at]] < 0:
                return np.broadcast_to(np.zeros((), dtype), (counts[at], *shape))
            rows = self._array(kept[at]).rows
            rows = rows if rows.shape else np.array([rows[()]])
            return Mapped(rows, text_array) if is_ragged else rows

        def present(at: int) -> Rows:
            is_there = self.counts[kept[at]] >= 0
            mask = self._array(kept[at]).mask if is_there and self._has_masks else None
            return np.broadcast_to(is_there, counts[at]) if mask is None else mask

        joined = Array(Joined(values, counts, shape, dtype), flaw=flaw)
        if missing := [names[at] for at in kept if self.counts[at] < 0]:
            joined = joined._replace(flaw=f"{self._name} is missing from {listed(missing)}")
        if missing or self._has_masks:
            joined = joined._replace(mask=Joined(present, counts, (), np.dtype(bool)))
        return joined

    def rests(self, kept: np.ndarray, counts: np.ndarray) -> Array:
        """Returns an array with, for each episode in `kept`, its rows after the first `counts`."""

        def rest(at: int) -> np.ndarray:
            return self._array(kept[at]).rows[int(counts[at]) :]

        rows = Mapped(np.arange(len(kept)), lambda places: text_array(map(rest, places)))
        return Array(rows, self.counts[kept] > counts)
