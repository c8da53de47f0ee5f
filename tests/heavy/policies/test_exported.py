"""ONNX, TorchScript and torch.export files."""

import re
from pathlib import Path
from typing import NamedTuple

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from torch import nn

from rlrec.base.errors import RlrecError, UsageError
from rlrec.options.recipe import Behaviour
from rlrec.policies.make import files_of, value_function
from rlrec.policies.policy import Task
from tests.core.policies.helpers import (
    CHOICE,
    EXAMPLE,
    TORQUES,
    VECTOR,
    decide,
    own_log_probs,
    policy_for,
    task_of,
)
from tests.heavy.policies.models import Spaces, batched, samples

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
OBSERVATIONS = samples(VECTOR)
BATCH = torch.tensor(batched(OBSERVATIONS))
KINDS = ["onnx", "script", "export"]
TRUST = {"trust_checkpoint": True}


class Heads(nn.Module):
    def __init__(self, **widths):
        super().__init__()
        torch.manual_seed(0)
        self.heads = nn.ModuleDict({f"_{key}": nn.Linear(4, n) for key, n in widths.items()})

    def forward(self, observation):
        return {key[1:]: head(observation) for key, head in self.heads.items()}


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, observation):
        return self.function(observation)


def export(module, kind, folder, example=BATCH[:1], inputs=None):
    path = folder / {"onnx": "m.onnx", "script": "m.pt", "export": "m.pt2"}[kind]
    if kind == "onnx":
        outputs = module(example)
        names = list(outputs) if isinstance(outputs, dict) else None
        torch.onnx.export(
            module, (example, {}), path, input_names=inputs, output_names=names, dynamo=False
        )
    elif kind == "script":
        torch.jit.trace(module, (example,), strict=False, check_trace=False).save(path)
    else:
        torch.export.save(torch.export.export(module, (example,)), path)
    return path


@pytest.mark.parametrize("kind", KINDS)
@torch.no_grad()
def test_logits_and_value(tmp_path, kind):
    module, task = Heads(value=1, logits=3), Task("E", VECTOR, CHOICE)
    path, expected = export(module, kind, tmp_path), module(BATCH)
    got = decide(policy_for(path, task, **TRUST), OBSERVATIONS)
    np.testing.assert_array_equal(got["actions"], expected["logits"].argmax(dim=1))
    np.testing.assert_allclose(got["values"], expected["value"][:, 0], atol=1e-6)
    values = value_function(path, task, True)(BATCH.numpy(), np.arange(len(BATCH)))
    np.testing.assert_array_equal(values, got["values"])
    got = decide(policy_for(path, task, stochastic=True, **TRUST), OBSERVATIONS)
    law = torch.distributions.Categorical(logits=expected["logits"])
    np.testing.assert_allclose(got["log_probs"], law.log_prob(torch.tensor(got["actions"])), 1e-4)


@pytest.mark.parametrize("kind", KINDS)
@torch.no_grad()
def test_mean_and_log_std(tmp_path, kind):
    module, task = Heads(mean=2, log_std=2), Task("E", VECTOR, TORQUES)
    path, expected = export(module, kind, tmp_path), module(BATCH)
    got = decide(policy_for(path, task, squashed=False, **TRUST), OBSERVATIONS)
    clipped = np.clip(expected["mean"].numpy(), TORQUES.low, TORQUES.high)
    np.testing.assert_allclose(got["actions"], clipped, atol=1e-6)
    others = batched(samples(TORQUES))
    law = torch.distributions.Normal(expected["mean"], expected["log_std"].exp())
    sampler = policy_for(path, task, stochastic=True, squashed=False, **TRUST)
    log_probs = own_log_probs(sampler, OBSERVATIONS, others)
    np.testing.assert_allclose(log_probs, law.log_prob(torch.tensor(others)).sum(dim=1), 1e-4)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("function", [lambda x: x[:, :3] * 2, lambda x: x[:, :3].argmax(dim=1)])
def test_an_unnamed_output_is_scores_or_the_action(tmp_path, kind, function):
    path, task = export(Function(function), kind, tmp_path), Task("E", VECTOR, CHOICE)
    got = decide(policy_for(path, task, **TRUST), OBSERVATIONS)
    np.testing.assert_array_equal(got["actions"], BATCH[:, :3].argmax(dim=1))
    with pytest.raises(UsageError, match="no distribution"):
        policy_for(path, task, stochastic=True, **TRUST)


class Named(NamedTuple):
    q_values: torch.Tensor


class Table(nn.Module):
    def forward(self, state: torch.Tensor) -> Named:
        return Named(torch.eye(3)[state] * 5)


def test_a_scripted_module_with_discrete_observations_and_q_values(tmp_path):
    torch.jit.script(Table()).save(tmp_path / "m.pt")
    got = decide(policy_for(tmp_path / "m.pt", Task("E", CHOICE, CHOICE), **TRUST), [2, 0, 1])
    assert got["actions"].tolist() == [2, 0, 1]
    assert got["values"].tolist() == [5, 5, 5]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("keys", [("a", "b"), (0, 1)])
