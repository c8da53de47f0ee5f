"""The step loop of a person who plays.

The page is the clock: it sends what the person holds for each step, and the environment steps only
then. So a pause, or a lost connection, cannot record a step.
"""

import time
from collections.abc import Callable, Sequence
from typing import cast

import numpy as np

from rlrec.base.types import JsonObject
from rlrec.envs.success import SUCCESS_KEYS
from rlrec.envs.traits import DEFAULT_FPS
from rlrec.policies.policy import Choice, Policy, PolicyWrapper, Turn
from rlrec.recording.plan import RunPlan
from rlrec.recording.play.connection import Connection
from rlrec.recording.play.controls import Hands
from rlrec.recording.play.setup import PlaySetup
from rlrec.recording.scalar.loop import ScalarLoop, Slot
from rlrec.recording.schedule import Assignment, EpisodeQueue, SearchQueue
from rlrec.values.snapshot import as_numpy, snapshot
from rlrec.values.types import StepResult, Value
from rlrec.web.images import encoded
from rlrec.writing.encoder import Encoder
from rlrec.writing.segmenter import Segmenter

KEEP, RETRY, DISCARD = "keep", "retry", "discard"
_MOST_SECONDS_BETWEEN_PICTURES = 0.1


class _Abandoned(BaseException):
    """The person gave up an episode. The step loop would take an `Exception` for a failure."""

    def __init__(self, command: str) -> None:
        self.command = command


class _Paced(PolicyWrapper):
    """Calls `wait` before each of a policy's steps."""

    def __init__(self, inner: Policy, wait: Callable[[Slot], None]) -> None:
        super().__init__(inner)
        self._wait = wait

    def act(self, turns: Sequence[Turn]) -> Sequence[Choice]:
        self._wait(cast(Slot, turns[0]))
        return self.inner.act(turns)


