"""From the raw values of many steps to checked columns, a block at a time."""

import bisect
import functools
import itertools
import operator
import time
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from rlrec.base.errors import RlrecError
from rlrec.recording.guards import BoundsGuard, Refusal, place_in_run, refusal
from rlrec.recording.packing_thread import PackingThread
from rlrec.values import columns
from rlrec.values.anomalies import AnomalyFinder
from rlrec.values.columns import Block, Column, is_episode_path
from rlrec.values.infos import Notify, pack_dicts
from rlrec.values.numbers import BadValue, stack
from rlrec.values.packing import pack_rows
from rlrec.writing.segmenter import Segmenter

FIELDS = 5
"""A step is kept as its observation, action, reward, info and outputs, in one flat list."""
_STRETCH_BYTES, _STRETCH_SECONDS = 1 << 21, 0.1
_FIRST_STRETCH_ROWS, _MAX_STRETCH_ROWS = 16, 2048
_STRETCHES_PER_BATCH = 4


class Log(NamedTuple):
    """An episode's raw values, or a stretch of them."""

    number: int
    seed: int | None
    source: int
    reset_info: Any
    steps: list[Any]
    handed_over: int
    """How many earlier steps went to `ScalarBuffer.hold`."""
    final_observation: Any = None
    terminated: bool = False
    truncated: bool = False
    unfinished: bool = False


