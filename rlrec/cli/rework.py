"""The commands that make a dataset from others: `concat`, `select`, `transform` and `pad`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

import rlrec
from rlrec.cli import flags
from rlrec.cli.command import Command, printed_as
from rlrec.cli.summary import batch_text, summary_of, written_text
from rlrec.options.declare import options_of
from rlrec.options.quality import QualityLimits
from rlrec.options.recipe import Conditions

if TYPE_CHECKING:
    from rlrec.commands.results import BatchSummary, DatasetSummary


@click.command(
    cls=Command,
    examples={
        "Join two datasets": "rlrec concat random.h5 good.h5 -o mixed.h5",
        "Convert HDF5 to Zarr": "rlrec concat random.h5 -o random.zarr",
    },
)
@click.argument("inputs", metavar="IN...", nargs=-1)
@flags.output
@click.option(
    "--mask-missing/--no-mask-missing",
    default=True,
    help="If only some inputs have log_probs or values, keep them and mark the other rows as "
    "absent (the default), or drop them.",
)
@click.option(
    "--allow-mixed",
    is_flag=True,
    help="Join inputs whose values are in different units, or shards of different policies.",
)
@flags.allow_incomplete
@printed_as(written_text)
def concat(**options: Any) -> DatasetSummary:
    """Join datasets in the order given.

    With one input, this converts between HDF5 and Zarr, or changes the compression.
    """
    return summary_of(rlrec.concat(**options))


@click.command(
    cls=Command,
    examples={
        "Keep the best tenth by return": "rlrec select random.h5 --top 0.1 -o best.h5",
        "Hold out a fifth": "rlrec select random.h5 --sample 0.2 -o valid.h5",
        "Take the other four fifths": "rlrec select random.h5 --sample 0.2 --invert -o train.h5",
    },
    groups={
        "Which episodes to look at": (
            "--marks --only-kept --agent --episodes --source --task --split"
        ),
        "Which of those qualify": (
            "--success --min-return --max-return --max-cost --cost-key --min-length --max-length "
            "--ended --where"
        ),
        "Which of those are good enough": (
            "--max-idle --max-jerk --max-saturated --max-unusual --drop-duplicates"
        ),
        "How many of those": "--top --sample --seed --steps --invert",
        "Output": "--output --compression --overwrite --filter --allow-incomplete",
    },
)
@flags.inputs
@flags.output
@click.option(
    "--episodes",
    metavar="A:B",
    help="Keep episodes from index A up to but not including B, or a list such as 1,4,7.",
)
@click.option(
    "--marks", metavar="FILE", help="Drop, trim and label episodes as marked in `rlrec view`."
)
@click.option(
    "--only-kept", is_flag=True, help="With --marks, drop the episodes without a verdict too."
)
@flags.declared(options_of(Conditions))
@flags.declared(options_of(QualityLimits))
@flags.cost_key
@click.option(
    "--source",
    type=int,
    metavar="I",
    multiple=True,
    help="Keep episodes of the policy and environment listed as source I by inspect. Repeatable.",
)
@click.option(
    "--task",
    metavar="TEXT",
    multiple=True,
    help="Keep episodes that have this instruction at some step. Repeatable.",
)
@click.option(
    "--split", metavar="NAME", multiple=True, help="Keep episodes in this split. Repeatable."
)
@click.option(
    "--top", type=float, metavar="FRACTION", help="Keep this share with the highest returns."
)
@click.option(
    "--sample",
    type=flags.count_or_fraction,
    metavar="N",
    help="Keep N random episodes, or a fraction of them such as 0.1.",
)
@flags.sample_seed
@click.option(
    "--steps", type=int, metavar="N", help="Keep the first episodes that together fit in N steps."
)
@click.option("--invert", is_flag=True, help="Keep all the episodes that were not chosen instead.")
@flags.of_collect("filters")
@flags.agent
@flags.allow_incomplete
@printed_as(written_text)
def select(**options: Any) -> DatasetSummary:
    """Keep some episodes, or rewrite them with filters.

    An episode must meet every condition. The flags under "How many of those" then apply in the
    order shown. Episodes keep their order. They stay whole, unless marks trim them.
    """
    return summary_of(rlrec.select(**options))


@click.command(
    cls=Command,
    examples={
        "Relabel each episode with a function of yours": (
            "rlrec transform random.h5 --map relabel.py:sparse -o sparse.h5"
        ),
        "Cut off idle starts and ends, and halve the frame rate": (
            "rlrec transform random.h5 --trim-idle --every 2 -o brisk.h5"
        ),
        "Add a note without changing the episodes": (
            "rlrec transform random.h5 --meta license=mit -o licensed.h5"
        ),
    },
    groups={
        "What to change": (
            "--expert-labels --agent --map --trim-idle --every --filter --meta "
            "--workers --allow-incomplete"
        ),
        "Output": "--output --compression --overwrite",
    },
)
@flags.inputs
@flags.output
@click.option("--map", metavar="SPEC", help="Call the function file.py:name on each episode.")
@click.option(
    "--trim-idle", is_flag=True, help="Cut off the steps at each end in which nothing moves."
)
@click.option(
    "--every",
    type=int,
    metavar="N",
    help="Keep every Nth step, sum the rewards and lower the frame rate.",
)
@flags.of_collect("filters", "meta")
@click.option("--workers", metavar="N|auto", help="Call the function in N processes.")
@flags.agent
@flags.expert_labels
@flags.allow_incomplete
@printed_as(written_text)
def transform(**options: Any) -> DatasetSummary:
    """Change columns with a function of yours, cut episodes, or change the notes.

    The function returns a dict of columns, such as {"rewards": ...}, a stretch episode[a:b], a list
    of stretches, or None to drop the episode.
    """
    return summary_of(rlrec.transform(**flags.parse(options, "meta", "workers")))


@click.command(
    cls=Command,
    examples={
        "Pad every episode to the longest": "rlrec pad random.h5 -o batch.npz",
        "Split episodes into rows of 20 steps, with discounted returns": (
            "rlrec pad random.h5 --length 20 --overlong split --discount 0.99 -o rows.h5"
        ),
    },
    groups={
        "Rows": "--length --overlong",
        "Returns and advantages": (
            "--discount --gae --value-from --values-fit --vecnormalize --trust-checkpoint"
        ),
        "Output": "--output --compression --overwrite --allow-incomplete",
    },
)
@flags.inputs
@click.option(
    "-o", "--output", metavar="OUT", required=True, help="The .h5, .zarr or .npz file to write."
)
@click.option(
    "--length",
    type=int,
    metavar="P",
    help="The number of steps in a row. By default that of the longest episode.",
)
@click.option(
    "--overlong",
    type=click.Choice(["error", "cut", "split"]),
    default="error",
    help="What to do with an episode that is longer than a row. By default error.",
)
@click.option(
    "--discount",
    type=float,
    default=1.0,
    metavar="G",
    help="The discount of returns and advantages. By default 1.",
)
@click.option(
    "--value-from", metavar="SPEC", help="Compute the baselines with this checkpoint's critic."
)
@click.option(
    "--gae",
    type=float,
    metavar="LAMBDA",
    help="Add GAE advantages, as in --gae 0.95. Also give the --discount of the policy's training.",
)
@click.option(
    "--values-fit",
    is_flag=True,
    help="Use the values as they are, even if a filter or transform has changed the data.",
)
@click.option(
    "--vecnormalize", metavar="FILE", help="The VecNormalize statistics for --value-from."
)
@click.option("--trust-checkpoint", is_flag=True, help="Allow the checkpoint to run code.")
@click.option(
    "--compression",
    type=click.Choice(["gzip", "zstd", "none"]),
    help="How to compress OUT. By default zstd in Zarr, and otherwise gzip.",
)
@flags.of_collect("overwrite")
@flags.allow_incomplete
@printed_as(batch_text)
def pad(**options: Any) -> BatchSummary:
    """Write arrays with one zero-padded row for each episode."""
    return rlrec.pad(**options)
