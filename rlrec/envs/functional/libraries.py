"""The environments of gymnax, Craftax, Brax and MuJoCo Playground, as functional environments.

Each is used without its library's wrappers, which reset by themselves and lose final observations.
"""

import dataclasses
import functools
import importlib
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from rlrec.base.errors import RlrecError, UsageError, suggest
from rlrec.base.loading import inherits_from
from rlrec.base.tree import flatten, map_part, part_at, split_key
from rlrec.base.types import Keywords
from rlrec.envs.costs import COST
from rlrec.envs.functional.compiling import jax_device
from rlrec.envs.functional.interface import Array, FunctionalEnv, Key, State
from rlrec.values.types import Info, Space, Value

_Stepped = tuple[State, Value, Array, Array, Array, Info]
_NO_TIME_LIMIT = 2**31 - 1
_BRAX_EPISODE_STEPS = 1000
"""The default of `brax.envs.create`. A Brax environment does not know its own limit."""
_CRAFTAX_BLOCK_PIXELS = 16


def _as_gymnasium_space(space: Any) -> Space:
    """Converts a space of gymnax, or of Craftax, which has copies of gymnax's classes."""
    if hasattr(space, "n"):
        return spaces.Discrete(int(space.n))
    if hasattr(space, "low"):
        shape, dtype = tuple(np.ravel(space.shape).tolist()), np.dtype(space.dtype)
        low, high = (np.broadcast_to(each, shape).astype(dtype) for each in (space.low, space.high))
        return spaces.Box(low, high, shape, dtype.type)
    if isinstance(space.spaces, dict):
        return spaces.Dict({key: _as_gymnasium_space(each) for key, each in space.spaces.items()})
    return spaces.Tuple(map(_as_gymnasium_space, space.spaces))


def _field_names(parameters: Any) -> list[str]:
    return [each.name for each in dataclasses.fields(parameters)]


def _check_arguments(given: Iterable[str], known: list[str]) -> None:
    for name in sorted(set(given) - set(known)):
        advice = suggest(name, known) or f" It has: {', '.join(known)}."
        raise UsageError(f"--env-arg {name} is no setting of this environment.{advice}")


class OfLibrary(FunctionalEnv):
    """An adapter that a `SimulatorFamily` names.

    `named` builds a task from its --env-arg values and a time limit: 0 for none, None for its own.
    """

    choose_device = staticmethod(jax_device)


class Gymnax(OfLibrary):
    """An environment of gymnax. Arguments set the fields of its parameters, or go to its class."""

    def __init__(self, env: Any, parameters: Any, limit: int | None = None) -> None:
        if limit is not None:
            parameters = parameters.replace(max_steps_in_episode=limit or _NO_TIME_LIMIT)
        self._env, self._parameters = env, parameters
        self.action_space = _as_gymnasium_space(env.action_space(parameters))
        self.observation_space = _as_gymnasium_space(env.observation_space(parameters))
        is_loose = {"bsuite", "misc"} & set(type(env).__module__.split("."))
        if is_loose and isinstance(self.observation_space, spaces.Box):
            self.observation_space = None  # several of these tasks leave the bounds that they state
        self.max_episode_steps = int(parameters.max_steps_in_episode)

    @staticmethod
    def tasks() -> list[str]:
        return list(importlib.import_module("gymnax").registered_envs)

    @classmethod
    def named(cls, task: str, arguments: Keywords, limit: int | None) -> FunctionalEnv:
        import gymnax

        env, parameters = gymnax.make(task)
        own = {name: arguments.pop(name) for name in _field_names(parameters) if name in arguments}
        if arguments:
            env, parameters = gymnax.make(task, **arguments)
        return cls(env, parameters.replace(**own), limit)

    def reset(self, key: Key) -> tuple[State, Value, Info]:
        observation, state = self._env.reset_env(key, self._parameters)
        return state, observation, {}

    def step(self, state: State, action: Value, key: Key) -> _Stepped:
        key = jax.random.split(key)[0]  # as in gymnax's `step`, which resets with the other half
        observation, state, reward, terminated, info = self._env.step_env(
            key, state, action, self._parameters
        )
        truncated = self._env.is_truncated(state, self._parameters)
        return state, observation, reward, terminated, truncated, info


