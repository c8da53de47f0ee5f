"""--device auto: on a GPU if there is one, and else on the CPU, against plain PyTorch."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import rlrec
from tests.heavy.policies.models import make_model, saved

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
STEPS = 12
SCRIPT = """
import rlrec, torch

@rlrec.batched
class Agent:
    def __init__(self, device):
        self.weights = torch.tensor([[0.5], [-0.5], [0.1]], device=device)

    def act(self, observations, device):
        actions = torch.tensor(observations, device=device) @ self.weights
        return rlrec.Decision(actions, extras={"on_gpu": [actions.is_cuda] * len(actions)})
"""


class Noise(gymnasium.Env):
    observation_space = spaces.Box(0, 255, (4, 84, 84), np.uint8)
    action_space = spaces.Box(-2, 2, (1,), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(None)[0], {}

    def step(self, action):
        return self.np_random.integers(0, 256, (4, 84, 84), np.uint8), 0.0, False, False, {}


def record(env, policy, output, **options):
    options |= {"episodes": 7, "max_episode_steps": STEPS, "trust_checkpoint": True}
    return rlrec.collect(env, output, policy=policy, device="auto", **options)


def check(env, path, act, folder, **other):
    """`act` gives an episode's actions for its observations."""
    alone = record(env, path, folder / "alone.h5")
    assert alone.manifest["sources"][0]["recipe"].get("device", "cpu") == DEVICE
    for episode in alone:
        assert np.ptp(episode.actions) > 0
        np.testing.assert_allclose(episode.actions, act(episode.observations), atol=2e-5)
    assert record(env, path, folder / "together.h5", num_envs=5, **other).digest == alone.digest


@pytest.mark.parametrize("kind", ["script", "export", "export of one row"])
@torch.no_grad()
def test_an_exported_model(kind, tmp_path):
    torch.manual_seed(0)
    layers = [nn.Linear(3, 256), nn.Tanh(), nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 1)]
    module, path = nn.Sequential(*layers), tmp_path / ("m.pt" if kind == "script" else "m.pt2")
    if kind == "script":
        torch.jit.script(module).save(path)
    else:
        rows, shapes = (2, [{0: torch.export.Dim("batch")}]) if kind == "export" else (1, None)
        program = torch.export.export(module, (torch.zeros(rows, 3),), dynamic_shapes=shapes)
        torch.export.save(program, path)
    other = {"workers": 2} if kind == "script" else {}
    check("Pendulum-v1", path, lambda seen: module(torch.tensor(seen)), tmp_path, **other)


@pytest.mark.parametrize(
    ("algorithm", "policy"),
    [("SAC", "MlpPolicy"), ("PPO", "CnnPolicy"), ("RecurrentPPO", "MlpLstmPolicy")],
)
def test_stable_baselines3(algorithm, policy, tmp_path):
    env = Noise if policy == "CnnPolicy" else "Pendulum-v1"
    model = make_model(algorithm, Noise() if env is Noise else gymnasium.make(env), policy, 0.01)

    def act(observations):
        actions, state = [], None
        for observation in observations:
            action, state = model.predict(observation, state, deterministic=True)
            actions.append(action)
        return actions

    check(env, saved(model, tmp_path), act, tmp_path)


def test_a_batched_script_returns_tensors_of_the_device(tmp_path):
    (tmp_path / "agent.py").write_text(SCRIPT)
    dataset = record("Pendulum-v1", f"{tmp_path}/agent.py:Agent", tmp_path / "a.h5", num_envs=5)
    assert dataset.manifest["sources"][0]["recipe"]["device"] == DEVICE
    assert ("gpu" in dataset.manifest["sources"][0]["versions"]) == (DEVICE == "cuda")
    for episode in dataset:
        assert set(episode.extras["on_gpu"]) == {DEVICE == "cuda"}
        expected = episode.observations @ [[0.5], [-0.5], [0.1]]
        np.testing.assert_allclose(episode.actions, expected, atol=1e-5)
