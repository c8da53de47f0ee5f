"""The files that the RL Zoo and its Hub repositories keep beside a checkpoint."""

import re
from collections import OrderedDict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlrec.base.errors import RlrecError
from rlrec.base.literals import parse_value
from rlrec.base.loading import split_arguments

MAX_SETTINGS_BYTES = 2**20
# Any of these tells the Zoo's config.yml from that of some other program.
_ZOO_KEYS = ("n_timesteps", "normalize", "env_wrapper", "vec_env_wrapper")


@dataclass(frozen=True)
class Settings:
    """What a config.yml says that matters for acting."""

    path: Path
    normalises_observations: bool | None
    normalises_rewards: bool | None
    """Both are None in a file that was written by hand and does not mention VecNormalize."""
    wrappers: dict[str, str]
    """The full name of each, by its class name."""
    frame_stack: int
    time_limit: int | None
    """What the time feature counts down from in an environment without a limit."""

    @property
    def may_normalise(self) -> bool:
        return not (self.normalises_observations is False and self.normalises_rewards is False)


def find_settings(checkpoint: Path) -> Settings | None:
    for folder in companion_folders(checkpoint):
        path = folder / "config.yml"
        if path.is_file() and (settings := _read_settings(path)):
            return settings
    return None


def companion_folders(checkpoint: Path) -> list[Path]:
    """ENV_1/ENV beside ENV_1/ENV.zip or ENV_1/best_model.zip, and then the checkpoint's own."""
    folder = checkpoint.parent
    run = re.fullmatch(r"(.+?)_\d+(_[0-9a-f-]{36})?", folder.absolute().name)
    folders = [folder / checkpoint.stem, *([folder / run[1]] if run else []), folder]
    if checkpoint.is_symlink() and (target := checkpoint.resolve()).suffix == ".zip":
        folders += companion_folders(target)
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
        normalises_observations=_normalises(found, "norm_obs"),
        normalises_rewards=_normalises(found, "norm_reward"),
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


def _normalises(found: dict[Any, Any], argument: str) -> bool | None:
    """The Zoo takes a flag, VecNormalize's arguments, or those as Python text, which it runs."""
    if "normalize" not in found:
        return False if "n_timesteps" in found or isinstance(found, OrderedDict) else None
    normalize = found["normalize"]
    if isinstance(normalize, str):
        is_call = normalize.lstrip().startswith("dict(")
        normalize = split_arguments(normalize)[1] if is_call else parse_value(normalize)
    return bool(normalize.get(argument, True) if isinstance(normalize, dict) else normalize)
