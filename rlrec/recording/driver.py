"""The driver: it runs a step loop over a queue of episodes, and passes on their segments.

The loops differ only in how they get steps out of environments. Conditions, sources, workers,
shards and a resume all lie above this module, and know of no loop.
"""

from collections.abc import Callable
from typing import Self

from rlrec.datasets.journal.segment import Segment
from rlrec.recording.gate import Gate, JudgedQueue
from rlrec.recording.loop import Loop
from rlrec.recording.plan import RunPlan
from rlrec.recording.scalar.loop import ScalarLoop
from rlrec.recording.schedule import EpisodeQueue, SearchQueue
from rlrec.writing.encoder import Encoder
from rlrec.writing.segmenter import Segmenter


def loop_for(plan: RunPlan, encoder: Encoder, segmenter: Segmenter) -> Loop:
    """Returns the plan's own step loop, or else the one for single or vector environments."""
    if plan.loop:
        return plan.loop(encoder, segmenter)
    if not plan.options.vector:
        return ScalarLoop(plan, encoder, segmenter)
    # Most runs need not wait for these imports.
    if any(setup.traced_policy for setup in plan.setups):
        from rlrec.recording.compiled.loop import CompiledLoop

        return CompiledLoop(plan, encoder, segmenter)
    from rlrec.recording.vector.loop import VectorLoop

    return VectorLoop(plan, encoder, segmenter)


class Driver:
    """Runs a plan's step loop in this process, and passes the recorded episodes to `emit`.

    They leave as segments, which are encoded groups of whole episodes. If the run has conditions,
    such as --min-return, a `Gate` first drops the episodes that fail them.
    """

    def __init__(self, plan: RunPlan, scratch: str, emit: Callable[[Segment], None]) -> None:
        self._plan = plan
        self._gate = Gate(plan, scratch, emit) if plan.options.has_conditions else None
        self._judged: JudgedQueue | None = None
        segmenter = plan.segmenter(scratch, self._gate.add if self._gate else emit)
        self.loop = loop_for(plan, plan.encoder(), segmenter)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            self.loop.__exit__(*exception)
        finally:
            if self._judged:  # so that a stopped run need not attempt again what has been judged
                self._judged.deliver()

    def record(
        self, queue: SearchQueue, around: Callable[[EpisodeQueue], EpisodeQueue] = lambda each: each
    ) -> None:
        """Records each episode that `queue` hands out. `around` can wrap the loop's queue."""
        if self._gate:
            self._judged = JudgedQueue(queue, self._gate, self.loop.flush, self._plan)
        self.loop.run(around(self._plan.around(self._judged or queue)))
        self.loop.flush()
