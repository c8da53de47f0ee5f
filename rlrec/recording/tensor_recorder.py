"""The `Recorder` of a PyTorch simulator, which a trainer steps with tensors."""

import time
from collections.abc import Mapping
from typing import Any

import numpy as np

from rlrec.envs.tensors.lanes import TensorLanes, Tensors, copied, fills_a_block, to_host
from rlrec.recording.sb3_recorder import VecEnvProxy
from rlrec.recording.vector.tracker import EveryEpisodeTracker
from rlrec.values.snapshot import as_numpy
from rlrec.writing.encoder import Start

_HOLD_SECONDS = 1.0


class _StepsOnDevice:
    """Keeps a PyTorch simulator's steps on its device, and gives them to a tracker in blocks."""

    def __init__(self, env: TensorLanes, tracker: EveryEpisodeTracker) -> None:
        self._env, self._tracker = env, tracker
        self._steps: list[Tensors] = []
        self._first_at = 0.0

    def reset(self, lanes: Tensors | None, observations: Tensors, infos: Mapping[str, Any]) -> None:
        """Takes what a reset of some lanes (sub-environments) gave, or of all for None."""
        self.release()
        every = np.arange(self._env.num_envs)
        own = every if lanes is None else every[as_numpy(lanes)]
        self._begin(own, *to_host((copied(observations), self._env.lane_infos(infos))))

    def _begin(self, lanes: np.ndarray, observations: Any, infos: Any) -> None:
        self._tracker.reset(lanes, observations, infos, [Start()] * len(lanes))

    def step(self, actions: Tensors, result: tuple[Any, ...]) -> None:
        """Takes a copy of a step's actions, and what the simulator returned for them."""
        env, step = self._env, self._env.as_step(result)
        after_resets = (
            (copied(result[0]), env.lane_infos(result[4])) if env.resets_by_itself else ()
        )
        if not self._steps:
            self._first_at = time.monotonic()
        self._steps.append((actions, tuple(step), after_resets))
        is_late = time.monotonic() > self._first_at + _HOLD_SECONDS
        if is_late or fills_a_block(len(self._steps), step.observations):
            self.release()

    def release(self) -> None:
        """Brings the held steps to the host, and passes them on."""
        steps, self._steps = tuple(self._steps), []
        try:
            for actions, step, after_resets in to_host(steps):
                self._tracker.step(self._tracker.copy_actions(actions), step)
                if after_resets and len(ended := np.flatnonzero(step[2] | step[3])):
                    self._begin(ended, *after_resets)
        except BaseException:  # the later steps are lost, so no episode can go on
            self._tracker.cut(np.arange(self._tracker.count), unfinished=True)
            raise


class TensorRecorder(VecEnvProxy):
    """Poses as a ManiSkill, mjlab or Isaac Lab environment, and records what passes through it."""

    def __init__(self, env: Any, recorder: Any) -> None:
        """`recorder` is the `VectorRecorder` of the environment's `TensorLanes`."""
        super().__init__(env)
        held = _StepsOnDevice(recorder.env, recorder.tracker)
        recorder.before_close = held.release
        vars(self).update(_recorder=recorder, _held=held)

    def reset(self, *arguments: Any, **options: Any) -> Any:
        lanes = options.get("env_ids", (options.get("options") or {}).get("env_idx"))
        if len(arguments) > 1:  # Isaac Lab's reset(seed, env_ids)
            lanes = arguments[1]
        result = self._venv.reset(*arguments, **options)
        if not self._recorder.is_closed:
            self._held.reset(lanes, *result)
        return result

    def step(self, actions: Tensors) -> Any:
        if not self._recorder.is_recording:
            return self._venv.step(actions)
        kept = copied(actions)
        try:
            result = self._venv.step(actions)
        except BaseException:  # the simulator may have moved on, so no episode can go on
            self._held.release()
            self._recorder.tracker.cut(np.arange(self._recorder.num_envs), unfinished=True)
            raise
        self._held.step(kept, result)
        return result

    def close(self) -> None:
        """Finishes the dataset, and closes the environment."""
        self._recorder.close()
