"""HDF5 files."""

import contextlib
import itertools
import math
import operator
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

import h5py
import numpy as np
from h5py._objects import phil

from rlrec.base.errors import DamagedError, RlrecError
from rlrec.base.optional import require
from rlrec.base.types import Json
from rlrec.stores import codecs
from rlrec.stores.place import Place, local_path
from rlrec.stores.store import (
    TEXT,
    ArraySpec,
    ArrayWriter,
    StoredArray,
    StoreReader,
    StoreWriter,
    padded,
)

ZSTD_FILTER = 32015
# The oldest file format whose own structures have checksums.
_FILE_FORMAT = (h5py.h5f.LIBVER_V110, h5py.h5f.LIBVER_V110)
_ANY_FORMAT = (h5py.h5f.LIBVER_EARLIEST, h5py.h5f.LIBVER_LATEST)
_WINDOWS_LOCK_VIOLATION = "GetLastError() = 33"
_TEXT_CHECKSUMS = "chunk_crc32"


def create_file(path: str, formats: tuple[int, int] = _ANY_FORMAT) -> h5py.File:
    """Creates an HDF5 file without caches, so that a write that fails does so in its own call.

    HDF5 would otherwise write as it closes an array. A failure there is only printed, and leaves
    the library in a state in which it crashes.
    """
    access = h5py.h5p.create(h5py.h5p.FILE_ACCESS)
    access.set_libver_bounds(*formats)
    access.set_file_locking(False, ignore_when_disabled=True)
    access.set_sieve_buf_size(0)
    access.set_cache(0, 1, 0, 1.0)
    creation = h5py.h5p.create(h5py.h5p.FILE_CREATE)
    creation.set_obj_track_times(False)
    return h5py.File(h5py.h5f.create(os.fsencode(path), fapl=access, fcpl=creation))


def open_file(path: str, name: object, **options: Any) -> h5py.File:
    """Opens an HDF5 file to read, or raises an error that tells a lock from damage."""
    try:
        try:
            return h5py.File(path, "r", **options)
        except OSError as error:
            if _is_locked(error):
                raise
            # The disk has no locks, or this process has the file open without one.
            return h5py.File(path, "r", locking=False, **options)
    except (PermissionError, FileNotFoundError):
        raise
    except OSError as error:
        if _is_locked(error) or re.search("already open|flag values", str(error)):
            raise RlrecError(
                f"{name} is open in a program that may be writing to it. Close it there. If that "
                "program was killed, clear the file's mark with `h5clear -s`."
            ) from error
        if "bad superblock version" in str(error):
            raise RlrecError(
                f"{name} is in a version of HDF5's format that the installed HDF5 "
                f"{h5py.version.hdf5_version} does not know. Upgrade h5py."
            ) from error
        fault = "cut off" if "truncated" in str(error) else "damaged"
        raise DamagedError(f"{name} is {fault}. Copy it again. ({error})") from error


def _is_locked(error: OSError) -> bool:
    return isinstance(error, BlockingIOError) or _WINDOWS_LOCK_VIOLATION in str(error)


def close_file(file: h5py.File) -> None:
    try:
        file.close()
    except RuntimeError as error:  # h5py raises this for a failed flush
        raise OSError(str(error)) from error


def write_chunk(array: h5py.Dataset, origin: tuple[int, ...], encoded: bytes) -> None:
    """Stores a compressed chunk as it is.

    HDF5 allows one thread at a time, and h5py takes its lock for all calls but those on chunks.
    """
    with phil:
        array.id.write_direct_chunk(origin, encoded)


class Hdf5Writer(StoreWriter):
    def __init__(self, place: Place, compression: str, scratch: str) -> None:
        self._compression = compression
        self.file = create_file(local_path(place, "HDF5"), _FILE_FORMAT)

    def create(self, name: str, spec: ArraySpec) -> ArrayWriter:
        # HDF5 compresses only text of one width. Pad it, unless a rare long row makes that huge.
        padded_text = spec.longest_text * math.prod(spec.shape)
        if not spec.chunks and padded_text > 64 * spec.total_text + (1 << 26):
            return _RaggedText(self.file, name, spec)
        return _Chunks(self.file, name, spec, self._compression)

    def compress(self, chunk: np.ndarray) -> bytes:
        return _filtered(chunk, self._compression)

    def finish(self, attributes: dict[str, str]) -> None:
        self.file.attrs.update(attributes)
        close_file(self.file)

    def close(self) -> None:
        with contextlib.suppress(OSError):  # on a full disk, the first error stands
            close_file(self.file)


