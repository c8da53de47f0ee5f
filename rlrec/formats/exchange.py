"""What exports and imports agree on, so that a dataset survives the way out and back."""

import json
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces

from rlrec.base.keys import escape
from rlrec.datasets.contents import Contents
from rlrec.values.columns import (
    FINAL_VALUES,
    NUMBERS,
    RESET_INFOS,
    SEEDS,
    SOURCES,
    SPLITS,
    STEP_TASKS,
    UNFINISHED,
)
from rlrec.values.spaces import members

NEXT_OBSERVATIONS = "next_observations"
PROVENANCE = "rlrec_export"
"""Under this name an export keeps what its format has no place for. Consumers ignore it."""
PARQUET_EPISODE_COLUMNS = {
    SEEDS: "seed",
    UNFINISHED: "unfinished",
    SOURCES: "source",
    NUMBERS: "number",
    FINAL_VALUES: "final_value",
    SPLITS: "split",
}
STEP_TASK_NAMES = {"npz": STEP_TASKS, "parquet": "task", "padded": "step_tasks"}
"""What each kind of file calls its array that has the task of every step."""
MINARI_STEP_TASKS = "rlrec_tasks"
"""An array of a Minari episode whose task changes, with the task of every step."""
D3RLPY_FINAL_ROWS = "rlrec_final_rows"
"""An attribute which says that a truncated episode's last row is only its final observation."""
MINARI_OUTPUTS = "infos/policy_outputs"
MINARI_MASKS = "rlrec_masks"
"""A group beside a Minari episode's infos, which tells their present rows from the filling."""
MINARI_ALL_INFOS = "infos/%json"
"""For infos that are one JSON column, where Minari wants a group. No escaped key reads so."""
MINARI_RESET_OPTIONS = "rlrec_reset_options"
"""An attribute of an episode, which holds them as JSON."""
MINARI_SPLITS = "rlrec_splits"
"""An attribute of an episode, which says as JSON for each split whether the episode is in it."""
MINARI_NO_FINAL = "final_observation_missing"
D4RL_NEXT_INFOS = "next_infos"
"""The simulator's state after each step, since D4RL's `infos` hold the one before it."""
SPARE_ROW = f"{RESET_INFOS}/spare_row"
"""Where an import keeps the values of a row that begins no step, such as LIBERO's first action."""
FPS = "fps"
"""The key in `meta` of an imported dataset's frame rate."""
SINGLE_VALUES = "single_values"
"""The key in an origin's details of the names of the arrays that became `meta`."""
TYPES = "types"
"""The key in an origin's details of each array's dtype and the shape of its rows, by its name."""
PIXELS, DEPTH, STATE = "pixels", "depth", "state"
"""The keys of an observation with frames."""


def provenance(contents: Contents, json_columns: list[str]) -> str:
    manifest = contents.manifest
    kept = {"spaces": manifest.spaces, "sources": manifest.sources, "meta": manifest.meta}
    return json.dumps(kept | {"json_columns": json_columns})


def provenance_of_meta(meta: dict[str, Any]) -> str:
    """For a format that has its own names for the observations, and so other spaces."""
    return json.dumps({"meta": meta})


def minari_root() -> str:
    return os.environ.get("MINARI_DATASETS_PATH") or os.path.expanduser("~/.minari/datasets")


def is_minari_image(space: Any) -> bool:
    """Whether Minari takes the values for JPEG, unless its metadata says otherwise."""
    return (
        isinstance(space, spaces.Box)
        and space.dtype == np.uint8
        and len(space.shape) in (2, 3)
        and min(space.shape[:2]) >= 32
        and bool((space.low == 0).all() and (space.high == 255).all())
    )


def minari_keys(space: Any) -> dict[Any, str]:
    """The name under which each key of a Dict is exported. Only a Dict that needs it is escaped."""
    fit_hdf5 = all(
        isinstance(key, str) and key not in ("", ".") and "/" not in key and key.isprintable()
        for key in space.spaces
    )
    return {key: key if fit_hdf5 else escape(key) for key in space.spaces}


def minari_names(
    space: Any, path: str, name: str, index: str, escaped: bool
) -> Iterator[tuple[str, str]]:
    """Each leaf's path, and Minari's name for it. `index` comes before a Tuple member's number."""
    inside = members(space)
    if inside is None:
        yield path, name
        return
    names = {key: f"{index}{key}" if isinstance(space, spaces.Tuple) else key for key in inside}
    if escaped and isinstance(space, spaces.Dict):
        names = minari_keys(space)
    for key, (part, member) in inside.items():
        yield from minari_names(member, f"{path}/{part}", f"{name}/{names[key]}", index, escaped)
