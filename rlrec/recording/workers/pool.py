"""Keeping workers running and busy, and replacing those that die."""

import contextlib
import queue
import threading
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

from rlrec.base.errors import Notify, RlrecError
from rlrec.options.run import MAX_WORKERS

STOP_SECONDS = 2.0
MAX_FALSE_STARTS = 3
MAX_LOSSES = 5
"""How often a piece of work may lose its worker through no fault of its own."""
_MOST_WAITING = 32
LOST = "its node was lost, or its Ray actor was killed"


Event = tuple[Any, ...]
"""A message from a worker: its kind, such as "segment", and then its values.

The last is always ("died", how), where `how` is None if the worker's work is not to blame.
"""


class Worker(Protocol):
    """The parent's handle on a worker process, on this machine or on Ray."""

    def events(self) -> Iterator[Event]: ...
    def assign(self, work: object) -> None:
        """Sends the worker a message, such as its next work."""

    def stop(self) -> None:
        """Asks the worker to send what it has finished, and to end."""

    def kill(self) -> None: ...


@dataclass(eq=False)
class WorkerState:
    """What a pool knows about one of its workers."""

    worker: Worker
    listener: threading.Thread | None = None
    batch_size: int = 0
    """How many episodes the worker runs at once, or 0 until it is ready."""
    busy_since: float | None = None
    work: dict[int, Any] = field(default_factory=dict)
    """The pieces of work that the worker has yet to report, by their numbers."""
    work_size: int = 1
    has_recorded: bool = False


class WorkerPool(ABC):
    """Keeps workers busy, and replaces those that die. A subclass says what the work is.

    The work comes in numbered pieces, such as episodes, and a worker's `work` is the pieces that it
    holds. A thread for each worker passes on its events. All else happens in the main thread.
    """

    noun: str
    """What a piece of work is called in messages, such as "episode"."""

    def __init__(self, notify: Notify) -> None:
        self._notify = notify
        self._workers: list[WorkerState] = []
        self._events: queue.SimpleQueue[tuple[WorkerState, Event]] = queue.SimpleQueue()
        self._to_redo: dict[int, Any] = {}
        """The work that a dead worker held, by number. The last entry is done first."""
        self._suspects: set[int] = set()
        """The work that may have killed a worker. Each piece is done again alone."""
        self._losses: Counter[int] = Counter()
        self._deaths_at_start = 0

    @property
    @abstractmethod
    def done(self) -> bool: ...

    @property
    @abstractmethod
    def unassigned(self) -> int:
        """How many more workers could be kept busy."""

    @abstractmethod
    def _next_work(self, state: WorkerState) -> tuple[dict[int, Any], Any]:
        """Returns a worker's next pieces of work by number, and the message that assigns them.

        The work of dead workers, in `_to_redo`, goes first.
        """

    @abstractmethod
    def _handle_work_event(self, state: WorkerState, event: Event) -> None:
        """Handles an event that reports on the work, and not on the worker's own state."""

    def _give_up(self, number: int, assignment: Any, reason: str) -> None:
        """Handles a piece of work that has killed its worker twice."""
        raise RlrecError(f"{self.noun.capitalize()} {number} failed: {reason}.")

    def _received(self, event: Event) -> Event:
        """Returns the event to pass on to the main thread. It runs in the worker's own thread."""
        return event

    def _wind_up(self) -> None:  # noqa: B027
        """Runs once the work is done, before the workers are stopped."""

    def run(self, start: Callable[[], Worker], count: int, grows: bool = False) -> None:
        for _ in self.serve(start, count, grows):
            pass

    def serve(
        self, start: Callable[[], Worker], count: int, grows: bool = False
    ) -> Generator[None, None, None]:
        """Does the work in `count` workers, and yields after each event. `grows` may add more."""
        self._start = start
        try:
            for _ in range(max(1, min(count, self.unassigned))):
                self._add_worker()
            while not self.done:
                self._handle(*self._next_event())
                for state in self._workers:
                    if state.batch_size and state.busy_since is None:
                        self._assign(state)
                if grows:
                    self._ask_for_more()
                yield
            self._wind_up()
        finally:
            self._stop()

    def _next_event(self) -> tuple[WorkerState, Event]:
        while True:
            with contextlib.suppress(queue.Empty):  # on Windows, Ctrl-C does not end a wait
                return self._events.get(timeout=0.5)

    def _ask_for_more(self) -> None:
        """Requests further workers, so that Ray's autoscaler adds nodes and new nodes are used."""
        waiting = sum(not state.batch_size for state in self._workers)
        running = len(self._workers) - waiting
        wanted = min(running, _MOST_WAITING, self.unassigned, MAX_WORKERS - running)
        for _ in range(wanted - waiting):
            self._add_worker()

    def _add_worker(self) -> None:
        self._workers.append(state := WorkerState(self._start()))
        state.listener = threading.Thread(target=self._listen, args=(state,), daemon=True)
        state.listener.start()

    def _listen(self, state: WorkerState) -> None:
        """Passes on a worker's events. As a thread, it commits segments even during a signal."""
        try:
            for event in state.worker.events():
                self._events.put((state, self._received(event)))
        except Exception as error:
            self._events.put((state, ("error", error, error.__cause__)))

    def _handle(self, state: WorkerState, event: Event) -> None:
        match event:
            case ("ready", batch_size):
                state.batch_size, self._deaths_at_start = batch_size, 0
            case ("notice", topic, message):
                self._notify(topic, message)
            case ("error", error, cause):
                raise error from cause
            case ("died", how):
                self._replace(state, how)
            case _:
                self._handle_work_event(state, event)

    def _assign(self, state: WorkerState) -> None:
        work, message = self._next_work(state)
        if work:
            state.work, state.work_size, state.busy_since = work, len(work), time.monotonic()
            state.worker.assign(message)

    def _replace(self, state: WorkerState, how: str | None) -> None:
        """Queues a dead worker's work again, and starts another worker.

        `how` says why it died, and is None if its work is not to blame, as when its node was lost.
        """
        self._workers.remove(state)
        self._deaths_at_start += not state.batch_size
        if self._deaths_at_start >= MAX_FALSE_STARTS * (len(self._workers) + 1):
            raise RlrecError(f"Workers keep dying as they start: {how or LOST}.")
        for number, assignment in reversed(state.work.items()):
            self._losses[number] += not how
            if self._losses[number] == MAX_LOSSES:
                raise RlrecError(
                    f"{self.noun.capitalize()} {number} lost its worker {MAX_LOSSES} times: "
                    f"{LOST}. Look in Ray's logs for the cause, such as a lack of memory."
                )
            if how and number in self._suspects:
                self._give_up(number, assignment, f"{how}, twice")
            else:
                self._to_redo[number] = assignment
        if how:
            self._suspects.update(state.work)
        if not self.done:
            if state.work:
                first = f"{self.noun.capitalize()} {min(state.work)}"
                self._notify("worker died", f"{first} is being done again, since {how or LOST}.")
            self._add_worker()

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
