"""Distributions over actions, for a batch of rows.

Each row's result depends on that row alone, to the last bit. A distribution draws nothing
itself: `sample` turns the noise that it is given into actions.
"""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from rlrec.base.errors import RlrecError
from rlrec.policies.uniform import BLOCK, allowed_actions
from rlrec.values.types import Space, Value

_HALF_LOG_TAU = 0.5 * math.log(math.tau)


class Distribution(ABC):
    """A distribution over actions for each row of a batch."""

    @abstractmethod
    def mode(self) -> list[Value]:
        """Returns the deterministic action of each row, as `Env.step` takes it."""

    @abstractmethod
    def sample(self, noise: np.ndarray) -> tuple[list[Value], np.ndarray]:
        """Returns an action for each row of noise from `noise_rows`, and its log-probability."""

    @abstractmethod
    def log_prob(self, row: int, action: Value) -> float:
        """Returns the log-probability of sampling `action` in one row."""


def noise_rows(space: Space, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Yields a row of noise for each step of an episode: normal for a Box, and else uniform."""
    draw = rng.standard_normal if isinstance(space, spaces.Box) else rng.random
    shape = (BLOCK, math.prod(space.shape or ()))
    while True:
        yield from draw(shape)


class Choices:
    """A Discrete, MultiDiscrete or MultiBinary space, as parts that each pick one choice.

    A part is one dimension of the action, and a pick is the index of its choice, from 0.
    """

    def __init__(self, space: Any) -> None:
        self._space = space
        self._single = isinstance(space, spaces.Discrete)
        self.binary = isinstance(space, spaces.MultiBinary)
        if self.binary:
            self.counts = np.full(math.prod(space.shape), 2)
        else:
            self.counts = np.ravel(space.n if self._single else space.nvec).astype(np.intp)
        self.total = int(self.counts.sum())
        self._start = np.ravel(getattr(space, "start", 0)).astype(np.int64)
        self._offsets = np.cumsum(self.counts) - self.counts

    @functools.cached_property
    def _columns(self) -> np.ndarray:
        """The index in flat scores of each part's choices, padded with -1."""
        choice = np.arange(self.counts.max())
        return np.where(choice < self.counts[:, None], self._offsets[:, None] + choice, -1)

    def by_part(self, scores: np.ndarray) -> np.ndarray:
        """Returns flat scores as (rows, parts, choices), padded with minus infinity."""
        if self._single:
            return scores[:, None]
        if self.binary and scores.shape[1] == len(self.counts):  # one logit for each switch
            return np.stack([np.zeros_like(scores), scores], axis=2)
        filler = np.full((len(scores), 1), -np.inf, scores.dtype)
        return np.take(np.concatenate([scores, filler], axis=1), self._columns, axis=1)

    def actions(self, picks: np.ndarray) -> list[Value]:
        """Returns the action of each row of picks. A pick is a choice's index, from 0."""
        values = picks + self._start
        if self._single:
            return list(values.ravel().tolist())
        return list(values.astype(self._space.dtype).reshape(len(picks), *self._space.shape))

    def picks(self, action: Value) -> np.ndarray:
        """Returns the index of the choice that an action picks in each part."""
        return np.ravel(action).astype(np.int64) - self._start

    def holds(self, picks: np.ndarray) -> bool:
        return bool(((picks >= 0) & (picks < self.counts)).all())

    def one_hot(self, values: np.ndarray) -> np.ndarray:
        """Returns a batch of the space's values as rows with a 1 at each part's choice."""
        return self.one_hot_of_picks(values.reshape(len(values), -1) - self._start)

    def one_hot_of_picks(self, picks: np.ndarray) -> np.ndarray:
        """Returns rows with a 1 at each part's choice, given the choices' indices from 0."""
        picks = picks.reshape(len(picks), -1)
        whole = picks.astype(np.int64)
        if ((whole != picks) | (whole < 0) | (whole >= self.counts)).any():
            raise RlrecError(f"A checkpoint met or gave a value outside {self._space}.")
        rows = np.zeros((len(picks), self.total), np.float32)
        np.put_along_axis(rows, whole + self._offsets, 1, axis=1)
        return rows

    def allowed(self, mask: Value) -> np.ndarray:
        """Returns an action mask, flat or a sequence of parts, as one flag for each choice."""
        flat = np.concatenate([np.ravel(part) for part in mask]) if not self._single else mask
        if np.shape(flat) != (self.total,):
            raise RlrecError(
                f"info['action_mask'] has shape {np.shape(flat)}, but {self._space} has "
                f"{self.total} options. Give one flag for each."
            )
        flags = np.zeros(self.total, bool)
        for offset, count in zip(self._offsets.tolist(), self.counts.tolist()):
            flags[offset + allowed_actions(flat[offset : offset + count], count)] = True
        return flags

    def uniform_log_prob(self, mask: Value, action: Value) -> float:
        """Returns the log-probability of `action` in a uniform choice that `mask` restricts."""
        flags, picks = self.allowed(mask), self.picks(action)
        if not self.holds(picks) or not flags[self._offsets + picks].all():
            return -math.inf
        return -float(np.log(np.add.reduceat(flags, self._offsets, dtype=np.int64)).sum())


class Categorical(Distribution):
    """An independent softmax for each part of a discrete action."""

    def __init__(self, choices: Choices, scores: np.ndarray) -> None:
        self._choices = choices
        self._scores = choices.by_part(scores)

    def masked(self, masks: Sequence[Value]) -> "Categorical":
        """Rules out the choices that each row's mask forbids, and returns this distribution."""
        flags = np.array([self._choices.allowed(mask) for mask in masks])
        self._scores = self._scores + self._choices.by_part(np.where(flags, 0.0, -np.inf))
        return self

    def mode(self) -> list[Value]:
        return self._choices.actions(self._scores.argmax(axis=2))

    def sample(self, noise: np.ndarray) -> tuple[list[Value], np.ndarray]:
        table = self._log_probs(self._scores)
        running = np.exp(table).cumsum(axis=2)
        picks = (running <= noise[:, :, None] * running[:, :, -1:]).sum(axis=2)
        log_probs = np.take_along_axis(table, picks[:, :, None], axis=2)[:, :, 0].sum(axis=1)
        return self._choices.actions(picks), log_probs

    def log_prob(self, row: int, action: Value) -> float:
        if not self._choices.holds(picks := self._choices.picks(action)):
            return -math.inf
        (table,) = self._log_probs(self._scores[row : row + 1])
        return float(table[np.arange(len(table)), picks].sum())

    def _log_probs(self, scores: np.ndarray) -> np.ndarray:
        shifted = scores.astype(np.float64) - scores.max(axis=2, keepdims=True)
        return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=2, keepdims=True)))


