"""Any policy of Stable-Baselines3, run by Stable-Baselines3. Loading runs code from the file."""

import functools
import io
import pickle
import warnings
from collections import deque
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import spaces

from rlrec.base.devices import CUDA, torch_device
from rlrec.base.errors import RlrecError, describe_error
from rlrec.base.loading import inherits_from
from rlrec.base.optional import install_command, require
from rlrec.base.tree import Tree, map_leaves
from rlrec.base.types import Keywords
from rlrec.policies.checkpoints.network import (
    GPU_ROWS,
    Memory,
    Network,
    Prediction,
    padded_to,
    parts_by_key,
)
from rlrec.policies.checkpoints.sb3.saved import Saved, layer_names
from rlrec.policies.checkpoints.torch_model import inference
from rlrec.policies.distributions import (
    Bounds,
    Categorical,
    Choices,
    ClippedGaussian,
    Distribution,
    Greedy,
    SquashedGaussian,
)
from rlrec.policies.policy import Task
from rlrec.values.types import Batch

if TYPE_CHECKING:
    from stable_baselines3.common.policies import BasePolicy
    from torch import Tensor


_CNN_ROWS = 16
_GAUSSIANS = {
    "DiagGaussianDistribution",
    "SquashedDiagGaussianDistribution",
    "StateDependentNoiseDistribution",
}
_CATEGORICALS = {
    f"{prefix}{name}Distribution"
    for prefix in ("", "Maskable")
    for name in ("Categorical", "MultiCategorical", "Bernoulli")
}

_CNN_POLICIES = (
    "stable_baselines3.common.policies.ActorCriticCnnPolicy",
    "stable_baselines3.dqn.policies.CnnPolicy",
)
_EXACT_ANYWAY = ("ReLU", "Flatten")
_Forward = Callable[["Tensor"], "Tensor"]


