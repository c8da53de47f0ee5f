"""Which episodes of a run are committed, and where each lies."""

from collections.abc import Sequence

import numpy as np

from rlrec.datasets.journal.parts import JournalReader
from rlrec.datasets.journal.segment import schema_of_header
from rlrec.datasets.journal.segment_table import SegmentTable
from rlrec.datasets.journal.series import Series, Settled, series_of
from rlrec.datasets.manifest import Run, SkippedEpisode
from rlrec.datasets.overlay import Added, with_columns
from rlrec.datasets.table import StoredTable, Table
from rlrec.datasets.view import View
from rlrec.stores.place import Place
from rlrec.values.columns import NUMBERS, REWARDS, UNFINISHED, Column, ColumnType, Schema
from rlrec.values.schema import merge_schemas

_PLACE = [("table", "i4"), ("row", "i4"), ("origin", "i8"), ("length", "i8")]
_ENTRY = np.dtype([*_PLACE, ("number", "i4"), ("unfinished", "?")])


class CommitIndex:
    """Maps the number of each episode that a run has saved to the table and rows that hold it.

    If an episode was saved twice, the later counts. A failed episode has an entry of length 0. One
    that a search (a run with conditions) rejected has no entry, so the index does not grow with the
    attempts. A series is a range of episode numbers that a run works through in order.
    """

    def __init__(self, run: Run | None = None) -> None:
        self._run = run
        self._tables: list[Table] = []
        self._entries, self._is_sorted = np.zeros(0, _ENTRY), True
        self._failures: dict[int, SkippedEpisode] = {}
        self._searched: list[list[list[int]]] = []
        """From the dataset and from the journal: each series' counts of attempts and episodes."""

    @property
    def entries(self) -> np.ndarray:
        """An entry for each episode, sorted by number. An episode that failed has the length 0."""
        if not self._is_sorted:
            _, lasts = np.unique(self._entries["number"][::-1], return_index=True)
            self._entries, self._is_sorted = self._entries[::-1][lasts], True
        return self._entries

    @property
    def reward_shape(self) -> tuple[int, ...] | None:
        return self._tables[0].schema[REWARDS].shape if self._tables else None

    def failure(self, number: int) -> SkippedEpisode:
        return self._failures[number]

    def add_dataset(self, table: StoredTable) -> None:
        """Adds the episodes of the finished dataset that the run extends."""
        view, run = View.of(table), table.manifest.run or Run(first=0, episodes=None, steps=None)
        for failure in table.manifest.failures:
            self._add_failure(failure)
        if NUMBERS in view.schema:
            numbers = view.column(NUMBERS).values
        else:
            attempted = run["first"] + np.arange(len(view) + len(self._failures))
            numbers = np.setdiff1d(attempted, list(self._failures))
        self._add(table, numbers, view.lengths, np.flatnonzero(view.column(UNFINISHED).values))
        if searched := run.get("searched"):
            kept = (self.within(each.numbers)["length"] for each in series_of(run))
            self._searched.append([[a, int(np.count_nonzero(b))] for a, b in zip(searched, kept)])

    def add_journal(self, folder: Place) -> None:
        """Adds the episodes, failures and search progress that a run saved in `folder`."""
        schemas: dict[tuple[tuple[str, ColumnType], ...], Schema] = {}
        journal, searched = JournalReader(folder), None
        for segment, header in journal.headers():
            if "failure" in header:
                self._add_failure(header["failure"])
            elif "searched" in header:
                searched = header["searched"]
            else:
                schema = schema_of_header(header)
                schema = schemas.setdefault(tuple(schema.items()), schema)
                numbers, lengths = np.array(header["numbers"]), np.array(header["lengths"])
                self._add(
                    SegmentTable(journal, segment, schema), numbers, lengths, header["unfinished"]
                )
        if searched:
            self._searched.append(searched)

    def _add(
        self,
        table: Table,
        numbers: np.ndarray,
        lengths: np.ndarray,
        cut: Sequence[int] | np.ndarray,
    ) -> None:
        """Adds the episodes of one table. `cut` has the indices of those that are unfinished."""
        new = self._append(numbers)
        new["table"], new["row"] = len(self._tables), np.arange(len(numbers))
        new["origin"], new["length"] = np.cumsum(lengths) - lengths, lengths
        new["unfinished"][cut] = True
        lacks_numbers = self._run is not None and NUMBERS not in table.schema
        self._tables.append(_with_numbers(table, numbers, lengths) if lacks_numbers else table)

    def _add_failure(self, failure: SkippedEpisode) -> None:
        self._append(np.array([failure["episode"]]))
        self._failures[failure["episode"]] = failure

    def _append(self, numbers: np.ndarray) -> np.ndarray:
        """Adds blank entries with these numbers, and returns them to be filled in."""
        start = len(self._entries)
        last = self._entries["number"][-1] if start else -1
        self._is_sorted &= bool((np.diff(numbers, prepend=last) > 0).all())
        self._entries.resize(start + len(numbers), refcheck=False)
        self._entries["number"][start:] = numbers
        return self._entries[start:]

    def within(self, numbers: range) -> np.ndarray:
        """Returns the entries whose numbers are among `numbers`."""
        stop = numbers[-1] + 1 if numbers else numbers.start
        bounds = np.minimum([numbers.start, stop], np.iinfo(np.int32).max).astype(np.int32)
        own = self.entries[slice(*self.entries["number"].searchsorted(bounds))]
        if numbers.step == 1:
            return own
        return np.asarray(own[(own["number"] - numbers.start) % numbers.step == 0])

    def settled(self, series: Series, steps: int | None = None) -> Settled:
        """Returns the totals of the longest prefix of a series whose outcomes are all known.

        The prefix ends at the first missing number, after an unfinished episode, before it would
        pass `steps` steps, or once a search has the episodes that it wants.
        """
        numbers, entries = series.numbers, self.within(series.numbers)
        positions = (entries["number"] - numbers.start) // numbers.step
        judged = self._attempts_known(series, positions[entries["length"] > 0])
        later = positions[positions.searchsorted(judged) :]
        count = judged + int(np.argmin(np.append(later == judged + np.arange(len(later)), False)))
        limits = [positions[entries["unfinished"]] + 1]
        if steps is not None:
            limits.append(positions[np.cumsum(entries["length"]) > steps])
        if series.wanted is not None:
            limits.append(np.insert(positions[entries["length"] > 0] + 1, 0, 0)[series.wanted :])
        return self.summed(numbers[: min([count, *(int(each[0]) for each in limits if len(each))])])

    def summed(self, numbers: range) -> Settled:
        """Returns the counts of episodes and steps, and the failures, among `numbers`."""
        own = self.within(numbers)
        failures = [self._failures[each] for each in own["number"][own["length"] == 0].tolist()]
        return Settled(numbers, len(own) - len(failures), int(own["length"].sum()), failures)

    def _attempts_known(self, series: Series, kept: np.ndarray) -> int:
        """Returns how many episodes of a series a search is known to have judged, or 0.

        `kept` has the positions of the stored episodes. A saved count of attempts is believed only
        if all the episodes that it says were kept are there.
        """
        if self._run is None or series.wanted is None:
            return 0
        series_index = series.numbers.start % series.numbers.step
        claims = (each[series_index] for each in self._searched)
        return max(
            (attempts for attempts, count in claims if kept.searchsorted(attempts) == count),
            default=0,
        )

    def view(self, settled: Sequence[Settled] | None = None) -> View:
        """Returns all the episodes, or only the `settled` ones, sorted by number."""
        parts = [self.entries] if settled is None else [self.within(s.numbers) for s in settled]
        entries = parts[0] if len(parts) == 1 else np.sort(np.concatenate(parts), order="number")
        if not entries["length"].all():
            entries = entries[entries["length"] > 0]
        used = np.flatnonzero(np.bincount(entries["table"])).tolist()
        schemas = {id(self._tables[index].schema): self._tables[index].schema for index in used}
        table_of, row_of, origins, lengths = (entries[name] for name, _ in _PLACE)
        return View(
            self._tables, merge_schemas(schemas.values()), table_of, row_of, origins, lengths
        )


def _with_numbers(table: Table, numbers: np.ndarray, lengths: np.ndarray) -> Table:
    """Adds the column of episode numbers to a table of format version 1, which lacks it."""
    column = Column(numbers.astype(np.int64))
    added = Added(column.type(), lambda start, stop: column.rows(np.arange(start, stop)))
    return with_columns(View.over(table, lengths), {NUMBERS: added}).tables[0]
