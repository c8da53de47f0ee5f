"""Which episodes of a run are committed, and where each lies."""

from typing import Any

import numpy as np

from rlrec.datasets.journal.parts import JournalReader
from rlrec.datasets.journal.segment import schema_of_header
from rlrec.datasets.journal.segment_table import SegmentTable
from rlrec.datasets.manifest import SkippedEpisode
from rlrec.datasets.table import StoredTable, Table
from rlrec.datasets.view import View
from rlrec.stores.place import Place
from rlrec.values.columns import REWARDS, UNFINISHED, Schema
from rlrec.values.schema import merge_schemas

_ENTRY = np.dtype([("table", "i4"), ("row", "i4"), ("origin", "i8"), ("length", "i8")])


class CommitIndex:
    """Maps each committed episode to its table and rows.

    Positions count from the run's first episode. If one was recorded twice, the later counts.
    """

    def __init__(self, first: int = 0) -> None:
        self.first = first
        self.failures: dict[int, SkippedEpisode] = {}
        """The episodes that were skipped, by position."""
        self.unfinished: set[int] = set()
        self._tables: list[Table] = []
        self._entries = np.zeros(0, _ENTRY)

    @property
    def lengths(self) -> np.ndarray:
        """By position, and 0 where there is no episode."""
        return self._entries["length"]

    @property
    def reward_shape(self) -> tuple[int, ...] | None:
        return self._tables[0].schema[REWARDS].shape if self._tables else None

    def add_dataset(self, table: StoredTable) -> None:
        """Enter the finished dataset that the run extends."""
        view = View.of(table)
        for failure in table.manifest.failures:
            self._add_failure(failure)
        positions = np.delete(np.arange(len(view) + len(self.failures)), list(self.failures))
        self._add(table, positions, view.lengths, np.flatnonzero(view.column(UNFINISHED).values))

    def add_journal(self, folder: Place) -> None:
        schemas: dict[tuple[Any, ...], Schema] = {}
        journal = JournalReader(folder)
        for segment, header in journal.headers():
            if "failure" in header:
                self._add_failure(header["failure"])
                continue
            schema = schema_of_header(header)
            table = SegmentTable(
                journal, segment, schemas.setdefault(tuple(schema.items()), schema)
            )
            positions = np.array(header["numbers"]) - self.first
            self._add(table, positions, np.array(header["lengths"]), header["unfinished"])

    def _add(self, table: Table, positions: np.ndarray, lengths: np.ndarray, cut: Any) -> None:
        self._reach(int(positions.max()))
        entries = self._entries
        entries["table"][positions] = len(self._tables)
        entries["row"][positions] = np.arange(len(positions))
        entries["origin"][positions] = np.cumsum(lengths) - lengths
        entries["length"][positions] = lengths
        self._tables.append(table)
        if self.unfinished or self.failures:
            self.unfinished.difference_update(positions.tolist())
            for position in self.failures.keys() & positions.tolist():
                del self.failures[position]
        self.unfinished.update(positions[cut].tolist())

    def _add_failure(self, failure: SkippedEpisode) -> None:
        position = failure["episode"] - self.first
        self._reach(position)
        self.lengths[position] = 0
        self.unfinished.discard(position)
        self.failures[position] = failure

    def _reach(self, position: int) -> None:
        if position >= len(self._entries):
            self._entries.resize(position + 1, refcheck=False)

    def unbroken(self, steps: int | None = None) -> int:
        """How many positions from the first are settled, within a budget of `steps`."""
        settled = self.lengths > 0
        settled[list(self.failures)] = True
        count = int(np.argmin(np.append(settled, False)))
        count = min(count, min(self.unfinished, default=count) + 1)
        if steps is not None:
            count = min(count, int(np.cumsum(self.lengths).searchsorted(steps, "right")))
        return count

    def present(self, count: int) -> np.ndarray:
        """For each of the first `count` positions, whether it has an episode."""
        present = np.zeros(count, bool)
        present[: len(self.lengths)] = self.lengths[:count] > 0
        return present

    def episode(self, number: int) -> View | None:
        """A view of one episode, if it is there."""
        present = self.present(number - self.first + 1)
        return self.view(len(present)).select(slice(-1, None)) if present[-1] else None

    def view(self, count: int | None = None) -> View:
        """The episodes among the first `count` positions."""
        entries = self._entries[:count]
        if not entries["length"].all():
            entries = entries[entries["length"] > 0]
        used = np.flatnonzero(np.bincount(entries["table"])).tolist()
        schemas = {id(self._tables[index].schema): self._tables[index].schema for index in used}
        schema = merge_schemas(schemas.values())
        table_of, row_of, origins, lengths = (entries[name] for name in _ENTRY.names or ())
        return View(self._tables, schema, table_of, row_of, origins, lengths)
