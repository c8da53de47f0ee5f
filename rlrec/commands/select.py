"""`select`: some of a dataset's episodes, filtered on the way if asked."""

from collections.abc import Sequence
from typing import Any

from rlrec.base.checks import as_tuple, check_flags
from rlrec.base.errors import exits_as_errors
from rlrec.base.loading import name_of
from rlrec.base.types import PathLike, Progress, silent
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
    episodes: str | slice | range | None = None,
    min_return: float | None = None,
    max_return: float | None = None,
    min_length: int | None = None,
    max_length: int | None = None,
    source: int | Sequence[int] | None = None,
    ended: str | Sequence[str] | None = None,
    success: bool | None = None,
    where: Any = None,
    task: str | Sequence[str] | None = None,
    split: str | Sequence[str] | None = None,
    top: float | None = None,
    sample: float | None = None,
    seed: int | None = None,
    steps: int | None = None,
    invert: bool = False,
    filters: Sequence[Any] = (),
    compression: str | None = None,
    overwrite: bool = False,
    allow_incomplete: bool = False,
    progress: Progress = silent,
) -> Dataset:
    """Write the episodes that meet every condition, in their order.

    `top`, `sample` and `steps` then narrow those down, in this order, and `invert` gives all the
    others instead. `filters` come last, so the conditions see the values as they are stored.
    `agent` comes first: the episodes are then those of that one of several agents.
    """
    check_flags(invert=invert, overwrite=overwrite)
    criteria = Criteria(
        Conditions(success, min_return, max_return, min_length, max_length, as_tuple(ended), where),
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
    filters = as_tuple(filters)
    compression = choose_compression(place_of(output), compression)
    contents = input_contents(dataset, allow_incomplete)
    with Dataset(contents), Output(output, overwrite, [contents], checks_inputs=False) as target:
        options = criteria.as_options() | {"filters": list(map(name_of, filters)) or None}
        history = history_after("select", [contents], options | {"agent": agent})
        if agent is not None:
            whole, contents = contents, as_one_agent(contents, agent, target.scratch, progress)
            whole.view.check(progress)
        chosen = without_unused_sources(contents.select(criteria.choose(contents)))
        chosen.view.check(progress)  # a lost chunk counts only if one of these episodes is in it
        chosen = filtered(chosen, filters, target.scratch, progress)
        return write_derived(chosen, history, target, compression, progress)
