"""Which samples each minibatch has. That depends on the seed, the pass and its number alone.

A dataset's samples are numbered by episode, and then by step.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rlrec.base.errors import UsageError

_DRAWN_AT_ONCE = 1 << 14
_GUIDE_SIZE = 1 << 16
_SHUFFLE_ROUNDS, _FEWEST_HALF_BITS = 8, 3
_FOR_SHUFFLING, _FOR_WEIGHTS, _FOR_CUTTING = range(3)


def _mixed(numbers: np.ndarray) -> np.ndarray:
    """Hashes each uint64 to one that looks random, as the generator SplitMix64 does."""
    mixed = numbers * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed ^= mixed >> np.uint64(shift)
        mixed *= np.uint64(factor)
    return np.asarray(mixed ^ (mixed >> np.uint64(31)))


def _keys(count: int, seed: list[int], *purpose: int) -> np.ndarray:
    return np.random.SeedSequence(seed, spawn_key=purpose).generate_state(count, np.uint64)


def _uniforms(keys: np.ndarray, serials: np.ndarray) -> np.ndarray:
    """Returns for each key a row of random numbers from 0 to 1, one for each serial number."""
    bits = _mixed(np.add.outer(keys, serials.astype(np.uint64)))
    return np.asarray((bits >> np.uint64(11)) * 2.0**-53)


class Draws:
    """Draws samples uniformly, with replacement and without end."""

    batch_count: int | None = None
    """The number of minibatches in a pass, if it has an end."""

    def __init__(self, counts: np.ndarray, size: int, seed: list[int]) -> None:
        """`counts` says for each episode how many of its first steps can begin a sample."""
        self.size, self._seed = size, seed
        self._batches_at_once = max(1, _DRAWN_AT_ONCE // size)
        self._ends = np.cumsum(counts)
        self._firsts, self.samples = self._ends - counts, int(self._ends[-1])
        # The episode of every 2**shift-th sample, which is that of most samples after it too.
        self._shift = (self.samples // max(_GUIDE_SIZE, len(counts))).bit_length()
        self._guide = self._ends.searchsorted(np.arange(0, self.samples, 1 << self._shift), "right")

    def batches(self, pass_number: int, first: int, stride: int) -> Iterator[np.ndarray]:
        """Yields the samples of every `stride`-th minibatch of a pass, from the `first` on."""
        rng = np.random.Generator(np.random.PCG64(self._seed).jumped(pass_number))
        shape = self._batches_at_once, self.size
        blocks = (rng.integers(self.samples, size=shape) for _ in itertools.count())
        return itertools.islice(itertools.chain.from_iterable(blocks), first, None, stride)

    def at_random(self, for_group: np.ndarray, for_sample: np.ndarray) -> np.ndarray:
        """Returns a sample, drawn with replacement, for each pair of numbers from 0 to 1."""
        return np.asarray(for_sample * self.samples, np.int64)

    def locate(self, samples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the episode and the step at which each sample begins."""
        episodes = self._guide.take(samples >> self._shift)
        later = np.flatnonzero(samples >= self._ends.take(episodes))
        episodes[later] = self._ends.searchsorted(samples[later], "right")
        return episodes, samples - self._firsts.take(episodes)

    def uniforms(self, count: int, pass_number: int, serials: np.ndarray) -> np.ndarray:
        """Returns `count` more random numbers for the samples at these places in a pass."""
        return _uniforms(_keys(count, self._seed, _FOR_CUTTING, pass_number), serials)


class Groups(NamedTuple):
    """Samples in groups, each with a weight. A group is made of stretches of samples."""

    weights: np.ndarray
    group_of: np.ndarray
    """For each stretch, the index of its group. The stretches cover all samples, in order."""
    sizes: np.ndarray
    """For each stretch, the number of its samples."""

    def totals(self) -> np.ndarray:
        """Returns the number of samples in each group."""
        return np.bincount(self.group_of, self.sizes, len(self.weights)).astype(np.int64)


