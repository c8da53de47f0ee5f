"""From what the user calls an environment to a registered spec or a factory."""

import importlib.util
import re
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium
from gymnasium.envs.registration import EnvSpec

from rlrec.base.errors import RlrecError, UsageError, suggest
from rlrec.base.loading import import_location, load_object
from rlrec.base.optional import install_command
from rlrec.envs import old_gym


class Family(NamedTuple):
    module: str
    package: str
    ids: str
    """A pattern for the family's ids, to tell which package an unknown one needs."""
    has_namespace: bool = False
    """If so the pattern matches all its ids, and the package is not imported for any other."""


FAMILIES = (
    Family("ale_py", "ale-py", r"ALE/|.*(NoFrameskip|Deterministic)-v|(Pong|Breakout)-v"),
    Family("minigrid", "minigrid", r"MiniGrid-|BabyAI-"),
    Family(
        "gymnasium_robotics",
        "gymnasium-robotics",
        r"Fetch|Hand(Reach|Manipulate)|(Point|Ant)Maze|Adroit|FrankaKitchen",
    ),
    Family("metaworld", "metaworld", r"Meta-World/", has_namespace=True),
    Family("gym_pusht", "gym-pusht", r"gym_pusht/|PushT", has_namespace=True),
    Family("shimmy", "shimmy[dm-control]", r"dm_control/", has_namespace=True),
    Family(
        "highway_env",
        "highway-env",
        r"(highway|merge|roundabout|parking|intersection|racetrack|two-way|u-turn|exit|lane-keep)",
    ),
    Family(
        "mo_gymnasium",
        "mo-gymnasium",
        r"mo-|deep-sea-treasure|minecart|four-room|fruit-tree|resource-gathering|fishwood"
        r"|breakable-bottles|water-reservoir",
    ),
)


def find_env(env: Any) -> EnvSpec | Callable[..., Any]:
    if isinstance(env, gymnasium.Env):
        raise UsageError(
            "Pass the environment's id, or a function that makes it, not an instance. "
            "To record a loop of your own, use rlrec.Recorder."
        )
    if callable(env):
        return env
    if not isinstance(env, str) or env.endswith(".py"):
        raise UsageError(f"Name the environment as an id, module:id or file.py:name, not {env!r}.")
    location, _, name = env.rpartition(":")
    if not location:
        return _find_id(name)
    module = import_location(location)
    is_attribute = hasattr(module, name.partition(".")[0])
    if is_attribute or (name.isidentifier() and not _registered(name)):
        return load_object(env)
    return _find_id(name)


def _find_id(name: str) -> EnvSpec:
    if spec := _registered(name):
        return spec
    likely = [family for family in FAMILIES if re.match(family.ids, name, re.IGNORECASE)]
    for family in likely or [each for each in FAMILIES if not each.has_namespace]:
        if importlib.util.find_spec(family.module):
            with warnings.catch_warnings():
                # dm_control tries a window first, though rlrec draws with a context of its own.
                warnings.filterwarnings("ignore", ".*DISPLAY environment variable")
                import_location(family.module)
            if spec := _registered(name):
                return spec
            if likely and family.module == "shimmy" and not importlib.util.find_spec("dm_control"):
                raise _needs(name, family)
        elif likely:
            raise _needs(name, family)
    if old_gym.is_registered_in_gym(name):
        raise RlrecError(f"{name} is registered only in the old gym package. {old_gym.ADVICE}")
    advice = suggest(name, gymnasium.registry) or (
        " If a package of yours registers it, write module:id."
    )
    raise RlrecError(f"No environment is registered as {name!r}.{advice}")


def _needs(name: str, family: Family) -> RlrecError:
    package = family.package
    return RlrecError(f"{name} needs {package}. Install it with: {install_command(package)}")


def _registered(name: str) -> EnvSpec | None:
    """The spec of an id. One without a version means the newest, as in `gymnasium.make`."""
    if name in gymnasium.registry:
        return gymnasium.registry[name]
    versions = [spec for id_, spec in gymnasium.registry.items() if id_.rpartition("-v")[0] == name]
    return max(versions, key=lambda spec: spec.version or 0, default=None)
