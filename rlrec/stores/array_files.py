"""Arrays that come in pieces, written to HDF5 and npz files without being held whole."""

import contextlib
import itertools
import math
import zipfile
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from rlrec.stores.codecs import GZIP_LEVEL, as_bytes
from rlrec.stores.store import ArraySpec

Pieces = Iterable[np.ndarray]
"""The rows of one array, some at a time, all of one dtype."""
FAST_DEFLATE = 1
# Below this, the index of a chunked array costs about what compression saves.
_COMPRESS_FROM_BYTES = 1 << 15


@contextlib.contextmanager
def new_hdf5(path: str) -> Iterator[Any]:
    """Creates an HDF5 file, and closes it on exit without hiding an earlier error."""
    from rlrec.stores.hdf5 import close_file, create_file

    file = create_file(path)
    try:
        yield file
    except BaseException:
        with contextlib.suppress(OSError):  # on a full disk, the first error stands
            close_file(file)
        raise
    close_file(file)


def write_hdf5(group: Any, name: str, rows: int, pieces: Pieces) -> None:
    """Writes an array of `rows` rows into an HDF5 group, compressed unless it is small or text."""
    import h5py

    pieces = iter(pieces)
    first = next(pieces)
    spec = ArraySpec((rows, *first.shape[1:]), first.dtype)
    is_text = first.dtype == object
    dtype = h5py.string_dtype() if is_text else first.dtype
    if not is_text and math.prod(spec.shape) * dtype.itemsize < _COMPRESS_FROM_BYTES:
        group.create_dataset(name, data=np.concatenate([first, *pieces]))
        return
    layout = {"chunks": spec.chunk_shape, "compression": GZIP_LEVEL, "shuffle": dtype.itemsize > 1}
    array = group.create_dataset(name, spec.shape, dtype, **({} if is_text else layout))
    # Only whole chunks are written, since the file has no cache in which to gather one.
    start, waiting = 0, []
    for piece in itertools.chain([first], pieces):
        waiting.append(piece)
        stop = start + sum(map(len, waiting))
        if not is_text and stop < rows:
            stop -= stop % spec.chunk_shape[0]
        if stop > start:
            joined = np.concatenate(waiting)
            array[start:stop] = joined[: stop - start]
            start, waiting = stop, [joined[stop - start :]]


def new_npz(path: str, compressed: bool = True) -> zipfile.ZipFile:
    method = zipfile.ZIP_DEFLATED if compressed else zipfile.ZIP_STORED
    return zipfile.ZipFile(path, "w", method, compresslevel=FAST_DEFLATE)


def write_npy(
    archive: zipfile.ZipFile, name: str, rows: int | tuple[int, ...], pieces: Pieces
) -> None:
    """Adds an array to an npz file. `rows` is its length or, as a tuple, its whole shape."""
    pieces = iter(pieces)
    first = next(pieces)
    header = {
        "descr": np.lib.format.dtype_to_descr(first.dtype),
        "fortran_order": False,
        "shape": rows if isinstance(rows, tuple) else (rows, *first.shape[1:]),
    }
    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
        np.lib.format.write_array_header_1_0(member, header)
        for piece in itertools.chain([first], pieces):
            member.write(as_bytes(piece).data)


def write_scalar(archive: zipfile.ZipFile, name: str, value: int | str) -> None:
    write_npy(archive, name, (), [np.array(value)])
