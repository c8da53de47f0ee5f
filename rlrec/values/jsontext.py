"""Values as the rows of a JSON column."""

import json
from collections.abc import Callable, Hashable

import numpy as np

from rlrec.base.keys import NOT_TEXT, escape, unescape
from rlrec.base.types import Json
from rlrec.values.snapshot import Repr
from rlrec.values.types import Info

# ASCII, since HDF5 refuses NUL and both stores refuse lone surrogates.
dumps = json.JSONEncoder(separators=(",", ":")).encode


def to_json(value: object, on_repr: Callable[[str], None] = lambda text: None) -> str:
    """Returns a value from `snapshot_info` as JSON, and calls `on_repr` with each `repr` in it."""

    def convert(value: object) -> Json:
        if isinstance(value, np.ndarray) and value.dtype.kind != "c":
            return value.tolist()
        if isinstance(value, np.ndarray | np.generic):
            value = value.tolist()
        if isinstance(value, dict):
            return {_json_key(key): convert(member) for key, member in value.items()}
        if isinstance(value, list):
            return [convert(member) for member in value]
        if isinstance(value, int) and value.bit_length() > 10_000:  # Python will not print it
            value = Repr(hex(value))
        if isinstance(value, complex | Repr):
            value = str(value)
            on_repr(value)
        return value

    return dumps(convert(value))


def _json_key(key: Hashable) -> str:
    if not isinstance(key, str):
        return escape(key)
    return NOT_TEXT + escape(repr(key)) if key.startswith(NOT_TEXT) else key


def _restore_keys(pairs: list[tuple[str, Json]]) -> Info:
    return {unescape(key) if key.startswith(NOT_TEXT) else key: value for key, value in pairs}


from_json = json.JSONDecoder(object_pairs_hook=_restore_keys).decode