class Greedy(Categorical):
    """An epsilon-greedy distribution over Q-values, in which `rate` is epsilon."""

    def __init__(self, choices: Choices, q_values: np.ndarray, rate: float) -> None:
        super().__init__(choices, q_values)
        self._rate = rate

    def _log_probs(self, scores: np.ndarray) -> np.ndarray:
        count = scores.shape[2]
        best = np.arange(count) == scores.argmax(axis=2, keepdims=True)
        with np.errstate(divide="ignore"):
            return np.asarray(np.log(best * (1 - self._rate) + self._rate / count))


class Bounds:
    """A Box of actions, flattened."""

    def __init__(self, space: spaces.Box) -> None:
        self._space = space
        self._whole = space.dtype.kind != "f"
        self.low, self.high = space.low.ravel(), space.high.ravel()
        self.half_range = (self.high.astype(np.float64) - self.low) / 2
        self.free = self.half_range > 0

    def rescale(self, unit: np.ndarray) -> np.ndarray:
        """Returns values from -1 to 1 scaled to the bounds."""
        return np.asarray(self.low + (unit + 1) * self.half_range)

    def clip(self, values: np.ndarray) -> np.ndarray:
        values = np.rint(values) if self._whole else values
        return np.asarray(
            np.minimum(np.maximum(values, self.low), self.high).astype(self._space.dtype)
        )

    def actions(self, flat: np.ndarray) -> list[Value]:
        shaped = flat.reshape(len(flat), *self._space.shape)
        return list(shaped) if self._space.shape else [np.asarray(value) for value in shaped]


