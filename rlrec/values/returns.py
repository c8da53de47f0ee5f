"""Sums of rewards."""

import numpy as np


def episode_sums(rewards: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Each episode's rewards added up step by step, to the same bits as in a plain loop."""
    episodes = np.repeat(np.arange(len(lengths)), lengths)
    sums = np.zeros((len(lengths), *rewards.shape[1:]))
    with np.errstate(all="ignore"):
        np.add.at(sums, episodes, rewards)
    return sums
