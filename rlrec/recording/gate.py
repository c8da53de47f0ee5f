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
    """Tests recorded episodes against conditions such as --min-return, and emits those that pass.

    Episodes arrive in segments, which are encoded groups of whole episodes. A draft is an episode
    that ran without rendering, only to be tested, and is never emitted. The gate runs in the
    packing thread, and leaves its `verdicts` for the step loop's thread.
    """

    def __init__(self, plan: RunPlan, scratch: str, emit: Callable[[Segment], None]) -> None:
        self._plan, self._scratch, self._emit = plan, scratch, emit
        self._predicate = Predicate(plan.options)
        # Only costs depend on a source's recipe.
        sources = [] if plan.options.max_cost is None else plan.sources()
        self._manifest = Manifest(plan.spaces(), sources)
        self.verdicts: deque[tuple[int, int, bool]] = deque()
        """Each episode's number and steps, and whether it meets the conditions."""
        self.drafts: set[int] = set()
        """The numbers of the episodes that run as drafts, with blank frames. None is emitted."""
        self._attempts_without_success: Counter[int] = Counter()
        self._sources_with_success: set[int] = set()

    def add(self, segment: Segment) -> None:
        """Emits the segment's episodes that meet the conditions, and notes each verdict."""
        numbers, view = np.array(segment.header["numbers"]), view_of(segment)
        with segment.payload:
            contents = Contents(view, self._manifest)
            self._check_success_is_reported(view)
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
        """Encodes the episodes of a view, which have these numbers, as a new segment."""
        builder = SegmentBuilder(self._scratch)
        for _, block in view.step_blocks():
            builder.add_steps(block)
        return builder.finish(numbers.tolist(), view.read_episodes(0, len(view)))

    def _check_success_is_reported(self, view: View) -> None:
        """Raises or warns if episodes are kept by success, but a source never reports it."""
        options = self._plan.options
        if options.success is None:
            return
        sources = view.column(SOURCES).values.tolist()
        if Outcomes(view).success_path:
            self._sources_with_success.update(sources)
        self._attempts_without_success.update(
            each for each in sources if each not in self._sources_with_success
        )
        for source, count in self._attempts_without_success.items():
            if source in self._sources_with_success or (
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
    """Wraps a queue of episodes, and reports each to it only once the `Gate` has tested it.

    If the run renders frames, each episode first runs as a draft, without rendering. A draft that
    meets the run's conditions is handed out again, to be recorded with its frames.
    """

    def __init__(
        self, inner: SearchQueue, gate: Gate, flush: Callable[[], None], plan: RunPlan
    ) -> None:
        self._inner, self._gate, self._flush, self._notify = inner, gate, flush, plan.notify
        self._drafts_first = plan.can_skip_frames
        self._unjudged = 0
        self._drafts_to_render: dict[int, Assignment] = {}
        """The drafts that qualify, by their numbers, each with the assignment that it came in."""
        self._running_drafts: dict[int, Assignment] = {}
        self._draft_steps: dict[int, int] = {}

    @property
    def done(self) -> bool:
        if self._gate.verdicts:
            self.deliver()
        return self._inner.done

    def take(self) -> Assignment | None:
        """Returns the next assignment. If there is none, it first waits for pending verdicts."""
        if self._gate.verdicts:
            self.deliver()
        if (assignment := self._next()) is None and self._unjudged:
            self._flush()
            self.deliver()
            assignment = self._next()
        return assignment

    def _next(self) -> Assignment | None:
        """Returns the next assignment. Drafts that qualify come first, to be run with frames."""
        if self._drafts_to_render:
            first = next(iter(self._drafts_to_render.values()))
            numbers = [each for each in first.numbers if self._drafts_to_render.pop(each, None)]
            return first.only(numbers)
        assignment = self._inner.take()
        if assignment and self._drafts_first:
            self._running_drafts |= dict.fromkeys(assignment.numbers, assignment)
            self._gate.drafts.update(assignment.numbers)
            return assignment._replace(is_draft=True)
        return assignment

    def finished(self, numbers: list[int], lengths: list[int], cut: Sequence[int] = ()) -> None:
        """Only counts these episodes. `deliver` reports them once they have their verdicts."""
        self._unjudged += len(numbers)

    def rejected(self, number: int) -> None:
        self._inner.rejected(number)

    def failed(self, failure: Failure) -> None:
        self._running_drafts.pop(failure.episode, None)
        self._gate.drafts.discard(failure.episode)
        self._inner.failed(failure)

    def deliver(self) -> None:
        """Reports the gate's verdicts to the inner queue, or queues passed drafts to render."""
        while self._gate.verdicts:
            number, steps, meets = self._gate.verdicts.popleft()
            self._unjudged -= 1
            draft = self._running_drafts.pop(number, None)
            self._gate.drafts.discard(number)
            if draft and meets:
                self._drafts_to_render[number] = draft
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
    """Adapts a --where function to drafts, which are episodes that ran without rendering.

    If the function asks for a frame or raises, the draft passes, to be tested once it is rendered.
    """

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
    """An unrendered episode's observations. Any key but "state" raises `_NeedsFrames`."""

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
