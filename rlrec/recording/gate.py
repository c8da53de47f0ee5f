"""Judging recorded episodes, so that only those that meet the conditions reach the sink."""

from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from rlrec.base.errors import USERS_ERRORS, UnresumableError
from rlrec.datasets.contents import Contents
from rlrec.datasets.episode import Episode
from rlrec.datasets.journal.segment import Segment, SegmentBuilder
from rlrec.datasets.journal.segment_table import view_of
from rlrec.datasets.manifest import Manifest
from rlrec.datasets.outcomes import Outcomes
from rlrec.datasets.predicate import Predicate
from rlrec.datasets.view import View
from rlrec.recording.plan import RunPlan
from rlrec.recording.schedule import Assignment, Failure, SearchQueue
from rlrec.values.columns import SOURCES
from rlrec.values.types import Batch

ATTEMPTS_TO_TELL_SUCCESS = 10

_WITH_FRAMES = ("observations", "next_observations", "final_observation")


class Gate:
    """Judges segments by the run's conditions, and emits only the episodes that meet them.

    It runs in the packing thread, and leaves its verdicts for the loop's thread.
    """

    def __init__(self, plan: RunPlan, scratch: str, emit: Callable[[Segment], None]) -> None:
        self._plan, self._scratch, self._emit = plan, scratch, emit
        self._predicate = Predicate(plan.options)
        self._manifest = Manifest(plan.spaces(), [])
        self.verdicts: deque[tuple[int, int, bool]] = deque()
        """Each episode's number and steps, and whether it meets the conditions."""
        self.drafts: set[int] = set()
        """The numbers of the episodes that run as drafts, with blank frames. None is emitted."""
        self._without_success: Counter[int] = Counter()
        self._tell_success: set[int] = set()

    def add(self, segment: Segment) -> None:
        numbers, view = np.array(segment.header["numbers"]), view_of(segment)
        with segment.payload:
            contents = Contents(view, self._manifest)
            self._check_success_is_told(view)
            meets = self._predicate.meet_built_in(contents)
            is_draft = np.isin(numbers, list(self.drafts.copy()))
            keep = self._predicate.meet_functions(contents, meets & ~is_draft)
            # A filter can move the frames anywhere in the observation.
            if (meets & is_draft).any() and "observations" not in self._plan.chain.changes:
                meets = self._predicate.meet_functions(contents, meets & is_draft, may_qualify)
            if keep.any():
                self._emit(self._segment_of(view.select(keep), numbers[keep]))
        verdicts = np.where(is_draft, meets, keep).tolist()
        self.verdicts.extend(zip(numbers.tolist(), view.lengths.tolist(), verdicts))

    def _segment_of(self, view: View, numbers: np.ndarray) -> Segment:
        builder = SegmentBuilder(self._scratch)
        for _, block in view.step_blocks():
            builder.add_steps(block)
        return builder.finish(numbers.tolist(), view.read_episodes(0, len(view)))

    def _check_success_is_told(self, view: View) -> None:
        """Stops a search by success, or warns, if a source's infos never tell success."""
        options = self._plan.options
        if options.success is None:
            return
        sources = view.column(SOURCES).values.tolist()
        if Outcomes(view).success_path:
            self._tell_success.update(sources)
        self._without_success.update(each for each in sources if each not in self._tell_success)
        for source, count in self._without_success.items():
            if source in self._tell_success or (
                options.success and count < ATTEMPTS_TO_TELL_SUCCESS
            ):
                continue
            problem = (
                f"{self._plan.name_of(source)} does not report success: no info so far has had "
                "is_success or success at its top level, or at that of an agent. Keep episodes by "
                "--min-return, --ended or --where instead."
            )
            if not options.max_attempts:
                raise UnresumableError(
                    f"{problem} If only a success has the key, add --max-attempts."
                )
            self._plan.notify("no success", problem)


