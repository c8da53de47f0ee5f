"""`rlrec verify`."""

from typing import Any

import click

import rlrec
from rlrec.base.errors import warn
from rlrec.base.wording import counted
from rlrec.cli.command import command
from rlrec.cli.flags import (
    count_or_fraction,
    credentials_option,
    input_argument,
    parsed,
    tolerance_option,
)
from rlrec.cli.help import Command
from rlrec.cli.text import table
from rlrec.commands.results import VerifyResult

_EXAMPLES = {
    "Check every byte against its checksum": "rlrec verify random.h5",
    "Prove that the environment gives these transitions, and gate a CI job": (
        "rlrec verify good.h5 --replay --min-mean-return 100"
    ),
}
_GROUPS = {
    "Replay": "--replay --sample --seed --tolerance --workers --trust-code --env-arg",
    "Gates": "--min-mean-return --min-success-rate --min-episodes --digest --allow-anomalies",
}


def _render(report: VerifyResult) -> str:
    rows = [("passed", ", ".join(report["passed"]))] if report["passed"] else []
    if replay := report["replay"]:
        total = counted(report["episodes"] or 0, "episode")
        rows.append(("replayed", f"{replay['episodes']:,} of {total}"))
    if report["digest"]:
        rows.append(("digest", report["digest"]))
    rows += [("problem", problem) for problem in report["problems"]]
    return f"{report['path']}: {'OK' if report['ok'] else 'FAILED'}\n{table(rows)}"


@click.command(cls=Command, examples=_EXAMPLES, groups=_GROUPS)
@input_argument
@click.option("--replay", is_flag=True, help="Feed the seeds and actions to the environment again.")
@click.option(
    "--sample", type=count_or_fraction, metavar="N", help="Replay N at random, or a fraction."
)
@click.option("--seed", type=int, metavar="N", help="The sample's seed. By default 0.")
@tolerance_option
@click.option("--workers", metavar="N|auto", help="Replay in N processes.")
@click.option("--trust-code", is_flag=True, help="Let a replay import code that IN names.")
@click.option("--allow-anomalies", is_flag=True, help="Only warn of NaNs and values out of bounds.")
@click.option("--min-mean-return", type=float, metavar="R", help="Fail below this mean return.")
@click.option("--min-success-rate", type=float, metavar="P", help="Fail below this, from 0 to 1.")
@click.option("--min-episodes", type=int, metavar="N", help="Fail with fewer episodes.")
@click.option("--digest", metavar="D", help="Fail with any other digest.")
@credentials_option
@command(_render)
def verify(workers: str | None, **options: Any) -> VerifyResult:
    """Check a dataset, and exit with 1 if anything is wrong."""
    options["env_args"] = parsed("env_args", options["env_args"])
    report = rlrec.verify(**options, workers=parsed("workers", workers))
    for message in report["warnings"]:
        warn(message)
    return report
