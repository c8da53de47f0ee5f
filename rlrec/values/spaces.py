"""Gymnasium's spaces as trees, and as JSON."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from rlrec.base.keys import escape
from rlrec.base.plain import from_plain, to_plain
from rlrec.base.tree import KeyPath, Tree
from rlrec.base.types import Json, JsonObject
from rlrec.values.columns import ACTIONS, FINAL_OBSERVATIONS, OBSERVATIONS
from rlrec.values.numbers import BadValue, show
from rlrec.values.types import Space, Value

ARRAY_SPACES: tuple[type[Any], ...] = (
    spaces.Box,
    spaces.Discrete,
    spaces.MultiDiscrete,
    spaces.MultiBinary,
)
RAGGED_SPACES = (spaces.Sequence, spaces.Graph, spaces.OneOf)


class CustomSpace(Space):
    """Stands in for a space that is not Gymnasium's own, of which only the name is stored."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name

    def contains(self, x: object) -> bool:
        return True

    def __eq__(self, other: object) -> bool:
        return isinstance(other, CustomSpace) and other.name == self.name

    def __repr__(self) -> str:
        return self.name


class AgentDict(spaces.Dict):
    """A Dict with a space for each agent. In its values, an absent agent has None."""


def members(space: Space) -> dict[Any, tuple[str, Space]] | None:
    """Returns a pair for each member of a Dict or Tuple: its name in column paths, and its space.

    The result is keyed by the members' keys or indices. It is None for any other space.
    """
    if isinstance(space, spaces.Dict):
        return {key: (escape(key), member) for key, member in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return {index: (str(index), member) for index, member in enumerate(space.spaces)}
    return None


def with_members(space: Space, new: Mapping[Any, Space]) -> Space:
    """Returns a Dict or a Tuple, whichever `space` is, of the `new` members."""
    if isinstance(space, spaces.Dict):
        return spaces.Dict(list(new.items()))  # given a dict, Gymnasium would sort the keys
    return spaces.Tuple(new.values())


def replace_space(space: Space, path: KeyPath, new: Space) -> Space:
    """Returns a copy of `space` with `new` in place of its part at `path`."""
    if not path:
        return new
    inside = {key: member for key, (_, member) in (members(space) or {}).items()}
    inside[path[0]] = replace_space(inside[path[0]], path[1:], new)
    return with_members(space, inside)


def split_members(space: Any, value: Value, row: int, path: str) -> Sequence[Value]:
    """Returns the members of a Dict's or Tuple's value in the space's order, or raises BadValue."""
    if isinstance(space, spaces.Tuple):
        is_list = isinstance(value, tuple | list) or np.ndim(value) > 0
        if not is_list or len(value) != len(space.spaces):
            raise BadValue(row, path, f"is {show(value)}, not a tuple of {len(space.spaces)}")
        return list(value)
    if not isinstance(value, Mapping):
        raise BadValue(row, path, f"is {show(value)}, not a dict with keys {list(space.spaces)}")
    if value.keys() != space.spaces.keys():
        missing = [f"lacks the key {key!r}" for key in space.spaces if key not in value]
        extra = [f"has a key {key!r} that its space lacks" for key in value.keys() - space.spaces]
        raise BadValue(row, path, " and ".join(missing[:1] + extra[:1]))
    return [value[key] for key in space.spaces]


def leaves_by_keys(space: Space, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Space]]:
    """Yields each leaf of a nested space with its key path, which starts with `path`."""
    if (inside := members(space)) is None:
        yield path, space
    else:
        for key, (_, member) in inside.items():
            yield from leaves_by_keys(member, (*path, key))


def map_space(function: Callable[[str, Any], Any], space: Space, root: str) -> Tree:
    """Returns a tree shaped like `space`, with `function(column path, leaf space)` as leaves."""
    inside = members(space)
    if inside is None:
        return function(root, space)
    tree = {
        key: map_space(function, each, f"{root}/{name}") for key, (name, each) in inside.items()
    }
    return tree if isinstance(space, spaces.Dict) else tuple(tree.values())


def leaves(space: Space, root: str) -> dict[str, Any]:
    """Returns each leaf of a nested space by its column path, which starts with `root`."""
    found: dict[str, Any] = {}
    map_space(found.__setitem__, space, root)
    return found


def space_leaves(observation_space: Space, action_space: Space) -> dict[str, Any]:
    """Returns the space of each column of observations, final observations and actions."""
    return (
        leaves(observation_space, OBSERVATIONS)
        | leaves(observation_space, FINAL_OBSERVATIONS)
        | leaves(action_space, ACTIONS)
    )


