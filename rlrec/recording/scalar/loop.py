"""The step loop: a batch of environments, driven by a batched policy."""

import time
from typing import Any

import numpy as np

from rlrec.base.errors import describe_error
from rlrec.base.generators import global_states
from rlrec.envs.traits import is_atari
from rlrec.policies.policy import Turn
from rlrec.recording.guards import GuardedEnv
from rlrec.recording.scalar.buffer import Log, ScalarBuffer
from rlrec.recording.scalar.probe import Sample, repeats
from rlrec.recording.schedule import NO_LIMIT, Agenda, Assignment, Failure
from rlrec.recording.seeds import Seeds
from rlrec.recording.setup import SAFETY_CAP, RunSetup
from rlrec.values.snapshot import IMMUTABLE, as_dict, snapshot, snapshot_info

NO_INFO: dict[Any, Any] = {}
PROBE_AFTER_SECONDS = 10
_USERS_ERRORS = (Exception, SystemExit)


class Slot(Turn):
    """An environment, and the episode that it is in."""

    __slots__ = ("env", "handed_over", "kept", "limit", "pause_at", "reset_info", "seed", "steps")

    kept: Any
    """Our own copy of the observation."""
    steps: list[Any]
    handed_over: int
    limit: int
    pause_at: int
    """The next step at which there is more to do than stepping."""
    reset_info: Any
    seed: int

    def __init__(self, env: GuardedEnv) -> None:
        self.env = env
        self.rng = np.random.Generator(np.random.PCG64(0))

    def log(self, terminated: bool = False, truncated: bool = False, cut: bool = False) -> Log:
        return Log(
            self.number, self.seed, self.source, self.reset_info, self.steps, self.handed_over,
            self.kept, terminated, truncated, cut,
        )  # fmt: skip