class WeightedDraws(Draws):
    """Draws like `Draws`, but gives each group its share of every minibatch."""

    def __init__(self, counts: np.ndarray, size: int, seed: list[int], groups: Groups) -> None:
        super().__init__(counts, size, seed)
        totals = groups.totals()
        drawn = np.flatnonzero((groups.weights > 0) & (totals > 0))
        shares = np.cumsum(groups.weights[drawn] / groups.weights[drawn].max())
        self._borders = shares[:-1] / shares[-1]
        self._totals, self._group_firsts = totals[drawn], (np.cumsum(totals) - totals)[drawn]
        # With the stretches sorted by group, a group's samples are one range.
        order = np.argsort(groups.group_of, kind="stable")
        self._stretch_ends = np.cumsum(groups.sizes[order])
        self._stretch_shifts = np.cumsum(groups.sizes)[order] - self._stretch_ends

    def batches(self, pass_number: int, first: int, stride: int) -> Iterator[np.ndarray]:
        keys, places = _keys(3, self._seed, _FOR_WEIGHTS, pass_number), np.arange(self.size)
        for start in itertools.count(first, stride * self._batches_at_once):
            numbers = start + stride * np.arange(self._batches_at_once)
            serials = numbers[:, None] * self.size + places
            in_slice, for_sample, for_order = _uniforms(keys, serials)
            # One sample from each of `size` equal slices of the weights, in a random order.
            yield from self.at_random((for_order.argsort() + in_slice) / self.size, for_sample)

    def at_random(self, for_group: np.ndarray, for_sample: np.ndarray) -> np.ndarray:
        groups = self._borders.searchsorted(for_group, "right")
        places = self._group_firsts[groups] + (for_sample * self._totals[groups]).astype(np.int64)
        return np.asarray(
            places + self._stretch_shifts[self._stretch_ends.searchsorted(places, "right")]
        )


class EpochDraws(Draws):
    """Gives each sample to one rank, once in each epoch. The order is worked out, and not held."""

    def __init__(
        self, counts: np.ndarray, size: int, seed: int, epochs: int, rank: int, world_size: int
    ) -> None:
        super().__init__(counts, size, [rank, seed])
        self._common_seed, self._rank, self._world_size = [seed], rank, world_size
        self._own = len(range(rank, self.samples, world_size))
        self._in_an_epoch = -(-self.samples // (size * world_size))
        self.batch_count: int = epochs * self._in_an_epoch
        if self.samples // world_size < self._in_an_epoch:
            raise UsageError(
                f"{self.samples:,} samples cannot give {world_size:,} ranks equally many batches "
                f"of at most {size:,}. Raise batch_size, or lower world_size."
            )

    def batches(self, pass_number: int, first: int, stride: int) -> Iterator[np.ndarray]:
        while first < self.batch_count:
            epoch, within = divmod(first, self._in_an_epoch)
            numbers = range(within, self._in_an_epoch, stride)[: self._batches_at_once]
            places = [np.arange(self._start_of(n), self._start_of(n + 1)) for n in numbers]
            keys = _keys(_SHUFFLE_ROUNDS, self._common_seed, _FOR_SHUFFLING, pass_number, epoch)
            samples = self._shuffled(np.concatenate(places) * self._world_size + self._rank, keys)
            yield from np.split(samples, np.cumsum(list(map(len, places[:-1])), dtype=int))
            first += stride * len(numbers)

    def _start_of(self, batch: int) -> int:
        """Returns how many of this rank's samples of an epoch come before a minibatch.

        A last minibatch that would be empty takes a sample from the one before it.
        """
        return min(batch * self.size, self._own - (batch < self._in_an_epoch))

    def _shuffled(self, places: np.ndarray, keys: np.ndarray) -> np.ndarray:
        """Returns the samples at these places of the permutation that the keys choose.

        A Feistel network permutes all the numbers of some length in bits. A result that is too
        large for a sample goes through it again.
        """
        half = max(_FEWEST_HALF_BITS, ((self.samples - 1).bit_length() + 1) // 2)
        bits, mask = np.uint64(half), np.uint64((1 << half) - 1)
        samples, outside = places.astype(np.uint64), np.arange(len(places))
        while len(outside):
            left, right = samples[outside] >> bits, samples[outside] & mask
            for key in keys:
                left, right = right, left ^ (_mixed(right + key) & mask)
            samples[outside] = left << bits | right
            outside = outside[samples[outside] >= self.samples]
        return samples.astype(np.int64)


class Drawn(NamedTuple):
    """The samples of some minibatches, end to end."""

    episodes: np.ndarray
    steps: np.ndarray
    draws: Draws
    pass_number: int
    batch_numbers: range
    sizes: list[int]
    """The number of samples in each of the minibatches."""

    @classmethod
    def of(
        cls, draws: Draws, batches: list[np.ndarray], pass_number: int, numbers: range
    ) -> "Drawn":
        located = draws.locate(np.concatenate(batches))
        return cls(*located, draws, pass_number, numbers, list(map(len, batches)))

    def uniforms(self, count: int) -> np.ndarray:
        """Returns `count` rows of random numbers from 0 to 1, with a column for each sample."""
        firsts = (
            np.multiply(self.batch_numbers, self.draws.size) - np.cumsum(self.sizes) + self.sizes
        )
        serials = np.repeat(firsts, self.sizes) + np.arange(len(self.steps))
        return self.draws.uniforms(count, self.pass_number, serials)
