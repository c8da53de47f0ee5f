"""A folder with an npz file for each episode, as dreamerv3-torch reads it.

Each has T+1 rows, and a row has the action that led to it. pl-dreamer's rows are the same.
"""

import itertools
import math
import os
import zipfile
from collections.abc import Iterator

import numpy as np
from gymnasium import spaces

from rlrec.datasets.view import BLOCK_BYTES, MAX_BLOCK_ROWS
from rlrec.formats.exporting import fit
from rlrec.formats.exporting.aligned import reset_path
from rlrec.formats.exporting.endings import settle_endings
from rlrec.formats.exporting.features import reward_dtype
from rlrec.formats.exporting.imported import extra_row_column
from rlrec.formats.exporting.job import Job
from rlrec.formats.exporting.reading import EpisodeRows, each_episode
from rlrec.stores.array_files import Pieces, new_npz, write_npy
from rlrec.values.columns import ACTIONS, EXTRAS, INFOS, OBSERVATIONS, REWARDS, blank, paths_under

_RESERVED = ("action", "reward", "discount", "is_first", "is_last", "is_terminal")


def write(job: Job) -> None:
    """Exports each episode as an npz file of T+1 rows, as dreamerv3-torch reads it."""
    imported = _imported_names(job)
    names = {path: imported[path] for path in job.observations if path in imported}
    is_as_imported = len(names) == len(job.observations)
    names = names if is_as_imported else _observation_names(job)
    others = {path: name for path, name in imported.items() if path.startswith((INFOS, EXTRAS))}
    fit.need_scalar_rewards(job)
    fit.need_agent_actions(job)
    settle_endings(job)
    firsts = {path: _first_row_column(job, path) for path in others}
    job.report_left_out([*others, *filter(None, firsts.values())])
    reward = reward_dtype(job)
    for episode in each_episode(job, [*names, *others, ACTIONS, REWARDS]):
        columns: dict[str, Pieces] = {}
        for path, name in names.items():
            rows = episode.with_final(path)
            is_image = fit.is_image(job.view.schema[path]) and not is_as_imported
            columns[name] = map(fit.channels_last, rows) if is_image else rows
        terminated = episode.terminated
        terminals = flag_rows(episode, last=terminated)
        columns |= {
            "action": action_rows(job, episode),
            "reward": (piece.astype(reward) for piece in reward_rows(episode)),
            "discount": ((~piece).astype(np.float32) for piece in terminals),
            "is_first": flag_rows(episode, first=True),
            "is_last": flag_rows(episode, last=True),
            "is_terminal": flag_rows(episode, last=terminated),
        }
        for path, name in others.items():
            kind = job.view.schema[path]
            first = episode.row[column].values if (column := firsts[path]) else blank(kind, 1)
            columns[name] = itertools.chain([first.astype(kind.dtype)], episode.values(path))
        with episode_file(job, episode) as archive:
            for name, pieces in columns.items():
                write_npy(archive, name, episode.length + 1, pieces)


def _imported_names(job: Job) -> dict[str, str]:
    """Returns the name that each numeric column had in the Dreamer files it was imported from."""
    schema, names = job.view.schema, job.imported_names
    kinds = {path: schema[path] for path in paths_under(schema, OBSERVATIONS, INFOS, EXTRAS)}
    return {
        p: names[p] for p, kind in kinds.items() if p in names and not (kind.is_text or kind.masked)
    }


def _first_row_column(job: Job, path: str) -> str | None:
    """Returns the column with the reset's row of an info or an extra, or None for zeros."""
    reset = reset_path(path)
    has_reset_info = path.startswith(INFOS) and reset in job.view.schema
    return reset if has_reset_info else extra_row_column(job, [path])


def _observation_names(job: Job) -> dict[str, str]:
    """Returns each leaf's name: `image` for the picture, `state` for a sole vector, or its key."""
    schema, paths = job.view.schema, list(job.observations)
    fit.need_numbers(job, paths)
    vectors = [path for path in paths if not fit.is_image(schema[path])]
    for path in paths:
        if path in vectors and len(schema[path].shape) != 1:
            fit.refuse_shape(job, path)
        if path not in vectors and schema[path].dtype != "uint8":
            job.refuse(
                f"{path} as {schema[path].dtype}, since its images are uint8",
                f"Add {fit.filter_option('cast:uint8', path)} if the values go from 0 to 255, "
                f"or else {fit.filter_option('flatten', path)}.",
            )
    names = {path: path.partition("/")[2].replace("/", "_") for path in paths}
    if image := main_image(job):
        names[image] = "image"
    if len(vectors) == 1:
        names[vectors[0]] = "state"
    taken = set(_RESERVED)
    for path, name in names.items():
        while name in taken:
            name = names[path] = f"observation_{name}"
        taken.add(name)
    if len(names) > 1:
        job.notes.append(", ".join(f"{path} is `{name}`" for path, name in names.items()) + ".")
    return names


def episode_file(job: Job, episode: EpisodeRows) -> zipfile.ZipFile:
    """Creates an episode's npz file. Its name ends in the number of rows, which loaders parse."""
    os.makedirs(job.path, exist_ok=True)
    return new_npz(f"{job.path}/episode_{episode.index:010d}-{episode.length + 1}.npz")


def main_image(job: Job) -> str | None:
    """Returns the path of the observation's only or main image, or None if that is not clear."""
    images = [path for path in job.observations if fit.is_image(job.view.schema[path])]
    named = [path for name in ("image", "pixels") for path in images if fit.key_of(path) == name]
    return images[0] if len(images) == 1 else next(iter(named), None)


def action_rows(job: Job, episode: EpisodeRows) -> Iterator[np.ndarray]:
    """Yields a row of zeros for the reset and then the actions, one-hot if they are Discrete."""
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


def reward_rows(episode: EpisodeRows) -> Iterator[np.ndarray]:
    """Yields a reward of zero for the reset, and then the episode's rewards in blocks."""
    yield np.zeros(1)
    yield from episode.values(REWARDS)


def flag_rows(
    episode: EpisodeRows, first: bool = False, last: bool = False
) -> Iterator[np.ndarray]:
    """Yields T+1 flags in blocks: `first`, then false for each row between, then `last`."""
    yield np.array([first])
    for start in range(1, episode.length, MAX_BLOCK_ROWS):
        yield np.zeros(min(MAX_BLOCK_ROWS, episode.length - start), bool)
    yield np.array([last])
