"""A Minari dataset's folder, with its episodes in HDF5."""

import json
import os
import re
import shlex
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from rlrec.base.errors import RlrecError, UsageError
from rlrec.base.keys import unescape
from rlrec.base.plain import from_plain
from rlrec.base.types import JsonObject
from rlrec.base.wording import listed
from rlrec.datasets.labels import step_tasks
from rlrec.datasets.manifest import recipe_of_source
from rlrec.formats import exchange
from rlrec.formats.exporting.endings import settle_endings
from rlrec.formats.exporting.features import reward_dtype
from rlrec.formats.exporting.imported import stored_value
from rlrec.formats.exporting.job import Job
from rlrec.formats.exporting.reading import EpisodeRows, each_episode
from rlrec.formats.exporting.splits import draw_split_columns
from rlrec.formats.minari.env_spec import env_specs
from rlrec.formats.minari.files import METADATA, OPTIONS, STATISTICS
from rlrec.formats.minari.metadata import describe_space, from_descriptions
from rlrec.options.recipe import Recipe
from rlrec.stores.array_files import new_hdf5, write_hdf5
from rlrec.values.columns import (
    ACTIONS,
    FINAL_OBSERVATIONS,
    INFOS,
    JSON,
    MINARI_OPTIONS,
    NUMBERS,
    OBSERVATIONS,
    OUTPUT_ROOTS,
    RESET_INFOS,
    RESET_OPTIONS,
    REWARDS,
    SEEDS,
    SOURCES,
    SPLITS,
    STEP_TASKS,
    TASKS,
    TERMINATEDS,
    TRUNCATEDS,
    UNFINISHED,
    Column,
    paths_under,
)
from rlrec.values.jsontext import to_json
from rlrec.values.schema import conform, merge_schemas, paths_feeding, presence

_ID = re.compile(r"([-\w][-\w/]*[-\w]/)?[-\w]+-v\d+")
_SIGNALS = {REWARDS: "rewards", TERMINATEDS: "terminations", TRUNCATEDS: "truncations"}
_MAX_ATTRIBUTE_BYTES = 60_000
_OPTIONS_NOTE = (
    "Some reset options are not text or numbers, so Minari's episode metadata lacks them."
)
# Minari refuses a dataset of a later version than its own, and reads raw images from 0.5.4.
_VERSION, _VERSION_WITH_IMAGES = "0.5.0", "0.5.4"


def write(job: Job) -> None:
    """Exports the dataset as a Minari dataset's folder, with its episodes in HDF5."""
    draw_split_columns(job)
    contents = job.contents
    has_images = any(map(exchange.is_minari_image, (job.observations | job.actions).values()))
    metadata: JsonObject = {
        "dataset_id": _dataset_id(job),
        "minari_version": _VERSION_WITH_IMAGES if has_images else _VERSION,
        "data_format": "hdf5",
        "jpeg_encoding": False,
        "observation_space": json.dumps(
            describe_space(job, contents.observation_space, OBSERVATIONS)
        ),
        "action_space": json.dumps(describe_space(job, contents.action_space, ACTIONS)),
        "algorithm_name": ", ".join(
            dict.fromkeys(source["policy"]["name"] for source in contents.manifest.sources)
        ),
    }
    settle_endings(job)
    metadata |= from_descriptions(job) | env_specs(job)
    infos = _Infos(job)
    kept = job.paths(INFOS, RESET_INFOS, RESET_OPTIONS, SEEDS, UNFINISHED, SOURCES, NUMBERS, TASKS)
    job.report_left_out([*kept, *job.paths(STEP_TASKS, SPLITS), *infos.outputs])

    # One folder named `data` under a name that is no id breaks Minari's listing of the whole
    # root. So it is hidden until it is whole, in case this process is killed.
    folder = f"{job.path}/.data"
    os.makedirs(folder)
    _write_episodes(job, f"{folder}/main_data.hdf5", infos)
    as_json = [infos.names[path] for path, kind in infos.schema.items() if kind.dtype == JSON]
    metadata |= {
        "total_episodes": len(job.view),
        "total_steps": job.view.steps,
        "dataset_size": round(os.path.getsize(f"{folder}/main_data.hdf5") / 1e6, 1),
        exchange.PROVENANCE: exchange.provenance(job.contents, as_json),
    }
    with open(f"{folder}/metadata.json", "w") as file:
        json.dump(metadata, file)
    os.rename(folder, f"{job.path}/data")


