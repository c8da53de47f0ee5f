"""Scripts that act from -1 to 1."""

import math

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import rlrec
from rlrec.policies.policy import Task
from tests.core.policies.helpers import CHOICE, TORQUES, VECTOR, policy_for, started
from tests.support.shell import run


def plain(observation):
    return rlrec.Decision([math.tanh(observation[2])], log_prob=-0.5)


@rlrec.batched
def at_once(observations):
    return rlrec.Decision(np.tanh(observations[:, 2:]), log_prob=[-0.5] * len(observations))


@pytest.mark.parametrize("script", [plain, at_once])
def test_the_environment_gets_and_the_dataset_holds_the_scaled_action(script, tmp_path):
    options = {"policy": script, "squashed": True, "episodes": 3, "max_episode_steps": 9}
    env = gymnasium.make("Pendulum-v1")
    for episode in rlrec.collect("Pendulum-v1", tmp_path / "a.h5", **options):
        observation, _ = env.reset(seed=episode.seed)
        for action, reward in zip(episode.actions, episode.rewards):
            assert action.dtype == np.float32
            assert action == pytest.approx([2 * math.tanh(observation[2])], abs=1e-6)
            observation, expected, *_ = env.step(action)
            assert reward == expected
        np.testing.assert_allclose(episode.log_probs, -0.5 - math.log(2), 1e-6)
    decision = rlrec.load_policy(script, env, squashed=True).decide(observation)
    assert decision.action == pytest.approx([2 * math.tanh(observation[2])], abs=1e-6)


def test_a_uniform_script_has_the_density_of_the_random_policy():
    def uniform(observation, action_space):
        return rlrec.Decision(action_space.sample(), log_prob=math.log(1 / 2**2))

    policy = policy_for(uniform, Task("E", VECTOR, spaces.Box(-3, 7, (2,))), squashed=True)
    actions, outputs = zip(*policy.act([started(policy, None, n) for n in range(200)]))
    assert -3 <= np.min(actions) < -2.5 and 6.5 < np.max(actions) <= 7
    assert outputs[0]["log_probs"] == pytest.approx(math.log(1 / 10**2))


def test_only_the_continuous_parts_of_an_action_are_scaled():
    task = Task("E", VECTOR, spaces.Dict(arm=TORQUES, tool=CHOICE))
    policy = policy_for(lambda _: {"arm": [-0.5, 0.5], "tool": 2}, task, squashed=True)
    ((action, _),) = policy.act([started(policy, None)])
    assert (action["arm"].tolist(), action["tool"]) == ([-1, 0.75], 2)


@pytest.mark.parametrize(
    ("env", "script", "message"),
    [
        ("Pendulum-v1", lambda _: [1.7], "gave 1.7. Clip them in the script, or drop --squashed"),
        ("Pendulum-v1", rlrec.batched(lambda seen: seen[:, :1] * 0 - 2), "gave -2"),
        ("Pendulum-v1", lambda _: [0.1, 0.2], r"shape \(2,\)"),
        ("CartPole-v1", lambda _: 0, "needs continuous actions"),
        ("Pendulum-v1", "heuristic", "scaled already"),
    ],
)
def test_refusals(env, script, message, tmp_path):
    with pytest.raises(rlrec.RlrecError, match=message):
        rlrec.collect(env, tmp_path / "a.h5", policy=script, squashed=True, episodes=1)


@pytest.mark.slow
def test_no_squashed_is_the_same_recipe_as_no_flag(tmp_path):
    command = ["collect", "Pendulum-v1", "--policy", f"{__file__}:plain", "-o", tmp_path / "a.h5"]
    run(*command, "--episodes", 1)
    run(*command, "--episodes", 2, "--resume", "--no-squashed")
    with rlrec.open(tmp_path / "a.h5") as dataset:
        assert len(dataset) == 2 and np.abs(dataset.column("actions")).max() <= 1
    assert "squashed" in run(*command, "--episodes", 3, "--resume", "--squashed", status=1).stderr
