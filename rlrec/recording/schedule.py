"""Which episodes a run still needs, however out of order they finish."""

import heapq
import math
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple, Protocol

from rlrec.base.errors import RlrecError
from rlrec.base.progress import Progress
from rlrec.datasets.journal.index import CommitIndex
from rlrec.datasets.manifest import SkippedEpisode
from rlrec.options.run import MAX_EPISODES
from rlrec.writing.sink import Settled

NO_LIMIT = 2**62


class Assignment(NamedTuple):
    """An episode to record."""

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

    def to_json(self) -> SkippedEpisode:
        return SkippedEpisode(
            episode=self.episode, seed=self.seed, step=self.step, error=self.error
        )


class Result(NamedTuple):
    """How the recording of an episode went."""

    steps: int
    unfinished: bool = False
    failure: Failure | None = None


def fits_budget(result: Result, steps_left: int) -> bool:
    """Whether a plain loop with `steps_left` steps to go would have got this same result."""
    if result.failure:
        return result.steps < steps_left  # else it would have been cut before it could fail
    if result.unfinished:
        return result.steps == steps_left
    return result.steps <= steps_left


class EpisodeQueue(Protocol):
    """Where the step loop gets its episodes, and says how they went."""

    done: bool

    def take(self) -> Assignment | None: ...
    def finished(self, number: int, steps: int, unfinished: bool) -> None: ...
    def failed(self, failure: Failure) -> None: ...


class Schedule:
    """Settles episodes in the order of their numbers, so the result is that of a plain loop.

    Under a budget of steps, an episode may start before its share is known. If it then turns out
    to have been cut at the wrong step, it is done again. Only the step loop's thread uses it.
    """

    def __init__(
        self,
        index: CommitIndex,
        episodes: int | None,
        steps: int | None,
        max_failures: int,
        on_skip: Callable[[Failure], None],
        progress: Progress,
    ) -> None:
        self._first = index.first
        self.stop = MAX_EPISODES if episodes is None else index.first + episodes
        self._budget = steps or NO_LIMIT
        self._max_failures, self._on_skip, self._progress = max_failures, on_skip, progress
        self._reported_at = -math.inf

        count = min(index.unbroken(steps), self.stop - self._first, *index.unfinished)
        self.settled = self._first + count
        """The number of the first episode that is not yet part of the result."""
        self.steps = int(index.lengths[:count].sum())
        self.failures = [each for at, each in sorted(index.failures.items()) if at < count]
        self._skipped_before = {self._first + at for at in index.failures}
        self._results: dict[int, Result] = {
            self._first + at: Result(length, at in index.unfinished)
            for at, length in enumerate(index.lengths[count:].tolist(), count)
            if length
        } | {
            self._first + at: Result(each["step"], failure=Failure(**each))
            for at, each in index.failures.items()
            if at >= count
        }
        self._steps_ahead = sum(result.steps for result in self._results.values())
        self._next, self._running = self.settled, 0
        self._again: list[int] = []
        self.done = False
        self.next_is_too_long = False
        """Whether the next episode to settle was recorded with more steps than are left."""
        self._settle()

    @property
    def steps_left(self) -> int:
        return self._budget - self.steps

    def outcome(self) -> Settled:
        return Settled(range(self._first, self.settled), self.steps, self.failures)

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
        self._running -= 1
        self._enter(number, Result(steps, unfinished))
        self._settle()

    def failed(self, failure: Failure) -> None:
        self._running -= 1
        self._enter(failure.episode, Result(failure.step, failure=failure))
        self._settle()

    def finished_together(self, episodes: Iterable[tuple[int, int, bool]]) -> None:
        """For a simulator that starts episodes unasked: the arguments of `finished` for each."""
        for number, steps, unfinished in episodes:
            if number >= self.settled:
                self._enter(number, Result(steps, unfinished))
        self._settle()

    def forget_unsettled(self) -> None:
        """For a simulator, which records every episode after the settled ones again."""
        self._results, self._steps_ahead = {}, 0

    def _enter(self, number: int, result: Result) -> None:
        self._results[number] = result
        self._steps_ahead += result.steps

    def _settle(self) -> None:
        while not self.done:
            left = self._budget - self.steps
            self.done = not left or self.settled >= self.stop
            if self.done or (result := self._results.pop(self.settled, None)) is None:
                break
            self._steps_ahead -= result.steps
            self.next_is_too_long = result.steps > left
            if not fits_budget(result, left):
                heapq.heappush(self._again, self.settled)
                self._next = max(self._next, self.settled + 1)
                break
            if result.failure:
                self._skip(result.failure)
            else:
                self.steps += result.steps
            self.settled += 1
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
