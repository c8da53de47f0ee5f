"""`select`, which keeps some of a dataset's episodes."""

import os
from collections.abc import Sequence

import numpy as np

from rlrec.base.checks import as_tuple, check_flags
from rlrec.base.errors import RlrecError, UsageError, exits_as_errors
from rlrec.base.loading import name_of
from rlrec.base.types import PathLike, Progress, Spec, silent
from rlrec.datasets.contents import Contents
from rlrec.datasets.criteria import Criteria, span_text
from rlrec.datasets.dataset import Dataset, Input, input_contents
from rlrec.datasets.marks import DROP, KEEP, MarksFile
from rlrec.datasets.provenance import history_after
from rlrec.options.quality import QualityLimits
from rlrec.options.recipe import Conditions
from rlrec.stores.kinds import choose_compression, place_of
from rlrec.writing.derive import without_unused_sources, write_derived
from rlrec.writing.one_agent import as_one_agent
from rlrec.writing.output import Output
from rlrec.writing.refilter import filtered


@exits_as_errors()
def select(
    dataset: Input,
    output: PathLike,
    *,
    marks: PathLike | None = None,
    only_kept: bool = False,
    agent: str | int | None = None,
    episodes: str | slice | Sequence[int] | None = None,
    min_return: float | None = None,
    max_return: float | None = None,
    max_cost: float | None = None,
    cost_key: str | None = None,
    min_length: int | None = None,
    max_length: int | None = None,
    source: int | Sequence[int] | None = None,
    ended: str | Sequence[str] | None = None,
    success: bool | None = None,
    where: Spec | Sequence[Spec] = None,
    max_idle: float | None = None,
    max_jerk: float | None = None,
    max_saturated: float | None = None,
    max_unusual: float | None = None,
    drop_duplicates: bool = False,
    task: str | Sequence[str] | None = None,
    split: str | Sequence[str] | None = None,
    top: float | None = None,
    sample: float | None = None,
    seed: int | None = None,
    steps: int | None = None,
    invert: bool = False,
    filters: Sequence[Spec] = (),
    compression: str | None = None,
    overwrite: bool = False,
    allow_incomplete: bool = False,
    progress: Progress = silent,
) -> Dataset:
    """Writes the episodes that meet every condition, in their order.

    `marks` and then `agent` apply first. After the conditions come `top`, `sample`, `steps`,
    `invert` and `filters`, in that order.

    Args:
        dataset: A path, a folder or glob of datasets, a `Dataset`, or a list of those.
        output: The path to write, which ends in .h5, .hdf5 or .zarr.
        marks: A file of marks from `rlrec view`, by which episodes are dropped, trimmed and given
            tasks.
        only_kept: Whether to also drop the episodes that `marks` neither keeps nor drops.
        agent: In a multi-agent dataset, the one agent whose steps to take.
        episodes: Keep only the episodes at these indices, given as a list, a slice, or text
            such as "1,4,10:20".
        min_return: Keep only episodes with at least this return.
        max_return: Keep only episodes with at most this return.
        max_cost: Keep only episodes whose costs add up to at most this.
        cost_key: The key of the info that has each step's cost. By default the one that the
            dataset was recorded with, or else "cost".
        min_length: Keep only episodes of at least this many steps.
        max_length: Keep only episodes of at most this many steps.
        source: Keep only episodes of these sources, by their index in the dataset's summary.
        ended: Keep only episodes that ended this way: "terminated", "truncated" or "unfinished".
        success: True keeps only episodes whose infos report success, and False only the others.
        where: Keep only episodes for which this function of an `Episode` is true. It can also be
            "file.py:name", or a list of functions.
        max_idle: Keep only episodes in which at most this share of the steps is idle.
        max_jerk: Keep only episodes at most this many times as jerky as the median one.
        max_saturated: Keep only episodes with at most this share of their actions at a bound.
        max_unusual: Keep only episodes whose length and return are within this many robust standard
            deviations of the median.
        drop_duplicates: Whether to drop each episode that is nearly the same as an earlier one.
        task: Keep only episodes that have one of these instructions at some step.
        split: Keep only episodes that are in one of these splits.
        top: Keep only this share of the episodes, from 0 to 1, with the highest returns.
        sample: Keep only this many random episodes, or this share of them if it is a float.
        seed: The seed of `sample`. By default 0.
        steps: Keep only the first episodes that together have at most this many steps.
        invert: Whether to write all the episodes that were not chosen instead.
        filters: Changes to what is stored, in order: names such as "resize:64", or your own
            functions or `Filter`s.
        compression: "gzip", "zstd" or "none". By default gzip in HDF5 and zstd in Zarr.
        overwrite: Whether to replace an existing output, once the new one is complete.
        allow_incomplete: Whether to accept an input that is a stopped run or lacks shards.
        progress: A function that is called with what is being counted, how many are done, and the
            total.

    Returns:
        The new dataset.
    """
    check_flags(invert=invert, overwrite=overwrite, only_kept=only_kept)
    if only_kept and marks is None:
        raise UsageError("--only-kept goes by the verdicts in a file of marks. Add --marks FILE.")
    criteria = Criteria(
        Conditions(
            success,
            min_return,
            max_return,
            max_cost,
            min_length,
            max_length,
            as_tuple(ended),
            as_tuple(where),
        ),
        QualityLimits(max_idle, max_jerk, max_saturated, max_unusual, drop_duplicates),
        episodes=span_text(episodes),
        sources=list(as_tuple(source)) or None,
        tasks=list(as_tuple(task)) or None,
        splits=list(as_tuple(split)) or None,
        top=top,
        sample=sample,
        seed=seed,
        steps=steps,
        invert=invert or None,
    )
    if cost_key is not None and max_cost is None:
        raise UsageError("--cost-key names the costs that --max-cost compares. Add that.")
    filters = as_tuple(filters)
    compression = choose_compression(place_of(output), compression)
    contents = input_contents(dataset, allow_incomplete)
    with Dataset(contents), Output(output, overwrite, [contents], checks_inputs=False) as target:
        options = criteria.as_options() | {"filters": list(map(name_of, filters)) or None}
        options |= {"agent": agent, "cost_key": cost_key, "only_kept": only_kept or None}
        options["marks"] = None if marks is None else os.path.basename(marks)
        history = history_after("select", [contents], options)
        edited, allowed = _as_marked(contents, marks, only_kept)
        if agent is not None:
            edited = as_one_agent(edited.select(allowed), agent, target.scratch, progress)
            allowed = np.ones(len(edited.view), bool)
        indices = criteria.choose(edited.with_cost_key(cost_key), allowed, progress)
        # A lost chunk matters only if a chosen episode is in it.
        (contents.view.select(indices) if agent is None else contents.view).check(progress)
        chosen = without_unused_sources(edited.select(indices))
        chosen = filtered(chosen, filters, target.scratch, progress)
        return write_derived(chosen, history, target, compression, progress)


def _as_marked(
    contents: Contents, marks: PathLike | None, only_kept: bool
) -> tuple[Contents, np.ndarray]:
    """Returns all the episodes with the marks' edits, and flags those that are not dropped."""
    if marks is None:
        return contents, np.ones(len(contents.view), bool)
    file = MarksFile(marks, contents)
    if not file.is_written:
        raise UsageError(f"There are no marks at {marks}. Check the path.")
    allowed = file.flags_of(KEEP) if only_kept else ~file.flags_of(DROP)
    if not allowed.any():
        raise RlrecError(f"No episode is selected, since the marks in {marks} keep none.")
    return file.edited(), allowed
