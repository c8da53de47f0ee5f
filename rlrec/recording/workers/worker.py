"""A worker process: it records the units of episodes that its parent sends, until told to stop."""

import contextlib
import ctypes
import os
import pickle
import signal
import sys
import threading
import time
import traceback
import warnings
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, NoReturn

import gymnasium

from rlrec.base.errors import RlrecError, WarnOnce, describe_error
from rlrec.datasets.journal.segment import Segment
from rlrec.options.run import CollectOptions
from rlrec.recording.recipe import identity
from rlrec.recording.scalar.buffer import ScalarBuffer
from rlrec.recording.scalar.loop import ScalarLoop
from rlrec.recording.schedule import Assignment, Failure
from rlrec.recording.setup import RunSetup

MESSAGE_BYTES = 1 << 22
_PR_SET_PDEATHSIG = 1


class Job(NamedTuple):
    """All that a worker needs to know before its first unit."""

    options: CollectOptions
    identity: dict[str, Any]
    """Of the recipe as the parent built it. The worker's own must be the same."""
    registered: list[Any]
    """The environment's spec, in case it was the parent's program that registered it."""
    scratch: str


class _Stop(BaseException):
    pass


class _Outbox:
    def __init__(self, connection: Connection) -> None:
        self._connection, self._lock = connection, threading.RLock()

    def send(self, *message: Any) -> None:
        with self._lock:
            self._connection.send(message)

    def send_segment(self, segment: Segment) -> None:
        with self._lock, segment.payload as payload:
            self.send("segment", segment.header, payload.tell())
            payload.seek(0)
            while content := payload.read(MESSAGE_BYTES):
                self._connection.send_bytes(content)


class _Unit:
    """The queue of one unit. The parent learns of finished episodes from their segments."""

    done = False

    def __init__(self, assignments: list[Assignment], timeout: float | None, out: _Outbox) -> None:
        self._assignments, self._timeout, self._out = iter(assignments), timeout, out

    def take(self) -> Assignment | None:
        assignment = next(self._assignments, None)
        if assignment and self._timeout:
            # The kernel ends the process, which works even if a simulator hangs holding the GIL.
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.setitimer(signal.ITIMER_REAL, self._timeout)
        return assignment

    def finished(self, number: int, steps: int, unfinished: bool) -> None:
        if self._timeout:
            signal.setitimer(signal.ITIMER_REAL, 0)

    def failed(self, failure: Failure) -> None:
        self.finished(failure.episode, failure.step, False)
        self._out.send("failure", failure._replace(cause=_portable(failure.cause)))


def _portable(error: BaseException | None) -> RlrecError:
    """The traceback as text, for --debug."""
    return RlrecError("In a worker:\n" + "".join(traceback.format_exception(error)))


def _serve(connection: Connection, out: _Outbox) -> None:
    job: Job = pickle.loads(connection.recv_bytes())
    for spec in job.registered:
        gymnasium.registry.setdefault(spec.id, spec)
    notify = WarnOnce(lambda topic, message: out.send("notice", topic, message))
    with warnings.catch_warnings(action="ignore"):  # the parent has built it too, and has warned
        setup = RunSetup(job.options, notify)
    warnings.showwarning = lambda message, *_, **__: notify(str(message), str(message))
    encoder, segmenter = (
        setup.encoder(job.options.strict),
        setup.segmenter(job.scratch, out.send_segment),
    )
    with setup, ScalarBuffer(encoder, segmenter) as buffer:
        from_files = all(isinstance(each, str | os.PathLike) for each in job.options.policy)
        if from_files and identity(setup.sources())["policy"] != job.identity["policy"]:
            raise RlrecError("A worker found other policy files than its parent. Were they edited?")
        loop = ScalarLoop(setup, buffer, 1 if job.options.episode_timeout else job.options.num_envs)
        out.send("ready", loop.size)
        while True:
            if assignments := connection.recv():
                loop.run(_Unit(assignments, job.options.episode_timeout, out))
                buffer.flush()
                loop.check_reset()
            else:  # the run is done
                loop.probe.check_constructor()
            out.send("idle")


def _die_with(parent: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)

    def watch() -> NoReturn:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def main(descriptor: int, parent: int) -> None:
    def stop(number: int, frame: object) -> NoReturn:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        raise _Stop

    _die_with(parent)
    signal.signal(signal.SIGTERM, stop)
    connection = Connection(descriptor)
    out = _Outbox(connection)
    with contextlib.suppress(_Stop, EOFError, ConnectionError):
        try:
            _serve(connection, out)
        except (RlrecError, OSError) as error:
            out.send("error", error, _portable(error))
        except EOFError:
            pass
        except Exception as error:
            problem = RlrecError(f"A worker raised {describe_error(error)}.")
            out.send("error", problem, _portable(error))
