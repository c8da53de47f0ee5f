"""Choosing the adapter for a vector environment, and finding out how it takes a seed."""

import contextlib
import copy
import functools
from collections.abc import Mapping
from typing import NamedTuple

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from rlrec.base.devices import CUDA
from rlrec.base.errors import USERS_ERRORS, UsageError
from rlrec.base.generators import seed_globals
from rlrec.envs.batched.batches import lanes_and_spaces, split_infos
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
    DeviceLanes,
    Simulator,
    is_envpool,
)
from rlrec.envs.traits import running_statistics
from rlrec.envs.wrapper import layers
from rlrec.values.batches import stack_rows
from rlrec.values.snapshot import same, snapshot
from rlrec.values.types import Batch, ResetOptions, Space, VectorEnvLike, VectorInfos

_KNOWN = {
    "gymnasium.envs.classic_control.cartpole.CartPoleVectorEnv": CartPoles,
    "ale_py.vector_env.AtariVectorEnv": AtariGames,
}
"""The adapter for each class of simulator that is known, without wrappers or subclasses."""
_OF_SINGLE_ENVS = {SyncVectorEnv: SingleEnvsInTurn, AsyncVectorEnv: SingleEnvsTogether}
_TRIAL_STEPS = 32


class Chosen(NamedTuple):
    """The adapter that steps a vector environment, and whether a seed repeats its episodes."""

    simulator: Simulator
    repeats: bool = True
    has_one_stream: bool = False
    """Whether the simulator takes no seed, and yet every instance begins with the same episodes."""


def choose_adapter(
    env: VectorEnvLike, build: Build, mode: str, options: ResetOptions, built_with: int | None
) -> Chosen:
    """Returns the adapter through which to step a vector environment.

    An unknown environment is run briefly, to find whether its episodes follow the seed of `reset`,
    the seed of its factory, or neither. `built_with` is the seed that its factory got, or None if
    that takes none.
    """
    if isinstance(env, DeviceLanes):
        simulator = env.adapter(build)
        if not (env.repeats and env.device == CUDA) or env.is_functional:
            return Chosen(simulator, env.repeats)
        space = copy.deepcopy(env.single_action_space)
        return Chosen(
            simulator, same(*(_beginning(space, options, simulator, 0) for _ in range(2)))
        )
    if known := _KNOWN.get(f"{type(env).__module__}.{type(env).__name__}"):
        return Chosen(known(env, build, mode))
    if options and is_envpool(layers(env)[-1]):
        env.close()
        raise UsageError("EnvPool takes no reset options. Give its settings with --env-arg.")
    if is_envpool(env) and built_with is not None and _is_seeded_pool(env, build, built_with):
        return Chosen(EnvPool(env, build, mode))
    has_masks = hasattr(gymnasium.vector, "AutoresetMode")  # Gymnasium 1.0 cannot reset one lane
    kind = _OF_SINGLE_ENVS.get(type(env), Simulator) if has_masks else Simulator
    by_reset = kind(env, build, mode)
    if running_statistics(env):
        return Chosen(by_reset, repeats=False)
    beginning = functools.partial(_beginning, copy.deepcopy(lanes_and_spaces(env)[2]), options)
    first = beginning(by_reset, 0)
    repeats = same(beginning(by_reset, 0), first)
    if repeats and (built_with is None or not same(beginning(by_reset, 1), first)):
        return Chosen(by_reset)
    by_building = BuiltForEachRound(env, build, mode)
    by_building.env = None
    by_reset.close()
    with contextlib.closing(by_building):
        first = beginning(by_building, 0)
        if not same(beginning(by_building, 0), first):
            return Chosen(by_reset, repeats=False)
        if repeats or (built_with is not None and not same(beginning(by_building, 1), first)):
            return Chosen(by_building)
    return Chosen(by_reset, repeats=False, has_one_stream=True)


def _is_seeded_pool(pool: VectorEnvLike, build: Build, built_with: int) -> bool:
    """Returns whether an EnvPool is single-player, and its factory passes the seed on to it."""
    if own_setting(pool, "max_num_players") != 1:
        return False
    if pool.config["seed"] == built_with and not pool.config.get("env_seed"):
        return True
    with contextlib.closing(build(built_with + 1)) as other:
        name = "env_seed" if pool.config.get("env_seed") else "seed"
        return bool(other.config[name] != pool.config[name])


def _beginning(space: Space, options: ResetOptions, simulator: Simulator, row: int) -> list[Batch]:
    """Returns a vector environment's first observations and rewards, under fixed actions.

    `row` picks the seed: each row is a separate block of seeds.
    """
    seed, seen = row * ROUNDS_IN_A_ROW * simulator.lanes, []
    is_running = np.ones(simulator.lanes, bool)
    seed_globals(seed)
    space.seed(0)
    try:
        observations, infos = simulator.begin(seed, options)
        seen.append(snapshot(observations))
        while len(seen) <= _TRIAL_STEPS and is_running.any():
            actions = _allowed_actions(space, infos, simulator.lanes)
            observations, rewards, *ends, infos = simulator.step(actions, is_running)
            seen.append(snapshot((observations, rewards)))
            is_running &= ~np.logical_or(*map(np.asarray, ends)).reshape(-1)
    except USERS_ERRORS:  # the run's own episodes report it, in a new instance
        with contextlib.suppress(Exception):
            simulator.close()
    simulator.errors.clear()
    return seen


def _allowed_actions(space: Space, infos: VectorInfos, lanes: int) -> Batch:
    """Returns a batch of one sampled action, or of the first allowed where there is a mask."""
    actions = [space.sample()] * lanes
    may_have_masks = not isinstance(infos, Mapping) or "action_mask" in infos
    if may_have_masks and isinstance(space, gymnasium.spaces.Discrete):
        for lane, info in enumerate(split_infos(infos, range(lanes), lanes)):
            if (mask := info.get("action_mask")) is not None:
                actions[lane] = space.start + np.argmax(mask)
    return stack_rows(space, actions)
