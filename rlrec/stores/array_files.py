"""Arrays that come in pieces, written to HDF5 and npz files without being held whole."""

import contextlib
import itertools
import zipfile
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from rlrec.stores.codecs import GZIP_LEVEL, as_bytes
from rlrec.stores.store import CHUNK_BYTES, ArraySpec

Pieces = Iterable[np.ndarray]
"""Some rows at a time, all of one dtype."""
FAST_DEFLATE = 1
# Below this, the index of a chunked array costs about what compression saves.
_COMPRESS_FROM_BYTES = 1 << 15


@contextlib.contextmanager
def new_hdf5(path: str, cache_bytes: int = 4 * CHUNK_BYTES, **options: Any) -> Iterator[Any]:
    import h5py

    file = h5py.File(path, "w", locking=False, rdcc_nbytes=cache_bytes, **options)
    try:
        yield file
    except BaseException:
        with contextlib.suppress(OSError, RuntimeError):  # on a full disk, the first error stands
            file.close()
        raise
    try:
        file.close()
    except RuntimeError as error:  # h5py's word for a failed flush
        raise OSError(str(error)) from error


def write_hdf5(group: Any, name: str, rows: int, pieces: Pieces) -> None:
    import h5py

    first = next(pieces := iter(pieces))
    spec = ArraySpec((rows, *first.shape[1:]), first.dtype)
    is_text = first.dtype == object
    dtype = h5py.string_dtype() if is_text else first.dtype
    if not is_text and rows * first[:1].nbytes < _COMPRESS_FROM_BYTES:
        group.create_dataset(name, data=np.concatenate([first, *pieces]))
        return
    layout = {"chunks": spec.chunk_shape, "compression": GZIP_LEVEL, "shuffle": dtype.itemsize > 1}
    array = group.create_dataset(name, spec.shape, dtype, **({} if is_text else layout))
    start = 0
    for piece in itertools.chain([first], pieces):
        array[start : start + len(piece)] = piece
        start += len(piece)
    array.flush()  # here, since an error in its closing would only be printed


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
