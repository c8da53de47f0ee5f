"""Sums of rewards."""

import math

import numpy as np
from numpy.typing import ArrayLike


def episode_sums(rewards: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Returns the sum of each episode's rewards, to the same bits as a plain loop gives."""
    episodes = np.repeat(np.arange(len(lengths)), lengths)
    components = rewards.reshape(len(rewards), math.prod(rewards.shape[1:])).T
    sums = [np.bincount(episodes, each, len(lengths)) for each in components]
    return np.array(sums).T.reshape(len(lengths), *rewards.shape[1:])


def discounted_sums(rewards: ArrayLike, discount: float = 1.0) -> np.ndarray:
    """Returns for each step the discounted sum of the rewards from that step on.

    Args:
        rewards: The rewards of one episode, with its steps along the first axis.
        discount: The factor by which each later step counts less.
    """
    values = np.asarray(rewards, np.float64)
    if not values.ndim:
        raise IndexError("A single number has no axis of steps to sum along.")
    return sums_to_go(values, float(discount), np.arange(len(values)) == len(values) - 1, 0.0)


def sums_to_go(
    terms: np.ndarray, discount: float, is_last: np.ndarray, following: ArrayLike
) -> np.ndarray:
    """Returns each row's discounted sum of `terms`, up to the next row where `is_last` is true.

    `following` is the sum at the row after these, so that a long column can be done in blocks,
    from its end, to the same bits as in one go.
    """
    sums = np.empty(terms.shape)
    lasts = is_last[::-1].tolist()
    for index in np.ndindex(terms.shape[1:]):
        total = float(np.broadcast_to(following, terms.shape[1:])[index])
        backwards = terms[::-1, *index].tolist()
        sums[::-1, *index] = [
            total := term if last else term + discount * total
            for term, last in zip(backwards, lasts)
        ]
    return sums
