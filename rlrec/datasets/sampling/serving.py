"""Where the rows of minibatches come from: memory, a cache, or the compressed chunks.

A stream reads in rounds. A round has as many minibatches as fit in its memory, and decompresses
each chunk that they need once. The next round is read while this one is used.
"""

import atexit
import copy
import itertools
import queue
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from rlrec.base.errors import RlrecError, warn
from rlrec.base.tree import Tree, map_leaves
from rlrec.base.wording import size
from rlrec.datasets.contents import Contents
from rlrec.datasets.sampling.cache import Cache
from rlrec.datasets.sampling.columns import READING, Cut, Rows, SampledColumn, samples_at
from rlrec.datasets.sampling.cutters import Cutter
from rlrec.datasets.sampling.draws import Drawn, Draws
from rlrec.datasets.sampling.steps import Steps, Wanted
from rlrec.datasets.table import WIDE_ROW_BYTES
from rlrec.values.columns import SOURCES

Minibatch = dict[str, Tree]
SERVE = ("auto", "memory", "mmap", "stream")
_INDICES_AT_ONCE = 1 << 17
"""How many row numbers are worked out in one go, if the rows are at hand."""
_BYTES_OF_AN_INDEX = 32
"""What a row number takes in a stream, with the copies that sorting it needs."""
_HELD_SHARE = 4
"""A stream holds narrow columns whole, in one part in this many of its memory."""
_PIECE_BYTES = 1 << 24
_ROUND_GROWTH = 4
"""Rounds start with one minibatch and grow by this factor, so that the first comes at once."""

Item = TypeVar("Item")


@dataclass(frozen=True)
class Serving:
    """A sampler's options on where its rows come from."""

    serve: str
    memory: int
    cache: Path
    is_cache_named: bool
    cache_limit: int


