"""The checkpoints of a training run, from a folder or a glob, in the order of their steps."""

import contextlib
import glob
import importlib.util
import os
import re
import zipfile
import zlib
from pathlib import Path

from rlrec.base.errors import UsageError
from rlrec.base.types import Spec
from rlrec.base.wording import listed

SUFFIXES = (".zip", ".onnx", ".pt", ".pt2")
ZOO_METRICS = "train_eval_metrics.zip"
"""The Zoo's repositories hold this archive beside the checkpoint."""
BRAX_SETTINGS = "[ps][pa][oc]_network_config.json"
"""A glob for the file that makes a folder a checkpoint of Brax's PPO or SAC."""
LEROBOT_SETTINGS = "config.json"
_LEROBOT_FOLDER = "pretrained_model"
HUB = "hf://"
HUMAN = "human"
BUILT_IN_POLICIES = ("random", "heuristic", HUMAN)
MAX_POLICIES = 1000
RESIDENT_BYTES = 32 << 20
_HEAD_BYTES = 1 << 24


class OnDemand(str):
    """The path of a checkpoint that is in memory only while one of its episodes runs."""


def checkpoints_in(path: Path) -> list[Path]:
    """Returns the checkpoints directly in a folder, or `path` itself if it is one.

    Playground and LeRobot keep those of a run further down.
    """
    if _is_lerobots(path / _LEROBOT_FOLDER):
        return [path / _LEROBOT_FOLDER]
    if _is_checkpoint(path) or not path.is_dir():
        return list(filter(_is_checkpoint, [path]))
    found = list(filter(_is_checkpoint, sorted(path.iterdir())))
    if (path / "params/agent.yaml").is_file():  # a run of rsl_rl, which may hold exports too
        found = [each for each in found if each.match("model_*.pt")] or found
    # LeRobot's `last` is a link to one of its numbered folders.
    deeper = (f"checkpoints/*/{BRAX_SETTINGS}", f"checkpoints/[0-9]*/{_LEROBOT_FOLDER}/config.json")
    patterns = (*deeper, deeper[1].removeprefix("checkpoints/"))
    return found or sorted(each.parent for pattern in patterns for each in path.glob(pattern))


def _is_checkpoint(path: Path) -> bool:
    if path.is_file():
        return path.suffix in SUFFIXES and path.name != ZOO_METRICS
    return any(path.glob(BRAX_SETTINGS)) or _is_lerobots(path)


def _is_lerobots(folder: Path) -> bool:
    settings = folder / LEROBOT_SETTINGS
    with contextlib.suppress(OSError), settings.open("rb") as file:
        return b'"input_features"' in file.read(_HEAD_BYTES)
    return False


def with_hub_prefix(spec: Spec) -> Spec:
    """Returns `hf://owner/repo` for the bare id that LeRobot's users know, and else `spec`."""
    match = re.fullmatch(r"(\w[\w.-]*)/\w[\w.-]*", spec) if isinstance(spec, str) else None
    if not match or os.path.exists(match[1]) or spec.endswith((*SUFFIXES, ".py")):
        return spec
    return HUB + spec if importlib.util.find_spec("lerobot") else spec


def _size(path: Path) -> int:
    return sum(each.stat().st_size for each in (path, *path.glob("*.safetensors")))


def series_of(spec: Spec) -> list[Spec]:
    """Returns the checkpoints in a folder or glob in training order, or else just `[spec]`.

    If together they are too large to keep in memory, each is marked as `OnDemand`.
    """
    files = _files_of(spec) if isinstance(spec, str | os.PathLike) else None
    if files is None:
        return [spec]
    if len(files) > MAX_POLICIES:
        raise UsageError(
            f"{spec} has {len(files):,} checkpoints, and the limit is {MAX_POLICIES:,}. "
            "Choose some with a glob."
        )
    # Episodes take turns over the checkpoints, so a cache of only some would never be hit.
    are_too_big = len(files) > 1 and sum(map(_size, files)) > RESIDENT_BYTES
    kind = OnDemand if are_too_big else str
    return list(map(kind, _in_training_order(files, spec)))


def _files_of(spec: Spec) -> list[Path] | None:
    """Returns the checkpoints of a folder or glob, or None if `spec` names a single policy."""
    path = os.path.expanduser(spec)
    if spec in BUILT_IN_POLICIES or os.path.isfile(path) or os.path.isfile(f"{path}.zip"):
        return None
    if os.path.isdir(path):
        files = checkpoints_in(Path(path))
        return files if len(files) > 1 else None
    if ":" in os.path.splitdrive(path)[1] or not re.search(r"[*?[]", path):
        return None
    matches = glob.glob(path, recursive=True)
    if not (files := sorted({file for each in matches for file in checkpoints_in(Path(each))})):
        raise UsageError(f"{spec} matches no {', '.join(SUFFIXES)} file. Check the path.")
    return files


def _in_training_order(files: list[Path], spec: Spec) -> list[Path]:
    """Sorts checkpoints by their stored training steps, or else by the numbers in their paths."""
    steps = {file: _training_steps(file) for file in files}
    shared = os.path.commonpath([file.absolute() for file in files])

    def numbers(file: Path) -> list[int]:
        own = os.path.relpath(file.with_suffix(""), shared)
        return list(map(int, re.findall(r"\d+", own)))

    if None not in steps.values():
        return sorted(files, key=lambda file: (steps[file], numbers(file)))
    if len(files) > 1 and (unnumbered := [file.name for file in files if not numbers(file)]):
        raise UsageError(
            f"The checkpoints of {spec} are ordered by the numbers in their names, which "
            f"{listed(unnumbered)} lacks. Choose the others with a glob, and give that its own "
            "--policy."
        )
    return sorted(files, key=numbers)


def _training_steps(file: Path) -> int | None:
    """Returns the training steps noted inside a Stable-Baselines3 zip, or None for other files."""
    try:
        with zipfile.ZipFile(file) as archive, archive.open("data") as data:
            found = re.search(rb'"num_timesteps": *(\d{1,19})', data.read(_HEAD_BYTES))
    except (KeyError, OSError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error):
        return None  # the file is not SB3's, or loading it will report the damage
    return int(found[1]) if found else None
