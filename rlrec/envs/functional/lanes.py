"""A functional environment in many lanes, whose `reset` and `step` can be traced into a program.

A lane is one of the environments that step side by side. XLA rounds differently in the last lanes
of a batch, so an episode always runs in the lane `seed % lanes`. Nothing else affects its bits.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from rlrec.base.devices import CUDA
from rlrec.base.errors import USERS_ERRORS, RlrecError, describe_error
from rlrec.base.generators import draws_refused
from rlrec.base.tree import Tree
from rlrec.envs.batched.simulator import Build, DeviceLanes, Simulator
from rlrec.envs.functional.compiling import Program, notice_of_compiling, on_device
from rlrec.envs.functional.interface import Array, FunctionalEnv, Key, State
from rlrec.envs.functional.libraries import OfLibrary, Playground, innermost
from rlrec.values.spaces import leaves, map_space
from rlrec.values.types import Batch, Info, ResetOptions, Space, Value, VectorReset, VectorStep

_ROUNDING = 1e-3
"""How far a batched value may lie from the unbatched, as a share of the largest in its array."""


class Keys(NamedTuple):
    """An episode's random keys. Step t uses `jax.random.fold_in(key, t)` of all but the first."""

    reset: Key
    step: Key
    policy: Key
    exploration: Key


def keys_of(seed: Array) -> Keys:
    """Returns the keys of the episode with this seed. Changing this changes every dataset."""
    return Keys(*jax.random.split(jax.random.PRNGKey(seed), len(Keys._fields)))


class Begun(NamedTuple):
    """What `reset` gave, for one lane or with a first axis over all."""

    state: State
    observation: Value
    info: Info


class Stepped(NamedTuple):
    """What `step` gave, for one lane or with a first axis over all."""

    state: State
    observation: Value
    reward: Array
    terminated: Array
    truncated: Array
    info: Info


class FirstStep(NamedTuple):
    """The beginning of an episode in every lane, as a compiled program gave it."""

    observations: Batch
    actions: Batch
    next_observations: Batch
    rewards: np.ndarray


