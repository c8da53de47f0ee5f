"""Policies as pure JAX functions of one episode's step, to be compiled into a rollout.

Each draws from the same distribution as the policy that it stands for, and gives the same
log-probabilities. The random numbers come from the episode's keys.
"""

import functools
import math
from collections.abc import Callable, Hashable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from rlrec.base.tree import Tree
from rlrec.envs.functional.interface import Array, Key
from rlrec.policies.checkpoints.gaussian_mlp import Form, GaussianMlp, Weights, mean_and_std
from rlrec.policies.checkpoints.policy import network_of
from rlrec.policies.distributions import Bounds
from rlrec.policies.exploration import EpsilonPolicy, NoisyPolicy
from rlrec.policies.jitted import JittedPolicy
from rlrec.policies.policy import Policy
from rlrec.policies.uniform import RandomPolicy, uniform_log_prob
from rlrec.values.columns import LOG_PROBS
from rlrec.values.types import Space, Value

_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "CELU": jax.nn.celu, "ELU": jax.nn.elu, "Hardtanh": jax.nn.hard_tanh,
    "GELU": functools.partial(jax.nn.gelu, approximate=False),
    "Hardsigmoid": jax.nn.hard_sigmoid, "Hardswish": jax.nn.hard_swish,
    "Identity": jnp.asarray, "LeakyReLU": jax.nn.leaky_relu, "LogSigmoid": jax.nn.log_sigmoid,
    "Mish": jax.nn.mish, "ReLU": jax.nn.relu, "ReLU6": jax.nn.relu6, "SELU": jax.nn.selu,
    "Sigmoid": jax.nn.sigmoid, "SiLU": jax.nn.silu, "Softplus": jax.nn.softplus,
    "Softsign": jax.nn.soft_sign, "Tanh": jnp.tanh, "TanhGELU": jax.nn.gelu,
}  # fmt: skip


class Situation(NamedTuple):
    """What a policy has to go on in one step of one episode."""

    observation: Value
    action_mask: Array | None
    key: Key
    exploration_key: Key


class Chosen(NamedTuple):
    """A policy's action for one step of one episode."""

    action: Value
    outputs: dict[str, Tree]
    """What is stored beside the action. A `log_probs` of NaN is unknown, and is not stored."""
    log_prob_of: Callable[[Value], Array] | None = None
    """A function that gives the log-probability of any other action, if that is known."""


class TracedPolicy(NamedTuple):
    """A policy as a function of its weights and a `Situation`."""

    choose: Callable[[Tree, Situation], Chosen]
    form: Hashable
    """A value that is equal for policies that differ only in their weights."""
    weights: Tree = ()


def traced(policy: Policy, space: Space) -> TracedPolicy | None:
    """Returns a policy for actions of `space` as a pure function, or None if it is not one."""
    if isinstance(policy, RandomPolicy):
        if not _can_draw(space):
            return None
        return TracedPolicy(lambda _, now: _uniform(space, now.action_mask, now.key), "random")
    if isinstance(policy, JittedPolicy):
        return TracedPolicy(lambda _, now: Chosen(*policy.choose(now.observation, now.key)), policy)
    if isinstance(policy, NoisyPolicy | EpsilonPolicy):
        if not (_can_draw(space) and (inner := traced(policy.inner, space))):
            return None
        explore = _EXPLORATIONS[type(policy)]
        return inner._replace(
            choose=lambda weights, now: explore(policy, space, inner.choose(weights, now), now),
            form=(type(policy), policy.amount, inner.form),
        )
    if isinstance(network := network_of(policy), GaussianMlp):
        form, bounds, samples = network.form, network.bounds, not policy.deterministic
        shapes = tuple(sorted((name, each.shape) for name, each in network.weights.items()))
        choose = functools.partial(_of_mlp, form, bounds, samples)
        return TracedPolicy(choose, (form, samples, shapes), network.weights)
    return None


def _can_draw(space: Space) -> bool:
    """Returns whether `_uniform` can draw from a space."""
    if isinstance(space, spaces.Box):
        return space.dtype.kind == "f" and space.is_bounded()
    return isinstance(space, spaces.Discrete) and space.n < 2**31


def _uniform(space: Space, mask: Array | None, key: Key) -> Chosen:
    """Draws uniformly from a Box, or from those actions of a Discrete space that `mask` allows."""
    everywhere = uniform_log_prob(space)
    if isinstance(space, spaces.Box):
        low, high = space.low, space.high
        action = jax.random.uniform(key, space.shape, minval=low, maxval=high)

        def log_prob_of(other: Array) -> Array:
            # A clipped action has a mass, beside which a density counts for nothing.
            is_inside = (low < other) & (other < high) | (low == high)
            return jnp.where(is_inside.all(), everywhere, -jnp.inf)

        return Chosen(jnp.clip(action, low, high), {LOG_PROBS: everywhere}, log_prob_of)
    assert isinstance(space, spaces.Discrete)
    start, count = int(space.start), int(space.n)
    if mask is None:
        action = jax.random.randint(key, (), start, start + count)
        return Chosen(action, {LOG_PROBS: everywhere}, lambda other: everywhere)
    allowed = jnp.asarray(mask, bool).reshape(count)
    allowed = allowed.at[0].set(allowed[0] | ~allowed.any())  # as in Gymnasium, if none is allowed
    table = jnp.where(allowed, -jnp.log(allowed.sum()), -jnp.inf)
    index = jax.random.categorical(key, table)
    return Chosen(start + index, {LOG_PROBS: table[index]}, lambda other: table[other - start])


