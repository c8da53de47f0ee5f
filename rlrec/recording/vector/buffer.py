"""From the batches of a vector environment to whole episodes, in array operations."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rlrec.recording.guards import BoundsGuard, place_in_run, refusal
from rlrec.recording.packing_thread import PackingThread
from rlrec.recording.scalar.buffer import pack_outputs, pack_seeds
from rlrec.values import columns
from rlrec.values.anomalies import AnomalyFinder
from rlrec.values.columns import Block, Column, is_episode_path
from rlrec.values.infos import Notify, pack_dicts
from rlrec.values.numbers import BadValue, fit
from rlrec.values.packing import pack_rows
from rlrec.values.spaces import space_leaves
from rlrec.writing.segmenter import Segmenter

Rows = dict[str, np.ndarray]
"""Raw values by path, with infos and the policy's outputs as one dict to a row."""
NUMBERS, OUTPUTS = "numbers", "outputs"
_BATCH_BYTES = 1 << 23
_LONG_BYTES = 1 << 20


class Start(NamedTuple):
    seed: int | None = None
    source: int = 0
    reset_info: Any = {}  # noqa: RUF012


_PLAIN_START = Start()


class VectorBuffer:
    """Takes rows of many episodes, mixed in any way, and passes on each episode once it ends."""

    def __init__(
        self,
        spaces: tuple[Any, Any],
        segmenter: Segmenter,
        strict: bool,
        notify: Notify,
        on_passed: Callable[[list[int], list[int], list[bool]], None] = lambda *_: None,
    ) -> None:
        """`on_passed` hears of episodes' numbers, their lengths, and which are unfinished."""
        self._leaves = space_leaves(*spaces)
        self._bounds = BoundsGuard(AnomalyFinder(*spaces), strict, notify)
        self._segmenter, self._notify, self._on_passed = segmenter, notify, on_passed
        self.starts: dict[int, Start] = {}
        """By number, for the episodes whose start is not the default."""
        self._steps: list[Rows] = []
        self._ends: list[Rows] = []
        self._carried: list[Rows] = []
        self._handed_over: dict[int, int] = {}
        self._waiting_bytes = 0
        self.clerk = PackingThread(self._flush)

    def add_steps(self, rows: Rows) -> None:
        """Rows with a negative number are left out."""
        self._steps.append(rows)
        self._waiting_bytes += sum(values.nbytes for values in rows.values())
        if self._waiting_bytes > _BATCH_BYTES or self.clerk.ticker.error:
            self._waiting_bytes = 0
            self.clerk.flush()

    def add_ends(self, rows: Rows) -> None:
        """A row for each episode: its number, flags and final observation."""
        self._ends.append(rows)

    def _flush(self) -> None:
        # Ends first: the loop may be adding more, and an end comes after its episode's steps.
        ends, steps = _drain(self._ends), _drain(self._steps)
        if not (ends or steps):
            return
        rows = _joined(self._carried + steps)
        numbers = rows[NUMBERS]
        order = np.argsort(numbers, kind="stable")[np.count_nonzero(numbers < 0) :]
        numbers = numbers[order]
        firsts = np.flatnonzero(np.diff(numbers, prepend=-1))
        present, counts = numbers[firsts], np.diff(firsts, append=len(numbers))
        ending = _joined(ends) if ends else {NUMBERS: np.zeros(0, np.int64)}
        ending = _take(ending, np.argsort(ending[NUMBERS]))
        has_ended = np.isin(present, ending[NUMBERS])
        row_bytes = sum(values[:1].nbytes for values in rows.values())
        is_long = np.isin(present, list(self._handed_over)) | (
            ~has_ended & (counts > 1) & (counts * row_bytes > _LONG_BYTES)
        )

        carried = np.repeat(~has_ended & ~is_long, counts)
        for index in np.flatnonzero(is_long).tolist():
            number, stop = int(present[index]), firsts[index] + counts[index]
            if not has_ended[index]:  # it keeps a row, for its end flags to go on
                stop -= 1
                carried[stop] = True
            if stop > firsts[index]:
                end = _take(ending, np.flatnonzero(ending[NUMBERS] == number))
                self._pass_long(number, _take(rows, order[firsts[index] : stop]), end)
        self._carried = [_take(rows, order[carried])]
        if (whole := has_ended & ~is_long).any():
            end = _take(ending, np.flatnonzero(~is_long[has_ended]))
            packed = self._pack(_take(rows, order[np.repeat(whole, counts)]), end, counts[whole])
            self._segmenter.add_episodes(end[NUMBERS].tolist(), *packed)
            self._report(end, counts[whole])

    def _pass_long(self, number: int, rows: Rows, end: Rows) -> None:
        count = len(rows[NUMBERS])
        steps, row = self._pack(rows, end, np.array([count]))
        self._segmenter.add_stretch(number, steps)
        self._handed_over[number] = self._handed_over.get(number, 0) + count
        if row:
            lengths = np.array([self._handed_over.pop(number)])
            self._segmenter.end_stretches(number, row | {columns.LENGTHS: Column(lengths)})
            self._report(end, lengths)

    def _report(self, end: Rows, lengths: np.ndarray) -> None:
        self._on_passed(end[NUMBERS].tolist(), lengths.tolist(), end[columns.UNFINISHED].tolist())

    def _pack(self, rows: Rows, end: Rows, counts: np.ndarray) -> tuple[Block, Block]:
        lasts = np.cumsum(counts) - 1

        def where(path: str, row: int) -> str:
            row, after = (int(lasts[row]), 1) if is_episode_path(path) else (row, 0)
            number = int(rows[NUMBERS][row])
            step = row - int(rows[NUMBERS].searchsorted(number)) + after
            return place_in_run(number, None, step + self._handed_over.get(number, 0))

        try:
            steps = self._pack_leaves(rows)
            steps[columns.REWARDS] = Column(fit(rows[columns.REWARDS], np.dtype(np.float64)))
            for flag in (columns.TERMINATEDS, columns.TRUNCATEDS):
                steps[flag] = Column(np.zeros(lasts[-1] + 1, bool))
                if len(end[NUMBERS]):
                    steps[flag].values[lasts] = end[flag]
            steps |= pack_dicts(rows[columns.INFOS].tolist(), columns.INFOS, self._notify)
            steps |= pack_outputs(rows[OUTPUTS].tolist(), self._notify)
            episodes = self._pack_episodes(end, counts) if len(end[NUMBERS]) else {}
            self._bounds.check(steps | episodes, where)
        except BadValue as bad:
            raise refusal(where(bad.path, bad.row), bad) from None
        return steps, episodes

    def _pack_leaves(self, rows: Rows) -> Block:
        block: Block = {}
        for path in filter(self._leaves.__contains__, rows):
            values: Any = rows[path]
            values = values.tolist() if values.dtype == object else values
            block |= pack_rows(self._leaves[path], values, path, self._notify)
        return block

    def _pack_episodes(self, end: Rows, lengths: np.ndarray) -> Block:
        starts = [self.starts.pop(number, _PLAIN_START) for number in end[NUMBERS].tolist()]
        seeds, sources, reset_infos = zip(*starts)
        return {
            columns.LENGTHS: Column(lengths),
            columns.SEEDS: pack_seeds(seeds),
            **self._pack_leaves(end),
            **pack_dicts(reset_infos, columns.RESET_INFOS, self._notify),
            columns.UNFINISHED: Column(end[columns.UNFINISHED]),
            columns.SOURCES: Column(np.array(sources, np.int32)),
        }


def _drain(items: list[Rows]) -> list[Rows]:
    taken = items[:]
    del items[: len(taken)]
    return taken


def _joined(parts: Sequence[Rows]) -> Rows:
    return {path: np.concatenate([part[path] for part in parts]) for path in parts[0]}


def _take(rows: Rows, which: np.ndarray) -> Rows:
    return {path: values.take(which, axis=0) for path, values in rows.items()}
