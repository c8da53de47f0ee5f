"""Compression of chunks. By default every codec carries a checksum. Each releases the GIL."""

from typing import TypeAlias

import numpy as np
from isal import isal_zlib

ZLIB_HEADER, GZIP_HEADER = 15, 31
GZIP_LEVEL = 2  # ISA-L's level 2 compresses as well as zlib's 3, ten times as fast.
ZSTD_LEVEL = 3
_SAMPLE_BYTES = 1 << 14
crc32 = isal_zlib.crc32
Bytes: TypeAlias = bytes | memoryview | np.ndarray
"""Raw bytes. An array of them is flat and of uint8, as `as_bytes` returns it."""


def as_bytes(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def shuffle(array: np.ndarray) -> np.ndarray:
    """Returns the first bytes of all items, then the second bytes, and so on, as HDF5 does."""
    return as_bytes(as_bytes(array).reshape(-1, array.itemsize).T)


def unshuffle(content: bytes, item_bytes: int) -> np.ndarray:
    planes = np.frombuffer(content, np.uint8).reshape(item_bytes, -1)
    return np.stack(list(planes), axis=1).reshape(-1)  # four times as fast as a transposed copy


def deflate(content: Bytes, header: int) -> bytes:
    return isal_zlib.compress(content, GZIP_LEVEL, header)


def inflate(content: bytes, size: int, header: int = ZLIB_HEADER) -> bytes:
    """Decompresses deflated data whose expected length is `size`."""
    return isal_zlib.decompress(content, header, size)


def deflate_array(array: np.ndarray) -> bytes:
    return deflate(as_bytes(array), ZLIB_HEADER)


def zstd(content: Bytes, level: int = ZSTD_LEVEL, checksum: bool = True) -> bytes:
    from numcodecs import Zstd

    return bytes(Zstd(level, checksum=checksum).encode(content))


def halves(content: Bytes) -> bool:
    """Returns whether zstd would at least halve the size of the bytes, judging by a sample."""
    sample = memoryview(content)[len(content) // 2 :][:_SAMPLE_BYTES]
    return 2 * len(zstd(sample, level=1)) < len(sample)


def unzstd(content: Bytes) -> bytes:
    from numcodecs import Zstd

    return bytes(Zstd().decode(content))


def with_fletcher32(content: Bytes) -> bytes:
    from numcodecs import Fletcher32

    return bytes(Fletcher32().encode(content))


def with_crc32c(content: Bytes) -> bytes:
    # numcodecs has a codec for this only if one of several optional packages is there.
    import google_crc32c

    content = bytes(content)
    checksum: int = google_crc32c.value(content)
    return content + checksum.to_bytes(4, "little")


def without_crc32c(content: bytes) -> bytes:
    if with_crc32c(content[:-4]) != content:
        raise ValueError("its CRC-32C is wrong")
    return content[:-4]
