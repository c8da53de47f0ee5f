"""`rlrec export`."""

from typing import Any

import click

import rlrec
from rlrec.base.progress import Progress
from rlrec.base.wording import counted, size
from rlrec.cli.command import command
from rlrec.cli.flags import Command
from rlrec.cli.text import spread, table
from rlrec.commands.results import ExportResult
from rlrec.formats.table import FORMATS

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


@click.command(cls=Command)
@click.argument("dataset", metavar="IN")
@click.option("--format", metavar="NAME", required=True, help=f"One of {', '.join(FORMATS)}.")
@click.option(
    "-o", "--output", metavar="OUT", required=True, help="A file or folder. Minari: ROOT/NAME-v0."
)
@click.option(
    "--filter", "filters", metavar="SPEC", multiple=True, help="Change what is written. Repeatable."
)
@click.option(
    "--trust-code",
    is_flag=True,
    help="Minari: import what the dataset names, to describe its environment.",
)
@click.option("--overwrite", is_flag=True, help="Replace OUT, once the new one is whole.")
@command(_exported)
def export(progress: Progress, **options: Any) -> ExportResult:
    """Write a dataset in the layout that a trainer reads."""
    return rlrec.export(**options, progress=progress)
