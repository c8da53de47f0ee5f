"""`rlrec pad`."""

from typing import Any

import click

import rlrec
from rlrec.cli.command import command
from rlrec.cli.flags import Command
from rlrec.cli.summary import padded
from rlrec.commands.results import BatchSummary


@click.command(cls=Command)
@click.argument("dataset", metavar="IN")
@click.option("-o", "--output", metavar="OUT", required=True, help="Ends in .h5, .zarr or .npz.")
@click.option("--length", type=int, metavar="P", help="Steps in a row. By default the longest.")
@click.option(
    "--overlong",
    type=click.Choice(["error", "cut", "split"]),
    default="error",
    help="What to do with a longer episode. By default error.",
)
@click.option("--discount", type=float, default=1.0, metavar="G", help="By default 1.")
@click.option("--value-from", metavar="SPEC", help="Take the baselines from this checkpoint.")
@click.option(
    "--gae",
    type=float,
    metavar="LAMBDA",
    help="Add GAE advantages, as in --gae 0.95. After a truncation, only --value-from is exact.",
)
@click.option("--vecnormalize", metavar="FILE", help="The checkpoint's observation statistics.")
@click.option("--trust-checkpoint", is_flag=True, help="Allow the checkpoint to run code.")
@click.option(
    "--compression",
    type=click.Choice(["gzip", "zstd", "none"]),
    help="By default zstd in Zarr, and otherwise gzip.",
)
@click.option("--overwrite", is_flag=True, help="Replace OUT, once the new one is whole.")
@command(padded)
def pad(**options: Any) -> BatchSummary:
    """Write a padded batch, with a row for each episode."""
    return rlrec.pad(**options)