class JudgedQueue:
    """Tells a queue how an episode went only once the gate has judged it.

    If frames are rendered, an episode is first run as a draft, and again if it qualifies.
    """

    def __init__(
        self, inner: SearchQueue, gate: Gate, flush: Callable[[], None], plan: RunPlan
    ) -> None:
        self._inner, self._gate, self._flush, self._notify = inner, gate, flush, plan.notify
        self._drafts_first = all(each.recipe.renders for each in plan.setups)
        self._unjudged = 0
        self._to_render: dict[int, Assignment] = {}
        """The drafts that qualify, by their numbers, each with the assignment that it came in."""
        self._taken: dict[int, Assignment] = {}
        self._draft_steps: dict[int, int] = {}

    @property
    def done(self) -> bool:
        if self._gate.verdicts:
            self.deliver()
        return self._inner.done

    def take(self) -> Assignment | None:
        if self._gate.verdicts:
            self.deliver()
        if (assignment := self._next()) is None and self._unjudged:
            self._flush()
            self.deliver()
            assignment = self._next()
        return assignment

    def _next(self) -> Assignment | None:
        """Returns the next assignment. Drafts that qualify come first, to be run with frames."""
        if self._to_render:
            first = next(iter(self._to_render.values()))
            numbers = [each for each in first.numbers if self._to_render.pop(each, None)]
            return first.only(numbers)
        assignment = self._inner.take()
        if assignment and self._drafts_first:
            self._taken |= dict.fromkeys(assignment.numbers, assignment)
            self._gate.drafts.update(assignment.numbers)
            return assignment._replace(is_draft=True)
        return assignment

    def finished(self, numbers: list[int], lengths: list[int], cut: Sequence[int] = ()) -> None:
        self._unjudged += len(numbers)

    def failed(self, failure: Failure) -> None:
        self._taken.pop(failure.episode, None)
        self._gate.drafts.discard(failure.episode)
        self._inner.failed(failure)

    def deliver(self) -> None:
        """Tells the inner queue the verdicts that the gate has reached so far."""
        while self._gate.verdicts:
            number, steps, meets = self._gate.verdicts.popleft()
            self._unjudged -= 1
            draft = self._taken.pop(number, None)
            self._gate.drafts.discard(number)
            if draft and meets:
                self._to_render[number] = draft
                self._draft_steps[number] = steps
                continue
            if self._draft_steps.pop(number, steps) != steps:
                self._drafts_first = False
                self._notify(
                    "drafts differ",
                    f"Episode {number} went another way when it was run again to be rendered. It "
                    "is judged as it is stored, and from now on every attempt is rendered.",
                )
            if meets:
                self._inner.finished([number], [steps])
            else:
                self._inner.rejected(number)


class _NeedsFrames(BaseException):
    """A condition asked for a draft's frames. It is no `Exception`, which the user might catch."""


def may_qualify(function: Callable[[Any], object]) -> Callable[[Episode], object]:
    """Wraps a --where function for drafts, so that it accepts any whose frames it asks for."""

    def ask(episode: Episode) -> object:
        try:
            return function(_Draft(episode))
        except (*USERS_ERRORS, _NeedsFrames):
            return True

    return ask


class _Draft:
    """An episode whose frames are not rendered yet. Asking for them raises `_NeedsFrames`."""

    def __init__(self, episode: Episode) -> None:
        self._episode = episode

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._episode, name)
        return _StateOnly(value) if name in _WITH_FRAMES else value

    def __len__(self) -> int:
        return len(self._episode)

    def __getitem__(self, steps: object) -> NoReturn:
        raise _NeedsFrames


class _StateOnly(Mapping[str, Any]):
    def __init__(self, observations: Mapping[str, Batch]) -> None:
        self._observations = observations

    def __getitem__(self, key: str) -> Any:
        if key != "state":
            raise _NeedsFrames
        return self._observations[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._observations)

    def __len__(self) -> int:
        return len(self._observations)
