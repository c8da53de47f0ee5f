import pytest
import torch
from gymnasium import spaces
from tensordict import TensorDict
from torchrl.data import ReplayBuffer, SliceSampler, TensorStorage
from torchrl.envs import DoubleToFloat

import rlrec
from tests.core.formats.support import (
    IMAGE,
    VECTOR,
    assert_same,
    quietly,
    record,
    steps_of,
    without_finals,
)


def test_every_row(tmp_path, monkeypatch):
    dataset = record(tmp_path / "in.h5", spaces.Dict({"shape": IMAGE, "my arm": VECTOR}))
    monkeypatch.setattr("rlrec.datasets.view.MAX_BLOCK_ROWS", 7)
    result = rlrec.export(dataset, tmp_path / "out", format="torchrl")
    assert "cannot have the key 'shape'" in " ".join(result["notes"])
    assert "infos/word" in result["left_out"]
    rows = TensorDict.load_memmap(tmp_path / "out")
    for row, (episode, t, step) in zip(rows, steps_of(dataset), strict=True):
        for level, observation in (row, step.observation), (row["next"], step.next_observation):
            assert_same(level["observation", "shape_"].numpy(), observation["shape"])
            assert_same(level["observation", "my_arm"].numpy(), observation["my arm"])
        assert (row["episode"], row["step_count"], row["action"]) == (episode.index, t, step.action)
        found = [row["next", key].tolist() for key in ("reward", "terminated", "truncated", "done")]
        done = step.terminated or step.truncated
        assert found == [[step.reward], [step.terminated], [step.truncated], [done]]
        assert row["next", "info", "time"] == t + 1
        assert row["masks", "next", "info", "rare"] == (t == 1)


@pytest.mark.parametrize("env, width", [("CartPole-v1", 4), ("Hopper-v5", 11)])
def test_a_replay_buffer_samples_slices_within_episodes(tmp_path, env, width):
    dataset = rlrec.collect(env, tmp_path / "in.h5", episodes=10)
    rlrec.export(dataset, tmp_path / "out", format="torchrl")
    buffer = ReplayBuffer(
        storage=TensorStorage(TensorDict.load_memmap(tmp_path / "out")),
        sampler=SliceSampler(slice_len=5, traj_key="episode"),
        transform=DoubleToFloat(),
        batch_size=200,
    )
    batch = buffer.sample().reshape(40, 5)
    assert (batch["episode"] == batch["episode"][:, :1]).all()
    assert (batch["observation"][:, 1:] == batch["next", "observation"][:, :-1]).all()
    predicted = torch.nn.Linear(width, 1)(batch["observation"])
    assert (predicted - batch["next", "reward"]).dtype == torch.float32


def test_unknown_next_observations(tmp_path):
    quietly(
        rlrec.export,
        without_finals(tmp_path),
        tmp_path / "out",
        format="torchrl",
        allow_missing_finals=True,
    )
    rows = TensorDict.load_memmap(tmp_path / "out")
    assert rows["next", "observation"][:, 0].tolist() == [2, 3, 5, 0, 8]
    assert rows["masks", "next", "observation"].tolist() == [1, 1, 1, 0, 1]
    assert rows["next", "truncated"][:, 0].tolist() == [0, 1, 0, 0, 1]
