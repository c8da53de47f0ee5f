"""The adapters of the vector environments that come with Gymnasium and with ALE."""

import copy

import numpy as np

from rlrec.envs.batched.simulator import ROUNDS_IN_A_ROW, Build, Reset, ResetOptions, Simulator
from rlrec.values.snapshot import snapshot


class SingleEnvsTogether(Simulator):
    """Drives a `SyncVectorEnv` or an `AsyncVectorEnv`, which can reset a lane with its own seed."""

    restart_steps = 4096

    def restart(self, lanes: np.ndarray, seeds: np.ndarray, options: ResetOptions) -> Reset:
        own_seeds = list(map(dict(zip(lanes.tolist(), seeds.tolist())).get, range(self.lanes)))
        mask = np.array([seed is not None for seed in own_seeds])
        self._to_reset[lanes] = False
        return self.env.reset(seed=own_seeds, options={**snapshot(options), "reset_mask": mask})


class CartPoles(Simulator):
    """Drives `CartPoleVectorEnv`. It cannot reset one lane, so a lane's state is copied in."""

    restart_steps = 8192
    has_independent_lanes = True

    def __init__(self, env: object, build: Build, mode: str) -> None:
        super().__init__(env, build, mode)
        self._spare = copy.copy(self.env)
        """A reset gives it arrays and a generator of its own, so the lanes are left alone."""
        self._states = np.zeros((ROUNDS_IN_A_ROW, self.lanes, 4))
        self._seeds = np.full(ROUNDS_IN_A_ROW, -1)
        """The round of which each row of `_states` holds the first states."""
        self._options_of_states: ResetOptions = {}

    def restart(self, lanes: np.ndarray, seeds: np.ndarray, options: ResetOptions) -> Reset:
        if options is not self._options_of_states:
            self._seeds[:], self._options_of_states = -1, options
        rounds = seeds - lanes
        rows = rounds // self.lanes % ROUNDS_IN_A_ROW
        for seed in set(rounds[self._seeds[rows] != rounds].tolist()):
            self._spare.reset(seed=seed, options=snapshot(options) or None)
            row = seed // self.lanes % ROUNDS_IN_A_ROW
            self._states[row], self._seeds[row] = self._spare.state.T, seed
        env = self.env
        env.state.T[lanes] = self._states[rows, lanes]
        env.steps[lanes], env.prev_done[lanes] = 0, False
        return env.state.T.astype(np.float32), {}


class AtariGames(Simulator):
    """Drives ALE's `AtariVectorEnv`, in which each lane is an emulator of its own."""

    has_independent_lanes = True