def test_nested_observations(tmp_path, kind, keys):
    named = keys[0] == "a"
    seen = spaces.Dict({"a": VECTOR, "b": CHOICE}) if named else spaces.Tuple([VECTOR, CHOICE])
    parts = (BATCH[:1], torch.tensor([1]))
    module = Function(lambda x: x[keys[0]][:, :2] * x[keys[1]][:, None])
    example = dict(zip(keys, parts)) if named else parts
    path, observations = export(module, kind, tmp_path, example, ["a", "b"]), samples(seen)
    task = Task("E", seen, spaces.Box(-9, 9, (2,)))
    got = decide(policy_for(path, task, **TRUST), observations)
    expected = [row[keys[0]][:2] * row[keys[1]] for row in observations]
    np.testing.assert_allclose(got["actions"], expected, atol=1e-6)


@pytest.mark.parametrize("kind", KINDS)
def test_refusals(tmp_path, kind):
    path = export(Heads(logits=3), kind, tmp_path)
    if kind != "onnx":
        with pytest.raises(RlrecError, match=r"can run code.*--trust-checkpoint"):
            policy_for(path, Task("E", VECTOR, CHOICE))
    with pytest.raises(RlrecError, match=r"(?s)(?=.*6)(?=.*4)"):
        policy_for(path, task_of("Acrobot-v1"), **TRUST)
    with pytest.raises(RlrecError, match=r"\(1, 3\).*Discrete\(2\)"):
        policy_for(path, task_of("CartPole-v1"), **TRUST)
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(RlrecError, match=r"cut off|cannot load"):
        policy_for(path, Task("E", VECTOR, CHOICE), **TRUST)
    noisy = export(Function(lambda x: (x + torch.randn_like(x))[:, :3]), kind, tmp_path)
    with pytest.raises(RlrecError, match="draws random numbers"):
        policy_for(noisy, Task("E", VECTOR, CHOICE), **TRUST)


class Remembers(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("memory", torch.zeros(1, 4))

    def forward(self, observation: torch.Tensor) -> torch.Tensor:
        self.memory.add_(observation)
        return self.memory


def test_a_module_that_keeps_state_is_refused(tmp_path):
    torch.jit.script(Remembers()).save(tmp_path / "m.pt")
    with pytest.raises(RlrecError, match="keeps state between calls"):
        policy_for(tmp_path / "m.pt", Task("E", VECTOR, VECTOR), **TRUST)


def test_named_statistics_apply_to_an_export(tmp_path):
    normalised = VecNormalize(DummyVecEnv([lambda: Spaces(VECTOR, CHOICE)]))
    normalised.obs_rms.update(BATCH.numpy())
    normalised.save(tmp_path / "s.pkl")
    path = export(Function(lambda x: x + 0), "onnx", tmp_path)
    policy = policy_for(path, Task("E", VECTOR, VECTOR), vecnormalize=(tmp_path / "s.pkl",))
    expected = normalised.normalize_obs(BATCH.numpy())
    np.testing.assert_array_equal(decide(policy, OBSERVATIONS)["actions"], expected)


def test_the_export_that_stable_baselines3_documents(tmp_path):
    class Onnxable(nn.Module):
        def __init__(self):
            super().__init__()
            self.policy = PPO.load(EXAMPLE, device="cpu").policy

        def forward(self, observation):
            return self.policy(observation, deterministic=True)

    task = task_of("CartPole-v1")
    exported = decide(policy_for(export(Onnxable(), "onnx", tmp_path), task), OBSERVATIONS)
    direct = decide(policy_for(EXAMPLE, task), OBSERVATIONS)
    np.testing.assert_array_equal(exported["actions"], direct["actions"])


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.critic = nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 1))
        self.actor = nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 2))


def test_the_documented_recipe_for_a_state_dict(tmp_path, monkeypatch):
    manual = (Path(__file__).parents[3] / "docs" / "checkpoints.md").read_text()
    (recipe,) = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)
    monkeypatch.chdir(tmp_path)
    trained, task = Agent(), task_of("CartPole-v1")
    torch.save(trained.state_dict(), "agent.cleanrl_model")
    with pytest.raises(RlrecError, match="state_dict"):
        policy_for("agent.cleanrl_model", task)
    exec(recipe, {"agent": Agent(), "envs": gymnasium.make_vec("CartPole-v1")})
    got = decide(policy_for("agent.onnx", task), OBSERVATIONS)
    np.testing.assert_array_equal(got["actions"], trained.actor(BATCH).argmax(dim=1))
    np.testing.assert_allclose(got["values"], trained.critic(BATCH).detach()[:, 0], atol=1e-5)
    assert files_of(Behaviour(("agent.onnx",))) == [Path("agent.onnx"), Path("agent.onnx.data")]
