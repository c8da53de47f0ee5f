"""Committing segments to a journal."""

import contextlib
import json
import os
import threading
from collections.abc import Callable
from typing import IO

from rlrec.base.threads import Ticker
from rlrec.datasets.journal import parts
from rlrec.datasets.journal.segment import COPY_BYTES, Segment
from rlrec.stores.place import Place

COMMIT_SECONDS = 1.5
# Small parts are merged once there are MERGE_PARTS of them, or MERGE_BYTES in all.
SMALL_PART_BYTES, MERGE_PARTS, MERGE_BYTES = 1 << 24, 32, 1 << 26


class Journal:
    """Saves a run's episodes as they come, so that they survive a kill.

    It takes segments, which are encoded groups of episodes, from any thread. Within
    `COMMIT_SECONDS` it commits them to a part: a numbered file in the folder that never changes.

    Two locks guard its state. `_appending` owns the open file and its headers. `_committing` owns
    the folder, and is held until a part is in place. Appending never waits for the folder.
    """

    def __init__(
        self, folder: Place, scratch: str, before_first_commit: Callable[[], None] | None = None
    ) -> None:
        self._folder, self._scratch = folder, scratch

        self._appending = threading.Lock()
        self._file: IO[bytes] | None = None
        self._headers: list[bytes] = []
        self._files_opened = self._listed_bytes = 0

        self._committing = threading.Lock()
        self._before_first_commit = before_first_commit
        self._last_number = max(map(parts.part_number, parts.parts_in(folder)), default=0)
        self._small_parts: dict[Place, int] = {}
        """The size of each small part since the last large one."""
        self._ticker = Ticker(COMMIT_SECONDS, self.commit)

    def append(self, segment: Segment) -> None:
        self._ticker.check()
        with self._appending, segment.payload:
            if self._file is None:
                self._files_opened += 1
                self._file = open(f"{self._scratch}/part-{self._files_opened}", "wb")  # noqa: SIM115
            start = self._file.tell()
            segment.write_payload(self._file)
            self._file.flush()
            # The header is listed last, so that a segment cut short by a signal or a full disk
            # never is.
            self._listed_bytes = self._file.tell()
            self._headers.append(parts.header_line(segment.header | {"start": start}))

    def commit(self) -> None:
        """Returns once all that was appended before the call is in the folder."""
        with self._committing:
            with self._appending:
                file, headers, size = self._file, self._headers, self._listed_bytes
                if file is None or not headers:
                    return
                self._file, self._headers = None, []
            # whatever is still unwritten belongs to an unlisted segment
            with contextlib.suppress(OSError):
                file.close()
            os.truncate(file.name, size)
            if self._before_first_commit:
                self._before_first_commit()
                self._before_first_commit = None
            self._add_part(file.name, headers)
            sizes = self._small_parts.values()
            if len(sizes) >= MERGE_PARTS or sum(sizes) >= MERGE_BYTES:
                self._merge_small_parts()

    def _add_part(self, payloads: str, headers: list[bytes]) -> None:
        """Adds the headers to a file of payloads, and moves it into the folder as the next part."""
        with open(payloads, "ab") as file:
            file.write(parts.footer_of(headers))
            size = file.tell()
        self._last_number += 1
        part = parts.numbered_part(self._folder, self._last_number)
        part.receive(payloads)
        self._small_parts = self._small_parts | {part: size} if size < SMALL_PART_BYTES else {}

    def _merge_small_parts(self) -> None:
        """Merges the small parts into one. They are the latest, so segments keep their order."""
        small = [part for part in self._small_parts if part.exists()]
        self._small_parts, headers = {}, []
        with open(f"{self._scratch}/merged-part", "wb") as file:
            for part in small:
                size, lines = parts.read_footer(part)
                for header in map(json.loads, lines):
                    moved = {
                        "id": parts.segment_id(part, header),
                        "start": file.tell() + header["start"],
                    }
                    headers.append(parts.header_line(header | moved))
                for start in range(0, size, COPY_BYTES):
                    file.write(part.read(start, min(COPY_BYTES, size - start)))
        if headers:
            self._add_part(file.name, headers)
        for part in small:
            part.remove()

    def close(self) -> None:
        self._ticker.stop()
        self.commit()
        self._ticker.check()
