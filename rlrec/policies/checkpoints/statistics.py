"""The observation statistics of a saved VecNormalize, and whose they are."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from rlrec.base.errors import RlrecError, describe_error, warn
from rlrec.options.checkpoint_series import SUFFIXES
from rlrec.policies.checkpoints.pickles import MALFORMED, ForbiddenName, as_array, read_pickle

MAX_BYTES = 256 * 2**20
# Words that say what a file is, and not whose.
_FILLER = re.compile(r"(vec|env|obs)?(norm(ali[sz](e|er|ed|ation))?)?(stats|statistics|env)?|model")


def _statistics_beside(checkpoint: Path) -> list[Path]:
    """The files in its folder that are a saved VecNormalize, whatever their names."""

    def is_statistics(file: Path) -> bool:
        with file.open("rb") as stream:
            return b"vec_env.vec_normalize" in stream.read(128)

    names = (name for name in os.listdir(checkpoint.parent) if not name.endswith(SUFFIXES))
    files = map(checkpoint.with_name, names)
    return sorted(f for f in files if f.is_file() and os.access(f, os.R_OK) and is_statistics(f))


def _own_words(file: Path) -> list[str]:
    return [word for word in re.split(r"[\W_]+", file.stem.lower()) if not _FILLER.fullmatch(word)]


def _owner(statistics: Path, checkpoints: dict[Path, list[str]]) -> Path | None:
    """Of those with the same words of their own, the one whose name starts that of the file."""
    words = _own_words(statistics)
    alike = [each for each, own in checkpoints.items() if own == words]
    starting = [each for each in alike if statistics.stem.startswith(each.stem)]
    if starting or (words and len(alike) == 1):
        return max(starting or alike, key=lambda each: len(each.stem))
    return next(iter(checkpoints)) if len(checkpoints) == 1 and not words else None


def _owners(checkpoint: Path) -> dict[Path, Path | None]:
    if not (files := _statistics_beside(checkpoint)):
        return {}
    checkpoints = {
        each: _own_words(each) for each in [checkpoint, *checkpoint.parent.glob("*.zip")]
    }
    return {file: _owner(file, checkpoints) for file in files}


def statistics_named_for(checkpoint: Path) -> list[Path]:
    """As sac_vecnormalize.pkl is for sac.zip, or else stats.pkl for a folder's only checkpoint."""
    # CheckpointCallback's name first, which saves reading a whole training run for each of them.
    usual = re.sub(r"(?=_\d+_steps$)", "_vecnormalize", checkpoint.stem)
    if usual != checkpoint.stem and (file := checkpoint.with_name(f"{usual}.pkl")).is_file():
        return [file]
    own = [file for file, owner in _owners(checkpoint).items() if owner == checkpoint]
    return [file for file in own if _own_words(file)] or own


def unclaimed_statistics(checkpoint: Path) -> list[str]:
    """The names of those beside it that are not another's. A best model shares its run's."""
    is_best = _own_words(checkpoint) == ["best"]
    owners = _owners(checkpoint).items()
    return [file.name for file, owner in owners if is_best or owner in (None, checkpoint)]


def warn_of_unused_statistics(checkpoint: str, candidates: str) -> None:
    warn(
        f"{checkpoint} runs without statistics, though {candidates} beside it may be its own. "
        "Name them with --vecnormalize FILE, or give --vecnormalize none."
    )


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
