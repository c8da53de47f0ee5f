"""Segments: finished episodes in a compact form of their own, on their way into a dataset.

A segment needs no knowledge of the episodes before it, so any process can make one. Its payload
is a run of frames, each a block of columns, and its JSON header says where they lie.
"""

import bisect
import json
import tempfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from rlrec.base.errors import DamagedError
from rlrec.datasets.checksums import content_of
from rlrec.datasets.table import Table
from rlrec.stores import codecs
from rlrec.stores.place import Place
from rlrec.values.columns import (
    JSON,
    LENGTHS,
    REWARDS,
    UNFINISHED,
    Block,
    Column,
    ColumnType,
    Schema,
    is_episode_path,
    spread,
    text_array,
)
from rlrec.values.schema import concatenate, conform, merge_schemas, paths_feeding

# Only text and wide rows, such as images, are compressed, and only from this size.
_COMPRESS_FROM_BYTES = 1 << 18
_SPOOL_FROM_BYTES = 1 << 22


@dataclass
class Segment:
    header: dict[str, Any]
    payload: IO[bytes]


def spool(scratch: str | None) -> IO[bytes]:
    """A buffer that moves to disk once it is large."""
    return tempfile.SpooledTemporaryFile(_SPOOL_FROM_BYTES, dir=scratch)


class SegmentBuilder:
    def __init__(self, scratch: str | None) -> None:
        self._payload = spool(scratch)
        self._frames: list[dict[str, Any]] = []

    def add_steps(self, block: Block) -> None:
        self._frames.append(self._write_frame(block))

    def finish(self, numbers: Sequence[int], episodes: Block) -> Segment:
        """`numbers` are the places of these episodes in their run."""
        header = {
            "numbers": list(numbers),
            "lengths": episodes[LENGTHS].values.tolist(),
            "unfinished": np.flatnonzero(episodes[UNFINISHED].values).tolist(),
            "frames": [*self._frames, self._write_frame(episodes)],
        }
        return Segment(header, self._payload)

    def discard(self) -> None:
        self._payload.close()

    def _write_frame(self, block: Block) -> dict[str, Any]:
        start, crc, columns = self._payload.tell(), 0, {}
        for path, column in block.items():
            # Only present rows are kept, so a rare large info costs little.
            values = column.values if column.mask is None else column.values[column.mask]
            content = content_of(values)
            compressed = len(content) >= _COMPRESS_FROM_BYTES and (
                values.dtype.kind == "O" or values[0].nbytes >= 1024
            )
            pieces = [codecs.zstd(content, level=1) if compressed else content]
            if column.mask is not None:
                pieces.append(content_of(column.mask))
            columns[path] = [
                column.type(),
                self._payload.tell() - start,
                len(pieces[0]),
                compressed,
            ]
            for piece in pieces:
                self._payload.write(piece)
                crc = zlib.crc32(piece, crc)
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


class SegmentTable(Table):
    """A segment inside a committed part. It holds next to nothing until it is read."""

    def __init__(self, part: Place, header_at: tuple[int, int], schema: Schema) -> None:
        self._part, self._header_at, self.schema = part, header_at, schema
        self.release()

    def release(self) -> None:
        self._header: dict[str, Any] = {}
        self._first_rows: list[int] = []
        self._held: tuple[int, memoryview, Block] = (-1, memoryview(b""), {})

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_header": {}, "_held": (-1, b"", {})}

    def read(self, paths: Sequence[str], start: int, stop: int) -> Block:
        if not self._header:
            self._header = json.loads(read_part(self._part, *self._header_at))
            self._first_rows = np.cumsum([0] + [f["rows"] for f in self._header["frames"]]).tolist()
        if not paths:
            return {}
        firsts = self._first_rows
        if is_episode_path(paths[0]):  # the last frame
            start, stop = start + firsts[-2], stop + firsts[-2]
        schema, blocks = {path: self.schema[path] for path in paths}, []
        for index in range(bisect.bisect(firsts, start) - 1, bisect.bisect_left(firsts, stop)):
            low, high = max(start, firsts[index]), min(stop, firsts[index + 1])
            own = paths_feeding(self._header["frames"][index]["columns"], paths)
            block = {
                path: _rows_of_compact(
                    self._column(index, path), low - firsts[index], high - firsts[index]
                )
                for path in own
            }
            blocks.append(conform(block, high - low, schema))
        if len(blocks) > 1:
            return concatenate(blocks)
        return {path: each._replace(values=each.values.copy()) for path, each in blocks[0].items()}

    def _column(self, index: int, path: str) -> Column:
        """A frame's column, in which only the present rows have values."""
        frame = self._header["frames"][index]
        if self._held[0] != index:
            content = read_part(self._part, self._header["start"] + frame["start"], frame["size"])
            if zlib.crc32(content) != frame["crc"]:
                raise damaged_part(self._part)
            self._held = index, memoryview(content), {}
        _, held, decoded = self._held
        if path not in decoded:
            (dtype, shape, masked, *_), offset, size, compressed = frame["columns"][path]
            stored: Any = held[offset : offset + size]
            stored = codecs.unzstd(stored) if compressed else stored
            mask = np.frombuffer(held, bool, frame["rows"], offset + size) if masked else None
            if ColumnType(dtype).is_text:
                values = text_array(bytes(stored).decode().split("\0")[:-1])
            else:
                count = frame["rows"] if mask is None else np.count_nonzero(mask)
                values = np.frombuffer(stored, dtype).reshape(count, *shape)
            decoded[path] = Column(values, mask, dtype == JSON)
        return decoded[path]


def _rows_of_compact(compact: Column, start: int, stop: int) -> Column:
    values, mask, is_json = compact
    if mask is None:
        return Column(values[start:stop], None, is_json)
    first, last = np.count_nonzero(mask[:start]), np.count_nonzero(mask[:stop])
    return spread(Column(values[first:last], None, is_json), mask[start:stop].copy())


def read_part(part: Place, offset: int, size: int) -> bytes:
    try:
        return part.read(offset, size)
    except FileNotFoundError as error:
        raise DamagedError(
            f"{part} is gone. If its run has just finished, open the dataset again."
        ) from error


def damaged_part(part: Place) -> DamagedError:
    return DamagedError(
        f"{part} is damaged. Delete that file, and --resume will record its episodes again."
    )
