"""Dividing a dataset among the ranks of a distributed run."""

import numpy as np

from rlrec.base.errors import UsageError
from rlrec.datasets.contents import Contents
from rlrec.values.columns import SOURCES

# Stretches keep neighbours together, so that a rank reads few chunks that are not its own. Several
# for each rank spread its share over a dataset whose episodes improve along the way.
_STRETCHES_FOR_EACH = 8


def share_of(contents: Contents, rank: int, world_size: int) -> Contents:
    """A rank's episodes, which hold every source in about the proportions of the whole.

    If a source has fewer episodes than there are ranks, every rank draws from all the episodes.
    """
    view = contents.view
    if len(view) < world_size:
        raise UsageError(f"{len(view):,} episodes cannot be split among {world_size:,} ranks.")
    sources = view.column(SOURCES).values
    ranks = np.empty(len(view), np.int64)
    for source in np.unique(sources).tolist():
        if len(own := np.flatnonzero(sources == source)) < world_size:
            return contents
        steps = np.zeros(world_size, np.int64)
        stretches = np.array_split(own, min(len(own), world_size * _STRETCHES_FOR_EACH))
        for stretch in stretches:
            ranks[stretch] = neediest = steps.argmin()
            steps[neediest] += view.lengths[stretch].sum()
    return contents.select(ranks == rank)
