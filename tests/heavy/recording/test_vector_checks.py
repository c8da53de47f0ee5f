"""Infos that are JAX arrays or tensors, and the settings of EnvPool that cannot hold."""

import envpool
import jax.numpy as jnp
import pytest
import torch

import rlrec
from tests.core.recording.test_vector_checks import collect


@pytest.mark.parametrize("convert", [jnp.asarray, torch.as_tensor])
def test_each_lane_stores_its_own_part_of_an_info(tmp_path, convert):
    def change(*result):
        return *result[:4], {key: convert(each) for key, each in result[4].items()}

    for episode in collect(tmp_path / "a.h5", change=change):
        assert episode.infos["count"].tolist() == list(range(1, len(episode) + 1))


def test_envpools_time_limit_holds_or_is_refused(tmp_path):
    def plain(num_envs, **arguments):
        return envpool.make_gymnasium("Pendulum-v1", num_envs=num_envs, **arguments)

    def limited(num_envs, max_episode_steps=200):
        return plain(num_envs, max_episode_steps=max_episode_steps)

    options = {"vector": True, "num_envs": 4, "episodes": 2, "max_episode_steps": 500}
    assert rlrec.collect(limited, tmp_path / "a.h5", **options).lengths.tolist() == [500, 500]
    with pytest.raises(rlrec.UsageError, match="after 200 steps"):
        rlrec.collect(plain, tmp_path / "b.h5", **options)
    with pytest.raises(rlrec.UsageError, match="batch_size"):
        rlrec.collect(
            lambda num_envs: plain(num_envs, batch_size=2),
            tmp_path / "b.h5",
            vector=True,
            episodes=2,
        )
