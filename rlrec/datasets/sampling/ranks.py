"""Dividing a dataset among the ranks of a distributed run."""

import numpy as np

from rlrec.base.errors import UsageError
from rlrec.datasets.contents import Contents
from rlrec.values.columns import SOURCES

# Stretches keep neighbours together, so that a rank reads few chunks that are not its own. Several
# for each rank spread its share over a dataset whose episodes improve along the way.
_STRETCHES_FOR_EACH = 8
_MOST_SKEW = 0.05
"""How far the share of a source among a rank's steps may be from its share of the whole."""


def share_of(contents: Contents, rank: int, world_size: int) -> Contents:
    """A rank's episodes, which hold every source in about the proportions of the whole.

    If the sources have too few episodes for that, every rank draws from all the episodes.
    """
    view = contents.view
    if len(view) < world_size:
        raise UsageError(f"{len(view):,} episodes cannot be split among {world_size:,} ranks.")
    sources = view.column(SOURCES).values
    ranks = np.empty(len(view), np.int64)
    steps = np.zeros((world_size, sources.max() + 1))
    for source in np.unique(sources).tolist():
        own = np.flatnonzero(sources == source)
        for stretch in np.array_split(own, min(len(own), world_size * _STRETCHES_FOR_EACH)):
            ranks[stretch] = neediest = steps[:, source].argmin()
            steps[neediest, source] += view.lengths[stretch].sum()
    whole = steps.sum(axis=0) / view.steps
    if (steps[:, whole > 0] == 0).any():
        return contents
    skew = np.abs(steps / steps.sum(axis=1, keepdims=True) - whole).max()
    return contents if skew > _MOST_SKEW else contents.select(ranks == rank)
