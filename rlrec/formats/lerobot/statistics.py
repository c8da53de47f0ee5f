"""The statistics with which LeRobot normalises a feature."""

import math
import warnings

import numpy as np

from rlrec.base.types import JsonObject
from rlrec.datasets.dimensions import Dimensions
from rlrec.formats.exchange import DEPTH
from rlrec.formats.exporting.features import ARRAY, Feature

QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}
PIXELS_OF_A_FRAME = 512
SAMPLED_ROWS, SAMPLED_VALUES = 1 << 16, 1 << 20


def samples_of(feature: Feature, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Returns rows as a matrix with a column for each last-axis element. Frames are sampled."""
    if feature.kind == ARRAY:
        return rows.reshape(-1, feature.shape[-1])
    down, across = (rng.integers(side, size=PIXELS_OF_A_FRAME) for side in feature.shape[:2])
    pixels = rows[:, down, across].reshape(-1, feature.shape[-1])
    return pixels if feature.kind == DEPTH else pixels / 255


class Statistics:
    """The statistics of a feature's next `steps` rows. Quantiles of many come from a sample."""

    def __init__(self, feature: Feature, steps: int, rng: np.random.Generator) -> None:
        *others, width = feature.shape
        self._feature, self._steps, self._rng = feature, steps, rng
        self._measured = Dimensions(feature.name, (width,))
        expected = steps * (math.prod(others) if feature.kind == ARRAY else PIXELS_OF_A_FRAME)
        self._share = min(SAMPLED_ROWS, max(1000, SAMPLED_VALUES // width)) / expected
        self._sample: list[np.ndarray] = []

    def update(self, samples: np.ndarray) -> None:
        self._measured.update(samples)
        if self._share < 1:
            samples = samples[self._rng.random(len(samples)) < self._share]
        if len(samples):
            self._sample.append(samples.astype(np.float64))

    def to_json(self) -> JsonObject:
        measured, sample = self._measured, np.concatenate(self._sample)
        quantiles_of = np.nanquantile if measured.not_finite.any() else np.quantile
        with warnings.catch_warnings(action="ignore"):  # of a dimension with no finite value
            quantiles = dict(zip(QUANTILES, quantiles_of(sample, list(QUANTILES.values()), axis=0)))
        mean, std = measured.moments()
        found = {"min": measured.min, "max": measured.max, "mean": mean, "std": std} | quantiles
        shape = (-1,) if self._feature.kind == ARRAY else (-1, 1, 1)
        listed = {name: each.reshape(shape).tolist() for name, each in found.items()}
        return listed | {"count": [self._steps]}
