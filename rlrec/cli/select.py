"""`rlrec select`."""

from typing import Any

import click

import rlrec
from rlrec.cli.command import command
from rlrec.cli.flags import Command, flags, output_options
from rlrec.cli.summary import summary_of, written
from rlrec.commands.results import DatasetSummary
from rlrec.options.conditions import Conditions
from rlrec.options.declare import options_of


@click.command(cls=Command)
@click.argument("dataset", metavar="IN")
@output_options
@click.option("--episodes", metavar="A:B", help="From index A up to but not including B.")
@flags(options_of(Conditions))
@click.option("--source", type=int, metavar="I", multiple=True, help="From source I. Repeatable.")
@click.option("--task", metavar="TEXT", multiple=True, help="With this task. Repeatable.")
@click.option("--top", type=float, metavar="FRACTION", help="Of those, the best by return.")
@click.option("--sample", type=int, metavar="N", help="Of those, N at random.")
@click.option("--seed", type=int, metavar="N", help="The sample's seed. By default 0.")
@click.option("--steps", type=int, metavar="N", help="Of those, the first that fit in N steps.")
@click.option("--invert", is_flag=True, help="Keep all the other episodes instead.")
@click.option(
    "--filter", "filters", metavar="SPEC", multiple=True, help="Change what is stored. Repeatable."
)
@command(written)
def select(**options: Any) -> DatasetSummary:
    """Keep some episodes, or rewrite them with filters.

    An episode must meet every condition. Episodes stay whole, and in their order.
    """
    return summary_of(rlrec.select(**options))
