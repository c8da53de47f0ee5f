"""A file's arrays by name. Each layout is turned into this, with a row for each step."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

import numpy as np

from rlrec.base.errors import RlrecError
from rlrec.base.keys import escape
from rlrec.formats.importing.layouts import STEPS, Layout
from rlrec.formats.importing.rows import Mapped, Merged, Places, Rows, SideBySide, Taken
from rlrec.formats.importing.source import Provenance


class Array(NamedTuple):
    rows: Rows
    mask: Rows | None = None
    """True where a row is present."""
    is_json: bool = False
    flaw: str = ""
    """In a table, the first cell that is not a number, in words."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.rows.shape

    @property
    def length(self) -> int:
        """-1 for a single value."""
        return (self.shape or (-1,))[0]

    @property
    def is_numbers(self) -> bool:
        return self.rows.dtype.kind in "biuf"

    def taken(self, count: int, places: Places) -> "Array":
        mask = None if self.mask is None else Taken(self.mask, count, places)
        return self._replace(rows=Taken(self.rows, count, places), mask=mask)

    def at(self, rows: np.ndarray) -> "Array":
        return self.taken(len(rows), rows.__getitem__)

    def merged(self) -> "Array":
        """With its first two axes as one."""
        has_steps = self.mask is not None and len(self.mask.shape) > 1
        mask = Merged(self.mask) if self.mask is not None and has_steps else None
        return self._replace(rows=Merged(self.rows), mask=mask)


def side_by_side(arrays: list[Array]) -> Array:
    """One array of several columns. A row is present where all of them are."""
    masks = [each.mask for each in arrays if each.mask is not None]
    return Array(
        SideBySide([each.rows for each in arrays]),
        Mapped(SideBySide(masks), lambda present: present.all(axis=-1)) if masks else None,
        flaw=next((each.flaw for each in arrays if each.flaw), ""),
    )


def key_flag(name: str, path: str) -> str:
    """The option --key as it is typed at a shell."""
    return f"--key {shlex.quote(f'{name}={path}')}"


@dataclass
class ArrayFile:
    name: str
    """As the user gave it."""
    container: str
    """Such as HDF5."""
    arrays: dict[str, Array]
    layout: Layout = STEPS
    unread: dict[str, str] = field(default_factory=dict)
    """For each array that cannot be read, why, as a clause such as "is a link"."""
    kept: Provenance = field(default_factory=Provenance)
    attributes: Mapping[str, Any] = field(default_factory=dict)
    spaces: tuple[Any, Any] | None = None
    cuts: np.ndarray | None = None
    """One past the last row of each stretch that the layout keeps apart, such as a group."""
    stretch_names: list[str] = field(default_factory=list)
    """The name of each stretch, if each had arrays of its own."""
    episodes: dict[str, Array] = field(default_factory=dict)
    """Columns of the dataset by their paths, with a row for each stretch."""
    steps: dict[str, Array] = field(default_factory=dict)
    """Step columns of the dataset by their paths, with a row for each row of the file."""
    final_rows: np.ndarray | None = None
    """The rows that are no steps, but hold only an episode's final observation."""
    joined: dict[str, str] = field(default_factory=dict)
    """For an array that was made of a table's numbered columns, which they are."""
    uses: dict[str, str] = field(default_factory=dict)
    """What became of each array, by its name."""
    details: dict[str, Any] = field(default_factory=dict)
    """Facts that an export to the same format needs."""

    @property
    def is_own(self) -> bool:
        """Whether rlrec wrote it."""
        return bool(self.kept.spaces)

    def discard(self, name: str, why: str) -> None:
        """An array that says nothing that the others do not, if the file has it."""
        if self.arrays.pop(name, None) is not None or self.unread.pop(name, ""):
            self.uses[name] = f"not needed: {why}"

    def ask(self, doubt: str, readings: Mapping[str, str]) -> NoReturn:
        """Refuses the file. `readings` has the flags to add for each thing that may be the case."""
        lines = (f"If {case}, add {flags}" for case, flags in readings.items())
        raise RlrecError("\n  ".join([doubt, *lines]))

    def as_path(self, name: str) -> str:
        """Names that were made from a space's keys are escaped already."""
        return name if self.is_own or self.spaces else "/".join(map(escape, name.split("/")))
