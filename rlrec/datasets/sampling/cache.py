"""The folder in which the samplers keep uncompressed columns, to map them into memory."""

import os
import re
import shutil
import time
from pathlib import Path

from rlrec.base.types import PathLike

UNFINISHED = "new"
"""The name of a file that is being written, in a temporary folder of its own."""
_ABANDONED_SECONDS = 3600


def cache_folder(given: PathLike | None = None) -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    folder = given or os.environ.get("RLREC_CACHE") or Path(home, "rlrec")
    return Path(folder).expanduser().absolute()


def free_bytes(folder: Path) -> int:
    return shutil.disk_usage(next(p for p in [folder, *folder.parents] if p.exists())).free


def label_of(file: Path) -> Path:
    """It holds the path of the dataset that `file` was made from."""
    return file.with_suffix(".dataset")


def cached_files(folder: Path) -> list[Path]:
    """What the samplers wrote there, and nothing else, since a user can name any folder."""
    whole = [file for file in folder.glob("*.npy") if re.fullmatch(r"[0-9a-f]{32}", file.stem)]
    abandoned = [
        file
        for file in folder.glob(f"tmp????????/{UNFINISHED}")
        if file.stat().st_mtime < time.time() - _ABANDONED_SECONDS
    ]
    return sorted(whole + abandoned)
