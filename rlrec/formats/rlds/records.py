"""TFRecord files of `tf.train.Example`s, without TensorFlow.

An example maps each name to a list of bytes, of float32 or of int64, in Protocol Buffers' encoding.
"""

import os
import struct
import tempfile
from collections.abc import Iterable, Iterator
from typing import IO

import google_crc32c
import numpy as np

from rlrec.base.errors import DamagedError
from rlrec.datasets.view import BLOCK_BYTES

BYTES, FLOATS, INTEGERS = 1, 2, 3
"""The field numbers of the three kinds of list in a `tf.train.Feature`."""
MAX_MESSAGE_BYTES = 2**31 - 1
Example = dict[str, memoryview]
"""The encoded `Feature`s of an example, by their names."""
_PIECE_BYTES = 1 << 17
"""How many bytes of whole numbers are decoded at once, which takes thirty times as many."""
_SHIFTS = np.arange(0, 64, 7, dtype=np.uint64)


def _masked_crc(content: bytes, crc_before: int = 0) -> bytes:
    """Returns TFRecord's checksum of `content`, after earlier bytes with the CRC `crc_before`."""
    crc = google_crc32c.extend(crc_before, content)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def _header(field: int, size: int) -> bytes:
    """Returns the Protocol Buffers tag and length that come before a field of `size` bytes."""
    encoded = bytearray([field << 3 | 2])
    while size >= 0x80:
        encoded.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes([*encoded, size])


def _varints(values: np.ndarray) -> bytes:
    """Returns whole numbers as Protocol Buffers' variable-length integers."""
    rests = values.astype(np.int64).reshape(-1, 1).view(np.uint64) >> _SHIFTS
    goes_on = rests >= 0x80
    is_written = np.insert(goes_on[:, :-1], 0, True, axis=1)
    return (rests.astype(np.uint8) & 0x7F | goes_on * np.uint8(0x80))[is_written].tobytes()


class ExampleWriter:
    """Builds one `tf.train.Example`. Its lists grow side by side, so long ones wait on disk."""

    def __init__(self, scratch: str) -> None:
        self._scratch = scratch
        self._lists: dict[str, tuple[int, IO[bytes]]] = {}

    def add_numbers(self, name: str, values: np.ndarray) -> None:
        if values.dtype.kind == "f":
            self._list(name, FLOATS).write(values.astype("<f4").tobytes())
        else:
            self._list(name, INTEGERS).write(_varints(values))

    def add_bytes(self, name: str, values: Iterable[bytes]) -> None:
        file = self._list(name, BYTES)
        for value in values:
            file.write(_header(1, len(value)) + value)

    def _list(self, name: str, kind: int) -> IO[bytes]:
        """Returns the scratch file that collects the encoded values of the feature `name`."""
        if name not in self._lists:
            self._lists[name] = kind, tempfile.SpooledTemporaryFile(BLOCK_BYTES, dir=self._scratch)  # noqa: SIM115
        return self._lists[name][1]

    def write_to(self, shard: IO[bytes]) -> int:
        """Writes the example as a TFRecord record, and returns the example's size."""
        entries = [(_entry_head(name, *each), each[1]) for name, each in self._lists.items()]
        size = sum(len(head) + file.tell() for head, file in entries)
        start = _header(1, size)
        total = len(start) + size
        length, crc = struct.pack("<Q", total), 0
        shard.write(length + _masked_crc(length))
        for head, file in entries:
            piece, start = start + head, b""
            file.seek(0)
            while piece:
                shard.write(piece)
                crc = google_crc32c.extend(crc, piece)
                piece = file.read(BLOCK_BYTES)
        shard.write(_masked_crc(b"", crc))
        return total

    def close(self) -> None:
        for _, file in self._lists.values():
            file.close()


