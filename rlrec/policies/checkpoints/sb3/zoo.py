"""The files that the RL Zoo and its Hub repositories keep beside a checkpoint."""

import re
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from rlrec.base.checks import as_tuple
from rlrec.base.errors import RlrecError
from rlrec.base.literals import parse_value
from rlrec.base.loading import split_arguments
from rlrec.base.types import Json, JsonObject, Keywords

Result = TypeVar("Result")
MAX_SETTINGS_BYTES = 2**20
MAX_ARGUMENT_PARTS = 10_000
NOT_LITERAL = object()
"""Stands for an argument that is a Python object, or too large to be typed."""
# Any of these tells the Zoo's config.yml from that of some other program.
_ZOO_KEYS = ("n_timesteps", "normalize", "env_wrapper", "vec_env_wrapper", "env_kwargs")


@dataclass(frozen=True)
class ZooWrapper:
    """A wrapper that the RL Zoo's settings name. `wraps_vectors` is true for a VecEnv wrapper."""

    full_name: str
    arguments: Keywords
    wraps_vectors: bool

    @property
    def module(self) -> str:
        return self.full_name.replace(":", ".").rpartition(".")[0]

    @property
    def name(self) -> str:
        return self.full_name.replace(":", ".").rpartition(".")[2]


@dataclass(frozen=True)
class Settings:
    """The training settings in the RL Zoo's config.yml and args.yml that matter for acting."""

    paths: list[Path]
    """The files that the settings came from."""
    normalises_observations: bool | None
    normalises_rewards: bool | None
    """Whether VecNormalize scaled the rewards. It is None if the file does not mention that."""
    env_args: Keywords
    wrappers: list[ZooWrapper]
    """The wrappers of training, innermost first."""
    frame_stack: int

    @property
    def path(self) -> Path:
        return self.paths[0]

    @property
    def may_normalise(self) -> bool:
        return not (self.normalises_observations is False and self.normalises_rewards is False)


def find_settings(checkpoint: Path) -> Settings | None:
    """Returns the Zoo's settings that lie beside a checkpoint, or None if there are none."""
    for folder in companion_folders(checkpoint):
        config, command = folder / "config.yml", folder / "args.yml"
        settings = _read(config, ("OrderedDict", *_ZOO_KEYS), _config_settings)
        # As in the Zoo's own enjoy.py, --env-kwargs takes the place of those in the config.
        if env_args := _read(command, ("env_kwargs",), lambda _, found: _env_args(found)):
            settings = settings or Settings([], None, None, {}, [], 1)
            settings = replace(settings, paths=[*settings.paths, command], env_args=env_args)
        if settings:
            return settings
    return None


def companion_folders(checkpoint: Path) -> list[Path]:
    """Returns the folders that may hold a checkpoint's settings, the most specific first.

    Those are ENV_1/ENV beside ENV_1/ENV.zip or ENV_1/best_model.zip, and then the file's own.
    """
    folder = checkpoint.parent
    run = re.fullmatch(r"(.+?)_\d+(_[0-9a-f-]{36})?", folder.absolute().name)
    folders = [folder / checkpoint.stem, *([folder / run[1]] if run else []), folder]
    if checkpoint.is_symlink() and (target := checkpoint.resolve()).suffix == ".zip":
        folders += companion_folders(target)
    return folders


def _read(
    path: Path, telltales: Sequence[str], interpret: Callable[[Path, JsonObject], Result]
) -> Result | None:
    """Returns what `interpret` makes of a YAML file, or None if it is missing or not the Zoo's."""
    if not path.is_file():
        return None
    from rlrec.policies.checkpoints.tagged_yaml import load_yaml  # PyYAML is slow to import

    if path.stat().st_size > MAX_SETTINGS_BYTES:
        raise RlrecError(f"{path} is past the limit of 1 MiB for settings. Move it away.")
    content = path.read_bytes()
    try:
        found = load_yaml(content)
        return interpret(path, found) if isinstance(found, dict) else None
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        if not any(word.encode() in content for word in telltales):
            return None  # the file is another program's
        raise RlrecError(
            f"Cannot read the Zoo's settings in {path}: {' '.join(str(error).split())}. "
            "Correct the file, or move it away."
        ) from error


def _config_settings(path: Path, found: JsonObject) -> Settings | None:
    """Returns the settings in a parsed config.yml, or None if it is another program's."""
    if not (
        isinstance(found, OrderedDict) or found.keys() & _ZOO_KEYS or [*found] == ["frame_stack"]
    ):
        return None
    wrappers = _wrappers(found.get("env_wrapper"), wraps_vectors=False)
    wrappers += _wrappers(found.get("vec_env_wrapper"), wraps_vectors=True)
    stacks = (each.arguments.get("n_stack") for each in wrappers if each.name == "VecFrameStack")
    return Settings(
        [path],
        normalises_observations=_normalises(found, "norm_obs"),
        normalises_rewards=_normalises(found, "norm_reward"),
        env_args=_env_args(found),
        wrappers=wrappers,
        frame_stack=max(1, int(found.get("frame_stack") or next(stacks, None) or 1)),
    )


def _env_args(parsed: JsonObject) -> Keywords:
    """Returns the environment's keyword arguments from the RL Zoo's config.yml or args.yml."""
    arguments = _arguments(parsed.get("env_kwargs"))
    arguments.pop("render_mode", None)  # it changes no step, and rlrec sets its own
    return arguments


def _wrappers(given: object, wraps_vectors: bool) -> list[ZooWrapper]:
    """Returns the wrappers in a name, a `{name: arguments}`, or a list of those."""
    wrappers = []
    for each in as_tuple(given or None):
        for name, arguments in ({each: None} if isinstance(each, str) else each).items():
            if not isinstance(name, str):
                raise TypeError("a wrapper's name is not text")
            wrappers.append(ZooWrapper(str(name), _arguments(arguments), wraps_vectors))
    return wrappers


def _arguments(given: Json) -> Keywords:
    """Returns arguments from a dict or from Python text, with `NOT_LITERAL` for objects."""
    if isinstance(given, str):
        given = _parse_python(given)
    return {str(k): v if _is_literal(v) else NOT_LITERAL for k, v in (given or {}).items()}


def _is_literal(value: object) -> bool:
    """Returns whether a value is plain data, and small enough to be typed after a flag."""
    waiting: list[Json] = [value]
    for _ in range(MAX_ARGUMENT_PARTS):
        part = waiting.pop()
        if type(part) in (dict, list, tuple):
            waiting += [*part, *part.values()] if type(part) is dict else part
        elif type(part) not in (bool, int, float, str, type(None)):
            return False
        if not waiting or len(waiting) > MAX_ARGUMENT_PARTS:
            break
    return not waiting


def _parse_python(text: str) -> Json:
    """Parses arguments that are written as Python, without running them as the Zoo would."""
    return split_arguments(text)[1] if text.lstrip().startswith("dict(") else parse_value(text)


def _normalises(found: JsonObject, argument: str) -> bool | None:
    """Returns whether the settings turn on an argument of VecNormalize, or None if unstated."""
    if "normalize" not in found:
        return False if "n_timesteps" in found or isinstance(found, OrderedDict) else None
    normalize = found["normalize"]
    if isinstance(normalize, str):
        normalize = _parse_python(normalize)
    return bool(normalize.get(argument, True) if isinstance(normalize, dict) else normalize)
