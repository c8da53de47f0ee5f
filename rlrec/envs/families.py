"""The well-known families of environments: their ids, and the packages that they need."""

import importlib.util
import re
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import gymnasium
from gymnasium.envs.registration import EnvSpec

from rlrec.base.errors import RlrecError
from rlrec.base.loading import import_location
from rlrec.base.optional import install_command
from rlrec.base.types import Keywords

ROBOSUITE = "robosuite/"


class Family(NamedTuple):
    """A well-known group of environments, such as Atari, and the package that provides it."""

    name: str
    modules: tuple[str, ...]
    """The modules that must be installed. Importing the first registers the ids."""
    package: str
    ids: str
    """A pattern for the family's ids, to tell which package an unknown one needs."""
    example: str
    has_namespace: bool = False
    """Whether `ids` matches all the family's ids, so that no other id needs its package."""

    def claims(self, name: str) -> bool:
        """Returns whether an environment id looks like one of this family's."""
        return bool(re.match(self.ids, name, re.IGNORECASE))

    @property
    def install(self) -> tuple[str, ...]:
        """The arguments of `pip install`."""
        return (self.package,)

    def is_installed(self) -> bool:
        return all(map(importlib.util.find_spec, self.modules))

    def missing_for(self, name: str) -> RlrecError:
        """Returns the error that says how to install the package that an environment needs."""
        command = install_command(self.package)
        return RlrecError(f"{name} needs {self.package}. Install it with: {command}")

    def register(self) -> None:
        with warnings.catch_warnings():
            # dm_control tries a window first, though rlrec draws with a context of its own.
            warnings.filterwarnings("ignore", ".*DISPLAY environment variable")
            import_location(self.modules[0])


FAMILIES = (
    Family("Atari", ("ale_py",), "ale-py",
           r"ALE/|.*(NoFrameskip|Deterministic)-v|(Pong|Breakout)-v", "ALE/Breakout-v5"),
    Family("MiniGrid and BabyAI", ("minigrid",), "minigrid",
           r"MiniGrid-|BabyAI-", "MiniGrid-DoorKey-8x8-v0"),
    Family("Gymnasium-Robotics", ("gymnasium_robotics",), "gymnasium-robotics",
           r"Fetch|Hand(Reach|Manipulate)|(Point|Ant)Maze|Adroit|FrankaKitchen", "FetchReach-v4"),
    Family("Meta-World", ("metaworld",), "metaworld",
           r"Meta-World/", "Meta-World/MT1", has_namespace=True),
    Family("PushT", ("gym_pusht",), "gym-pusht",
           r"gym_pusht/|PushT", "gym_pusht/PushT-v0", has_namespace=True),
    Family("robosuite", ("rlrec.envs.robosuite_tasks", "robosuite"), "robosuite",
           ROBOSUITE, "robosuite/Lift", has_namespace=True),
    Family("ALOHA", ("rlrec.envs.aloha", "gym_aloha"), "gym-aloha",
           r"(gym_)?aloha", "aloha/TransferCube", has_namespace=True),
    Family("DeepMind Control", ("shimmy", "dm_control"), "shimmy[dm-control]",
           r"dm_control/", "dm_control/cheetah-run-v0", has_namespace=True),
    Family("highway-env", ("highway_env",), "highway-env",
           r"highway|merge|roundabout|parking|intersection|racetrack|two-way|u-turn|exit|lane-keep",
           "highway-v0"),
    Family("MO-Gymnasium", ("mo_gymnasium",), "mo-gymnasium",
           r"mo-|deep-sea-treasure|minecart|four-room|fruit-tree|resource-gathering|fishwood"
           r"|breakable-bottles|water-reservoir", "deep-sea-treasure-v0"),
)  # fmt: skip

GYMNASIUM_EXTRAS = (
    Family("MuJoCo", ("mujoco", "imageio"), "gymnasium[mujoco]",
           r"(mo-)?(Ant|HalfCheetah|Hopper|Humanoid|Inverted|Pusher|Reacher|Swimmer|Walker2d)",
           "Hopper-v5"),
    Family("Box2D", ("Box2D",), "gymnasium[box2d]",
           r"(mo-)?(Lunar-?Lander|BipedalWalker|CarRacing)", "LunarLander-v3"),
    Family("Gymnasium's JAX versions", ("jax", "flax"), "gymnasium[jax]",
           r"phys2d/|tabular/", "phys2d/CartPole-v1"),
)  # fmt: skip
"""Gymnasium's own families, whose ids are registered even if their packages are missing."""

_RETIRED = re.compile(r"MujocoPy|gymnasium_robotics\.envs\.mujoco|_raise_|compatibility|generic")
"""Matches entry points for mujoco-py, and those that only wrap a given environment."""


def is_recordable(spec: EnvSpec) -> bool:
    """Returns whether an environment can be made here, as far as its spec tells."""
    entry_point = getattr(spec.entry_point, "__name__", spec.entry_point)
    if not entry_point or (isinstance(entry_point, str) and _RETIRED.search(entry_point)):
        return False
    is_known = str(entry_point).startswith(("gymnasium.", "mo_gymnasium."))
    return not is_known or all(f.is_installed() for f in GYMNASIUM_EXTRAS if f.claims(spec.id))


def recordable_ids() -> list[str]:
    """Returns the ids registered so far whose environments can be made here."""
    return [name for name, spec in gymnasium.registry.items() if is_recordable(spec)]


def robosuite_arguments(task: str, given: Mapping[str, Any]) -> Keywords:
    """Returns the arguments of a robosuite task, which gets Panda arms unless others are given."""
    return {"robots": ["Panda"] * (2 if task.startswith("TwoArm") else 1), **given}
