"""The base adapter through which the driver steps a batched simulator.

A lane is one of the simulator's environments. A round begins with a reset of all the lanes, and
each lane's first episode after that is the one that counts. An episode's seed is its round's seed
plus its lane, and a round's seed is a multiple of the number of lanes. So a seed alone finds an
episode again.
"""

import contextlib
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, cast

import gymnasium
import numpy as np

from rlrec.base.loading import inherits_from
from rlrec.base.types import Keywords
from rlrec.envs.batched.batches import (
    DISABLED,
    lanes_and_spaces,
    resets_twice,
    take_automatic_resets,
)
from rlrec.envs.wrapper import layers
from rlrec.values.snapshot import snapshot
from rlrec.values.types import Batch, ResetOptions, Space, VectorEnvLike, VectorReset, VectorStep

ROUNDS_IN_A_ROW = 32
"""How many rounds make a row, whose seeds are consecutive from a multiple of their count."""

Build = Callable[[int | None], VectorEnvLike]
"""A function that makes the vector environment with a seed, or with the run's for None."""


class Simulator:
    """The base adapter that steps a vector environment. It seeds it through `reset`.

    A lane is a sub-environment. A round starts with a reset of all lanes, and is one episode in
    each. An episode's seed is its round's seed plus its lane.
    """

    restart_steps = 0
    """About how many steps take a few seconds, if the adapter has `restart`. Otherwise 0."""
    has_independent_lanes = False
    """Whether an episode is known to come out the same whatever the other lanes do."""

    has_alike_lanes = False
    """Whether `restart` can start any episode in any lane, and not only in that of its seed."""

    def __init__(self, env: VectorEnvLike, build: Build, mode: str) -> None:
        self.env, self._build, self._mode = env, build, mode
        self.lanes = lanes_and_spaces(env)[0]
        self._resets_twice = resets_twice(env, mode)
        self._to_reset = np.zeros(self.lanes, bool)
        """The lanes that have just ended, in a simulator that needs help with their reset."""
        self._options: ResetOptions = {}
        self.errors: dict[int, BaseException] = {}
        """The errors that single lanes have raised, if the adapter can tell.

        The caller empties it.
        """

    def begin(self, seed: int, options: ResetOptions) -> VectorReset:
        """Resets all lanes for the round that has this seed."""
        if self.env is None:
            self.env = self._build(None)
        self._before_reset(np.arange(self.lanes))
        self._options = options
        arguments: Keywords = {"options": snapshot(options)} if options else {}
        if reset_takes_seed(self.env):
            arguments["seed"] = seed
        return cast(VectorReset, self.env.reset(**arguments))

    def _before_reset(self, lanes: np.ndarray) -> None:
        """Triggers any autoreset that is pending in `lanes`, so that it cannot follow the reset."""
        if self._resets_twice:
            take_automatic_resets(self.env, lanes[self._to_reset[lanes]])
        self._to_reset[lanes] = False

    def restart(self, lanes: np.ndarray, seeds: np.ndarray, options: ResetOptions) -> VectorReset:
        """Starts in some lanes the very episodes that `begin` would give these seeds.

        It spares a lane the wait for its round's longest episode. The seeds lie in the same block
        of `ROUNDS_IN_A_ROW` rounds as the last `begin`. Only these lanes' results are read.
        """
        raise NotImplementedError

    def step(self, actions: Batch, is_running: np.ndarray) -> VectorStep:
        """Steps all lanes. The caller ignores the results of those where `is_running` is false.

        It notes the lanes that end, if they will need an explicit reset. That is so without
        autoreset, and in a simulator that autoresets a lane even after an explicit reset.
        """
        if self._mode != DISABLED and not self._resets_twice:
            return cast(VectorStep, self.env.step(actions))
        if self._mode == DISABLED and self._to_reset.any():
            self.env.reset(options={**snapshot(self._options), "reset_mask": self._to_reset})
        result: VectorStep = self.env.step(actions)
        _, _, terminateds, truncateds, _ = result
        with contextlib.suppress(ValueError):  # the caller reports flags of the wrong size
            self._to_reset = np.logical_or(terminateds, truncateds).reshape(self.lanes)
        return result

    def close(self) -> None:
        """Closes the vector environment. Another round would build it again."""
        env, self.env, self._to_reset = self.env, None, np.zeros(self.lanes, bool)
        if env is not None:
            env.close()


class DeviceLanes(gymnasium.vector.VectorEnv[Any, Any, Any], ABC):
    """Describes a JAX or PyTorch simulator as a vector environment. Only its `adapter` steps it."""

    autoreset_mode = DISABLED
    device: str
    """Where it runs: "cpu" or "cuda"."""
    packages: tuple[str, ...]
    """The distributions whose versions its episodes depend on."""
    is_functional = False
    """Whether it is JAX's, and made of pure functions."""
    has_finals = True
    """Whether the final observations of episodes can be had."""
    repeats = True
    """Whether a seed gives the same episodes again, as far as is known without trying."""

    def __init__(
        self,
        name: str,
        lanes: int,
        observation_space: Space,
        action_space: Space,
        time_limit: int | None,
        fps: float | None,
    ) -> None:
        self.name, self.num_envs, self.time_limit = name, lanes, time_limit
        self.single_observation_space, self.single_action_space = observation_space, action_space
        self.metadata = {"render_fps": fps}

    def __del__(self) -> None:
        """Does nothing. Gymnasium 1.0 would close the simulator here, which may be the user's."""

    @abstractmethod
    def adapter(self, build: Build) -> Simulator:
        """Returns the adapter that steps this simulator. `build` makes another instance."""


class BuiltForEachRound(Simulator):
    """Steps a vector environment that takes a seed only when built, so each `begin` rebuilds it."""

    def begin(self, seed: int, options: ResetOptions) -> VectorReset:
        self.close()  # some simulators allow only one instance at a time
        self.env = self._build(seed)
        return super().begin(seed, options)


def is_envpool(env: VectorEnvLike) -> bool:
    """Returns whether this is one of EnvPool's simulators, with no wrapper around it."""
    return inherits_from(env, "envpool")


def reset_takes_seed(env: VectorEnvLike) -> bool:
    parameters = inspect.signature(env.reset).parameters.values()
    has_it = any(each.name == "seed" or each.kind is each.VAR_KEYWORD for each in parameters)
    return has_it and not is_envpool(layers(env)[-1])
