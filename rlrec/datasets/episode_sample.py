"""Seeded samples of episodes."""

from numbers import Integral, Real

import numpy as np

from rlrec.base.checks import whole_number
from rlrec.base.errors import UsageError


def check_sample(sample: float | None, seed: int | None) -> None:
    if isinstance(sample, Real) and not isinstance(sample, Integral):
        if not 0 < sample <= 1:
            raise UsageError(
                f"--sample takes a whole number from 1 up, or a fraction such as 0.1, not {sample}."
            )
    elif sample is not None:
        whole_number(sample, "--sample", 1)
    if seed is not None:
        whole_number(seed, "--seed", 0, 2**64 - 1)
        if sample is None:
            raise UsageError("--seed is the seed of a sample. Add --sample N.")


def sample_of(episodes: np.ndarray, size: float, seed: int) -> np.ndarray:
    """A number or a fraction of `episodes`, in their order.

    With one seed, a larger sample holds a smaller one.
    """
    count = size if isinstance(size, Integral) else max(1, round(size * len(episodes)))
    # NumPy keeps a bit generator's stream from release to release, but not that of `choice`.
    keys = np.random.PCG64(seed).random_raw(len(episodes))
    return episodes[np.sort(np.argsort(keys, kind="stable")[:count])]
