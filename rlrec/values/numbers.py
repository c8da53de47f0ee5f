"""Arrays of numbers in the dtype of their space, wherever that changes no value."""

from collections.abc import Callable, Sequence

import numpy as np

from rlrec.values.columns import has_big_integers
from rlrec.values.types import Value


class BadValue(Exception):
    """A row cannot be stored. The caller, who knows the episode and step, words the message."""

    def __init__(self, row: int, path: str, problem: str) -> None:
        super().__init__(f"{path} {problem}")
        self.row, self.path = row, path


def _try_cast(values: np.ndarray, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    """Returns `values` cast to `dtype`, and a flag for each element that kept its value."""
    with np.errstate(all="ignore"):
        cast = values.astype(dtype)
        # Compared both ways, since a comparison of mixed dtypes rounds and a round trip wraps.
        same = (cast == values) & (cast.astype(values.dtype) == values)
    if values.dtype.kind == dtype.kind == "f":
        same |= np.isnan(values)
    return cast, same


def narrowed(values: np.ndarray, dtype: np.dtype) -> np.ndarray | None:
    """Returns `values` in `dtype`, or None if that would change one of them."""
    if values.dtype == dtype:
        return values
    if values.dtype.kind == "c":
        return None
    cast, same = _try_cast(values, dtype)
    return cast if same.all() else None


def narrowed_if_exact(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    cast = narrowed(values, dtype)
    return values if cast is None else cast


def map_by_dtype(
    function: Callable[[np.ndarray], np.ndarray], rows: np.ndarray, dtype: np.dtype
) -> np.ndarray:
    """Applies `function` to rows, in `dtype` for those that it holds exactly, and else wider.

    A function's rounding follows its input's dtype, and one row that `dtype` cannot hold widens its
    whole batch. The other rows must come out as they would without that row.
    """
    if rows.dtype == dtype:
        return function(rows)
    cast, same = _try_cast(rows, dtype)
    fits = same.all(axis=tuple(range(1, rows.ndim)))
    if fits.all():
        return function(cast)
    wide = function(narrowed_if_exact(rows[~fits], np.dtype(np.float64)))
    if not fits.any():
        return wide
    narrow = function(cast[fits])
    result = np.empty((len(rows), *wide.shape[1:]), np.result_type(narrow, wide))
    result[fits], result[~fits] = narrow, wide
    return result


def fit(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Returns `values` in `dtype` if that is exact, and otherwise in a wider dtype that is."""
    if (cast := narrowed(values, dtype)) is not None:
        return cast
    wider = np.promote_types(values.dtype, dtype)
    return values if wider.kind == "f" and has_big_integers(values) else values.astype(wider)


def stack(
    rows: Sequence[Value] | np.ndarray, shape: tuple[int, ...], dtype: np.dtype, path: str
) -> np.ndarray:
    """Stacks rows of one `shape`, in `dtype` if that is exact. Any other row raises BadValue."""
    try:
        values = np.asarray(rows)
    except (ValueError, TypeError, RuntimeError):
        values = np.empty(0, object)
    if values.shape[1:] == shape and values.dtype.kind in "biuf":
        if values.dtype == dtype or isinstance(rows, np.ndarray):
            return fit(values, dtype)
        if dtype.kind == "f" and (cast := narrowed(values, dtype)) is not None:
            return cast
    # Row by row, so that the dtype does not depend on which rows came together.
    arrays = [as_array(value, shape, row, path) for row, value in enumerate(rows)]
    if len({array.dtype for array in arrays}) == 1:
        return fit(np.array(arrays), dtype)
    return np.array([fit(array, dtype) for array in arrays]).reshape(len(rows), *shape)


def as_array(value: object, shape: tuple[int, ...], row: int, path: str) -> np.ndarray:
    """Returns one value as an array of real numbers with this shape, or raises BadValue."""
    try:
        array = np.asarray(value)
        if array.dtype == object:
            array = np.array(array.tolist())
    except (ValueError, TypeError, RuntimeError):
        array = np.empty(0, object)
    if array.dtype.kind not in "biuf":
        raise BadValue(row, path, f"is {show(value)}, not real numbers of shape {shape}")
    if array.shape != shape:
        raise BadValue(row, path, f"has shape {array.shape}, where {shape} is expected")
    return array


def show(value: object) -> str:
    """Returns a value's `repr` on one line, cut short for a message."""
    text = " ".join(repr(value).split())
    return text if len(text) <= 60 else f"a {type(value).__name__}, {text[:57]}..."
