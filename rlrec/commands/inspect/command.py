"""The function `inspect`, and its description of a single episode."""

import contextlib
import json
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from rlrec.base.checks import check_flags, real_number
from rlrec.base.errors import DamagedError, UsageError, exits_as_errors
from rlrec.base.tree import map_leaves
from rlrec.base.types import Json, PathLike, Progress, silent
from rlrec.commands.inspect.summary import is_quick_to_score, quality_scores, strict_json, summarise
from rlrec.commands.pad.files import describe_batch
from rlrec.commands.results import (
    BatchSummary,
    Comparison,
    DatasetSummary,
    EpisodeSummary,
    StepSummary,
    TaskChange,
)
from rlrec.datasets.dataset import Dataset, Input, contents_of, input_contents
from rlrec.datasets.episode import Episode
from rlrec.datasets.privacy import trust_for
from rlrec.datasets.table import PaddedFileError
from rlrec.stores.kinds import place_of
from rlrec.values.jsontext import to_json
from rlrec.values.snapshot import snapshot_info

_STEPS_SHOWN_AT_EACH_END = 5
_MAX_SHOWN_NUMBERS = 32


@exits_as_errors()
def inspect(
    dataset: Input,
    *others: Input,
    episode: int | None = None,
    stats: bool = False,
    quality: bool | None = None,
    cost_key: str | None = None,
    html: PathLike | None = None,
    video: PathLike | None = None,
    camera: str | None = None,
    card: PathLike | None = None,
    fps: float | None = None,
    trust_code: bool = False,
    env_args: Mapping[str, Any] | None = None,
    overwrite: bool = False,
    progress: Progress = silent,
) -> DatasetSummary | BatchSummary | Comparison:
    """Summarises a dataset or a padded batch, or compares several datasets.

    Args:
        dataset: A path, a folder or glob of datasets, a `Dataset`, or a list of those.
        *others: Up to seven more datasets to set side by side with the first.
        episode: The index of an episode whose first and last steps to add, and to show in `video`.
        stats: Whether to add the mean, standard deviation, range, and 1% and 99% quantiles of each
            dimension.
        quality: Whether to add each episode's quality scores. By default they are added for one
            dataset that is small enough to score in about a second.
        cost_key: The key of the info that has each step's cost. By default the one that the
            dataset was recorded with, or else "cost".
        html: The path of a report to write, as one web page.
        video: The path of an .mp4 or .gif to write, of `episode` or else the first episode.
        camera: The stored camera to show in `video`, or else a MuJoCo camera to draw by replay.
        card: The path of a Markdown dataset card to write, for the Hugging Face Hub.
        fps: The video's frame rate. By default the simulation's rate, or else 30.
        trust_code: Whether rlrec may run the Python code that the dataset names, to rebuild its
            environment.
        env_args: The values, by name, of credentials that the environment needs and the dataset
            omits.
        overwrite: Whether to replace an existing report, video or card.
        progress: A function that is called with what is being counted, how many are done, and the
            total.

    Returns:
        The dict that `rlrec inspect --json` prints. Its `kind` is "dataset", "padded" or
        "comparison".
    """
    check_flags(stats=stats, quality=quality or False, trust_code=trust_code, overwrite=overwrite)
    if fps is not None:
        real_number(fps, "--fps", 0.01, 1000)
        if video is None:
            raise UsageError("--fps is the speed of a video. Add --video FILE.")
    if camera is not None and not (video and camera):
        raise UsageError("--camera NAME chooses what a video shows. Give a name, and --video FILE.")
    if others:
        if quality or any(each is not None for each in (episode, video, card)):
            raise UsageError(
                "--episode, --quality, --video and --card are for one dataset. Give only one."
            )
        from rlrec.commands.inspect.comparison import compare

        datasets = [input_contents(each, allow_incomplete=True) for each in (dataset, *others)]
        datasets = [each.with_cost_key(cost_key) for each in datasets]
        return compare(datasets, stats, html, overwrite, progress)
    has_reports = stats or any(path is not None for path in (html, video, card))
    try:
        contents = contents_of(dataset).with_cost_key(cost_key)
    except PaddedFileError:
        place = place_of(dataset) if isinstance(dataset, str | os.PathLike) else None
        if (
            has_reports
            or quality
            or episode is not None
            or not (place and place.suffix and place.exists())
        ):
            raise
        return describe_batch(place)

    with Dataset(contents) as opened:
        summary = summarise(contents)
        if quality:
            summary["quality"] = quality_scores(input_contents(opened, True), progress)
        elif quality is None and is_quick_to_score(contents.view):
            with contextlib.suppress(DamagedError):  # the rest of the summary needs no steps
                summary["quality"] = quality_scores(contents, progress)
        if episode is not None:
            if not -len(opened) <= episode < len(opened):
                raise UsageError(
                    f"There is no episode {episode}: {opened.path} has {len(opened):,}, "
                    "counted from 0."
                )
            summary["episode"] = _describe_episode(opened[episode])
        if not has_reports:
            return summary
        from rlrec.commands.inspect.report import add_reports  # slow to import

        index = (episode or 0) % max(1, len(opened))
        add_reports(
            input_contents(opened, allow_incomplete=True), summary,
            stats=stats, html=html, video=video, card=card,
            episode=index, camera=camera, fps=fps, trust=trust_for(contents, trust_code, env_args),
            overwrite=overwrite, progress=progress,
        )  # fmt: skip
        return summary


def _describe_episode(episode: Episode) -> EpisodeSummary:
    steps = range(len(episode))
    at_ends = {*steps[:_STEPS_SHOWN_AT_EACH_END], *steps[-_STEPS_SHOWN_AT_EACH_END:]}
    last = episode[-1]
    return {
        "index": episode.index,
        "seed": episode.seed,
        "source": episode.source,
        "task": episode.task,
        "later_tasks": task_changes(episode),
        "splits": list(episode.splits),
        "length": len(episode),
        "return": brief(episode.total_reward),
        "terminated": last.terminated,
        "truncated": last.truncated,
        "unfinished": episode.unfinished,
        "reset_info": brief(episode.reset_info),
        "steps": [describe_step(episode, t) for t in sorted(at_ends)],
        "final_observation": brief(episode.final_observation),
    }


def describe_step(episode: Episode, index: int) -> StepSummary:
    step = episode[index]
    return {
        "step": index,
        "observation": brief(step.observation),
        "action": brief(step.action),
        "reward": brief(step.reward),
        "info": brief(step.info),
    }


def task_changes(episode: Episode) -> list[TaskChange]:
    tasks = episode.tasks
    changes = np.flatnonzero(tasks[1:] != tasks[:-1]) + 1
    return [{"step": step, "task": tasks[step]} for step in changes.tolist()]


def brief(value: object) -> Json:
    """Converts a value to JSON, with each large array replaced by its dtype and shape."""

    def shorten(leaf: object) -> object:
        if isinstance(leaf, np.ndarray) and leaf.size > _MAX_SHOWN_NUMBERS:
            return f"<{leaf.dtype} {leaf.shape}>"
        return leaf

    return strict_json(json.loads(to_json(snapshot_info(map_leaves(shorten, value)))))
