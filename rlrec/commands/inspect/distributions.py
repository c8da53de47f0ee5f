"""A histogram of each dimension of a dataset, and the problems that a report warns of."""

from collections.abc import Iterator

import numpy as np
from gymnasium import spaces

from rlrec.base.types import Progress
from rlrec.base.wording import counted, listed
from rlrec.commands.results import DatasetSummary
from rlrec.datasets.contents import Contents
from rlrec.datasets.dimensions import Dimensions, present_values
from rlrec.datasets.quality import NEAR_A_BOUND
from rlrec.datasets.repeats import repeated_episodes
from rlrec.datasets.view import View
from rlrec.values.anomalies import NAN
from rlrec.values.columns import ACTIONS, REWARDS, is_episode_path
from rlrec.values.spaces import leaves
from rlrec.values.types import Space

_SATURATED_SHARE = 0.25
"""An action is reported as saturated if it is at a bound in this share of the steps."""

BINS = 32


class Distribution:
    """A histogram of each dimension of one column, which is filled block by block.

    For continuous actions, `saturated` also counts the values that lie at a bound of their space.
    """

    def __init__(
        self, dimensions: Dimensions, is_integer: bool, action_space: Space | None
    ) -> None:
        self.dimensions = dimensions
        # All values are halved, so that the range of the largest floats does not overflow.
        self._low = np.nan_to_num(dimensions.min) / 2
        span = np.nan_to_num(dimensions.max) / 2 - self._low + (0.5 if is_integer else 0)
        # For integers, each bin covers equally many of them.
        width = np.ceil(span * 2 / BINS) / 2 if is_integer else span / BINS
        self._width = np.where(width > 0, width, 1)
        self.bins = np.clip(np.ceil(span / self._width), 1, BINS).astype(int)
        self.counts = np.zeros((dimensions.size, BINS), np.int64)
        self.saturated = np.zeros(dimensions.size, np.int64)
        self._near_bounds: tuple[np.ndarray, np.ndarray] | None = None
        if (
            isinstance(action_space, spaces.Box)
            and not is_integer
            and dimensions.over == "dimension"
        ):
            low, high = (
                side.reshape(-1, 1).astype(float) for side in (action_space.low, action_space.high)
            )
            with np.errstate(all="ignore"):
                margin = np.nan_to_num((high - low) * NEAR_A_BOUND, posinf=0)
            self._near_bounds = low + margin, high - margin

    def update(self, rows: np.ndarray) -> None:
        """Adds a block of the column's rows to the counts."""
        firsts = np.arange(len(self.counts))[:, None] * BINS
        for values in self.dimensions.pieces(rows):
            finite = np.isfinite(values)
            places = (np.where(finite, values / 2 - self._low[:, None], 0)) / self._width[:, None]
            bins = np.clip(places, 0, self.bins[:, None] - 1).astype(np.intp) + firsts
            self.counts += np.bincount(bins[finite], minlength=self.counts.size).reshape(-1, BINS)
            if self._near_bounds:
                low, high = self._near_bounds
                self.saturated += np.count_nonzero((values <= low) | (values >= high), axis=1)


def distribute(
    contents: Contents, measured: dict[str, Dimensions], progress: Progress
) -> dict[str, Distribution]:
    """Reads the steps, and returns the distribution of each column in `measured`."""
    view, actions = contents.view, leaves(contents.action_space, ACTIONS)
    columns = {
        path: Distribution(each, view.schema[path].numpy_dtype.kind != "f", actions.get(path))
        for path, each in measured.items()
    }
    for first, block in view.step_blocks(list(columns)):
        for path, column in block.items():
            columns[path].update(present_values(column))
        progress("steps binned", first + len(block[REWARDS].values), view.steps)
    return columns


def concerns(
    view: View, summary: DatasetSummary, distributions: dict[str, Distribution], progress: Progress
) -> Iterator[str]:
    """Yields a sentence for each problem that a report warns of."""
    if not summary["complete"]:
        yield f"This dataset is incomplete. {summary['note']}"
    for kind, counts in summary["anomalies"].items():
        for path, count in counts.items():
            if kind != NAN:
                yield f"{path} is outside its space in {counted(count, 'row')}."
            elif is_episode_path(path):  # a step column's NaNs are reported by dimension
                yield f"{path} has NaN in {counted(count, 'row')}."
    for path, distribution in distributions.items():
        yield from _column_concerns(path, distribution)
    if pairs := repeated_episodes(view, progress):
        later, earlier = pairs[0]
        yield (
            f"Repeated episodes: {len(pairs):,} of {len(view):,} equal an earlier one. "
            f"Episode {later} is the first, and equals episode {earlier}."
        )
    if failures := summary["failures"]:
        seeds = listed(each["seed"] for each in failures)
        yield f"{counted(len(failures), 'episode')} raised and had to be skipped: seeds {seeds}."


def _column_concerns(path: str, distribution: Distribution) -> Iterator[str]:
    """Yields a sentence on a column's dimensions that are not finite, constant or saturated."""
    dimensions = distribution.dimensions

    def where(flags: np.ndarray) -> str:
        labels = listed(map(dimensions.label, np.flatnonzero(flags).tolist()))
        return f" at {labels}" if labels else ""

    if count := int(dimensions.not_finite.sum()):
        yield (
            f"{path} has NaN or infinity{where(dimensions.not_finite)}, "
            f"in {counted(count, 'value')}."
        )
    constant = (dimensions.min == dimensions.max) & (dimensions.count > 1)
    if constant.any() and path != REWARDS:  # a reward of 1 for each step is ordinary
        yield f"{path} is constant{where(constant)}, so its deviation is 0."
    shares = distribution.saturated / np.maximum(dimensions.count, 1)
    if (saturated := (shares >= _SATURATED_SHARE) & ~constant).any():
        yield (
            f"{path} is saturated{where(saturated)}: it lies at a bound in up to "
            f"{shares[saturated].max():.0%} of the steps."
        )
