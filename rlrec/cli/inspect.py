"""`rlrec inspect`."""

from typing import Any

import click

import rlrec
from rlrec.base.wording import counted
from rlrec.cli.command import command
from rlrec.cli.flags import Command
from rlrec.cli.summary import in_full, one_episode, padded, statistics_table
from rlrec.commands.results import BatchSummary, DatasetSummary


def _render(summary: DatasetSummary | BatchSummary) -> str:
    if summary["kind"] == "padded":
        return padded(summary)
    if "recipe" in summary:
        return summary["recipe"].rstrip("\n")
    sections = [one_episode(summary["episode"]) if "episode" in summary else in_full(summary)]
    if "stats" in summary:
        sections.append(statistics_table(summary["stats"]))
    if html := summary.get("html"):
        sections.append(f"Wrote {html['path']}, with {counted(len(html['warnings']), 'warning')}.")
    if video := summary.get("video"):
        sections.append(
            f"Wrote {video['path']}: episode {video['episode']}, "
            f"{counted(video['frames'], 'frame')} from {video['from']}."
        )
    return "\n\n".join(sections)


@click.command(cls=Command)
@click.argument("dataset", metavar="IN")
@click.option("--episode", type=int, metavar="I", help="Show one episode, counted from 0.")
@click.option("--stats", is_flag=True, help="Add the mean, deviation and range of each dimension.")
@click.option("--html", metavar="FILE", help="Write a report as one self-contained page.")
@click.option("--video", metavar="FILE", help="Write --episode, or the first, as .mp4 or .gif.")
@click.option("--fps", type=float, metavar="N", help="The video's frames a second.")
@click.option("--trust-code", is_flag=True, help="Let a video's replay import code that IN names.")
@click.option("--overwrite", is_flag=True, help="Replace the page or the video.")
@click.option("--recipe", is_flag=True, help="Print only the recipe that makes IN again.")
@command(_render)
def inspect(recipe: bool, **options: Any) -> DatasetSummary | BatchSummary:
    """Show what a dataset or a padded batch holds."""
    summary = rlrec.inspect(**options)
    if recipe:
        text = rlrec.recipe_of(options["dataset"])  # it refuses a padded batch
        assert summary["kind"] == "dataset"
        summary["recipe"] = text
    return summary
