"""Finding a checkpoint on disk or on the Hugging Face Hub, telling its kind, and loading it."""

import contextlib
import dataclasses
import fnmatch
import glob
import os
import posixpath
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

import gymnasium

from rlrec.base.devices import CUDA, device_entry
from rlrec.base.errors import RlrecError, UsageError, describe_error, warn
from rlrec.base.loading import hash_files
from rlrec.base.optional import require
from rlrec.options.checkpoint_series import (
    BRAX_SETTINGS,
    HUB,
    LEROBOT_SETTINGS,
    SUFFIXES,
    ZOO_METRICS,
    checkpoints_in,
)
from rlrec.policies.checkpoints import (
    Request,
    archive,
    brax,
    exported,
    onnx_model,
    rsl_rl,
    torch_model,
)
from rlrec.policies.checkpoints.lerobot import saved as lerobot
from rlrec.policies.checkpoints.network import Checkpoint
from rlrec.policies.checkpoints.sb3 import load as sb3
from rlrec.policies.policy import Task

_NAMED = re.compile(r"(?:[a-z0-9_]+[-_])?(?P<env>[A-Z].*)-v(?P<version>\d+)(?:[-_].*)?")
_CURRENT = re.compile(r"(?:.*[/:])?(?P<env>.+)-v(?P<version>\d+)")
_SAME_IN_EVERY_VERSION = {"cartpole", "pendulum"}
_STICKY_BY_VERSION = {"0": 0.25, "4": 0.0, "5": 0.25}

# As in the Hub's own paths, any other slash in a revision is written %2F.
_HUB_SPEC = re.compile(
    r"hf://(?:(?P<kind>dataset|space|model)s/(?=[^/@]+/))?(?P<repository>[\w.-]+/[\w.-]+)"
    r"(?:@(?P<revision>refs/(?:pr|convert|heads|tags)/[^/]+|[^/]+))?(?:/(?P<file>.*))?"
)
_SETTINGS = ("config.yml", "*/config.yml", "args.yml", "*/args.yml", "params/agent.yaml")
_STATISTICS = ("vec*.pkl", "*[Nn]orm*.pkl", "*stat*.pkl")


class Kind(NamedTuple):
    pattern: str
    """The name of a member of its zip archive, or of the file itself if it is no archive."""
    load: Callable[[Path, Request, Task], Checkpoint]
    companions: Callable[[Path, Request], list[Path]]
    """The other files that loading reads."""
    is_zip: bool = True


KINDS = {
    "stable-baselines3": Kind("policy.pth", sb3.load, sb3.companions),
    "torchscript": Kind("*/constants.pkl", torch_model.load_script, exported.companions),
    "torch.export": Kind("*models/*.json", torch_model.load_export, exported.companions),
    "onnx": Kind("*.onnx", onnx_model.load, onnx_model.companions, is_zip=False),
    "rsl_rl": Kind("*/data.pkl", rsl_rl.load, rsl_rl.companions),
    "brax": Kind(BRAX_SETTINGS, brax.load, brax.companions, is_zip=False),
}
_EXPORT_IT = "Export the policy to ONNX or with torch.export, as docs/checkpoints.md shows."


def load_checkpoint(path: Path, request: Request, task: Task) -> Checkpoint:
    """Loads a checkpoint that `locate` has found, and describes it for the manifest."""
    if path.name == LEROBOT_SETTINGS:
        raise RlrecError(f"{request.spec} is a policy of LeRobot, which gives no state values.")
    with _reading(request.spec):
        kind = _kind_of(path, request.spec)
        if kind == "onnx" and request.spec.startswith(HUB):
            _download(request.spec, onnx_model.external_data(path, request.spec))
        if kind in ("brax", "rsl_rl") and request.vecnormalize != "auto":
            raise UsageError(f"{request.spec} holds its own normaliser. Drop --vecnormalize.")
        checkpoint = KINDS[kind].load(path, request, task)
        digest = hash_files([path, *KINDS[kind].companions(path, request)])
    _warn_of_other_env(path, request.spec, task)
    description = {"name": request.spec, "kind": kind, "hash": digest, **checkpoint.description}
    if statistics := checkpoint.inputs.statistics:
        description["statistics"] = statistics.path.name
    if statistics or (checkpoint.network.has_values and checkpoint.unit.scale is None):
        description["reward_scale"] = checkpoint.unit.scale
    if checkpoint.network.device == CUDA:
        description |= device_entry(CUDA)
    return dataclasses.replace(checkpoint, description=description)


