"""Following the episodes of a vector environment through its automatic resets."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from rlrec.base.errors import RlrecError
from rlrec.base.tree import map_leaves
from rlrec.envs.vector import (
    NEXT_STEP,
    SAME_STEP,
    check_lanes,
    info_arrays,
    lanes_and_spaces,
    split_infos,
    vector_layers,
)
from rlrec.recording.vector.autoreset import AutoresetCheck
from rlrec.recording.vector.buffer import LANES, OUTPUTS, VectorBuffer
from rlrec.recording.vector.held_steps import Rows
from rlrec.recording.vector.skipped_steps import SkippedStepCheck
from rlrec.values import columns
from rlrec.values.batches import stack_rows
from rlrec.values.columns import final_path, text_array
from rlrec.values.schema import MAX_COLUMNS
from rlrec.values.snapshot import IMMUTABLE, MAX_DEPTH, same, snapshot, snapshot_info
from rlrec.values.spaces import ARRAY_SPACES, map_space, members
from rlrec.writing.encoder import Start

_FINALS = ("final_obs", "final_observation")
_ENDINGS = (*_FINALS, "final_info")
_NONE = np.zeros(0, np.intp)


Ended = Callable[[np.ndarray], None]
"""Takes three rows: the numbers and lengths of some episodes, and whether each is unfinished."""


class EpisodeTracker:
    """Numbers the episodes as they start, and gives their steps to a buffer.

    A lane is one of the vector environment's sub-environments.
    """

    def __init__(
        self,
        env: Any,
        mode: str,
        buffer: VectorBuffer,
        keeps_infos: bool,
        on_end: Ended | None = None,
    ) -> None:
        count, self._observation_space, self._action_space = lanes_and_spaces(env)
        self.count, self.mode, self.buffer = count, mode, buffer
        self._keeps_infos, self._on_end = keeps_infos, on_end
        self._skipped_steps, self._autoreset = SkippedStepCheck(env), AutoresetCheck(env, mode)
        self._statistics = {getattr(each, "_stats_key", "episode") for each in vector_layers(env)}
        """The keys under which Gymnasium's RecordEpisodeStatistics sums up an ended episode."""
        self._reset_keys: set[Any] = set()
        """The keys of the infos that calls of `reset` have given."""
        self.numbers = np.full(count, -1)
        """Each lane's episode, or -1 between episodes."""
        self.lengths = np.zeros(count, np.int64)
        self.started = 0
        self.final_value: Callable[[int, Any], float | None] | None = None
        """Gives the value of the last observation of a truncated lane, if there are values."""
        self.wanted = range(2**62)
        """The episodes to record."""
        self._recorded = self.numbers.copy()
        """Like `numbers`, with -1 also for an episode that is not wanted."""
        self._awaiting_reset = _NONE
        self._observations: Rows = {}
        self._info_layout: dict[str, Any] | None = None
        """The types and shapes of the first step's infos. Those like them are kept as arrays."""

    def reset(
        self, lanes: np.ndarray, observations: Any, infos: Any, starts: Sequence[Start] = ()
    ) -> None:
        """`lanes` were reset by a call. What was under way there is truncated.

        `starts` has an item for every lane, if the call gave seeds or options.
        """
        self.cut(lanes, unfinished=False)
        fresh = self._copy(self._observation_space, observations, columns.OBSERVATIONS)
        if self._observations:  # a partial reset need not report the other lanes
            kept = np.isin(np.arange(self.count), lanes, invert=True)
            for path, values in fresh.items():
                values[kept] = self._observations[path][kept]
        self._observations = fresh
        self._awaiting_reset = np.setdiff1d(self._awaiting_reset, lanes)
        if self.mode == SAME_STEP:
            self._reset_keys.update(*split_infos(infos, lanes.tolist(), self.count))
        self._begin(lanes, self._reset_infos(infos, lanes), starts)

    def observations(self) -> Any:
        """Every lane's latest, nested like their space. They must not be changed."""
        return self._nested(self._observations)

    def _nested(self, found: Rows) -> Any:
        return map_space(lambda path, _: found[path], self._observation_space, columns.OBSERVATIONS)

    def copy_actions(self, actions: Any) -> Rows:
        """To be called before the step, which may change them."""
        return self._copy(self._action_space, actions, columns.ACTIONS)

    def step(self, actions: Rows, result: Any, outputs: Any = None) -> np.ndarray:
        """Note what `step` returned. Gives the lanes whose episodes ended."""
        observations, rewards, terminateds, truncateds, infos = result
        rewards = self._of_each_lane(np.array(rewards), "rewards")
        terminateds = self._flags(terminateds, "terminations")
        truncateds = self._flags(truncateds, "truncations")
        ended = (terminateds | truncateds).nonzero()[0]
        resets_now = self.mode == SAME_STEP and len(ended) > 0
        following = self._copy(self._observation_space, observations, columns.OBSERVATIONS)
        if self._autoreset.is_needed:
            self._check_mode(following, rewards, terminateds | truncateds, infos)
        if not self._skipped_steps.is_over:
            under_way = (self.numbers >= 0) & ~(terminateds | truncateds)
            some_reset = resets_now or len(self._awaiting_reset) > 0
            self._skipped_steps.see(self._observations, following, under_way, some_reset)
        rows = self._observations | actions
        rows[columns.REWARDS] = rewards
        at_ends = split_infos(infos, ended.tolist(), self.count) if resets_now else []
        parted = list(map(self._parted, at_ends)) if self._keeps_infos else []
        if self._keeps_infos:
            rows |= self._step_infos(infos, ended, [last for last, _ in parted])
        if outputs is not None:
            rows[OUTPUTS] = outputs
        self.buffer.add_step(self._recorded.copy(), rows)
        self.lengths += 1
        self._observations = following

        if len(ended):
            finals = self._finals(at_ends) if resets_now else self._current(ended)
            self._end(ended, finals, terminateds[ended], truncateds[ended], unfinished=False)
        if resets_now:
            self._begin(ended, self._copies([first for _, first in parted], infos))
        elif len(waited := self._awaiting_reset):
            self._begin(waited, self._reset_infos(infos, waited))
        self._awaiting_reset = ended if self.mode == NEXT_STEP else _NONE
        return ended

    def _of_each_lane(self, values: np.ndarray, what: str) -> np.ndarray:
        check_lanes(len(values) if values.ndim else 1, self.count, what)
        return values.reshape(1) if not values.ndim else values

    def _flags(self, flags: Any, what: str) -> np.ndarray:
        return self._of_each_lane(np.asarray(flags, bool).reshape(-1), what)

    def _check_mode(
        self, following: Rows, rewards: np.ndarray, ends: np.ndarray, infos: Any
    ) -> None:
        if len(waited := self._awaiting_reset):
            self._autoreset.see_reset_step(rewards[waited], ends[waited])
        may_have_finals = not isinstance(infos, Mapping) or not infos.keys().isdisjoint(_FINALS)
        if may_have_finals and len(ended := ends.nonzero()[0]):
            own = split_infos(infos, ended.tolist(), self.count)
            if all(_final_in(info) is not None for info in own):
                returned = {path: values[ended] for path, values in following.items()}
                if not same(self._finals(own), returned):
                    self._autoreset.see_other_finals()

    def cut(self, lanes: np.ndarray, unfinished: bool) -> None:
        """Truncate the episodes of `lanes`. Their steps are ignored until they next reset."""
        stepped = lanes[(self.lengths[lanes] > 0) & (self.numbers[lanes] >= 0)]
        if len(stepped):
            true = np.ones(len(stepped), bool)
            self._end(stepped, self._current(stepped), ~true, true, unfinished)
        self.numbers[lanes] = self._recorded[lanes] = -1

    def _reset_infos(self, infos: Any, lanes: np.ndarray) -> list[Any]:
        if not (infos and self._keeps_infos):
            return []
        return self._copies(split_infos(infos, lanes.tolist(), self.count), infos)

    def _begin(self, lanes: np.ndarray, infos: list[Any], starts: Sequence[Start] = ()) -> None:
        """Starts an episode in each of `lanes`. `infos` has their reset infos, or is empty."""
        numbers = np.arange(self.started, self.started + len(lanes))
        self.numbers[lanes], self.lengths[lanes] = numbers, 0
        first, self.started = self.started, self.started + len(lanes)
        if first < self.wanted.start or self.started > self.wanted.stop:
            numbers[(numbers < self.wanted.start) | (numbers >= self.wanted.stop)] = -1
        self._recorded[lanes] = numbers
        if any(infos) or starts:
            infos = infos or [{}] * len(lanes)
            for number, lane, info in zip(numbers.tolist(), lanes.tolist(), infos):
                if number >= 0:
                    start = starts[lane] if starts else Start()
                    self.buffer.starts[number] = start._replace(reset_info=info)

    def _end(
        self, lanes: np.ndarray, finals: Rows, terminateds: Any, truncateds: Any, unfinished: bool
    ) -> None:
        if self.final_value:
            batch = self._nested(finals)
            for row in np.flatnonzero(~terminateds & (self._recorded[lanes] >= 0)).tolist():
                lane, observation = int(lanes[row]), map_leaves(operator.itemgetter(row), batch)
                number = int(self._recorded[lane])
                self.buffer.final_values[number] = self.final_value(lane, observation)
        rows = {final_path(path): values for path, values in finals.items()}
        rows[LANES], rows[columns.UNFINISHED] = lanes, np.full(len(lanes), unfinished)
        rows[columns.TERMINATEDS], rows[columns.TRUNCATEDS] = terminateds, truncateds
        if min((numbers := self._recorded[lanes]).tolist()) < 0:
            rows = {path: values[numbers >= 0] for path, values in rows.items()}
        if len(kept := rows[LANES]):
            self.buffer.add_ends(rows)
            if self._on_end:
                facts = self._recorded[kept], self.lengths[kept], rows[columns.UNFINISHED]
                self._on_end(np.array(facts))
        self.numbers[lanes] = self._recorded[lanes] = -1

    def _current(self, lanes: np.ndarray) -> Rows:
        return {path: values.take(lanes, axis=0) for path, values in self._observations.items()}

    def _own(self, info: dict[Any, Any]) -> dict[Any, Any]:
        """Without what a same-step reset adds about the episode before."""
        if self.mode != SAME_STEP:
            return info
        return {key: value for key, value in info.items() if key not in _ENDINGS}

    def _parted(self, info: dict[Any, Any]) -> tuple[dict[Any, Any], dict[Any, Any]]:
        """A lane's info from a same-step reset, as the ended episode's and the next one's.

        Without a `final_info`, whatever no call of `reset` has given describes the step.
        """
        if (final := info.get("final_info")) is not None:
            of_the_step = self._statistics - self._reset_keys
        else:
            final, of_the_step = {}, info.keys() - self._reset_keys
        moved = {key: each for key, each in info.items() if key in of_the_step}
        return moved | dict(final), {key: each for key, each in info.items() if key not in moved}

    def _step_infos(self, infos: Any, ended: np.ndarray, last_infos: list[Any]) -> Rows:
        """A step's infos as arrays, with a dict for each lane that those cannot describe.

        `last_infos` are those of the `ended` lanes, if these were reset in the same step.
        """
        if not last_infos and (arrays := self._steady_arrays(infos, _NONE)) is not None:
            return arrays
        # The last step of an episode often has keys of its own.
        arrays = self._steady_arrays(infos, ended) if len(ended) else None
        self._info_layout = self._info_layout or {}
        dicts = np.empty(self.count, object)
        if arrays is None:
            own = split_infos(infos, range(self.count), self.count)
            dicts[:] = text_array(self._copies(own, infos))
        if arrays is not None or last_infos:
            own = last_infos or split_infos(infos, ended.tolist(), self.count)
            dicts[ended] = text_array(self._copies(own, infos))
        return (arrays or {}) | {columns.INFOS: dicts}

    def _steady_arrays(self, infos: Any, left_out: np.ndarray) -> Rows | None:
        """The infos as columns, if all running lanes but `left_out` have the usual layout."""
        if not infos:
            arrays: Rows | None = {}
        else:
            lanes = self.numbers >= 0
            lanes[left_out] = False
            arrays = info_arrays(infos, lanes, _ENDINGS if self.mode == SAME_STEP else ())
        if arrays is None or len(arrays) > MAX_COLUMNS:
            return None
        layout = {path: (values.dtype, values.shape) for path, values in arrays.items()}
        if self._info_layout is None:
            self._info_layout = layout
        return arrays if layout == self._info_layout else None

    def _copies(self, own: list[dict[Any, Any]], infos: Any) -> list[Any]:
        """Lanes' infos, split from `infos`, as they are stored."""
        kept = map(self._own, own)
        # Copying each lane's info would be most of the cost of a fast simulator's step.
        return list(kept if _only_scalars(infos, self.count) else map(snapshot_info, kept))

    def _finals(self, infos: list[dict[Any, Any]]) -> Rows:
        """The final observations in the infos of some lanes."""
        finals = list(map(_final_in, infos))
        if any(final is None for final in finals):
            raise RlrecError(
                "The vector environment resets in the same step, but gives no info['final_obs']. "
                "Check its autoreset mode."
            )
        batch = stack_rows(self._observation_space, finals)
        return self._copy(self._observation_space, batch, columns.OBSERVATIONS, len(infos))

    def _copy(self, space: Any, batch: Any, path: str, count: int | None = None) -> Rows:
        """A batch's leaves by path, each an array of our own with a row for each lane."""
        count = self.count if count is None else count
        if isinstance(space, ARRAY_SPACES):
            values = np.array(batch)
            if values.shape != (count, *space.shape):
                raise RlrecError(
                    f"A batch of {path} has shape {values.shape}, where {(count, *space.shape)} "
                    "is expected. Mend the vector environment or the policy."
                )
            return {path: values}
        if (inside := members(space)) is None:
            check_lanes(len(values := text_array(map(snapshot, batch))), count, path)
            return {path: values}
        if isinstance(batch, dict | tuple | list) and len(batch) > len(inside):
            raise RlrecError(
                f"A batch of {path} has more parts than its space, which has only {list(inside)}. "
                "Add the others to the space, or leave them out."
            )
        rows: Rows = {}
        for key, (name, member) in inside.items():
            try:
                part = batch[key]
            except (LookupError, TypeError):
                raise RlrecError(
                    f"A batch of {path} lacks the part {key!r} of its space. "
                    "Mend the vector environment or the policy."
                ) from None
            rows |= self._copy(member, part, f"{path}/{name}", count)
        return rows


def _final_in(info: dict[Any, Any]) -> Any:
    return next((info[key] for key in _FINALS if key in info), None)


def _only_scalars(infos: Any, count: int, depth: int = 0) -> bool:
    """Whether each array has one number for each lane, so that a lane's info shares no memory."""
    if type(infos) is dict and depth < MAX_DEPTH:
        return all(_only_scalars(each, count, depth + 1) for each in infos.values())
    return type(infos) is np.ndarray and infos.shape == (count,) and infos.dtype.type in IMMUTABLE
