"""`--vector`: the loop that drives a batched simulator."""

import inspect
import time
from typing import Any

import numpy as np

from rlrec.base.errors import USERS_ERRORS, RlrecError, UsageError, describe_error
from rlrec.envs.vector import DISABLED, split_infos
from rlrec.recording.plan import RunPlan
from rlrec.recording.schedule import NO_LIMIT, Schedule
from rlrec.recording.setup import SAFETY_CAP
from rlrec.recording.vector.actor import VectorActor
from rlrec.recording.vector.buffer import VectorBuffer
from rlrec.recording.vector.setup import VectorSetup
from rlrec.recording.vector.tracker import EpisodeTracker
from rlrec.values.snapshot import snapshot
from rlrec.writing.encoder import Encoder
from rlrec.writing.segmenter import Segmenter
from rlrec.writing.sink import Sink

_REPORT_SECONDS = 0.1
_KEEPS_OPTIONS = "CartPoleVectorEnv"
"""The one simulator that is known to use the options of a reset in its automatic resets too."""
_NONE_ENDED = np.zeros((3, 0), np.int64)


def record_vector(schedule: Schedule, plan: RunPlan, sink: Sink, scratch: str) -> None:
    """A resume runs the simulator from its start again, and keeps only what is missing."""
    run_simulator(schedule, plan, plan.encoder(), plan.segmenter(scratch, sink.add))
    if schedule.next_is_too_long:  # and a simulator cannot record one episode again
        sink.cut(schedule.settled, schedule.steps_left)
        schedule.finished_together(np.array([schedule.steps_left]), np.array([True]))


def run_simulator(
    schedule: Schedule, plan: RunPlan, encoder: Encoder, segmenter: Segmenter
) -> None:
    """Run the simulator from its start, and give the segmenter the episodes of the schedule."""
    (setup,) = plan.setups
    assert isinstance(setup, VectorSetup)
    with VectorBuffer(setup.lanes, encoder, segmenter) as buffer:
        try:
            VectorLoop(setup, buffer).run(schedule)
        except (RlrecError, OSError):
            raise
        except USERS_ERRORS as error:
            problem = f"The simulator or the policy raised {describe_error(error)}."
            raise RlrecError(problem) from error


class VectorLoop:
    def __init__(self, setup: VectorSetup, buffer: VectorBuffer) -> None:
        self._setup, self._cap = setup, setup.cap
        self._ended = [_NONE_ENDED]
        """The episodes that the schedule has not taken: number, length and whether unfinished."""
        self._tracker = EpisodeTracker(
            setup.env, setup.mode, buffer, setup.recipe.infos, self._ended.append
        )
        self._all_lanes = np.arange(self._tracker.count)
        keeps_options = type(getattr(setup.env, "unwrapped", None)).__name__ == _KEEPS_OPTIONS
        if setup.recipe.reset_options and setup.mode != DISABLED and not keeps_options:
            raise UsageError(
                "--reset-option would reach only the simulator's first reset, and not the "
                "automatic ones that start most episodes. Drop --vector, or use --env-arg."
            )

    def run(self, schedule: Schedule) -> None:
        """Step until the schedule is done, or has only the end of one episode left to cut off."""
        env, tracker = self._setup.env, self._tracker
        schedule.forget_unsettled()
        tracker.wanted, actor = (
            range(schedule.settled, schedule.stop),
            VectorActor(self._setup, tracker),
        )
        takes_seed = "seed" in inspect.signature(env.reset).parameters
        seeding = {"seed": self._setup.simulator_seed} if takes_seed else {}
        observations, infos = self._reset(self._all_lanes, **seeding)
        steps_to_go, report_at = schedule.steps + schedule.steps_left, 0.0
        while not (schedule.done or schedule.next_is_too_long):
            actions, outputs = actor.act(observations, infos)
            actions_copy = tracker.copy_actions(actions)
            observations, *_, infos = result = env.step(actions)
            ended = tracker.step(actions_copy, result, outputs)
            longest = tracker.lengths.max()
            capped = self._cut_at_cap() if longest >= (self._cap or NO_LIMIT) else ended[:0]
            if tracker.mode == DISABLED and (len(ended) or len(capped)):
                observations, infos = self._reset_ended(np.union1d(ended, capped), infos)
            elif len(capped) and (tracker.numbers < 0).all():  # they might never reset unasked
                observations, infos = self._reset(self._all_lanes)
            steps_to_go -= tracker.count
            may_be_done = steps_to_go <= 0 or tracker.started >= schedule.stop
            if not may_be_done and time.monotonic() < report_at:
                continue
            report_at = time.monotonic() + _REPORT_SECONDS
            if self._ended[1:] or may_be_done:
                self._report(schedule)
            schedule.report_steps(int(tracker.lengths[tracker.numbers >= 0].sum()))
            if longest >= schedule.steps_left > 0:  # the budget may end inside the oldest episode
                oldest = (tracker.numbers == schedule.settled) & (
                    tracker.lengths >= schedule.steps_left
                )
                tracker.cut(np.flatnonzero(oldest), unfinished=True)
                self._report(schedule)

    def _report(self, schedule: Schedule) -> None:
        ended = np.concatenate(self._ended, axis=1)
        ended = ended.take(np.argsort(ended[0]), axis=1)
        numbers, lengths, unfinished = ended
        in_order = numbers == schedule.settled + np.arange(len(numbers))
        taken = schedule.finished_together(lengths[in_order], unfinished[in_order] > 0)
        self._ended[:] = [ended[:, taken:]]

    def _cut_at_cap(self) -> np.ndarray:
        tracker = self._tracker
        capped = np.flatnonzero(
            (tracker.lengths >= (self._cap or NO_LIMIT)) & (tracker.numbers >= 0)
        )
        if len(capped) and self._cap == SAFETY_CAP:
            self._setup.notify_of_safety_cap(int(tracker.numbers[capped[0]]))
        tracker.cut(capped, unfinished=False)
        return capped

    def _reset(self, lanes: np.ndarray, **arguments: Any) -> tuple[Any, Any]:
        options = snapshot(self._setup.recipe.reset_options)
        if len(lanes) < len(self._all_lanes):
            options["reset_mask"] = np.isin(self._all_lanes, lanes)
        result = self._setup.env.reset(**arguments, **({"options": options} if options else {}))
        self._tracker.reset(lanes, *result)
        return result

    def _reset_ended(self, lanes: np.ndarray, step_infos: Any) -> tuple[Any, Any]:
        """For a simulator that does not reset by itself. Other lanes keep their step's info."""
        count = len(self._all_lanes)
        observations, reset_infos = self._reset(lanes)
        infos = split_infos(step_infos, range(count), count)
        for lane, info in zip(lanes, split_infos(reset_infos, lanes.tolist(), count)):
            infos[lane] = info
        return observations, infos if any(infos) else {}
