"""--action-chunk: a script is asked every K steps, and its actions are taken in order."""

import numpy as np
import pytest
from gymnasium import spaces

import rlrec
from tests.support import simulators
from tests.support.envs import Steered, walk

AHEAD = np.arange(5)[:, None] * [0.01, -0.02]


def plan(observation):
    return np.tanh(observation) / 2 + AHEAD


@rlrec.batched
def plan_all(observations):
    return np.tanh(observations)[:, None] / 2 + AHEAD


def wanted_actions(episode, size):
    asked = episode.observations[::size]
    return np.concatenate([plan(each)[:size] for each in asked])[: len(episode)]


@pytest.mark.parametrize("policy", [plan, plan_all])
@pytest.mark.parametrize("size", [1, 3, 5])
def test_the_first_actions_of_each_chunk_are_taken(policy, size, tmp_path):
    options = {"policy": policy, "action_chunk": size, "num_envs": 4}
    for episode in rlrec.collect(Steered, tmp_path / "a.h5", episodes=20, **options):
        np.testing.assert_array_equal(episode.actions, wanted_actions(episode, size))


@pytest.mark.parametrize("policy", [plan, plan_all])
def test_each_step_gets_its_own_noise(policy, tmp_path):
    options = {"policy": policy, "action_chunk": 4, "action_noise": 0.05}
    dataset = rlrec.collect(Steered, tmp_path / "a.h5", episodes=200, **options)
    noise = np.concatenate([each.actions - wanted_actions(each, 4) for each in dataset])
    assert noise.std() == pytest.approx(0.05, rel=0.1)
    assert abs(np.corrcoef(noise[1:, 0], noise[:-1, 0])[0, 1]) < 0.1


@pytest.mark.parametrize(
    "env", [{"env": simulators.Point}, {"env": simulators.together, "vector": True}]
)
def test_a_batch_is_asked_for_all_its_rows_at_once(env, tmp_path):
    calls = []

    @rlrec.batched
    def remember(observations, steps):
        calls.append(set(steps.tolist()) - {0})  # a spare row is at step 0
        return np.broadcast_to(observations[:, :1] > 0, (len(steps), 3))

    options = {"policy": remember, "action_chunk": 3, "num_envs": 5, "env_args": {"push": 0.1}}
    dataset = rlrec.collect(output=tmp_path / "a.h5", episodes=20, **env, **options)
    assert all(len(steps) <= 1 for steps in calls)
    assert len(calls) == sum(-(-dataset.lengths.reshape(4, 5).max(axis=1) // 3))


def test_each_action_has_its_log_probability_and_the_first_has_the_rest(tmp_path):
    def decide(observation, step):
        return rlrec.Decision([0, 1, 2], [-1, -2, -3], value=step, extras={"asked": True})

    options = {"policy": decide, "action_chunk": 2, "episodes": 1}
    dataset = rlrec.collect(walk(5), tmp_path / "a.h5", **options)
    assert dataset.column("actions").tolist() == [0, 1, 0, 1, 0]
    assert dataset.column("log_probs").tolist() == [-1, -2, -1, -2, -1]
    assert dataset.column("values").tolist() == [0, None, 2, None, 4]


@pytest.mark.parametrize(
    "chunk", [{"arm": [0, 1], "grip": (1, 0)}, [{"arm": 0, "grip": 1}, {"arm": 1, "grip": 0}]]
)
def test_a_chunk_of_dict_actions(chunk, tmp_path):
    env = walk(3, action_space=spaces.Dict(arm=spaces.Discrete(2), grip=spaces.Discrete(2)))
    options = {"policy": lambda _: chunk, "action_chunk": 2, "episodes": 1}
    actions = rlrec.collect(env, tmp_path / "a.h5", **options)[0].actions
    assert (actions["arm"].tolist(), actions["grip"].tolist()) == ([0, 1, 0], [1, 0, 1])


def test_a_chunk_is_scaled_like_single_actions(tmp_path):
    options = {"policy": lambda _: [[0.5], [-1]], "action_chunk": 2, "squashed": True}
    dataset = rlrec.collect("Pendulum-v1", tmp_path / "a.h5", steps=3, **options)
    assert dataset.column("actions").ravel().tolist() == [1, -2, 1]


def test_a_loaded_policy_takes_chunks():
    policy = rlrec.load_policy(plan, Steered(), action_chunk=2)
    seen = np.arange(6.0).reshape(3, 2)
    np.testing.assert_array_equal([*map(policy, seen)], [*plan(seen[0])[:2], plan(seen[2])[0]])


@pytest.mark.parametrize(
    ("policy", "size", "message"),
    [
        (plan, 6, r"shape \(5, 2\), where --action-chunk 6 takes \(6 or more, 2\)"),
        (plan_all, 6, r"takes \(rows, 6 or more, 2\)"),
        (lambda observation: observation, 2, r"gave actions of shape \(2,\)"),
    ],
)
def test_too_few_actions_are_refused(policy, size, message, tmp_path):
    with pytest.raises(rlrec.RlrecError, match=message):
        rlrec.collect(Steered, tmp_path / "a.h5", episodes=1, policy=policy, action_chunk=size)


def test_a_policy_that_has_no_chunks_is_refused(tmp_path):
    options = {"policy": "heuristic", "action_chunk": 2, "episodes": 1}
    with pytest.raises(rlrec.UsageError, match="heuristic gives one action at a time"):
        rlrec.collect("CartPole-v1", tmp_path / "a.h5", **options)
