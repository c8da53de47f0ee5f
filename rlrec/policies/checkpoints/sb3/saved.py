"""The settings and weights in a Stable-Baselines3 zip, read without PyTorch or running any code."""

import base64
import json
import re
from collections.abc import Iterable
from pathlib import Path

from rlrec.base.types import JsonObject
from rlrec.policies.checkpoints import pickles
from rlrec.policies.checkpoints.archive import Archive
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
