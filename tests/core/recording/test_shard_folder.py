"""A folder of shards is one output: it has one writer, and is replaced only as a whole."""

import os
from pathlib import Path

import pytest

import rlrec
from rlrec.stores.place import LocalPlace
from tests.support import shell
from tests.support.envs import Walk
from tests.support.shell import ENVS

SIZE = {"episodes": 8, "shards": 4}


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("store", ["hdf5", "zarr"])
@pytest.mark.slow
def test_the_old_shards_stay_until_all_the_new_ones_are_whole(store):
    old = rlrec.collect(Walk, "sh", **SIZE, store=store).digest
    Path("sh/README.md").write_text("mine")
    new = rlrec.collect(Walk, "new.h5", episodes=8, seed=1)
    Path("armed").touch()
    job = (
        "collect", f"{ENVS}:Trap", "--env-arg", f"seeds=[{new.seeds[5]}]", "--env-arg", "how=die",
        "--env-arg", "armed=armed", "--seed", 1, "--episodes", 8, "--shards", 4, "--store", store,
        "-o", "sh",
    )  # fmt: skip
    shell.run(*job, "--overwrite", status=-9)
    assert rlrec.verify("sh", digest=old)["ok"]
    os.remove("armed")
    shell.run(*job, "--resume")
    assert rlrec.verify("sh", digest=new.digest)["ok"]
    assert len(os.listdir("sh")) == 5 and Path("sh/README.md").read_text() == "mine"


class PowerCut(BaseException):
    pass


@pytest.mark.parametrize("shards", [2, 3])
@pytest.mark.slow
def test_a_stop_at_any_change_of_the_swap_leaves_the_new_run_whole(shards, monkeypatch):
    new = rlrec.collect(Walk, "new.h5", episodes=8, seed=1).digest
    options = {"episodes": 8, "shards": shards, "seed": 1}
    for allowed in range(2 + shards):
        folder, changes = f"sh{allowed}", []
        rlrec.collect(Walk, folder, episodes=8, shards=2)

        def stopping(change, allowed=allowed, folder=folder, changes=changes):
            def changed(place, *arguments, **more):
                if os.path.exists(f"{folder}/.partial/whole") and place.suffix == ".h5":
                    changes.append(place)
                    if len(changes) > allowed:
                        raise PowerCut
                change(place, *arguments, **more)

            return changed

        with monkeypatch.context() as patch, pytest.raises(PowerCut):
            for name in ("remove", "replace"):
                patch.setattr(LocalPlace, name, stopping(getattr(LocalPlace, name)))
            rlrec.collect(Walk, folder, overwrite=True, **options)
        assert rlrec.verify(folder, digest=new)["ok"]
        assert rlrec.collect(Walk, folder, resume=True, **options).digest == new
        assert len(os.listdir(folder)) == shards


@pytest.mark.parametrize("flag", ["resume", "overwrite"])
def test_a_second_writer_is_refused_at_the_start(flag):
    job = "collect", f"{ENVS}:Walk", "--env-arg", "pause=60", "--episodes", 8, "--shards", 4
    with shell.start(*job, "-o", "sh") as first:
        try:
            # The lock file exists a moment before it is locked, and this folder only afterwards.
            shell.wait_until(Path("sh/.partial/scratch").exists)
            with pytest.raises(rlrec.RlrecError, match="Another process is writing sh\\."):
                rlrec.collect(Walk, "sh", episodes=9, shards=3, **{flag: True})
            assert not list(Path("sh").rglob("*of-00003*"))
        finally:
            first.kill()
