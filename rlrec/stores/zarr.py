"""Zarr folders, format 3."""

import asyncio
import functools
import itertools
import json
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import zarr
from numcodecs import VLenUTF8
from zarr.abc.store import ByteRequest, RangeByteRequest, Store, SuffixByteRequest
from zarr.codecs import Crc32cCodec, GzipCodec, ZstdCodec
from zarr.storage import MemoryStore

from rlrec.base.errors import DamagedError, RlrecError
from rlrec.base.types import Json
from rlrec.stores import codecs
from rlrec.stores.place import Place
from rlrec.stores.store import (
    TEXT,
    ArraySpec,
    ArrayWriter,
    StoredArray,
    StoreReader,
    StoreWriter,
    padded,
)

# An array of more chunks than this keeps them in shards, to make fewer files. A shard has this
# many chunks of the largest size, or as many small ones as hold those rows.
CHUNKS_PER_SHARD = 64
_MAX_SHARD_INDICES = 1024
# Chunks of a shard that lie this close together are read in one go.
_GAP_BYTES = 1 << 16
_NO_CHUNK = (2**64 - 1, 2**64 - 1)
_CODECS = {
    "zstd": (ZstdCodec(level=codecs.ZSTD_LEVEL, checksum=True), codecs.zstd),
    "gzip": (
        GzipCodec(level=codecs.GZIP_LEVEL),
        lambda content: codecs.deflate(content, codecs.GZIP_HEADER),
    ),
    "none": (Crc32cCodec(), codecs.with_crc32c),
}


