"""Environments whose episode is not chosen by the seed of `reset` alone."""

import contextlib
import copy
import inspect
from collections.abc import Callable
from dataclasses import replace

import gymnasium
import numpy as np

from rlrec.base.generators import globals_restored, seed_globals
from rlrec.base.types import Spec
from rlrec.envs import traits
from rlrec.envs.lookup import constructor_of, find_env
from rlrec.envs.make import make_env
from rlrec.envs.wrapper import RebuildableWrapper
from rlrec.options.recipe import NOT_RENDERED, EnvSettings
from rlrec.values.snapshot import same, snapshot
from rlrec.values.types import Env, ResetOptions, ResetResult, Space, StepResult, Value

_TRIAL_STEPS = 8
# Several, since two episodes of a small environment can be alike by chance.
_TRIAL_EPISODES = 4


def make_seeded(settings: EnvSettings, run_seed: int, seed: int | None = None) -> Env:
    """Makes an environment after seeding the global generators with the run's seed.

    `seed`, if given, becomes the argument `seed` of the environment's constructor.
    """
    if seed is not None:
        settings = replace(settings, env_args={**settings.env_args, "seed": seed})
    # Importing and building can both draw from the global generators.
    seed_globals(run_seed)
    find_env(settings.env)
    seed_globals(run_seed)
    return make_env(settings)


def seeded_as_recorded(settings: EnvSettings, run_seed: int) -> Env:
    """Makes an environment whose `reset(seed)` starts the episode that `collect` got for it.

    The caller's global random generators are left as they were.
    """
    seed_argument = settings.env_args.get("seed") or 0

    def build(seed: int | None) -> Env:
        with globals_restored():
            return make_seeded(settings, run_seed, seed)

    with globals_restored():
        seed_globals(run_seed)
        if constructor_takes_seed(settings.env) and is_seeded_when_built(settings, run_seed):
            return SeedsGlobals(BuiltAtReset(build(None), seed_argument, build))
        env = build(None)
        return SeedsGlobals(env) if _start_depends_on_globals(env, settings) else env


class BuiltAtReset(RebuildableWrapper):
    """Builds the environment anew at each reset, with the seed of that reset xor `given_seed`.

    A reset without a seed draws one. Without `build`, the environment is built from its spec.
    """

    def __init__(
        self,
        env: Env,
        given_seed: int = 0,
        build: Callable[[int], Env] | None = None,
    ) -> None:
        super().__init__(env, given_seed=given_seed)
        self._given_seed, self._build = given_seed, build or self._build_from_spec
        self._seeds = np.random.default_rng()

    def _build_from_spec(self, seed: int) -> Env:
        assert self.env.spec is not None
        return gymnasium.make(self.env.spec, seed=seed)

    def reset(self, *, seed: int | None = None, options: ResetOptions | None = None) -> ResetResult:
        if seed is None:
            seed = int(self._seeds.integers(2**31))
        else:
            self._seeds = np.random.default_rng(seed)
        self.env.close()  # some simulators allow only one instance at a time
        self.env = self._build(seed ^ self._given_seed)
        return self.env.reset(seed=seed, options=options)


class SeedsGlobals(RebuildableWrapper):
    """Seeds the global generators with a reset's seed, and restores them after that reset."""

    def reset(self, *, seed: int | None = None, options: ResetOptions | None = None) -> ResetResult:
        if seed is None:
            return self.env.reset(options=options)
        with globals_restored():
            seed_globals(seed)
            return self.env.reset(seed=seed, options=options)


def _start_depends_on_globals(env: Env, settings: EnvSettings) -> bool:
    """Returns whether a seeded reset's observation varies with the global random generators."""
    if traits.is_self_contained(env) and not settings.wrappers:
        return False

    def start(seed_of_globals: int) -> Value:
        seed_globals(seed_of_globals)
        return snapshot(env.reset(seed=0, options=snapshot(settings.reset_options) or None)[0])

    try:
        first = start(0)
        return not all(same(start(seed), first) for seed in range(1, _TRIAL_EPISODES))
    except Exception:  # the caller's own reset reports what the environment raises
        return False


def is_seeded_when_built(settings: EnvSettings, run_seed: int) -> bool:
    """Returns whether the constructor's `seed` decides the episodes, and that of `reset` does not.

    It builds a few instances to find out, and closes each before the next.
    """
    seed_argument = settings.env_args.get("seed") or 0

    def trial(built_with: int, reset_with: int) -> list[Value]:
        env = make_seeded(replace(settings, **NOT_RENDERED), run_seed, built_with ^ seed_argument)
        with contextlib.closing(env):
            return [_beginning(env, reset_with, settings) for _ in range(_TRIAL_EPISODES)]

    try:
        first = trial(1, 0)
        if all(same(episode, first[0]) for episode in first):
            return False
        return same(trial(1, 1), first) and not same(trial(2, 0), first)
    except Exception:  # the run's own episodes report what the environment raises
        return False


def constructor_takes_seed(env: Spec) -> bool:
    constructor = constructor_of(find_env(env))
    with contextlib.suppress(ValueError):  # one that is written in C may have no signature
        return "seed" in inspect.signature(constructor).parameters
    return False


def _beginning(env: Env, seed: int, settings: EnvSettings) -> list[Value]:
    """Returns the first observations and rewards of an episode, under fixed actions."""
    seed_globals(seed)
    first = env.reset(seed=seed, options=snapshot(settings.reset_options) or None)[0]
    return random_steps(first, env.step, env.action_space, seed=0, steps=_TRIAL_STEPS)


def random_steps(
    first: Value, step: Callable[[Value], StepResult], space: Space, seed: int, steps: int
) -> list[Value]:
    """Returns `first`, and then each step's observation and reward under seeded random actions."""
    actions, seen = copy.deepcopy(space), [snapshot(first)]
    actions.seed(seed)
    for _ in range(steps):
        observation, reward, terminated, truncated, _ = step(actions.sample())
        seen.append(snapshot((observation, reward)))
        if terminated or truncated:
            break
    return seen
