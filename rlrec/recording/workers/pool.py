"""Sharing a plan among workers, in units of a few episodes, and replacing the workers that die."""

import contextlib
import itertools
import queue
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from rlrec.base.errors import RlrecError
from rlrec.datasets.journal.parts import Journal
from rlrec.recording.schedule import Assignment, Failure, Schedule
from rlrec.recording.seeds import Seeds
from rlrec.recording.workers.process import Event, Worker
from rlrec.values.infos import Notify

UNIT_SECONDS = 0.5
STOP_SECONDS = 2.0
MAX_FALSE_STARTS = 3


@dataclass(eq=False)
class _Seat:
    worker: Worker
    listener: threading.Thread | None = None
    batch_size: int = 0
    """0 until the worker is ready."""
    busy_since: float | None = None
    unit: dict[int, Assignment] = field(default_factory=dict)
    """What it has yet to report."""
    unit_size: int = 1


class Pool:
    def __init__(
        self,
        plan: Schedule,
        journal: Journal,
        start: Callable[[], Worker],
        seed: int,
        notify: Notify,
    ) -> None:
        self._plan, self._journal, self._start, self._notify = plan, journal, start, notify
        self._seeds = Seeds(seed)
        self._seats: list[_Seat] = []
        self._events: queue.SimpleQueue[tuple[_Seat, Event]] = queue.SimpleQueue()
        self._again: list[Assignment] = []
        self._suspects: set[int] = set()
        """Episodes that were with a worker when it died. Each is done again, alone."""
        self._false_starts = 0

    def run(self, count: int) -> None:
        try:
            for _ in range(count):
                self._add_seat()
            while not self._plan.done:
                self._handle(*self._events.get())
                for seat in self._seats:
                    if seat.batch_size and seat.busy_since is None:
                        self._assign(seat)
            self._await_probes()
        finally:
            self._stop()

    def _add_seat(self) -> None:
        self._seats.append(seat := _Seat(self._start()))
        seat.listener = threading.Thread(target=self._listen, args=(seat,), daemon=True)
        seat.listener.start()

    def _listen(self, seat: _Seat) -> None:
        """In a thread, so that segments are committed even while the main one handles a signal."""
        try:
            for event in seat.worker.events():
                if event[0] == "segment":
                    self._journal.append(event[1])
                    event = ("recorded", event[1].header)
                self._events.put((seat, event))
        except Exception as error:
            self._events.put((seat, ("error", error, error.__cause__)))

    def _handle(self, seat: _Seat, event: Event) -> None:
        match event:
            case ("recorded", header):
                unfinished = set(header["unfinished"])
                for row, (number, steps) in enumerate(zip(header["numbers"], header["lengths"])):
                    if seat.unit.pop(number, None):
                        self._plan.finished(number, steps, row in unfinished)
            case ("failure", failure):
                del seat.unit[failure.episode]
                self._plan.failed(failure)
            case ("idle",):
                seconds = max(time.monotonic() - (seat.busy_since or 0), 1e-4)
                seat.unit_size = max(1, int(seat.unit_size * min(UNIT_SECONDS / seconds, 8)))
                seat.busy_since = None
            case ("ready", batch_size):
                seat.batch_size, self._false_starts = batch_size, 0
            case ("notice", topic, message):
                self._notify(topic, message)
            case ("error", error, cause):
                raise error from cause
            case ("died", how):
                self._replace(seat, how)

    def _assign(self, seat: _Seat) -> None:
        if self._again:
            unit = [self._again.pop()]
        else:
            # Units shrink towards the end, so that the workers finish together.
            share = -(-self._plan.unassigned // len(self._seats))
            size = max(min(seat.unit_size, share // 2), min(seat.batch_size, share), 1)
            unit = list(itertools.islice(iter(self._plan.take, None), size))
        if unit:
            seat.unit, seat.unit_size = {each.number: each for each in unit}, len(unit)
            seat.busy_since = time.monotonic()
            seat.worker.assign(unit)

    def _replace(self, seat: _Seat, how: str | None) -> None:
        self._seats.remove(seat)
        self._false_starts += not seat.batch_size
        if self._false_starts >= MAX_FALSE_STARTS * (len(self._seats) + 1):
            raise RlrecError(f"Workers keep dying as they start: {how or 'their node is lost'}.")
        for number, assignment in reversed(seat.unit.items()):
            if how and number in self._suspects:
                seed = self._seeds.for_reset(number)
                self._plan.failed(Failure(number, seed, 0, f"{how}, twice"))
            else:
                self._again.append(assignment)
        if how:
            self._suspects.update(seat.unit)
        if seat.unit and not self._plan.done:
            why = how or "its node was lost"
            self._notify("worker died", f"An episode is being done again, since {why}.")
        if not self._plan.done:
            self._add_seat()

    def _await_probes(self) -> None:
        """A worker checks that episodes repeat after its first unit, which may be the last."""
        deadline = time.monotonic() + STOP_SECONDS
        with contextlib.suppress(queue.Empty):
            while any(seat.busy_since and not seat.unit for seat in self._seats):
                self._handle(*self._events.get(timeout=max(0, deadline - time.monotonic())))

    def _stop(self) -> None:
        for seat in self._seats:
            seat.worker.stop()
        deadline = time.monotonic() + STOP_SECONDS
        for seat in self._seats:
            if seat.listener:
                seat.listener.join(max(0, deadline - time.monotonic()))
                if seat.listener.is_alive():
                    seat.worker.kill()
                    seat.listener.join(1)
