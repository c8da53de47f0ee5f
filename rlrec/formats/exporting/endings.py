"""Episodes that lack their final observation, for formats that cannot say so."""

import functools
from dataclasses import replace

import numpy as np

from rlrec.base.errors import RlrecError
from rlrec.base.wording import counted
from rlrec.datasets.contents import manifest_for_view
from rlrec.datasets.outcomes import Outcomes
from rlrec.datasets.overlay import Added, with_columns
from rlrec.datasets.view import View
from rlrec.formats.exporting.job import Job
from rlrec.values import columns
from rlrec.values.columns import OBSERVATIONS, REWARDS, Column, paths_under
from rlrec.values.schema import presence

ALLOWING_FLAG = "--allow-missing-finals"
_CHANGED_BY_A_CUT = (columns.LENGTHS, columns.RETURNS, columns.FINAL_OBSERVATIONS)


def lacks_final(view: View) -> np.ndarray:
    """Returns for each episode whether its final observation is absent."""
    lacking = np.zeros(len(view), bool)
    masked = [
        p for p in paths_under(view.schema, columns.FINAL_OBSERVATIONS) if view.schema[p].masked
    ]
    for first, block in view.episode_blocks(masked[:1]):
        present = presence(block[masked[0]])
        lacking[first : first + len(present)] = ~present
    return lacking


def settle_if_any_final(job: Job) -> bool:
    """Deals with missing final observations as `settle_endings` does, unless all are missing.

    Returns whether any episode has a final observation.
    """
    has_finals = not lacks_final(job.view).all()
    if has_finals:
        settle_endings(job)
    return has_finals


def settle_endings(
    job: Job, zeros_are_read: bool = True, can_mark_terminations: bool = True
) -> None:
    """Leaves `job` with no truncated step whose next observation is unknown, or raises.

    Such an episode ends a step earlier, and its last observation becomes its final one. A
    terminated episode keeps its last step, with zeros after it, unless the format cannot say that
    it terminated. The user must have allowed a lost step, and zeros that a trainer reads.
    """
    view = job.contents.view
    lacking = lacks_final(view)
    if not lacking.any():
        return
    loses_last_step = lacking & ~Outcomes.of(view).terminated if can_mark_terminations else lacking
    kept = np.flatnonzero(view.lengths > loses_last_step)
    if not len(kept):
        raise RlrecError(
            "No step of this dataset has a next observation. Export as parquet, which can say so."
        )
    changes = []
    if shortened_count := int(loses_last_step.sum()):
        gone = len(view) - len(kept)
        changes.append(
            "drops the last step of "
            + counted(shortened_count, "truncated episode" if can_mark_terminations else "episode")
            + (f" (the only step of {gone:,})" if gone else "")
        )
    if zeros_are_read and (terminated := np.count_nonzero(lacking & ~loses_last_step)):
        changes.append(writing_of_zeros(terminated))
    if not changes:
        return
    if not job.allows_missing_finals:
        raise RlrecError(
            f"The final observation is missing in {np.count_nonzero(lacking):,} of "
            f"{counted(len(view), 'episode')}, and the {job.format} format cannot say so. Export "
            f"as parquet or npz, which can, or add {ALLOWING_FLAG}, which {' and '.join(changes)}."
        )
    job.notes.append(f"{ALLOWING_FLAG} {' and '.join(changes)}.")
    if loses_last_step.any():
        shortened = _shortened(view.select(kept), loses_last_step[kept])
        manifest = manifest_for_view(job.contents.manifest, shortened)
        job.contents = replace(job.contents, view=shortened, manifest=manifest)


def writing_of_zeros(episodes: int | np.integer) -> str:
    """Returns a clause on what --allow-missing-finals does to so many terminated episodes."""
    return (
        f"writes zeros as the final observation of {counted(int(episodes), 'terminated episode')}"
    )


def _shortened(view: View, cut: np.ndarray) -> View:
    """Returns the episodes of a view, less the last step of those marked in `cut`."""
    rest, ones = replace(view, lengths=view.lengths - cut), np.ones_like(view.lengths)
    last_steps = replace(view, origins=view.origins + view.lengths - 1, lengths=ones)
    new_ends = rest.offsets[1:][cut] - 1

    def truncateds(start: int, stop: int) -> Column:
        column = rest.read_steps(start, stop, [columns.TRUNCATEDS])[columns.TRUNCATEDS]
        column.values[new_ends[slice(*new_ends.searchsorted((start, stop)))] - start] = True
        return column

    def after_the_cut(path: str, start: int, stop: int) -> Column:
        """Returns the lengths, the returns or a leaf of the final observations of some episodes."""
        column, is_cut = rest.read_episodes(start, stop, [path])[path], cut[start:stop]
        if path == columns.LENGTHS:
            column.values[is_cut] -= 1
        elif path == columns.RETURNS:
            lost = last_steps.read_steps(start, stop, [REWARDS])[REWARDS]
            column.values[is_cut] -= lost.values[is_cut]
        else:
            seen = OBSERVATIONS + path.removeprefix(columns.FINAL_OBSERVATIONS)
            column.values[is_cut] = last_steps.read_steps(start, stop, [seen])[seen].values[is_cut]
            return column._replace(mask=presence(column) | is_cut)
        return column

    added = {columns.TRUNCATEDS: Added(view.schema[columns.TRUNCATEDS], truncateds)}
    for path in paths_under(view.schema, *_CHANGED_BY_A_CUT):
        added[path] = Added(view.schema[path], functools.partial(after_the_cut, path))
    return with_columns(rest, added)
