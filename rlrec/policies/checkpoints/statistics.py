"""The observation statistics of a saved VecNormalize."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from rlrec.base.errors import RlrecError, describe_error
from rlrec.policies.checkpoints.pickles import MALFORMED, ForbiddenName, as_array, read_pickle

MAX_BYTES = 256 * 2**20


class Statistics:
    def __init__(self, path: Path, trusted: bool) -> None:
        self.path = path
        if not path.is_file():
            raise RlrecError(f"There is no file of statistics {path}. Check the path.")
        if path.stat().st_size > MAX_BYTES:
            raise RlrecError(
                f"{path} is larger than {MAX_BYTES // 2**20} MiB, the limit for statistics. "
                "Name the file that VecNormalize.save wrote."
            )
        try:
            self._read(read_pickle(path.read_bytes(), any_name=trusted).state)
        except ForbiddenName as error:
            raise RlrecError(
                f"{path} is refused: it {error}. If you trust the file, add --trust-checkpoint."
            ) from error
        except MALFORMED as error:
            raise RlrecError(
                f"{path} is damaged, or is not a saved VecNormalize ({describe_error(error)}). "
                "Name the file that VecNormalize.save wrote."
            ) from error

    def _read(self, state: dict[str, Any]) -> None:
        epsilon = float(as_array(state["epsilon"]))
        self._limit = float(as_array(state["clip_obs"]))
        running = state["obs_rms"] if state["norm_obs"] else {}
        if not isinstance(running, dict):
            running = {None: running}
        elif state.get("norm_obs_keys") is not None and running:
            running = {key: running[key] for key in state["norm_obs_keys"]}
        self.means = {key: as_array(part.state["mean"]) for key, part in running.items()}
        self._deviations = {
            key: np.sqrt(as_array(part.state["var"]) + epsilon).reshape(self.means[key].shape)
            for key, part in running.items()
        }
        self.reward_scale = None
        if state["norm_reward"]:
            self.reward_scale = float(np.sqrt(as_array(state["ret_rms"].state["var"]) + epsilon))

    def check_fit(self, shapes: Mapping[Any, Any], checkpoint: str) -> None:
        own = {key: mean.shape for key, mean in self.means.items()}
        if any(shapes.get(key) != shape for key, shape in own.items()):
            raise RlrecError(
                f"The statistics in {self.path} are for observations of shape "
                f"{own.get(None, own)}, but {checkpoint} takes {shapes.get(None, shapes)}. "
                "Name its own with --vecnormalize FILE, or give --vecnormalize none."
            )

    def normalise(self, key: Any, batch: np.ndarray) -> np.ndarray:
        scores = (batch - self.means[key]) / self._deviations[key]
        return np.minimum(np.maximum(scores, -self._limit), self._limit).astype(np.float32)
