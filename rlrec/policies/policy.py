"""What the step loop asks of a policy."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rlrec.base.errors import RlrecError
from rlrec.envs import traits
from rlrec.envs.make import episode_cap, layers
from rlrec.envs.pixels import AddFrames
from rlrec.options.recipe import EnvSettings
from rlrec.values.types import Env, Space

Outputs = Mapping[str, Any]
"""What is stored beside an action: any of `log_probs`, `values` and `extras` (a dict).

The recorder keeps the mapping without copying it, so a policy must not change it afterwards.
"""
NO_OUTPUTS: Outputs = {}


class Turn:
    """An episode under way, as its policy sees it."""

    __slots__ = ("info", "number", "observation", "rng", "source", "state", "step")

    number: int
    """The episode's number in the run."""
    step: int
    """How many steps it has taken."""
    observation: Any
    info: dict[Any, Any]
    """The info that came with `observation`."""
    rng: np.random.Generator
    """The episode's own generator: the only randomness that a policy may use."""
    state: Any
    """The policy's to set in `start` and to use in `act`."""
    source: int
    """Which policy of a mixture acts. It is 0 unless `start` sets it."""

    def environment(self) -> Env | None:
        """The episode's own, with its wrappers. A lane of a batched simulator has none."""
        return None

    def row(self) -> tuple[int, int] | None:
        """The episode's row in a batch of fixed size, and that size. None if it has no such row."""
        return None

    def own_environment(self, who: str) -> Env:
        """For a policy that cannot do without it."""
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
    """The cap on an episode, if the environment or the user set one."""
    wrappers: tuple[str, ...] = ()
    """The class names of the wrappers around the environment, outermost first."""
    values_only: bool = False
    """No action is taken, so the bounds of the actions do not matter."""
    sticky_actions: float | None = None
    """In an Atari game, the chance that a frame repeats the action before."""
    env: Env | None = field(default=None, compare=False, repr=False)
    """One of the single environments, only to see how it was built. It may be closed."""
    settings: EnvSettings | None = field(default=None, compare=False, repr=False)
    """The options that rlrec built it from, if the caller did not build it."""


def task_of_env(env: Env, name: str) -> Task:
    """`name` is for an environment that is not registered."""
    space: Any = env.observation_space
    return Task(
        env.unwrapped.spec.id if env.unwrapped.spec else name,
        space["state"] if isinstance(env, AddFrames) else space,
        env.action_space,
        episode_cap(env),
        tuple(type(layer).__name__ for layer in layers(env)[:-1]),
        sticky_actions=traits.sticky_actions(env),
        env=env,
    )


class Policy(ABC):
    """Chooses actions for a batch of episodes."""

    batch_size = 1
    """How many episodes to run at once when the user does not say."""
    runs_user_code = False
    """If so it may draw from the global generators, which are then seeded for each episode."""
    deterministic = False
    """Whether it is known to draw nothing, so that noise on its action has a known density."""

    def start(self, turn: Turn) -> None:  # noqa: B027
        """Prepare for a new episode, whose first observation is in `turn`."""

    @abstractmethod
    def act(self, turns: Sequence[Turn]) -> Sequence[tuple[Any, Outputs]]:
        """An action for each turn, as `step` takes it, and what to store beside it."""

    def final_value(self, turn: Turn) -> float | None:
        """The value of a truncated episode's last observation, in `turn`, if it can tell."""
        return None

    def log_prob_of(self, row: int, action: Any) -> float | None:
        """How likely the last `act` was to give `action` to its turn at `row`, if it can tell."""
        return None

    @abstractmethod
    def describe(self) -> list[dict[str, Any]]:
        """A JSON entry for each source: `name`, `kind`, and `hash` if it came from files.

        A resume compares the hashes where there are some, and else the names. An entry may list
        under `packages` the distributions whose versions the manifest should hold. It has
        `device` if it was given one, and `batched` if its results can depend on its batch.
        """
