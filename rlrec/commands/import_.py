"""`import_dataset`: convert what another tool wrote."""

import contextlib
import errno
import importlib
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rlrec.base.checks import check_flags, one_of, whole_number
from rlrec.base.errors import (
    DamagedError,
    RlrecError,
    UsageError,
    WarnOnce,
    describe_error,
    error_number,
    exits_as_errors,
)
from rlrec.base.loading import name_of
from rlrec.base.plain import to_plain
from rlrec.base.progress import Progress, silent
from rlrec.datasets.dataset import Dataset
from rlrec.datasets.manifest import (
    HistoryEntry,
    HistoryInput,
    Manifest,
    Origin,
    Source,
    stored_spaces,
)
from rlrec.envs.make import make_env
from rlrec.filters.chain import FilterChain
from rlrec.formats.arrays.roles import parse_keys
from rlrec.formats.exchange import minari_root
from rlrec.formats.importing.source import Imported, Request
from rlrec.formats.table import IMPORTERS, UNKNOWN_ENDS, WITH_SPLITS
from rlrec.options.recipe import EnvSettings
from rlrec.stores.kinds import PathLike, choose_compression, place_of
from rlrec.stores.place import LocalPlace, Place
from rlrec.writing.derive import EpisodeBlocks, through_sink, write_derived
from rlrec.writing.output import Output

_COPY_BYTES = 1 << 23
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@exits_as_errors()
def import_dataset(
    source: PathLike,
    output: PathLike,
    *,
    env: Any = None,
    episode_length: int | None = None,
    split_on_timeouts: bool = False,
    keys: Mapping[str, str] | Sequence[str] = (),
    unknown_ends: str | None = None,
    time_major: bool = False,
    split: str | None = None,
    compression: str | None = None,
    overwrite: bool = False,
    progress: Progress = silent,
) -> Dataset:
    """Convert another tool's dataset, or a file of arrays or of rows, to a dataset at `output`.

    The arguments are the options of `rlrec import`. The dataset's history says which layout was
    found, and how each array was used.
    """
    check_flags(split_on_timeouts=split_on_timeouts, time_major=time_major, overwrite=overwrite)
    if unknown_ends is not None:
        one_of(unknown_ends, "--unknown-ends", UNKNOWN_ENDS)
    options: dict[str, Any] = {
        "episode_length": episode_length,
        "split_on_timeouts": split_on_timeouts,
        "time_major": time_major,
        "unknown_ends": unknown_ends,
        "keys": parse_keys(keys),
        "split": split,
    }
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
        request = Request(name, path, target.scratch, WarnOnce(), spaces, **options)
        with _as_damage(name):
            importer = _importer(name, path)
            if split is not None and importer.FORMAT not in WITH_SPLITS:
                raise UsageError(f"--split is for {' and '.join(WITH_SPLITS)}. Drop it.")
            found: Imported = stack.enter_context(importer.read(request))
        sources = (
            found.sources if env is None else [_in_env(s, name_of(env)) for s in found.sources]
        )
        origin = Origin(
            format=importer.FORMAT, layout=found.layout, names=found.names, details=found.details
        )
        sources = [_with_origin(each, origin) for each in sources]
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
        read = HistoryInput(path=name, format=importer.FORMAT, digest=None, episodes=count)
        entry = HistoryEntry(
            command="import",
            options=to_plain({key: value for key, value in options.items() if value}),
            inputs=[read | {"layout": found.layout, "arrays": found.uses}],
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
    """A recipe or a spec of this environment is kept, since a replay needs its cap."""
    is_whole = source.get("seed") is not None or "minari_specs" in source
    if is_whole and source["recipe"].get("env") == env:
        return source
    other = source | {"recipe": {"env": env}, "seed": None}
    other.pop("minari_specs", None)
    return other


def _with_origin(source: Source, origin: Origin) -> Source:
    """A source that rlrec recorded, or that an earlier import described, stays as it is."""
    is_new = source["policy"]["kind"] == "imported" and "origin" not in source
    return source | {"origin": origin} if is_new else source


def _importer(name: str, path: str) -> Any:
    for module in IMPORTERS:
        importer = importlib.import_module(f"rlrec.formats.{module}")
        if importer.recognises(path):
            return importer
    if os.path.isfile(path):
        with open(path, "rb") as file:
            head = file.read(64)
        if head.startswith(b"version https://git-lfs"):
            raise RlrecError(f"{name} is only a Git LFS pointer. Fetch the file with git lfs pull.")
        if not head:
            raise DamagedError(f"{name} is empty. Copy it again.")
    if os.path.isfile(f"{path}/dataset_dict.json"):
        raise RlrecError(f"{name} holds several splits. Give the folder of one, such as train.")
    raise RlrecError(
        f"{name} is not a Minari, LeRobot or RLDS dataset, HDF5, npz, Zarr, Parquet, a pickle or a "
        ".csv file. For Minari and LeRobot, give the folder that holds data/."
    )


@contextlib.contextmanager
def _as_damage(name: str) -> Iterator[None]:
    try:
        yield
    except (RlrecError, MemoryError, PermissionError, Warning):
        raise
    except ImportError as error:
        raise RlrecError(
            f"A package that reads {name} does not load ({describe_error(error)}). "
            "Install another version of it."
        ) from error
    except Exception as error:  # each library has its own errors for corrupt data
        # Some importers copy or unpack what they read, beside the output.
        if (number := error_number(error)) in _NO_ROOM:
            raise OSError(number, os.strerror(number)) from error
        raise DamagedError(
            f"{name} is damaged, or not laid out as its format says ({describe_error(error)}). "
            "Copy it again."
        ) from error


def _read_errors_as_damage(pieces: Iterator[EpisodeBlocks], name: str) -> Iterator[EpisodeBlocks]:
    with _as_damage(name):
        yield from pieces
