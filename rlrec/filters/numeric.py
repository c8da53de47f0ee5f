"""The filters that change numbers and keep their shape: cast, normalize, and those that scale."""

import functools
import json
import math
import re
from urllib.parse import quote

import numpy as np
from gymnasium.spaces import Box

from rlrec.base.errors import RlrecError, UsageError
from rlrec.base.keys import escape
from rlrec.base.tree import KeyPath, map_part
from rlrec.base.types import Json
from rlrec.filters.batch_filter import BatchFilter, LeafFilter, outline
from rlrec.values.numbers import map_by_dtype
from rlrec.values.spaces import leaves_by_keys, replace_space
from rlrec.values.types import Batch, Space

DTYPES = (
    *("float16", "float32", "float64"),
    *("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
)


class Cast(LeafFilter):
    """Stores observations in another dtype. Precision may be lost, but overflow is an error."""

    needs = "a Box (flatten makes one of a discrete space)"

    def __init__(self, dtype: str, *, key: str | None = None) -> None:
        super().__init__(key=key)
        if dtype not in DTYPES:
            raise UsageError(f"The dtype must be one of {', '.join(DTYPES)}.")
        self.dtype = np.dtype(dtype)

    def map_space(self, space: Box) -> Space:
        return Box(self._bound(space.low), self._bound(space.high), dtype=self.dtype.type)

    def map_leaf(self, path: KeyPath, leaf: np.ndarray) -> np.ndarray:
        cast, lost = self._cast(leaf)
        if lost.any():
            raise RlrecError(
                f"{self.dtype} cannot hold the value {leaf[lost][0]}. Cast to a wider dtype."
            )
        return cast

    def _bound(self, bound: np.ndarray) -> np.ndarray:
        """Returns a Box's bound in the new dtype, clipped to its range."""
        cast, lost = self._cast(bound)
        if self.dtype.kind != "f":
            limits = np.iinfo(self.dtype)
            cast[lost & (bound < 0)], cast[lost & (bound > 0)] = limits.min, limits.max
        return cast

    def _cast(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the values in the new dtype, and a flag for each that is out of its range."""
        with np.errstate(all="ignore"):
            cast = values.astype(self.dtype)
        if self.dtype.kind == "f":
            return cast, np.isinf(cast) & np.isfinite(values)
        if values.dtype.kind != "f":
            return cast, cast != values
        limits, whole = np.iinfo(self.dtype), np.trunc(values, dtype=np.float64)
        return cast, ~((whole >= float(limits.min)) & (whole < float(limits.max + 1)))


class Normalize(LeafFilter):
    """Subtracts a given mean from observations, and divides by a given standard deviation."""

    needs = "a Box of floats (cast:float32 makes one of whole numbers)"

    def __init__(
        self, *, key: str | None = None, mean: str | None = None, std: str | None = None
    ) -> None:
        super().__init__(key=key)
        self.lacks_statistics = mean is None and std is None
        self._mean, self._std = _numbers("mean", mean or "0"), _numbers("std", std or "1")
        if not (self._std > 0).all():
            raise UsageError("Each std must be above 0.")

    def accepts(self, space: Space) -> bool:
        return isinstance(space, Box) and space.dtype.kind == "f"

    def map_space(self, space: Box) -> Space:
        if self.lacks_statistics:
            raise UsageError(
                "It needs the statistics of a whole dataset. Apply it afterwards, with `rlrec "
                "transform IN -o OUT --filter normalize`, or give its mean and std."
            )
        for each in (self._mean, self._std):
            if each.shape != space.shape[len(space.shape) - each.ndim :]:
                raise UsageError(f"Statistics of shape {each.shape} do not fit {space.shape}.")
        low, high = (self._scaled(side, space.dtype) for side in (space.low, space.high))
        return Box(low, high, space.shape, space.dtype.type)

    def map_leaf(self, path: KeyPath, leaf: np.ndarray) -> np.ndarray:
        return self._scaled(leaf, self.chosen[path].dtype)

    def _scaled(self, values: np.ndarray, dtype: np.dtype) -> np.ndarray:
        with np.errstate(over="ignore"):
            return np.asarray((values.astype(np.float64) - self._mean) / self._std).astype(dtype)


def _numbers(name: str, text: str) -> np.ndarray:
    try:
        if np.isfinite(numbers := np.array(json.loads(text), np.float64)).all():
            return numbers
    except (ValueError, TypeError, RecursionError):
        pass
    raise UsageError(f"Its {name} is a number, or a list such as [0.5,1], not {text:.60}.")


def normalize_spec(
    path: KeyPath, mean: np.ndarray, std: np.ndarray, agent: str | None = None
) -> str:
    """Returns the text of a `normalize` filter for the observation's array at `path`.

    A dimension whose standard deviation is 0 is only shifted.
    """

    def written(numbers: Json) -> str:
        if isinstance(numbers, list):
            return f"[{','.join(map(written, numbers))}]"
        return f"{numbers:.12g}"  # the last bits of a sum differ between machines

    names = (re.sub(r"[^\w%]", lambda c: quote(c[0], ""), escape(str(each))) for each in path)
    key = f"key={'/'.join(names)}," if path else ""
    mean, std = np.nan_to_num(mean), np.where(std > 0, std, 1)
    spec = f"normalize:{key}mean={written(mean.tolist())},std={written(std.tolist())}"
    return spec if agent is None else f"{spec},agent={quote(agent, '')}"


class _Scale:
    """Maps actions between one Box and [-1, 1]. An action out of bounds stays out of bounds."""

    def __init__(self, box: Box) -> None:
        self.dtype = box.dtype
        self.low, self.high = box.low.astype(np.float64), box.high.astype(np.float64)
        self.centre = self.low / 2 + self.high / 2
        self.reach = np.where(self.high > self.low, self.high / 2 - self.low / 2, 1.0)
        # Only a power of two scales a float without rounding.
        self.is_exact = not self.centre.any() and bool((np.frexp(self.reach)[0] == 0.5).all())

    def to_unit(self, actions: np.ndarray) -> np.ndarray:
        unit = (actions - self.centre) / self.reach
        inside = (actions >= self.low) & (actions <= self.high)
        return np.asarray(np.where(inside, np.clip(unit, -1, 1), unit).astype(actions.dtype))

    def from_unit(self, unit: np.ndarray) -> np.ndarray:
        actions = unit * self.reach + self.centre
        inside = np.abs(unit) <= 1
        return np.asarray(
            np.where(inside, np.clip(actions, self.low, self.high), actions).astype(unit.dtype)
        )


class ScaleActions(BatchFilter):
    """Stores continuous actions on the scale of -1 to 1."""

    changes = frozenset({"actions"})

    def bind(self, observation_space: Space, action_space: Space) -> tuple[Space, Space]:
        boxes = {
            path: leaf
            for path, leaf in leaves_by_keys(action_space)
            if isinstance(leaf, Box) and leaf.dtype.kind == "f"
        }
        if not boxes:
            raise UsageError(f"It needs continuous actions, and these are {outline(action_space)}.")
        for path, box in boxes.items():
            if not box.is_bounded():
                raise UsageError(f"It needs finite bounds, and the actions are {box}.")
            unit = Box(-1.0, 1.0, box.shape, box.dtype.type)
            action_space = replace_space(action_space, path, unit)
        self.scales = {path: _Scale(box) for path, box in boxes.items()}
        self.restores_exactly = all(scale.is_exact for scale in self.scales.values())
        self.log_prob_shift = sum(float(np.log(each.reach).sum()) for each in self.scales.values())
        return observation_space, action_space

    def actions(self, batch: Batch) -> Batch:
        for path, scale in self.scales.items():
            convert = functools.partial(map_by_dtype, scale.to_unit, dtype=scale.dtype)
            batch = map_part(batch, path, convert)
        return batch

    def restore_actions(self, batch: Batch) -> Batch:
        for path, scale in self.scales.items():
            convert = functools.partial(map_by_dtype, scale.from_unit, dtype=scale.dtype)
            batch = map_part(batch, path, convert)
        return batch


class ClipRewards(BatchFilter):
    changes = frozenset({"rewards"})

    def __init__(self, low: float = -1.0, high: float = 1.0) -> None:
        if not low < high:
            raise UsageError("The low bound must be below the high one, as in clip-rewards:-1,1.")
        self.low, self.high = low, high

    def rewards(self, rewards: np.ndarray) -> np.ndarray:
        return np.asarray(np.clip(rewards, self.low, self.high))


class ScaleRewards(BatchFilter):
    changes = frozenset({"rewards"})

    def __init__(self, factor: float, *, shift: float = 0.0) -> None:
        if not (math.isfinite(factor) and math.isfinite(shift)):
            raise UsageError("The factor and the shift must be finite.")
        self.factor, self.shift = factor, shift

    def rewards(self, rewards: np.ndarray) -> np.ndarray:
        return np.asarray(rewards * self.factor + self.shift)
