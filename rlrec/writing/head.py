"""Reusing a dataset's compressed chunks in a new one that begins with the same episodes."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from rlrec.base.threads import executor
from rlrec.base.types import Progress
from rlrec.datasets.checksums import Checksums, ColumnChecksum
from rlrec.datasets.contents import Contents
from rlrec.datasets.table import WIDE_ROW_BYTES, StoredTable
from rlrec.datasets.view import View
from rlrec.stores.kinds import kind_of
from rlrec.stores.place import Place
from rlrec.values.anomalies import AnomalyFinder
from rlrec.values.columns import is_episode_path


@dataclass
class ColumnHead:
    """The reusable first chunks of a column, with the checksum and anomalies of their rows."""

    chunks: int
    chunk_rows: int
    checksum: ColumnChecksum
    anomalies: Counter[str]

    @property
    def rows(self) -> int:
        return self.chunks * self.chunk_rows


class Head:
    """The compressed chunks of a stored dataset that a longer one can copy as they are.

    Only wide columns, such as images, are reused. The chunks end before the last episode, which a
    longer run records again if it is unfinished. Making a Head reads the whole dataset, and raises
    if a column fails its checksum.
    """

    def __init__(self, table: StoredTable, progress: Progress) -> None:
        view = View.of(table)
        self._table, self._episodes, self._columns = table, len(view) - 1, dict[str, ColumnHead]()
        with executor() as pool, view.unchecked():
            checksums, wide = Checksums(view.schema, pool), dict(_wide_columns(table))
            for path, size in wide.items():
                self._columns[path] = _read_head(table, view, path, size, checksums, progress)
            for _, block in view.blocks([path for path in view.schema if path not in wide]):
                checksums.update(block)
        table.release()
        for path, checksum in checksums.so_far().items():
            table.accept(path, checksum)

    def columns_for(
        self, contents: Contents, place: Place, compression: str
    ) -> dict[str, ColumnHead]:
        """Returns the columns whose chunks can be reused for writing `contents` at `place`.

        There are none unless `contents` begins with the same episodes, in the same storage format.
        """
        view, table, count = contents.view, self._table, self._episodes
        if (
            not is_worth_a_head(table, place, compression)
            or contents.manifest.spaces != table.manifest.spaces
            or not np.array_equal(view.row_of[:count], np.arange(count))
            or view.table_of[:count].any()
            or getattr(view.tables[0], "manifest", None) != table.manifest
        ):
            return {}
        same = (path for path in self._columns if view.schema.get(path) == table.schema[path])
        return {path: self._columns[path] for path in same}

    def encoded_chunks(self, path: str) -> Iterator[bytes]:
        name = self._table.manifest.stored_name(path)
        yield from self._table.encoded_chunks(name, self._columns[path].chunks)
        self._table.release()


def _read_head(
    table: StoredTable, view: View, path: str, size: int, checksums: Checksums, progress: Progress
) -> ColumnHead:
    """Hashes a whole column, and describes its chunks that end before the last episode.

    Each chunk has `size` rows.
    """
    stored, chunks = Contents(view, table.manifest), int(view.offsets[-2]) // size
    finder = AnomalyFinder(stored.observation_space, stored.action_space)
    anomalies: Counter[str] = Counter()
    for first, block in view.step_blocks([path], 0, chunks * size):
        checksums.update(block)
        anomalies.update({each.kind: len(each.rows) for each in finder.find(block)})
        progress("steps checked", first, view.steps)
    head = ColumnHead(chunks, size, checksums.so_far()[path].copy(), anomalies)
    for _, block in view.step_blocks([path], head.rows):
        checksums.update(block)
    return head


def is_worth_a_head(table: StoredTable, place: Place, compression: str) -> bool:
    """Returns whether a dataset has wide columns whose chunks could be reused at `place`."""
    kind = kind_of(table.place)
    is_alike = (kind_of(place), compression) == (kind, kind.compression)
    return is_alike and any(_wide_columns(table))


def _wide_columns(table: StoredTable) -> Iterator[tuple[str, int]]:
    """Yields the path and the rows per chunk of each column whose chunks are worth copying.

    Those have large rows, and their store's default compression. Narrower columns take less time
    to write again than to read one by one.
    """
    for path, kind in table.schema.items():
        if kind.row_bytes >= WIDE_ROW_BYTES and not (kind.masked or is_episode_path(path)):
            array = table.described(table.manifest.stored_name(path))
            if array.compression == kind_of(table.place).compression:
                yield path, array.chunk_rows
