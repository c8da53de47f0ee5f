"""What a report warns of."""

from collections.abc import Iterator

import numpy as np

from rlrec.base.types import Progress
from rlrec.base.wording import counted, listed
from rlrec.commands.inspect.distributions import Distribution
from rlrec.commands.results import DatasetSummary
from rlrec.datasets.repeats import repeated_episodes
from rlrec.datasets.view import View
from rlrec.values.anomalies import NAN
from rlrec.values.columns import REWARDS, is_episode_path

SATURATED_SHARE = 0.25


def concerns(
    view: View, summary: DatasetSummary, distributions: dict[str, Distribution], progress: Progress
) -> Iterator[str]:
    if not summary["complete"]:
        yield f"This dataset is incomplete. {summary['note']}"
    for kind, counts in summary["anomalies"].items():
        for path, count in counts.items():
            if kind != NAN:
                yield f"{path} is outside its space in {counted(count, 'row')}."
            elif is_episode_path(path):  # those of the steps are named by dimension below
                yield f"{path} has NaN in {counted(count, 'row')}."
    for path, distribution in distributions.items():
        yield from _of_column(path, distribution)
    if pairs := repeated_episodes(view, progress):
        later, earlier = pairs[0]
        yield (
            f"Repeated episodes: {len(pairs):,} of {len(view):,} equal an earlier one. "
            f"Episode {later} is the first, and equals episode {earlier}."
        )
    if failures := summary["failures"]:
        seeds = listed(each["seed"] for each in failures)
        yield f"{counted(len(failures), 'episode')} raised and had to be skipped: seeds {seeds}."


def _of_column(path: str, distribution: Distribution) -> Iterator[str]:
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
    if (saturated := (shares >= SATURATED_SHARE) & ~constant).any():
        yield (
            f"{path} is saturated{where(saturated)}: it lies at a bound in up to "
            f"{shares[saturated].max():.0%} of the steps."
        )
