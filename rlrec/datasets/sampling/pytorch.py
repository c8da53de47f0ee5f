"""Samplers for PyTorch's DataLoader: a stream of minibatches, and single samples by index."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from rlrec.base.errors import UsageError
from rlrec.base.optional import require
from rlrec.base.tree import map_leaves
from rlrec.datasets.sampling.sampler import PassCounter, Position, Sampler
from rlrec.datasets.sampling.serving import Minibatch

torch = require("torch", "Feeding a DataLoader")

_MAX_WORKERS = 1024
_PASS_BITS = 32


class TorchBatches(torch.utils.data.IterableDataset):  # type: ignore[name-defined,misc]
    """Minibatches as tensors, for `DataLoader(..., batch_size=None)` or a `StatefulDataLoader`.

    Any number of workers gives the same minibatches.

    Args:
        batches: What `Dataset.transitions`, `windows` or `chunks` returned.
    """

    def __init__(self, batches: Sampler) -> None:
        self._sampler = _checked(batches)
        counter = batches._loaders_counter
        if not isinstance(counter, _SharedPassCounter):
            counter = batches._loaders_counter = _SharedPassCounter(batches._loaded)
        self._counter = counter

    def __iter__(self) -> "_Pass":
        return _Pass(self._sampler, self._counter)

    def __len__(self) -> int:
        return len(self._sampler)

    def __bool__(self) -> bool:
        return True


class TorchSamples(torch.utils.data.Dataset):  # type: ignore[name-defined,misc]
    """A sampler's samples as a map-style dataset, in the order of their episodes and steps.

    Args:
        batches: What `Dataset.transitions`, `windows` or `chunks` returned. Its batch size and its
            seed do not matter. Goals are seeded by PyTorch's generator.
    """

    def __init__(self, batches: Sampler) -> None:
        self._sampler, settings = _checked(batches), batches._settings
        if settings["weighted"] or settings["in_epochs"] or settings["world_size"] != 1:
            raise UsageError(
                "With TorchSamples, the DataLoader's own sampler chooses the samples. Drop "
                "weights, epochs and world_size, or use TorchBatches."
            )

    def __len__(self) -> int:
        return self._sampler._draws.samples

    def __getitem__(self, index: int) -> Minibatch:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Minibatch]:
        """Returns several samples, which a DataLoader asks for so that they are read together."""
        numbers = np.array(list(map(operator.index, indices)), np.int64)
        if len(outside := numbers[(numbers < -len(self)) | (numbers >= len(self))]):
            raise IndexError(f"There is no sample {outside[0]}: there are {len(self):,}.")
        seed = int(torch.randint(1 << 62, ())) if self._sampler._cutter.has_goals else 0
        batch = map_leaves(_to_tensor, self._sampler._served().batch_of(numbers % len(self), seed))
        return [map_leaves(operator.itemgetter(row), batch) for row in range(len(numbers))]


class _Pass:
    """One worker's part of a pass, with the state that a `StatefulDataLoader` saves."""

    def __init__(self, sampler: Sampler, counter: "_SharedPassCounter") -> None:
        worker, self._sampler, self._counter = torch.utils.data.get_worker_info(), sampler, counter
        self._stride: int = worker.num_workers if worker else 1
        self._position = counter.begin()
        self._position.batch += worker.id if worker else 0
        self._batches = sampler._batches_from(self._position, self._stride)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Minibatch:
        return dict(map_leaves(_to_tensor, next(self._batches)))

    def state_dict(self) -> dict[str, Any]:
        return self._sampler._state_at(self._position)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._position = self._sampler._position_in(state)
        self._counter.note(self._position.pass_number + 1)
        self._batches = self._sampler._batches_from(self._position, self._stride)


class _SharedPassCounter(PassCounter):
    """Counts passes in shared memory, since a DataLoader's workers get new copies for each pass.

    A worker notes its count of passes and its team, the workers started with it, in one number, so
    that no lock is needed. With the counts [2, 2], the first worker to begin notes 3. The other
    then finds [3, 2], and joins pass 3, since its own team noted that.
    """

    def __init__(self, position: Position) -> None:
        self._notes = torch.zeros(_MAX_WORKERS, dtype=torch.int64).share_memory_()
        self._resumed = torch.zeros(2, dtype=torch.int64).share_memory_()
        self.go_to(position)

    def is_used_by_workers(self) -> bool:
        return bool((self._notes >> _PASS_BITS).any())

    def go_to(self, position: Position) -> None:
        self._notes[:] = self._resumed[0] = position.pass_number
        self._resumed[1] = position.batch

    def begin(self) -> Position:
        """Joins the pass that others of this worker's team have begun, or else begins a new one."""
        worker, team = _worker_and_team()
        teams, counts = np.divmod(self._notes.numpy().copy(), 1 << _PASS_BITS)
        latest = int(counts.max())
        has_begun = counts[worker] < latest and (teams[counts == latest] == team).all()
        self.note(count := latest if has_begun else latest + 1)
        resumed_pass, batch = self._resumed.tolist()
        return Position(count - 1, batch if count - 1 == resumed_pass else 0)

    def note(self, count: int) -> None:
        """Notes how many passes this worker has begun."""
        worker, team = _worker_and_team()
        self._notes[worker] = team << _PASS_BITS | count


def _worker_and_team() -> tuple[int, int]:
    # The workers that a DataLoader starts together have seeds that count up from one number.
    worker = torch.utils.data.get_worker_info()
    return (worker.id % _MAX_WORKERS, (worker.seed - worker.id) % 2**30 + 1) if worker else (0, 0)


def _checked(batches: object) -> Sampler:
    if not isinstance(batches, Sampler):
        raise UsageError(f"Give a sampler, such as dataset.transitions(256), not {batches!r:.60}.")
    return batches


def _to_tensor(values: np.ndarray) -> object:
    return values.tolist() if values.dtype == object else torch.from_numpy(values)
