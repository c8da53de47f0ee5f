"""What a minibatch holds, against a plain loop over the episodes, in every way of serving."""

import numpy as np
import pytest

import rlrec
from rlrec.datasets.sampling import returns_to_go
from rlrec.stores import store
from tests.support.envs import Chatty
from tests.support.samples import Plain, first, place_of, samples_in

# So little memory that no column is held, and a round has one batch.
WAYS = {
    "memory": {"serve": "memory"},
    "mmap": {"serve": "mmap"},
    "stream": {"serve": "stream", "memory": 1 << 20},
    "trickle": {"serve": "stream", "memory": 100},
}


@pytest.fixture(params=WAYS)
def served(request, tmp_path):
    return WAYS[request.param] | {"cache": tmp_path / "cache"}


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    """Episodes of both stores, in small chunks, out of order, and one of them twice."""
    folder = tmp_path_factory.mktemp("sampling")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(store, "MAX_CHUNK_ROWS", 4)
        parts = [
            rlrec.collect(Chatty, folder / name, episodes=4, seed=seed)
            for seed, name in enumerate(["a.h5", "b.zarr"])
        ]
    return rlrec.open(parts)[[5, 0, 1, 7, 3, 0, 4]]


def assert_cut_as_a_loop_does(sampler, dataset, cut, stack=None, unused=0):
    """Checks that an epoch has each sample once, the last `unused` steps of an episode aside."""
    episodes, samples = [Plain(each, stack) for each in dataset], list(samples_in(sampler))
    starts = [(i, t) for i, length in enumerate(dataset.lengths) for t in range(length - unused)]
    assert sorted(map(place_of, samples)) == starts
    for sample in samples:
        index, step = place_of(sample)
        np.testing.assert_equal(sample, cut(episodes[index], step))


@pytest.mark.parametrize(("n_step", "stack"), [(1, None), (3, 3), (50, None)])
def test_transitions(n_step, stack, served, dataset):
    options = {"n_step": n_step, "discount": 0.5, "next_actions": True, "stack": stack}
    sampler = dataset.transitions(16, epochs=1, infos="t", **options, **served)
    assert sampler.served_from == served["serve"]
    assert_cut_as_a_loop_does(sampler, dataset, lambda e, t: e.transition(t, n_step, 0.5), stack)
    assert served["cache"].exists() == (served["serve"] == "mmap")


@pytest.mark.parametrize(
    ("pad", "final", "stack"),
    [(False, False, None), (True, False, None), (False, True, None), (True, True, 2)],
)
def test_windows(pad, final, stack, served, dataset, monkeypatch):
    monkeypatch.setattr(returns_to_go, "MAX_BLOCK_ROWS", 3)
    options = {"discount": 0.9, "pad": pad, "final_observation": final, "stack": stack}
    sampler = dataset.windows(16, 4, epochs=1, infos="t", **options, **served)
    assert_cut_as_a_loop_does(
        sampler, dataset, lambda e, t: e.window(t, 4, 0.9, final), stack, 0 if pad else 3
    )


@pytest.mark.parametrize(("horizon", "history", "stack"), [(4, 1, None), (20, 3, None), (1, 2, 2)])
def test_chunks(horizon, history, stack, served, dataset):
    sampler = dataset.chunks(16, horizon, history, epochs=1, infos="t", stack=stack, **served)
    assert_cut_as_a_loop_does(sampler, dataset, lambda e, t: e.chunk(t, horizon, history), stack)


def test_a_stack_is_that_of_the_filter(dataset, tmp_path):
    stacked = rlrec.select(dataset, tmp_path / "stacked.h5", filters="stack:3")
    goals = {"future": 0.5, "random": 0.5}
    expected = first(stacked.transitions(99, goals=goals), 1)
    np.testing.assert_equal(first(dataset.transitions(99, goals=goals, stack=3), 1), expected)


