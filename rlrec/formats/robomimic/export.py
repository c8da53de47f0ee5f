"""robomimic's HDF5 file, with a group for each demonstration."""

import itertools
import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from rlrec.base.threads import in_threads
from rlrec.base.wording import counted, listed
from rlrec.datasets.manifest import Source
from rlrec.datasets.provenance import changes_to, distinct
from rlrec.formats.exchange import PROVENANCE, provenance_of_meta
from rlrec.formats.exporting import demonstrations, fit, sim_states
from rlrec.formats.exporting.endings import settle_if_any_final
from rlrec.formats.exporting.episodes import EpisodeRows, each_episode
from rlrec.formats.exporting.features import ARRAY, Convention, Feature, features_of, paths_of
from rlrec.formats.exporting.job import Job
from rlrec.stores import codecs
from rlrec.stores.array_files import new_hdf5, write_hdf5
from rlrec.values import columns
from rlrec.values.columns import REWARDS, SEEDS, TERMINATEDS, TRUNCATEDS
from rlrec.values.schema import presence

VALIDATION = 0.1
ENV_ARGS, MODEL_FILE, EPISODE_META, STATES = "env_args", "model_file", "ep_meta", "states"
FLAT = "flat"
"""robomimic's key for an observation that is one vector."""
_GYM_TYPE = 2
_CONVENTION = Convention(FLAT, "actions", "image", "{}_image", "{}_depth")
_FLAGS = {"terminated": TERMINATEDS, "truncated": TRUNCATEDS}
_CHANGING_STEPS = {
    "wrappers": "--wrapper",
    "action_repeat": "--action-repeat",
    "preset": "--preset",
    "reset_options": "--reset-option",
    "reset_options_from": "--reset-options-from",
}
# Where an import has put what it found.
_IMPORTED_STATES = f"{columns.EXTRAS}/{STATES}"
_IMPORTED_ATTRIBUTES = {
    name: f"{columns.RESET_INFOS}/{name}" for name in (MODEL_FILE, EPISODE_META)
}


def write(job: Job) -> None:
    features = features_of(job, _CONVENTION)
    if [each.name for each in features if each.is_action] != [_CONVENTION.action]:
        job.refuse("the actions under another name", "Drop that --key.")
    fit.need_unit_actions(job, features[-1].paths)
    has_finals = settle_if_any_final(job)
    if not has_finals:
        job.notes.append("No episode has its final observation, so next_obs is left out.")
    tasks, rewards = (
        demonstrations.tasks_of(job, are_needed=False),
        demonstrations.reward_paths(job),
    )
    states = _state_paths(job)
    resets = map(sim_states.reset_path, states)
    job.keep([*states, *resets, *_IMPORTED_ATTRIBUTES.values(), SEEDS, columns.TASKS])
    with new_hdf5(job.path) as file:
        file.attrs[PROVENANCE] = provenance_of_meta(demonstrations.kept_meta(job))
        data = file.create_group("data")
        data.attrs.update({"total": job.view.steps, ENV_ARGS: _env_args(job)})
        for episode in each_episode(job, [*paths_of(features), *rewards, *_FLAGS.values()]):
            demo, steps = data.create_group(f"demo_{episode.index}"), episode.length
            demo.attrs.update(_attributes(episode, tasks[episode.index]))
            for feature in features[:-1]:
                _write_observations(demo, feature, episode, has_finals)
            write_hdf5(demo, "actions", steps, _rows(features[-1], episode))
            for name, path in (_FLAGS | dict.fromkeys(rewards, REWARDS)).items():
                write_hdf5(demo, name, steps, episode.values(path))
            ends = episode.blocks(list(_FLAGS.values()))
            dones = (block[TERMINATEDS].values | block[TRUNCATEDS].values for block in ends)
            write_hdf5(demo, "dones", steps, (each.astype(np.int64) for each in dones))
            write_hdf5(demo, STATES, steps, _states(job, episode, states))
        for name, numbers in _masks(job).items():
            file[f"mask/{name}"] = np.array([f"demo_{number}" for number in numbers], "S")
    job.notes.append("`dones` marks truncations too. `terminated` and `truncated` tell them apart.")


def _rows(feature: Feature, episode: EpisodeRows) -> Iterator[np.ndarray]:
    return map(feature.rows, episode.blocks(feature.paths))


