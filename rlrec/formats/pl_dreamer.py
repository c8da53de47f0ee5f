"""A folder with an npz file for each episode, holding the dict of pl-dreamer's `Episode`."""

import numpy as np

from rlrec.formats import dreamer
from rlrec.formats.exporting import fit
from rlrec.formats.exporting.endings import settle_endings
from rlrec.formats.exporting.job import Job
from rlrec.formats.exporting.reading import each_episode
from rlrec.stores.array_files import write_npy, write_scalar
from rlrec.values.columns import ACTIONS, REWARDS, final_path


def write(job: Job) -> None:
    """Exports each episode as an npz file of T+1 rows with one image, as pl-dreamer reads it."""
    image = _image(job)
    fit.need_scalar_rewards(job)
    fit.need_agent_actions(job)
    settle_endings(job)
    others = [path for path in job.observations if path != image]
    job.left_out += [*others, *map(final_path, others)]
    job.report_left_out()
    job.notes.append("Values are float32, and `done` marks truncations as well as terminations.")
    for episode in each_episode(job, [image, ACTIONS, REWARDS]):
        rows = episode.length + 1
        columns = {
            "obs": map(fit.channels_first, episode.with_final(image)),
            "action": dreamer.action_rows(job, episode),
            "reward": dreamer.reward_rows(episode),
        }
        with dreamer.episode_file(job, episode) as archive:
            write_scalar(archive, "count", rows)
            for name, pieces in columns.items():
                write_npy(archive, name, rows, (piece.astype(np.float32) for piece in pieces))
            write_npy(archive, "done", rows, dreamer.flag_rows(episode, last=True))


def _image(job: Job) -> str:
    """Returns the path of the image to export, and raises if no single one fits."""
    schema = job.view.schema
    if image := dreamer.main_image(job):
        if schema[image].dtype != "uint8" and _looks_scaled(job, image):
            job.refuse(
                f"{image}, whose values go up to 1 and not 255",
                "Add a --filter of your own that scales them.",
            )
        return image
    for path in job.observations:
        if fit.is_image(schema[path]):
            job.refuse("several images", f"Choose one, as with {fit.filter_option('pick', path)}.")
        if len(schema[path].shape) > 3:
            job.refuse("a stack of colour images", "Make them grey, with --filter grey.")
    return job.refuse(
        "observations without an image",
        "Record with --pixels, or export as dreamer, which takes vectors.",
    )


def _looks_scaled(job: Job, image: str) -> bool:
    """Returns whether an image's values go up to 1 and not 255, by its space or its values."""
    space = job.observations[image]
    if space.dtype.kind == "f" or not job.view.schema[image].dtype.startswith("float"):
        return bool(np.max(getattr(space, "high", 1)) <= 1)
    return not any((block[image].values > 1).any() for _, block in job.view.step_blocks([image]))
