"""Running one unit of a batched simulator: some rounds, each with an episode in every lane."""

import itertools
import operator
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from rlrec.base.errors import USERS_ERRORS, RlrecError
from rlrec.base.generators import seed_globals
from rlrec.base.tree import map_leaves
from rlrec.base.types import Json
from rlrec.envs.batched.batches import lanes_with_any, split_infos
from rlrec.envs.success import SUCCESS_KEYS
from rlrec.policies.policy import Turn
from rlrec.recording.guarded_env import close_quietly
from rlrec.recording.schedule import NO_LIMIT, Failure, blamed
from rlrec.recording.setup import SAFETY_CAP
from rlrec.recording.starts import EpisodeOptions, task_of
from rlrec.recording.vector.actor import Actor
from rlrec.recording.vector.setup import VectorSetup
from rlrec.recording.vector.tracker import EpisodeTracker
from rlrec.values.types import ResetOptions, VectorInfos
from rlrec.writing.encoder import Start

_STEPS_BETWEEN_BUDGET_CHECKS = 16
OwnOptions = Callable[[int], EpisodeOptions]
"""A function that gives an episode's own reset options by its number."""


class Lineup(NamedTuple):
    """Which episodes of a unit, a fixed block of episodes that run together, to run and record.

    Each array has an item for each episode, ordered by round: first every sub-environment's first
    episode, then every second one, and so on.
    """

    seed: int
    """The seed of the first episode. Those of the others follow without a gap."""
    numbers: np.ndarray
    limits: np.ndarray
    """The most steps to record of each episode, which is 0 for one that is not wanted."""
    runs: np.ndarray
    """Which episodes are run. One that is not wanted may still affect those that are."""
    source: int = 0
    own_options: OwnOptions | None = None
    budget: int | None = None
    """The most steps that the wanted episodes can have together, in their order."""
    stands_alone: bool = False
    """Whether no episode affects another, so that one which is not recorded can be stopped."""


class _NextEpisodes:
    """Hands each sub-environment (lane) the index of its next episode, or -1 if it has no more."""

    def __init__(self, runs: np.ndarray, lanes: int, in_any_lane: bool) -> None:
        """`runs` flags the episodes to run. Without `in_any_lane`, each has a fixed lane."""
        if in_any_lane:
            self._queues = np.append(runs.nonzero()[0], -1)[:, None]
        else:
            places = np.where(runs, np.arange(len(runs)), len(runs)).reshape(-1, lanes)
            self._queues = np.vstack([np.sort(places, axis=0), np.full(lanes, -1)])
            self._queues[self._queues == len(runs)] = -1
        self._in_any_lane, self._taken = in_any_lane, np.zeros(lanes, int)
        self._taken_by_all = 0

    def take(self, lanes: np.ndarray) -> np.ndarray:
        if self._in_any_lane:
            first, self._taken_by_all = self._taken_by_all, self._taken_by_all + len(lanes)
            return self._queues.take(np.arange(first, self._taken_by_all), mode="clip")
        self._taken[lanes] += 1
        return np.asarray(self._queues[self._taken[lanes] - 1, lanes])


class _BatchFailed(Exception):
    """The simulator or the policy raised on a whole batch. The message says which."""


