"""Seeds that would mislead in an export: those of episodes that began in the middle of others."""

from dataclasses import replace

from rlrec.datasets.contents import Contents
from rlrec.datasets.overlay import Added, with_columns
from rlrec.values.columns import LEAD_INS, SEEDS, Column, under_mask
from rlrec.values.schema import presence


def without_seeds_of_branches(contents: Contents) -> Contents:
    """Returns the dataset without the seeds that lead to a start only along with a lead-in."""
    view = contents.view
    if LEAD_INS not in view.schema:
        return contents

    def read(start: int, stop: int) -> Column:
        block = view.read_episodes(start, stop, [SEEDS, LEAD_INS])
        return under_mask(block[SEEDS], ~presence(block[LEAD_INS]))

    seeds = Added(view.schema[SEEDS]._replace(masked=True), read)
    return replace(contents, view=with_columns(view, {SEEDS: seeds}))
