"""Following the episodes of a vector environment through its automatic resets."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rlrec.base.errors import RlrecError
from rlrec.envs.vector import NEXT_STEP, SAME_STEP, split_infos
from rlrec.policies.policy import NO_OUTPUTS
from rlrec.recording.vector.buffer import NUMBERS, OUTPUTS, Rows, Start, VectorBuffer
from rlrec.values import columns
from rlrec.values.columns import final_path, text_array
from rlrec.values.snapshot import snapshot, snapshot_info
from rlrec.values.spaces import ARRAY_SPACES, members

_ENDINGS = ("final_obs", "final_observation", "final_info")
_NONE = np.zeros(0, np.intp)


class EpisodeTracker:
    """Numbers episodes as they start, and writes their steps to a tape."""

    def __init__(
        self, count: int, spaces: tuple[Any, Any], mode: str, tape: VectorBuffer, keeps_infos: bool
    ) -> None:
        self.count, self.mode, self.tape, self._keeps_infos = count, mode, tape, keeps_infos
        self._observation_space, self._action_space = spaces
        self.numbers = np.full(count, -1)
        """Each lane's episode, or -1 between episodes."""
        self.lengths = np.zeros(count, np.int64)
        self.started = 0
        self.wanted = range(2**62)
        """The episodes that go on the tape."""
        self._taped = self.numbers.copy()
        self._awaiting_reset = _NONE
        self._observations: Rows = {}
        self._no_infos, self._no_outputs = (text_array([each] * count) for each in ({}, NO_OUTPUTS))

    def reset(self, lanes: np.ndarray, observations: Any, infos: Any, seeds: Any = None) -> None:
        """`lanes` were reset by a call. What was under way there is truncated."""
        self.cut(lanes, unfinished=False)
        fresh = self._copy(self._observation_space, observations, columns.OBSERVATIONS)
        if self._observations:  # a partial reset need not report the other lanes
            kept = np.isin(np.arange(self.count), lanes, invert=True)
            for path, values in fresh.items():
                values[kept] = self._observations[path][kept]
        self._observations = fresh
        self._awaiting_reset = np.setdiff1d(self._awaiting_reset, lanes)
        self._begin(lanes, infos, seeds)

    def copy_actions(self, actions: Any) -> Rows:
        """To be called before the step, which may change them."""
        return self._copy(self._action_space, actions, columns.ACTIONS)

    def step(
        self, actions: Rows, result: Any, outputs: Any = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Note what `step` returned. Gives the lanes whose episodes ended, and began."""
        observations, rewards, terminateds, truncateds, infos = result
        terminateds, truncateds = np.asarray(terminateds, bool), np.asarray(truncateds, bool)
        ended = (terminateds | truncateds).nonzero()[0]
        resets_now = self.mode == SAME_STEP and len(ended) > 0
        rows = self._observations | actions
        rows[NUMBERS], rows[columns.REWARDS] = self._taped.copy(), np.array(rewards)
        rows[columns.INFOS] = self._step_infos(infos, ended if resets_now else _NONE)
        rows[OUTPUTS] = self._no_outputs if outputs is None else outputs
        self.tape.add_steps(rows)
        self.lengths += 1
        self._observations = self._copy(self._observation_space, observations, columns.OBSERVATIONS)

        if len(ended):
            finals = self._finals(infos, ended) if resets_now else self._current(ended)
            self._end(ended, finals, terminateds[ended], truncateds[ended], unfinished=False)
        begun = ended if resets_now else self._awaiting_reset
        self._awaiting_reset = ended if self.mode == NEXT_STEP else _NONE
        if len(begun):
            self._begin(begun, infos)
        return ended, begun

    def cut(self, lanes: np.ndarray, unfinished: bool) -> None:
        """Truncate the episodes of `lanes`. Their steps are ignored until they next reset."""
        stepped = lanes[(self.lengths[lanes] > 0) & (self.numbers[lanes] >= 0)]
        if len(stepped):
            true = np.ones(len(stepped), bool)
            self._end(stepped, self._current(stepped), ~true, true, unfinished)
        self.numbers[lanes] = self._taped[lanes] = -1

    def _begin(self, lanes: np.ndarray, infos: Any, seeds: Any = None) -> None:
        numbers = np.arange(self.started, self.started + len(lanes))
        self.numbers[lanes], self.lengths[lanes] = numbers, 0
        first, self.started = self.started, self.started + len(lanes)
        if first < self.wanted.start or self.started > self.wanted.stop:
            numbers[(numbers < self.wanted.start) | (numbers >= self.wanted.stop)] = -1
        self._taped[lanes] = numbers
        if (infos and self._keeps_infos) or seeds is not None:
            own = split_infos(infos if self._keeps_infos else {}, lanes.tolist(), self.count)
            for number, lane, info in zip(numbers.tolist(), lanes.tolist(), own):
                if number >= 0:
                    seed = None if seeds is None else seeds[lane]
                    self.tape.starts[number] = Start(seed, 0, snapshot_info(self._own(info)))

    def _end(
        self, lanes: np.ndarray, finals: Rows, terminateds: Any, truncateds: Any, unfinished: bool
    ) -> None:
        rows = {final_path(path): values for path, values in finals.items()}
        rows[NUMBERS], rows[columns.UNFINISHED] = (
            self._taped[lanes],
            np.full(len(lanes), unfinished),
        )
        rows[columns.TERMINATEDS], rows[columns.TRUNCATEDS] = terminateds, truncateds
        if not (taped := rows[NUMBERS] >= 0).all():
            rows = {path: values[taped] for path, values in rows.items()}
        if taped.any():
            self.tape.add_ends(rows)
        self.numbers[lanes] = self._taped[lanes] = -1

    def _current(self, lanes: np.ndarray) -> Rows:
        return {path: values.take(lanes, axis=0) for path, values in self._observations.items()}

    def _own(self, info: dict[Any, Any]) -> dict[Any, Any]:
        """Without what a same-step reset adds about the episode before."""
        if self.mode != SAME_STEP:
            return info
        return {key: value for key, value in info.items() if key not in _ENDINGS}

    def _step_infos(self, infos: Any, reset_lanes: np.ndarray) -> np.ndarray:
        if not (infos and self._keeps_infos):
            return self._no_infos
        own = split_infos(infos, range(self.count), self.count)
        for lane in reset_lanes.tolist():  # there the info is the next episode's
            own[lane] = own[lane].get("final_info") or {}
        return text_array(snapshot_info(self._own(info)) for info in own)

    def _finals(self, infos: Any, lanes: np.ndarray) -> Rows:
        own = split_infos(infos, lanes.tolist(), self.count)
        finals = [info.get("final_obs", info.get("final_observation")) for info in own]
        if any(final is None for final in finals):
            raise RlrecError(
                "The vector environment resets in the same step, but gives no info['final_obs']. "
                "Check its autoreset mode."
            )
        batch = _by_member(self._observation_space, finals)
        return self._copy(self._observation_space, batch, columns.OBSERVATIONS, len(lanes))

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
            return {path: text_array(map(snapshot, batch))}
        rows: Rows = {}
        for key, (name, member) in inside.items():
            rows |= self._copy(member, batch[key], f"{path}/{name}", count)
        return rows


def _by_member(space: Any, values: Sequence[Any]) -> Any:
    """Single values as a batch: nested like the space, with a list at each leaf."""
    if (inside := members(space)) is None:
        return values
    return {key: _by_member(s, [value[key] for value in values]) for key, (_, s) in inside.items()}
