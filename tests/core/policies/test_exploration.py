"""A recorded log-probability is checked against how often its action is in fact taken."""

import math
from statistics import NormalDist

import numpy as np
import pytest
from gymnasium import spaces

from rlrec.base.errors import RlrecError
from rlrec.policies.policy import Task
from rlrec.policies.script import Decision
from tests.core.policies.helpers import (
    CHOICE,
    EXAMPLE,
    OLD,
    TORQUES,
    VECTOR,
    policy_for,
    repeat,
    started,
    task_of,
)

STATE = np.float32([0.1, -0.4, 0.02, 0.3])
COUNT = 10_000
CONTINUOUS = Task("Custom", VECTOR, TORQUES)


def assert_frequencies_match(got):
    actions = got["actions"].reshape(len(got["actions"]), -1)
    for action, count in zip(*np.unique(actions, axis=0, return_counts=True)):
        claimed = np.exp(got["log_probs"][(actions == action).all(axis=1)])
        assert np.ptp(claimed) < 1e-9
        assert abs(count / len(actions) - claimed[0]) < 5 * math.sqrt(claimed[0] / len(actions))


@pytest.mark.parametrize("stochastic", [False, True])
@pytest.mark.parametrize("epsilon", [0, 0.3, 1])
@pytest.mark.parametrize(
    ("name", "seen", "done", "observation"),
    [
        ("1.0-shared", VECTOR, CHOICE, STATE),
        ("1.0-shared", VECTOR, spaces.Discrete(3, start=-1), STATE),
        ("1.0-all-shared", spaces.Discrete(5), spaces.MultiDiscrete([2, 3]), 2),
        ("1.0-switches", spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(3), np.array([1, 2])),
    ],
)
def test_discrete_probabilities(name, seen, done, observation, epsilon, stochastic):
    task = Task("Custom", seen, done)
    policy = policy_for(OLD / f"{name}.zip", task, stochastic=stochastic, epsilon=epsilon)
    got = repeat(policy, observation, 3000)
    assert all(done.contains(action) for action in got["actions"][:100].astype(done.dtype))
    assert got["actions"].dtype == done.dtype
    assert np.ptp(got["values"]) == 0
    assert_frequencies_match(got)


@pytest.mark.parametrize("mask", [[1, 1, 0], [0, 1, 1], [1, 0, 1]])
@pytest.mark.parametrize("stochastic", [False, True])
def test_epsilon_explores_only_what_the_mask_allows(mask, stochastic):
    task = Task("Custom", VECTOR, CHOICE)
    info = {"action_mask": np.int8(mask)}
    blend, explorer = (
        policy_for(OLD / "1.0-shared.zip", task, epsilon=epsilon, stochastic=stochastic)
        for epsilon in (0.5, 1)
    )
    assert_frequencies_match(repeat(blend, STATE, 2000, info))
    assert set(repeat(explorer, STATE, 200, info)["actions"]) == set(np.flatnonzero(mask))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("1.7.0-shared", {"stochastic": True, "epsilon": 0.3}),
        ("1.7.0-tqc", {"stochastic": True, "epsilon": 0.5}),
        ("1.4.0-ars", {"action_noise": 1.5}),
        ("1.4.0-ars", {"action_noise": 0.2, "epsilon": 0.5}),
        ("1.4.0-ars", {"epsilon": 1}),
    ],
)
def test_importance_weights_recover_the_size_of_the_space(name, options):
    got = repeat(policy_for(OLD / f"{name}.zip", CONTINUOUS, **options), STATE, COUNT)
    actions, weights = got["actions"], np.exp(-got["log_probs"])
    assert actions.dtype == np.float32
    assert ((actions >= TORQUES.low) & (actions <= TORQUES.high)).all()
    inside = ((actions > TORQUES.low) & (actions < TORQUES.high)).all(axis=1)
    error = (weights * inside).std() / math.sqrt(COUNT)
    assert error < 0.3
    assert (weights * inside).mean() == pytest.approx(4, abs=5 * error + 1e-6)
    corners = ((actions == TORQUES.low) | (actions == TORQUES.high)).all(axis=1)
    for corner in np.unique(actions[corners], axis=0):
        there = (actions == corner).all(axis=1)
        mass = 1 / weights[there][0]
        assert there.mean() == pytest.approx(mass, abs=5 * math.sqrt(mass / COUNT))


def test_noise_is_a_share_of_half_the_range_and_then_clipped():
    task = task_of("Pendulum-v1")
    upright = np.float32([1, 0, -0.75])  # where the heuristic's torque is 1.5
    got = repeat(policy_for("heuristic", task, action_noise=0.25), upright, 2000)
    law, actions = NormalDist(1.5, 0.5), got["actions"][:, 0].tolist()
    expected = [1 - law.cdf(2) if action == 2 else law.pdf(action) for action in actions]
    np.testing.assert_allclose(got["log_probs"], np.log(expected), atol=1e-6)
    assert actions.count(2) / 2000 == pytest.approx(1 - law.cdf(2), abs=0.04)
    assert np.quantile(actions, 0.16) == pytest.approx(1.0, abs=0.08)


@pytest.mark.parametrize(
    ("spec", "options"),
    [
        (OLD / "1.7.0-shared.zip", {}),
        (OLD / "1.7.0-shared.zip", {"epsilon": 0.5}),
        (OLD / "1.7.0-shared.zip", {"stochastic": True, "action_noise": 0.1}),
        ("random", {"action_noise": 0.1}),
        (lambda observation: np.float32([0, 0.5]), {"action_noise": 0.1}),
    ],
)
def test_an_undefined_log_probability_is_absent(spec, options):
    assert "log_probs" not in repeat(policy_for(spec, CONTINUOUS, **options), STATE, 100)


def test_scripts_under_epsilon():
    def explored(script):
        return repeat(policy_for(script, Task("E", VECTOR, CHOICE), epsilon=0.3), STATE, 2000)

    assert "log_probs" not in explored(lambda observation: 1)
    assert_frequencies_match(explored(lambda observation: Decision(1, log_prob=0.0)))
    unsure = explored(lambda observation: Decision(1, log_prob=math.log(0.5)))
    own = unsure["actions"] == 1
    np.testing.assert_allclose(unsure["log_probs"][own], math.log(0.7 * 0.5 + 0.1))
    assert np.isnan(unsure["log_probs"][~own]).all()


def test_epsilon_in_a_nested_space():
    task = Task("E", VECTOR, spaces.Dict({"a": CHOICE, "b": spaces.MultiBinary(1)}))
    fixed = {"a": 1, "b": np.int8([0])}
    got = repeat(policy_for(lambda o: Decision(fixed, 0.0), task, epsilon=0.5), STATE, 2000)
    got["actions"] = np.array([[action["a"], *action["b"]] for action in got["actions"]])
    assert_frequencies_match(got)


def test_noise_does_not_hide_an_action_of_the_wrong_shape():
    policy = policy_for(lambda observation: 0.5, CONTINUOUS, action_noise=0.1)
    with pytest.raises(RlrecError, match=r"shape \(\)"):
        policy.act([started(policy, STATE)])


def test_a_discrete_action_is_a_python_int():
    policy = policy_for(EXAMPLE, task_of("CartPole-v1"))
    ((action, outputs),) = policy.act([started(policy, STATE)])
    assert type(action) is int
    assert outputs["log_probs"] == 0
