"""Reads a saved PyTorch state dict into NumPy arrays, without PyTorch."""

import io
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from rlrec.policies.checkpoints import archive
from rlrec.policies.checkpoints.pickles import read_pickle

_DTYPES = {
    "FloatStorage": "<f4",
    "DoubleStorage": "<f8",
    "HalfStorage": "<f2",
    "LongStorage": "<i8",
    "IntStorage": "<i4",
    "ByteStorage": "u1",
    "BoolStorage": "?",
}


def read_state_dict(saved: bytes, name: str) -> dict[str, np.ndarray]:
    if not saved.startswith(archive.MAGIC):
        return _read_stream(io.BytesIO(saved))
    with archive.Archive(saved, name) as opened:
        root = opened.names[0].partition("/")[0]
        if f"{root}/byteorder" in opened.names and opened.read(f"{root}/byteorder") != b"little":
            raise ValueError("its weights are big-endian")
        state = read_pickle(opened.read(f"{root}/data.pkl"))
        return _arrays(state, lambda key: opened.read(f"{root}/data/{key}"))


def _read_stream(stream: io.BytesIO) -> dict[str, np.ndarray]:
    """The format before PyTorch 1.6: five pickles, and then each storage after its length."""
    _magic, _protocol, _system, state, keys = (read_pickle(stream) for _ in range(5))
    dtypes = dict(_storage(_plain(tensor)) for tensor in state.values())
    storages = {}
    for key in map(_text, keys):
        count = int.from_bytes(stream.read(8), "little")
        storages[key] = stream.read(count * dtypes[key].itemsize)
    return _arrays(state, storages.__getitem__)


def _plain(tensor: Any) -> Any:
    return tensor.arguments[0] if tensor.name.last == "_rebuild_parameter" else tensor


def _storage(tensor: Any) -> tuple[str, np.dtype]:
    _, kind, key, *_ = tensor.arguments[0].arguments
    return _text(key), np.dtype(_DTYPES[kind.last])


def _text(key: Any) -> str:
    if not isinstance(key, str):
        raise TypeError("a weight's name is not text")
    return key


def _arrays(state: dict[str, Any], read: Callable[[str], bytes]) -> dict[str, np.ndarray]:
    storages: dict[str, bytes] = {}
    arrays = {}
    total = 0
    for name, saved in state.items():
        tensor = _plain(saved)
        key, dtype = _storage(tensor)
        if key not in storages:
            storages[key] = read(key)
        offset, shape, strides = tensor.arguments[1:4]
        if len(shape) > 32 or not all(
            type(n) is int and n >= 0 for n in (offset, *shape, *strides)
        ):
            raise ValueError("a weight has an impossible shape")
        # Tensors may share a storage, so a small file can describe huge ones.
        total += math.prod(shape) * dtype.itemsize
        if total > archive.MAX_UNPACKED_BYTES:
            raise ValueError("its weights are past the limit of 1 GiB")
        # NumPy checks that the strides stay within the buffer.
        steps = [stride * dtype.itemsize for stride in strides]
        arrays[_text(name)] = np.ndarray(
            shape, dtype, storages[key], offset * dtype.itemsize, steps
        )
    return arrays
