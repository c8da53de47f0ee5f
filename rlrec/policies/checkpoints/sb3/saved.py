"""The contents of a Stable-Baselines3 zip. A pickled field is read only when it is asked for."""

import base64
import json
import re
from pathlib import Path
from typing import Any

from gymnasium import spaces

from rlrec.policies.checkpoints.archive import Archive
from rlrec.policies.checkpoints.network import NeedsTrust
from rlrec.policies.checkpoints.pickles import (
    ForbiddenName,
    as_array,
    as_dtype,
    as_shape,
    read_pickle,
)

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


class Saved:
    def __init__(self, path: Path, name: str, trusted: bool) -> None:
        self.name = name
        with Archive(path, name) as archive:
            self.fields: dict[str, Any] = json.loads(archive.read("data", MAX_SETTINGS_BYTES))
            self.weights = archive.read("policy.pth")
            version = archive.read(_VERSION, 100).decode() if _VERSION in archive.names else ""
        self.version = tuple(map(int, re.findall(r"\d+", version)[:2]))
        self.observation_space = _space(self.read("observation_space", any_name=trusted))
        self.action_space = _space(self.read("action_space", any_name=trusted))

    def pickled(self, field: str) -> bytes | None:
        value = self.fields.get(field)
        if isinstance(value, dict) and ":serialized:" in value:
            return base64.b64decode(value[":serialized:"])
        return None

    def read(self, field: str, default: Any = None, any_name: bool = False) -> Any:
        if (pickled := self.pickled(field)) is None:
            return self.fields.get(field, default)
        try:
            return read_pickle(pickled, any_name)
        except ForbiddenName as error:
            raise NeedsTrust(f"its {field} {error}") from error

    @property
    def exploration_rate(self) -> float:
        return min(max(float(as_array(self.read("exploration_rate", 0.0))), 0.0), 1.0)

    @property
    def algorithm(self) -> str:
        found = next((name for key, name in _TELLTALES.items() if key in self.fields), "unknown")
        if found == "SAC" and "policy_delay" in self.fields:
            return "CrossQ"
        if found == "TD3" and self.fields.get("target_noise_clip") == 0:
            return "DDPG"
        return found

    @property
    def was_normalised(self) -> bool | None:
        """Whether it trained inside a VecNormalize, where the file shows that.

        On-policy algorithms keep a raw observation beside the last one only in that case.
        """
        if "gae_lambda" not in self.fields and "n_delta" not in self.fields:
            return None
        if self.fields.get("_last_obs") is None:
            return None
        return self.fields.get("_last_original_obs") is not None


def _space(saved: Any, nested: bool = False) -> spaces.Space:
    """A pickled space of gym or Gymnasium, as one of the installed Gymnasium."""
    state = saved.state
    if "spaces" in state and not nested:
        return spaces.Dict([(key, _space(part, True)) for key, part in state["spaces"].items()])
    if "low" in state:
        low, high = as_array(state["low"]), as_array(state["high"])
        dtype = as_dtype(state["dtype"])
        return spaces.Box(low.astype(dtype), high.astype(dtype), low.shape, dtype.type)
    if "nvec" in state:
        return spaces.MultiDiscrete(as_array(state["nvec"]))
    if saved.name.last == "MultiBinary":
        shape = as_shape(state.get("_shape") or state["shape"])
        return spaces.MultiBinary(shape[0] if len(shape) == 1 else shape)
    return spaces.Discrete(int(as_array(state["n"])))
