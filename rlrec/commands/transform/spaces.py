"""The spaces of a dataset whose observations or actions were replaced."""

from collections.abc import Iterable
from typing import Any

from gymnasium import spaces

from rlrec.base.keys import unescape
from rlrec.datasets.contents import Contents
from rlrec.values.anomalies import OUT_OF_BOUNDS, AnomalyFinder
from rlrec.values.columns import (
    ACTIONS,
    FINAL_OBSERVATIONS,
    OBSERVATIONS,
    Block,
    Column,
    Schema,
    paths_under,
)
from rlrec.values.spaces import ARRAY_SPACES, CustomSpace, members, space_leaves, widest_box


class NewSpaces:
    """A leaf keeps its space while all its new values fit it, and else gets the widest."""

    def __init__(self, contents: Contents) -> None:
        self._spaces = contents.observation_space, contents.action_space
        self._kept, self._finder = space_leaves(*self._spaces), AnomalyFinder(*self._spaces)

    def see(self, block: Block) -> None:
        for path in block.keys() & self._kept.keys():
            if not self._fits(path, block[path]):
                self._kept.pop(path.replace(FINAL_OBSERVATIONS, OBSERVATIONS, 1), None)

    def _fits(self, path: str, column: Column) -> bool:
        leaf, values = self._kept.get(path), column.values
        if not isinstance(leaf, ARRAY_SPACES):
            alike = values.dtype == object
        elif isinstance(leaf, spaces.Box):
            alike = (values.dtype, values.shape[1:]) == (leaf.dtype, leaf.shape)
        else:
            alike = values.dtype.kind in "biu" and values.shape[1:] == leaf.shape
        return alike and all(a.kind != OUT_OF_BOUNDS for a in self._finder.find({path: column}))

    def of(self, schema: Schema) -> tuple[Any, Any]:
        observations, actions = self._spaces
        return self._space(observations, OBSERVATIONS, schema), self._space(
            actions, ACTIONS, schema
        )

    def _space(self, old: Any, path: str, schema: Schema) -> Any:
        if path in self._kept and path in schema:
            return old
        if (kind := schema.get(path)) is not None:
            return CustomSpace("text") if kind.is_text else widest_box(kind.shape, kind.numpy_dtype)
        before = dict((members(old) or {}).values())
        below = (each[len(path) + 1 :].partition("/")[0] for each in paths_under(schema, path))
        inside = {
            name: self._space(before.get(name), f"{path}/{name}", schema)
            for name in _in_order(below, before)
        }
        if not inside:
            return old
        if list(inside) == list(map(str, range(len(inside)))) and not isinstance(old, spaces.Dict):
            return spaces.Tuple(inside.values())
        kind_of_dict = type(old) if isinstance(old, spaces.Dict) else spaces.Dict
        return kind_of_dict([(unescape(name), member) for name, member in inside.items()])


def _in_order(names: Iterable[str], earlier: Iterable[str]) -> list[str]:
    """Those that were there keep their order, and new ones follow."""
    present = dict.fromkeys(names)
    return [name for name in dict.fromkeys([*earlier, *present]) if name in present]