def widest_box(shape: tuple[int, ...], dtype: np.dtype) -> spaces.Box:
    """Returns the Box that holds every value of this shape and dtype."""
    if dtype.kind in "iu":
        return spaces.Box(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype)
    low, high = (-np.inf, np.inf) if dtype.kind == "f" else (0, 1)
    return spaces.Box(low, high, shape, dtype)


def space_to_json(space: Any) -> JsonObject:
    fields: JsonObject
    if isinstance(space, spaces.Box):
        fields = {"shape": list(space.shape), "dtype": space.dtype.name}
        return {"type": "Box", **fields, "low": _bound(space.low), "high": _bound(space.high)}
    if isinstance(space, spaces.Discrete):
        fields = {"n": int(space.n), "start": int(space.start), "dtype": space.dtype.name}
        return {"type": "Discrete", **fields}
    if isinstance(space, spaces.MultiDiscrete):
        fields = {"nvec": space.nvec.tolist(), "start": space.start.tolist()}
        return {"type": "MultiDiscrete", **fields, "dtype": space.dtype.name}
    if isinstance(space, spaces.MultiBinary):
        return {"type": "MultiBinary", "n": np.asarray(space.n).tolist()}
    if isinstance(space, spaces.Text):
        fields = {"min_length": space.min_length, "max_length": space.max_length}
        return {"type": "Text", **fields, "charset": "".join(sorted(space.character_set))}
    if isinstance(space, spaces.Dict):
        pairs = [[to_plain(key), space_to_json(each)] for key, each in space.spaces.items()]
        of_agents = {"agents": True} if isinstance(space, AgentDict) else {}
        return {"type": "Dict", "spaces": pairs, **of_agents}
    if isinstance(space, spaces.Tuple | spaces.OneOf):
        kind = "Tuple" if isinstance(space, spaces.Tuple) else "OneOf"
        return {"type": kind, "spaces": [space_to_json(each) for each in space.spaces]}
    if isinstance(space, spaces.Sequence):
        fields = {"space": space_to_json(space.feature_space), "stack": space.stack}
        return {"type": "Sequence", **fields}
    if isinstance(space, spaces.Graph):
        edges = None if space.edge_space is None else space_to_json(space.edge_space)
        return {"type": "Graph", "node_space": space_to_json(space.node_space), "edge_space": edges}
    name = space.name if isinstance(space, CustomSpace) else type(space).__name__
    return {"type": "Custom", "name": name}


def _bound(bound: np.ndarray) -> Json:
    """Returns a Box's bound as JSON: one number if all are equal, and infinities as text."""
    flat = bound.ravel()
    uniform = flat.size and (flat == flat[0]).all()
    numbers = (flat[:1] if uniform else flat).tolist()
    numbers = [str(number) if abs(number) == np.inf else number for number in numbers]
    return numbers[0] if uniform else numbers


def space_from_json(json: JsonObject) -> Space:
    match json["type"]:
        case "Box":
            shape, dtype = tuple(json["shape"]), json["dtype"]
            low, high = (np.array(json[side], dtype) for side in ("low", "high"))
            low, high = (
                side.reshape(shape) if side.ndim else np.full(shape, side) for side in (low, high)
            )
            return spaces.Box(low, high, shape, dtype)
        case "Discrete":
            discrete: Space = spaces.Discrete(json["n"], start=json["start"])
            discrete.dtype = np.dtype(json["dtype"])  # Gymnasium 1.0 has no argument for it
            return discrete
        case "MultiDiscrete":
            return spaces.MultiDiscrete(json["nvec"], dtype=json["dtype"], start=json["start"])
        case "MultiBinary":
            return spaces.MultiBinary(json["n"])
        case "Text":
            return spaces.Text(
                json["max_length"], min_length=json["min_length"], charset=json["charset"]
            )
        case "Dict":
            pairs = [(from_plain(key), space_from_json(each)) for key, each in json["spaces"]]
            return (AgentDict if json.get("agents") else spaces.Dict)(pairs)
        case "Tuple":
            return spaces.Tuple(map(space_from_json, json["spaces"]))
        case "OneOf":
            return spaces.OneOf(map(space_from_json, json["spaces"]))
        case "Sequence":
            return spaces.Sequence(space_from_json(json["space"]), stack=json["stack"])
        case "Graph":
            edges: Any = json["edge_space"] and space_from_json(json["edge_space"])
            nodes: Any = space_from_json(json["node_space"])
            return spaces.Graph(nodes, edges)
    return CustomSpace(json["name"])
