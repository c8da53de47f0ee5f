"""`rlrec concat`."""

from typing import Any

import click

import rlrec
from rlrec.cli.command import Result, command
from rlrec.cli.flags import Command, output_options
from rlrec.cli.summary import written


@click.command(cls=Command)
@click.argument("inputs", metavar="IN...", nargs=-1)
@output_options
@click.option(
    "--mask-missing",
    is_flag=True,
    help="Keep log_probs and values under a mask when only some inputs have them.",
)
@command(written)
def concat(**options: Any) -> Result:
    """Join datasets in the order given.

    With one input, it converts the store or the compression.
    """
    return rlrec.inspect(rlrec.concat(**options))