class ClippedGaussian(Distribution):
    """A diagonal Gaussian whose draws are clipped, so that each bound takes its tail's mass.

    The standard deviation is given as a function, so that taking the mode does not compute it.
    """

    def __init__(
        self, bounds: Bounds, mean: np.ndarray, std: Callable[[], np.ndarray | float] = float
    ) -> None:
        self._bounds = bounds
        self._mean = mean
        self._compute_std = std
        self._known_std: np.ndarray | None = None

    def _std(self) -> np.ndarray:
        """Returns the standard deviations, computed once. A dimension of zero width gets 1."""
        if self._known_std is None:
            std = np.where(self._bounds.free, self._compute_std(), 1.0).astype(np.float64)
            self._known_std = np.broadcast_to(std, self._mean.shape)
        return self._known_std

    def mode(self) -> list[Value]:
        return self._bounds.actions(self._bounds.clip(self._mean))

    def sample(self, noise: np.ndarray) -> tuple[list[Value], np.ndarray]:
        flat = self._bounds.clip(self._mean + self._std() * noise)
        return self._bounds.actions(flat), self._log_probs(flat, self._mean, self._std())

    def log_prob(self, row: int, action: Value) -> float:
        flat = np.reshape(action, (1, -1))
        return float(self._log_probs(flat, self._mean[row], self._std()[row])[0])

    def _log_probs(self, flat: np.ndarray, mean: np.ndarray, std: np.ndarray) -> np.ndarray:
        """Returns each row's log-density, with a tail's mass where a value lies on a bound."""
        scores = (flat.astype(np.float64) - mean) / std
        parts = _log_density(scores, std)
        for clipped, sign in ((flat <= self._bounds.low, 1), (flat >= self._bounds.high, -1)):
            if clipped.any():
                parts[clipped] = [
                    _log_normal_cdf(sign * score) for score in scores[clipped].tolist()
                ]
        return np.asarray(np.where(self._bounds.free, parts, 0.0).sum(axis=1))


class SquashedGaussian(ClippedGaussian):
    """A diagonal Gaussian passed through tanh and stretched to the bounds."""

    def mode(self) -> list[Value]:
        return self._squash(self._mean)

    def sample(self, noise: np.ndarray) -> tuple[list[Value], np.ndarray]:
        drawn = self._mean + self._std() * noise
        return self._squash(drawn), self._log_probs(drawn, self._mean, self._std())

    def log_prob(self, row: int, action: Value) -> float:
        bounds = self._bounds
        unit = (np.reshape(action, (1, -1)) - bounds.low) / self._half_range() - 1
        edge = 1 - float(np.finfo(np.float32).epsneg)
        drawn = np.arctanh(np.clip(unit, -edge, edge))
        return float(self._log_probs(drawn, self._mean[row], self._std()[row])[0])

    def _squash(self, drawn: np.ndarray) -> list[Value]:
        return self._bounds.actions(self._bounds.clip(self._bounds.rescale(np.tanh(drawn))))

    def _half_range(self) -> np.ndarray:
        return np.where(self._bounds.free, self._bounds.half_range, 1.0)

    def _log_probs(self, flat: np.ndarray, mean: np.ndarray, std: np.ndarray) -> np.ndarray:
        """Returns the log-density of each row's action, given its values `flat` before tanh."""
        # log(1 - tanh²), in a form that stays finite where tanh rounds to 1.
        log_slope = 2 * (math.log(2) - flat - np.logaddexp(0, -2 * flat))
        parts = _log_density((flat - mean) / std, std) - log_slope - np.log(self._half_range())
        return np.asarray(np.where(self._bounds.free, parts, 0.0).sum(axis=1))


def _log_density(scores: np.ndarray, std: np.ndarray) -> np.ndarray:
    return np.asarray(-0.5 * scores * scores - np.log(np.ascontiguousarray(std)) - _HALF_LOG_TAU)


def _log_normal_cdf(score: float) -> float:
    """Returns the log of the standard normal distribution's mass below `score`."""
    if score > -30:
        return math.log(0.5 * math.erfc(-score / math.sqrt(2)))
    # Here erfc nears underflow, and its asymptotic series is as exact as a float32.
    return -0.5 * score * score - math.log(-score) - _HALF_LOG_TAU - 1 / (score * score)
