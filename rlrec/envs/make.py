"""Building an environment and its wrappers from settings."""

import copy
import dataclasses
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec
from gymnasium.wrappers import AtariPreprocessing, TimeLimit

from rlrec.base.errors import RlrecError, UsageError, describe_error, suggest
from rlrec.base.loading import inherits_from, load_function, name_of
from rlrec.base.optional import install_command
from rlrec.base.types import Spec
from rlrec.envs import old_gym
from rlrec.envs.action_repeat import ActionRepeat, OuterTimeLimit
from rlrec.envs.agents import as_one_environment
from rlrec.envs.atari import AtariPreset
from rlrec.envs.corrections import corrected
from rlrec.envs.costs import COST
from rlrec.envs.families import GYMNASIUM_EXTRAS
from rlrec.envs.functional.interface import IsFunctional, is_functional
from rlrec.envs.headless import explain_opengl_failure
from rlrec.envs.lead_in import LeadIn
from rlrec.envs.lookup import FoundEnv, find_env
from rlrec.envs.pixels import AddCameras, AddPixels, rendering_arguments
from rlrec.envs.simulator import SimState, keep_log_out_of_working_folder
from rlrec.envs.success import EndOnSuccess
from rlrec.envs.wrapper import layers
from rlrec.options.recipe import EnvSettings
from rlrec.values.types import Env

PRESETS = {"atari": AtariPreset}


def make_env(settings: EnvSettings) -> Env:
    """Returns the environment as the policy meets it, with its wrappers and its time limit."""
    found = find_env(settings.env)
    env = _make_base(found, settings)
    try:
        for wrap in _wrappers(found, settings):
            env = wrap(env)
    except BaseException:
        env.close()
        raise
    return env


def make_preset(settings: EnvSettings) -> AtariPreset | None:
    if settings.preset is None:
        return None
    if settings.preset not in PRESETS:
        raise UsageError(
            f"There is no preset {settings.preset!r}.{suggest(str(settings.preset), PRESETS)} "
            f"The presets are: {', '.join(PRESETS)}."
        )
    return PRESETS[settings.preset].from_arguments(settings.preset_args)


def _make_base(found: FoundEnv, settings: EnvSettings) -> Env:
    """Returns the environment without the wrappers that the settings add."""
    name = name_of(settings.env)
    arguments = copy.deepcopy(dict(settings.env_args))
    if preset := make_preset(settings):
        arguments = preset.env_arguments(found, arguments)
    try:
        if "mujoco" in sys.modules or "mujoco" in str(getattr(found, "entry_point", "")):
            keep_log_out_of_working_folder()
        if settings.pixels and not settings.cameras:
            arguments = rendering_arguments(found, arguments)
        if isinstance(found, EnvSpec):
            # rlrec's own guards do the work of Gymnasium's checker and order wrappers.
            spec = dataclasses.replace(found, order_enforce=False, disable_env_checker=True)
            env = gymnasium.make(spec, **arguments)
        else:
            env = found(**arguments)
    except UsageError:
        raise
    except Exception as error:
        raise explain_failure(name, found, error) from error
    if is_functional(env):
        raise IsFunctional(f"{name} is a JAX simulator, which only `collect` runs, in a batch.")
    env = as_one_environment(env, name)
    if not isinstance(env, gymnasium.Env):
        advice = "Add --vector." if hasattr(env, "num_envs") else "Subclass gymnasium.Env."
        if old_gym.is_from_gym(env):
            advice = f"It is of the old gym package. {old_gym.ADVICE}"
        raise RlrecError(f"{name} gave a {type(env).__name__}, not a gymnasium.Env. {advice}")
    return corrected(env if settings.max_episode_steps is None else _without_time_limit(env))


