"""The parent's end of a worker process."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any, Protocol

import cloudpickle

from rlrec.base.cpus import ONE_THREAD_EACH
from rlrec.datasets.journal.segment import Segment, payload_buffer
from rlrec.recording.schedule import Assignment
from rlrec.recording.workers.worker import Job

Event = tuple[Any, ...]
"""A kind, and what goes with it. The last is always ("died", how), where None blames no episode."""

# A fresh interpreter, as with spawn, but one that does not run the caller's main module again.
_START = (
    "import json, signal, sys; signal.signal(signal.SIGINT, signal.SIG_IGN); "
    "sys.path[:] = json.loads(sys.argv[1]); from rlrec.recording.workers.worker import main; "
    "main(*map(int, sys.argv[2:]))"
)


class Worker(Protocol):
    def events(self) -> Iterator[Event]: ...
    def assign(self, unit: list[Assignment]) -> None: ...
    def stop(self) -> None:
        """Ask it to send what it has finished, and to end."""

    def kill(self) -> None: ...


class WorkerProcess:
    def __init__(self, job: Job, folder: str | None = None, path: list[str] | None = None) -> None:
        self._job, self._pickled_job = job, cloudpickle.dumps(job)
        ours, theirs = socket.socketpair()
        with theirs:
            arguments = json.dumps(path or list(map(str, sys.path))), theirs.fileno(), os.getpid()
            self._process = subprocess.Popen(
                [sys.executable, "-c", _START, *map(str, arguments)],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                cwd=folder,
                env=ONE_THREAD_EACH | os.environ,
            )
        self._connection = Connection(ours.detach())

    def events(self) -> Iterator[Event]:
        with self._connection, contextlib.suppress(EOFError, ConnectionError, _Ended):
            self._connection.send_bytes(self._pickled_job)
            while True:
                event = cloudpickle.loads(self._receive())
                yield ("segment", self._segment(*event[1:])) if event[0] == "segment" else event
        self.kill()
        yield "died", self._cause_of_death(self._process.wait())

    def _receive(self) -> bytes:
        # A child of the environment's may hold the socket open after the worker has died.
        while not self._connection.poll(0.5):
            if self._process.poll() is not None and not self._connection.poll():
                raise _Ended
        try:
            return self._connection.recv_bytes()
        except OSError as error:  # it died in the middle of a message
            raise _Ended from error

    def _segment(self, header: dict[str, Any], size: int) -> Segment:
        payload = payload_buffer(self._job.scratch)
        while payload.tell() < size:
            payload.write(self._receive())
        return Segment(header, payload)

    def _cause_of_death(self, status: int) -> str:
        if status == -signal.SIGALRM:
            return f"it ran past the timeout of {self._job.options.episode_timeout:g} s"
        how = f"by {signal.Signals(-status).name}" if status < 0 else f"with status {status}"
        return f"its worker was ended {how}"

    def assign(self, unit: list[Assignment]) -> None:
        with contextlib.suppress(OSError):  # its death is on its way as an event
            self._connection.send(unit)

    def stop(self) -> None:
        self._process.terminate()

    def kill(self) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):  # so that its own status is not lost
            self._process.wait(0.05)
        self._process.kill()


class _Ended(Exception):
    pass
