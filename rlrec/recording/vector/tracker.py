"""Following the episodes of a vector environment, step by step and to their ends."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from rlrec.base.errors import RlrecError, UnresumableError
from rlrec.base.tree import map_leaves
from rlrec.envs.batched.batches import (
    NEXT_STEP,
    SAME_STEP,
    arrays_like,
    check_lanes,
    form_of,
    info_arrays,
    lanes_and_spaces,
    split_infos,
)
from rlrec.envs.batched.simulator import DeviceLanes
from rlrec.envs.wrapper import layers
from rlrec.recording.vector.buffer import HAS_FINAL, LANES, OUTPUTS, VectorBuffer
from rlrec.recording.vector.checks import AutoresetCheck, SkippedStepCheck
from rlrec.recording.vector.held_steps import Rows
from rlrec.values import columns
from rlrec.values.batches import stack_rows
from rlrec.values.columns import final_path, text_array
from rlrec.values.schema import MAX_COLUMNS
from rlrec.values.snapshot import IMMUTABLE, MAX_DEPTH, same, snapshot, snapshot_info
from rlrec.values.spaces import ARRAY_SPACES, map_space, members
from rlrec.values.types import Batch, Info, Space, Value, VectorEnvLike, VectorInfos, VectorStep
from rlrec.writing.encoder import Start

_FINALS = ("final_obs", "final_observation")
_ENDINGS = (*_FINALS, "final_info")
_NONE = np.zeros(0, np.intp)


class EpisodeTracker:
    """Follows the episodes of a vector environment to their ends, and buffers their steps.

    A lane is one of the vector environment's sub-environments. The caller says where an episode
    begins. What a lane does between episodes is checked, and not recorded.
    """

    def __init__(
        self,
        env: VectorEnvLike,
        mode: str,
        buffer: VectorBuffer,
        keeps_infos: bool,
        is_known: bool = False,
    ) -> None:
        """`is_known` says that the simulator is known to step and to reset as it declares."""
        count, self._observation_space, self._action_space = lanes_and_spaces(env)
        self.count, self.mode, self.buffer, self.keeps_infos = count, mode, buffer, keeps_infos
        self._skipped_steps, self._autoreset = SkippedStepCheck(env), AutoresetCheck(env, mode)
        self._skipped_steps.is_over |= is_known
        self._autoreset.must_be_tested &= not is_known
        self._statistics = {getattr(each, "_stats_key", "episode") for each in layers(env)}
        """The keys under which Gymnasium's RecordEpisodeStatistics sums up an ended episode."""
        self._reset_keys: set[Any] = set()
        """The keys of the infos that calls of `reset` have given."""
        self.is_running = np.zeros(count, bool)
        self.numbers = np.full(count, -1)
        """The number of the episode that is being recorded in each lane, or -1 for none."""
        self.lengths = np.zeros(count, np.int64)
        self.seeds: np.ndarray | None = None
        """Each lane's seed. A caller can set it, to save the cost of a `Start` for each episode."""
        self.final_value: Callable[[int, Any], float | None] | None = None
        """A function that gives the policy's value of a lane's final observation, or None."""
        self.has_finals = env.has_finals if isinstance(env, DeviceLanes) else True
        """False for a simulator that resets an ended lane and loses its final observation."""
        self.awaits_reset = np.zeros(count, bool)
        """In next-step mode, the lanes that the next step will only reset."""
        self._observations: Rows = {}
        self._output_paths: set[str] | None = None
        self._info_form: dict[str, Any] | None = None
        """The types and shapes of the first step's infos. Those like them are kept as arrays."""

    def see_reset(self, lanes: np.ndarray, observations: Batch, infos: VectorInfos) -> None:
        """Notes what a call of `reset` returned for some lanes, in which no episode is running."""
        fresh = self._copy(self._observation_space, observations, columns.OBSERVATIONS)
        # A partial reset need not return the other lanes' observations.
        if self._observations and len(lanes) < self.count:
            for path, values in fresh.items():
                kept = self._observations[path]
                fresh[path] = kept = kept.astype(np.result_type(kept, values), copy=False)
                kept[lanes] = values.take(lanes, axis=0)
        self._observations, self.awaits_reset[lanes] = fresh, False
        if self.mode == SAME_STEP and infos:
            self._reset_keys.update(*split_infos(infos, lanes.tolist(), self.count))

    def begin(self, lanes: np.ndarray, numbers: np.ndarray) -> None:
        """Starts an episode in each of `lanes`. One with the number -1 is not recorded."""
        self.is_running[lanes], self.numbers[lanes], self.lengths[lanes] = True, numbers, 0

    def reset_infos(self, infos: VectorInfos, lanes: np.ndarray) -> list[Info]:
        """Returns the infos of some lanes that have just been reset, as they are stored."""
        if not (infos and self.keeps_infos):
            return [{}] * len(lanes)
        return self._storable_infos(split_infos(infos, lanes.tolist(), self.count), infos)

    @property
    def needs_one_more_step(self) -> bool:
        """Whether an episode has just ended, and the next step must test the autoreset mode."""
        return self._autoreset.must_be_tested and bool(self.awaits_reset.any())

    def observations(self) -> Batch:
        """Returns every lane's latest observation as a batch, which must not be changed."""
        return self._nested(self._observations)

    def _nested(self, rows: Rows) -> Batch:
        """Arranges observation arrays, given by path, in the structure of their space."""
        return map_space(lambda path, _: rows[path], self._observation_space, columns.OBSERVATIONS)

    def copy_actions(self, actions: Batch) -> Rows:
        """Returns a copy of a batch of actions. Call it before the step, which may change them."""
        return self._copy(self._action_space, actions, columns.ACTIONS)

    def step(
        self, actions: Rows, result: VectorStep, outputs: np.ndarray | Rows | None = None
    ) -> np.ndarray:
        """Checks and buffers what a step returned, and returns the lanes whose episodes ended."""
        observations, rewards, terminateds, truncateds, infos = result
        rewards = self._of_each_lane(np.array(rewards), "rewards")
        terminateds = self._flags(terminateds, "terminations")
        truncateds = self._flags(truncateds, "truncations")
        ends, awaited_reset = terminateds | truncateds, self.awaits_reset
        ended: np.ndarray = (ends & self.is_running).nonzero()[0]
        next_observations = self._copy(self._observation_space, observations, columns.OBSERVATIONS)
        if self._autoreset.must_be_tested:
            self._check_mode(next_observations, rewards, ends, infos)
        if not self._skipped_steps.is_over:
            some_reset = (ends if self.mode == SAME_STEP else awaited_reset).any()
            under_way = self.is_running & ~ends
            self._skipped_steps.see(
                self._observations, next_observations, under_way, bool(some_reset)
            )
        rows = self._observations | actions
        rows[columns.REWARDS] = rewards
        resets_now = self.mode == SAME_STEP and len(ended) > 0
        end_infos = split_infos(infos, ended.tolist(), self.count) if resets_now else []
        if self.keeps_infos:
            rows |= self._step_infos(
                infos, ended, [self._split_reset_info(each)[0] for each in end_infos]
            )
        if outputs is not None:
            rows |= self._same_outputs(outputs) if isinstance(outputs, dict) else {OUTPUTS: outputs}
        self.buffer.add_step(self.numbers.copy(), rows)
        self.lengths += 1
        self._observations = next_observations

        if len(ended):
            finals = self._finals(end_infos) if resets_now else self._current(ended)
            if self.final_value:
                self._note_final_values(ended, finals, ~terminateds[ended])
            self._end(ended, finals, terminateds[ended], truncateds[ended], False, self.has_finals)
            self.is_running[ended] = False
        if self.mode == NEXT_STEP:
            self.awaits_reset = ends
        self._see_automatic_resets(ends if self.mode == SAME_STEP else awaited_reset, infos)
        return ended

    def _same_outputs(self, outputs: Rows) -> Rows:
        """Returns a policy's arrays, and raises unless they are those of its first step.

        The buffer cannot tell that a step lacks an array.
        """
        if self._output_paths is None:
            self._output_paths = set(outputs)
        if changed := self._output_paths ^ outputs.keys():
            raise UnresumableError(
                f"The policy gives {min(changed)} in some steps and not in others. A script on "
                "tensors must give the same outputs in every step."
            )
        return outputs

    def _see_automatic_resets(self, was_reset: np.ndarray, infos: VectorInfos) -> None:
        """Does nothing. A subclass can begin the episodes that the simulator starts by itself."""

    def _of_each_lane(self, values: np.ndarray, what: str) -> np.ndarray:
        """Returns `values` with a first axis. Raises unless there is one value for each lane."""
        check_lanes(len(values) if values.ndim else 1, self.count, what)
        return values.reshape(1) if not values.ndim else values

    def _flags(self, flags: ArrayLike, what: str) -> np.ndarray:
        return self._of_each_lane(np.asarray(flags, bool).reshape(-1), what)

    def _check_mode(
        self, next_observations: Rows, rewards: np.ndarray, ends: np.ndarray, infos: VectorInfos
    ) -> None:
        """Raises if a step's results contradict the autoreset mode."""
        if len(waited := self.awaits_reset.nonzero()[0]):
            self._autoreset.see_reset_step(rewards[waited], ends[waited])
        may_have_finals = not isinstance(infos, Mapping) or not infos.keys().isdisjoint(_FINALS)
        if may_have_finals and len(ended := ends.nonzero()[0]):
            lane_infos = split_infos(infos, ended.tolist(), self.count)
            if all(_final_in(info) is not None for info in lane_infos):
                returned = {path: values[ended] for path, values in next_observations.items()}
                if not same(self._finals(lane_infos), returned):
                    self._autoreset.see_other_finals()

    def cut(self, lanes: np.ndarray, unfinished: bool, has_value: bool = True) -> None:
        """Truncates the recordings in `lanes`. Their episodes run on until they are stopped."""
        if len(stepped := lanes[self.lengths[lanes] > 0]):
            true = np.ones(len(stepped), bool)
            finals = self._current(stepped)
            self._note_final_values(stepped, finals, true & has_value)
            self._end(stepped, finals, ~true, true, unfinished)
        self.numbers[lanes] = -1

    def stop(self, lanes: np.ndarray) -> None:
        """Stops following the episodes in `lanes`. A recording that has not ended is lost."""
        self.is_running[lanes], self.numbers[lanes] = False, -1

    def _note_final_values(self, lanes: np.ndarray, finals: Rows, is_asked: np.ndarray) -> None:
        """Gives the buffer the policy's value of each final observation that `is_asked` flags."""
        if self.final_value:
            batch, numbers = self._nested(finals), self.numbers[lanes]
            for row in np.flatnonzero(is_asked & (numbers >= 0)).tolist():
                observation = map_leaves(operator.itemgetter(row), batch)
                value = self.final_value(int(lanes[row]), observation)
                self.buffer.final_values[int(numbers[row])] = value

    def _end(
        self,
        lanes: np.ndarray,
        finals: Rows,
        terminateds: np.ndarray,
        truncateds: np.ndarray,
        unfinished: bool,
        has_finals: bool = True,
    ) -> None:
        """Gives the buffer the final observations and end flags of those lanes that record.

        Without `has_finals`, the `finals` are those of a reset, and are stored as absent.
        """
        numbers = self.numbers[lanes]
        rows = {final_path(path): values for path, values in finals.items()}
        rows[LANES], rows[columns.UNFINISHED] = lanes, np.full(len(lanes), unfinished)
        rows[columns.TERMINATEDS], rows[columns.TRUNCATEDS] = terminateds, truncateds
        if not self.has_finals:
            rows[HAS_FINAL] = np.full(len(lanes), has_finals)
        if self.seeds is not None:
            rows[columns.SEEDS] = self.seeds[lanes]
        if min(numbers.tolist()) < 0:
            rows = {path: values[numbers >= 0] for path, values in rows.items()}
        if len(rows[LANES]):
            self.buffer.add_ends(rows)
        self.numbers[lanes] = -1

    def _current(self, lanes: np.ndarray) -> Rows:
        """Returns the latest observations of `lanes`, as arrays by path."""
        return {path: values.take(lanes, axis=0) for path, values in self._observations.items()}

    def _without_final_keys(self, info: Info) -> Info:
        """Returns an info without what a same-step reset adds about the episode before."""
        if self.mode != SAME_STEP:
            return info
        return {key: value for key, value in info.items() if key not in _ENDINGS}

    def _split_reset_info(self, info: Info) -> tuple[Info, Info]:
        """Splits a lane's info from a same-step reset into the ended episode's and the next one's.

        Without a `final_info`, the ended episode gets each key that `reset` has never given.
        """
        if (final := info.get("final_info")) is not None:
            of_the_step = self._statistics - self._reset_keys
        else:
            final, of_the_step = {}, info.keys() - self._reset_keys
        moved = {key: each for key, each in info.items() if key in of_the_step}
        return moved | dict(final), {key: each for key, each in info.items() if key not in moved}

    def _step_infos(self, infos: VectorInfos, ended: np.ndarray, last_infos: list[Any]) -> Rows:
        """Returns a step's infos as arrays, with a dict for each lane that those cannot describe.

        `last_infos` are those of the `ended` lanes, if these were reset in the same step.
        """
        if not last_infos and (arrays := self._steady_arrays(infos, _NONE)) is not None:
            return arrays
        # The last step of an episode often has keys of its own.
        arrays = self._steady_arrays(infos, ended) if len(ended) else None
        self._info_form = self._info_form or {}
        dicts = np.empty(self.count, object)
        if arrays is None:
            recorded = (self.numbers >= 0).nonzero()[0]
            lane_infos = split_infos(infos, recorded.tolist(), self.count)
            dicts[recorded] = text_array(self._storable_infos(lane_infos, infos))
        if arrays is not None or last_infos:
            lane_infos = last_infos or split_infos(infos, ended.tolist(), self.count)
            dicts[ended] = text_array(self._storable_infos(lane_infos, infos))
        return (arrays or {}) | {columns.INFOS: dicts}

    def _steady_arrays(self, infos: VectorInfos, left_out: np.ndarray) -> Rows | None:
        """Returns the infos as arrays, or None unless their types and shapes are the first step's.

        Only the running lanes count, apart from those in `left_out`.
        """
        quick: Rows = {}
        if self._info_form is not None and arrays_like(infos, self._info_form, quick):
            return quick
        if not infos:
            arrays: Rows | None = {}
        else:
            lanes = self.is_running.copy()
            lanes[left_out] = False
            arrays = info_arrays(infos, lanes, _ENDINGS if self.mode == SAME_STEP else ())
        if arrays is None or len(arrays) > MAX_COLUMNS:
            return None
        form = form_of(arrays)
        if self._info_form is None:
            self._info_form = form
        return arrays if form == self._info_form else None

    def _storable_infos(self, lane_infos: list[Info], infos: VectorInfos) -> list[Info]:
        """Returns the `lane_infos`, which were split from `infos`, copied and ready to store."""
        kept = map(self._without_final_keys, lane_infos)
        # Copying each lane's info would be most of the cost of a fast simulator's step.
        return list(kept if _only_scalars(infos, self.count) else map(snapshot_info, kept))

    def _finals(self, infos: list[Info]) -> Rows:
        """Returns the final observations in the infos of some lanes."""
        finals = list(map(_final_in, infos))
        if any(final is None for final in finals):
            raise RlrecError(
                "The vector environment resets in the same step, but gives no info['final_obs']. "
                "Check its autoreset mode."
            )
        batch = stack_rows(self._observation_space, finals)
        return self._copy(self._observation_space, batch, columns.OBSERVATIONS, len(infos))

    def _copy(self, space: Space, batch: Batch, path: str, count: int | None = None) -> Rows:
        """Returns a checked copy of each leaf of a batch by its path, with a row for each lane."""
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


