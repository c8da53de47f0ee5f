"""An episode that takes long shows progress, and need not fit in a sampler's buffer."""

import itertools

import numpy as np
import pytest

import rlrec
from rlrec.datasets.sampling.arrays import ColumnArrays
from rlrec.recording import schedule, search
from tests.support.envs import Walk, walk

Counting = walk(1300, info=lambda self: {"t": self.t})


@pytest.mark.parametrize(
    "options", [{}, {"workers": 2}, {"min_length": 1}, {"episodes": None, "steps": 3000}]
)
def test_a_recording_reports_steps_before_its_first_episode_ends(options, tmp_path, monkeypatch):
    for module in (schedule, search):
        monkeypatch.setattr(module, "QUIET_SECONDS", 0)
    seen = []
    rlrec.collect(
        Walk, tmp_path / "a.h5", **{"episodes": 1} | options, env_args={"length": 3000},
        progress=lambda *report: seen.append(report),
    )  # fmt: skip
    early = {
        (what, done) for what, done, total in seen
        if done < total and "steps" in what and what != "steps written"
    }  # fmt: skip
    assert len(early) >= 2


@pytest.mark.parametrize("workers", [None, 2])
def test_so_does_a_replay(workers, tmp_path):
    rlrec.collect("Pendulum-v1", tmp_path / "a.h5", episodes=2, max_episode_steps=2500)
    seen = []
    report = rlrec.verify(
        tmp_path / "a.h5", replay=True, workers=workers, progress=lambda *each: seen.append(each)
    )
    assert report["ok"] and ("episodes replayed (16 steps)", 0, 2) in seen


@pytest.fixture(scope="module")
def long(tmp_path_factory):
    path = tmp_path_factory.mktemp("long") / "a.h5"
    return rlrec.collect(Counting, path, steps=2700)


def by_first_row(batches, count):
    """Each sample, by its first observation."""
    found = {}
    for batch in itertools.islice(batches, count):
        batch = {key: each["t"] if isinstance(each, dict) else each for key, each in batch.items()}
        for row, observations in enumerate(batch["observations"]):
            found[observations.ravel()[:2].tobytes()] = [
                each[row].tobytes() for each in batch.values()
            ]
    return found


@pytest.mark.parametrize(
    ("sampler", "options"),
    [
        ("transitions", {"n_step": 3, "next_actions": True}),
        ("windows", {"length": 5, "discount": 0.999}),
        ("windows", {"length": 5, "pad": True}),
    ],
)
def test_a_stream_in_pieces_gives_the_samples_of_whole_episodes(
    long, sampler, options, monkeypatch
):
    make, sizes, load = getattr(long, sampler), [], ColumnArrays.load
    expected = by_first_row(make(256, infos=["t"], **options), 150)
    monkeypatch.setattr(
        ColumnArrays, "load", lambda *c: (sizes.append(c[0].view.steps), load(*c))[1]
    )
    streamed = by_first_row(make(256, infos=["t"], serve="stream", memory=25_000, **options), 200)
    assert streamed == expected and len(expected) >= 2688
    assert np.max(sizes) < 900


@pytest.mark.parametrize("workers", [None, 2])
def test_short_episodes_that_replay_together_hide_no_difference(workers, tmp_path):
    def bend(episode):
        return {"actions": 1 - episode.actions} if episode.index in (17, 41) else {}

    recorded = rlrec.collect("CartPole-v1", tmp_path / "a.h5", episodes=60)
    assert rlrec.verify(recorded, replay=True, workers=workers)["replay"]["episodes"] == 60
    bent = rlrec.transform(recorded, tmp_path / "b.h5", map=bend)
    bent._contents.manifest.sources[0].pop("transformed")
    found = rlrec.verify(bent, replay=True, workers=workers)["replay"]
    assert (found["episodes"], found["differing"]) == (60, 2)
    assert found["first_difference"] == {"episode": 17, "step": 1, "column": "observations"}
