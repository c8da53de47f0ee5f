"""Which episodes a run still needs, however out of order they finish."""

import bisect
import functools
import heapq
import math
import time
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Protocol

from rlrec.base.errors import RlrecError, describe_error
from rlrec.base.types import Progress
from rlrec.datasets.journal.index import CommitIndex
from rlrec.datasets.journal.series import Series, Settled
from rlrec.datasets.manifest import SkippedEpisode

QUIET_SECONDS = 1.0
NO_LIMIT = 2**62
_SURPLUS = 1.25
"""The factor by which an assignment takes more episodes than the run is expected to need."""


class Assignment(NamedTuple):
    """The number of an episode to record, with any `others` that must run in the same batch."""

    number: int
    limit: int
    """The most steps to record, after which the run's --steps would be used up."""
    is_draft: bool = False
    """Whether to leave the frames blank, since the episode runs only to be judged or compared."""
    others: Sequence[int] = ()

    @property
    def numbers(self) -> list[int]:
        return [self.number, *self.others]

    def only(self, numbers: Iterable[int]) -> "Assignment":
        """Returns the same assignment for some of its episodes."""
        first, *others = sorted(numbers)
        return self._replace(number=first, others=others)


LaterInUnit = Callable[[int, int], list[int]]
"""Lists the later episodes that must run with a first number, up to about a second number."""


class Failure(NamedTuple):
    """An episode that raised an error, and the step at which it did."""

    episode: int
    seed: int
    step: int
    error: str
    cause: BaseException | None = None
    batch: int | None = None
    """If one error ended several episodes, the first one's number. They count as one failure."""

    def to_json(self) -> SkippedEpisode:
        skipped = SkippedEpisode(
            episode=self.episode, seed=self.seed, step=self.step, error=self.error
        )
        return skipped if self.batch is None else skipped | {"batch": self.batch}


def blamed(culprit: str, error: BaseException) -> str:
    """Describes an error and what raised it, as in "step 3 raised KeyError: 'x'"."""
    verb = "failed:" if isinstance(error, RlrecError) else "raised"
    return f"{culprit} {verb} {describe_error(error).rstrip('.')}"


class Result(NamedTuple):
    """The outcome of an episode: its steps, and whether --steps cut it short or it failed."""

    steps: int
    unfinished: bool = False
    failure: Failure | None = None


REJECTED = Result(0)
# Episodes of one length share their result. New objects by the million would keep the garbage
# collector busy, which is slow once JAX or PyTorch is imported.
_ended_after = functools.lru_cache(4096)(Result)


def fits_budget(result: Result, steps_left: int) -> bool:
    """Returns whether an episode with exactly `steps_left` steps allowed would give this result."""
    if result.failure:
        return result.steps < steps_left  # else it would have been cut before it could fail
    if result.unfinished:
        return result.steps == steps_left
    return result.steps <= steps_left


class EpisodeQueue(Protocol):
    """Hands a step loop the episodes to run, and takes its reports of how they went."""

    @property
    def done(self) -> bool: ...

    def take(self) -> Assignment | None: ...
    def finished(self, numbers: list[int], lengths: list[int], cut: Sequence[int] = ()) -> None:
        """Takes episodes that have ended. `cut` lists those that --steps cut short."""

    def failed(self, failure: Failure) -> None: ...


class FixedQueue:
    """A queue of given episodes to run, which keeps the length or the failure of each."""

    done = False

    def __init__(self, assignments: Iterable[Assignment]) -> None:
        self._assignments = iter(assignments)
        self.steps: dict[int, int] = {}
        self.failures: dict[int, Failure] = {}

    def take(self) -> Assignment | None:
        return next(self._assignments, None)

    def finished(self, numbers: list[int], lengths: list[int], cut: Sequence[int] = ()) -> None:
        self.steps.update(zip(numbers, lengths))

    def failed(self, failure: Failure) -> None:
        self.failures[failure.episode] = failure


class SearchQueue(EpisodeQueue, Protocol):
    """A queue that can also be told that an episode did not meet the run's conditions."""

    def rejected(self, number: int) -> None: ...


