"""The MLP policies of Stable-Baselines3 and sb3-contrib, in NumPy.

The layers are taken from the weights and not from `net_arch`, whose defaults and meaning have
changed between releases.
"""

import math
import re
from abc import abstractmethod
from collections.abc import Callable, Sequence

import numpy as np
from gymnasium import spaces

from rlrec.policies.checkpoints.layers import ACTIVATIONS, Layer, Linear, chain
from rlrec.policies.checkpoints.network import Memory, NeedsTrust, Network, Prediction, parts_by_key
from rlrec.policies.checkpoints.pickles import ForbiddenName, Pickled, as_array
from rlrec.policies.checkpoints.sb3.fit import is_image
from rlrec.policies.checkpoints.sb3.saved import Saved, layer_names
from rlrec.policies.checkpoints.state_dicts import read_state_dict
from rlrec.policies.distributions import (
    Bounds,
    Categorical,
    Choices,
    ClippedGaussian,
    Greedy,
    SquashedGaussian,
)
from rlrec.policies.policy import Task
from rlrec.values.types import Batch, Space

_SDE_EPSILON = 1e-6


class Mlp(Network):
    """A Stable-Baselines3 MLP policy, run in NumPy, with its layers built from the saved weights.

    Observations are flattened as the default features extractors do.
    """

    default_activation = "ReLU"

    def __init__(self, saved: Saved, settings: dict[str, Pickled], task: Task) -> None:
        self._saved = saved
        self._settings = settings
        extractor = settings.get("features_extractor_class")
        if extractor and extractor.last not in ("FlattenExtractor", "CombinedExtractor"):
            raise NeedsTrust(f"it uses the features extractor {extractor.last}")
        try:
            self._weights = read_state_dict(saved.weights, saved.name)
        except ForbiddenName as error:
            raise NeedsTrust(f"its policy.pth {error}") from error
        if any(re.search(r"(?<!sde_)features_extractor", name) for name in self._weights):
            raise NeedsTrust("it has a CNN for its images")
        activation = settings.get("activation_fn")
        name = self.default_activation if activation is None else activation.last
        if name not in ACTIVATIONS:
            raise NeedsTrust(f"it uses the activation {name}")
        self._activation = ACTIVATIONS[name]
        given = parts_by_key(task.observation_space)
        scaled = settings.get("normalize_images", True)
        self._encoders = {
            key: _encoder(given[key], scaled and is_image(trained))
            for key, trained in parts_by_key(saved.observation_space).items()
        }
        self._space = task.action_space
        if isinstance(self._space, spaces.Box):
            self._bounds = Bounds(self._space)
        else:
            self._choices = Choices(self._space)
        self.max_rows = None  # each row is multiplied alone, so the batch size changes nothing
        # A batch spreads the cost of each call to NumPy, which counts for less in a large network.
        self.batch_size = 32 if max(w.size for w in self._weights.values()) <= 128**2 else 16
        self._build()
        self._try_once()
        del self._saved, self._weights  # frees the raw file and the weights that are not used

    @abstractmethod
    def _build(self) -> None:
        """Makes the layers from the weights."""

    @abstractmethod
    def _forward(self, features: np.ndarray) -> Prediction:
        """Returns the action distribution and any values, for flattened observations."""

    def evaluate(self, inputs: Batch, memories: Sequence[Memory]) -> Prediction:
        if None in self._encoders:
            return self._forward(self._encoders[None](inputs))
        parts = [encode(inputs[key]) for key, encode in self._encoders.items()]
        return self._forward(np.concatenate(parts, axis=1))

    def _try_once(self) -> None:
        """Runs the network once, so that unfit weights fail now and not in the first episode."""
        width = spaces.flatdim(self._saved.observation_space)
        distribution, _ = self._forward(np.zeros((1, width), np.float32))
        distribution.mode()
        if self.can_sample:
            distribution.sample(np.zeros((1, math.prod(self._space.shape or ()))))

    def _linear(self, name: str) -> Linear:
        return Linear(self._weights[f"{name}.weight"], self._weights.get(f"{name}.bias"))

    def _hidden(self, names: list[str]) -> Layer:
        return chain([part for name in names for part in (self._linear(name), self._activation)])

    def _body(self, prefix: str) -> Layer:
        """Returns the nn.Sequential at `prefix`, with an activation after every layer."""
        return self._hidden(layer_names(self._weights, prefix))

    def _body_and_head(self, prefix: str) -> Layer:
        """Returns the nn.Sequential at `prefix`, whose last layer has no activation."""
        *hidden, last = layer_names(self._weights, prefix) or [prefix]
        return chain([self._hidden(hidden), self._head(last)])

    def _head(self, name: str) -> Linear:
        """Returns the linear layer that gives the actions, and raises if its width is wrong."""
        head = self._linear(name)
        widths = [math.prod(self._space.shape or ())]
        if not isinstance(self._space, spaces.Box):
            total = self._choices.total
            widths = [total, *widths] if self._choices.binary else [total]
        if head.outputs not in widths:
            raise ValueError(f"{name} has {head.outputs} outputs for the actions {self._space}")
        return head

    def _sde_std(self, prefix: str) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
        """Returns a function that gives gSDE's standard deviation, from features and latent."""
        log_std = self._weights[prefix + "log_std"].astype(np.float64)
        std = np.exp(log_std)
        if self._settings.get("use_expln"):
            std = np.where(log_std > 0, np.log1p(np.maximum(log_std, 0) + _SDE_EPSILON) + 1, std)
        variance = Linear(np.broadcast_to(std**2, (len(std), len(self._bounds.low))).T)
        # Until 1.3 the noise could have a network of its own, which may have no layers.
        own_layers = layer_names(self._weights, prefix + "sde_features_extractor")
        bare = self._settings.get("sde_net_arch") == [] and self._saved.version < (1, 3)
        own = self._hidden(own_layers) if own_layers or bare else None

        def deviation(features: np.ndarray, latent: np.ndarray) -> np.ndarray:
            source = own(features) if own else latent
            return np.asarray(np.sqrt(variance(source * source) + _SDE_EPSILON))

        return deviation


