"""Exploration added to any policy: uniform actions now and then, and Gaussian noise."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from gymnasium import spaces

from rlrec.base.errors import RlrecError, UsageError
from rlrec.base.tree import part_at
from rlrec.policies.distributions import Bounds, Choices, ClippedGaussian, noise_rows
from rlrec.policies.policy import Choice, Outputs, Policy, PolicyWrapper, Task, Turn
from rlrec.policies.uniform import BLOCK, RandomPolicy, uniform_log_prob
from rlrec.values.spaces import leaves_by_keys
from rlrec.values.types import Space, Value


class NoisyPolicy(PolicyWrapper):
    """Adds Gaussian noise to another policy's actions, and clips them to the bounds.

    The standard deviation is `share` times half the range of each dimension.
    """

    def __init__(self, inner: Policy, task: Task, share: float) -> None:
        super().__init__(inner)
        self.amount = share
        space = task.action_space
        if not (isinstance(space, spaces.Box) and space.dtype.kind == "f" and space.is_bounded()):
            raise UsageError(
                f"--action-noise needs a bounded Box of floats, but the actions of {task.name} "
                f"are {space}. Use --epsilon."
            )
        self._space = space
        self._bounds = Bounds(space)
        self._std = share * self._bounds.half_range
        self._noise: dict[Turn, Iterator[np.ndarray]] = {}

    def start(self, turn: Turn) -> None:
        self.inner.start(turn)
        self._noise[turn] = noise_rows(self._space, turn.rng)

    def act(self, turns: Sequence[Turn]) -> Sequence[Choice]:
        decisions = self.inner.act(turns)
        for action, _ in decisions:
            # Noise would broadcast, and hide a wrong shape from the recorder's guards.
            if np.shape(action) != self._space.shape:
                raise RlrecError(
                    f"The policy gave an action of shape {np.shape(action)}, but {self._space} "
                    f"takes {self._space.shape}."
                )
        mean = np.array([action for action, _ in decisions], np.float64).reshape(len(turns), -1)
        self._last = ClippedGaussian(self._bounds, mean, lambda: self._std)
        actions, log_probs = self._last.sample(np.array([next(self._noise[t]) for t in turns]))
        known = log_probs.tolist() if self.inner.deterministic else [None] * len(turns)
        return [
            (action, _with_log_prob(outputs, log_prob))
            for action, (_, outputs), log_prob in zip(actions, decisions, known)
        ]

    def log_prob_of(self, row: int, action: Value) -> float | None:
        return self._last.log_prob(row, action) if self.inner.deterministic else None


class EpsilonPolicy(PolicyWrapper):
    """Replaces another policy's action by a uniformly random one, with probability epsilon.

    The stored log-probability is that of the mixture. A turn is a running episode.
    """

    def __init__(self, inner: Policy, task: Task, epsilon: float) -> None:
        super().__init__(inner)
        self.amount = epsilon
        self._space = space = task.action_space
        self._random = RandomPolicy(task)
        self._uniform = uniform_log_prob(space)
        self._countable = _is_countable(space)
        maskable = isinstance(space, spaces.Discrete) or (
            isinstance(space, spaces.MultiDiscrete) and space.nvec.ndim == 1
        )
        self._choices = Choices(space) if maskable else None
        # Stable-Baselines3 counts from 0 wherever the space starts, and so can leave it.
        self._is_shifted = bool(np.any(getattr(space, "start", 0)))
        # For each episode: its coin flips, and the turn in which the random policy keeps state.
        self._episodes: dict[Turn, tuple[Iterator[bool], Turn]] = {}

    def start(self, turn: Turn) -> None:
        self.inner.start(turn)
        stand_in = Turn()
        stand_in.rng = turn.rng
        self._random.start(stand_in)
        self._episodes[turn] = self._flips(turn.rng), stand_in

    def act(self, turns: Sequence[Turn]) -> Sequence[Choice]:
        # The inner policy acts on every step, so that its state and its values stay right.
        decisions = []
        for row, (turn, (action, outputs)) in enumerate(zip(turns, self.inner.act(turns))):
            flips, stand_in = self._episodes[turn]
            of_inner = outputs.get("log_probs")
            if next(flips):
                stand_in.info = turn.info
                ((drawn, drawn_outputs),) = self._random.act([stand_in])
                of_inner = self._inner_log_prob(row, drawn, action, of_inner)
                action, uniform = drawn, drawn_outputs.get("log_probs")
            else:
                uniform = None if of_inner is None else self._uniform_log_prob(turn, action)
            decisions.append((action, _with_log_prob(outputs, self._blend(of_inner, uniform))))
        return decisions

    def _flips(self, rng: np.random.Generator) -> Iterator[bool]:
        """Yields for each step whether to take a random action."""
        while True:
            yield from (rng.random(BLOCK) < self.amount).tolist()

    def _inner_log_prob(
        self, row: int, drawn: Value, chosen: Value, of_chosen: float | None
    ) -> float | None:
        """Returns the inner policy's log-probability of the random action `drawn`, or None.

        `chosen` is the action that the inner policy chose, and `of_chosen` its log-probability.
        """
        if of_chosen is None:
            return None
        if (known := self.inner.log_prob_of(row, drawn)) is not None or not self._countable:
            return known
        if _are_equal(self._space, drawn, chosen):
            return of_chosen
        return -math.inf if of_chosen == 0 else None

    def _uniform_log_prob(self, turn: Turn, action: Value) -> float | None:
        """Returns the random policy's log-probability of `action`, or None if it is unknown."""
        space = self._space
        if turn.info and (mask := turn.info.get("action_mask")) is not None:
            if self._choices is None:
                return None
            return self._choices.uniform_log_prob(mask, action)
        if self._is_shifted and not space.contains(action):
            return -math.inf
        if isinstance(space, spaces.Box) and not self._countable:
            # A clipped action has a mass, beside which a density counts for nothing.
            inside = (space.low < action) & (action < space.high) | (space.low == space.high)
            return self._uniform if inside.all() else -math.inf
        return self._uniform

    def _blend(self, of_inner: float | None, uniform: float | None) -> float | None:
        """Mixes an action's log-probabilities under both policies. Returns None if unknown."""
        if self.amount == 1:
            return uniform
        if of_inner is None or uniform is None or self._uniform is None:
            return None
        kept, explored = of_inner + math.log1p(-self.amount), uniform + math.log(self.amount)
        larger, smaller = (kept, explored) if kept > explored else (explored, kept)
        return larger if smaller == -math.inf else larger + math.log1p(math.exp(smaller - larger))


def _is_countable(space: Space) -> bool:
    """Returns whether an action of this space has a probability, as opposed to a density."""
    dtypes = (leaf.dtype for _, leaf in leaves_by_keys(space))
    return all(dtype is not None and dtype.kind in "biu" for dtype in dtypes)


def _are_equal(space: Space, first: Value, second: Value) -> bool:
    paths = (path for path, _ in leaves_by_keys(space))
    return all(np.array_equal(part_at(first, path), part_at(second, path)) for path in paths)


def _with_log_prob(outputs: Outputs, log_prob: float | None) -> Outputs:
    if log_prob is None:
        return {name: value for name, value in outputs.items() if name != "log_probs"}
    return {**outputs, "log_probs": log_prob}
