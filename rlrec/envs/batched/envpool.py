"""The adapter of EnvPool."""

import numpy as np

from rlrec.base.errors import RlrecError
from rlrec.base.tree import map_leaves
from rlrec.envs.batched.simulator import ROUNDS_IN_A_ROW, Build, Simulator
from rlrec.values.types import Batch, ResetOptions, VectorEnvLike, VectorReset, VectorStep

_DRAW_ONLY_AT_A_RESET = ("envpool.classic_control.", "envpool.mujoco.mujoco_gym_envpool")
"""The modules of the tasks whose steps leave a lane's generator alone."""


class EnvPool(Simulator):
    """Steps an EnvPool, which takes a seed only when it is built.

    A lane is a sub-environment, and only those in an episode are stepped. A round is one episode in
    every lane. Building takes as long as many short episodes. So where steps draw no random
    numbers, one pool serves `ROUNDS_IN_A_ROW` rounds: it gets the seed of the first, and a lane's
    nth reset starts its episode of the nth round.
    """

    has_independent_lanes = True

    def __init__(self, env: VectorEnvLike, build: Build, mode: str) -> None:
        super().__init__(env, build, mode)
        modules = (base.__module__ for base in type(env).__mro__)
        self._rounds = 1
        if any(module.startswith(_DRAW_ONLY_AT_A_RESET) for module in modules):
            self._rounds, self.restart_steps = ROUNDS_IN_A_ROW, 8192
        self._seed = -1
        self._resets = np.zeros(self.lanes, int)
        """How often each lane has been reset since the pool was built."""
        self._observations: Batch = None

    def begin(self, seed: int, options: ResetOptions) -> VectorReset:
        """Resets all lanes for the round with this seed, in a new pool if the old cannot do it."""
        lanes, earlier_rounds = np.arange(self.lanes), seed // self.lanes % self._rounds
        first_seed = seed - earlier_rounds * self.lanes
        if self.env is None or first_seed != self._seed or self._resets.max() > earlier_rounds:
            self.close()
            self.env, self._seed, self._resets[:] = self._build(first_seed), first_seed, 0
        return self.restart(lanes, seed + lanes, options)

    def restart(self, lanes: np.ndarray, seeds: np.ndarray, options: ResetOptions) -> VectorReset:
        """Resets each of `lanes` until it reaches the episode that its seed stands for."""
        if options:  # an episode's own, since those of the recipe are refused at the start
            raise RlrecError("EnvPool takes no reset options")
        earlier_rounds = seeds // self.lanes % self._rounds
        while len(behind := lanes[self._resets[lanes] < earlier_rounds]):
            self.env.reset(behind.astype(np.int32))
            self._resets[behind] += 1
        self._resets[lanes] += 1
        return self._of_all_lanes(lanes, self.env.reset(lanes.astype(np.int32)))

    def step(self, actions: Batch, is_running: np.ndarray) -> VectorStep:
        if len(lanes := is_running.nonzero()[0]) == self.lanes:
            return self._of_all_lanes(lanes, self.env.step(actions))
        own = map_leaves(lambda rows: rows[lanes], actions)
        return self._of_all_lanes(lanes, self.env.step(own, lanes.astype(np.int32)))

    def _of_all_lanes(self, lanes: np.ndarray, result: tuple[Batch, ...]) -> tuple[Batch, ...]:
        """Pads the result of some lanes to all. The others get zeros and their last observation."""

        def spread(rows: np.ndarray, others: np.ndarray | None = None) -> np.ndarray:
            shape = self.lanes, *rows.shape[1:]
            whole = np.zeros(shape, rows.dtype) if others is None else others.copy()
            whole[lanes] = rows
            return whole

        if len(lanes) < self.lanes:
            observations = map_leaves(spread, result[0], self._observations)
            result = observations, *map_leaves(spread, result[1:])
        self._observations = result[0]
        return result
