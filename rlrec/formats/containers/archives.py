"""The arrays of an npz file or a Zarr store. Nothing is unpickled."""

import contextlib
import functools
import importlib.util
import json
import math
import os
import shutil
import tempfile
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import numpy as np
from numcodecs.abc import Codec
from numcodecs.registry import codec_registry, entries

from rlrec.base.errors import DamagedError, RlrecError
from rlrec.base.optional import install_command
from rlrec.base.types import Json, JsonObject
from rlrec.base.windows import IS_WINDOWS
from rlrec.base.wording import listed
from rlrec.datasets.manifest import ATTRIBUTE, PADDED_ATTRIBUTE, check_version, mask_name
from rlrec.formats.exchange import PROVENANCE
from rlrec.formats.importing.file import Array, ArrayFile
from rlrec.formats.importing.rows import Rows, check_written
from rlrec.formats.importing.source import Provenance, Request
from rlrec.values.columns import JSON

if TYPE_CHECKING:
    import zarr

ZARR_MARKS = ("zarr.json", ".zgroup")
_NPY_HEADERS = {1: np.lib.format.read_array_header_1_0, 2: np.lib.format.read_array_header_2_0}
_MAX_STREAMS = 4
PICKLED = "is pickled objects, which are not loaded"

_IMAGECODECS = "imagecodecs"
_IMAGE_CODECS = {
    f"imagecodecs_{kind}": f"{kind}_decode"
    for kind in ("jpegxl", "jpeg2k", "jpeg", "jpegls", "jpegxr", "png", "webp", "avif", "qoi")
}
"""Maps each Zarr codec whose chunks are image files to the function that decodes it."""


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
        _refuse_rlrec_dataset(request.name, root.attrs)
        arrays: dict[str, Rows] = {}
        unread = {}
        for name, zarr_json in sorted(_zarr_arrays(request.path)):
            codecs = {each["id"] for each in zarr_json.get("filters") or ()}
            if zarr_json.get("dtype") == "|O" and not codecs & {"vlen-utf8", "vlen-bytes"}:
                unread[name] = PICKLED
            elif flaw := _why_not_decoded(zarr_json):
                unread[name] = flaw
            else:
                array = _open_zarr_array(root, name, zarr_json)
                arrays[name] = array
                count_files = functools.partial(_count_chunk_files, request.path, name)
                check_written(name, array, array.shards or array.chunks, count_files)
        yield as_array_file(request, "Zarr", arrays, root.attrs, unread)


def _count_chunk_files(path: str, name: str) -> int:
    """Counts the files that hold the values of the array `name`, in a Zarr folder or zip.

    The `nchunks_initialized` of zarr 3.1 visits every chunk that the array could have instead.
    """
    if os.path.isdir(path):
        files = [file for *_, files in os.walk(os.path.join(path, name)) for file in files]
    else:
        with zipfile.ZipFile(path) as archive:
            members = (each for each in archive.namelist() if each.startswith(f"{name}/"))
            files = [each.rpartition("/")[2] for each in members]
    return sum(file not in ("", "zarr.json", ".zarray", ".zattrs") for file in files)


def _zarr_arrays(path: str) -> Iterator[tuple[str, JsonObject]]:
    """Yields each array's name and metadata. zarr's own listing stops at pickled objects."""
    waiting: list[tuple[str, Any]] = [
        ("", Path(path) if os.path.isdir(path) else zipfile.Path(path))
    ]
    for name, folder in waiting:
        files = (folder / each for each in (".zarray", "zarr.json"))
        metadata = next((file.read_bytes() for file in files if file.is_file()), b"")
        if metadata and (zarr_json := json.loads(metadata)).get("node_type") != "group":
            yield name[1:], zarr_json
        elif metadata or (folder / ".zgroup").is_file():
            waiting += [(f"{name}/{each.name}", each) for each in folder.iterdir() if each.is_dir()]


