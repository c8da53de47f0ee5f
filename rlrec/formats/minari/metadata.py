"""What a Minari dataset says of itself. Nothing that it names is imported."""

import json
import os
from typing import Any

import h5py
import numpy as np
from gymnasium import spaces

from rlrec.base.errors import RlrecError
from rlrec.base.plain import to_plain
from rlrec.formats.minari.files import HDF5_FILE
from rlrec.values.spaces import space_from_json

_DESCRIPTIONS = (
    "dataset_id",
    "description",
    "author",
    "author_email",
    "code_permalink",
    "requirements",
    "ref_min_score",
    "ref_max_score",
)


def read_metadata(folder: str) -> dict[str, Any]:
    if os.path.exists(f"{folder}/metadata.json"):
        with open(f"{folder}/metadata.json") as file:
            return json.load(file)
    with h5py.File(f"{folder}/{HDF5_FILE}", "r", locking=False) as old:  # before Minari 0.5
        return {key: np.asarray(value).tolist() for key, value in old.attrs.items()}


def descriptions(metadata: dict[str, Any]) -> dict[str, Any]:
    return to_plain({key: metadata[key] for key in _DESCRIPTIONS if metadata.get(key) is not None})


def space_of(described: dict[str, Any]) -> Any:
    match described["type"]:
        case "Dict":
            members = described["subspaces"].items()
            return spaces.Dict([(key, space_of(member)) for key, member in members])
        case "Tuple":
            return spaces.Tuple(map(space_of, described["subspaces"]))
        case "Box" | "Discrete" | "MultiDiscrete" | "MultiBinary" | "Text":
            return space_from_json(described)  # Minari's fields are rlrec's own
    raise RlrecError(f"The space {described['type']} is not one of Minari's own. Give --env.")


def recipe_of(metadata: dict[str, Any]) -> dict[str, Any]:
    """The environment's spec, in the words of `collect`."""
    if not metadata.get("env_spec"):
        return {}
    spec = json.loads(metadata["env_spec"])
    recipe = {
        "env": spec["id"],
        "env_args": to_plain(spec.get("kwargs")),
        "wrappers": [_wrapper(each) for each in spec.get("additional_wrappers") or ()],
    }
    recipe = {key: value for key, value in recipe.items() if value}
    return recipe | {"max_episode_steps": spec.get("max_episode_steps") or 0}


def _wrapper(spec: dict[str, Any]) -> str:
    arguments = ", ".join(f"{key}={value!r}" for key, value in (spec["kwargs"] or {}).items())
    return f"{spec['entry_point']}({arguments})" if arguments else spec["entry_point"]
