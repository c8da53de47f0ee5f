"""Holding the raw steps of single environments until there are enough to encode together."""

import functools
import operator
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

from rlrec.base.errors import RlrecError, UnresumableError
from rlrec.recording.packing_thread import PackingThread
from rlrec.values import columns
from rlrec.values.infos import are_of_one_form, value_forms
from rlrec.values.numbers import BadValue
from rlrec.values.types import Value
from rlrec.writing.encoder import Encoder, RawEnds, RawEpisodes, RawSteps, Start, UnstorableError
from rlrec.writing.segmenter import Segmenter

FIELDS = len(RawSteps._fields)
"""A step is kept as this many items of a flat list, in the order of `RawSteps`."""
PIECE_BYTES, PIECE_SECONDS = 1 << 21, 0.1
FIRST_PIECE_ROWS, MAX_PIECE_ROWS = 16, 2048
_PIECES_PER_BATCH = 4


class EpisodeLog(NamedTuple):
    """The raw values of an episode, or of a long episode's steps since it last handed some over."""

    number: int
    start: Start
    steps: list[Any]
    """The steps as one flat list, with `FIELDS` items for each."""
    earlier_steps: int = 0
    """How many steps of the episode were handed over before these."""
    final_observation: Value = None
    terminated: bool = False
    truncated: bool = False
    unfinished: bool = False
    final_value: float | None = None


def raw_episodes(logs: Sequence[EpisodeLog], ended: bool) -> RawEpisodes:
    """Rearranges episode logs into the encoder's input. `ended` says whether they are over."""
    numbers, starts, steps, earlier_steps, *ends = zip(*logs)
    flat: list[Any] = functools.reduce(operator.iconcat, steps, [])
    return RawEpisodes(
        numbers,
        starts,
        earlier_steps,
        [len(each) // FIELDS for each in steps],
        RawSteps._make(flat[field::FIELDS] for field in range(FIELDS)),
        RawEnds._make(ends) if ended else None,
    )


def _by_forms(logs: list[EpisodeLog]) -> list[list[EpisodeLog]]:
    """Splits episode logs into groups whose infos and policy outputs have the same types.

    Episodes that are encoded together share their columns' types. Without the split, an episode
    that is dropped later, with None in an info, would turn the numbers of the others into JSON.
    """

    def free_values(log: EpisodeLog) -> list[list[Any]]:
        steps = RawSteps._make(log.steps[field::FIELDS] for field in range(FIELDS))
        return [list(steps.infos), list(steps.outputs), [log.start.reset_info]]

    raw = raw_episodes(logs, ended=True)
    together = raw.steps.infos, raw.steps.outputs, [start.reset_info for start in raw.starts]
    if all(are_of_one_form(list(values)) for values in together):
        return [logs]
    groups = defaultdict(list)
    for log in logs:
        groups[tuple(map(value_forms, free_values(log)))].append(log)
    return list(groups.values())


class ScalarBuffer:
    """Collects the raw episodes of single environments, and packs them in batches.

    To pack is to encode steps as columns and give them to the segmenter. A long episode comes in
    pieces, which are runs of its steps. The loop's thread only appends to `_ended`. All else
    happens in the packing thread.
    """

    def __init__(self, encoder: Encoder, segmenter: Segmenter, may_drop: bool = False) -> None:
        """`may_drop` says that some of the episodes may never be part of the dataset."""
        self._encoder, self._segmenter, self._may_drop = encoder, segmenter, may_drop
        self.piece_rows = max(1, min(FIRST_PIECE_ROWS, PIECE_BYTES // encoder.observation_bytes))
        """How many steps an episode may gather before it hands them over.

        It adapts to their size.
        """
        self._ended: list[EpisodeLog] = []
        self._waiting_rows = 0
        self._thread = PackingThread(self._pack_ended)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._thread.close(error)

    def add_episode(self, log: EpisodeLog) -> None:
        """Takes an episode that has ended, or the last piece of a long one."""
        if log.earlier_steps:
            self._thread.run(self._pack_last_piece, log)
            return
        self._ended.append(log)
        self._waiting_rows += len(log.steps) // FIELDS + 1  # with its final observation
        if self._waiting_rows >= self.piece_rows * _PIECES_PER_BATCH or self._thread.error:
            self.flush()

    def add_piece(self, log: EpisodeLog) -> None:
        """Takes some steps of an episode that goes on."""
        self._thread.run(self._pack, [log], False)

    def discard(self, number: int) -> None:
        """Drops the pieces of an episode that will not end."""
        self._thread.run(self._segmenter.discard, number)

    def check_shapes(self, log: EpisodeLog, actions: Sequence[Value]) -> None:
        """Raises if a failed episode has a value of the wrong shape, which likely caused it.

        `actions` holds the action that the environment raised on, if it did.
        """
        if log.steps:
            self._thread.run(self._encoder.encode, raw_episodes([log], ended=False))
        observations = [] if log.final_observation is None else [log.final_observation]
        try:
            for root, rows in ((columns.OBSERVATIONS, observations), (columns.ACTIONS, actions)):
                if rows:
                    self._thread.run(self._encoder.space_columns, root, rows)
        except BadValue as bad:
            step = log.earlier_steps + len(log.steps) // FIELDS
            raise UnstorableError.at(log.number, log.start.seed, step, bad) from None

    def flush(self) -> None:
        """Passes on every episode that has ended."""
        self._waiting_rows = 0
        self._thread.flush()

    def _pack_ended(self) -> None:
        """Packs the episodes that have ended. After an error, it packs the rest one by one."""
        logs = self._ended[:]
        del self._ended[: len(logs)]  # the loop may be adding more
        if not logs:
            return
        logs.sort(key=operator.attrgetter("number"))
        groups = _by_forms(logs) if self._may_drop else [logs]
        for done, group in enumerate(groups):
            try:
                self._pack(group, ended=True)
            except RlrecError:
                self._pack_one_by_one([log for each in groups[done:] for log in each])
                return

    def _pack_one_by_one(self, logs: list[EpisodeLog]) -> None:
        """Packs the good episodes, and raises for the first bad one."""
        errors: list[RlrecError] = []
        for log in logs:
            try:
                self._pack([log], ended=True)
            except RlrecError as error:
                is_located = isinstance(error, UnstorableError) or hasattr(error, "__notes__")
                if not (is_located or isinstance(error, UnresumableError)):  # such as a filter's
                    error.add_note(f"(Episode {log.number}, seed {log.start.seed}.)")
                errors.append(error)
        if errors:
            raise errors[0]

    def _pack_last_piece(self, log: EpisodeLog) -> None:
        self._pack_ended()  # an earlier recording of this episode must not land after this one
        self._pack([log], ended=True)

    def _pack(self, logs: list[EpisodeLog], ended: bool) -> None:
        """Encodes logs for the segmenter, and adapts `piece_rows` to their size and speed."""
        started, raw = time.monotonic(), raw_episodes(logs, ended)
        steps, episodes = self._encoder.encode(raw)
        self._segmenter.add(raw.numbers, steps, episodes)
        # Keep batches small in bytes, and quick even under a slow filter.
        row_bytes = sum(column.type().row_bytes for column in steps.values())
        rows_per_second = len(raw.steps.rewards) / max(time.monotonic() - started, 1e-6)
        limits = PIECE_BYTES // row_bytes, int(rows_per_second * PIECE_SECONDS), MAX_PIECE_ROWS
        self.piece_rows = max(1, min(limits))
