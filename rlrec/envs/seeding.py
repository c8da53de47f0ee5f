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

    `build` makes the environment with a seed. Only instances that are then closed are tried.
    """
    try:
        if not _constructor_takes_seed(find_env(settings.env)):
            return False
        first = _trial(build, 1, settings)
        if all(same(episode, first[0]) for episode in first):
            return False
        return same(_trial(build, 1, settings), first) and not same(
            _trial(build, 2, settings), first
        )
    except Exception:  # the run's own episodes report what the environment raises
        return False


def _constructor_takes_seed(found: Any) -> bool:
    constructor: Any = found.entry_point if isinstance(found, EnvSpec) else found
    if isinstance(constructor, str):
        constructor = load_env_creator(constructor)
    return "seed" in inspect.signature(constructor).parameters


def _trial(build: Callable[[int], gymnasium.Env], seed: int, settings: EnvSettings) -> list[Any]:
    """The beginnings of some episodes of one instance, all with one reset seed and one policy."""
    episodes = []
    with contextlib.closing(build(seed)) as env:
        for _ in range(_TRIAL_EPISODES):
            actions = copy.deepcopy(env.action_space)
            actions.seed(0)
            seed_globals(0)
            seen = [
                snapshot(env.reset(seed=0, options=snapshot(settings.reset_options) or None)[0])
            ]
            for _ in range(_TRIAL_STEPS):
                observation, reward, terminated, truncated, _ = env.step(actions.sample())
                seen.append(snapshot((observation, reward)))
                if terminated or truncated:
                    break
            episodes.append(seen)
    return episodes
