"""What the step loop asks of a policy."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rlrec.base.errors import RlrecError
from rlrec.base.types import JsonObject
from rlrec.envs import traits
from rlrec.envs.make import time_limit_of
from rlrec.envs.pixels import AddFrames
from rlrec.envs.wrapper import layers
from rlrec.options.recipe import EnvSettings
from rlrec.policies.shared import SharedModels
from rlrec.values.types import Env, Info, Space, Value

Outputs = Mapping[str, Any]
"""What is stored beside an action: any of `log_probs`, `values` and `extras` (a dict).

The recorder keeps the mapping without copying it, so a policy must not change it afterwards.
"""
NO_OUTPUTS: Outputs = {}
Choice = tuple[Value, Outputs]
"""An action as `Env.step` takes it, and what to store beside it."""


class Turn:
    """An episode under way, as its policy sees it."""

    __slots__ = (
        "info", "number", "observation", "pixels", "rng", "source", "state", "step", "task",
    )  # fmt: skip

    number: int
    """The episode's number in the run."""
    step: int
    """How many steps the episode has taken."""
    observation: Value
    info: Info
    """The info that came with `observation`."""
    pixels: Value
    """The frames that came with `observation`. It is set only if the policy `sees_frames`."""
    task: str | None
    """The episode's instruction."""
    rng: np.random.Generator
    """The episode's own generator: the only randomness that a policy may use."""
    state: Any
    """Whatever the policy sets in `start`, to use in `act`."""
    source: int
    """The index of the policy of a mixture that acts. It is 0 unless `start` sets it."""

    def environment(self) -> Env | None:
        """Returns the episode's own environment, or None in a batched simulator."""
        return None

    def row(self) -> tuple[int, int] | None:
        """Returns the episode's row in a batch of fixed size and that size, or None if none."""
        return None

    def seat(self) -> Hashable:
        """Returns a value that no other running episode has, and that later episodes take over."""
        return self

    def recorded_observation(self) -> Value:
        """Returns the observation with any frames, which nobody may change."""
        return self.observation

    def own_environment(self, who: str) -> Env:
        """Returns the episode's own environment, or raises that the policy `who` needs one."""
        if (env := self.environment()) is None:
            raise RlrecError(
                f"{who} reads its episode's own environment, which a batched simulator or an id "
                "does not give. Drop --vector, or give load_policy the environment itself."
            )
        return env


@dataclass(frozen=True)
class Task:
    """What a policy may know of its environment before the first step."""

    name: str
    observation_space: Space
    action_space: Space
    max_episode_steps: int | None = None
    """The time limit of an episode, if the environment or the user set one."""
    wrappers: tuple[str, ...] = ()
    """The class names of the wrappers around the environment, outermost first."""
    values_only: bool = False
    """Whether only the policy's values are used, so that the action bounds do not matter."""
    is_for_labels: bool = False
    """Whether another policy acts, so that actions which were planned ahead would be outdated."""
    sticky_actions: float | None = None
    """In an Atari game, the chance that a frame repeats the action before."""
    device: str | None = None
    """Where a JAX or PyTorch simulator runs, as "cpu" or "cuda". None for any other environment."""
    env: Env | None = field(default=None, compare=False, repr=False)
    """One of the single environments, only to see how it was built. It may be closed."""
    settings: EnvSettings | None = field(default=None, compare=False, repr=False)
    """The options that rlrec built the environment from, or None if the caller built it."""
    pixel_space: Space | None = field(default=None, compare=False, repr=False)
    """The space of the frames of --pixels or --camera, or None without them."""
    has_instructions: bool = field(default=True, compare=False, repr=False)
    """Whether an episode may have a task's text."""
    person: "Policy | None" = field(default=None, compare=False, repr=False)
    """The policy that `human` stands for, if a person plays."""
    models: SharedModels = field(default_factory=SharedModels, compare=False, repr=False)


def task_of_env(env: Env, name: str) -> Task:
    """Returns the task of an environment. `name` is used only if that is not registered."""
    space: Any = env.observation_space
    return Task(
        env.unwrapped.spec.id if env.unwrapped.spec else name,
        space["state"] if isinstance(env, AddFrames) else space,
        env.action_space,
        time_limit_of(env),
        tuple(type(layer).__name__ for layer in layers(env)[:-1]),
        sticky_actions=traits.sticky_actions(env),
        env=env,
        pixel_space=space["pixels"] if isinstance(env, AddFrames) else None,
    )


class Policy(ABC):
    """Chooses actions for a batch of running episodes, each of which it sees as a `Turn`."""

    batch_size = 1
    """How many episodes to run at once when the user does not say."""
    runs_user_code = False
    """Whether the policy may draw from the global generators, which each episode then seeds."""
    deterministic = False
    """Whether the policy is known to draw nothing, so that added noise has a known density."""
    sees_frames = False
    """Whether the policy reads `Turn.pixels`, so that no episode can run without rendering."""
    starts_together = False
    """Whether all episodes of a batch must begin in the same step, as for one queue of actions."""

    def inherit_needs(self, *parts: "Policy") -> None:
        """Makes this policy ask of the step loop whatever one of its parts does."""
        self.runs_user_code = any(each.runs_user_code for each in parts)
        self.sees_frames = any(each.sees_frames for each in parts)
        self.starts_together = any(each.starts_together for each in parts)

    @property
    def is_batched(self) -> bool:
        """Whether an episode's actions can depend on the other episodes of its batch."""
        return any("batched" in entry for entry in self.describe())

    def start(self, turn: Turn) -> None:  # noqa: B027
        """Prepares for a new episode, whose first observation is in `turn`."""

    @abstractmethod
    def act(self, turns: Sequence[Turn]) -> Sequence[Choice]:
        """Returns an action for each turn, with what to store beside it."""

    def final_value(self, turn: Turn) -> float | None:
        """Returns the value of a truncated episode's last observation, or None if unknown."""
        return None

    def log_prob_of(self, row: int, action: Value) -> float | None:
        """Returns the log-probability of `action` for turn `row` of the last `act`, or None."""
        return None

    @abstractmethod
    def describe(self) -> list[JsonObject]:
        """Returns the manifest's entry for each source: `name`, `kind`, and any files' `hash`.

        A resume compares the hashes where there are some, and else the names. An entry may list
        under `packages` the distributions whose versions the manifest should hold. It has `device`
        if it was given one, and `batched` if its results can depend on its batch.
        """


class PolicyWrapper(Policy):
    """A policy that changes what another one sees or does."""

    def __init__(self, inner: Policy) -> None:
        self.inner, self.batch_size = inner, inner.batch_size
        self.inherit_needs(inner)

    def start(self, turn: Turn) -> None:
        self.inner.start(turn)

    def final_value(self, turn: Turn) -> float | None:
        return self.inner.final_value(turn)

    def describe(self) -> list[JsonObject]:
        return self.inner.describe()
