"""Acts out the workflow of the CI guide, by GitHub's documented rules for caches and timeouts."""

import contextlib
import hashlib
import os
import re
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import yaml

import rlrec
from tests.support.pages import blocks_of, with_our_python
from tests.support.shell import ROOT, committed, wait_until

FILES = dict(blocks_of("docs/guides/ci.md"))
PATCHED_CARTPOLE = """
import time
from gymnasium.envs.classic_control import CartPoleEnv

def step(self, action, plain=CartPoleEnv.step):
    {}
    return plain(self, action)

CartPoleEnv.step = step
"""


class Repository:
    """A simulated GitHub repository, with lasting caches and an empty runner for each attempt."""

    def __init__(self, folder, workflow=FILES["yaml"]):
        self.folder, self.workflow, self.recipe = folder, workflow, FILES["toml"]
        self.caches = {}

    def attempt(self, run, attempt=1, patch=None, times_out=False):
        """Runs the workflow, and returns the name of the step that failed, or None.

        `patch` is a line of code to run in each step of CartPole.
        """
        self.runner = Path(tempfile.mkdtemp(dir=self.folder))
        (self.runner / "recipe.toml").write_text(self.recipe)
        self.env = with_our_python()
        if patch:
            (self.runner / "sitecustomize.py").write_text(PATCHED_CARTPOLE.format(patch))
            self.env["PYTHONPATH"] = f"{self.runner}{os.pathsep}{ROOT}"
        values = {"github.run_id": run, "github.run_attempt": attempt}
        values["hashFiles('recipe.toml')"] = hashlib.sha256(self.recipe.encode()).hexdigest()
        text = re.sub(r"\$\{\{ (.*?) \}\}", lambda found: str(values[found[1]]), self.workflow)
        failed, at_the_end = None, []
        for step in yaml.safe_load(text)["jobs"]["record"]["steps"]:
            action = step.get("uses", "").partition("@")[0]
            runs = {None: not failed, "always()": True, "failure() || cancelled()": failed}
            if not runs[step.get("if")] or step.get("name") == "Install":
                continue
            if step.get("name") == "Record":
                self.restored_episodes = committed(self.dataset)
            if "run" in step:
                status = self.run(step["run"], times_out and "timeout-minutes" in step)
                failed = step["name"] if status else None
            elif action == "actions/cache/save":
                self.save(step["with"])
            elif action.startswith("actions/cache"):
                self.restore(step["with"])
                if action == "actions/cache":
                    at_the_end.append(step["with"])
        for cache in [] if failed else at_the_end:
            self.save(cache)
        return failed

    def run(self, script, times_out):
        (self.runner / "step.sh").write_text(script)
        with open(self.runner / "log", "a") as log:
            self.process = subprocess.Popen(
                ["bash", "-e", "step.sh"],
                cwd=self.runner,
                env=self.env,
                stdout=log,
                stderr=log,
                start_new_session=True,
                # A shell starts its background jobs, as this suite may be, with SIGINT ignored.
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )
        if times_out:
            wait_until(lambda: committed(self.dataset))
            for number, seconds in ((signal.SIGINT, 7.5), (signal.SIGTERM, 2.5)):
                self.process.send_signal(number)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self.process.wait(seconds)
        return self.process.wait()

    def restore(self, cache):
        keys = [key for key in self.caches if key.startswith(cache["restore-keys"])]
        if keys:
            newest = cache["key"] if cache["key"] in keys else keys[-1]
            shutil.copytree(self.caches[newest], self.runner / cache["path"])

    def save(self, cache):
        sessions = subprocess.check_output(["ps", "-A", "-o", "sid=,stat="], text=True)
        self.was_writing = bool(re.search(rf"^ *{self.process.pid} +[^Z ]", sessions, re.MULTILINE))
        if self.was_writing:
            os.killpg(self.process.pid, signal.SIGKILL)
        elif cache["key"] not in self.caches:
            kept = self.folder / cache["key"]
            self.caches[cache["key"]] = shutil.copytree(self.runner / cache["path"], kept)

    @property
    def dataset(self):
        return self.runner / "data/nightly.h5"

    @property
    def log(self):
        return (self.runner / "log").read_text()


def test_actionlint_passes_it(tmp_path):
    (tmp_path / "dataset.yml").write_text(FILES["yaml"])
    subprocess.run(["actionlint", "dataset.yml"], cwd=tmp_path, check=True)


def test_a_timeout_stops_the_writing_and_the_next_attempt_goes_on(tmp_path):
    repository = Repository(tmp_path)
    assert repository.attempt(1, patch="time.sleep(0.001)", times_out=True) == "Record"
    assert not repository.was_writing
    kept = committed(repository.dataset)
    assert 0 < kept < 400
    assert repository.attempt(1, attempt=2) is None, repository.log
    assert repository.restored_episodes == kept
    recipe = rlrec.read_recipe(repository.runner / "recipe.toml")
    unbroken = rlrec.collect(**recipe, output=tmp_path / "unbroken.h5")
    assert rlrec.open(repository.dataset).digest == unbroken.digest


def test_without_exec_the_cache_would_be_saved_during_the_writing(tmp_path):
    repository = Repository(tmp_path, FILES["yaml"].replace("exec rlrec", "rlrec"))
    assert repository.attempt(1, patch="time.sleep(0.01)", times_out=True) == "Record"
    assert repository.was_writing


def test_each_night_records_anew_and_is_compared_with_the_last_good_one(tmp_path):
    repository = Repository(tmp_path)
    assert repository.attempt(1) is None, repository.log
    assert repository.attempt(2, patch="raise OSError('broken')") == "Record"
    assert repository.attempt(3, patch="self.gravity = 9.81") == "Compare"
    assert "observations" in repository.log
    assert repository.attempt(4) is None, repository.log
    repository.recipe = repository.recipe.replace("revision = 1", "revision = 2")
    assert repository.attempt(5, patch="self.gravity = 9.81") is None, repository.log
    assert repository.attempt(6, patch="self.force_mag = 0") == "Check"


def test_a_key_without_the_run_would_keep_the_dataset_of_the_night_before(tmp_path):
    workflow = FILES["yaml"].replace("attempt-${{ github.run_id }}-\n", "attempt-\n")
    repository = Repository(tmp_path, workflow.replace("failure() || cancelled()", "always()"))
    assert repository.attempt(1) is None, repository.log
    first = rlrec.open(repository.dataset).digest
    assert repository.attempt(2, patch="self.gravity = 11.0") == "Record"
    assert "recorded with another policy or environment" in repository.log
    # A change as small as rounding passes the resume, which records nothing. The replay is exact.
    assert repository.attempt(3, patch="self.gravity = 9.81") == "Check"
    assert rlrec.open(repository.dataset).digest == first
