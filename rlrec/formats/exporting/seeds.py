"""Seeds that would mislead in an export: those that no longer give their episodes alone."""

from dataclasses import replace

import numpy as np

from rlrec.datasets.contents import Contents
from rlrec.datasets.overlay import constant, with_columns
from rlrec.datasets.trims import trimmed_steps
from rlrec.values.columns import BRANCH_STEPS, SEEDS, under_mask
from rlrec.values.schema import presence


def without_misleading_seeds(contents: Contents) -> Contents:
    """Returns the dataset without the seeds of branches and of trimmed episodes."""
    view = contents.view
    misleads = np.any(trimmed_steps(view), axis=0)
    if BRANCH_STEPS in view.schema:
        misleads |= presence(view.column(BRANCH_STEPS))
    if not misleads.any():
        return contents
    seeds = constant(under_mask(view.column(SEEDS), ~misleads))
    return replace(contents, view=with_columns(view, {SEEDS: seeds}))
