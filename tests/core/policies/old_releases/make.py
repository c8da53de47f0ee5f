"""Saves tiny checkpoints with an old Stable-Baselines3, and what it computes for them.

The files here come from Python 3.8, gym 0.18.3 and torch 1.4.0, with stable-baselines3 and
sb3-contrib at 1.0, 1.1.0, 1.4.0 and 1.7.0 in turn.
"""

import io
import json
import zipfile
from pathlib import Path

import gym
import numpy as np
import sb3_contrib
import stable_baselines3 as sb3
import torch
from gym import spaces

VECTOR = spaces.Box(-3, 3, (4,))
TORQUES = spaces.Box(np.float32([-2, 0]), np.float32([2, 1]))
IMAGE = spaces.Box(0, 255, (4, 36, 36), np.uint8)
CHOICE = spaces.Discrete(3)
SHARED = {"net_arch": [6, {"pi": [5], "vf": [4, 3]}]}
SMALL = {"net_arch": [6, 5]}
CNN = {"features_extractor_kwargs": {"features_dim": 4}}
SDE = {"use_sde": True}
OFF = {"buffer_size": 1}
CASES = {
    "1.0": {
        "shared": ("PPO", VECTOR, CHOICE, SHARED, {}),
        "all-shared": ("A2C", spaces.Discrete(5), spaces.MultiDiscrete([2, 3]), SMALL, {}),
        "switches": ("PPO", spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(3), SMALL, {}),
        "sde-net": ("PPO", VECTOR, TORQUES, {**SHARED, "sde_net_arch": [3]}, SDE),
        "sde-bare": ("PPO", VECTOR, TORQUES, {**SHARED, "sde_net_arch": []}, SDE),
        "cnn-ppo": ("PPO", IMAGE, CHOICE, {**CNN, **SHARED}, {}),
        "cnn-dqn": ("DQN", IMAGE, CHOICE, CNN, OFF),
        "cnn-sac": ("SAC", IMAGE, TORQUES, CNN, OFF),
    },
    "1.1.0": {
        "dict": ("PPO", spaces.Dict({"b": VECTOR, "a": CHOICE}), TORQUES, SHARED, {}),
        "dict-td3": ("TD3", spaces.Dict({"b": VECTOR, "a": VECTOR}), TORQUES, SMALL, OFF),
    },
    "1.4.0": {
        "ars": ("ARS", VECTOR, TORQUES, SMALL, {}),
        "ars-unsquashed": ("ARS", VECTOR, TORQUES, {**SMALL, "squash_output": False}, {}),
    },
    "1.7.0": {
        "shared": ("TRPO", VECTOR, TORQUES, {**SHARED, "activation_fn": torch.nn.ELU}, {}),
        "tqc": ("TQC", VECTOR, TORQUES, SMALL, {**OFF, **SDE}),
    },
}


def image(seed):
    return np.random.RandomState(seed).randint(0, 256, IMAGE.shape).astype(np.uint8)


def plain(value):
    if isinstance(value, dict):
        return {key: plain(member) for key, member in value.items()}
    return np.asarray(value).tolist()


def save(model, target):
    """Without the optimiser, and without the fields that name the paths of this machine."""
    saved = io.BytesIO()
    model.save(saved)
    with zipfile.ZipFile(saved) as full, zipfile.ZipFile(target, "w", zipfile.ZIP_DEFLATED) as out:
        data = json.loads(full.read("data"))
        for key in [key for key in data if "schedule" in key or key == "clip_range"]:
            data[key] = None
        out.writestr("data", json.dumps(data))
        for name in ("policy.pth", "_stable_baselines3_version"):
            out.writestr(name, full.read(name))


for name, (algorithm, seen, done, policy_kwargs, options) in CASES[sb3.__version__].items():
    env = gym.Env()
    env.observation_space, env.action_space = seen, done
    kind = "Cnn" if seen is IMAGE else "MultiInput" if isinstance(seen, spaces.Dict) else "Mlp"
    make = getattr(sb3, algorithm, None) or getattr(sb3_contrib, algorithm)
    model = make(f"{kind}Policy", env, policy_kwargs=dict(policy_kwargs), **options)
    torch.manual_seed(0)
    for weight in model.policy.parameters():
        noise = torch.randn(weight.shape) * 0.6
        # Large layers are mostly zeros, which keeps the files small.
        weight.data = noise * (torch.rand(weight.shape) < 150 / weight.numel())
    seen.seed(0)
    rows = []
    for index in range(6):
        observation = image(index) if seen is IMAGE else seen.sample()
        action = model.predict(observation, deterministic=True)[0]
        row = {"observation": index if seen is IMAGE else plain(observation)}
        row["action"] = plain(action)
        if hasattr(model.policy, "evaluate_actions"):
            if isinstance(observation, dict):
                batch = {k: torch.tensor([plain(v)]) for k, v in observation.items()}
            else:
                batch = torch.tensor([plain(observation)])
            other = done.sample()
            value, log_prob, _ = model.policy.evaluate_actions(
                batch, torch.tensor([plain(other)]).float()
            )
            row.update(value=value.item(), other=plain(other), log_prob=log_prob.item())
        rows.append(row)
    stem = Path(__file__).with_name(f"{sb3.__version__}-{name}")
    save(model, f"{stem}.zip")
    Path(f"{stem}.json").write_text(json.dumps({"algorithm": algorithm, "rows": rows}) + "\n")
