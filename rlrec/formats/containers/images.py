"""Arrays that hold a JPEG or PNG file in each row, as frames."""

from typing import Any

import numpy as np

from rlrec.base.errors import RlrecError, describe_error
from rlrec.base.threads import in_threads
from rlrec.formats.importing.encoded import PNG_SIGNATURE, decode_image
from rlrec.formats.importing.file import ArrayFile, key_flag
from rlrec.formats.importing.rows import Rows

_JPEG_SIGNATURE = b"\xff\xd8\xff"
_SMALLEST_FILE, _SAMPLED_ROWS = 60, 8


def is_image_file(row: Any) -> bool:
    """Whether a row is the bytes of an image, with or without zeros after them."""
    if isinstance(row, np.ndarray):
        is_bytes = row.dtype == np.uint8 and row.size == max(row.shape, default=0)
    else:
        is_bytes = isinstance(row, bytes | memoryview | np.void)
    content = bytes(row) if is_bytes else b""
    # Three bytes could also begin a row of pixels, so a JPEG must have its scan too.
    is_jpeg = content.startswith(_JPEG_SIGNATURE) and b"\xff\xda\x00" in content
    return is_jpeg or content.startswith(PNG_SIGNATURE)


def decode_images(file: ArrayFile) -> None:
    """Put frames in the place of each array of images. One that cannot be decoded is unread."""
    for name, array in list(file.arrays.items()):
        dtype, shape = array.rows.dtype, array.shape
        is_padded = dtype == np.uint8 and len(shape) == 2 and shape[1] >= _SMALLEST_FILE
        may_be_images = is_padded or (dtype.kind in "OSV" and len(shape) == 1)
        # A camera's first frames can be empty.
        if may_be_images and any(map(is_image_file, array.rows[:_SAMPLED_ROWS])):
            try:
                frames = _Frames(array.rows, name, file.layout.has_opencv_images)
                file.arrays[name] = array._replace(rows=frames)
            except _UndecodableError as error:
                del file.arrays[name]
                file.unread[name] = f"has images that cannot be decoded ({error.__cause__})"


class _UndecodableError(RlrecError):
    """A row is no whole image, or is not of the first one's size."""


class _Frames:
    def __init__(self, files: Rows, name: str, swaps_colours: bool) -> None:
        self._files, self._name, self._swaps_colours = files, name, swaps_colours
        self.shape: tuple[int, ...] = ()
        first = self._decode((0, files[:1][0]))
        self.shape, self.dtype = (files.shape[0], *first.shape), first.dtype

    def __getitem__(self, rows: slice) -> np.ndarray:
        start, stop, _ = rows.indices(self.shape[0])
        frames = np.empty((stop - start, *self.shape[1:]), self.dtype)
        for at, frame in enumerate(in_threads(self._decode, enumerate(self._files[rows], start))):
            frames[at] = frame
        return frames

    def _decode(self, numbered: tuple[int, Any]) -> np.ndarray:
        row, content = numbered
        try:
            frame = decode_image(bytes(content))
            if self.shape and (frame.shape, frame.dtype) != (self.shape[1:], self.dtype):
                raise ValueError(f"it has the shape {frame.shape}, and the first {self.shape[1:]}")
        except (OSError, ValueError, SyntaxError) as error:
            raise _UndecodableError(
                f"Row {row:,} of {self._name} is not an image like the others "
                f"({describe_error(error)}). To import the rest, add {key_flag(self._name, '')}"
            ) from error
        return frame[..., ::-1] if self._swaps_colours else frame
