"""What an importer is given, what it returns, and the helpers that all importers use."""

import contextlib
import errno
import json
import os
import re
import string
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from gymnasium import spaces

from rlrec.base.errors import DamagedError, Notify, RlrecError, describe_error, error_number, warn
from rlrec.base.plain import check_shape
from rlrec.base.tree import nest
from rlrec.base.types import JsonObject
from rlrec.datasets.manifest import PolicyEntry, Source
from rlrec.formats.importing.rows import Rows
from rlrec.values.columns import ACTIONS, OBSERVATIONS, Column, rewards_column, spread
from rlrec.values.spaces import widest_box
from rlrec.values.types import Space
from rlrec.writing.derive import EpisodeBlocks

_SMALL_FORMAT = re.compile(r"(.?[<>^=])?[-+ ]?0?\d{0,2}[ds]?")

_AllActions = Callable[[], Iterable[np.ndarray]]
"""A function that reads all the actions in blocks, to find the size of a Discrete space."""


@dataclass(frozen=True)
class Request:
    """What an importer is given: the path to read, and the options of `rlrec import`."""

    name: str
    """The source's name as the user gave it."""
    path: str
    """A local file or folder, or the first of `files`."""
    files: tuple[str, ...]
    """The files to import as one dataset, if the user gave a pattern or several paths."""
    scratch: str
    notify: Notify
    spaces: tuple[Space, Space] | None
    """The observation space and the action space of --env, if that was given."""
    env_limit: int | None
    """The time limit of --env, if it has one."""
    episode_length: int | None
    split_on_timeouts: bool
    time_major: bool | None
    alignment: str | None
    unknown_ends: str | None
    keys: dict[str, str]
    """The options --key, as `parse_keys` returns them."""
    split: str | None
    allow_incomplete: bool


@dataclass
class Imported:
    """What an importer found. Iterating over `pieces` reads the episodes."""

    observation_space: Space
    action_space: Space
    sources: list[Source]
    meta: JsonObject
    steps: int
    pieces: Iterator[EpisodeBlocks]
    layout: str
    uses: dict[str, str]
    """What became of each array, in words. It is complete once `pieces` is exhausted."""
    names: dict[str, str] = field(default_factory=dict)
    """Maps each column's path to the name of its array in the imported file."""
    details: JsonObject = field(default_factory=dict)
    """Facts that an export to the same format needs."""
    format: str | None = None
    """The format of `rlrec export` that the file is in, if it is not the importer's own."""


@dataclass(frozen=True)
class Provenance:
    """What `rlrec export` left in a file. All fields are empty if another tool wrote the file."""

    spaces: JsonObject = field(default_factory=dict)
    sources: list[Source] = field(default_factory=list)
    meta: JsonObject = field(default_factory=dict)
    json_columns: list[str] = field(default_factory=list)

    @classmethod
    def parse(cls, text: str | None) -> "Provenance":
        """Parses the JSON text that an export stored. No text gives empty fields."""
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


def unknown_source(recipe: JsonObject, policy: str | None = None) -> Source:
    """Returns the manifest's entry for episodes that another tool recorded."""
    entry = PolicyEntry(name=policy or "unknown", kind="imported")
    return Source(recipe=recipe, seed=None, policy=entry, versions={})


def file_rewards(values: np.ndarray, mask: np.ndarray | None, is_own: bool) -> Column:
    """Returns a file's rewards as a column. Another tool's shape (steps, 1) becomes (steps,)."""
    is_column = values.shape[1:] == (1,) and not is_own
    return rewards_column(np.asarray(values[:, 0] if is_column else values, np.float64), mask)


def absent(like: Column, count: int) -> Column:
    """Returns a column of `count` absent rows, with the type of `like`."""
    return spread(like.rows(slice(0)), np.zeros(count, bool))


def several_datasets(cause: str) -> RlrecError:
    """Returns the error for a list of files of which each, as `cause` says, is a whole dataset."""
    return RlrecError(f"{cause} Import each alone, and join them with `rlrec concat`.")


def warn_of_empty_episodes(file_name: str, episodes: str) -> None:
    """Warns that episodes without a step are not imported. `episodes` counts or names them."""
    warn(f"Episodes of {file_name} that have no step are left out: {episodes}.")


def filled_template(template: object, where: str, **fields: str | int) -> str:
    """Returns `template.format(**fields)`. `where` names the file that holds the template.

    The template is untrusted, so it may not read a field's attributes, or pad a field to more than
    99 characters.
    """
    try:
        if not isinstance(template, str):
            raise ValueError("it is not text")
        for _, name, form, conversion in string.Formatter().parse(template):
            if name is not None and name not in fields:
                raise ValueError(f"it has a field other than {', '.join(fields)}")
            if conversion or not _SMALL_FORMAT.fullmatch(form or ""):
                raise ValueError(f"it pads {name} to more than 99 characters, or converts it")
        return template.format(**fields)
    except ValueError as error:
        raise RlrecError(
            f"The template {template!r:.100} in {where} names no file: {error}. Correct it."
        ) from None


def spaces_of(arrays: Mapping[str, Rows], actions: _AllActions) -> tuple[Space, Space]:
    """Returns the observation and action spaces that fit arrays, given by their column paths."""
    found = {path: _leaf_space(path, array, actions) for path, array in arrays.items()}
    return _as_space(nest(found, OBSERVATIONS)), _as_space(nest(found, ACTIONS))


def _leaf_space(path: str, array: Rows, actions: _AllActions) -> Space:
    """Returns a Sequence for ragged rows, a Discrete for whole-number actions, or else a Box."""
    dtype, shape = array.dtype, array.shape[1:]
    first = array[:1][0] if dtype.kind == "O" else None
    is_vector = isinstance(first, np.ndarray) and first.ndim == 1
    if path != ACTIONS and first is not None and is_vector and first.dtype.kind in "biuf":
        return spaces.Sequence(widest_box((), first.dtype), stack=True)
    if dtype.kind not in "biuf":
        raise RlrecError(
            f"{path} holds no numbers, but such as {array[:1].tolist()[0]!r:.60}, so its space is "
            "unknown. Give --env."
        )
    dtype = dtype.newbyteorder("=")
    if dtype.kind in "iu" and path == ACTIONS and shape in ((), (1,)):
        lows, highs = zip(*((int(block.min()), int(block.max())) for block in actions()))
        first = min(0, *lows)
        if max(highs) - first < np.iinfo(np.int64).max:
            return spaces.Discrete(max(highs) - first + 1, start=first)
    return widest_box(shape, dtype)


def _as_space(tree: Space | dict[str, Any]) -> Space:
    """Returns nested dicts of spaces as nested Dict spaces."""
    if not isinstance(tree, dict):
        return tree
    return spaces.Dict([(key, _as_space(member)) for key, member in tree.items()])
