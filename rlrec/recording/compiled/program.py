"""The compiled rollout: a JAX simulator and its policy, over many lanes and many steps.

A lane is one of the environments that step side by side. Each has a queue of episodes, and starts
the next as soon as one ends. A reset is worked out for all lanes at once, and each lane keeps its
result as a spare. So a new reset is needed only when some lane has ended twice since the last.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rlrec.base.tree import Tree
from rlrec.envs.functional.compiling import Program, notice_of_compiling, on_device
from rlrec.envs.functional.interface import Array, Key, State
from rlrec.envs.functional.lanes import (
    Begun,
    FirstStep,
    FunctionalLanes,
    Keys,
    as_types,
    in_lanes,
    keys_of,
)
from rlrec.envs.success import SUCCESS_KEYS
from rlrec.policies.traced import Situation, TracedPolicy
from rlrec.values.types import Batch, Info

QUEUE_DEPTH = 64
"""The most episodes that wait in one lane."""
MAX_EPISODE_STEPS = 2**31 - 1
_MAX_STEPS, _MAX_BYTES = 256, 16 << 20
"""The most steps that one call takes, and about the most bytes that it returns."""
_MASK = "action_mask"


class Episodes(NamedTuple):
    """Episodes to run: one in each lane, or a row of them for each place in the lanes' queues."""

    numbers: Array
    """The episodes' numbers, with -1 where there is none."""
    seeds: Array
    limits: Array
    """The most steps to record, after which the run's --steps are used up."""


class Settings(NamedTuple):
    """The options of a run that are compiled into its rollout."""

    time_limit: int
    end_on_success: int | None
    keeps_infos: bool


class _Start(NamedTuple):
    """The beginning of an episode in each lane."""

    seeds: Array
    keys: Keys
    begun: Begun


class Carried(NamedTuple):
    """All that the lanes carry from one step, and from one call, to the next."""

    episodes: Episodes
    steps: Array
    time_limits: Array
    """The step at which each episode is truncated, which a success can bring forward."""
    keys: Keys
    states: State
    observations: Batch
    action_masks: Array | None
    spare: _Start


class Steps(NamedTuple):
    """What happened in some steps. Each array has an axis for the steps, and one for the lanes."""

    numbers: Array
    """The number of the lane's episode, or -1 where it was idle."""
    seeds: Array
    lengths: Array
    """How many steps the episode has, with this one."""
    reset_infos: Info
    """The info of the episode's reset, where this is its first step."""
    observations: Batch
    actions: Batch
    outputs: dict[str, Tree]
    rewards: Array
    terminateds: Array
    truncateds: Array
    is_unfinished: Array
    infos: Info
    next_observations: Batch


class Advanced(NamedTuple):
    """The result of one call of the rollout."""

    count: Array
    """How many steps were taken. Later rows of `steps` mean nothing."""
    taken: Array
    """How many episodes each lane took from its queue."""
    carried: Carried
    steps: Steps


