"""What the robot-learning formats share: the frame rate, the rewards, and images as files."""

import io

import numpy as np

from rlrec.base.errors import RlrecError, describe_error
from rlrec.base.optional import require
from rlrec.base.types import JsonObject
from rlrec.base.wording import listed
from rlrec.datasets.manifest import FPS, PolicyEntry, Source
from rlrec.datasets.old_versions import has_doubtful_frame_rate
from rlrec.datasets.provenance import distinct, rate_from_env, stored_frame_rate
from rlrec.envs.rebuild import Trust
from rlrec.formats.exporting import fit
from rlrec.formats.exporting.features import ARRAY, OTHER, Feature, in_original_type
from rlrec.formats.exporting.job import Job
from rlrec.values.columns import REWARDS
from rlrec.values.schema import presence

_FAST_PNG = 1


def frame_rate(job: Job) -> float:
    """Returns the frame rate from --fps, the dataset or its environments, or raises if unknown."""
    if rate := _given_frame_rate(job):
        return rate
    manifest = job.contents.manifest
    try:
        rates = {_rate_of(source, job.trust) for source in _sources_without_policies(job)}
        cause = f"Its environments differ in it: {listed(sorted(filter(None, rates)))}"
        if None in rates:
            cause = "The environment has no render_fps, or one that is not 1 / its dt"
        elif len(rates) == 1:
            return rates.pop() or 0
    except Exception as error:  # the environment's own code may raise anything
        cause = describe_error(error).rstrip(".")
        if any("fps" in each and has_doubtful_frame_rate(each) for each in manifest.sources):
            cause = f"An older rlrec stored the speed of the window in its place. {cause}"
    if FPS in manifest.meta:
        cause = f"The dataset's meta has {manifest.meta[FPS]!r} for it"
    raise RlrecError(
        f"The {job.format} format needs the frame rate. {cause}. "
        "Give the steps in a second with --fps N."
    )


def kept_meta(job: Job) -> JsonObject:
    """Returns the dataset's `meta` with its frame rate, if known, for an import to restore."""
    if not (rate := _given_frame_rate(job)):
        rate, *others = {
            stored_frame_rate(each, job.trust) for each in _sources_without_policies(job)
        }
        rate = None if others else rate
    return job.contents.manifest.meta | ({FPS: rate} if rate else {})


def _given_frame_rate(job: Job) -> float | None:
    """Returns the frame rate of --fps, or else of the dataset's `meta`, or else None."""
    return job.options.fps or job.contents.manifest.noted_frame_rate


def _sources_without_policies(job: Job) -> list[Source]:
    """Returns the job's sources, of which those that differ only in their policy count once."""
    anonymous = PolicyEntry(name="", kind="")
    return distinct(source | {"policy": anonymous} for source in job.sources)


def _rate_of(source: Source, trust: Trust) -> float | None:
    """Returns the frame rate stored for a recording, or its environment's if that is in doubt."""
    if "fps" in source and not has_doubtful_frame_rate(source):
        return source["fps"]
    return rate_from_env(source, trust)


def reward_feature(job: Job, name: str) -> Feature | None:
    """Returns the rewards as the array `name`, or None if the dataset has no reward at all."""
    fit.need_scalar_rewards(job)
    if not any(presence(block[REWARDS]).any() for _, block in job.view.step_blocks([REWARDS])):
        job.leave_out([REWARDS])
        return None
    rewards = Feature(name, [REWARDS], ARRAY, (), np.dtype(np.float64), OTHER, is_original=True)
    return in_original_type(job, rewards, name)


def image_file(image: np.ndarray) -> bytes:
    """Returns an image as the bytes of a lossless file: PNG for colour, and TIFF for depth."""
    pillow, file = require("PIL.Image", "Writing images", "pillow"), io.BytesIO()
    if image.shape[-1] > 1:
        pillow.fromarray(image).save(file, "PNG", compress_level=_FAST_PNG)
    else:
        pillow.fromarray(image[..., 0]).save(file, "TIFF", compression="tiff_adobe_deflate")
    return file.getvalue()
