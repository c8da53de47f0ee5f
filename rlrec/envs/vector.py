"""Batched simulators: making one, and reading what it returns."""

import copy
import inspect
from collections.abc import Container, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec, load_env_creator

from rlrec.base.checks import whole_number
from rlrec.base.errors import RlrecError, UsageError
from rlrec.base.keys import escape
from rlrec.base.loading import load_function, name_of
from rlrec.envs.lookup import find_env
from rlrec.envs.make import explain_failure
from rlrec.options.declare import options_of
from rlrec.options.recipe import AUTORESET_MODES, EnvSettings
from rlrec.values.columns import INFOS
from rlrec.values.snapshot import IMMUTABLE, MAX_DEPTH, snapshot_info

NEXT_STEP, SAME_STEP, DISABLED = AUTORESET_MODES
_WORK_WITH_VECTOR = ("env", "env_args", "reset_options", "wrappers", "max_episode_steps")
# ALE's batched games clip rewards and press FIRE at a reset unless told not to. Single ones do not.
_AS_A_SINGLE_GAME = {"reward_clipping": False, "use_fire_reset": False}


def is_gymnasiums(found: Any) -> bool:
    """Whether the batched simulator is Gymnasium's own, which steps as its single one does."""
    return str(getattr(found, "vector_entry_point", "")).startswith("gymnasium.")


def default_num_envs(env: Any) -> int:
    """Gymnasium's own simulators are a few NumPy calls, whatever their width."""
    return 1024 if is_gymnasiums(find_env(env)) else 16


def vector_cap(settings: EnvSettings, registered: int | None) -> int | None:
    """The time limit, as for a single environment: the flag's, the argument's or its own."""
    if settings.max_episode_steps is not None:
        return settings.max_episode_steps or None
    given = settings.env_args.get("max_episode_steps")
    if given is None:
        return registered
    # As in `gymnasium.make`, -1 lifts it.
    return max(0, whole_number(given, "--env-arg max_episode_steps", -1)) or None


def make_vector_env(settings: EnvSettings, count: int, seed: int) -> Any:
    for option in options_of(EnvSettings):
        if option.name not in _WORK_WITH_VECTOR and (
            getattr(settings, option.name) != getattr(EnvSettings(), option.name)
        ):
            raise UsageError(
                f"{option.flag} is among the options that wrap single environments. "
                "With --vector, use the simulator's own settings through --env-arg."
            )
    name, found = name_of(settings.env), find_env(settings.env)
    arguments = copy.deepcopy(dict(settings.env_args))
    if isinstance(found, EnvSpec) and not found.vector_entry_point:
        raise RlrecError(f"{name} has no batched simulator. Drop --vector, and use --workers.")
    asked = settings.max_episode_steps is not None or "max_episode_steps" in arguments
    if asked and isinstance(found, EnvSpec) and is_gymnasiums(found):
        arguments["max_episode_steps"] = vector_cap(settings, found.max_episode_steps) or 2**31 - 1
    try:
        arguments = _defaults_for(found) | arguments
        if isinstance(found, EnvSpec):
            env = gymnasium.make_vec(found, count, "vector_entry_point", **arguments)
        else:
            offered = {"seed": seed, "max_episode_steps": settings.max_episode_steps or None}
            taken = inspect.signature(found).parameters
            given = {
                key: each for key, each in offered.items() if key in taken and each is not None
            }
            env = found(num_envs=count, **(given | arguments))
            _check_own_limit(env, settings.max_episode_steps)
        for wrapper in settings.wrappers:
            env = load_function(wrapper)(env)
    except RlrecError:
        raise
    except Exception as error:
        raise explain_failure(name, found, error) from error
    return env


def _check_own_limit(env: Any, asked: int | None) -> None:
    """rlrec can cut a simulator's episodes short, but cannot make them longer."""
    own = own_setting(env, "max_episode_steps")
    if asked and own and own < asked:
        env.close()
        raise UsageError(
            f"The simulator ends its episodes after {own:,} steps, so --max-episode-steps {asked} "
            "cannot hold. Give its factory the argument max_episode_steps, and pass that on."
        )


def own_setting(env: Any, name: str) -> int | None:
    """A number that a simulator was built with. EnvPool keeps those in `config`."""
    if isinstance(config := getattr(env, "config", None), Mapping) and name in config:
        return config[name]
    return getattr(getattr(env, "spec", None), name, None) or getattr(env, name, None)


def vector_layers(env: Any) -> list[Any]:
    """The wrappers from the outermost in, and last the simulator itself."""
    is_wrapper = isinstance(env, gymnasium.vector.VectorWrapper)
    return [env, *vector_layers(env.env)] if is_wrapper else [env]


def _defaults_for(found: Any) -> dict[str, Any]:
    """The arguments with which a simulator stores what the single environment would."""
    maker = found.vector_entry_point if isinstance(found, EnvSpec) else found
    maker = load_env_creator(maker) if isinstance(maker, str) else maker
    if not getattr(maker, "__module__", "").startswith("ale_py."):
        return {}
    registered = found.kwargs if isinstance(found, EnvSpec) else {}
    return {key: value for key, value in _AS_A_SINGLE_GAME.items() if key not in registered}


