"""The filter that gives each dimension of the observations a mean of 0 and a deviation of 1."""

import json
import re
from typing import Any
from urllib.parse import quote

import numpy as np
from gymnasium.spaces import Box, Space

from rlrec.base.errors import UsageError
from rlrec.base.keys import escape
from rlrec.filters.leafwise import LeafFilter
from rlrec.filters.parts import Path


class Normalize(LeafFilter):
    """Its statistics are among its settings, so the manifest's recipe holds them."""

    needs = "a Box of floats (cast:float32 makes one of whole numbers)"

    def __init__(
        self, *, key: str | None = None, mean: str | None = None, std: str | None = None
    ) -> None:
        super().__init__(key)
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

    def map_leaf(self, path: Path, leaf: np.ndarray) -> np.ndarray:
        return self._scaled(leaf, self.chosen[path].dtype)

    def _scaled(self, values: np.ndarray, dtype: Any) -> np.ndarray:
        with np.errstate(over="ignore"):
            return np.asarray((values.astype(np.float64) - self._mean) / self._std).astype(dtype)


def _numbers(name: str, text: str) -> np.ndarray:
    try:
        if np.isfinite(numbers := np.array(json.loads(text), np.float64)).all():
            return numbers
    except (ValueError, TypeError, RecursionError):
        pass
    raise UsageError(f"Its {name} is a number, or a list such as [0.5,1], not {text:.60}.")


def spec_with(path: Path, mean: np.ndarray, std: np.ndarray, agent: str | None = None) -> str:
    """The spec that normalises one leaf. A dimension that is constant is only shifted."""

    def written(numbers: Any) -> str:
        if isinstance(numbers, list):
            return f"[{','.join(map(written, numbers))}]"
        return f"{numbers:.12g}"  # the last bits of a sum differ between machines

    names = (re.sub(r"[^\w%]", lambda c: quote(c[0], ""), escape(str(each))) for each in path)
    key = f"key={'/'.join(names)}," if path else ""
    mean, std = np.nan_to_num(mean), np.where(std > 0, std, 1)
    spec = f"normalize:{key}mean={written(mean.tolist())},std={written(std.tolist())}"
    return spec if agent is None else f"{spec},agent={quote(agent, '')}"
