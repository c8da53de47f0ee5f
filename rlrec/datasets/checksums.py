"""Checksums of columns, and the digest that is made of them."""

import hashlib
import json
from typing import Any

import numpy as np

from rlrec.datasets.manifest import ColumnEntry, mask_name
from rlrec.stores.codecs import as_bytes
from rlrec.values.columns import TRANSITION_ROOTS, Column, ColumnType, paths_under
from rlrec.values.schema import presence


class ColumnChecksum:
    """SHA-256 of a column's rows and of its mask, wherever the blocks are cut."""

    def __init__(self, column_type: ColumnType) -> None:
        self._type = column_type
        self._values = hashlib.sha256()
        self._mask = hashlib.sha256()

    def update(self, column: Column) -> None:
        self._values.update(content_of(column.values))
        if self._type.masked:
            self._mask.update(content_of(presence(column)))

    def entry(self) -> ColumnEntry:
        """The column as the manifest describes it."""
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
        """Which of the column and its mask do not have the checksum that is stated."""
        found, keys = self.entry(), {path: "checksum", mask_name(path): "mask_checksum"}
        return [name for name, key in keys.items() if found.get(key) != stated.get(key)]


def content_of(values: np.ndarray) -> Any:
    if values.dtype == object:
        return "".join(text + "\0" for text in values).encode()
    return as_bytes(values)


def digest_of(columns: dict[str, ColumnEntry]) -> str:
    named = [
        [path, *map(columns[path].get, ("dtype", "shape", "checksum", "mask_checksum"))]
        for path in sorted(paths_under(columns, *TRANSITION_ROOTS))
    ]
    return hashlib.sha256(json.dumps(named, separators=(",", ":")).encode()).hexdigest()
