"""The step loop: a batch of environments, driven by a batched policy."""

import time
from typing import Any

import gymnasium
import numpy as np

from rlrec.base.errors import describe_error
from rlrec.base.generators import global_states
from rlrec.envs import old_gym
from rlrec.policies.policy import Turn
from rlrec.recording.guarded_env import GuardedEnv
from rlrec.recording.scalar.buffer import EpisodeLog, ScalarBuffer
from rlrec.recording.scalar.probe import RepeatProbe
from rlrec.recording.schedule import NO_LIMIT, Assignment, EpisodeQueue, Failure
from rlrec.recording.seeds import Seeds
from rlrec.recording.setup import SAFETY_CAP, RunSetup
from rlrec.values.snapshot import IMMUTABLE, as_dict, snapshot, snapshot_info
from rlrec.writing.encoder import Start

NO_INFO: dict[Any, Any] = {}
_USERS_ERRORS = (Exception, SystemExit)


class Slot(Turn):
    """An environment, and the episode that it is in. The policy sees the fields of `Turn`."""

    __slots__ = (
        "earlier_steps",
        "env",
        "limit",
        "observation_copy",
        "pause_at",
        "reset_info",
        "seed",
        "steps",
    )

    observation_copy: Any
    steps: list[Any]
    earlier_steps: int
    limit: int
    pause_at: int
    """The next step at which there is more to do than stepping."""
    reset_info: Any
    seed: int

    def __init__(self, env: GuardedEnv) -> None:
        self.env = env
        self.rng = np.random.Generator(np.random.PCG64(0))

    def environment(self) -> gymnasium.Env:
        return self.env.env

    def log(
        self, terminated: bool = False, truncated: bool = False, cut: bool = False
    ) -> EpisodeLog:
        start = Start(self.seed, self.source, self.reset_info)
        return EpisodeLog(
            self.number, start, self.steps, self.earlier_steps, self.observation_copy,
            terminated, truncated, cut,
        )  # fmt: skip


