"""The commands that serve other tools and trainers: `export`, `import` and `cache`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

import rlrec
from rlrec.base.types import JsonObject, Progress
from rlrec.base.wording import counted, size
from rlrec.cli import flags
from rlrec.cli.command import Command, printed_as
from rlrec.cli.summary import summary_of, written_text
from rlrec.cli.text import MAX_ROWS, spread, table
from rlrec.formats.table import ALIGNMENTS, FORMATS, UNKNOWN_ENDS

if TYPE_CHECKING:
    from rlrec.commands.results import DatasetSummary, ExportResult

_MAX_LISTED_COLUMNS = 8
_MAX_LISTED_ARRAYS = 2 * MAX_ROWS


def _export_text(result: ExportResult) -> str:
    """Formats the result of `export` for a terminal."""
    counts = f"{counted(result['episodes'], 'episode')}, {counted(result['steps'], 'step')}"
    rows = [("format", result["format"]), ("returns", spread(result["returns"]))]
    if left_out := result["left_out"]:
        more = len(left_out) - _MAX_LISTED_COLUMNS
        ending = f" and {more:,} more, which --json lists" if more > 0 else ""
        rows.append(("left out", ", ".join(left_out[:_MAX_LISTED_COLUMNS]) + ending))
    rows += [("note", note) for note in result["notes"]]
    return f"{result['path']}: {counts}, {size(result['bytes'])}\n{table(rows)}"


@click.command(
    cls=Command,
    examples={
        "Write D4RL's flat arrays": "rlrec export good.h5 --format d4rl -o good.hdf5",
        "Write a Minari dataset": "rlrec export good.h5 --format minari -o minari/good-v0",
        "Write robomimic's demos, with an instruction": (
            'rlrec export good.h5 --format robomimic --task "balance the pole" -o demos.hdf5'
        ),
    },
    groups={
        "Output": (
            "--format --output --expert-labels --agent --filter --raw-actions --cost-key "
            "--overwrite --allow-incomplete --allow-missing-finals"
        ),
        "Robot-learning formats": "--fps --task --key --lossless --validation",
        "Rebuilding the environment": "--trust-code --env-arg",
    },
)
@flags.inputs
@click.option(
    "--format",
    metavar="NAME",
    required=True,
    help=f"One of {', '.join(FORMATS)}. Or your own function of (dataset, path), as file.py:name.",
)
@click.option(
    "-o",
    "--output",
    metavar="OUT",
    required=True,
    help="The file or folder to write. For Minari, name it like ROOT/NAME-v0.",
)
@flags.agent
@flags.expert_labels
@flags.of_collect("filters")
@click.option(
    "--raw-actions",
    is_flag=True,
    help="Export the actions unscaled, even if the trainer assumes that they run from -1 to 1.",
)
@flags.cost_key
@click.option(
    "--fps", type=float, metavar="N", help="Use this frame rate in place of the dataset's."
)
@click.option("--task", metavar="TEXT", help="Use this instruction in place of the dataset's.")
@click.option(
    "--key",
    "keys",
    metavar="NAME=PATH",
    multiple=True,
    help="Export the column PATH as NAME, as in observation.images.top=pixels/corner. Repeatable.",
)
@click.option(
    "--lossless",
    is_flag=True,
    help="For LeRobot, write PNG images in place of video. For RLDS, keep float64.",
)
@click.option(
    "--validation",
    type=float,
    metavar="SHARE",
    help="Hold out this share of the episodes as a validation split.",
)
@flags.trust_code
@flags.of_collect("overwrite")
@flags.allow_incomplete
@click.option(
    "--allow-missing-finals",
    is_flag=True,
    help="If an episode lacks the observation after its last step, drop that step or write zeros.",
)
@flags.credentials
@printed_as(_export_text)
def export(**options: Any) -> ExportResult:
    """Write a dataset in the format that a trainer reads."""
    return rlrec.export(**flags.parse(options, "env_args"))


def _import_text(summary: DatasetSummary) -> str:
    """Formats the result of `import` for a terminal, with how each array was used."""
    (source,) = summary["history"][-1]["inputs"]
    rows = list(source["arrays"].items())
    if (more := len(rows) - _MAX_LISTED_ARRAYS) > 0:
        rows[_MAX_LISTED_ARRAYS:] = [(f"{more:,} more", "which --json lists")]
    uses = table([("array", "used as"), *rows])
    return f"{source['path']}: {source['layout']}\n{uses}\n\n{written_text(summary)}"


@click.command(
    "import",
    cls=Command,
    examples={
        "Convert a D4RL file, and name its environment": (
            "rlrec import good.hdf5 --env CartPole-v1 -o from-d4rl.h5"
        ),
        "Convert a Minari dataset": "rlrec import minari/good-v0 -o from-minari.zarr",
    },
    groups={
        "Input": "--split --allow-incomplete",
        "Output": "--output --compression --overwrite",
        "What the file does not say": (
            "--env --key --alignment --episode-length --unknown-ends --split-on-timeouts "
            "--time-major"
        ),
    },
)
@click.argument("source", metavar="IN...", nargs=-1, required=True)
@flags.output
@click.option(
    "--env",
    metavar="ENV",
    help="Take the name, the spaces and the time limit from this environment.",
)
@click.option(
    "--alignment",
    type=click.Choice(ALIGNMENTS),
    help="Whether a row's observation came before or after that row's action.",
)
@click.option(
    "--key",
    "keys",
    metavar="NAME=PATH",
    multiple=True,
    help="Read the array PATH as NAME, as in observations=data/state. Repeatable.",
)
@click.option(
    "--episode-length",
    metavar="N",
    type=int,
    help="The time limit. An episode that has not terminated is truncated after N steps.",
)
@click.option(
    "--unknown-ends",
    type=click.Choice(UNKNOWN_ENDS),
    help="How to mark the end of an episode if the file does not say how it ended.",
)
@click.option(
    "--split-on-timeouts",
    is_flag=True,
    help="End episodes only at timeouts, if terminals only mark a goal, as in D4RL's mazes.",
)
@click.option(
    "--time-major/--no-time-major",
    default=None,
    help="Whether the arrays have the shape (steps, environments, ...) or (episodes, steps, ...).",
)
@click.option(
    "--allow-incomplete",
    is_flag=True,
    help="Import a robomimic or LeRobot dataset even if a part of it is missing.",
)
@click.option(
    "--split",
    metavar="NAME",
    help="Import only this split of a LeRobot, RLDS or robomimic dataset.",
)
@printed_as(_import_text)
def import_(**options: Any) -> DatasetSummary:
    """Convert another tool's data into a dataset.

    IN is a dataset of Minari (or its local id), LeRobot, robomimic, ManiSkill, Isaac Lab, Diffusion
    Policy or RLDS; arrays in HDF5, npz, Zarr or a pickle; a table in Parquet or CSV; or a folder or
    pattern of episode files. The command prints how it used each array. If a file can be read in
    several ways, it stops and prints the flags for each.
    """
    return summary_of(rlrec.import_dataset(**options))


def _cache_text(cache: JsonObject) -> str:
    """Formats the result of `cache` for a terminal."""
    if not cache["datasets"]:
        return f"{cache['path']} is empty."
    rows = [
        (size(each["bytes"]), counted(each["files"], "file"), each["dataset"] or "unknown")
        for each in cache["datasets"]
    ]
    verb = "Deleted" if cache["cleared"] else "There are"
    return f"{verb} {size(cache['bytes'])} in {cache['path']}:\n{table(rows, (0,))}"


@click.command(
    cls=Command,
    examples={"List the cached copies": "rlrec cache", "Free the disk": "rlrec cache --clear"},
)
@click.argument("folder", required=False)
@click.option("--clear", is_flag=True, help="Delete the copies. They are made again when needed.")
@printed_as(_cache_text)
def cache(folder: str | None, clear: bool, progress: Progress) -> JsonObject:
    """List or delete the cached copies of datasets.

    A sampler with serve="mmap" keeps an uncompressed copy of its dataset in FOLDER.
    That is by default $RLREC_CACHE, or else ~/.cache/rlrec.
    """
    summary = rlrec.clear_cache(folder) if clear else rlrec.list_cache(folder)
    return {**summary, "cleared": clear}