@pytest.fixture(scope="module")
def without_final_observations(tmp_path_factory):
    """An episode of three steps that was truncated, and one that terminated."""
    folder = tmp_path_factory.mktemp("imported")
    np.savez(
        folder / "d4rl.npz", observations=np.arange(6.0)[:, None], actions=np.zeros((6, 1)),
        rewards=np.ones(6), terminals=[0, 0, 0, 0, 0, 1], timeouts=[0, 0, 1, 0, 0, 0],
    )  # fmt: skip
    return rlrec.import_dataset(folder / "d4rl.npz", folder / "a.h5")


def test_a_truncated_step_with_no_next_observation_is_never_sampled(without_final_observations):
    (batch,) = first(without_final_observations.transitions(200, n_step=2, discount=1), 1)
    found = zip(batch["observations"][:, 0], batch["rewards"], batch["next_observations"][:, 0])
    assert set(found) == {(0, 2, 2), (1, 1, 2), (3, 2, 5), (4, 2, 0), (5, 1, 0)}


def test_a_missing_final_observation_is_masked_and_is_no_goal(without_final_observations):
    (batch,) = without_final_observations.windows(9, 2, final_observation=True, epochs=1)
    found = zip(batch["observations"][..., 0].tolist(), batch["observation_mask"].sum(axis=1))
    assert sorted(found) == [([0, 1, 2], 3), ([3, 4, 5], 3), ([4, 5, 0], 2)]
    (batch,) = first(without_final_observations.transitions(200, goals={"future": 1}), 1)
    pairs = set(zip(batch["observations"][:, 0], batch["goals"][:, 0]))
    assert pairs == {(0, 1), (0, 2), (1, 2), (3, 4), (3, 5), (4, 5), (5, 5)}


def talkative(observation, step):
    extras = {"plan": {"next": [step, 2 * step]}} | ({"rare": step} if step % 3 == 1 else {})
    return rlrec.Decision(0, -float(step), None if step == 2 else observation["walk"][1], extras)


@pytest.mark.parametrize("kind", ["transitions", "windows"])
def test_outputs_and_infos_belong_to_their_step(kind, served, tmp_path):
    dataset = rlrec.collect(Chatty, tmp_path / "a.h5", episodes=20, policy=talkative)
    options = {"log_probs": True, "values": True, "extras": ["plan/next", "rare"]}
    options |= {"length": 4, "pad": True} if kind == "windows" else {}
    (batch,) = first(getattr(dataset, kind)(99, infos=["odd", "name"], **options, **served), 1)
    steps, draws = np.moveaxis(batch["observations"]["walk"], -1, 0)
    real = batch.get("mask", np.ones(99, bool))
    np.testing.assert_equal(batch["log_probs"], -steps)
    np.testing.assert_equal(batch["has_values"], (steps != 2) & real)
    np.testing.assert_equal(batch["values"], np.float32(draws * (steps != 2)))
    np.testing.assert_equal(batch["extras"]["plan/next"], steps[..., None] * [1, 2])
    np.testing.assert_equal(batch["has_extras"], {"rare": steps % 3 == 1})
    np.testing.assert_equal(batch["has_infos"], {"odd": steps % 2 == 1})
    assert batch["infos"]["name"][real].tolist() == [f"step {t:.0f}" for t in steps[real]]
    assert "has_log_probs" not in batch


def test_a_chunks_outputs_go_with_its_actions(tmp_path):
    dataset = rlrec.collect(Chatty, tmp_path / "a.h5", episodes=5, policy=talkative, task="walk")
    (batch,) = first(dataset.chunks(50, 3, log_probs=True), 1)
    steps = batch["timesteps"][:, None] + batch["action_mask"].cumsum(axis=1) - 1
    np.testing.assert_equal(batch["log_probs"], -steps)
    assert set(batch["task"]) == {"walk"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"values": True}, "has no values"),
        ({"extras": "a"}, "no extra 'a'"),
        ({"infos": "nam"}, "no info 'nam'. Did you mean name"),
        ({"length": 12}, "longest has 8 steps"),
        ({"stack": 0}, "stack takes a whole number"),
        ({"final_observation": "no"}, "takes true or false"),
    ],
)
def test_what_cannot_be_sampled(options, message, dataset):
    with pytest.raises(rlrec.RlrecError, match=message):
        dataset.windows(4, **{"length": 2} | options)
