"""The statistics of observations and of returns that a saved VecNormalize holds."""

import math
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rlrec.base.errors import RlrecError, describe_error
from rlrec.policies.checkpoints.pickles import (
    MALFORMED,
    ForbiddenName,
    as_array,
    as_arrays,
    read_pickle,
)

MAX_BYTES = 256 * 2**20


class ValueUnit(NamedTuple):
    """How a checkpoint's values relate to the rewards that the environment gives."""

    scale: float | None = 1.0
    """What to multiply them by, or None if no known factor converts them."""
    cause: str = ""
    """Why there is no factor, and any way out."""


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
        self._normalises_rewards = bool(state["norm_reward"])
        returns = state["ret_rms"].state
        self._return_deviation = math.sqrt(float(as_array(returns["var"])) + epsilon)
        counter = next((part.state for part in running.values()), returns)
        self.count = round(float(as_array(counter.get("count", 0))))
        """How many observations they were worked out from, or 0 if the file does not say."""
        self.is_training = bool(state.get("training", True))
        self.last_observation = as_arrays(state.get("old_obs"))
        """The raw batch that VecNormalize was last given, by key. It is empty if there was none."""

    def value_unit(self, normalised_rewards: bool | None = None) -> ValueUnit:
        """`normalised_rewards` is what the run's settings say, which counts before the file."""
        if normalised_rewards is None:
            if not (self._normalises_rewards or self.is_training):
                return ValueUnit(
                    None,
                    f"{self.path} was saved for evaluation, which hides whether the rewards were "
                    "normalised in training. Save it with norm_reward as it was then, or say so "
                    "with `normalize` in a config.yml beside a Stable-Baselines3 zip",
                )
            normalised_rewards = self._normalises_rewards
        if normalised_rewards and not 0 < self._return_deviation < math.inf:
            return ValueUnit(None, f"{self.path} has no usable variance of the returns")
        return ValueUnit(self._return_deviation if normalised_rewards else 1.0)

    def fits(self, shapes: Mapping[Any, Any]) -> bool:
        return all(shapes.get(key) == mean.shape for key, mean in self.means.items())

    def check_fit(self, shapes: Mapping[Any, Any], checkpoint: str) -> None:
        if not self.fits(shapes):
            own = {key: mean.shape for key, mean in self.means.items()}
            raise RlrecError(
                f"The statistics in {self.path} are for observations of shape "
                f"{own.get(None, own)}, but {checkpoint} takes {shapes.get(None, shapes)}. "
                "Name its own with --vecnormalize FILE, or give --vecnormalize none."
            )

    def normalise(self, key: Any, batch: np.ndarray) -> np.ndarray:
        scores = (batch - self.means[key]) / self._deviations[key]
        return np.minimum(np.maximum(scores, -self._limit), self._limit).astype(np.float32)


def readable_statistics(files: Iterable[Path]) -> Iterator[Statistics]:
    """For a look at files that nobody named, so one that is damaged is passed over."""
    for file in files:
        try:
            yield Statistics(file, trusted=True)  # which allows any name, and still runs none
        except RlrecError:
            continue