class Schedule:
    """Hands out episode numbers, and accepts their results in order, as a plain loop would.

    A result that arrives early waits until those of all lower numbers are accepted, or "settled".
    With --steps, an episode may start before it is known how many steps are left for it. If it then
    turns out to have been cut at the wrong step, it is run again. Only the step loop's thread uses
    the schedule.
    """

    def __init__(
        self,
        index: CommitIndex,
        series: Series,
        steps: int | None,
        max_failures: int | None,
        on_skip: Callable[[Failure], None],
        progress: Progress,
        later_in_unit: LaterInUnit | None = None,
    ) -> None:
        """Starts after the episodes that `index` already holds. `steps` is the run's --steps.

        `max_failures` is None for a command that cannot skip an episode.
        """
        numbers, self.wanted = series
        self._numbers, self._stride = numbers, numbers.step
        self.stop = numbers.start + len(numbers) * numbers.step
        self._budget = steps or NO_LIMIT
        self._max_failures, self._on_skip, self._progress = max_failures, on_skip, progress
        self._later_in_unit, self._reported_at = later_in_unit, -math.inf

        settled = index.settled(series, steps)
        # An episode that --steps cut short is recorded again, as --steps may be larger now.
        if index.within(settled.numbers[-1:])["unfinished"].any():
            settled = index.summed(settled.numbers[:-1])
        self.settled = numbers.start + len(settled.numbers) * numbers.step
        """The number of the first episode that is not yet part of the result."""
        self.episodes, self.steps, self.failures = settled[1:]
        ahead = index.within(numbers[len(settled.numbers) :])[["number", "length", "unfinished"]]
        self._results: dict[int, Result] = {}
        self._running: set[int] = set()
        self._steps_ahead = self._episodes_ahead = 0
        self._skipped_before = {number for number, length, _ in ahead.tolist() if not length}
        for number, length, unfinished in ahead.tolist():
            failure = None if length else Failure(**index.failure(number))
            self._hold_result(
                number, Result(failure.step if failure else length, unfinished, failure)
            )
        self._counted_errors = {each.get("batch", each["episode"]) for each in self.failures}
        """The first episode of each error that has counted against --max-failures."""
        self._next = self.settled
        self._to_redo: list[int] = []
        self.done = False
        self._settle()

    @property
    def steps_left(self) -> int:
        return self._budget - self.steps

    @property
    def attempts(self) -> int:
        """How many episodes are settled, whether they were kept, rejected or failed."""
        return (self.settled - self._numbers.start) // self._stride

    def tally(self) -> tuple[int, int]:
        """Returns how many episodes, or with --steps how many steps, are settled and wanted."""
        if self._budget != NO_LIMIT:
            return self.steps, self._budget
        return self.episodes, len(self._numbers) if self.wanted is None else self.wanted

    def outcome(self) -> list[Settled]:
        """Returns the settled episode numbers, with their totals and their failures."""
        return [Settled(self._numbers[: self.attempts], self.episodes, self.steps, self.failures)]

    @property
    def unassigned(self) -> int:
        """About how many episodes are still to be handed out."""
        numbers_left = (self.stop - self._next) // self._stride + len(self._to_redo)
        if self.wanted is not None:
            kept, judged = self.episodes + self._episodes_ahead, self.attempts + len(self._results)
            needed = math.ceil((self.wanted - kept) * (judged + 1) / (kept + 1))
            return min(numbers_left, needed - len(self._running))
        if self._budget == NO_LIMIT or not self.steps:
            return numbers_left
        left = self.steps_left - self._steps_ahead
        return math.ceil(left * self.attempts / self.steps) - len(self._running)

    def take(self) -> Assignment | None:
        """Returns the next episode to start, or None if those under way may be enough."""
        if self.done:
            return None
        if self._to_redo:
            self._running.add(number := heapq.heappop(self._to_redo))
            return Assignment(number, self.steps_left)
        number = max(self._next, self.settled)
        while number in self._results or number in self._running:
            number += self._stride
        self._next = number
        if number >= self.stop or (self._running and self._may_have_enough()):
            return None
        others = self._needed_beside(number)
        self._running.add(number)
        self._running.update(others)
        return Assignment(number, self.steps_left, False, others)

    def _needed_beside(self, number: int) -> Sequence[int]:
        """Returns the later episodes that run together with `number` and will likely be needed."""
        if self._later_in_unit is None:
            return ()
        knows_need = self._budget == NO_LIMIT or self.steps
        until = number + int(_SURPLUS * self.unassigned) * self._stride if knows_need else number
        later = self._later_in_unit(number, until)
        del later[bisect.bisect_left(later, self.stop) :]
        if self._results or self._running:
            return [n for n in later if n not in self._results and n not in self._running]
        return later

    def _may_have_enough(self) -> bool:
        """Returns whether the episodes under way may be enough to complete the run."""
        if self._budget == NO_LIMIT:
            return self.wanted is not None and self.unassigned <= 0
        return not self.steps or self.unassigned <= 0

    def rejected(self, number: int) -> None:
        """Takes an episode that did not meet the run's conditions."""
        self._hold_result(number, REJECTED)
        self._settle()

    def finished(self, numbers: list[int], lengths: list[int], cut: Sequence[int] = ()) -> None:
        if len(numbers) > 1 and not cut and self._are_next(numbers, steps := sum(lengths)):
            self._running.difference_update(numbers)
            self.settled, self.steps = numbers[-1] + self._stride, self.steps + steps
            self.episodes += len(numbers)
        else:
            self._running.difference_update(numbers)
            self._results.update(zip(numbers, map(_ended_after, lengths)))
            for number in set(cut).intersection(numbers):
                self._results[number] = self._results[number]._replace(unfinished=True)
            self._steps_ahead += sum(lengths)
            self._episodes_ahead += len(numbers)
        self._settle()

    def _are_next(self, numbers: list[int], steps: int) -> bool:
        """Returns whether these episodes come next in order, and so can all be accepted at once."""
        if self.done or self.wanted is not None or steps > self.steps_left:
            return False
        return numbers == list(range(self.settled, self.stop, self._stride)[: len(numbers)])

    def failed(self, failure: Failure) -> None:
        self._hold_result(failure.episode, Result(failure.step, failure=failure))
        self._settle()

    def _hold_result(self, number: int, result: Result) -> None:
        """Keeps an episode's result until all the episodes before it have results."""
        self._running.discard(number)
        self._results[number] = result
        self._steps_ahead += result.steps
        self._episodes_ahead += not (result is REJECTED or result.failure)

    def _settle(self) -> None:
        """Accepts the results that are next in order, and queues again one that was cut wrongly."""
        while not self.done:
            left = self._budget - self.steps
            self.done = not left or self.settled >= self.stop or self.episodes == self.wanted
            if self.done or (result := self._results.pop(self.settled, None)) is None:
                break
            is_episode = not (result is REJECTED or result.failure)
            self._steps_ahead -= result.steps
            self._episodes_ahead -= is_episode
            if not fits_budget(result, left):
                heapq.heappush(self._to_redo, self.settled)
                self._next = max(self._next, self.settled + self._stride)
                break
            if result.failure:
                self._skip(result.failure)
            elif is_episode:
                self.steps += result.steps
                self.episodes += 1
            self.settled += self._stride
        if self.done or time.monotonic() > self._reported_at + 0.1:
            self._report()

    def _skip(self, failure: Failure) -> None:
        """Leaves out a failed episode, or raises if that is one more than --max-failures allows."""
        error_id = failure.episode if failure.batch is None else failure.batch
        if failure.episode not in self._skipped_before:
            if error_id not in self._counted_errors and len(self._counted_errors) >= (
                self._max_failures or 0
            ):
                problem = (
                    f"Episode {failure.episode} (seed {failure.seed}) failed: {failure.error}."
                )
                if self._max_failures is not None and self._skipping_may_help(failure):
                    what = "it" if failure.batch is None else "the episodes of that batch"
                    problem += (
                        f" To skip {what}, add --max-failures {len(self._counted_errors) + 1}."
                    )
                raise RlrecError(problem) from failure.cause
            self._on_skip(failure)
        self._counted_errors.add(error_id)
        self.failures.append(failure.to_json())

    def _skipping_may_help(self, failure: Failure) -> bool:
        """Returns False if there is reason to think that every episode would fail."""
        if self.attempts > len(self.failures) or self._episodes_ahead:  # some have ended well
            return True
        has_killed_its_worker = failure.cause is None
        return not self.failures and (failure.step > 0 or has_killed_its_worker)

    def report_steps(self, under_way: int) -> None:
        """Reports progress with the steps `under_way`, if no episode has ended for a while."""
        if time.monotonic() > self._reported_at + QUIET_SECONDS:
            self._report(under_way)

    def _report(self, under_way: int = 0) -> None:
        """Reports progress in episodes or, with --steps, in steps."""
        self._reported_at, steps = time.monotonic(), self.steps + self._steps_ahead + under_way
        if self._budget == NO_LIMIT:
            total, done = len(self._numbers), self.attempts + len(self._results)
            what = f"episodes ({steps:,} steps)" if under_way else "episodes"
            self._progress(what, min(done, total), total)
        else:
            self._progress("steps", min(steps, self._budget), self._budget)
