"""`rlrec import`."""

from typing import Any

import click

import rlrec
from rlrec.base.progress import Progress
from rlrec.cli.command import command
from rlrec.cli.flags import Command, output_options
from rlrec.cli.summary import summary_of, written
from rlrec.commands.results import DatasetSummary


@click.command("import", cls=Command)
@click.argument("source", metavar="IN")
@output_options
@click.option("--env", metavar="ENV", help="The environment, for its name and its spaces.")
@click.option(
    "--episode-length",
    metavar="N",
    type=int,
    help="D4RL: truncate an episode that reaches N steps without an end flag.",
)
@click.option(
    "--split-on-timeouts",
    is_flag=True,
    help="D4RL: terminals mark a goal, as in the mazes, and end no episode.",
)
@command(written)
def import_(progress: Progress, **options: Any) -> DatasetSummary:
    """Convert a Minari dataset or a D4RL-style file.

    IN is a Minari dataset's folder or local id, or an HDF5 or npz file of flat columns.
    """
    return summary_of(rlrec.import_dataset(**options, progress=progress))
