"""ALE's and EnvPool's batched simulators keep the promises of every loop, and give what they do."""

import envpool
import gymnasium
import jax
import numpy as np
import pytest
import torch

import rlrec
from tests.core.recording.test_every_loop import *  # noqa: F403
from tests.core.recording.test_every_loop import HERE, SCRIPT, Loop
from tests.support.shell import run, run_json

STICKY = {"repeat_action_probability": [0.25, 0.5]}
GAMES = {"num_envs": 2, "env_args": {"stack_num": 1, "repeat_action_probability": 0.25}}
LOOPS = {
    "ALE": ({"env": "ALE/Breakout-v5", "vector": True, **GAMES}, STICKY, 10),
    "EnvPool's Hopper": ({"env": "envpool/Hopper-v4", "num_envs": 5}, {"frame_skip": [4, 5]}, 90),
    "EnvPool's Lander": ({"env": "envpool/LunarLander-v3", "num_envs": 5}, {"epsilon": [0, 1]}, 30),
    "processes": (
        {"env": f"{HERE}:together", "env_args": {"processes": True}, "vector": True,
         "num_envs": 2, "policy": SCRIPT},
        {"push": [0.3, 0.5]},
        30,
    ),
}  # fmt: skip


@pytest.fixture(scope="module", params=LOOPS)
def loop(request, tmp_path_factory):
    recipe, sweep, episodes = LOOPS[request.param]
    return Loop(recipe, sweep, tmp_path_factory.mktemp("loop"), episodes)


def assert_follows(episode, observations, env, lane, lanes):
    """A plain loop, in which all lanes take the episode's actions."""
    for step in episode:
        np.testing.assert_array_equal(observations[lane], step.observation)
        observations, rewards, *ends, _ = env.step(np.array([step.action] * lanes))
        assert [rewards[lane], *(each[lane] for each in ends)] == [
            step.reward, step.terminated, step.truncated,
        ]  # fmt: skip
    np.testing.assert_array_equal(observations[lane], episode.final_observation)


@pytest.mark.parametrize(("task", "rounds"), [("Hopper-v4", 32), ("Taxi-v3", 1)])
def test_a_seed_finds_an_episode_in_a_plain_pool(tmp_path, task, rounds):
    run(
        "collect",
        f"envpool/{task}",
        "--num-envs",
        3,
        "--episodes",
        3 * rounds + 4,
        "-o",
        tmp_path / "a.h5",
    )
    for episode in rlrec.open(tmp_path / "a.h5"):
        resets, lane = divmod(episode.seed % (3 * rounds), 3)
        pool = envpool.make_gymnasium(task, num_envs=3, seed=episode.seed - 3 * resets - lane)
        for _ in range(resets + 1):
            observations, _ = pool.reset()
        assert_follows(episode, observations, pool, lane, 3)


def test_a_seed_finds_an_episode_in_ales_own_simulator(tmp_path):
    dataset = rlrec.collect(
        "ALE/Breakout-v5", tmp_path / "a.h5", episodes=5, vector=True, num_envs=2
    )
    env = gymnasium.make_vec("ALE/Breakout-v5", 2, reward_clipping=False, use_fire_reset=False)
    for episode in dataset:
        lane = episode.seed % 2
        assert_follows(episode, env.reset(seed=episode.seed - lane)[0], env, lane, 2)


def test_envpools_ids_take_policies_and_limits(tmp_path):
    options = {"episodes": 3, "policy": "heuristic", "overwrite": True}
    for limit, length in ((None, 500), (700, 700), (30, 30)):
        dataset = rlrec.collect(
            "envpool/CartPole-v1", tmp_path / "a.h5", max_episode_steps=limit, **options
        )
        assert dataset.lengths.tolist() == [length] * 3
    assert rlrec.load_policy("heuristic", "envpool/CartPole-v1")(np.ones(4, np.float32)) == 1
    assert "envpool/Hopper-v4" in [each["id"] for each in run_json("envs", "envpool/hop")["envs"]]
    failed = run("collect", "envpool/Hoper-v4", "--episodes", 1, "-o", tmp_path / "b.h5", status=1)
    assert "Did you mean envpool/Hopper-v4" in failed.stderr


def unseeded(num_envs):
    return envpool.make_gymnasium("CartPole-v1", num_envs=num_envs)


@pytest.mark.parametrize("pool", [unseeded, lambda num_envs, seed: unseeded(num_envs)])
def test_a_pool_that_gets_no_seed_is_not_split(pool, tmp_path):

    with pytest.warns(rlrec.RlrecWarning, match="cannot be repeated"):
        dataset = rlrec.collect(pool, tmp_path / "a.h5", vector=True, episodes=40, num_envs=4)
        with pytest.raises(rlrec.RlrecError, match="would start the same episodes"):
            rlrec.collect(pool, tmp_path / "b.h5", vector=True, episodes=40, workers=2)
    assert len({episode.observations[0].tobytes() for episode in dataset}) == 40


@pytest.mark.parametrize("vector", [False, True])
def test_a_script_in_jax_is_compiled_once(tmp_path, vector):
    shapes = []

    @jax.jit
    def choose(observations):
        shapes.append(observations.shape)  # only while it is traced
        return observations[:, 3] > 0.5

    options = {"policy": rlrec.batched(lambda seen: choose(seen)), "num_envs": 64, "vector": vector}
    assert len(rlrec.collect("CartPole-v1", tmp_path / "a.h5", episodes=300, **options)) == 300
    assert shapes == [(64, 4)]


@pytest.mark.parametrize("vector", [False, True])
def test_a_script_that_samples_in_pytorch_has_one_digest(tmp_path, vector):
    @rlrec.batched
    class Network:
        def __init__(self):
            self.layers = torch.nn.Sequential(torch.nn.Linear(4, 99), torch.nn.Linear(99, 2))

        @torch.no_grad()
        def act(self, observations):
            choice = torch.distributions.Categorical(logits=self.layers(torch.tensor(observations)))
            return rlrec.Decision(actions := choice.sample(), choice.log_prob(actions))

    options = {"env": "CartPole-v1", "policy": Network, "num_envs": 8, "vector": vector}
    whole = rlrec.collect(output=tmp_path / "a.h5", episodes=300, **options)
    rlrec.collect(output=tmp_path / "b.h5", episodes=37, **options)
    split = rlrec.collect(output=tmp_path / "b.h5", episodes=300, workers=2, resume=True, **options)
    assert split.digest == whole.digest
    np.testing.assert_array_equal(split.column("log_probs"), whole.column("log_probs"))