def _dataset_id(job: Job) -> str:
    """Returns the output's Minari id, which is its path under Minari's root or its name."""
    parent, name = os.path.split(os.path.abspath(job.output.name.path))
    path, root = Path(parent).resolve() / name, Path(exchange.minari_root()).resolve()
    dataset_id, setting = name, f", with MINARI_DATASETS_PATH={shlex.quote(parent)}"
    if root in path.parents:
        dataset_id, setting = path.relative_to(root).as_posix(), ""
    if not _ID.fullmatch(dataset_id) or "data" in dataset_id.split("/"):
        raise UsageError(
            f"{dataset_id!r} is not a Minari id. Name the output ROOT/NAME-v0, or "
            "ROOT/NAMESPACE/NAME-v0, in letters, digits, - and _. A namespace has two "
            "characters or more, and is not `data`."
        )
    job.loader = f"minari.load_dataset({dataset_id!r}){setting}"
    return dataset_id


class _Infos:
    """The reset infos, the steps' infos and the policy's outputs as columns of T+1 rows."""

    def __init__(self, job: Job) -> None:
        schema = job.view.schema
        self._of_steps = {path: schema[path] for path in job.paths(INFOS)}
        self.metadata = {
            path: "/".join(str(unescape(key)) for key in path.split("/")[3:])
            for path in job.paths(METADATA)
            if path.removeprefix(METADATA) not in ("", "/source", "/number")  # rlrec's own names
        }
        """Maps the path of each reset info that was a Minari episode's attribute to its name."""
        resets = [path for path in job.paths(RESET_INFOS) if path not in self.metadata]
        of_resets = {_reset_as_info(path): schema[path] for path in resets}
        # Earlier imports have the reset options here too. They go where Minari keeps them.
        of_resets.pop(_reset_as_info(MINARI_OPTIONS), None)
        self.schema = merge_schemas([of_resets, self._of_steps])
        self.names = {
            path: exchange.MINARI_ALL_INFOS if path == INFOS else path for path in self.schema
        }
        is_taken = paths_under(self.schema, exchange.MINARI_OUTPUTS)
        self.outputs = [] if is_taken else job.paths(*OUTPUT_ROOTS)
        for path in self.outputs:
            self.schema[path], self.names[path] = schema[path], f"{exchange.MINARI_OUTPUTS}/{path}"
        if self.outputs:
            job.notes.append(
                f"The policy's outputs are in {exchange.MINARI_OUTPUTS}, where row t belongs to "
                "action t. The last of the T+1 rows is blank."
            )
        if filled := [self.names[path] for path, kind in self.schema.items() if kind.masked]:
            job.notes.append(f"Zeros or empty text fill the rows that lack {listed(filled)}.")

    def columns(self, episode: EpisodeRows, path: str) -> Iterator[Column]:
        """Yields the T+1 rows of an info or of a policy output, in blocks."""
        wanted = {path: self.schema[path]}
        if path in self.outputs:
            yield from (block[path] for block in episode.blocks([path]))
            yield conform({}, 1, wanted)[path]
            return
        reset = {_reset_as_info(p): episode.row[p] for p in paths_under(episode.row, RESET_INFOS)}
        yield conform(reset, 1, wanted)[path]
        for block in episode.blocks([*paths_feeding(self._of_steps, [path]), TERMINATEDS]):
            yield conform(block, len(block[TERMINATEDS].values), wanted)[path]


def _reset_as_info(path: str) -> str:
    return INFOS + path.removeprefix(RESET_INFOS)


