"""`rlrec inspect`."""

from typing import Any

import click

import rlrec
from rlrec.base.errors import UsageError
from rlrec.base.wording import counted
from rlrec.cli.command import command
from rlrec.cli.flags import credentials_option, parsed
from rlrec.cli.help import Command
from rlrec.cli.summary import compared, in_full, one_episode, padded, statistics_table
from rlrec.commands.results import BatchSummary, Comparison, DatasetSummary

_EXAMPLES = {
    "See the returns, the columns and how it was made": "rlrec inspect random.h5",
    "Set two datasets side by side": "rlrec inspect random.h5 good.h5",
    "Write a card for the Hugging Face Hub": "rlrec inspect good.h5 --card README.md",
}
_GROUPS = {
    "What to show": "--episode --stats --recipe",
    "Files to write": "--html --video --card --fps --trust-code --env-arg --overwrite",
}


def _render(summary: DatasetSummary | BatchSummary | Comparison) -> str:
    if summary["kind"] == "comparison":
        return compared(summary)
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
    if card := summary.get("card"):
        sections.append(f"Wrote {card['path']}.")
    return "\n\n".join(sections)


@click.command(cls=Command, examples=_EXAMPLES, groups=_GROUPS)
@click.argument("datasets", metavar="IN...", nargs=-1, required=True)
@click.option("--episode", type=int, metavar="I", help="Show one episode, counted from 0.")
@click.option("--stats", is_flag=True, help="Add the mean, deviation and range of each dimension.")
@click.option("--html", metavar="FILE", help="Write a report as one self-contained page.")
@click.option("--video", metavar="FILE", help="Write --episode, or the first, as .mp4 or .gif.")
@click.option("--card", metavar="FILE", help="Write a dataset card for the Hub, as README.md.")
@click.option("--fps", type=float, metavar="N", help="The video's frames a second.")
@click.option("--trust-code", is_flag=True, help="Let a video's replay import code that IN names.")
@click.option("--overwrite", is_flag=True, help="Replace the page, the video or the card.")
@click.option("--recipe", is_flag=True, help="Print only the recipe that makes IN again.")
@credentials_option
@command(_render)
def inspect(
    datasets: tuple[str, ...], recipe: bool, **options: Any
) -> DatasetSummary | BatchSummary | Comparison:
    """Show what a dataset or a padded batch holds, or set several datasets side by side."""
    if recipe and datasets[1:]:
        raise UsageError("--recipe is for one dataset. `rlrec diff` compares two recipes.")
    options["env_args"] = parsed("env_args", options["env_args"])
    summary = rlrec.inspect(*datasets, **options)
    if recipe:
        text = rlrec.recipe_of(datasets[0])  # it refuses a padded batch
        assert summary["kind"] == "dataset"
        summary["recipe"] = text
    return summary
