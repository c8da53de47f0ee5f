"""How many rows a chunk of frames gets: few, so that one is quick to read, if that costs little."""

import numpy as np

from rlrec.datasets.table import WIDE_ROW_BYTES
from rlrec.datasets.view import View
from rlrec.stores.store import ArraySpec, StoreWriter
from rlrec.values.columns import OBSERVATIONS, final_path, paths_under
from rlrec.values.schema import step_paths

MAX_GROWTH = 1.2
"""The most that a column's samples may take in small chunks, as a multiple of their size in large.

The rest of the column can compress differently, and a dataset is to grow by a quarter at most.
"""
MIN_CHUNK_BYTES = 1 << 16
"""Below this, the fixed costs of each chunk slow down recording."""
_INDEX_BYTES = 16
_MAX_SAMPLES, _CHUNKS_FOR_A_SAMPLE = 8, 32


def choose_chunk_rows(view: View, store: StoreWriter) -> dict[str, int]:
    """Returns the rows of a chunk for each step column with wide rows, by compressing samples.

    Final observations get that of their observations.
    """
    chosen = {
        path: _fewest_rows(view, path, store)
        for path in step_paths(view.schema)
        if view.schema[path].row_bytes >= WIDE_ROW_BYTES and not view.schema[path].is_text
    }
    observed = paths_under(chosen, OBSERVATIONS)
    return chosen | {final_path(path): min(chosen[path], len(view)) for path in observed}


def _fewest_rows(view: View, path: str, store: StoreWriter) -> int:
    kind = view.schema[path]
    most = ArraySpec((view.steps, *kind.shape), kind.numpy_dtype).most_chunk_rows
    fewest = -(-MIN_CHUNK_BYTES // kind.row_bytes)
    if most <= fewest or most == view.steps:
        return most
    count = min(_MAX_SAMPLES, 1 + view.steps // most // _CHUNKS_FOR_A_SAMPLE)
    starts = ((np.arange(count) + 0.5) / count * (view.steps - most)).astype(int).tolist()
    samples = [view.read_steps(start, start + most, [path])[path].values for start in starts]

    def stored_bytes(rows: int) -> int:
        return sum(
            _INDEX_BYTES + len(store.compress(sample[first : first + rows]))
            for sample in samples
            for first in range(0, most, rows)
        )

    limit, chosen = MAX_GROWTH * stored_bytes(most), most
    if stored_bytes(fewest) <= limit:
        return fewest
    while (half := -(-chosen // 2)) > fewest and stored_bytes(half) <= limit:
        chosen = half
    return chosen
