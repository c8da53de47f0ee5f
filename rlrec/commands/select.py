"""`select`, which keeps some of a dataset's episodes."""

from collections.abc import Sequence

from rlrec.base.checks import as_tuple, check_flags
from rlrec.base.errors import UsageError, exits_as_errors
from rlrec.base.loading import name_of
from rlrec.base.types import PathLike, Progress, Spec, silent
from rlrec.datasets.criteria import Criteria, span_text
from rlrec.datasets.dataset import Dataset, Input, input_contents
from rlrec.datasets.provenance import history_after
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
    """Writes the episodes that meet every condition, whole and in their order.

    `agent` applies first. After the conditions come `top`, `sample`, `steps`, `invert` and
    `filters`, in that order.

    Args:
        dataset: A path, a folder or glob of datasets, a `Dataset`, or a list of those.
        output: The path to write, which ends in .h5, .hdf5 or .zarr.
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
    check_flags(invert=invert, overwrite=overwrite)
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
        history = history_after(
            "select", [contents], options | {"agent": agent, "cost_key": cost_key}
        )
        if agent is not None:
            whole, contents = contents, as_one_agent(contents, agent, target.scratch, progress)
            whole.view.check(progress)
        indices = criteria.choose(contents.with_cost_key(cost_key))
        chosen = without_unused_sources(contents.select(indices))
        chosen.view.check(progress)  # a lost chunk matters only if a chosen episode is in it
        chosen = filtered(chosen, filters, target.scratch, progress)
        return write_derived(chosen, history, target, compression, progress)
