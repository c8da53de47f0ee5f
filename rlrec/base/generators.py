"""The global generators of `random` and `numpy.random`, which users' code may draw from."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np


def seed_globals(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)


def global_states() -> Any:
    """Something that changes when either global generator is drawn from."""
    _, key, *rest = np.random.get_state()
    return random.getstate(), np.asarray(key).tobytes(), rest


@contextlib.contextmanager
def globals_restored() -> Iterator[None]:
    """Leave the caller's global generators as they were."""
    python_state, numpy_state = random.getstate(), np.random.get_state(legacy=False)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
