"""Which source an episode belongs to, and which episodes run together.

A unit is the least that can be recorded on its own. For single environments that is one episode.
For a batched simulator or a batched script it is a fixed block of one source's episodes, which
always run side by side in the same way. A unit depends on nothing before it, so workers, shards
and a resume all give the same episodes.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple, cast

import numpy as np

from rlrec.envs.batched.simulator import ROUNDS_IN_A_ROW
from rlrec.policies.mixture import number_of, place_of

_USUAL_CAP = 1000
"""The assumed length of an episode that has no time limit."""


class Dealing(NamedTuple):
    """Assigns a run's episode numbers to its sources, in turns or in proportion to `shares`.

    A source is an environment with a policy.
    """

    shares: list[int]
    takes_turns: bool
    """Whether the sources simply take turns, in which case the shares are ignored."""

    def place_of(self, number: int) -> tuple[int, int]:
        """Returns an episode's source, and how many episodes of that source come before it."""
        if not self.takes_turns:
            return place_of(number, self.shares)
        earlier, source = divmod(number, len(self.shares))
        return source, earlier

    def numbers_of(self, source: int, places: range) -> np.ndarray:
        """Returns the run's numbers for a source's episodes, given their indices in that source."""
        if self.takes_turns or len(self.shares) == 1:
            return np.arange(places.start, places.stop) * len(self.shares) + source
        return np.array([number_of(source, place, self.shares) for place in places])


class Unit(NamedTuple):
    """A fixed block of one source's episodes that always run together, side by side."""

    setup: int
    numbers: np.ndarray
    """The episodes' numbers, with a row for each round and a column for each lane."""


def rounds_in_unit(steps: int, cap: int | None) -> int:
    """Returns how many episodes of up to `cap` steps fit, one after another, in about `steps`.

    The result is a power of two. A sub-environment runs that many in one unit, the block of
    episodes that is recorded together. More of them waste less time on the wait for the slowest
    sub-environment, and fewer leave a resume less to repeat.
    """
    fitting = max(1, min(ROUNDS_IN_A_ROW, steps // (cap or _USUAL_CAP)))
    return 1 << (fitting.bit_length() - 1)


class Units:
    """Divides a run's episodes into units: fixed blocks of episodes that always run together.

    A lane is one of the environments that step side by side, and a round is one episode in every
    lane. A unit is a few consecutive rounds of one source, which is an environment with a policy.
    """

    def __init__(self, dealing: Dealing, lanes: int, rounds: Sequence[int]) -> None:
        """`dealing` gives each episode its source. `rounds` has each source's rounds per unit."""
        self._dealing, self.lanes, self._rounds = dealing, lanes, rounds
        self.smallest_size = lanes * min(rounds)
        """How many episodes the smallest unit has."""
        self._unit = functools.lru_cache(2 * len(rounds))(self._new_unit)

    def unit_of(self, number: int) -> Unit:
        setup, place = self._dealing.place_of(number)
        return self._unit(setup, place - place % (self.lanes * self._rounds[setup]))

    def _new_unit(self, setup: int, first: int) -> Unit:
        """Returns the unit that begins after `first` episodes of its source."""
        places = range(first, first + self.lanes * self._rounds[setup])
        return Unit(setup, self._dealing.numbers_of(setup, places).reshape(-1, self.lanes))

    def later_in_unit(self, number: int, until: int) -> list[int]:
        """Returns the episodes after `number` in its unit, to the end of the round with `until`."""
        numbers = self.unit_of(number).numbers
        rounds = numbers[: numbers[:, -1].searchsorted(max(number, until)) + 1]
        return cast(list[int], rounds[rounds > number].tolist())

    def is_in_first_round(self, number: int) -> bool:
        """Returns whether an episode starts with its unit, so that none has to run before it."""
        setup, place = self._dealing.place_of(number)
        return place // self.lanes % self._rounds[setup] == 0
