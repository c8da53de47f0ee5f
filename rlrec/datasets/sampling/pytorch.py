"""Minibatches for PyTorch's DataLoader."""

from collections.abc import Iterator

import numpy as np

from rlrec.base.optional import require
from rlrec.base.tree import map_leaves
from rlrec.datasets.sampling.batches import Batches
from rlrec.datasets.sampling.cutters import Minibatch

torch = require("torch", "TorchBatches")


_MAX_WORKERS = 1024
_PASS_BITS = 32


class TorchBatches(torch.utils.data.IterableDataset):  # type: ignore[name-defined,misc]
    """Minibatches as tensors, for `DataLoader(..., batch_size=None)`.

    Any number of workers gives the same minibatches.

    Args:
        batches: What `Dataset.transitions` or `Dataset.windows` returned.
    """

    def __init__(self, batches: Batches) -> None:
        self._batches = batches
        # Shared, since a DataLoader gives its workers new copies of this object for each pass.
        self._last_passes = torch.zeros(_MAX_WORKERS, dtype=torch.int64).share_memory_()

    def __iter__(self) -> Iterator[Minibatch]:
        worker = torch.utils.data.get_worker_info()
        index, count = (worker.id, worker.num_workers) if worker else (0, 1)
        # The workers that a DataLoader starts together have seeds that count up from one number.
        team = (worker.seed - index) % 2**30 + 1 if worker else 0
        batches = self._batches.share(self._next_pass(index % _MAX_WORKERS, team), index, count)
        return (map_leaves(_to_tensor, batch) for batch in batches)

    def _next_pass(self, worker: int, team: int) -> int:
        """Returns the number of the pass over the data that this DataLoader worker is to serve.

        It joins the pass that others of its `team`, the workers started with it, have begun, or
        else begins a new one. A worker notes its team and its count of passes in one number, so
        that no lock is needed.
        """
        teams, counts = np.divmod(self._last_passes.numpy().copy(), 1 << _PASS_BITS)
        latest = int(counts.max())
        has_begun = counts[worker] < latest and (teams[counts == latest] == team).all()
        count = latest if has_begun else latest + 1
        self._last_passes[worker] = team << _PASS_BITS | count
        return count - 1


def _to_tensor(values: np.ndarray) -> object:
    return values.tolist() if values.dtype == object else torch.from_numpy(values)
