"""Reading the rows of a segment."""

import bisect
from collections.abc import Sequence
from typing import Any

import numpy as np

from rlrec.datasets.journal.parts import Frame, Header, JournalReader
from rlrec.datasets.journal.segment import Segment, schema_of_header
from rlrec.datasets.table import Table
from rlrec.datasets.view import View
from rlrec.stores import codecs
from rlrec.values.columns import (
    JSON,
    REWARDS,
    Block,
    Column,
    ColumnType,
    Schema,
    is_episode_path,
    rewards_column,
    spread,
    text_array,
)
from rlrec.values.schema import concatenate, conform, paths_feeding

_UNCACHE_FROM_BYTES = 1 << 18


class _Uncommitted:
    """Stands in for a `JournalReader`, to read encoded episodes that are not saved yet."""

    def __init__(self, segment: Segment) -> None:
        self._segment = segment

    def header(self, segment: str) -> Header:
        return self._segment.header

    def payload(self, segment: str, offset: int, size: int, crc: int) -> bytes:
        self._segment.payload.seek(offset)
        return self._segment.payload.read(size)

    def uncache(self, segment: str, size: int) -> None:
        pass


def view_of(segment: Segment) -> View:
    """Returns a view that reads a segment, an encoded group of episodes, before it is saved."""
    table = SegmentTable(_Uncommitted(segment), "", schema_of_header(segment.header))
    return View.over(table, np.array(segment.header["lengths"]))


class SegmentTable(Table):
    """Reads the rows of one segment, which is an encoded group of episodes in a run's journal.

    A segment is a run of frames, each a block of columns, and the last frame has the episode
    columns. The table holds at most one frame in memory.
    """

    def __init__(self, journal: JournalReader | _Uncommitted, segment: str, schema: Schema) -> None:
        self._journal, self._segment, self.schema = journal, segment, schema
        self.release()

    def release(self) -> None:
        self._frames: list[Frame] = []
        self._first_rows: list[int] = []
        self._held: tuple[int, memoryview, Block] = (-1, memoryview(b""), {})
        """The frame last read: its index, its bytes, and the columns decoded from them."""
        self.partly_read_bytes = 0

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_frames": [], "_held": (-1, b"", {})}

    def read(self, paths: Sequence[str], start: int, stop: int) -> Block:
        return concatenate(self.pieces(paths, start, stop), copy=True)

    def pieces(self, paths: Sequence[str], start: int, stop: int) -> list[Block]:
        """Returns rows `start` to `stop` of some columns, as one block for each frame."""
        if not self._frames:
            self._frames = self._journal.header(self._segment)["frames"]
            self._first_rows = np.cumsum([0] + [frame["rows"] for frame in self._frames]).tolist()
        if not paths:
            return [{}]
        firsts = self._first_rows
        if is_episode_path(paths[0]):  # the last frame
            start, stop = start + firsts[-2], stop + firsts[-2]
        schema, blocks = {path: self.schema[path] for path in paths}, []
        for index in range(bisect.bisect(firsts, start) - 1, bisect.bisect_left(firsts, stop)):
            low, high = max(start, firsts[index]), min(stop, firsts[index + 1])
            own = paths_feeding(self._frames[index]["columns"], paths)
            block = {
                path: _rows_of_compact(
                    self._column(index, path), low - firsts[index], high - firsts[index]
                )
                for path in own
            }
            if 4 * _bytes_in(block) < self._held_bytes():  # or a few rows would keep a frame alive
                block = {p: each._replace(values=each.values.copy()) for p, each in block.items()}
            if REWARDS in block:
                block[REWARDS] = rewards_column(block[REWARDS].values, block[REWARDS].mask)
            blocks.append(conform(block, high - low, schema))
        self.partly_read_bytes = 0 if stop in firsts[-2:] else self._held_bytes()
        return blocks

    def _held_bytes(self) -> int:
        _, content, decoded = self._held
        return len(content) + _bytes_in(decoded)

    def _column(self, index: int, path: str) -> Column:
        """Returns a frame's column in compact form, in which only the present rows have values."""
        frame = self._frames[index]
        if self._held[0] != index:
            content = self._journal.payload(
                self._segment, frame["start"], frame["size"], frame["crc"]
            )
            self._held = index, memoryview(content), {}
            has_steps = index < len(self._frames) - 1  # the episode columns are read once more
            if self.is_on_last_pass and has_steps and len(content) >= _UNCACHE_FROM_BYTES:
                # From the payload's start, since a cached block can span two frames.
                self._journal.uncache(self._segment, frame["start"] + frame["size"])
        _, held, decoded = self._held
        if path not in decoded:
            (dtype, shape, masked, *_), offset, size, compressed = frame["columns"][path]
            stored: codecs.Bytes = held[offset : offset + size]
            stored = codecs.unzstd(stored) if compressed else stored
            mask = np.frombuffer(held, bool, frame["rows"], offset + size) if masked else None
            if ColumnType(dtype).is_text:
                values = text_array(bytes(stored).decode().split("\0")[:-1])
            else:
                count = frame["rows"] if mask is None else np.count_nonzero(mask)
                values = np.frombuffer(stored, dtype).reshape(count, *shape)
            decoded[path] = Column(values, mask, dtype == JSON)
        return decoded[path]


def _bytes_in(block: Block) -> int:
    return sum(column.values.nbytes for column in block.values())


def _rows_of_compact(compact: Column, start: int, stop: int) -> Column:
    """Returns rows of a column that stores only its present values, with absent rows blank."""
    values, mask, is_json = compact
    if mask is None:
        return Column(values[start:stop], None, is_json)
    first, last = np.count_nonzero(mask[:start]), np.count_nonzero(mask[:stop])
    return spread(Column(values[first:last], None, is_json), mask[start:stop].copy())