class ZarrWriter(StoreWriter):
    """Writes a Zarr folder. Its metadata is made in memory, and the root's is stored last."""

    def __init__(self, place: Place, compression: str, scratch: str) -> None:
        self._place, self._scratch = place, scratch
        self._compress: Callable[[codecs.Bytes], bytes]
        self._codec, self._compress = _CODECS[compression]
        self._metadata: dict[str, Any] = {}
        self._root = zarr.create_group(MemoryStore(self._metadata), zarr_format=3)

    def create(self, name: str, spec: ArraySpec) -> ArrayWriter:
        rows, *others = spec.chunk_shape
        count, per_shard = -(-spec.shape[0] // rows), None
        if not spec.chunks and count > CHUNKS_PER_SHARD:
            per_shard = min(count, CHUNKS_PER_SHARD * spec.chunks_in_a_group)
        self._root.create_array(
            name,
            shape=spec.shape,
            dtype=str if spec.dtype == TEXT else spec.dtype,
            chunks=spec.chunk_shape,
            shards=(rows * per_shard, *others) if per_shard else None,
            compressors=self._codec,
        )
        return _Chunks(self._place / name, spec, per_shard, self._compress, self._scratch)

    def compress(self, chunk: np.ndarray) -> bytes:
        return self._compress(codecs.as_bytes(chunk))

    def finish(self, attributes: dict[str, str]) -> None:
        self._root.update_attributes(dict(attributes))
        for key in sorted(self._metadata, key=lambda key: key == "zarr.json"):
            (self._place / key).write(self._metadata[key].to_bytes(), self._scratch, durable=False)


class _Chunks(ArrayWriter):
    """Writes a Zarr array's chunk files directly, since zarr would hold a whole shard in memory.

    A shard here is Zarr's: one file of several chunks, followed by their index.
    """

    def __init__(
        self,
        place: Place,
        spec: ArraySpec,
        per_shard: int | None,
        compress: Callable[[codecs.Bytes], bytes],
        scratch: str,
    ) -> None:
        self._place, self._per_shard, self._compress = place, per_shard, compress
        self._spec, self._last = spec, (spec.shape[0] - 1) // spec.chunk_shape[0]
        self._file = f"{scratch}/chunks-{id(self)}"
        self._index: list[tuple[int, int]] = []

    def encode(self, rows: np.ndarray) -> bytes:
        chunk = padded(rows, self._spec.chunk_shape)
        is_text = chunk.dtype == TEXT
        return self._compress(VLenUTF8().encode(chunk) if is_text else codecs.as_bytes(chunk))

    def write(self, index: int, encoded: bytes) -> None:
        self._append(index, [encoded])

    def write_group(self, first: int, group: list[bytes]) -> None:
        while group:
            count = min(len(group), self._per_shard - len(self._index) if self._per_shard else 1)
            self._append(first + count - 1, group[:count])
            first, group = first + count, group[count:]

    def _append(self, index: int, chunks: list[bytes]) -> None:
        """Appends chunks, up to that at `index`, to a scratch file. A full one moves into place."""
        with open(self._file, "ab") as file:
            offsets = itertools.accumulate(map(len, chunks), initial=file.tell())
            file.write(b"".join(chunks))
            if self._per_shard:
                self._index += zip(offsets, map(len, chunks))
                missing = self._per_shard - len(self._index)
                if missing and index < self._last:
                    return
                shard_index = np.array(self._index + [_NO_CHUNK] * missing, "<u8")
                file.write(codecs.with_crc32c(codecs.as_bytes(shard_index)))
                self._index, index = [], index // self._per_shard
        key = "/".join(map(str, self._spec.chunk_position(index)))
        (self._place / f"c/{key}").receive(self._file, durable=False)


class _PlaceStore(Store):
    """A read-only zarr store over a local or S3 `Place`, which tells an outage from damage.

    Zarr would take a missing file for zeros, but rlrec writes every chunk, so here it is damage.
    The base class is `Store`, all of whose ways of reading call `get`, unlike its subclasses'.
    """

    supports_writes = supports_deletes = supports_listing = False

    def __init__(self, place: Place) -> None:
        super().__init__(read_only=True)
        self._place = place

    def __eq__(self, other: object) -> bool:
        return self is other

    def _unused(self, *arguments: object, **options: object) -> Any:
        raise NotImplementedError

    get_partial_values = exists = set = delete = list = list_prefix = list_dir = _unused

    async def get(self, key: str, prototype: Any = None, byte_range: Any = None) -> Any:
        return prototype.buffer.from_bytes(await asyncio.to_thread(self._read, key, byte_range))

    def _read(self, key: str, part: ByteRequest | None) -> bytes:
        file = self._place / key
        try:
            if isinstance(part, SuffixByteRequest):
                return file.read(max(0, file.size() - part.suffix), part.suffix)
            if isinstance(part, RangeByteRequest):
                return file.read(part.start, part.end - part.start)
            return file.read(part.offset if part else 0)
        except FileNotFoundError:
            raise ValueError(f"{key} is missing") from None


class ZarrReader(StoreReader):
    """Reads the arrays and root attributes of a Zarr 3 folder, chunk by chunk."""

    def __init__(self, place: Place) -> None:
        if not (place / "zarr.json").exists():
            raise RlrecError(f"{place} is not a Zarr 3 folder, so it is not an rlrec dataset.")
        try:
            self._attributes = dict(json.loads((place / "zarr.json").read()).get("attributes", {}))
        except (ValueError, TypeError, AttributeError) as error:
            raise DamagedError(
                f"{place} has a cut off or damaged zarr.json. Copy it again."
            ) from error
        self._place = place
        self._store = _PlaceStore(place)
        self._arrays: dict[str, tuple[zarr.Array[Any], StoredArray]] = {}
        self._shard_index = functools.lru_cache(_MAX_SHARD_INDICES)(_shard_index)

    def attribute(self, name: str) -> Json:
        return self._attributes.get(name)

    def describe(self, name: str) -> StoredArray:
        if name not in self._arrays:
            array = zarr.open_array(self._store, path=name, zarr_format=3, mode="r")
            dtype = TEXT if array.dtype.kind in "TOU" else array.dtype
            compression = None if dtype == TEXT else _own_compression(array)
            described = StoredArray(array.shape, dtype, array.chunks[0], compression)
            self._arrays[name] = array, described
        return self._arrays[name][1]

    def read_chunk(self, name: str, index: int) -> np.ndarray:
        _, dtype, count, _ = self.describe(name)
        try:
            return np.asarray(self._arrays[name][0][index * count : (index + 1) * count], dtype)
        except ExceptionGroup as group:  # raised from a part of a shard, and would hide an outage
            raise group.exceptions[0] from None

    def encoded_chunks(self, name: str, indices: Sequence[int]) -> Iterator[bytes]:
        """Yields the compressed bytes of chunks, from their own files or from Zarr's shards."""
        # For images, zarr's own pipeline costs several times as much as decompressing does.
        array, described = self._arrays[name]
        shards = array.shards
        per_shard = shards[0] // described.chunk_rows if shards else 1
        for shard, members in itertools.groupby(indices, lambda index: index // per_shard):
            file = self._place / f"{name}/c/{shard}{'/0' * len(described.shape[1:])}"
            try:
                if shards:
                    spans = self._shard_index(file, per_shard)[[i % per_shard for i in members]]
                    yield from _read_spans(file, spans.tolist())
                else:
                    yield file.read()
            except FileNotFoundError:
                raise ValueError(f"{file} is missing") from None

    @staticmethod
    def decode(encoded: bytes, array: StoredArray) -> codecs.Bytes:
        if array.compression == "gzip":
            size = array.dtype.itemsize * array.chunk_rows * math.prod(array.shape[1:])
            return codecs.inflate(encoded, size, codecs.GZIP_HEADER)
        return (codecs.unzstd if array.compression == "zstd" else codecs.without_crc32c)(encoded)

    def stored_bytes(self, name: str) -> int:
        return (self._place / name).size()

    def copy_to(self, place: Place, attributes: dict[str, str], scratch: str) -> None:
        def copy(source: Place, target: Place) -> None:
            if not source.is_folder():
                target.write(source.read(), scratch, durable=False)
            for name in source.names():
                copy(source / name, target / name)

        for name in self._place.names():
            if (self._place / name).is_folder():
                copy(self._place / name, place / name)
        root = json.loads((self._place / "zarr.json").read())
        root["attributes"] |= attributes
        (place / "zarr.json").write(json.dumps(root).encode(), scratch, durable=False)


def _own_compression(array: "zarr.Array[Any]") -> str | None:
    """Returns an array's compression, or None unless it is laid out as `_Chunks` writes it."""
    layouts = filter(None, (array.chunks, array.shards))
    if array.filters or any(each[1:] != array.shape[1:] for each in layouts):
        return None
    return next((name for name, (own, _) in _CODECS.items() if array.compressors == (own,)), None)


def _shard_index(file: Place, chunks: int) -> np.ndarray:
    """Returns the offset and the size of each chunk in a shard."""
    size = 16 * chunks + 4
    content = codecs.without_crc32c(file.read(max(0, file.size() - size), size))
    return np.frombuffer(content, "<u8").reshape(-1, 2)


def _read_spans(file: Place, spans: list[list[int]]) -> Iterator[bytes]:
    """Yields the bytes at each offset and size, in few reads."""
    runs = [[spans[0]]]
    for (offset, size), following in itertools.pairwise(spans):
        if not 0 <= following[0] - offset - size <= _GAP_BYTES:
            runs.append([])
        runs[-1].append(following)
    for run in runs:
        start = run[0][0]
        content = file.read(start, sum(run[-1]) - start)
        yield from (content[offset - start : offset - start + size] for offset, size in run)
