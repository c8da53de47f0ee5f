"""The reset options and the task that are stored about an episode's start."""

import contextlib
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from rlrec.base.errors import Notify, RlrecError, UsageError
from rlrec.base.plain import MAX_DEPTH, to_plain
from rlrec.base.private_paths import as_stored
from rlrec.base.tree import flatten
from rlrec.base.types import Json
from rlrec.base.wording import is_printable, listed
from rlrec.policies.policy import Turn
from rlrec.values.snapshot import snapshot_info
from rlrec.values.types import ResetOptions
from rlrec.writing.encoder import Branch

MAX_OPTION_VALUES = 10_000


class EpisodeOptions(NamedTuple):
    """One episode's own reset options, as `reset` takes them and as they are stored."""

    given: ResetOptions | None
    stored: Json
    branch: Branch | None = None
    task: str | None = None
    """The instruction of the stored episode that this one branches off."""
    alternatives: Iterable["EpisodeOptions"] = ()
    """The options to try if these do not lead to the stored step."""


NO_OPTIONS = EpisodeOptions(None, None)


def storable_options(options: ResetOptions | None, notify: Notify) -> Json:
    """Returns reset options as JSON or, if too large, a placeholder that replays refuse."""
    if _is_small(options):
        with contextlib.suppress(UsageError):  # nested too deep
            plain = to_plain(options)
            return plain and as_stored({"reset_options": plain})["reset_options"]
    notify(
        "large options",
        f"Reset options of more than {MAX_OPTION_VALUES:,} values or {MAX_DEPTH} levels are "
        "not stored, so their episodes cannot be replayed.",
    )
    return {"%object": "reset options that were too large to store"}


def _is_small(options: object) -> bool:
    """Returns whether nested options hold at most `MAX_OPTION_VALUES` values."""
    waiting, count = [options], 0
    while waiting and count <= MAX_OPTION_VALUES:
        value = waiting.pop()
        count += value.size if isinstance(value, np.ndarray) else 1
        if isinstance(value, Mapping | list | tuple):
            waiting += value.values() if isinstance(value, Mapping) else value
    return count <= MAX_OPTION_VALUES


def task_of(turn: Turn, key: str) -> str:
    """Returns the task's text under `key`, such as goal/text, in the observation or the info."""
    trees = (flatten(snapshot_info(each), "") for each in (turn.info, turn.observation))
    texts = {path[1:]: leaf for tree in trees for path, leaf in tree.items() if type(leaf) is str}
    if not texts.get(key) or not is_printable(texts[key]):
        others = f"There is text under {listed(texts)}" if texts else "Give it with --task instead"
        raise RlrecError(
            f"no printable text under {key!r} in the observation or the info. {others}"
        )
    return texts[key]
