"""The loop that runs stored episodes again, in the step loop that recorded them."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from rlrec.base.errors import DamagedError, RlrecError, describe_error, ignore
from rlrec.recording.loop import Loop
from rlrec.recording.reruns.comparison import Comparison, Diverged
from rlrec.recording.reruns.plan import RerunPlan
from rlrec.recording.scalar.loop import ScalarLoop
from rlrec.recording.schedule import NO_LIMIT, Assignment, EpisodeQueue, Failure, FixedQueue
from rlrec.values.columns import LENGTHS, Block, rows_of
from rlrec.writing.encoder import Encoder
from rlrec.writing.segmenter import Segmenter


class RerunLoop(Loop):
    """A loop that reruns stored episodes, and fails those that do not come out as stored.

    A dataset does not say which dtype its actions had, nor whether a vector environment's
    sub-environments affect each other. So an episode that differs is tried in each possible way,
    and fails with the difference of the try that got furthest. A setup is one built environment.
    """

    def __init__(
        self,
        plan: RerunPlan,
        encoder: Encoder,
        segmenter: Segmenter | None = None,
        tolerance: float = 0.0,
    ) -> None:
        """`segmenter` gets the episodes, if they are to be kept."""
        super().__init__()
        self._plan, self._encoder = plan, encoder
        self.comparisons = {
            index: Comparison(plan.stored, plan.reading, source, tolerance)
            for index, source in enumerate(plan.recorded)
            if plan.is_as_recorded(index)
        }
        """For each setup whose steps can be compared with the stored ones as they come."""
        self._segmenter = _Compared(plan, self.comparisons, segmenter)
        self._loop: Any = None
        self._lane_ways: dict[int, list[bool]] = {}
        """For each batched setup, whether its policy runs the other lanes, in the order to try."""

    def flush(self) -> None:
        if self._loop:
            self._loop.flush()

    def run(self, queue: EpisodeQueue) -> None:
        while not queue.done and (assignment := queue.take()):
            self._rerun(assignment, queue)

    def _rerun(self, assignment: Assignment, queue: EpisodeQueue) -> None:
        """Tries an assignment's episodes in each way until they match, and reports the results."""
        setup = self._plan.setup_of(assignment.number)
        waiting, furthest = assignment.numbers, dict[int, Failure]()
        for _ in self._ways(setup):
            attempt = self._attempt(waiting, setup)
            queue.finished(list(attempt.steps), list(attempt.steps.values()))
            for number, failure in attempt.failures.items():
                if number not in furthest or failure.step > furthest[number].step:
                    furthest[number] = failure
            if not (waiting := [number for number in waiting if number in attempt.failures]):
                return
        for number in waiting:
            queue.failed(self._with_policy_hint(furthest[number], setup))

    def _with_policy_hint(self, failure: Failure, setup: int) -> Failure:
        """Returns a failure, with a hint added if the recorded policy could not be tried."""
        is_batched = self._plan.setups[setup].recipe.vector
        if not (problem := is_batched and self._loop.why_no_policy.get(setup)):
            return failure
        text = (
            f"{describe_error(failure.cause or RlrecError(failure.error))}. If the simulator's "
            "lanes bear on each other, the recorded policy must run the episodes that the dataset "
            f"lacks, but {problem}"
        )
        return failure._replace(cause=Diverged(text, getattr(failure.cause, "column", None)))

    def _ways(self, index: int) -> Iterator[None]:
        """Switches to each way of running a setup's episodes, the last successful one first."""
        setup = self._plan.setups[index]
        self._switch_loop(setup.recipe.vector)
        if not setup.recipe.vector:
            for _ in range(len(forms := self._plan.policy.forms)):
                yield
                forms.append(forms.pop(0))
            return
        for _ in range(len(ways := self._lane_ways.setdefault(index, [False, True]))):
            if not ways[0] or self._loop.can_use_policy(index):
                self._loop.runs_policy = ways[0]
                yield
            ways.reverse()

    def _switch_loop(self, is_batched: bool) -> None:
        """Switches to the single or the batched loop. Only one at a time may feed the segmenter."""
        kind: Callable[..., Any] = ScalarLoop
        if is_batched:
            from rlrec.recording.reruns.lanes import StoredLanes

            kind = StoredLanes
        if type(self._loop) is not kind:
            self._stack.close()
            self._loop = self._stack.enter_context(kind(self._plan, self._encoder, self._segmenter))

    def _attempt(self, numbers: list[int], setup: int) -> "Results":
        """Reruns some episodes of one setup in the current way, and returns how each went."""
        plan = self._plan
        if plan.setups[setup].recipe.vector:
            attempt = Results([Assignment(numbers[0], NO_LIMIT, others=numbers[1:])])
        else:
            attempt = Results(Assignment(n, plan.view.lengths.item(n)) for n in numbers)
        self._loop.run(attempt)
        if comparison := self.comparisons.get(setup):
            self._loop.flush()
            while comparison.mismatches:
                number, (step, column, text) = comparison.mismatches.popitem()
                del attempt.steps[number]
                cause = Diverged(text, column)
                attempt.failed(Failure(number, plan.seed_of(number), step, text, cause))
        return attempt


class Results(FixedQueue):
    """A queue of episodes to rerun. It keeps their results, and raises on a damaged dataset."""

    def failed(self, failure: Failure) -> None:
        if isinstance(failure.cause, DamagedError):
            raise failure.cause
        super().failed(failure)


class _Compared(Segmenter):
    """Compares rerun episodes with the dataset, and passes those that match to `onward`.

    It stands in for the step loop's segmenter, which takes the encoded steps.
    """

    def __init__(
        self, plan: RerunPlan, comparisons: dict[int, Comparison], onward: Segmenter | None
    ) -> None:
        self._plan, self._comparisons, self._onward = plan, comparisons, onward
        self.scratch = onward.scratch if onward else tempfile.gettempdir()
        self._segmenters = {
            index: Segmenter(plan.recorded_chain(index), ignore, self.scratch, comparison.add)
            for index, comparison in comparisons.items()
        }

    def _segmenters_for(self, number: int) -> Iterator[Segmenter]:
        """Yields the segmenters that get an episode: its comparison's, and the onward one."""
        return filter(None, (self._segmenters.get(self._plan.setup_of(number)), self._onward))

    def add(self, numbers: Sequence[int], steps: Block, episodes: Block) -> None:
        """Compares these episodes with the stored ones, and passes on all but those that differ."""
        if comparison := self._comparisons.get(setup := self._plan.setup_of(numbers[0])):
            self._segmenters[setup].add(numbers, steps, episodes)
        if not self._onward:
            return
        if comparison and episodes and comparison.mismatches:
            is_same = np.isin(numbers, list(comparison.mismatches), invert=True)
            if not is_same.any():
                self._onward.discard(numbers[0])
                return
            if not is_same.all():
                steps = rows_of(steps, is_same.repeat(episodes[LENGTHS].values))
                numbers = np.compress(is_same, numbers).tolist()
                episodes = rows_of(episodes, is_same)
        self._onward.add(numbers, steps, episodes)

    def move_to_disk(self, number: int) -> None:
        for each in self._segmenters_for(number):
            each.move_to_disk(number)

    def discard(self, number: int) -> None:
        for each in self._segmenters_for(number):
            each.discard(number)
