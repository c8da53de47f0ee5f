"""Pickles of arrays, read as inert data: nothing that they name is imported or called."""

import contextlib
import mmap
from collections.abc import Iterator
from typing import Any

import numpy as np

from rlrec.base.errors import RlrecError
from rlrec.formats.arrays.file import Array, ArrayFile
from rlrec.formats.arrays.replay_buffer import is_replay_buffer, replay_buffer
from rlrec.formats.importing.hdf5 import MAX_DEPTH
from rlrec.formats.importing.source import Request
from rlrec.policies.checkpoints.pickles import MALFORMED, Call, as_array, read_pickle

_NEWEST_PROTOCOL = 5


@contextlib.contextmanager
def open_pickle(request: Request) -> Iterator[ArrayFile]:
    with open(request.path, "rb") as stream:
        # The map closes itself with the last array that lies in it.
        content = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
    if (protocol := content[1]) > _NEWEST_PROTOCOL:
        raise RlrecError(
            f"{request.name} is no pickle, or one of protocol {protocol}, and rlrec reads up to "
            f"{_NEWEST_PROTOCOL}. Save it with pickle.dump(..., protocol={_NEWEST_PROTOCOL})."
        )
    found = read_pickle(content, any_name=True, max_instructions=len(content))
    if is_replay_buffer(found):
        yield replay_buffer(found.state, request)
        return
    file = ArrayFile(request.name, "pickle", {})
    # Objects can be shared, so a small pickle can describe a huge tree.
    budget = iter(range(len(content)))
    episodes = found if isinstance(found, list | tuple) else None
    if episodes is None and _members(found) is None:
        held = found.name.path if isinstance(found, Call) else type(found).__name__
        raise RlrecError(
            f"{request.name} is a pickled {held:.200}. rlrec reads a dict of arrays, a list of "
            "such dicts, and Stable-Baselines3's ReplayBuffer."
        )
    _add(file, "", found if episodes is None else dict(enumerate(episodes)), budget)
    yield file


def _members(value: Any) -> dict[Any, Any] | None:
    """Of a dict, or of an object such as imitation's Trajectory."""
    members = value.state if isinstance(value, Call) else value
    return members if isinstance(members, dict) else None


def _add(file: ArrayFile, name: str, value: Any, budget: Iterator[int]) -> None:
    _spend(budget, name.count("/"))
    if (members := _members(value)) is not None:
        for key, member in members.items():
            _add(file, f"{name}/{key}" if name else str(key), member, budget)
    elif value is not None:
        try:
            array = np.asarray(value if isinstance(value, str) else _numbers(value, budget, 0))
            file.arrays[name] = Array(array)
        except MALFORMED:
            file.unread.append(name)


def _numbers(value: Any, budget: Iterator[int], depth: int) -> Any:
    _spend(budget, depth)
    if isinstance(value, list | tuple):
        return [_numbers(each, budget, depth + 1) for each in value]
    array = as_array(value)
    if array.dtype == object:  # an integer of more than 64 bits
        raise ValueError("it is too large")
    return array


def _spend(budget: Iterator[int], depth: int) -> None:
    if depth > MAX_DEPTH or next(budget, None) is None:
        raise RlrecError(
            f"The pickle nests more than {MAX_DEPTH} deep, or holds the same objects over and "
            "over. Save its arrays with numpy.savez."
        )
