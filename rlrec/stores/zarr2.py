"""Writing Zarr folders of format 2, which zarr 2 opens."""

import json
from pathlib import Path, PurePosixPath

import numpy as np
from numcodecs import Blosc

from rlrec.stores import codecs
from rlrec.stores.place import Place, local_path
from rlrec.stores.store import ArraySpec, ArrayWriter, StoreWriter, padded


class Zarr2Writer(StoreWriter):
    """Writes a Zarr 2 folder. `compression` names one of Blosc's compressors."""

    def __init__(self, place: Place, compression: str, scratch: str) -> None:
        self._root = Path(local_path(place, "Zarr format 2"))
        self._codec = Blosc(compression, codecs.ZSTD_LEVEL, Blosc.NOSHUFFLE)

    def create(self, name: str, spec: ArraySpec) -> ArrayWriter:
        folder = self._describe(name, spec.shape, spec.chunk_shape, spec.dtype)
        return _Chunks(folder, spec, self)

    def compress(self, chunk: np.ndarray) -> bytes:
        return bytes(self._codec.encode(codecs.as_bytes(chunk)))

    def write_whole(self, name: str, values: np.ndarray) -> None:
        """Writes a small array as one chunk. It may have no axis, or no element."""
        chunks = tuple(max(1, size) for size in values.shape)
        folder = self._describe(name, values.shape, chunks, values.dtype)
        if values.size:
            key = ".".join("0" * max(1, values.ndim))
            (folder / key).write_bytes(self._codec.encode(values.tobytes()))

    def _describe(
        self, name: str, shape: tuple[int, ...], chunks: tuple[int, ...], dtype: np.dtype
    ) -> Path:
        """Makes an array's folder with its metadata, and returns it."""
        (folder := self._root / name).mkdir(parents=True)
        for group in PurePosixPath(name).parents:
            (self._root / group / ".zgroup").write_text(json.dumps({"zarr_format": 2}))
        metadata = {
            "zarr_format": 2,
            "shape": shape,
            "chunks": chunks,
            "dtype": dtype.str,
            "order": "C",
            "compressor": self._codec.get_config(),
            "filters": None,
            "fill_value": None,
        }
        (folder / ".zarray").write_text(json.dumps(metadata))
        return folder

    def finish(self, attributes: dict[str, str]) -> None:
        (self._root / ".zattrs").write_text(json.dumps(attributes))


class _Chunks(ArrayWriter):
    """Writes the chunk files of one Zarr 2 array."""

    def __init__(self, folder: Path, spec: ArraySpec, store: StoreWriter) -> None:
        self._folder, self._spec, self._store = folder, spec, store

    def encode(self, rows: np.ndarray) -> bytes:
        return self._store.compress(padded(rows, self._spec.chunk_shape))

    def write(self, index: int, encoded: bytes) -> None:
        name = ".".join(map(str, self._spec.chunk_position(index)))
        (self._folder / name).write_bytes(encoded)
