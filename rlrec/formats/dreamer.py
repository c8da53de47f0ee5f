"""A folder with an npz file for each episode, as dreamerv3-torch reads it."""

import itertools

import numpy as np

from rlrec.formats.exporting import fit, sim_states, world_model
from rlrec.formats.exporting.endings import settle_endings
from rlrec.formats.exporting.episodes import each_episode
from rlrec.formats.exporting.features import as_imported
from rlrec.formats.exporting.job import Job
from rlrec.formats.exporting.spare_rows import spare_column
from rlrec.stores.array_files import Pieces, write_npy
from rlrec.values.columns import ACTIONS, EXTRAS, INFOS, OBSERVATIONS, REWARDS, blank, paths_under

_RESERVED = ("action", "reward", "discount", "is_first", "is_last", "is_terminal")


def write(job: Job) -> None:
    imported = _imported_names(job)
    names = {path: imported[path] for path in job.observations if path in imported}
    is_as_imported = len(names) == len(job.observations)
    names = names if is_as_imported else _observation_names(job)
    others = {path: name for path, name in imported.items() if path.startswith((INFOS, EXTRAS))}
    fit.need_scalar_rewards(job)
    fit.need_agent_actions(job)
    settle_endings(job)
    firsts = {path: _first_row_column(job, path) for path in others}
    job.keep([*others, *filter(None, firsts.values())])
    reward = as_imported(job, REWARDS).dtype
    for episode in each_episode(job, [*names, *others, ACTIONS, REWARDS]):
        columns: dict[str, Pieces] = {}
        for path, name in names.items():
            rows = episode.with_final(path)
            is_image = fit.is_image(job.view.schema[path]) and not is_as_imported
            columns[name] = map(fit.channels_last, rows) if is_image else rows
        terminated = episode.terminated
        terminals = world_model.flags(episode, last=terminated)
        columns |= {
            "action": world_model.actions(job, episode),
            "reward": (piece.astype(reward) for piece in world_model.rewards(episode)),
            "discount": ((~piece).astype(np.float32) for piece in terminals),
            "is_first": world_model.flags(episode, first=True),
            "is_last": world_model.flags(episode, last=True),
            "is_terminal": world_model.flags(episode, last=terminated),
        }
        for path, name in others.items():
            kind = job.view.schema[path]
            first = episode.row[column].values if (column := firsts[path]) else blank(kind, 1)
            columns[name] = itertools.chain([first.astype(kind.dtype)], episode.values(path))
        with world_model.episode_file(job, episode) as archive:
            for name, pieces in columns.items():
                write_npy(archive, name, episode.length + 1, pieces)


def _imported_names(job: Job) -> dict[str, str]:
    """Returns the name that each numeric column had in the Dreamer files it was imported from."""
    schema, names = job.view.schema, job.origin["names"] if job.origin else {}
    kinds = {path: schema[path] for path in paths_under(schema, OBSERVATIONS, INFOS, EXTRAS)}
    return {
        p: names[p] for p, kind in kinds.items() if p in names and not (kind.is_text or kind.masked)
    }


def _first_row_column(job: Job, path: str) -> str | None:
    """The column that has the reset's row of an info or an extra. None stands for zeros."""
    reset = sim_states.reset_path(path)
    return (
        reset if path.startswith(INFOS) and reset in job.view.schema else spare_column(job, [path])
    )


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
