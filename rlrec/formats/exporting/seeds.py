"""Seeds that would mislead in an export: those of episodes that do not begin at their reset."""

from dataclasses import replace

from rlrec.datasets.contents import Contents
from rlrec.datasets.overlay import constant, with_columns
from rlrec.datasets.trims import trimmed_steps
from rlrec.values.columns import BRANCH_STEPS, SEEDS, under_mask
from rlrec.values.schema import presence


def without_seeds_of_later_starts(contents: Contents) -> Contents:
    """Returns the dataset without the seeds of branches, and of episodes that lost their start."""
    view = contents.view
    starts_later = trimmed_steps(view)[0] > 0
    if BRANCH_STEPS in view.schema:
        starts_later |= presence(view.column(BRANCH_STEPS))
    if not starts_later.any():
        return contents
    seeds = constant(under_mask(view.column(SEEDS), ~starts_later))
    return replace(contents, view=with_columns(view, {SEEDS: seeds}))
