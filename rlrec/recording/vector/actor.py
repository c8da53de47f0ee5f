"""A policy's actions for all the lanes of a batched simulator."""

import contextlib
import copy
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector.utils import concatenate, create_empty_array

from rlrec.base.errors import USERS_ERRORS, RlrecError
from rlrec.base.tree import map_leaves
from rlrec.envs.batched.batches import split_infos
from rlrec.policies.batched import BatchedPolicy
from rlrec.policies.policy import Outputs, Policy, Turn
from rlrec.policies.uniform import RandomPolicy
from rlrec.recording.seeds import Seeds
from rlrec.recording.starts import task_of
from rlrec.recording.vector.held_steps import Rows
from rlrec.recording.vector.setup import VectorSetup, draws_batches
from rlrec.recording.vector.tracker import EpisodeTracker
from rlrec.values.batches import stack_rows, unstack_rows
from rlrec.values.columns import OBSERVATIONS, VALUES, text_array
from rlrec.values.snapshot import snapshot
from rlrec.values.types import Batch, Info, Value, VectorInfos

_NUMBERS_PER_DRAW = 1 << 13
_MASK = "action_mask"


class Lane(Turn):
    """The current episode of one sub-environment (lane), as the policy sees it."""

    __slots__ = ("_row", "seed")

    seed: int
    """The seed of the episode that the policy was last started for."""

    def __init__(self, lane: int, lanes: int) -> None:
        self._row, self.rng = (lane, lanes), np.random.Generator(np.random.PCG64(0))
        self.seed = -1

    def row(self) -> tuple[int, int]:
        return self._row

    def seat(self) -> int:
        return self._row[0]


class Acted(NamedTuple):
    """The actions for one step of a vector environment, with the policy's outputs and errors."""

    actions: Batch
    outputs: np.ndarray | Rows | None = None
    """What the policy gave beside its actions: a dict for each lane, or arrays by column path."""
    errors: dict[int, BaseException] | None = None
    """The errors that the policy raised for single lanes, by lane."""


class Actor:
    """Chooses a vector environment's actions. This base class gives every lane the idle action.

    A lane is a sub-environment. It is idle between episodes, and then gets a fixed action, so that
    a replay can repeat it.
    """

    def __init__(self, setup: VectorSetup, tracker: EpisodeTracker) -> None:
        self._setup, self._tracker = setup, tracker
        self._space = space = copy.deepcopy(setup.action_space)
        space.seed(0)
        self._idle_action = space.sample()
        self._idle_actions = stack_rows(space, [self._idle_action] * tracker.count)
        self._masked = RandomPolicy(setup.task)
        self._step_infos: VectorInfos = {}
        self._reset_infos: list[tuple[np.ndarray, Any]] = []
        """Some lanes that were reset since the last step, and the infos of that reset."""

    def begin_unit(self, seed: int) -> None:
        """Prepares for a new block of episodes, the first of which has this seed."""
        self.see_step({})

    def see_step(self, infos: VectorInfos) -> None:
        """Keeps the infos of the latest step, in place of all earlier ones."""
        self._step_infos, self._reset_infos = infos, []

    def see_starts(
        self, lanes: np.ndarray, numbers: np.ndarray, seeds: np.ndarray, infos: VectorInfos
    ) -> None:
        """Notes that a reset began new episodes in `lanes`, and keeps that reset's infos."""
        if infos or self._step_infos:
            self._reset_infos.append((lanes, infos))

    def act(self) -> Acted:
        return Acted(self.idle_batch())

    def _infos(self, lanes: Sequence[int]) -> list[Info]:
        """Returns the info that came with the latest observation of each of `lanes`."""
        count, of_resets = self._tracker.count, dict[int, Any]()
        for reset, infos in self._reset_infos:
            own = reset.tolist()
            of_resets.update(zip(own, split_infos(infos, own, count)))
        return list(map(of_resets.get, lanes, split_infos(self._step_infos, lanes, count)))

    def _has_masks(self) -> bool:
        """Returns whether any of the latest infos has an action mask."""
        if not (self._step_infos or self._reset_infos):
            return False
        return any(
            _MASK in infos if isinstance(infos, Mapping) else any(_MASK in (i or ()) for i in infos)
            for infos in (self._step_infos, *(infos for _, infos in self._reset_infos))
        )

    def _idle_rows(self) -> list[Value]:
        """Returns each lane's idle action, or an allowed one where an action mask is given."""
        actions, turn = [self._idle_action] * self._tracker.count, Turn()
        if self._has_masks():
            idle = np.flatnonzero(~self._tracker.is_running).tolist()
            turn.rng = np.random.default_rng(0)
            for lane, info in zip(idle, self._infos(idle)):
                if info.get(_MASK) is not None:
                    turn.info = info
                    ((actions[lane], _),) = self._masked.act([turn])
        return actions

    def idle_batch(self) -> Batch:
        if self._has_masks():
            return stack_rows(self._space, self._idle_rows())
        return map_leaves(np.copy, self._idle_actions)

    def _where_running(self, actions: Batch) -> Batch:
        """Puts the idle action into the lanes of `actions` that are not running, and returns it."""
        if len(idle := (~self._tracker.is_running).nonzero()[0]):
            fixed = self.idle_batch() if self._has_masks() else self._idle_actions
            map_leaves(lambda rows, own: rows.__setitem__(idle, own[idle]), actions, fixed)
        return actions


