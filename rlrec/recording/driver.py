"""The driver: it runs a step loop over a queue of episodes, and passes on their segments.

The loops differ only in how they get steps out of environments. Conditions, sources, workers,
shards and a resume all lie above this module, and know of no loop.
"""

import contextlib
from collections.abc import Callable
from typing import Protocol, Self, cast

from rlrec.datasets.journal.segment import Segment
from rlrec.recording.gate import Gate, JudgedQueue
from rlrec.recording.plan import RunPlan
from rlrec.recording.scalar.loop import ScalarLoop
from rlrec.recording.schedule import EpisodeQueue, SearchQueue
from rlrec.writing.encoder import Encoder
from rlrec.writing.segmenter import Segmenter


class Loop(Protocol):
    """A step loop: it runs a queue's episodes and gives their steps to a segmenter."""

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
        return cast(Loop, plan.loop(encoder, segmenter))
    if not plan.options.vector:
        return ScalarLoop(plan, encoder, segmenter)
    from rlrec.recording.vector.loop import VectorLoop  # most runs need not wait for it

    return VectorLoop(plan, encoder, segmenter)


class Driver:
    """Runs a plan's step loop in this process, and emits the episodes to keep as segments."""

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
        """Records all that `queue` hands out. `around` can wrap the queue as the loop sees it."""
        if self._gate:
            self._judged = JudgedQueue(queue, self._gate, self.loop.flush, self._plan)
        self.loop.run(around(self._plan.around(self._judged or queue)))
        self.loop.flush()

    def _deliver_verdicts(self) -> None:
        """Tells the queue what has been judged, so that a stopped run need not attempt it again."""
        if self._judged:
            self._judged.deliver()
