"""Checksums of columns, and the digest that is made of them."""

import hashlib
import json
from typing import Any

import numpy as np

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

    def entry(self) -> dict[str, Any]:
        """The column as the manifest describes it."""
        dtype, shape, masked, big, text_bytes = self._type
        optional = {
            "mask_checksum": masked and self._mask.hexdigest(),
            "big": big,
            "text_bytes": text_bytes,
        }
        entry = {"dtype": dtype, "shape": list(shape), "checksum": self._values.hexdigest()}
        return entry | {key: value for key, value in optional.items() if value}


def content_of(values: np.ndarray) -> Any:
    if values.dtype == object:
        return "".join(text + "\0" for text in values).encode()
    return as_bytes(values)


def digest_of(columns: dict[str, dict[str, Any]]) -> str:
    named = [
        [path, *map(columns[path].get, ("dtype", "shape", "checksum", "mask_checksum"))]
        for path in sorted(paths_under(columns, *TRANSITION_ROOTS))
    ]
    return hashlib.sha256(json.dumps(named, separators=(",", ":")).encode()).hexdigest()
