"""A Recorder that goes on from an earlier one."""

import subprocess
import sys

import gymnasium
import numpy as np
import pytest

import rlrec
from tests.support.envs import Steered, Walk
from tests.support.shell import ROOT, committed, wait_until


def play(path, seeds, **options):
    with rlrec.Recorder(Walk(), path, **options) as env:
        for seed in seeds:
            env.reset(seed=seed)
            while not env.step(seed % 3)[2]:
                pass
    return rlrec.open(path)


@pytest.mark.parametrize("name", ["a.h5", "a.zarr"])
def test_after_a_close_it_gives_the_dataset_of_an_unbroken_loop(name, tmp_path):
    play(tmp_path / name, range(3), resume=True, meta={"a": 1}, compression="none")
    play(tmp_path / name, [], resume=True)
    resumed = play(tmp_path / name, range(3, 8), resume=True, meta={"b": 2})
    whole = play(tmp_path / "whole.h5", range(8))
    assert resumed.manifest["columns"] == whole.manifest["columns"]
    assert resumed.meta == {"a": 1, "b": 2} and resumed.manifest["compression"] == "none"
    assert rlrec.verify(resumed)["ok"] and not (tmp_path / f"{name}.partial").exists()


@pytest.mark.parametrize("closed_before", [0, 5])
def test_after_a_kill_it_keeps_all_that_was_committed(closed_before, tmp_path):
    path = tmp_path / "a.h5"
    if closed_before:
        play(path, range(closed_before))
    code = (
        "import itertools, time; from tests.core.recording.test_recorder_resume import play\n"
        f"seeds = (time.sleep(0.02) or seed for seed in itertools.count({closed_before}))\n"
        f"play({str(path)!r}, seeds, resume=True)"
    )
    with subprocess.Popen([sys.executable, "-c", code], cwd=ROOT) as process:
        try:
            wait_until(lambda: committed(path) > closed_before)
        finally:
            process.kill()
    kept = committed(path)
    with pytest.raises(rlrec.RlrecError, match="incomplete run. Add --resume"):
        play(path, [0])
    resumed = play(path, range(kept, kept + 3), resume=True)
    assert resumed.complete and resumed.digest == play(tmp_path / "b.h5", range(kept + 3)).digest


def test_a_vector_recorder_is_a_recorder_and_goes_on_too(tmp_path):
    firsts = []
    for seed in (0, 10):
        lanes = gymnasium.make_vec("CartPole-v1", 3, "sync")
        with rlrec.Recorder(lanes, tmp_path / "a.h5", resume=True) as env:
            assert isinstance(env, rlrec.Recorder)
            firsts += list(env.reset(seed=seed)[0])
            for _ in range(4):
                env.step(np.ones(3, int))
    dataset = rlrec.open(tmp_path / "a.h5")
    np.testing.assert_equal([episode.observations[0] for episode in dataset], firsts)
    assert all(episode.unfinished and len(episode) == 4 for episode in dataset)


def test_it_refuses_what_it_did_not_record(tmp_path):
    first = play(tmp_path / "a.h5", range(3))
    rlrec.select(first, tmp_path / "part.h5", episodes="1:")
    rlrec.collect(Walk, tmp_path / "collected.h5", episodes=2)
    for name in ("part.h5", "collected.h5"):
        with pytest.raises(rlrec.RlrecError, match="not made by a Recorder"):
            play(tmp_path / name, [0], resume=True)
    with pytest.raises(rlrec.RlrecError, match="spaces have changed"):
        rlrec.Recorder(Steered(), tmp_path / "a.h5", resume=True)
    with pytest.raises(rlrec.RlrecError, match="filters was not set"):
        play(tmp_path / "a.h5", [0], resume=True, filters=["clip-rewards"])
    assert rlrec.open(tmp_path / "a.h5").digest == first.digest