class ActorCritic(Mlp):
    """The policy of PPO, A2C and TRPO."""

    can_sample = has_values = True
    default_activation = "Tanh"

    def _build(self) -> None:
        self._shared = self._body("mlp_extractor.shared_net")  # until 1.8
        self._actor = self._body("mlp_extractor.policy_net")
        self._critic = chain([self._body("mlp_extractor.value_net"), self._linear("value_net")])
        self._action_head = self._head("action_net")
        self._continuous = isinstance(self._space, spaces.Box)
        self._squash = self._settings.get("squash_output", False)
        if self._continuous:
            log_std = self._weights["log_std"]
            self._sde = log_std.ndim == 2
            fixed = np.exp(log_std.astype(np.float64))
            self._std = self._sde_std("") if self._sde else lambda features, latent: fixed

    def _forward(self, features: np.ndarray) -> Prediction:
        shared = self._shared(features)
        latent = self._actor(shared)
        output, values = self._action_head(latent), self._critic(shared)[:, 0]
        if not self._continuous:
            return Categorical(self._choices, output), values
        bounds, scale = self._bounds, np.ones(1)
        if self._squash and not self._sde:  # old releases allowed it, and rescaled without tanh
            output, scale = bounds.rescale(output), bounds.half_range
        kind = SquashedGaussian if self._squash and self._sde else ClippedGaussian
        return kind(bounds, output, lambda: self._std(features, latent) * scale), values


class MaskableActorCritic(ActorCritic):
    """The policy of MaskablePPO."""

    needs_mask = True


class SoftActor(Mlp):
    """The actor of SAC and TQC."""

    can_sample = True

    def _build(self) -> None:
        self._actor = self._body("actor.latent_pi")
        self._mean = self._body_and_head("actor.mu")
        if "actor.mu.0.weight" in self._weights:  # gSDE clips the mean
            limit = float(as_array(self._settings.get("clip_mean", 2.0)))
            self._mean = chain([self._mean, lambda mean: np.clip(mean, -limit, limit)])
        if "actor.log_std" in self._weights:
            self._std = self._sde_std("actor.")
        else:
            log_std = self._head("actor.log_std")
            self._std = lambda features, latent: np.exp(np.clip(log_std(latent), -20, 2))

    def _forward(self, features: np.ndarray) -> Prediction:
        latent = self._actor(features)
        mean = self._mean(latent)
        return SquashedGaussian(self._bounds, mean, lambda: self._std(features, latent)), None


