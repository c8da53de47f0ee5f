"""Trees, which are nested dicts and tuples, and the two ways to name a part of one.

A part has a key path, such as ("arm", 0), and a column path, such as "observations/arm/0".
"""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from rlrec.base.keys import escape, unescape

Tree: TypeAlias = Any
"""A dict or a tuple of trees, or else a leaf, which is anything else."""
KeyPath: TypeAlias = tuple[Any, ...]
"""The keys and indices that lead from the root of a tree to one of its parts."""


def map_leaves(function: Callable[..., Any], tree: Tree, *others: Tree) -> Tree:
    """Applies `function` to each leaf of nested dicts and tuples, and returns a new tree.

    The function also gets the leaf at the same position in each of `others`.
    """
    if type(tree) is dict:
        return {
            key: map_leaves(function, value, *(other[key] for other in others))
            for key, value in tree.items()
        }
    if type(tree) is tuple:
        return tuple(map_leaves(function, *values) for values in zip(tree, *others))
    return function(tree, *others)


def flatten(tree: Tree, root: str) -> dict[str, Any]:
    """Returns the leaves of `tree` by their column paths, which start with `root`."""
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


def nest(leaves: Mapping[str, Any], root: str) -> Tree:
    """Returns the leaves whose column paths lie under `root` as nested dicts. Undoes `flatten`."""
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
    """Returns whether the column path `path` is `root` or lies inside it."""
    return path == root or path.startswith(root + "/")


def part_at(tree: Tree, path: KeyPath) -> Tree:
    """Returns the part of a tree, or of a nested space, at `path`."""
    for key in path:
        tree = tree[key]
    return tree


def map_part(tree: Tree, path: KeyPath, function: Callable[[Tree], Tree]) -> Tree:
    """Returns a new tree, with `function` applied to the part at `path`."""
    if not path:
        return function(tree)
    key = path[0]
    part = map_part(tree[key], path[1:], function)
    return {**tree, key: part} if type(tree) is dict else (*tree[:key], part, *tree[key + 1 :])


def split_key(key: str) -> tuple[str, ...]:
    """Returns the keys in a path such as `a/b`, each as text."""
    return tuple(str(unescape(name)) for name in key.split("/"))


def name_path(path: KeyPath) -> str:
    return "/".join(map(str, path))
