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
from rlrec.recording.plan import MakePlan
from rlrec.recording.recipe import identity
from rlrec.recording.scalar.recorder import ScalarRecorder
from rlrec.recording.schedule import Assignment, EpisodeQueue, Failure

MESSAGE_BYTES = 1 << 22
_PR_SET_PDEATHSIG = 1


class Job(NamedTuple):
    """All that a worker needs to know before its first unit."""

    options: CollectOptions
    make_plan: MakePlan
    identity: dict[str, Any]
    """Of the recipe as the parent built it. The worker's own must be the same."""
    registered: list[Any]
    """The environments' specs, in case it was the parent's program that registered them."""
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

    def __init__(self, assignments: list[Assignment], out: _Outbox) -> None:
        self._assignments, self._out = iter(assignments), out
        self._rejected: list[int] = []

    def take(self) -> Assignment | None:
        self.report_rejected()
        return next(self._assignments, None)

    def finished(self, number: int, steps: int, unfinished: bool) -> None:
        pass

    def rejected(self, number: int) -> None:
        self._rejected.append(number)

    def report_rejected(self) -> None:
        if self._rejected:
            self._out.send("rejected", self._rejected)
            self._rejected = []

    def failed(self, failure: Failure) -> None:
        self._out.send("failure", failure._replace(cause=_portable(failure.cause)))


class _Timed:
    """Has the kernel end the process, which works even if a simulator hangs holding the GIL."""

    done = False

    def __init__(self, seconds: float, inner: EpisodeQueue) -> None:
        self._seconds, self._inner = seconds, inner

    def take(self) -> Assignment | None:
        if assignment := self._inner.take():
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.setitimer(signal.ITIMER_REAL, self._seconds)
        return assignment

    def finished(self, number: int, steps: int, unfinished: bool) -> None:
        signal.setitimer(signal.ITIMER_REAL, 0)
        self._inner.finished(number, steps, unfinished)

    def failed(self, failure: Failure) -> None:
        signal.setitimer(signal.ITIMER_REAL, 0)
        self._inner.failed(failure)


def _portable(error: BaseException | None) -> RlrecError:
    """The traceback as text, for --debug."""
    return RlrecError("In a worker:\n" + "".join(traceback.format_exception(error)))


def _serve(connection: Connection, out: _Outbox) -> None:
    job: Job = pickle.loads(connection.recv_bytes())
    for spec in job.registered:
        gymnasium.registry.setdefault(spec.id, spec)
    notify = WarnOnce(lambda topic, message: out.send("notice", topic, message))
    with warnings.catch_warnings(action="ignore"):  # the parent has built it too, and has warned
        plan = job.make_plan(job.options, notify)
    warnings.showwarning = lambda message, *_, **__: notify(str(message), str(message))
    seconds = job.options.episode_timeout
    with plan, ScalarRecorder(plan, job.scratch, out.send_segment) as recorder:
        specs = [spec for setup in plan.setups for spec in setup.recipe.policy]
        from_files = all(isinstance(each, str | os.PathLike) for each in specs)
        if from_files and identity(plan.sources())["policy"] != job.identity["policy"]:
            raise RlrecError("A worker found other policy files than its parent. Were they edited?")
        out.send("ready", recorder.loop.size)
        while True:
            if assignments := connection.recv():
                unit = _Unit(assignments, out)
                recorder.record(unit, lambda queue: _Timed(seconds, queue) if seconds else queue)
                unit.report_rejected()
                recorder.loop.check_reset()
            else:  # the run is done
                recorder.loop.check_constructor()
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
