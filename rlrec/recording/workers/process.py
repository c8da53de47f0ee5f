"""The parent's end of a worker process."""

import contextlib
import os
import uuid
from collections.abc import Iterator
from typing import Any, Protocol

import cloudpickle

from rlrec.base.processes import Child
from rlrec.base.windows import IS_WINDOWS
from rlrec.datasets.journal.segment import Segment, payload_buffer
from rlrec.recording.workers.worker import STOP, Job

Event = tuple[Any, ...]
"""A kind, and what goes with it. The last is always ("died", how), where None blames no episode."""


class Worker(Protocol):
    def events(self) -> Iterator[Event]: ...
    def assign(self, unit: Any) -> None: ...
    def stop(self) -> None:
        """Ask it to send what it has finished, and to end."""

    def kill(self) -> None: ...


class WorkerProcess(Child):
    def __init__(self, job: Job, folder: str | None = None, path: list[str] | None = None) -> None:
        self._job, self._timeout_log = job, f"{job.scratch}/timeout-{uuid.uuid4().hex}"
        self._pickled_job = cloudpickle.dumps((job, self._timeout_log))
        super().__init__("rlrec.recording.workers.worker:serve", folder, path)

    def events(self) -> Iterator[Event]:
        with self.connection, contextlib.suppress(EOFError, ConnectionError):
            self.connection.send_bytes(self._pickled_job)
            while True:
                event = cloudpickle.loads(self.receive())
                yield ("segment", self._segment(*event[1:])) if event[0] == "segment" else event
        self.kill()
        self.process.wait()
        if os.path.exists(self._timeout_log) and os.path.getsize(self._timeout_log):
            yield "died", f"it ran past the timeout of {self._job.options.episode_timeout:g} s"
        else:
            yield "died", f"its worker was ended {self.how_it_ended()}"

    def _segment(self, header: dict[str, Any], size: int) -> Segment:
        payload = payload_buffer(self._job.scratch)
        while payload.tell() < size:
            payload.write(self.receive())
        return Segment(header, payload)

    def assign(self, unit: Any) -> None:
        with contextlib.suppress(OSError):  # its death is on its way as an event
            self.connection.send(unit)

    def stop(self) -> None:
        if IS_WINDOWS:  # which has no signal that a process can catch
            self.assign(STOP)
        else:
            self.process.terminate()
