"""Which rows of a LeRobot dataset's Parquet files are the steps of each episode."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from rlrec.base.errors import DamagedError, RlrecError, warn
from rlrec.base.optional import require
from rlrec.base.wording import counted, listed
from rlrec.formats.containers.arrow_tables import parquet_batches
from rlrec.formats.importing.file import Array
from rlrec.formats.lerobot import layout
from rlrec.formats.lerobot.meta import Meta
from rlrec.formats.lerobot.tables import PURPOSE

_Spans = dict[int, list[range]]
"""Maps an episode's number to its ranges of rows, counted through the data files in order."""


class Steps:
    """It takes the episodes that turn out to have no row, or are not in `split`, out of `meta`."""

    def __init__(self, meta: Meta, split: str | None) -> None:
        self._meta, self._parquet = meta, require("pyarrow.parquet", PURPOSE)
        self._files = stated = list(dict.fromkeys(map(meta.data_file, meta.episodes)))
        if meta.has_shared_files or len(stated) < len(meta.episodes):
            spans = self._spans_in_shared_files()
        else:
            spans = self._spans_in_own_files()
        meta.episodes = [row for row in meta.episodes if len(spans[row[layout.EPISODE_INDEX]][0])]
        if meta.episodes and split is not None:
            meta.keep_split(split)
        if not meta.episodes:
            raise RlrecError(f"{meta.name} holds no steps.")
        own = [spans[row[layout.EPISODE_INDEX]][0] for row in meta.episodes]
        self.cuts = np.cumsum([len(each) for each in own])
        """One past each episode's last step."""
        self._shifts = np.array([each.stop for each in own]) - self.cuts
        self.fields: dict[str, Any] = {}
        """The Arrow field of each column that all the files have."""
        self.partial: set[str] = set()
        """The columns that only some of the files have."""
        self._find_columns()

    def batches(self, names: list[str]) -> Iterator[Any]:
        return (batch for path in self._files for batch in parquet_batches(path, names))

    def in_order(self, array: Array) -> Array:
        """Returns the rows of the steps, from an array that has every row of the files."""
        cuts, shifts = self.cuts, self._shifts
        if array.length == cuts[-1] and not shifts.any():
            return array
        return array.taken(int(cuts[-1]), lambda at: at + shifts[cuts.searchsorted(at, "right")])

    def _find_columns(self) -> None:
        for number, path in enumerate(self._files):
            fields = {each.name: each for each in self._parquet.read_schema(path)}
            self.fields = self.fields if number else fields
            self.partial |= self.fields.keys() ^ fields.keys()
        self.fields = {name: f for name, f in self.fields.items() if name not in self.partial}

    def _spans_in_own_files(self) -> _Spans:
        """In version 2 a file is an episode, whatever its column `episode_index` says."""
        spans, total, differing = {}, 0, []
        for row, path in zip(self._meta.episodes, self._files):
            self._meta.check(path)
            count, number = self._parquet.read_metadata(path).num_rows, row[layout.EPISODE_INDEX]
            spans[number] = [range(total, total := total + count)]
            differing += [str(number)] if count != row.get("length", count) else []
        if differing:
            warn(
                f"The meta folder of {self._meta.name} states another length for these episodes "
                f"than their files have: {listed(differing)}. The rows of the files are imported."
            )
        return spans

    def _spans_in_shared_files(self) -> _Spans:
        """LeRobot reads every file, so it does not notice if an episode names the wrong one."""
        meta, stated = self._meta, self._files
        if not stated:
            return {}
        every = sorted(meta.root.glob("data/*/*.parquet"))
        spans, misfit = _Spans(), None
        for self._files in filter(None, (stated if all(map(Path.is_file, stated)) else [], every)):
            spans = self._spans()
            if not (misfit := self._misfit(spans)):
                break
        else:
            for row in meta.episodes:
                if row[layout.EPISODE_INDEX] not in spans:
                    self._meta.check(meta.data_file(row))
            raise DamagedError(f"{misfit} Copy it again.")
        if unlisted := spans.keys() - {row[layout.EPISODE_INDEX] for row in meta.episodes}:
            meta.leave_out(
                f"{meta.name} has the rows of {counted(len(unlisted), 'episode')} that its meta "
                f"folder does not list, such as {min(unlisted)}."
            )
        return spans

    def _spans(self) -> _Spans:
        for path in self._files:
            self._meta.check(path)
        spans, total = _Spans(), 0
        for batch in self.batches([layout.EPISODE_INDEX]):
            numbers = np.array(batch.column(layout.EPISODE_INDEX).to_pylist()).reshape(len(batch))
            bounds = [0, *(np.flatnonzero(np.diff(numbers)) + 1).tolist(), len(batch)]
            for start, stop in itertools.pairwise(bounds if len(batch) else ()):
                own = spans.setdefault(int(numbers[start]), [])
                first = own.pop().start if own and own[-1].stop == total + start else total + start
                own.append(range(first, total + stop))
            total += len(batch)
        return spans

    def _misfit(self, spans: _Spans) -> str | None:
        """Returns in words the first episode whose rows are not as the meta folder says."""
        for row in self._meta.episodes:
            own = spans.get(number := row[layout.EPISODE_INDEX], [])
            count, where = sum(map(len, own)), f"Episode {number} of {self._meta.name}"
            if not own or count != row.get("length", count):
                return f"{where} has {count:,} rows, but its meta folder says {row.get('length')}."
            if own[1:]:
                return f"{where} has rows of other episodes among its own."
        return None
