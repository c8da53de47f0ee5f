"""`concat`, which joins datasets end to end."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from rlrec.base.checks import check_flags
from rlrec.base.errors import UsageError, warn
from rlrec.base.types import PathLike, Progress, silent
from rlrec.base.wording import counted
from rlrec.datasets.contents import Contents
from rlrec.datasets.dataset import Dataset, Input, contents_in_order, input_contents
from rlrec.datasets.provenance import history_after
from rlrec.datasets.repeats import likely_cause, repeated_episodes
from rlrec.datasets.view import View
from rlrec.stores.kinds import choose_compression, place_of
from rlrec.values.columns import FINAL_VALUES, LOG_PROBS, VALUES
from rlrec.writing.derive import write_derived
from rlrec.writing.head import Head, is_worth_a_head
from rlrec.writing.output import Output


def concat(
    inputs: Input | Iterable[Input],
    output: PathLike,
    *,
    mask_missing: bool = True,
    allow_mixed: bool = False,
    compression: str | None = None,
    overwrite: bool = False,
    allow_incomplete: bool = False,
    progress: Progress = silent,
) -> Dataset:
    """Joins datasets in the order given, or converts one to another store or compression.

    Args:
        inputs: The datasets, as paths, folders, globs or `Dataset`s.
        output: The path to write, which ends in .h5, .hdf5 or .zarr.
        mask_missing: Whether to keep `log_probs` and `values` if only some inputs have them, with
            the other rows marked as absent. Other columns are always kept that way.
        allow_mixed: Whether to join inputs whose values are in different units, or shards whose
            environments or policies differ.
        compression: "gzip", "zstd" or "none". By default gzip in HDF5 and zstd in Zarr.
        overwrite: Whether to replace an existing output, once the new one is complete.
        allow_incomplete: Whether to accept an input that is a stopped run or lacks shards.
        progress: A function that is called with what is being counted, how many are done, and the
            total.

    Returns:
        The new dataset.
    """
    check_flags(mask_missing=mask_missing, allow_mixed=allow_mixed, overwrite=overwrite)
    given = [inputs] if isinstance(inputs, str | os.PathLike | Dataset) else list(inputs)
    if not given:
        raise UsageError("There is nothing to join. Give at least one input.")
    compression = choose_compression(place_of(output), compression)
    whole = contents_in_order(given, allow_mixed, progress)
    contents, parts = input_contents(Dataset(whole), allow_incomplete), whole.parts or [whole]
    with Output(output, overwrite, [whole]) as target:
        if len(parts) > 1:
            if not mask_missing:
                contents = replace(contents, view=_without_partial_outputs(contents.view, parts))
            _warn_of_repeats(contents.view, parts, progress)
        flags = {"no_mask_missing": not mask_missing, "allow_mixed": allow_mixed}
        history = history_after("concat", [whole], {name: True for name in flags if flags[name]})
        first, head = parts[0].stored, None
        if first and is_worth_a_head(first, target.name, compression):
            head = Head(first, progress)
        return write_derived(contents, history, target, compression, progress, head)


def _without_partial_outputs(view: View, parts: Sequence[Contents]) -> View:
    """Returns the view without `log_probs` or `values`, unless every input has that column."""
    schema = dict(view.schema)
    for path in (LOG_PROBS, VALUES):
        if not all(path in part.view.schema for part in parts):
            schema.pop(path, None)
    if VALUES not in schema:
        schema.pop(FINAL_VALUES, None)
    return view.with_schema(schema)


def _warn_of_repeats(view: View, parts: Sequence[Contents], progress: Progress) -> None:
    """Warns if the joined view holds the same episode twice, and says which inputs it is in."""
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