class Rollout:
    """Steps a vector environment until the wanted episodes of a `Lineup` have ended or failed.

    A lane is a sub-environment, and a round is one episode in every lane. The lineup lists a few
    rounds of episodes, and an episode's place is its index there. A lane whose episode ends starts
    its next at once, or waits if it has none. A recording can stop before its episode does, when
    the run's --steps (the budget) are used up. `_cap` is the time limit.
    """

    def __init__(
        self, setup: VectorSetup, tracker: EpisodeTracker, actor: Actor, lineup: Lineup
    ) -> None:
        self._setup, self._simulator, self._tracker = setup, setup.simulator, tracker
        self._actor, self._lineup, self._cap = actor, lineup, setup.cap or NO_LIMIT
        self._all_lanes = np.arange(tracker.count)
        self._seeds = tracker.seeds = np.zeros(tracker.count, np.int64)
        tracker.buffer.usual_start = Start(None, lineup.source, task=setup.recipe.task)
        self._next_episodes = _NextEpisodes(
            lineup.runs, tracker.count, self._simulator.has_alike_lanes
        )
        self._places = self._next_episodes.take(self._all_lanes)
        """The place of each lane's episode in the lineup, or -1 once it has run its last."""
        is_wanted = lineup.limits > 0
        self._recording_numbers = np.where(is_wanted, lineup.numbers, -1)
        """Each episode's number, or -1 if it is not wanted, has ended or has failed."""
        self._wanted_left = int(np.count_nonzero(is_wanted))
        """How many wanted episodes have yet to end."""
        self._episode_limits = np.where(is_wanted, np.minimum(lineup.limits, self._cap), self._cap)
        self._lane_limits = np.full(tracker.count, NO_LIMIT)
        """For each lane, the step at which its recording or its episode is truncated."""
        self._success_ends = np.full(len(is_wanted), NO_LIMIT)
        """For each episode, the step at which --end-on-success truncates it."""
        self.steps = np.zeros_like(lineup.limits)
        """For each episode whose recording has ended, its length."""
        self.is_unfinished = np.zeros_like(is_wanted)
        self.failures: list[Failure] = []

    @property
    def steps_under_way(self) -> int:
        return int(self._tracker.lengths[self._tracker.numbers >= 0].sum())

    def run(self) -> Iterator[None]:
        """Yields after each step, so that the caller can report on it or stop it."""
        seed_globals(self._lineup.seed)
        self._actor.begin_unit(self._lineup.seed)
        while self._wanted_left:
            try:
                self._begin()
                for step in itertools.takewhile(lambda _: self._wanted_left, itertools.count(1)):
                    self._step()
                    if self._lineup.budget and not step % _STEPS_BETWEEN_BUDGET_CHECKS:
                        self._cut_past_budget(self._lineup.budget)
                    yield
            except _BatchFailed as failed:
                self._fail_all(failed)
                continue
            if self._tracker.needs_one_more_step:
                self._step_idly()

    def _step_idly(self) -> None:
        """Takes one more step, since only the step after an end shows a wrong autoreset mode."""
        tracker = self._tracker
        tracker.stop(self._all_lanes)
        try:
            actions = self._actor.idle_batch()
            kept_actions = tracker.copy_actions(actions)
            result = self._simulator.step(actions, tracker.is_running)
        except USERS_ERRORS:  # no episode is lost by it
            close_quietly(self._simulator)
        else:
            tracker.step(kept_actions, result)

    def _begin(self) -> None:
        """Resets the whole simulator, for the round of the earliest episode that is due."""
        self._tracker.stop(self._all_lanes)
        first = int(self._places[self._places >= 0].min())
        first -= first % len(self._all_lanes)
        options = self._setup.recipe.reset_options
        try:
            observations, infos = self._simulator.begin(self._lineup.seed + first, options)
        except USERS_ERRORS as error:
            raise _BatchFailed("the simulator's reset") from error
        self._tracker.see_reset(self._all_lanes, observations, infos)
        self._actor.see_step(infos)
        is_begun = (self._places == first + self._all_lanes) & (self._lineup.own_options is None)
        for lane in self._all_lanes[~is_begun].tolist():  # that reset was not of their episodes
            self._simulator.errors.pop(lane, None)
        self._start(self._all_lanes[is_begun], infos)
        self._restart(self._all_lanes[~is_begun])

    def _step(self) -> None:
        """Steps all lanes once, ends the episodes that are due, and starts the next ones."""
        tracker, simulator = self._tracker, self._simulator
        try:
            actions, outputs, errors = self._actor.act()
        except USERS_ERRORS as error:
            raise _BatchFailed("the policy") from error
        failed = self._fail_each(errors, "at step {} the policy") if errors else []
        kept_actions = tracker.copy_actions(actions)
        try:
            result = simulator.step(actions, tracker.is_running)
        except USERS_ERRORS as error:
            raise _BatchFailed("the simulator's step") from error
        if simulator.errors:
            failed += self._fail_each(simulator.errors, "step {}")
        ended = tracker.step(kept_actions, result, outputs)
        self._actor.see_step(result[-1])
        if self._setup.recipe.end_on_success is not None:
            self._see_successes(result[-1], self._setup.recipe.end_on_success)
        if len(due := ((tracker.lengths >= self._lane_limits) & tracker.is_running).nonzero()[0]):
            ended = np.union1d(ended, self._truncate(due))
        if len(ended):
            self._note_ends(ended)
        if self._wanted_left and (failed or len(ended)):
            self._start_next(np.union1d(ended, failed) if failed else ended)

    def _cut_past_budget(self, budget: int) -> None:
        """Has the next step end each recording whose earlier episodes already fill the budget."""
        lanes, lengths = (self._tracker.numbers >= 0).nonzero()[0], self.steps.copy()
        lengths[self._places[lanes]] = self._tracker.lengths[lanes]
        is_surplus = np.cumsum(lengths) - lengths >= budget
        self._lane_limits[lanes[is_surplus[self._places[lanes]]]] = 0

    def _see_successes(self, infos: VectorInfos, delay: int) -> None:
        """Marks each lane that has just succeeded to be truncated `delay` steps later."""
        tracker = self._tracker
        lanes = np.flatnonzero(
            lanes_with_any(infos, SUCCESS_KEYS, tracker.count) & tracker.is_running
        )
        ends = np.minimum(self._success_ends[self._places[lanes]], tracker.lengths[lanes] + delay)
        self._success_ends[self._places[lanes]] = ends
        self._lane_limits[lanes] = np.minimum(self._lane_limits[lanes], ends)

    def _truncate(self, lanes: np.ndarray) -> np.ndarray:
        """Ends the recordings of lanes that reached a step limit, and returns the lanes now free.

        An episode that only ran out of budget runs on unrecorded, if it can affect others.
        """
        tracker = self._tracker
        self._lane_limits[lanes] = np.minimum(self._success_ends[self._places[lanes]], self._cap)
        has_ended = tracker.lengths[lanes] >= self._lane_limits[lanes]
        ended, over_budget = lanes[has_ended], lanes[~has_ended]
        at_safety_cap = tracker.numbers[ended[tracker.lengths[ended] == SAFETY_CAP]]
        if self._cap == SAFETY_CAP and (at_safety_cap >= 0).any():
            self._setup.notify_of_safety_cap(int(at_safety_cap[at_safety_cap >= 0][0]))
        tracker.cut(ended, unfinished=False)
        tracker.stop(ended)
        # Asking for a final value can disturb a script, and a surplus episode needs none.
        is_surplus = tracker.lengths[over_budget] < self._lineup.limits[self._places[over_budget]]
        tracker.cut(over_budget[is_surplus], unfinished=True, has_value=False)
        tracker.cut(over_budget[~is_surplus], unfinished=True)
        self._note_ends(over_budget)
        self.is_unfinished[self._places[over_budget]] = True
        if not self._lineup.stands_alone:
            return np.asarray(ended)
        tracker.stop(over_budget)
        return lanes

    def _note_ends(self, lanes: np.ndarray) -> None:
        """Notes the lengths of the recordings that have just ended in these lanes."""
        lanes = lanes[self._recording_numbers[self._places[lanes]] >= 0]
        places = self._places[lanes]
        self.steps[places] = self._tracker.lengths[lanes]
        self._recording_numbers[places] = -1
        self._wanted_left -= len(lanes)

    def _start_next(self, lanes: np.ndarray) -> None:
        self._places[lanes] = self._next_episodes.take(lanes)
        self._restart(lanes)

    def _restart(self, lanes: np.ndarray) -> None:
        """Starts the episode that `_places` gives each of these lanes, if there is one."""
        lanes = lanes[self._places[lanes] >= 0]
        if not len(lanes):
            return
        options, own_options = self._setup.recipe.reset_options, self._lineup.own_options
        if own_options is None:
            self._start(lanes, self._reset(lanes, options))
            return
        for alone in lanes[:, None]:
            while (place := self._places[alone].item()) >= 0:
                try:
                    own, as_json, *_ = own_options(self._lineup.numbers.item(place))
                except USERS_ERRORS as error:
                    self._fail_each({alone.item(): error}, "making its reset options")
                    self._places[alone] = self._next_episodes.take(alone)
                else:
                    # The user's function may have drawn random numbers, which a replay does not.
                    seed_globals(self._lineup.seed + place)
                    self._start(alone, self._reset(alone, own or options), as_json)
                    break

    def _reset(self, lanes: np.ndarray, options: ResetOptions) -> VectorInfos:
        """Resets some lanes for their episodes, and returns the infos."""
        seeds = self._places[lanes] + self._lineup.seed
        try:
            observations, infos = self._simulator.restart(lanes, seeds, options)
        except USERS_ERRORS as error:
            raise _BatchFailed("the simulator's reset") from error
        self._tracker.see_reset(lanes, observations, infos)
        return infos

    def _start(self, lanes: np.ndarray, infos: VectorInfos, stored_options: Json = None) -> None:
        """Begins the episodes of lanes that have just been reset, with these infos."""
        tracker, lineup, recipe = self._tracker, self._lineup, self._setup.recipe
        places = self._places[lanes]
        numbers, seeds = self._recording_numbers[places], places + lineup.seed
        tracker.begin(lanes, numbers)
        self._actor.see_starts(lanes, lineup.numbers[places], seeds, infos)
        self._lane_limits[lanes], self._seeds[lanes] = self._episode_limits[places], seeds
        failed = self._fail_each(self._simulator.errors, "reset") if self._simulator.errors else []
        if (infos and tracker.keeps_infos) or stored_options or recipe.task_from:
            usual = tracker.buffer.usual_start
            tasks = self._tasks(lanes, infos) if recipe.task_from else itertools.repeat(usual.task)
            own = zip(numbers.tolist(), seeds.tolist(), tracker.reset_infos(infos, lanes), tasks)
            for number, seed, info, task in own:
                if number >= 0:
                    start = Start(seed, usual.source, info, stored_options, task)
                    tracker.buffer.starts[number] = start
        if failed:
            self._start_next(np.array(failed))

    def _tasks(self, lanes: np.ndarray, infos: VectorInfos) -> Iterator[str | None]:
        """Yields each lane's task by --task-from, or fails its episode and yields None."""
        tracker, turn = self._tracker, Turn()
        for lane, info in zip(lanes.tolist(), split_infos(infos, lanes.tolist(), tracker.count)):
            turn.observation = map_leaves(operator.itemgetter(lane), tracker.observations())
            turn.info = info
            try:
                yield task_of(turn, self._setup.recipe.task_from or "")
            except RlrecError as error:
                self._note_failure(lane, blamed("--task-from", error), error)
                # The lane runs on without being recorded.
                tracker.numbers[lane], self._lane_limits[lane] = -1, self._cap
                yield None

    def _fail_each(self, errors: dict[int, BaseException], culprit: str) -> list[int]:
        """Fails the episodes of the lanes in `errors`, and returns those lanes.

        `culprit` names what raised, with {} for the step.
        """
        lanes = sorted(errors)
        for lane in lanes:
            error = errors.pop(lane)
            self._note_failure(
                lane, blamed(culprit.format(self._tracker.lengths[lane]), error), error
            )
        self._tracker.stop(np.array(lanes))
        return lanes

    def _fail_all(self, failed: _BatchFailed) -> None:
        """Fails every episode under way, since an error of a whole batch blames no one lane."""
        error, lanes = failed.__cause__ or failed, self._all_lanes[self._places >= 0]
        batch = int(self._lineup.numbers[self._places[lanes]].min())
        problem = blamed(f"on a batch of {len(self._all_lanes):,}, {failed}", error)
        for lane in lanes.tolist():
            self._note_failure(lane, problem, error, batch)
        self._tracker.stop(self._all_lanes)
        self._places[lanes] = self._next_episodes.take(lanes)
        self._simulator.errors.clear()
        close_quietly(self._simulator)  # after an error, the simulator may be in any state

    def _note_failure(
        self, lane: int, problem: str, error: BaseException, batch: int | None = None
    ) -> None:
        """Adds a failure for a lane's episode, if it is wanted and has not ended or failed."""
        place, tracker = self._places.item(lane), self._tracker
        if (number := self._recording_numbers.item(place)) < 0:
            return
        self._recording_numbers[place], self._wanted_left = -1, self._wanted_left - 1
        step = tracker.lengths.item(lane) if tracker.is_running[lane] else 0
        self.failures.append(
            Failure(number, self._lineup.seed + place, step, problem, error, batch)
        )
