"""A folder with an npz file for each episode, as dreamerv3-torch reads it."""

import numpy as np

from rlrec.formats.exporting import fit, world_model
from rlrec.formats.exporting.endings import settle_endings
from rlrec.formats.exporting.episodes import each_episode
from rlrec.formats.exporting.job import Job
from rlrec.stores.array_files import Pieces, write_npy
from rlrec.values.columns import ACTIONS, REWARDS

_RESERVED = ("action", "reward", "discount", "is_first", "is_last", "is_terminal")


def write(job: Job) -> None:
    names = _observation_names(job)
    fit.need_scalar_rewards(job)
    fit.need_agent_actions(job)
    settle_endings(job)
    job.keep()
    for episode in each_episode(job, [*names, ACTIONS, REWARDS]):
        columns: dict[str, Pieces] = {}
        for path, name in names.items():
            rows = episode.with_final(path)
            is_image = fit.is_image(job.view.schema[path])
            columns[name] = map(fit.channels_last, rows) if is_image else rows
        terminated = episode.terminated
        terminals = world_model.flags(episode, last=terminated)
        columns |= {
            "action": world_model.actions(job, episode),
            "reward": world_model.rewards(episode),
            "discount": ((~piece).astype(np.float32) for piece in terminals),
            "is_first": world_model.flags(episode, first=True),
            "is_last": world_model.flags(episode, last=True),
            "is_terminal": world_model.flags(episode, last=terminated),
        }
        with world_model.episode_file(job, episode) as archive:
            for name, pieces in columns.items():
                write_npy(archive, name, episode.length + 1, pieces)


def _observation_names(job: Job) -> dict[str, str]:
    """The picture is `image`, a sole vector is `state`, and other leaves keep their keys."""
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
    if image := world_model.main_image(job):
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
