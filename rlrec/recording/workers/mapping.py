"""A function's results for some items, worked out by a pool of workers."""

import contextlib
import functools
import pickle
import threading
import warnings
from collections import defaultdict, deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import cloudpickle

from rlrec.base.errors import RlrecError, WarnOnce
from rlrec.base.processes import Child
from rlrec.recording.workers.pool import Event, WorkerPool, WorkerState

_RESULTS_AHEAD = 2
"""How many results a worker sends before the first of them is taken. It bounds the memory."""


def in_processes(
    function: Callable[..., Iterable[Any]],
    items: Sequence[Any],
    count: int,
    in_order: bool = True,
    report: Callable[[Any], None] | None = None,
) -> Generator[Any, None, None]:
    """Yields all that `function` yields for each item, working in `count` processes.

    With `report`, the function gets a second argument, whose calls reach `report` at once.
    """
    if min(count, len(items)) == 1:
        for item in items:
            yield from function(item, report) if report else function(item)
        return
    pool = _ItemPool(items, in_order, report)
    start = functools.partial(_Mapper, cloudpickle.dumps((function, report is not None)))
    with contextlib.closing(pool.serve(start, count)) as events:
        for _ in events:
            yield from pool.results()


class _ItemPool(WorkerPool):
    """A pool that gives each worker one item at a time, and gathers the results for each.

    A worker's `work` holds the number of its current item.
    """

    noun = "item"

    def __init__(
        self, items: Sequence[Any], in_order: bool, report: Callable[[Any], None] | None
    ) -> None:
        super().__init__(WarnOnce())
        self._items, self._in_order, self._report = items, in_order, report
        self._assigned = self._first_unfinished = 0
        self._ended: set[int] = set()
        self._errors: dict[int, Event] = {}
        self._results: dict[int, deque[tuple[WorkerState, Any]]] = defaultdict(deque)

    @property
    def done(self) -> bool:
        return self._first_unfinished == len(self._items)

    @property
    def unassigned(self) -> int:
        return len(self._items) - self._assigned

    def results(self) -> Iterator[Any]:
        """Yields the results whose turn has come, and lets their workers send further ones."""
        for number in range(self._first_unfinished, self._assigned):
            if self._in_order and number > self._first_unfinished:
                return
            while self._results.get(number):
                state, result = self._results[number].popleft()
                state.worker.assign(None)
                yield result
            if number in self._errors:
                raise self._errors[number][1] from self._errors[number][2]
            if number == self._first_unfinished and number in self._ended:
                self._ended.remove(number)
                self._results.pop(number, None)
                self._first_unfinished += 1

    def _next_work(self, state: WorkerState) -> tuple[dict[int, Any], Any]:
        """Returns the next item's number as the worker's work, and the item as the message."""
        if not self.unassigned:
            return {}, None
        number, self._assigned = self._assigned, self._assigned + 1
        return {number: None}, [self._items[number]]

    def _handle(self, state: WorkerState, event: Event) -> None:
        """Holds an error until its item's turn, so that errors come in a plain loop's order."""
        if event[0] == "error" and state.work:
            self._errors[min(state.work)] = event
        elif not state.work.keys() & self._errors.keys():
            super()._handle(state, event)

    def _handle_work_event(self, state: WorkerState, event: Event) -> None:
        """Keeps a worker's result, passes on its report, or notes that its item is done."""
        (number,) = state.work
        if event[0] == "result":
            self._results[number].append((state, event[1]))
        elif event[0] == "report" and self._report:
            self._report(event[1])
        else:
            self._ended.add(number)
            state.work, state.busy_since = {}, None

    def _replace(self, state: WorkerState, how: str | None) -> NoReturn:
        """Raises, since an item whose results may be partly taken cannot be done again."""
        raise RlrecError(f"A worker was ended {how}. If memory ran out, lower --workers.")


class _Mapper(Child):
    """A worker process that applies a pickled function to the items that it is sent."""

    def __init__(self, pickled_function: bytes) -> None:
        self._pickled_function = pickled_function
        super().__init__(f"{__name__}:_serve")

    def events(self) -> Iterator[Event]:
        yield from self.messages(self._pickled_function)
        yield "died", self.how_it_ended()

    def stop(self) -> None:
        self.process.kill()  # the worker has nothing to save


def _serve(connection: Connection) -> None:
    """Runs a worker. Each message is a list with the next item, or None for a result taken."""
    lock = threading.Lock()  # the function's own threads can warn

    def send(*event: object) -> None:
        with lock:
            connection.send(event)

    warnings.showwarning = lambda text, *_, **__: send("notice", str(text), str(text))
    (function, reports), untaken = pickle.loads(connection.recv_bytes()), 0
    further = [functools.partial(send, "report")] if reports else []
    send("ready", 1)
    while True:
        if (message := connection.recv()) is None:
            untaken -= 1
            continue
        for result in function(message[0], *further):
            while untaken >= _RESULTS_AHEAD or (untaken and connection.poll()):
                connection.recv()
                untaken -= 1
            send("result", result)
            untaken += 1
        send("idle")