class Craftax(OfLibrary):
    """An environment of Craftax. Arguments set the fields of its parameters."""

    def __init__(self, env: Any, parameters: Any) -> None:
        self._env, self._parameters = env, parameters
        self.action_space = _as_gymnasium_space(env.action_space(parameters))
        self.observation_space = _as_gymnasium_space(env.observation_space(parameters))
        self.max_episode_steps = int(parameters.max_timesteps)

    @staticmethod
    def tasks() -> list[str]:
        games, views = ("Craftax", "Craftax-Classic"), ("Symbolic", "Pixels")
        return [f"{game}-{view}-v1" for game in games for view in views]

    @classmethod
    def named(cls, task: str, arguments: Keywords, limit: int | None) -> FunctionalEnv:
        from craftax.craftax_env import make_craftax_env_from_name

        env = make_craftax_env_from_name(task, auto_reset=False)
        _check_arguments(arguments, _field_names(env.default_params))
        if limit is not None:
            arguments["max_timesteps"] = limit or _NO_TIME_LIMIT
        return cls(env, env.default_params.replace(**arguments))

    def reset(self, key: Key) -> tuple[State, Value, Info]:
        observation, state = self._env.reset_env(key, self._parameters)
        return state, observation, {}

    def step(self, state: State, action: Value, key: Key) -> _Stepped:
        observation, state, reward, _, info = self._env.step_env(
            key, state, action, self._parameters
        )
        # Craftax's own flag includes the time limit.
        endless = self._parameters.replace(max_timesteps=_NO_TIME_LIMIT)
        truncated = state.timestep >= self._parameters.max_timesteps
        return state, observation, reward, self._env.is_terminal(state, endless), truncated, info

    @functools.cached_property
    def _draw(self) -> Callable[[State], Array]:
        game = type(self._env).__module__.partition(".envs.")[0]
        renderer = importlib.import_module(f"{game}.renderer")
        draw: Callable[[State], Array] = jax.jit(
            renderer.make_craftax_pixel_renderer(_CRAFTAX_BLOCK_PIXELS)
        )
        return draw

    def render(self, state: State) -> Array:
        return np.clip(self._draw(state), 0, 255).astype(np.uint8)


class MujocoTask(OfLibrary):
    """An environment of Brax or Playground, whose state holds its observation, reward and infos.

    Both libraries take actions from -1 to 1, and have a MuJoCo model to draw with.
    """

    def __init__(self, env: Any, limit: int) -> None:
        self._env, self.max_episode_steps = env, limit
        self.action_space = spaces.Box(-1, 1, (env.action_size,), np.float32)
        self.fps = round(1 / float(env.dt), 4) if hasattr(env, "dt") else None

    def reset(self, key: Key) -> tuple[State, Value, Info]:
        state = self._env.reset(key)
        return state, state.obs, _metrics_and_info(state)

    def step(self, state: State, action: Value, key: Key) -> _Stepped:
        state = self._env.step(state, action)
        return state, state.obs, state.reward, state.done, False, _metrics_and_info(state)

    @property
    def mujoco_model(self) -> Any:
        """The `mujoco.MjModel` to draw the states with, or None if there is none."""
        return getattr(getattr(self._env, "sys", self._env), "mj_model", None)

    def pose(self, state: State) -> dict[str, Array]:
        """Returns the fields of `mujoco.MjData` that place everything in a state, by name."""
        if hasattr(state, "pipeline_state"):
            physics = state.pipeline_state
            joints = {"qpos": physics.q, "qvel": physics.qd}
        else:
            physics = state.data
            joints = {"qpos": physics.qpos, "qvel": physics.qvel}
        moved = (name for name in ("mocap_pos", "mocap_quat") if hasattr(physics, name))
        return joints | {name: getattr(physics, name) for name in moved}


def _metrics_and_info(state: State) -> Info:
    """Returns a state's metrics and info as one dict. A metric of a taken name gets a prefix."""
    names = {name: f"metric_{name}" if name in state.info else name for name in state.metrics}
    return {**state.info, **{names[name]: each for name, each in state.metrics.items()}}


class Brax(MujocoTask):
    """An environment of Brax. Arguments go to its class, apart from `episode_length`."""

    @staticmethod
    def tasks() -> list[str]:
        return list(importlib.import_module("brax.envs")._envs)

    @classmethod
    def named(cls, task: str, arguments: Keywords, limit: int | None) -> FunctionalEnv:
        from brax import envs

        steps = arguments.pop("episode_length", _BRAX_EPISODE_STEPS)
        return cls(envs.get_environment(task, **arguments), steps)


