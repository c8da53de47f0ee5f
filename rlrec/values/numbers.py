"""Numbers in the dtype of their space, wherever that changes none of them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rlrec.values.columns import has_big_integers


class BadValue(Exception):
    """A row that cannot be stored. Whoever knows the episode and step makes it a message."""

    def __init__(self, row: int, path: str, problem: str) -> None:
        super().__init__(f"{path} {problem}")
        self.row, self.path = row, path


def narrowed(values: np.ndarray, dtype: np.dtype) -> np.ndarray | None:
    """`values` in `dtype`, or None if that would change one of them."""
    if values.dtype == dtype:
        return values
    if values.dtype.kind == "c":
        return None
    with np.errstate(all="ignore"):
        cast = values.astype(dtype)
        # Compared both ways, since a comparison of mixed dtypes rounds and a round trip wraps.
        same = (cast == values) & (cast.astype(values.dtype) == values)
    if values.dtype.kind == dtype.kind == "f":
        same |= np.isnan(values)
    return cast if same.all() else None


def fit(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """`values` in `dtype`, or else in one that holds both."""
    if (cast := narrowed(values, dtype)) is not None:
        return cast
    wider = np.promote_types(values.dtype, dtype)
    return values if wider.kind == "f" and has_big_integers(values) else values.astype(wider)


def stack(rows: Sequence[Any], shape: tuple[int, ...], dtype: np.dtype, path: str) -> np.ndarray:
    """Rows of one `shape` as an array, in `dtype` if it holds them."""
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


def as_array(value: Any, shape: tuple[int, ...], row: int, path: str) -> np.ndarray:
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


def show(value: Any) -> str:
    text = " ".join(repr(value).split())
    return text if len(text) <= 60 else f"a {type(value).__name__}, {text[:57]}..."