def _write_observations(demo: Any, feature: Feature, episode: EpisodeRows, has_final: bool) -> None:
    names, steps = [f"obs/{feature.name}", f"next_obs/{feature.name}"], episode.length
    final = [feature.final_row(episode.row)] * has_final
    if feature.kind == ARRAY:
        write_hdf5(demo, names[0], steps, _rows(feature, episode))
        if has_final:
            pieces = _rows(feature, episode)
            write_hdf5(demo, names[1], steps, itertools.chain([next(pieces)[1:]], pieces, final))
        return
    # The loader draws single frames, so each is a chunk. It is compressed once for both arrays.
    layout = {"chunks": (1, *feature.shape), "compression": codecs.GZIP_LEVEL}
    arrays = [
        demo.create_dataset(name, (steps, *feature.shape), feature.dtype, **layout)
        for name in names[: 1 + has_final]
    ]
    frames = itertools.chain.from_iterable(itertools.chain(_rows(feature, episode), final))
    for number, chunk in enumerate(in_threads(codecs.deflate_array, frames)):
        for array, row in zip(arrays, (number, number - 1)):
            if 0 <= row < steps:
                array.id.write_direct_chunk((row, 0, 0, 0), chunk)


def _state_paths(job: Job) -> list[str]:
    paths = [path for path in sim_states.state_paths(job.contents) if path in sim_states.JOINTS]
    if paths and not any(sim_states.lacks_some(job.contents, path) for path in paths):
        job.notes.append(f"`states` is {' + '.join(paths)}, as they were before each action.")
        return paths
    imported = job.view.schema.get(_IMPORTED_STATES)
    if imported and not (imported.is_text or imported.masked):
        return [_IMPORTED_STATES]
    job.notes.append(
        "`states` is empty, since some steps lack the simulator's state. For MuJoCo, "
        "`rlrec replay --sim-state` adds it."
    )
    return []


def _states(job: Job, episode: EpisodeRows, paths: list[str]) -> Iterator[np.ndarray]:
    first = int(job.view.offsets[episode.index])
    if not paths:
        yield np.zeros((episode.length, 0))
    for start, block in job.view.step_blocks(paths, first, first + episode.length):
        count = len(block[paths[0]].values)
        if paths != [_IMPORTED_STATES]:
            block = {
                p: sim_states.states_before(job.contents, p, start, start + count) for p in paths
            }
        yield np.hstack([column.values.reshape(count, -1) for column in block.values()])


def _attributes(episode: EpisodeRows, task: str) -> dict[str, Any]:
    attributes = {}
    for name, path in (_IMPORTED_ATTRIBUTES | {"seed": SEEDS}).items():
        if (column := episode.row.get(path)) and presence(column)[0]:
            value = column.values[0]
            is_quoted = column.is_json and value.startswith('"')
            attributes[name] = json.loads(value) if is_quoted else value
    if task:
        attributes[EPISODE_META] = json.dumps(
            json_object(attributes.get(EPISODE_META)) | {"lang": task}
        )
    return attributes | {"num_samples": episode.length}


def json_object(text: Any) -> dict[str, Any]:
    """An attribute that should hold one. It is empty if that holds anything else."""
    try:
        found = json.loads(text)
    except (TypeError, ValueError):
        return {}
    return found if isinstance(found, dict) else {}


def _env_args(job: Job) -> str:
    """What robomimic makes the environment of its rollouts from.

    If that would not be the dataset's, the name is empty, so that a rollout fails.
    """
    manifest = job.contents.manifest
    if json_object(imported := manifest.meta.get(ENV_ARGS)):
        return str(imported)
    recipes = [source["recipe"] for source in manifest.sources]
    (name, arguments), *others = distinct(
        (recipe.get("env", ""), recipe.get("env_args", {})) for recipe in recipes
    )
    additions = {each for source in manifest.sources for each in _additions(source)}
    if others or (name and additions):
        cause = f"has {1 + len(others):,}" if others else f"adds {listed(sorted(additions))} to it"
        job.notes.append(
            f"`env_args` names no environment, since the dataset {cause}. Train with rollouts "
            "off, and evaluate in the dataset's `make_env()`."
        )
        name, arguments = "", {}
    return json.dumps({"env_name": name, "type": _GYM_TYPE, "env_kwargs": arguments})


def _additions(source: Source) -> list[str]:
    """What makes a source's steps differ from those of its bare environment."""
    recipe = source["recipe"]
    found = [flag for name, flag in _CHANGING_STEPS.items() if recipe.get(name)]
    roots = (columns.OBSERVATIONS, columns.ACTIONS, REWARDS)
    return found + [change for root in roots for change in changes_to([source], root)]


def _masks(job: Job) -> dict[str, np.ndarray]:
    """The same number of episodes always gives the same split."""
    count, share = len(job.view), job.options.validation
    share = VALIDATION if share is None else share
    held_out = min(max(round(share * count), share > 0), count - 1)
    order = np.random.RandomState(0).permutation(count)
    job.notes.append(f"The mask `valid` has {counted(held_out, 'episode')}, and `train` the rest.")
    return {"train": np.sort(order[held_out:]), "valid": np.sort(order[:held_out])}