def _create_groups(file: h5py.File, name: str) -> None:
    """Makes the groups above an array without timestamps, which h5py 3.12 would add."""
    creation = h5py.h5p.create(h5py.h5p.GROUP_CREATE)
    creation.set_obj_track_times(False)
    links = h5py.h5p.create(h5py.h5p.LINK_CREATE)
    links.set_char_encoding(h5py.h5t.CSET_ASCII if name.isascii() else h5py.h5t.CSET_UTF8)
    for group in itertools.accumulate(name.split("/")[:-1], "{}/{}".format):
        if group not in file:
            h5py.h5g.create(file.id, group.encode(), lcpl=links, gcpl=creation)


def _is_shuffled(dtype: np.dtype, compression: str) -> bool:
    return dtype.itemsize > 1 and dtype.kind != "S" and compression != "none"


def _filtered(chunk: np.ndarray, compression: str) -> bytes:
    """Returns a chunk as HDF5's own filters would store it."""
    is_shuffled = _is_shuffled(chunk.dtype, compression)
    content = codecs.shuffle(chunk) if is_shuffled else codecs.as_bytes(chunk)
    if compression == "gzip":
        return codecs.deflate(content, codecs.ZLIB_HEADER)
    return codecs.zstd(content) if compression == "zstd" else codecs.with_fletcher32(content)


class _Chunks(ArrayWriter):
    """Writes an array's chunks, compressed outside HDF5, whose own filters hold the GIL."""

    def __init__(self, file: h5py.File, name: str, spec: ArraySpec, compression: str) -> None:
        self._is_text = spec.dtype == TEXT
        dtype = h5py.string_dtype(length=max(1, spec.longest_text)) if self._is_text else spec.dtype
        self._dtype, self._spec, self._compression = dtype, spec, compression
        filters: dict[str, dict[str, Any]] = {
            "gzip": {"compression": "gzip", "compression_opts": codecs.GZIP_LEVEL},
            "zstd": {"compression": ZSTD_FILTER, "compression_opts": (codecs.ZSTD_LEVEL,)},
            "none": {"fletcher32": True},
        }
        is_shuffled = _is_shuffled(dtype, compression)
        layout = {"chunks": spec.chunk_shape, "shuffle": is_shuffled, **filters[compression]}
        _create_groups(file, name)
        self._array = file.create_dataset(
            name, spec.shape, dtype, track_times=False, **(layout if all(spec.shape) else {})
        )

    def encode(self, rows: np.ndarray) -> bytes:
        if self._is_text:
            encoded = [text.encode() for text in rows.flat]
            rows = np.array(encoded, self._dtype).reshape(rows.shape)
        return _filtered(padded(rows, self._spec.chunk_shape), self._compression)

    def write(self, index: int, encoded: bytes) -> None:
        origin = map(operator.mul, self._spec.chunk_position(index), self._spec.chunk_shape)
        write_chunk(self._array, tuple(origin), encoded)


class _RaggedText(ArrayWriter):
    """Writes an HDF5 array of variable-length strings, with a checksum for each chunk.

    HDF5 keeps such strings outside the chunks, where its own checksums do not reach.
    """

    def __init__(self, file: h5py.File, name: str, spec: ArraySpec) -> None:
        self._rows = spec.chunk_shape[0]
        self._checksums: list[int] = []
        _create_groups(file, name)
        self._array = file.create_dataset(
            name, spec.shape, h5py.string_dtype(), chunks=spec.chunk_shape, track_times=False
        )

    def encode(self, rows: np.ndarray) -> np.ndarray:
        return rows

    def write(self, index: int, encoded: np.ndarray) -> None:
        start = index * self._rows
        self._array[start : start + len(encoded)] = encoded
        self._checksums.append(_text_checksum(encoded))
        if start + len(encoded) == len(self._array):
            self._array.attrs[_TEXT_CHECKSUMS] = np.array(self._checksums, np.uint32)


def _text_checksum(rows: np.ndarray) -> int:
    return codecs.crc32("\0".join(rows.flat).encode())


