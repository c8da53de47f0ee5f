"""Wrote the zips here. Each holds what an old release saved, and what that release reads from it.

Run `python make.py TOOL` where the release is installed. Some need Python 3.9 or 3.7.
"""

import importlib
import json
import os
import shutil
import sys
import tempfile
import warnings

import numpy as np

HERE = os.path.dirname(os.path.abspath(__file__))
CAP = 14


def plain(value):
    if isinstance(value, dict):
        return {key: plain(member) for key, member in value.items()}
    if isinstance(value, tuple):
        return {str(index): plain(member) for index, member in enumerate(value)}
    return np.asarray(value).tolist()


def rollouts():
    """CartPole's episodes, of which the cap ends some: T+1 observations, and T of the rest."""
    import gym

    env, rng = gym.make("CartPole-v1"), np.random.RandomState(0)
    env.seed(0)
    for _ in range(5):
        observations, actions, done = [env.reset()], [], False
        while not done and len(actions) < CAP:
            actions.append(int(rng.rand() < 0.8))
            observation, _, done, _ = env.step(actions[-1])
            observations.append(observation)
        rewards = rng.rand(len(actions)).astype(np.float32)
        yield np.array(observations, np.float32), np.array(actions), rewards, done


def minari(module):
    import gymnasium

    os.environ["MINARI_DATASETS_PATH"] = os.getcwd()
    named = {"algorithm_name": "dice", "author": "rlrec's tests"}
    made = {}
    for name, env_id in [
        ("pole", "CartPole-v1"),
        ("swing", "Pendulum-v1"),
        ("cards", "Blackjack-v1"),
    ]:
        collector = getattr(module, "DataCollector", None) or module.DataCollectorV0
        env = collector(gymnasium.make(env_id, max_episode_steps=CAP))
        env.action_space.seed(0)
        for seed in range(3):
            env.reset(seed=seed)
            while not any(env.step(env.action_space.sample())[2:4]):
                pass
        if hasattr(env, "create_dataset"):
            made[f"{name}-dice-v0"] = env.create_dataset(f"{name}-dice-v0", **named)
        else:
            made[f"{name}-dice-v0"] = module.create_dataset_from_collector_env(
                f"{name}-dice-v0", env, **named
            )
    made["pole-twice-v0"] = module.combine_datasets([made["pole-dice-v0"]] * 2, "pole-twice-v0")
    fields = ("observations", "actions", "rewards", "terminations", "truncations")
    return {
        name: [
            dict(zip(("observations", "actions", "rewards"), (getattr(e, f) for f in fields)))
            | {"terminated": e.terminations[-1], "truncated": e.truncations[-1]}
            for e in dataset.iterate_episodes()
        ]
        for name, dataset in made.items()
    }


def d3rlpy(module):
    from d3rlpy.dataset import MDPDataset

    episodes = list(rollouts())
    ends = [np.arange(len(actions)) == len(actions) - 1 for _, actions, _, _ in episodes]
    MDPDataset(
        np.concatenate([each[0][:-1] for each in episodes]),
        *(np.concatenate([each[index] for each in episodes]) for index in (1, 2)),
        np.concatenate([end & each[3] for end, each in zip(ends, episodes)]),
        np.concatenate(ends),
    ).dump("dump.h5")
    read = MDPDataset.load("dump.h5").episodes
    return {"dump.h5": [as_read(e.observations, e.actions, e.rewards, e.terminal) for e in read]}


def as_read(observations, actions, rewards, terminated):
    return {
        "observations": observations,
        "actions": actions,
        "rewards": rewards,
        "terminated": bool(terminated),
        "truncated": not terminated,
    }


def imitation(module):
    from imitation.data import types

    trajectories = [
        types.TrajectoryWithRew(obs=obs, acts=acts, infos=None, terminal=done, rews=rews)
        for obs, acts, rews, done in rollouts()
    ]
    name = "rollouts.pkl" if module.__version__ < "0.3.2" else "rollouts.npz"
    types.save(name, trajectories)
    return {name: [as_read(t.obs, t.acts, t.rews, t.terminal) for t in types.load(name)]}


def stable_baselines(module):
    import gym
    from stable_baselines.gail import ExpertDataset, generate_expert_traj

    env, rng = gym.wrappers.TimeLimit(gym.make("CartPole-v1"), CAP), np.random.RandomState(0)
    env.seed(0)
    saved = generate_expert_traj(lambda _: int(rng.rand() < 0.8), "expert", env, n_episodes=4)
    read, starts = ExpertDataset("expert.npz"), np.flatnonzero(saved["episode_starts"])[1:]
    split = (np.split(each, starts) for each in (read.observations, read.actions, saved["rewards"]))
    return {"expert.npz": [as_read(*each, False) for each in zip(*split)]}


def stable_baselines3(module):
    import gym
    from stable_baselines3.common.buffers import ReplayBuffer
    from stable_baselines3.common.save_util import save_to_pkl

    env, episodes = gym.make("CartPole-v1"), list(rollouts())
    buffer = ReplayBuffer(100, env.observation_space, env.action_space, "cpu")
    for observations, actions, rewards, terminated in episodes:
        for t, reward in enumerate(rewards):
            done = t == len(rewards) - 1
            infos = [{"TimeLimit.truncated": done and not terminated}]
            buffer.add(observations[t], observations[t + 1], actions[t], reward, done, infos)
    save_to_pkl("buffer.pkl", buffer)
    return {"buffer.pkl": [as_read(*each) for each in episodes]}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    tool = importlib.import_module(sys.argv[1])
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        expected = globals()[sys.argv[1]](tool)
        with open("expected.json", "w") as file:
            json.dump({name: list(map(plain, each)) for name, each in expected.items()}, file)
        shutil.make_archive(f"{HERE}/{sys.argv[1]}-{tool.__version__}", "zip", folder)
