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
"""Some rows at a time, all of one dtype."""
FAST_DEFLATE = 1
# Below this, the index of a chunked array costs about what compression saves.
_COMPRESS_FROM_BYTES = 1 << 15


@contextlib.contextmanager
def new_hdf5(path: str) -> Iterator[Any]:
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
    import h5py

    first = next(pieces := iter(pieces))
    spec = ArraySpec((rows, *first.shape[1:]), first.dtype)
    is_text = first.dtype == object
    dtype = h5py.string_dtype() if is_text else first.dtype
    if not is_text and math.prod(spec.shape) * dtype.itemsize < _COMPRESS_FROM_BYTES:
        group.create_dataset(name, data=np.concatenate([first, *pieces]))
        return
    layout = {"chunks": spec.chunk_shape, "compression": GZIP_LEVEL, "shuffle": dtype.itemsize > 1}
    array = group.create_dataset(name, spec.shape, dtype, **({} if is_text else layout))
    # In whole chunks, since the file has no cache in which to gather one.
    start, waiting = 0, []
    for piece in itertools.chain([first], pieces):
        waiting.append(piece)
        stop = start + sum(map(len, waiting))
        stop -= 0 if is_text or stop == rows else stop % spec.chunk_shape[0]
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
    """`rows` is their number, or else the whole shape, which the pieces fill in C order."""
    first = next(pieces := iter(pieces))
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
