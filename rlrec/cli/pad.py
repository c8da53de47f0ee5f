"""`rlrec pad`."""

from typing import Any

import click

import rlrec
from rlrec.cli.command import command
from rlrec.cli.flags import incomplete_option, input_argument
from rlrec.cli.help import Command
from rlrec.cli.summary import padded
from rlrec.commands.results import BatchSummary

_EXAMPLES = {
    "Pad every episode to the longest": "rlrec pad random.h5 -o batch.npz",
    "Split them into rows of 20 steps, with discounted returns": (
        "rlrec pad random.h5 --length 20 --overlong split --discount 0.99 -o rows.h5"
    ),
}
_GROUPS = {
    "Rows": "--length --overlong",
    "Returns and advantages": (
        "--discount --gae --value-from --values-fit --vecnormalize --trust-checkpoint"
    ),
    "Output": "--output --compression --overwrite --allow-incomplete",
}


@click.command(cls=Command, examples=_EXAMPLES, groups=_GROUPS)
@input_argument
@click.option("-o", "--output", metavar="OUT", required=True, help="Ends in .h5, .zarr or .npz.")
@click.option("--length", type=int, metavar="P", help="Steps in a row. By default the longest.")
@click.option(
    "--overlong",
    type=click.Choice(["error", "cut", "split"]),
    default="error",
    help="What to do with a longer episode. By default error.",
)
@click.option(
    "--discount",
    type=float,
    default=1.0,
    metavar="G",
    help="By default 1. With --gae, give the policy's own.",
)
@click.option("--value-from", metavar="SPEC", help="Take the baselines from this checkpoint.")
@click.option(
    "--gae",
    type=float,
    metavar="LAMBDA",
    help="Add GAE advantages, as in --gae 0.95. Give the policy's own --discount.",
)
@click.option(
    "--values-fit",
    is_flag=True,
    help="The values fit the stored observations and rewards, whatever has changed those.",
)
@click.option("--vecnormalize", metavar="FILE", help="The checkpoint's observation statistics.")
@click.option("--trust-checkpoint", is_flag=True, help="Allow the checkpoint to run code.")
@click.option(
    "--compression",
    type=click.Choice(["gzip", "zstd", "none"]),
    help="By default zstd in Zarr, and otherwise gzip.",
)
@click.option("--overwrite", is_flag=True, help="Replace OUT, once the new one is whole.")
@incomplete_option
@command(padded)
def pad(**options: Any) -> BatchSummary:
    """Write a padded batch, with a row for each episode."""
    return rlrec.pad(**options)
