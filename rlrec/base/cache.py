"""Where rlrec keeps files that it can make again."""

import os
from pathlib import Path

from rlrec.base.types import PathLike


def cache_folder(given: PathLike | None = None) -> Path:
    """Returns the `given` folder, or else $RLREC_CACHE, or else rlrec's in the user's cache."""
    home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    folder = given or os.environ.get("RLREC_CACHE") or Path(home, "rlrec")
    return Path(folder).expanduser().absolute()
