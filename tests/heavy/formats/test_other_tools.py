"""A file that its own tool wrote imports as that tool reads it."""

import datasets
import gymnasium
import h5py
import hdf5plugin
import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces
from imitation.data import serialize, types
from ogbench.utils import load_dataset as load_ogbench
from stable_baselines3 import DQN, SAC
from stable_baselines3.common.env_util import make_vec_env

import rlrec
from tests.core.formats.support import (
    EPISODES,
    NESTED,
    assert_episodes,
    assert_same,
    flat,
    quietly,
    record,
    steps_of,
)
from tests.support.shell import run


def layout_of(dataset):
    return dataset.manifest["history"][0]["inputs"][0]["layout"]


@pytest.mark.parametrize("has_rewards", [True, False])
@pytest.mark.parametrize("episodes", [EPISODES, EPISODES[1:2] * 2], ids=["ragged", "equal"])
@pytest.mark.parametrize("discrete", [True, False])
def test_imitation(tmp_path, has_rewards, episodes, discrete):
    def trajectory(episode):
        observations, actions = episode["observations"], episode["actions"]
        if discrete:
            observations, actions = observations.argmax(axis=1), actions.argmax(axis=1)
        fields = observations, actions, None, bool(episode["terminals"][-1])
        if has_rewards:
            return types.TrajectoryWithRew(*fields, episode["rewards"])
        return types.Trajectory(*fields)

    serialize.save(tmp_path / "demos", list(map(trajectory, episodes)))
    ours = quietly(rlrec.import_dataset, tmp_path / "demos", tmp_path / "out.h5")
    assert layout_of(ours) == "imitation's trajectories (Arrow)"
    for our, their in zip(ours, serialize.load(tmp_path / "demos"), strict=True):
        assert_same((our.observations, our.final_observation), (their.obs[:-1], their.obs[-1]))
        assert_same((our.actions, our.terminateds[-1]), (their.acts, their.terminal))
        assert our.rewards.tolist() == (their.rews.tolist() if has_rewards else [None] * len(our))


def test_ogbench(tmp_path):
    rng = np.random.default_rng(0)
    arrays = {name: rng.random((12, 2), np.float32) for name in ("observations", "actions", "qpos")}
    np.savez_compressed(tmp_path / "maze.npz", **arrays, terminals=np.arange(12) % 4 == 3)
    theirs = load_ogbench(tmp_path / "maze.npz", add_info=True)
    with pytest.warns(rlrec.RlrecWarning, match="OGBench|no rewards"):
        ours = rlrec.import_dataset(tmp_path / "maze.npz", tmp_path / "out.h5")
    for name in ("observations", "actions", "next_observations"):
        assert_same(np.concatenate([getattr(each, name) for each in ours]), theirs[name])
    assert_same(ours.column("truncateds"), theirs["terminals"])
    assert not ours.column("terminateds").any() and ours.column("rewards").mask.all()
    qpos = [[each.reset_info["qpos"], *each.infos["qpos"][:-1]] for each in ours]
    assert_same(np.concatenate(qpos), theirs["qpos"])
    ours = quietly(
        rlrec.import_dataset, tmp_path / "maze.npz", tmp_path / "b.h5", keys=["terminals=terminals"]
    )
    assert ours.steps == 12 and ours.column("terminateds").sum() == 3


class Logged(gymnasium.Wrapper):
    """Keeps what the environment really got and gave."""

    def __init__(self, env, as_dict):
        if as_dict:
            space = spaces.Dict({"a/b": env.observation_space})
            env = gymnasium.wrappers.TransformObservation(env, lambda each: {"a/b": each}, space)
        super().__init__(gymnasium.wrappers.TimeLimit(env, 17))
        self.steps = []

    def reset(self, **options):
        self.observation, info = self.env.reset(**options)
        return self.observation, info

    def step(self, action):
        following, reward, terminated, truncated, info = self.env.step(action)
        flags = terminated, truncated and not terminated
        self.steps.append((self.observation, action, np.float32(reward), following, *flags))
        self.observation = following
        return following, reward, terminated, truncated, info


