"""Between single values and batches."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from rlrec.base.errors import RlrecError
from rlrec.base.tree import map_leaves
from rlrec.filters.parts import ARRAY_SPACES, Path, leaves, name_path, part_at
from rlrec.values.snapshot import snapshot
from rlrec.values.types import Space


def batch_of(space: Space, values: Sequence[Any], path: Path = ()) -> Any:
    """Values of `space` as a batch. A dtype is widened if a value needs it."""

    def mismatch(expected: str, found: str) -> RlrecError:
        where = f" at {name_path(path)}" if path else ""
        return RlrecError(f"A value{where} has {found}, where its space has {expected}.")

    if isinstance(space, spaces.Dict):
        for value in values:
            if not isinstance(value, Mapping):
                raise mismatch("a dict", f"the type {type(value).__name__}")
            if value.keys() != space.spaces.keys():
                raise mismatch(str(list(space.spaces)), f"the keys {list(value)}")
        return {
            key: batch_of(member, [value[key] for value in values], (*path, key))
            for key, member in space.spaces.items()
        }
    if isinstance(space, spaces.Tuple):
        for value in values:
            if not isinstance(value, tuple | list | np.ndarray) or len(value) != len(space):
                raise mismatch(f"a tuple of {len(space)}", f"the form {value!r:.60}")
        return tuple(
            batch_of(member, [value[index] for value in values], (*path, index))
            for index, member in enumerate(space.spaces)
        )
    if not isinstance(space, ARRAY_SPACES):
        return np.fromiter(values, dtype=object, count=len(values))
    arrays = [np.asarray(value) for value in values]
    for value, array in zip(values, arrays):
        if array.dtype.kind not in "biuf":
            raise mismatch("numbers", f"the form {value!r:.60}")
        if array.shape != space.shape:
            raise mismatch(str(space.shape), f"the shape {array.shape}")
    return narrowed(np.array(arrays).reshape(len(arrays), *(space.shape or ())), space.dtype)


def row_of(space: Space, batch: Any, index: int) -> Any:
    """A copy of one row, whose dtypes do not depend on the other rows."""
    return map_leaves(lambda leaf, member: _leaf_row(member, leaf, index), batch, space)


def _leaf_row(space: Space, leaf: np.ndarray, index: int) -> Any:
    if not isinstance(space, ARRAY_SPACES):
        return snapshot(leaf[index])
    row = map_by_dtype(np.copy, leaf[index : index + 1], space.dtype)
    return row[0, ...] if isinstance(space, spaces.Box) else row[0]


def count_rows(space: Space, batch: Any) -> int:
    return next((len(part_at(batch, path)) for path, _ in leaves(space)), 0)


def narrowed(array: np.ndarray, dtype: Any) -> np.ndarray:
    """`array` as `dtype` if that changes no value, and otherwise as it is."""
    if array.dtype == dtype:
        return array
    cast, fits = _try_cast(array, dtype)
    return cast if fits.all() else array


def map_by_dtype(
    function: Callable[[np.ndarray], np.ndarray], leaf: np.ndarray, dtype: Any
) -> np.ndarray:
    """Apply a function whose rounding follows the dtype of its input.

    One row that `dtype` cannot hold widens its whole batch. The other rows must come out as they
    would without it, so they go through the function as `dtype`.
    """
    if leaf.dtype == dtype:
        return function(leaf)
    cast, fits = _try_cast(leaf, dtype)
    if fits.all():
        return function(cast)
    wide = function(narrowed(leaf[~fits], np.float64))
    if not fits.any():
        return wide
    narrow = function(cast[fits])
    result = np.empty((len(leaf), *wide.shape[1:]), np.result_type(narrow, wide))
    result[fits], result[~fits] = narrow, wide
    return result


def _try_cast(array: np.ndarray, dtype: Any) -> tuple[np.ndarray, np.ndarray]:
    """`array` as `dtype`, and which of its rows came through unchanged."""
    with np.errstate(all="ignore"):
        cast = array.astype(dtype)
        same = (cast == array) & (cast.astype(array.dtype) == array)
    same |= (cast != cast) & (array != array)
    return cast, same.all(axis=tuple(range(1, array.ndim)))
