"""The flat columns and the next observations, in one npz file that needs no pickle."""

from collections.abc import Iterator

import numpy as np

from rlrec.datasets.manifest import mask_name
from rlrec.datasets.outcomes import Outcomes
from rlrec.datasets.view import BLOCK_BYTES, View
from rlrec.formats.exchange import PROVENANCE, provenance
from rlrec.formats.exporting.endings import ALLOWING_FLAG, lacks_final, writing_of_zeros
from rlrec.formats.exporting.job import Job
from rlrec.formats.exporting.reading import EPISODE, STEP, transition_schema, transitions
from rlrec.formats.exporting.splits import draw_split_columns
from rlrec.stores.array_files import new_npz, write_npy, write_scalar
from rlrec.values.columns import JSON, Column, is_episode_path
from rlrec.values.schema import presence


def write(job: Job) -> None:
    """Exports every column as an array of one npz file, with next observations if known."""
    draw_split_columns(job)
    view = job.view
    schema = {p: kind for p, kind in transition_schema(view).items() if p not in (EPISODE, STEP)}
    if not job.contents.agents and (lacking := lacks_final(view)).any():
        zeros = f"{ALLOWING_FLAG} {writing_of_zeros(np.count_nonzero(lacking))}."
        if (lacking & ~Outcomes.of(view).terminated).any():
            schema = view.schema
            job.notes.append(
                "A truncated episode lacks its final observation, so next_observations is left out."
            )
        elif job.allows_missing_finals:
            job.notes.append(zeros)
        else:
            schema = view.schema
            job.notes.append(
                f"A final observation is missing, so next_observations is left out. {zeros}"
            )
    # A zip file takes one member at a time, so progress counts each column by its size.
    total = sum(kind.row_bytes for path, kind in schema.items() if not is_episode_path(path))
    done = 0

    def values(path: str) -> Iterator[np.ndarray]:
        nonlocal done
        for column in _column_blocks(view, path):
            yield column.values
            if not is_episode_path(path):
                done += len(column.values) * schema[path].row_bytes
                job.report(done // total)

    with new_npz(job.path) as archive:
        for path, kind in schema.items():
            rows = len(view) if is_episode_path(path) else view.steps
            pieces = _of_one_width(values(path), view, path) if kind.is_text else values(path)
            write_npy(archive, path, rows, pieces)
            if kind.masked:
                write_npy(archive, mask_name(path), rows, map(presence, _column_blocks(view, path)))
        as_json = [path for path, kind in schema.items() if kind.dtype == JSON]
        write_scalar(archive, PROVENANCE, provenance(job.contents, as_json))


def _column_blocks(view: View, path: str) -> Iterator[Column]:
    blocks = view.episode_blocks([path]) if is_episode_path(path) else transitions(view, [path])
    return (block[path] for _, block in blocks)


def _of_one_width(pieces: Iterator[np.ndarray], view: View, path: str) -> Iterator[np.ndarray]:
    """Yields text as NumPy's fixed-width strings, since NumPy would pickle objects."""
    width = max(len(text) or 1 for column in _column_blocks(view, path) for text in column.values)
    size = max(1, BLOCK_BYTES // (4 * width))
    for piece in pieces:
        for start in range(0, len(piece), size):
            yield piece[start : start + size].astype(f"U{width}")
