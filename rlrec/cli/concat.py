"""`rlrec concat`."""

from typing import Any

import click

import rlrec
from rlrec.cli.command import command
from rlrec.cli.flags import incomplete_option, output_options
from rlrec.cli.help import Command
from rlrec.cli.summary import summary_of, written
from rlrec.commands.results import DatasetSummary

_EXAMPLES = {
    "Join two datasets": "rlrec concat random.h5 good.h5 -o mixed.h5",
    "Convert HDF5 to Zarr": "rlrec concat random.h5 -o random.zarr",
}


@click.command(cls=Command, examples=_EXAMPLES)
@click.argument("inputs", metavar="IN...", nargs=-1)
@output_options
@click.option(
    "--mask-missing/--no-mask-missing",
    default=True,
    help="Keep log_probs and values that only some inputs have, under a mask. By default on.",
)
@click.option(
    "--allow-mixed", is_flag=True, help="Join inputs whose values may mean different things."
)
@incomplete_option
@command(written)
def concat(**options: Any) -> DatasetSummary:
    """Join datasets in the order given.

    With one input, it converts the store or the compression.
    """
    return summary_of(rlrec.concat(**options))
