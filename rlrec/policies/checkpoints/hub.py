"""Checkpoints named as hf://owner/repo[@revision][/file]."""

import glob
import posixpath
import re
from pathlib import Path

from rlrec.base.errors import RlrecError, UsageError, describe_error
from rlrec.base.optional import require

PREFIX = "hf://"
METRICS = "train_eval_metrics.zip"
"""The Zoo's repositories hold this archive beside the checkpoint."""
_SPEC = re.compile(r"hf://([\w.-]+/[\w.-]+)(?:@([^/]+))?(?:/(.*))?")


def download(spec: str) -> Path:
    """The named file, or else the repository's folder, with its settings and statistics."""
    match = _SPEC.fullmatch(spec)
    if not match or ".." in spec.split("/") or (match[3] or "").startswith("/"):
        raise UsageError(f"{spec!r} should be written as hf://owner/repo[@revision][/file].")
    repository, revision, file = match.groups()
    hub = require("huggingface_hub", f"Loading {spec}")
    if file:
        folder, stem = glob.escape(posixpath.dirname(file)), glob.escape(file)
        beside = ("config.yml", "*/config.yml", "*vecnormalize*.pkl", "*vec_normalize.pkl")
        wanted = [stem, stem + "[._]data", *(posixpath.join(folder, name) for name in beside)]
        unwanted = []
    else:
        wanted = ["*.zip", "*.onnx", "*.onnx[._]data", "*.pt", "*.pt2", "config.yml", "vec*.pkl"]
        unwanted = ["*/*.zip", "*/*.onnx*", "*/*.pt*", METRICS]
        wanted += ["*/config.yml", "*/vecnormalize.pkl"]
    try:
        snapshot = hub.snapshot_download(
            repository, revision=revision, allow_patterns=wanted, ignore_patterns=unwanted
        )
    except Exception as error:
        reason = " ".join(describe_error(error).split())[:300]
        raise RlrecError(
            f"Cannot fetch {spec} ({reason}). Check the name and the connection, and set "
            "HF_TOKEN for a private repository."
        ) from error
    path = Path(snapshot, file or "")
    if not path.exists():
        raise RlrecError(f"{repository} has no file {file or 'that is a checkpoint'}. Check it.")
    return path
