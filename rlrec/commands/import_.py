"""`import_dataset`: convert what another tool wrote."""

import contextlib
import importlib
import os
from collections.abc import Iterator
from typing import Any

from rlrec.base.checks import check_flags, whole_number
from rlrec.base.errors import DamagedError, RlrecError, WarnOnce, describe_error
from rlrec.base.loading import name_of
from rlrec.base.plain import to_plain
from rlrec.base.progress import Progress, silent
from rlrec.datasets.dataset import Dataset
from rlrec.datasets.manifest import HistoryEntry, Manifest, Source, stored_spaces
from rlrec.envs.make import make_env
from rlrec.filters.chain import FilterChain
from rlrec.formats.exchange import minari_root
from rlrec.formats.importing.source import Imported, Request
from rlrec.formats.table import FORMATS
from rlrec.options.recipe import EnvSettings
from rlrec.stores.kinds import PathLike, choose_compression, place_of
from rlrec.stores.place import LocalPlace, Place
from rlrec.writing.derive import EpisodeBlocks, through_sink, write_derived
from rlrec.writing.output import Output

_COPY_BYTES = 1 << 23


def import_dataset(
    source: PathLike,
    output: PathLike,
    *,
    env: Any = None,
    episode_length: int | None = None,
    split_on_timeouts: bool = False,
    compression: str | None = None,
    overwrite: bool = False,
    progress: Progress = silent,
) -> Dataset:
    """Convert a Minari dataset, or a D4RL-style HDF5 or npz file, to a dataset at `output`.

    The arguments are the options of `rlrec import`.
    """
    check_flags(split_on_timeouts=split_on_timeouts, overwrite=overwrite)
    if episode_length is not None:
        whole_number(episode_length, "--episode-length", 1)
    place, name = _find(source), os.fspath(source)
    target = Output(output, overwrite, [place])
    compression = choose_compression(target.name, compression)
    with target, contextlib.ExitStack() as stack:
        path = place.path
        if not isinstance(place, LocalPlace):
            _download(place, path := f"{target.scratch}/download")
        spaces = None if env is None else _spaces_of(env)
        request = Request(
            name, path, target.scratch, WarnOnce(), spaces, episode_length, split_on_timeouts
        )
        with _as_damage(name):
            format, importer = _importer(name, path)
            found: Imported = stack.enter_context(importer.read(request))
        sources = (
            found.sources if env is None else [_in_env(s, name_of(env)) for s in found.sources]
        )
        spaces = found.observation_space, found.action_space
        contents = through_sink(
            _read_errors_as_damage(found.pieces, name),
            FilterChain((), *spaces),
            Manifest(stored_spaces(*spaces), sources, found.meta),
            target.scratch,
            lambda done: progress("steps read", done, max(found.steps, done)),
        )
        if not (count := len(contents.view)):
            raise RlrecError(f"{name} holds no steps.")
        options = {"episode_length": episode_length, "split_on_timeouts": split_on_timeouts}
        entry = HistoryEntry(
            command="import",
            options=to_plain({key: value for key, value in options.items() if value}),
            inputs=[{"path": name, "format": format, "digest": None, "episodes": count}],
        )
        return write_derived(contents, [entry], target, compression, progress)


def _find(source: PathLike) -> Place:
    place = place_of(source)
    if place.exists():
        return place
    by_id = LocalPlace(os.path.join(minari_root(), place.path))
    if (by_id / "data").is_folder():
        return by_id
    raise RlrecError(
        f"There is no file or folder {place}, and no Minari dataset of that id under "
        f"{minari_root()}. Check the path, or fetch the dataset with `minari download`."
    )


def _download(place: Place, path: str) -> None:
    if place.is_folder():
        os.mkdir(path)
        for name in place.names():
            if name not in (".", ".."):
                _download(place / name, f"{path}/{name}")
        return
    size = place.size()
    with open(path, "wb") as file:
        for offset in range(0, size, _COPY_BYTES):
            file.write(place.read(offset, min(_COPY_BYTES, size - offset)))


def _spaces_of(env: Any) -> tuple[Any, Any]:
    with contextlib.closing(make_env(EnvSettings(env))) as made:
        return made.observation_space, made.action_space


def _in_env(source: Source, env: str) -> Source:
    """A run of `collect` in this environment keeps its recipe, whose cap a replay needs."""
    if source.get("seed") is not None and source["recipe"].get("env") == env:
        return source
    return source | {"recipe": {"env": env}, "seed": None}


def _importer(name: str, path: str) -> tuple[str, Any]:
    for format, entry in FORMATS.items():
        if entry.importer:
            importer = importlib.import_module(f"rlrec.formats.{entry.importer}")
            if importer.recognises(path):
                return format, importer
    if os.path.exists(f"{path}/zarr.json"):
        raise RlrecError(f"{name} is a Zarr store. If rlrec wrote it, it needs no import.")
    raise RlrecError(
        f"{name} is not a Minari dataset, an HDF5 file or an npz file. "
        "For Minari, give the folder that holds data/metadata.json."
    )


@contextlib.contextmanager
def _as_damage(name: str) -> Iterator[None]:
    try:
        yield
    except (RlrecError, MemoryError, PermissionError, Warning):
        raise
    except Exception as error:  # each library has its own errors for corrupt data
        raise DamagedError(
            f"{name} is damaged, or not laid out as its format says ({describe_error(error)}). "
            "Copy it again."
        ) from error


def _read_errors_as_damage(pieces: Iterator[EpisodeBlocks], name: str) -> Iterator[EpisodeBlocks]:
    """Only errors of reading come through here. Those of writing, such as a full disk, do not."""
    with _as_damage(name):
        yield from pieces
