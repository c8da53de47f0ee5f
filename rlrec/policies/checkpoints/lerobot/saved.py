"""What the files of a LeRobot checkpoint say, read without importing LeRobot or PyTorch."""

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rlrec.base.errors import RlrecError
from rlrec.base.optional import require
from rlrec.base.types import JsonObject

PATTERNS = ("config.json", "model*.safetensors*", "policy_p*processor*")
"""Globs for the files that make up a checkpoint: its settings, weights and processors."""
_PROCESSORS = ("policy_preprocessor.json", "policy_postprocessor.json")


class Feature(NamedTuple):
    """One input of a policy."""

    name: str
    exported_name: str
    """Its name in the training data, which `--rename_map` may have changed into `name`."""
    shape: tuple[int, ...]
    is_image: bool


class Saved(NamedTuple):
    """The settings of a LeRobot checkpoint that decide whether it fits an environment."""

    algorithm: str
    inputs: list[Feature]
    action_shape: tuple[int, ...]
    action_statistics: list[Path]
    longest_chunk: int
    """The most actions that the policy can take from one prediction."""


def companions(config: Path) -> list[Path]:
    """Returns the files that LeRobot reads beside a checkpoint's `config.json`."""
    return sorted(file for each in PATTERNS[1:] for file in config.parent.glob(each))


def read_saved(config: Path, name: str) -> Saved:
    """Reads a checkpoint's settings, and raises if its weights or its processors are missing."""
    folder = config.parent
    if not any(folder.glob(PATTERNS[1])):
        advice = "Merge its adapter into the base model." if any(folder.glob("adapter_*")) else ""
        raise RlrecError(f"{name} has no model.safetensors. {advice or 'Copy the whole folder.'}")
    if missing := [each for each in _PROCESSORS if not (folder / each).is_file()]:
        raise RlrecError(
            f"{name} has no {missing[0]}, so its inputs could not be normalised. If it is from "
            "LeRobot 0.3 or before, convert it with "
            "`python -m lerobot.processor.migrate_policy_normalization`."
        )
    try:
        settings, before, after = (
            json.loads((folder / each).read_bytes()) for each in (config.name, *_PROCESSORS)
        )
        return _saved(folder, settings, before["steps"], after["steps"])
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise RlrecError(
            f"The settings of {name} are not those of a LeRobot policy ({error!r:.100})."
        ) from error


def _saved(
    folder: Path, settings: JsonObject, before: list[JsonObject], after: list[JsonObject]
) -> Saved:
    renames = (step.get("config", {}).get("rename_map", {}) for step in before)
    exported = {new: old for each in renames for old, new in each.items()}
    inputs = [
        Feature(name, exported.get(name, name), tuple(each["shape"]), each["type"] == "VISUAL")
        for name, each in settings["input_features"].items()
    ]
    statistics = [folder / Path(step["state_file"]).name for step in after if "state_file" in step]
    action_shape = tuple(settings["output_features"]["action"]["shape"])
    return Saved(settings["type"], inputs, action_shape, statistics, _longest_chunk(settings))


def _longest_chunk(settings: JsonObject) -> int:
    if settings.get("temporal_ensemble_coeff") is not None or "n_action_steps" not in settings:
        return 1
    if settings["type"] == "diffusion":  # its horizon begins with its oldest observation
        return int(settings["horizon"] - settings["n_obs_steps"] + 1)
    return int(settings.get("chunk_size") or settings["n_action_steps"])


def range_of_actions(saved: Saved) -> np.ndarray | None:
    """Returns the lowest and the highest actions of the training data as two rows, if known."""
    reader = require("safetensors.numpy", "A checkpoint of LeRobot")
    for file in saved.action_statistics:
        statistics = reader.load_file(file)
        if statistics.keys() >= {"action.min", "action.max"}:
            return np.stack([statistics["action.min"], statistics["action.max"]])
    return None
