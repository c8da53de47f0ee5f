"""What is known of an environment without running it."""

import math
import sys
from collections.abc import Iterator
from numbers import Real
from typing import Any

import gymnasium
from gymnasium import wrappers

from rlrec.envs.action_repeat import ActionRepeat
from rlrec.envs.agents import ParallelAgents
from rlrec.envs.make import layers
from rlrec.envs.simulator import is_dm_control

_OWN_GENERATOR = ("gymnasium.envs.", "ale_py.")
_ATARI_FRAME_RATE = 60


def is_self_contained(env: gymnasium.Env) -> bool:
    """Whether the innermost environment is known to leave the global generators alone."""
    return type(env.unwrapped).__module__.startswith(_OWN_GENERATOR)


def is_atari(env: gymnasium.Env) -> bool:
    return type(env.unwrapped).__module__.startswith("ale_py.")


def sticky_actions(env: gymnasium.Env) -> float | None:
    """In an Atari game, the chance that a frame repeats the action before."""
    game: Any = env.unwrapped
    return round(game.ale.getFloat("repeat_action_probability"), 6) if is_atari(env) else None


def frame_rate(env: Any) -> float | None:
    """The steps in a second, if the environment says."""
    stack: list[Any] = layers(env)
    rate = (getattr(env, "metadata", None) or {}).get("render_fps")
    if isinstance(env, gymnasium.Env) and is_dm_control(env):  # shimmy's is in milliseconds
        rate = 1 / stack[-1].control_timestep()
    elif isinstance(env, gymnasium.Env) and is_atari(env):  # ALE's is the speed of its window
        skipped = stack[-1]._frameskip
        rate = _ATARI_FRAME_RATE / skipped if isinstance(skipped, int) else None
    if not isinstance(rate, Real) or not 0 < float(rate) < math.inf:
        return None
    repeats = [each.times for each in stack if isinstance(each, ActionRepeat)]
    repeats += [each.frame_skip for each in stack if isinstance(each, wrappers.AtariPreprocessing)]
    return round(float(rate) / math.prod(repeats), 9)


def carried_state(env: gymnasium.Env) -> Iterator[str]:
    """A warning for each wrapper that makes an episode depend on more than its seed."""
    for layer in layers(env):
        name = type(layer).__name__
        normalises = isinstance(layer, wrappers.NormalizeObservation | wrappers.NormalizeReward)
        if normalises and getattr(layer, "update_running_mean", True):
            yield (
                f"The wrapper {name} carries statistics across episodes, so this run cannot be "
                "repeated once it is resumed or split. Record raw values and normalise them later."
            )
        elif isinstance(layer, wrappers.RecordEpisodeStatistics):
            yield (
                f"The wrapper {name} puts wall time in the infos, which therefore cannot be "
                "repeated. episodes/returns and episodes/lengths hold the rest without it."
            )


def package_versions(env: object) -> dict[str, str]:
    """Of the packages that the environment's code comes from."""
    parts: list[Any] = [*layers(env)] if isinstance(env, gymnasium.Env) else [env]
    parts += [each.inner.unwrapped for each in parts if isinstance(each, ParallelAgents)]
    modules = {base.__module__ for part in parts for base in type(part).__mro__}
    names = {"gymnasium", "numpy"} | {module.partition(".")[0] for module in modules}
    for module in filter(None, map(sys.modules.get, modules)):
        names |= {"mujoco", "Box2D", "cv2"} & vars(module).keys()
    versions = {name: getattr(sys.modules.get(name), "__version__", None) for name in sorted(names)}
    return {name: str(version) for name, version in versions.items() if version}
