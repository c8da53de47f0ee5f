"""The attributes of an exported robomimic file, and those of its demonstrations."""

import json
from dataclasses import fields, replace

import h5py
import numpy as np

from rlrec.base.literals import parse_size
from rlrec.base.plain import to_plain
from rlrec.base.types import Json, JsonObject
from rlrec.base.wording import listed
from rlrec.datasets.manifest import Source, recipe_of_source
from rlrec.datasets.provenance import changes_to, distinct
from rlrec.datasets.trims import is_thinned
from rlrec.envs.cameras import DEFAULT_SIZE
from rlrec.envs.families import ROBOSUITE, robosuite_arguments
from rlrec.formats.exchange import input_values
from rlrec.formats.exporting.endings import lacks_final
from rlrec.formats.exporting.imported import stored_value
from rlrec.formats.exporting.job import Job
from rlrec.formats.exporting.reading import EpisodeRows
from rlrec.formats.robomimic.layout import (
    ENV_ARGS,
    EPISODE_META,
    LENGTH,
    LIBERO_SIGNATURE,
    MODEL_FILE,
    TOTAL,
    Original,
    json_object,
    shared_task,
)
from rlrec.values import columns
from rlrec.values.columns import RESET_INFOS, REWARDS, SEEDS, is_episode_path

_ROBOSUITE_TYPE, _GYM_TYPE = 1, 2
_SET_BY_PLAYBACK = ("reward_shaping", "control_freq")
_COUNT, _VERSION = "num_demos", "env_version"


def layout_to_write(job: Job) -> Original | None:
    """Returns the layout of the robomimic files that the dataset was imported from, or None.

    LIBERO's order, with each observation after its action, is kept only if the export can be
    recognised as LIBERO's and has every final observation. Else the usual order is returned.
    """
    if not (job.origin and all("is_after" in each["details"] for each in job.origins)):
        return None
    details: JsonObject = {"is_after": False} | job.imported_details
    original = Original(**{f.name: details[f.name] for f in fields(Original) if f.name in details})
    if not any(each["details"]["is_after"] for each in job.origins):
        return original
    signature = LIBERO_SIGNATURE & original.file_attributes.keys()
    notes = job.contents.manifest.notes
    is_recognisable = not signature or any(_is_single(notes.get(name)) for name in signature)
    if original.is_after and is_recognisable and not lacks_final(job.view).any():
        return original
    job.notes.append(
        "Row t has the observation before action t, which is another order than an import had."
    )
    kept = {name: True for name in original.file_attributes if name not in signature}
    return replace(original, is_after=False, long={}, file_attributes=kept)


def _is_single(value: Json) -> bool:
    """Returns whether a value of `meta` is one value, and not a list or dict of several."""
    return not isinstance(value, list | dict | None)


def file_attributes(job: Job, original: Original | None, rows: int) -> JsonObject:
    """Returns the attributes outside the demonstrations, which have `rows` in all."""
    if original is None:
        env_args = _env_args(job)
        return {TOTAL: rows, ENV_ARGS: env_args} | _for_playback(json_object(env_args))
    notes = job.contents.manifest.notes | {TOTAL: rows, _COUNT: len(job.view)}
    is_as_imported = isinstance(notes.get(ENV_ARGS), str) and not is_thinned(job.contents)
    if ENV_ARGS in original.file_attributes and not is_as_imported:
        notes[ENV_ARGS] = _env_args(job)
    found = {name: notes.get(name) for name in original.file_attributes}
    if unfit := [name for name, value in found.items() if not _is_single(value)]:
        job.notes.append(f"The dataset's meta has no single value for {listed(unfit)}.")
    types = original.types
    return {n: _in_dtype(v, types.get(f"@@{n}")) for n, v in found.items() if n not in unfit}


def _for_playback(env_args: JsonObject) -> JsonObject:
    """Returns the attributes from which robosuite's own playback makes its environment, if any."""
    if env_args.get("type") != _ROBOSUITE_TYPE:
        return {}
    name, arguments = env_args["env_name"], env_args.get("env_kwargs", {})
    free = {key: value for key, value in arguments.items() if key not in _SET_BY_PLAYBACK}
    return {"env": name, "env_info": json.dumps({"env_name": name} | free)}


def write_attributes(
    group: h5py.Group, root: h5py.Group, attributes: JsonObject, original: Original | None
) -> None:
    """Writes HDF5 attributes to `group`.

    An imported attribute named OWNER@NAME goes back to the member OWNER of `root`, if that exists.
    """
    owners = original.owners if original else {}
    for name, value in attributes.items():
        if (owner := owners.get(name)) is None:
            group.attrs[name] = value
        elif not owner or owner in root:
            root[owner or "."].attrs[name.removeprefix(f"{owner}@")] = value