@contextlib.contextmanager
def open_zip(request: Request) -> Iterator[ArrayFile]:
    """Opens the arrays of a zip file, which is an npz file or a zipped Zarr store."""
    with zipfile.ZipFile(request.path) as archive:
        names = archive.namelist()
        if set(ZARR_MARKS) & set(names):
            with open_zarr(request) as file:
                yield file
            return
        found = {
            name.removesuffix(".npy"): _open_npy(archive, name, request)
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
            yield as_array_file(request, "npz", arrays, attributes, unread)
        finally:
            for rows in arrays.values():
                if isinstance(rows, _NpyRows):
                    rows.close()


def as_array_file(
    request: Request,
    container: str,
    arrays: Mapping[str, Rows],
    attributes: Mapping[str, Json],
    unread: dict[str, str],
) -> ArrayFile:
    """Returns a container's arrays as an `ArrayFile`, with their masks if rlrec exported them."""
    _refuse_rlrec_dataset(request.name, attributes)
    provenance = Provenance.parse(attributes.get(PROVENANCE))
    as_json = provenance.json_columns
    if padded := attributes.get(PADDED_ATTRIBUTE):
        check_version(manifest := json.loads(padded), request.name)
        provenance = Provenance.parse(padded)
        as_json = [name for name, each in manifest["columns"].items() if each["dtype"] == JSON]
    masks = {name: arrays.get(mask_name(name)) for name in arrays} if provenance.spaces else {}
    found = {
        name: Array(rows, masks.get(name), name in as_json)
        for name, rows in arrays.items()
        if not (provenance.spaces and name.startswith(mask_name("")))
    }
    return ArrayFile(
        request.name, container, found, unread=unread, kept=provenance, attributes=attributes
    )


def _refuse_rlrec_dataset(name: str, attributes: Mapping[str, Json]) -> None:
    if ATTRIBUTE in attributes:
        raise RlrecError(
            f"rlrec wrote {name}, so it needs no import. "
            "To copy a dataset to another store, use `rlrec concat`."
        )


def _open_npy(archive: zipfile.ZipFile, name: str, request: Request) -> Rows | None:
    """Opens an array of an npz file. Returns None if it holds pickled objects."""
    with archive.open(name) as member:
        version, _ = np.lib.format.read_magic(member)
        if version > 3:
            raise RlrecError(
                f"{name} in {request.name} is in version {version} of NumPy's format, and rlrec "
                "reads 1 to 3. Upgrade rlrec."
            )
        shape, is_fortran_order, dtype = _NPY_HEADERS[min(version, 2)](member)
        if dtype.hasobject:
            return None
        if archive.getinfo(name).file_size - member.tell() != math.prod(shape) * dtype.itemsize:
            raise DamagedError(
                f"{name} in {request.name} is not of its stated size. Copy it again."
            )
        if not shape:
            return np.frombuffer(member.read(), dtype).reshape(())
        if not is_fortran_order:
            return _NpyRows(archive, name, member.tell(), shape, dtype)
        # In Fortran order a row is spread over the whole member, and a zip file cannot seek.
        # Windows could not delete the scratch folder while a file in it is mapped.
        with tempfile.TemporaryFile(dir=None if IS_WINDOWS else request.scratch) as unpacked:
            shutil.copyfileobj(member, unpacked)
            unpacked.flush()
            return np.memmap(unpacked, dtype, "r", shape=shape, order="F")


class _NpyRows:
    """An array in an npz file, which is read a slice of rows at a time.

    It keeps several streams open at different offsets, since seeking back in a zip file
    decompresses from the start again.
    """

    def __init__(
        self,
        archive: zipfile.ZipFile,
        name: str,
        start: int,
        shape: tuple[int, ...],
        dtype: np.dtype,
    ) -> None:
        self._archive, self._name, self._start = archive, name, start
        self._streams: list[IO[bytes]] = []
        self.shape, self.dtype = shape, dtype

    def __getitem__(self, rows: slice | tuple[int, slice]) -> np.ndarray:
        if isinstance(rows, slice):
            outer, (count, *row_shape) = 0, self.shape
        else:
            (outer, rows), (count, *row_shape) = rows, self.shape[1:]
        start, stop, _ = rows.indices(count)
        row_bytes = self.dtype.itemsize * math.prod(row_shape)
        offset = self._start + (outer * count + start) * row_bytes
        content = self._read(offset, (stop - start) * row_bytes)
        return np.frombuffer(content, self.dtype).reshape(stop - start, *row_shape)

    def close(self) -> None:
        while self._streams:
            self._streams.pop().close()

    def _read(self, offset: int, size: int) -> bytes:
        """Reads bytes with the open stream that is nearest before `offset`, or with a new one."""
        behind = [each for each in self._streams if each.tell() <= offset]
        stream = max(behind, key=lambda each: each.tell(), default=None)
        stream = stream or self._archive.open(self._name)
        stream.seek(offset)
        others = [each for each in self._streams if each is not stream]
        self._streams = [stream, *others][:_MAX_STREAMS]
        return stream.read(size)


def _why_not_decoded(zarr_json: JsonObject) -> str | None:
    """Returns why a Zarr array with this metadata cannot be decoded, as a clause, or None."""
    for codec in _codecs_of(zarr_json):
        if codec == "pickle":
            return "has the codec pickle, which would run its code"
        if codec in _IMAGE_CODECS and not importlib.util.find_spec(_IMAGECODECS):
            command = install_command(_IMAGECODECS)
            return f"has the codec {codec}, which needs {_IMAGECODECS} (install it with: {command})"
        if codec not in (*_IMAGE_CODECS, *codec_registry, *entries):
            return f"has the codec {codec}, which no installed package registers with numcodecs"
    return None


def _open_zarr_array(group: "zarr.Group", name: str, zarr_json: JsonObject) -> Any:
    """Opens a Zarr array, with rlrec's image decoders registered only while it is opened."""
    decoders = {codec: _decoder(codec) for codec in _codecs_of(zarr_json) if codec in _IMAGE_CODECS}
    before = dict(codec_registry)
    codec_registry.update(decoders)
    try:
        return group[name]
    finally:  # the array has its decoders now, so the process gets its old registry back
        for codec in decoders:
            codec_registry.pop(codec)
        codec_registry.update(before)


def _codecs_of(zarr_json: JsonObject) -> list[str]:
    used = [zarr_json.get("compressor"), *(zarr_json.get("filters") or ())]
    return [each["id"] for each in used if each]


def _decoder(name: str) -> type[Codec]:
    """Returns a codec that ignores its settings, which differ between copies of imagecodecs."""
    decode = getattr(importlib.import_module(_IMAGECODECS), _IMAGE_CODECS[name])

    class Decoder(Codec):  # type: ignore[misc]  # numcodecs has no types
        codec_id = name

        def __init__(self, **settings: object) -> None:
            pass

        def encode(self, buf: bytes) -> bytes:
            raise NotImplementedError

        def decode(self, buf: bytes, out: object = None) -> np.ndarray:
            return np.ascontiguousarray(decode(bytes(buf)))

    return Decoder
