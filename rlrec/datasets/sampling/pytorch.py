"""Minibatches for PyTorch's DataLoader."""

from collections.abc import Iterator
from typing import Any

from rlrec.base.optional import require
from rlrec.base.tree import map_leaves
from rlrec.datasets.sampling.batches import Batch, Batches

torch = require("torch", "TorchBatches")


class TorchBatches(torch.utils.data.IterableDataset):  # type: ignore[name-defined]
    """For `DataLoader(..., batch_size=None)`. Any number of workers gives the same batches."""

    def __init__(self, batches: Batches) -> None:
        self._batches = batches

    def __iter__(self) -> Iterator[Batch]:
        worker = torch.utils.data.get_worker_info()
        share = (worker.id, worker.num_workers) if worker else (0, 1)
        return (map_leaves(_to_tensor, batch) for batch in self._batches.share(*share))


def _to_tensor(values: Any) -> Any:
    return values.tolist() if values.dtype == object else torch.from_numpy(values)
