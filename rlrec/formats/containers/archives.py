"""The arrays of an HDF5 file, an npz file or a Zarr store. Nothing is unpickled."""

import contextlib
import functools
import json
import math
import os
import shutil
import tempfile
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np

from rlrec.base.errors import DamagedError, RlrecError
from rlrec.base.windows import IS_WINDOWS
from rlrec.base.wording import listed
from rlrec.datasets.manifest import ATTRIBUTE, PADDED_ATTRIBUTE, check_version, mask_name
from rlrec.formats.containers.hdf5_groups import arrays_of_groups, numbered_groups
from rlrec.formats.containers.per_episode import in_numeric_order, join
from rlrec.formats.exchange import PROVENANCE
from rlrec.formats.importing.file import Array, ArrayFile
from rlrec.formats.importing.hdf5 import LINK, hdf5_arrays, limit_metadata_cache
from rlrec.formats.importing.layouts import in_groups
from rlrec.formats.importing.rows import Rows, check_written
from rlrec.formats.importing.source import Provenance, Request
from rlrec.formats.importing.zarr_codecs import open_zarr_array, why_not_decoded
from rlrec.stores.hdf5 import open_file
from rlrec.values.columns import ACTIONS, JSON

ZARR_MARKS = ("zarr.json", ".zgroup")
_NPY_HEADERS = {1: np.lib.format.read_array_header_1_0, 2: np.lib.format.read_array_header_2_0}
_MOST_STREAMS = 4
PICKLED = "is pickled objects, which are not loaded"


@contextlib.contextmanager
def open_hdf5(request: Request) -> Iterator[ArrayFile]:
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


def arrays_of_hdf5(request: Request, file: Any, but_for: str | None = None) -> ArrayFile:
    """The arrays of the file, except for those whose names begin with `but_for`."""
    limit_metadata_cache(file)
    arrays, links = hdf5_arrays(file.id, but_for)
    return _array_file(request, "HDF5", arrays, file.attrs, dict.fromkeys(links, LINK))


@contextlib.contextmanager
def open_zarr(request: Request) -> Iterator[ArrayFile]:
    import zarr  # slow to import

    is_folder = os.path.isdir(request.path)
    kind: Any = zarr.storage.LocalStore if is_folder else zarr.storage.ZipStore
    with kind(request.path, read_only=True) as store:
        try:
            root = zarr.open_group(store, mode="r")
        except zarr.errors.ContainsArrayError:
            raise RlrecError(
                f"{request.name} is one array. Give the group that holds it."
            ) from None
        _refuse_dataset(request.name, root.attrs)
        arrays: dict[str, Any] = {}
        unread = {}
        for name, described in sorted(_zarr_nodes(request.path)):
            codecs = {each["id"] for each in described.get("filters") or ()}
            if described.get("dtype") == "|O" and not codecs & {"vlen-utf8", "vlen-bytes"}:
                unread[name] = PICKLED
            elif flaw := why_not_decoded(described):
                unread[name] = flaw
            else:
                array = open_zarr_array(root, name, described)
                arrays[name] = array
                count_chunks = functools.partial(getattr, array, "nchunks_initialized")
                check_written(name, array, array.chunks, count_chunks)
        yield _array_file(request, "Zarr", arrays, root.attrs, unread)


def _zarr_nodes(path: str) -> Iterator[tuple[str, Any]]:
    """Each array's name and metadata. zarr's own listing stops at an array of pickled objects."""
    waiting: list[tuple[str, Any]] = [
        ("", Path(path) if os.path.isdir(path) else zipfile.Path(path))
    ]
    for name, folder in waiting:
        files = (folder / each for each in (".zarray", "zarr.json"))
        metadata = next((file.read_bytes() for file in files if file.is_file()), b"")
        if metadata and (described := json.loads(metadata)).get("node_type") != "group":
            yield name[1:], described
        elif metadata or (folder / ".zgroup").is_file():
            waiting += [(f"{name}/{each.name}", each) for each in folder.iterdir() if each.is_dir()]


