"""The actor that Brax and rsl_rl train: a normalised MLP that gives a Gaussian over actions.

Its arithmetic is written once, and runs in NumPy, in JAX or in PyTorch.
"""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from gymnasium import spaces

from rlrec.base.errors import RlrecError
from rlrec.policies.checkpoints.layers import ACTIVATIONS, Linear
from rlrec.policies.checkpoints.network import Checkpoint, Inputs, Memory, Network, Prediction
from rlrec.policies.distributions import Bounds, ClippedGaussian, SquashedGaussian
from rlrec.policies.policy import Task
from rlrec.values.types import Batch, Space

Weights = dict[str, Any]
"""An actor's arrays by name. A layer is `NAME.kernel`, of shape (inputs, outputs), and `NAME.bias`.

The layers are `hidden0`, `hidden1` and so on, `mean`, and perhaps `std`. An actor without the last
has the array `std`. `input.mean` and `input.std` normalise the inputs, if they are there, and
`hiddenN.scale` and `hiddenN.shift` are those of a layer normalisation after the activation.
"""
_LAYER_NORM_EPSILON = 1e-6
_MIN_SOFTPLUS_STD = 0.001


class Form(NamedTuple):
    """All that defines an actor apart from its weights."""

    keys: tuple[str, ...]
    """The parts of a Dict observation that are joined as its input."""
    activation: str
    """A key of `ACTIVATIONS`."""
    std_rule: Literal["plain", "exp", "softplus"] = "plain"
    """How the standard deviation follows from the output or the array `std`."""
    std_range: tuple[float, float] = (-np.inf, np.inf)
    mean_limit: float | None = None
    """The limit that the mean approaches smoothly, if there is one."""
    is_squashed: bool = False
    """Whether actions pass through tanh."""
    action_limit: float = np.inf
    """The size at which actions that are not squashed are clipped."""


def mean_and_std(
    form: Form, weights: Weights, observations: Batch, library: Any, activation: Callable[..., Any]
) -> tuple[Any, Any]:
    """Returns an actor's Gaussian. `library` is the module numpy, jax.numpy or torch."""
    rows = observations
    if isinstance(observations, dict):
        rows = library.concatenate([observations[key] for key in form.keys], axis=-1)
    rows = library.asarray(rows, dtype=library.float32)
    if "input.mean" in weights:
        rows = (rows - weights["input.mean"]) / weights["input.std"]

    def dense(name: str) -> Any:
        return rows @ weights[f"{name}.kernel"] + weights[f"{name}.bias"]

    for name in _hidden_layers(weights):
        rows = activation(dense(name))
        if f"{name}.scale" in weights:
            rows = rows - rows.mean(-1)[..., None]
            rows = rows / library.sqrt((rows * rows).mean(-1)[..., None] + _LAYER_NORM_EPSILON)
            rows = rows * weights[f"{name}.scale"] + weights[f"{name}.shift"]
    mean, std = dense("mean"), weights["std"] if "std" in weights else dense("std")
    if form.mean_limit is not None:
        mean = form.mean_limit * (mean / (1 + abs(mean)))
    if form.std_rule == "exp":
        std = library.exp(std)
    elif form.std_rule == "softplus":
        std = library.logaddexp(std, library.zeros_like(std)) + _MIN_SOFTPLUS_STD
    return mean, abs(library.clip(std, *form.std_range))


def _hidden_layers(weights: Weights) -> list[str]:
    count = sum(name.startswith("hidden") and name.endswith(".kernel") for name in weights)
    return [f"hidden{index}" for index in range(count)]


def split_head(kernel: np.ndarray, bias: np.ndarray) -> Weights:
    """Returns the layers `mean` and `std` from one that gives the means and then the stds."""
    kernels, biases = np.split(kernel, 2, axis=1), np.split(bias, 2)
    return {
        f"{name}.{part}": halves[index]
        for index, name in enumerate(("mean", "std"))
        for part, halves in (("kernel", kernels), ("bias", biases))
    }


class _RowByRow:
    """A kernel that `rows @ kernel` multiplies with each row alone, so no batch changes a bit."""

    __array_ufunc__ = None  # NumPy then leaves `@` to this class

    def __init__(self, kernel: np.ndarray) -> None:
        self._linear = Linear(kernel.T)

    def __rmatmul__(self, rows: np.ndarray) -> np.ndarray:
        return self._linear(rows)


class GaussianMlp(Network):
    """An actor of Brax or rsl_rl. `evaluate` runs it in NumPy."""

    can_sample = True
    batch_size = 16
    max_rows = None

    def __init__(self, form: Form, weights: Weights, action_space: spaces.Box) -> None:
        self.form = form
        self.weights = {name: np.array(each, np.float32) for name, each in weights.items()}
        self._by_rows = {
            name: _RowByRow(each) if name.endswith(".kernel") else each
            for name, each in self.weights.items()
        }
        # The trainers hand the environment what the network gives, whatever bounds it declares.
        limit = 1 if form.is_squashed else form.action_limit
        self.bounds = Bounds(spaces.Box(-limit, limit, action_space.shape, action_space.dtype.type))

    def evaluate(self, inputs: Batch, memories: Sequence[Memory]) -> Prediction:
        activation = ACTIVATIONS[self.form.activation]
        mean, std = mean_and_std(self.form, self._by_rows, inputs, np, activation)
        kind = SquashedGaussian if self.form.is_squashed else ClippedGaussian
        return kind(self.bounds, mean, lambda: std), None


def as_checkpoint(
    form: Form, weights: Weights, name: str, task: Task, algorithm: str
) -> Checkpoint:
    """Returns an actor as a checkpoint, and raises unless it fits the task's spaces."""
    first = next(iter(_hidden_layers(weights)), "mean")
    inputs, (outputs,) = len(weights[f"{first}.kernel"]), weights["mean.bias"].shape
    given, actions = _input_size(task.observation_space, form.keys), task.action_space
    if given != inputs:
        seen = (
            f" in {' and '.join(form.keys)}"
            if isinstance(task.observation_space, spaces.Dict)
            else ""
        )
        raise RlrecError(
            f"{name} takes {inputs:,} numbers{seen}, but the observations of {task.name} are "
            f"{task.observation_space}. Record the task and the settings that it was trained on."
        )
    is_box = isinstance(actions, spaces.Box) and actions.dtype.kind == "f"
    if not (isinstance(actions, spaces.Box) and is_box and actions.shape == (outputs,)):
        raise RlrecError(
            f"{name} gives {outputs:,} numbers, but the actions of {task.name} are {actions}. "
            "Record the task that it was trained on."
        )
    network = GaussianMlp(form, weights, actions)
    zeros = np.zeros((1, inputs), np.float32)
    network.evaluate(zeros, [])[0].sample(np.zeros((1, outputs)))  # raises if layers do not fit
    return Checkpoint(network, Inputs(task.observation_space), {"algorithm": algorithm})


def _input_size(space: Space, keys: Sequence[str]) -> int | None:
    """Returns how many numbers an actor gets from a space, or None unless they are flat arrays."""
    parts = [space.spaces.get(key) for key in keys] if isinstance(space, spaces.Dict) else [space]
    shapes = [each.shape if isinstance(each, spaces.Box) else () for each in parts]
    return sum(shape[0] for shape in shapes) if {*map(len, shapes)} == {1} else None
