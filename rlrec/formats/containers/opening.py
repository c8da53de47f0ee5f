"""Opening a file with the reader that fits it, or a folder or list of episode files as one."""

import contextlib
import glob
import os
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import replace

import h5py

from rlrec.base.errors import RlrecError
from rlrec.base.wording import listed
from rlrec.formats.containers import archives, arrow_tables, csv_table, pickled
from rlrec.formats.containers.hdf5 import open_hdf5
from rlrec.formats.containers.per_episode import join, join_episodes, numeric_order
from rlrec.formats.importing.file import Array, ArrayFile
from rlrec.formats.importing.layouts import EPISODE_FILES
from rlrec.formats.importing.roles import MARKERS, role_named
from rlrec.formats.importing.source import Request, as_damage, several_datasets
from rlrec.values.columns import ACTIONS, paths_under

Opener = Callable[[Request], contextlib.AbstractContextManager[ArrayFile]]

_BY_FIRST_BYTES: dict[bytes, Opener] = {
    b"PK\x03\x04": archives.open_zip,
    b"PK\x05\x06": archives.open_zip,
    b"PAR1": arrow_tables.open_parquet,
    b"\x80": pickled.open_pickle,
}
_TABLES = [suffix for suffix in csv_table.SUFFIXES if suffix != ".txt"]
_SUFFIXES = (".npz", ".h5", ".hdf5", ".zarr", ".pkl", ".pickle", ".parquet", *_TABLES)
_MAX_OPEN_FILES = 32


def opener_of(path: str) -> Opener | None:
    """Returns the function that opens this file or folder as arrays, or None if none can."""
    if os.path.isdir(path):
        if set(archives.ZARR_MARKS) & set(os.listdir(path)):
            return archives.open_zarr
        if os.path.isfile(f"{path}/{arrow_tables.SAVED_STATE}"):
            return arrow_tables.open_saved_dataset
        # Parquet files are the parts of one table, unless they are strays among episode files.
        others = [each for each in files_in(path) if not each.endswith(".parquet")]
        if len(arrow_tables.parquet_files(path)) >= max(1, len(others)):
            return arrow_tables.open_parquet
        return _open_files if files_in(path) else None
    if h5py.is_hdf5(path):
        return open_hdf5
    if path.lower().endswith(csv_table.SUFFIXES):
        return csv_table.open_csv
    with open(path, "rb") as file:
        head = file.read(4)
    if head.startswith((b"(", b"c")) and path.lower().endswith((".pkl", ".pickle")):  # protocol 0
        return pickled.open_pickle
    return next((each for start, each in _BY_FIRST_BYTES.items() if head.startswith(start)), None)


@contextlib.contextmanager
def _open_one(request: Request) -> Iterator[ArrayFile]:
    """Opens one file or folder as arrays. Arrays of numbered episodes are put end to end."""
    if (opener := opener_of(request.path)) is None:
        raise RlrecError(
            f"{request.name} is not HDF5, npz, Zarr, Parquet, a pickle or CSV. Move it away, or "
            "give a pattern that leaves it out."
        )
    with opener(request) as file:
        if not file.stretch_names:
            join_episodes(file, request.keys)
        yield file


def open_arrays(request: Request) -> contextlib.AbstractContextManager[ArrayFile]:
    """Opens the file or folder to import, or a list of episode files, as one `ArrayFile`."""
    return _open_files(request) if request.files else _open_one(request)


def files_in(folder: str) -> list[str]:
    """Returns the files of a folder that can hold arrays, without hidden ones, videos or notes."""
    names = (name for name in os.listdir(folder) if not name.startswith("."))
    return [os.path.join(folder, name) for name in names if name.lower().endswith(_SUFFIXES)]


@contextlib.contextmanager
def _open_files(request: Request) -> Iterator[ArrayFile]:
    """Opens episode files as one file of arrays, in the order of the numbers in their names."""
    paths = sorted(
        request.files or files_in(request.path),
        key=lambda path: (numeric_order(os.path.splitext(path)[0]), path),
    )
    if len(kinds := {os.path.splitext(path)[1] for path in paths}) > 1 and not request.files:
        raise RlrecError(
            f"{request.name} holds files of several kinds: {listed(sorted(kinds))}. Give those of "
            f"the episodes, as in '{os.path.join(request.name, '*' + min(kinds))}'."
        )
    in_folders = os.path.join("*", "**", f"*{min(kinds)}")
    further = glob.iglob(in_folders, root_dir=request.path, recursive=True)
    if not request.files and (below := next(further, None)):
        raise RlrecError(
            f"{request.name} has further files in folders, such as {below}. Give "
            f"'{os.path.join(request.name, '**', '*' + min(kinds))}' for all, or "
            f"'{os.path.join(request.name, '*' + min(kinds))}' for those at the top."
        )
    with (
        contextlib.closing(_OpenFiles(request, paths)) as files,
        tempfile.TemporaryFile(dir=request.scratch) as spool,
    ):
        first = files[0]
        roots = [name.partition("/")[0] for name in first.arrays]
        usual = [root for root in [*roots, *first.arrays] if role_named(root) == ACTIONS]
        actions = request.keys.get(ACTIONS) or next(iter(usual), "")
        if not (actions and paths_under(first.arrays, actions)):
            raise RlrecError(
                f"{paths[0]} is not an episode's file with actions under a usual name. It holds "
                f"{listed(first.arrays) or 'no arrays'}. Name them with --key actions=PATH. If "
                "each file is a dataset, import each alone, and join them with `rlrec concat`."
            )
        file = ArrayFile(request.name, first.container, {}, EPISODE_FILES)
        file.attributes, file.joined = dict(first.attributes), first.joined

        def arrays_of(index: int, _: str | None) -> dict[str, Array]:
            if files[index].is_own or files[index].cuts is not None:
                raise several_datasets(f"{paths[index]} is a whole dataset.")
            file.unread |= files[index].unread
            return files[index].arrays

        try:
            join(file, list(map(os.path.basename, paths)), arrays_of, actions, spool=spool)
        except (OSError, ValueError, zipfile.BadZipFile, zlib.error):
            with as_damage(files.latest):
                raise
        if markers := [name for name in file.unread if role_named(name) in MARKERS]:
            raise several_datasets(
                f"The files of {request.name} have {markers[0]}, so each holds several episodes."
            )
        yield file


class _OpenFiles:
    """A list of files that opens each on demand, and closes the oldest if too many are open."""

    def __init__(self, request: Request, paths: list[str]) -> None:
        self._request, self._paths = request, paths
        self._open: dict[int, tuple[ArrayFile, contextlib.ExitStack]] = {}
        self.latest = request.name
        """The name of the file that was opened last."""

    def __getitem__(self, index: int) -> ArrayFile:
        if index not in self._open:
            if len(self._open) == _MAX_OPEN_FILES:
                self._open.pop(next(iter(self._open)))[1].close()
            path = self._paths[index]
            in_folder = os.path.join(self._request.name, os.path.basename(path))
            self.latest = name = path if self._request.files else in_folder
            with contextlib.ExitStack() as stack, as_damage(name):
                scratch = stack.enter_context(
                    tempfile.TemporaryDirectory(dir=self._request.scratch)
                )
                request = replace(self._request, name=name, path=path, files=(), scratch=scratch)
                self._open[index] = stack.enter_context(_open_one(request)), stack.pop_all()
        return self._open[index][0]

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1][1].close()
