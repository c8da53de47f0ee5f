"""Importing the packages that the core install lacks."""

import importlib
import shlex
import subprocess
import sys
from typing import Any

from rlrec.base.errors import RlrecError
from rlrec.base.windows import IS_WINDOWS


def install_command(*packages: str) -> str:
    # It names this interpreter, because the environment of `scripts/run` is not on the PATH.
    join = subprocess.list2cmdline if IS_WINDOWS else shlex.join
    return join([sys.executable, "-m", "pip", "install", *packages])


def require(module: str, purpose: str, *packages: str) -> Any:
    """Imports `module`, or raises an error that says how to install it for `purpose`."""
    top_level = module.partition(".")[0]
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != top_level:
            raise
        packages = packages or (top_level,)
        raise RlrecError(
            f"{purpose} needs {packages[0]}. Install it with: {install_command(*packages)}"
        ) from error