class ScalarLoop:
    def __init__(self, setup: RunSetup, packer: ScalarBuffer, num_envs: int | None) -> None:
        self._setup, self._packer, self._policy = setup, packer, setup.policy
        self.size = setup.batch_size(num_envs)
        self._cap = setup.cap or NO_LIMIT
        self._seeds = Seeds(setup.recipe.seed)
        self._keeps_infos, self._state_only = setup.recipe.infos, setup.recipe.pixels
        self._idle: list[Slot] = []
        self._active: list[Slot] = []
        self._alone: list[Assignment] = []
        """Episodes to do again one at a time, to find the one on which the policy raised."""
        self._sample: Sample | None = None
        # ALE is known to repeat, and one more of its seeded resets takes long.
        self._probe_at = NO_LIMIT if is_atari(setup.env) else time.monotonic() + PROBE_AFTER_SECONDS
        self._watches_globals = self.size > 1 and not setup.self_contained
        self._globals: Any = None

    def run(self, agenda: Agenda) -> None:
        """Record episodes until the agenda has no more."""
        while self._start_more(agenda):
            self._step_until_one_ends(agenda)
        for slot in self._active[:]:  # begun in case the budget of steps needed them
            self._drop(slot)

    def _step_until_one_ends(self, agenda: Agenda) -> None:
        slots, act, keeps_infos = self._active[:], self._policy.act, self._keeps_infos
        state_only, ndarray, ended = self._state_only, np.ndarray, False
        while not ended:
            try:
                decisions = act(slots)
            except _USERS_ERRORS as error:
                self._policy_raised(agenda, error)
                return
            for slot, (action, outputs) in zip(slots, decisions):
                try:
                    kept_action = action if type(action) in IMMUTABLE else snapshot(action)
                    observation, reward, terminated, truncated, info = slot.env.step(action)
                    if type(info) is not dict:
                        info = as_dict(info)
                    slot.steps += (
                        slot.kept,
                        kept_action,
                        reward if type(reward) in IMMUTABLE else snapshot(reward),
                        snapshot_info(info) if info and keeps_infos else NO_INFO,
                        outputs,
                    )
                    slot.kept = (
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
                    self._fail(agenda, slot, f"step {slot.step} raised", error, [action])
                    ended = True
                else:
                    ended |= self._pause(agenda, slot, terminated, truncated)

    def _pause(self, agenda: Agenda, slot: Slot, terminated: bool, truncated: bool) -> bool:
        """End the episode, or hand over a stretch of it. Returns whether it ended."""
        if self._sample is None:
            self._sample = Sample.of(slot.seed, slot.steps, slot.kept)
        if slot.step == self._cap:
            if self._cap == SAFETY_CAP and not (terminated or truncated):
                self._setup.notify_of_safety_cap(slot.number)
            truncated = True
        cut = slot.step == slot.limit and not (terminated or truncated)
        if not (terminated or truncated or cut):
            self._packer.hold(slot.log())
            slot.steps, slot.handed_over = [], slot.step
            slot.pause_at = min(slot.step + self._packer.stretch_rows, slot.limit, self._cap)
            return False
        self._release(slot)
        self._packer.add(slot.log(terminated, truncated or cut, cut))
        agenda.finished(slot.number, slot.step, cut)
        return True

    def _start_more(self, agenda: Agenda) -> bool:
        """Fill the batch. Returns whether there is anything to step."""
        if self._watches_globals:
            self._check_globals()
        if time.monotonic() > self._probe_at:
            self.probe()
        while not agenda.done:
            if self._alone:
                if not self._active:
                    self._start(agenda, self._alone.pop())
                if self._active:
                    return True
            elif len(self._active) < self.size and (assignment := agenda.take()):
                self._start(agenda, assignment)
            else:
                return bool(self._active)
        return False

    def _start(self, agenda: Agenda, assignment: Assignment) -> None:
        slot = self._idle.pop() if self._idle else Slot(self._setup.new_env())
        self._active.append(slot)
        slot.number, slot.limit = assignment
        slot.seed = self._seeds.for_reset(slot.number)
        slot.step = slot.handed_over = slot.source = 0
        slot.steps, slot.kept, slot.reset_info = [], None, NO_INFO
        slot.pause_at = min(self._packer.stretch_rows, slot.limit, self._cap)
        self._seeds.rewind(slot.rng, slot.number)
        doing = "reset raised"
        try:
            observation, info = slot.env.reset(slot.seed)
            slot.info = info if type(info) is dict else as_dict(info)
            slot.kept = snapshot(observation)
            slot.observation = observation["state"] if self._state_only else observation
            if slot.info and self._keeps_infos:
                slot.reset_info = snapshot_info(slot.info)
            doing = "the policy's start raised"
            self._policy.start(slot)
        except _USERS_ERRORS as error:
            self._fail(agenda, slot, doing, error)
        if self._watches_globals:
            self._globals = global_states()

    def _release(self, slot: Slot) -> None:
        slot.env.end_episode()
        self._active.remove(slot)
        self._idle.append(slot)

    def _drop(self, slot: Slot) -> None:
        self._release(slot)
        self._packer.forget(slot.number)

    def _policy_raised(self, agenda: Agenda, error: BaseException) -> None:
        if len(self._active) == 1:
            (slot,) = self._active
            self._fail(agenda, slot, f"at step {slot.step} the policy raised", error)
            return
        for slot in sorted(self._active, key=lambda slot: -slot.number):
            self._alone.append(Assignment(slot.number, slot.limit))
            self._drop(slot)

    def _fail(
        self, agenda: Agenda, slot: Slot, doing: str, error: BaseException, actions: Any = ()
    ) -> None:
        self._drop(slot)
        self._packer.check_shapes(slot.log(), actions)
        slot.env.close()  # it may be in any state now
        self._idle.remove(slot)
        problem = f"{doing} {describe_error(error).rstrip('.')}"
        if "(expected 5, got 4)" in problem:
            problem = "step must return observation, reward, terminated, truncated and info"
        agenda.failed(Failure(slot.number, slot.seed, slot.step, problem, error))

    def probe(self) -> None:
        """Replay a few steps once, between episodes, and warn if they come out differently."""
        if self._probe_at == NO_LIMIT or self._sample is None or not self._idle:
            return
        self._probe_at = NO_LIMIT
        if not repeats(self._idle[-1].env, self._sample, self._policy.runs_user_code):
            self._setup.notify(
                "not repeatable",
                "This run cannot be repeated: the same seed and actions gave a different episode. "
                "The environment's reset ignores its seed, or state carries over between episodes. "
                "Call super().reset(seed=seed), and draw from self.np_random.",
            )

    def _check_globals(self) -> None:
        if self._globals is not None and self._globals != global_states():
            self._watches_globals = False
            self._setup.notify(
                "shared generators",
                "The environment or script draws from the global random or numpy.random, which "
                "episodes that run side by side share. This run can be repeated only with the same "
                "--num-envs, and not once it is resumed. Use --num-envs 1.",
            )