def _entry_head(name: str, kind: int, values: IO[bytes]) -> bytes:
    """Returns the bytes of a feature's map entry that come before its values."""
    size, key = values.tell(), name.encode()
    head = b"" if kind == BYTES else _header(1, size)
    for field in (kind, 2):
        head = _header(field, len(head) + size) + head
    head = _header(1, len(key)) + key + head
    return _header(1, len(head) + size) + head


def read_examples(path: str) -> Iterator[Example]:
    """Yields the examples of a TFRecord file, reading one at a time."""
    with open(path, "rb") as file:
        while head := file.read(12):
            size = int.from_bytes(head[:8], "little")
            if head[8:] != _masked_crc(head[:8]) or size > os.path.getsize(path):
                raise DamagedError(f"{path} is damaged, or no TFRecord file. Copy it again.")
            record = file.read(size)
            if file.read(4) != _masked_crc(record):
                raise DamagedError(f"{path} is cut off, or fails its checksum. Copy it again.")
            entries = (
                dict(_fields(each))
                for _, features in _fields(memoryview(record))
                for _, each in _fields(features)
            )
            yield {str(entry[1], "utf-8"): entry.get(2, memoryview(b"")) for entry in entries}


def _fields(message: memoryview) -> Iterator[tuple[int, memoryview]]:
    """Yields the number and the content of each field of a message."""
    at = 0
    while at < len(message):
        tag, start = _varint(message, at)
        if tag & 7 == 2:
            size, start = _varint(message, start)
            at = start + size
        else:  # one number of a list that is not packed
            at = start + 4 if tag & 7 == 5 else _varint(message, start)[1]
        yield tag >> 3, message[start:at]


def _varint(message: memoryview, at: int) -> tuple[int, int]:
    """Returns the whole number that begins at `at`, and where it ends."""
    value = 0
    for shift, byte in enumerate(message[at : at + 10]):
        value |= (byte & 0x7F) << 7 * shift
        if byte < 0x80:
            return value, at + shift + 1
    raise ValueError("a number is cut off")


def bytes_in(feature: memoryview) -> Iterator[memoryview]:
    """Yields the strings of a `Feature`, or the runs in which its numbers are packed."""
    return (value for _, values in _fields(feature) for _, value in _fields(values))


def count_in(feature: memoryview) -> int:
    """Returns how many strings or numbers a `Feature` holds."""
    if not feature or feature[0] >> 3 == BYTES:
        return sum(1 for _ in bytes_in(feature))
    if feature[0] >> 3 == FLOATS:
        return sum(map(len, bytes_in(feature))) // 4
    return sum(int(np.count_nonzero(piece < 0x80)) for piece in _pieces(feature))


def _pieces(feature: memoryview) -> Iterator[np.ndarray]:
    """Yields the bytes of a `Feature`'s numbers, in pieces of bounded size."""
    waiting = bytearray()
    for run in bytes_in(feature):
        for start in range(0, len(run), _PIECE_BYTES):
            waiting += run[start : start + _PIECE_BYTES]
            if len(waiting) >= _PIECE_BYTES:
                yield np.frombuffer(waiting, np.uint8)
                waiting = bytearray()
    yield np.frombuffer(waiting, np.uint8)


def numbers_in(feature: memoryview) -> Iterator[np.ndarray]:
    """Yields the float32 or int64 numbers of a `Feature`, in pieces of bounded size."""
    rest = np.zeros(0, np.uint8)
    for piece in filter(len, _pieces(feature)):
        if feature[0] >> 3 == FLOATS:
            yield piece.view("<f4")
            continue
        content = np.append(rest, piece)
        stops = np.flatnonzero(content < 0x80) + 1
        content, rest = np.split(content, [stops[-1] if len(stops) else 0])
        if len(stops):
            sizes = np.diff(stops, prepend=0)
            places = np.arange(len(content)) - np.repeat(stops - sizes, sizes)
            parts = (content & 0x7F).astype(np.uint64) << _SHIFTS[places]
            yield np.bitwise_or.reduceat(parts, stops - sizes).view(np.int64)
