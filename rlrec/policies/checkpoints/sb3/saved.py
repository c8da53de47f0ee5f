"""The settings and weights in a Stable-Baselines3 zip, read without PyTorch or running any code."""

import base64
import io
import json
import math
import re
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np

from rlrec.base.types import JsonObject
from rlrec.policies.checkpoints import pickles
from rlrec.policies.checkpoints.archive import MAGIC, MAX_UNPACKED_BYTES, Archive
from rlrec.policies.checkpoints.network import NeedsTrust
from rlrec.policies.checkpoints.pickles import ForbiddenName, Pickled

MAX_SETTINGS_BYTES = 256 * 2**20
_VERSION = "_stable_baselines3_version"
# The first of these fields that a checkpoint has tells its algorithm.
_TELLTALES = {
    "n_delta": "ARS",
    "cg_max_steps": "TRPO",
    "clip_range": "PPO",
    "gae_lambda": "A2C",
    "n_quantiles": "QR-DQN",
    "exploration_rate": "DQN",
    "top_quantiles_to_drop_per_net": "TQC",
    "target_entropy": "SAC",
    "policy_delay": "TD3",
}

_DTYPES = {
    "FloatStorage": "<f4",
    "DoubleStorage": "<f8",
    "HalfStorage": "<f2",
    "LongStorage": "<i8",
    "IntStorage": "<i4",
    "ByteStorage": "u1",
    "BoolStorage": "?",
}


class Saved:
    """The settings, spaces and raw weights in a Stable-Baselines3 zip."""

    def __init__(self, path: Path, name: str, trusted: bool) -> None:
        self.name = name
        with Archive(path, name) as archive:
            self.fields: JsonObject = json.loads(archive.read("data", MAX_SETTINGS_BYTES))
            self.weights = archive.read("policy.pth")
            version = archive.read(_VERSION, 100).decode() if _VERSION in archive.names else ""
        self.version = tuple(map(int, re.findall(r"\d+", version)[:2]))
        self.observation_space = pickles.as_space(self.read("observation_space", any_name=trusted))
        self.action_space = pickles.as_space(self.read("action_space", any_name=trusted))

    def pickled(self, field: str) -> bytes | None:
        """Returns the pickle that a field holds, or None if the field is plain JSON or missing."""
        value = self.fields.get(field)
        if isinstance(value, dict) and ":serialized:" in value:
            return base64.b64decode(value[":serialized:"])
        return None

    def read(self, field: str, default: object = None, any_name: bool = False) -> Pickled:
        """Returns a field's value, with any pickle read as inert data."""
        if (pickled := self.pickled(field)) is None:
            return self.fields.get(field, default)
        try:
            return pickles.read_pickle(pickled, any_name)
        except ForbiddenName as error:
            raise NeedsTrust(f"its {field} {error}") from error

    @property
    def exploration_rate(self) -> float:
        return min(max(float(pickles.as_array(self.read("exploration_rate", 0.0))), 0.0), 1.0)

    @property
    def algorithm(self) -> str:
        found = next((name for key, name in _TELLTALES.items() if key in self.fields), "unknown")
        if found == "SAC" and "policy_delay" in self.fields:
            return "CrossQ"
        if found == "TD3" and self.fields.get("target_noise_clip") == 0:
            return "DDPG"
        return found


def layer_names(weights: Iterable[str], prefix: str) -> list[str]:
    """Returns the names of the linear layers of the nn.Sequential at `prefix`, in order."""
    pattern = re.compile(re.escape(prefix) + r"\.(\d+)\.weight")
    found = sorted(int(match[1]) for match in map(pattern.fullmatch, weights) if match)
    return [f"{prefix}.{index}" for index in found]


def read_state_dict(saved: bytes, name: str) -> dict[str, np.ndarray]:
    """Returns the tensors of a saved PyTorch state dict as arrays, without PyTorch."""
    if not saved.startswith(MAGIC):
        return _read_stream(io.BytesIO(saved))
    with Archive(saved, name) as opened:
        root = opened.names[0].partition("/")[0]
        if f"{root}/byteorder" in opened.names and opened.read(f"{root}/byteorder") != b"little":
            raise ValueError("its weights are big-endian")
        state = pickles.read_pickle(opened.read(f"{root}/data.pkl"))
        return _arrays(state, lambda key: opened.read(f"{root}/data/{key}"))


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
