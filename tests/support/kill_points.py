"""Kills a run before each of its changes to the file system in turn, and checks what is left.

Usage: kill_points.py FOLDER SUFFIX fresh|overwrite|extend. It prints the number of kills.
Each run is a fork of this process, which saves importing everything again.
"""

import gc
import itertools
import os
import re
import shutil
import signal
import sys
import traceback
from unittest import mock

import filelock  # noqa: F401 (or each fork would import it)
import numpy as np

import rlrec
import rlrec.commands.collect
import rlrec.stores.hdf5
import rlrec.stores.zarr
from rlrec.datasets.journal import journal
from rlrec.recording.scalar import buffer
from tests.support import plain
from tests.support.envs import Walk

folder, suffix, case = sys.argv[1:]
work, out = f"{folder}/work", f"{folder}/work/out{suffix}"
old, unbroken = f"{folder}/old{suffix}", f"{folder}/unbroken{suffix}"
FLAGS = {"fresh": {}, "overwrite": {"overwrite": True}, "extend": {"resume": True}}[case]
CHANGES = {"os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.truncate", "open"}


def in_a_fork(function, *arguments):
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    try:
        function(*arguments)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def prepare():
    rlrec.collect(Walk, unbroken, steps=60)
    rlrec.collect(Walk, old, steps=25, seed=int(case == "overwrite"))


def run_until(point):
    counter, inside, renamed = itertools.count(), itertools.count(), []

    def hook(event, arguments):
        if event not in CHANGES or (
            event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR)
        ):
            return
        if event == "os.rename":
            renamed.append(str(arguments[1]))
        # Zarr and scratch folders have hundreds of files, and what happens to one happens to all.
        changed = str(arguments[event == "os.rename"])
        if ("/" not in changed or re.search(r"(new\.zarr|scratch)/", changed)) and next(
            inside
        ) % 47:
            return
        if next(counter) == point:
            os.kill(os.getpid(), signal.SIGKILL)

    # Each segment gets a commit of its own, and parts are merged, as in a long run.
    append = journal.Journal.append
    # `patch.object` fails for a name that is gone, where an assignment would change nothing.
    with (
        mock.patch.object(
            journal.Journal, "append", lambda *each: (append(*each), each[0].commit())
        ),
        mock.patch.object(journal, "MERGE_PARTS", 2),
        mock.patch.object(buffer, "MAX_PIECE_ROWS", 5),
        mock.patch.object(buffer, "FIRST_PIECE_ROWS", 5),
    ):
        sys.addaudithook(hook)
        rlrec.collect(Walk, out, steps=60, **FLAGS)
    # The one run that is not killed shows that the hook saw each stage.
    assert sum(path.endswith(".part") for path in renamed) >= 3, renamed
    assert {"run.json", "whole", f"out{suffix}"} <= set(map(os.path.basename, renamed)), renamed


def check():
    digests = [plain.manifest(each)["digest"] for each in (old, unbroken)]
    if os.path.exists(out):
        whole = [old, unbroken][digests.index(plain.manifest(out)["digest"])]
        np.testing.assert_array_equal(*(plain.read(each)["observations"] for each in (out, whole)))
    if case != "fresh" or os.path.exists(f"{out}.partial/run.json"):
        left = rlrec.open(out)
        assert case == "fresh" or left.steps >= 25
        assert not left.complete or left.digest in digests
        if len(left) and (case != "overwrite" or left.digest != digests[0]):
            expected = rlrec.open(unbroken).column("observations")[: left.steps]
            np.testing.assert_array_equal(left.column("observations"), expected)
    assert rlrec.collect(Walk, out, steps=60, **FLAGS | {"resume": True}).digest == digests[1]
    assert os.listdir(work) == [f"out{suffix}"]


gc.freeze()  # or each fork's garbage collector scans all the imported modules
assert in_a_fork(prepare) == 0
for point in itertools.count():
    shutil.rmtree(work, ignore_errors=True)
    os.mkdir(work)
    if case != "fresh":
        (shutil.copytree if suffix == ".zarr" else shutil.copy)(old, out)
    status = in_a_fork(run_until, point)
    assert status in (0, -signal.SIGKILL)
    assert in_a_fork(check) == 0, f"after a kill at point {point}"
    if status == 0:
        print(point)
        break
