"""Spaces as Minari's metadata describes them."""

from typing import Any

from gymnasium import spaces

from rlrec.base.wording import listed
from rlrec.formats.exchange import minari_keys
from rlrec.formats.exporting import fit
from rlrec.formats.exporting.job import Job
from rlrec.values.columns import JSON, OBSERVATIONS, TEXT, final_path
from rlrec.values.spaces import CustomSpace, members, space_to_json


def serialise(job: Job, space: Any, path: str) -> dict[str, Any]:
    if (inside := members(space)) is not None:
        return _serialise_members(job, space, inside, path)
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


def _serialise_members(job: Job, space: Any, inside: dict[Any, Any], path: str) -> dict[str, Any]:
    if not inside:
        fit.refuse_leaf(job, path, "is empty")
    parts = {key: serialise(job, each, f"{path}/{name}") for key, (name, each) in inside.items()}
    if isinstance(space, spaces.Tuple):
        return {"type": "Tuple", "subspaces": list(parts.values())}
    names = minari_keys(space)
    if renamed := [f"{key!r} as {name!r}" for key, name in names.items() if key != name]:
        job.notes.append(f"HDF5 cannot hold every key, so {path} has {listed(renamed)}.")
    return {"type": "Dict", "subspaces": {names[key]: part for key, part in parts.items()}}


def _text_space(job: Job, path: str) -> dict[str, Any]:
    """The smallest that holds every row."""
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
