"""An endless stream of minibatches, and where their rows are served from."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from rlrec.base.cache import cache_folder
from rlrec.base.checks import one_of, whole_number
from rlrec.base.errors import RlrecError, UsageError
from rlrec.base.types import PathLike
from rlrec.datasets.contents import Contents
from rlrec.datasets.sampling.arrays import ColumnArrays, free_bytes
from rlrec.datasets.sampling.cutters import BatchAt, Cutter, Locate, Minibatch
from rlrec.datasets.sampling.stretches import Stretches
from rlrec.values.columns import SOURCES

MEMORY_BYTES = 2 << 30
SERVE = ("auto", "memory", "mmap", "stream")
# Indices are drawn and worked out for about this many samples at once.
_DRAWN_AT_ONCE = 1 << 14
_PIECES_IN_A_BUFFER = 4

# A rank gets stretches of neighbouring episodes, so that it reads few chunks that are not its own.
# It gets several, since a dataset's episodes may improve along the way.
_STRETCHES_FOR_EACH = 8


class Batches:
    """An endless stream of minibatches. Each `iter` starts a new pass, decided by the seed.

    The `cutter` says what a sample is: a transition or a window of steps.
    """

    def __init__(
        self,
        contents: Contents,
        cutter: Cutter,
        batch_size: int,
        seed: int,
        serve: str,
        memory: int,
        cache: PathLike | None,
        rank: int,
        world_size: int,
    ) -> None:
        one_of(serve, "serve", SERVE)
        self._size = whole_number(batch_size, "batch_size", 1, 1 << 24)
        self._seed = [whole_number(seed, "seed", 0, 2**64 - 1)]
        self._memory = whole_number(memory, "memory", 1)
        self._cache = cache_folder(cache)
        if not len(contents.view):
            raise RlrecError(f"{contents.place} has no episodes to sample from.")
        whole_number(rank, "rank", 0, whole_number(world_size, "world_size", 1) - 1)
        if world_size > 1:
            contents, self._seed = share_of(contents, rank, world_size), [rank, *self._seed]
        self._contents, self._cutter = contents, cutter
        self._starts = cutter.starts(contents)
        if not self._starts.any():
            raise RlrecError(
                f"No episode is long enough for one sample: the longest has "
                f"{contents.view.lengths.max():,} steps."
            )
        arrays = ColumnArrays(contents, self._cache)
        sizes = {paths: arrays.type_of(paths).row_bytes for paths in cutter.columns(contents)}
        self._step_bytes = sum(sizes.values())
        if serve == "auto" and self._step_bytes * contents.view.steps <= memory:
            serve = "memory"
        elif serve == "auto":
            uncached = sum(
                size for paths, size in sizes.items() if not arrays.file_of(paths).exists()
            )
            fits = 1.25 * uncached * contents.view.steps < free_bytes(self._cache)
            serve = "mmap" if fits else "stream"
        self.served_from = serve
        """Where the rows are served from: "memory", "mmap" or "stream"."""
        self._prepared: Locate | None = None
        self._passes = 0
        if serve != "stream":  # now, so that a DataLoader's workers share it
            self._prepare()

    def _prepare(self) -> Locate:
        """Loads the columns once, and returns the function that cuts minibatches from them."""
        if self._prepared is None:
            cache = self._cache if self.served_from == "mmap" else None
            self._prepared = self._cutter.prepare(ColumnArrays(self._contents, cache))
            self._contents.view.release()
        return self._prepared

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_prepared": None}

    def __iter__(self) -> Iterator[Minibatch]:
        self._passes += 1
        return self.share(self._passes - 1, 0, 1)

    def share(self, pass_number: int, index: int, count: int) -> Iterator[Minibatch]:
        """Yields one worker's part of a pass: every `count`-th minibatch from the `index`-th on."""
        rng = np.random.Generator(np.random.PCG64(self._seed).jumped(pass_number))
        if self.served_from == "stream":
            drawn = self._streamed(rng)
        else:
            drawn = self._drawn(self._prepare(), self._starts, rng)
        return (batch_at(row) for batch_at, row in itertools.islice(drawn, index, None, count))

    def _drawn(
        self,
        prepared: Locate,
        starts: np.ndarray,
        rng: np.random.Generator,
        skipped: int | np.ndarray = 0,
    ) -> Iterator[tuple[BatchAt, int]]:
        """Draws samples without end. For each minibatch it yields a builder and its argument.

        `starts` says how many steps of each episode, after `skipped` ones, can begin a sample.
        """
        ends, rows = np.cumsum(starts), max(1, _DRAWN_AT_ONCE // self._size)
        firsts = ends - starts - skipped
        while True:
            drawn = rng.integers(ends[-1], size=rows * self._size)
            order = drawn.argsort()  # searching in order is several times as fast
            episodes = np.empty_like(drawn)
            episodes[order] = ends.searchsorted(drawn[order], "right")
            steps = drawn - firsts[episodes]
            batch_at = prepared(episodes.reshape(rows, -1), steps.reshape(rows, -1))
            yield from zip(itertools.repeat(batch_at), range(rows))

    def _streamed(self, rng: np.random.Generator) -> Iterator[tuple[BatchAt, int]]:
        """Draws like `_drawn`, from a buffer of random episodes that is refilled as it is used."""
        longest = self._memory // self._step_bytes // _PIECES_IN_A_BUFFER
        stretches = Stretches(self._contents, self._starts, self._cutter.span, longest)
        groups = [np.arange(*group) for group in stretches.groups()]
        lengths = stretches.view.lengths
        while True:
            order = rng.permutation(len(groups))
            sizes = np.array([lengths[groups[each]].sum() for each in order]) * self._step_bytes
            buffer_of = (np.cumsum(sizes) - sizes) // self._memory
            for members in np.split(order, np.flatnonzero(np.diff(buffer_of)) + 1):
                chosen = np.concatenate([groups[each] for each in np.sort(members)])
                starts, skipped = stretches.starts[chosen], stretches.skipped[chosen]
                # Rounded at random, so that every sample is equally likely in the long run.
                if batches := int(starts.sum() / self._size + rng.random()):
                    prepared = self._cutter.prepare(stretches.arrays(chosen))
                    yield from itertools.islice(
                        self._drawn(prepared, starts, rng, skipped), batches
                    )
                    del prepared


def share_of(contents: Contents, rank: int, world_size: int) -> Contents:
    """Returns the episodes for one process of a distributed run, balanced by source and steps.

    If a source has fewer episodes than there are ranks, every rank draws from all the episodes.
    """
    view = contents.view
    if len(view) < world_size:
        raise UsageError(f"{len(view):,} episodes cannot be split among {world_size:,} ranks.")
    sources = view.column(SOURCES).values
    ranks = np.empty(len(view), np.int64)
    for source in np.unique(sources).tolist():
        if len(own := np.flatnonzero(sources == source)) < world_size:
            return contents
        steps = np.zeros(world_size, np.int64)
        stretches = np.array_split(own, min(len(own), world_size * _STRETCHES_FOR_EACH))
        for stretch in stretches:
            ranks[stretch] = neediest = steps.argmin()
            steps[neediest] += view.lengths[stretch].sum()
    return contents.select(ranks == rank)
