"""The type names that all packages share. Those that need NumPy are in `values/types.py`."""

import os
from collections.abc import Callable
from typing import Any, TypeAlias

Json: TypeAlias = Any
"""A value that `json.dumps` can write, or that `json.loads` returned."""
JsonObject: TypeAlias = dict[str, Json]
Keywords: TypeAlias = dict[str, Any]
"""The keyword arguments of a function that rlrec does not know, such as an environment's."""
Spec: TypeAlias = Any
"""An environment, policy, wrapper, filter or function of the user's.

It is either text that names one, such as `file.py:name`, or, in Python, the object itself.
"""
PathLike: TypeAlias = str | os.PathLike[str]
Progress: TypeAlias = Callable[[str, int, int], None]
"""Called with what is being counted (such as "steps written"), how many are done, and the total."""


def silent(what: str, done: int, total: int) -> None:
    """The progress callback that reports nothing."""
