"""A policy's actions for all the lanes of a batched simulator."""

from typing import Any

import numpy as np
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array, iterate

from rlrec.envs.vector import split_infos
from rlrec.policies.policy import Turn
from rlrec.policies.uniform import RandomPolicy
from rlrec.recording.seeds import Seeds
from rlrec.recording.vector.setup import VectorSetup
from rlrec.recording.vector.tracker import EpisodeTracker
from rlrec.values.columns import text_array
from rlrec.values.snapshot import snapshot
from rlrec.writing.encoder import Start


class VectorActor:
    """Gives the policy each lane as a turn, or lets a random one draw for all at once."""

    def __init__(self, setup: VectorSetup, tracker: EpisodeTracker) -> None:
        self._setup, self._tracker, self._policy = setup, tracker, setup.policy
        self._seeds = Seeds(setup.recipe.seed)
        self._rng = np.random.default_rng(setup.recipe.seed)
        self._turns: dict[int, Turn] = {}
        self._batch_space = batch_space(setup.observation_space, tracker.count)
        # Lanes between episodes are stepped too, with whatever they last did.
        setup.action_space.seed(setup.simulator_seed)
        self._actions = [setup.action_space.sample()] * tracker.count
        policy = self._policy
        self._random = policy if isinstance(policy, RandomPolicy) and policy.draws_arrays else None
        self._outputs = text_array([self._random.outputs if self._random else {}] * tracker.count)

    def act(self, observations: Any, infos: Any) -> tuple[Any, np.ndarray]:
        tracker = self._tracker
        if self._random and "action_mask" not in infos:
            return self._random.draw(self._rng, tracker.count), self._outputs
        live = np.flatnonzero(tracker.numbers >= 0).tolist()
        rows = list(iterate(self._batch_space, observations))
        own = split_infos(infos, live, tracker.count)
        turns = [self._turn(lane, rows[lane], info) for lane, info in zip(live, own)]
        outputs = self._outputs.copy()
        for lane, (action, output) in zip(live, self._policy.act(turns) if turns else ()):
            self._actions[lane], outputs[lane] = snapshot(action), output
        space = self._setup.action_space
        empty: Any = create_empty_array(space, tracker.count)
        return concatenate(space, self._actions, empty), outputs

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
