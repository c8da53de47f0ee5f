"""Finding out whether a seed really determines an episode."""

import contextlib
import math
import time
import warnings
from typing import Any, NamedTuple

from rlrec.base.errors import USERS_ERRORS, UnresumableError
from rlrec.base.generators import global_states
from rlrec.base.side_effects import files_read_only
from rlrec.envs.seeding import random_steps
from rlrec.envs.traits import is_atari
from rlrec.recording.guarded_env import GuardedEnv
from rlrec.recording.scalar.buffer import FIELDS
from rlrec.recording.setup import RunSetup
from rlrec.values.snapshot import same, snapshot
from rlrec.values.spaces import leaves
from rlrec.values.types import ResetOptions, Value

PROBE_STEPS = 64
PROBE_AFTER_SECONDS = 10
# A layout that is drawn at random may show only in some episodes, or be alike once by chance.
MAX_SAMPLES, _MAX_BUILDS = 64, 3
_LARGE_OBSERVATION = 1000
_REPLAY_SECONDS = 0.1
_RANDOM_EPISODES, _RANDOM_STEPS, _RANDOM_SECONDS = 16, 32, 0.2
FIX_DRAWS = (
    "Its constructor draws unseeded numbers. Fix them with --env-arg, or draw them in reset from "
    "self.np_random."
)


class _Sample(NamedTuple):
    """The beginning of a recorded episode."""

    seed: int
    options: ResetOptions | None
    steps: list[Any]
    next_observation: Value


class RepeatProbe:
    """Replays the beginnings of recorded episodes (samples), and warns if they now differ."""

    def __init__(self, setup: RunSetup, is_wanted: bool) -> None:
        self._setup = setup
        self._samples: list[_Sample] = []
        shapes = [leaf.shape or () for leaf in leaves(setup.observation_space, "").values()]
        self.samples_wanted = MAX_SAMPLES if sum(map(math.prod, shapes)) < _LARGE_OBSERVATION else 1
        # Atari is known to repeat, and one more seeded reset takes long.
        if not is_wanted or is_atari(setup.env):
            self.samples_wanted = 0
        self._has_checked_reset = False
        self.has_lost_an_instance = False
        """Whether the environment was built again after an episode failed."""

    def add_sample(
        self, seed: int, options: ResetOptions | None, steps: list[Any], last_observation: Value
    ) -> None:
        """Keeps the start of a recorded episode, to repeat it later."""
        size = PROBE_STEPS * FIELDS
        following = steps[size] if len(steps) > size else last_observation
        self._samples.append(_Sample(seed, options, steps[:size], following))
        self.samples_wanted -= 1

    def warn_if_reset_differs(self, env: GuardedEnv) -> None:
        """Repeats the first sample in the idle `env`, once in a run, and warns if it differs."""
        if self._has_checked_reset or not self._samples:
            return
        self._has_checked_reset = True
        if not self._repeats(env, self._samples[0]):
            self._samples, self.samples_wanted = [], 0
            self._setup.notify(
                "not repeatable",
                "This run cannot be repeated: the same seed and actions gave a different episode. "
                "The environment's reset ignores its seed, or state carries over between episodes. "
                "Call super().reset(seed=seed), and draw from self.np_random.",
            )

    def warn_if_rebuilding_differs(self) -> None:
        """Repeats the samples in new instances after the run, and warns if they differ.

        Files are read-only meanwhile, so that a new instance cannot undo what the run's own wrote.
        """
        setup = self._setup
        if not (self._samples or self.has_lost_an_instance) or not setup.may_vary_when_built:
            return
        setup.close()
        with warnings.catch_warnings(action="ignore"), files_read_only():
            is_mixed = self.has_lost_an_instance and varies_when_built(setup)
            repeats = self._repeats_when_built_again()
        if is_mixed:
            raise UnresumableError(
                f"{setup.task.name} was built again after an episode failed, and is another "
                f"environment each time that it is built, so nothing was published. {FIX_DRAWS}"
            )
        if not repeats:
            setup.notify(
                "not repeatable",
                "This run cannot be repeated: built a second time, the environment gave a "
                f"different episode for the same seed and actions. {FIX_DRAWS}",
            )

    def _repeats_when_built_again(self) -> bool:
        """Returns False if a sample comes out otherwise in a newly built environment."""
        deadline = time.monotonic() + _REPLAY_SECONDS
        for _ in range(_MAX_BUILDS):
            try:
                env = self._setup.new_env()
            except USERS_ERRORS:  # the run is done, and must not be lost to this check
                return True
            with contextlib.closing(env):  # some simulators allow only one instance at a time
                for sample in self._samples:
                    if not self._repeats(env, sample):
                        return False
                    if time.monotonic() > deadline:
                        return True
        return True

    def _repeats(self, env: GuardedEnv, sample: _Sample) -> bool:
        """Returns whether the sample's seed and actions give its observations and rewards again."""
        observations = [*sample.steps[::FIELDS], sample.next_observation]
        try:
            if not same(env.reset(sample.seed, sample.options)[0], observations[0]):
                return False
            untouched = global_states()
            for index, action in enumerate(sample.steps[1::FIELDS]):
                result = env.step(snapshot(action))[:2]
                # The script's draws from the same generators are missing, so this proves nothing.
                if self._setup.policy.runs_user_code and global_states() != untouched:
                    break
                if not same(result, (observations[index + 1], sample.steps[index * FIELDS + 2])):
                    return False
        except USERS_ERRORS:  # the run's own episodes report what the environment raises
            pass
        finally:
            env.end_episode()
        return True


def varies_when_built(setup: RunSetup) -> bool:
    """Returns whether the environment is random in its constructor.

    That is so if one instance repeats its own seeded episodes, but a second instance gives others.
    """
    if not setup.may_vary_when_built or setup.seeded_builder:
        return False
    try:
        with contextlib.closing(setup.new_env()) as env:
            first = [_random_episode(setup, env, 0)]  # not timed, since it may import and compile
            deadline = time.monotonic() + _RANDOM_SECONDS
            while len(first) < _RANDOM_EPISODES and time.monotonic() < deadline:
                first.append(_random_episode(setup, env, len(first)))
            if not all(same(_random_episode(setup, env, s), e) for s, e in enumerate(first)):
                return False
        with contextlib.closing(setup.new_env()) as env:
            return not all(same(_random_episode(setup, env, s), e) for s, e in enumerate(first))
    except USERS_ERRORS:  # the run's own episodes report what the environment raises
        return False


def _random_episode(setup: RunSetup, env: GuardedEnv, seed: int) -> list[Value]:
    first = env.reset(seed, is_draft=True)[0]
    return random_steps(first, env.step, setup.action_space, seed, _RANDOM_STEPS)
