"""What an importer is given, and what it gives."""

import contextlib
import errno
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rlrec.base.errors import DamagedError, Notify, RlrecError, describe_error, error_number
from rlrec.base.plain import check_shape
from rlrec.datasets.manifest import Source
from rlrec.values.columns import Column, blank, rewards_column
from rlrec.writing.derive import EpisodeBlocks


@dataclass(frozen=True)
class Request:
    name: str
    """As the user gave it."""
    path: str
    """A local file or folder, or the first of `files`."""
    files: tuple[str, ...]
    """The files to import as one dataset, if the user gave a pattern or several paths."""
    scratch: str
    notify: Notify
    spaces: tuple[Any, Any] | None
    """Of the observations and the actions, if the user named the environment."""
    env_limit: int | None
    """The time limit of that environment, if it has one."""
    episode_length: int | None
    split_on_timeouts: bool
    time_major: bool | None
    alignment: str | None
    unknown_ends: str | None
    keys: dict[str, str]
    """What the user says an array is, and its path in the file."""
    split: str | None
    allow_incomplete: bool


@dataclass
class Imported:
    """What an importer found. Its episodes are read as `pieces` is gone through."""

    observation_space: Any
    action_space: Any
    sources: list[Source]
    meta: dict[str, Any]
    steps: int
    pieces: Iterator[EpisodeBlocks]
    layout: str
    uses: dict[str, str]
    """What became of each array. It is complete once `pieces` has been gone through."""
    names: dict[str, str] = field(default_factory=dict)
    """Maps each column's path to the name of its array in the imported file."""
    details: dict[str, Any] = field(default_factory=dict)
    """Facts that an export to the same format needs."""
    format: str | None = None
    """The format of `rlrec export` that the file is in, if it is not the importer's own."""


@dataclass(frozen=True)
class Provenance:
    """What `rlrec export` left in a file. Empty for one that another tool wrote."""

    spaces: dict[str, Any] = field(default_factory=dict)
    sources: list[Source] = field(default_factory=list)
    meta: dict[str, Any] = field(default_factory=dict)
    json_columns: list[str] = field(default_factory=list)

    @classmethod
    def parse(cls, text: str | None) -> "Provenance":
        found = json.loads(text) if text else {}
        parsed = cls(**{name: found[name] for name in vars(cls()) if name in found})
        check_shape(vars(parsed), cls, "rlrec's provenance")
        return parsed


@contextlib.contextmanager
def as_damage(name: str) -> Iterator[None]:
    """Turns whatever a library raises over a corrupt file into one message that names it."""
    try:
        yield
    except (RlrecError, MemoryError, PermissionError, Warning):
        raise
    except ImportError as error:
        raise RlrecError(
            f"A package that reads {name} does not load ({describe_error(error)}). "
            "Install another version of it."
        ) from error
    except Exception as error:  # each library has its own errors for corrupt data
        # Some importers copy or unpack what they read, beside the output.
        if (number := error_number(error)) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise OSError(number, os.strerror(number)) from error
        raise DamagedError(
            f"{name} is damaged, or not laid out as its format says ({describe_error(error)}). "
            "Copy it again."
        ) from error


def unknown_source(recipe: dict[str, Any], policy: str | None = None) -> Source:
    return Source(
        recipe=recipe,
        seed=None,
        policy={"name": policy or "unknown", "kind": "imported"},
        versions={},
    )


def masked(column: Column, mask: Any) -> Column:
    """`column` with only the rows of `mask` present."""
    if mask is None or (mask := np.asarray(mask, bool)).all():
        return column
    values = blank(column.rows(slice(0)).type(), len(mask))
    values[mask] = column.values[mask]
    return Column(values, mask, column.is_json)


def file_rewards(values: np.ndarray, mask: Any, is_own: bool) -> Column:
    """Other tools give single rewards the shape (S, 1)."""
    is_column = values.shape[1:] == (1,) and not is_own
    return rewards_column(np.asarray(values[:, 0] if is_column else values, np.float64), mask)


def absent(like: Column, count: int) -> Column:
    return Column(blank(like.rows(slice(0)).type(), count), np.zeros(count, bool), like.is_json)
