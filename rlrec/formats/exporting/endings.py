"""Episodes that lack their final observation, for formats that cannot say so."""

from dataclasses import replace

import numpy as np

from rlrec.base.errors import RlrecError
from rlrec.base.wording import counted
from rlrec.datasets.contents import manifest_for_view
from rlrec.datasets.cuts import Cuts, cut
from rlrec.datasets.outcomes import Outcomes
from rlrec.datasets.view import View
from rlrec.formats.exporting.job import Job
from rlrec.values import columns
from rlrec.values.columns import paths_under
from rlrec.values.schema import presence

ALLOWING_FLAG = "--allow-missing-finals"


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
        stops = (view.lengths - loses_last_step)[kept]
        shortened = cut(view, Cuts.of(kept, np.zeros_like(stops), stops), [])
        manifest = manifest_for_view(job.contents.manifest, shortened)
        job.contents = replace(job.contents, view=shortened, manifest=manifest)


def writing_of_zeros(episodes: int | np.integer) -> str:
    """Returns a clause on what --allow-missing-finals does to so many terminated episodes."""
    return (
        f"writes zeros as the final observation of {counted(int(episodes), 'terminated episode')}"
    )
