"""`--shards`."""

import errno
import os
import signal

import pytest

import rlrec
from tests.support.envs import Walk
from tests.support.shell import ENVS, run, run_json, start, wait_until
from tests.support.systems import posix_only


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"workers": 2, "store": "zarr"},
        {"sweep": {"epsilon": [0, 1]}, "episodes_per_source": 10},
    ],
)
def test_they_hold_the_episodes_of_a_single_run(options, tmp_path):
    shared = {"episodes": 20, "policy": "heuristic", "max_episode_steps": 9, "meta": {"a": 1}}
    whole = {key: value for key, value in options.items() if key != "store"}
    single = rlrec.collect("CartPole-v1", tmp_path / "a.h5", **shared, **whole)
    dataset = rlrec.collect("CartPole-v1", tmp_path / "data", shards=3, **shared, **options)
    ending = options.get("store", "h5")
    assert sorted(os.listdir(dataset.path)) == [
        f"shard-0000{i}-of-00003.{ending}" for i in range(3)
    ]
    assert rlrec.verify(dataset.path, digest=single.digest)["ok"] and dataset.meta == {"a": 1}
    assert dataset.manifest["sources"] == single.manifest["sources"]


@pytest.mark.slow
def test_a_resume_after_a_kill_does_only_the_unfinished_ones(tmp_path):
    out = tmp_path / "data"
    arguments = "collect", f"{ENVS}:Walk", "--env-arg", "pause=0.002", "--episodes", 240
    arguments += "--shards", 12, "-o", out, "--workers", 2
    with start(*arguments) as job:
        try:
            wait_until(lambda: len(list(out.glob("*.h5"))) >= 2)
        finally:
            job.kill()
    finished = {file: file.stat().st_mtime_ns for file in out.glob("*.h5")}
    assert len(finished) < 12 and "incomplete" in run("verify", out, status=1).stdout
    assert "--resume" in run(*arguments, status=1).stderr
    assert run_json(*arguments, "--resume")["episodes"] == 240
    assert finished == {file: file.stat().st_mtime_ns for file in finished}
    assert rlrec.open(out).digest == rlrec.collect(Walk, tmp_path / "a.h5", episodes=240).digest


@pytest.mark.slow
@posix_only
def test_a_worker_that_dies_is_replaced_but_not_for_ever(tmp_path):
    def dying(times):
        def policy(observation):
            if len(list(tmp_path.glob("death*"))) < times:
                (tmp_path / f"death{os.getpid()}").touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return 0

        return {"episodes": 4, "shards": 1, "workers": 2, "policy": policy}

    with pytest.warns(rlrec.RlrecWarning, match="Shard 0 is being done again.*SIGKILL"):
        assert len(rlrec.collect(Walk, tmp_path / "a", **dying(1))) == 4
        with pytest.raises(rlrec.RlrecError, match="Shard 0 failed.*SIGKILL, twice"):
            rlrec.collect(Walk, tmp_path / "b", **dying(99))


def test_a_search_says_that_it_depends_on_the_shards_and_can_be_extended(tmp_path):
    options = {"min_return": 20, "shards": 2, "resume": True}
    with pytest.warns(rlrec.RlrecWarning, match="depends on --shards"):
        rlrec.collect("CartPole-v1", tmp_path / "a", episodes=4, **options)
        dataset = rlrec.collect("CartPole-v1", tmp_path / "a", episodes=8, **options)
    assert len(dataset) == 8 and dataset.returns.min() >= 20
    assert rlrec.inspect(dataset)["attempts"] >= 8


def test_a_folder_never_comes_to_hold_two_runs(tmp_path):
    out = tmp_path / "data"
    digest = rlrec.collect(Walk, out, episodes=6, shards=3).digest
    for changes in ({"episodes": 9}, {"shards": 2}, {"store": "zarr"}, {"seed": 1}):
        with pytest.raises(rlrec.RlrecError, match="Cannot resume"):
            rlrec.collect(Walk, out, **{"episodes": 6, "shards": 3} | changes, resume=True)
    assert rlrec.open(out).digest == digest
    assert rlrec.collect(Walk, out, episodes=6, shards=2, overwrite=True).digest == digest
    assert len(os.listdir(out)) == 2
    os.rename(rlrec.collect(Walk, tmp_path / "mine.h5", episodes=1).path, out / "mine.h5")
    with pytest.raises(rlrec.RlrecError, match="holds others.*mine.h5"):
        rlrec.collect(Walk, out, episodes=6, shards=2, overwrite=True)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("a.h5", {"shards": 2}, "writes a folder"),
        ("a", {"shards": 7}, "cannot fill"),
        ("a", {"shards": 2, "shard": "0/2"}, "only one"),
        ("a", {"shards": 2, "episodes": None, "steps": 9}, "divide --episodes"),
        ("a.h5", {"store": "zarr"}, "is for --shards"),
    ],
)
def test_what_is_refused(name, options, message, tmp_path):
    with pytest.raises(rlrec.UsageError, match=message):
        rlrec.collect(Walk, tmp_path / name, **{"episodes": 6} | options)
    assert os.listdir(tmp_path) == []


@posix_only
def test_a_disk_that_cannot_lock_is_named_with_a_way_out(tmp_path, monkeypatch):
    def flock(descriptor, operation):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr("fcntl.flock", flock)
    with pytest.raises(rlrec.RlrecError, match="cannot lock files.*RLREC_NO_LOCK=1"):
        rlrec.collect(Walk, tmp_path / "a.h5", episodes=2)
    monkeypatch.setenv("RLREC_NO_LOCK", "1")
    assert len(rlrec.collect(Walk, tmp_path / "a.h5", episodes=2)) == 2
