"""Segments: finished episodes in a compact form of their own, on their way into a dataset.

A segment needs no knowledge of the episodes before it, so any process can make one. Its payload
is a run of frames, each a block of columns, and its JSON header says where they lie.
"""

import io
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from rlrec.datasets.checksums import content_of
from rlrec.stores import codecs
from rlrec.values.columns import (
    LENGTHS,
    REWARDS,
    UNFINISHED,
    Block,
    ColumnType,
    Schema,
    rows_of,
)
from rlrec.values.schema import merge_schemas, schema_of

FRAME_BYTES = 1 << 20
"""A reader holds a frame of each segment that it is in the middle of, so frames are small."""
# Only text and wide rows, such as images, are compressed, and only from this size.
_COMPRESS_FROM_BYTES = 1 << 18
_ON_DISK_FROM_BYTES = 1 << 22
COPY_BYTES = 1 << 19


class _LentPayload(io.BytesIO):
    """Keeps the very buffers that it is given. Only a `seek`, which precedes a read, joins them."""

    def __init__(self) -> None:
        super().__init__()
        self.pieces: list[Any] = []
        self._size = 0

    def write(self, piece: Any) -> int:
        self.pieces.append(piece)
        self._size += len(piece)
        return len(piece)

    def tell(self) -> int:
        return self._size if self.pieces else super().tell()

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        pieces, self.pieces = self.pieces, []
        super().writelines(pieces)
        return super().seek(offset, whence)

    def close(self) -> None:
        self.pieces = []
        super().close()


@dataclass
class Segment:
    header: dict[str, Any]
    payload: IO[bytes]

    def write_payload(self, file: IO[bytes]) -> None:
        if isinstance(self.payload, _LentPayload) and self.payload.pieces:
            file.writelines(self.payload.pieces)
        else:
            self.payload.seek(0)
            shutil.copyfileobj(self.payload, file, COPY_BYTES)


def payload_buffer(scratch: str | None) -> "tempfile.SpooledTemporaryFile[bytes]":
    """A buffer that moves to disk once it is large."""
    return tempfile.SpooledTemporaryFile(_ON_DISK_FROM_BYTES, dir=scratch)


class SegmentBuilder:
    def __init__(self, scratch: str | None, is_whole: bool = False) -> None:
        """`is_whole` says that all steps come at once, and stay unchanged until it is stored."""
        self._payload: IO[bytes] = _LentPayload() if is_whole else payload_buffer(scratch)
        self._frames: list[dict[str, Any]] = []

    def add_steps(self, block: Block) -> None:
        schema, rows = schema_of(block), len(block[REWARDS].values)
        row_bytes = sum(each.row_bytes for each in schema.values())
        size = max(1, FRAME_BYTES // row_bytes)
        for start in range(0, rows, size):
            frame = rows_of(block, slice(start, start + size))
            self._frames.append(self._write_frame(frame, schema, rows))

    def finish(
        self, numbers: Sequence[int], episodes: Block, labels: Block | None = None
    ) -> Segment:
        """`numbers` are the places of these episodes in their run.

        `labels` are stored in place of those columns, but the header says how the run cut them.
        """
        stored = episodes | (labels or {})
        header = {
            "numbers": list(numbers),
            "lengths": episodes[LENGTHS].values.tolist(),
            "unfinished": np.flatnonzero(episodes[UNFINISHED].values).tolist(),
            "frames": [*self._frames, self._write_frame(stored, schema_of(stored), len(numbers))],
        }
        return Segment(header, self._payload)

    def move_to_disk(self) -> None:
        if isinstance(self._payload, tempfile.SpooledTemporaryFile):
            self._payload.rollover()

    def discard(self) -> None:
        self._payload.close()

    def _write_frame(self, block: Block, schema: Schema, rows_in_all: int) -> dict[str, Any]:
        """`block` is some or all of `rows_in_all` rows, whose size decides on compression."""
        start, crc, columns = self._payload.tell(), 0, {}
        for path, column in block.items():
            # Only present rows are kept, so a rare large info costs little.
            values = column.values if column.mask is None else column.values[column.mask]
            content = content_of(values)
            is_large = len(content) * rows_in_all >= _COMPRESS_FROM_BYTES * len(column.values)
            is_wide = is_large and (values.dtype.kind == "O" or values[0].nbytes >= 1024)
            compressed = is_wide and codecs.halves(content)
            # The frame's CRC covers the compressed bytes, at a fraction of the cost of zstd's own.
            pieces = [codecs.zstd(content, level=1, checksum=False) if compressed else content]
            if column.mask is not None:
                pieces.append(content_of(column.mask))
            columns[path] = [
                schema[path],
                self._payload.tell() - start,
                len(pieces[0]),
                compressed,
            ]
            for piece in pieces:
                self._payload.write(piece)
                crc = codecs.crc32(piece, crc)
        size, rows = self._payload.tell() - start, len(column.values)
        return {"rows": rows, "start": start, "size": size, "crc": crc, "columns": columns}


def _frame_schema(frame: dict[str, Any]) -> Schema:
    return {
        path: ColumnType(dtype, tuple(shape), *flags)
        for path, ((dtype, shape, *flags), *_) in frame["columns"].items()
    }


def reward_shape(header: dict[str, Any]) -> tuple[int, ...]:
    return _frame_schema(header["frames"][0])[REWARDS].shape


def schema_of_header(header: dict[str, Any]) -> Schema:
    *steps, episodes = map(_frame_schema, header["frames"])
    return merge_schemas(frame | episodes for frame in steps)
