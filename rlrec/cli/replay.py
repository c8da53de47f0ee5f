"""`rlrec replay`."""

from typing import Any

import click

import rlrec
from rlrec.base.types import Progress
from rlrec.cli.command import command
from rlrec.cli.flags import (
    collect_flags,
    credentials_option,
    incomplete_option,
    input_argument,
    output_options,
    parsed,
)
from rlrec.cli.help import Command
from rlrec.cli.summary import summary_of, written
from rlrec.commands.results import DatasetSummary
from rlrec.options.recipe import REPLAY_CHANGES

_EXAMPLES = {
    "Add frames to a dataset of states": (
        "rlrec replay best.h5 --pixels --pixel-size 64x64 -o frames.zarr"
    ),
    "Store what a wrapper makes of the same episodes": (
        "rlrec replay best.h5 --wrapper gymnasium.wrappers:TimeAwareObservation -o timed.h5"
    ),
}
_GROUPS = {
    "What to add": (
        "--pixels --camera --depth --pixel-size --fast-frames --sim-state --wrapper --filter"
    ),
    "Output": "--output --compression --overwrite --resume",
    "Running": "--workers --trust-code --env-arg --allow-incomplete --drop-transforms",
}


@click.command(cls=Command, examples=_EXAMPLES, groups=_GROUPS)
@input_argument
@output_options
@collect_flags(*REPLAY_CHANGES, "filters", "workers", "resume")
@click.option("--trust-code", is_flag=True, help="Load the code that the dataset's recipe names.")
@click.option(
    "--drop-transforms", is_flag=True, help="Record anew the columns that a transform changed."
)
@incomplete_option
@credentials_option
@command(written)
def replay(progress: Progress, workers: str | None, **options: Any) -> DatasetSummary:
    """Run a dataset's seeds and actions again, with other cameras or wrappers.

    It stops if an episode goes another way than it is stored.
    """
    count, options["env_args"] = parsed("workers", workers), parsed("env_args", options["env_args"])
    return summary_of(rlrec.replay(**options, workers=count, progress=progress))
