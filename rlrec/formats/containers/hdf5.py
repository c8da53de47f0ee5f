"""The arrays of another tool's HDF5 file, which are opened only when they are read.

This uses h5py's low-level interface, which is several times as quick for many small arrays.
"""

import contextlib
import functools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import h5py
import numpy as np

from rlrec.base.errors import RlrecError
from rlrec.base.optional import require
from rlrec.datasets.manifest import ATTRIBUTE
from rlrec.formats.containers.archives import as_array_file
from rlrec.formats.containers.per_episode import ArraysOf, in_numeric_order, join
from rlrec.formats.importing.file import Array, ArrayFile
from rlrec.formats.importing.layouts import in_groups
from rlrec.formats.importing.roles import role_named
from rlrec.formats.importing.rows import check_written
from rlrec.formats.importing.source import Request
from rlrec.stores.hdf5 import open_file
from rlrec.values.columns import ACTIONS

MAX_DEPTH = 32
LINK = "is a link, which is not followed"
_MAX_OPEN_ARRAYS = 1000
_METADATA_BYTES = 1 << 20
_ALL = h5py.h5s.ALL


class Hdf5Rows:
    """An array in an HDF5 file. Unless `keep_open` is set, it is opened again for each read."""

    __slots__ = ("_id", "_name", "_root", "dtype", "shape")

    def __init__(
        self, root: h5py.h5g.GroupID, name: bytes, array: h5py.h5d.DatasetID, keep_open: bool
    ) -> None:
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


def _load_filters(array: h5py.h5d.DatasetID) -> bool:
    """Loads the compression filters that an array lacks, and returns whether it lacked any."""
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
    """Caps HDF5's metadata cache, which would take 200 MB in a file of many small arrays."""
    config = file.id.get_mdc_config()
    config.set_initial_size = True
    config.initial_size = config.min_size = config.max_size = _METADATA_BYTES
    file.id.set_mdc_config(config)


def hdf5_arrays(
    root: h5py.h5g.GroupID, but_for: str | None = None
) -> tuple[dict[str, Hdf5Rows], list[str]]:
    """Returns the arrays in a group by name, and the names of its soft and external links.

    Names that begin with `but_for` are skipped.
    """
    arrays: dict[str, Hdf5Rows] = {}
    links: list[str] = []
    members: list[tuple[bytes, int]] = []

    def note(name: bytes, link: h5py.h5l.LinkInfo) -> None:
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
            arrays[text] = rows = Hdf5Rows(root, name, array, len(members) <= _MAX_OPEN_ARRAYS)
            chunks = settings.get_chunk() if settings.get_layout() == h5py.h5d.CHUNKED else None
            written = array.get_num_chunks if chunks else lambda: min(1, array.get_storage_size())
            check_written(text, rows, chunks, written)
    return arrays, links


def hdf5_array(root: h5py.h5g.GroupID, name: str) -> Hdf5Rows:
    """Opens one array, without the checks that `hdf5_arrays` has already made of it."""
    stored = name.encode(errors="surrogateescape")
    return Hdf5Rows(root, stored, h5py.h5d.open(root, stored), keep_open=True)


class NumberedGroups(NamedTuple):
    """The groups of an HDF5 file that has one for each episode."""

    parent: h5py.Group
    prefix: str
    """The common start of the groups' paths, such as data/demo_."""
    names: list[str]
    actions: str
    """The name of the array of actions in each group."""


def is_group(parent: h5py.Group, name: str) -> bool:
    """Returns whether `name` is a group in the file itself, and not a link."""
    is_own = isinstance(parent.get(name, getlink=True), h5py.HardLink)
    return is_own and parent.get(name, getclass=True) is h5py.Group


def numbered_groups(root: h5py.File, actions: str | None) -> NumberedGroups | None:
    """Finds a group for each episode, such as demo_0, demo_1, ..., in the root or in `data`.

    Returns None if there are other members too, or the first group has no actions.
    """
    is_nested = is_group(root, "data") and ACTIONS not in map(role_named, root)
    parent, path = (root["data"], "data/") if is_nested else (root, "")
    names = list(parent)
    stems = {match and match[1] for match in map(re.compile(r"(\D*)\d{1,18}").fullmatch, names)}
    if len(stems) != 1 or None in stems or not all(is_group(parent, name) for name in names):
        return None
    first = list(parent[names[0]])
    action_names = [
        name for name in first if (name == actions if actions else role_named(name) == ACTIONS)
    ]
    return (
        NumberedGroups(parent, f"{path}{stems.pop()}", names, min(action_names))
        if action_names
        else None
    )


def arrays_of_groups(file: ArrayFile, parent: h5py.Group, names: list[str]) -> ArraysOf:
    """Returns a function that opens the arrays of the group `names[index]`.

    That function notes the group's links, which it does not follow, in `file.unread`.
    """

    def arrays_of(index: int, wanted: str | None) -> dict[str, Array]:
        if wanted:
            return {wanted: Array(hdf5_array(parent.id, f"{names[index]}/{wanted}"))}
        arrays, links = hdf5_arrays(h5py.h5g.open(parent.id, names[index].encode()))
        file.unread |= dict.fromkeys(links, LINK)
        return {name: Array(rows) for name, rows in arrays.items()}

    return arrays_of


@contextlib.contextmanager
def open_hdf5(request: Request) -> Iterator[ArrayFile]:
    """Opens an HDF5 file's arrays. Those in a group for each episode are put end to end."""
    with open_file(request.path, request.name) as hdf5:
        limit_metadata_cache(hdf5)
        groups = numbered_groups(hdf5, request.keys.get(ACTIONS))
        if groups is None or ATTRIBUTE in hdf5.attrs:
            yield arrays_of_hdf5(request, hdf5)
            return
        file = arrays_of_hdf5(request, hdf5, but_for=groups.prefix)
        names = in_numeric_order(groups.names, file.name)
        join(file, names, arrays_of_groups(file, groups.parent, names), groups.actions)
        file.layout = in_groups(groups.prefix)
        yield file


def arrays_of_hdf5(request: Request, file: h5py.File, but_for: str | None = None) -> ArrayFile:
    """Returns the arrays of an HDF5 file, except for those whose names begin with `but_for`."""
    limit_metadata_cache(file)
    arrays, links = hdf5_arrays(file.id, but_for)
    return as_array_file(request, "HDF5", arrays, file.attrs, dict.fromkeys(links, LINK))
