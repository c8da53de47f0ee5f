"""The random policy."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, repeat

import numpy as np
from gymnasium import spaces

from rlrec.base.errors import RlrecError, describe_error
from rlrec.base.types import JsonObject
from rlrec.policies.policy import NO_OUTPUTS, Choice, Policy, Task, Turn
from rlrec.values.spaces import members
from rlrec.values.types import Space, Value

# Actions are drawn in blocks, since one draw costs as much as fifty. Changing this changes data.
BLOCK = 64


class RandomPolicy(Policy):
    """Uniform over the actions that `info["action_mask"]` allows, or else over all."""

    def __init__(self, task: Task) -> None:
        self._space = copy.deepcopy(task.action_space)
        self._draw = _array_sampler(self._space)
        self.draws_arrays = self._draw is not None
        log_prob = uniform_log_prob(self._space)
        self.outputs = NO_OUTPUTS if log_prob is None else {"log_probs": log_prob}

    def start(self, turn: Turn) -> None:
        turn.state = chain.from_iterable(map(self._draw_block, repeat(turn.rng)))

    def act(self, turns: Sequence[Turn]) -> Sequence[Choice]:
        if len(turns) == 1 and not turns[0].info:  # the common case, at half the cost
            return (next(turns[0].state),)
        decisions = []
        for turn in turns:
            if turn.info and (mask := turn.info.get("action_mask")) is not None:
                decisions.append(self._draw_masked(mask, turn.rng))
            else:
                decisions.append(next(turn.state))
        return decisions

    def describe(self) -> list[JsonObject]:
        return [{"name": "random", "kind": "random"}]

    def draw(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Returns `count` random actions as one array. It works only if `draws_arrays`."""
        assert self._draw is not None
        return self._draw(rng, count)

    def _draw_block(self, rng: np.random.Generator) -> Iterator[Choice]:
        if self._draw is not None:
            return zip(self._draw(rng, BLOCK), repeat(self.outputs))
        self._space.seed(int(rng.integers(2**31)))
        return zip([self._space.sample() for _ in range(BLOCK // 4)], repeat(self.outputs))

    def _draw_masked(self, mask: Value, rng: np.random.Generator) -> Choice:
        space = self._space
        if isinstance(space, spaces.Discrete):
            index, log_prob = _choose(mask, int(space.n), rng)
            return np.int64(int(space.start) + index), {"log_probs": log_prob}
        if isinstance(space, spaces.MultiDiscrete) and space.nvec.ndim == 1:
            if len(mask) != len(space.nvec) or np.ndim(mask[0]) == 0:  # sb3-contrib's flat form
                mask = np.split(np.asarray(mask), np.cumsum(space.nvec)[:-1])
            indices, log_probs = zip(*map(_choose, mask, space.nvec, repeat(rng)))
            return (space.start + indices).astype(space.dtype), {"log_probs": sum(log_probs)}
        switches = math.prod(space.shape or ())
        if isinstance(space, spaces.MultiBinary) and np.shape(mask) == (2 * switches,):
            # sb3-contrib's form: whether each switch may be off, and whether it may be on.
            indices, log_probs = zip(*(_choose(pair, 2, rng) for pair in np.reshape(mask, (-1, 2))))
            action = np.reshape(indices, space.shape).astype(space.dtype)
            return action, {"log_probs": sum(log_probs)}
        space.seed(int(rng.integers(2**31)))
        try:
            return space.sample(mask=mask), NO_OUTPUTS
        except Exception as error:
            raise RlrecError(
                f"info['action_mask'] does not fit {space}: {describe_error(error)}"
            ) from error


def allowed_actions(mask: Value, count: int) -> np.ndarray:
    """Returns the indices that a mask allows, or only 0 if it allows none, as Gymnasium does."""
    mask = np.asarray(mask)
    if mask.shape != (count,):
        raise RlrecError(
            f"info['action_mask'] has shape {mask.shape}, but there are {count} actions. "
            "Give one flag for each."
        )
    allowed = mask.nonzero()[0]
    return allowed if len(allowed) else np.zeros(1, np.intp)


def _choose(mask: Value, count: int, rng: np.random.Generator) -> tuple[int, float]:
    """Returns a random index that the mask allows, and its log-probability."""
    allowed = allowed_actions(mask, int(count))
    return int(allowed[int(rng.random() * len(allowed))]), -math.log(len(allowed))


def _array_sampler(space: Space) -> Callable[[np.random.Generator, int], np.ndarray] | None:
    """Returns a fast function of `(rng, count)` for a Discrete or a bounded Box, or else None."""
    if type(space) is spaces.Discrete and space.n < 2**32:
        choices, start = float(space.n), int(space.start)
        if start == 0:
            return lambda rng, count: (rng.random(count) * choices).astype(np.int64)
        return lambda rng, count: (rng.random(count) * choices).astype(np.int64) + start
    if type(space) is spaces.Box and space.dtype.kind == "f" and space.is_bounded() and space.shape:
        low, high = space.low.astype(np.float64), space.high.astype(np.float64)
        # NumPy repeats a number much faster than a short row.
        if low.size and np.ptp(low) == np.ptp(high) == 0 and low.flat[0] < high.flat[0]:
            low, high = np.array(low.flat[0]), np.array(high.flat[0])

        def draw_box(rng: np.random.Generator, count: int) -> np.ndarray:
            share = rng.random((count, *space.shape))
            actions = 1 - share
            actions *= low
            actions += np.multiply(share, high, out=share)
            np.maximum(actions, low, out=actions)
            return np.minimum(actions, high, out=actions).astype(space.dtype)

        return draw_box
    return None


def uniform_log_prob(space: Space) -> float | None:
    """Returns the log-probability or log-density of a uniform draw, or None if there is none."""
    if isinstance(space, spaces.Discrete):
        return -math.log(space.n)
    if isinstance(space, spaces.MultiDiscrete):
        return -float(np.log(space.nvec.astype(np.float64)).sum())
    if isinstance(space, spaces.MultiBinary):
        return -math.prod(space.shape) * math.log(2)
    if isinstance(space, spaces.Box) and space.is_bounded():
        widths = space.high.astype(np.float64) - space.low + (space.dtype.kind != "f")
        return -float(np.log(widths[widths > 0]).sum())
    if (inside := members(space)) is not None:
        parts = [uniform_log_prob(member) for _, member in inside.values()]
        return None if None in parts else sum(part or 0.0 for part in parts)
    return None