class Server:
    """Builds the minibatches of drawn samples. It reads through its own copy of the dataset."""

    def __init__(
        self,
        contents: Contents,
        indices: np.ndarray,
        cutter: Cutter,
        wanted: Wanted,
        draws: Draws,
        serving: Serving,
    ) -> None:
        """`indices` has, for each of the episodes, its index in the dataset that the user has."""
        contents = replace(contents, view=copy.deepcopy(contents.view), parts=())
        self._view, self._indices, self._draws = contents.view, indices, draws
        self._sources = contents.view.column(SOURCES).values.astype(np.int64)
        self._cut_rows = cutter.prepare(Steps(contents, wanted), contents)
        sample = _leaves(self._cut(Drawn.of(draws, [np.zeros(1, np.int64)], 0, range(1))))
        rows = [each for each in sample if isinstance(each, Rows)]
        columns = list(dict.fromkeys(each.column for each in rows))
        self.served_from = _load(contents, columns, serving)
        self._view.release()
        streamed = [each for each in rows if each.column.whole is None]
        self._indices_of_a_sample = sum(getattr(each, "indices", each).size for each in sample)
        self._bytes_of_a_sample = _BYTES_OF_AN_INDEX * self._indices_of_a_sample + sum(
            each.indices.size * each.column.kind.row_bytes for each in streamed
        )
        self._is_streaming = bool(streamed)
        self._memory = serving.memory - sum(c.bytes for c in columns if c.whole is not None)

    def batches(self, pass_number: int, first: int, stride: int) -> Iterator[Minibatch]:
        """Yields every `stride`-th minibatch of a pass, in one `stride`-th of the memory."""

        def rounds(stop: threading.Event) -> Iterator[tuple[Cut, list[int]]]:
            samples, number = self._draws.batches(pass_number, first, stride), first
            for count in self._round_sizes(stride):
                if not (batches := list(itertools.islice(samples, count))):
                    return
                numbers = range(number, number := number + stride * len(batches), stride)
                drawn = Drawn.of(self._draws, batches, pass_number, numbers)
                yield self._fetched(drawn, stop), drawn.sizes

        each = (
            _read_ahead(rounds, self._release) if self._is_streaming else rounds(threading.Event())
        )
        for cut, sizes in each:
            for span in itertools.pairwise(itertools.accumulate(sizes, initial=0)):
                yield samples_at(cut, slice(*span))
            del cut

    def batch_of(self, samples: np.ndarray, pass_number: int) -> Minibatch:
        """Returns the minibatch of these samples. `pass_number` seeds their goals."""
        drawn = Drawn.of(self._draws, [samples], pass_number, range(1))
        return dict(samples_at(self._fetched(drawn, threading.Event()), slice(None)))

    def _round_sizes(self, workers: int) -> Iterator[int]:
        """Returns, without end, how many minibatches to cut in each round."""
        if not self._is_streaming:
            count = _INDICES_AT_ONCE // (self._indices_of_a_sample * self._draws.size)
            return itertools.repeat(max(1, count))
        most = self._memory // workers // 2 // (self._bytes_of_a_sample * self._draws.size)
        growing = (_ROUND_GROWTH**power for power in itertools.count())
        smaller = itertools.takewhile(lambda count: count < most, growing)
        return itertools.chain(smaller, itertools.repeat(max(1, most)))

    def _cut(self, drawn: Drawn) -> Cut:
        return {
            "timesteps": drawn.steps,
            **self._cut_rows(drawn),
            "episode_indices": self._indices.take(drawn.episodes),
            "sources": self._sources.take(drawn.episodes),
        }

    def _fetched(self, drawn: Drawn, stop: threading.Event) -> Cut:
        """Returns the cut of some samples, with the values of all its `Rows` at hand."""
        cut, wanted = self._cut(drawn), defaultdict[SampledColumn, list[np.ndarray]](list)
        for leaf in _leaves(cut):
            if isinstance(leaf, Rows) and leaf.column.whole is None:
                wanted[leaf.column].append(leaf.indices.ravel())
        read, piece_bytes = {}, min(_PIECE_BYTES, self._memory // 8)
        for column, parts in wanted.items():
            rows, places = np.unique(np.concatenate(parts), return_inverse=True)
            places_of_parts = np.split(places, np.cumsum(list(map(len, parts))))
            read[column] = column.gather(rows, piece_bytes, stop), iter(places_of_parts)

        def with_values(leaf: Any) -> Any:
            if not isinstance(leaf, Rows):
                return leaf
            if leaf.column not in read:
                return leaf._replace(values=leaf.column.whole)
            values, places = read[leaf.column]
            return leaf._replace(values=values, indices=next(places).reshape(leaf.indices.shape))

        return dict(map_leaves(with_values, cut))

    def _release(self) -> None:
        with READING:
            self._view.release()


def _leaves(cut: Cut) -> list[Any]:
    leaves: list[Any] = []
    map_leaves(leaves.append, cut)
    return leaves


def _load(contents: Contents, columns: list[SampledColumn], serving: Serving) -> str:
    """Holds or maps the columns that are not to be streamed, and returns the way of serving."""
    serve, memory = serving.serve, serving.memory
    if serve == "auto" and sum(column.bytes for column in columns) <= memory:
        serve = "memory"
    elif serve == "auto":
        serve = "mmap" if serving.is_cache_named else "stream"
    if serve == "mmap":
        if (cache := Cache(serving.cache, serving.cache_limit, contents, columns)).has_room():
            cache.map()
        else:
            serve = "stream"
            warn(
                f"{contents.place} takes {size(cache.bytes)} uncompressed, which is more than "
                f"cache_limit ({size(serving.cache_limit)}) or the disk of {serving.cache} has "
                "room for. The same batches are read from its compressed chunks."
            )
    room = memory // _HELD_SHARE
    for column in sorted(columns, key=lambda column: column.bytes):
        is_small = column.kind.row_bytes < WIDE_ROW_BYTES and (room := room - column.bytes) >= 0
        if column.whole is None and (serve != "stream" or is_small):
            column.hold()
    return serve


def _read_ahead(
    make: Callable[[threading.Event], Iterator[Item]], finish: Callable[[], None]
) -> Iterator[Item]:
    """Yields the items of `make(stop)`, which a thread keeps one ahead, and then calls `finish`.

    `stop` is set once no more are wanted.
    """
    stop, may_go_on = threading.Event(), threading.Semaphore()
    results: queue.SimpleQueue[Item | BaseException] = queue.SimpleQueue()

    def run() -> None:
        try:
            items = make(stop)
            while may_go_on.acquire() and not stop.is_set():
                results.put(next(items))
        except BaseException as error:
            results.put(error)
        finally:
            finish()
            atexit.unregister(stop_and_wait)

    def stop_and_wait() -> None:
        """Ends the thread before the interpreter, which could kill it inside HDF5."""
        stop.set()
        may_go_on.release()
        thread.join()

    thread = threading.Thread(target=run, name="rlrec read-ahead", daemon=True)
    atexit.register(stop_and_wait)
    thread.start()
    try:
        while thread.is_alive() or not results.empty():
            if isinstance(result := results.get(), StopIteration):
                return
            if isinstance(result, BaseException):
                raise result
            may_go_on.release()
            yield result
            del result
        raise RlrecError("A pass over a stream cannot go on in a forked process. Call iter again.")
    finally:
        stop.set()
        may_go_on.release()
