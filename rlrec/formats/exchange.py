"""The names that exports and imports agree on, so that an exported dataset imports unchanged."""

import json
import os
from collections.abc import Hashable, Iterator

import numpy as np
from gymnasium import spaces

from rlrec.base.keys import escape
from rlrec.base.types import Json, JsonObject
from rlrec.datasets.contents import Contents
from rlrec.values import columns
from rlrec.values.spaces import members
from rlrec.values.types import Space

NEXT_OBSERVATIONS = "next_observations"
PROVENANCE = "rlrec_export"
"""The name under which an export keeps what its format has no place for. Other tools ignore it."""
PARQUET_EPISODE_COLUMNS = {
    columns.SEEDS: "seed",
    columns.UNFINISHED: "unfinished",
    columns.SOURCES: "source",
    columns.NUMBERS: "number",
    columns.FINAL_VALUES: "final_value",
    columns.SPLITS: "split",
}
STEP_TASK_NAMES = {"npz": columns.STEP_TASKS, "parquet": "task", "padded": "step_tasks"}
"""The name of the array with every step's task, for each kind of file that rlrec writes."""
MINARI_STEP_TASKS = "rlrec_tasks"
"""An array of a Minari episode whose task changes, with the task of every step."""
D3RLPY_FINAL_ROWS = "rlrec_final_rows"
"""An attribute, true if a truncated episode's last row holds only its final observation."""
MINARI_OUTPUTS = "infos/policy_outputs"
MINARI_MASKS = "rlrec_masks"
"""A group in a Minari episode whose flags mark the rows in which each info is present."""
MINARI_ALL_INFOS = "infos/%json"
"""The array for infos that are one JSON column. No escaped key of an info has this name."""
MINARI_RESET_OPTIONS = "rlrec_reset_options"
"""An attribute of a Minari episode that holds its reset options as JSON."""
MINARI_SPLITS = "rlrec_splits"
"""An attribute of a Minari episode that maps each split to whether it is a member, as JSON."""
MINARI_NO_FINAL = "final_observation_missing"
D4RL_NEXT_INFOS = "next_infos"
"""The group with the simulator's state after each step. D4RL's `infos` hold the one before it."""
SINGLE_VALUES = "single_values"
"""The key in an origin's details of the names of the arrays that became `meta`."""
TYPES = "types"
"""The key in an origin's details of each array's dtype and the shape of its rows, by its name."""


def provenance(contents: Contents, json_columns: list[str]) -> str:
    """Returns the JSON from which an import restores an export's spaces, sources and `meta`."""
    manifest = contents.manifest
    kept = {"spaces": manifest.spaces, "sources": manifest.sources, "meta": manifest.meta}
    return json.dumps(kept | {"json_columns": json_columns})


def provenance_of_meta(meta: JsonObject) -> str:
    """Returns the JSON that keeps only `meta`, for a format that rearranges the observations."""
    return json.dumps({"meta": meta})


def minari_root() -> str:
    return os.environ.get("MINARI_DATASETS_PATH") or os.path.expanduser("~/.minari/datasets")


def is_minari_image(space: Space) -> bool:
    """Returns whether Minari reads this space's values as JPEG, unless its metadata says not to."""
    return (
        isinstance(space, spaces.Box)
        and space.dtype == np.uint8
        and len(space.shape) in (2, 3)
        and min(space.shape[:2]) >= 32
        and bool((space.low == 0).all() and (space.high == 255).all())
    )


def minari_keys(space: spaces.Dict) -> dict[Hashable, str]:
    """Returns the exported name of each key of a Dict. All are escaped if HDF5 cannot hold one."""
    fit_hdf5 = all(
        isinstance(key, str) and key not in ("", ".") and "/" not in key and key.isprintable()
        for key in space.spaces
    )
    return {key: key if fit_hdf5 else escape(key) for key in space.spaces}


def minari_names(
    space: Space, path: str, name: str, index: str, escaped: bool
) -> Iterator[tuple[str, str]]:
    """Yields the column path of each leaf of a space, with the name of its array in Minari.

    `path` and `name` are those of the space itself. `index` is put before the number of a Tuple's
    member, and `escaped` says whether a Dict's keys are named by `minari_keys`.
    """
    inside = members(space)
    if inside is None:
        yield path, name
        return
    names = {key: f"{index}{key}" if isinstance(space, spaces.Tuple) else key for key in inside}
    if escaped and isinstance(space, spaces.Dict):
        names = minari_keys(space)
    for key, (part, member) in inside.items():
        yield from minari_names(member, f"{path}/{part}", f"{name}/{names[key]}", index, escaped)


def input_values(value: Json) -> list[Json]:
    """Flattens a value of a dataset's `meta` to a list of single values.

    `rlrec concat` stores a list, perhaps nested, for a key whose value differs between its inputs.
    """
    return [one for each in value for one in input_values(each)] if type(value) is list else [value]
