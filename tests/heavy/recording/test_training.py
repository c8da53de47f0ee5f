import itertools
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.callbacks import CheckpointCallback, EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    SubprocVecEnv,
    VecFrameStack,
    VecNormalize,
)

import rlrec
from tests.support.envs import Chatty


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


def in_order(*columns):
    """Transitions as sorted rows, since a buffer interleaves the environments."""
    rows = np.hstack([np.reshape(each, (len(columns[0]), -1)) for each in columns], dtype=float)
    return rows[np.lexsort(rows.T)]


@pytest.mark.parametrize(
    ("algorithm", "name", "kind", "normalize"),
    [(DQN, "CartPole-v1", SubprocVecEnv, False), (SAC, "Pendulum-v1", DummyVecEnv, True)],
)
def test_a_recorded_vec_env_holds_the_replay_buffer(algorithm, name, kind, normalize, tmp_path):
    def make(count, kind=DummyVecEnv):
        limit = {"max_episode_steps": 25}
        venv = make_vec_env(name, count, seed=0, vec_env_cls=kind, env_kwargs=limit)
        return VecNormalize(venv) if normalize else venv

    def train(venv):
        model = algorithm("MlpPolicy", venv, seed=0, buffer_size=600, learning_starts=500)
        model.learn(600, EvalCallback(make(1), n_eval_episodes=1, eval_freq=150, verbose=0))
        venv.close()
        return model

    recorder = rlrec.Recorder(make(2, kind), tmp_path / "a.h5")
    assert isinstance(recorder, rlrec.Recorder)
    recorded, bare = train(recorder), train(make(2))
    torch.testing.assert_close(
        recorded.policy.state_dict(), bare.policy.state_dict(), rtol=0, atol=0
    )
    dataset, buffer = rlrec.open(tmp_path / "a.h5"), recorded.replay_buffer
    following = np.concatenate([episode.next_observations for episode in dataset])
    ours = [dataset.column(each) for each in ("observations", "actions", "rewards", "terminateds")]
    actions = recorded.policy.unscale_action(buffer.actions) if normalize else buffer.actions
    theirs = buffer.observations, actions, buffer.rewards, buffer.dones * (1 - buffer.timeouts)
    theirs = [each.reshape(600, -1) for each in (*theirs, buffer.next_observations)]
    # SB3 gets its raw final observation back from the normalised one, with rounding.
    np.testing.assert_allclose(in_order(*ours, following), in_order(*theirs), 0, 1e-5 * normalize)
    finished = sum(not episode.unfinished for episode in dataset)
    assert finished == buffer.dones.sum() > buffer.timeouts.sum() - normalize > 0
    assert dataset.make_env().spec.max_episode_steps == 25 and rlrec.verify(dataset)["ok"]


def test_each_step_of_a_vec_env_has_its_own_info(tmp_path):
    venv = VecFrameStack(rlrec.Recorder(DummyVecEnv([Chatty] * 3), tmp_path / "a.h5"), 2)
    venv.reset()
    for _ in range(30):
        venv.step(np.zeros(3, int))
    venv.close()
    dataset = rlrec.open(tmp_path / "a.h5")
    assert dataset.steps == 90
    for episode in dataset:
        assert episode.reset_info == {"t": 0, "name": "step 0"}
        assert episode.infos.keys() == {"t", "name", "odd"}
        np.testing.assert_equal(episode.infos["t"], episode.next_observations["walk"][:, 0])


def test_the_checkpoints_of_a_recorded_training_are_sources_in_its_order(tmp_path):
    venv = rlrec.Recorder(VecNormalize(make_vec_env("CartPole-v1", 2, seed=0)), tmp_path / "a.h5")
    saving = CheckpointCallback(128, tmp_path / "run", save_vecnormalize=True)
    with venv:
        PPO("MlpPolicy", venv, n_steps=64, n_epochs=2, seed=0).learn(1280, saving)
    assert rlrec.open(tmp_path / "a.h5").steps == 1280

    dataset = rlrec.collect("CartPole-v1", tmp_path / "b.h5", policy=tmp_path / "run", episodes=10)
    steps = [256, 512, 768, 1024, 1280]
    files = [Path(source["policy"]["name"]) for source in dataset.manifest["sources"]]
    assert [file.name for file in files] == [f"rl_model_{each}_steps.zip" for each in steps]
    for episode in dataset:
        file = tmp_path / f"run/rl_model_vecnormalize_{steps[episode.source]}_steps.pkl"
        normalizer = VecNormalize.load(file, make_vec_env("CartPole-v1"))
        seen = normalizer.normalize_obs(episode.observations)
        model = PPO.load(files[episode.source])
        np.testing.assert_equal(episode.actions, model.predict(seen, deterministic=True)[0])
        values = model.policy.predict_values(torch.tensor(seen)).detach()[:, 0]
        expected = normalizer.unnormalize_reward(values.numpy())
        np.testing.assert_allclose(episode.values, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("vector", [False, True])
def test_a_batched_script_may_return_tensors_that_need_a_gradient(vector, tmp_path):
    layer = torch.nn.Linear(4, 3)

    @rlrec.batched
    def act(observations):
        out = layer(torch.from_numpy(observations))
        logits = out[:, :2].log_softmax(1)
        return rlrec.Decision(logits.argmax(1), logits.amax(1), out[:, 2:], {"logits": logits})

    dataset = rlrec.collect("CartPole-v1", tmp_path / "a.h5", episodes=9, policy=act, vector=vector)
    out = layer(torch.from_numpy(dataset.column("observations"))).detach()
    logits = out[:, :2].log_softmax(1)
    np.testing.assert_equal(dataset.column("actions"), logits.argmax(1).numpy())
    np.testing.assert_allclose(dataset.column("values"), out[:, 2], atol=1e-6)
    np.testing.assert_allclose(dataset.column("extras/logits"), logits, atol=1e-6)
