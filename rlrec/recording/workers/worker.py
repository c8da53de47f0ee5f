"""Both ends of a worker process, which records the episodes that its parent sends it."""

import contextlib
import faulthandler
import os
import signal
import threading
import uuid
import warnings
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, NoReturn, TextIO

import cloudpickle
import gymnasium
from gymnasium.envs.registration import EnvSpec

from rlrec.base.errors import Notify, WarnOnce
from rlrec.base.processes import Child, portable
from rlrec.base.windows import IS_WINDOWS
from rlrec.datasets.fingerprints import Fingerprint
from rlrec.datasets.journal.segment import Segment, payload_buffer
from rlrec.datasets.manifest import Source
from rlrec.envs.lookup import find_env
from rlrec.options.run import CollectOptions
from rlrec.recording.driver import Driver
from rlrec.recording.plan import MakePlan, RunPlan
from rlrec.recording.schedule import Assignment, EpisodeQueue, Failure, FixedQueue
from rlrec.recording.trials import take_traces
from rlrec.recording.workers.pool import Event

MESSAGE_BYTES = 1 << 22
_TRIAL_TIMEOUTS = 4
"""How many times --episode-timeout the trial episodes may take, of which slow ones are few."""
STOP = "stop"
"""The message that tells a worker to stop, where it cannot be sent a signal."""


class Job(NamedTuple):
    """All that a worker process needs to know before it is sent its first episodes."""

    options: CollectOptions
    make_plan: MakePlan
    sources: list[Source]
    """The manifest's sources, as the parent built them."""
    registered: list[EnvSpec]
    """The environments' specs, in case it was the parent's program that registered them."""
    scratch: str
    serve: Callable[..., NoReturn] | None = None
    """A function to run in place of recording episodes. It gets the job, `receive` and `send`."""

    @classmethod
    def of(cls, plan: RunPlan, options: CollectOptions, make_plan: MakePlan, scratch: str) -> "Job":
        """Returns the job with which workers build the same environments and policies as `plan`."""
        envs = [setup.recipe.env for setup in plan.setups]
        found = [find_env(env) for env in envs if isinstance(env, str) and ":" not in env]
        registered = [each for each in found if not callable(each)]
        return cls(options, make_plan, plan.manifest().sources, registered, scratch)

    def plan(self, options: CollectOptions, notify: Notify) -> RunPlan:
        """Builds the run's environments and policies in a worker, without repeating warnings."""
        with warnings.catch_warnings(action="ignore"):  # the parent built it too, and has warned
            return self.make_plan(options, notify)


class _Stop(BaseException):
    """The parent has told this worker to stop."""


class _Outbox:
    """A worker's thread-safe way to send messages to its parent."""

    def __init__(self, connection: Connection) -> None:
        self._connection, self._lock = connection, threading.RLock()

    def send(self, *message: object) -> None:
        with self._lock:
            self._connection.send(message)

    def send_segment(self, segment: Segment) -> None:
        """Sends encoded episodes: their header and size, and then their bytes in chunks."""
        with self._lock, segment.payload as payload:
            self.send("segment", segment.header, payload.tell())
            payload.seek(0)
            while content := payload.read(MESSAGE_BYTES):
                self._connection.send_bytes(content)


class _ReportingQueue(FixedQueue):
    """A worker's queue of episodes, which tells the parent of those that fail or are rejected.

    The parent learns of the other episodes when it receives their data.
    """

    def __init__(self, assignments: list[Assignment], out: _Outbox) -> None:
        super().__init__(assignments)
        self._out = out
        self._rejected: list[int] = []

    def take(self) -> Assignment | None:
        self.report_rejected()
        return super().take()

    def rejected(self, number: int) -> None:
        self._rejected.append(number)

    def report_rejected(self) -> None:
        if self._rejected:
            self._out.send("rejected", self._rejected)
            self._rejected = []

    def failed(self, failure: Failure) -> None:
        self._out.send("failure", failure._replace(cause=portable(failure.cause)))


