"""Rows that another tool stored as small files, such as JPEG or PNG images, and their decoding."""

import contextlib
import io
import itertools
import tempfile
from array import array as packed_array
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

import numpy as np

from rlrec.base.errors import RlrecError, describe_error
from rlrec.base.optional import require
from rlrec.base.threads import in_threads
from rlrec.formats.importing.file import ArrayFile, key_flag
from rlrec.formats.importing.rows import Rows

if TYPE_CHECKING:
    from PIL import Image


PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_PNG_BIT_DEPTH = 24
"""The offset of a PNG's bits per channel. Its colour type is the byte after."""
_PNG_GREY, _PNG_GREY_AND_ALPHA = 0, 4

_JPEG_SIGNATURE = b"\xff\xd8\xff"
_SMALLEST_FILE, _SAMPLED_ROWS = 60, 8


class EncodedRows:
    """An array whose rows wait encoded in a scratch file, and are decoded when they are read."""

    def __init__(
        self, scratch: str, stack: contextlib.ExitStack, decode: Callable[[bytes], np.ndarray]
    ) -> None:
        self._file = stack.enter_context(tempfile.TemporaryFile(dir=scratch))  # noqa: SIM115
        self._decode, self._offsets = decode, packed_array("q", [0])
        self._first = np.zeros(())

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self._offsets) - 1, *self._first.shape)

    @property
    def dtype(self) -> np.dtype:
        return self._first.dtype

    def add(self, rows: Iterable[bytes | memoryview]) -> None:
        for row in rows:
            if len(self._offsets) == 1:
                self._first = self._decode(bytes(row))
            self._offsets.append(self._offsets[-1] + self._file.write(row))

    def __getitem__(self, rows: slice) -> np.ndarray:
        start, stop, _ = rows.indices(self.shape[0])
        self._file.seek(self._offsets[start])
        spans = itertools.pairwise(self._offsets[start : stop + 1])
        decoded = in_threads(self._decode, (self._file.read(end - begin) for begin, end in spans))
        return np.stack(list(decoded)) if stop > start else self._first[None][:0]


def _open_image(content: bytes | memoryview) -> "Image.Image":
    pillow = require("PIL.Image", "Importing images", "pillow")
    return pillow.open(io.BytesIO(content), formats=["PNG", "JPEG", "TIFF"])


def image_size(content: bytes | memoryview) -> tuple[int, int] | None:
    """Returns the width and the height from an image's header, or None if it is no image."""
    try:
        width, height = _open_image(content).size
    except (OSError, SyntaxError):
        return None
    return width, height


def decode_image(content: bytes) -> np.ndarray:
    """Returns an image as (height, width, channels), with all the bits that its file has."""
    image = _open_image(content)
    if not (content.startswith(PNG_SIGNATURE) and content[_PNG_BIT_DEPTH] == 16):
        return np.atleast_3d(np.asarray(image.convert("RGB") if image.mode == "P" else image))
    colour_type = content[_PNG_BIT_DEPTH + 1]
    if colour_type == _PNG_GREY:
        return np.atleast_3d(np.asarray(image, np.uint16))
    if colour_type == _PNG_GREY_AND_ALPHA:  # such a pixel has four bytes, like an RGBA one
        return _unpacked(content, "RGBA").view(">u2").astype(np.uint16)
    # Pillow keeps one byte of each colour, so it reads the file once for each byte.
    high, low = (_unpacked(content, f"{image.mode};16{order}") for order in "BL")
    return np.asarray(high.astype(np.uint16) << 8 | low)


def _unpacked(content: bytes, raw_mode: str) -> np.ndarray:
    """Returns a PNG's pixels as Pillow unpacks them if it is told that they have this layout."""
    image = _open_image(content)
    (tile,) = image.tile
    image.tile = [getattr(tile, "_make", tuple)((*tile[:3], raw_mode))]
    return np.array(image)


def is_image_file(row: object) -> bool:
    """Returns whether a row is the bytes of a JPEG or PNG file, perhaps padded with zeros."""
    if not isinstance(row, np.ndarray | bytes | memoryview | np.void):
        return False
    if isinstance(row, np.ndarray) and (
        row.dtype != np.uint8 or row.size != max(row.shape, default=0)
    ):
        return False
    content = bytes(row)
    # Three bytes could also begin a row of pixels, so a JPEG must have its scan too.
    is_jpeg = content.startswith(_JPEG_SIGNATURE) and b"\xff\xda\x00" in content
    return is_jpeg or content.startswith(PNG_SIGNATURE)


def decode_images(file: ArrayFile) -> None:
    """Replaces each array of image files with their frames, or marks it as unread if it cannot."""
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
    """A row is not a whole image, or differs in size from the first row."""


class _Frames:
    """An array of image files, read as the frames that they hold."""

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

    def _decode(self, numbered: tuple[int, bytes | np.ndarray]) -> np.ndarray:
        """Decodes a `(row number, file)` pair, and raises unless it matches the first frame."""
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
