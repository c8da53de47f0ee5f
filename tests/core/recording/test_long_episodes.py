"""An episode that takes long shows progress, and need not fit in a sampler's buffer."""

import pytest

import rlrec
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
