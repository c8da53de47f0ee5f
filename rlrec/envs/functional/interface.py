"""The interface of an environment whose `reset` and `step` are pure JAX functions."""

from abc import ABC, abstractmethod
from typing import Any, TypeAlias

from rlrec.base.errors import UsageError
from rlrec.base.loading import inherits_from
from rlrec.values.types import Info, Space, Value

State: TypeAlias = Any
"""All that an environment remembers between steps, as a JAX pytree of arrays."""
Key: TypeAlias = Any
"""A JAX random key, as `jax.random.PRNGKey` gives."""
Array: TypeAlias = Any
"""A JAX array, or a number that JAX can turn into one."""

_LIBRARY_CLASSES = (("brax", "Env"), ("mujoco_playground", "MjxEnv"), ("gymnax", "Environment"))


class FunctionalEnv(ABC):
    """The base class of your own JAX environment, which `rlrec collect file.py:name` records.

    Write `reset` and `step` for one environment, as pure functions that never reset by themselves.
    rlrec compiles them for many environments and many steps at once.

    Attributes:
        action_space: The Gymnasium space of the actions.
        observation_space: The Gymnasium space of the observations. By default it is unbounded, with
            the shapes that `reset` returns.
        max_episode_steps: The time limit that rlrec enforces, if there is one.
        fps: The steps in a second of simulated time, if that has a meaning.
    """

    action_space: Space
    observation_space: Space | None = None
    max_episode_steps: int | None = None
    fps: float | None = None

    @abstractmethod
    def reset(self, key: Key) -> tuple[State, Value, Info]:
        """Starts an episode.

        Args:
            key: The random key from which the start is drawn.

        Returns:
            The state, the observation, and an info, which is a dict of arrays.
        """

    @abstractmethod
    def step(
        self, state: State, action: Value, key: Key
    ) -> tuple[State, Value, Array, Array, Array, Info]:
        """Takes one step.

        Args:
            state: What `reset` or the step before returned.
            action: The action to take.
            key: The random key of this step.

        Returns:
            The state, the observation, the reward, whether the episode has terminated, whether it
            is truncated, and an info.
        """

    def render(self, state: State) -> Array:
        """Draws a state for `rlrec replay --pixels`. It is not compiled, and need not be written.

        Args:
            state: What `reset` or `step` returned.

        Returns:
            A uint8 frame of shape (height, width, 3).
        """
        raise UsageError("This simulator cannot draw its states, so it gives no frames.")


def is_functional(env: object) -> bool:
    """Returns whether this is a `FunctionalEnv`, or one of Brax's, Playground's or gymnax's."""
    if isinstance(env, tuple) and len(env) == 2:  # as gymnax.make gives it, with its parameters
        return inherits_from(env[0], "gymnax", "Environment")
    is_known = any(inherits_from(env, *each) for each in _LIBRARY_CLASSES)
    return is_known or isinstance(env, FunctionalEnv)


class IsFunctional(UsageError):
    """What should have been a single Gymnasium environment is a functional one."""
