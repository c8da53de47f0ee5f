"""The stages from the step loop to segments, as one process runs them."""

import contextlib
from collections.abc import Callable
from typing import Self

from rlrec.datasets.journal.segment import Segment
from rlrec.recording.gate import Gate, JudgedQueue
from rlrec.recording.plan import RunPlan
from rlrec.recording.scalar.buffer import ScalarBuffer
from rlrec.recording.scalar.loop import ScalarLoop
from rlrec.recording.schedule import EpisodeQueue, SearchQueue


class ScalarRecorder:
    def __init__(self, plan: RunPlan, scratch: str, emit: Callable[[Segment], None]) -> None:
        self._plan, options = plan, plan.options
        self._gate = Gate(plan, scratch, emit) if options.has_conditions else None
        self._judged: JudgedQueue | None = None
        segmenter = plan.segmenter(scratch, self._gate.add if self._gate else emit)
        with contextlib.ExitStack() as stack:
            stack.callback(self._deliver_verdicts)
            may_drop = options.has_conditions or bool(options.steps)
            self._buffer = stack.enter_context(ScalarBuffer(plan.encoder(), segmenter, may_drop))
            self.loop = ScalarLoop(plan, self._buffer)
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
            self._judged = JudgedQueue(queue, self._gate, self._buffer.flush, self._plan)
        self.loop.run(around(self._plan.around(self._judged or queue)))
        self._buffer.flush()

    def _deliver_verdicts(self) -> None:
        """So that a run that is stopped need not attempt those episodes again."""
        if self._judged:
            self._judged.deliver()
