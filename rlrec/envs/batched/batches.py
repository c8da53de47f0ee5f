"""Reading what a vector environment says of itself, and what it returns."""

import functools
from collections.abc import Container, Hashable, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np

from rlrec.base.errors import RlrecError, UsageError
from rlrec.base.keys import escape
from rlrec.base.tree import Tree, nest
from rlrec.envs.wrapper import layers
from rlrec.options.recipe import AUTORESET_MODES
from rlrec.values.columns import INFOS
from rlrec.values.snapshot import IMMUTABLE, MAX_DEPTH, snapshot_info
from rlrec.values.types import Arrays, Info, Space, VectorEnvLike, VectorInfos

NEXT_STEP, SAME_STEP, DISABLED = AUTORESET_MODES


def resets_twice(env: VectorEnvLike, mode: str) -> bool:
    """Returns whether an ended sub-environment autoresets even after an explicit reset.

    The workers of Gymnasium's `AsyncVectorEnv` do that without shared memory, up to 1.4 at least.
    """
    inner = layers(env)[-1]
    is_async = isinstance(inner, gymnasium.vector.AsyncVectorEnv)
    return is_async and mode == NEXT_STEP and not inner.shared_memory


def take_automatic_resets(env: VectorEnvLike, lanes: np.ndarray) -> None:
    """Steps some ended sub-environments of an `AsyncVectorEnv`, so that they autoreset now."""
    for lane in lanes.tolist():
        pipe = layers(env)[-1].parent_pipes[lane]
        pipe.send(("step", None))
        pipe.recv()


def lanes_and_spaces(env: VectorEnvLike) -> tuple[int, Space, Space]:
    """Returns the number of sub-environments, and the observation and action space of one."""
    if isinstance(env, gymnasium.vector.VectorEnv):
        return env.num_envs, _unbounded(env.single_observation_space), env.single_action_space
    if hasattr(env, "__len__"):  # an older EnvPool
        return len(env), _unbounded(env.observation_space), env.action_space
    raise RlrecError(f"--vector needs a vector environment, not a {type(env).__name__}.")


def _unbounded(space: Space) -> Space:
    """Returns the space with infinite bounds where EnvPool wrongly allows only positive floats."""
    if type(space) is gymnasium.spaces.Dict:
        return gymnasium.spaces.Dict([(key, _unbounded(each)) for key, each in space.items()])
    if type(space) is gymnasium.spaces.Box and space.dtype.kind == "f" and space.low.size:
        limits = np.finfo(space.dtype)
        if (space.low == limits.tiny).all() and (space.high == limits.max).all():
            return gymnasium.spaces.Box(-np.inf, np.inf, space.shape, space.dtype.type)
    return space


def autoreset_mode(env: VectorEnvLike, given: str | None) -> str:
    """Returns the mode that the environment declares or the user gave. They must agree."""
    if given not in (None, *AUTORESET_MODES):
        raise UsageError(
            f"The autoreset mode is one of {', '.join(AUTORESET_MODES)}, not {given!r}."
        )
    inner = getattr(env, "unwrapped", env)
    metadata = getattr(env, "metadata", {})
    # ALE's simulator writes its mode into the base class's dict, which others then inherit.
    if given and metadata is gymnasium.vector.VectorEnv.metadata:
        metadata = {}
    # The attribute comes first, since vector environments can share their metadata.
    mode = getattr(inner, "autoreset_mode", None) or metadata.get("autoreset_mode")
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


def split_infos(infos: VectorInfos, lanes: Sequence[int], count: int) -> list[Info]:
    """Splits the infos of `count` sub-environments, and returns a dict for each of `lanes`."""
    if not isinstance(infos, Mapping):
        check_lanes(len(infos), count, "infos")
        return [infos[lane] or {} for lane in lanes]
    rows: list[Info] = [{} for _ in lanes]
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
    """Raises unless a vector environment gave one value for each of its `count` environments."""
    if found != count:
        raise RlrecError(
            f"The vector environment gave {found:,} {what} for its {count:,} environments. Mend it."
        )


def _on_the_host(values: Any) -> Any:
    """Returns a JAX array or a tensor as a NumPy array, and any other value as it is."""
    is_foreign = not isinstance(values, np.ndarray) and hasattr(values, "__array__")
    return snapshot_info(values) if is_foreign else values


def info_arrays(
    infos: VectorInfos, lanes: np.ndarray, ignored: Container[str] = (), path: str = INFOS
) -> Arrays | None:
    """Returns copies of a vector environment's infos as arrays by column path, or None.

    `lanes` flags the sub-environments that count. Keys that are `ignored`, or that all of those
    lack, are left out. The result is None unless every other key has numbers for all of them.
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


def arrays_like(infos: VectorInfos, usual: dict[str, Any], into: dict[str, np.ndarray]) -> bool:
    """Copies a vector environment's infos `into` arrays, if they match the `usual` layout.

    It returns whether they do. `usual` has the path, dtype and shape for each key, from `form_of`.
    """
    if type(infos) is not dict or len(infos) != len(usual):
        return False
    for key, form in usual.items():
        values = infos.get(key)
        if type(form) is dict:
            if not arrays_like(values, form, into):
                return False
        elif type(values) is np.ndarray and values.dtype == form[1] and values.shape == form[2]:
            into[form[0]] = values.copy()
        else:
            return False
    return True


def form_of(arrays: dict[str, np.ndarray]) -> dict[str, Tree]:
    """Returns the path, dtype and shape of each array from `info_arrays`, nested like the infos."""
    forms = {path: (path, each.dtype, each.shape) for path, each in arrays.items()}
    return dict(nest(forms, INFOS))


def _has_numbers_for(values: object, lanes: int) -> bool:
    """Returns whether `values` is an array of numbers with a row for each sub-environment."""
    if type(values) is not np.ndarray or values.shape[:1] != (lanes,) or not values.size:
        return False
    return values.dtype.type in IMMUTABLE and values.dtype.isnative


def _is_mask(key: Hashable, infos: Container[str]) -> bool:
    return isinstance(key, str) and key.startswith("_") and key[1:] in infos


def lanes_with_any(infos: VectorInfos, keys: Sequence[str], count: int) -> np.ndarray:
    """Flags each sub-environment whose info has a true value under one of the keys."""
    if isinstance(infos, Mapping):
        infos = {name: infos[name] for key in keys for name in (key, f"_{key}") if name in infos}
        if all(type(each) is np.ndarray and each.shape == (count,) for each in infos.values()):
            flags = {name: each.astype(bool) for name, each in infos.items()}
            found = (flags[key] & flags.get(f"_{key}", True) for key in keys if key in flags)
            return functools.reduce(np.logical_or, found, np.zeros(count, bool))
    own = split_infos(infos, range(count), count)
    return np.array([any(np.any(info.get(key)) for key in keys) for info in own])
