"""The statistics in a saved VecNormalize, and which checkpoint such a file belongs to."""

import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rlrec.base.errors import RlrecError, describe_error
from rlrec.options.checkpoint_series import SUFFIXES
from rlrec.policies.checkpoints import pickles
from rlrec.policies.checkpoints.pickles import ForbiddenName, Pickled
from rlrec.policies.checkpoints.sb3.zoo import companion_folders

MAX_BYTES = 256 * 2**20
Shapes = Mapping[Any, tuple[int, ...] | None]
"""The shape of each array of an observation by its key, which is None for a sole array."""

_ZOOS_NAME, _HUBS_NAME = "vecnormalize.pkl", "vec_normalize.pkl"
# Words that say what a file is, and not whose.
_FILLER = re.compile(r"(vec|env|obs)?(norm(ali[sz](e|er|ed|ation))?)?(stats|statistics|env)?|model")


class ValueUnit(NamedTuple):
    """How a checkpoint's values relate to the rewards that the environment gives."""

    scale: float | None = 1.0
    """The factor that converts the values to those units, or None if none is known."""
    cause: str = ""
    """Why there is no factor, and any way out."""


class Statistics:
    """A saved VecNormalize, which is read without running any code from it."""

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
            self._read(pickles.read_pickle(path.read_bytes(), any_name=trusted).state)
        except ForbiddenName as error:
            raise RlrecError(
                f"{path} is refused: it {error}. If you trust the file, add --trust-checkpoint."
            ) from error
        except pickles.MALFORMED as error:
            raise RlrecError(
                f"{path} is damaged, or is not a saved VecNormalize ({describe_error(error)}). "
                "Name the file that VecNormalize.save wrote."
            ) from error

    def _read(self, state: dict[str, Pickled]) -> None:
        epsilon = float(pickles.as_array(state["epsilon"]))
        self._limit = float(pickles.as_array(state["clip_obs"]))
        running = state["obs_rms"] if state["norm_obs"] else {}
        if not isinstance(running, dict):
            running = {None: running}
        elif state.get("norm_obs_keys") is not None and running:
            running = {key: running[key] for key in state["norm_obs_keys"]}
        self.means = {key: pickles.as_array(part.state["mean"]) for key, part in running.items()}
        self._deviations = {
            key: np.sqrt(pickles.as_array(part.state["var"]) + epsilon).reshape(
                self.means[key].shape
            )
            for key, part in running.items()
        }
        self._normalises_rewards = bool(state["norm_reward"])
        returns = state["ret_rms"].state
        self._return_deviation = math.sqrt(float(pickles.as_array(returns["var"])) + epsilon)
        counter = next((part.state for part in running.values()), returns)
        self.count = round(float(pickles.as_array(counter.get("count", 0))))
        """How many observations the statistics cover, or 0 if the file does not say."""
        self.is_training = bool(state.get("training", True))
        self.last_observation = pickles.as_arrays(state.get("old_obs"))
        """The raw batch that VecNormalize was last given, by key. It is empty if there was none."""

    def value_unit(self, normalised_rewards: bool | None = None) -> ValueUnit:
        """Returns how values learnt under these statistics convert to the raw rewards' units.

        `normalised_rewards` is what the run's settings say, if anything. It overrules the file.
        """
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

    def fits(self, shapes: Shapes) -> bool:
        return all(shapes.get(key) == mean.shape for key, mean in self.means.items())

    def check_fit(self, shapes: Shapes, checkpoint: str) -> None:
        if not self.fits(shapes):
            own = {key: mean.shape for key, mean in self.means.items()}
            raise RlrecError(
                f"The statistics in {self.path} are for observations of shape "
                f"{own.get(None, own)}, but {checkpoint} takes {shapes.get(None, shapes)}. "
                "Name its own with --vecnormalize FILE, or give --vecnormalize none."
            )

    def normalise(self, key: str | None, batch: np.ndarray) -> np.ndarray:
        scores = (batch - self.means[key]) / self._deviations[key]
        return np.asarray(
            np.minimum(np.maximum(scores, -self._limit), self._limit).astype(np.float32)
        )


