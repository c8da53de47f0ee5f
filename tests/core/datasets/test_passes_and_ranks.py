"""A trainer gets new batches on each pass, and the whole mixture on each rank."""

import numpy as np
import pytest

import rlrec


def first_observations(batches):
    return next(iter(batches))["observations"].tolist()


def test_each_pass_gives_new_batches_and_the_seed_fixes_them_all(tmp_path):
    dataset = rlrec.collect("CartPole-v1", tmp_path / "a.h5", episodes=20)
    one, other = dataset.transitions(8, seed=3), dataset.transitions(8, seed=3)
    passes = [first_observations(one) for _ in range(3)]
    assert passes[0] != passes[1] != passes[2] != passes[0]
    assert passes == [first_observations(other) for _ in range(3)]


@pytest.mark.parametrize(("experts", "world_size"), [(12, 2), (12, 4), (1, 4)])
def test_each_rank_draws_from_the_whole_mixture(experts, world_size, tmp_path):
    random = rlrec.collect("CartPole-v1", tmp_path / "a.h5", episodes=60, task="random")
    expert = rlrec.collect(
        "CartPole-v1", tmp_path / "b.h5", episodes=experts, policy="heuristic", task="expert",
        max_episode_steps=100,
    )  # fmt: skip
    joined = rlrec.open([random, expert])
    for rank in range(world_size):
        batch = next(iter(joined.transitions(20_000, rank=rank, world_size=world_size)))
        share = np.mean(batch["task"] == "expert")
        assert share == pytest.approx(expert.steps / joined.steps, abs=0.06)
