"""`rlrec import`."""

from typing import Any

import click

import rlrec
from rlrec.base.progress import Progress
from rlrec.cli.command import command
from rlrec.cli.flags import output_options
from rlrec.cli.help import Command
from rlrec.cli.summary import imported, summary_of
from rlrec.commands.results import DatasetSummary
from rlrec.formats.table import UNKNOWN_ENDS

_EXAMPLES = {
    "Convert a D4RL file, and name its environment": (
        "rlrec import good.hdf5 --env CartPole-v1 -o from-d4rl.h5"
    ),
    "Convert a Minari dataset": "rlrec import minari/good-v0 -o from-minari.zarr",
}
_GROUPS = {
    "Output": "--output --compression --overwrite",
    "What the file does not say": (
        "--env --key --episode-length --unknown-ends --split-on-timeouts --time-major --split"
    ),
}


@click.command("import", cls=Command, examples=_EXAMPLES, groups=_GROUPS)
@click.argument("source", metavar="IN")
@output_options
@click.option("--env", metavar="ENV", help="The environment, for its name and its spaces.")
@click.option(
    "--key",
    "keys",
    metavar="NAME=PATH",
    multiple=True,
    help="Say which array is which, as in observations=data/state. Repeatable.",
)
@click.option(
    "--episode-length",
    metavar="N",
    type=int,
    help="The time limit: an episode is truncated at N steps, unless it terminated.",
)
@click.option(
    "--unknown-ends",
    type=click.Choice(UNKNOWN_ENDS),
    help="How an episode ended where the file does not say, as with a bare `dones`.",
)
@click.option(
    "--split-on-timeouts",
    is_flag=True,
    help="Terminals mark a goal, as in D4RL's mazes, and end no episode.",
)
@click.option("--time-major", is_flag=True, help="The arrays are (steps, environments, ...).")
@click.option("--split", metavar="NAME", help="Only this split of RLDS, or this mask of robomimic.")
@command(imported)
def import_(progress: Progress, **options: Any) -> DatasetSummary:
    """Convert what another tool wrote.

    IN is a dataset of Minari (or its local id), LeRobot, robomimic, ManiSkill, Isaac Lab, Diffusion
    Policy or RLDS; arrays in HDF5, npz, Zarr or a pickle; or a table in Parquet or CSV. The layout
    is recognised, and the output says how each array was used.
    """
    return summary_of(rlrec.import_dataset(**options, progress=progress))
