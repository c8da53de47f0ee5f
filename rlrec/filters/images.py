"""Filters for images: resize, grey, flip and channels first."""

import numpy as np
from gymnasium.spaces import Box

from rlrec.base.errors import UsageError
from rlrec.base.literals import Size
from rlrec.base.tree import KeyPath
from rlrec.filters.batch_filter import LeafFilter, check_size
from rlrec.filters.resample import resize
from rlrec.values.numbers import map_by_dtype
from rlrec.values.spaces import leaves_by_keys
from rlrec.values.types import Space

# The weights of Gymnasium's GrayscaleObservation, so that the filter and the wrapper agree.
_RED, _GREEN, _BLUE = np.array([0.2125, 0.7154, 0.0721])
_FLIPPED_AXES = {"vertical": (0,), "horizontal": (1,), "both": (0, 1)}
_SMALLEST_SIDE = 5
"""The shortest side of an image that is not uint8. Smaller arrays are such things as poses."""


def _has_channels_last(shape: tuple[int, ...]) -> bool:
    return len(shape) >= 3 and shape[-1] in (1, 3, 4)


def _height_axis(space: Box) -> int:
    return len(space.shape) - (3 if _has_channels_last(space.shape) else 2)


def _looks_like_image(box: Box) -> bool:
    sides = box.shape[_height_axis(box) :][:2]
    return box.dtype == np.uint8 or (len(box.shape) > 2 and min(sides) >= _SMALLEST_SIDE)


def _box_like(space: Box, shape: tuple[int, ...]) -> Box:
    """Returns a Box of this shape, with the dtype and the outermost bounds of `space`."""
    check_size(shape)
    low, high = np.full(shape, space.low.min()), np.full(shape, space.high.max())
    return Box(low, high, dtype=space.dtype.type)


class ImageFilter(LeafFilter):
    """A filter for images. Without a `key`, it maps the arrays that look like images."""

    needs = "an image"

    def candidates(self, space: Space) -> dict[KeyPath, Space]:
        """Returns the Boxes that `key` names or, without a key, those that look like images."""
        boxes = {
            path: leaf
            for path, leaf in super().candidates(space).items()
            if isinstance(leaf, Box) and len(leaf.shape) >= 2 and leaf.low.size
        }
        if self.key is not None or () in boxes:
            return dict(boxes)
        # Beside rendered frames, an array that only looks like an image is the policy's state.
        if ("pixels",) in boxes:
            return {("pixels",): boxes["pixels",]}
        return {path: box for path, box in boxes.items() if _looks_like_image(box)}


class Resize(ImageFilter):
    """Resizes images to `size`, by averaging areas."""

    def __init__(self, size: Size, *, key: str | None = None) -> None:
        super().__init__(key=key)
        self.size = size

    def map_space(self, space: Box) -> Space:
        axis = _height_axis(space)
        before, after = space.shape[:axis], space.shape[axis + 2 :]
        return _box_like(space, (*before, self.size.height, self.size.width, *after))

    def map_leaf(self, path: KeyPath, leaf: np.ndarray) -> np.ndarray:
        space = self.chosen[path]
        axis = 1 + _height_axis(space)
        return map_by_dtype(lambda images: resize(images, self.size, axis), leaf, space.dtype)


class Flip(ImageFilter):
    """Mirrors images vertically, horizontally or both ways."""

    def __init__(self, direction: str = "vertical", *, key: str | None = None) -> None:
        super().__init__(key=key)
        if direction not in _FLIPPED_AXES:
            raise UsageError("Write it as flip, flip:horizontal or flip:both.")
        self.direction = direction

    def candidates(self, space: Space) -> dict[KeyPath, Space]:
        """Adds the depth maps to the images, so that their pixels still match after the flip."""
        depths = {
            path: leaf
            for path, leaf in leaves_by_keys(space)
            if any("depth" in str(key) for key in path) and len(leaf.shape or ()) >= 2
        }
        return super().candidates(space) | (depths if self.key is None else {})

    def map_space(self, space: Box) -> Space:
        low, high = self._turned(space, np.stack([space.low, space.high]))
        return Box(low, high, dtype=space.dtype.type)

    def map_leaf(self, path: KeyPath, leaf: np.ndarray) -> np.ndarray:
        return self._turned(self.chosen[path], leaf)

    def _turned(self, space: Box, images: np.ndarray) -> np.ndarray:
        axes = [1 + _height_axis(space) + axis for axis in _FLIPPED_AXES[self.direction]]
        return np.flip(images, tuple(axes)).copy()


class Grey(ImageFilter):
    """Turns colour images into greyscale, with Gymnasium's weights."""

    needs = "an image with three colour channels"

    def __init__(self, *, keep_axis: bool = False, key: str | None = None) -> None:
        super().__init__(key=key)
        self.keep_axis = keep_axis

    def accepts(self, space: Box) -> bool:
        return len(space.shape) >= 3 and space.shape[self._channel_axis(space)] == 3

    def map_space(self, space: Box) -> Space:
        shape = list(space.shape)
        axis = len(shape) + self._channel_axis(space)
        shape[axis : axis + 1] = [1] if self.keep_axis else []
        return _box_like(space, tuple(shape))

    def map_leaf(self, path: KeyPath, leaf: np.ndarray) -> np.ndarray:
        space = self.chosen[path]
        axis = self._channel_axis(space)
        grey = map_by_dtype(lambda images: self._mix(images, axis), leaf, space.dtype)
        return np.expand_dims(grey, axis) if self.keep_axis else grey

    @staticmethod
    def _mix(images: np.ndarray, axis: int) -> np.ndarray:
        reds, greens, blues = np.moveaxis(images, axis, 0)
        grey = np.empty(reds.shape, images.dtype)
        # Row by row, since a whole batch in float64 is eight times as large.
        for row, (red, green, blue) in enumerate(zip(reds, greens, blues)):
            wide: np.ndarray = np.multiply(red, _RED, dtype=np.float64)
            wide += np.multiply(green, _GREEN, dtype=np.float64)
            wide += np.multiply(blue, _BLUE, dtype=np.float64)
            grey[row] = wide
        return grey

    @staticmethod
    def _channel_axis(space: Box) -> int:
        return -1 if _has_channels_last(space.shape) else -3


class ChannelsFirst(ImageFilter):
    """Moves an image's channel axis before its height, or adds one to a greyscale image."""

    needs = "an image whose channels are not first already"

    def accepts(self, space: Box) -> bool:
        return len(space.shape) == 2 or _has_channels_last(space.shape)

    def map_space(self, space: Box) -> Space:
        low, high = self._move(np.stack([space.low, space.high]))
        return Box(low, high, dtype=space.dtype.type)

    def map_leaf(self, path: KeyPath, leaf: np.ndarray) -> np.ndarray:
        return self._move(leaf)

    @staticmethod
    def _move(images: np.ndarray) -> np.ndarray:
        moved = images[:, None] if images.ndim == 3 else np.moveaxis(images, -1, -3)
        return np.ascontiguousarray(moved)
