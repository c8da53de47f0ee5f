"""Building an environment and its wrappers from settings."""

import copy
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec
from gymnasium.wrappers import TimeLimit

from rlrec.base.errors import RlrecError, describe_error
from rlrec.base.loading import load_object, name_of, split_arguments
from rlrec.base.optional import install_command
from rlrec.envs.lookup import find_env
from rlrec.envs.settings import EnvSettings

# What to install when Gymnasium's own environments lack a dependency.
_GYMNASIUM_EXTRAS = {"mujoco": "gymnasium[mujoco]", "box2d": "gymnasium[box2d]"}


def make_env(settings: EnvSettings) -> gymnasium.Env:
    """The environment as the policy meets it, with its time limit."""
    found = find_env(settings.env)
    env = _make_base(found, settings)
    try:
        for wrap in _wrappers(settings):
            env = wrap(env)
    except BaseException:
        env.close()
        raise
    return env


def _make_base(found: EnvSpec | Callable[..., Any], settings: EnvSettings) -> gymnasium.Env:
    name = name_of(settings.env)
    arguments = copy.deepcopy(dict(settings.env_args))
    try:
        if isinstance(found, EnvSpec):
            # rlrec's own guards do the work of Gymnasium's checker and order wrappers.
            spec = dataclasses.replace(found, order_enforce=False, disable_env_checker=True)
            env = gymnasium.make(spec, **arguments)
        else:
            env = found(**arguments)
    except Exception as error:
        raise explain_failure(name, found, error) from error
    if not isinstance(env, gymnasium.Env):
        advice = "Add --vector." if hasattr(env, "num_envs") else "Subclass gymnasium.Env."
        raise RlrecError(f"{name} gave a {type(env).__name__}, not a gymnasium.Env. {advice}")
    return env if settings.max_episode_steps is None else _without_time_limit(env)


def explain_failure(name: str, found: Any, error: Exception) -> RlrecError:
    if isinstance(error, gymnasium.error.DependencyNotInstalled | ImportError):
        for family, package in _GYMNASIUM_EXTRAS.items():
            if family in f"{getattr(found, 'entry_point', '')} {error}".lower() and (
                "install" in str(error) or isinstance(error, ModuleNotFoundError)
            ):
                return RlrecError(
                    f"{name} needs {package}. Install it with: {install_command(package)}"
                )
    return RlrecError(f"Cannot make {name}: {describe_error(error)}")


def _without_time_limit(env: gymnasium.Env) -> gymnasium.Env:
    if isinstance(env, TimeLimit):
        return _without_time_limit(env.env)
    if isinstance(env, gymnasium.Wrapper):
        env.env = _without_time_limit(env.env)
    return env


def _wrappers(settings: EnvSettings) -> Iterator[Callable[[gymnasium.Env], gymnasium.Env]]:
    """What goes around the environment, innermost first."""
    if cap := settings.max_episode_steps:
        yield lambda env: TimeLimit(env, cap)
    for wrapper in settings.wrappers:
        yield lambda env, wrapper=wrapper: _apply_users_wrapper(wrapper, env)  # type: ignore[misc]


def _apply_users_wrapper(wrapper: Any, env: gymnasium.Env) -> gymnasium.Env:
    name, arguments = name_of(wrapper), {}
    if isinstance(wrapper, str):
        spec, arguments = split_arguments(wrapper)
        wrapper = load_object(spec)
    try:
        wrapped = wrapper(env, **arguments)
    except Exception as error:
        raise RlrecError(
            f"Cannot apply the wrapper {name}: {describe_error(error)}. "
            "Its arguments go in brackets, as in module:Name(key=value)."
        ) from error
    if not isinstance(wrapped, gymnasium.Env):
        raise RlrecError(f"The wrapper {name} gave a {type(wrapped).__name__}, not an environment.")
    return wrapped


def layers(env: gymnasium.Env) -> list[gymnasium.Env]:
    """The wrappers from the outermost in, and last the environment itself."""
    return [env, *layers(env.env)] if isinstance(env, gymnasium.Wrapper) else [env]