class TrustedNetwork(Network):
    """Any Stable-Baselines3 policy, run in PyTorch. Loading it runs code from the checkpoint."""

    def __init__(self, saved: Saved, task: Task, device: str | None) -> None:
        require("stable_baselines3", f"Running {saved.name}", "stable-baselines3")
        self._torch = require("torch", f"Running {saved.name}")
        self.device = torch_device(device)
        self._policy = policy = _rebuild(self._torch, saved).to(self.device)
        self.packages = ["torch", "stable-baselines3"]
        if inherits_from(policy, "sb3_contrib"):
            self.packages.append("sb3-contrib")
        space = task.action_space
        self._bounds = Bounds(space) if isinstance(space, spaces.Box) else None
        self._choices = None if self._bounds else Choices(space)
        self._starts = {
            key: leaf.start
            for key, leaf in parts_by_key(task.observation_space).items()
            if isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete)
        }
        self._rate = saved.exploration_rate
        self._q_network = getattr(policy, "q_net", getattr(policy, "quantile_net", None))
        self._actor = getattr(policy, "actor", policy)
        kind = type(getattr(self._actor, "action_dist", None)).__name__
        self._known_distribution = kind in _GAUSSIANS | _CATEGORICALS
        self._has_critic = hasattr(policy, "predict_values")
        self.recurrent = hasattr(policy, "lstm_actor")
        if self.device == CUDA and not self.recurrent:
            self.batch_size = self.max_rows = GPU_ROWS
        self._logits = logits = deque[Any](maxlen=1)
        """The logits of the last batch, for a CNN that takes its batches by rows."""
        if self.device != CUDA and _is_stock_cnn(policy):
            _take_batches_by_rows(self._torch, policy)
            self.max_rows = _CNN_ROWS
            if self._q_network is None:
                policy.action_net.register_forward_hook(lambda *call: logits.append(call[2]))
        self.needs_mask = kind.startswith("Maskable")
        self.can_sample = self._known_distribution or self._q_network is not None
        self.has_values = self._has_critic or self._q_network is not None

    def evaluate(self, inputs: Batch, memories: Sequence[Memory]) -> Prediction:
        for key, start in self._starts.items():
            inputs = inputs - start if key is None else {**inputs, key: inputs[key] - start}
        torch, values, rows = self._torch, None, max(self.batch_size, len(memories))
        observation = map_leaves(
            lambda leaf: torch.tensor(np.ascontiguousarray(leaf), device=self.device),
            padded_to(inputs, rows) if rows > len(memories) else inputs,
        )

        def array(tensor: "Tensor") -> np.ndarray:
            return np.asarray(tensor.cpu().numpy()[: len(memories)])

        with inference(torch, self.device):
            if self._q_network is not None:
                assert self._choices
                # QR-DQN has an axis of quantiles, and DQN is given one of length 1.
                q_values = self._q_network(observation).reshape(rows, -1, self._choices.total)
                q_values = array(q_values.mean(dim=1))
                return Greedy(self._choices, q_values, self._rate), q_values.max(axis=1)
            if self.recurrent:
                actions, values = self._step_recurrent(observation, memories[0])
            elif self._has_critic:
                actions, values, _ = self._policy(observation, deterministic=True)
            else:
                actions = self._policy._predict(observation, deterministic=True)
            distribution = self._distribution(actions.reshape(rows, -1), array)
            return distribution, None if values is None else array(values)[:, 0]

    def _step_recurrent(self, observation: Tree, memory: Memory) -> "tuple[Tensor, Tensor]":
        """Returns an LSTM policy's actions and values for one step, and updates `memory`."""
        if "lstm" not in memory:
            from sb3_contrib.common.recurrent.type_aliases import RNNStates

            zeros = self._torch.zeros(self._policy.lstm_hidden_state_shape, device=self.device)
            memory["lstm"] = RNNStates((zeros, zeros), (zeros, zeros))
        is_first = self._torch.zeros(1, device=self.device)
        actions, values, _, memory["lstm"] = self._policy(
            observation, memory["lstm"], is_first, deterministic=True
        )
        return actions, values

    def _distribution(
        self, actions: "Tensor", array: Callable[["Tensor"], np.ndarray]
    ) -> Distribution:
        """Returns the action distribution of the last forward pass, in NumPy.

        If its kind is unknown, the result is a distribution whose mode is `actions`.
        """
        action_dist: Any = self._actor.action_dist if self._known_distribution else None
        if self._choices:
            if action_dist is None:
                return Categorical(self._choices, self._choices.one_hot_of_picks(array(actions)))
            if self._logits:
                by_rows = _normalised_logits(self._torch, self._logits[0])
                return Categorical(self._choices, array(by_rows))
            parts = getattr(action_dist, "distributions", None) or action_dist.distribution
            logits = [part.logits for part in (parts if isinstance(parts, list) else [parts])]
            return Categorical(self._choices, array(self._torch.cat(logits, dim=1)))
        assert self._bounds
        if action_dist is None:
            mean, std = array(actions), np.zeros(1)
        else:
            mean, std = array(action_dist.distribution.mean), array(action_dist.distribution.stddev)
            if getattr(action_dist, "bijector", None) or type(action_dist).__name__.startswith(
                "Squashed"
            ):
                return SquashedGaussian(self._bounds, mean, lambda: std)
        if self._policy.squash_output:
            mean, std = self._bounds.rescale(mean), std * self._bounds.half_range
        return ClippedGaussian(self._bounds, mean, lambda: std)


def _rebuild(torch: ModuleType, saved: Saved) -> "BasePolicy":
    """Builds a checkpoint's policy without the algorithm, whose `load` may need old packages."""
    try:
        policy_class = pickle.loads(saved.pickled("policy_class") or b"")
        pickled = saved.pickled("policy_kwargs")
        settings = dict(pickle.loads(pickled) if pickled else saved.fields["policy_kwargs"])
        weights = dict(torch.load(io.BytesIO(saved.weights), "cpu", weights_only=False))
        _modernise(settings, weights, saved)
        if saved.algorithm != "ARS":
            settings["lr_schedule"] = lambda _: 0.0
        if saved.fields.get("use_sde"):
            settings["use_sde"] = True
        with warnings.catch_warnings(), torch.random.fork_rng(devices=[]):
            warnings.simplefilter("ignore")  # advice on training
            policy = policy_class(saved.observation_space, saved.action_space, **settings)
        _load_weights(policy, weights)
    except ModuleNotFoundError as error:
        module = (error.name or "").partition(".")[0]
        remedy = "Install it, or put its folder on PYTHONPATH."
        if module == "sb3_contrib":
            remedy = f"Install it with: {install_command('sb3-contrib')}"
        raise RlrecError(f"{saved.name} needs the module {error.name}. {remedy}") from error
    except Exception as error:
        raise RlrecError(
            f"Stable-Baselines3 cannot rebuild the policy in {saved.name} "
            f"({' '.join(describe_error(error).split())[:400]}). Export it to ONNX where it loads."
        ) from error
    policy.set_training_mode(False)
    return policy


