"""Checkpoints named as hf://[datasets/]owner/repo[@revision][/file]."""

import glob
import posixpath
import re
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import unquote

from rlrec.base.errors import RlrecError, UsageError, describe_error
from rlrec.base.optional import require
from rlrec.options.checkpoint_series import ZOO_METRICS

PREFIX = "hf://"
# As in the Hub's own paths, any other slash in a revision is written %2F.
_SPEC = re.compile(
    r"hf://(?:(?P<kind>dataset|space|model)s/(?=[^/@]+/))?(?P<repository>[\w.-]+/[\w.-]+)"
    r"(?:@(?P<revision>refs/(?:pr|convert|heads|tags)/[^/]+|[^/]+))?(?:/(?P<file>.*))?"
)
_BESIDE = (
    "config.yml",
    "*/config.yml",
    "args.yml",
    "*/args.yml",
    "vec*.pkl",
    "*[Nn]orm*.pkl",
    "*stat*.pkl",
)


def download(spec: str, further: Sequence[str] = ()) -> Path:
    """The named file, or else the repository's folder, with its settings and statistics.

    `further` names more files, from the checkpoint's folder.
    """
    match = _SPEC.fullmatch(spec)
    if not match or ".." in spec.split("/") or (match["file"] or "").startswith("/"):
        raise UsageError(f"{spec!r} should be written as hf://owner/repo[@revision][/file].")
    kind, repository, revision, file = match.groups()
    hub = require("huggingface_hub", f"Loading {spec}")
    folder = glob.escape(posixpath.dirname(file or ""))
    beside = [*_BESIDE, *(glob.escape(posixpath.normpath(name)) for name in further)]
    wanted = [posixpath.join(folder, name) for name in beside]
    wanted += [glob.escape(file)] if file else ["*.zip", "*.onnx", "*.pt", "*.pt2"]
    try:
        snapshot = hub.snapshot_download(
            repository,
            repo_type=kind,
            revision=revision and unquote(revision),
            allow_patterns=wanted,
            ignore_patterns=[]
            if file
            else ["*/*.zip", "*/*.onnx", "*/*.pt", "*/*.pt2", ZOO_METRICS],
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
