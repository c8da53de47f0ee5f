"""Importing the Riegeli files that envlogger writes."""

import dm_env
import envlogger
import numpy as np

import rlrec
from tests.core.formats.support import assert_same
from tests.support import robot


class AsDmEnv(dm_env.Environment):
    def __init__(self, seeds):
        self.env, self.seeds = robot.Arm(), iter(seeds)

    def reset(self):
        return dm_env.restart(self.env.reset(seed=next(self.seeds))[0])

    def step(self, action):
        seen, reward, terminated, truncated, _ = self.env.step(action)
        make = dm_env.termination if terminated else dm_env.truncation if truncated else None
        return (make or dm_env.transition)(reward, seen)

    def observation_spec(self):
        return {"state": dm_env.specs.Array((3,), np.float32)}

    def action_spec(self):
        return dm_env.specs.Array((2,), np.float32)


def test_import_of_what_envlogger_logs(tmp_path, monkeypatch):
    monkeypatch.setattr(np, "unicode_", np.str_, raising=False)  # for the writer of envlogger 1.2
    demos = robot.record(tmp_path / "in.h5")
    (tmp_path / "logs").mkdir()
    with envlogger.EnvLogger(
        AsDmEnv([episode.seed for episode in demos]),
        data_directory=str(tmp_path / "logs"),
        metadata={"operator": "script"},
        step_fn=lambda timestep, action, env: {"time": env.env.t},
        episode_fn=lambda timestep, action, env: {"number": env.env.number},
    ) as env:
        for episode in demos:
            env.reset()
            for action in episode.actions:
                env.step(action)
    monkeypatch.undo()
    found = rlrec.import_dataset(tmp_path / "logs", tmp_path / "out.h5")
    assert found.digest == demos.digest
    assert found.meta == {"operator": "script"}
    for episode, wanted in zip(found, demos):
        assert episode.reset_info == {"time": 0, "number": wanted.seed}
        assert_same(episode.infos, {"time": np.arange(len(episode)) + 1})
