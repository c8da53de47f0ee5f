"""Policies that act on a PyTorch simulator's tensors, without a copy to the host."""

import functools
import math
from collections.abc import Callable

import numpy as np
import torch

from rlrec.base.tree import Tree, flatten, map_leaves
from rlrec.envs.tensors.lanes import Choose, Tensors, copied
from rlrec.policies.batched import BatchedPolicy
from rlrec.policies.checkpoints.gaussian_mlp import GaussianMlp, mean_and_std
from rlrec.policies.checkpoints.policy import network_of
from rlrec.policies.policy import Policy
from rlrec.values.columns import ACTIONS, EXTRAS, LOG_PROBS, VALUES
from rlrec.values.spaces import map_space
from rlrec.values.types import Space


def on_tensors(policy: Policy, device: str, seed: int) -> Choose | None:
    """Returns a policy as a function of tensors on `device`, or None if it needs the host.

    `seed` decides the random numbers of a checkpoint that samples.
    """
    if isinstance(policy, BatchedPolicy) and policy.stays_on_device:
        return functools.partial(_of_script, policy)
    if isinstance(network := network_of(policy), GaussianMlp) and not network.form.is_squashed:
        generator = None if policy.deterministic else torch.Generator(device).manual_seed(seed)
        return _of_mlp(network, device, generator)
    return None


def _of_script(
    policy: BatchedPolicy, observations: Tensors, step: int
) -> tuple[Tensors, dict[str, Tree]]:
    """Calls a script at one step of a round, and returns checked copies of its results."""
    count = len(next(iter(flatten(observations, "").values())))
    decision = policy.call(copied(observations), np.full(count, step), [])

    def checked(path: str, given: Tensors, *shapes: tuple[int, ...]) -> Tensors:
        """Returns a batch whose rows have one of `shapes`, or any shape if none is given."""
        rows = copied(policy.as_tensor(given))
        if rows.shape[:1] != (count,) or (shapes and rows.shape[1:] not in shapes):
            wanted = (count, *shapes[0]) if shapes else "a row for each"
            raise policy.misfit(path, f"shape {tuple(rows.shape)}", count, wanted)
        return rows

    def checked_actions(space: Space, given: Tensors) -> Tensors:
        rows, dtype = checked(ACTIONS, given, space.shape or ()), getattr(torch, str(space.dtype))
        if rows.is_floating_point() and not dtype.is_floating_point:
            raise policy.misfit(ACTIONS, str(rows.dtype), count, space.dtype)
        return rows.to(dtype)

    outputs = {
        name: checked(name, given, (), (1,)).reshape(count).float()
        for name, given in ((LOG_PROBS, decision.log_prob), (VALUES, decision.value))
        if given is not None
    }
    if decision.extras:
        outputs[EXTRAS] = map_leaves(functools.partial(checked, EXTRAS), dict(decision.extras))
    spaces = map_space(lambda _, space: space, policy.task.action_space, ACTIONS)
    return map_leaves(checked_actions, spaces, decision.action), outputs


def _activation(name: str) -> Callable[[Tensors], Tensors]:
    layer: Callable[[Tensors], Tensors]
    layer = torch.nn.GELU("tanh") if name == "TanhGELU" else getattr(torch.nn, name)()
    return layer


def _of_mlp(network: GaussianMlp, device: str, generator: torch.Generator | None) -> Choose:
    """Returns an MLP actor that takes its mean action, or else samples with `generator`."""
    form, limit = network.form, network.form.action_limit
    weights = {name: torch.tensor(each, device=device) for name, each in network.weights.items()}
    activation = _activation(form.activation)

    def choose(observations: Tensors, step: int) -> tuple[Tensors, dict[str, Tree]]:
        mean, std = mean_and_std(form, weights, observations, torch, activation)
        if generator is None:
            return mean.clip(-limit, limit), {}
        noise = torch.randn(mean.shape, generator=generator, device=device)
        actions = (mean + std * noise).clip(-limit, limit)
        scores = (actions - mean) / std
        parts = -0.5 * scores**2 - std.log() - 0.5 * math.log(math.tau)
        if limit < math.inf:  # a clipped action has the mass of its tail
            tails = torch.special.log_ndtr(-actions.sign() * scores)
            parts = torch.where(actions.abs() >= limit, tails, parts)
        return actions, {LOG_PROBS: parts.sum(-1)}

    return choose
