"""`rlrec inspect`."""

from typing import Any

import click

import rlrec
from rlrec.base.progress import Progress
from rlrec.cli.command import Result, command
from rlrec.cli.summary import in_full, one_episode


def _render(summary: Result) -> str:
    return one_episode(summary["episode"]) if "episode" in summary else in_full(summary)


@click.command()
@click.argument("dataset", metavar="IN")
@click.option("--episode", type=int, metavar="I", help="Show one episode, counted from 0.")
@command(_render)
def inspect(dataset: str, progress: Progress, **options: Any) -> Result:
    """Show what a dataset holds."""
    return rlrec.inspect(dataset, **options)