class ScalarBuffer:
    """Takes logs from the step loop, and soon passes each finished episode to the segmenter."""

    def __init__(
        self,
        observation_space: Any,
        action_space: Any,
        segmenter: Segmenter,
        strict: bool,
        notify: Notify,
    ) -> None:
        self._observation_space, self._action_space = observation_space, action_space
        self._segmenter, self._notify = segmenter, notify
        self._bounds = BoundsGuard(AnomalyFinder(observation_space, action_space), strict, notify)
        self._reward_shape: tuple[int, ...] | None = None
        self.stretch_rows = _FIRST_STRETCH_ROWS
        """How many steps an episode may keep before it hands them over. It follows their size."""
        self._finished: list[Log] = []
        self._waiting_rows = 0
        self._clerk = PackingThread(self._flush)
        self._run = self._clerk.run

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._clerk.close(error)

    def add(self, log: Log) -> None:
        """Take a finished episode."""
        if log.handed_over:
            self._run(self._end_long, log)
            return
        self._finished.append(log)
        self._waiting_rows += len(log.steps) // FIELDS
        if (
            self._waiting_rows >= self.stretch_rows * _STRETCHES_PER_BATCH
            or self._clerk.ticker.error
        ):
            self.flush()

    def hold(self, log: Log) -> None:
        """Take a stretch of an episode that goes on."""
        self._run(self._pass_stretch, log)

    def forget(self, number: int) -> None:
        """Drop what was held of an episode."""
        self._run(self._segmenter.forget, number)

    def check_shapes(self, log: Log, actions: Sequence[Any]) -> None:
        """For an episode that raised: if a value of the wrong shape led to that, raise for it.

        `actions` holds the one that the environment raised on, if it did.
        """
        if log.steps:
            self._run(self._pack, [log], False)
        observations = [] if log.final_observation is None else [log.final_observation]
        try:
            for space, rows, root in (
                (self._observation_space, observations, columns.OBSERVATIONS),
                (self._action_space, actions, columns.ACTIONS),
            ):
                if rows:
                    pack_rows(space, rows, root, self._notify)
        except BadValue as bad:
            raise refusal(_Locator([log])(columns.FINAL_OBSERVATIONS, 0), bad) from None

    def flush(self) -> None:
        self._waiting_rows = 0
        self._clerk.flush()

    def _flush(self) -> None:
        logs = self._finished[:]
        del self._finished[: len(logs)]  # the loop may be adding more
        logs.sort(key=operator.itemgetter(0))
        try:
            self._pass_on(logs)
        except RlrecError:
            # One at a time, to keep the good episodes and to name the first bad one.
            errors: list[RlrecError] = []
            for log in logs:
                try:
                    self._pass_on([log])
                except RlrecError as error:
                    if not isinstance(error, Refusal):  # a filter's, which names no episode
                        error.add_note(f"(Episode {log.number}, seed {log.seed}.)")
                    errors.append(error)
            if errors:
                raise errors[0]  # noqa: B904

    def _pass_on(self, logs: list[Log]) -> None:
        if logs:
            started = time.monotonic()
            steps, episodes = self._pack(logs, ended=True)
            self._segmenter.add_episodes([log.number for log in logs], steps, episodes)
            self._adapt(steps, started)

    def _pass_stretch(self, log: Log, ended: bool = False) -> Block:
        started = time.monotonic()
        steps, row = self._pack([log], ended)
        self._segmenter.add_stretch(log.number, steps)
        self._adapt(steps, started)
        return row

    def _adapt(self, steps: Block, started: float) -> None:
        """Keep batches small in bytes, and quick even under a slow filter."""
        size = sum(column.type().row_bytes for column in steps.values())
        count = len(steps[columns.REWARDS].values)
        in_time = int(count * _STRETCH_SECONDS / max(time.monotonic() - started, 1e-6))
        self.stretch_rows = max(1, min(_STRETCH_BYTES // size, in_time, _MAX_STRETCH_ROWS))

    def _end_long(self, log: Log) -> None:
        self._flush()  # an earlier take of this episode must not land after this one
        self._segmenter.end_stretches(log.number, self._pass_stretch(log, ended=True))

    def _pack(self, logs: Sequence[Log], ended: bool) -> tuple[Block, Block]:
        where = _Locator(logs)
        try:
            steps = self._pack_steps(logs, where.ends)
            episodes = self._pack_episodes(logs) if ended else {}
            self._bounds.check(steps | episodes, where)
        except BadValue as bad:
            raise refusal(where(bad.path, bad.row), bad) from None
        return steps, episodes

    def _pack_steps(self, logs: Sequence[Log], ends: list[int]) -> Block:
        flat: list[Any] = functools.reduce(operator.iconcat, [log.steps for log in logs], [])
        observations, actions, rewards, infos, outputs = (flat[i::FIELDS] for i in range(FIELDS))
        notify = self._notify
        block = pack_rows(self._observation_space, observations, columns.OBSERVATIONS, notify)
        block |= pack_rows(self._action_space, actions, columns.ACTIONS, notify)
        block[columns.REWARDS] = Column(self._pack_rewards(rewards))
        terminateds, truncateds = np.zeros((2, len(rewards)), bool)
        lasts = np.array(ends) - 1
        terminateds[lasts] = [log.terminated for log in logs]
        truncateds[lasts] = [log.truncated for log in logs]
        block |= {columns.TERMINATEDS: Column(terminateds), columns.TRUNCATEDS: Column(truncateds)}
        return block | pack_dicts(infos, columns.INFOS, notify) | pack_outputs(outputs, notify)

    def _pack_rewards(self, rewards: list[Any]) -> np.ndarray:
        if self._reward_shape is None:
            self._reward_shape = np.shape(np.asarray(rewards[0], object))[:1]
        return stack(rewards, self._reward_shape, np.dtype(np.float64), columns.REWARDS)

    def _pack_episodes(self, logs: Sequence[Log]) -> Block:
        _, seeds, sources, reset_infos, steps, handed_over, finals, *_, unfinished = zip(*logs)
        lengths = np.array(list(map(len, steps))) // FIELDS + handed_over
        return {
            columns.LENGTHS: Column(lengths),
            columns.SEEDS: pack_seeds(seeds),
            **pack_rows(self._observation_space, finals, columns.FINAL_OBSERVATIONS, self._notify),
            **pack_dicts(reset_infos, columns.RESET_INFOS, self._notify),
            columns.UNFINISHED: Column(np.array(unfinished, bool)),
            columns.SOURCES: Column(np.array(sources, np.int32)),
        }


def pack_seeds(seeds: Sequence[int | None]) -> Column:
    mask = np.array([seed is not None for seed in seeds]) if None in seeds else None
    return Column(np.array([seed or 0 for seed in seeds], np.int64), mask)


def pack_outputs(outputs: Sequence[Any], notify: Notify) -> Block:
    """The columns of what the policy gave beside its actions."""
    if len(outputs) > 1 and all(map(operator.is_, outputs, itertools.repeat(outputs[0]))):
        repeated = np.zeros(len(outputs), np.intp)
        return columns.rows_of(pack_outputs(outputs[:1], notify), repeated)
    block = {path[1:]: column for path, column in pack_dicts(outputs, "", notify).items()}
    for path in block.keys() & {columns.LOG_PROBS, columns.VALUES}:
        block[path] = block[path]._replace(values=block[path].values.astype(np.float32))
    return block


class _Locator:
    """Names the episode and step of a row of some logs' columns."""

    def __init__(self, logs: Sequence[Log]) -> None:
        self._logs = logs
        self.ends = list(itertools.accumulate(len(log.steps) // FIELDS for log in logs))

    def __call__(self, path: str, row: int) -> str:
        index = row if is_episode_path(path) else bisect.bisect(self.ends, row)
        log = self._logs[index]
        rest = 0 if is_episode_path(path) else self.ends[index] - row
        return place_in_run(log.number, log.seed, log.handed_over + len(log.steps) // FIELDS - rest)
