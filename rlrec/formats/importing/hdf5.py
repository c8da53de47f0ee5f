"""The arrays in another tool's HDF5 file.

This uses h5py's low-level interface, which is several times as quick for many small arrays.
"""

import functools
from typing import Any

import h5py
import numpy as np

from rlrec.base.errors import RlrecError
from rlrec.base.optional import require

MAX_DEPTH = 32
_MOST_KEPT_OPEN = 1000
_ALL = h5py.h5s.ALL


class Hdf5Rows:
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


def hdf5_arrays(root: Any) -> tuple[dict[str, Hdf5Rows], list[str]]:
    """The arrays under a group's id, and the links, which are not followed to other files."""
    arrays: dict[str, Hdf5Rows] = {}
    links: list[str] = []
    members: list[tuple[bytes, int]] = []
    root.links.visit(lambda name, link: members.append((name, link.type)), info=True)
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
            arrays[text] = Hdf5Rows(root, name, array, len(members) <= _MOST_KEPT_OPEN)
    return arrays, links
