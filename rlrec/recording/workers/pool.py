"""Sharing a schedule among workers, in units of a few episodes, and replacing those that die."""

import contextlib
import functools
import itertools
import queue
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from rlrec.base.errors import Notify, RlrecError
from rlrec.envs.lookup import find_env
from rlrec.recording.plan import MakePlan, RunPlan
from rlrec.recording.recipe import identity
from rlrec.recording.schedule import Assignment, Failure, Schedule
from rlrec.recording.search import Search
from rlrec.recording.workers.cluster import ray_workers
from rlrec.recording.workers.process import Event, Worker, WorkerProcess
from rlrec.recording.workers.worker import Job
from rlrec.writing.sink import Sink

UNIT_SECONDS = 0.5
STOP_SECONDS = 2.0
PROBE_SECONDS = 60.0
MAX_FALSE_STARTS = 3


def record_in_workers(
    schedule: Schedule | Search, plan: RunPlan, make_plan: MakePlan, sink: Sink, scratch: str
) -> None:
    options, envs = plan.options, [setup.recipe.env for setup in plan.setups]
    registered = [find_env(env) for env in envs if isinstance(env, str) and ":" not in env]
    bare = replace(options, output=None, meta={})
    job = Job(bare, make_plan, identity(plan.sources()), registered, scratch)
    plan.close()
    local = contextlib.nullcontext((functools.partial(WorkerProcess, job), options.processes))
    with ray_workers(job) if options.ray else local as (start, cores):
        count = options.workers if isinstance(options.workers, int) else cores
        pool = WorkerPool(schedule, sink, start, plan.seed_of, plan.notify)
        pool.run(count if options.has_conditions else max(1, min(count, schedule.unassigned)))


@dataclass(eq=False)
class _WorkerState:
    worker: Worker
    listener: threading.Thread | None = None
    batch_size: int = 0
    """0 until the worker is ready."""
    busy_since: float | None = None
    unit: dict[int, Assignment] = field(default_factory=dict)
    """What it has yet to report."""
    unit_size: int = 1
    has_recorded: bool = False


class WorkerPool:
    """A thread for each worker gives its segments to the sink. All else is the main thread's."""

    def __init__(
        self,
        schedule: Schedule | Search,
        sink: Sink,
        start: Callable[[], Worker],
        seed_of: Callable[[int], int],
        notify: Notify,
    ) -> None:
        self._schedule, self._sink, self._start, self._notify = schedule, sink, start, notify
        self._seed_of = seed_of
        self._workers: list[_WorkerState] = []
        self._events: queue.SimpleQueue[tuple[_WorkerState, Event]] = queue.SimpleQueue()
        self._again: list[Assignment] = []
        self._suspects: set[int] = set()
        """Episodes that were with a worker when it died. Each is done again, alone."""
        self._false_starts = 0

    def run(self, count: int) -> None:
        try:
            for _ in range(count):
                self._add_worker()
            while not self._schedule.done:
                self._handle(*self._events.get())
                for state in self._workers:
                    if state.batch_size and state.busy_since is None:
                        self._assign(state)
            self._await_probes()
        finally:
            self._stop()

    def _add_worker(self) -> None:
        self._workers.append(state := _WorkerState(self._start()))
        state.listener = threading.Thread(target=self._listen, args=(state,), daemon=True)
        state.listener.start()

    def _listen(self, state: _WorkerState) -> None:
        """In a thread, so that segments are committed even while the main one handles a signal."""
        try:
            for event in state.worker.events():
                if event[0] == "segment":
                    self._sink.add(event[1])
                    event = ("recorded", event[1].header)
                self._events.put((state, event))
        except Exception as error:
            self._events.put((state, ("error", error, error.__cause__)))

    def _handle(self, state: _WorkerState, event: Event) -> None:
        match event:
            case ("recorded", header):
                state.has_recorded, unfinished = True, set(header["unfinished"])
                for row, (number, steps) in enumerate(zip(header["numbers"], header["lengths"])):
                    if state.unit.pop(number, None):
                        self._schedule.finished(number, steps, row in unfinished)
            case ("rejected", numbers):
                for number in numbers:
                    del state.unit[number]
                    self._schedule.rejected(number)
            case ("failure", failure):
                del state.unit[failure.episode]
                self._schedule.failed(failure)
            case ("idle",):
                seconds = max(time.monotonic() - (state.busy_since or 0), 1e-4)
                state.unit_size = max(1, int(state.unit_size * min(UNIT_SECONDS / seconds, 8)))
                state.busy_since = None
            case ("ready", batch_size):
                state.batch_size, self._false_starts = batch_size, 0
            case ("notice", topic, message):
                self._notify(topic, message)
            case ("error", error, cause):
                raise error from cause
            case ("died", how):
                self._replace(state, how)

    def _assign(self, state: _WorkerState) -> None:
        if self._again:
            unit = [self._again.pop()]
        else:
            # Units shrink towards the end, so that the workers finish together.
            share = -(-self._schedule.unassigned // len(self._workers))
            size = max(min(state.unit_size, share // 2), min(state.batch_size, share), 1)
            unit = list(itertools.islice(iter(self._schedule.take, None), size))
        if unit:
            state.unit, state.unit_size = {each.number: each for each in unit}, len(unit)
            state.busy_since = time.monotonic()
            state.worker.assign(unit)

    def _replace(self, state: _WorkerState, how: str | None) -> None:
        self._workers.remove(state)
        self._false_starts += not state.batch_size
        if self._false_starts >= MAX_FALSE_STARTS * (len(self._workers) + 1):
            raise RlrecError(f"Workers keep dying as they start: {how or 'their node is lost'}.")
        for number, assignment in reversed(state.unit.items()):
            if how and number in self._suspects:
                seed = self._seed_of(number)
                self._schedule.failed(Failure(number, seed, 0, f"{how}, twice"))
            else:
                self._again.append(assignment)
        if how:
            self._suspects.update(state.unit)
        if state.unit and not self._schedule.done:
            why = how or "its node was lost"
            self._notify("worker died", f"An episode is being done again, since {why}.")
        if not self._schedule.done:
            self._add_worker()

    def _await_probes(self) -> None:
        """A worker checks its resets after its first unit, and its constructor on an empty one."""
        self._await_idle([state for state in self._workers if not state.unit], STOP_SECONDS)
        for state in self._workers:
            if state.has_recorded and state.busy_since is None:
                state.busy_since = time.monotonic()
                state.worker.assign([])
                self._await_idle([state], PROBE_SECONDS)
                return

    def _await_idle(self, states: list[_WorkerState], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        with contextlib.suppress(queue.Empty):
            while any(state.busy_since and state in self._workers for state in states):
                self._handle(*self._events.get(timeout=max(0, deadline - time.monotonic())))

    def _stop(self) -> None:
        for state in self._workers:
            state.worker.stop()
        deadline = time.monotonic() + STOP_SECONDS
        for state in self._workers:
            if state.listener:
                state.listener.join(max(0, deadline - time.monotonic()))
                if state.listener.is_alive():
                    state.worker.kill()
                    state.listener.join(1)
