"""Choosing the adapter for a vector environment, and finding out how it takes a seed."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from rlrec.base.errors import USERS_ERRORS
from rlrec.base.generators import seed_globals
from rlrec.envs.batched.batches import lanes_and_spaces, vector_layers
from rlrec.envs.batched.envpool import EnvPool
from rlrec.envs.batched.gymnasiums import (
    AtariGames,
    CartPoles,
    SingleEnvsInTurn,
    SingleEnvsTogether,
)
from rlrec.envs.batched.making import own_setting
from rlrec.envs.batched.simulator import (
    ROUNDS_IN_A_ROW,
    Build,
    BuiltForEachRound,
    ResetOptions,
    Simulator,
    is_envpool,
)
from rlrec.values.batches import stack_rows
from rlrec.values.snapshot import same, snapshot

_KNOWN = {
    "gymnasium.envs.classic_control.cartpole.CartPoleVectorEnv": CartPoles,
    "ale_py.vector_env.AtariVectorEnv": AtariGames,
}
"""Adapters by the class that they drive, when it has no wrapper and is no subclass."""
_OF_SINGLE_ENVS = {SyncVectorEnv: SingleEnvsInTurn, AsyncVectorEnv: SingleEnvsTogether}
_TRIAL_STEPS = 4


class Chosen(NamedTuple):
    """An adapter, and what is known of whether a round's seed decides the round."""

    simulator: Simulator
    repeats: bool = True
    has_one_stream: bool = False
    """Whether it takes no seed, and yet every instance begins with the same episodes."""


def choose_adapter(
    env: Any, build: Build, mode: str, options: ResetOptions, build_takes_seed: bool
) -> Chosen:
    """A simulator that is not known takes a few steps, to show how it is seeded."""
    if known := _KNOWN.get(f"{type(env).__module__}.{type(env).__name__}"):
        return Chosen(known(env, build, mode))
    if is_envpool(env) and build_takes_seed and own_setting(env, "max_num_players") == 1:
        return Chosen(EnvPool(env, build, mode))
    # Gymnasium 1.0 cannot reset single lanes.
    has_masks = hasattr(gymnasium.vector, "AutoresetMode")
    by_reset = (_OF_SINGLE_ENVS.get(type(env), Simulator) if has_masks else Simulator)(
        env, build, mode
    )
    if running_statistics(env):
        return Chosen(by_reset, repeats=False)
    trials = _Trials(env, options)
    with trials.tolerated(by_reset):
        first = trials.beginning(by_reset, 0)
        repeats = same(trials.beginning(by_reset, 0), first)
        if repeats and not (build_takes_seed and same(trials.beginning(by_reset, 1), first)):
            return Chosen(by_reset)
        by_reset.close()
        by_building = BuiltForEachRound(env, build, mode)
        by_building.env = None
        with contextlib.closing(by_building):
            first, again = (trials.beginning(by_building, 0) for _ in range(2))
        if not same(first, again):
            return Chosen(by_reset, repeats=False)
        if build_takes_seed:
            return Chosen(by_building)
        return Chosen(by_reset, repeats=False, has_one_stream=True)
    return Chosen(by_reset)


def running_statistics(env: Any) -> str | None:
    """The name of a vector wrapper that normalises by all that it has seen so far."""
    wrappers = gymnasium.wrappers.vector
    for layer in vector_layers(env):
        normalises = isinstance(layer, wrappers.NormalizeObservation | wrappers.NormalizeReward)
        if normalises and getattr(layer, "update_running_mean", True):
            return type(layer).__name__
    return None


class _Trials:
    """Runs the first steps of rounds, always under the same actions."""

    def __init__(self, env: Any, options: ResetOptions) -> None:
        self._lanes, _, space = lanes_and_spaces(env)
        self._space, self._options = copy.deepcopy(space), options

    def beginning(self, simulator: Simulator, row: int) -> list[Any]:
        """The observations and rewards of the first round in a row of rounds."""
        seed = row * ROUNDS_IN_A_ROW * self._lanes
        seed_globals(seed)
        self._space.seed(0)
        seen = [snapshot(simulator.begin(seed, self._options)[0])]
        is_running = np.ones(self._lanes, bool)
        for _ in range(_TRIAL_STEPS):
            actions = stack_rows(self._space, [self._space.sample()] * self._lanes)
            observations, rewards, *ends, _ = simulator.step(actions, is_running)
            seen.append(snapshot((observations, rewards)))
            is_running &= ~np.logical_or(*map(np.asarray, ends)).reshape(-1)
        simulator.errors.clear()
        return seen

    @contextlib.contextmanager
    def tolerated(self, simulator: Simulator) -> Iterator[None]:
        """The run's own episodes report what the simulator raises, in a new instance."""
        try:
            yield
        except USERS_ERRORS:
            with contextlib.suppress(Exception):
                simulator.close()
