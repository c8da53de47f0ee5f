"""Nothing is published unless the journal still holds all that was settled."""

import os
import time
from pathlib import Path

import gymnasium
import pytest

import rlrec
from rlrec.datasets.journal import journal
from rlrec.stores.place import LocalPlace
from tests.support.envs import Walk
from tests.support.shell import wait_until


def parts_of(out):
    return sorted(Path(f"{out}.partial/parts").glob("*.part"))


def first_part_deleted(out):
    """A progress callback that deletes the first part, once the run has begun."""
    deleted = []

    def progress(what, done, total):
        if done and not deleted:
            wait_until(lambda: parts_of(out))
            deleted.append(os.unlink(parts_of(out)[0]))

    return progress


@pytest.mark.parametrize(
    "options",
    [
        {"episodes": 400},
        {"steps": 9000},
        {"episodes": 400, "workers": 2},
        {"steps": 9000, "vector": True},
    ],
    ids=str,
)
@pytest.mark.slow
def test_a_lost_part_is_an_error_and_a_resume_records_it_again(tmp_path, options):
    out = tmp_path / "a.h5"
    with pytest.raises(rlrec.RlrecError, match="has lost") as raised:
        rlrec.collect("CartPole-v1", out, **options, progress=first_part_deleted(out))
    assert not out.exists()
    assert not parts_of(out) or "--resume" in raised.value.__notes__[0]
    resumed = rlrec.collect("CartPole-v1", out, **options, resume=True)
    assert resumed.digest == rlrec.collect("CartPole-v1", tmp_path / "b.h5", **options).digest


def test_a_recorder_does_not_publish_a_short_dataset(out):
    env = rlrec.Recorder(Walk(length=1), out)
    for count in (1, 2):
        env.reset()
        env.step(0)
        wait_until(lambda count=count: len(parts_of(out)) == count)
    os.unlink(parts_of(out)[0])
    with pytest.raises(rlrec.RlrecError, match="has lost 1 of the episodes"):
        env.close()
    assert not out.exists()
    assert len(rlrec.open(out)) == 1


def test_vector_steps_give_one_digest_while_parts_are_slow_to_land(tmp_path, monkeypatch):
    options = {"vector": True, "num_envs": 8}
    whole = rlrec.collect("CartPole-v1", tmp_path / "whole.h5", episodes=80, **options)
    receive = LocalPlace.receive
    monkeypatch.setattr(journal, "COMMIT_SECONDS", 0.001)
    monkeypatch.setattr(LocalPlace, "receive", lambda *each: (time.sleep(0.02), receive(*each)))
    for steps in range(1000, 1100, 9):
        found = rlrec.collect("CartPole-v1", tmp_path / f"{steps}.h5", steps=steps, **options)
        assert (found.column("observations") == whole.column("observations")[:steps]).all()
        assert rlrec.verify(found.path)["ok"]


def test_rewards_of_two_shapes_are_refused(out):
    env = rlrec.Recorder(gymnasium.wrappers.TransformReward(Walk(1), lambda _: rewards.pop()), out)
    rewards = [[1.0, 2.0], 1.0]
    for _ in range(2):
        env.reset()
        env.step(0)
    with pytest.raises(rlrec.RlrecError, match="shape"):
        env.close()
    assert len(rlrec.open(out)) == 1
