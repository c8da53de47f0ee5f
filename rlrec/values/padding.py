"""Filling arrays up with zeros, or with empty text."""

import numpy as np
from numpy.typing import ArrayLike

from rlrec.base.checks import whole_number


def pad_to_length(array: ArrayLike, length: int, axis: int = 0) -> np.ndarray:
    """Returns a copy of an array with zeros added at the end of one axis.

    Args:
        array: The array to pad. Text is padded with empty text.
        length: The length to pad to. An array that is longer comes back whole.
        axis: The axis to pad. One that the array lacks is an `IndexError`.
    """
    array = np.asanyarray(array)
    if not -array.ndim <= axis < array.ndim:
        raise IndexError(f"An array of shape {array.shape} has no axis {axis}.")
    shape = list(array.shape)
    shape[axis] = max(0, whole_number(length, "length", 0) - shape[axis])
    join = np.ma.concatenate if np.ma.isMaskedArray(array) else np.concatenate
    return join([array, _zeros(tuple(shape), array.dtype)], axis)


def as_rows(packed: np.ndarray, valids: np.ndarray, length: int) -> np.ndarray:
    """Splits `packed` into sequences whose lengths are `valids`, and pads each to `length`."""
    rows = _zeros((len(valids), length, *packed.shape[1:]), packed.dtype)
    rows[np.arange(length) < valids[:, None]] = packed
    return rows


def _zeros(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    return np.full(shape, "", object) if dtype.kind == "O" else np.zeros(shape, dtype)
