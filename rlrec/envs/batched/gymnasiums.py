"""The adapters of the vector environments that come with Gymnasium and with ALE."""

import contextlib
import copy
from collections.abc import Callable
from typing import cast

import numpy as np

from rlrec.base.errors import USERS_ERRORS
from rlrec.envs.batched.simulator import ROUNDS_IN_A_ROW, Build, Simulator
from rlrec.values.snapshot import snapshot
from rlrec.values.types import (
    Batch,
    Env,
    ResetOptions,
    ResetResult,
    StepResult,
    Value,
    VectorReset,
    VectorStep,
    Wrapper,
)


class SingleEnvsTogether(Simulator):
    """Steps an `AsyncVectorEnv`, which can reset each sub-environment (lane) with its own seed."""

    restart_steps = 4096

    def restart(self, lanes: np.ndarray, seeds: np.ndarray, options: ResetOptions) -> VectorReset:
        own_seeds = list(map(dict(zip(lanes.tolist(), seeds.tolist())).get, range(self.lanes)))
        mask = np.array([seed is not None for seed in own_seeds])
        self._before_reset(lanes)
        options = {**snapshot(options), "reset_mask": mask}
        return cast(VectorReset, self.env.reset(seed=own_seeds, options=options))


class SingleEnvsInTurn(SingleEnvsTogether):
    """Steps a `SyncVectorEnv`, in which an error ends only its own sub-environment's episode.

    The sub-environments (lanes) that are between episodes are not stepped.
    """

    is_running: list[bool]

    def begin(self, seed: int, options: ResetOptions) -> VectorReset:
        if self.env is None:
            self.env = self._build(None)
        if not isinstance(self.env.envs[0], _GuardedLane):
            makers = enumerate(zip(self.env.envs, self.env.env_fns))
            self.env.envs = [_GuardedLane(env, make, lane, self) for lane, (env, make) in makers]
        return super().begin(seed, options)

    def step(self, actions: Batch, is_running: np.ndarray) -> VectorStep:
        self.is_running = is_running.tolist()
        return super().step(actions, is_running)


class _GuardedLane(Wrapper):
    """Wraps a sub-environment, so that it idles between episodes and never raises.

    Its errors go into the adapter's `errors`, and its next seeded reset then builds it anew.
    """

    def __init__(
        self, env: Env, make: Callable[[], Env], lane: int, adapter: SingleEnvsInTurn
    ) -> None:
        super().__init__(env)
        self._make, self._lane, self._adapter = make, lane, adapter
        self._observation, self._has_failed = copy.deepcopy(env.observation_space).sample(), False

    def reset(self, *, seed: int | None = None, options: ResetOptions | None = None) -> ResetResult:
        """Resets the environment if there is a seed. An autoreset, which has none, is skipped."""
        if seed is None:  # an automatic reset, whose episode nobody records
            return self._observation, {}
        if self._has_failed:  # an environment that raised may be in any state
            with contextlib.suppress(Exception):
                self.env.close()
            self.env, self._has_failed = self._make(), False
        try:
            self._observation, info = self.env.reset(seed=seed, options=snapshot(options or None))
        except USERS_ERRORS as error:
            self._adapter.errors[self._lane], self._has_failed, info = error, True, {}
        return self._observation, info

    def step(self, action: Value) -> StepResult:
        if self._adapter.is_running[self._lane] and not self._has_failed:
            try:
                self._observation, *_ = result = self.env.step(action)
            except USERS_ERRORS as error:
                self._adapter.errors[self._lane], self._has_failed = error, True
            else:
                return result
        return self._observation, 0.0, False, False, {}


class CartPoles(Simulator):
    """Steps `CartPoleVectorEnv`, which cannot reset one sub-environment (lane) alone.

    So a spare copy is reset in full, and the lane's first state is copied in from there.
    """

    restart_steps = 16_384
    has_independent_lanes = has_alike_lanes = True

    def __init__(self, env: object, build: Build, mode: str) -> None:
        super().__init__(env, build, mode)
        self._spare = copy.copy(self.env)
        """A copy that works out first states. Its reset gives it new arrays, so no lane changes."""
        self._known: tuple[int, ResetOptions] = -1, {}
        """The row of rounds and the options for which `_states` holds first states."""
        self._states = np.zeros((ROUNDS_IN_A_ROW * self.lanes, 4))
        self._is_known = np.zeros(len(self._states), bool)

    def restart(self, lanes: np.ndarray, seeds: np.ndarray, options: ResetOptions) -> VectorReset:
        """Gives each of `lanes` the first state that a full reset gives the episode of its seed."""
        first_seed = (seed := seeds.item(0)) - seed % len(self._states)
        if first_seed != self._known[0] or options is not self._known[1]:
            self._known, self._is_known[:] = (first_seed, options), False
        places, env = seeds - first_seed, self.env
        while len(unknown := places[~self._is_known[places]]):
            first = unknown.item(0) - unknown.item(0) % self.lanes
            self._spare.reset(seed=first_seed + first, options=snapshot(options) or None)
            own = slice(first, first + self.lanes)
            self._states[own], self._is_known[own] = self._spare.state.T, True
        env.state.T[lanes] = self._states.take(places, axis=0)
        env.steps[lanes], env.prev_done[lanes] = 0, False
        return env.state.T.astype(np.float32), {}


class AtariGames(Simulator):
    """Steps ALE's `AtariVectorEnv`, in which each sub-environment is an emulator of its own."""

    has_independent_lanes = True
