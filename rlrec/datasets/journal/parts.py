"""The journal: where a run commits its episodes until the dataset is assembled.

It is a folder of parts that appear by rename and never change. A part holds the payloads of
some segments, then their headers as lines of JSON, then the size and checksum of those lines.
"""

import contextlib
import io
import json
import os
import re
import shutil
import struct
import threading
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any, Self

from rlrec.base.errors import RlrecError
from rlrec.base.ticker import Ticker
from rlrec.datasets.journal.segment import Segment, damaged_part, read_part, reward_shape
from rlrec.stores.place import Place

COMMIT_SECONDS = 1.5
_TRAILER = struct.Struct("<QI")


class Journal:
    """Takes segments from any thread, and commits them within `COMMIT_SECONDS`."""

    def __init__(self, folder: Place, scratch: str) -> None:
        self.before_first_commit: Callable[[], None] | None = None
        self.reward_shape: tuple[int, ...] | None = None
        self._folder, self._scratch = folder, scratch
        self._count = max((int(part.path[-14:-5]) for part in parts_in(folder)), default=0)
        self._lock = threading.RLock()
        self._file: IO[bytes] | None = None
        self._headers: list[tuple[int, str]] = []
        self._ticker = Ticker(COMMIT_SECONDS, self.commit)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def append(self, segment: Segment) -> None:
        self._ticker.check()
        with self._lock, segment.payload:
            self._check_rewards(segment)
            if self._file is None:
                self._file = open(f"{self._scratch}/part-{self._count}", "wb")  # noqa: SIM115
            start = self._file.tell()
            segment.payload.seek(0)
            shutil.copyfileobj(segment.payload, self._file, 1 << 20)
            self._file.flush()
            # Last, so that a segment cut short by a signal or a full disk is never listed.
            header = json.dumps(segment.header | {"start": start}, separators=(",", ":"))
            self._headers.append((self._file.tell(), header))

    def _check_rewards(self, segment: Segment) -> None:
        """No space declares their shape, and segments that disagree could not be read together."""
        if "frames" in segment.header:
            shape = reward_shape(segment.header)
            if self.reward_shape not in (None, shape):
                raise RlrecError(
                    f"Episode {segment.header['numbers'][0]} has rewards of shape {shape}, and "
                    f"others {self.reward_shape}. A dataset holds rewards of one shape."
                )
            self.reward_shape = shape

    def skip(self, failure: dict[str, Any]) -> None:
        """Note that an episode raised, and is left out for good."""
        self.append(Segment({"failure": failure}, io.BytesIO()))

    def commit(self) -> None:
        with self._lock:
            file, headers = self._file, self._headers
            if file is None or not headers:
                return
            self._file, self._headers = None, []
            self._count += 1
            part = self._folder / f"{self._count:09d}.part"
        with contextlib.suppress(OSError):  # what it still holds is of an unlisted segment
            file.close()
        footer = "\n".join(header for _, header in headers).encode()
        os.truncate(file.name, headers[-1][0])
        with open(file.name, "ab") as ending:
            ending.write(footer + _TRAILER.pack(len(footer), zlib.crc32(footer)))
        if self.before_first_commit:
            self.before_first_commit()
            self.before_first_commit = None
        part.receive(file.name)

    def close(self) -> None:
        self._ticker.stop()
        self.commit()
        self._ticker.check()


def parts_in(folder: Place) -> list[Place]:
    return [folder / name for name in folder.names() if re.fullmatch(r"\d{9}\.part", name)]


def read_headers(folder: Place) -> Iterator[tuple[Place, tuple[int, int], dict[str, Any]]]:
    """Each committed segment's part, its header's offset and size there, and the header."""
    for part in parts_in(folder):
        end = part.size() - _TRAILER.size
        if end < 0:
            raise damaged_part(part)
        size, crc = _TRAILER.unpack(read_part(part, end, _TRAILER.size))
        if not 0 < size <= end or zlib.crc32(footer := read_part(part, end - size, size)) != crc:
            raise damaged_part(part)
        offset = end - size
        for line in footer.split(b"\n"):
            yield part, (offset, len(line)), json.loads(line)
            offset += len(line) + 1
