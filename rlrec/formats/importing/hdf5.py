"""The arrays in another tool's HDF5 file.

This uses h5py's low-level interface, which is several times as quick for many small arrays.
"""

import functools
from typing import Any

import h5py
import numpy as np

from rlrec.base.errors import RlrecError
from rlrec.base.optional import require
from rlrec.formats.importing.rows import check_written

MAX_DEPTH = 32
LINK = "is a link, which is not followed"
_MOST_KEPT_OPEN = 1000
_METADATA_BYTES = 1 << 20
_ALL = h5py.h5s.ALL


class Hdf5Rows:
    __slots__ = ("_id", "_name", "_root", "dtype", "shape")

    def __init__(self, root: Any, name: bytes, array: Any, keep_open: bool) -> None:
        self._root, self._name, self._id = root, name, array if keep_open else None
        self.shape: tuple[int, ...] = array.shape or ()
        self.dtype = array.dtype

    def __getitem__(self, rows: Any) -> Any:
        array = self._id or h5py.h5d.open(self._root, self._name)
        try:
            count = self.shape[0] if type(rows) is slice else -1
            if count > 0 and self.dtype.kind in "biuf" and rows.indices(count) == (0, count, 1):
                values = np.empty(self.shape, self.dtype)
                array.read(_ALL, _ALL, values, _memory_type(self.dtype))
                return values
            return h5py.Dataset(array, readonly=True)[rows]
        except OSError:
            if not _load_filters(array):
                raise
            return self[rows]


_memory_type = functools.cache(h5py.h5t.py_create)


def _load_filters(array: Any) -> bool:
    """Whether the array needed a filter that was missing, and is now there."""
    settings = array.get_create_plist()
    filters = [settings.get_filter(index)[0] for index in range(settings.get_nfilters())]
    if not (missing := [each for each in filters if not h5py.h5z.filter_avail(each)]):
        return False
    purpose = f"The HDF5 filter {missing[0]}, with which the file is compressed,"
    require("hdf5plugin", purpose)
    if not all(map(h5py.h5z.filter_avail, missing)):
        raise RlrecError(f"{purpose} is not installed. Save the file with gzip, as h5repack can.")
    return True


def limit_metadata_cache(file: h5py.File) -> None:
    """HDF5 lets this cache grow to 32 MB on disk, which for many small arrays is 200 in memory."""
    config = file.id.get_mdc_config()
    config.set_initial_size = True
    config.initial_size = config.min_size = config.max_size = _METADATA_BYTES
    file.id.set_mdc_config(config)


def hdf5_arrays(root: Any, but_for: str | None = None) -> tuple[dict[str, Hdf5Rows], list[str]]:
    """The arrays under a group's id, and the links, which are not followed to other files.

    Those whose names begin with `but_for` are skipped.
    """
    arrays: dict[str, Hdf5Rows] = {}
    links: list[str] = []
    members: list[tuple[bytes, int]] = []

    def note(name: bytes, link: Any) -> None:
        if but_for is None or not name.startswith(but_for.encode()):
            members.append((name, link.type))

    root.links.visit(note, info=True)
    for name, kind in members:
        text = name.decode(errors="surrogateescape")
        if name.count(b"/") > MAX_DEPTH:
            raise RlrecError(f"{text:.80} lies more than {MAX_DEPTH} groups deep. Move it up.")
        if kind != h5py.h5l.TYPE_HARD:
            links.append(text)
        elif isinstance(array := h5py.h5o.open(root, name), h5py.h5d.DatasetID):
            settings = array.get_create_plist()
            if settings.get_external_count() or settings.get_layout() == h5py.h5d.VIRTUAL:
                raise RlrecError(
                    f"{text} keeps its values in other files, which are not opened. "
                    "Make the file self-contained, as with h5repack."
                )
            arrays[text] = rows = Hdf5Rows(root, name, array, len(members) <= _MOST_KEPT_OPEN)
            chunks = settings.get_chunk() if settings.get_layout() == h5py.h5d.CHUNKED else None
            written = array.get_num_chunks if chunks else lambda: min(1, array.get_storage_size())
            check_written(text, rows, chunks, written)
    return arrays, links


def hdf5_array(root: Any, name: str) -> Hdf5Rows:
    """One array that `hdf5_arrays` has listed before."""
    stored = name.encode(errors="surrogateescape")
    return Hdf5Rows(root, stored, h5py.h5d.open(root, stored), keep_open=True)
