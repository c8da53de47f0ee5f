"""Running rlrec as a real process."""

import json
import subprocess
import sys
import time
from pathlib import Path

import rlrec

ROOT = Path(__file__).parents[2]
ENVS = ROOT / "tests" / "support" / "envs.py"


def command(*arguments):
    return [sys.executable, "-m", "rlrec", *map(str, arguments)]


def run(*arguments, status=0, **options):
    done = subprocess.run(
        command(*arguments), capture_output=True, text=True, timeout=180, **options
    )
    assert done.returncode == status, done.stderr
    assert "Traceback" not in done.stderr or "--debug" in arguments
    return done


def run_json(*arguments, **options):
    return json.loads(run(*arguments, "--json", **options).stdout)


def start(*arguments, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command(*arguments), text=True, **pipes, **options)


def wait_until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited too long"
        time.sleep(0.05)


def committed(path):
    """How many episodes a run that is under way shows."""
    try:
        return len(rlrec.open(path))
    except rlrec.RlrecError:
        return 0
