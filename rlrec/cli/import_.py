"""`rlrec import`."""

from typing import Any

import click

import rlrec
from rlrec.base.types import Progress
from rlrec.cli.command import command
from rlrec.cli.flags import output_options
from rlrec.cli.help import Command
from rlrec.cli.summary import imported, summary_of
from rlrec.commands.results import DatasetSummary
from rlrec.formats.table import ALIGNMENTS, UNKNOWN_ENDS

_EXAMPLES = {
    "Convert a D4RL file, and name its environment": (
        "rlrec import good.hdf5 --env CartPole-v1 -o from-d4rl.h5"
    ),
    "Convert a Minari dataset": "rlrec import minari/good-v0 -o from-minari.zarr",
}
_GROUPS = {
    "Input": "--split --allow-incomplete",
    "Output": "--output --compression --overwrite",
    "What the file does not say": (
        "--env --key --alignment --episode-length --unknown-ends --split-on-timeouts --time-major"
    ),
}


@click.command("import", cls=Command, examples=_EXAMPLES, groups=_GROUPS)
@click.argument("source", metavar="IN...", nargs=-1, required=True)
@output_options
@click.option("--env", metavar="ENV", help="The environment, for its name, spaces and time limit.")
@click.option(
    "--alignment",
    type=click.Choice(ALIGNMENTS),
    help="Whether a row's observation came before or after its action.",
)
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
@click.option(
    "--time-major/--no-time-major",
    default=None,
    help="The arrays are (steps, environments, ...), or else (episodes, steps, ...).",
)
@click.option(
    "--allow-incomplete",
    is_flag=True,
    help="Take a robomimic or LeRobot dataset of which a part is missing.",
)
@click.option("--split", metavar="NAME", help="Only this split of LeRobot, RLDS or robomimic.")
@command(imported)
def import_(progress: Progress, **options: Any) -> DatasetSummary:
    """Convert what another tool wrote.

    IN is a dataset of Minari (or its local id), LeRobot, robomimic, ManiSkill, Isaac Lab, Diffusion
    Policy or RLDS; arrays in HDF5, npz, Zarr or a pickle; a table in Parquet or CSV; or a folder or
    pattern of episode files. The layout is recognised, and the output says how each array was used.
    A file that can be read in several ways is refused, with the flags for each.
    """
    return summary_of(rlrec.import_dataset(**options, progress=progress))
