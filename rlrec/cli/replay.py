"""`rlrec replay`."""

from typing import Any

import click

import rlrec
from rlrec.base.progress import Progress
from rlrec.cli.command import command
from rlrec.cli.flags import Command, flags, output_options
from rlrec.cli.summary import summary_of, written
from rlrec.commands.results import DatasetSummary
from rlrec.options.declare import options_of
from rlrec.options.recipe import REPLAY_CHANGES
from rlrec.options.run import CollectOptions

_OF_COLLECT = {
    each.name: each
    for each in options_of(CollectOptions)
    if each.name in (*REPLAY_CHANGES, "filters", "workers", "resume")
}


@click.command(cls=Command)
@click.argument("dataset", metavar="IN")
@output_options
@flags(_OF_COLLECT.values())
@click.option("--trust-code", is_flag=True, help="Load the code that the dataset's recipe names.")
@command(written)
def replay(progress: Progress, workers: str | None, **options: Any) -> DatasetSummary:
    """Run a dataset's seeds and actions again, with other cameras or wrappers.

    It stops if an episode goes another way than it is stored.
    """
    count = workers and _OF_COLLECT["workers"].kind.parse(workers, "--workers")
    return summary_of(rlrec.replay(**options, workers=count, progress=progress))
