"""Reading the tensors that `torch.save` wrote, without PyTorch or running any code."""

import io
import math
from collections.abc import Callable

import numpy as np

from rlrec.policies.checkpoints import pickles
from rlrec.policies.checkpoints.archive import MAGIC, MAX_UNPACKED_BYTES, Archive
from rlrec.policies.checkpoints.pickles import Pickled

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
    """Returns the tensors of a saved PyTorch state dict as arrays, without PyTorch."""
    if not saved.startswith(MAGIC):
        return _read_stream(io.BytesIO(saved))
    with Archive(saved, name) as opened:
        return arrays_in(opened, saved_object(opened))


def saved_object(opened: Archive, any_name: bool = False) -> Pickled:
    """Returns what `torch.save` put in an archive, as inert data with its tensors unread.

    With `any_name`, the pickle may name any class or function. None is imported either way.
    """
    root = _root(opened)
    if f"{root}/byteorder" in opened.names and opened.read(f"{root}/byteorder") != b"little":
        raise ValueError("its weights are big-endian")
    return pickles.read_pickle(opened.read(f"{root}/data.pkl"), any_name)


def arrays_in(opened: Archive, state: dict[str, Pickled]) -> dict[str, np.ndarray]:
    """Reads the tensors of a state dict that `saved_object` found in an archive, as arrays."""
    return _arrays(state, lambda key: opened.read(f"{_root(opened)}/data/{key}"))


def _root(opened: Archive) -> str:
    return opened.names[0].partition("/")[0]


def _read_stream(stream: io.BytesIO) -> dict[str, np.ndarray]:
    """Reads the format before PyTorch 1.6: five pickles, then each storage after its length."""
    _magic, _protocol, _system, state, keys = (pickles.read_pickle(stream) for _ in range(5))
    dtypes = dict(_storage(_without_parameter(tensor)) for tensor in state.values())
    storages = {}
    for key in map(_checked_name, keys):
        count = int.from_bytes(stream.read(8), "little")
        storages[key] = stream.read(count * dtypes[key].itemsize)
    return _arrays(state, storages.__getitem__)


def _without_parameter(tensor: Pickled) -> Pickled:
    """Returns the pickled tensor inside a pickled nn.Parameter, or a plain tensor as it is."""
    return tensor.arguments[0] if tensor.name.last == "_rebuild_parameter" else tensor


def _storage(tensor: Pickled) -> tuple[str, np.dtype]:
    """Returns the key and the dtype of a pickled tensor's storage."""
    _, kind, key, *_ = tensor.arguments[0].arguments
    return _checked_name(key), np.dtype(_DTYPES[kind.last])


def _checked_name(key: object) -> str:
    if not isinstance(key, str):
        raise TypeError("a weight's name is not text")
    return key


def _arrays(state: dict[str, Pickled], read: Callable[[str], bytes]) -> dict[str, np.ndarray]:
    """Returns pickled tensors as arrays. `read` gives the bytes of a storage by its key."""
    storages: dict[str, bytes] = {}
    arrays = {}
    total = 0
    for name, saved in state.items():
        tensor = _without_parameter(saved)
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
        if total > MAX_UNPACKED_BYTES:
            raise ValueError("its weights are past the limit of 1 GiB")
        # NumPy checks that the strides stay within the buffer.
        steps = [stride * dtype.itemsize for stride in strides]
        arrays[_checked_name(name)] = np.ndarray(
            shape, dtype, storages[key], offset * dtype.itemsize, steps
        )
    return arrays
