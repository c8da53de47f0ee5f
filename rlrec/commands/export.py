"""`export`: write a dataset in the layout that a trainer reads."""

import importlib
from collections.abc import Sequence
from typing import Any

from rlrec.base.checks import as_tuple, check_flags
from rlrec.base.errors import RlrecError, UsageError, suggest, warn
from rlrec.base.progress import Progress, silent
from rlrec.commands.inspect.summary import summarise
from rlrec.commands.results import ColumnSummary, ExportResult
from rlrec.datasets.dataset import Input, input_contents
from rlrec.formats.exporting.job import Job
from rlrec.formats.table import FORMATS
from rlrec.stores.kinds import STORES, PathLike, place_of
from rlrec.stores.place import LocalPlace
from rlrec.values.columns import REWARDS
from rlrec.writing.derive import filtered
from rlrec.writing.output import Output


def export(
    dataset: Input,
    output: PathLike,
    *,
    format: str,
    filters: Sequence[Any] = (),
    overwrite: bool = False,
    trust_code: bool = False,
    progress: Progress = silent,
) -> ExportResult:
    """Write `dataset` to `output` in `format`, and return what `rlrec export --json` prints.

    `trust_code` lets a Minari export import what the dataset names, to describe its environment.
    """
    check_flags(trust_code=trust_code, overwrite=overwrite)
    _check_names(format, output)
    writer = importlib.import_module(f"rlrec.formats.{FORMATS[format].exporter}")
    given = input_contents(dataset)
    if given.agents:
        raise RlrecError(
            f"{given.place} has several agents, and the {format} format has a place for one. Read "
            "it with rlrec.open, or with plain h5py or zarr."
        )
    with Output(output, overwrite, [given.place]) as target:
        try:
            contents = filtered(given, as_tuple(filters), target.scratch, progress)
            job = Job(format, contents, target, trust_code, progress)
            if job.view.schema[REWARDS].masked:
                warn(f"Rewards are missing from {given.place}. NaN stands for them in the export.")
            writer.write(job)
            summary = _summary(job)  # now, since filtered rows go with the scratch folder
        finally:
            given.view.release()
        target.publish()
    return summary | {"bytes": target.place.size()}


def _check_names(format: str, output: PathLike) -> None:
    if format not in FORMATS:
        raise UsageError(
            f"There is no format {format!r}.{suggest(str(format), FORMATS)} "
            f"The formats are: {', '.join(FORMATS)}."
        )
    if "://" in str(output) or not isinstance(place := place_of(output), LocalPlace):
        raise UsageError(f"An export is written to a local path, not {output}. Upload it after.")
    own = FORMATS[format].suffixes
    known = {*STORES, *(suffix for each in FORMATS.values() for suffix in each.suffixes)}
    if place.suffix in known and place.suffix not in own:
        advice = f"End the name in {own[0]}." if own else "It is a folder: drop the ending."
        raise UsageError(f"The {format} format is not a {place.suffix} file. {advice}")


def _summary(job: Job) -> ExportResult:
    summary = summarise(job.contents)
    columns = {
        path: ColumnSummary(shape=column["shape"], dtype=column["dtype"])
        for path, column in summary["columns"].items()
        if path.removeprefix("masks/") not in job.left_out
    }
    return {
        "path": str(job.output.name),
        "format": job.format,
        "episodes": summary["episodes"],
        "steps": summary["steps"],
        "returns": summary["returns"],
        "lengths": summary["lengths"],
        "non_finite_returns": summary["non_finite_returns"],
        "digest": summary["digest"] or job.contents.digest,
        "columns": columns,
        "left_out": job.left_out,
        "notes": job.notes,
        "bytes": 0,  # until it is published
    }
