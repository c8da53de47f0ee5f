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


def decode_image(content: bytes) -> np.ndarray:
    """As (height, width, channels)."""
    pillow = require("PIL.Image", "Importing images", "pillow")
    image = pillow.open(io.BytesIO(content), formats=["PNG", "JPEG", "TIFF"])
    return np.atleast_3d(np.asarray(image.convert("RGB") if image.mode == "P" else image))
