"""Sorting the batches of a vector environment into episodes, in array operations."""

from collections.abc import Sequence
from typing import Self

import numpy as np

from rlrec.base.tree import nest
from rlrec.envs.vector import split_infos
from rlrec.policies.policy import NO_OUTPUTS
from rlrec.recording.packing_thread import PackingThread
from rlrec.values import columns
from rlrec.values.columns import paths_under, text_array
from rlrec.writing.encoder import Encoder, RawEnds, RawEpisodes, RawSteps, Start
from rlrec.writing.segmenter import Segmenter

Rows = dict[str, np.ndarray]
"""Raw values by path. The policy's outputs are one dict to a row, and infos can be too."""
NUMBERS, OUTPUTS = "numbers", "outputs"
_BATCH_BYTES = 1 << 22
_LONG_BYTES = 1 << 20
_PLAIN_START = Start()


class VectorBuffer:
    """Takes rows of many episodes, mixed in any way, and passes on each episode once it ends.

    The loop's thread appends to `_steps` and `_ends`, and sets an episode's start before it adds
    any of its steps. All else happens in the packing thread.
    """

    def __init__(self, encoder: Encoder, segmenter: Segmenter) -> None:
        self._encoder, self._segmenter = encoder, segmenter
        self.starts: dict[int, Start] = {}
        """By number, for the episodes whose start is not the default."""
        self.final_values: dict[int, float | None] = {}
        """By number, for truncated episodes. Each is set before its episode's end is added."""
        self.usual_outputs = NO_OUTPUTS
        """Of the steps that come without."""
        self._steps: list[Rows] = []
        self._ends: list[Rows] = []
        self._carried: list[Rows] = []
        """The rows of episodes that go on."""
        self._earlier_steps: dict[int, int] = {}
        """By number, how many steps of each long episode were passed on in pieces."""
        self._waiting_bytes = 0
        self._thread = PackingThread(self._sort_and_pack)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._thread.close(error)

    def add_steps(self, rows: Rows) -> None:
        """Rows with a negative number are left out."""
        self._steps.append(rows)
        self._waiting_bytes += sum(values.nbytes for values in rows.values())
        if self._waiting_bytes > _BATCH_BYTES or self._thread.error:
            self._waiting_bytes = 0
            self._thread.flush()

    def add_ends(self, rows: Rows) -> None:
        """A row for each episode: its number, flags and final observation."""
        self._ends.append(rows)

    def _sort_and_pack(self) -> None:
        # Ends first: the loop may be adding more, and an end comes after its episode's steps.
        ends, steps = _drain(self._ends), _drain(self._steps)
        if not (ends or steps):
            return
        parts = self._carried + steps
        if not _info_columns(parts[-1]):  # once the tracker gives none, it never does again
            parts = list(map(_with_info_dicts, parts))
        for path, usual in ((columns.INFOS, {}), (OUTPUTS, self.usual_outputs)):
            for part in parts if any(path in part for part in parts) else ():
                if path not in part:
                    part[path] = text_array([usual] * len(part[NUMBERS]))
        rows = _joined(parts)
        numbers = rows[NUMBERS]
        order = _stable_order(numbers)[np.count_nonzero(numbers < 0) :]
        numbers = numbers[order]
        firsts = np.flatnonzero(np.diff(numbers, prepend=-1))
        present, counts = numbers[firsts], np.diff(firsts, append=len(numbers))
        ending = _joined(ends) if ends else {NUMBERS: np.zeros(0, np.int64)}
        ending = _take(ending, np.argsort(ending[NUMBERS]))
        has_ended = np.isin(present, ending[NUMBERS])
        row_bytes = sum(values[:1].nbytes for values in rows.values())
        is_long = np.isin(present, list(self._earlier_steps)) | (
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
                self._pack_piece(number, _take(rows, order[firsts[index] : stop]), end)
        self._carried = [_take(rows, order[carried])]
        if (whole := has_ended & ~is_long).any():
            end = _take(ending, np.flatnonzero(~is_long[has_ended]))
            self._pack(
                end[NUMBERS].tolist(),
                _take(rows, order[np.repeat(whole, counts)]),
                counts[whole],
                end,
            )

    def _pack_piece(self, number: int, rows: Rows, end: Rows) -> None:
        """Of a long episode. `end` has a row if this is its last piece."""
        count, earlier = len(rows[NUMBERS]), self._earlier_steps.pop(number, 0)
        self._pack([number], rows, np.array([count]), end, earlier)
        if not len(end[NUMBERS]):
            self._earlier_steps[number] = earlier + count

    def _pack(
        self, numbers: list[int], rows: Rows, counts: np.ndarray, end: Rows, earlier_steps: int = 0
    ) -> None:
        steps = RawSteps(
            _under(rows, columns.OBSERVATIONS),
            _under(rows, columns.ACTIONS),
            rows[columns.REWARDS],
            rows[columns.INFOS].tolist() if columns.INFOS in rows else _info_columns(rows),
            rows[OUTPUTS].tolist() if OUTPUTS in rows else [self.usual_outputs],
        )
        ends = None
        if len(end[NUMBERS]):
            flags = columns.TERMINATEDS, columns.TRUNCATEDS, columns.UNFINISHED
            ends = RawEnds._make(
                [
                    _under(end, columns.FINAL_OBSERVATIONS),
                    *(end[each] for each in flags),
                    [self.final_values.pop(n, None) for n in numbers] if self.final_values else (),
                ]
            )
        find_start = self.starts.pop if ends else self.starts.get
        starts = [find_start(number, _PLAIN_START) for number in numbers]
        raw = RawEpisodes(
            numbers, starts, np.full(len(numbers), earlier_steps), counts, steps, ends
        )
        self._segmenter.add(numbers, *self._encoder.encode(raw))


def _stable_order(numbers: np.ndarray) -> np.ndarray:
    """NumPy sorts 16 bits several times as fast, and the episodes under way are close together."""
    lowest, highest = int(numbers.view(np.uint64).min()), int(numbers.max())  # unsigned, to skip -1
    if 0 <= highest < lowest + 2**15:
        numbers = np.maximum(numbers - lowest, -1).astype(np.int16)
    return np.argsort(numbers, kind="stable")


def _info_columns(rows: Rows) -> Rows:
    return {} if columns.INFOS in rows else _under(rows, columns.INFOS)


def _with_info_dicts(rows: Rows) -> Rows:
    if not (arrays := _info_columns(rows)):
        return rows
    count = len(rows[NUMBERS])
    dicts = text_array(split_infos(nest(arrays, columns.INFOS), range(count), count))
    return {path: rows[path] for path in rows if path not in arrays} | {columns.INFOS: dicts}


def _under(rows: Rows, root: str) -> Rows:
    return {path: rows[path] for path in paths_under(rows, root)}


def _drain(items: list[Rows]) -> list[Rows]:
    taken = items[:]
    del items[: len(taken)]
    return taken


def _joined(parts: Sequence[Rows]) -> Rows:
    return {path: np.concatenate([part[path] for part in parts]) for path in parts[0]}


def _take(rows: Rows, which: np.ndarray) -> Rows:
    return {path: values.take(which, axis=0) for path, values in rows.items()}
