"""The driver: it runs a step loop over a queue of episodes, and passes on their segments.

The loops differ only in how they get steps out of environments. Conditions, sources, workers,
shards and a resume all lie above this module, and know of no loop.
"""

import contextlib
from collections.abc import Callable
from typing import Protocol, Self

from rlrec.datasets.journal.segment import Segment
from rlrec.recording.gate import Gate, JudgedQueue
from rlrec.recording.plan import RunPlan
from rlrec.recording.scalar.loop import ScalarLoop
from rlrec.recording.schedule import EpisodeQueue, SearchQueue
from rlrec.writing.encoder import Encoder
from rlrec.writing.segmenter import Segmenter


class Loop(Protocol):
    """Turns assignments into steps for a segmenter. At its exit it passes on what has ended."""

    def __enter__(self) -> Self: ...
    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None: ...
    def run(self, queue: EpisodeQueue) -> None:
        """Records episodes until the queue has no more, and tells it how each went."""

    def flush(self) -> None:
        """Returns once the segmenter has every episode that has ended."""

    def check_reset(self) -> None:
        """Warns if a seed and the same actions do not give the same episode again."""

    def check_constructor(self) -> None:
        """Once the run is done, warns if a second instance of an environment is not the same."""


def loop_for(plan: RunPlan, encoder: Encoder, segmenter: Segmenter) -> Loop:
    if plan.loop:
        return plan.loop(encoder, segmenter)
    if not plan.options.vector:
        return ScalarLoop(plan, encoder, segmenter)
    from rlrec.recording.vector.loop import VectorLoop  # most runs need not wait for it

    return VectorLoop(plan, encoder, segmenter)


class Driver:
    """The stages from the step loop to segments, as one process runs them."""

    def __init__(self, plan: RunPlan, scratch: str, emit: Callable[[Segment], None]) -> None:
        self._plan = plan
        self._gate = Gate(plan, scratch, emit) if plan.options.has_conditions else None
        self._judged: JudgedQueue | None = None
        segmenter = plan.segmenter(scratch, self._gate.add if self._gate else emit)
        with contextlib.ExitStack() as stack:
            stack.callback(self._deliver_verdicts)
            self.loop = stack.enter_context(loop_for(plan, plan.encoder(), segmenter))
            self._stack = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.__exit__(*exception)  # type: ignore[arg-type]

    def record(
        self, queue: SearchQueue, around: Callable[[EpisodeQueue], EpisodeQueue] = lambda each: each
    ) -> None:
        """Record all that `queue` hands out, and pass it on. The loop meets it inside `around`."""
        if self._gate:
            self._judged = JudgedQueue(queue, self._gate, self.loop.flush, self._plan)
        self.loop.run(around(self._plan.around(self._judged or queue)))
        self.loop.flush()

    def _deliver_verdicts(self) -> None:
        """So that a run that is stopped need not attempt those episodes again."""
        if self._judged:
            self._judged.deliver()
