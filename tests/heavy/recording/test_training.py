import itertools

import gymnasium
import numpy as np
import pytest
import torch
from stable_baselines3 import DQN

import rlrec


def test_recorder_under_a_real_training_run(tmp_path):
    def train(env):
        model = DQN("MlpPolicy", env, seed=0, buffer_size=1000, learning_starts=100).learn(600)
        model.env.close()
        return model

    recorded = train(rlrec.Recorder(gymnasium.make("CartPole-v1"), tmp_path / "a.h5"))
    bare = train(gymnasium.make("CartPole-v1"))
    torch.testing.assert_close(
        recorded.policy.state_dict(), bare.policy.state_dict(), rtol=0, atol=0
    )
    dataset, buffer = rlrec.open(tmp_path / "a.h5"), bare.replay_buffer
    following = np.concatenate([episode.next_observations for episode in dataset])
    np.testing.assert_array_equal(dataset.column("observations"), buffer.observations[:600, 0])
    np.testing.assert_array_equal(following, buffer.next_observations[:600, 0])
    np.testing.assert_array_equal(dataset.column("actions"), buffer.actions[:600, 0, 0])
    np.testing.assert_array_equal(dataset.column("terminateds"), buffer.dones[:600, 0])
    assert [episode.seed for episode in dataset[:3]] == [0, None, None]
    assert dataset.make_env().spec.id == "CartPole-v1"


@pytest.mark.parametrize(
    ("start", "serve", "name"),
    [
        ("fork", "memory", "a.h5"),
        ("fork", "stream", "a.h5"),
        ("fork", "stream", "a.zarr"),
        ("spawn", "mmap", "a.zarr"),
    ],
)
def test_a_data_loader_gives_the_same_batches_with_several_workers(start, serve, name, tmp_path):
    dataset = rlrec.collect("CartPole-v1", tmp_path / name, episodes=50)
    batches = dataset.transitions(32, serve=serve, cache=tmp_path)
    expected = list(itertools.islice(batches, 50))
    loader = torch.utils.data.DataLoader(
        rlrec.TorchBatches(batches),
        batch_size=None,
        num_workers=2,
        multiprocessing_context=start,
        timeout=120,
    )
    found = [
        {key: value.numpy() for key, value in batch.items()}
        for batch in itertools.islice(loader, 50)
    ]
    np.testing.assert_equal(found, expected)
