"""Cut the power at each point of a job, drop what was not synced, and open what is left."""

import errno
import fcntl
import os
import stat

import numpy as np
import pytest

import rlrec
from rlrec.datasets.journal import journal
from rlrec.recording.scalar import buffer
from tests.support import plain
from tests.support.envs import Walk
from tests.support.power_cuts import Disk, write_tree


def without_leftovers(tree):
    """Less what the next job deletes unread, so that fewer trees differ."""
    return {
        name: {
            key: value
            for key, value in each.items()
            if key not in ("scratch", "rlrec.lock") and ("whole" in each or key[:3] != "new")
        }
        if name.endswith(".partial")
        else each
        for name, each in tree.items()
    }


def distinct_cuts(disk, tmp_path):
    """A folder for each different tree, and whether it has only what was synced."""
    seen = []
    for trees in disk.images:
        for tree in trees:
            if (essence := without_leftovers(tree)) not in seen:
                seen.append(essence)
                write_tree(folder := tmp_path / f"cut{len(seen)}", tree)
                yield folder, tree is trees[0]
    assert len(seen) > 3


@pytest.mark.parametrize("suffix", [".h5", ".zarr"])
@pytest.mark.parametrize("case", ["fresh", "overwrite", "extend"])
def test_collect(tmp_path, monkeypatch, suffix, case):
    name, work = f"out{suffix}", tmp_path / "work"
    work.mkdir()
    wanted = rlrec.collect(Walk, tmp_path / name, steps=50)
    whole = {wanted.digest: wanted.column("observations")}
    if case != "fresh":
        old = rlrec.collect(Walk, work / name, steps=20, seed=int(case == "overwrite"))
        whole[old.digest] = old.column("observations")
    flags = {"overwrite": case == "overwrite", "resume": case == "extend"}

    with monkeypatch.context() as patch, (disk := Disk(work)).followed():
        append = journal.Journal.append
        patch.setattr(journal.Journal, "append", lambda *each: (append(*each), each[0].commit()))
        patch.setattr(journal, "MERGE_PARTS", 2)
        patch.setattr(buffer, "MAX_PIECE_ROWS", 6)
        patch.setattr(buffer, "FIRST_PIECE_ROWS", 6)
        rlrec.collect(Walk, work / name, steps=50, **flags)
    assert name in disk.images[-1][0]

    safe_steps = 0 if case == "fresh" else 20
    for folder, only_synced in distinct_cuts(disk, tmp_path):
        out = folder / name
        if out.exists():
            expected = whole[plain.manifest(out)["digest"]]
            np.testing.assert_array_equal(plain.read(out)["observations"], expected)
        if safe_steps or out.exists() or (folder / f"{name}.partial/run.json").exists():
            with rlrec.open(out) as left:
                assert left.steps >= safe_steps, folder
                safe_steps = left.steps if only_synced else safe_steps
        assert (
            rlrec.collect(Walk, out, steps=50, **flags | {"resume": True}).digest == wanted.digest
        )
        np.testing.assert_array_equal(plain.read(out)["observations"], whole[wanted.digest])
    assert safe_steps == 50


def test_an_export_is_whole_or_not_there(tmp_path):
    dataset = rlrec.collect("CartPole-v1", tmp_path / "a.h5", episodes=3)
    (work := tmp_path / "work").mkdir()
    with (disk := Disk(work)).followed():
        rlrec.export(dataset, work / "out", format="dreamer")
    written = {file.name: file.read_bytes() for file in (work / "out").iterdir()}
    assert all(tree.get("out") in (None, written) for trees in disk.images for tree in trees)
    assert disk.images[-1][0]["out"] == written


def failing(code):
    def call(*arguments):
        raise OSError(code, os.strerror(code))

    return call


def test_a_mount_that_cannot_sync_folders(out, monkeypatch):
    synced, code = [], errno.EINVAL

    def fsync(descriptor):
        if stat.S_ISDIR((status := os.fstat(descriptor)).st_mode):
            failing(code)()
        synced.append(status.st_ino)

    monkeypatch.setattr(os, "fsync", fsync)
    assert rlrec.collect(Walk, out, steps=20).steps == 20
    assert all(each.stat().st_ino in synced for each in [out, *out.rglob("*")] if each.is_file())
    code = errno.EIO
    with pytest.raises((rlrec.RlrecError, OSError), match="Input/output error"):
        rlrec.collect(Walk, out, steps=20, overwrite=True)


@pytest.mark.parametrize("has_full_sync", [True, False])
def test_a_drive_with_a_cache_as_on_macos(out, monkeypatch, has_full_sync):
    """There fsync reaches only the drive's cache, and F_FULLFSYNC empties that."""
    cached, disk, real = [], Disk(out.parent), fcntl.fcntl
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", -51, raising=False)
    with disk.followed(), monkeypatch.context() as patch:
        to_disk = os.fsync

        def control(descriptor, command, *arguments):
            if command != fcntl.F_FULLFSYNC:
                return real(descriptor, command, *arguments)
            if not has_full_sync:
                failing(errno.ENOTSUP)()
            cached.append(os.dup(descriptor))
            while cached:
                to_disk(each := cached.pop(0))
                os.close(each)
            return 0

        patch.setattr(fcntl, "fcntl", control)
        if has_full_sync:
            patch.setattr(os, "fsync", lambda descriptor: cached.append(os.dup(descriptor)))
        expected = rlrec.collect(Walk, out, steps=20).column("observations")
    write_tree(left := out.parent / "left", disk.images[-1][0])
    np.testing.assert_array_equal(plain.read(left / out.name)["observations"], expected)
