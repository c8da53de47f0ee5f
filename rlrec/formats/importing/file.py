"""A file's arrays by name. Every container and layout is read into this form."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

import numpy as np

from rlrec.base.errors import RlrecError
from rlrec.base.keys import escape
from rlrec.base.types import JsonObject
from rlrec.formats.importing.layouts import STEPS, Layout
from rlrec.formats.importing.rows import Mapped, Merged, Places, Rows, SideBySide, Taken
from rlrec.formats.importing.source import Provenance
from rlrec.values.columns import text_array
from rlrec.values.types import Space


class Array(NamedTuple):
    """An array of an imported file, with a mask if some of its rows are absent."""

    rows: Rows
    mask: Rows | None = None
    """True where a row is present."""
    is_json: bool = False
    flaw: str = ""
    """A description of a table's first cell that is not a number, for messages. "" if none."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.rows.shape

    @property
    def length(self) -> int:
        """The number of rows, or -1 if the array is a single value."""
        return (self.shape or (-1,))[0]

    @property
    def is_numbers(self) -> bool:
        return self.rows.dtype.kind in "biuf"

    def taken(self, count: int, places: Places) -> "Array":
        """Returns an array of `count` rows, whose row i is row `places(i)` of this one."""
        mask = None if self.mask is None else Taken(self.mask, count, places)
        return self._replace(rows=Taken(self.rows, count, places), mask=mask)

    def at(self, rows: np.ndarray) -> "Array":
        """Returns an array of the rows with these indices. Nothing is read yet."""
        return self.taken(len(rows), rows.__getitem__)

    def merged(self) -> "Array":
        """Returns the array with its first two axes, such as episodes and steps, as one."""
        has_steps = self.mask is not None and len(self.mask.shape) > 1
        mask = Merged(self.mask) if self.mask is not None and has_steps else None
        return self._replace(rows=Merged(self.rows), mask=mask)


def side_by_side(arrays: list[Array]) -> Array:
    """Returns arrays joined along their last axis. A row is present where it is in all of them."""
    masks = [each.mask for each in arrays if each.mask is not None]
    return Array(
        SideBySide([each.rows for each in arrays]),
        Mapped(SideBySide(masks), lambda present: np.asarray(present.all(-1))) if masks else None,
        flaw=next((each.flaw for each in arrays if each.flaw), ""),
    )


def array_with_gaps(values: list[object]) -> Array:
    """Returns an array of Python objects, in which a row is absent where its value is None."""
    present = np.array([each is not None for each in values])
    filler = values[present.argmax()]  # so that the absent rows do not change the column's type
    return Array(text_array(filler if each is None else each for each in values), present)


def key_flag(name: str, path: str) -> str:
    """Returns the option `--key NAME=PATH`, quoted for a shell."""
    return f"--key {shlex.quote(f'{name}={path}')}"


@dataclass
class ArrayFile:
    """The arrays of a file that is being imported, and what has been found out about them.

    `uses` says in words what became of each array, for the dataset's history.
    """

    name: str
    """The file's name as the user gave it."""
    container: str
    """The kind of file, such as HDF5."""
    arrays: dict[str, Array]
    layout: Layout = STEPS
    unread: dict[str, str] = field(default_factory=dict)
    """Maps each array that cannot be read to the reason, as a clause such as "is a link"."""
    kept: Provenance = field(default_factory=Provenance)
    attributes: Mapping[str, Any] = field(default_factory=dict)
    spaces: tuple[Space, Space] | None = None
    cuts: np.ndarray | None = None
    """One past the last row of each stretch: rows that the file keeps apart, as in a group."""
    stretch_names: list[str] = field(default_factory=list)
    """The name of each stretch, if each had arrays of its own."""
    episodes: dict[str, Array] = field(default_factory=dict)
    """Columns of the dataset by their paths, with a row for each stretch."""
    episode_names: dict[str, str] = field(default_factory=dict)
    """Maps the path of each of `episodes` to its name in the file, where it has one."""
    steps: dict[str, Array] = field(default_factory=dict)
    """Step columns of the dataset by their paths, with a row for each row of the file."""
    final_rows: np.ndarray | None = None
    """The rows that are no steps, but hold only an episode's final observation."""
    joined: dict[str, str] = field(default_factory=dict)
    """Maps each array that was made of a table's numbered columns to their range, in words."""
    uses: dict[str, str] = field(default_factory=dict)
    """Maps each array's name to what became of it, in words, for the dataset's history."""
    details: JsonObject = field(default_factory=dict)
    """Facts that an export to the same format needs."""

    @property
    def is_own(self) -> bool:
        """Whether an export of rlrec wrote the file."""
        return bool(self.kept.spaces)

    def add_episode_column(self, path: str, name: str, array: Array) -> None:
        """Makes the file's array or attribute `name` the episode column at `path`."""
        self.episodes[path], self.episode_names[path], self.uses[name] = array, name, path

    def discard(self, name: str, why: str) -> None:
        """Drops the redundant array `name`, if there is one, and notes why for the history."""
        if self.arrays.pop(name, None) is not None or self.unread.pop(name, ""):
            self.uses[name] = f"not needed: {why}"

    def ask(self, doubt: str, readings: Mapping[str, str]) -> NoReturn:
        """Raises an error that states `doubt`, and the flags to add for each possible reading."""
        lines = (f"If {case}, add {flags}" for case, flags in readings.items())
        raise RlrecError("\n  ".join([doubt, *lines]))

    def as_path(self, name: str) -> str:
        """Returns an array's name as part of a column's path, escaped unless it already is."""
        return name if self.is_own or self.spaces else "/".join(map(escape, name.split("/")))
