"""An episode's own reset options, as they are stored."""

import contextlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from rlrec.base.errors import Notify, UsageError
from rlrec.base.plain import MAX_DEPTH, to_plain
from rlrec.base.private_paths import as_stored

MAX_OPTION_VALUES = 10_000


def storable_options(options: Any, notify: Notify) -> Any:
    """Reset options as JSON, or a mark that makes a replay skip their episode."""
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


def _is_small(options: Any) -> bool:
    waiting, count = [options], 0
    while waiting and count <= MAX_OPTION_VALUES:
        value = waiting.pop()
        count += value.size if isinstance(value, np.ndarray) else 1
        if isinstance(value, Mapping | list | tuple):
            waiting += value.values() if isinstance(value, Mapping) else value
    return count <= MAX_OPTION_VALUES
