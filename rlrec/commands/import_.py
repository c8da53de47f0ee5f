"""`import_dataset`, which converts another tool's data."""

import contextlib
import glob
import importlib
import os
from collections.abc import Iterator, Mapping, Sequence
from types import ModuleType

from rlrec.base.checks import as_tuple, check_flags, one_of, whole_number
from rlrec.base.errors import (
    DamagedError,
    RlrecError,
    UsageError,
    WarnOnce,
    exits_as_errors,
)
from rlrec.base.loading import name_of
from rlrec.base.plain import to_plain
from rlrec.base.types import Keywords, PathLike, Progress, Spec, silent
from rlrec.datasets.dataset import Dataset
from rlrec.datasets.manifest import (
    HistoryEntry,
    HistoryInput,
    Manifest,
    Origin,
    Source,
    recipe_of_source,
    stored_spaces,
)
from rlrec.envs.make import make_env, time_limit_of
from rlrec.filters.chain import FilterChain
from rlrec.formats.exchange import minari_root
from rlrec.formats.importing.roles import parse_keys
from rlrec.formats.importing.source import Imported, Request, as_damage
from rlrec.formats.table import ALIGNMENTS, IMPORTERS, UNKNOWN_ENDS, WITH_SPLITS
from rlrec.options.recipe import EnvSettings
from rlrec.stores.kinds import choose_compression, place_of
from rlrec.stores.place import LocalPlace, Place
from rlrec.values.types import Space
from rlrec.writing.derive import EpisodeBlocks, through_sink, write_derived
from rlrec.writing.output import Output

_COPY_BYTES = 1 << 23


