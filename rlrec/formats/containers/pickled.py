"""Pickles of arrays, read as inert data: nothing that they name is imported or called."""

import contextlib
import mmap
from collections.abc import Iterator, Sequence
from typing import Any, cast

import numpy as np
from gymnasium import spaces

from rlrec.base.errors import RlrecError
from rlrec.base.tree import flatten
from rlrec.formats.containers.hdf5 import MAX_DEPTH
from rlrec.formats.exchange import NEXT_OBSERVATIONS
from rlrec.formats.importing import layouts
from rlrec.formats.importing.file import Array, ArrayFile
from rlrec.formats.importing.images import is_image_file
from rlrec.formats.importing.layouts import Layout
from rlrec.formats.importing.roles import DONES, role_named
from rlrec.formats.importing.rows import Mapped, Taken, blocks_of
from rlrec.formats.importing.source import Request
from rlrec.policies.checkpoints.pickles import (
    MALFORMED,
    Call,
    Pickled,
    as_array,
    as_space,
    read_pickle,
)
from rlrec.values.columns import ACTIONS, OBSERVATIONS, REWARDS, text_array
from rlrec.values.types import Space

_NEWEST_PROTOCOL = 5
_Members = dict[Any, Pickled]

_BUFFER_ATTRIBUTES = {"pos", "full", "n_envs", "observations", "actions", "dones", "action_space"}


@contextlib.contextmanager
def open_pickle(request: Request) -> Iterator[ArrayFile]:
    """Opens a pickled dict of arrays, list of steps or episodes, or replay buffer as arrays."""
    with open(request.path, "rb") as stream:
        # The map closes itself with the last array that lies in it.
        content = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
    if content[0] == 0x80 and (protocol := content[1]) > _NEWEST_PROTOCOL:
        raise RlrecError(
            f"{request.name} is no pickle, or one of protocol {protocol}, and rlrec reads up to "
            f"{_NEWEST_PROTOCOL}. Save it with pickle.dump(..., protocol={_NEWEST_PROTOCOL})."
        )
    loaded = _read_dumps(content)
    if is_replay_buffer(loaded):
        yield replay_buffer(loaded.state, request)
        return
    kind = loaded.name.path if isinstance(loaded, Call) else type(loaded).__name__
    if kind.startswith("pandas."):
        raise RlrecError(f"{request.name} is a pickled table. Save it with to_parquet or to_csv.")
    if not isinstance(loaded, list | tuple) and _members(loaded) is None:
        raise RlrecError(
            f"{request.name} is a pickled {kind:.200}. rlrec reads a dict of arrays, a list of "
            "episodes or of steps, and Stable-Baselines3's ReplayBuffer."
        )
    file = ArrayFile(request.name, "pickle", {})
    # Objects can be shared, so a small pickle can describe a huge tree.
    budget = iter(range(2 * len(content)))
    if not isinstance(loaded, list | tuple):
        loaded = _split_episode_lists(_members(loaded) or {}, budget)
    elif loaded and _is_step(loaded[0], budget):
        file.layout, loaded = Layout("a list of steps"), _steps_as_columns(loaded, budget, 0)
    else:
        loaded = _list_as_members(list(loaded), budget) or dict(enumerate(loaded))
    _add_arrays(file, "", loaded, budget, list(request.keys.values()))
    yield file


def _read_dumps(content: mmap.mmap) -> Pickled:
    """Returns a pickle's object, or a list of all if `pickle.dump` added to it several times."""
    dumps: list[Pickled] = []
    while not dumps or content[content.tell() : content.tell() + 16].strip(b"\0\r\n "):
        dumps.append(_unwrapped(read_pickle(content, any_name=True, max_instructions=len(content))))
    if len(dumps) == 1:
        return dumps[0]
    budget = iter(range(2 * len(content)))
    are_batches = all(
        isinstance(each, list) and each and not _is_step(each[0], budget) for each in dumps
    )
    has_episodes = are_batches and _members(dumps[0][0]) is not None
    return [episode for each in dumps for episode in each] if has_episodes else dumps


def _unwrapped(value: Pickled) -> Pickled:
    """Returns the items of a pickled list or dict subclass, and any other value as it is."""
    return value.contents if isinstance(value, Call) and value.contents is not None else value


