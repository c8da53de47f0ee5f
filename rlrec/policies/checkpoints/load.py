"""Finding a checkpoint, telling its kind, and loading it."""

import dataclasses
import fnmatch
import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from rlrec.base.errors import RlrecError, UsageError
from rlrec.base.loading import hash_file
from rlrec.options.checkpoint_series import SUFFIXES, checkpoints_in
from rlrec.policies.checkpoints import archive, exported, hub, onnx_model, torch_model
from rlrec.policies.checkpoints.network import Checkpoint, Request
from rlrec.policies.checkpoints.sb3 import load as sb3
from rlrec.policies.checkpoints.trained_on import warn_of_other_env
from rlrec.policies.devices import CUDA, device_entry
from rlrec.policies.policy import Task


class Kind(NamedTuple):
    pattern: str
    """What a member of its zip archive is called; or the file itself, if it is no archive."""
    load: Callable[[Path, Request, Task], Checkpoint]
    companions: Callable[[Path, Request], list[Path]]
    """The other files that loading reads."""


KINDS = {
    "stable-baselines3": Kind("policy.pth", sb3.load, sb3.companions),
    "torchscript": Kind("*/constants.pkl", torch_model.load_script, exported.companions),
    "torch.export": Kind("*models/*.json", torch_model.load_export, exported.companions),
    "onnx": Kind("*.onnx", onnx_model.load, onnx_model.companions),
}
_EXPORT_IT = "Export the policy to ONNX or with torch.export, as docs/checkpoints.md shows."


def load_checkpoint(request: Request, task: Task) -> Checkpoint:
    try:
        path = _locate(request.spec)
        kind = _kind_of(path, request.spec)
        if kind == "onnx" and request.spec.startswith(hub.PREFIX):
            hub.download(request.spec, onnx_model.external_data(path, request.spec))
        checkpoint = KINDS[kind].load(path, request, task)
        digest = _hash([path, *KINDS[kind].companions(path, request)])
    except OSError as error:
        raise RlrecError(f"Cannot read the checkpoint {request.spec}: {error}") from error
    warn_of_other_env(path, request.spec, task)
    description = {"name": request.spec, "kind": kind, "hash": digest, **checkpoint.description}
    if statistics := checkpoint.inputs.statistics:
        description["statistics"] = statistics.path.name
    if statistics or (checkpoint.network.has_values and checkpoint.unit.scale is None):
        description["reward_scale"] = checkpoint.unit.scale
    if checkpoint.network.device == CUDA:
        description |= device_entry(CUDA)
    return dataclasses.replace(checkpoint, description=description)


def local_files(request: Request) -> list[Path]:
    if request.spec.startswith(hub.PREFIX):
        return exported.companions(Path(), request)
    path = _locate(request.spec)
    return [path, *KINDS[_kind_of(path, request.spec)].companions(path, request)]


def _locate(spec: str) -> Path:
    path = hub.download(spec) if spec.startswith(hub.PREFIX) else Path(spec).expanduser()
    # Stable-Baselines3 lets one leave out the suffix, and the Zoo has a folder of that name too.
    if not path.is_file() and os.path.isfile(f"{path}.zip"):
        return Path(f"{path}.zip")
    if not path.is_dir():
        return path
    found = checkpoints_in(path)
    if len(found) != 1:
        names = ", ".join(file.name for file in found[:10])
        held = f"several checkpoints: {names}" if found else f"no {', '.join(SUFFIXES)} file"
        raise UsageError(f"{spec} holds {held}. Name the file, as in {spec.rstrip('/')}/FILE.")
    return found[0]


def _kind_of(path: Path, name: str) -> str:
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
    for kind, (pattern, _, _) in KINDS.items():
        if zipped != (kind == "onnx") and fnmatch.filter(names, pattern):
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
        "Stable-Baselines3 zip, an .onnx file, or a TorchScript or torch.export file."
    )


def _hash(files: list[Path]) -> str:
    hashes = [hash_file(file) for file in files]
    if len(hashes) == 1:
        return hashes[0]
    return "sha256:" + hashlib.sha256(" ".join(hashes).encode()).hexdigest()
