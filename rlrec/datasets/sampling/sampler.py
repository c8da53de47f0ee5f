"""A sampler: its options, its passes over a dataset, and the state from which a job goes on."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypedDict

import numpy as np

from rlrec.base.cache import cache_folder
from rlrec.base.checks import as_tuple, one_of, whole_number
from rlrec.base.errors import RlrecError, UsageError
from rlrec.base.types import PathLike
from rlrec.datasets.contents import Contents
from rlrec.datasets.sampling.cache import CACHE_BYTES
from rlrec.datasets.sampling.cutters import Cutter
from rlrec.datasets.sampling.draws import Draws, EpochDraws, WeightedDraws
from rlrec.datasets.sampling.serving import SERVE, Minibatch, Server, Serving
from rlrec.datasets.sampling.steps import Wanted
from rlrec.datasets.sampling.weights import Weights, groups_for
from rlrec.values.columns import SOURCES

MEMORY_BYTES = 2 << 30
# A rank gets stretches of neighbouring episodes, so that it reads few chunks that are not its own.
# It gets several, since a dataset's episodes may improve along the way.
_STRETCHES_FOR_EACH = 8
_MAX_IMBALANCE = 1.05


class SamplerOptions(TypedDict, total=False):
    """The options that every sampler takes. `Sampler` describes them."""

    seed: int
    epochs: int | None
    weights: Weights | None
    stack: int | None
    log_probs: bool
    values: bool
    extras: str | Sequence[str]
    infos: str | Sequence[str]
    cost_key: str | None
    serve: str
    memory: int
    cache: PathLike | None
    cache_limit: int
    rank: int
    world_size: int


@dataclass
class Position:
    """Which minibatch of which pass comes next."""

    pass_number: int
    batch: int
    has_ended: bool = False


class PassCounter:
    """Says where each new pass over a sampler begins."""

    _upcoming = (0, 0)

    def is_used_by_workers(self) -> bool:
        return False

    def go_to(self, position: Position) -> None:
        self._upcoming = position.pass_number, position.batch

    def begin(self) -> Position:
        position = Position(*self._upcoming)
        self.go_to(Position(position.pass_number + 1, 0))
        return position


class Sampler:
    """The minibatches that `Dataset.transitions`, `windows` or `chunks` returns.

    Each `iter` starts a new pass. Those three methods take all the arguments from `seed` on.

    Args:
        contents: The dataset's episodes.
        cutter: The kind of sample.
        batch_size: The number of samples in a minibatch.
        seed: The seed that decides every minibatch of every pass.
        epochs: How often a pass visits each sample. By default it draws without end.
        weights: The share of each minibatch for each source, as a list. {"task": {TASK: WEIGHT}}
            and {"episode": [...]} weigh those. "source", "task" or "episode" gives equal shares.
        stack: How many observations to stack, as the filter of that name does.
        log_probs: Whether to add the stored log-probabilities of the actions.
        values: Whether to add the policy's stored values.
        extras: The keys of the policy's further outputs to add.
        infos: The keys of the infos to add.
        cost_key: The key of the info that has each step's cost. By default the one that the
            dataset was recorded with, or else "cost".
        serve: Where rows come from: "memory", "stream" (the compressed chunks) or "mmap" (a cache
            on disk). "auto" is "memory" if they fit. If not, it is "stream", or "mmap" if `cache`
            is given.
        memory: The bytes of memory that "auto" and "stream" may use.
        cache: The folder for "mmap". By default $RLREC_CACHE, or else ~/.cache/rlrec.
        cache_limit: The most bytes in that folder. The copies unused for longest make room.
        rank: The index of this process in a distributed run.
        world_size: The number of processes in that run.
    """

    def __init__(
        self,
        contents: Contents,
        cutter: Cutter,
        batch_size: int,
        *,
        seed: int = 0,
        epochs: int | None = None,
        weights: Weights | None = None,
        stack: int | None = None,
        log_probs: bool = False,
        values: bool = False,
        extras: str | Sequence[str] = (),
        infos: str | Sequence[str] = (),
        cost_key: str | None = None,
        serve: str = "auto",
        memory: int = MEMORY_BYTES,
        cache: PathLike | None = None,
        cache_limit: int = CACHE_BYTES,
        rank: int = 0,
        world_size: int = 1,
    ) -> None:
        self._serving = Serving(
            one_of(serve, "serve", SERVE),
            whole_number(memory, "memory", 1),
            _cache_folder(cache),
            cache is not None,
            whole_number(cache_limit, "cache_limit", 0),
        )
        self._wanted = Wanted(stack, log_probs, values, as_tuple(extras), as_tuple(infos), cost_key)
        size = whole_number(batch_size, "batch_size", 1, 1 << 24)
        seed = whole_number(seed, "seed", 0, 2**64 - 1)
        world_size = whole_number(world_size, "world_size", 1)
        rank = whole_number(rank, "rank", 0, world_size - 1)
        if epochs is not None and weights is not None:
            raise UsageError("epochs visits all samples equally often. Drop it, or drop weights.")
        counts = _sample_counts(contents, cutter)
        self._settings = {
            "episodes": len(counts), "samples": int(counts.sum()), "seed": seed,
            "batch_size": size, "world_size": world_size, "in_epochs": epochs is not None,
            "weighted": weights is not None, "kind": type(cutter).__name__.lower(),
        }  # fmt: skip
        self._indices, own_seed = np.arange(len(counts)), [rank, seed] if world_size > 1 else [seed]
        self._draws: Draws
        if epochs is not None:
            epochs = whole_number(epochs, "epochs", 1, 1 << 32)
            self._draws = EpochDraws(counts, size, seed, epochs, rank, world_size)
        elif weights is not None:
            groups = groups_for(contents, counts, weights)
            self._draws = WeightedDraws(counts, size, own_seed, groups)
        else:
            if world_size > 1 and not cutter.has_goals:
                self._indices = _episodes_of_rank(contents, counts, rank, world_size)
                contents, counts = contents.select(self._indices), counts[self._indices]
            self._draws = Draws(counts, size, own_seed)
        self._contents, self._cutter = contents, cutter
        self._counter, self._loaded = PassCounter(), Position(0, 0)
        self._loaders_counter: PassCounter | None = None
        """Counts the passes of every `TorchBatches` around this sampler."""
        self._latest: Position | None = None
        self._server: Server | None = None
        self.served_from = self._served().served_from  # now, so that forked workers share the rows
        """Where the rows are served from: "memory", "mmap" or "stream"."""
        self._serving = replace(self._serving, serve=self.served_from)

    def _served(self) -> Server:
        if self._server is None:
            self._server = Server(
                self._contents,
                self._indices,
                self._cutter,
                self._wanted,
                self._draws,
                self._serving,
            )
        return self._server

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_server": None}

    def __iter__(self) -> Iterator[Minibatch]:
        return self._batches_from(self._counter.begin(), 1)

    def _batches_from(self, position: Position, stride: int) -> Iterator[Minibatch]:
        self._latest = position
        batches = self._served().batches(position.pass_number, position.batch, stride)
        return _followed(batches, position, stride)

    def __len__(self) -> int:
        if self._draws.batch_count is None:
            raise TypeError("This sampler draws without end. Give it epochs=N for a length.")
        return self._draws.batch_count

    def __bool__(self) -> bool:
        return True

    def state_dict(self) -> dict[str, Any]:
        """Returns where the latest pass has got to, as a small dict that JSON can hold."""
        if self._loaders_counter and self._loaders_counter.is_used_by_workers():
            raise UsageError(
                "A DataLoader's workers draw from this sampler, so it cannot tell which batch "
                "comes next. Use torchdata's StatefulDataLoader, and save that one's state_dict."
            )
        latest = self._latest or self._loaded
        return self._state_at(Position(latest.pass_number + 1, 0) if latest.has_ended else latest)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next pass go on with the minibatch after those that a state had given.

        Args:
            state: What `state_dict` returned, on any rank of a sampler that draws alike.
        """
        self._loaded, self._latest = self._position_in(state), None
        for counter in filter(None, [self._counter, self._loaders_counter]):
            counter.go_to(self._loaded)

    def _state_at(self, position: Position) -> dict[str, Any]:
        return {"pass": position.pass_number, "batch": position.batch} | self._settings

    def _position_in(self, state: Mapping[str, Any]) -> Position:
        if not isinstance(state, Mapping) or not state.keys() >= {"pass", "batch", *self._settings}:
            raise UsageError(f"Give what a sampler's state_dict returned, not {state!r:.60}.")
        for name, own in self._settings.items():
            if state[name] != own:
                raise UsageError(
                    f"The state is that of a sampler whose {name} is {state[name]}, and here it is "
                    f"{own}. Make the sampler as it was, or start without the state."
                )
        return Position(
            whole_number(state["pass"], "pass", 0), whole_number(state["batch"], "batch", 0)
        )


