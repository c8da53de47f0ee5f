"""The arrays of an HDF5 or npz file by name, read a slice at a time and never unpickled."""

import contextlib
import math
import shutil
import tempfile
import zipfile
from collections.abc import Container, Iterator
from typing import IO, Any

import h5py
import numpy as np

from rlrec.base.errors import RlrecError
from rlrec.datasets.manifest import ATTRIBUTE, PADDED_ATTRIBUTE
from rlrec.formats.exchange import PROVENANCE
from rlrec.formats.importing.source import Request


def is_npz(path: str) -> bool:
    with open(path, "rb") as file:
        return file.read(2) == b"PK"


def hdf5_arrays(group: h5py.Group, prefix: str = "") -> dict[str, h5py.Dataset]:
    """The arrays under a group. Links, which can lead to other files, are not followed."""
    arrays = {}

    def visit(name: str, member: Any) -> None:
        if isinstance(member, h5py.Dataset):
            if member.external or member.is_virtual:
                raise RlrecError(
                    f"{member.name} keeps its values in other files, which are not opened. "
                    "Make the file self-contained, as with h5repack."
                )
            arrays[prefix + name] = member

    group.visititems(visit)
    return arrays


@contextlib.contextmanager
def open_arrays(request: Request) -> Iterator[tuple[dict[str, Any], str | None]]:
    """The arrays, and the provenance if rlrec exported them. A pickled array is None."""
    if not is_npz(request.path):
        with h5py.File(request.path, "r", locking=False) as file:
            _refuse_own(request.name, file.attrs)
            yield hdf5_arrays(file), file.attrs.get(PROVENANCE)
        return
    with zipfile.ZipFile(request.path) as archive, contextlib.ExitStack() as stack:
        arrays = {
            name.removesuffix(".npy"): _npy(stack.enter_context(archive.open(name)), request)
            for name in archive.namelist()
            if name.endswith(".npy")
        }
        _refuse_own(request.name, arrays.keys() & {PADDED_ATTRIBUTE})
        kept = arrays.pop(PROVENANCE, None)
        yield arrays, None if kept is None else str(kept[()])


def _refuse_own(name: str, marks: Container[str]) -> None:
    if PADDED_ATTRIBUTE in marks:
        raise RlrecError(f"{name} is a padded batch. Use the dataset it was made from.")
    if ATTRIBUTE in marks:
        raise RlrecError(
            f"rlrec wrote {name}, so it needs no import. "
            "To copy a dataset to another store, use `rlrec concat`."
        )


def _npy(member: IO[bytes], request: Request) -> Any:
    npy = np.lib.format
    is_old = npy.read_magic(member) == (1, 0)
    shape, by_columns, dtype = (npy.read_array_header_1_0 if is_old else npy.read_array_header_2_0)(
        member
    )
    if dtype.hasobject:
        return None
    if not shape:
        return np.frombuffer(member.read(), dtype).reshape(())
    if not by_columns:
        return _NpyRows(member, shape, dtype)
    # A row of these is spread over the whole member, which a zip file cannot seek in.
    with tempfile.TemporaryFile(dir=request.scratch) as unpacked:
        shutil.copyfileobj(member, unpacked)
        unpacked.flush()
        return np.memmap(unpacked, dtype, "r", shape=shape, order="F")


class _NpyRows:
    """Read it forwards: a step back decompresses the member from its start."""

    def __init__(self, member: IO[bytes], shape: tuple[int, ...], dtype: np.dtype) -> None:
        self._member, self._start = member, member.tell()
        self.shape, self.dtype = shape, dtype

    def __getitem__(self, rows: slice) -> np.ndarray:
        start, stop, _ = rows.indices(self.shape[0])
        row_bytes = self.dtype.itemsize * math.prod(self.shape[1:])
        self._member.seek(self._start + start * row_bytes)
        content = self._member.read((stop - start) * row_bytes)
        return np.frombuffer(content, self.dtype).reshape(stop - start, *self.shape[1:])
