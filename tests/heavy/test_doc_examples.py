"""The examples in the docs run as they stand."""

import os
import re
import subprocess
import sys

import pytest

import rlrec
from tests.support.shell import ROOT


def run_page(name, folder):
    """Saves each block that starts with a file's name, and runs the others in order."""
    text = (ROOT / "docs" / name).read_text()
    path = f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"
    program, commands = "", []
    for language, block in re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL):
        if file := re.match(r"# (\w+\.\w+)\n", block):
            (folder / file[1]).write_text(block)
        elif language == "python":
            program += block
        elif "#SBATCH" in block:
            commands += [f"export SLURM_ARRAY_TASK_ID={task}\n{block}" for task in range(4)]
        elif language in ("sh", "yaml"):
            commands += re.findall(r"^ *(rlrec .*)", block, re.MULTILINE)
    assert program or commands
    for arguments in [
        *(["bash", "-ec", each] for each in commands),
        [sys.executable, "-c", program],
    ]:
        done = subprocess.run(
            arguments, cwd=folder, env=os.environ | {"PATH": path}, capture_output=True, text=True
        )
        assert done.returncode == 0, f"{arguments}\n{done.stdout}\n{done.stderr}"


@pytest.mark.parametrize(
    "name", ["collect", "scripts", "durability", "format", "python", "demonstrations", "agents"]
)
def test_a_page(name, tmp_path):
    run_page(f"{name}.md", tmp_path)


def test_the_recipe_the_ci_job_and_the_slurm_job(tmp_path):
    run_page("batch-jobs.md", tmp_path)
    for first, second in (("mixed.h5", "again.zarr"), ("data/nightly.h5", "whole.h5")):
        assert rlrec.open(tmp_path / first).digest == rlrec.open(tmp_path / second).digest
    assert (tmp_path / "report.html").exists()