@contextlib.contextmanager
def open_zip(request: Request) -> Iterator[ArrayFile]:
    with zipfile.ZipFile(request.path) as archive:
        names = archive.namelist()
        if set(ZARR_MARKS) & set(names):
            with open_zarr(request) as file:
                yield file
            return
        found = {
            name.removesuffix(".npy"): _npy(archive, name, request)
            for name in names
            if name.endswith(".npy")
        }
        if names and not found:
            advice = "Save the sheet as CSV." if "xl/workbook.xml" in names else "Unpack it."
            if any(name.endswith("/data.pkl") for name in names):
                advice = "It is from torch.save. Save the tensors with numpy.savez."
            raise RlrecError(f"{request.name} is a zip of {listed(names)}, not of arrays. {advice}")
        arrays = {name: rows for name, rows in found.items() if rows is not None}
        marks = arrays.keys() & {PROVENANCE, PADDED_ATTRIBUTE}
        attributes = {name: str(arrays.pop(name)[()]) for name in marks}
        unread = {name: PICKLED for name, rows in found.items() if rows is None}
        try:
            yield _array_file(request, "npz", arrays, attributes, unread)
        finally:
            for rows in arrays.values():
                if isinstance(rows, _NpyRows):
                    rows.close()


def _array_file(
    request: Request,
    container: str,
    arrays: Mapping[str, Rows],
    attributes: Mapping[str, Any],
    unread: dict[str, str],
) -> ArrayFile:
    _refuse_dataset(request.name, attributes)
    kept = Provenance.parse(attributes.get(PROVENANCE))
    as_json = kept.json_columns
    if padded := attributes.get(PADDED_ATTRIBUTE):
        check_version(manifest := json.loads(padded), request.name)
        kept = Provenance.parse(padded)
        as_json = [name for name, each in manifest["columns"].items() if each["dtype"] == JSON]
    masks = {name: arrays.get(mask_name(name)) for name in arrays} if kept.spaces else {}
    found = {
        name: Array(rows, masks.get(name), name in as_json)
        for name, rows in arrays.items()
        if not (kept.spaces and name.startswith(mask_name("")))
    }
    return ArrayFile(
        request.name, container, found, unread=unread, kept=kept, attributes=attributes
    )


def _refuse_dataset(name: str, attributes: Mapping[str, Any]) -> None:
    if ATTRIBUTE in attributes:
        raise RlrecError(
            f"rlrec wrote {name}, so it needs no import. "
            "To copy a dataset to another store, use `rlrec concat`."
        )


def _npy(archive: zipfile.ZipFile, name: str, request: Request) -> Rows | None:
    """None if it is pickled."""
    with archive.open(name) as member:
        version, _ = np.lib.format.read_magic(member)
        if version > 3:
            raise RlrecError(
                f"{name} in {request.name} is in version {version} of NumPy's format, and rlrec "
                "reads 1 to 3. Upgrade rlrec."
            )
        shape, by_columns, dtype = _NPY_HEADERS[min(version, 2)](member)
        if dtype.hasobject:
            return None
        if archive.getinfo(name).file_size - member.tell() != math.prod(shape) * dtype.itemsize:
            raise DamagedError(
                f"{name} in {request.name} is not of its stated size. Copy it again."
            )
        if not shape:
            return np.frombuffer(member.read(), dtype).reshape(())
        if not by_columns:
            return _NpyRows(archive, name, member.tell(), shape, dtype)
        # A row of these is spread over the whole member, which a zip file cannot seek in.
        # Windows could not delete the scratch folder while a file in it is mapped.
        with tempfile.TemporaryFile(dir=None if IS_WINDOWS else request.scratch) as unpacked:
            shutil.copyfileobj(member, unpacked)
            unpacked.flush()
            return np.memmap(unpacked, dtype, "r", shape=shape, order="F")


class _NpyRows:
    """A step back in a zip member unpacks it from its start, so each reader gets its own stream."""

    def __init__(
        self, archive: zipfile.ZipFile, name: str, start: int, shape: tuple[int, ...], dtype: Any
    ) -> None:
        self._archive, self._name, self._start = archive, name, start
        self._streams: list[IO[bytes]] = []
        self.shape, self.dtype = shape, dtype

    def __getitem__(self, rows: slice | tuple[int, slice]) -> np.ndarray:
        outer, rows, shape = (0, rows, self.shape) if isinstance(rows, slice) else (*rows, ())
        count, *row_shape = shape or self.shape[1:]
        start, stop, _ = rows.indices(count)
        row_bytes = self.dtype.itemsize * math.prod(row_shape)
        offset = self._start + (outer * count + start) * row_bytes
        content = self._read(offset, (stop - start) * row_bytes)
        return np.frombuffer(content, self.dtype).reshape(stop - start, *row_shape)

    def close(self) -> None:
        while self._streams:
            self._streams.pop().close()

    def _read(self, offset: int, size: int) -> bytes:
        behind = [each for each in self._streams if each.tell() <= offset]
        stream = max(behind, key=lambda each: each.tell(), default=None)
        stream = stream or self._archive.open(self._name)
        stream.seek(offset)
        others = [each for each in self._streams if each is not stream]
        self._streams = [stream, *others][:_MOST_STREAMS]
        return stream.read(size)