def _modernise(settings: Keywords, weights: "dict[str, Tensor]", saved: Saved) -> None:
    """Changes the settings and weights of a 1.x release in place to the present layout."""
    if saved.version >= (2, 0):
        return
    for gone in ("device", "sde_net_arch"):
        settings.pop(gone, None)

    def widths(names: list[str]) -> list[int]:
        return [len(weights[f"{name}.weight"]) for name in names]

    if "value_net.weight" in weights:
        # Shared layers become the first layers of both the actor and the critic.
        shared = layer_names(weights, "mlp_extractor.shared_net")
        own = {"pi": "mlp_extractor.policy_net", "vf": "mlp_extractor.value_net"}
        stacks = {part: shared + layer_names(weights, prefix) for part, prefix in own.items()}
        settings["net_arch"] = {part: widths(names) for part, names in stacks.items()}
        moved = {
            f"{own[part]}.{2 * index}.{kind}": weights[f"{name}.{kind}"]
            for part, names in stacks.items()
            for index, name in enumerate(names)
            for kind in ("weight", "bias")
        }
        for name in shared:
            del weights[f"{name}.weight"], weights[f"{name}.bias"]
        weights.update(moved)
        for key in [key for key in weights if key.startswith("features_extractor.")]:
            weights.setdefault(f"pi_{key}", weights[key])
            weights.setdefault(f"vf_{key}", weights[key])
    elif saved.algorithm in ("SAC", "TQC"):  # the default for a CNN has changed
        settings["net_arch"] = widths(layer_names(weights, "actor.latent_pi"))
    elif saved.algorithm in ("TD3", "DDPG"):
        settings["net_arch"] = widths(layer_names(weights, "actor.mu"))[:-1]


def _load_weights(policy: "BasePolicy", weights: "dict[str, Tensor]") -> None:
    # An off-policy algorithm's critics are skipped: they never run, and have changed between
    # releases.
    needed = "actor." if hasattr(policy, "critic_target") and hasattr(policy, "actor") else ""
    result = policy.load_state_dict(
        {key: value for key, value in weights.items() if key.startswith(needed)}, strict=False
    )
    missing = [key for key in result.missing_keys if key.startswith(needed)]
    if missing or result.unexpected_keys:
        raise ValueError(f"weights missing: {missing}; left over: {result.unexpected_keys}")


def _class_path(value: object) -> str:
    return f"{type(value).__module__}.{type(value).__name__}"


def _is_stock_cnn(policy: "BasePolicy") -> bool:
    """Returns whether a policy is Stable-Baselines3's own CNN, with Discrete actions."""
    inside = (_class_path(each) for each in policy.modules())
    return (
        _class_path(policy) in _CNN_POLICIES
        and type(policy.action_space).__name__ == "Discrete"
        and all(name.startswith(("torch.nn.", "stable_baselines3.")) for name in inside)
    )


def _take_batches_by_rows(torch: ModuleType, policy: "BasePolicy") -> None:
    """Patches a CNN's layers so that a row's output is bitwise the same in any batch.

    Running the whole network a row at a time is slow for its overhead, and since each layer's
    weights push the last one's out of the cache. So each layer runs all rows, one by one.
    """
    for layer in policy.modules():
        kind = type(layer).__name__
        if not (any(True for _ in layer.children()) or kind in (*_EXACT_ANYWAY, "Sequential")):
            layer.forward = _by_rows(torch, layer.forward, may_batch=kind == "Conv2d")


def _by_rows(torch: ModuleType, forward: _Forward, may_batch: bool) -> _Forward:
    """Returns `forward` run by rows, or on a whole batch where that gives the same bits."""

    def by_rows(batch: "Tensor") -> "Tensor":
        # Copies, since a row's alignment in memory can change the order of a sum.
        return torch.cat([forward(row.clone()) for row in batch.split(1)])

    @functools.cache
    def batches_alike(shape: tuple[int, ...]) -> bool:
        """Returns whether a random batch of this shape gives the same bits as its rows do."""
        sample = torch.rand(shape, generator=torch.Generator().manual_seed(0))
        return bool(torch.equal(forward(sample), by_rows(sample)))

    def exact(batch: "Tensor") -> "Tensor":
        is_alike = len(batch) == 1 or (may_batch and batches_alike(tuple(batch.shape)))
        return forward(batch) if is_alike else by_rows(batch)

    return exact


def _normalised_logits(torch: ModuleType, logits: "Tensor") -> "Tensor":
    """Returns logits less their log-sum-exp, a row at a time, as PyTorch's Categorical does."""
    return torch.cat([row - row.logsumexp(dim=-1, keepdim=True) for row in logits.split(1)])
