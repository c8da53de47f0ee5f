"""What an importer is given, and what it gives."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np

from rlrec.base.errors import RlrecError
from rlrec.values.columns import Block, Column, blank, text_array
from rlrec.values.infos import Notify, pack_values
from rlrec.values.packing import pack_batch
from rlrec.values.snapshot import snapshot_info
from rlrec.values.spaces import ARRAY_SPACES


@dataclass(frozen=True)
class Request:
    name: str
    """As the user gave it."""
    path: str
    """A local file or folder."""
    scratch: str
    notify: Notify
    spaces: tuple[Any, Any] | None
    """Of the observations and the actions, if the user named the environment."""
    episode_length: int | None
    split_on_timeouts: bool


class Piece(NamedTuple):
    """Whole episodes. Or, of one that is too long to hold, some steps and at last its row."""

    steps: Block | None
    episodes: Block | None


@dataclass
class Source:
    observation_space: Any
    action_space: Any
    sources: list[dict[str, Any]]
    meta: dict[str, Any]
    steps: int
    pieces: Iterator[Piece]


@dataclass(frozen=True)
class Provenance:
    """What `rlrec export` left in a file. Empty for one that another tool wrote."""

    spaces: dict[str, Any] = field(default_factory=dict)
    sources: list[dict[str, Any]] = field(default_factory=list)
    meta: dict[str, Any] = field(default_factory=dict)
    json_columns: list[str] = field(default_factory=list)

    @classmethod
    def parse(cls, text: str | None) -> "Provenance":
        found = json.loads(text) if text else {}
        return cls(**{name: found[name] for name in vars(cls()) if name in found})


class Rows(Protocol):
    """An array in a file, which is read a slice at a time."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, rows: slice, /) -> np.ndarray: ...


def unknown_source(recipe: dict[str, Any], policy: str | None = None) -> dict[str, Any]:
    described = {"name": policy or "unknown", "kind": "imported"}
    return {"recipe": recipe, "seed": None, "policy": described, "versions": {}}


def _plain(values: np.ndarray) -> np.ndarray:
    """Numbers in this machine's byte order, and text as Python's strings."""
    if values.dtype.kind in "biufc":
        return values.astype(values.dtype.newbyteorder("="), copy=False)
    return text_array(map(_decoded, values.tolist()))


def _decoded(value: Any) -> Any:
    if isinstance(value, list):
        return [_decoded(member) for member in value]
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else value


def free_column(
    values: np.ndarray, path: str, notify: Notify, mask: Any = None, is_json: bool = False
) -> Column:
    """Rows that have no space, such as infos."""
    values = _plain(values)
    if values.dtype == object and not is_json:
        column = pack_values([snapshot_info(value) for value in values], path, notify)
    else:
        column = Column(values, None, is_json)
    return masked(column, mask)


def space_column(
    values: np.ndarray, space: Any, path: str, notify: Notify, is_json: bool = False
) -> Column:
    """Rows of a leaf of a space, in its dtype if that holds them."""
    values = _plain(values)
    if is_json:
        return Column(values, None, True)
    if isinstance(space, ARRAY_SPACES):
        if values.dtype == object or values[:1].squeeze().shape != _squeezed(space.shape):
            raise RlrecError(
                f"The rows of {path} are {values.dtype} of shape {values.shape[1:]}, which does "
                f"not fit their space, {space}. If you gave --env, check it."
            )
        values = values.reshape(len(values), *space.shape)
    return pack_batch(space, values, path, notify)[path]


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)


def masked(column: Column, mask: Any) -> Column:
    """`column` with only the rows of `mask` present."""
    if mask is None or (mask := np.asarray(mask, bool)).all():
        return column
    values = blank(column.rows(slice(0)).type(), len(mask))
    values[mask] = column.values[mask]
    return Column(values, mask, column.is_json)


def absent(like: Column, count: int) -> Column:
    return Column(blank(like.rows(slice(0)).type(), count), np.zeros(count, bool), like.is_json)
