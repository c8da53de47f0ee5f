"""Pickles of arrays, read as inert data: nothing that they name is imported or called."""

import contextlib
import mmap
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from rlrec.base.errors import RlrecError
from rlrec.formats.containers.images import is_image_file
from rlrec.formats.containers.replay_buffer import is_replay_buffer, replay_buffer
from rlrec.formats.importing.file import Array, ArrayFile
from rlrec.formats.importing.hdf5 import MAX_DEPTH
from rlrec.formats.importing.layouts import Layout
from rlrec.formats.importing.roles import DONES, role_named
from rlrec.formats.importing.source import Request
from rlrec.policies.checkpoints.pickles import MALFORMED, Call, as_array, read_pickle
from rlrec.values.columns import ACTIONS, OBSERVATIONS, REWARDS, text_array

_NEWEST_PROTOCOL = 5


@contextlib.contextmanager
def open_pickle(request: Request) -> Iterator[ArrayFile]:
    with open(request.path, "rb") as stream:
        # The map closes itself with the last array that lies in it.
        content = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
    if content[0] == 0x80 and (protocol := content[1]) > _NEWEST_PROTOCOL:
        raise RlrecError(
            f"{request.name} is no pickle, or one of protocol {protocol}, and rlrec reads up to "
            f"{_NEWEST_PROTOCOL}. Save it with pickle.dump(..., protocol={_NEWEST_PROTOCOL})."
        )
    found = _all_dumps(content)
    if is_replay_buffer(found):
        yield replay_buffer(found.state, request)
        return
    held = found.name.path if isinstance(found, Call) else type(found).__name__
    if held.startswith("pandas."):
        raise RlrecError(f"{request.name} is a pickled table. Save it with to_parquet or to_csv.")
    if not isinstance(found, list | tuple) and _members(found) is None:
        raise RlrecError(
            f"{request.name} is a pickled {held:.200}. rlrec reads a dict of arrays, a list of "
            "episodes or of steps, and Stable-Baselines3's ReplayBuffer."
        )
    file = ArrayFile(request.name, "pickle", {})
    # Objects can be shared, so a small pickle can describe a huge tree.
    budget = iter(range(2 * len(content)))
    if not isinstance(found, list | tuple):
        found = _by_episode(_members(found) or {}, budget)
    elif found and _is_step(found[0], budget):
        file.layout, found = Layout("a list of steps"), _by_key(found, budget, 0)
    else:
        found = _of_list(list(found), budget) or dict(enumerate(found))
    _add(file, "", found, budget, list(request.keys.values()))
    yield file


def _all_dumps(content: mmap.mmap) -> Any:
    """What a file holds. If `pickle.dump` added to it several times, that is a list of all."""
    dumps: list[Any] = []
    while not dumps or content[content.tell() : content.tell() + 16].strip(b"\0\r\n "):
        dumps.append(_contents(read_pickle(content, any_name=True, max_instructions=len(content))))
    if len(dumps) == 1:
        return dumps[0]
    budget = iter(range(2 * len(content)))
    are_batches = all(
        isinstance(each, list) and each and not _is_step(each[0], budget) for each in dumps
    )
    has_episodes = are_batches and _members(dumps[0][0]) is not None
    return [episode for each in dumps for episode in each] if has_episodes else dumps


def _contents(value: Any) -> Any:
    return value.contents if isinstance(value, Call) and value.contents is not None else value


def _members(value: Any) -> dict[Any, Any] | None:
    """Of a dict, or of an object such as imitation's Trajectory."""
    value = _contents(value)
    members = value.state if isinstance(value, Call) else value
    match members:
        case (None | dict() as attributes, dict(slots)) if isinstance(value, Call):
            return (attributes or {}) | slots
    return members if isinstance(members, dict) else None


def _fields(step: Any) -> dict[Any, Any] | None:
    """A step's members. A tuple's go by position, and so do a named tuple's."""
    is_named_tuple = isinstance(step, Call) and step.state is None and step.contents is None
    if is_named_tuple and not step.name.path.startswith(("numpy.", "torch.", "_codecs.")):
        step = step.arguments
    return dict(enumerate(step)) if type(step) is tuple else _members(step)


