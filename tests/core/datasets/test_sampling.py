"""Minibatches against rows looked up in the episodes themselves."""

import itertools
import pickle

import numpy as np
import pytest

import rlrec
from tests.support.envs import Chatty, walk


def first(batches, count):
    return list(itertools.islice(batches, count))


def finder(dataset):
    """From an observation's random number to its episode and step."""
    return {
        draw: (episode, t)
        for episode in dataset
        for t, draw in enumerate(episode.observations["walk"][:, 1])
    }


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return rlrec.collect(Chatty, tmp_path_factory.mktemp("sampling") / "a.h5", steps=300)


@pytest.mark.parametrize("serve", ["memory", "mmap", "stream"])
@pytest.mark.parametrize("n_step", [1, 3])
def test_transitions(serve, n_step, dataset, tmp_path):
    options = {
        "n_step": n_step,
        "discount": 0.5,
        "next_actions": True,
        "infos": ["t", "odd", "name"],
    }
    part, where = dataset[::2], finder(dataset[::2])
    for batch in first(part.transitions(50, serve=serve, cache=tmp_path, **options), 4):
        for row, draw in enumerate(batch["observations"]["walk"][:, 1]):
            episode, t = where[draw]
            last = min(t + n_step, len(episode)) - 1
            goes_on = last + 1 < len(episode)
            assert batch["actions"][row] == episode.actions[t]
            assert batch["rewards"][row] == pytest.approx(
                sum(0.5**k * reward for k, reward in enumerate(episode.rewards[t : last + 1]))
            )
            for key in ("walk", "image"):
                expected = episode.next_observations[key][last]
                np.testing.assert_array_equal(batch["next_observations"][key][row], expected)
            assert batch["terminateds"][row] == episode.terminateds[last]
            assert batch["truncateds"][row] == episode.truncateds[last]
            assert batch["has_next_action"][row] == goes_on
            assert batch["next_actions"][row] == (episode.actions[last + 1] if goes_on else 0)
            assert (batch["infos"]["t"][row], batch["next_infos"]["t"][row]) == (t, last + 1)
            assert batch["infos"]["name"][row] == f"step {t}"
            assert batch["has_infos"]["odd"][row] == t % 2
            assert n_step == 1 or batch["discounts"][row] == 0.5 ** (last + 1 - t)
    assert bool(list(tmp_path.iterdir())) == (serve == "mmap")


@pytest.mark.parametrize("serve", ["memory", "stream"])
def test_every_transition_is_equally_likely(serve, dataset, monkeypatch):
    monkeypatch.setattr(rlrec.datasets.view, "MAX_BLOCK_ROWS", 20)
    batches = first(dataset.transitions(64, serve=serve, memory=200_000), 300)
    draws = np.concatenate([batch["observations"]["walk"][:, 1] for batch in batches])
    counts = np.unique(draws, return_counts=True)[1]
    assert len(counts) == 300 and 30 < counts.min() < counts.max() < 100


def test_the_seed_alone_decides_the_batches(dataset, tmp_path):
    batches = dataset.transitions(8, seed=1)
    expected = first(batches, 3)
    mapped = dataset.transitions(8, seed=1, memory=1000, cache=tmp_path)
    assert (batches.served_from, mapped.served_from) == ("memory", "mmap")
    for same in (dataset.transitions(8, seed=1), mapped, pickle.loads(pickle.dumps(mapped))):
        np.testing.assert_equal(first(same, 3), expected)
    assert (first(dataset.transitions(8), 1)[0]["rewards"] != expected[0]["rewards"]).any()


def test_a_cache_never_serves_another_dataset(tmp_path):
    for reward in (1, 2):
        env = walk(5, reward=lambda self, reward=reward: reward)
        dataset = rlrec.collect(env, tmp_path / "a.h5", episodes=2, overwrite=True)
        (batch,) = first(dataset.transitions(4, serve="mmap", cache=tmp_path / "cache"), 1)
        assert batch["rewards"].tolist() == [reward] * 4


def test_a_truncated_step_with_no_next_observation_is_never_sampled(tmp_path):
    np.savez(
        tmp_path / "d4rl.npz", observations=np.arange(6.0)[:, None], actions=np.zeros((6, 1)),
        rewards=np.ones(6), terminals=[0, 0, 0, 0, 0, 1], timeouts=[0, 0, 1, 0, 0, 0],
    )  # fmt: skip
    dataset = rlrec.import_dataset(tmp_path / "d4rl.npz", tmp_path / "a.h5")
    (batch,) = first(dataset.transitions(200, n_step=2, discount=1), 1)
    found = zip(batch["observations"][:, 0], batch["rewards"], batch["next_observations"][:, 0])
    assert set(found) == {(0, 2, 2), (1, 1, 2), (3, 2, 5), (4, 2, 0), (5, 1, 0)}