def explain_failure(name: str, found: FoundEnv, error: Exception) -> RlrecError:
    """Returns the error to raise when making an environment raised `error`, with advice."""
    # Importing mujoco loads the OpenGL library that MUJOCO_GL names, rendering or not.
    files = [frame.filename for frame in traceback.extract_tb(error.__traceback__)]
    if any(file.endswith("gl_context.py") for file in files):
        return explain_opengl_failure(error)
    if isinstance(error, gymnasium.error.DependencyNotInstalled | ImportError):
        is_missing = "install" in str(error) or isinstance(error, ModuleNotFoundError)
        mentioned = f"{getattr(found, 'entry_point', '')} {error}".lower()
        for family in GYMNASIUM_EXTRAS:
            if is_missing and family.modules[0].lower() in mentioned:
                return family.missing_for(name)
    problem = describe_error(error).rstrip(".")
    advice = old_gym.advice_for(problem)
    if "joint_type in" in problem:  # in gymnasium-robotics 1.4
        advice = f" It needs an older MuJoCo: {install_command('mujoco<3.12')}"
    elif isinstance(error, TypeError) and "required" in problem and "'num_envs'" in problem:
        advice = " If it makes a vector environment, add --vector."
    elif isinstance(error, AssertionError):
        advice = (
            " The environment refuses its arguments: check --env-arg, or see where with --debug."
        )
    return RlrecError(f"Cannot make {name}: {problem}.{advice}")


def _time_limit_of(layer: Any) -> int | None:
    """Returns the step at which a wrapper truncates episodes, or None if it is no time limit."""
    is_limit = isinstance(layer, TimeLimit) or inherits_from(
        layer, "mani_skill", "TimeLimitWrapper"
    )
    return layer._max_episode_steps if is_limit else None


def _without_time_limit(env: Env) -> Env:
    """Removes every time-limit wrapper from an environment's stack of wrappers."""
    if isinstance(env, gymnasium.Wrapper) and _time_limit_of(env):
        return _without_time_limit(env.env)
    if isinstance(env, gymnasium.Wrapper):
        env.env = _without_time_limit(env.env)
    return env


def _wrappers(found: FoundEnv, settings: EnvSettings) -> Iterator[Callable[[Env], Env]]:
    """Yields a function for each wrapper that the settings ask for, innermost first."""
    preset, cap = make_preset(settings), settings.max_episode_steps
    repeat = settings.action_repeat
    if preset:
        yield lambda env: preset.wrap(env, isinstance(found, EnvSpec))
        cap = preset.default_cap if cap is None else cap
    if repeat > 1:
        summed = preset.reward_infos if preset else ()
        yield lambda env: ActionRepeat(env, repeat, summed, settings.cost_key or COST)
    if cap:
        limit = OuterTimeLimit if preset or repeat > 1 else TimeLimit
        yield lambda env: limit(env, int(cap))
    for wrapper in settings.wrappers:
        yield lambda env, wrapper=wrapper: _apply_users_wrapper(wrapper, env)  # type: ignore[misc]
    if settings.start_from:
        yield LeadIn
    if (steps := settings.end_on_success) is not None:
        yield lambda env: EndOnSuccess(env, steps)
    if settings.sim_state:
        yield SimState
    if settings.cameras:
        yield lambda env: AddCameras(
            env, settings.cameras, settings.pixel_size, settings.depth, settings.fast_frames
        )
    elif settings.pixels:
        yield lambda env: AddPixels(env, settings.pixel_size)


def _apply_users_wrapper(wrapper: Spec, env: Env) -> Env:
    name, wrap = name_of(wrapper), load_function(wrapper)
    try:
        wrapped = wrap(env)
    except Exception as error:
        raise RlrecError(
            f"Cannot apply the wrapper {name}: {describe_error(error)}. "
            "Its arguments go in brackets, as in module:Name(key=value)."
        ) from error
    if not isinstance(wrapped, gymnasium.Env):
        raise RlrecError(f"The wrapper {name} gave a {type(wrapped).__name__}, not an environment.")
    return wrapped


def time_limit_of(env: Env) -> int | None:
    """Returns an episode's time limit in recorded steps, or None if it has no limit.

    It is the lowest limit among the wrappers, divided by any frame skips outside that limit.
    """
    cap: int | None = None
    for layer in reversed(layers(env)):
        if limit := _time_limit_of(layer):
            cap = min(cap or limit, limit)
        elif cap and isinstance(layer, ActionRepeat):
            cap = -(-cap // layer.times)
        elif cap and isinstance(layer, AtariPreprocessing):
            cap = -(-cap // layer.frame_skip)
    return cap
