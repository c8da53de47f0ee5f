"""The columns that the page can plot, and an episode's points of one."""

import math

import numpy as np

from rlrec.base.types import JsonObject
from rlrec.datasets.contents import Contents
from rlrec.datasets.dimensions import MAX_GRID_DIMENSIONS
from rlrec.datasets.units import ELEMENT_NAMES
from rlrec.datasets.view import View
from rlrec.values.columns import RETURNS, REWARDS, TERMINATEDS, TRUNCATEDS
from rlrec.values.schema import presence, step_paths

MAX_LINES = 64
_MAX_VALUES = 1 << 18


def plottable(contents: Contents) -> list[JsonObject]:
    """Returns the path of each step column of few numbers, with the names of its lines."""
    schema, manifest, found = contents.view.schema, contents.manifest, []
    origin, named = manifest.sources[0].get("origin"), manifest.meta.get(ELEMENT_NAMES)
    left_out = [TERMINATEDS, TRUNCATEDS]
    if (
        REWARDS in schema
        and schema[REWARDS].masked
        and np.isnan(contents.view.column(RETURNS).values).all()
    ):
        left_out.append(REWARDS)
    for path in step_paths(schema):
        size = math.prod(schema[path].shape)
        is_numbers = schema[path].numpy_dtype.kind in "biuf" and 0 < size <= MAX_GRID_DIMENSIONS
        if is_numbers and path not in left_out:
            names = named.get(origin["names"].get(path)) if origin and type(named) is dict else None
            names = names if type(names) is list and len(names) == size else range(size)
            found.append({"path": path, "size": size, "lines": list(map(str, names))[:MAX_LINES]})
    return found


def points(view: View, episode: int, path: str) -> np.ndarray:
    """Returns a row of float32 for each of an episode's steps, with NaN for an absent one.

    A long episode gets two rows for each run of steps instead: their lowest and highest values.
    """
    start, stop = view.offsets[episode : episode + 2].tolist()
    lines = min(MAX_LINES, math.prod(view.schema[path].shape))
    run = (
        1
        if (stop - start) * lines <= _MAX_VALUES
        else -(-2 * (stop - start) * lines // _MAX_VALUES)
    )
    size, parts = max(1, view.block_rows([path]) // run) * run, []
    for first in range(start, stop, size):
        (column,) = view.read_steps(first, min(first + size, stop), [path]).values()
        with np.errstate(over="ignore"):
            rows = column.values.reshape(len(column.values), -1)[:, :lines].astype("<f4")
        rows[~presence(column)] = np.nan
        if run > 1:
            ends = [each.reduceat(rows, range(0, len(rows), run)) for each in (np.fmin, np.fmax)]
            rows = np.stack(ends, axis=1).reshape(-1, lines)
        parts.append(rows)
    return np.concatenate(parts)
