"""Export formats that users write, as a function of `(dataset, path)`."""

import os
from collections.abc import Callable
from importlib.metadata import entry_points
from pathlib import Path

from rlrec.base.errors import RlrecError, UsageError, describe_error, suggest
from rlrec.base.loading import load_function
from rlrec.base.types import Spec
from rlrec.base.wording import listed
from rlrec.datasets.dataset import Dataset
from rlrec.formats.exporting.job import Job
from rlrec.formats.table import ENTRY_POINTS, FORMATS

Exporter = Callable[[Dataset, Path], object]
"""A format of the user's. What it returns is ignored.

Args:
    dataset: The dataset to export, after any filters.
    path: Where to write one file or folder, which rlrec then moves into place.
"""


def find_exporter(format: Spec) -> Exporter:
    """Returns the function that `format` is, or names as `file.py:name` or an entry point."""
    if callable(format) or ":" in str(format):
        return load_function(format)
    installed = entry_points(group=ENTRY_POINTS)
    if not (values := sorted({each.value for each in installed if each.name == format})):
        known = list(dict.fromkeys([*FORMATS, *sorted(installed.names)]))
        raise UsageError(
            f"There is no format {format!r}.{suggest(str(format), known)} "
            f"The formats are: {', '.join(known)}, and file.py:name for a function of your own."
        )
    if len(values) > 1:
        raise UsageError(f"Several packages add {format}. Give one of these: {listed(values)}.")
    entry_point = installed[format]
    return load_function(f"{entry_point.module}:{entry_point.attr}")


def write_with(exporter: Exporter, job: Job) -> None:
    """Runs a user's exporter in the scratch folder, and moves its result to the job's path."""
    # The path ends in the output's own name, since the function may read that or store it.
    folder = Path(job.output.scratch, "export")
    folder.mkdir()
    path = folder / os.path.basename(job.output.place.path)
    try:
        with Dataset(job.contents) as dataset:
            exporter(dataset, path)
    except (Exception, SystemExit) as error:
        is_disk_error = isinstance(error, OSError) and not isinstance(error, FileNotFoundError)
        if is_disk_error or isinstance(error, RlrecError):
            raise
        raise RlrecError(
            f"The format {job.format} failed: {describe_error(error)}. --debug shows where."
        ) from error
    if (written := os.listdir(folder)) != [path.name]:
        raise RlrecError(
            f"The format {job.format} wrote {listed(sorted(written)) or 'nothing'}. It must write "
            f"one file or folder, at the path that it is given, which ends in {path.name}."
        )
    path.rename(job.path)
