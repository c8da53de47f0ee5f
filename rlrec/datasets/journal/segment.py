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
from rlrec.datasets.journal.parts import Frame, Header
from rlrec.stores import codecs
from rlrec.stores.codecs import Bytes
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
"""The size of a frame. It is small, since a reader holds one for each segment it has begun."""
# Only text and wide rows, such as images, are compressed, and only from this size.
_COMPRESS_FROM_BYTES = 1 << 18
_ON_DISK_FROM_BYTES = 1 << 22
COPY_BYTES = 1 << 19


class _LentPayload(io.BytesIO):
    """A file in memory that keeps the buffers written to it, and copies them only on a `seek`."""

    def __init__(self) -> None:
        super().__init__()
        self.pieces: list[Bytes] = []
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
    """A group of whole episodes, encoded: a JSON header, and a file of the columns' bytes."""

    header: Header
    payload: IO[bytes]

    def write_payload(self, file: IO[bytes]) -> None:
        if isinstance(self.payload, _LentPayload) and self.payload.pieces:
            file.writelines(self.payload.pieces)
        else:
            self.payload.seek(0)
            shutil.copyfileobj(self.payload, file, COPY_BYTES)


def payload_buffer(scratch: str | None) -> "tempfile.SpooledTemporaryFile[bytes]":
    """Returns a file in memory for encoded episodes, which moves to disk once it is large."""
    return tempfile.SpooledTemporaryFile(_ON_DISK_FROM_BYTES, dir=scratch)


class SegmentBuilder:
    """Encodes a group of whole episodes as a `Segment`: first their steps, then their own columns.

    The bytes (payload) are a run of frames, each a block of columns of bounded size.
    """

    def __init__(self, scratch: str | None, is_whole: bool = False) -> None:
        """With `is_whole`, steps are not copied, and must stay unchanged until they are stored."""
        self._payload: IO[bytes] = _LentPayload() if is_whole else payload_buffer(scratch)
        self._frames: list[Frame] = []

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
        """Adds the columns of the episodes with these `numbers`, and returns the segment.

        `labels` are further columns. They replace those of `episodes`, but not in the header.
        """
        stored = episodes | (labels or {})
        header: Header = {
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

    def _write_frame(self, block: Block, schema: Schema, rows_in_all: int) -> Frame:
        """Appends a block of columns to the payload, and returns where each column lies.

        Large text and image columns are compressed. Their size is judged from `rows_in_all`, the
        number of rows that this block was cut from.
        """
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


def _frame_schema(frame: Frame) -> Schema:
    """Returns the type of each column in one stored block of columns."""
    return {
        path: ColumnType(dtype, tuple(shape), *flags)
        for path, ((dtype, shape, *flags), *_) in frame["columns"].items()
    }


def reward_shape(header: Header) -> tuple[int, ...]:
    """Returns the shape of one reward in the episodes that a header describes."""
    return _frame_schema(header["frames"][0])[REWARDS].shape


def schema_of_header(header: Header) -> Schema:
    """Returns the column types that hold all the blocks that a header describes."""
    *steps, episodes = map(_frame_schema, header["frames"])
    return merge_schemas(frame | episodes for frame in steps)
