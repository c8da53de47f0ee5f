"""The files that the RL Zoo and its Hub repositories keep beside a checkpoint."""

import re
from collections import OrderedDict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlrec.base.errors import RlrecError
from rlrec.base.literals import parse_value
from rlrec.base.loading import split_arguments
from rlrec.policies.checkpoints.statistics import statistics_named_for

MAX_SETTINGS_BYTES = 2**20
# Any of these tells the Zoo's config.yml from that of some other program.
_ZOO_KEYS = ("n_timesteps", "normalize", "env_wrapper", "vec_env_wrapper")
_STATISTICS = ("vecnormalize.pkl", "vec_normalize.pkl")


@dataclass(frozen=True)
class Settings:
    """What a config.yml says that matters for acting."""

    path: Path
    normalises: bool
    wrappers: dict[str, str]
    """The full name of each, by its class name."""
    frame_stack: int
    time_limit: int | None
    """What the time feature counts down from in an environment without a limit."""


def find_settings(checkpoint: Path) -> Settings | None:
    for folder in _folders(checkpoint):
        path = folder / "config.yml"
        if path.is_file() and (settings := _read_settings(path)):
            return settings
    return None


def statistics_places(checkpoint: Path) -> list[Path]:
    """Where the statistics may be, the most specific place first."""
    places = [folder / name for folder in _folders(checkpoint) for name in _STATISTICS]
    named = statistics_named_for(checkpoint)
    own, *_ = _folders(checkpoint)
    in_own_folder = [place for place in places if place.parent == own]
    return [*in_own_folder, *(named if len(named) == 1 else []), *places]


def is_usual_name(statistics: Path) -> bool:
    """The Zoo's, or a CheckpointCallback's."""
    return bool(re.fullmatch(r"vec_?normalize|.+_vecnormalize_\d+_steps", statistics.stem))


def _folders(checkpoint: Path) -> list[Path]:
    """ENV_1/ENV beside ENV_1/ENV.zip or ENV_1/best_model.zip, and then the checkpoint's own."""
    folder = checkpoint.parent
    run = re.fullmatch(r"(.+?)_\d+(_[0-9a-f-]{36})?", folder.absolute().name)
    folders = [folder / checkpoint.stem, *([folder / run[1]] if run else []), folder]
    if checkpoint.is_symlink() and (target := checkpoint.resolve()).suffix == ".zip":
        folders += _folders(target)
    return folders


def _read_settings(path: Path) -> Settings | None:
    from rlrec.policies.checkpoints.sb3.tagged_yaml import load_yaml  # PyYAML is slow to import

    if path.stat().st_size > MAX_SETTINGS_BYTES:
        raise RlrecError(f"{path} is past the limit of 1 MiB for settings. Move it away.")
    content = path.read_bytes()
    try:
        found = load_yaml(content)
        is_zoos = isinstance(found, dict) and (
            found.keys() & _ZOO_KEYS or [*found] == ["frame_stack"]
        )
        return _settings(path, found) if is_zoos or isinstance(found, OrderedDict) else None
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        if not any(word.encode() in content for word in ("OrderedDict", *_ZOO_KEYS)):
            return None
        raise RlrecError(
            f"Cannot read the Zoo's settings in {path}: {' '.join(str(error).split())}. "
            "Correct the file, or move it away."
        ) from error


def _settings(path: Path, found: dict[Any, Any]) -> Settings:
    wrappers = _wrappers(found.get("env_wrapper")) | _wrappers(found.get("vec_env_wrapper"))
    names = {re.split("[.:]", name)[-1]: name for name in wrappers}

    def argument(wrapper: str, key: str) -> Any:
        return wrappers[names[wrapper]].get(key) if wrapper in names else None

    limit = argument("TimeFeatureWrapper", "max_steps")
    return Settings(
        path,
        normalises=_normalises_observations(found.get("normalize")),
        wrappers=names,
        frame_stack=max(
            1, int(found.get("frame_stack") or argument("VecFrameStack", "n_stack") or 1)
        ),
        time_limit=None if limit is None else int(limit),
    )


def _wrappers(given: Any) -> dict[str, dict[str, Any]]:
    """Each one's arguments by its name, from a name, a `{name: arguments}`, or a list of those."""
    wrappers: dict[str, Any] = {}
    for each in given if isinstance(given, list) else [given] if given else []:
        wrappers |= {each: None} if isinstance(each, str) else each
    return {name: arguments or {} for name, arguments in wrappers.items()}


def _normalises_observations(normalize: Any) -> bool:
    """The Zoo takes a flag, VecNormalize's arguments, or those as Python text, which it runs."""
    if isinstance(normalize, str):
        is_call = normalize.lstrip().startswith("dict(")
        normalize = split_arguments(normalize)[1] if is_call else parse_value(normalize)
    return bool(normalize.get("norm_obs", True) if isinstance(normalize, dict) else normalize)
