"""Train examples/ppo-cartpole.zip. Needs stable-baselines3, and about a minute on one core."""

import io
import zipfile
from pathlib import Path

import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

torch.set_num_threads(1)
env = make_vec_env("CartPole-v1", n_envs=8, seed=0)
model = PPO(
    "MlpPolicy",
    env,
    n_steps=32,
    batch_size=256,
    n_epochs=20,
    gamma=0.98,
    gae_lambda=0.8,
    learning_rate=5e-4,
    seed=0,
)
model.learn(60_000)
print("mean and spread of the return:", evaluate_policy(model, env, n_eval_episodes=40))

saved = io.BytesIO()
model.save(saved)
target = Path(__file__).with_name("ppo-cartpole.zip")
with zipfile.ZipFile(saved) as full, zipfile.ZipFile(target, "w", zipfile.ZIP_DEFLATED) as small:
    for name in full.namelist():
        if name != "system_info.txt":  # it describes the machine that trained the model
            small.writestr(name, full.read(name))