class FunctionalLanes(DeviceLanes):
    """A functional environment, batched over a fixed number of lanes (sub-environments)."""

    is_functional = True

    def __init__(
        self, env: FunctionalEnv, name: str, lanes: int, device: str, packages: tuple[str, ...]
    ) -> None:
        self.functional, self.name = env, name
        self.programs: dict[Hashable, Program] = {}
        """The rollouts that have been compiled and checked, by all that was compiled into them."""
        if not isinstance(getattr(env, "action_space", None), spaces.Space):
            raise RlrecError(f"{name} must set action_space to a Gymnasium space.")
        self._reset, self._step = jax.jit(self._plain_reset), jax.jit(self._plain_step)
        self.action_types = map_space(_array_type, env.action_space, "")
        with on_device(device), self.tracing():
            self.begun_types, self.stepped_types = self._result_types()
        observation_space = _fitted_space(env.observation_space, self.begun_types.observation)
        if not isinstance(innermost(env), OfLibrary):
            _check_shapes(name, env.observation_space, observation_space)
        super().__init__(
            name, lanes, observation_space, env.action_space, env.max_episode_steps, env.fps
        )
        task = innermost(env)
        self.device, self.packages = device, ("jax", "jaxlib", *packages)
        self.repeats = not (device == CUDA and isinstance(task, Playground) and task.uses_warp)
        self._unbatched = Program(self.reset_one, device), Program(self.step_one, device)

    def adapter(self, build: Build) -> Simulator:
        return StepByStep(self, build, self.autoreset_mode)

    @contextlib.contextmanager
    def tracing(self, what: str = "") -> Iterator[None]:
        """Turns an error in the functions that JAX traces into a message of one line."""
        try:
            yield
        except RlrecError as error:
            error.__notes__ = []  # JAX adds one about its tracebacks
            raise
        except USERS_ERRORS as error:
            problem = describe_error(error).splitlines()[0].rstrip(".")
            raise RlrecError(
                f"Cannot compile {self.name}{what}: {problem}. --debug shows where."
            ) from error

    def _call(self, method: str, results: tuple[str, ...], *arguments: Tree) -> tuple[Tree, ...]:
        """Calls `reset` or `step`, and raises unless it returns a value for each of `results`."""
        with draws_refused(f"The {method} of {self.name}"):
            returned = getattr(self.functional, method)(*arguments)
        if not (isinstance(returned, tuple | list) and len(returned) == len(results)):
            raise RlrecError(f"The {method} of {self.name} must return ({', '.join(results)}).")
        return tuple(returned)

    def _plain_reset(self, key: Key) -> Begun:
        state, observation, info = self._call("reset", Begun._fields, key)
        return Begun(state, _as_arrays(observation), _as_arrays(info, as_dicts=True))

    def _plain_step(self, state: State, action: Value, key: Key) -> Stepped:
        state, observation, reward, *ends, info = self._call(
            "step", Stepped._fields, state, action, key
        )
        terminated, truncated = (jnp.reshape(jnp.asarray(each, bool), ()) for each in ends)
        reward = jnp.squeeze(jnp.asarray(reward, float))
        info = _as_arrays(info, as_dicts=True)
        return Stepped(state, _as_arrays(observation), reward, terminated, truncated, info)

    def _result_types(self) -> tuple[Begun, Stepped]:
        """Returns the shapes and dtypes of one lane's results.

        A state or an observation has one type throughout, even if `reset` gives whole numbers.
        """
        key = jax.random.PRNGKey(0)
        begun = jax.tree.map(_common_type, jax.eval_shape(self._reset, key))
        stepped = jax.eval_shape(self._step, begun.state, self.action_types, key)
        for part in ("state", "observation"):
            sizes = [
                jax.tree.map(lambda like: like.size, getattr(each, part))
                for each in (begun, stepped)
            ]
            if jax.tree.flatten(sizes[0]) != jax.tree.flatten(sizes[1]):
                raise RlrecError(
                    f"The reset and the step of {self.name} must give the {part} the same parts "
                    "and shapes, and do not."
                )
        state, observation = jax.tree.map(_common_type, begun[:2], stepped[:2])
        return Begun(state, observation, begun.info), Stepped(state, observation, *stepped[2:])

    @functools.cached_property
    def types_of_all(self) -> tuple[Keys, Begun]:
        """The shapes and dtypes of all lanes' keys, and of their reset."""
        keys = jax.eval_shape(jax.vmap(keys_of), np.zeros(self.num_envs, np.int32))
        with on_device(self.device):  # as the reset was traced, so that JAX reuses that
            return keys, jax.eval_shape(self.reset_all, keys.reset)

    def reset_one(self, key: Key) -> Begun:
        return Begun(*as_types(self._reset(key), self.begun_types))

    def step_one(self, state: State, action: Value, key: Key) -> Stepped:
        return Stepped(*as_types(self._step(state, action, key), self.stepped_types))

    def reset_all(self, keys: Key) -> Begun:
        return Begun(*_isolated(jax.vmap(self.reset_one), keys))

    def step_all(self, states: State, actions: Batch, keys: Key) -> Stepped:
        return Stepped(*_isolated(jax.vmap(self.step_one), states, actions, keys))

    def check(self, first_step: Callable[[np.ndarray], FirstStep]) -> None:
        """Raises if a batched program gives late lanes other episodes than unbatched calls do.

        `first_step` runs the program for one step, from a seed for each lane. Rounding can tip a
        threshold, so a lane counts as wrong only if it differs for two seeds.
        """
        count = self.num_envs
        suspects = sorted({count - 1, count * 3 // 4, count // 2})
        for first_seed in (0, count):
            batched = first_step(np.arange(count, dtype=np.int32) + first_seed)
            suspects = [n for n in suspects if self._differs(batched, n, first_seed + n)]
            if not suspects:
                return
        raise RlrecError(
            f"Compiled for {count:,} environments, {self.name} gives number {suspects[0]} another "
            "first step than it gives that environment alone, so its data would be false. Either "
            f"jaxlib {jax.__version__} compiles it wrongly, or its environments affect each other. "
            "Install another version of JAX, or use --num-envs 1."
        )

    def _differs(self, batched: FirstStep, lane: int, seed: int) -> bool:
        """Returns whether a lane's first step lies beyond rounding from the unbatched one."""
        own = jax.tree.map(lambda rows: np.asarray(rows)[lane], batched)
        with on_device(self.device):
            keys = keys_of(seed)
            begun = self._unbatched[0](keys.reset)
            stepped = self._unbatched[1](begun.state, own.actions, jax.random.fold_in(keys.step, 0))
        alone = FirstStep(begun.observation, own.actions, stepped.observation, stepped.reward)
        return not all(jax.tree.leaves(jax.tree.map(_is_close, own, alone)))


def _is_close(batched: Array, alone: Array) -> bool:
    batched, alone = np.asarray(batched, float), np.asarray(alone, float)
    largest = np.abs(alone).max(initial=1, where=np.isfinite(alone))
    return bool(np.allclose(batched, alone, 0, _ROUNDING * largest, equal_nan=True))


def _isolated(function: Callable[..., Tree], *arguments: Tree) -> Tree:
    """Calls a function so that XLA fuses none of its operations with those around it.

    It then gives the same bits in a rollout with any policy, and in a replay with none.
    """
    barrier = jax.lax.optimization_barrier
    return barrier(function(*barrier(arguments)))


def in_lanes(is_chosen: Array, chosen: Tree, others: Tree) -> Tree:
    """Returns a batch with the rows of `chosen` where `is_chosen`, and else those of `others`."""

    def select(rows: Array, other_rows: Array) -> Array:
        if rows.shape[:1] != is_chosen.shape:  # MuJoCo Warp's buffers, which all lanes share
            return other_rows
        return jnp.where(is_chosen.reshape(-1, *[1] * (rows.ndim - 1)), rows, other_rows)

    return jax.tree.map(select, chosen, others)


def as_types(values: Tree, types: Tree) -> Tree:
    """Casts each array of a pytree to the dtype and the shape at its place in `types`."""

    def cast(value: Array, like: Any) -> Array:
        is_key = jnp.issubdtype(like.dtype, jax.dtypes.prng_key)
        return value if is_key else jnp.asarray(value, like.dtype).reshape(like.shape)

    return jax.tree.map(cast, values, types)


def _common_type(first: Any, *others: Any) -> Any:
    """Returns the first array type's shape, with a dtype that holds the values of them all."""
    dtypes = {each.dtype for each in (first, *others)}
    dtype = first.dtype if len(dtypes) == 1 else jnp.result_type(*dtypes)
    return jax.ShapeDtypeStruct(first.shape, dtype)


def _array_type(path: str, space: Space) -> Any:
    return jax.ShapeDtypeStruct(space.shape, jax.dtypes.canonicalize_dtype(space.dtype))


def _as_arrays(value: Tree, as_dicts: bool = False) -> Tree:
    """Returns a pytree as plain dicts and tuples of arrays that NumPy can hold.

    Parts that hold no number are left out. With `as_dicts`, a tuple becomes a dict by index.
    """
    if dataclasses.is_dataclass(value):
        value = {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
    elif hasattr(value, "_asdict"):
        value = value._asdict()
    elif isinstance(value, tuple | list):
        if not as_dicts:
            return tuple(map(_as_arrays, value))
        value = {str(index): each for index, each in enumerate(value)}
    if isinstance(value, Mapping):
        filled = (key for key in value if any(map(jnp.size, jax.tree.leaves(value[key]))))
        return {key: _as_arrays(value[key], as_dicts) for key in filled}
    array = jnp.asarray(value)
    if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
        return jax.random.key_data(array)
    return array.astype(jnp.float32) if array.dtype == jnp.bfloat16 else array


def _check_shapes(name: str, declared: Space | None, found: Space) -> None:
    """Raises if a user's environment declares other shapes than its observations have."""
    if declared is not None:
        shapes = [
            {path: leaf.shape for path, leaf in leaves(each, "").items()}
            for each in (declared, found)
        ]
        if shapes[0] != shapes[1]:
            raise RlrecError(
                f"{name} declares {declared}, but its observations are like {found}. Mend its "
                "observation_space, or leave that out."
            )


def _fitted_space(declared: Space | None, types: Tree) -> Space:
    """Returns the space of observations of these types, with the declared bounds where they fit."""
    if isinstance(types, dict):
        parts = declared.spaces if isinstance(declared, spaces.Dict) else {}
        return spaces.Dict(
            {key: _fitted_space(parts.get(key), each) for key, each in types.items()}
        )
    if isinstance(types, tuple):
        members = dict(enumerate(declared)) if isinstance(declared, spaces.Tuple) else {}
        return spaces.Tuple(_fitted_space(members.get(i), each) for i, each in enumerate(types))
    shape, dtype = types.shape, np.dtype(types.dtype)
    if declared is not None and declared.shape == shape:
        if not isinstance(declared, spaces.Box):
            if dtype.kind != "f":
                return declared
        elif declared.dtype == dtype or dtype.kind == "f":
            return spaces.Box(
                declared.low.astype(dtype), declared.high.astype(dtype), shape, dtype.type
            )
    if dtype.kind == "f":
        return spaces.Box(-np.inf, np.inf, shape, dtype.type)
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return spaces.Box(low, high, shape, dtype.type)


class StepByStep(Simulator):
    """Steps a functional environment's lanes one call at a time, for a policy that is not compiled.

    Replays use it too. A lane is a sub-environment.
    """

    restart_steps = 32_768
    has_independent_lanes = True
    env: FunctionalLanes

    def __init__(self, env: FunctionalLanes, build: Build, mode: str) -> None:
        super().__init__(env, build, mode)
        self._seeds, self._steps = np.zeros((2, self.lanes), np.int32)
        self.states: State = None
        self._reset = Program(self._traced_reset, env.device)
        self._merge = Program(in_lanes, env.device)
        self._step = Program(self._traced_step, env.device)
        self._is_checked = False

    def _traced_reset(self, seeds: Array) -> Begun:
        return self.env.reset_all(jax.vmap(keys_of)(seeds).reset)

    def _traced_step(self, states: State, actions: Batch, seeds: Array, steps: Array) -> Stepped:
        keys = jax.vmap(jax.random.fold_in)(jax.vmap(keys_of)(seeds).step, steps)
        return self.env.step_all(states, actions, keys)

    def _first_step(self, seeds: np.ndarray) -> FirstStep:
        space = self.env.single_action_space
        space.seed(0)
        actions = self._cast(
            jax.tree.map(lambda *rows: np.stack(rows), *[space.sample()] * self.lanes)
        )
        begun = self._reset(seeds)
        stepped = self._step(begun.state, actions, seeds, np.zeros_like(seeds))
        return FirstStep(begun.observation, actions, stepped.observation, stepped.reward)

    def _cast(self, actions: Batch) -> Batch:
        types = self.env.action_types
        return jax.tree.map(lambda rows, like: np.array(rows, like.dtype), actions, types)

    def begin(self, seed: int, options: ResetOptions) -> VectorReset:
        if not self._is_checked:
            with notice_of_compiling(self.env.name), self.env.tracing():
                self.env.check(self._first_step)
            self._is_checked = True
        lanes, self.states = np.arange(self.lanes), None
        return self.restart(lanes, seed + lanes, options)

    def restart(self, lanes: np.ndarray, seeds: np.ndarray, options: ResetOptions) -> VectorReset:
        self._seeds[lanes], self._steps[lanes] = seeds, 0
        states, *results = self._reset(self._seeds.copy())
        if self.states is not None:
            states = self._merge(np.isin(np.arange(self.lanes), lanes), states, self.states)
        self.states = states
        observations, infos = jax.device_get(results)
        return observations, infos

    def step(self, actions: Batch, is_running: np.ndarray) -> VectorStep:
        stepped = self._step(self.states, self._cast(actions), self._seeds, self._steps)
        observations, rewards, terminateds, truncateds, infos = jax.device_get(stepped[1:])
        self.states, self._steps = stepped.state, self._steps + 1
        return observations, rewards, terminateds, truncateds, infos

    def close(self) -> None:
        """Frees the states. The compiled programs stay, since there is nothing to rebuild."""
        self.states = None
