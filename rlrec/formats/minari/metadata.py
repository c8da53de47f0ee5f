"""What a Minari dataset says of itself. Nothing that it names is imported."""

import json
import os
import re
from typing import Any

import numpy as np
from gymnasium import spaces

from rlrec.base.errors import RlrecError, warn
from rlrec.base.plain import to_plain
from rlrec.base.wording import listed
from rlrec.datasets.manifest import Source
from rlrec.datasets.provenance import changes_to
from rlrec.formats import exchange
from rlrec.formats.exporting.job import Job
from rlrec.formats.importing.source import unknown_source
from rlrec.formats.minari.files import HDF5_FILE
from rlrec.stores.hdf5 import open_file
from rlrec.values.columns import REWARDS
from rlrec.values.spaces import space_from_json

SPECS = ("env_spec", "eval_env_spec")
_PEOPLE = ("author", "author_email")
_SCORES = ("ref_min_score", "ref_max_score")
# These describe the files, and so are written anew.
_OF_THE_STORAGE = {
    "minari_version", "data_format", "jpeg_encoding", "observation_space", "action_space",
    "total_episodes", "total_steps", "dataset_size", "flatten_observation", "flatten_action",
    exchange.PROVENANCE, *SPECS,
}  # fmt: skip
_KNOWN_VERSIONS = re.compile(r"\D*0\.[0-6]\b")


def read_metadata(folder: str, name: str) -> dict[str, Any]:
    if os.path.exists(f"{folder}/metadata.json"):
        with open(f"{folder}/metadata.json", encoding="utf-8-sig") as file:
            metadata = json.load(file)
    else:  # before Minari 0.5
        with open_file(f"{folder}/{HDF5_FILE}", name) as old:
            metadata = {key: _plain(np.asarray(value).tolist()) for key, value in old.attrs.items()}
    if not _KNOWN_VERSIONS.match(version := str(metadata.get("minari_version") or "0.3")):
        warn(
            f"{name} is from Minari {version}, and rlrec knows 0.3 to 0.6. If it is refused, "
            "upgrade rlrec."
        )
    return metadata


def _plain(value: Any) -> Any:
    return value.decode() if isinstance(value, bytes) else value


def descriptions(metadata: dict[str, Any]) -> dict[str, Any]:
    """For a dataset's `meta`. The algorithm becomes the policy's name instead."""
    skipped = {*_OF_THE_STORAGE, "algorithm_name"}
    return to_plain({k: v for k, v in metadata.items() if k not in skipped and v is not None})


def from_descriptions(job: Job) -> dict[str, Any]:
    """A dataset's `meta` as Minari's metadata, with Minari's own fields in their types."""
    meta, skipped = job.contents.manifest.meta, {*_OF_THE_STORAGE, "dataset_id", "%items"}
    found = {key: value for key, value in meta.items() if key not in skipped and value is not None}
    for key in found.keys() & {*_PEOPLE, "requirements"}:
        found[key] = list(dict.fromkeys(_texts(found[key])))
    for key in found.keys() & {"description", "code_permalink", "algorithm_name"}:
        found[key] = "\n".join(_texts(found[key]))
    scores = {key: found.pop(key) for key in _SCORES if key in found}
    if scores and (changing := changes_to(job.contents.manifest.sources, REWARDS)):
        warn(f"The reference scores are left out, since {listed(changing)} changed the rewards.")
    elif not all(isinstance(score, int | float) for score in scores.values()):
        warn(f"The reference scores are left out, since they are not single numbers: {scores}.")
    else:
        found |= scores
    return found


def _texts(value: Any) -> list[str]:
    """`concat` makes a list of the values in which its inputs differ."""
    return (
        [text for each in value for text in _texts(each)] if type(value) is list else [str(value)]
    )


def space_of(described: str | dict[str, Any]) -> Any:
    fields = json.loads(described) if isinstance(described, str) else described
    match fields["type"]:
        case "Dict":
            members = fields["subspaces"].items()
            return spaces.Dict([(key, space_of(member)) for key, member in members])
        case "Tuple":
            return spaces.Tuple(map(space_of, fields["subspaces"]))
        case "Box" | "Discrete" | "MultiDiscrete" | "MultiBinary" | "Text":
            # Minari's fields are rlrec's own, of which its older versions lack some.
            start = 0 if fields["type"] == "Discrete" else None
            return space_from_json({"dtype": "int64", "start": start, "min_length": 1} | fields)
    raise RlrecError(f"The space {fields['type']} is not one of Minari's own. Give --env.")


def source_of(metadata: dict[str, Any]) -> Source:
    source = unknown_source(_recipe_of(metadata), metadata.get("algorithm_name"))
    if specs := {key: metadata[key] for key in SPECS if metadata.get(key)}:
        source["minari_specs"] = {
            k: v if type(v) is str else json.dumps(v) for k, v in specs.items()
        }
    return source


def _recipe_of(metadata: dict[str, Any]) -> dict[str, Any]:
    """The environment's spec, in the words of `collect`."""
    if not (spec := metadata.get("env_spec")):
        return {}
    spec = json.loads(spec) if isinstance(spec, str) else spec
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
