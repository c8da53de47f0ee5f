"""Checkpoints named as hf://[datasets/]owner/repo[@revision][/file]."""

import glob
import posixpath
import re
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import unquote

from rlrec.base.errors import RlrecError, UsageError, describe_error
from rlrec.base.optional import require
from rlrec.options.checkpoint_series import SUFFIXES, ZOO_METRICS

PREFIX = "hf://"
# As in the Hub's own paths, any other slash in a revision is written %2F.
_SPEC = re.compile(
    r"hf://(?:(?P<kind>dataset|space|model)s/(?=[^/@]+/))?(?P<repository>[\w.-]+/[\w.-]+)"
    r"(?:@(?P<revision>refs/(?:pr|convert|heads|tags)/[^/]+|[^/]+))?(?:/(?P<file>.*))?"
)
_SETTINGS = ("config.yml", "*/config.yml", "args.yml", "*/args.yml")
_STATISTICS = ("vec*.pkl", "*[Nn]orm*.pkl", "*stat*.pkl")


def download(spec: str, further: Sequence[str] = ()) -> Path:
    """Downloads a checkpoint with its settings and statistics, and returns its file or folder.

    `further` names more files, from the checkpoint's folder.
    """
    match = _SPEC.fullmatch(spec)
    if not match or ".." in spec.split("/") or (match["file"] or "").startswith("/"):
        raise UsageError(f"{spec!r} should be written as hf://owner/repo[@revision][/file].")
    kind, repository, revision, file = match.groups()
    hub = require("huggingface_hub", f"Loading {spec}")
    folder = glob.escape(posixpath.dirname(file or ""))
    beside = [
        *_SETTINGS,
        *_STATISTICS,
        *(glob.escape(posixpath.normpath(name)) for name in further),
    ]
    wanted = [posixpath.join(folder, name) for name in beside]
    wanted += [glob.escape(file)] if file else [f"*{suffix}" for suffix in SUFFIXES]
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
