"""Starting an episode in the middle of another, by taking that one's first actions again."""

from collections.abc import Sequence
from typing import Any, NotRequired, Protocol, TypedDict

from gymnasium.wrappers import TimeLimit

from rlrec.base.generators import global_states, seed_globals
from rlrec.base.loading import inherits_from
from rlrec.envs.agents import ParallelAgents
from rlrec.envs.wrapper import RebuildableWrapper, layers
from rlrec.values.columns import LEAD_IN_OPTION
from rlrec.values.snapshot import snapshot
from rlrec.values.types import Env, ResetOptions, ResetResult, StepResult, Value

# By package, the attribute in which an environment counts the steps towards a limit of its own.
_STEP_COUNTERS = {
    "metaworld": "curr_path_length",
    "minigrid": "step_count",
    "highway_env": "time",
    "dm_control": "_step_count",
    "mani_skill": "_elapsed_steps",
    "robosuite": "timestep",
    "mpe2": "steps",
}


class Leg(TypedDict):
    """The first steps of one earlier episode. The time limit starts afresh after them."""

    actions: Sequence[Value]
    seed: NotRequired[int]
    """A new seed for the global generators, for a policy that draws from them."""


class Watcher(Protocol):
    """Checks that the last leg of a lead-in goes as it went before, and raises if it does not."""

    def check_start(self, observation: Value) -> None: ...

    def check_step(self, step: int, result: StepResult) -> None: ...


class WatchedLegs(list[Leg]):
    """A lead-in whose last leg is checked as it is taken."""

    watcher: Watcher

    def __deepcopy__(self, memo: dict[int, object]) -> "WatchedLegs":
        return self  # the watcher reads from an open dataset


class LeadIn(RebuildableWrapper):
    """Takes, within `reset`, the actions that lead to an episode's start.

    They come in a reset option, as a list of legs. There are several if the earlier episode began
    in the middle of another itself. Without that option, the wrapper does nothing.
    """

    def reset(self, *, seed: int | None = None, options: ResetOptions | None = None) -> ResetResult:
        own_options = dict(options or {})
        legs = own_options.pop(LEAD_IN_OPTION, ())
        start = self.env.reset(seed=seed, options=own_options or None)
        for leg in legs[:-1]:
            start = self._take(leg, start, None)
        return self._take(legs[-1], start, getattr(legs, "watcher", None)) if legs else start

    def _take(self, leg: Leg, start: ResetResult, watcher: Watcher | None) -> ResetResult:
        """Takes a leg's actions from `start`, and returns the last observation and info."""
        before = global_states() if "seed" in leg else None
        if watcher:
            watcher.check_start(start[0])
        for step, action in enumerate(leg["actions"]):
            result = self.env.step(snapshot(action))
            start = result[0], result[-1]
            if watcher:
                watcher.check_step(step, result)
        # The new seed is for the policy. It is not set if the environment draws from them too.
        if before and before == global_states():
            seed_globals(leg["seed"])
        _restart_time_limits(self.env)
        return start


def _restart_time_limits(env: Env) -> None:
    """Sets to zero the step counts of all time limits that rlrec knows."""
    for layer in layers(env):
        if isinstance(layer, TimeLimit):
            vars(layer)["_elapsed_steps"] = 0
    inner: Any = env.unwrapped
    inner = inner.inner.unwrapped if isinstance(inner, ParallelAgents) else inner
    for part in (inner, vars(inner).get("_env"), vars(inner).get("env")):
        for package, name in _STEP_COUNTERS.items():
            if inherits_from(part, package) and hasattr(part, name):
                setattr(part, name, getattr(part, name) * 0)  # ManiSkill's is a tensor
