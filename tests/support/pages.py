"""Running the code blocks of a page of the docs, as a reader would."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

from tests.support.shell import ROOT

# Without Slurm, the tasks of an array run one after another.
SBATCH = r"""
sbatch() {
    for task in $(seq $(sed -n 's/.*--array=\([0-9]*\)-\([0-9]*\).*/\1 \2/p' "$2")); do
        SLURM_ARRAY_TASK_ID=$task bash "$2"
    done
}
"""
# A copy from before any suite cuts its tests off from the network, which pip needs.
ENVIRONMENT_FOR_PIP = dict(os.environ)


def blocks_of(page):
    """Returns the language and the text of each code block of a page."""
    return re.findall(r"```(\w+)\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def with_our_python(**variables):
    """Returns environment variables with which a shell finds this Python and its `rlrec` first."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return os.environ | {"PATH": path} | variables


def run_page(page, folder, prelude=SBATCH, **variables):
    """Runs a page's code blocks in `folder`, and returns what they printed.

    A block whose first line is a comment with a file's name is saved as that file instead.
    `prelude` defines shell functions that stand in for commands.
    """
    (folder / "examples").symlink_to(ROOT / "examples")

    def call(*arguments):
        env = with_our_python(**variables)
        done = subprocess.run(arguments, cwd=folder, env=env, capture_output=True, text=True)
        assert done.returncode == 0, f"{arguments[-1]}\n{done.stdout}\n{done.stderr}"
        return done.stdout

    program, printed = "", []
    for language, block in blocks_of(f"docs/{page}.md"):
        if name := re.match(r"(?:#!.*\n)?# ([\w./]+\.\w+)\n", block):
            (folder / name[1]).parent.mkdir(parents=True, exist_ok=True)
            (folder / name[1]).write_text(block)
        elif language == "python":
            program += block
        elif block.startswith("pip install"):
            # The suite has the packages, so this only shows that they can be had together.
            resolve = [sys.executable, "-m", *shlex.split(block), "--dry-run", "--quiet"]
            subprocess.run(resolve, cwd=ROOT, env=ENVIRONMENT_FOR_PIP, check=True)
        elif language == "sh":
            printed.append(call("bash", "-ec", prelude + block))
    if program:
        printed.append(call(sys.executable, "-c", program))
    assert printed
    return "".join(printed)
