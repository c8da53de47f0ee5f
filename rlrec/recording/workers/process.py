"""The parent's end of a worker process."""

import os
import uuid
from collections.abc import Iterator

import cloudpickle

from rlrec.base.processes import Child
from rlrec.base.windows import IS_WINDOWS
from rlrec.datasets.journal.segment import Segment, payload_buffer
from rlrec.recording.workers.pool import Event
from rlrec.recording.workers.worker import STOP, Job


class WorkerProcess(Child):
    def __init__(self, job: Job, folder: str | None = None, path: list[str] | None = None) -> None:
        self._job, self._timeout_log = job, f"{job.scratch}/timeout-{uuid.uuid4().hex}"
        self._pickled_job = cloudpickle.dumps((job, self._timeout_log))
        super().__init__("rlrec.recording.workers.worker:serve", folder, path)

    def events(self) -> Iterator[Event]:
        yield from self.messages(self._pickled_job)
        if os.path.exists(self._timeout_log) and os.path.getsize(self._timeout_log):
            yield "died", f"it ran past the timeout of {self._job.options.episode_timeout:g} s"
        else:
            yield "died", f"its worker was ended {self.how_it_ended()}"

    def _completed(self, message: Event) -> Event:
        if message[0] != "segment":
            return message
        (_, header, size), payload = message, payload_buffer(self._job.scratch)
        while payload.tell() < size:
            payload.write(self.receive())
        return "segment", Segment(header, payload)

    def stop(self) -> None:
        if IS_WINDOWS:  # which has no signal that a process can catch
            self.assign(STOP)
        else:
            self.process.terminate()
