"""The loop that feeds a compiled rollout with episodes, and stores the steps that it returns."""

import itertools
import time
from collections import defaultdict, deque

import jax
import numpy as np

from rlrec.base.tree import flatten
from rlrec.envs.batched.batches import split_infos
from rlrec.envs.functional.lanes import FunctionalLanes
from rlrec.recording.compiled.program import (
    MAX_EPISODE_STEPS,
    QUEUE_DEPTH,
    CompiledRollout,
    Episodes,
    Settings,
    Steps,
)
from rlrec.recording.plan import RunPlan
from rlrec.recording.schedule import Assignment, EpisodeQueue
from rlrec.recording.setup import SAFETY_CAP
from rlrec.recording.vector.buffer import LANES
from rlrec.recording.vector.loop import VectorLoop
from rlrec.recording.vector.setup import VectorSetup
from rlrec.values import columns
from rlrec.values.snapshot import snapshot_info
from rlrec.writing.encoder import Encoder, Start
from rlrec.writing.segmenter import Segmenter

_CALL_SECONDS = 0.5
"""Calls of the rollout grow until they take about this long. Their length changes no episode."""


class _LaneQueues:
    """The episodes that wait to run in each lane (sub-environment), in order."""

    def __init__(self, lanes: int) -> None:
        # The last row stays empty, for a lane that has taken all the others.
        self._table = np.full((len(Episodes._fields), QUEUE_DEPTH + 1, lanes), -1, np.int32)
        self.counts = np.zeros(lanes, int)

    def add(self, lanes: np.ndarray, episodes: Episodes) -> None:
        """Appends one episode to the queue of each of `lanes`."""
        for rows, values in zip(self._table, episodes):
            rows[self.counts[lanes], lanes] = values
        self.counts[lanes] += 1

    def episodes(self) -> Episodes:
        return Episodes(*self._table)

    def remove_first(self, taken: np.ndarray) -> None:
        places = np.minimum(np.arange(QUEUE_DEPTH + 1)[:, None] + taken, QUEUE_DEPTH)
        self._table = self._table[:, places, np.arange(len(taken))]
        self.counts -= taken


