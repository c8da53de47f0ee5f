"""Running one unit of a batched simulator: some rounds, each with an episode in every lane."""

import itertools
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from rlrec.base.errors import USERS_ERRORS, RlrecError, describe_error
from rlrec.base.generators import seed_globals
from rlrec.base.tree import map_leaves
from rlrec.envs.batched.batches import lanes_with_any, split_infos
from rlrec.envs.success import SUCCESS_KEYS
from rlrec.policies.policy import Turn
from rlrec.recording.guarded_env import close_quietly
from rlrec.recording.schedule import NO_LIMIT, Failure
from rlrec.recording.setup import SAFETY_CAP
from rlrec.recording.tasks import task_of
from rlrec.recording.vector.actor import Actor
from rlrec.recording.vector.setup import VectorSetup
from rlrec.recording.vector.tracker import EpisodeTracker
from rlrec.writing.encoder import Start

OwnOptions = Callable[[int], tuple[Any, Any]]
"""Gives the reset options of an episode by its number, and the same as they are stored."""


class Lineup(NamedTuple):
    """The episodes of a unit. Each array has a row for each round, and a column for each lane."""

    seed: int
    """The seed of the first round. Those of the others follow without a gap."""
    numbers: np.ndarray
    limits: np.ndarray
    """The most steps to record of each episode, which is 0 for one that is not wanted."""
    runs: np.ndarray
    """Which episodes are run. One that is not wanted may still bear on those that are."""
    source: int = 0
    own_options: OwnOptions | None = None


class _BatchFailed(Exception):
    """The simulator, or the policy on a whole batch, raised the cause of this."""