class PolicyActor(Actor):
    """Chooses a vector environment's actions with a policy.

    A lane is a sub-environment, and a turn is its episode as the policy sees it. A random policy or
    a batched script acts for all lanes at once. Any other gets a turn for each running lane. Lanes
    between episodes get a fixed idle action.
    """

    def __init__(
        self,
        setup: VectorSetup,
        tracker: EpisodeTracker,
        policy: Policy,
        turns: list[Lane],
        isolates_errors: bool = False,
    ) -> None:
        """`turns` is filled with a turn for each lane, so that policy state outlives the actor.

        `isolates_errors` calls a user's policy for each lane alone, to tell which lane raised.
        """
        super().__init__(setup, tracker)
        self._policy, self._turns, self._seeds = policy, turns, Seeds(setup.recipe.seed)
        self._asks_each_alone = isolates_errors and policy.runs_user_code and not policy.is_batched
        self._numbers, self._episode_seeds = np.full((2, tracker.count), -1)
        self._random = policy if draws_batches(policy) else None
        if self._random:
            tracker.buffer.usual_outputs = self._random.outputs
        self._no_outputs = text_array([{}] * tracker.count)

    def begin_unit(self, seed: int) -> None:
        """Restarts the policy, and any random draws, for a new block of episodes."""
        super().begin_unit(seed)
        self._first_observation: Batch = None
        for turn in self._turns:
            turn.seed = -1
        if self._random:
            self._drawn = self._random_batches(self._random, self._seeds.for_unit(seed))

    def see_starts(
        self, lanes: np.ndarray, numbers: np.ndarray, seeds: np.ndarray, infos: VectorInfos
    ) -> None:
        super().see_starts(lanes, numbers, seeds, infos)
        self._numbers[lanes], self._episode_seeds[lanes] = numbers, seeds

    def act(self) -> Acted:
        if self._random:
            drawn = next(self._drawn)
            if not self._has_masks():
                idle_lanes_matter = not self._setup.simulator.has_independent_lanes
                return Acted(self._where_running(drawn) if idle_lanes_matter else drawn)
        if isinstance(self._policy, BatchedPolicy):
            return self._act_on_batch(self._policy)
        return self._act_on_turns()

    def _random_batches(
        self, policy: RandomPolicy, rng: np.random.Generator
    ) -> Iterator[np.ndarray]:
        """Yields each step's random actions.

        They are drawn for many steps at once, which is faster.
        """
        lanes = self._tracker.count
        steps = max(1, _NUMBERS_PER_DRAW // (lanes * max(1, self._idle_actions[0].size)))
        while True:
            drawn = policy.draw(rng, steps * lanes)
            yield from drawn.reshape(steps, lanes, *drawn.shape[1:])

    def _observations(self) -> Batch:
        """Returns copies of all the lanes' observations, which the policy may change."""
        return map_leaves(snapshot, self._tracker.observations())

    def _act_on_batch(self, policy: BatchedPolicy) -> Acted:
        """Calls a batched script once for all the lanes."""
        tracker, observations = self._tracker, self._observations()
        if self._first_observation is None:
            some_lane = int(tracker.is_running.argmax())
            self._first_observation = map_leaves(lambda rows: rows[[some_lane]], observations)
        # An idle lane's observation may be anything, even NaN.
        if len(idle := (~tracker.is_running).nonzero()[0]):
            map_leaves(
                lambda rows, row: rows.__setitem__(idle, row), observations, self._first_observation
            )
        turns: list[Turn | None] = []
        if policy.needs_turns:
            running, turns = tracker.is_running.nonzero()[0].tolist(), [None] * tracker.count
            for lane, info in zip(running, self._infos(running)):
                turns[lane] = self._turn(lane, None, info)
        actions, outputs = policy.decide(observations, tracker.lengths * tracker.is_running, turns)

        actions = map_leaves(_cast, actions, self._idle_actions)
        actions = self._where_running(actions) if len(idle) else actions
        return Acted(actions, text_array(outputs) if outputs else None)

    def _act_on_turns(self) -> Acted:
        """Asks the policy for each running lane's action, and joins them into one batch."""
        tracker = self._tracker
        running = tracker.is_running.nonzero()[0].tolist()
        rows = unstack_rows(self._setup.observation_space, self._observations(), OBSERVATIONS)
        lanes_and_infos = zip(running, self._infos(running))
        errors: dict[int, BaseException] = {}
        decisions: dict[int, tuple[Any, Outputs]] = {}
        if self._asks_each_alone:
            for lane, info in lanes_and_infos:
                try:
                    (decisions[lane],) = self._policy.act([self._turn(lane, rows[lane], info)])
                except USERS_ERRORS as error:
                    errors[lane] = error
        else:
            turns = [self._turn(lane, rows[lane], info) for lane, info in lanes_and_infos]
            decisions.update(zip(running, self._policy.act(turns)))
        actions, outputs = self._idle_rows(), self._no_outputs.copy()
        for lane, (action, output) in decisions.items():
            actions[lane], outputs[lane] = action, output
            if VALUES in output:
                tracker.final_value = self._final_value
        empty: Any = create_empty_array(self._space, tracker.count)
        try:
            batch = concatenate(self._space, actions, empty)
        except (TypeError, ValueError, LookupError) as error:
            raise RlrecError(f"its actions do not fit {self._space}: {error}") from error
        return Acted(batch, outputs, errors)

    def _task_of(self, lane: int, key: str) -> str | None:
        """Returns the task of a lane that has just begun, or None if its episode fails for it."""
        first = Turn()
        first.observation = map_leaves(operator.itemgetter(lane), self._tracker.observations())
        first.info = self._turns[lane].info
        with contextlib.suppress(RlrecError):
            return task_of(first, key)
        return None

    def _final_value(self, lane: int, observation: Value) -> float | None:
        return self._policy.final_value(self._turn(lane, observation, self._turns[lane].info))

    def _turn(self, lane: int, observation: Value, info: Info) -> Turn:
        """Returns a lane's turn for this step, after starting the policy if its episode is new."""
        tracker = self._tracker
        if not self._turns:
            self._turns += [Lane(each, tracker.count) for each in range(tracker.count)]
        turn = self._turns[lane]
        turn.observation, turn.info, turn.step = observation, info, tracker.lengths.item(lane)
        if turn.seed != (seed := self._episode_seeds.item(lane)):
            turn.seed, turn.number, turn.source = seed, self._numbers.item(lane), 0
            self._seeds.rewind(turn.rng, seed)
            recipe = self._setup.recipe
            turn.task = self._task_of(lane, recipe.task_from) if recipe.task_from else recipe.task
            self._policy.start(turn)
            if turn.source and (number := tracker.numbers.item(lane)) >= 0:
                starts, usual = tracker.buffer.starts, tracker.buffer.usual_start
                starts[number] = starts.get(number, usual)._replace(source=turn.source)
        return turn


def _cast(rows: np.ndarray, like: np.ndarray) -> np.ndarray:
    """Casts a policy's actions to the dtype of `like`. Raises if they are of another kind."""
    if not np.can_cast(rows.dtype, like.dtype, "same_kind"):
        raise RlrecError(f"it gave actions of {rows.dtype}, and the simulator takes {like.dtype}")
    return rows.astype(like.dtype, copy=False)