class EveryEpisodeTracker(EpisodeTracker):
    """Numbers and records every episode of a vector environment that the user's own loop steps.

    A lane is one of its sub-environments.
    """

    started = 0
    """The number of the next episode."""

    def reset(
        self, lanes: np.ndarray, observations: Batch, infos: VectorInfos, starts: Sequence[Start]
    ) -> None:
        """Takes a reset of `lanes`: it truncates their episodes, and begins new ones."""
        self.cut(lanes, unfinished=False)
        self.see_reset(lanes, observations, infos)
        pairs = zip(starts, self.reset_infos(infos, lanes))
        self._begin_next(lanes, [start._replace(reset_info=info) for start, info in pairs])

    def _see_automatic_resets(self, was_reset: np.ndarray, infos: VectorInfos) -> None:
        """Begins a new episode in each lane that the vector environment has reset by itself."""
        if not len(lanes := was_reset.nonzero()[0]):
            return
        starts = []
        if infos and self.keeps_infos:
            lane_infos = split_infos(infos, lanes.tolist(), self.count)
            if self.mode == SAME_STEP:
                lane_infos = [self._split_reset_info(each)[1] for each in lane_infos]
            starts = [Start(reset_info=info) for info in self._storable_infos(lane_infos, infos)]
        self._begin_next(lanes, starts)

    def _begin_next(self, lanes: np.ndarray, starts: Sequence[Start]) -> None:
        first, self.started = self.started, self.started + len(lanes)
        self.buffer.starts.update(enumerate(starts, first))
        self.begin(lanes, np.arange(first, self.started))


def _final_in(info: Info) -> Value:
    return next((info[key] for key in _FINALS if key in info), None)


def _only_scalars(infos: VectorInfos, count: int, depth: int = 0) -> bool:
    """Returns whether each key of a vector info holds one scalar for each sub-environment.

    Splitting such an info already copies it.
    """
    if type(infos) is dict and depth < MAX_DEPTH:
        return all(_only_scalars(each, count, depth + 1) for each in infos.values())
    return type(infos) is np.ndarray and infos.shape == (count,) and infos.dtype.type in IMMUTABLE