class Hdf5Reader(StoreReader):
    """Reads the arrays and root attributes of an HDF5 file, chunk by chunk."""

    def __init__(self, place: Place) -> None:
        path = local_path(place, "HDF5")
        if place.is_folder() or not h5py.is_hdf5(path):
            if not place.is_folder() and place.size() < 8:
                raise DamagedError(f"{place} is empty or cut off. Copy it again.")
            raise RlrecError(f"{place} is not an HDF5 file, so it is not an rlrec dataset.")
        self._file = open_file(path, place, rdcc_nbytes=0)
        self._arrays: dict[str, tuple[h5py.Dataset, StoredArray]] = {}

    def attribute(self, name: str) -> Json:
        return self._file.attrs.get(name)

    def describe(self, name: str) -> StoredArray:
        """Returns an array's shape, dtype and rows per chunk. Raises if it lacks a chunk."""
        if name not in self._arrays:
            array = self._file[name]
            if str(ZSTD_FILTER) in array._filters or "zstd" in array._filters:
                require_zstd()
            if array.chunks:
                grid = [-(-size // chunk) for size, chunk in zip(array.shape, array.chunks)]
                if array.id.get_num_chunks() != math.prod(grid):
                    raise ValueError("a chunk is missing")
            dtype = TEXT if h5py.check_string_dtype(array.dtype) else array.dtype
            rows = (array.chunks or ArraySpec(array.shape, dtype).chunk_shape)[0]
            compression = "gzip" if _is_direct(array) else None
            self._arrays[name] = array, StoredArray(array.shape, dtype, rows, compression)
        return self._arrays[name][1]

    def read_chunk(self, name: str, index: int) -> np.ndarray:
        _, dtype, count, _ = self.describe(name)
        array = self._arrays[name][0]
        span = slice(index * count, (index + 1) * count)
        if dtype != TEXT:
            return np.asarray(array[span])
        rows = array.asstr()[span]
        checksums = array.attrs.get(_TEXT_CHECKSUMS)
        if checksums is not None and checksums[index] != _text_checksum(rows):
            raise ValueError("its text fails the checksum")
        return np.asarray(rows)

    def encoded_chunks(self, name: str, indices: Sequence[int]) -> Iterator[bytes]:
        array, described = self._arrays[name]
        read, others = array.id.read_direct_chunk, [0] * len(described.shape[1:])
        for index in indices:
            with phil:  # see `write_chunk`
                skipped_filters, encoded = read((index * described.chunk_rows, *others))
            if skipped_filters:
                raise ValueError("a chunk lacks its compression")
            yield bytes(encoded)

    @staticmethod
    def decode(encoded: bytes, array: StoredArray) -> codecs.Bytes:
        size = array.dtype.itemsize
        content = codecs.inflate(encoded, size * array.chunk_rows * math.prod(array.shape[1:]))
        return codecs.unshuffle(content, size) if size > 1 else content

    def stored_bytes(self, name: str) -> int:
        return int(self._file[name].id.get_storage_size())

    def copy_to(self, place: Place, attributes: dict[str, str], scratch: str) -> None:
        # It is copied to a new file, since an edited one keeps the old attributes in its free
        # space.
        with contextlib.closing(Hdf5Writer(place, "none", scratch)) as writer:
            for name in self._file:
                self._file.copy(name, writer.file)
            writer.finish(dict(self._file.attrs) | attributes)

    def close(self) -> None:
        self._file.close()


def _is_direct(array: h5py.Dataset) -> bool:
    """Returns whether an HDF5 array's chunks can be decompressed without HDF5.

    That takes gzip chunks of whole rows of numbers, filtered as rlrec writes them.
    """
    creation = array.id.get_create_plist()
    filters = [creation.get_filter(index)[0] for index in range(creation.get_nfilters())]
    shuffle = [h5py.h5z.FILTER_SHUFFLE] if array.dtype.itemsize > 1 else []
    is_whole_rows = bool(array.chunks) and array.chunks[1:] == array.shape[1:]
    is_numbers = array.dtype.kind in "biufc"
    return is_numbers and is_whole_rows and filters == [*shuffle, h5py.h5z.FILTER_DEFLATE]


def require_zstd() -> None:
    require("hdf5plugin", "zstd in HDF5")