@exits_as_errors()
def import_dataset(
    source: PathLike | Sequence[PathLike],
    output: PathLike,
    *,
    env: Spec = None,
    episode_length: int | None = None,
    split_on_timeouts: bool = False,
    keys: Mapping[str, str] | Sequence[str] = (),
    unknown_ends: str | None = None,
    time_major: bool | None = None,
    alignment: str | None = None,
    split: str | None = None,
    allow_incomplete: bool = False,
    compression: str | None = None,
    overwrite: bool = False,
    progress: Progress = silent,
) -> Dataset:
    """Converts another tool's data into a dataset.

    Args:
        source: A file, a folder, a glob or a list of episode files, or the id of a local Minari
            dataset.
        output: The path to write, which ends in .h5, .hdf5 or .zarr.
        env: The environment to take the name, the spaces and the time limit from.
        episode_length: The time limit. An episode that has not terminated is truncated there.
        split_on_timeouts: Whether the file's terminals only mark a goal and end no episode, as in
            D4RL's mazes.
        keys: Which of the file's arrays holds what, as in {"observations": "data/state"} or
            ["observations=data/state"].
        unknown_ends: "terminated" or "truncated", for the episodes of which the file does not say
            how they ended.
        time_major: True if the arrays have the shape (steps, environments, ...), and False if
            (episodes, steps, ...). By default rlrec tells from the values.
        alignment: Whether a row's observation came "before" or "after" that row's action.
        split: The only split to import from a LeRobot, RLDS or robomimic dataset.
        allow_incomplete: Whether to accept a robomimic or LeRobot dataset of which a part is
            missing.
        compression: "gzip", "zstd" or "none". By default gzip in HDF5 and zstd in Zarr.
        overwrite: Whether to replace an existing output, once the new one is complete.
        progress: A function that is called with what is being counted, how many are done, and the
            total.

    Returns:
        The new dataset. Its history says which layout was found, and how each array was used.
    """
    check_flags(
        split_on_timeouts=split_on_timeouts, allow_incomplete=allow_incomplete, overwrite=overwrite
    )
    if time_major is not None:
        check_flags(time_major=time_major)
    if unknown_ends is not None:
        one_of(unknown_ends, "--unknown-ends", UNKNOWN_ENDS)
    if alignment is not None:
        one_of(alignment, "--alignment", ALIGNMENTS)
    options: Keywords = {
        "alignment": alignment,
        "allow_incomplete": allow_incomplete,
        "episode_length": episode_length,
        "split_on_timeouts": split_on_timeouts,
        "time_major": time_major,
        "unknown_ends": unknown_ends,
        "keys": parse_keys(keys),
        "split": split,
    }
    if episode_length is not None:
        whole_number(episode_length, "--episode-length", 1)
    name, places = _find_all(source)
    target = Output(output, overwrite, places)
    compression = choose_compression(target.name, compression)
    with target, contextlib.ExitStack() as stack:
        paths = [_local_path(each, f"{target.scratch}/{at}") for at, each in enumerate(places)]
        spaces, limit = (None, None) if env is None else _spaces_and_limit(env)
        files = tuple(paths) if len(paths) > 1 else ()
        request = Request(
            name, paths[0], files, target.scratch, WarnOnce(), spaces, limit, **options
        )
        with as_damage(name):
            importer = _importer(name, paths[0])
            if files and importer.__name__ != f"rlrec.formats.{IMPORTERS[-1]}":
                raise UsageError(
                    f"{paths[0]} is a whole dataset. Import each alone, and join them with "
                    "`rlrec concat`."
                )
            if split is not None and importer.FORMAT not in WITH_SPLITS:
                raise UsageError(f"--split is for {', '.join(WITH_SPLITS)}. Drop it.")
            found: Imported = stack.enter_context(importer.read(request))
        sources = (
            found.sources if env is None else [_with_env(s, name_of(env)) for s in found.sources]
        )
        format = found.format or importer.FORMAT
        origin = Origin(
            format=format, layout=found.layout, names=found.names, details=found.details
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
        given = {
            key: value
            for key, value in options.items()
            if value or (key == "time_major" and value is False)
        }
        entry = HistoryEntry(
            command="import",
            options=to_plain(given),
            inputs=[read | {"layout": found.layout, "arrays": found.uses}],
        )
        return write_derived(contents, [entry], target, compression, progress)


def _find_all(source: PathLike | Sequence[PathLike]) -> tuple[str, list[Place]]:
    """Returns a name for the whole input, and its files or folders with any globs expanded."""
    names = [str(each) for each in as_tuple(source)]
    if not names:
        raise UsageError("There is nothing to import. Give a file, a folder or a pattern.")
    places: list[Place] = []
    for name in names:
        is_pattern = glob.has_magic(name) and not place_of(name).exists()
        matches = glob.glob(os.path.expanduser(name), recursive=True) if is_pattern else []
        places += map(_find_one, sorted(matches) or [name])
    name = f"{names[0]} and {len(names) - 1:,} more" if len(names) > 1 else names[0]
    return name, list({str(place): place for place in places}.values())


def _local_path(place: Place, folder: str) -> str:
    """Returns a local path of an input. An input on S3 is first copied into `folder`."""
    if isinstance(place, LocalPlace):
        return place.path
    os.mkdir(folder)
    _download(place, path := f"{folder}/{os.path.basename(place.path) or 'download'}")
    return path


def _find_one(source: PathLike) -> Place:
    """Returns the place of a file or folder, or else of the local Minari dataset with that id."""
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


def _spaces_and_limit(env: Spec) -> tuple[tuple[Space, Space], int | None]:
    """Returns an environment's observation and action spaces, and its time limit or None."""
    with contextlib.closing(make_env(EnvSettings(env))) as made:
        return (made.observation_space, made.action_space), time_limit_of(made)


def _with_env(source: Source, env: str) -> Source:
    """Returns a source (a manifest's entry for an environment and policy) for --env.

    If it already has a full recipe or Minari spec of that environment, it is kept, since a replay
    needs its time limit. Else its recipe becomes just the environment's name.
    """
    is_whole = source.get("seed") is not None or "minari_specs" in source
    if is_whole and recipe_of_source(source).env == env:
        return source
    other = source | {"recipe": {"env": env}, "seed": None}
    other.pop("minari_specs", None)
    return other


def _with_origin(source: Source, origin: Origin) -> Source:
    """Adds `origin`, the imported file's layout and names, to a source in the manifest.

    A source that rlrec recorded, or that already has an origin, is returned unchanged.
    """
    is_new = source["policy"]["kind"] == "imported" and "origin" not in source
    return source | {"origin": origin} if is_new else source


def _importer(name: str, path: str) -> ModuleType:
    """Returns the module of the first importer that recognises `path`, or raises if none does."""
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
        ".csv file, nor a folder of such files. For Minari and LeRobot, give the folder that holds "
        "data/. For files in folders below, give a pattern such as 'runs/**/*.npz'."
    )


def _read_errors_as_damage(pieces: Iterator[EpisodeBlocks], name: str) -> Iterator[EpisodeBlocks]:
    with as_damage(name):
        yield from pieces
