"""Compression of chunks. Every codec here carries a checksum, and releases the GIL."""

import zlib
from typing import Any

import numpy as np

ZLIB_HEADER, GZIP_HEADER = 15, 31
GZIP_LEVEL = 3  # on Atari frames, 4 saves a third of the size and takes three times as long
ZSTD_LEVEL = 3


def as_bytes(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def shuffle(array: np.ndarray) -> np.ndarray:
    """The first bytes of all items, then the second bytes, and so on."""
    return as_bytes(as_bytes(array).reshape(-1, array.itemsize).T)


def deflate(content: Any, header: int, level: int = GZIP_LEVEL) -> bytes:
    return zlib.compress(content, level, header)


def zstd(content: Any, level: int = ZSTD_LEVEL) -> bytes:
    from numcodecs import Zstd

    return Zstd(level, checksum=True).encode(content)


def unzstd(content: bytes) -> bytes:
    from numcodecs import Zstd

    return Zstd().decode(content)


def with_fletcher32(content: Any) -> bytes:
    from numcodecs import Fletcher32

    return bytes(Fletcher32().encode(content))


def with_crc32c(content: Any) -> bytes:
    from numcodecs import CRC32C

    return bytes(CRC32C().encode(content))


def without_crc32c(content: bytes) -> bytes:
    from numcodecs import CRC32C

    return bytes(CRC32C().decode(content))
