"""Which episodes a run still needs, however out of order they finish."""

import heapq
import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from rlrec.base.errors import RlrecError
from rlrec.base.progress import Progress
from rlrec.datasets.journal.index import CommitIndex
from rlrec.options.run import MAX_EPISODES

NO_LIMIT = 2**62


class Assignment(NamedTuple):
    number: int
    limit: int
    """The step at which the run's budget would cut it, at the latest."""


class Failure(NamedTuple):
    """An episode that raised."""

    episode: int
    seed: int
    step: int
    error: str
    cause: BaseException | None = None

    def to_json(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("episode", "seed", "step", "error")}


class Agenda(Protocol):
    """Where the step loop gets its episodes, and says how they went."""

    done: bool

    def take(self) -> Assignment | None: ...
    def finished(self, number: int, steps: int, unfinished: bool) -> None: ...
    def failed(self, failure: Failure) -> None: ...


class Schedule:
    """Settles episodes in the order of their numbers, so the result is that of a plain loop.

    Under a budget of steps, an episode may start before its share is known. If it then turns out
    to have been cut at the wrong step, it is done again.
    """

    def __init__(
        self,
        ledger: CommitIndex,
        episodes: int | None,
        steps: int | None,
        max_failures: int,
        on_skip: Callable[[Failure], None],
        progress: Progress,
    ) -> None:
        self._first = ledger.first
        self.stop = MAX_EPISODES if episodes is None else ledger.first + episodes
        self._budget = steps or NO_LIMIT
        self._max_failures, self._on_skip, self._progress = max_failures, on_skip, progress
        self._reported_at = -math.inf

        count = min(ledger.unbroken(steps), self.stop - self._first, *ledger.unfinished)
        self.settled = self._first + count
        """The number of the first episode that is not yet part of the result."""
        self.steps = int(ledger.lengths[:count].sum())
        self.failures = [each for at, each in sorted(ledger.failures.items()) if at < count]
        self._skipped_before = {self._first + at for at in ledger.failures}
        self._results: dict[int, tuple[int, bool, Failure | None]] = {
            self._first + at: (length, at in ledger.unfinished, None)
            for at, length in enumerate(ledger.lengths[count:].tolist(), count)
            if length
        } | {
            self._first + at: (each["step"], False, Failure(**each))
            for at, each in ledger.failures.items()
            if at >= count
        }
        self._steps_ahead = sum(result[0] for result in self._results.values())
        self._next, self._running = self.settled, 0
        self._again: list[int] = []
        self.done = False
        self._settle()

    @property
    def steps_left(self) -> int:
        return self._budget - self.steps

    @property
    def unassigned(self) -> int:
        """About how many episodes are still to be handed out."""
        if self._budget == NO_LIMIT or not self.steps:
            return self.stop - self._next + len(self._again)
        left = self.steps_left - self._steps_ahead
        return math.ceil(left * (self.settled - self._first) / self.steps) - self._running

    def take(self) -> Assignment | None:
        """The next episode to start. None if those under way may be all that is needed."""
        if self.done:
            return None
        if self._again:
            number = heapq.heappop(self._again)
        else:
            number = max(self._next, self.settled)
            while number in self._results:
                number += 1
            enough = self._running and self._budget != NO_LIMIT
            if number >= self.stop or (enough and (not self.steps or self.unassigned <= 0)):
                return None
            self._next = number + 1
        self._running += 1
        return Assignment(number, self.steps_left)

    def finished(self, number: int, steps: int, unfinished: bool) -> None:
        self._enter(number, steps, unfinished, None)

    def failed(self, failure: Failure) -> None:
        self._enter(failure.episode, failure.step, False, failure)

    def _enter(self, number: int, steps: int, unfinished: bool, failure: Failure | None) -> None:
        self._running -= 1
        self._results[number] = steps, unfinished, failure
        self._steps_ahead += steps
        self._settle()

    def _settle(self) -> None:
        while (left := self._budget - self.steps) and self.settled < self.stop:
            if self.settled not in self._results:
                break
            steps, unfinished, failure = self._results.pop(self.settled)
            self._steps_ahead -= steps
            if steps >= left if failure else steps != left if unfinished else steps > left:
                heapq.heappush(self._again, self.settled)
                self._next = max(self._next, self.settled + 1)
                break
            if failure:
                self._skip(failure)
            else:
                self.steps += steps
            self.settled += 1
        else:
            self.done = True
        if self.done or time.monotonic() > self._reported_at + 0.1:
            self._report()

    def _skip(self, failure: Failure) -> None:
        if failure.episode not in self._skipped_before:
            if len(self.failures) >= self._max_failures:
                raise RlrecError(
                    f"Episode {failure.episode} (seed {failure.seed}) failed: {failure.error}. "
                    f"To skip it, add --max-failures {len(self.failures) + 1}."
                ) from failure.cause
            self._on_skip(failure)
        self.failures.append(failure.to_json())

    def _report(self) -> None:
        self._reported_at = time.monotonic()
        if self._budget == NO_LIMIT:
            total = self.stop - self._first
            done = self.settled - self._first + len(self._results)
            self._progress("episodes", min(done, total), total)
        else:
            self._progress("steps", min(self.steps + self._steps_ahead, self._budget), self._budget)