def local_files(request: Request) -> list[Path]:
    """Returns a checkpoint's local file, if it has one, and those that loading it reads."""
    if request.spec.startswith(HUB):
        return exported.companions(Path(), request)
    path = locate(request.spec)
    if path.name == LEROBOT_SETTINGS:
        return [path, *lerobot.companions(path)]
    return [path, *KINDS[_kind_of(path, request.spec)].companions(path, request)]


@contextlib.contextmanager
def _reading(spec: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RlrecError(f"Cannot read the checkpoint {spec}: {error}") from error


def locate(spec: str) -> Path:
    """Returns the file of the checkpoint that `spec` names, after downloading it if need be.

    For a checkpoint of Brax or LeRobot, which is a folder, that is the file of its settings.
    """
    with _reading(spec):
        return _locate(spec)


def _locate(spec: str) -> Path:
    path = _download(spec) if spec.startswith(HUB) else Path(spec).expanduser()
    # Stable-Baselines3 lets one leave out the suffix, and the Zoo has a folder of that name too.
    if not path.is_file() and os.path.isfile(f"{path}.zip"):
        return Path(f"{path}.zip")
    if not path.is_dir():
        return path
    found = checkpoints_in(path)
    if len(found) != 1:
        names = ", ".join(file.name for file in found[:10])
        held = (
            f"several checkpoints: {names}"
            if found
            else f"no {', '.join(SUFFIXES)} file, nor a checkpoint of Brax or LeRobot"
        )
        raise UsageError(f"{spec} holds {held}. Name the file, as in {spec.rstrip('/')}/FILE.")
    if not found[0].is_dir():
        return found[0]
    return next(found[0].glob(BRAX_SETTINGS), found[0] / LEROBOT_SETTINGS)


def _kind_of(path: Path, name: str) -> str:
    """Returns the key in `KINDS` for a file, and raises if it is no checkpoint."""
    if not path.is_file():
        raise RlrecError(f"{name} is not a regular file. Name the checkpoint's file.")
    with path.open("rb") as file:
        head = file.read(64)
    if head.startswith(b"version https://git-lfs"):
        raise RlrecError(f"{name} is only a Git LFS pointer. Fetch the file with git lfs pull.")
    zipped = head.startswith(b"PK")
    names = [path.name.lower()]
    if zipped:
        with archive.Archive(path, name) as opened:
            names = opened.names
    for kind, (pattern, _, _, is_zip) in KINDS.items():
        is_like_it = zipped == is_zip and fnmatch.filter(names, pattern)
        # Anything that torch.save wrote looks like one of rsl_rl's from outside.
        if is_like_it and (kind != "rsl_rl" or rsl_rl.holds_one(path, name)):
            return kind
    if "serialized_exported_program.json" in names:  # the layout before PyTorch 2.8
        return "torch.export"
    if fnmatch.filter(names, "*/data.pkl") or head.startswith(b"\x80"):
        raise RlrecError(
            f"{name} is a pickle or a state_dict, which does not say how to act. {_EXPORT_IT}"
        )
    if {"data", "parameters"} <= set(names):
        raise RlrecError(f"{name} is from the TensorFlow Stable-Baselines. {_EXPORT_IT}")
    content = f"a zip of {', '.join(names[:5]) or 'nothing'}" if zipped else "no zip archive"
    raise RlrecError(
        f"{name} is not a checkpoint: it is {content if head else 'empty'}. Give a "
        "Stable-Baselines3 zip, an .onnx file, a TorchScript or torch.export file, or a checkpoint "
        "of Brax, rsl_rl or LeRobot."
    )


def _plain_name(env: str) -> str:
    """Returns an environment's name in lower case, without punctuation or Atari's affixes."""
    return re.sub(r"\W|^ALE|NoFrameskip|Deterministic", "", env).lower()


def _warn_of_other_env(path: Path, name: str, task: Task) -> None:
    """Warns if a checkpoint's name says that it was trained on another environment or version.

    HalfCheetah and Walker2d, for one, have the same spaces, so only the name can tell.
    """
    # The Zoo's best_model.zip has the environment in the name of its folder.
    named = _NAMED.fullmatch(path.stem) or _NAMED.fullmatch(path.absolute().parent.name)
    if not named or not (current := _CURRENT.fullmatch(task.name)):
        return
    first, second = _plain_name(named["env"]), _plain_name(current["env"])
    trained = f"By its name, {name} was trained on {named['env']}"
    if first not in second and second not in first:
        # SAC-v2.zip names no environment.
        if first in {_plain_name(spec.name) for spec in gymnasium.registry.values()}:
            warn(f"{trained}, not on {task.name}.")
    elif task.sticky_actions is not None:
        sticky = _STICKY_BY_VERSION.get(named["version"], task.sticky_actions)
        flag = "--env-arg repeat_action_probability"
        if "AtariPreprocessing" in task.wrappers:
            flag = "--preset-arg sticky"
        if sticky != task.sticky_actions:
            warn(
                f"{trained}-v{named['version']}, where a frame repeats the action before with "
                f"chance {sticky:g}. Here it is {task.sticky_actions:g}, so it may play worse. "
                f"To match its training, add {flag}={sticky}."
            )
    elif named["version"] != current["version"] and second not in _SAME_IN_EVERY_VERSION:
        warn(
            f"{trained}-v{named['version']}. The dynamics or the rewards of {task.name} can "
            "differ, so it may not score as it did."
        )


def _download(spec: str, further: Sequence[str] = ()) -> Path:
    """Downloads a checkpoint, its settings and the `further` files beside it. Returns its path."""
    match = _HUB_SPEC.fullmatch(spec)
    if not match or ".." in spec.split("/") or (match["file"] or "").startswith("/"):
        raise UsageError(f"{spec!r} should be written as hf://owner/repo[@revision][/file].")
    kind, repository, revision, file = match.groups()
    hub = require("huggingface_hub", f"Loading {spec}")
    folder = glob.escape(posixpath.dirname(file or ""))
    named = [glob.escape(posixpath.normpath(name)) for name in further]
    wanted = [posixpath.join(folder, name) for name in (*_SETTINGS, *_STATISTICS, *named)]
    wanted += [glob.escape(file)] if file else [f"*{suffix}" for suffix in SUFFIXES]
    own = posixpath.dirname(file) if file and file.endswith(LEROBOT_SETTINGS) else file or ""
    wanted += [posixpath.join(glob.escape(own), each) for each in lerobot.PATTERNS]
    unwanted = [] if file else [*(f"*/*{suffix}" for suffix in SUFFIXES), ZOO_METRICS]
    try:
        snapshot = hub.snapshot_download(
            repository,
            repo_type=kind,
            revision=unquote(revision) if revision else None,
            allow_patterns=wanted,
            ignore_patterns=unwanted,
        )
    except Exception as error:
        reason = " ".join(describe_error(error).split())[:300]
        slashes = " Write a slash in the name of a branch as %2F." if revision and file else ""
        raise RlrecError(
            f"Cannot fetch {spec} ({reason}). Check the name and the connection, and set "
            f"HF_TOKEN for a private repository.{slashes}"
        ) from error
    path = Path(snapshot, file or "")
    if not path.exists():
        raise RlrecError(f"{repository} has no file {file or 'that is a checkpoint'}. Check it.")
    return path
