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

WORK_SECONDS = 0.5
PROBE_SECONDS = 60.0


def record_in_workers(
    schedule: Schedule | Search,
    plan: RunPlan,
    make_plan: MakePlan,
    sink: Sink,
    scratch: str,
    traces: Traces,
) -> None:
    """Records the schedule's episodes in worker processes, and gives them to `sink`.

    Each worker must reproduce `traces`, the summaries of some trial episodes. If those are empty,
    it must match the first worker.
    """
    job = Job.of(plan, replace(plan.options, output=None, meta={}), make_plan, scratch)
    plan.close()
    own = Fingerprint(job.sources, traces)
    variants = Variants(own, plan.first_source, sink, plan.options.allow_changes)
    run_job(EpisodePool(schedule, sink, plan, variants), job)


class EpisodePool(WorkerPool):
    """A pool that hands workers the schedule's episodes, and stores what they record in the sink.

    A new worker first runs some trial episodes, whose fingerprint shows that it records what the
    others do. A worker's `work` is the batch of episodes that it has been sent.
    """

    noun = "episode"

    def __init__(
        self, schedule: Schedule | Search, sink: Sink, plan: RunPlan, variants: Variants
    ) -> None:
        super().__init__(plan.notify)
        self._variants = variants
        self._on_trial: set[WorkerState] = set()
        self._died_in_trial = False
        """Whether a worker has died in its trial episodes, after which no other runs them."""
        self._schedule, self._sink, self._plan = schedule, sink, plan
        self._under_way: dict[WorkerState, int] = {}

    @property
    def done(self) -> bool:
        return self._schedule.done

    @property
    def unassigned(self) -> int:
        """About how many more workers could be given episodes."""
        if isinstance(self._schedule, Search):
            return MAX_WORKERS
        return -(
            -self._schedule.unassigned
            // (units.smallest_size if (units := self._plan.units) else 1)
        )

    def _received(self, event: Event) -> Event:
        """Stores a worker's segment of episodes, and passes on only its header."""
        if event[0] != "segment":
            return event
        self._sink.add(event[1])
        return "recorded", event[1].header

    def _handle_work_event(self, state: WorkerState, event: Event) -> None:
        """Answers a starting worker, or passes a worker's results on to the schedule."""
        match event:
            case ("built",):
                self._on_trial.add(state)
                state.worker.assign(not self._died_in_trial)
            case ("fingerprint", fingerprint):
                self._on_trial.remove(state)
                state.worker.assign(self._variants.first_source_of(fingerprint))
            case ("recorded", header):
                state.has_recorded, numbers = True, header["numbers"]
                is_due = [state.work.pop(number, None) is not None for number in numbers]
                ended, lengths = (
                    list(itertools.compress(each, is_due)) for each in (numbers, header["lengths"])
                )
                self._schedule.finished(
                    ended, lengths, [numbers[row] for row in header["unfinished"]]
                )
            case ("rejected", numbers):
                for number in numbers:
                    del state.work[number]
                    self._schedule.rejected(number)
            case ("failure", failure):
                del state.work[failure.episode]
                self._schedule.failed(failure)
            case ("under way", steps):
                self._under_way[state] = steps
                self._schedule.report_steps(sum(self._under_way.get(w, 0) for w in self._workers))
            case ("idle",):
                self._under_way.pop(state, None)
                seconds = max(time.monotonic() - (state.busy_since or 0), 1e-4)
                state.work_size = max(1, int(state.work_size * min(WORK_SECONDS / seconds, 8)))
                state.busy_since = None

    def _replace(self, state: WorkerState, how: str | None) -> None:
        """Replaces a dead worker. If it died in its trial episodes, later workers skip those."""
        self._died_in_trial |= bool(how) and state in self._on_trial
        super()._replace(state, how)

    def _next_work(self, state: WorkerState) -> tuple[dict[int, Any], Any]:
        """Returns a worker's next episodes by number, and the assignments to send it.

        The episodes of a dead worker go first.
        """
        work: dict[int, Assignment] = {}
        if self._to_redo:
            lost = next(reversed(self._to_redo.values()))
            assignment = lost.only(each for each in lost.numbers if self._to_redo.pop(each, None))
            return dict.fromkeys(assignment.numbers, assignment), [assignment]
        # Workers get less at a time towards the end, so that the workers finish together.
        share = -(-self._schedule.unassigned // len(self._workers))
        size = max(min(state.work_size, share // 2), min(state.batch_size, share), 1)
        assignments = []
        while len(work) < size and (taken := self._schedule.take()):
            work |= dict.fromkeys(taken.numbers, taken)
            assignments.append(taken)
        return work, assignments

    def _give_up(self, number: int, assignment: Assignment, reason: str) -> None:
        """Reports as failed an episode that has killed its worker twice."""
        batch = assignment.number if assignment.others else None
        self._schedule.failed(Failure(number, self._plan.seed_of(number), 0, reason, batch=batch))

    def _wind_up(self) -> None:
        """Waits for the workers to check that resets repeat, and has one check a new instance."""
        self._await_idle([state for state in self._workers if not state.work], STOP_SECONDS)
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