class Playground(MujocoTask):
    """An environment of MuJoCo Playground. Arguments override its configuration."""

    @staticmethod
    def tasks() -> list[str]:
        return list(importlib.import_module("mujoco_playground").registry.ALL_ENVS)

    @classmethod
    def named(cls, task: str, arguments: Keywords, limit: int | None) -> FunctionalEnv:
        from mujoco_playground import registry

        config = registry.get_default_config(task)
        _check_arguments((name.partition(".")[0] for name in arguments), list(config))
        if arguments.get("vision"):
            raise UsageError(
                "Playground's vision draws all environments in one call, which rlrec cannot drive. "
                "Record states, and add frames with `rlrec replay --camera`."
            )
        # Its default, Warp, is a hundred times slower on a CPU, and does not repeat on a GPU.
        return as_functional(registry.load(task, config, {"impl": "jax"} | arguments))

    @property
    def uses_warp(self) -> bool:
        return bool(self._env.mjx_model.impl.value == "warp")


def as_functional(env: Any) -> FunctionalEnv:
    """Returns an environment of the user's or of a known library as a `FunctionalEnv`."""
    if isinstance(env, FunctionalEnv):
        return env
    if isinstance(env, tuple):
        return Gymnax(*env)
    if inherits_from(env, "gymnax"):
        return Gymnax(env, env.default_params)
    layer = env
    while layer is not None:
        if type(layer).__module__ in (
            "brax.envs.wrappers.training",
            "mujoco_playground._src.wrapper",
        ):
            raise RlrecError(
                f"The environment is inside the training wrapper {type(layer).__name__}. Return it "
                "bare, since rlrec does the batching, the time limit and the resets itself."
            )
        layer = vars(layer).get("env")
    if inherits_from(env, "brax"):
        return Brax(env, _BRAX_EPISODE_STEPS)
    config = env._config
    task = Playground(env, config.get("episode_length", _BRAX_EPISODE_STEPS))
    return repeated(task, config.get("action_repeat", 1))


class Repeated(FunctionalEnv):
    """Takes each action several times in another environment, and sums the rewards and costs."""

    def __init__(self, env: FunctionalEnv, times: int, cost_key: str) -> None:
        self.env, self._times, self._cost_key = env, times, cost_key
        self.action_space, self.observation_space = env.action_space, env.observation_space
        self.max_episode_steps = env.max_episode_steps and -(-env.max_episode_steps // times)
        self.fps = env.fps and env.fps / times

    def reset(self, key: Key) -> tuple[State, Value, Info]:
        return self.env.reset(key)

    def step(self, state: State, action: Value, key: Key) -> _Stepped:
        def step(state: State, index: Array) -> _Stepped:
            return self.env.step(state, action, jax.random.fold_in(key, index))

        def step_unless_ended(index: Array, before: _Stepped) -> _Stepped:
            state, _, total, terminated, truncated, earlier = before
            state, observation, reward, *flags, info = step(state, index)
            after = state, observation, total + reward, *flags, self._with_cost(info, earlier)
            has_ended = jnp.logical_or(terminated, truncated)
            kept: _Stepped = jax.tree.map(functools.partial(jnp.where, has_ended), before, after)
            return kept

        *results, info = step(state, 0)
        first = *results, self._with_cost(info, None)
        last: _Stepped = jax.lax.fori_loop(1, self._times, step_unless_ended, first)
        return last

    def _with_cost(self, info: Info, earlier: Info | None) -> Info:
        """Returns the info with the cost of an earlier one added to its own, if it has one."""
        if f"/{self._cost_key}" not in flatten(info, ""):
            return info
        path = split_key(self._cost_key)
        before = 0.0 if earlier is None else part_at(earlier, path)
        return dict(map_part(info, path, lambda cost: jnp.asarray(cost, float) + before))

    def render(self, state: State) -> Array:
        return self.env.render(state)


def repeated(env: FunctionalEnv, times: int, cost_key: str = COST) -> FunctionalEnv:
    return Repeated(env, times, cost_key) if times > 1 else env


def innermost(env: FunctionalEnv) -> FunctionalEnv:
    return innermost(env.env) if isinstance(env, Repeated) else env
