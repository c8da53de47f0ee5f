"""Dense layers in NumPy, in which a row's bits depend on neither the batch nor the threads."""

import math
from collections.abc import Callable

import numpy as np

Layer = Callable[[np.ndarray], np.ndarray]

# OpenBLAS shares a product between threads from this many weights on, and sums in another order.
_THREADED_FROM = 9216


class Linear:
    """A dense layer that multiplies each row alone, so that the batch changes no bit."""

    def __init__(self, weight: np.ndarray, bias: np.ndarray | None = None) -> None:
        self.outputs, self.inputs = weight.shape
        self._bias = None if bias is None else bias.astype(np.float32).reshape(self.outputs)
        max_width = max((_THREADED_FROM - 1) // self.inputs, 1)
        width = self.outputs if self.outputs <= max_width else 2 ** int(math.log2(max_width))
        padded = np.zeros((-(-self.outputs // width) * width, self.inputs), np.float32)
        padded[: self.outputs] = weight
        self._blocks = padded.reshape(-1, width, self.inputs).transpose(0, 2, 1).copy()

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        if len(self._blocks) == 1:
            product = (rows[:, None] @ self._blocks)[:, 0]
        else:
            product = (rows[:, None, None] @ self._blocks).reshape(len(rows), -1)
            product = np.ascontiguousarray(product[:, : self.outputs])
        if self._bias is not None:
            product += self._bias
        return np.asarray(product)


def chain(layers: list[Layer]) -> Layer:
    def run(rows: np.ndarray) -> np.ndarray:
        for layer in layers:
            rows = layer(rows)
        return rows

    return run


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return np.asarray(0.5 + 0.5 * np.tanh(0.5 * x))


def _softplus(x: np.ndarray) -> np.ndarray:
    return np.asarray(np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x))))


def _elu(x: np.ndarray, alpha: float = 1.0) -> np.ndarray:
    return np.asarray(np.maximum(x, 0) + alpha * np.expm1(np.minimum(x, 0)))


def _gelu(x: np.ndarray) -> np.ndarray:
    # NumPy has no erf. This is formula 7.1.26 of Abramowitz and Stegun, good to 1.5e-7.
    z = np.abs(x.astype(np.float64)) / math.sqrt(2)
    t = 1 / (1 + 0.3275911 * z)
    series = np.polyval([1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592, 0], t)
    tail = 0.5 * series * np.exp(-z * z)
    return np.asarray((x * np.where(x < 0, tail, 1 - tail)).astype(np.float32))


def _softmax(x: np.ndarray) -> np.ndarray:
    weights = np.exp(x - x.max(axis=1, keepdims=True))
    return np.asarray(weights / weights.sum(axis=1, keepdims=True))


# By their names in torch.nn, with their default arguments. TanhGELU is the GELU of JAX.
ACTIVATIONS: dict[str, Layer] = {
    "Tanh": np.tanh,
    "ReLU": lambda x: np.maximum(x, 0),
    "ReLU6": lambda x: np.clip(x, 0, 6),
    "LeakyReLU": lambda x: np.maximum(x, 0.01 * x),
    "ELU": _elu,
    "CELU": _elu,
    "SELU": lambda x: 1.0507009873554805 * _elu(x, 1.6732632423543772),
    "GELU": _gelu,
    "TanhGELU": lambda x: 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "SiLU": lambda x: x * _sigmoid(x),
    "Mish": lambda x: x * np.tanh(_softplus(x)),
    "Sigmoid": _sigmoid,
    "LogSigmoid": lambda x: -_softplus(-x),
    "Softplus": _softplus,
    "Softsign": lambda x: x / (1 + np.abs(x)),
    "Softmax": _softmax,
    "Tanhshrink": lambda x: x - np.tanh(x),
    "Hardtanh": lambda x: np.clip(x, -1, 1),
    "Hardsigmoid": lambda x: np.clip(x + 3, 0, 6) / 6,
    "Hardswish": lambda x: x * np.clip(x + 3, 0, 6) / 6,
    "Identity": lambda x: x,
}