class PlayLoop(ScalarLoop):
    """Runs one episode at a time at the page's pace, and stores it once the person keeps it.

    A take is one try at an episode. A tick is the page's message that asks for one step.
    """

    def __init__(self, plan: RunPlan, encoder: Encoder, segmenter: Segmenter) -> None:
        super().__init__(plan, encoder, segmenter)
        self._policy = _Paced(plan.policy, self._wait_for_tick)
        self._connection = Connection(plan.options)
        self._take, self._drawn_at, self._is_done = 0, 0.0, False
        self._last_action: Value = None
        self._count_if_rejected: int | None = None
        """The run's count of episodes before the last one was kept, if conditions judge that."""
        self._stack.callback(self._disconnect)

    def _disconnect(self) -> None:
        phase = "done" if self._is_done else "stopped"
        self._connection.close({"phase": phase, "output": str(self._plan.options.output)})

    def run(self, queue: EpisodeQueue) -> None:
        super().run(queue)
        done, total = self._plan.tally()
        self._is_done = done == total

    def _start(self, queue: EpisodeQueue, assignment: Assignment) -> None:
        super()._start(queue, assignment)
        if not self._active:  # the reset failed
            return
        (slot,) = self._active
        self._setup = cast(PlaySetup, self._plan.setups[slot.setup])
        self._take, self._ticks, self._drawn_step = self._take + 1, 0, -1
        self._return, self._has_succeeded, self._last_action = 0.0, False, None
        self._setup.person.action = None
        self._about_take = self._described(slot)
        step = slot.env.step
        slot.env.step = lambda action: self._counted(snapshot(action), step(action))

    def _described(self, slot: Slot) -> JsonObject:
        """Returns what the page shows throughout a take."""
        setup, options, (done, total) = self._setup, self._plan.options, self._plan.tally()
        was_rejected, self._count_if_rejected = done == self._count_if_rejected, None
        swept = {key: value for key, value in setup.recipe.env_args.items() if key in options.sweep}
        return {
            "take": self._take,
            "name": " ".join([setup.task.name, *(f"{k}={v}" for k, v in swept.items())]),
            "task": slot.task or _mission(slot.observation),
            "controls": setup.controls.for_page(),
            "isTurnBased": setup.controls.is_turn_based,
            "isExpert": setup.is_expert,
            "rate": setup.controls.rate or setup.frame_rate or DEFAULT_FPS,
            "done": done,
            "total": total,
            "unit": "steps" if options.steps else "episodes",
            "canDiscard": options.has_conditions,
            "wasRejected": was_rejected,
        }

    def _counted(self, action: Value, result: StepResult) -> StepResult:
        """Notes a step's action, from which the person goes on, and its reward and success."""
        space = self._setup.action_space
        self._last_action = as_numpy(action).astype(space.dtype).reshape(space.shape or ())[()]
        _, reward, *_, info = result
        self._return += float(np.sum(cast(np.ndarray, reward)))
        self._has_succeeded = any(np.any(info.get(key)) for key in SUCCESS_KEYS) or (
            self._has_succeeded and "is_success" not in info
        )
        return result

    def _show(self, slot: Slot, phase: str) -> None:
        """Updates the page. While ticks are waiting, it skips pictures to keep the pace."""
        is_due = time.monotonic() > self._drawn_at + _MOST_SECONDS_BETWEEN_PICTURES
        if phase == "playing" and self._connection.has_messages and not is_due:
            return
        picture = None
        if slot.step != self._drawn_step:
            picture = encoded([self._setup.picture(slot.environment(), slot.observation_copy)])
            self._drawn_step, self._drawn_at = slot.step, time.monotonic()
        state = {
            "phase": phase,
            "step": slot.step,
            "ticks": self._ticks,
            "return": self._return if np.isfinite(self._return) else None,
            "hasSucceeded": bool(self._has_succeeded),
            "isActing": self._setup.person.action is not None,
        }
        self._connection.show(self._about_take | state, picture)

    def _receive(self, slot: Slot, phase: str) -> JsonObject:
        """Returns the page's next message about this take, or raises if it gives the take up."""
        while True:
            self._show(slot, phase)
            message = self._connection.receive()
            if type(message) is dict and message.get("take") == self._take:
                command = message.get("command")
                if command == RETRY or (command == DISCARD and self._about_take["canDiscard"]):
                    raise _Abandoned(command)
                return message

    def _wait_for_tick(self, slot: Slot) -> None:
        """Waits until the page asks for a step, and gives the person's policy its action."""
        setup = self._setup
        while True:
            if "keys" not in (message := self._receive(slot, "playing")):
                continue
            self._ticks += 1
            hands, action = Hands(message["keys"], message.get("analogs", {})), None
            if not setup.is_expert or setup.controls.are_touched(hands):
                action = setup.controls.action(hands, self._last_action)
            if action is not None or setup.is_expert:
                setup.person.action = action
                return

    def _step_until_one_ends(self, queue: EpisodeQueue) -> None:
        try:
            super()._step_until_one_ends(queue)
        except _Abandoned as abandoned:
            (slot,) = self._active
            self._drop(slot)
            if abandoned.command == RETRY:
                self._retries_to_run_alone.append(slot.assignment)
            else:
                cast(SearchQueue, queue).rejected(slot.number)

    def _end_or_hand_over(
        self, queue: EpisodeQueue, slot: Slot, terminated: bool, truncated: bool
    ) -> bool:
        """Asks the person whether to keep an episode that has ended, before it is stored."""
        if not (terminated or truncated or slot.step in (slot.cap, slot.limit)):
            return super()._end_or_hand_over(queue, slot, terminated, truncated)
        try:
            while self._receive(slot, "ended").get("command") != KEEP:
                pass
        except _Abandoned:
            raise
        except BaseException:  # Ctrl-C must not cost a whole episode
            super()._end_or_hand_over(queue, slot, terminated, truncated)
            raise
        self._count_if_rejected = self._plan.tally()[0]
        super()._end_or_hand_over(queue, slot, terminated, truncated)
        self.flush()
        self._plan.commit()  # before the page counts the episode as kept
        return True


def _mission(observation: Value) -> str | None:
    """Returns the instruction that MiniGrid and BabyAI put in an observation, or None."""
    mission = observation.get("mission") if isinstance(observation, dict) else None
    return mission if isinstance(mission, str) else None