class DeterministicActor(Mlp):
    """The actor of TD3 and DDPG."""

    def _build(self) -> None:
        self._actor = self._body_and_head("actor.mu")

    def _forward(self, features: np.ndarray) -> Prediction:
        return SquashedGaussian(self._bounds, self._actor(features)), None


class QNetwork(Mlp):
    """The network of DQN."""

    can_sample = has_values = True

    def _build(self) -> None:
        self._q_values = self._build_q_values()
        self._rate = self._saved.exploration_rate

    def _build_q_values(self) -> Layer:
        return self._body_and_head("q_net.q_net")

    def _forward(self, features: np.ndarray) -> Prediction:
        q_values = self._q_values(features)
        return Greedy(self._choices, q_values, self._rate), q_values.max(axis=1)


class QuantileNetwork(QNetwork):
    """The network of QR-DQN."""

    def _build_q_values(self) -> Layer:
        # A Q-value is the mean of its quantiles, and that mean folds into the last layer.
        *hidden, last = layer_names(self._weights, "quantile_net.quantile_net")
        weight, bias = (
            array.reshape(-1, self._choices.total, *array.shape[1:]).mean(axis=0, dtype=np.float64)
            for array in (self._weights[f"{last}.weight"], self._weights[f"{last}.bias"])
        )
        return chain([self._hidden(hidden), Linear(weight, bias)])


class RandomSearch(Mlp):
    """The policy of ARS."""

    linear = False

    def _build(self) -> None:
        self._actor = self._body_and_head("action_net")
        self._squash = self._settings.get("squash_output", not self.linear)
        # Until 1.7 the MLP ended in tanh even when it was told not to squash.
        if not (self._squash or self.linear) and self._saved.version < (1, 7):
            self._actor = chain([self._actor, np.tanh])

    def _forward(self, features: np.ndarray) -> Prediction:
        output = self._actor(features)
        if not isinstance(self._space, spaces.Box):
            return Categorical(self._choices, output), None
        return (SquashedGaussian if self._squash else ClippedGaussian)(self._bounds, output), None


class LinearRandomSearch(RandomSearch):
    linear = True


_POLICIES: dict[str, type[Mlp]] = {
    r"stable_baselines3\.common\.policies\.(MultiInput)?ActorCriticPolicy": ActorCritic,
    r"stable_baselines3\.dqn\.policies\.(DQN|MultiInput)Policy": QNetwork,
    r"stable_baselines3\.sac\.policies\.(SAC|MultiInput)Policy": SoftActor,
    r"stable_baselines3\.td3\.policies\.(TD3|MultiInput)Policy": DeterministicActor,
    r"sb3_contrib\.tqc\.policies\.(TQC|MultiInput)Policy": SoftActor,
    r"sb3_contrib\.qrdqn\.policies\.(QRDQN|MultiInput)Policy": QuantileNetwork,
    r"sb3_contrib\.ars\.policies\.ARSPolicy": RandomSearch,
    r"sb3_contrib\.ars\.policies\.ARSLinearPolicy": LinearRandomSearch,
    r"sb3_contrib\.common\.maskable\.policies\.Maskable(MultiInput)?ActorCriticPolicy": (
        MaskableActorCritic
    ),
}


def build_mlp(saved: Saved, task: Task) -> Mlp:
    """Returns a checkpoint's policy as a NumPy network, or raises if it is not a known MLP."""
    policy_class, settings = saved.read("policy_class"), saved.read("policy_kwargs") or {}
    for pattern, kind in _POLICIES.items():
        if re.fullmatch(pattern, policy_class.path):
            return kind(saved, settings, task)
    raise NeedsTrust(f"its policy is a {policy_class.path}, not a plain MLP")


def _encoder(space: Space, scaled: bool) -> Layer:
    """Returns a function that flattens a batch: one-hot if discrete, and over 255 if `scaled`."""
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return Choices(space).one_hot

    def flatten(batch: np.ndarray) -> np.ndarray:
        rows = np.ascontiguousarray(batch, np.float32).reshape(len(batch), -1)
        return rows / 255 if scaled else rows

    return flatten
