"""The attributes of an exported robomimic file, and those of its demonstrations."""

import json
from typing import Any

import numpy as np

from rlrec.base.wording import listed
from rlrec.datasets.manifest import Source
from rlrec.datasets.provenance import changes_to, distinct
from rlrec.formats.exporting.episodes import EpisodeRows
from rlrec.formats.exporting.job import Job
from rlrec.formats.exporting.spare_rows import stored_value
from rlrec.formats.robomimic.layout import (
    ENV_ARGS,
    EPISODE_META,
    LENGTH,
    MODEL_FILE,
    TOTAL,
    Original,
    json_object,
    shared_task,
)
from rlrec.values import columns
from rlrec.values.columns import RESET_INFOS, REWARDS, SEEDS, is_episode_path

_GYM_TYPE = 2
_CHANGING_STEPS = {
    "wrappers": "--wrapper",
    "action_repeat": "--action-repeat",
    "preset": "--preset",
    "reset_options": "--reset-option",
    "reset_options_from": "--reset-options-from",
}


def file_attributes(job: Job, original: Original | None, rows: int) -> dict[str, Any]:
    """Returns the attributes of the group `data`, whose demonstrations have `rows` in all."""
    if original is None:
        return {TOTAL: rows, ENV_ARGS: _env_args(job)}
    notes = job.contents.manifest.notes | {TOTAL: rows}
    found = {name: notes.get(name) for name in original.file_attributes}
    # `concat` makes a list of the values in which its inputs differ.
    if unfit := [name for name, value in found.items() if isinstance(value, list | dict | None)]:
        job.notes.append(f"The dataset's meta has no single value for {listed(unfit)}.")
    kept = {name: value for name, value in found.items() if name not in unfit}
    return kept | ({ENV_ARGS: _env_args(job)} if ENV_ARGS in unfit else {})


class DemoAttributes:
    """Gives a demonstration its length, its task, and the attributes that it was imported with."""

    def __init__(self, job: Job, original: Original | None) -> None:
        self._original, self._shared_task = original, shared_task(job.contents.manifest.meta)
        self.columns = {name: f"{RESET_INFOS}/{name}" for name in (MODEL_FILE, EPISODE_META)}
        """The column of each attribute, by its name."""
        self.columns["seed"] = SEEDS
        if original and job.origin:
            self.columns |= {
                name: path
                for path, name in job.origin["names"].items()
                if name in original.attributes and is_episode_path(path)
            }

    def of(self, episode: EpisodeRows, task: str) -> dict[str, Any]:
        original, attributes = self._original, {}
        for name, path in self.columns.items():
            if (value := stored_value(episode.row, path)) is None:
                continue
            if original and f"@{name}" in original.types:
                value = _in_dtype(value, original.types[f"@{name}"][0])
            attributes[name] = json.dumps(value) if isinstance(value, dict | list) else value
        notes = json_object(attributes.get(EPISODE_META))
        if task and task != notes.get("lang", self._shared_task if original else None):
            attributes[EPISODE_META] = json.dumps(notes | {"lang": task})
        if original is None or LENGTH in original.attributes:
            attributes[LENGTH] = episode.length + bool(original and original.is_after)
        return attributes


def _in_dtype(value: Any, dtype: str) -> Any:
    """Returns numbers in the dtype that the first demonstration had, unless that changes them."""
    given = np.asarray(value)
    if given.dtype.kind not in "biuf":
        return value
    return given.astype(dtype) if np.array_equal(given.astype(dtype), given) else given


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
