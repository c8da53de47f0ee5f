"""The rows that the Dreamers share: T+1 of them, each with the action that led to it."""

import math
import os
import zipfile
from collections.abc import Iterator

import numpy as np
from gymnasium import spaces

from rlrec.datasets.view import BLOCK_BYTES, MAX_BLOCK_ROWS
from rlrec.formats.exporting import fit
from rlrec.formats.exporting.episodes import EpisodeRows
from rlrec.formats.exporting.job import Job
from rlrec.stores.array_files import new_npz
from rlrec.values.columns import ACTIONS, REWARDS


def episode_file(job: Job, episode: EpisodeRows) -> zipfile.ZipFile:
    """Names sort in episode order, and end in the count of rows, which the loaders parse."""
    os.makedirs(job.path, exist_ok=True)
    return new_npz(f"{job.path}/episode_{episode.index:010d}-{episode.length + 1}.npz")


def main_image(job: Job) -> str | None:
    """The leaf of the observations that is the picture, if that is clear."""
    images = [path for path in job.observations if fit.is_image(job.view.schema[path])]
    named = [path for name in ("image", "pixels") for path in images if fit.key_of(path) == name]
    return images[0] if len(images) == 1 else next(iter(named), None)


def actions(job: Job, episode: EpisodeRows) -> Iterator[np.ndarray]:
    space, kind = job.contents.action_space, job.view.schema[ACTIONS]
    if not isinstance(space, spaces.Discrete):
        width = math.prod(kind.shape)
        yield np.zeros((1, width), kind.dtype)
        yield from (piece.reshape(len(piece), width) for piece in episode.values(ACTIONS))
        return
    yield np.zeros((1, space.n), np.float32)
    size = max(1, BLOCK_BYTES // (4 * int(space.n)))
    for piece in episode.values(ACTIONS):
        indices = fit.action_indices(job, piece)
        for start in range(0, len(indices), size):
            yield (indices[start : start + size, None] == np.arange(space.n)).astype(np.float32)


def rewards(episode: EpisodeRows) -> Iterator[np.ndarray]:
    yield np.zeros(1)
    yield from episode.values(REWARDS)


def flags(episode: EpisodeRows, first: bool = False, last: bool = False) -> Iterator[np.ndarray]:
    """A column that is false on every row between the first and the last."""
    yield np.array([first])
    for start in range(1, episode.length, MAX_BLOCK_ROWS):
        yield np.zeros(min(MAX_BLOCK_ROWS, episode.length - start), bool)
    yield np.array([last])
