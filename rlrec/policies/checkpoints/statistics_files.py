"""The saved VecNormalize files near a checkpoint, and whose they are by their names."""

import os
import re
from pathlib import Path

from rlrec.options.checkpoint_series import SUFFIXES
from rlrec.policies.checkpoints.sb3.zoo import companion_folders

_ZOOS_NAME, _HUBS_NAME = "vecnormalize.pkl", "vec_normalize.pkl"
# Words that say what a file is, and not whose.
_FILLER = re.compile(r"(vec|env|obs)?(norm(ali[sz](e|er|ed|ation))?)?(stats|statistics|env)?|model")


def statistics_beside(checkpoint: Path) -> list[Path]:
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
    if not (files := statistics_beside(checkpoint)):
        return {}
    checkpoints = {
        each: _own_words(each) for each in [checkpoint, *checkpoint.parent.glob("*.zip")]
    }
    return {file: _owner(file, checkpoints) for file in files}


def callbacks_file(checkpoint: Path) -> Path | None:
    """Where CheckpointCallback saves the statistics of a checkpoint that has its kind of name."""
    stem = re.sub(r"(?=_\d+_steps$)", "_vecnormalize", checkpoint.stem)
    return None if stem == checkpoint.stem else checkpoint.with_name(f"{stem}.pkl")


def _named_for(checkpoint: Path) -> list[Path]:
    """As sac_vecnormalize.pkl is for sac.zip, or else stats.pkl for a folder's only checkpoint."""
    own = [file for file, owner in _owners(checkpoint).items() if owner == checkpoint]
    return [file for file in own if _own_words(file)] or own


def usual_places(checkpoint: Path) -> list[Path]:
    """The files that are a checkpoint's statistics by their paths, the most specific first."""
    # Returning here saves reading a whole training run for each of its checkpoints.
    if (file := callbacks_file(checkpoint)) and file.is_file():
        return [file]
    own, *shared = companion_folders(checkpoint)
    named = _named_for(checkpoint)
    places = [own / _ZOOS_NAME, own / _HUBS_NAME, *(named if len(named) == 1 else [])]
    places += [folder / name for folder in shared for name in (_ZOOS_NAME, _HUBS_NAME)]
    return [place for place in dict.fromkeys(places) if place.is_file()]


def expected_place(checkpoint: Path, settings: Path | None) -> Path:
    """Where the tool that laid out a checkpoint and its config.yml would put the statistics."""
    if settings is None:
        return callbacks_file(checkpoint) or checkpoint.with_name(_ZOOS_NAME)
    return settings.with_name(_HUBS_NAME if settings.parent == checkpoint.parent else _ZOOS_NAME)


def unclaimed_statistics(checkpoint: Path) -> list[Path]:
    """The files beside it that are not named for another. A best model shares its run's."""
    is_best = _own_words(checkpoint) == ["best"]
    owners = _owners(checkpoint).items()
    return [file for file, owner in owners if is_best or owner in (None, checkpoint)]
