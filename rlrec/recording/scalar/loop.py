"""The step loop of single environments, one or several side by side."""

import contextlib
import heapq
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from rlrec.base.errors import USERS_ERRORS, RlrecError, describe_error
from rlrec.base.generators import global_states
from rlrec.envs import old_gym
from rlrec.policies.policy import Turn
from rlrec.recording.guarded_env import GuardedEnv
from rlrec.recording.loop import Loop
from rlrec.recording.plan import RunPlan
from rlrec.recording.reruns.comparison import Diverged
from rlrec.recording.scalar.buffer import EpisodeLog, ScalarBuffer
from rlrec.recording.scalar.probe import PROBE_AFTER_SECONDS, RepeatProbe
from rlrec.recording.schedule import NO_LIMIT, Assignment, EpisodeQueue, Failure, blamed
from rlrec.recording.seeds import Seeds
from rlrec.recording.setup import SAFETY_CAP
from rlrec.recording.starts import EpisodeOptions, task_of
from rlrec.recording.units import Unit
from rlrec.values.columns import VALUES
from rlrec.values.snapshot import IMMUTABLE, as_dict, snapshot, snapshot_info
from rlrec.values.types import Env, Info, ResetOptions, ResetResult, Value
from rlrec.writing.encoder import Encoder, Start
from rlrec.writing.segmenter import Segmenter

NO_INFO: Info = {}


class Slot(Turn):
    """One environment of the step loop, and the state of its current episode.

    The policy sees only the fields of the base class, `Turn`.
    """

    __slots__ = (
        "assignment",
        "cap",
        "earlier_steps",
        "env",
        "is_recorded",
        "limit",
        "observation_copy",
        "options",
        "pause_at",
        "place",
        "row_count",
        "setup",
        "start",
        "steps",
    )

    observation_copy: Value
    steps: list[Any]
    earlier_steps: int
    limit: int
    pause_at: int
    """The next step at which there is more to do than stepping."""
    assignment: Assignment
    start: Start
    options: ResetOptions | None
    """The episode's own reset options, if it has any."""
    is_recorded: bool
    """Whether the episode is kept. One that is not runs only because it bears on its batch."""
    place: int
    """The episode's place among those that run at once, which is its row in a script's batches."""
    row_count: int
    """The size of a batched script's batches, or 0 if there is no such script."""

    def __init__(self, env: GuardedEnv, setup: int, cap: int) -> None:
        """`setup` is the environment's index in the plan's `setups`, and `cap` its step limit."""
        self.env, self.setup, self.cap = env, setup, cap
        self.rng = np.random.Generator(np.random.PCG64(0))

    def environment(self) -> Env:
        return self.env.env

    def row(self) -> tuple[int, int] | None:
        return (self.place, self.row_count) if self.row_count else None

    def seat(self) -> int:
        return self.place

    def recorded_observation(self) -> Value:
        return self.observation_copy

    def log(
        self, terminated: bool = False, truncated: bool = False, cut: bool = False
    ) -> EpisodeLog:
        """Returns the steps not yet handed over. `cut` says that --steps ended the episode."""
        return EpisodeLog(
            self.number, self.start, self.steps, self.earlier_steps, self.observation_copy,
            terminated, truncated, cut,
        )  # fmt: skip


class _WholeUnit:
    """A queue of a whole unit's episodes, in order, until the assigned ones are done.

    A unit is a fixed block of episodes that always run together. Those outside the assignment get a
    limit of 0 steps, so they run but are not recorded.
    """

    def __init__(self, inner: EpisodeQueue, assignment: Assignment, unit: Unit) -> None:
        self._inner, self._assignment = inner, assignment._replace(others=())
        self._wanted, self._numbers = set(assignment.numbers), iter(unit.numbers.ravel().tolist())

    @property
    def done(self) -> bool:
        return not self._wanted or self._inner.done

    def take(self) -> Assignment | None:
        if (number := next(self._numbers, None)) is None:
            return None
        if number in self._wanted:
            return self._assignment._replace(number=number)
        return Assignment(number, limit=0, is_draft=True)

    def finished(self, numbers: list[int], lengths: list[int], cut: Sequence[int] = ()) -> None:
        self._wanted.difference_update(numbers)
        self._inner.finished(numbers, lengths, cut)

    def failed(self, failure: Failure) -> None:
        if failure.episode in self._wanted:
            self._wanted.remove(failure.episode)
            self._inner.failed(failure)