def readable_statistics(files: Iterable[Path]) -> Iterator[Statistics]:
    """Yields the statistics in these files, and passes over any that is damaged."""
    for file in files:
        try:
            yield Statistics(file, trusted=True)  # which allows any name, and still runs none
        except RlrecError:
            continue


def statistics_beside(checkpoint: Path) -> list[Path]:
    """Returns the files in a checkpoint's folder that are a saved VecNormalize, by content."""

    def is_statistics(file: Path) -> bool:
        with file.open("rb") as stream:
            return b"vec_env.vec_normalize" in stream.read(128)

    names = (name for name in os.listdir(checkpoint.parent) if not name.endswith(SUFFIXES))
    files = map(checkpoint.with_name, names)
    return sorted(f for f in files if f.is_file() and os.access(f, os.R_OK) and is_statistics(f))


def _own_words(file: Path) -> list[str]:
    """Returns the words of a file's name, without those such as "vecnormalize" or "model"."""
    return [word for word in re.split(r"[\W_]+", file.stem.lower()) if not _FILLER.fullmatch(word)]


def _owner(statistics: Path, checkpoints: dict[Path, list[str]]) -> Path | None:
    """Returns the checkpoint whose name matches that of a VecNormalize file, or None.

    `checkpoints` maps each path to the words of its name.
    """
    words = _own_words(statistics)
    alike = [each for each, own in checkpoints.items() if own == words]
    starting = [each for each in alike if statistics.stem.startswith(each.stem)]
    if starting or (words and len(alike) == 1):
        return max(starting or alike, key=lambda each: len(each.stem))
    return next(iter(checkpoints)) if len(checkpoints) == 1 and not words else None


def _owners(checkpoint: Path) -> dict[Path, Path | None]:
    """Maps each VecNormalize file beside a checkpoint to the zip it is named for, or None."""
    if not (files := statistics_beside(checkpoint)):
        return {}
    checkpoints = {
        each: _own_words(each) for each in [checkpoint, *checkpoint.parent.glob("*.zip")]
    }
    return {file: _owner(file, checkpoints) for file in files}


def callbacks_file(checkpoint: Path) -> Path | None:
    """Returns where CheckpointCallback saves the statistics, or None for another name."""
    stem = re.sub(r"(?=_\d+_steps$)", "_vecnormalize", checkpoint.stem)
    return None if stem == checkpoint.stem else checkpoint.with_name(f"{stem}.pkl")


def _named_for(checkpoint: Path) -> list[Path]:
    """Returns the statistics named for a checkpoint, as sac_vecnormalize.pkl is for sac.zip."""
    own = [file for file, owner in _owners(checkpoint).items() if owner == checkpoint]
    return [file for file in own if _own_words(file)] or own


def usual_places(checkpoint: Path) -> list[Path]:
    """Returns the VecNormalize files where tools save a checkpoint's, the likeliest first."""
    # Returning here saves reading a whole training run for each of its checkpoints.
    if (file := callbacks_file(checkpoint)) and file.is_file():
        return [file]
    own, *shared = companion_folders(checkpoint)
    named = _named_for(checkpoint)
    places = [own / _ZOOS_NAME, own / _HUBS_NAME, *(named if len(named) == 1 else [])]
    places += [folder / name for folder in shared for name in (_ZOOS_NAME, _HUBS_NAME)]
    return [place for place in dict.fromkeys(places) if place.is_file()]


def expected_place(checkpoint: Path, settings: Path | None) -> Path:
    """Returns where the tool that saved a checkpoint would have put its statistics."""
    if settings is None:
        return callbacks_file(checkpoint) or checkpoint.with_name(_ZOOS_NAME)
    return settings.with_name(_HUBS_NAME if settings.parent == checkpoint.parent else _ZOOS_NAME)


def unclaimed_statistics(checkpoint: Path) -> list[Path]:
    """Returns the statistics beside a checkpoint that are not named for another one."""
    is_best = _own_words(checkpoint) == ["best"]  # a best model shares its run's statistics
    owners = _owners(checkpoint).items()
    return [file for file, owner in owners if is_best or owner in (None, checkpoint)]
