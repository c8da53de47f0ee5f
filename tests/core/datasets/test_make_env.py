"""`make_env` gives the environment as the dataset shows it."""

import numpy as np
import pytest

import rlrec
from tests.support.envs import Chatty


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


def test_an_environment_that_is_code_needs_trust(tmp_path):
    dataset = rlrec.collect(Chatty, tmp_path / "a.h5", episodes=1)
    with pytest.raises(rlrec.RlrecError, match="tests.support.envs:Chatty.*trust_code"):
        dataset.make_env()
    assert isinstance(dataset.make_env(trust_code=True), Chatty)
