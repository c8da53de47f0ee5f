"""The commands that look at datasets: `inspect`, `view`, `verify` and `diff`."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import click

import rlrec
from rlrec.base.errors import UsageError, warn
from rlrec.base.types import Json, Progress
from rlrec.base.wording import counted, number, printable
from rlrec.cli import flags
from rlrec.cli.command import Command, go_on_until_stopped, printed_as
from rlrec.cli.summary import (
    batch_text,
    comparison_text,
    dataset_text,
    difference_text,
    episode_text,
    quality_table,
    statistics_table,
)
from rlrec.cli.text import MAX_ROWS, Row, more_in_json, table
from rlrec.options.declare import options_of
from rlrec.options.run import Address

if TYPE_CHECKING:
    from rlrec.commands.results import (
        BatchSummary,
        Comparison,
        DatasetSummary,
        DiffResult,
        VerifyResult,
    )

_MAX_VALUE_CHARACTERS = 100


def _inspect_text(summary: DatasetSummary | BatchSummary | Comparison) -> str:
    """Formats the result of `inspect` for a terminal."""
    if summary["kind"] == "comparison":
        return comparison_text(summary)
    if summary["kind"] == "padded":
        return batch_text(summary)
    if "recipe" in summary:
        return summary["recipe"].rstrip("\n")
    sections = [episode_text(summary["episode"]) if "episode" in summary else dataset_text(summary)]
    if "stats" in summary:
        sections.append(statistics_table(summary["stats"]))
    if quality := summary.get("quality"):
        sections.append(quality_table(quality))
    if html := summary.get("html"):
        sections.append(f"Wrote {html['path']}, with {counted(len(html['warnings']), 'warning')}.")
    if video := summary.get("video"):
        sections.append(
            f"Wrote {video['path']}: episode {video['episode']}, "
            f"{counted(video['frames'], 'frame')} from {video['from']}."
        )
    if card := summary.get("card"):
        sections.append(f"Wrote {card['path']}.")
    return "\n\n".join(sections)


@click.command(
    cls=Command,
    examples={
        "See the returns, the columns and how it was made": "rlrec inspect random.h5",
        "See whether the second is better than the first": "rlrec inspect random.h5 good.h5",
        "Write a card for the Hugging Face Hub": "rlrec inspect good.h5 --card README.md",
    },
    groups={
        "What to show": "--episode --stats --quality --cost-key --recipe",
        "Files to write": "--html --video --camera --card --fps --trust-code --env-arg --overwrite",
    },
)
@click.argument("datasets", metavar="IN...", nargs=-1, required=True)
@click.option("--episode", type=int, metavar="I", help="Show episode I, counted from 0.")
@click.option(
    "--stats",
    is_flag=True,
    help="Add the mean, standard deviation, range, and 1% and 99% quantiles of each dimension.",
)
@click.option(
    "--quality", is_flag=True, help="Score each episode, and list the worst by each score."
)
@flags.cost_key
@click.option("--html", metavar="FILE", help="Write a report as one self-contained web page.")
@click.option(
    "--video", metavar="FILE", help="Write the first episode, or --episode, as .mp4 or .gif."
)
@click.option("--camera", metavar="NAME", help="Show this camera in the video.")
@click.option("--card", metavar="FILE", help="Write a dataset card for the Hugging Face Hub.")
@click.option("--fps", type=float, metavar="N", help="Play the video at N frames a second.")
@flags.trust_code
@click.option("--overwrite", is_flag=True, help="Replace an existing report, video or card.")
@click.option("--recipe", is_flag=True, help="Print only the TOML options that record IN again.")
@flags.credentials
@printed_as(_inspect_text)
def inspect(
    datasets: tuple[str, ...], recipe: bool, **options: Any
) -> DatasetSummary | BatchSummary | Comparison:
    """Show what a dataset holds, or several datasets side by side.

    IN can also be a file that `rlrec pad` wrote.
    """
    if recipe and len(datasets) > 1:
        raise UsageError("--recipe is for one dataset. `rlrec diff` compares two recipes.")
    if not options["quality"] and click.get_current_context().params["as_json"]:
        options["quality"] = None  # JSON has the scores whenever they are quick to work out
    summary = rlrec.inspect(*datasets, **flags.parse(options, "env_args"))
    if recipe:
        text = rlrec.recipe_of(datasets[0])
        assert summary["kind"] == "dataset"  # recipe_of has refused a padded batch
        summary["recipe"] = text
    return summary


@click.command(
    cls=Command,
    examples={
        "Browse, play and mark the episodes": "rlrec view random.h5",
        "Keep the marks in another file, and choose the port for a tunnel": (
            "rlrec view random.h5 --marks review.json --port 8080"
        ),
    },
)
@flags.inputs
@click.option(
    "--marks", metavar="FILE", help="Keep the marks in this file. By default IN.marks.json."
)
@flags.declared(options_of(Address))
@flags.trust_code
@flags.credentials
@printed_as(lambda served: served["url"])
def view(progress: Progress, **options: Any) -> dict[str, str]:
    """Browse, play and mark a dataset's episodes in the browser.

    It prints an address, and serves the page until Ctrl-C. The dataset is never changed.
    `rlrec select --marks` applies the marks.
    """
    viewer = rlrec.view(**flags.parse(options, "env_args"))
    go_on_until_stopped(viewer.wait)
    notes = viewer.advice, f"Marks go to {viewer.marks}. Ctrl-C stops the page. Open:"
    click.echo(printable("\n".join(notes)), err=True)
    return {"url": viewer.url, "marks": viewer.marks}


def _verify_text(report: VerifyResult) -> str:
    """Formats the result of `verify` for a terminal."""
    rows = [("passed", ", ".join(report["passed"]))] if report["passed"] else []
    if replay := report["replay"]:
        total = counted(report["episodes"] or 0, "episode")
        rows.append(("replayed", f"{replay['episodes']:,} of {total}"))
    if report["digest"]:
        rows.append(("digest", report["digest"]))
    rows += [("problem", problem) for problem in report["problems"]]
    text = f"{report['path']}: {'OK' if report['ok'] else 'FAILED'}\n{table(rows)}"
    return f"{text}\n\n{difference_text(report['baseline'])}" if report["baseline"] else text


@click.command(
    cls=Command,
    examples={
        "Check every byte against its checksum": "rlrec verify random.h5",
        "Prove that the environment gives these transitions, and require a mean return": (
            "rlrec verify good.h5 --replay --min-mean-return 100"
        ),
        "Fail if a policy does worse than an earlier one": (
            "rlrec verify good.h5 --baseline random.h5"
        ),
    },
    groups={
        "Replay": "--replay --sample --seed --tolerance --workers --trust-code --env-arg",
        "When to fail": (
            "--min-mean-return --max-mean-cost --cost-key --min-success-rate --min-episodes "
            "--baseline --margin --success-margin --digest --allow-anomalies"
        ),
    },
)
@flags.inputs
@click.option(
    "--replay",
    is_flag=True,
    help="Check that the environment gives the stored transitions for the stored actions.",
)
@click.option(
    "--sample",
    type=flags.count_or_fraction,
    metavar="N",
    help="Replay only N random episodes, or a fraction of them such as 0.1.",
)
@flags.sample_seed
@flags.tolerance
@click.option("--workers", metavar="N|auto", help="Replay in N processes.")
@flags.trust_code
@click.option("--allow-anomalies", is_flag=True, help="Only warn of NaNs and values out of bounds.")
@click.option(
    "--min-mean-return", type=float, metavar="R", help="Fail if the mean return is below R."
)
@click.option(
    "--max-mean-cost",
    type=float,
    metavar="C",
    help="Fail if the mean of the episodes' summed costs is above C.",
)
@flags.cost_key
@click.option(
    "--min-success-rate",
    type=float,
    metavar="P",
    help="Fail if the share of episodes that succeeded is below P, from 0 to 1.",
)
@click.option(
    "--min-episodes", type=int, metavar="N", help="Fail if there are fewer than N episodes."
)
@click.option(
    "--baseline",
    metavar="OLD",
    help="Fail if the mean return or the success rate is below OLD's, at 95% confidence.",
)
@click.option(
    "--margin", type=float, metavar="R", help="Let the mean return be up to R below the baseline's."
)
@click.option(
    "--success-margin",
    type=float,
    metavar="P",
    help="Let the success rate, from 0 to 1, be up to P below the baseline's.",
)
@click.option("--digest", metavar="D", help="Fail unless the hash of the transitions is D.")
@flags.credentials
@printed_as(_verify_text)
def verify(**options: Any) -> VerifyResult:
    """Check a dataset, and exit with 1 if anything is wrong."""
    report = rlrec.verify(**flags.parse(options, "env_args", "workers"))
    for message in report["warnings"]:
        warn(message)
    return report


def _diff_text(result: DiffResult) -> str:
    """Formats the result of `diff` for a terminal."""
    sides = [
        (
            name,
            side["path"],
            counted(side["episodes"], "episode"),
            counted(side["steps"], "step"),
            f"digest {side['digest']}",
        )
        for name, side in (("A", result["first"]), ("B", result["second"]))
    ]
    sections = [_diff_verdict(result), table(sides)]
    if columns := result["columns"]:
        rows = [(p, f"{c['rows']:,}", number(c["largest"])) for p, c in columns.items()]
        sections.append(_short_table(("column", "rows that differ", "by at most"), rows, (1, 2)))
    for title, found in (
        ("column", result["layout"]),
        ("recipe", result["recipes"]),
        ("version", result["versions"]),
    ):
        if found:
            rows = [(each["name"], _cell(each["first"]), _cell(each["second"])) for each in found]
            sections.append(_short_table((title, "A", "B"), rows))
    if not (result["ok"] or result["recipes"] or result["versions"]):
        sections.append(
            "The recipes and the versions are the same. Look for another CPU, or for randomness "
            "that the seed does not reach."
        )
    if others := result["other_columns"]:
        sections.append(f"Outside the digest, these differ: {', '.join(others)}.")
    return "\n\n".join(sections)


def _diff_verdict(result: DiffResult) -> str:
    """Returns the sentence that says whether two datasets are equal, or where they first differ."""
    if result["ok"]:
        is_exact = result["first"]["digest"] == result["second"]["digest"]
        return f"The transitions are equal{'' if is_exact else ' within the tolerance'}."
    if (found := result["first_difference"]) is None:
        return "The columns differ in shape or type, and in no value that both datasets have."
    count = counted(result["differing_episodes"], "episode")
    opening = f"The transitions differ in {count}, first at episode {found['episode']}"
    if found["column"] == "episodes/lengths":
        longer = "A" if result["first"]["episodes"] > result["second"]["episodes"] else "B"
        return f"{opening}, which only {longer} has."
    amount = "" if found["amount"] is None else f", a difference of {found['amount']:.3g}"
    return (
        f"{opening}, step {found['step']}:\n{found['column']} holds "
        f"{found['first']} in A and {found['second']} in B{amount}."
    )


def _cell(value: Json) -> str:
    """Formats a value for a table, shortened if it is long. None is a dash."""
    if value is None:
        return "-"
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _MAX_VALUE_CHARACTERS else f"{text[:_MAX_VALUE_CHARACTERS]}..."


def _short_table(head: Row, rows: Sequence[Row], right: Sequence[int] = ()) -> str:
    """Formats a table of the first rows, with a line that counts the rest."""
    return table([head, *rows[:MAX_ROWS]], right) + more_in_json(len(rows) - MAX_ROWS)


@click.command(
    cls=Command,
    examples={
        "Find the first step at which two datasets differ": "rlrec diff random.h5 random.zarr",
        "Allow for the rounding of another machine": (
            "rlrec diff random.h5 random.zarr --tolerance 1e-6"
        ),
    },
)
@click.argument("first", metavar="A")
@click.argument("second", metavar="B")
@flags.tolerance
@flags.allow_incomplete
@printed_as(_diff_text)
def diff(**options: Any) -> DiffResult:
    """Say where two datasets' transitions differ, and exit with 1 if they do."""
    return rlrec.diff(**options)
