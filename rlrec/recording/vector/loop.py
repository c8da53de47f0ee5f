"""`--vector`: the loop that drives batched simulators, a unit at a time."""

import functools
import time

import numpy as np

from rlrec.policies.policy import Policy
from rlrec.recording.loop import Loop
from rlrec.recording.plan import RunPlan
from rlrec.recording.schedule import QUIET_SECONDS, Assignment, EpisodeQueue
from rlrec.recording.vector.actor import Actor, PolicyActor
from rlrec.recording.vector.buffer import VectorBuffer
from rlrec.recording.vector.rollout import Lineup, Rollout
from rlrec.recording.vector.setup import VectorSetup, draws_batches
from rlrec.recording.vector.tracker import EpisodeTracker
from rlrec.writing.encoder import Encoder
from rlrec.writing.segmenter import Segmenter


class VectorLoop(Loop):
    """Records a queue's episodes in a vector environment, one unit at a time.

    A unit is a fixed block of episodes that always run together, and a `Lineup` says which of them
    to run and to record. A setup is one built vector environment with its policy.
    """

    def __init__(self, plan: RunPlan, encoder: Encoder, segmenter: Segmenter) -> None:
        super().__init__()
        self._plan, self._encoder, self._segmenter = plan, encoder, segmenter
        self._setup: VectorSetup | None = None
        """The setup that the current tracker and buffer belong to."""

    def flush(self) -> None:
        if self._setup:
            self._tracker.buffer.flush()

    def run(self, queue: EpisodeQueue) -> None:
        while not queue.done and (assignment := queue.take()):
            self._run_unit(assignment, queue)

    def _run_unit(self, assignment: Assignment, queue: EpisodeQueue) -> None:
        setup, actor, lineup = self._prepare(assignment)
        self._record(Rollout(setup, self._tracker, actor, lineup), lineup, queue)

    def _switch_to_setup(self, index: int) -> VectorSetup:
        """Makes setup `index` the current one and returns it. Only that one has a step buffer."""
        plan, setup = self._plan, self._plan.setups[index]
        assert isinstance(setup, VectorSetup)
        if setup is not self._setup:
            self._stack.close()
            buffer = VectorBuffer(setup.lanes, self._encoder, self._segmenter)
            self._stack.enter_context(buffer)
            infos, is_known = plan.options.infos, setup.simulator.has_independent_lanes
            self._tracker = EpisodeTracker(setup.env, setup.mode, buffer, infos, is_known)
            self._setup = setup
        return setup

    def _actor(self, index: int, policy: Policy, is_recording: bool) -> Actor:
        """Returns the actor through which a policy acts in setup `index`."""
        setup = self._switch_to_setup(index)
        if setup.acts_on_device(policy):
            from rlrec.recording.vector.tensor_actor import TensorActor

            return TensorActor(setup, self._tracker, policy, runs_ahead=is_recording)
        may_fail = is_recording and self._plan.options.max_failures > 0
        return PolicyActor(setup, self._tracker, policy, self._plan.idle[index], may_fail)

    def _prepare(self, assignment: Assignment) -> tuple[VectorSetup, Actor, Lineup]:
        """Returns an assignment's setup, its actor, and which episodes to run and to record."""
        plan = self._plan
        assert plan.units is not None
        unit = plan.units.unit_of(assignment.number)
        setup, may_fail = self._switch_to_setup(unit.setup), plan.options.max_failures > 0
        actor = self._actor(unit.setup, setup.policy, is_recording=True)
        numbers = unit.numbers.ravel()
        is_wanted = np.isin(numbers, assignment.numbers)
        # An error ends all that is under way, so then that must not depend on what is wanted.
        runs = np.ones_like(is_wanted) if may_fail else _episodes_to_run(setup, is_wanted)
        own_options = None
        if setup.recipe.reset_options_from:
            own_options = functools.partial(plan.options_of, setup=unit.setup)
        seed, limits = plan.seed_of(unit.numbers.item(0)), np.where(is_wanted, assignment.limit, 0)
        budget = assignment.limit if plan.options.steps else None
        stands_alone = setup.has_lone_episodes and not may_fail
        lineup = Lineup(seed, numbers, limits, runs, unit.setup, own_options, budget, stands_alone)
        return setup, actor, lineup

    def _record(self, rollout: Rollout, lineup: Lineup, queue: EpisodeQueue) -> None:
        """Runs a rollout to its end, and tells the queue now and then which episodes have ended."""
        is_unreported = lineup.limits > 0

        def report() -> None:
            ended = is_unreported & (rollout.steps > 0)
            is_unreported[ended] = False
            if ended.any():
                cut = lineup.numbers[ended & rollout.is_unfinished].tolist()
                queue.finished(lineup.numbers[ended].tolist(), rollout.steps[ended].tolist(), cut)
            while rollout.failures:
                queue.failed(rollout.failures.pop(0))

        report_at = time.monotonic() + QUIET_SECONDS
        for _ in rollout.run():
            if rollout.failures or time.monotonic() > report_at:
                report_at = time.monotonic() + QUIET_SECONDS / 2
                report()
                self._plan.report_steps(rollout.steps_under_way)
                if queue.done:
                    break
        report()
        # An episode that is recorded again must not meet what is left of this recording.
        if self._plan.options.steps:
            self.flush()
        if is_unreported.any():
            self._abandon(lineup.numbers[is_unreported].tolist())

    def _abandon(self, numbers: list[int]) -> None:
        """Closes the step buffer, and drops all that is held of these unended episodes."""
        self._setup = None
        self._stack.close()
        for number in numbers:
            self._segmenter.discard(number)


def _episodes_to_run(setup: VectorSetup, is_wanted: np.ndarray) -> np.ndarray:
    """Flags the wanted episodes of a block that runs together, and any that can affect them."""
    if setup.has_lone_episodes:
        return is_wanted
    if not (setup.simulator.has_independent_lanes and draws_batches(setup.policy)):
        return np.ones_like(is_wanted)
    # Random actions go by the step of the unit, so the episodes before one in its lane count.
    by_lane = is_wanted.reshape(-1, 1 if setup.simulator.has_alike_lanes else setup.lanes)
    return np.logical_or.accumulate(by_lane[::-1])[::-1].ravel()
