"""`rlrec export`."""

from typing import Any

import click

import rlrec
from rlrec.base.types import Progress
from rlrec.base.wording import counted, size
from rlrec.cli.command import command
from rlrec.cli.flags import (
    agent_option,
    credentials_option,
    incomplete_option,
    input_argument,
    parsed,
)
from rlrec.cli.help import Command
from rlrec.cli.text import spread, table
from rlrec.commands.results import ExportResult
from rlrec.formats.table import FORMATS

_EXAMPLES = {
    "Write D4RL's flat arrays": "rlrec export good.h5 --format d4rl -o good.hdf5",
    "Write a Minari dataset": "rlrec export good.h5 --format minari -o minari/good-v0",
    "Write robomimic's demos, with an instruction": (
        'rlrec export good.h5 --format robomimic --task "balance the pole" -o demos.hdf5'
    ),
}
_GROUPS = {
    "Output": (
        "--format --output --agent --filter --raw-actions --overwrite --allow-incomplete "
        "--allow-missing-finals"
    ),
    "Robot-learning formats": "--fps --task --key --lossless --validation --trust-code --env-arg",
}
_MOST_LISTED = 8


def _exported(result: ExportResult) -> str:
    counts = f"{counted(result['episodes'], 'episode')}, {counted(result['steps'], 'step')}"
    rows = [("format", result["format"]), ("returns", spread(result["returns"]))]
    if left_out := result["left_out"]:
        more = len(left_out[_MOST_LISTED:])
        ending = f" and {more:,} more, which --json lists" if more else ""
        rows.append(("left out", ", ".join(left_out[:_MOST_LISTED]) + ending))
    rows += [("note", note) for note in result["notes"]]
    return f"{result['path']}: {counts}, {size(result['bytes'])}\n{table(rows)}"


@click.command(cls=Command, examples=_EXAMPLES, groups=_GROUPS)
@input_argument
@click.option(
    "--format",
    metavar="NAME",
    required=True,
    help=f"One of {', '.join(FORMATS)}. Or file.py:name, a function of (dataset, path).",
)
@click.option(
    "-o", "--output", metavar="OUT", required=True, help="A file or folder. Minari: ROOT/NAME-v0."
)
@agent_option
@click.option(
    "--filter", "filters", metavar="SPEC", multiple=True, help="Change what is written. Repeatable."
)
@click.option(
    "--raw-actions", is_flag=True, help="Do not scale actions for a trainer that assumes -1 to 1."
)
@click.option(
    "--fps", type=float, metavar="N", help="Steps in a second, in place of the dataset's."
)
@click.option("--task", metavar="TEXT", help="The instruction, in place of the dataset's.")
@click.option(
    "--key",
    "keys",
    metavar="NAME=PATH",
    multiple=True,
    help="Name a state or a camera, as in observation.images.top=pixels/corner. Repeatable.",
)
@click.option("--lossless", is_flag=True, help="LeRobot: images in place of video. RLDS: float64.")
@click.option(
    "--validation", type=float, metavar="SHARE", help="Draw a validation split of this share."
)
@click.option(
    "--trust-code", is_flag=True, help="Import what the dataset names, to ask its environment."
)
@click.option("--overwrite", is_flag=True, help="Replace OUT, once the new one is whole.")
@incomplete_option
@click.option(
    "--allow-missing-finals",
    is_flag=True,
    help="If a final observation is missing, drop that step, or write zeros for it.",
)
@credentials_option
@command(_exported)
def export(progress: Progress, **options: Any) -> ExportResult:
    """Write a dataset in the layout that a trainer reads."""
    options["env_args"] = parsed("env_args", options["env_args"])
    return rlrec.export(**options, progress=progress)
