"""Usage: training.py FOLDER VARIANT. Trains with whichever rsl_rl is found, and saves its answers.

The folder gets model_N.pt and params/agent.yaml, as from Isaac Lab's training script, and
answers.npz: some observations, and the trainer's own actions and standard deviations for them.
"""

import copy
import sys
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch
import yaml
from rsl_rl.runners import OnPolicyRunner
from tensordict import TensorDict

MAJOR = int(version("rsl-rl-lib").split(".")[0])


class Task:
    """Rewards actions that cancel the first observations."""

    num_envs, num_actions, max_episode_length, device, cfg = 8, 2, 10, "cpu", {}
    episode_length_buf = torch.zeros(8, dtype=torch.long)

    def get_observations(self):
        self.seen = 3 + 2 * torch.randn(8, 5)
        if MAJOR < 3:
            return self.seen, {"observations": {}}
        return TensorDict({"policy": self.seen[:, :3], "extra": self.seen[:, 3:]}, [8])

    def step(self, actions):
        rewards, observations = -(actions + self.seen[:, :2]).abs().sum(1), self.get_observations()
        if MAJOR < 3:
            return observations[0], rewards, torch.zeros(8), observations[1]
        return observations, rewards, torch.zeros(8), {}


def settings(variant):
    usual = {"num_steps_per_env": 8, "save_interval": 1, "algorithm": {"class_name": "PPO"}}
    groups = ["policy", "extra"]
    if MAJOR >= 4:
        kinds = {
            "plain": {"class_name": "GaussianDistribution", "std_type": "log"},
            "by state": {"class_name": "HeteroscedasticGaussianDistribution", "std_type": "log"},
            "beta": {"class_name": "BetaDistribution"},
        }
        model = {"class_name": "MLPModel", "hidden_dims": (16, 8), "activation": "gelu"}
        actor = model | {"obs_normalization": True, "distribution_cfg": kinds[variant]}
        return usual | {
            "actor": actor,
            "critic": model,
            "obs_groups": {"actor": groups, "critic": groups},
        }
    policy = {"class_name": "ActorCritic", "actor_hidden_dims": [16, 8], "activation": "lrelu"}
    if variant == "recurrent":
        policy["class_name"] = "ActorCriticRecurrent"
    if MAJOR == 2:
        return usual | {"policy": policy, "empirical_normalization": True}
    policy["actor_obs_normalization"] = True
    return usual | {"policy": policy, "obs_groups": {"policy": groups, "critic": groups}}


def main(folder, variant):
    torch.manual_seed(0)
    (folder / "params").mkdir(parents=True)
    (folder / "params/agent.yaml").write_text(yaml.dump(settings(variant)))
    runner = OnPolicyRunner(task := Task(), copy.deepcopy(settings(variant)), str(folder))
    runner.learn(3)
    seen = task.get_observations()
    with torch.inference_mode():
        actions = runner.get_inference_policy()(seen[0] if MAJOR < 3 else seen)
        if MAJOR >= 4:
            (actor := runner.get_inference_policy())(seen, stochastic_output=True)
            std = actor.output_std
        else:
            std = runner.alg.policy.std.expand_as(actions)
    np.savez(folder / "answers.npz", seen=task.seen, actions=actions, std=std.detach())


main(Path(sys.argv[1]), sys.argv[2])
