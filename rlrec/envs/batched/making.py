"""Making a vector environment from settings."""

import contextlib
import copy
import inspect
from collections.abc import Container, Iterator, Mapping
from dataclasses import replace
from typing import cast

import gymnasium
from gymnasium.envs.registration import EnvSpec

from rlrec.base.checks import whole_number
from rlrec.base.errors import RlrecError, UsageError
from rlrec.base.loading import load_function, name_of
from rlrec.base.types import Keywords, Spec
from rlrec.envs.batched.named import family_of, task_of
from rlrec.envs.costs import COST
from rlrec.envs.functional.interface import FunctionalEnv, is_functional
from rlrec.envs.lookup import FoundEnv, constructor_of, find_env
from rlrec.envs.make import explain_failure
from rlrec.options.declare import options_of
from rlrec.options.recipe import NOT_RENDERED, EnvSettings
from rlrec.values.types import Env, VectorEnvLike

_WORK_WITH_VECTOR = (
    "env", "env_args", "reset_options", "wrappers", "max_episode_steps", "end_on_success",
    "cost_key",
)  # fmt: skip
_WORK_WITH_JAX = (
    "env", "env_args", "wrappers", "max_episode_steps", "end_on_success", "action_repeat",
    "cost_key",
)  # fmt: skip
_WORK_WITH_TORCH = ("env", "env_args", "max_episode_steps", "end_on_success", "cost_key")
# ALE's batched games clip rewards and press FIRE at a reset unless told not to. Single ones do not.
_AS_A_SINGLE_GAME = {"reward_clipping": False, "use_fire_reset": False}
_NO_TIME_LIMIT = 2**31 - 1
_SEED_SPREAD = 0x9E3779B1


def factory_takes_seed(env: Spec) -> bool:
    found = find_env(env)
    return callable(found) and "seed" in inspect.signature(found).parameters


def is_gymnasiums(found: FoundEnv) -> bool:
    """Returns whether an id's vector environment is Gymnasium's own, and so like its single one."""
    return str(getattr(found, "vector_entry_point", "")).startswith("gymnasium.")


def default_num_envs(env: Spec, device: str | None) -> int:
    """Returns the default --num-envs, which is high where an environment costs little."""
    if family := family_of(env):
        return family.default_lanes(device)
    if is_gymnasiums(find_env(env)):
        return 1024
    return 256 if names_a_functional_env(env) else 16


def names_a_functional_env(env: Spec) -> bool:
    """Returns whether a batched simulator is JAX's: a family's, or a factory without `num_envs`."""
    if family := family_of(env):
        return family.is_jax
    if not callable(found := find_env(env)):
        return False
    if inspect.isclass(found) and issubclass(found, FunctionalEnv):
        return True
    parameters = inspect.signature(found).parameters.values()
    return not any(each.name == "num_envs" or each.kind is each.VAR_KEYWORD for each in parameters)


def vector_time_limit(settings: EnvSettings, registered: int | None) -> int | None:
    """Returns a vector environment's time limit, or None if it has none.

    It is --max-episode-steps, or else the argument `max_episode_steps`, or else the registered one.
    """
    if settings.max_episode_steps is not None:
        return settings.max_episode_steps or None
    given = settings.env_args.get("max_episode_steps")
    if given is None:
        return registered
    # As in `gymnasium.make`, -1 lifts it.
    return max(0, whole_number(given, "--env-arg max_episode_steps", -1)) or None


def make_vector_env(
    settings: EnvSettings, count: int, seed: int, device: str | None = None
) -> VectorEnvLike:
    """Makes a vector environment of `count` environments, with the settings' wrappers.

    `seed` goes to a factory that takes one, and `device` is --device. Options that need single
    environments are refused.
    """
    name, found = name_of(settings.env), find_env(settings.env)
    arguments = copy.deepcopy(dict(settings.env_args))
    if "num_envs" in arguments:
        raise UsageError("Give the number of environments as --num-envs, and not by --env-arg.")
    family = family_of(settings.env)
    if names_a_functional_env(settings.env):
        with _failures_explained(name, found):
            return _make_functional(settings, arguments, count, device)
    if family:
        own = ["reset_options"] if family.prefix == "maniskill/" else []
        _refuse_other_options(settings, [*_WORK_WITH_TORCH, *own])
        with _failures_explained(name, found):
            task, limit = task_of(family, name), settings.max_episode_steps
            return family.load().named(task, arguments, limit, count, seed, family.device(device))
    _refuse_other_options(settings, _WORK_WITH_VECTOR)
    if isinstance(found, EnvSpec) and not found.vector_entry_point:
        raise RlrecError(f"{name} has no batched simulator. Drop --vector, and use --workers.")
    sets_limit = settings.max_episode_steps is not None or "max_episode_steps" in arguments
    if sets_limit and isinstance(found, EnvSpec) and is_gymnasiums(found):
        arguments["max_episode_steps"] = (
            vector_time_limit(settings, found.max_episode_steps) or _NO_TIME_LIMIT
        )
    with _failures_explained(name, found):
        arguments = _defaults_for(found) | arguments
        if isinstance(found, EnvSpec):
            env = gymnasium.make_vec(found, count, "vector_entry_point", **arguments)
        else:
            limit = (
                _NO_TIME_LIMIT if settings.max_episode_steps == 0 else settings.max_episode_steps
            )
            accepted = inspect.signature(found).parameters
            if limit and "max_episode_steps" in accepted:
                arguments.setdefault("max_episode_steps", limit)
            if "seed" in accepted:  # the user's seed shifts all seeds alike, so they stay distinct
                shift = whole_number(arguments.get("seed") or 0, "--env-arg seed", 0)
                arguments["seed"] = (seed + shift * _SEED_SPREAD) % 2**31
            env = found(num_envs=count, **arguments)
            _check_own_limit(env, settings.max_episode_steps)
        for wrapper in settings.wrappers:
            env = load_function(wrapper)(env)
    return env