@pytest.mark.parametrize(
    "algorithm, env, size, as_dict, shares_rows",
    [
        (DQN, "CartPole-v1", 1000, False, False),
        (SAC, "Pendulum-v1", 100, False, False),
        (DQN, "CartPole-v1", 100, True, False),
        (DQN, "CartPole-v1", 100, False, True),
    ],
)
def test_replay_buffer(tmp_path, algorithm, env, size, as_dict, shares_rows):
    envs = make_vec_env(env, 2, 0, wrapper_class=Logged, wrapper_kwargs={"as_dict": as_dict})
    model = algorithm(
        "MultiInputPolicy" if as_dict else "MlpPolicy",
        envs,
        buffer_size=size,
        learning_starts=1000,
        optimize_memory_usage=shares_rows,
        replay_buffer_kwargs={"handle_timeout_termination": not shares_rows},
    )
    model.learn(160).save_replay_buffer(tmp_path / "buffer")
    options = {"episode_length": 17} if shares_rows else {}
    ours = quietly(rlrec.import_dataset, tmp_path / "buffer.pkl", tmp_path / "out.h5", **options)
    assert (ours.observation_space, ours.action_space) == (
        envs.observation_space,
        envs.action_space,
    )
    kept = min(80, size // 2 - shares_rows)
    logged = [step for each in envs.envs for step in each.steps[-kept:]]
    for row, ((episode, t, step), real) in enumerate(zip(steps_of(ours), logged, strict=True)):
        assert_same(step[:3], real[:3])
        is_end = real[4] or real[5]
        assert (t == len(episode) - 1) == (is_end or row % kept == kept - 1)
        assert episode.unfinished == (not is_end) or t < len(episode) - 1
        assert_same(step.next_observation, None if shares_rows and is_end else real[3])
        if is_end and not shares_rows:
            assert step[4:6] == real[4:6]


def frame(wide):
    columns = {"episode": np.repeat(range(4), [len(each["actions"]) for each in EPISODES])}
    for name, values in flat().items():
        if values.ndim == 1 or not wide:
            columns[name] = list(values)
        else:
            columns |= {f"{name}_{index}": each for index, each in enumerate(values.T)}
    return pd.DataFrame(columns)


@pytest.mark.parametrize("wide", [True, False])
def test_pandas(tmp_path, wide):
    frame(wide).to_parquet(tmp_path / "in.parquet", row_group_size=3)
    ours = rlrec.import_dataset(tmp_path / "in.parquet", tmp_path / "a.h5")
    assert_episodes(ours)
    assert ours[0].observations.dtype == np.float32
    frame(wide).to_csv(tmp_path / "in.csv", sep=";" if wide else ",", decimal="," if wide else ".")
    from_text = rlrec.import_dataset(tmp_path / "in.csv", tmp_path / "b.h5")
    for name in ("observations", "actions", "rewards", "terminateds", "truncateds"):
        np.testing.assert_allclose(from_text.column(name), ours.column(name), atol=1e-6)


def test_a_folder_of_parquet_files_and_a_saved_dataset(tmp_path):
    (tmp_path / "parts").mkdir()
    for row in range(11):
        frame(False)[row : row + 1].to_parquet(tmp_path / f"parts/part-{row}.parquet")
    assert_episodes(rlrec.import_dataset(tmp_path / "parts", tmp_path / "a.h5"))
    datasets.Dataset.from_pandas(frame(False)).save_to_disk(tmp_path / "saved")
    assert_episodes(rlrec.import_dataset(tmp_path / "saved", tmp_path / "b.h5"))


def test_partitions_dates_and_bytes_in_parquet(tmp_path):
    table = pd.DataFrame({"episode": [2, 2, 10], "obs": [0.5, 1.5, 2.5], "action": 0, "reward": 1})
    table["at"] = pd.date_range("2020", periods=3, freq="ns")
    table = table.assign(took=pd.Timedelta(seconds=1), image=[{"bytes": b"\xff", "path": ""}] * 3)
    table.to_parquet(tmp_path / "parts", partition_cols=["episode"])
    dataset = rlrec.import_dataset(tmp_path / "parts", tmp_path / "d.h5", unknown_ends="truncated")
    assert [episode.observations.tolist() for episode in dataset] == [[0.5, 1.5], [2.5]]
    assert dataset[1].extras["at"].tolist() == ["2020-01-01 00:00:00.000000002"]


def test_a_null_in_parquet_is_named(tmp_path):
    table = frame(False)
    table.at[4, "actions"] = None
    table.to_parquet(tmp_path / "in.parquet")
    with pytest.raises(rlrec.RlrecError, match="actions of row 4 is null"):
        rlrec.import_dataset(tmp_path / "in.parquet", tmp_path / "a.h5")


@pytest.mark.parametrize("space", [NESTED, spaces.Dict({"a/b": spaces.Text(4)})])
def test_rlrecs_own_parquet(tmp_path, space):
    own = record(tmp_path / "own.h5", space, steps=40)
    rlrec.export(own, tmp_path / "own.parquet", format="parquet")
    back = rlrec.import_dataset(tmp_path / "own.parquet", tmp_path / "back.h5")
    assert back.digest == own.digest and back.manifest["sources"] == own.manifest["sources"]
    for path, entry in own.manifest["columns"].items():
        if "reset_infos" not in path:
            assert back.manifest["columns"][path]["checksum"] == entry["checksum"], path


def test_hdf5_with_a_plugins_filter(tmp_path):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        for name, values in flat().items():
            file.create_dataset(name, data=np.concatenate([values] * 50), **hdf5plugin.LZ4())
    assert "200 episodes" in run("import", tmp_path / "in.h5", "-o", tmp_path / "out.h5").stdout
