"""Resizing by area, in whole numbers where it can, so that every machine gets the same pixels."""

import functools
import math

import numpy as np

from rlrec.base.literals import Size

_BLOCK_VALUES = 2**18  # rows are resized a few at a time, to stay in the processor's cache


def resize(images: np.ndarray, size: Size, height_axis: int) -> np.ndarray:
    """Resizes a batch of images, so that each new pixel is the mean of the area that it covers."""
    shape = list(images.shape)
    shape[height_axis : height_axis + 2] = size.height, size.width
    resized = np.empty(shape, images.dtype)
    largest = max(math.prod(shape[1:]), math.prod(images.shape[1:]))
    rows = max(1, _BLOCK_VALUES // largest)
    for start in range(0, len(images), rows):
        block = slice(start, start + rows)
        resized[block] = _resize_block(images[block], size, height_axis)
    return resized


def _resize_block(images: np.ndarray, size: Size, height_axis: int) -> np.ndarray:
    """Resizes some images by area, one axis at a time. For uint8 the sums are exact integers."""
    lengths = {height_axis: size.height, height_axis + 1: size.width}
    exact = images.dtype == np.uint8
    sums, total = images, 1
    # Exact sums allow any order, and the outer axis in memory is the fast one to start with.
    # In Pygame's frames that can be the width.
    outer_first = sorted(lengths, key=lambda axis: -abs(images.strides[axis]))
    for axis in outer_first if exact else lengths:
        sources, weights = _overlaps(images.shape[axis], lengths[axis])
        total *= int(weights[:, 0].sum())
        dtype = np.min_scalar_type(256 * total) if exact else np.dtype(np.float64)
        sums = _weighted_sums(sums, axis, sources, weights.astype(dtype))
    if exact:
        return np.asarray((sums + total // 2) // total)
    return np.asarray(sums / total if images.dtype.kind == "f" else np.floor(sums / total + 0.5))


def _weighted_sums(
    images: np.ndarray, axis: int, sources: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Resizes along one axis: each new line is the sum of its `sources` times their `weights`."""
    lines = np.ascontiguousarray(np.moveaxis(images, axis, 0))
    flat = lines.reshape(len(lines), -1)
    sums = np.zeros((sources.shape[1], flat.shape[1]), weights.dtype)
    for source, weight in zip(sources, weights):
        taken = flat[source]
        if taken.dtype.kind == "f":
            taken[weight == 0] = 0  # or an infinite depth would give NaN
        sums += taken * weight[:, None]
    return np.moveaxis(sums.reshape(-1, *lines.shape[1:]), 0, axis)


@functools.lru_cache(maxsize=64)
def _overlaps(old: int, new: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the indices and weights of the old pixels that each new pixel covers on one axis.

    Both arrays have a column for each new pixel.
    """
    common = math.gcd(old, new)
    new_span, old_span = old // common, new // common
    starts = np.arange(new) * new_span
    sources = starts // old_span + np.arange(math.ceil(old / new) + 1)[:, None]
    ends = np.minimum((sources + 1) * old_span, starts + new_span)
    weights = np.maximum(ends - np.maximum(sources * old_span, starts), 0)
    used = weights.any(axis=1)
    return np.minimum(sources, old - 1)[used], weights[used]
