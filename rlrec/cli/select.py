"""`rlrec select`."""

from typing import Any

import click

import rlrec
from rlrec.cli.command import command
from rlrec.cli.flags import (
    agent_option,
    count_or_fraction,
    flags,
    incomplete_option,
    input_argument,
    output_options,
)
from rlrec.cli.help import Command
from rlrec.cli.summary import summary_of, written
from rlrec.commands.results import DatasetSummary
from rlrec.options.declare import options_of
from rlrec.options.recipe import Conditions

_EXAMPLES = {
    "Keep the best tenth by return": "rlrec select random.h5 --top 0.1 -o best.h5",
    "Hold out a fifth": "rlrec select random.h5 --sample 0.2 -o valid.h5",
    "Take the rest": "rlrec select random.h5 --sample 0.2 --invert -o train.h5",
}
_GROUPS = {
    "Which episodes to look at": "--agent --episodes --source --task --split",
    "Which of those qualify": (
        "--success --min-return --max-return --min-length --max-length --ended --where"
    ),
    "How many of those": "--top --sample --seed --steps --invert",
    "Output": "--output --compression --overwrite --filter --allow-incomplete",
}


@click.command(cls=Command, examples=_EXAMPLES, groups=_GROUPS)
@input_argument
@output_options
@click.option("--episodes", metavar="A:B", help="From index A up to but not including B.")
@flags(options_of(Conditions))
@click.option("--source", type=int, metavar="I", multiple=True, help="From source I. Repeatable.")
@click.option(
    "--task", metavar="TEXT", multiple=True, help="With this task at some step. Repeatable."
)
@click.option("--split", metavar="NAME", multiple=True, help="In this split. Repeatable.")
@click.option("--top", type=float, metavar="FRACTION", help="Of those, the best by return.")
@click.option(
    "--sample", type=count_or_fraction, metavar="N", help="Of those, N at random, or a fraction."
)
@click.option("--seed", type=int, metavar="N", help="The sample's seed. By default 0.")
@click.option("--steps", type=int, metavar="N", help="Of those, the first that fit in N steps.")
@click.option("--invert", is_flag=True, help="Keep all the other episodes instead.")
@click.option(
    "--filter", "filters", metavar="SPEC", multiple=True, help="Change what is stored. Repeatable."
)
@agent_option
@incomplete_option
@command(written)
def select(**options: Any) -> DatasetSummary:
    """Keep some episodes, or rewrite them with filters.

    An episode must meet every condition. Episodes stay whole, and in their order.
    """
    return summary_of(rlrec.select(**options))