def _members(value: Pickled) -> _Members | None:
    """Returns the items of a dict or the attributes of a pickled object, or None for neither."""
    value = _unwrapped(value)
    members = value.state if isinstance(value, Call) else value
    match members:
        case (None | dict() as attributes, dict(slots)) if isinstance(value, Call):
            return {**(attributes or {}), **slots}
    return members if isinstance(members, dict) else None


def _fields(step: Pickled) -> _Members | None:
    """Returns a step's members: by name, or by position for a tuple. None if it has none."""
    is_named_tuple = isinstance(step, Call) and step.state is None and step.contents is None
    if is_named_tuple and not step.name.path.startswith(("numpy.", "torch.", "_codecs.")):
        step = step.arguments
    return dict(enumerate(step)) if type(step) is tuple else _members(step)


def _try_array(value: Pickled, budget: Iterator[int]) -> np.ndarray | None:
    """Returns a pickled value as an array, or None if it cannot be one."""
    try:
        if isinstance(rows := _unwrapped(value), list) and rows and _is_image(rows[0]):
            return text_array(as_array(row) if isinstance(row, Call) else row for row in rows)
        return np.asarray(value if isinstance(value, str) else _as_nested_arrays(value, budget, 0))
    except MALFORMED:
        return None


def _is_image(row: Pickled) -> bool:
    is_array = isinstance(row, Call) and row.name.path.startswith("numpy.")
    return is_image_file(as_array(row) if is_array else row)


def _is_step(item: Pickled, budget: Iterator[int]) -> bool:
    """Returns whether an item of a pickled list is one step, and not a whole episode."""
    if (members := _members(item)) is None:
        return _fields(item) is not None
    arrays = {role_named(str(key)): _try_array(value, budget) for key, value in members.items()}
    axes = {role: array.ndim for role, array in arrays.items() if array is not None}
    observation = arrays.get(OBSERVATIONS)
    is_vector = observation is not None and observation.ndim == 1 and observation.dtype.kind == "f"
    return 0 in (axes.get(REWARDS), axes.get(ACTIONS)) or (is_vector and axes.get(DONES) == 0)


def _steps_as_columns(steps: Sequence[Pickled], budget: Iterator[int], depth: int) -> Pickled:
    """Returns a list of dicts or tuples as a dict of lists, at every depth."""
    rows = list(map(_members if depth else _fields, steps))
    if all(row is None for row in rows):
        return list(steps)
    columns = {}
    for key in dict.fromkeys(key for row in rows for key in row or ()):
        for _ in rows:
            _spend_budget(budget, depth)
        columns[key] = _steps_as_columns([(row or {}).get(key) for row in rows], budget, depth + 1)
    return columns


def _split_episode_lists(members: _Members, budget: Iterator[int]) -> _Members:
    """Returns the members with each list of per-episode arrays split into NUMBER/KEY entries."""
    lists = {key: each for key, each in members.items() if isinstance(_unwrapped(each), list)}
    actions = next((each for key, each in lists.items() if role_named(str(key)) == ACTIONS), None)
    if actions is None or _try_array(actions, budget) is not None:
        return members
    found = {key: each for key, each in members.items() if key not in lists}
    for key, episodes in lists.items():
        found |= {f"{number}/{key}": each for number, each in enumerate(_unwrapped(episodes))}
    return found


def _add_arrays(
    file: ArrayFile, name: str, value: Pickled, budget: Iterator[int], named: list[str]
) -> None:
    """Adds the arrays in a pickled value to `file`, under `name` and their nested keys.

    `named` has the paths given with --key. `budget` limits how many objects are visited.
    """
    _spend_budget(budget, name.count("/"))
    members, items = _members(value), _unwrapped(value)
    if members is None and value is not None:
        is_split = any(f"{name}/" in path for path in named)
        if (
            not (is_split and isinstance(items, list))
            and (array := _try_array(value, budget)) is not None
        ):
            file.arrays[name] = Array(array)
        elif (members := _list_as_members(items, budget)) is None:
            file.unread[name] = (
                "holds tensors or other objects, where NumPy arrays or numbers are needed"
            )
    for key, member in (members or {}).items():
        _add_arrays(file, f"{name}/{key}" if name else str(key), member, budget, named)


