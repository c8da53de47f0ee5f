"""Environments that take their seed when they are built, and ignore the one given to `reset`."""

import contextlib
import copy
import inspect
from collections.abc import Callable
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec, load_env_creator

from rlrec.base.generators import seed_globals
from rlrec.envs.lookup import find_env
from rlrec.options.recipe import EnvSettings
from rlrec.values.snapshot import same, snapshot

_TRIAL_STEPS = 8
# Several, since two episodes of a small environment can be alike by chance.
_TRIAL_EPISODES = 4


def is_seeded_when_built(settings: EnvSettings, build: Callable[[int], gymnasium.Env]) -> bool:
    """Whether the constructor's `seed` determines the episodes, while that of `reset` does not.

    `build` makes the environment with a seed. Each instance is closed before the next is built.
    """

    def trial(built_with: int, reset_with: int) -> list[Any]:
        with contextlib.closing(build(built_with)) as env:
            return [_beginning(env, reset_with, settings) for _ in range(_TRIAL_EPISODES)]

    try:
        first = trial(1, 0)
        if all(same(episode, first[0]) for episode in first):
            return False
        return same(trial(1, 1), first) and not same(trial(2, 0), first)
    except Exception:  # the run's own episodes report what the environment raises
        return False


def constructor_takes_seed(env: Any) -> bool:
    found = find_env(env)
    constructor: Any = found.entry_point if isinstance(found, EnvSpec) else found
    if isinstance(constructor, str):
        constructor = load_env_creator(constructor)
    with contextlib.suppress(ValueError):  # one that is written in C may have no signature
        return "seed" in inspect.signature(constructor).parameters
    return False


def _beginning(env: gymnasium.Env, seed: int, settings: EnvSettings) -> list[Any]:
    """The first observations and rewards of an episode, always under the same actions."""
    actions = copy.deepcopy(env.action_space)
    actions.seed(0)
    seed_globals(seed)
    seen = [snapshot(env.reset(seed=seed, options=snapshot(settings.reset_options) or None)[0])]
    for _ in range(_TRIAL_STEPS):
        observation, reward, terminated, truncated, _ = env.step(actions.sample())
        seen.append(snapshot((observation, reward)))
        if terminated or truncated:
            break
    return seen
