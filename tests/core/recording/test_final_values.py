"""The value after a truncation is recorded, so that advantages from recorded values are exact."""

import numpy as np
import pytest

import rlrec
from tests.core.commands.helpers import arrays
from tests.support.shell import ROOT

PPO = ROOT / "examples/ppo-cartpole.zip"
GAE = {"gae": 0.95, "discount": 0.99}


def critic(observation, step):
    return rlrec.Decision(step % 2, value=observation.sum() + step)


@pytest.mark.parametrize(
    "options",
    [
        {"episodes": 3},
        {"steps": 50, "epsilon": 0.1},
        {"episodes": 3, "policy": [PPO, PPO], "filters": "scale-rewards:2"},
        {"steps": 50, "vector": True, "num_envs": 4},
        {"episodes": 6, "vector": True, "num_envs": 4},
    ],
    ids=str,
)
def test_recorded_values_give_the_advantages_that_the_checkpoint_gives(options, tmp_path):
    options = {"policy": PPO, "max_episode_steps": 20} | options
    dataset = rlrec.collect("CartPole-v1", tmp_path / "a.h5", **options)
    rlrec.pad(dataset, tmp_path / "recorded.npz", **GAE)
    rlrec.pad(dataset, tmp_path / "asked.npz", value_from=PPO, **GAE)
    recorded, asked = (np.load(tmp_path / name) for name in ("recorded.npz", "asked.npz"))
    np.testing.assert_allclose(recorded["advantages"], asked["advantages"], atol=1e-4)


@pytest.mark.parametrize("vector", [False, True])
def test_a_script_is_asked_for_the_value_after_a_truncation_only(vector, tmp_path):
    options = {"policy": critic, "max_episode_steps": 30, "vector": vector, "num_envs": 4}
    dataset = rlrec.collect("CartPole-v1", tmp_path / "a.h5", episodes=12, **options)
    assert {bool(episode.terminateds[-1]) for episode in dataset} == {False, True}
    for episode in dataset:
        expected = pytest.approx(episode.final_observation.sum() + 30)
        assert episode.final_value == (None if episode.terminateds[-1] else expected)
    assert rlrec.verify(dataset)["ok"]


def test_final_values_follow_the_values_through_other_commands(tmp_path):
    dataset = rlrec.collect("CartPole-v1", tmp_path / "a.h5", steps=5, policy=critic)
    rlrec.export(dataset, tmp_path / "a.npz", format="npz")
    for copy in (
        rlrec.replay(dataset, tmp_path / "b.h5"),
        rlrec.import_dataset(tmp_path / "a.npz", tmp_path / "c.h5"),
    ):
        assert copy[0].final_value == dataset[0].final_value is not None
    stale = rlrec.transform(dataset, tmp_path / "d.h5", map=lambda e: {"values": np.zeros(5)})
    assert "episodes/final_values" not in arrays(stale.path)
    with pytest.raises(rlrec.RlrecError, match="cannot bootstrap 1 truncated.*--value-from"):
        rlrec.pad(stale, tmp_path / "batch.npz", **GAE)
    given = rlrec.transform(dataset, tmp_path / "e.h5", map=lambda e: {"values": [0] * 5 + [7]})
    rlrec.pad(given, tmp_path / "batch.npz", **GAE)
    assert np.load(tmp_path / "batch.npz")["advantages"][0, -1] == pytest.approx(1 + 0.99 * 7)