def _list_as_members(items: Pickled, budget: Iterator[int]) -> _Members | None:
    """Returns a list of steps as columns, a list of episodes by number, and None for the rest."""
    if not isinstance(items, list):
        return None
    items = [item for item in items if item is not None]  # the free places of a buffer
    if not items:
        return None
    if isinstance(first := _unwrapped(items[0]), list) and first and _is_step(first[0], budget):
        return dict(enumerate(items))
    if _is_step(first, budget) or isinstance(first, list):
        rows = [tuple(item) if isinstance(item, list) else item for item in items]
        return cast(_Members, _steps_as_columns(rows, budget, 0))
    has_actions = ACTIONS in (role_named(str(key)) for key in _members(first) or ())
    return dict(enumerate(items)) if has_actions else None


def _as_nested_arrays(value: Pickled, budget: Iterator[int], depth: int) -> Pickled:
    """Converts the items of nested pickled lists to arrays. `budget` limits the items visited."""
    _spend_budget(budget, depth)
    value = _unwrapped(value)
    if isinstance(value, list | tuple):
        return [_as_nested_arrays(each, budget, depth + 1) for each in value]
    array = as_array(value)
    if array.dtype == object:  # an integer of more than 64 bits
        raise ValueError("it is too large")
    return array


def _spend_budget(budget: Iterator[int], depth: int) -> None:
    """Counts one visited object against `budget`, and raises if none is left or it is too deep."""
    if depth > MAX_DEPTH or next(budget, None) is None:
        raise RlrecError(
            f"The pickle nests more than {MAX_DEPTH} deep, or holds the same objects over and "
            "over. Save its arrays with numpy.savez."
        )


def is_replay_buffer(found: Pickled) -> bool:
    state = found.state if isinstance(found, Call) else None
    return isinstance(state, dict) and state.keys() >= _BUFFER_ATTRIBUTES


def replay_buffer(state: dict[str, Pickled], request: Request) -> ArrayFile:
    """Returns the steps of a Stable-Baselines3 buffer: each environment's in turn, oldest first."""
    size, n_envs = as_array(state[REWARDS]).shape
    position, is_full = int(as_array(state["pos"])), bool(as_array(state["full"]))
    # To save memory, a step's next observation is the following row, also at the ring's end.
    shares_rows = bool(state.get("optimize_memory_usage"))
    oldest, steps = (position + shares_rows, size - shares_rows) if is_full else (0, position)
    if not 0 < steps <= size:
        raise RlrecError(f"{request.name} holds no steps.")

    def in_order(saved: Pickled, shift: int = 0) -> Taken:
        ring = as_array(saved)
        return Taken(
            ring.reshape(size * n_envs, *ring.shape[2:]),
            steps * n_envs,
            lambda rows: (oldest + shift + rows % steps) % size * n_envs + rows // steps,
        )

    names = [REWARDS, ACTIONS, "dones"]
    if state.get("handle_timeout_termination"):
        names.append("timeouts")
    arrays = {name: Array(in_order(state[name])) for name in names}
    goes_on = Mapped(arrays["dones"].rows, np.logical_not)
    for key, saved in flatten(state[OBSERVATIONS], "").items():
        arrays[OBSERVATIONS + key] = Array(in_order(saved))
        if shares_rows:  # the reset has written over each final observation
            arrays[NEXT_OBSERVATIONS + key] = Array(in_order(saved, 1), goes_on)
        else:
            following = flatten(state[NEXT_OBSERVATIONS], "")[key]
            arrays[NEXT_OBSERVATIONS + key] = Array(in_order(following))
    file = ArrayFile(request.name, "pickle", arrays, layouts.SB3_BUFFER)
    file.spaces = as_space(state["observation_space"]), as_space(state["action_space"])
    file.cuts = np.arange(1, n_envs + 1) * steps
    if ACTIONS not in request.keys:
        _unscale_actions(file, file.spaces[1])
    if is_full:
        file.uses["pos"] = "the oldest row, so an environment's first episode may lack its start"
    return file


def _unscale_actions(file: ArrayFile, space: Space) -> None:
    """Scales a buffer's Box actions back to their space from the -1 to 1 that SB3 stores."""
    if not isinstance(space, spaces.Box) or not space.is_bounded():
        return
    low, high, stored = space.low.ravel(), space.high.ravel(), file.arrays[ACTIONS].rows
    if ((low == -1) & (high == 1)).all() or any((abs(b) > 1).any() for _, b in blocks_of(stored)):
        return
    file.arrays[ACTIONS] = Array(
        Mapped(stored, lambda rows: low + 0.5 * (rows + 1.0) * (high - low))
    )
    file.uses[ACTIONS] = f"scaled back from ±1 to {space}"
