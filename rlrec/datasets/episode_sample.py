"""Seeded samples of episodes."""

import numpy as np

from rlrec.base.checks import whole_number
from rlrec.base.errors import UsageError


def check_sample(sample: int | None, seed: int | None) -> None:
    if sample is not None:
        whole_number(sample, "--sample", 1)
    if seed is not None:
        whole_number(seed, "--seed", 0, 2**64 - 1)
        if sample is None:
            raise UsageError("--seed is the seed of a sample. Add --sample N.")


def sample_of(episodes: np.ndarray, count: int, seed: int) -> np.ndarray:
    """`count` of `episodes`, in their order. With one seed, a larger sample holds a smaller one."""
    # NumPy keeps a bit generator's stream from release to release, but not that of `choice`.
    keys = np.random.PCG64(seed).random_raw(len(episodes))
    return episodes[np.sort(np.argsort(keys, kind="stable")[:count])]
