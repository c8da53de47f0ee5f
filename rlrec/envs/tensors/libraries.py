"""The environments of ManiSkill, mjlab and Isaac Lab.

Each class wraps an environment that the user built, for `Recorder`, or builds a task in `named`.
That takes the --env-arg values, and a time limit, which is 0 for none and None for the task's own.
"""

import contextlib
import functools
import importlib
import io
import signal
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from rlrec.base.devices import AUTO, CUDA, torch_device
from rlrec.base.errors import RlrecError, UsageError, suggest
from rlrec.base.loading import inherits_from
from rlrec.base.types import Keywords
from rlrec.envs.tensors.lanes import TensorLanes, Tensors
from rlrec.values.types import ResetOptions, Space

_ENDLESS_STEPS = 10**9
_ISAAC_RUNTIMES: list[Any] = []
"""Isaac Lab's runtime, once it is launched. It is never closed, since that can end the process."""


class _OfLibrary(TensorLanes):
    """An adapter that a `SimulatorFamily` names."""

    def __init__(self, raw: Any, observation_space: Space, action_space: Space) -> None:
        inner, self.raw = raw.unwrapped, raw
        self.device = str(inner.device).partition(":")[0]
        seconds = inner.step_dt if hasattr(inner, "step_dt") else inner.control_timestep
        name, limit = type(inner).__name__, getattr(inner, "max_episode_length", None)
        super().__init__(name, inner.num_envs, observation_space, action_space, limit, 1 / seconds)

    @staticmethod
    def choose_device(asked: str | None) -> str:
        return torch_device(asked or AUTO)


class ManiSkill(_OfLibrary):
    """A ManiSkill environment, bare or inside `ManiSkillVectorEnv`."""

    packages = ("torch", "mani_skill", "sapien")

    def __init__(self, raw: Any) -> None:
        find = getattr(raw, "get_wrapper_attr", None) or functools.partial(getattr, raw)
        super().__init__(raw, find("single_observation_space"), find("single_action_space"))
        self.resets_by_itself = bool(getattr(raw, "auto_reset", False))

    @staticmethod
    def tasks() -> list[str]:
        importlib.import_module("mani_skill.envs")
        return list(importlib.import_module("mani_skill.utils.registration").REGISTERED_ENVS)

    @classmethod
    def named(
        cls, task: str, arguments: Keywords, limit: int | None, lanes: int, seed: int, device: str
    ) -> TensorLanes:
        from mani_skill.utils.registration import REGISTERED_ENVS

        if device != CUDA and lanes > 1:
            raise UsageError(
                "On a CPU, ManiSkill steps one environment. Drop --num-envs, and use --workers."
            )
        steps = REGISTERED_ENVS[task].max_episode_steps if limit is None else limit
        backends = {"sim_backend": f"physx_{device}", "render_backend": device}
        arguments = backends | arguments | {"max_episode_steps": steps or _ENDLESS_STEPS}
        try:
            env = cls(gymnasium.make(task, num_envs=lanes, **arguments))
        except RuntimeError as error:
            if not any(
                word in str(error).lower() for word in ("vk::", "vulkan", "rendering device")
            ):
                raise
            raise RlrecError(
                f"ManiSkill needs Vulkan, even without cameras, and found none ({error}). Without "
                "a GPU, install conda-forge's mesa-lavapipe, and set VK_ICD_FILENAMES to its "
                "share/vulkan/icd.d/lvp_icd.x86_64.json."
            ) from error
        env.time_limit = steps or None
        return env

    def reset_all(self, seed: int, options: ResetOptions) -> tuple[Tensors, Mapping[str, Any]]:
        # An ordinary reset keeps the contacts of the episode before.
        seeds, options = list(range(seed, seed + self.num_envs)), {"reconfigure": True, **options}
        observations, infos = self.raw.reset(seed=seeds, options=options)
        return observations, infos


def _configure(config: Any, arguments: Keywords) -> None:
    """Sets the fields of a task's configuration that --env-arg names, as in `sim.gravity=...`."""
    for path, value in arguments.items():
        if path in ("seed", "scene.num_envs", "auto_reset", "compute_final_obs", "sim.device"):
            raise UsageError(
                f"rlrec sets {path} itself. Drop that --env-arg, and use --seed, --num-envs or "
                "--device where one fits."
            )
        owner, names = config, path.split(".")
        for depth, name in enumerate(names, 1):
            fields = owner if isinstance(owner, dict) else getattr(owner, "__dict__", {})
            if name not in fields:
                advice = suggest(name, fields) or f" It has: {', '.join(fields) or 'no fields'}."
                raise UsageError(f"--env-arg {path}: the configuration has no {name}.{advice}")
            if depth == len(names):
                fields[name] = tuple(value) if isinstance(fields[name], tuple) else value
            owner = fields[name]


def _set_time_limit(config: Any, limit: int | None, physics_seconds: float) -> None:
    if limit is not None:  # both libraries round the steps up
        steps = (limit or _ENDLESS_STEPS) - 0.5
        config.episode_length_s = steps * config.decimation * physics_seconds


def _mjlab_space(space: Any) -> Space:
    if hasattr(space, "spaces"):
        return spaces.Dict({key: _mjlab_space(each) for key, each in space.spaces.items()})
    low, high = (np.broadcast_to(np.float32(each), space.shape) for each in (space.low, space.high))
    return spaces.Box(low, high, space.shape, np.float32)


