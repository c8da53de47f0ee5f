"""A Minari dataset, stored in HDF5, Arrow or Parquet."""

import contextlib
import os
from collections.abc import Callable, Generator, Iterator

import numpy as np
from gymnasium.spaces import flatten_space

from rlrec.base.errors import RlrecError, UsageError, warn
from rlrec.base.keys import escape
from rlrec.base.types import JsonObject
from rlrec.datasets.manifest import recipe_of_source
from rlrec.formats import exchange
from rlrec.formats.importing.source import Imported, Provenance, Request
from rlrec.formats.importing.spaces import spaces_of
from rlrec.formats.minari.files import (
    HDF5_FILE,
    STATISTICS,
    StoredEpisode,
    arrow_episodes,
    hdf5_episodes,
)
from rlrec.formats.minari.metadata import descriptions, read_metadata, source_of, space_of
from rlrec.formats.minari.reader import Reader
from rlrec.formats.table import AFTER
from rlrec.values.columns import ACTIONS, OBSERVATIONS, REWARDS, paths_under
from rlrec.values.spaces import space_from_json
from rlrec.values.types import Space

FORMAT = "minari"
_STORAGES = {"hdf5": "HDF5", "arrow": "Arrow", "parquet": "Parquet"}
_Episodes = Callable[[], Generator[StoredEpisode, None, None]]
"""A function that reads the stored episodes anew."""


def _data_folder(path: str) -> str | None:
    """Returns the `data` folder of the Minari dataset at or around `path`, or None if none."""
    if os.path.basename(path) in (HDF5_FILE, "metadata.json"):
        path = os.path.dirname(path) or "."
    for folder in (f"{path}/data", path):
        if any(os.path.isfile(f"{folder}/{name}") for name in ("metadata.json", HDF5_FILE)):
            return folder
    return None


def recognises(path: str) -> bool:
    return _data_folder(path) is not None


@contextlib.contextmanager
def read(request: Request) -> Iterator[Imported]:
    """Opens a Minari dataset for import."""
    _refuse_options(request)
    folder = str(_data_folder(request.path))
    metadata = read_metadata(folder, request.name)
    storage = metadata.get("data_format", "hdf5")
    if storage not in _STORAGES:
        raise RlrecError(
            f"{request.name} is stored as {storage!r}, and rlrec reads hdf5, arrow and parquet. "
            "Upgrade rlrec."
        )

    def episodes() -> Generator[StoredEpisode, None, None]:
        return hdf5_episodes(folder) if storage == "hdf5" else arrow_episodes(folder, storage)

    kept = Provenance.parse(metadata.get(exchange.PROVENANCE))
    meta = descriptions(metadata)
    if kept.sources:
        meta.pop("dataset_id", None)
    spaces = _spaces(request, metadata, kept, episodes)
    reader = Reader(request, spaces, "_index_" if storage == "hdf5" else "", kept)
    version = metadata.get("minari_version") or "0.3"
    with contextlib.closing(episodes()) as stored:
        yield Imported(
            *spaces,
            kept.sources or [source_of(metadata)],
            meta | kept.meta,
            int(metadata.get("total_steps", 0)),
            reader.pieces(stored, int(metadata.get("total_episodes", 0))),
            f"a dataset of Minari {version} ({_STORAGES[storage]})",
            reader.uses,
            details=_details(episodes),
        )


def _details(episodes: _Episodes) -> JsonObject:
    """Returns what an export needs to give rewards their dtype and their statistics back."""
    with contextlib.closing(episodes()) as stored:
        if (first := next(stored, None)) is None or REWARDS not in first.arrays:
            return {}
        rewards = first.arrays[REWARDS]
        statistics = {name: True for name in STATISTICS if name in first.attributes}
        types = {REWARDS: [rewards.dtype.name, list(rewards.shape[1:])]}
        return {exchange.TYPES: types, "statistics": statistics}


def _refuse_options(request: Request) -> None:
    """Raises if an option about rows or episode ends is given, since Minari states those."""
    options = {
        "--episode-length": request.episode_length,
        "--split-on-timeouts": request.split_on_timeouts,
        "--key": request.keys,
        "--unknown-ends": request.unknown_ends,
        "--time-major": request.time_major,
        "--alignment after": request.alignment == AFTER,
    }
    if given := [flag for flag, value in options.items() if value]:
        raise UsageError(
            f"A Minari dataset says where and how its episodes end. Drop {' and '.join(given)}."
        )


def _spaces(
    request: Request, metadata: JsonObject, kept: Provenance, episodes: _Episodes
) -> tuple[Space, Space]:
    """Returns the observation and action spaces: of --env, of the metadata, or of the arrays."""
    if request.spaces:
        flattened = (metadata.get(f"flatten_{each}") for each in ("observation", "action"))
        observation, action = (
            flatten_space(space) if is_flat else space
            for space, is_flat in zip(request.spaces, flattened)
        )
        return observation, action
    if kept.spaces:
        return space_from_json(kept.spaces["observation"]), space_from_json(kept.spaces["action"])
    if metadata.get("observation_space") and metadata.get("action_space"):
        return space_of(metadata["observation_space"]), space_of(metadata["action_space"])
    env = recipe_of_source(source_of(metadata)).env or "ENV"
    warn(
        f"{request.name} does not describe its spaces, so they are made from its arrays. "
        f"--env {env} gives the true ones."
    )

    def actions() -> Iterator[np.ndarray]:
        return (rows[:] for each in episodes() if (rows := each.arrays[ACTIONS]).shape[0])

    with contextlib.closing(episodes()) as stored:
        if (first := next(stored, None)) is None:
            raise RlrecError(f"{request.name} holds no steps.")
        names = paths_under(first.arrays, OBSERVATIONS, ACTIONS)
        paths = ("/".join(map(escape, name.split("/"))) for name in names)
        return spaces_of({path: first.arrays[name] for path, name in zip(paths, names)}, actions)
