"""Running Stable-Baselines3's own CNN on a batch, to the bits that each row gives alone.

A row at a time is slow for its overhead, and since each layer's weights push out the last one's
from the cache. So the batch goes through the network together, and each layer takes it by rows.
"""

import functools
from collections.abc import Callable
from typing import Any

_POLICIES = (
    "stable_baselines3.common.policies.ActorCriticCnnPolicy",
    "stable_baselines3.dqn.policies.CnnPolicy",
)
_EXACT_ANYWAY = ("ReLU", "Flatten")


def _name(value: Any) -> str:
    return f"{type(value).__module__}.{type(value).__name__}"


def is_stock_cnn(policy: Any) -> bool:
    """Then all its arithmetic that rounds is in its layers, or in `normalised`."""
    inside = (_name(each) for each in policy.modules())
    return (
        _name(policy) in _POLICIES
        and type(policy.action_space).__name__ == "Discrete"
        and all(name.startswith(("torch.nn.", "stable_baselines3.")) for name in inside)
    )


def take_batches_by_rows(torch: Any, policy: Any) -> None:
    for layer in policy.modules():
        kind = type(layer).__name__
        if not (any(True for _ in layer.children()) or kind in (*_EXACT_ANYWAY, "Sequential")):
            layer.forward = _by_rows(torch, layer.forward, may_batch=kind == "Conv2d")


def _by_rows(torch: Any, forward: Callable[[Any], Any], may_batch: bool) -> Callable[[Any], Any]:
    def by_rows(batch: Any) -> Any:
        # Copies, since a row's alignment in memory can change the order of a sum.
        return torch.cat([forward(row.clone()) for row in batch.split(1)])

    @functools.cache
    def batches_alike(shape: tuple[int, ...]) -> bool:
        """Some convolutions do. Thousands of sums would not all agree by chance."""
        trial = torch.rand(shape, generator=torch.Generator().manual_seed(0))
        return torch.equal(forward(trial), by_rows(trial))

    def exact(batch: Any) -> Any:
        is_alike = len(batch) == 1 or (may_batch and batches_alike(tuple(batch.shape)))
        return forward(batch) if is_alike else by_rows(batch)

    return exact


def normalised(torch: Any, logits: Any) -> Any:
    """As PyTorch's Categorical has them."""
    return torch.cat([row - row.logsumexp(dim=-1, keepdim=True) for row in logits.split(1)])
