"""Sorting the batches of a vector environment into episodes, in array operations."""

import itertools
import math
from collections import deque
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from rlrec.policies.policy import NO_OUTPUTS
from rlrec.recording.packing_thread import PackingThread
from rlrec.recording.vector.held_steps import Rows, SpilledSteps, StepRing, step_bytes
from rlrec.values import columns
from rlrec.values.columns import Column, paths_under, under_mask
from rlrec.writing.encoder import BatchInfos, Encoder, RawEnds, RawEpisodes, RawSteps, Start
from rlrec.writing.segmenter import Segmenter

NUMBERS, LANES, OUTPUTS, HAS_FINAL = "numbers", "lanes", "outputs", "has final"
_BEGAN, _HELD_FROM, _STOPS, _HELD = "began", "held from", "stops", "held"
HELD_BYTES, HELD_LANE_BYTES = 1 << 27, 1 << 21
"""The most memory that the steps of episodes under way take, in all and in one lane."""
BATCH_BYTES = 6 << 20
"""About how many bytes of steps are packed at a time."""
MAX_LANES_IN_PIECES = 128
"""Above this many lanes, long episodes wait on disk, since their pieces would be too small."""


class VectorBuffer:
    """Takes a vector environment's steps, and packs each episode once it ends.

    A lane is a sub-environment. To pack is to encode steps as columns for the segmenter. Steps wait
    in a ring buffer. If an episode outgrows the ring, its earlier steps are packed ahead as a piece
    if there are few lanes, and else are spilled to disk until the episode ends.

    The loop's thread appends to `_waiting`, and sets an episode's start before it adds any of its
    steps. All else happens in the packing thread.
    """

    def __init__(self, lanes: int, encoder: Encoder, segmenter: Segmenter) -> None:
        self._encoder, self._segmenter = encoder, segmenter
        self.starts: dict[int, Start] = {}
        """The start of each episode that does not have the `usual_start`, by its number."""
        self.usual_start = Start()
        self.final_values: dict[int, float | None] = {}
        """The final value of each truncated episode by its number, set before its end is added."""
        self.usual_outputs = NO_OUTPUTS
        """The policy's outputs in the steps that come without any."""
        self._waiting: deque[tuple[np.ndarray | None, Rows, int, int]] = deque()
        """Steps as (the lanes' episode numbers, rows, bytes of a step, count), or ends with None.

        The count is 0 for one step whose rows have no axis over steps.
        """
        self._waiting_bytes = 0

        self._numbers = np.full(lanes, -1)
        """Each lane's episode, or -1 if it has none that is recorded."""
        self._began, self._held_from = np.zeros((2, lanes), np.int64)
        """For each lane, the ring's time at its episode's first step, and at the first one held."""
        self._ends: list[tuple[int, Rows]] = []
        """The episodes that have ended and are still in the ring, with the time of their end."""
        self._lost: set[int] = set()
        """The episodes of which some steps could not be stored."""
        self._recent_bytes = self._step_bytes = self._max_held_steps = self._full_at = 0
        self._ring = StepRing(0, 0)
        """The steps that wait. The first step replaces this empty ring with one that fits it."""
        self._spilled = SpilledSteps(segmenter.scratch)
        self._uses_pieces = lanes <= MAX_LANES_IN_PIECES
        self._thread = PackingThread(self._pack_waiting)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            self._thread.close(error)
        finally:
            self._spilled.clear()
            if isinstance(error, Exception | None):  # after a signal the thread may still run
                self._ring = StepRing(0, 0)

    def add_step(self, numbers: np.ndarray, rows: Rows) -> None:
        """Takes a step of every lane. A lane whose episode number is negative is not recorded."""
        self._waiting.append((numbers, rows, size := step_bytes(rows), 0))
        self._count_bytes(size)

    def add_steps(self, numbers: np.ndarray, steps: Rows) -> None:
        """Takes several steps, between which no episode begins or ends.

        The arrays hold only numbers, and have a first axis over the steps.
        """
        count, size = len(steps[columns.REWARDS]), sum(each.nbytes for each in steps.values())
        self._waiting.append((numbers, steps, size // count, count))
        self._count_bytes(size)

    def _count_bytes(self, size: int) -> None:
        self._waiting_bytes += size
        if self._waiting_bytes > BATCH_BYTES or self._thread.error:
            self._waiting_bytes = 0
            self._thread.start_flush()

    def add_ends(self, rows: Rows) -> None:
        """Takes the lane, the flags and the final observation of episodes that have just ended."""
        self._waiting.append((None, rows, 0, 0))

    def flush(self) -> None:
        """Passes on every episode that has ended."""
        self._thread.flush()

    def _pack_waiting(self) -> None:
        """Moves the waiting steps into the ring, and packs the episodes that have ended."""
        try:
            for _ in range(len(self._waiting)):  # the loop may be adding more
                numbers, rows, size, count = self._waiting[0]
                if numbers is None:
                    self._note_ends(rows)
                elif count:
                    self._hold_several(numbers, rows, size, count)
                else:
                    self._hold(numbers, rows, size)
                # Only now, since a Recorder goes on after a bad value, and must not skip a step.
                self._waiting.popleft()
        finally:
            self._pack_ended()

    def _hold(self, numbers: np.ndarray, rows: Rows, size: int) -> None:
        """Puts a step into the ring, after making room for it if the ring is full."""
        # An average, or the dicts of one step in which many episodes end would count for all steps.
        self._recent_bytes += (size - self._recent_bytes) // max(1, self._max_held_steps // 4)
        if self._recent_bytes > self._step_bytes * 1.125:  # as when infos begin to come as dicts
            most = max(2, min(HELD_BYTES, HELD_LANE_BYTES * len(numbers)) // self._recent_bytes)
            if not self._step_bytes:
                self._ring = StepRing(len(numbers), most)
            self._step_bytes, self._max_held_steps, self._full_at = self._recent_bytes, most, 0
        if (time := self._ring.time) >= self._full_at:
            self._pack_ended()
            self._make_room()
        self._ring.append(rows, numbers)
        if len(begun := (numbers != self._numbers).nonzero()[0]):
            self._began[begun] = self._held_from[begun] = time
        self._numbers = numbers

    def _hold_several(self, numbers: np.ndarray, steps: Rows, size: int, count: int) -> None:
        """Puts `count` steps into the ring, as many at a time as it has room for."""
        held = 0
        while held < count:
            self._hold(numbers, {path: values[held] for path, values in steps.items()}, size)
            if (held := held + 1) < count:
                rest = {path: values[held:] for path, values in steps.items()}
                held += self._ring.extend(rest, min(count - held, self._full_at - self._ring.time))

    def _note_ends(self, rows: Rows) -> None:
        """Notes where in the ring the episodes that just ended lie, and frees their lanes."""
        lanes = rows[LANES]
        rows[NUMBERS], rows[_BEGAN] = self._numbers[lanes], self._began[lanes]
        rows[_HELD_FROM] = self._held_from[lanes]
        self._ends.append((self._ring.time, rows))
        self._numbers[lanes] = -1

    def _make_room(self) -> None:
        """Moves out of the ring the steps of each episode that fills more than half of its lane."""
        time, is_live = self._ring.time, self._numbers >= 0
        # An episode keeps a row, for its end flags to go on.
        held = np.where(is_live, time - self._held_from, 0)
        lanes = np.flatnonzero(held > max(1, self._max_held_steps // 2))
        for group in self._batches(held[lanes]):
            self._move_out(lanes[group], held[lanes[group]] - 1)
        self._full_at = int(self._held_from.min(initial=time, where=is_live)) + self._max_held_steps

    def _move_out(self, lanes: np.ndarray, counts: np.ndarray) -> None:
        """Takes the oldest `counts` steps of some lanes out of the ring, as pieces or to disk."""
        earlier = self._held_from[lanes] - self._began[lanes]
        rows = self._ring.take(lanes, self._held_from[lanes] + counts, counts)
        self._held_from[lanes] += counts
        try:
            for index, piece in enumerate(_split(rows, counts)):
                number = int(self._numbers[lanes[index]])
                if self._uses_pieces:
                    self._pack_piece(number, piece, int(earlier[index]))
                else:
                    self._spilled.append(number, piece)
        except Exception:
            for number in self._numbers[lanes[index:]].tolist():
                self._lost.add(number)
                self._segmenter.discard(number)
            raise

    def _pack_ended(self) -> None:
        """Encodes the episodes that have ended, in order of number, and passes them on."""
        if not self._ends:
            return
        (times, parts), self._ends = zip(*self._ends), []
        ends = _joined(parts)
        stops = ends[_STOPS] = np.repeat(times, [len(part[LANES]) for part in parts])
        ends[_HELD], ends[columns.LENGTHS] = stops - ends[_HELD_FROM], stops - ends[_BEGAN]
        order = np.argsort(ends[NUMBERS])
        if self._lost:
            order = order[np.isin(ends[NUMBERS][order], list(self._lost), invert=True)]
        lengths = ends[columns.LENGTHS][order]
        is_long = lengths > ends[_HELD][order]
        if not self._uses_pieces:
            is_long &= lengths > self._batch_rows
        for index in order[is_long].tolist():
            self._pack_long(_take(ends, np.array([index])))
        for group in self._batches(lengths[~is_long]):
            self._pack_whole(_take(ends, order[~is_long][group]))

    @property
    def _batch_rows(self) -> int:
        """About how many steps of single lanes fit in `BATCH_BYTES`."""
        return max(1, BATCH_BYTES * len(self._numbers) // self._step_bytes)

    def _batches(self, counts: np.ndarray) -> list[slice]:
        """Divides episodes with these numbers of rows into even groups of about one batch."""
        total = max(1, int(counts.sum()))
        wanted = math.ceil(total / self._batch_rows - 0.25)  # a little too much is not divided
        batches = (np.cumsum(counts) - counts) * wanted // total
        bounds = [*np.flatnonzero(np.diff(batches, prepend=-1)).tolist(), len(counts)]
        return list(itertools.starmap(slice, itertools.pairwise(bounds)))

    def _pack_whole(self, ends: Rows) -> None:
        """Packs ended episodes in one call, joining their spilled steps to those in the ring."""
        numbers, lengths = ends[NUMBERS].tolist(), ends[columns.LENGTHS]
        rows = self._ring.take(ends[LANES], ends[_STOPS], ends[_HELD])
        if (ends[_HELD] < lengths).any():
            lasts = zip(numbers, _split(rows, ends[_HELD]))
            rows = _joined([part for n, last in lasts for part in (*self._spilled.take(n), last)])
        self._pack(numbers, rows, lengths, ends)

    def _pack_long(self, end: Rows) -> None:
        """Packs one long ended episode in pieces: any spilled steps, then those in the ring."""
        number, earlier = int(end[NUMBERS][0]), 0
        for piece in self._spilled.take(number):
            self._pack_piece(number, piece, earlier)
            earlier += len(piece[columns.REWARDS])
        rows = self._ring.take(end[LANES], end[_STOPS], end[_HELD])
        self._pack([number], rows, end[_HELD], end, int((end[columns.LENGTHS] - end[_HELD])[0]))

    def _pack_piece(self, number: int, rows: Rows, earlier_steps: int) -> None:
        """Packs some steps of an episode that goes on, and has the segmenter keep them on disk."""
        self._pack([number], rows, np.array([len(rows[columns.REWARDS])]), None, earlier_steps)
        self._segmenter.move_to_disk(number)

    def _pack(
        self,
        numbers: list[int],
        rows: Rows,
        counts: np.ndarray,
        end: Rows | None,
        earlier_steps: int = 0,
    ) -> None:
        """Encodes `counts` steps of each of these episodes, and gives them to the segmenter.

        `end` has their end flags and final observations, and is None for a piece that goes on.
        """
        arrays, usual = _under(rows, columns.INFOS), self.usual_outputs
        dicts = arrays.pop(columns.INFOS, None)
        outputs: list[Any] = rows[OUTPUTS].tolist() if OUTPUTS in rows else [None]
        steps = RawSteps(
            _under(rows, columns.OBSERVATIONS),
            _under(rows, columns.ACTIONS),
            rows[columns.REWARDS],
            BatchInfos(arrays, dicts),
            [usual if each is None else each for each in outputs],
        )
        ends = None
        if end:
            flags = columns.TERMINATEDS, columns.TRUNCATEDS, columns.UNFINISHED
            ends = RawEnds._make(
                [
                    _under(end, columns.FINAL_OBSERVATIONS),
                    *(end[each] for each in flags),
                    [self.final_values.pop(n, None) for n in numbers] if self.final_values else (),
                ]
            )
        find_start = self.starts.pop if ends else self.starts.get
        starts = list(map(find_start, numbers, itertools.repeat(self.usual_start)))
        raw = RawEpisodes(
            numbers, starts, np.full(len(numbers), earlier_steps), counts, steps, ends
        )
        encoded, episodes = self._encoder.encode(raw)
        for path in paths_under(rows, *columns.OUTPUT_ROOTS):  # a policy on a device gives arrays
            encoded[path] = Column(rows[path])
        if columns.LOG_PROBS in rows:
            is_known = ~np.isnan(rows[columns.LOG_PROBS])
            encoded[columns.LOG_PROBS] = under_mask(encoded[columns.LOG_PROBS], is_known)
        if end and HAS_FINAL in end:
            for path in paths_under(episodes, columns.FINAL_OBSERVATIONS):
                episodes[path] = under_mask(episodes[path], end[HAS_FINAL])
        if end and columns.SEEDS in end:
            episodes[columns.SEEDS] = Column(end[columns.SEEDS])
        self._segmenter.add(numbers, encoded, episodes)


def _under(rows: Rows, root: str) -> Rows:
    return {path: rows[path] for path in paths_under(rows, root)}


def _joined(parts: Sequence[Rows]) -> Rows:
    """Concatenates tables of arrays. A column that only later tables have is None before them."""
    return {
        path: np.concatenate(
            [
                part[path] if path in part else np.full(len(part[columns.REWARDS]), None)
                for part in parts
            ]
        )
        for path in parts[-1]
    }


def _split(rows: Rows, counts: np.ndarray) -> list[Rows]:
    """Splits a table of arrays into consecutive tables with these numbers of rows."""
    bounds = itertools.pairwise([0, *np.cumsum(counts).tolist()])
    return [{path: values[a:b] for path, values in rows.items()} for a, b in bounds]


def _take(rows: Rows, which: np.ndarray) -> Rows:
    return {path: values.take(which, axis=0) for path, values in rows.items()}