class DemoAttributes:
    """Gives a demonstration its length, its task, and the attributes that it was imported with."""

    def __init__(self, job: Job, original: Original | None, file_attributes: JsonObject) -> None:
        self._original, self._shared_task = original, shared_task(file_attributes)
        self.columns = {name: f"{RESET_INFOS}/{name}" for name in (MODEL_FILE, EPISODE_META)}
        """The column of each attribute, by its name."""
        self.columns["seed"] = SEEDS
        if original:
            self.columns |= {
                name: path
                for path, name in job.imported_names.items()
                if name in original.attributes and is_episode_path(path)
            }

    def of(self, episode: EpisodeRows, task: str) -> JsonObject:
        """Returns the attributes of the demonstration that holds this episode."""
        original, attributes = self._original, {}
        for name, path in self.columns.items():
            if (value := stored_value(episode.row, path)) is None:
                continue
            value = _in_dtype(value, original.types.get(f"@{name}") if original else None)
            attributes[name] = json.dumps(value) if isinstance(value, dict | list) else value
        notes = json_object(attributes.get(EPISODE_META))
        if task and task != notes.get("lang", self._shared_task if original else None):
            attributes[EPISODE_META] = json.dumps(notes | {"lang": task})
        if original is None or LENGTH in original.attributes:
            attributes[LENGTH] = episode.length + (1 if original and original.is_after else 0)
        return attributes


def _in_dtype(value: object, kind: list[Json] | None) -> object:
    """Returns an attribute in the dtype that it was imported with, unless that changes it."""
    if not (kind or isinstance(value, tuple)):
        return value
    given, dtype = np.asarray(value), np.dtype(kind[0] if kind else object)
    if given.dtype.kind == "U" and given.shape:
        return np.char.encode(given) if dtype.kind == "S" else given.astype(object)
    if given.dtype.kind not in "biuf" or dtype.kind not in "biuf":
        return value
    is_same = np.array_equal(given.astype(dtype), given, equal_nan=True)
    return given.astype(dtype) if is_same else given


def _env_args(job: Job) -> str:
    """Returns robomimic's `env_args`: the JSON from which it makes the environment for rollouts.

    An imported dataset gets its original `env_args` back, unless --every changed its rate. If the
    dataset has several environments, or wrappers or filters that robomimic would not apply, the
    environment's name is left empty, so that a rollout fails instead of running in the wrong one.
    """
    manifest = job.contents.manifest
    recipes = map(recipe_of_source, manifest.sources)
    (name, arguments), *others = distinct((each.env, to_plain(each.env_args)) for each in recipes)
    stored = input_values(manifest.meta.get(ENV_ARGS))
    if imported := list(filter(None, map(json_object, stored))):
        agreed = {k: v for k, v in imported[0].items() if all(e.get(k) == v for e in imported)}
        do_agree = all(each.keys() - agreed.keys() <= {_VERSION} for each in imported)
        if do_agree and not others and not is_thinned(job.contents):
            return json.dumps(agreed) if len(stored) > 1 else str(stored[0])
    env_changes = {each for source in manifest.sources for each in _changes_to_env(source)}
    if others or imported or (name and env_changes):
        count = max(len(imported), 1 + len(others))
        changed = f"adds {listed(sorted(env_changes))} to it"
        cause = f"has {count:,} environments" if count > 1 else changed
        job.notes.append(
            f"`env_args` names no environment, since the dataset {cause}. Train with rollouts "
            "off, and evaluate in the dataset's `make_env()`."
        )
        name, arguments = "", {}
    if name.startswith(ROBOSUITE):
        return json.dumps(_of_robosuite(job, name.removeprefix(ROBOSUITE)))
    return json.dumps({"env_name": name, "type": _GYM_TYPE, "env_kwargs": arguments})


def _of_robosuite(job: Job, task: str) -> JsonObject:
    """Returns the `env_args` of a robosuite task, with the cameras that the dataset has."""
    recipe = recipe_of_source(job.contents.manifest.sources[0])
    arguments = robosuite_arguments(task, recipe.env_args)
    arguments.pop("render_mode", None)
    if recipe.cameras:
        width, height = parse_size(recipe.pixel_size) if recipe.pixel_size else DEFAULT_SIZE
        arguments |= {"camera_names": recipe.cameras, "camera_widths": width}
        arguments["camera_heights"] = height
    if not recipe.sim_state:
        job.notes.append("To play it back in robosuite, first run `rlrec replay --sim-state`.")
    return {"env_name": task, "type": _ROBOSUITE_TYPE, "env_kwargs": arguments}


def _changes_to_env(source: Source) -> list[str]:
    """Returns the options and filters that make recorded steps differ from the plain env's."""
    recipe = recipe_of_source(source)
    options = {
        "--wrapper": recipe.wrappers,
        "--action-repeat": recipe.action_repeat != 1,
        "--preset": recipe.preset,
        "--reset-option": recipe.reset_options,
        "--reset-options-from": recipe.reset_options_from,
        "--pixels": recipe.env.startswith(ROBOSUITE) and recipe.pixels and not recipe.cameras,
    }
    found = [flag for flag, is_set in options.items() if is_set]
    roots = (columns.OBSERVATIONS, columns.ACTIONS, REWARDS)
    return found + [change for root in roots for change in changes_to([source], root)]
