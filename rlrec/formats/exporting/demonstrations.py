"""What the robot-learning formats share: the frame rate, the tasks, and images as files."""

import contextlib
import io
from typing import Any

import numpy as np

from rlrec.base.errors import RlrecError, describe_error
from rlrec.base.optional import require
from rlrec.base.wording import counted, listed
from rlrec.datasets.manifest import Source
from rlrec.datasets.provenance import distinct
from rlrec.envs import traits
from rlrec.envs.make import make_env
from rlrec.envs.rebuild import settings_of
from rlrec.formats.exchange import FPS
from rlrec.formats.exporting import fit
from rlrec.formats.exporting.job import Job
from rlrec.options.recipe import NOT_RENDERED
from rlrec.values.columns import REWARDS, TASKS
from rlrec.values.schema import presence

FPS_RANGE = (0.01, 10_000)
_FAST_PNG = 1


def known_frame_rate(job: Job) -> float | None:
    """From --fps, the dataset's `meta`, or what its environments said when it was recorded."""
    manifest = job.contents.manifest
    noted = manifest.meta.get(FPS)
    is_rate = type(noted) in (int, float) and FPS_RANGE[0] <= noted <= FPS_RANGE[1]  # type: ignore[operator]
    rate, *others = {source.get("fps") for source in manifest.sources}
    return job.options.fps or (noted if is_rate else None) or (None if others else rate)


def frame_rate(job: Job) -> float:
    """It asks the environment now, if the dataset does not tell."""
    if rate := known_frame_rate(job):
        return rate
    manifest = job.contents.manifest
    cause = f"The dataset's meta has {manifest.meta.get(FPS)!r} for it"
    if FPS not in manifest.meta:
        try:
            rates = {_rate_of(source, job.trust_code) for source in distinct(manifest.sources)}
            cause = f"Its environments differ in it: {listed(sorted(filter(None, rates)))}"
            if None in rates:
                cause = "The environment has no render_fps"
            elif len(rates) == 1:
                return rates.pop() or 0
        except Exception as error:  # the environment's own code may raise anything
            cause = describe_error(error).rstrip(".")
    raise RlrecError(
        f"The {job.format} format needs the frame rate. {cause}. "
        "Give the steps in a second with --fps N."
    )


def _rate_of(source: Source, trust_code: bool) -> float | None:
    if "fps" in source:
        return source["fps"]
    recipe = {key: value for key, value in source["recipe"].items() if key not in NOT_RENDERED}
    with contextlib.closing(make_env(settings_of(recipe, trust_code))) as env:
        return traits.frame_rate(env)


def kept_meta(job: Job) -> dict[str, Any]:
    """The dataset's `meta` and its frame rate, for an import to give back."""
    rate = known_frame_rate(job)
    return job.contents.manifest.meta | ({FPS: rate} if rate else {})


def tasks_of(job: Job, are_needed: bool) -> list[str]:
    """Each episode's, which is empty if it has none."""
    view, given = job.view, job.options.task
    own = view.column(TASKS).values.tolist() if TASKS in view.schema else [""] * len(view)
    if given:
        if replaced := sum(task not in ("", given) for task in own):
            job.notes.append(f"--task replaces the task of {counted(replaced, 'episode')}.")
        return [given] * len(view)
    if are_needed and not all(own):
        raise RlrecError(
            f"The {job.format} format needs each episode's task, and {own.count(''):,} of "
            f"{len(own):,} have none. Give the instruction with --task TEXT."
        )
    return own


def reward_paths(job: Job) -> list[str]:
    """Empty for a dataset that has no rewards at all, as demonstrations often do not."""
    fit.need_scalar_rewards(job)
    blocks = job.view.step_blocks([REWARDS])
    if any(presence(block[REWARDS]).any() for _, block in blocks):
        return [REWARDS]
    job.left_out.append(REWARDS)
    return []


def image_file(image: np.ndarray) -> bytes:
    """Without loss: a camera's frame as PNG, or depth as TIFF."""
    pillow, file = require("PIL.Image", "Writing images", "pillow"), io.BytesIO()
    if image.shape[-1] == 3:
        pillow.fromarray(image).save(file, "PNG", compress_level=_FAST_PNG)
    else:
        pillow.fromarray(image[..., 0]).save(file, "TIFF", compression="tiff_adobe_deflate")
    return file.getvalue()
