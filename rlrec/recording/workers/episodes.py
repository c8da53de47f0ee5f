"""Sharing a schedule's episodes among workers, a few at a time."""

import contextlib
import itertools
import queue
import time
from dataclasses import replace
from typing import Any

from rlrec.datasets.fingerprints import Fingerprint, Traces
from rlrec.options.run import MAX_WORKERS
from rlrec.recording.changes import Variants
from rlrec.recording.plan import MakePlan, RunPlan
from rlrec.recording.schedule import Assignment, Failure, Schedule
from rlrec.recording.search import Search
from rlrec.recording.workers.pool import STOP_SECONDS, Event, WorkerPool, WorkerState
from rlrec.recording.workers.starting import run_job
from rlrec.recording.workers.worker import Job
from rlrec.writing.sink import Sink

UNIT_SECONDS = 0.5
PROBE_SECONDS = 60.0


def record_in_workers(
    schedule: Schedule | Search,
    plan: RunPlan,
    make_plan: MakePlan,
    sink: Sink,
    scratch: str,
    traces: Traces,
) -> None:
    """Records a schedule in workers, which must all match `traces` or else the first of them."""
    job = Job.of(plan, replace(plan.options, output=None, meta={}), make_plan, scratch)
    plan.close()
    own = Fingerprint(job.sources, traces)
    variants = Variants(own, plan.first_source, sink, plan.options.allow_changes)
    run_job(EpisodePool(schedule, sink, plan, variants), job)


class EpisodePool(WorkerPool):
    """A pool that gives workers episodes from a schedule, and their segments to the sink."""

    noun = "episode"

    def __init__(
        self, schedule: Schedule | Search, sink: Sink, plan: RunPlan, variants: Variants
    ) -> None:
        super().__init__(plan.notify)
        self._variants = variants
        self._on_trial: set[WorkerState] = set()
        self._trials_kill = False
        """Whether a worker has died in its trial episodes, after which no other runs them."""
        self._schedule, self._sink, self._plan = schedule, sink, plan
        self._under_way: dict[WorkerState, int] = {}

    @property
    def done(self) -> bool:
        return self._schedule.done

    @property
    def unassigned(self) -> int:
        if isinstance(self._schedule, Search):
            return MAX_WORKERS
        return -(-self._schedule.unassigned // (units.least if (units := self._plan.units) else 1))

    def _received(self, event: Event) -> Event:
        if event[0] != "segment":
            return event
        self._sink.add(event[1])
        return "recorded", event[1].header

    def _take(self, state: WorkerState, event: Event) -> None:
        match event:
            case ("built",):
                self._on_trial.add(state)
                state.worker.assign(not self._trials_kill)
            case ("fingerprint", fingerprint):
                self._on_trial.remove(state)
                state.worker.assign(self._variants.first_source_of(fingerprint))
            case ("recorded", header):
                state.has_recorded, numbers = True, header["numbers"]
                is_due = [state.unit.pop(number, None) is not None for number in numbers]
                ended, lengths = (
                    list(itertools.compress(each, is_due)) for each in (numbers, header["lengths"])
                )
                self._schedule.finished(
                    ended, lengths, [numbers[row] for row in header["unfinished"]]
                )
            case ("rejected", numbers):
                for number in numbers:
                    del state.unit[number]
                    self._schedule.rejected(number)
            case ("failure", failure):
                del state.unit[failure.episode]
                self._schedule.failed(failure)
            case ("under way", steps):
                self._under_way[state] = steps
                self._schedule.report_steps(sum(self._under_way.get(w, 0) for w in self._workers))
            case ("idle",):
                self._under_way.pop(state, None)
                seconds = max(time.monotonic() - (state.busy_since or 0), 1e-4)
                state.unit_size = max(1, int(state.unit_size * min(UNIT_SECONDS / seconds, 8)))
                state.busy_since = None

    def _replace(self, state: WorkerState, how: str | None) -> None:
        self._trials_kill |= bool(how) and state in self._on_trial
        super()._replace(state, how)

    def _next_unit(self, state: WorkerState) -> tuple[dict[int, Any], Any]:
        unit: dict[int, Assignment] = {}
        if self._again:
            lost = next(reversed(self._again.values()))
            assignment = lost.only(each for each in lost.numbers if self._again.pop(each, None))
            return dict.fromkeys(assignment.numbers, assignment), [assignment]
        # Units shrink towards the end, so that the workers finish together.
        share = -(-self._schedule.unassigned // len(self._workers))
        size = max(min(state.unit_size, share // 2), min(state.batch_size, share), 1)
        assignments = []
        while len(unit) < size and (taken := self._schedule.take()):
            unit |= dict.fromkeys(taken.numbers, taken)
            assignments.append(taken)
        return unit, assignments

    def _give_up(self, number: int, assignment: Assignment, reason: str) -> None:
        batch = assignment.number if assignment.others else None
        self._schedule.failed(Failure(number, self._plan.seed_of(number), 0, reason, batch=batch))

    def _wind_up(self) -> None:
        """Waits for the workers' checks of their resets, and has one check its constructor."""
        self._await_idle([state for state in self._workers if not state.unit], STOP_SECONDS)
        for state in self._workers:
            if state.has_recorded and state.busy_since is None:
                state.busy_since = time.monotonic()
                state.worker.assign([])
                self._await_idle([state], PROBE_SECONDS)
                return

    def _await_idle(self, states: list[WorkerState], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        with contextlib.suppress(queue.Empty):
            while any(state.busy_since and state in self._workers for state in states):
                self._handle(*self._events.get(timeout=max(0, deadline - time.monotonic())))
