"""The loops and recorders that rlrec is measured against."""

import itertools
import os
import time

import gymnasium
import numpy as np
from gymnasium.wrappers import AtariPreprocessing, FrameStackObservation

_names = itertools.count()


def atari(game):
    import ale_py

    gymnasium.register_envs(ale_py)
    return FrameStackObservation(AtariPreprocessing(gymnasium.make(game, frameskip=1)), 4)


def bare_loop(env, seeds, act=None):
    """Plays an episode for each seed without storing anything, and returns the number of steps."""
    steps, sample = 0, env.action_space.sample
    for seed in seeds:
        observation, _ = env.reset(seed=seed)
        while True:
            observation, _, terminated, truncated, _ = env.step(
                act(observation) if act else sample()
            )
            steps += 1
            if terminated or truncated:
                break
    return steps


def batched_loop(env, calls, act, observations=None):
    """Steps a vector environment `calls` times, and returns its steps without the autoresets."""
    observations = env.reset(seed=0)[0] if observations is None else observations
    steps = ended = 0
    for _ in range(calls):
        observations, _, terminateds, truncateds, _ = env.step(act(observations))
        steps, ended = steps + len(terminateds) - ended, np.count_nonzero(terminateds | truncateds)
    return steps


def minari_collector(env, seeds, root, act=None):
    """Records with Minari's DataCollector, without infos. Returns steps, seconds and dataset."""
    import minari

    os.environ["MINARI_DATASETS_PATH"] = str(root)
    collector = minari.DataCollector(env)
    start = time.perf_counter()
    steps = bare_loop(collector, seeds, act)
    dataset = collector.create_dataset(f"benchmark-v{next(_names)}")
    return steps, time.perf_counter() - start, dataset
