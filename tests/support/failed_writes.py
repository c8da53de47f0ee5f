"""Running a command whose files may not grow past a size, as on a disk that fills up."""

import os
import re

from tests.support.shell import run

NEED_PACKAGES = {"parquet", "torchrl", "pl-dreamer", "lerobot", "rlds"}
"""The formats that tests/core leaves to tests/heavy."""


def without_bytecode():
    """Returns environment variables with which a limited process leaves no cut-off .pyc file."""
    return os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}


def assert_fails_cleanly(arguments, output, size):
    """One message that names the output, exit status 1, and nothing left behind."""
    import resource  # which Windows lacks

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))

    output.parent.mkdir(exist_ok=True)
    done = run(*arguments, output, status=1, preexec_fn=limit, env=without_bytecode())
    said = [line for line in done.stderr.splitlines() if not re.match(r"Warning: |.*%\)$", line)]
    assert said == [f"Error: File too large: {output}."], done.stderr
    assert os.listdir(output.parent) == []
