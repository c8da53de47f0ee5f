"""The files of a journal.

A journal is a folder of numbered parts, which appear by rename and never change. A part holds the
payloads of some segments, then their headers as lines of JSON, then the size and checksum of
those lines. Small parts are merged into a new one and deleted, so a segment can move.
"""

import json
import re
import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypedDict, cast

from rlrec.base.errors import DamagedError
from rlrec.base.types import Json
from rlrec.datasets.manifest import SkippedEpisode
from rlrec.stores.codecs import crc32
from rlrec.stores.place import Place


class Frame(TypedDict):
    """Where one block of columns lies in the bytes of a segment (a group of episodes)."""

    rows: int
    start: int
    size: int
    crc: int
    columns: dict[str, list[Json]]
    """For each column: its `ColumnType`, offset and size, and whether it is compressed."""


class Header(TypedDict, total=False):
    """The description of a segment of episodes, or else only a `failure` or `searched`."""

    numbers: list[int]
    lengths: list[int]
    unfinished: list[int]
    frames: list[Frame]
    """The frames of step columns, and last one frame of episode columns."""
    failure: SkippedEpisode
    searched: list[list[int]]
    """For each series of a search, its counts of attempts and of kept episodes."""
    start: int
    id: str


_TRAILER = struct.Struct("<QI")


def parts_in(folder: Place) -> list[Place]:
    """Returns the numbered files in which a run's journal keeps its episodes."""
    return [folder / name for name in folder.names() if re.fullmatch(r"\d{9}\.part", name)]


def part_number(part: Place) -> int:
    return int(part.path[-14:-5])


def numbered_part(folder: Place, number: int) -> Place:
    return folder / f"{number:09d}.part"


def header_line(header: Header) -> bytes:
    return json.dumps(header, separators=(",", ":")).encode()


def footer_of(lines: Sequence[bytes]) -> bytes:
    """Returns the end of a journal file: its header lines, then their size and checksum."""
    footer = b"\n".join(lines)
    return footer + _TRAILER.pack(len(footer), crc32(footer))


def read_footer(part: Place) -> tuple[int, list[bytes]]:
    """Returns the size of a journal file's episode data, and the header lines that follow it."""
    end = part.size() - _TRAILER.size
    if end < 0:  # on S3, a missing object has the size 0
        raise damaged_part(part) if part.exists() else FileNotFoundError(str(part))
    size, crc = _TRAILER.unpack(part.read(end, _TRAILER.size))
    if not 0 < size <= end or crc32(footer := part.read(end - size, size)) != crc:
        raise damaged_part(part)
    return end - size, footer.split(b"\n")


def segment_id(part: Place, header: Header) -> str:
    """Returns the id of a group of episodes: the file and offset where it was first saved.

    The id stays the same when that file is merged into another.
    """
    return header.get("id") or f"{part_number(part)}:{header['start']}"


def damaged_part(part: Place) -> DamagedError:
    return DamagedError(
        f"{part} is damaged. Delete that file, and --resume will record its episodes again."
    )


class _Location(NamedTuple):
    part: Place
    payload_start: int
    header_start: int
    header_size: int


class JournalReader:
    """Reads the episodes that a run has saved in its journal, even while the run goes on.

    The journal is a folder of numbered files (parts). A part holds segments, each the header and
    the bytes (payload) of a group of episodes. The reader follows a segment by its id when a
    running job merges it into another part.
    """

    def __init__(self, folder: Place) -> None:
        self._folder = folder
        self._locations: dict[str, _Location] = {}

    def headers(self, after: int = 0) -> Iterator[tuple[str, Header]]:
        """Yields the id and header of each segment in the parts above `after`, oldest first."""
        for part in parts_in(self._folder):
            if (number := part_number(part)) <= after:
                continue
            try:
                offset, lines = read_footer(part)
            except FileNotFoundError:  # merged since the listing, into a part of a higher number
                yield from self.headers(after=number)
                return
            for line in lines:
                header = json.loads(line)
                segment = segment_id(part, header)
                self._locations[segment] = _Location(part, header["start"], offset, len(line))
                offset += len(line) + 1
                yield segment, header

    def header(self, segment: str) -> Header:
        return cast(Header, json.loads(self._read(segment, None)))

    def payload(self, segment: str, offset: int, size: int, crc: int) -> bytes:
        """Returns some bytes of a segment's payload, which must have the checksum `crc`."""
        content = self._read(segment, (offset, size))
        if crc32(content) != crc:
            raise damaged_part(self._locations[segment].part)
        return content

    def uncache(self, segment: str, size: int) -> None:
        """Lets the system drop the first `size` bytes of a payload from its cache."""
        location = self._locations[segment]
        location.part.uncache(location.payload_start, size)

    def _read(self, segment: str, in_payload: tuple[int, int] | None) -> bytes:
        """Reads the (offset, size) `in_payload` of a segment, or its header if that is None."""
        part, payload_start, *header_span = self._locations[segment]
        span = (payload_start + in_payload[0], in_payload[1]) if in_payload else header_span
        try:
            return part.read(*span)
        except FileNotFoundError as error:
            found = {each for each, _ in self.headers(after=part_number(part))}
            if segment not in found:
                raise DamagedError(
                    f"{part} is gone. If its run has just finished, open the dataset again."
                ) from error
        return self._read(segment, in_payload)
