"""Corrections to well-known environments, without which they cannot be recorded exactly."""

import functools
import inspect
import operator
import sys
from collections.abc import Callable, Iterable
from typing import Any

import gymnasium
import numpy as np

from rlrec.base.loading import inherits_from
from rlrec.envs.agents import ParallelAgents
from rlrec.envs.costs import allow_six_values
from rlrec.envs.maniskill import unbatched
from rlrec.envs.wrapper import RebuildableWrapper
from rlrec.values.types import Env, ResetOptions, ResetResult

_META_WORLDS_GOAL = slice(36, 39)


def corrected(env: Env) -> Env:
    """Applies the fixes that Meta-World, ManiSkill and a few other environments need."""
    allow_six_values(env)
    _widen_meta_worlds_goal(env)
    _order_push_ts_shapes(env)
    env = unbatched(env)
    return ClearedAtReset(env) if _clearing(env) else env


def _widen_meta_worlds_goal(env: Env) -> None:
    """Removes the bounds of Meta-World's observed goal, which are 0 even where it is shown."""
    if not any(base.__name__ == "SawyerXYZEnv" for base in type(env.unwrapped).__mro__):
        return
    if isinstance(space := env.observation_space, gymnasium.spaces.Box):
        low, high = space.low.copy(), space.high.copy()
        low[_META_WORLDS_GOAL], high[_META_WORLDS_GOAL] = -np.inf, np.inf
        env.observation_space = gymnasium.spaces.Box(low, high, dtype=space.dtype.type)


def _order_push_ts_shapes(env: Env) -> None:
    """Sorts the set of shapes that PushT measures, whose order changes the reward's last bit."""
    if not inherits_from(env.unwrapped, "gym_pusht"):
        return
    module = vars(sys.modules["gym_pusht.envs.pusht"])
    outline = inspect.unwrap(module["pymunk_to_shapely"])

    @functools.wraps(outline)
    def in_order(body: Any, shapes: Iterable[Any]) -> Any:
        return outline(body, sorted(shapes, key=operator.attrgetter("area")))

    module["pymunk_to_shapely"] = in_order


def _clearing(env: Env) -> Callable[[], None] | None:
    """Returns a function that clears what the environment's reset leaves behind, or None."""
    inner: Any = env.unwrapped
    inner = inner.inner.unwrapped if isinstance(inner, ParallelAgents) else inner
    module = type(inner).__module__
    if module.startswith("gym_pusht.") and inner.render_mode:  # a frame marks the last action
        return lambda: setattr(inner, "_last_action", None)
    if "knights_archers_zombies" in module and hasattr(inner, "zombie_spawn_interval"):
        return lambda: inner.zombie_spawn_interval.reset()
    return None


class ClearedAtReset(RebuildableWrapper):
    """Clears before each reset what the environment would carry over from the episode before."""

    def reset(self, *, seed: int | None = None, options: ResetOptions | None = None) -> ResetResult:
        if clear := _clearing(self.env):
            clear()
        return self.env.reset(seed=seed, options=options)
