"""The files that the RL Zoo and its Hub repositories keep beside a checkpoint."""

import re
from dataclasses import dataclass
from pathlib import Path

from rlrec.base.errors import RlrecError

MAX_SETTINGS_BYTES = 2**20
# The Zoo dumps an OrderedDict as YAML: a list of [key, value] pairs. A plain mapping is read too.
_PAIR = re.compile(r"^(?:- |  )- (?:- |\[)(\w+),?", re.MULTILINE)
_MAPPING_KEY = re.compile(r"^(\w+):", re.MULTILINE)
# A dotted name, unless it is the value of a wrapper's argument.
_CLASS_NAME = re.compile(r"(?<![\w.])(?<!: )(?:[A-Za-z_]\w*\.)+([A-Za-z_]\w*)")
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
    if during := re.fullmatch(r"(.+)_(\d+_steps)", checkpoint.stem):  # from a CheckpointCallback
        places.insert(0, checkpoint.with_name(f"{during[1]}_vecnormalize_{during[2]}.pkl"))
    return places


def _folders(checkpoint: Path) -> list[Path]:
    """ENV_1/ENV beside ENV_1/ENV.zip or ENV_1/best_model.zip, and then the checkpoint's own."""
    folder = checkpoint.parent
    run = re.fullmatch(r"(.+?)_\d+(_[0-9a-f-]{36})?", folder.absolute().name)
    folders = [folder / checkpoint.stem, *([folder / run[1]] if run else []), folder]
    if checkpoint.is_symlink() and (target := checkpoint.resolve()).suffix == ".zip":
        folders += _folders(target)
    return folders


def _read_settings(path: Path) -> Settings | None:
    if path.stat().st_size > MAX_SETTINGS_BYTES:
        raise RlrecError(f"{path} is past the limit of 1 MiB for settings. Move it away.")
    text = re.sub(r"(?m)(^|\s)#.*$", "", path.read_text(errors="replace"))
    ordered = "collections.OrderedDict" in text.lstrip().partition("\n")[0]
    _, *parts = (_PAIR if ordered else _MAPPING_KEY).split(text)
    entries = dict(zip(parts[::2], parts[1::2]))
    if not ordered and not entries.keys() & {"n_timesteps", "normalize", "env_wrapper"}:
        return None  # some other program's config.yml
    normalize = entries.get("normalize", "false").strip(" \n-[]'\"").lower()
    switched_off = normalize in ("false", "null", "no", "") or re.search(
        r"norm_obs\W+false", normalize
    )
    wrappers = entries.get("env_wrapper", "") + "\n" + entries.get("vec_env_wrapper", "")
    stack = re.search(r"\d{1,4}", entries.get("frame_stack", "")) or re.search(
        r"(?<=n_stack: )\d{1,4}", entries.get("vec_env_wrapper", "")
    )
    limit = re.search(r"TimeFeatureWrapper\W+max_steps: (\d{1,12})", wrappers)
    return Settings(
        path,
        normalises=not switched_off,
        wrappers={match[1]: match[0] for match in _CLASS_NAME.finditer(wrappers)},
        frame_stack=max(int(stack[0]), 1) if stack else 1,
        time_limit=int(limit[1]) if limit else None,
    )
