"""Which states each of several datasets visits, in the plane where they vary most."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rlrec.datasets.dimensions import Dimensions
from rlrec.datasets.view import View
from rlrec.values.columns import OBSERVATIONS, paths_under

SAMPLED_STEPS = 2000
CELLS = 20
"""Along each axis of the plane."""
_MOST_FEATURES = 256


class Coverage(NamedTuple):
    paths: list[str]
    points: list[np.ndarray]
    """For each dataset, equally many of its steps on the first two principal components."""
    explained: float
    """The share of the variance that those hold."""
    shares: list[float]
    """Of the cells that any dataset visits."""


def coverage_of(views: Sequence[View]) -> Coverage | None:
    """None if the datasets share no observations that are numbers."""
    shapes = [
        {
            path: kind.shape
            for path in paths_under(view.schema, OBSERVATIONS)
            if (kind := view.schema[path]).numpy_dtype.kind in "biuf" and kind.row_bytes
        }
        for view in views
    ]
    shared = {p: s for p, s in shapes[0].items() if all(each.get(p) == s for each in shapes)}
    states = [path for path, shape in shared.items() if Dimensions(path, shape).over == "dimension"]
    if not (paths := states or list(shared)):
        return None
    count = min(SAMPLED_STEPS, *(view.steps for view in views))
    features = np.concatenate([_sampled(view, paths, count) for view in views])
    features = np.where(np.abs(features) < 1e100, features, 0)
    features -= features.mean(axis=0)
    features /= np.where((std := features.std(axis=0)) > 1e-12, std, 1)
    variances, axes = np.linalg.eigh(features.T @ features)
    points = np.zeros((len(features), 2))
    points[:, : len(axes)] = features @ axes[:, :-3:-1]
    places = (points - points.min(axis=0)) / np.maximum(np.ptp(points, axis=0), 1e-6)
    cells = np.minimum(places * CELLS, CELLS - 1).astype(int) @ [CELLS, 1]
    shares = [len(set(own)) / len(set(cells)) for own in np.split(cells, len(views))]
    explained = variances[-2:].sum() / variances.sum() if variances.any() else 1
    return Coverage(paths, np.split(points, len(views)), float(explained), shares)


def _sampled(view: View, paths: list[str], count: int) -> np.ndarray:
    """Some steps' numbers. Of an image, only some pixels."""
    rng = np.random.default_rng(0)
    rows = np.sort(rng.choice(view.steps, count, replace=False, shuffle=False))
    episodes = view.episodes_at(rows)
    picked = view.select(episodes)
    origins = picked.origins + rows - view.offsets[episodes]
    single_steps = replace(picked, origins=origins, lengths=np.ones(count, np.int64))
    columns = {}
    for path in paths:
        size = math.prod(view.schema[path].shape)
        most = min(size, max(1, _MOST_FEATURES // len(paths)))
        columns[path] = np.random.default_rng(0).choice(size, most, replace=False)
    return np.concatenate(
        [
            np.hstack(
                [each.values.reshape(len(each.values), -1)[:, columns[p]] for p, each in b.items()],
                dtype=float,
            )
            for _, b in single_steps.step_blocks(paths)
        ]
    )
