"""`concat`: datasets joined end to end."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from rlrec.base.checks import check_flags
from rlrec.base.errors import UsageError, warn
from rlrec.base.progress import Progress, silent
from rlrec.base.wording import counted, listed
from rlrec.datasets.contents import Contents
from rlrec.datasets.dataset import Dataset, Input, input_contents, parts_of
from rlrec.datasets.joining import joined
from rlrec.datasets.provenance import history_after
from rlrec.datasets.repeats import likely_cause, repeated_episodes
from rlrec.datasets.shards import Shards
from rlrec.datasets.view import View
from rlrec.stores.kinds import PathLike, choose_compression, place_of
from rlrec.values.columns import LOG_PROBS, VALUES
from rlrec.writing.derive import write_derived
from rlrec.writing.head import Head, is_worth_a_head
from rlrec.writing.output import Output


def concat(
    inputs: Input | Iterable[Input],
    output: PathLike,
    *,
    mask_missing: bool = False,
    compression: str | None = None,
    overwrite: bool = False,
    progress: Progress = silent,
) -> Dataset:
    """Join `inputs` in their order. One input is converted to the store and compression asked for.

    `log_probs` and `values` are kept only if every input has them, unless `mask_missing` is set.
    """
    check_flags(mask_missing=mask_missing, overwrite=overwrite)
    given = [inputs] if isinstance(inputs, str | os.PathLike | Dataset) else list(inputs)
    if not given:
        raise UsageError("There is nothing to join. Give at least one input.")
    compression = choose_compression(place_of(output), compression)
    parts: list[Contents] = []
    for each in given:
        parts += [input_contents(Dataset(part)) for part in parts_of(each)]
        parts[-1].view.release()
        progress("inputs opened", len(parts), max(len(parts), len(given)))

    with Output(output, overwrite, parts) as target:
        contents, shards = joined(parts), Shards(parts)
        if parts[1:]:
            if not mask_missing:
                contents = replace(contents, view=_without_partial_outputs(contents.view, parts))
            _warn_of_repeats(contents.view, parts, progress)
        for problem in (*shards.missing_or_repeated(), *shards.misplaced()):
            warn(problem)
        history = history_after("concat", parts, {"mask_missing": mask_missing or None})
        first = parts[0].stored
        head = (
            Head(first, progress)
            if first and is_worth_a_head(first, target.name, compression)
            else None
        )
        return write_derived(contents, history, target, compression, progress, head)


def _without_partial_outputs(view: View, parts: Sequence[Contents]) -> View:
    schema = dict(view.schema)
    for path in (LOG_PROBS, VALUES):
        lacking = [part.place for part in parts if path not in part.view.schema]
        if lacking and path in schema:
            del schema[path]
            warn(
                f"{path} is left out, since it is missing from {listed(lacking)}. "
                "--mask-missing keeps it under a mask."
            )
    return view.with_schema(schema)


def _warn_of_repeats(view: View, parts: Sequence[Contents], progress: Progress) -> None:
    pairs = repeated_episodes(view, progress)
    if not pairs:
        return
    firsts = np.cumsum([0] + [len(part.view) for part in parts])

    def name(episode: int) -> str:
        part = int(firsts.searchsorted(episode, "right")) - 1
        return f"episode {episode - firsts[part]} of {parts[part].place}"

    later, earlier = pairs[0]
    warn(
        f"The same episodes come twice: {name(later)} has the content of {name(earlier)}. "
        f"The output keeps all, with {counted(len(pairs), 'repeat')}. "
        + likely_cause(Contents(view, parts[0].manifest), pairs[0])
    )