class Mjlab(_OfLibrary):
    """An environment of mjlab. If it resets by itself, it loses the final observations."""

    packages = ("torch", "mjlab", "mujoco", "mujoco-warp", "warp-lang")
    is_built_for_each_round = True  # its curricula count the steps since it was built

    def __init__(self, raw: Any) -> None:
        own_spaces = raw.single_observation_space, raw.single_action_space
        super().__init__(raw, *map(_mjlab_space, own_spaces))
        self.resets_by_itself, self.has_finals = raw.cfg.auto_reset, not raw.cfg.auto_reset
        self.repeats = self.device != CUDA  # MuJoCo Warp adds up in any order on a GPU

    @staticmethod
    def tasks() -> list[str]:
        return list(importlib.import_module("mjlab.tasks.registry").list_tasks())

    @classmethod
    def named(
        cls, task: str, arguments: Keywords, limit: int | None, lanes: int, seed: int, device: str
    ) -> TensorLanes:
        from mjlab.envs import ManagerBasedRlEnv
        from mjlab.tasks.registry import load_env_cfg

        config = load_env_cfg(task, play=bool(arguments.pop("play", False)))
        _configure(config, arguments)
        _set_time_limit(config, limit, config.sim.mujoco.timestep)
        config.scene.num_envs, config.seed, config.auto_reset = lanes, seed, False
        with contextlib.redirect_stdout(io.StringIO()):  # it prints a page of tables each time
            return cls(ManagerBasedRlEnv(config, "cuda:0" if device == CUDA else device))

    def reset_all(self, seed: int, options: ResetOptions) -> tuple[Tensors, Mapping[str, Any]]:
        with contextlib.redirect_stdout(io.StringIO()):
            observations, infos = self.raw.reset(seed=seed)
        return observations, infos

    def reset_ended(self, has_ended: Tensors) -> None:
        if len(lanes := has_ended.nonzero()[:, 0]):
            self.raw.reset(env_ids=lanes)


def _launches_by_configuration() -> bool:
    """Returns whether Isaac Lab is 3.0 or later, where a task's configuration picks the runtime."""
    return hasattr(importlib.import_module("isaaclab.app"), "launch_simulation")


def _launch_isaac_sim() -> None:
    """Launches Isaac Sim without a window. Isaac Lab 2 cannot import its tasks before that."""
    from isaaclab.app import AppLauncher

    if not _ISAAC_RUNTIMES:
        with _signals_kept():
            _ISAAC_RUNTIMES.append(AppLauncher(headless=True))


@contextlib.contextmanager
def _signals_kept() -> Iterator[None]:
    """Restores the handlers that save a stopped run, which Isaac Lab's launch replaces."""
    handlers = {each: signal.getsignal(each) for each in (signal.SIGINT, signal.SIGTERM)}
    yield
    for number, handler in handlers.items():
        if signal.getsignal(number) != handler:
            signal.signal(number, handler)


class IsaacLab(_OfLibrary):
    """An environment of Isaac Lab. It gives final observations only with `compute_final_obs`."""

    packages = ("torch", "isaaclab")
    resets_by_itself = True
    repeats = False  # a process can hardly build it twice, and a reset leaves state behind

    def __init__(self, raw: Any) -> None:
        inner = raw.unwrapped
        if not hasattr(inner, "single_action_space"):
            raise UsageError("rlrec cannot record Isaac Lab's environments of several agents.")
        super().__init__(raw, inner.single_observation_space, inner.single_action_space)
        self.has_finals = bool(getattr(inner.cfg, "compute_final_obs", False))

    @staticmethod
    def tasks() -> list[str]:
        if not _launches_by_configuration():
            _launch_isaac_sim()
        importlib.import_module("isaaclab_tasks")
        specs = gymnasium.registry.items()
        return [name for name, spec in specs if "env_cfg_entry_point" in spec.kwargs]

    @classmethod
    def named(
        cls, task: str, arguments: Keywords, limit: int | None, lanes: int, seed: int, device: str
    ) -> TensorLanes:
        from isaaclab_tasks.utils import parse_env_cfg

        device = "cuda:0" if device == CUDA else device
        config = parse_env_cfg(task, device=device, num_envs=lanes)
        _configure(config, arguments)
        # Many of its tasks time out a step early, so it gets one more, and rlrec cuts the episode.
        _set_time_limit(config, limit and limit + 1, config.sim.dt)
        config.seed = seed
        if hasattr(config, "compute_final_obs"):
            config.compute_final_obs = True
        if _launches_by_configuration() and not _ISAAC_RUNTIMES:
            launch = importlib.import_module("isaaclab.app").launch_simulation
            _ISAAC_RUNTIMES.append(runtime := launch(config, {"device": device}))
            with _signals_kept():
                runtime.__enter__()
        return cls(gymnasium.make(task, cfg=config))

    def reset_all(self, seed: int, options: ResetOptions) -> tuple[Tensors, Mapping[str, Any]]:
        observations, infos = self.raw.reset(seed=seed)
        # Some tasks begin each lane at a random time, to spread a trainer's resets.
        self.raw.unwrapped.episode_length_buf.zero_()
        return observations, infos


def as_tensor_lanes(env: Any) -> TensorLanes:
    """Returns the adapter for an environment for which `gives_tensors` is true."""
    kinds: dict[str, Callable[[Any], TensorLanes]] = {
        "mani_skill": ManiSkill,
        "mjlab": Mjlab,
        "isaaclab": IsaacLab,
    }
    return next(kind for name, kind in kinds.items() if inherits_from(env.unwrapped, name))(env)