def lanes_and_spaces(env: Any) -> tuple[int, Any, Any]:
    """How many environments there are, and the spaces of one."""
    if isinstance(env, gymnasium.vector.VectorEnv):
        return env.num_envs, env.single_observation_space, env.single_action_space
    if hasattr(env, "__len__"):  # EnvPool
        return len(env), env.observation_space, env.action_space
    raise RlrecError(f"--vector needs a vector environment, not a {type(env).__name__}.")


def autoreset_mode(env: Any, given: str | None) -> str:
    if given not in (None, *AUTORESET_MODES):
        raise UsageError(
            f"The autoreset mode is one of {', '.join(AUTORESET_MODES)}, not {given!r}."
        )
    inner = getattr(env, "unwrapped", env)
    # The attribute first: Gymnasium's metadata dict can be shared between vector environments.
    mode = getattr(inner, "autoreset_mode", None) or getattr(env, "metadata", {}).get(
        "autoreset_mode"
    )
    by_name = {each.replace("-", ""): each for each in AUTORESET_MODES}
    declared = by_name.get(str(getattr(mode, "value", mode)).lower())
    if not hasattr(gymnasium.vector, "AutoresetMode") and type(inner).__module__.startswith(
        "gymnasium."
    ):
        declared = NEXT_STEP  # Gymnasium 1.0 has no other
    if given and declared and given != declared:
        raise UsageError(f"The environment declares the autoreset mode {declared}, not {given}.")
    if chosen := given or declared:
        return chosen
    raise UsageError(
        "The vector environment does not declare its autoreset mode. Say which of "
        f"{', '.join(AUTORESET_MODES)} it is with --autoreset-mode (in Python, autoreset_mode=)."
    )


def split_infos(infos: Any, lanes: Sequence[int], count: int) -> list[dict[Any, Any]]:
    """Some lanes' own infos, from a dict of arrays with its `_key` masks or a list of dicts."""
    if not isinstance(infos, Mapping):
        check_lanes(len(infos), count, "infos")
        return [infos[lane] or {} for lane in lanes]
    rows: list[dict[Any, Any]] = [{} for _ in lanes]
    for key, values in infos.items():
        if _is_mask(key, infos):
            continue
        members: list[Any]
        values, present = _on_the_host(values), _on_the_host(infos.get(f"_{key}"))
        if present is not None:
            check_lanes(np.size(present), count, f"flags in the info _{key}")
        if isinstance(values, Mapping):
            members = split_infos(values, lanes, count)
        elif isinstance(values, np.ndarray | list | tuple) and np.iterable(values):
            members = [values[lane] if len(values) == count else values for lane in lanes]
        else:
            members = [values] * len(lanes)
        for row, lane, member in zip(rows, lanes, members):
            if present is None or present[lane]:
                row[key] = member
    return rows


def check_lanes(found: int, count: int, what: str) -> None:
    if found != count:
        raise RlrecError(
            f"The vector environment gave {found:,} {what} for its {count:,} environments. Mend it."
        )


def _on_the_host(values: Any) -> Any:
    """A JAX array or a tensor as NumPy's, so that it is split into lanes like one."""
    is_foreign = not isinstance(values, np.ndarray) and hasattr(values, "__array__")
    return snapshot_info(values) if is_foreign else values


def info_arrays(
    infos: Any, lanes: np.ndarray, ignored: Container[str] = (), path: str = INFOS
) -> dict[str, np.ndarray] | None:
    """Copies of the leaves by path, without the keys that are `ignored` or that `lanes` all lack.

    `lanes` has a flag for each lane. None unless every other key has numbers for all those flagged.
    """
    if type(infos) is not dict or path.count("/") >= MAX_DEPTH - 1:
        return None
    arrays: dict[str, np.ndarray] = {}
    for key, values in infos.items():
        if type(key) is not str:
            return None
        if key in ignored or _is_mask(key, infos):
            continue
        if (present := _on_the_host(infos.get(f"_{key}"))) is not None:
            if type(present) is not np.ndarray or present.shape != lanes.shape:
                return None
            if not (count := np.count_nonzero(present[lanes])):
                continue
            if count < np.count_nonzero(lanes):
                return None
        values, inner = _on_the_host(values), f"{path}/{escape(key)}"
        if _has_numbers_for(values, len(lanes)):
            arrays[inner] = values.copy()
        elif found := info_arrays(values, lanes, path=inner):
            arrays |= found
        else:
            return None
    return arrays


def _has_numbers_for(values: Any, lanes: int) -> bool:
    if type(values) is not np.ndarray or values.shape[:1] != (lanes,) or not values.size:
        return False
    return values.dtype.type in IMMUTABLE and values.dtype.isnative


def _is_mask(key: Any, infos: Mapping[Any, Any]) -> bool:
    return isinstance(key, str) and key.startswith("_") and key[1:] in infos