@pytest.mark.parametrize("pad", [False, True])
def test_windows_stay_inside_an_episode(pad, dataset):
    where, (batch,) = finder(dataset), first(dataset.windows(200, 4, discount=0.9, pad=pad), 1)
    assert batch["mask"].all() != pad and batch["observations"]["image"].shape == (
        200,
        4,
        24,
        24,
        3,
    )
    for row, draw in enumerate(batch["observations"]["walk"][:, 0, 1]):
        episode, start = where[draw]
        steps = range(start, min(start + 4, len(episode)))
        zeros = [0] * (4 - len(steps))
        to_go = [sum(0.9**k * r for k, r in enumerate(episode.rewards[t:])) for t in steps]
        assert batch["mask"][row].sum() == len(steps)
        assert batch["timesteps"][row].tolist() == [*steps, *zeros]
        assert batch["actions"][row].tolist() == [*episode.actions[steps], *zeros]
        assert batch["returns_to_go"][row] == pytest.approx(to_go + zeros)


def test_what_cannot_be_sampled(dataset):
    with pytest.raises(rlrec.RlrecError, match="longest has 11 steps"):
        dataset.windows(1, 12)
    with pytest.raises(rlrec.UsageError, match="no info 'nam'. Did you mean name"):
        dataset.transitions(1, infos="nam")


def test_the_rebuilt_environment_gives_what_was_stored(tmp_path):
    dataset = rlrec.collect(
        "Pendulum-v1", tmp_path / "a.h5", episodes=1, max_episode_steps=9, env_args={"g": 2.0},
        reset_options={"x_init": 0.1}, filters=["stack:2", "scale-actions"],
    )  # fmt: skip
    env, episode = dataset.make_env(), dataset[0]
    assert (env.observation_space, env.action_space) == (
        dataset.observation_space,
        dataset.action_space,
    )
    np.testing.assert_array_equal(env.reset(seed=episode.seed)[0], episode.observations[0])
    results = [env.step(action) for action in episode.actions]
    np.testing.assert_allclose([each[0] for each in results], episode.next_observations, atol=1e-5)
    assert results[-1][3]


def test_an_environment_that_is_code_needs_trust(dataset):
    with pytest.raises(rlrec.RlrecError, match="tests.support.envs:Chatty.*trust_code"):
        dataset.make_env()
    assert isinstance(dataset.make_env(trust_code=True), Chatty)


def talkative(observation, step):
    extras = {"plan": {"next": [step, 2 * step]}} | ({"rare": step} if step % 3 == 1 else {})
    return rlrec.Decision(0, -float(step), None if step == 2 else observation["walk"][1], extras)


@pytest.mark.parametrize("serve", ["memory", "mmap", "stream"])
@pytest.mark.parametrize("kind", ["transitions", "windows"])
def test_outputs_and_infos_belong_to_their_step(kind, serve, tmp_path):
    dataset = rlrec.collect(Chatty, tmp_path / "a.h5", episodes=20, policy=talkative)
    options = {"log_probs": True, "values": True, "extras": ["plan/next", "rare"], "infos": "t"}
    options |= {"length": 4, "pad": True} if kind == "windows" else {}
    (batch,) = first(getattr(dataset, kind)(99, serve=serve, cache=tmp_path, **options), 1)
    steps, draws = np.moveaxis(batch["observations"]["walk"], -1, 0)
    real = batch.get("mask", True)
    np.testing.assert_equal(batch["log_probs"], -steps)
    np.testing.assert_equal(batch["has_values"], (steps != 2) & real)
    np.testing.assert_equal(batch["values"], np.float32(draws * (steps != 2)))
    np.testing.assert_equal(batch["extras"]["plan/next"], steps[..., None] * [1, 2])
    np.testing.assert_equal(batch["has_extras"], {"rare": steps % 3 == 1})
    np.testing.assert_equal(batch["infos"]["t"], steps)
    np.testing.assert_equal(batch["next_infos"]["t"], (steps + 1) * real)
    assert "has_log_probs" not in batch


@pytest.mark.parametrize(
    ("options", "message"),
    [({"values": True}, "has no values"), ({"extras": "a"}, "no extra 'a'"),
     ({"infos": "nam"}, "Did you mean name")],
)  # fmt: skip
def test_a_column_that_is_not_there_is_named(options, message, dataset):
    with pytest.raises(rlrec.UsageError, match=message):
        dataset.windows(4, 2, **options)
