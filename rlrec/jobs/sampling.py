"""Seeded samples of episodes."""

import numpy as np

from rlrec.base.checks import whole_number


def sample_of(episodes: np.ndarray, count: int, seed: int) -> np.ndarray:
    """`count` of `episodes`, in their order. With one seed, a larger sample holds a smaller one."""
    # NumPy keeps a bit generator's stream from release to release, but not that of `choice`.
    keys = np.random.PCG64(whole_number(seed, "--seed", 0, 2**64 - 1)).random_raw(len(episodes))
    return episodes[np.sort(np.argsort(keys, kind="stable")[:count])]
