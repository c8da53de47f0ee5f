"""d3rlpy pins an old Gymnasium, so these tests have an environment of their own."""

import subprocess
import sys
from pathlib import Path

import d3rlpy
import h5py
import numpy as np
import pytest
from gymnasium import spaces

import rlrec
from tests.core.formats.support import (
    IMAGE,
    VECTOR,
    assert_same,
    flat,
    quietly,
    record,
    steps_of,
    without_finals,
)

CONTINUOUS = spaces.Box(-1, 1, (2,))


def load(path):
    with open(path, "rb") as file:
        return d3rlpy.dataset.ReplayBuffer.load(file, d3rlpy.dataset.InfiniteBuffer())


def transitions(buffer):
    pick = buffer.transition_picker
    return [pick(each, t) for each in buffer.episodes for t in range(each.transition_count)]


def assert_same_steps(found, steps, arrange=np.asarray):
    for transition, step in zip(found, steps, strict=True):
        following = arrange(step.next_observation) * (not step.terminated)
        assert_same(transition.observation, arrange(step.observation))
        assert_same(transition.next_observation, following)
        assert_same(transition.action, np.reshape(step.action, -1))
        assert (transition.reward.tolist(), transition.terminal) == ([step.reward], step.terminated)


def assert_trains(config, buffer):
    algorithm = config.create()
    algorithm.build_with_dataset(buffer)
    for _ in range(3):
        losses = algorithm.update(buffer.sample_transition_batch(8))
        assert losses and np.isfinite(list(losses.values())).all()


@pytest.mark.parametrize(
    "observations, actions, config",
    [
        (VECTOR, spaces.Discrete(3), d3rlpy.algos.DiscreteCQLConfig()),
        (spaces.Box(-1, 1, (3,), np.float64), CONTINUOUS, d3rlpy.algos.IQLConfig()),
        (IMAGE, spaces.Discrete(3), d3rlpy.algos.DQNConfig()),
    ],
)
def test_every_transition_loads_and_trains(tmp_path, observations, actions, config):
    dataset = record(tmp_path / "in.h5", observations, actions)
    rlrec.export(dataset, tmp_path / "out.h5", format="d3rlpy")
    buffer = load(tmp_path / "out.h5")
    assert [each.transition_count for each in buffer.episodes] == dataset.lengths.tolist()
    arrange = (lambda image: image.transpose(2, 0, 1)) if observations is IMAGE else np.asarray
    assert_same_steps(transitions(buffer), [step for _, _, step in steps_of(dataset)], arrange)
    assert_trains(config, buffer)


def test_unknown_next_observations_are_never_sampled(tmp_path):
    quietly(
        rlrec.export,
        without_finals(tmp_path),
        tmp_path / "out.h5",
        format="d3rlpy",
        allow_missing_finals=True,
    )
    found = transitions(load(tmp_path / "out.h5"))
    pairs = [(each.observation[0], each.next_observation[0], each.terminal) for each in found]
    assert pairs == [(1, 2, 0), (2, 3, 0), (4, 5, 0), (5, 0, 1), (7, 8, 0)]


@pytest.mark.parametrize(
    "actions, action, advice",
    [
        (CONTINUOUS, np.ones(2, np.float32), "ActionSpace.CONTINUOUS"),
        (spaces.Discrete(5), 1, "action_size=5"),
    ],
)
def test_a_warning_comes_when_d3rlpy_guesses_wrong(tmp_path, actions, action, advice):
    dataset = record(tmp_path / "in.h5", actions=actions, episodes=3, policy=lambda _: action)
    with pytest.warns(rlrec.RlrecWarning, match=advice):
        rlrec.export(dataset, tmp_path / "out.h5", format="d3rlpy")
    guessed = load(tmp_path / "out.h5").dataset_info
    assert (guessed.action_space, guessed.action_size) == (d3rlpy.ActionSpace.DISCRETE, 2)


def test_an_mdp_dataset_from_the_d4rl_export(tmp_path):
    dataset = record(tmp_path / "in.h5", actions=CONTINUOUS)
    rlrec.export(dataset, tmp_path / "out.hdf5", format="d4rl")
    with h5py.File(tmp_path / "out.hdf5") as file:
        names = ("observations", "actions", "rewards", "terminals", "timeouts")
        buffer = d3rlpy.dataset.MDPDataset(**{name: file[name][:] for name in names})
    # It takes no next observations, so it makes no transition of a timeout.
    kept = [len(each) for each in dataset if len(each) > 1 or each.terminateds[-1]]
    assert [each.size() for each in buffer.episodes] == kept
    steps = [step for _, _, step in steps_of(dataset) if step.terminated or not step.truncated]
    assert_same_steps(transitions(buffer), steps)
    assert_trains(d3rlpy.algos.TD3PlusBCConfig(), buffer)


def test_the_clone_reaches_the_expert(tmp_path):
    script = Path(__file__).parents[2] / "examples/behaviour_cloning.py"
    subprocess.run([sys.executable, script, tmp_path], check=True, cwd=tmp_path)
    expert, clone = (rlrec.open(tmp_path / name) for name in ("expert.h5", "clone.h5"))
    assert clone.returns.mean() >= 0.9 * expert.returns.mean() > 400
    assert not set(clone.seeds) & set(expert.seeds)


@pytest.mark.parametrize("as_tuple", [False, True])
def test_import_of_d3rlpys_dump(tmp_path, as_tuple):
    steps = flat()
    observations = steps["observations"]
    written = d3rlpy.dataset.MDPDataset(
        [observations, observations[:, :1]] if as_tuple else observations,
        *(steps[name] for name in ("actions", "rewards", "terminals", "timeouts")),
    )
    with open(tmp_path / "dump.h5", "w+b") as file:
        written.dump(file)
        theirs = d3rlpy.dataset.ReplayBuffer.load(file, d3rlpy.dataset.InfiniteBuffer())
    ours = rlrec.import_dataset(tmp_path / "dump.h5", tmp_path / "out.h5")
    for our, their in zip(ours, theirs.episodes, strict=True):
        seen = dict(zip("01", their.observations)) if as_tuple else their.observations
        assert_same((our.observations, our.actions), (seen, their.actions))
        assert_same(our.rewards, their.rewards[:, 0])
        assert (our.terminateds[-1], our.truncateds[-1]) == (their.terminated, not their.terminated)


@pytest.mark.parametrize("seed", range(4))
def test_its_own_dump_comes_back_as_it_was(tmp_path, seed):
    rng, episodes = np.random.default_rng(seed), []
    for rows in rng.integers(2, 9, 5):
        seen = [rng.random((rows, 3), np.float32), rng.random((rows, 2), np.float32)]
        actions = rng.integers(3, size=(rows, 1)) if seed % 2 else rng.normal(size=(rows, 2))
        rewards, terminated = rng.random((rows, 1), np.float32), rng.random() < 0.5
        seen = seen if seed > 1 else seen[0]
        episodes.append(d3rlpy.dataset.Episode(seen, actions, rewards, terminated))
    with open(tmp_path / "in.h5", "w+b") as file:
        d3rlpy.dataset.dump(episodes, file)
    dataset = rlrec.import_dataset(tmp_path / "in.h5", tmp_path / "d.h5")
    rlrec.export(dataset, tmp_path / "out.h5", format="d3rlpy")
    with open(tmp_path / "out.h5", "rb") as file:
        loaded = d3rlpy.dataset.load(d3rlpy.dataset.Episode, file)
    for found, wanted in zip(loaded, episodes, strict=True):
        np.testing.assert_equal(found.serialize(), wanted.serialize())
        assert found.rewards.dtype == np.float32