class CompiledLoop(VectorLoop):
    """Records JAX simulators through compiled rollouts, wherever their policies can be compiled.

    A setup is one simulator with its policy, and a lane is a sub-environment. An assignment has at
    most one episode for each lane. No episode affects another, so a lane goes straight on with its
    episode of a later assignment, and never waits for the others.
    """

    def __init__(self, plan: RunPlan, encoder: Encoder, segmenter: Segmenter) -> None:
        super().__init__(plan, encoder, segmenter)
        self._set_aside: dict[int, deque[Assignment]] = defaultdict(deque)
        """For each setup, the assignments that were taken while another setup was running."""

    def run(self, queue: EpisodeQueue) -> None:
        self._set_aside.clear()
        while not queue.done and (any(self._set_aside.values()) or self._take(queue)):
            firsts = ((each[0].number, index) for index, each in self._set_aside.items() if each)
            setup = self._switch_to_setup(index := min(firsts)[1])
            if setup.traced_policy:
                self._run_compiled(setup, index, queue)
            else:
                self._run_unit(self._set_aside[index].popleft(), queue)

    def _take(self, queue: EpisodeQueue) -> bool:
        """Sets aside the queue's next assignment, and returns whether there was one."""
        if assignment := queue.take():
            self._set_aside[self._plan.setup_of(assignment.number)].append(assignment)
        return assignment is not None

    def _fill(self, waiting: _LaneQueues, index: int, queue: EpisodeQueue) -> None:
        """Adds assignments of one setup to the lanes' queues, as many as there are and fit."""
        own, most = self._set_aside[index], QUEUE_DEPTH * len(self._plan.setups)
        while waiting.counts.max() < QUEUE_DEPTH:
            while not own:
                if sum(map(len, self._set_aside.values())) >= most or not self._take(queue):
                    return
            assignment, plan = own.popleft(), self._plan
            assert plan.units is not None
            if plan.options.steps:  # an episode that is recorded again must not meet its first try
                self.flush()
            (in_round,) = plan.units.unit_of(assignment.number).numbers
            lanes = in_round.searchsorted(assignment.numbers)
            seeds = plan.seed_of(in_round.item(0)) + lanes
            waiting.add(
                lanes, Episodes(in_round[lanes], seeds, min(assignment.limit, MAX_EPISODE_STEPS))
            )

    def _run_compiled(self, setup: VectorSetup, index: int, queue: EpisodeQueue) -> None:
        """Records one setup's episodes until the queue is done, or has no more of them for now."""
        assert isinstance(setup.env, FunctionalLanes) and setup.traced_policy
        limit, recipe = min(setup.cap or MAX_EPISODE_STEPS, MAX_EPISODE_STEPS), setup.recipe
        settings = Settings(limit, recipe.end_on_success, self._plan.options.infos)
        rollout = CompiledRollout(setup.env, setup.traced_policy, settings)
        self._tracker.buffer.usual_start = Start(None, index, task=recipe.task)
        waiting, carried, count = _LaneQueues(setup.lanes), rollout.idle(), 1
        unstored: Steps | None = None
        running = np.empty(0, int)
        while not queue.done:
            self._fill(waiting, index, queue)
            if not (len(running) or waiting.counts.any()):
                if unstored is None:
                    return
                self._store(unstored, setup, queue)
                unstored = None
                continue
            started = time.monotonic()
            advanced = rollout.advance(carried, waiting.episodes(), min(count, rollout.max_steps))
            if unstored:  # while the device takes the next steps
                self._store(unstored, setup, queue)
            carried, stepped = advanced.carried, int(advanced.count)
            waiting.remove_first(np.asarray(advanced.taken))
            unstored = jax.tree.map(lambda rows: np.asarray(rows)[:stepped], advanced.steps)  # noqa: B023
            numbers, steps = np.asarray(carried.episodes.numbers), np.asarray(carried.steps)
            running = numbers[numbers >= 0]
            self._plan.report_steps(int(steps[numbers >= 0].sum()))
            seconds = time.monotonic() - started
            count = max(1, min(8 * count, int(stepped * _CALL_SECONDS / max(seconds, 1e-6))))
        if unstored:
            self._abandon(np.unique(unstored.numbers[unstored.numbers >= 0]).tolist())

    def _store(self, steps: Steps, setup: VectorSetup, queue: EpisodeQueue) -> None:
        """Gives some steps of all lanes to the buffer, and tells the queue which episodes ended."""
        buffer, numbers = self._tracker.buffer, steps.numbers.astype(np.int64)
        if steps.reset_infos:
            firsts = np.nonzero((steps.lengths == 1) & (numbers >= 0))
            infos, count = (
                jax.tree.map(lambda rows: rows[firsts], steps.reset_infos),
                len(firsts[0]),
            )
            for number, info in zip(
                numbers[firsts].tolist(), split_infos(infos, range(count), count)
            ):
                buffer.starts[number] = buffer.usual_start._replace(reset_info=snapshot_info(info))
        rows = {columns.REWARDS: steps.rewards} | flatten(steps.infos, columns.INFOS)
        rows |= flatten(steps.observations, columns.OBSERVATIONS)
        rows |= flatten(steps.actions, columns.ACTIONS)
        for root, outputs in steps.outputs.items():
            rows |= flatten(outputs, root)

        ended = times, lanes = np.nonzero((steps.terminateds | steps.truncateds) & (numbers >= 0))
        ends = flatten(steps.next_observations, columns.FINAL_OBSERVATIONS)
        ends |= {columns.TERMINATEDS: steps.terminateds, columns.TRUNCATEDS: steps.truncateds}
        ends = {path: values[ended] for path, values in ends.items()}
        ends |= {LANES: lanes, columns.SEEDS: steps.seeds[ended].astype(np.int64)}
        ends[columns.UNFINISHED] = is_unfinished = steps.is_unfinished[ended]
        ended_numbers, lengths = numbers[ended], steps.lengths[ended]

        # Episodes begin only in the first step of a call, or in the step after an end.
        cuts = np.unique([0, *(np.unique(times) + 1), len(numbers)])
        stretches = itertools.pairwise(zip(cuts.tolist(), times.searchsorted(cuts).tolist()))
        for (start, first_end), (stop, last_end) in stretches:
            buffer.add_steps(
                numbers[start], {path: each[start:stop] for path, each in rows.items()}
            )
            if last_end > first_end:
                buffer.add_ends({path: each[first_end:last_end] for path, each in ends.items()})
        if setup.cap == SAFETY_CAP and len(capped := ended_numbers[lengths == SAFETY_CAP]):
            setup.notify_of_safety_cap(int(capped[0]))
        if len(lengths):
            cut = ended_numbers[is_unfinished].tolist()
            queue.finished(ended_numbers.tolist(), lengths.tolist(), cut)
