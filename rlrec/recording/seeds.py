"""Each episode's randomness, from the run's seed and the episode's number alone.

Changing anything here changes every dataset.
"""

import hashlib
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from rlrec.envs.batched.simulator import ROUNDS_IN_A_ROW
from rlrec.options.run import MAX_EPISODES

_BLOCK = 1024


class Seeds:
    """Derives each episode's seed and random generators from the run's seed."""

    def __init__(self, run_seed: int) -> None:
        self._key = hashlib.blake2b(f"rlrec {run_seed}".encode(), digest_size=32).digest()
        self._hash = hashlib.blake2b(self._key, digest_size=16)
        self._block: tuple[int, list[int]] = (-1, [])
        self._words = {"state": 0, "inc": int.from_bytes(self._key[:16]) | 1}
        self._state: Any = {
            "bit_generator": "PCG64", "state": self._words, "has_uint32": 0, "uinteger": 0,
        }  # fmt: skip

    def for_reset(self, number: int) -> int:
        """Returns the seed with which a single environment is reset for an episode."""
        block, index = divmod(number, _BLOCK)
        if block != self._block[0]:
            self._block = block, self._permute(np.arange(_BLOCK) + block * _BLOCK).tolist()
        return self._block[1][index]

    def _permute(self, numbers: np.ndarray) -> np.ndarray:
        """Scrambles episode numbers one-to-one below 2**31, so no two episodes share a seed."""
        for key in np.frombuffer(self._key, "<u4").tolist():
            numbers = (numbers + key) % MAX_EPISODES * 0x2C1B3C6D % MAX_EPISODES
            numbers ^= numbers >> 15
        return numbers

    def for_lane(self, source: int, place: int, shares: Sequence[int], lanes: int) -> int:
        """Returns the seed of a vector environment's episode, the `place`-th of its source.

        The seeds are cut into rows of consecutive numbers, each enough for `ROUNDS_IN_A_ROW`
        episodes in each of the `lanes` sub-environments. Each source has its share of the rows, and
        the run's seed shuffles the rows, so no two episodes of a run share a seed.
        """
        row, within = divmod(place, size := ROUNDS_IN_A_ROW * lanes)
        rows = MAX_EPISODES // size
        row += source + (rows - len(shares)) * sum(shares[:source]) // sum(shares)
        stride, start = (int.from_bytes(self._key[at : at + 8]) for at in (0, 8))
        while math.gcd(stride, rows) > 1:
            stride += 1
        return (start + row * stride) % rows * size + within

    def for_unit(self, seed: int) -> np.random.Generator:
        """Returns the generator of random actions for the block of episodes with this seed."""
        return np.random.default_rng([int.from_bytes(self._key), seed, 1])

    def for_options(self, number: int) -> np.random.Generator:
        """Returns the generator of an episode's reset options, which is not its policy's."""
        return np.random.default_rng([int.from_bytes(self._key), number])

    def rewind(self, rng: np.random.Generator, number: int) -> None:
        """Sets `rng` to an episode's first state, at a tenth of the cost of a new generator."""
        hashed = self._hash.copy()
        hashed.update(number.to_bytes(8))
        self._words["state"] = int.from_bytes(hashed.digest())
        rng.bit_generator.state = self._state
