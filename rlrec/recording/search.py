"""The schedule of a run with conditions, or whose sources have counts of their own."""

import math
import time
from collections.abc import Callable, Sequence

from rlrec.base.errors import RlrecError
from rlrec.base.types import Progress, silent
from rlrec.base.wording import counted
from rlrec.datasets.journal.index import CommitIndex
from rlrec.datasets.journal.series import Series, Settled
from rlrec.recording.schedule import QUIET_SECONDS, Assignment, Failure, LaterInUnit, Schedule

_REPORT_SECONDS = 0.25


class Search:
    """The schedule of a run that keeps only some episodes, or has a count for each source.

    It holds a `Schedule` for each series of episode numbers: one for each source that has its own
    count, or else one in all. If episodes are kept by conditions, it calls `note` to save how far
    the search has got, since rejected episodes leave no other record.
    """

    def __init__(
        self,
        index: CommitIndex,
        series: list[Series],
        max_attempts: int | None,
        max_failures: int,
        on_skip: Callable[[Failure], None],
        note: Callable[[list[Settled]], None],
        progress: Progress,
        later_in_unit: LaterInUnit | None = None,
    ) -> None:
        self._schedules = []
        for each in series:
            if each.wanted is not None:
                each = each._replace(numbers=each.numbers[: max_attempts or each.default_attempts])
            self._schedules.append(
                Schedule(index, each, None, max_failures, on_skip, silent, later_in_unit)
            )
        self._has_conditions = series[0].wanted is not None
        self._total = sum(len(s.numbers) if s.wanted is None else s.wanted for s in series)
        self._note, self._progress = note, progress
        self._turn, self._reported_at = 0, -math.inf
        self.done = all(each.done for each in self._schedules)

    @property
    def unassigned(self) -> int:
        return sum(max(0, each.unassigned) for each in self._schedules if not each.done)

    def tally(self) -> tuple[int, int]:
        """Returns how many episodes are kept, and how many are wanted."""
        return sum(each.episodes for each in self._schedules), self._total

    def outcome(self) -> list[Settled]:
        return [settled for each in self._schedules for settled in each.outcome()]

    def take(self) -> Assignment | None:
        """Returns an episode from the next schedule in turn that has one, or None."""
        for _ in self._schedules:
            schedule = self._schedules[self._turn]
            self._turn = (self._turn + 1) % len(self._schedules)
            if assignment := schedule.take():
                return assignment
        return None

    def finished(self, numbers: list[int], lengths: list[int], cut: Sequence[int] = ()) -> None:
        for number, steps in zip(numbers, lengths):  # no search has a limit that could cut one
            (schedule := self._schedule_of(number)).finished([number], [steps])
            self._changed(schedule)

    def rejected(self, number: int) -> None:
        (schedule := self._schedule_of(number)).rejected(number)
        self._changed(schedule)

    def failed(self, failure: Failure) -> None:
        (schedule := self._schedule_of(failure.episode)).failed(failure)
        self._changed(schedule)

    def _schedule_of(self, number: int) -> Schedule:
        return self._schedules[number % len(self._schedules)]

    def _changed(self, schedule: Schedule) -> None:
        """Updates `done` after a schedule took a result, and now and then reports progress."""
        self.done = schedule.done and all(each.done for each in self._schedules)
        if self.done or time.monotonic() > self._reported_at + _REPORT_SECONDS:
            self._reported_at = time.monotonic()
            self.note()
            kept, _ = self.tally()
            attempts = sum(each.attempts for each in self._schedules)
            rate = f" ({counted(attempts, 'attempt')}, success rate {kept / max(1, attempts):.1%})"
            self._progress(
                f"episodes{rate}" if self._has_conditions else "episodes", kept, self._total
            )

    def report_steps(self, under_way: int) -> None:
        if time.monotonic() > self._reported_at + QUIET_SECONDS:
            self._reported_at = time.monotonic()
            self._progress(f"episodes ({under_way:,} steps under way)", *self.tally())

    def note(self) -> None:
        """Saves how far the search has got, if the run keeps episodes by conditions."""
        if self._has_conditions:
            self._note(self.outcome())

    def check_found(self) -> None:
        """Raises unless the finished search has found as many episodes as were asked for."""
        for source, each in enumerate(self._schedules):
            if each.wanted is not None and each.episodes < each.wanted:
                whose = f"Source {source}" if len(self._schedules) > 1 else "The run"
                raise RlrecError(
                    f"{whose} found {each.episodes:,} of {counted(each.wanted, 'episode')} in "
                    f"{counted(each.attempts, 'attempt')}, a success rate of "
                    f"{each.episodes / max(1, each.attempts):.2%}. To search on, give a higher "
                    "--max-attempts."
                )
