"""Choosing the reader of a file or a folder, by its first bytes or its contents."""

import contextlib
import os
from collections.abc import Iterator

import h5py

from rlrec.base.errors import RlrecError
from rlrec.formats.containers import archives, arrow_tables, csv_table, pickled
from rlrec.formats.containers.episode_files import Opener, files_in, open_files
from rlrec.formats.containers.per_episode import join_episodes
from rlrec.formats.importing.file import ArrayFile
from rlrec.formats.importing.source import Request

_BY_FIRST_BYTES: dict[bytes, Opener] = {
    b"PK\x03\x04": archives.open_zip,
    b"PK\x05\x06": archives.open_zip,
    b"PAR1": arrow_tables.open_parquet,
    b"\x80": pickled.open_pickle,
}


def opener_of(path: str) -> Opener | None:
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
        return archives.open_hdf5
    if path.lower().endswith(csv_table.SUFFIXES):
        return csv_table.open_csv
    with open(path, "rb") as file:
        head = file.read(4)
    if head.startswith((b"(", b"c")) and path.lower().endswith((".pkl", ".pickle")):  # protocol 0
        return pickled.open_pickle
    return next((each for start, each in _BY_FIRST_BYTES.items() if head.startswith(start)), None)


@contextlib.contextmanager
def _open_one(request: Request) -> Iterator[ArrayFile]:
    if (opener := opener_of(request.path)) is None:
        raise RlrecError(
            f"{request.name} is not HDF5, npz, Zarr, Parquet, a pickle or CSV. Move it away, or "
            "give a pattern that leaves it out."
        )
    with opener(request) as file:
        if not file.stretch_names:
            join_episodes(file, request.keys)
        yield file


def _open_files(request: Request) -> contextlib.AbstractContextManager[ArrayFile]:
    return open_files(request, _open_one)


def open_arrays(request: Request) -> contextlib.AbstractContextManager[ArrayFile]:
    return _open_files(request) if request.files else _open_one(request)