def _of_mlp(form: Form, bounds: Bounds, samples: bool, weights: Weights, now: Situation) -> Chosen:
    mean, std = mean_and_std(form, weights, now.observation, jnp, _ACTIVATIONS[form.activation])
    if not samples:
        return Chosen(
            jnp.tanh(mean) if form.is_squashed else jnp.clip(mean, bounds.low, bounds.high), {}
        )
    return (
        _squashed(mean, std, now.key) if form.is_squashed else _clipped(mean, std, bounds, now.key)
    )


def _log_density(values: Array, mean: Array, std: Array) -> Array:
    return -0.5 * ((values - mean) / std) ** 2 - jnp.log(std) - 0.5 * math.log(math.tau)


def _squashed(mean: Array, std: Array, key: Key) -> Chosen:
    """Draws from a Gaussian, and passes the result through tanh."""

    def log_prob_before_tanh(drawn: Array) -> Array:
        log_slope = 2 * (math.log(2) - drawn - jax.nn.softplus(-2 * drawn))
        return (_log_density(drawn, mean, std) - log_slope).sum()

    def log_prob_of(action: Array) -> Array:
        edge = 1 - np.finfo(np.float32).epsneg
        return log_prob_before_tanh(jnp.arctanh(jnp.clip(action, -edge, edge)))

    drawn = mean + std * jax.random.normal(key, mean.shape)
    return Chosen(jnp.tanh(drawn), {LOG_PROBS: log_prob_before_tanh(drawn)}, log_prob_of)


def _clipped(mean: Array, std: Array, bounds: Bounds, key: Key) -> Chosen:
    """Draws from a Gaussian and clips the result, so that each bound takes its tail's mass."""
    flat_mean, std = mean.ravel(), jnp.where(bounds.free, std, 1)

    def log_prob_of(action: Array) -> Array:
        flat = action.ravel()
        parts = _log_density(flat, flat_mean, std)
        if np.isfinite(bounds.low).any():
            is_low, is_high = flat <= bounds.low, flat >= bounds.high
            tail = jax.scipy.special.log_ndtr(jnp.where(is_low, 1, -1) * (flat - flat_mean) / std)
            parts = jnp.where(is_low | is_high, tail, parts)
        return jnp.where(bounds.free, parts, 0).sum()

    drawn = flat_mean + std * jax.random.normal(key, flat_mean.shape)
    action = jnp.clip(drawn, bounds.low, bounds.high).reshape(mean.shape)
    return Chosen(action, {LOG_PROBS: log_prob_of(action)}, log_prob_of)


def _without_log_prob(outputs: dict[str, Tree]) -> dict[str, Tree]:
    return {name: each for name, each in outputs.items() if name != LOG_PROBS}


def _with_noise(policy: NoisyPolicy, space: spaces.Box, inner: Chosen, now: Situation) -> Chosen:
    bounds, key = Bounds(space), jax.random.split(now.exploration_key, 3)[0]
    noisy = _clipped(inner.action, policy.amount * bounds.half_range, bounds, key)
    if policy.inner.deterministic:
        return noisy._replace(outputs=inner.outputs | noisy.outputs)
    return Chosen(noisy.action, _without_log_prob(inner.outputs))


def _with_epsilon(policy: EpsilonPolicy, space: Space, inner: Chosen, now: Situation) -> Chosen:
    """Replaces an action by a uniform one with probability epsilon, and blends their log_probs."""
    epsilon, (_, flip_key, draw_key) = policy.amount, jax.random.split(now.exploration_key, 3)
    explores, uniform = (
        jax.random.bernoulli(flip_key, epsilon),
        _uniform(space, now.action_mask, draw_key),
    )
    action = jnp.where(explores, uniform.action, inner.action)
    if epsilon == 1:
        return Chosen(action, inner.outputs | uniform.outputs)
    if (of_own := inner.outputs.get(LOG_PROBS)) is None:
        return Chosen(action, inner.outputs)
    if inner.log_prob_of:
        of_drawn = inner.log_prob_of(uniform.action)
    elif isinstance(space, spaces.Discrete):
        of_another = jnp.where(of_own == 0, -jnp.inf, jnp.nan)
        of_drawn = jnp.where(uniform.action == inner.action, of_own, of_another)
    else:
        of_drawn = jnp.nan
    assert uniform.log_prob_of is not None
    by_inner = jnp.where(explores, of_drawn, of_own)
    by_chance = jnp.where(explores, uniform.outputs[LOG_PROBS], uniform.log_prob_of(inner.action))
    blended = jnp.logaddexp(by_inner + math.log1p(-epsilon), by_chance + math.log(epsilon))
    return Chosen(action, inner.outputs | {LOG_PROBS: blended})


_EXPLORATIONS: dict[type, Callable[..., Chosen]] = {
    NoisyPolicy: _with_noise,
    EpsilonPolicy: _with_epsilon,
}
