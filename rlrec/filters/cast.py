"""The filter that stores observations in another dtype."""

import numpy as np
from gymnasium.spaces import Box, Space

from rlrec.base.errors import RlrecError, UsageError
from rlrec.filters.leafwise import LeafFilter
from rlrec.filters.parts import Path

DTYPES = (
    *("float16", "float32", "float64"),
    *("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
)


class Cast(LeafFilter):
    """Precision may go, since that was asked for. A value out of the dtype's range is an error."""

    needs = "a Box (flatten makes one of a discrete space)"

    def __init__(self, dtype: str, *, key: str | None = None) -> None:
        super().__init__(key)
        if dtype not in DTYPES:
            raise UsageError(f"The dtype must be one of {', '.join(DTYPES)}.")
        self.dtype = np.dtype(dtype)

    def accepts(self, space: Space) -> bool:
        return isinstance(space, Box)

    def map_space(self, space: Box) -> Space:
        return Box(self._bound(space.low), self._bound(space.high), dtype=self.dtype.type)

    def map_leaf(self, path: Path, leaf: np.ndarray) -> np.ndarray:
        cast, lost = self._cast(leaf)
        if lost.any():
            raise RlrecError(
                f"{self.dtype} cannot hold the value {leaf[lost][0]}. Cast to a wider dtype."
            )
        return cast

    def _bound(self, bound: np.ndarray) -> np.ndarray:
        cast, lost = self._cast(bound)
        if self.dtype.kind != "f":
            limits = np.iinfo(self.dtype)
            cast[lost & (bound < 0)], cast[lost & (bound > 0)] = limits.min, limits.max
        return cast

    def _cast(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The values in the new dtype, and which of them are out of its range."""
        with np.errstate(all="ignore"):
            cast = values.astype(self.dtype)
        if self.dtype.kind == "f":
            return cast, np.isinf(cast) & np.isfinite(values)
        if values.dtype.kind != "f":
            return cast, cast != values
        limits, whole = np.iinfo(self.dtype), np.trunc(values, dtype=np.float64)
        return cast, ~((whole >= float(limits.min)) & (whole < float(limits.max + 1)))