def _write_episodes(job: Job, path: str, infos: _Infos) -> None:
    contents = job.contents
    observations, actions = (
        dict(exchange.minari_names(space, root, root, "_index_", escaped=True))
        for space, root in (
            (contents.observation_space, OBSERVATIONS),
            (contents.action_space, ACTIONS),
        )
    )
    rewards = reward_dtype(job)
    recipes = [recipe_of_source(source) for source in contents.manifest.sources]
    statistics = job.imported_details.get("statistics", ())
    with new_hdf5(path) as file:
        paths = [*observations, *actions, *_SIGNALS, *job.paths(INFOS), *infos.outputs]
        for episode in each_episode(job, paths):
            group, steps = file.create_group(f"episode_{episode.index}"), episode.length
            recipe = recipes[episode.row[SOURCES].values[0]]
            attributes = _metadata(episode, infos) | _attributes(episode, recipe)
            group.attrs.update(attributes | _reset_options(job, episode, recipe))
            for own, name in observations.items():
                write_hdf5(group, name, steps + 1, episode.with_final(own))
            for own, name in (actions | _SIGNALS).items():
                pieces = episode.values(own)
                if own == REWARDS:
                    pieces = (each.astype(rewards, copy=False) for each in pieces)
                write_hdf5(group, name, steps, pieces)
            if statistics:
                earned = np.concatenate(list(episode.values(REWARDS)))
                group.attrs.update(
                    {n: float(f(earned)) for n, f in STATISTICS.items() if n in statistics}
                )
            if STEP_TASKS in job.view.schema:
                tasks = step_tasks(job.view, *job.view.offsets[episode.index :][:2].tolist())
                if (tasks != tasks[0]).any():
                    write_hdf5(group, exchange.MINARI_STEP_TASKS, steps, [tasks])
            group.create_group(INFOS)
            for own, name in infos.names.items():
                values = (column.values for column in infos.columns(episode, own))
                write_hdf5(group, name, steps + 1, values)
                if infos.schema[own].masked:
                    masks = map(presence, infos.columns(episode, own))
                    write_hdf5(group, f"{exchange.MINARI_MASKS}/{name}", steps + 1, masks)


def _metadata(episode: EpisodeRows, infos: _Infos) -> dict[str, object]:
    """Returns the attributes that an episode was imported with, as JSON if HDF5 needs that."""
    found: dict[str, object] = {}
    for path, name in infos.metadata.items():
        if (value := stored_value(episode.row, path)) is not None:
            try:
                found |= dict(_flattened(name, value))
            except ValueError:
                is_texts = type(value) is list and all(type(each) is str for each in value)
                found[name] = value if is_texts or isinstance(value, str) else to_json(value)
    return found


def _attributes(episode: EpisodeRows, recipe: Recipe) -> dict[str, object]:
    """Returns the HDF5 attributes of an episode: Minari's own, and those that rlrec adds."""
    row = episode.row
    attributes = {"id": episode.index, "total_steps": episode.length}
    # Minari's readers reset one environment with the seed. That does not repeat a batched episode.
    if presence(row[SEEDS])[0] and not recipe.vector:
        attributes["seed"] = row[SEEDS].values[0]
    if NUMBERS in row and presence(row[NUMBERS])[0]:
        attributes["number"] = row[NUMBERS].values[0]
    splits = {
        path.removeprefix(f"{SPLITS}/"): bool(row[path].values[0])
        for path in paths_under(row, SPLITS)
        if presence(row[path])[0]
    }
    optional = {
        exchange.MINARI_SPLITS: json.dumps(splits) if splits else None,
        "task": row[TASKS].values[0] if TASKS in row else None,
        "unfinished": row[UNFINISHED].values[0],
        "source": row[SOURCES].values[0],
        exchange.MINARI_NO_FINAL: not all(
            presence(row[path])[0] for path in paths_under(row, FINAL_OBSERVATIONS)
        ),
    }
    return attributes | {name: value for name, value in optional.items() if value}


def _reset_options(job: Job, episode: EpisodeRows, recipe: Recipe) -> dict[str, object]:
    """Returns an episode's reset options as attributes: Minari's own, and one of JSON."""
    row = episode.row
    stored = (row[path] for path in (RESET_OPTIONS, MINARI_OPTIONS) if path in row)
    text = next((each.values[0] for each in stored if each.is_json and each.values[0]), None)
    attributes = {exchange.MINARI_RESET_OPTIONS: text} if text else {}
    try:
        options = from_plain(json.loads(text)) if text else dict(recipe.reset_options)
        return attributes | dict(_flattened(OPTIONS, options))
    except (RlrecError, ValueError):
        if _OPTIONS_NOTE not in job.notes:
            job.notes.append(_OPTIONS_NOTE)
        return attributes


def _flattened(name: str, value: object) -> Iterator[tuple[str, object]]:
    """Yields the leaves of nested dicts by name. Raises ValueError if HDF5 cannot hold one."""
    if isinstance(value, dict):
        for key, member in value.items():
            yield from _flattened(f"{name}/{key}", member)
        return
    array = np.asarray(value)
    is_text = isinstance(value, str) and value.isprintable()
    if not (is_text or (array.dtype.kind in "biuf" and array.nbytes < _MAX_ATTRIBUTE_BYTES)):
        raise ValueError(f"{name} is no attribute")
    yield name, value
