"""Driving a policy as the step loop does, and editing checkpoints."""

import base64
import json
import zipfile
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces

from rlrec.options.recipe import Behaviour
from rlrec.policies.make import make_policy
from rlrec.policies.policy import Task, Turn

EXAMPLE = Path(__file__).parents[3] / "examples" / "ppo-cartpole.zip"
OLD = Path(__file__).with_name("old_releases")
VECTOR = spaces.Box(-3, 3, (4,))
TORQUES = spaces.Box(np.float32([-2, 0]), np.float32([2, 1]))
CHOICE = spaces.Discrete(3)


def task_of(env, **changes):
    if isinstance(env, str):
        env = gymnasium.make(env)
    facts = {
        "name": env.spec.id if env.spec else "Custom",
        "observation_space": env.observation_space,
        "action_space": env.action_space,
        "max_episode_steps": env.spec and env.spec.max_episode_steps,
    }
    return Task(**{**facts, **changes})


def policy_for(spec, task, **settings):
    specs = tuple(spec) if isinstance(spec, list) else (spec,)
    return make_policy(Behaviour(specs, **settings), task)


def started(policy, observation, number=0, step=0, info=None):
    turn = Turn()
    turn.number, turn.step, turn.source, turn.state = number, step, 0, None
    turn.observation, turn.info = observation, info or {}
    turn.rng = np.random.default_rng(number)
    turn.task = None
    policy.start(turn)
    return turn


def decide(policy, observations, info=None):
    """Each observation as an episode of its own, at the step of its index."""
    return columns(policy.act([started(policy, o, i, i, info) for i, o in enumerate(observations)]))


def repeat(policy, observation, count, info=None):
    """Many decisions at one observation."""
    turns = [started(policy, observation, number, info=info) for number in range(50)]
    return columns([decision for _ in range(count // 50) for decision in policy.act(turns)])


def columns(decisions):
    names = {name for _, outputs in decisions for name in outputs}
    found = {name: np.array([o.get(name, np.nan) for _, o in decisions]) for name in names}
    return {"actions": np.array([action for action, _ in decisions]), **found}


def own_log_probs(policy, observations, actions):
    """What a stochastic policy gives as the log-probabilities of someone else's actions."""
    decide(policy, observations)
    return [policy.log_prob_of(row, action) for row, action in enumerate(actions)]


def pickled(data):
    return {":serialized:": base64.b64encode(data).decode()}


def edited(source, target, members=None, **fields):
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w") as new:
        contents = {name: old.read(name) for name in old.namelist()}
        contents["data"] = json.dumps({**json.loads(contents["data"]), **fields})
        for name, content in {**contents, **(members or {})}.items():
            new.writestr(name, content)
    return target


def old_case(name, seen):
    """The observations of a checkpoint in old_releases, and what its release computed."""
    saved = json.loads((OLD / f"{name}.json").read_text())

    def restore(space, value):
        if isinstance(space, spaces.Dict):
            return {key: restore(space[key], member) for key, member in value.items()}
        if len(space.shape) == 3:
            return np.random.RandomState(value).randint(0, 256, space.shape).astype(np.uint8)
        return np.array(value, space.dtype)

    rows = saved["rows"]
    expected = {key: [row[key] for row in rows] for key in rows[0]}
    return [restore(seen, row["observation"]) for row in rows], expected, saved["algorithm"]


def check_old_case(name, seen, done, **settings):
    observations, expected, algorithm = old_case(name, seen)
    task = Task("Custom", seen, done)
    policy = policy_for(OLD / f"{name}.zip", task, **settings)
    got = decide(policy, observations)
    assert policy.describe()[0]["algorithm"] == algorithm
    np.testing.assert_allclose(got["actions"], expected["action"], atol=1e-5)
    if "value" in expected:
        np.testing.assert_allclose(got["values"], expected["value"], atol=1e-5)
        sampler = policy_for(OLD / f"{name}.zip", task, stochastic=True, **settings)
        log_probs = own_log_probs(sampler, observations, expected["other"])
        np.testing.assert_allclose(log_probs, expected["log_prob"], rtol=1e-4, atol=1e-5)
