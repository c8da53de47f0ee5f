"""From what the user calls an environment to a registered spec or a factory."""

from collections.abc import Callable
from typing import Any, cast

import gymnasium
from gymnasium.envs.registration import EnvSpec, load_env_creator

from rlrec.base.errors import RlrecError, UsageError, suggest
from rlrec.base.loading import import_location, load_object
from rlrec.base.optional import require
from rlrec.base.threads import thread_count
from rlrec.base.types import Spec
from rlrec.envs import old_gym
from rlrec.envs.batched.named import family_of
from rlrec.envs.families import FAMILIES
from rlrec.options.recipe import ENVPOOL, batched_prefix
from rlrec.values.types import VectorEnvLike

FoundEnv = EnvSpec | Callable[..., Any]
"""A registered environment's spec, or a class or function that makes an environment."""


def find_env(env: Spec) -> FoundEnv:
    """Returns the registered spec, or the factory, that an id or a `module:name` refers to."""
    if isinstance(env, gymnasium.Env):
        raise UsageError(
            "Pass the environment's id, or a function that makes it, not an instance. "
            "To record a loop of your own, use rlrec.Recorder."
        )
    if callable(env):
        return cast(FoundEnv, env)
    if not isinstance(env, str) or env.endswith(".py"):
        raise UsageError(f"Name the environment as an id, module:id or file.py:name, not {env!r}.")
    if batched_prefix(env) == ENVPOOL:
        return envpool_factory(env)
    if family := family_of(env):
        return cast(FoundEnv, family.load())
    location, _, name = env.rpartition(":")
    if not location:
        return _find_id(name)
    module = import_location(location)
    is_attribute = hasattr(module, name.partition(".")[0])
    if is_attribute or (name.isidentifier() and not _registered(name)):
        return cast(FoundEnv, load_object(env))
    return _find_id(name)


def constructor_of(found: FoundEnv, vector: bool = False) -> Any:
    """Returns the class or function that makes an environment or, with `vector`, a batch."""
    if not isinstance(found, EnvSpec):
        return found
    entry_point = found.vector_entry_point if vector else found.entry_point
    return load_env_creator(entry_point) if isinstance(entry_point, str) else entry_point


def _find_id(name: str) -> EnvSpec:
    """Returns the spec of an id, after importing the packages that may register it."""
    if spec := _registered(name):
        return spec
    likely = [family for family in FAMILIES if family.claims(name)]
    for family in likely or [each for each in FAMILIES if not each.has_namespace]:
        if family.is_installed():
            family.register()
            if spec := _registered(name):
                return spec
        elif likely:
            raise family.missing_for(name)
    if old_gym.is_registered_in_gym(name):
        raise RlrecError(f"{name} is registered only in the old gym package. {old_gym.ADVICE}")
    advice = suggest(name, gymnasium.registry) or (
        " `rlrec envs` lists them. If a package of yours registers it, write module:id."
    )
    raise RlrecError(f"No environment is registered as {name!r}.{advice}")


def _registered(name: str) -> EnvSpec | None:
    """Returns the spec of a registered id, or None. An id without a version means the newest."""
    if name in gymnasium.registry:
        return gymnasium.registry[name]
    versions = [spec for id_, spec in gymnasium.registry.items() if id_.rpartition("-v")[0] == name]
    return max(versions, key=lambda spec: spec.version or 0, default=None)


def envpool_ids() -> list[str]:
    return [ENVPOOL + each for each in require("envpool", f"{ENVPOOL}ID").list_all_envs()]


def envpool_factory(name: str) -> Callable[..., Any]:
    """Finds the factory for an id of the form envpool/ID."""
    envpool = require("envpool", name)
    if name not in (ids := envpool_ids()):
        advice = suggest(name, ids) or " `rlrec envs envpool` lists them."
        raise RlrecError(f"EnvPool has no task {name.removeprefix(ENVPOOL)!r}.{advice}")

    def make(
        num_envs: int = 1, seed: int = 0, max_episode_steps: int | None = None, **arguments: Any
    ) -> VectorEnvLike:
        arguments.setdefault("num_threads", min(num_envs, thread_count()))
        if max_episode_steps is not None:
            arguments["max_episode_steps"] = max_episode_steps
        task = name.removeprefix(ENVPOOL)
        return envpool.make_gymnasium(task, num_envs=num_envs, seed=seed, **arguments)

    return make