@contextlib.contextmanager
def _failures_explained(name: str, found: FoundEnv) -> Iterator[None]:
    try:
        yield
    except RlrecError:
        raise
    except Exception as error:
        raise explain_failure(name, found, error) from error


def _refuse_other_options(settings: EnvSettings, allowed: Container[str]) -> None:
    """Raises if an option of the environment that is not `allowed` differs from its default."""
    for option in options_of(EnvSettings):
        is_set = getattr(settings, option.name) != getattr(EnvSettings(), option.name)
        if is_set and option.name not in allowed:
            advice = "With --vector, use the simulator's own settings through --env-arg."
            if family := family_of(settings.env):
                advice = f"Give the settings of {family.name} through --env-arg."
                if option.name in NOT_RENDERED and family.prefix == "maniskill/":
                    advice = "--env-arg obs_mode=rgb records ManiSkill's own cameras."
            if option.name == "reset_options":
                raise UsageError("This simulator takes no reset options. Use --env-arg.")
            if option.name in NOT_RENDERED and allowed is _WORK_WITH_JAX:
                advice = "Record states, and draw them afterwards with `rlrec replay`."
            raise UsageError(
                f"{option.flag} is among the options that wrap single environments. {advice}"
            )


def _make_functional(
    settings: EnvSettings, arguments: Keywords, count: int, asked_device: str | None
) -> VectorEnvLike:
    """Makes `count` lanes of a JAX simulator, which is a family's or the user's own."""
    name, family = name_of(settings.env), family_of(settings.env)
    if not (family or is_functional(env := constructor_of(find_env(settings.env))(**arguments))):
        raise RlrecError(
            f"With --vector, {name} must take num_envs and make a vector environment, or else "
            f"make an rlrec.FunctionalEnv. It gave a {type(env).__name__}."
        )
    _refuse_other_options(settings, _WORK_WITH_JAX)
    from rlrec.envs.functional.compiling import jax_device, on_device
    from rlrec.envs.functional.lanes import FunctionalLanes
    from rlrec.envs.functional.libraries import as_functional, repeated

    with on_device(device := jax_device(asked_device)):
        if family:
            limit = (
                settings.max_episode_steps and settings.max_episode_steps * settings.action_repeat
            )
            env = family.load().named(task_of(family, name), arguments, limit)
        env = repeated(as_functional(env), settings.action_repeat, settings.cost_key or COST)
        for wrapper in settings.wrappers:
            if not isinstance(env := load_function(wrapper)(env), FunctionalEnv):
                raise RlrecError(
                    f"A wrapper of a JAX simulator must give an rlrec.FunctionalEnv, and "
                    f"{name_of(wrapper)} gave a {type(env).__name__}."
                )
    return FunctionalLanes(env, name, count, device, family.distributions if family else ())


def _check_own_limit(env: VectorEnvLike, asked: int | None) -> None:
    """Refuses a time limit above the simulator's own, since rlrec can only cut episodes short."""
    own = own_setting(env, "max_episode_steps")
    if asked is not None and own and own < (asked or _NO_TIME_LIMIT):
        env.close()
        raise UsageError(
            f"The simulator ends its episodes after {own:,} steps, so --max-episode-steps {asked} "
            "cannot hold. Give its factory the argument max_episode_steps, and pass that on."
        )


def own_setting(env: VectorEnvLike, name: str) -> int | None:
    """Returns a number that a simulator was built with, or None. EnvPool keeps them in `config`."""
    if isinstance(config := getattr(env, "config", None), Mapping) and name in config:
        return cast(int | None, config[name])
    return getattr(getattr(env, "spec", None), name, None) or getattr(env, name, None)


def _defaults_for(found: FoundEnv) -> Keywords:
    """Returns the arguments that make ALE's vector environment act like a single game, or {}."""
    if not getattr(constructor_of(found, vector=True), "__module__", "").startswith("ale_py."):
        return {}
    registered = found.kwargs if isinstance(found, EnvSpec) else {}
    return {key: value for key, value in _AS_A_SINGLE_GAME.items() if key not in registered}


def as_single_env(settings: EnvSettings, count: int, device: str | None) -> EnvSettings:
    """Returns settings for a single environment that plays a JAX simulator's episodes exactly.

    `count` is the recorded number of lanes. The settings' frames are drawn around it.
    """
    frames = {name: getattr(settings, name) for name in NOT_RENDERED}
    of_lanes = replace(settings, **NOT_RENDERED)

    def make(render_mode: str | None = None) -> Env:
        from rlrec.envs.functional.one_lane import OneLane

        lanes = make_vector_env(of_lanes, count, 0, device)
        return OneLane(lanes, vector_time_limit(settings, lanes.time_limit), render_mode)

    return EnvSettings(make, max_episode_steps=0, end_on_success=settings.end_on_success, **frames)
