"""Minari's metadata, with its spaces, read and written. Nothing that it names is imported."""

import json
import os
import re
from collections.abc import Hashable

import numpy as np
from gymnasium import spaces

from rlrec.base.errors import RlrecError, warn
from rlrec.base.plain import to_plain
from rlrec.base.types import JsonObject
from rlrec.base.wording import listed
from rlrec.datasets.manifest import Source
from rlrec.datasets.provenance import changes_to
from rlrec.formats import exchange
from rlrec.formats.exchange import input_values, minari_keys
from rlrec.formats.exporting import fit
from rlrec.formats.exporting.job import Job
from rlrec.formats.importing.source import unknown_source
from rlrec.formats.minari.files import HDF5_FILE
from rlrec.stores.hdf5 import open_file
from rlrec.values.columns import JSON, OBSERVATIONS, REWARDS, TEXT, final_path
from rlrec.values.spaces import CustomSpace, members, space_from_json, space_to_json
from rlrec.values.types import Space

SPECS = ("env_spec", "eval_env_spec")
_PEOPLE = ("author", "author_email")
_SCORES = ("ref_min_score", "ref_max_score")
# The fields that describe the files, which an export writes anew.
_STORAGE_FIELDS = {
    "minari_version", "data_format", "jpeg_encoding", "observation_space", "action_space",
    "total_episodes", "total_steps", "dataset_size", "flatten_observation", "flatten_action",
    exchange.PROVENANCE, *SPECS,
}  # fmt: skip
_KNOWN_VERSIONS = re.compile(r"\D*0\.[0-6]\b")


def read_metadata(folder: str, name: str) -> JsonObject:
    if os.path.exists(f"{folder}/metadata.json"):
        with open(f"{folder}/metadata.json", encoding="utf-8-sig") as file:
            metadata: JsonObject = json.load(file)
    else:  # before Minari 0.5
        with open_file(f"{folder}/{HDF5_FILE}", name) as old:
            metadata = {
                key: _decoded(np.asarray(value).tolist()) for key, value in old.attrs.items()
            }
    if not _KNOWN_VERSIONS.match(version := str(metadata.get("minari_version") or "0.3")):
        warn(
            f"{name} is from Minari {version}, and rlrec knows 0.3 to 0.6. If it is refused, "
            "upgrade rlrec."
        )
    return metadata


def _decoded(value: object) -> object:
    return value.decode() if isinstance(value, bytes) else value


def descriptions(metadata: JsonObject) -> JsonObject:
    """Returns the fields of Minari's metadata that go into a dataset's `meta`."""
    skipped = {*_STORAGE_FIELDS, "algorithm_name"}
    kept = {k: v for k, v in metadata.items() if k not in skipped and v is not None}
    return dict(to_plain(kept))


def from_descriptions(job: Job) -> JsonObject:
    """Returns a dataset's `meta` as Minari's metadata, with Minari's fields in their types."""
    meta, skipped = job.contents.manifest.meta, {*_STORAGE_FIELDS, "dataset_id", "%items"}
    found = {key: value for key, value in meta.items() if key not in skipped and value is not None}
    for key in found.keys() & {*_PEOPLE, "requirements"}:
        found[key] = list(dict.fromkeys(map(str, input_values(found[key]))))
    for key in found.keys() & {"description", "code_permalink", "algorithm_name"}:
        found[key] = "\n".join(map(str, input_values(found[key])))
    scores = {key: found.pop(key) for key in _SCORES if key in found}
    if scores and (changing := changes_to(job.contents.manifest.sources, REWARDS)):
        warn(f"The reference scores are left out, since {listed(changing)} changed the rewards.")
    elif not all(isinstance(score, int | float) for score in scores.values()):
        warn(f"The reference scores are left out, since they are not single numbers: {scores}.")
    else:
        found |= scores
    return found


def space_of(described: str | JsonObject) -> Space:
    """Returns the space that Minari's metadata describes, as a dict or as JSON text."""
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


def source_of(metadata: JsonObject) -> Source:
    """Returns the manifest's entry for the environment and algorithm in Minari's metadata."""
    source = unknown_source(_recipe_of(metadata), metadata.get("algorithm_name"))
    if specs := {key: metadata[key] for key in SPECS if metadata.get(key)}:
        source["minari_specs"] = {
            k: v if type(v) is str else json.dumps(v) for k, v in specs.items()
        }
    return source


def _recipe_of(metadata: JsonObject) -> JsonObject:
    """Returns the environment's spec in Minari's metadata as a stored recipe."""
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


def _wrapper(spec: JsonObject) -> str:
    """Returns a wrapper of Gymnasium's spec as --wrapper names it: `module:Name(arguments)`."""
    arguments = ", ".join(f"{key}={value!r}" for key, value in (spec["kwargs"] or {}).items())
    return f"{spec['entry_point']}({arguments})" if arguments else spec["entry_point"]


def describe_space(job: Job, space: Space, path: str) -> JsonObject:
    """Returns the space of the column at `path` as Minari's metadata describes it."""
    if (inside := members(space)) is not None:
        return _describe_members(job, space, inside, path)
    kind = job.view.schema[path]
    if isinstance(space, CustomSpace) and kind.dtype == TEXT:
        job.notes.append(f"Minari has no {space.name}, so {path} is described as Text.")
        return _text_space(job, path)
    if kind.dtype == JSON or isinstance(space, CustomSpace):
        fit.refuse_leaf(job, path, f"is in a space that Minari lacks, {space}")
    if isinstance(space, spaces.Box):
        bounds = {"low": space.low.tolist(), "high": space.high.tolist()}
        return {"type": "Box", "dtype": space.dtype.name, "shape": list(space.shape), **bounds}
    return space_to_json(space)  # Minari's fields for the others are rlrec's own


def _describe_members(
    job: Job, space: Space, inside: dict[Hashable, tuple[str, Space]], path: str
) -> JsonObject:
    """Returns a Dict or Tuple space, whose members are `inside`, as Minari describes it."""
    if not inside:
        fit.refuse_leaf(job, path, "is empty")
    parts = {
        key: describe_space(job, each, f"{path}/{name}") for key, (name, each) in inside.items()
    }
    if not isinstance(space, spaces.Dict):
        return {"type": "Tuple", "subspaces": list(parts.values())}
    names = minari_keys(space)
    if renamed := [f"{key!r} as {name!r}" for key, name in names.items() if key != name]:
        job.notes.append(f"HDF5 cannot hold every key, so {path} has {listed(renamed)}.")
    return {"type": "Dict", "subspaces": {names[key]: part for key, part in parts.items()}}


def _text_space(job: Job, path: str) -> JsonObject:
    """Returns the description of the smallest Text space that holds every row of a column."""
    characters: set[str] = set()
    longest = 1
    paths = [path, final_path(path)] if path.startswith(OBSERVATIONS) else [path]
    for _, block in job.view.blocks(paths):
        for column in block.values():
            texts = set(column.values)
            characters.update(*texts)
            longest = max(longest, *map(len, texts))
    charset = "".join(sorted(characters))
    return {"type": "Text", "max_length": longest, "min_length": 0, "charset": charset}
