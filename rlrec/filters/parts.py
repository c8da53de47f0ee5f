"""Finding and replacing the parts of nested spaces, and of the batches shaped like them."""

import math
from collections.abc import Callable, Iterator
from typing import Any

from gymnasium import spaces

from rlrec.base.errors import UsageError
from rlrec.base.keys import unescape
from rlrec.values.types import Space

Path = tuple[Any, ...]

ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
MAX_VALUES = 2**26


def children(space: Space) -> dict[Any, Space] | None:
    """The members of a Dict by key, or of a Tuple by index. None for any other space."""
    if isinstance(space, spaces.Dict):
        return dict(space.spaces)
    return dict(enumerate(space.spaces)) if isinstance(space, spaces.Tuple) else None


def with_children(space: Space, members: dict[Any, Space]) -> Space:
    if isinstance(space, spaces.Dict):
        return spaces.Dict(list(members.items()))  # given a dict, Gymnasium would sort the keys
    return spaces.Tuple(members.values())


def leaves(space: Space, path: Path = ()) -> Iterator[tuple[Path, Space]]:
    members = children(space)
    if members is None:
        yield path, space
    else:
        for key, member in members.items():
            yield from leaves(member, (*path, key))


def part_at(tree: Any, path: Path) -> Any:
    """The part of a space or a batch at `path`."""
    for key in path:
        tree = tree[key]
    return tree


def replace_space(space: Space, path: Path, new: Space) -> Space:
    if not path:
        return new
    members = children(space) or {}
    members[path[0]] = replace_space(members[path[0]], path[1:], new)
    return with_children(space, members)


def map_part(batch: Any, path: Path, function: Callable[[Any], Any]) -> Any:
    """`batch`, which is left as it is, with `function` applied to its part at `path`."""
    if not path:
        return function(batch)
    key = path[0]
    part = map_part(batch[key], path[1:], function)
    return {**batch, key: part} if type(batch) is dict else (*batch[:key], part, *batch[key + 1 :])


def split_key(key: str) -> tuple[str, ...]:
    """`a/b`, as in a column's path, to the text of each key on the way."""
    return tuple(str(unescape(name)) for name in key.split("/"))


def find_path(space: Space, key: str | None) -> Path:
    """Where `key` leads in the observation space. No key means the whole of it."""
    path: Path = ()
    for name in split_key(key) if key is not None else ():
        by_name = {str(each): each for each in children(part_at(space, path)) or {}}
        if name not in by_name:
            raise UsageError(f"The observation has no key {key!r}. It is {outline(space)}.")
        path = (*path, by_name[name])
    return path


def name_path(path: Path) -> str:
    return "/".join(map(str, path))


def outline(space: Space) -> str:
    """A space in a few words, for a message."""

    def describe(path: Path, leaf: Space) -> str:
        kind = f"{leaf.dtype} {leaf.shape}" if isinstance(leaf, spaces.Box) else type(leaf).__name__
        return f"{name_path(path)}: {kind}" if path else kind

    return ", ".join(describe(*each) for each in leaves(space))


def check_size(shape: tuple[int, ...]) -> None:
    if (count := math.prod(shape)) > MAX_VALUES:
        raise UsageError(
            f"One observation would hold {count:,} values, and the limit is {MAX_VALUES:,}."
        )