class Rollout:
    """Steps a simulator until the wanted episodes of a lineup have ended or failed.

    A lane whose episode ends starts its next one at once. If a unit is one round, the lane waits.
    """

    def __init__(
        self, setup: VectorSetup, tracker: EpisodeTracker, actor: Actor, lineup: Lineup
    ) -> None:
        self._setup, self._simulator, self._tracker = setup, setup.simulator, tracker
        self._actor, self._lineup, self._cap = actor, lineup, setup.cap or NO_LIMIT
        self._all = np.arange(tracker.count)
        self._no_round = rounds = len(lineup.numbers)
        running = np.where(lineup.runs, np.arange(rounds)[:, None], rounds)
        following = np.minimum.accumulate(running[::-1])[::-1]
        self._rounds = following[0].copy()
        """The round of each lane's episode, or `_no_round` once it has run its last."""
        self._next_rounds = np.vstack([following[1:], np.full(tracker.count, rounds)])
        self._ends_at, self._pauses_at = np.full((2, tracker.count), NO_LIMIT)
        """For each lane, the step that truncates its episode, and that or its recording's limit."""
        self._is_open = lineup.limits > 0
        """Which episodes are wanted, and have not failed."""
        self._wanted = int(np.count_nonzero(self._is_open))
        self.steps = np.zeros_like(lineup.limits)
        """For each episode whose recording has ended, its length."""
        self.is_unfinished = np.zeros(lineup.limits.shape, bool)
        self.failures: list[Failure] = []

    @property
    def steps_under_way(self) -> int:
        return int(self._tracker.lengths[self._tracker.numbers >= 0].sum())

    def run(self) -> Iterator[None]:
        """Yields after each step, so that the caller can report on it or stop it."""
        seed_globals(self._lineup.seed)
        self._actor.begin_unit(self._lineup.seed)
        while self._wanted:
            try:
                self._begin()
                while self._wanted:
                    self._step()
                    yield
            except _BatchFailed as failed:
                self._fail_all(failed)

    def _begin(self) -> None:
        self._tracker.stop(self._all)
        first = int(self._rounds.min())
        seed = self._lineup.seed + first * len(self._all)
        try:
            observations, infos = self._simulator.begin(seed, self._setup.recipe.reset_options)
        except USERS_ERRORS as error:
            raise _BatchFailed("the simulator's reset") from error
        self._tracker.see_reset(self._all, observations, infos)
        self._actor.see_step(infos)
        is_begun = (self._rounds == first) & (self._lineup.own_options is None)
        for lane in self._all[~is_begun].tolist():  # that reset was not of their episodes
            self._simulator.errors.pop(lane, None)
        self._start(self._all[is_begun], infos)
        self._restart(self._all[~is_begun])

    def _step(self) -> None:
        tracker = self._tracker
        try:
            actions, outputs, of_policy = self._actor.act()
        except USERS_ERRORS as error:
            raise _BatchFailed("the policy") from error
        for lane, cause in of_policy.items():
            self._fail(lane, f"at step {tracker.lengths[lane]} the policy", cause)
        kept_actions, was_recorded = tracker.copy_actions(actions), tracker.numbers >= 0
        try:
            *_, infos = result = self._simulator.step(actions, tracker.is_running)
        except USERS_ERRORS as error:
            raise _BatchFailed("the simulator's step") from error
        failed = list(of_policy)
        while self._simulator.errors:
            lane, cause = self._simulator.errors.popitem()
            self._fail(lane, f"step {tracker.lengths[lane]}", cause)
            failed.append(lane)
        ended = tracker.step(kept_actions, result, outputs)
        self._actor.see_step(infos)
        if (delay := self._setup.recipe.end_on_success) is not None:
            has_succeeded = lanes_with_any(infos, SUCCESS_KEYS, tracker.count)
            np.minimum(self._ends_at, tracker.lengths + delay, self._ends_at, where=has_succeeded)
            np.minimum(self._pauses_at, self._ends_at, self._pauses_at)
        if len(due := ((tracker.lengths >= self._pauses_at) & tracker.is_running).nonzero()[0]):
            ended = np.union1d(ended, self._truncate(due))
        if len(ended):
            self._note_ends(ended[was_recorded[ended]])
        if failed:
            ended = np.union1d(ended, failed)
        if len(ended) and self._wanted:
            self._rounds[ended] = self._next_round_of(ended)
            self._restart(ended)

    def _next_round_of(self, lanes: np.ndarray) -> np.ndarray:
        return self._next_rounds[self._rounds[lanes], lanes]

    def _truncate(self, lanes: np.ndarray) -> np.ndarray:
        """Returns the lanes whose episodes end here. The others are only no longer recorded."""
        tracker = self._tracker
        is_over = tracker.lengths[lanes] >= self._ends_at[lanes]
        over, limited = lanes[is_over], lanes[~is_over]
        capped = tracker.numbers[over[tracker.lengths[over] == SAFETY_CAP]]
        if self._cap == SAFETY_CAP and (capped >= 0).any():
            self._setup.notify_of_safety_cap(int(capped[capped >= 0][0]))
        tracker.cut(over, unfinished=False)
        tracker.stop(over)
        tracker.cut(limited, unfinished=True)
        self._note_ends(limited)
        self.is_unfinished[self._rounds[limited], limited] = True
        self._pauses_at[limited] = self._ends_at[limited]
        return over

    def _note_ends(self, lanes: np.ndarray) -> None:
        self.steps[self._rounds[lanes], lanes] = self._tracker.lengths[lanes]
        self._wanted -= len(lanes)

    def _restart(self, lanes: np.ndarray) -> None:
        """Starts the episode that `_rounds` gives each of these lanes, if there is one."""
        if not len(lanes := lanes[self._rounds[lanes] < self._no_round]):
            return
        if self._lineup.own_options is None:
            self._start(lanes, self._reset(lanes, self._setup.recipe.reset_options))
            return
        for lane in lanes.tolist():
            while (own := self._own_options(lane)) is None and self._rounds[lane] < self._no_round:
                self._rounds[lane] = self._next_rounds[self._rounds[lane], lane]
            if own is not None:
                alone, options = np.array([lane]), own[0] or self._setup.recipe.reset_options
                self._start(alone, self._reset(alone, options), own[1])

    def _own_options(self, lane: int) -> tuple[Any, Any] | None:
        """None if the lane has no episode left, or if making its options fails."""
        assert self._lineup.own_options is not None
        if self._rounds[lane] == self._no_round:
            return None
        try:
            return self._lineup.own_options(self._lineup.numbers.item(self._rounds[lane], lane))
        except USERS_ERRORS as error:
            self._fail(lane, "making its reset options", error)
            return None

    def _seeds(self, lanes: np.ndarray) -> np.ndarray:
        return self._rounds[lanes] * len(self._all) + lanes + self._lineup.seed

    def _reset(self, lanes: np.ndarray, options: Any) -> Any:
        """Resets some lanes for their episodes, and returns the infos."""
        try:
            observations, infos = self._simulator.restart(lanes, self._seeds(lanes), options)
        except USERS_ERRORS as error:
            raise _BatchFailed("the simulator's reset") from error
        self._tracker.see_reset(lanes, observations, infos)
        return infos

    def _start(self, lanes: np.ndarray, infos: Any, stored_options: Any = None) -> None:
        """Begins the episodes of lanes that have just been reset, with these infos."""
        tracker, lineup, recipe = self._tracker, self._lineup, self._setup.recipe
        places, seeds = (self._rounds[lanes], lanes), self._seeds(lanes)
        numbers, limits = lineup.numbers[places], lineup.limits[places]
        is_wanted = limits > 0
        tracker.begin(lanes, np.where(is_wanted, numbers, -1))
        self._actor.see_starts(lanes, numbers, seeds, infos)
        self._ends_at[lanes] = self._cap
        self._pauses_at[lanes] = np.where(is_wanted, np.minimum(limits, self._cap), self._cap)
        recorded = lanes[is_wanted]
        tasks = self._tasks(recorded, infos) if recipe.task_from else itertools.repeat(recipe.task)
        own = zip(seeds[is_wanted].tolist(), tracker.reset_infos(infos, recorded), tasks)
        starts = [
            Start(seed, lineup.source, info, stored_options, task) for seed, info, task in own
        ]
        tracker.buffer.starts.update(zip(numbers[is_wanted].tolist(), starts))
        if errors := self._simulator.errors:
            failed = np.array(sorted(errors))
            for lane in failed.tolist():
                self._fail(lane, "reset", errors.pop(lane))
            self._rounds[failed] = self._next_round_of(failed)
            self._restart(failed)

    def _tasks(self, lanes: np.ndarray, infos: Any) -> Iterator[str | None]:
        tracker, turn = self._tracker, Turn()
        for lane, info in zip(own := lanes.tolist(), split_infos(infos, own, tracker.count)):
            turn.observation = map_leaves(operator.itemgetter(lane), tracker.observations())
            turn.info = info
            try:
                is_reset = lane not in self._simulator.errors
                yield task_of(turn, self._setup.recipe.task_from or "") if is_reset else None
            except RlrecError as error:
                self._note_failure(lane, f"--task-from found {error}", error)
                tracker.numbers[lane], self._pauses_at[lane] = -1, self._cap  # it runs on
                yield None

    def _fail(self, lane: int, culprit: str, error: BaseException) -> None:
        self._note_failure(lane, _blamed(culprit, error), error)
        self._tracker.stop(np.array([lane]))

    def _note_failure(
        self, lane: int, problem: str, error: BaseException, batch: int | None = None
    ) -> None:
        """Does nothing unless the lane's episode is wanted, and has not ended or failed yet."""
        place, tracker = (self._rounds.item(lane), lane), self._tracker
        if not self._is_open[place] or self.steps[place]:
            return
        self._is_open[place], self._wanted = False, self._wanted - 1
        step = tracker.lengths.item(lane) if tracker.is_running[lane] else 0
        seed = self._seeds(np.array([lane])).item()
        self.failures.append(
            Failure(self._lineup.numbers.item(place), seed, step, problem, error, batch)
        )

    def _fail_all(self, failed: _BatchFailed) -> None:
        """No one can tell which lane is to blame, so every episode under way is lost."""
        error = failed.__cause__ or failed
        lanes = self._all[self._rounds < self._no_round]
        batch = int(self._lineup.numbers[self._rounds[lanes], lanes].min())
        problem = _blamed(f"on a batch of {len(self._all):,}, {failed}", error)
        for lane in lanes.tolist():
            self._note_failure(lane, problem, error, batch)
        self._tracker.stop(self._all)
        self._rounds[lanes] = self._next_round_of(lanes)
        close_quietly(self._simulator)  # it may be in any state now


def _blamed(culprit: str, error: BaseException) -> str:
    verb = "failed:" if isinstance(error, RlrecError) else "raised"  # its message stands alone
    return f"{culprit} {verb} {describe_error(error).rstrip('.')}"