class ScalarLoop:
    """Records the episodes that a queue hands out, each in a slot, and logs them to a buffer."""

    def __init__(self, setup: RunSetup, buffer: ScalarBuffer, num_envs: int | None) -> None:
        self._setup, self._buffer, self._policy = setup, buffer, setup.policy
        self.size = setup.batch_size(num_envs)
        self._cap = setup.cap or NO_LIMIT
        self._seeds = Seeds(setup.recipe.seed)
        self._keeps_infos, self._state_only = setup.recipe.infos, setup.recipe.pixels
        self._idle: list[Slot] = []
        self._active: list[Slot] = []
        self._alone: list[Assignment] = []
        """Episodes to do again one at a time, to find the one on which the policy raised."""
        self.probe = RepeatProbe(setup)
        setup.seeded_builder  # noqa: B018 (found out now, outside any episode's timeout)
        self._watches_globals = self.size > 1 and not setup.self_contained
        self._globals: Any = None

    def run(self, queue: EpisodeQueue) -> None:
        """Record episodes until the queue has no more."""
        while self._start_more(queue):
            self._step_until_one_ends(queue)
        for slot in self._active[:]:  # begun in case the budget of steps needed them
            self._drop(slot)

    def _step_until_one_ends(self, queue: EpisodeQueue) -> None:
        slots, act, keeps_infos = self._active[:], self._policy.act, self._keeps_infos
        state_only, ndarray, ended = self._state_only, np.ndarray, False
        while not ended:
            try:
                decisions = act(slots)
            except _USERS_ERRORS as error:
                self._policy_raised(queue, error)
                return
            for slot, (action, outputs) in zip(slots, decisions):
                try:
                    kept_action = action if type(action) in IMMUTABLE else snapshot(action)
                    observation, reward, terminated, truncated, info = slot.env.step(action)
                    if type(info) is not dict:
                        info = as_dict(info)
                    slot.steps += (
                        slot.observation_copy,
                        kept_action,
                        reward if type(reward) in IMMUTABLE else snapshot(reward),
                        snapshot_info(info) if info and keeps_infos else NO_INFO,
                        outputs,
                    )
                    slot.observation_copy = (
                        observation.copy()
                        if type(observation) is ndarray
                        else snapshot(observation)
                    )
                    slot.observation = observation["state"] if state_only else observation
                    slot.info = info
                    slot.step += 1
                    if not (terminated or truncated or slot.step == slot.pause_at):
                        continue
                    terminated, truncated = bool(terminated), bool(truncated)
                except _USERS_ERRORS as error:
                    self._fail(queue, slot, f"step {slot.step} raised", error, [action])
                    ended = True
                else:
                    ended |= self._end_or_hand_over(queue, slot, terminated, truncated)

    def _end_or_hand_over(
        self, queue: EpisodeQueue, slot: Slot, terminated: bool, truncated: bool
    ) -> bool:
        """End the episode, or hand over a piece of it. Returns whether it ended."""
        if self.probe.samples_wanted and not slot.earlier_steps:
            self.probe.add_sample(slot.seed, slot.steps, slot.observation_copy)
        if slot.step == self._cap:
            if self._cap == SAFETY_CAP and not (terminated or truncated):
                self._setup.notify_of_safety_cap(slot.number)
            truncated = True
        cut = slot.step == slot.limit and not (terminated or truncated)
        if not (terminated or truncated or cut):
            self._buffer.add_piece(slot.log())
            slot.steps, slot.earlier_steps = [], slot.step
            slot.pause_at = min(slot.step + self._buffer.piece_rows, slot.limit, self._cap)
            return False
        self._release(slot)
        self._buffer.add_episode(slot.log(terminated, truncated or cut, cut))
        queue.finished(slot.number, slot.step, cut)
        return True

    def _start_more(self, queue: EpisodeQueue) -> bool:
        """Fill the batch. Returns whether there is anything to step."""
        if self._watches_globals:
            self._check_globals()
        if time.monotonic() > self.probe.due_at:
            self.check_reset()
        while not queue.done:
            if self._alone:
                if not self._active:
                    self._start(queue, self._alone.pop())
                if self._active:
                    return True
            elif len(self._active) < self.size and (assignment := queue.take()):
                self._start(queue, assignment)
            else:
                return bool(self._active)
        return False

    def _start(self, queue: EpisodeQueue, assignment: Assignment) -> None:
        slot = self._idle.pop() if self._idle else Slot(self._setup.new_env())
        self._active.append(slot)
        slot.number, slot.limit = assignment
        slot.seed = self._seeds.for_reset(slot.number)
        slot.step = slot.earlier_steps = slot.source = 0
        slot.steps, slot.observation_copy, slot.reset_info = [], None, NO_INFO
        slot.pause_at = min(self._buffer.piece_rows, slot.limit, self._cap)
        self._seeds.rewind(slot.rng, slot.number)
        doing = "reset raised"
        try:
            observation, info = slot.env.reset(slot.seed)
            slot.info = info if type(info) is dict else as_dict(info)
            slot.observation_copy = snapshot(observation)
            slot.observation = observation["state"] if self._state_only else observation
            if slot.info and self._keeps_infos:
                slot.reset_info = snapshot_info(slot.info)
            doing = "the policy's start raised"
            self._policy.start(slot)
        except _USERS_ERRORS as error:
            self._fail(queue, slot, doing, error)
        if self._watches_globals:
            self._globals = global_states()

    def _release(self, slot: Slot) -> None:
        slot.env.end_episode()
        self._active.remove(slot)
        self._idle.append(slot)

    def _drop(self, slot: Slot) -> None:
        self._release(slot)
        self._buffer.discard(slot.number)

    def _policy_raised(self, queue: EpisodeQueue, error: BaseException) -> None:
        if len(self._active) == 1:
            (slot,) = self._active
            self._fail(queue, slot, f"at step {slot.step} the policy raised", error)
            return
        for slot in sorted(self._active, key=lambda slot: -slot.number):
            self._alone.append(Assignment(slot.number, slot.limit))
            self._drop(slot)

    def _fail(
        self, queue: EpisodeQueue, slot: Slot, doing: str, error: BaseException, actions: Any = ()
    ) -> None:
        self._drop(slot)
        self._buffer.check_shapes(slot.log(), actions)
        slot.env.close()  # it may be in any state now
        self._idle.remove(slot)
        problem = f"{doing} {describe_error(error).rstrip('.')}"
        advice = old_gym.advice_for(problem)
        if "(expected 5, got 4)" in problem:
            problem = "step must return observation, reward, terminated, truncated and info"
        problem = f"{problem}.{advice}".rstrip(".")
        queue.failed(Failure(slot.number, slot.seed, slot.step, problem, error))

    def check_reset(self) -> None:
        """Have the probe use an environment that is between episodes, if there is one."""
        if self._idle:
            self.probe.check_reset(self._idle[-1].env)

    def _check_globals(self) -> None:
        if self._globals is not None and self._globals != global_states():
            self._watches_globals = False
            self._setup.notify(
                "shared generators",
                "The environment or script draws from a global generator, which "
                "episodes that run side by side share. This run can be repeated only with the same "
                "--num-envs, and not once it is resumed. Use --num-envs 1.",
            )
