"""A policy's actions for all the lanes of a batched simulator."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array, iterate

from rlrec.base.tree import map_leaves
from rlrec.envs.vector import split_infos
from rlrec.policies.batched import BatchedPolicy
from rlrec.policies.policy import Turn
from rlrec.policies.uniform import RandomPolicy
from rlrec.recording.seeds import Seeds
from rlrec.recording.vector.setup import VectorSetup
from rlrec.recording.vector.tracker import EpisodeTracker
from rlrec.values.batches import stack_rows
from rlrec.values.columns import VALUES, text_array
from rlrec.values.snapshot import snapshot
from rlrec.writing.encoder import Start

_NUMBERS_PER_DRAW = 1 << 13


class VectorActor:
    """Gives the policy each lane as a turn, or lets a random or batched one act for all at once."""

    def __init__(self, setup: VectorSetup, tracker: EpisodeTracker) -> None:
        self._setup, self._tracker, self._policy = setup, tracker, setup.policy
        self._seeds = Seeds(setup.recipe.seed)
        self._rng = np.random.default_rng(setup.recipe.seed)
        self._turns: dict[int, Turn] = {}
        self._batch_space = batch_space(setup.observation_space, tracker.count)
        # Lanes between episodes are stepped too, with whatever they last did.
        setup.action_space.seed(setup.simulator_seed)
        self._actions = [setup.action_space.sample()] * tracker.count
        self._idle_actions = stack_rows(setup.action_space, self._actions)
        policy = self._policy
        self._random = policy if isinstance(policy, RandomPolicy) and policy.draws_arrays else None
        if self._random:
            tracker.buffer.usual_outputs = self._random.outputs
            self._drawn = self._random_batches(self._random)
        self._outputs = text_array([{}] * tracker.count)

    def act(self, observations: Any, infos: Any) -> tuple[Any, np.ndarray | None]:
        tracker = self._tracker
        if self._random and "action_mask" not in infos:
            return next(self._drawn), None
        if isinstance(self._policy, BatchedPolicy):
            return self._act_on_batch(self._policy, infos)
        live = np.flatnonzero(tracker.numbers >= 0).tolist()
        rows = list(iterate(self._batch_space, observations))
        own = split_infos(infos, live, tracker.count)
        turns = [self._turn(lane, rows[lane], info) for lane, info in zip(live, own)]
        outputs = self._outputs.copy()
        for lane, (action, output) in zip(live, self._policy.act(turns) if turns else ()):
            self._actions[lane], outputs[lane] = snapshot(action), output
            if VALUES in output:
                tracker.final_value = self._final_value
        space = self._setup.action_space
        empty: Any = create_empty_array(space, tracker.count)
        return concatenate(space, self._actions, empty), outputs

    def _random_batches(self, policy: RandomPolicy) -> Iterator[np.ndarray]:
        """Draws for several steps at once, which gives the same actions in fewer calls."""
        lanes = self._tracker.count
        steps = max(1, _NUMBERS_PER_DRAW // (lanes * max(1, self._idle_actions[0].size)))
        while True:
            drawn = policy.draw(self._rng, steps * lanes)
            yield from drawn.reshape(steps, lanes, *drawn.shape[1:])

    def _final_value(self, lane: int, observation: Any) -> float | None:
        return self._policy.final_value(self._turn(lane, observation, self._turns[lane].info))

    def _act_on_batch(self, policy: BatchedPolicy, infos: Any) -> Any:
        """With no work for each lane, unless the script asks for it."""
        tracker, outputs = self._tracker, None
        live = (tracker.numbers >= 0).nonzero()[0]
        batch = map_leaves(np.copy, self._idle_actions)
        if not len(live):
            return batch, outputs
        turns = []
        if policy.needs_turns:
            own = split_infos(infos, lanes := live.tolist(), tracker.count)
            turns = [self._turn(lane, None, info) for lane, info in zip(lanes, own)]
        seen = map_leaves(lambda rows: rows.take(live, 0), tracker.observations())
        actions, given = policy.decide(seen, tracker.lengths[live], turns)

        def place(whole: np.ndarray, rows: np.ndarray) -> None:
            whole[live] = rows.astype(whole.dtype, casting="same_kind", copy=False)

        map_leaves(place, batch, actions)
        if given:
            outputs = self._outputs.copy()
            outputs[live] = given
        return batch, outputs

    def _turn(self, lane: int, observation: Any, info: Any) -> Turn:
        if (turn := self._turns.get(lane)) is None:
            turn = self._turns[lane] = Turn()
            turn.number, turn.rng = -1, np.random.default_rng(0)
        turn.observation, turn.info, turn.step = observation, info, int(self._tracker.lengths[lane])
        if turn.number != (number := int(self._tracker.numbers[lane])):
            turn.number, turn.source = number, 0
            self._seeds.rewind(turn.rng, number)
            self._policy.start(turn)
            if turn.source and number in self._tracker.wanted:
                starts = self._tracker.buffer.starts
                starts[number] = starts.get(number, Start())._replace(source=turn.source)
        return turn
