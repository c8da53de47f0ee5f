"""`rlrec transform`."""

from typing import Any

import click

import rlrec
from rlrec.cli.command import command
from rlrec.cli.flags import (
    agent_option,
    collect_flags,
    incomplete_option,
    input_argument,
    output_options,
    parsed,
)
from rlrec.cli.help import Command
from rlrec.cli.summary import summary_of, written
from rlrec.commands.results import DatasetSummary

_EXAMPLES = {
    "Relabel each episode with a function of yours": (
        "rlrec transform random.h5 --map relabel.py:sparse -o sparse.h5"
    ),
    "Add a note, and keep the digest": (
        "rlrec transform random.h5 --meta license=mit -o licensed.h5"
    ),
}
_GROUPS = {
    "What to change": "--agent --map --filter --meta --workers --allow-incomplete",
    "Output": "--output --compression --overwrite",
}


@click.command(cls=Command, examples=_EXAMPLES, groups=_GROUPS)
@input_argument
@output_options
@click.option("--map", metavar="SPEC", help="file.py:name, which is called on each episode.")
@collect_flags("filters", "meta")
@click.option("--workers", metavar="N|auto", help="Call the function in N processes.")
@agent_option
@incomplete_option
@command(written)
def transform(meta: tuple[str, ...], workers: str | None, **options: Any) -> DatasetSummary:
    """Replace or add columns with a function of yours, or change the notes.

    The function returns a dict of columns, such as {"rewards": ...}, or None to drop the episode.
    """
    options |= {"meta": parsed("meta", meta), "workers": parsed("workers", workers)}
    return summary_of(rlrec.transform(**options))
