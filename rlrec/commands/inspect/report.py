"""The options of `inspect` that read every step or write a file."""

import contextlib

from rlrec.base.errors import UsageError
from rlrec.base.types import PathLike, Progress
from rlrec.commands.inspect.card import card as card_of
from rlrec.commands.inspect.distributions import concerns, distribute
from rlrec.commands.inspect.page import check_page, page
from rlrec.commands.inspect.summary import column_statistics
from rlrec.commands.inspect.video import check_video, write_video
from rlrec.commands.results import DatasetSummary
from rlrec.datasets.contents import Contents
from rlrec.datasets.dimensions import measure
from rlrec.envs.rebuild import Trust
from rlrec.stores.kinds import place_of
from rlrec.writing.output import Output


def add_reports(
    contents: Contents,
    summary: DatasetSummary,
    *,
    stats: bool,
    html: PathLike | None,
    video: PathLike | None,
    card: PathLike | None,
    episode: int,
    camera: str | None,
    fps: float | None,
    trust: Trust,
    overwrite: bool,
    progress: Progress,
) -> None:
    """Writes the files and computes the statistics asked for, and notes them in `summary`."""
    if html is not None:
        check_page(html)
    if video is not None:
        check_video(place_of(video))
    if card is not None and place_of(card).suffix != ".md":
        raise UsageError(f"--card writes Markdown. End {card} in .md, as the Hub's README.md does.")

    with contextlib.ExitStack() as stack:
        page_output, video_output, card_output = (
            None if path is None else stack.enter_context(Output(path, overwrite, contents.places))
            for path in (html, video, card)
        )
        if card_output:
            contents.view.check(progress)  # the card states the digest, so the rows must match it
            card_output.building.write(card_of(contents, summary), card_output.scratch)
            card_output.publish()
            summary["card"] = {"path": str(card_output.name)}
        if video_output:
            file = f"{video_output.scratch}/video{video_output.name.suffix}"
            frames, origin = write_video(contents, episode, camera, file, fps, trust, progress)
            video_output.building.receive(file)
            video_output.publish()
            summary["video"] = {
                "path": str(video_output.name),
                "episode": episode,
                "frames": frames,
                "from": origin,
            }
        measured = (
            measure(contents.view, progress, for_quantiles=stats) if stats or page_output else {}
        )
        if stats:
            summary["stats"] = {path: column_statistics(each) for path, each in measured.items()}
        if page_output:
            distributions = distribute(contents, measured, progress)
            warnings = list(concerns(contents.view, summary, distributions, progress))
            content = page(contents, summary, distributions, warnings, progress)
            page_output.building.write(content, page_output.scratch)
            page_output.publish()
            summary["html"] = {"path": str(page_output.name), "warnings": warnings}