class _Timed:
    """A queue that kills the process if an episode outlasts --episode-timeout.

    The time runs from one `take` to the next, so that it covers the filters and conditions too. A
    thread of C does the killing, which works even if a simulator hangs holding the GIL. The
    traceback that it leaves in `log` tells the parent why.
    """

    done = False

    def __init__(self, seconds: float, log: TextIO, inner: EpisodeQueue) -> None:
        self._seconds, self._log, self._inner = seconds, log, inner
        self.finished, self.failed = inner.finished, inner.failed

    def take(self) -> Assignment | None:
        self._restart()
        assignment = self._inner.take()  # this may wait for earlier episodes to be judged
        self._restart()
        return assignment

    def _restart(self) -> None:
        faulthandler.dump_traceback_later(self._seconds, exit=True, file=self._log)


def _work(connection: Connection, out: _Outbox) -> None:
    """Runs a worker: it builds the environments, and records the episodes that it is sent.

    First it sends a fingerprint of some trial episodes, which the parent compares with the run's.
    """

    def receive() -> Any:
        if (message := connection.recv()) == STOP:
            raise _Stop
        return message

    job, timeout_log = receive()
    for spec in job.registered:
        gymnasium.registry.setdefault(spec.id, spec)
    notify = WarnOnce(lambda topic, message: out.send("notice", topic, message))
    warnings.showwarning = lambda message, *_, **__: notify(str(message), str(message))
    if job.serve:
        job.serve(job, receive, out.send)
    plan, seconds = job.plan(job.options, notify), job.options.episode_timeout
    with contextlib.ExitStack() as stack:
        stack.enter_context(plan)
        log = stack.enter_context(open(timeout_log, "w"))
        sources = plan.sources()
        out.send("built")
        if (runs_trial := receive()) and seconds:
            faulthandler.dump_traceback_later(_TRIAL_TIMEOUTS * seconds, exit=True, file=log)
        out.send("fingerprint", Fingerprint(sources, take_traces(plan) if runs_trial else {}))
        faulthandler.cancel_dump_traceback_later()
        plan.first_source = receive()
        plan.report_steps = lambda steps: out.send("under way", steps)
        driver = stack.enter_context(Driver(plan, job.scratch, out.send_segment))
        out.send("ready", plan.episodes_at_once)
        while True:
            if assignments := receive():
                reporting = _ReportingQueue(assignments, out)
                driver.record(
                    reporting, lambda queue: _Timed(seconds, log, queue) if seconds else queue
                )
                faulthandler.cancel_dump_traceback_later()
                reporting.report_rejected()
                driver.loop.warn_if_reset_differs()
            else:  # the run is done
                driver.loop.warn_if_rebuilding_differs()
            out.send("idle")


def serve(connection: Connection) -> None:
    """The entry point of a worker process, which works until SIGTERM or a message stops it."""

    def stop(number: int, frame: object) -> NoReturn:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        raise _Stop

    signal.signal(signal.SIGTERM, stop)
    if hasattr(os, "register_at_fork"):  # for an environment's own processes, which it may end
        os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    with contextlib.suppress(_Stop):
        try:
            _work(connection, _Outbox(connection))
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)


class WorkerProcess(Child):
    """The parent's handle on a local process that records episodes."""

    def __init__(self, job: Job, folder: str | None = None, path: list[str] | None = None) -> None:
        self._job, self._timeout_log = job, f"{job.scratch}/timeout-{uuid.uuid4().hex}"
        self._pickled_job = cloudpickle.dumps((job, self._timeout_log))
        super().__init__(f"{__name__}:serve", folder, path)

    def events(self) -> Iterator[Event]:
        yield from self.messages(self._pickled_job)
        if os.path.exists(self._timeout_log) and os.path.getsize(self._timeout_log):
            yield "died", f"it ran past the timeout of {self._job.options.episode_timeout:g} s"
        else:
            yield "died", f"its worker was ended {self.how_it_ended()}"

    def _completed(self, message: Event) -> Event:
        """Returns a worker's message as an event, after receiving any episode data that follows."""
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