class CompiledRollout:
    """Runs a policy in a functional environment's lanes, many steps in each call of `advance`."""

    def __init__(self, env: FunctionalLanes, policy: TracedPolicy, settings: Settings) -> None:
        self._env, self._choose, self._settings = env, policy.choose, settings
        self._has_masks = _MASK in env.begun_types.info and _MASK in env.stepped_types.info
        with on_device(env.device), env.tracing(" with its policy"):
            self._weights = jax.device_put(policy.weights)
            self._step_types = self._types_of_a_step()
        size = sum(
            each.dtype.itemsize * math.prod(each.shape)
            for each in jax.tree.leaves(self._step_types)
        )
        self.max_steps = max(1, min(_MAX_STEPS, _MAX_BYTES // (size * env.num_envs)))
        form = policy.form, settings
        self._program = env.programs.get(form) or Program(self._advance, env.device)
        if form not in env.programs:
            with notice_of_compiling(env.name), env.tracing(" with its policy"):
                env.check(self._first_step)
            env.programs[form] = self._program

    def idle(self) -> Carried:
        """Returns what lanes carry that have not begun."""
        keys, begun = jax.tree.map(_zeros, self._env.types_of_all)
        none = np.full(self._env.num_envs, -1, np.int32)
        (states, observations, infos), spare = begun, _Start(none, keys, begun)
        masks = self._masks(infos)
        return Carried(
            Episodes(none, none, none), none, none, keys, states, observations, masks, spare
        )

    def advance(self, carried: Carried, queues: Episodes, count: int) -> Advanced:
        """Starts up to `count` steps, fewer if all lanes run out of episodes, and returns at once.

        Reading a part of the result waits for the steps.
        """
        advanced: Advanced = self._program(self._weights, carried, queues, np.int32(count))
        return advanced

    def _first_step(self, seeds: np.ndarray) -> FirstStep:
        queues = np.full((3, QUEUE_DEPTH + 1, len(seeds)), -1, np.int32)
        queues[:, 0] = seeds
        steps = self.advance(self.idle(), Episodes(*queues), 1).steps
        parts = steps.observations, steps.actions, steps.next_observations, steps.rewards
        return FirstStep(*jax.tree.map(lambda rows: np.asarray(rows)[0], parts))

    def _masks(self, infos: Info) -> Array | None:
        return infos[_MASK].astype(bool) if self._has_masks else None

    def _act(self, weights: Tree, now: Situation) -> tuple[Batch, dict[str, Tree]]:
        """Returns one lane's action, as the environment takes it, and what is stored beside it."""
        action, outputs, _ = self._choose(weights, now)
        return as_types(action, self._env.action_types), jax.tree.map(jnp.asarray, outputs)

    def _types_of_a_step(self) -> Steps:
        """Returns the shape and dtype of all that one lane gives in one step."""
        begun, stepped, key = self._env.begun_types, self._env.stepped_types, jax.random.PRNGKey(0)
        mask = jax.ShapeDtypeStruct(begun.info[_MASK].shape, bool) if self._has_masks else None
        now = Situation(begun.observation, mask, key, key)
        actions, outputs = jax.eval_shape(self._act, self._weights, now)
        whole, flag = jax.ShapeDtypeStruct((), np.int32), stepped.terminated
        reset_info, info = (begun.info, stepped.info) if self._settings.keeps_infos else ({}, {})
        return Steps(
            whole, whole, whole, reset_info, begun.observation, actions, outputs, stepped.reward,
            flag, flag, flag, info, begun.observation,
        )  # fmt: skip

    def _advance(self, weights: Tree, carried: Carried, queues: Episodes, count: Array) -> Advanced:
        lanes = self._env.num_envs

        def upcoming(taken: Array) -> Episodes:
            return Episodes(*(rows[taken, jnp.arange(lanes)] for rows in queues))

        def goes_on(so_far: Advanced) -> Array:
            numbers = jnp.maximum(so_far.carried.episodes.numbers, upcoming(so_far.taken).numbers)
            return (so_far.count < count) & (numbers >= 0).any()

        def step(so_far: Advanced) -> Advanced:
            carried, following = so_far.carried, upcoming(so_far.taken)
            starts = (carried.episodes.numbers < 0) & (following.numbers >= 0)
            carried = jax.lax.cond(
                starts.any(),
                self._begin_episodes,
                lambda same, *_: same,
                carried,
                following,
                starts,
            )
            carried, latest = self._step(weights, carried)
            steps = jax.tree.map(
                lambda rows, row: rows.at[so_far.count].set(row), so_far.steps, latest
            )
            return Advanced(so_far.count + 1, so_far.taken + starts, carried, steps)

        axes = self.max_steps, lanes
        room = jax.tree.map(lambda like: jnp.zeros(axes + like.shape, like.dtype), self._step_types)
        first = Advanced(jnp.int32(0), jnp.zeros(lanes, jnp.int32), carried, room)
        advanced: Advanced = jax.lax.while_loop(goes_on, step, first)
        return advanced

    def _begin_episodes(self, carried: Carried, following: Episodes, starts: Array) -> Carried:
        """Starts the `following` episode in the lanes that `starts` flags."""

        def reset() -> _Start:
            seeds = jnp.maximum(following.seeds, 0)
            keys = jax.vmap(keys_of)(seeds)
            return _Start(seeds, keys, self._env.reset_all(keys.reset))

        is_stale = (starts & (carried.spare.seeds != following.seeds)).any()
        spare: _Start = jax.lax.cond(is_stale, reset, lambda: carried.spare)
        (states, observations, infos), zeros = spare.begun, jnp.zeros_like(carried.steps)
        begun = Carried(
            following, zeros, zeros + self._settings.time_limit, spare.keys, states, observations,
            self._masks(infos), spare,
        )  # fmt: skip
        # A lane that stays idle gets a state too, since a simulator may hang on one of zeros.
        own_parts = in_lanes(carried.episodes.numbers < 0, begun[:-1], carried[:-1])
        return Carried._make([*own_parts, spare])

    def _step(self, weights: Tree, carried: Carried) -> tuple[Carried, Steps]:
        """Takes one step in every lane, and ends the episodes that are due."""
        episodes, lengths, time_limits = carried.episodes, carried.steps + 1, carried.time_limits

        def at_this_step(keys: Key) -> Key:
            return jax.vmap(jax.random.fold_in)(keys, carried.steps)

        _, step_keys, *policy_keys = map(at_this_step, carried.keys)
        now = Situation(carried.observations, carried.action_masks, *policy_keys)
        actions, outputs = jax.vmap(self._act, (None, 0))(weights, now)
        states, observations, rewards, terminateds, truncateds, infos = self._env.step_all(
            carried.states, actions, step_keys
        )
        if (delay := self._settings.end_on_success) is not None:
            for flags in (infos[key] for key in SUCCESS_KEYS if key in infos):
                has_succeeded = flags.reshape(len(flags), -1).any(axis=1)
                due = lengths + jnp.minimum(min(delay, MAX_EPISODE_STEPS), time_limits - lengths)
                time_limits = jnp.where(has_succeeded, due, time_limits)
        truncateds |= (lengths >= time_limits) & ~terminateds
        is_unfinished = (lengths >= episodes.limits) & ~(terminateds | truncateds)
        truncateds |= is_unfinished
        kept = (carried.spare.begun.info, infos) if self._settings.keeps_infos else ({}, {})
        latest = Steps(
            episodes.numbers, episodes.seeds, lengths, kept[0], carried.observations, actions,
            outputs, rewards, terminateds, truncateds, is_unfinished, kept[1], observations,
        )  # fmt: skip
        numbers = jnp.where(terminateds | truncateds, -1, episodes.numbers)
        return carried._replace(
            episodes=episodes._replace(numbers=numbers), steps=lengths, time_limits=time_limits,
            states=states, observations=observations, action_masks=self._masks(infos),
        ), latest  # fmt: skip


def _zeros(like: Array) -> Array:
    """Returns zeros of an array type. JAX would compile a program for each shape, unlike NumPy."""
    is_key = jnp.issubdtype(like.dtype, jax.dtypes.prng_key)
    return (jnp if is_key else np).zeros(like.shape, like.dtype)