def _cache_folder(cache: PathLike | None) -> Path:
    if not isinstance(cache, str | os.PathLike | None) or (cache and os.path.isfile(cache)):
        raise UsageError(f"cache takes the path of a folder, not {cache!r}.")
    return cache_folder(cache)


def _followed(batches: Iterator[Minibatch], position: Position, stride: int) -> Iterator[Minibatch]:
    """Yields the minibatches, and keeps `position` at the next one."""
    for batch in batches:
        position.batch += stride
        yield batch
    position.has_ended = True


def _sample_counts(contents: Contents, cutter: Cutter) -> np.ndarray:
    """Returns how many samples each episode has. Raises if there is none at all."""
    if not len(contents.view):
        raise RlrecError(f"{contents.place} has no episodes to sample from.")
    if not (counts := cutter.sample_counts(contents)).any():
        raise RlrecError(
            f"No episode is long enough for one sample: the longest has "
            f"{contents.view.lengths.max():,} steps."
        )
    return counts


def _episodes_of_rank(
    contents: Contents, counts: np.ndarray, rank: int, world_size: int
) -> np.ndarray:
    """Returns the episodes for one process of a distributed run. `counts` has each one's samples.

    Ranks draw equally often, so if they cannot have about equally many samples of each source,
    every rank gets all the episodes.
    """
    sources, ranks = contents.view.column(SOURCES).values, np.empty(len(counts), np.int64)
    for source in np.unique(sources).tolist():
        own, samples = np.flatnonzero(sources == source), np.zeros(world_size, np.int64)
        stretches = np.array_split(own, min(len(own), world_size * _STRETCHES_FOR_EACH))
        for stretch in sorted(stretches, key=lambda each: -counts[each].sum()):
            ranks[stretch] = neediest = samples.argmin()
            samples[neediest] += counts[stretch].sum()
        if samples.max() > _MAX_IMBALANCE * samples.min():
            return np.arange(len(counts))
    return np.flatnonzero(ranks == rank)
