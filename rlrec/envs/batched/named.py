"""The families of JAX and PyTorch simulators, whose tasks have ids such as `brax/hopper`."""

import contextlib
import importlib.util
import io
from collections.abc import Callable
from typing import Any, NamedTuple

from rlrec.base.devices import CUDA
from rlrec.base.errors import RlrecError, suggest
from rlrec.base.loading import inherits_from, load_object
from rlrec.base.optional import install_command
from rlrec.base.types import Spec
from rlrec.options.recipe import batched_prefix

_JAX, _TORCH = "rlrec.envs.functional.libraries", "rlrec.envs.tensors.libraries"


class SimulatorFamily(NamedTuple):
    """A library of simulators that run on a CPU or a GPU, and how rlrec reaches it."""

    name: str
    module: str
    """The module that must be installed."""
    install: tuple[str, ...]
    """The arguments of `pip install`. The first is the library's own distribution."""
    adapter: str
    """The class, as `module:name`, whose `tasks` lists the tasks and whose `named` builds one."""
    example: str
    cpu_lanes: int
    gpu_lanes: int

    @property
    def prefix(self) -> str:
        return self.example.partition("/")[0] + "/"

    @property
    def distributions(self) -> tuple[str, ...]:
        """The names of the packages to install, without their bounds."""
        return tuple(each.partition("<")[0] for each in self.install)

    @property
    def is_jax(self) -> bool:
        return self.adapter.startswith(_JAX)

    def claims(self, name: str) -> bool:
        return name.lower().startswith(self.prefix)

    def is_installed(self) -> bool:
        return importlib.util.find_spec(self.module) is not None

    def load(self) -> Any:
        """Returns the adapter's class, or raises an error that says how to install the library."""
        if not self.is_installed():
            raise RlrecError(
                f"{self.prefix}ID needs {self.name}. Install it with: "
                f"{install_command(*self.install)}"
            )
        return load_object(self.adapter)

    def ids(self) -> list[str]:
        with contextlib.redirect_stdout(io.StringIO()):  # some greet whoever imports them
            return [self.prefix + task for task in self.load().tasks()]

    def device(self, asked: str | None) -> str:
        """Returns "cuda" or "cpu" for --device. By default it is the GPU, if there is one."""
        choose: Callable[[str | None], str] = self.load().choose_device
        return choose(asked)

    def default_lanes(self, asked_device: str | None) -> int:
        return self.gpu_lanes if self.device(asked_device) == CUDA else self.cpu_lanes


# Brax and Playground fail on MuJoCo 4.
_OLDER_MUJOCO = ("mujoco<4", "mujoco-mjx<4")
SIMULATOR_FAMILIES = (
    SimulatorFamily("gymnax", "gymnax", ("gymnax",),
                    f"{_JAX}:Gymnax", "gymnax/CartPole-v1", 1024, 4096),
    SimulatorFamily("Craftax", "craftax", ("craftax",),
                    f"{_JAX}:Craftax", "craftax/Craftax-Classic-Symbolic-v1", 64, 1024),
    SimulatorFamily("Brax", "brax", ("brax", *_OLDER_MUJOCO),
                    f"{_JAX}:Brax", "brax/hopper", 64, 2048),
    SimulatorFamily("MuJoCo Playground", "mujoco_playground", ("playground", *_OLDER_MUJOCO),
                    f"{_JAX}:Playground", "playground/CartpoleBalance", 128, 2048),
    SimulatorFamily("ManiSkill", "mani_skill", ("mani_skill",),
                    f"{_TORCH}:ManiSkill", "maniskill/PickCube-v1", 1, 256),
    SimulatorFamily("mjlab", "mjlab", ("mjlab",),
                    f"{_TORCH}:Mjlab", "mjlab/Mjlab-Cartpole-Balance", 16, 1024),
    SimulatorFamily("Isaac Lab", "isaaclab", ("isaaclab",),
                    f"{_TORCH}:IsaacLab", "isaaclab/Isaac-Cartpole-v0", 16, 1024),
)  # fmt: skip


def family_of(env: Spec) -> SimulatorFamily | None:
    """Returns the family that an id such as `brax/hopper` belongs to, or None for any other."""
    prefix = batched_prefix(env)
    return next((each for each in SIMULATOR_FAMILIES if each.prefix == prefix), None)


def task_of(family: SimulatorFamily, name: str) -> str:
    """Returns an id without its family's prefix, and raises if the family has no such task."""
    if name not in (ids := family.ids()):
        advice = suggest(name, ids) or f" `rlrec envs {family.prefix[:-1]}` lists them."
        raise RlrecError(f"{family.name} has no task {name.removeprefix(family.prefix)!r}.{advice}")
    return name.removeprefix(family.prefix)


def gives_tensors(env: object) -> bool:
    """Returns whether this is a batch of ManiSkill's, mjlab's or Isaac Lab's environments.

    A bare ManiSkill environment with one lane counts as a single environment.
    """
    inner: Any = getattr(env, "unwrapped", None)
    if inherits_from(inner, "mani_skill"):
        return inner.num_envs > 1 or inherits_from(env, "mani_skill", "ManiSkillVectorEnv")
    return inherits_from(inner, "mjlab") or inherits_from(inner, "isaaclab")
