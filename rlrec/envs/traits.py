"""What is known of an environment without running it."""

import dataclasses
import math
import sys
from collections.abc import Iterator
from numbers import Real
from typing import Any

import gymnasium
from gymnasium import wrappers
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from rlrec.envs.agents import ParallelAgents
from rlrec.envs.sb3_vec_env import AsVectorEnv
from rlrec.envs.simulator import is_dm_control, parts_of, robosuite_task
from rlrec.envs.wrapper import layers
from rlrec.values.types import Env

_OWN_GENERATOR = ("gymnasium.envs.", "ale_py.")
_SET_UP_AT_RESET = ("gym_pusht.", "gym_aloha.", "rlrec.envs.aloha", "rlrec.envs.robosuite_tasks")
DEFAULT_FPS = 30.0
"""The rate at which to show an environment that has no frame rate."""
_ATARI_FRAME_RATE = 60
_REPEATS = {
    "ActionRepeat": "times",
    "AtariPreprocessing": "frame_skip",
    "MaxAndSkipEnv": "_skip",
    "MaxAndSkipObservation": "_skip",
    "RepeatAction": "num_repeats",
}
"""Wrappers that take several steps for one, and the attribute of each that says how many."""


def is_self_contained(env: Env) -> bool:
    """Returns whether the unwrapped environment is known to use no global random generator."""
    return type(env.unwrapped).__module__.startswith(_OWN_GENERATOR)


def draws_nothing_when_built(env: Env) -> bool:
    """Returns whether the unwrapped environment is known to keep nothing random from its build."""
    return type(env.unwrapped).__module__.startswith(_SET_UP_AT_RESET)


def is_atari(env: Env) -> bool:
    return type(env.unwrapped).__module__.startswith("ale_py.")


def sticky_actions(env: Env) -> float | None:
    """Returns the chance that an Atari frame repeats the last action, or None for other games."""
    game: Any = env.unwrapped
    return round(game.ale.getFloat("repeat_action_probability"), 6) if is_atari(env) else None


def frame_rate(env: Any) -> float | None:
    """Returns an environment's frame rate in steps per second of simulated time, or None.

    It takes a single or a vector environment. `render_fps` is only a display rate, so it counts
    only where the environment reports no other rate.
    """
    inner = parts_of(env)[0]
    if isinstance(inner, AsVectorEnv) and inner.single_spec:
        bare = dataclasses.replace(inner.single_spec, additional_wrappers=())
        with gymnasium.make(bare) as single:
            return frame_rate(single)
    if isinstance(inner, SyncVectorEnv):
        rate, *others = set(map(frame_rate, inner.envs))
        return None if others else rate
    if isinstance(inner, AsVectorEnv | AsyncVectorEnv):  # other processes hold the environments
        return None
    if not _is_positive(rate := _unwrapped_rate(env)):
        return None
    for layer in layers(env):
        for name in {base.__name__ for base in type(layer).__mro__} & _REPEATS.keys():
            rate /= getattr(layer, _REPEATS[name], 1)
    return round(float(rate), 9)


def _unwrapped_rate(env: Any) -> Any:
    """Returns the frame rate before any wrapper skips frames, from where each library keeps it."""
    parts = parts_of(env)
    inner = parts[0]
    modules = [base.__module__ for base in type(inner).__mro__]

    def comes_from(*packages: str) -> bool:
        return any(module.startswith(packages) for module in modules)

    if comes_from("ale_py."):
        arguments = inner.spec.kwargs if inner.spec else {}  # the vector one keeps no attribute
        skipped = getattr(inner, "_frameskip", arguments.get("frameskip"))
        return _ATARI_FRAME_RATE / skipped if isinstance(skipped, int) else None
    if isinstance(env, gymnasium.Env) and is_dm_control(env):
        return 1 / inner.control_timestep()
    if task := robosuite_task(env):
        return task.control_freq
    if comes_from("highway_env."):
        return inner.config["policy_frequency"]
    if comes_from("mani_skill."):
        return inner.control_freq
    if comes_from("gym_pusht."):
        return inner.control_hz

    render_fps: Any = (getattr(env, "metadata", None) or {}).get("render_fps")
    if comes_from("gymnasium.envs.functional_jax_env"):
        parts.append(inner.func_env.get_default_params())
    intervals = [getattr(part, "dt", None) for part in parts]
    if comes_from("gymnasium.envs.classic_control.cartpole"):
        intervals = [inner.tau]
    seconds: Any = next(filter(_is_positive, intervals), None)
    if seconds is None:
        return render_fps
    if comes_from("gymnasium.envs.", "gymnasium_robotics."):
        return 1 / seconds
    # Elsewhere `dt` may be a step of the physics, of which the environment takes several.
    return (
        1 / seconds
        if _is_positive(render_fps) and round(1 / seconds) == round(render_fps)
        else None
    )


def _is_positive(value: object) -> bool:
    return isinstance(value, Real) and 0 < float(value) < math.inf


def _updates_statistics(layer: object) -> bool:
    kinds = (wrappers.NormalizeObservation, wrappers.NormalizeReward)
    of_vectors = (wrappers.vector.NormalizeObservation, wrappers.vector.NormalizeReward)
    return isinstance(layer, kinds + of_vectors) and getattr(layer, "update_running_mean", True)


def running_statistics(env: Any) -> str | None:
    """Returns the name of a wrapper that normalises by all that it has seen so far, or None."""
    return next((type(each).__name__ for each in layers(env) if _updates_statistics(each)), None)


def carried_state(env: Env) -> Iterator[str]:
    """Yields a warning for each wrapper that makes an episode depend on more than its seed."""
    for layer in layers(env):
        name = type(layer).__name__
        if _updates_statistics(layer):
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
    """Returns the versions of the packages that an environment's code comes from."""
    parts: list[Any] = [*layers(env)] if isinstance(env, gymnasium.Env) else [env]
    parts += [each.inner.unwrapped for each in parts if isinstance(each, ParallelAgents)]
    modules = {base.__module__ for part in parts for base in type(part).__mro__}
    names = {"gymnasium", "numpy"} | {module.partition(".")[0] for module in modules}
    for module in filter(None, map(sys.modules.get, modules)):
        names |= {"mujoco", "Box2D", "cv2"} & vars(module).keys()
    versions = {name: getattr(sys.modules.get(name), "__version__", None) for name in sorted(names)}
    return {name: str(version) for name, version in versions.items() if version}