def _array(value: Any, budget: Iterator[int]) -> np.ndarray | None:
    try:
        if isinstance(rows := _contents(value), list) and rows and _is_image(rows[0]):
            return text_array(as_array(row) if isinstance(row, Call) else row for row in rows)
        return np.asarray(value if isinstance(value, str) else _numbers(value, budget, 0))
    except MALFORMED:
        return None


def _is_image(row: Any) -> bool:
    is_array = isinstance(row, Call) and row.name.path.startswith("numpy.")
    return is_image_file(as_array(row) if is_array else row)


def _is_step(item: Any, budget: Iterator[int]) -> bool:
    """An episode has several rewards and actions, and no single vector for its observations."""
    if (members := _members(item)) is None:
        return _fields(item) is not None
    arrays = {role_named(str(key)): _array(value, budget) for key, value in members.items()}
    axes = {role: array.ndim for role, array in arrays.items() if array is not None}
    seen = arrays.get(OBSERVATIONS)
    is_vector = seen is not None and seen.ndim == 1 and seen.dtype.kind == "f"
    return 0 in (axes.get(REWARDS), axes.get(ACTIONS)) or (is_vector and axes.get(DONES) == 0)


def _by_key(steps: Sequence[Any], budget: Iterator[int], depth: int) -> Any:
    """A list of dicts or tuples as a dict of lists."""
    rows = list(map(_members if depth else _fields, steps))
    if all(row is None for row in rows):
        return list(steps)
    columns = {}
    for key in dict.fromkeys(key for row in rows for key in row or ()):
        for _ in rows:
            _spend(budget, depth)
        columns[key] = _by_key([(row or {}).get(key) for row in rows], budget, depth + 1)
    return columns


def _by_episode(members: dict[Any, Any], budget: Iterator[int]) -> dict[Any, Any]:
    """Lists of an array for each episode, of several lengths, as a dict for each episode."""
    lists = {key: each for key, each in members.items() if isinstance(_contents(each), list)}
    actions = next((each for key, each in lists.items() if role_named(str(key)) == ACTIONS), None)
    if actions is None or _array(actions, budget) is not None:
        return members
    found = {key: each for key, each in members.items() if key not in lists}
    for key, episodes in lists.items():
        found |= {f"{number}/{key}": each for number, each in enumerate(_contents(episodes))}
    return found


def _add(file: ArrayFile, name: str, value: Any, budget: Iterator[int], named: list[str]) -> None:
    """Adds the arrays in `value`. `named` has the paths that the user gave with --key."""
    _spend(budget, name.count("/"))
    members, items = _members(value), _contents(value)
    if members is None and value is not None:
        is_split = any(f"{name}/" in path for path in named)
        if (
            not (is_split and isinstance(items, list))
            and (array := _array(value, budget)) is not None
        ):
            file.arrays[name] = Array(array)
        elif (members := _of_list(items, budget)) is None:
            file.unread[name] = (
                "holds tensors or other objects, where NumPy arrays or numbers are needed"
            )
    for key, member in (members or {}).items():
        _add(file, f"{name}/{key}" if name else str(key), member, budget, named)


def _of_list(items: Any, budget: Iterator[int]) -> dict[Any, Any] | None:
    """A list of steps as its columns, or a list of episodes by their numbers."""
    if not isinstance(items, list):
        return None
    items = [item for item in items if item is not None]  # the free places of a buffer
    if not items:
        return None
    if isinstance(first := _contents(items[0]), list) and first and _is_step(first[0], budget):
        return dict(enumerate(items))
    if _is_step(first, budget) or isinstance(first, list):
        rows = [tuple(item) if isinstance(item, list) else item for item in items]
        return _by_key(rows, budget, 0)
    has_actions = ACTIONS in (role_named(str(key)) for key in _members(first) or ())
    return dict(enumerate(items)) if has_actions else None


def _numbers(value: Any, budget: Iterator[int], depth: int) -> Any:
    _spend(budget, depth)
    if isinstance(value := _contents(value), list | tuple):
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
