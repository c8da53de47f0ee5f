"""Nested dicts and tuples, and the flat paths of their leaves."""

from collections.abc import Callable, Mapping
from typing import Any

from rlrec.base.keys import escape, unescape


def map_leaves(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """`tree` with `function` applied to each leaf, and to the matching leaves of `others`."""
    if type(tree) is dict:
        return {
            key: map_leaves(function, value, *(other[key] for other in others))
            for key, value in tree.items()
        }
    if type(tree) is tuple:
        return tuple(map_leaves(function, *values) for values in zip(tree, *others))
    return function(tree, *others)


def flatten(tree: Any, root: str) -> dict[str, Any]:
    """The leaves of `tree` by their paths, which start with `root`."""
    if type(tree) is dict:
        children = {escape(key): value for key, value in tree.items()}
    elif type(tree) is tuple:
        children = {str(index): value for index, value in enumerate(tree)}
    else:
        return {root: tree}
    return {
        path: leaf
        for name, child in children.items()
        for path, leaf in flatten(child, f"{root}/{name}").items()
    }


def nest(leaves: Mapping[str, Any], root: str) -> Any:
    """The leaves under `root` as nested dicts with their original keys."""
    if root in leaves:
        return leaves[root]
    tree: dict[Any, Any] = {}
    for path, leaf in leaves.items():
        if is_under(path, root):
            *parents, last = map(unescape, path[len(root) + 1 :].split("/"))
            branch = tree
            for key in parents:
                branch = branch.setdefault(key, {})
            branch[last] = leaf
    return tree


def is_under(path: str, root: str) -> bool:
    """Whether `path` is `root` or lies inside it."""
    return path == root or path.startswith(root + "/")
