"""Checksums of columns, and the digest that is made of them."""

import hashlib
import json
from concurrent.futures import Executor, Future

import numpy as np

from rlrec.datasets.manifest import ColumnEntry, mask_name
from rlrec.stores.codecs import Bytes, as_bytes
from rlrec.values.columns import TRANSITION_ROOTS, Block, Column, ColumnType, Schema, paths_under
from rlrec.values.schema import presence


class ColumnChecksum:
    """The running SHA-256 of a column's rows and of its mask. Block sizes do not affect it."""

    def __init__(self, column_type: ColumnType) -> None:
        self._type = column_type
        self._values = hashlib.sha256()
        self._mask = hashlib.sha256()
        self.rows = 0

    def update(self, column: Column) -> None:
        self.rows += len(column.values)
        self._values.update(content_of(column.values))
        if self._type.masked:
            self._mask.update(content_of(presence(column)))

    def copy(self) -> "ColumnChecksum":
        other = ColumnChecksum(self._type)
        other._values, other._mask, other.rows = self._values.copy(), self._mask.copy(), self.rows
        return other

    def entry(self) -> ColumnEntry:
        """Returns the column's entry for the manifest."""
        dtype, shape, masked, big, text_bytes = self._type
        entry = ColumnEntry(dtype=dtype, shape=list(shape), checksum=self._values.hexdigest())
        if masked:
            entry["mask_checksum"] = self._mask.hexdigest()
        if big:
            entry["big"] = True
        if text_bytes:
            entry["text_bytes"] = text_bytes
        return entry

    def mismatches(self, stated: ColumnEntry, path: str) -> list[str]:
        """Returns the column's path, its mask's, or both, where the checksum is not as `stated`."""
        found, keys = self.entry(), {path: "checksum", mask_name(path): "mask_checksum"}
        return [name for name, key in keys.items() if found.get(key) != stated.get(key)]


def content_of(values: np.ndarray) -> Bytes:
    """Returns the bytes of an array as they are hashed. Each string ends with a NUL."""
    if values.dtype == object:
        return "".join(text + "\0" for text in values).encode()
    return as_bytes(values)


class Checksums:
    """The checksums of several columns. Blocks are hashed in `pool` while the caller goes on."""

    def __init__(self, schema: Schema, pool: Executor) -> None:
        self._checksums = {path: ColumnChecksum(kind) for path, kind in schema.items()}
        self._pool, self._hashing = pool, list[Future[None]]()

    def update(self, block: Block) -> None:
        checksums = self.so_far()
        self._hashing = [self._pool.submit(checksums[path].update, block[path]) for path in block]

    def so_far(self) -> dict[str, ColumnChecksum]:
        """Waits for the blocks that are being hashed, and returns each column's checksum."""
        for each in self._hashing:
            each.result()
        return self._checksums

    def entries(self) -> dict[str, ColumnEntry]:
        return {path: checksum.entry() for path, checksum in self.so_far().items()}


def digest_of(columns: dict[str, ColumnEntry]) -> str:
    """Returns a dataset's digest, which is a hash of the checksums of its transitions."""
    named = [
        [path, *map(columns[path].get, ("dtype", "shape", "checksum", "mask_checksum"))]
        for path in sorted(paths_under(columns, *TRANSITION_ROOTS))
    ]
    return hashlib.sha256(json.dumps(named, separators=(",", ":")).encode()).hexdigest()