def _reset(
    env: GuardedEnv, seed: int, options: EpisodeOptions, is_blank: bool
) -> tuple[EpisodeOptions, ResetResult]:
    """Begins an episode with these options or else an alternative, and returns which it was."""
    try:
        return options, env.reset(seed, options.given, is_blank)
    except Diverged:
        for other in options.alternatives:
            with contextlib.suppress(Diverged):
                return other, env.reset(seed, other.given, is_blank)
        raise


class ScalarLoop(Loop):
    """Steps single environments side by side, and records the episodes that a queue hands out.

    A slot is one environment with its current episode. Its `cap` is the time limit, and its `limit`
    is what remains of the run's --steps. If a policy acts on whole batches, episodes run in fixed
    blocks (units), in which some may run without being recorded.
    """

    def __init__(self, plan: RunPlan, encoder: Encoder, segmenter: Segmenter) -> None:
        super().__init__()
        self._plan, self._policy, setups = plan, plan.policy, plan.setups
        self.size = plan.batch_size
        self._seeds = Seeds(plan.options.seed)
        self._keeps_infos, self._state_only = plan.options.infos, setups[0].recipe.renders
        self._idle: list[list[Slot]] = [plan.idle[which] for which in range(len(setups))]
        self._active: list[Slot] = []
        self._retries_to_run_alone: list[Assignment] = []
        """Episodes to do again one at a time, to find the one on which the policy raised."""
        self._probes = [RepeatProbe(setup, plan.can_be_tried) for setup in setups]
        self._test_reset_at = time.monotonic() + PROBE_AFTER_SECONDS
        for setup in setups:
            setup.seeded_builder  # noqa: B018 (found out now, outside any episode's timeout)
        may_draw = not all(each.self_contained for each in setups)
        self._checks_global_generators = may_draw and self.size > 1 and not plan.units
        self._globals: tuple[object, ...] | None = None
        self._free_rows = list(range(self.size))
        may_drop = plan.options.has_conditions or bool(plan.options.steps)
        self._buffer = self._stack.enter_context(ScalarBuffer(encoder, segmenter, may_drop))

    def flush(self) -> None:
        self._buffer.flush()

    def run(self, queue: EpisodeQueue) -> None:
        """Records the queue's episodes. If they come in units, it runs one whole unit at a time."""
        if (units := self._plan.units) is None:
            self._run(queue)
            return
        while not queue.done and (assignment := queue.take()):
            self._run(_WholeUnit(queue, assignment, units.unit_of(assignment.number)))
            if time.monotonic() > self._test_reset_at:
                self.warn_if_reset_differs()

    def _run(self, queue: EpisodeQueue) -> None:
        while self._start_more(queue):
            self._step_until_one_ends(queue)
        for slot in self._active[:]:  # begun in case they were needed
            self._drop(slot)
        self._retries_to_run_alone.clear()

    def _step_until_one_ends(self, queue: EpisodeQueue) -> None:
        """Steps all active slots together until an episode ends. This is the hot loop."""
        slots, act, keeps_infos = self._active[:], self._policy.act, self._keeps_infos
        state_only, ndarray, ended = self._state_only, np.ndarray, False
        while not ended:
            try:
                decisions = act(slots)
            except USERS_ERRORS as error:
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
                except USERS_ERRORS as error:
                    self._fail(queue, slot, f"step {slot.step}", error, [action])
                    ended = True
                else:
                    ended |= self._end_or_hand_over(queue, slot, terminated, truncated)

    def _end_or_hand_over(
        self, queue: EpisodeQueue, slot: Slot, terminated: bool, truncated: bool
    ) -> bool:
        """Ends a slot's episode, or else buffers its steps so far. Returns whether it ended."""
        if not slot.is_recorded:
            return self._end_or_go_on_unrecorded(slot, terminated or truncated)
        probe = self._probes[slot.setup]
        if probe.samples_wanted and not (slot.earlier_steps or slot.assignment.is_draft):
            seed = self._plan.seed_of(slot.number)
            probe.add_sample(seed, slot.options, slot.steps, slot.observation_copy)
        if slot.step == slot.cap:
            if slot.cap == SAFETY_CAP and not (terminated or truncated):
                self._plan.setups[slot.setup].notify_of_safety_cap(slot.number)
            truncated = True
        cut = slot.step == slot.limit and not (terminated or truncated)
        if not (terminated or truncated or cut):
            self._buffer.add_piece(slot.log())
            slot.steps, slot.earlier_steps = [], slot.step
            self._plan.report_steps(sum(each.step for each in self._active))
            slot.pause_at = min(slot.step + self._buffer.piece_rows, slot.limit, slot.cap)
            return False
        log = slot.log(terminated, truncated or cut, cut)
        if not terminated and VALUES in slot.steps[-1]:  # the policy's outputs at the last step
            log = log._replace(final_value=self._policy.final_value(slot))
        # The episode keeps its row in the batch, as in a run with more steps.
        if cut and self._plan.units:
            slot.is_recorded = False
            self._end_or_go_on_unrecorded(slot, has_ended=False)
        else:
            self._release(slot)
        self._buffer.add_episode(log)
        queue.finished([slot.number], [slot.step], [slot.number] if cut else ())
        return True

    def _end_or_go_on_unrecorded(self, slot: Slot, has_ended: bool) -> bool:
        """Drops the steps of an episode that is not recorded, and returns whether it has ended."""
        slot.steps, slot.pause_at = [], min(slot.step + self._buffer.piece_rows, slot.cap)
        has_ended = has_ended or slot.step == slot.cap
        if has_ended:
            self._release(slot)
        return has_ended

    def _start_more(self, queue: EpisodeQueue) -> bool:
        """Starts episodes until the batch is full, and returns whether any is active."""
        if self._checks_global_generators:
            self._check_global_generators()
        # This check replays some steps, which reseeds the global generators. In a unit, that would
        # change what a batched script draws.
        if time.monotonic() > self._test_reset_at and not self._plan.units:
            self.warn_if_reset_differs()
        while not queue.done:
            if self._retries_to_run_alone:
                if not self._active:
                    self._start(queue, self._retries_to_run_alone.pop())
                if self._active:
                    return True
            elif len(self._active) < self.size and (assignment := queue.take()):
                self._start(queue, assignment)
            else:
                return bool(self._active)
        return False

    def _start(self, queue: EpisodeQueue, assignment: Assignment) -> None:
        """Resets an idle or new environment for an episode, or reports that this failed."""
        plan, number = self._plan, assignment.number
        setup_index = plan.setup_of(number) if len(self._idle) > 1 else 0
        setup, idle = plan.setups[setup_index], self._idle[setup_index]
        slot = idle.pop() if idle else Slot(setup.new_env(), setup_index, setup.cap or NO_LIMIT)
        self._active.append(slot)
        slot.assignment, slot.number = assignment, number
        slot.is_recorded, slot.limit = assignment.limit > 0, assignment.limit or NO_LIMIT
        slot.place, slot.row_count = heapq.heappop(self._free_rows), self.size if plan.units else 0
        slot.step = slot.earlier_steps = slot.source = 0
        slot.steps, slot.observation_copy, seed = [], None, plan.seed_of(number)
        slot.pause_at = min(self._buffer.piece_rows, slot.limit, slot.cap)
        self._seeds.rewind(slot.rng, number)
        culprit = "making its reset options"
        try:
            options = plan.options_of(number, setup_index)
            culprit = "reset"
            is_blank = assignment.is_draft and not setup.policy.sees_frames
            options, (observation, info) = _reset(slot.env, seed, options, is_blank)
            slot.options = options.given
            slot.info = info if type(info) is dict else as_dict(info)
            slot.observation_copy = snapshot(observation)
            slot.observation = observation["state"] if self._state_only else observation
            reset_info = snapshot_info(slot.info) if slot.info and self._keeps_infos else NO_INFO
            culprit, recipe = "--task-from", setup.recipe
            slot.task = recipe.task or options.task
            if recipe.task_from and not slot.task:
                slot.task = task_of(slot, recipe.task_from)
            culprit = "the policy's start"
            self._policy.start(slot)
            slot.start = Start(
                seed, slot.source, reset_info, options.stored, slot.task, options.branch
            )
        except USERS_ERRORS as error:
            slot.start = Start(seed)
            self._fail(queue, slot, culprit, error)
        if self._checks_global_generators:
            self._globals = global_states()

    def _release(self, slot: Slot) -> None:
        """Ends a slot's episode, and makes the slot idle for the next one."""
        slot.env.end_episode()
        slot.state = None  # the policy's state may hold a whole checkpoint
        self._active.remove(slot)
        heapq.heappush(self._free_rows, slot.place)
        self._idle[slot.setup].append(slot)

    def _drop(self, slot: Slot) -> None:
        """Releases a slot, and discards the steps that its episode has handed over."""
        self._release(slot)
        if slot.is_recorded:
            self._buffer.discard(slot.number)

    def _policy_raised(self, queue: EpisodeQueue, error: BaseException) -> None:
        """Fails the only active episode, or has several run again alone to find the culprit."""
        if len(self._active) == 1:
            (slot,) = self._active
            self._fail(queue, slot, f"at step {slot.step} the policy", error)
            return
        if self._plan.depends_on_batch:
            # A retry on single rows could give other actions.
            if not self._plan.options.max_failures:
                has_acted = any(slot.step for slot in self._active)
                advice = " --max-failures tries the episodes one at a time." if has_acted else ""
                raise RlrecError(
                    f"On a batch of {len(self._active):,} episodes the policy failed: "
                    f"{describe_error(error).rstrip('.')}. --debug shows where.{advice}"
                ) from error
            self._plan.notify(
                "batch raised",
                f"The policy raised on a batch, so its episodes run again one at a time: "
                f"{describe_error(error)}",
            )
        for slot in sorted(self._active, key=lambda slot: -slot.number):
            if slot.is_recorded:
                self._retries_to_run_alone.append(slot.assignment)
            self._drop(slot)

    def _fail(
        self,
        queue: EpisodeQueue,
        slot: Slot,
        culprit: str,
        error: BaseException,
        actions: Sequence[Value] = (),
    ) -> None:
        """Reports a failed episode to the queue, and discards its environment."""
        self._drop(slot)
        self._buffer.check_shapes(slot.log(), actions)
        slot.env.close()  # after an error, the environment may be in any state
        self._idle[slot.setup].remove(slot)
        self._probes[slot.setup].has_lost_an_instance = True
        problem = blamed(culprit, error)
        advice = old_gym.advice_for(problem)
        if "(expected 5, got 4)" in problem:
            problem = "step must return observation, reward, terminated, truncated and info"
        problem = f"{problem}.{advice}".rstrip(".")
        queue.failed(
            Failure(slot.number, self._plan.seed_of(slot.number), slot.step, problem, error)
        )

    def warn_if_reset_differs(self) -> None:
        """Replays an episode's first steps in an idle environment, and warns if they differ."""
        self._test_reset_at = time.monotonic() + PROBE_AFTER_SECONDS
        for probe, idle in zip(self._probes, self._idle):
            if idle:
                probe.warn_if_reset_differs(idle[-1].env)
        self._globals = None  # a probe seeds them

    def warn_if_rebuilding_differs(self) -> None:
        for probe in self._probes:
            probe.warn_if_rebuilding_differs()

    def _check_global_generators(self) -> None:
        """Warns if episodes that run side by side have drawn from a global random generator."""
        before, now = self._globals, global_states()
        # PyTorch's are there only once it is imported, and building a network draws from them.
        if before is not None and before != now and len(before) == len(now):
            self._checks_global_generators = False
            self._plan.notify(
                "shared generators",
                "The environment or script draws from a global generator, which "
                "episodes that run side by side share. This run can be repeated only with the same "
                "--num-envs, and not once it is resumed. Use --num-envs 1.",
            )
