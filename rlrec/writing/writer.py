"""Writing a view of episodes as a dataset."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from rlrec.base.keys import stored_names
from rlrec.base.types import Progress, silent
from rlrec.datasets.checksums import Checksums, digest_of
from rlrec.datasets.contents import Contents
from rlrec.datasets.manifest import ATTRIBUTE, FORMAT_VERSION, ColumnEntry, mask_name
from rlrec.datasets.narrowing import narrowest_dtypes
from rlrec.datasets.outcomes import Outcomes
from rlrec.datasets.privacy import with_stored_options
from rlrec.stores.chunks import ChunkWriter
from rlrec.stores.kinds import open_writer
from rlrec.stores.store import ArraySpec
from rlrec.values.anomalies import AnomalyFinder
from rlrec.values.columns import REWARDS, Block, is_episode_path
from rlrec.values.schema import presence
from rlrec.writing.chunk_rows import choose_chunk_rows
from rlrec.writing.head import ColumnHead, Head
from rlrec.writing.output import Output


def write_dataset(
    contents: Contents,
    output: Output,
    compression: str,
    progress: Progress = silent,
    head: Head | None = None,
) -> None:
    """Writes and publishes `contents`, in memory that does not depend on its size.

    `head` holds the compressed chunks of an earlier dataset. They are copied as they are if
    `contents` begins with that dataset's episodes.
    """
    view, text_sizes = narrowest_dtypes(
        with_stored_options(contents.view), contents.observation_space, contents.action_space
    )
    contents, outcomes = replace(contents, view=view), Outcomes(view)
    heads = head.columns_for(contents, output.name, compression) if head else {}
    store = open_writer(output.building, compression, output.scratch)
    with ChunkWriter(store) as chunks:
        chunk_rows = choose_chunk_rows(view, store)
        heads = {path: own for path, own in heads.items() if own.chunk_rows == chunk_rows[path]}
        writer = _ColumnWriter(chunks, contents, text_sizes, chunk_rows)
        for path, taken in heads.items():
            assert head is not None
            writer.begin_with(path, taken, head.encoded_chunks(path))
            for _, block in view.step_blocks([path], taken.rows):
                writer.append(block)
        view.begin_last_pass()
        for first, block in view.blocks([path for path in view.schema if path not in heads]):
            writer.append(block)
            if REWARDS in block:
                outcomes.update(first, block)
                progress("steps written", first + len(block[REWARDS].values), view.steps)
        columns = writer.entries()
        manifest = replace(
            contents.manifest,
            format_version=FORMAT_VERSION,
            episodes=len(view),
            steps=view.steps,
            digest=digest_of(columns),
            compression=compression,
            outcomes=outcomes.counts(),
            anomalies=dict(writer.anomalies),
            columns=columns,
        )
        chunks.finish({ATTRIBUTE: manifest.to_text()})
    view.release()
    output.publish(progress)


class _ColumnWriter:
    """Writes blocks of columns through a `ChunkWriter`, and gathers checksums and anomalies."""

    def __init__(
        self,
        chunks: ChunkWriter,
        contents: Contents,
        text_sizes: dict[str, tuple[int, int]],
        chunk_rows: dict[str, int],
    ) -> None:
        view = contents.view
        self._chunks, self._schema, self._names = chunks, view.schema, stored_names(view.schema)
        self._checksums = Checksums(view.schema, chunks.pool)
        self._finder = AnomalyFinder(contents.observation_space, contents.action_space)
        self.anomalies: dict[str, Counter[str]] = defaultdict(Counter)
        for path, kind in view.schema.items():
            rows, name = len(view) if is_episode_path(path) else view.steps, self._names[path]
            spec = ArraySpec((rows, *kind.shape), kind.numpy_dtype, *text_sizes.get(path, ()))
            chunks.create(name, replace(spec, chunk_rows=chunk_rows.get(path)))
            if kind.masked:
                chunks.create(mask_name(name), ArraySpec((rows,), np.dtype(bool)))

    def begin_with(self, path: str, head: ColumnHead, encoded: Iterable[bytes]) -> None:
        """Starts a column with the compressed chunks of another dataset."""
        for chunk in encoded:
            self._chunks.append_encoded(self._names[path], chunk)
        self._checksums.so_far()[path] = head.checksum.copy()
        for kind, count in head.anomalies.items():
            self.anomalies[kind][path] += count

    def append(self, block: Block) -> None:
        self._checksums.update(block)
        for path, column in block.items():
            self._chunks.append(self._names[path], column.values)
            if self._schema[path].masked:
                self._chunks.append(mask_name(self._names[path]), presence(column))
        for anomaly in self._finder.find(block):
            self.anomalies[anomaly.kind][anomaly.path] += len(anomaly.rows)

    def entries(self) -> dict[str, ColumnEntry]:
        entries = self._checksums.entries()
        for path, name in self._names.items():
            if name != path:
                entries[path]["name"] = name
        return entries
