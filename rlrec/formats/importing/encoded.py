"""Rows that another tool stored as small files, such as PNG images, and that are decoded late."""

import array
import contextlib
import io
import itertools
import tempfile
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from rlrec.base.optional import require
from rlrec.base.threads import in_threads

PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_PNG_BIT_DEPTH = 24
"""Where a PNG has its bits a channel, which its colour type follows."""
_PNG_GREY, _PNG_GREY_AND_ALPHA = 0, 4


class EncodedRows:
    """They wait in a scratch file, as they are. The first tells the shape of all."""

    def __init__(
        self, scratch: str, stack: contextlib.ExitStack, decode: Callable[[bytes], np.ndarray]
    ) -> None:
        self._file = stack.enter_context(tempfile.TemporaryFile(dir=scratch))  # noqa: SIM115
        self._decode, self._offsets = decode, array.array("q", [0])
        self._first = np.zeros(())

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self._offsets) - 1, *self._first.shape)

    @property
    def dtype(self) -> np.dtype:
        return self._first.dtype

    def add(self, rows: Iterable[Any]) -> None:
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


def _opened(content: bytes | memoryview) -> Any:
    pillow = require("PIL.Image", "Importing images", "pillow")
    return pillow.open(io.BytesIO(content), formats=["PNG", "JPEG", "TIFF"])


def image_size(content: bytes | memoryview) -> tuple[int, int] | None:
    """Returns the width and the height from an image's header, or None if it is no image."""
    try:
        return _opened(content).size
    except (OSError, SyntaxError):
        return None


def decode_image(content: bytes) -> np.ndarray:
    """Returns an image as (height, width, channels), with all the bits that its file has."""
    image = _opened(content)
    if not (content.startswith(PNG_SIGNATURE) and content[_PNG_BIT_DEPTH] == 16):
        return np.atleast_3d(np.asarray(image.convert("RGB") if image.mode == "P" else image))
    colour_type = content[_PNG_BIT_DEPTH + 1]
    if colour_type == _PNG_GREY:
        return np.atleast_3d(np.asarray(image, np.uint16))
    if colour_type == _PNG_GREY_AND_ALPHA:  # its four bytes a pixel are laid out as RGBA's are
        return _unpacked(content, "RGBA").view(">u2").astype(np.uint16)
    # Pillow keeps one byte of each colour, so it reads the file once for each byte.
    high, low = (_unpacked(content, f"{image.mode};16{order}") for order in "BL")
    return high.astype(np.uint16) << 8 | low


def _unpacked(content: bytes, raw_mode: str) -> np.ndarray:
    """Returns a PNG's pixels as Pillow unpacks them if it is told that they have this layout."""
    image = _opened(content)
    (tile,) = image.tile
    image.tile = [getattr(tile, "_make", tuple)((*tile[:3], raw_mode))]
    return np.array(image)
