"""The function `pad`, and the manifest of a padded batch."""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from rlrec.base.checks import check_flags, one_of, real_number, whole_number
from rlrec.base.errors import UsageError
from rlrec.base.types import JsonObject, PathLike, Progress, silent
from rlrec.commands.inspect.summary import statistics
from rlrec.commands.pad.arrays import OVERLONG, Array, Rows, arrays_of
from rlrec.commands.pad.critic import Conversion, Critic, conversion_of_recorded_values
from rlrec.commands.pad.files import batch_compression, describe_batch, write_batch
from rlrec.commands.pad.targets import targets
from rlrec.commands.results import BatchSummary
from rlrec.datasets.contents import Contents
from rlrec.datasets.dataset import Dataset, Input, input_contents
from rlrec.datasets.manifest import FORMAT_VERSION
from rlrec.datasets.narrowing import narrowest_dtypes
from rlrec.datasets.outcomes import episodes_in_statistics
from rlrec.datasets.privacy import published, published_summary
from rlrec.datasets.provenance import history_after
from rlrec.stores.kinds import place_of
from rlrec.values.columns import RETURNS, UNFINISHED
from rlrec.writing.output import Output

MAX_LENGTH = 100_000_000


def pad(
    dataset: Input,
    output: PathLike,
    *,
    length: int | None = None,
    discount: float = 1.0,
    overlong: str = "error",
    value_from: PathLike | None = None,
    gae: float | None = None,
    values_fit: bool = False,
    vecnormalize: PathLike | None = None,
    trust_checkpoint: bool = False,
    compression: str | None = None,
    overwrite: bool = False,
    allow_incomplete: bool = False,
    progress: Progress = silent,
) -> BatchSummary:
    """Writes the episodes as zero-padded arrays of shape (rows, length, ...), with their returns.

    Args:
        dataset: A path, a folder or glob of datasets, a `Dataset`, or a list of those.
        output: The path to write, which ends in .h5, .zarr or .npz.
        length: The number of steps in a row. By default that of the longest episode.
        discount: The discount of the returns and advantages.
        overlong: What to do with an episode that is longer than a row: "error", "cut" or "split".
        value_from: A checkpoint whose state values become the baselines, in place of the recorded
            `values`.
        gae: The lambda with which to add GAE advantages. By default there are none.
        values_fit: Whether to use the values as they are, even if a filter or a transform has
            changed the observations or rewards.
        vecnormalize: The file of VecNormalize statistics for `value_from`.
        trust_checkpoint: Whether a checkpoint may run code when it loads.
        compression: "gzip", "zstd" or "none". By default zstd in Zarr, and otherwise gzip.
        overwrite: Whether to replace an existing output, once the new one is complete.
        allow_incomplete: Whether to accept an input that is a stopped run or lacks shards.
        progress: A function that is called with what is being counted, how many are done, and the
            total.

    Returns:
        The summary that `inspect` gives of the output, which is not a dataset.
    """
    check_flags(values_fit=values_fit, trust_checkpoint=trust_checkpoint, overwrite=overwrite)
    if length is not None:
        length = whole_number(length, "--length", 1, MAX_LENGTH)
    discount = real_number(discount, "--discount", 0, 1)
    gae = None if gae is None else real_number(gae, "--gae", 0, 1)
    one_of(overlong, "--overlong", OVERLONG)
    if value_from is None and (vecnormalize is not None or trust_checkpoint):
        raise UsageError("--vecnormalize and --trust-checkpoint are for --value-from. Add it.")
    compression = batch_compression(place_of(output), compression)
    contents = input_contents(dataset, allow_incomplete)

    with Dataset(contents), Output(output, overwrite, [contents]) as target:
        rows = Rows.of(contents.view.lengths, length, overlong)
        critic = None
        if value_from is not None:
            critic = Critic(contents, value_from, trust_checkpoint, vecnormalize, values_fit)
        view, text_sizes = narrowest_dtypes(
            published(contents).view, contents.observation_space, contents.action_space
        )
        recorded = [
            Conversion() if values_fit else conversion_of_recorded_values(s)
            for s in contents.manifest.sources
        ]
        derived = targets(view, discount, gae, critic, recorded, target.scratch, progress)
        longest_texts = {path: longest for path, (longest, _) in text_sizes.items()}
        arrays = arrays_of(view, rows, longest_texts, derived)
        options = {
            "length": rows.length,
            "discount": discount,
            "overlong": overlong,
            "value_from": value_from,
            "gae": gae,
            "values_fit": values_fit,
        }
        manifest = json.dumps(
            published_summary(_manifest(contents, rows, arrays, options)), allow_nan=False
        )
        write_batch(target, _reporting(arrays, progress), compression, manifest)
        target.publish(progress)
    return describe_batch(target.name)


def _manifest(
    contents: Contents, rows: Rows, arrays: Sequence[Array], options: JsonObject
) -> JsonObject:
    """Returns the description that is stored inside a padded batch."""
    view, manifest = contents.view, contents.manifest
    counted = episodes_in_statistics(view.column(UNFINISHED).values)
    history = history_after("pad", [contents], options)
    steps = int(rows.valids.sum(dtype=np.int64))
    return {
        "format_version": FORMAT_VERSION,
        "rows": len(rows),
        "episodes": len(view),
        "steps": steps,
        "cut_steps": view.steps - steps,
        "digest": contents.digest,
        **dict.fromkeys(options),
        **history[-1]["options"],
        "returns": statistics(view.column(RETURNS).values[counted]),
        "lengths": statistics(view.lengths[counted]),
        "columns": {
            array.name: {"shape": list(array.shape), "dtype": array.type.dtype} for array in arrays
        },
        "spaces": manifest.spaces,
        "sources": manifest.sources,
        "meta": manifest.meta,
        "history": history,
    }


def _reporting(arrays: Sequence[Array], progress: Progress) -> Iterator[Array]:
    """Yields copies of the arrays that report progress whenever a tile is read."""
    total, done = sum(math.prod(array.shape) for array in arrays), 0
    for array in arrays:

        def read(*where: slice, array: Array = array) -> np.ndarray:
            nonlocal done
            tile = array.read(*where)
            done += tile.size
            progress("values written", done, total)
            return tile

        yield replace(array, read=read)
