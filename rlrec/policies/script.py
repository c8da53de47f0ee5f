"""The user's own function or class as a policy."""

import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rlrec.base.errors import RlrecError, suggest
from rlrec.base.generators import globals_restored, seed_globals
from rlrec.base.loading import hash_source, load_object, name_of, split_arguments
from rlrec.policies.policy import NO_OUTPUTS, Outputs, Policy, Task, Turn
from rlrec.values.snapshot import snapshot, snapshot_info

_SPACES = ("observation_space", "action_space")
_OFFERED = ("info", "rng", "step", "state", "env", *_SPACES)


@dataclass(frozen=True)
class Decision:
    """What a script returns to have more than its action recorded."""

    action: Any
    log_prob: float | None = None
    value: float | None = None
    extras: Mapping[str, Any] | None = None


@dataclass
class _Run:
    """A script's share of one episode."""

    act: Callable[..., Any]
    offered: dict[str, Any]
    agent: Any = None


class ScriptPolicy(Policy):
    """Calls a script with the observation, and with whatever else it names as a parameter."""

    runs_user_code = True

    def __init__(self, script: Any, task: Task) -> None:
        self._name = name_of(script)
        self._settings: dict[str, Any] = {}
        if isinstance(script, str):
            spec, self._settings = split_arguments(script)
            script = load_object(spec)
        self._script = script
        self._task = task
        self._is_class = inspect.isclass(script)
        if self._is_class:
            method_name = "act" if hasattr(script, "act") else "__call__"
            if not any(method_name in vars(base) for base in script.__mro__):
                raise RlrecError(f"{self._name} needs a method act(self, observation).")
            self._for_init = self._wanted(script, skip=0, given=self._settings)
            method = inspect.getattr_static(script, method_name)
            unbound = not isinstance(method, staticmethod | classmethod)
            self._for_act = self._wanted(getattr(script, method_name), skip=1 + unbound)
        else:
            function = getattr(script, "act", script)
            if not callable(function):
                raise RlrecError(f"{self._name} is neither a function nor a class.")
            self._for_init = []
            self._for_act = self._wanted(function, skip=1, given=self._settings)
        self._for_reset = []
        self._resets = hasattr(script, "reset")
        if self._resets:
            self._for_reset = self._wanted(script.reset, skip=int(self._is_class))
        self._wants = {*self._for_init, *self._for_act, *self._for_reset}
        # One agent and one pair of spaces for each of the episodes that run at once.
        self._runs: dict[Turn, _Run] = {}

    def _wanted(self, function: Any, skip: int, given: Mapping[str, Any] = {}) -> list[str]:
        """The offered names among a function's parameters, after the first `skip`."""
        parameters = list(inspect.signature(function).parameters.values())
        if len(parameters) < skip:
            raise RlrecError(f"{self._name} must take the observation as its first argument.")
        for parameter in parameters[skip:]:
            name = parameter.name
            variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
            required = parameter.default is parameter.empty and not variadic
            if required and name not in _OFFERED and name not in given:
                raise RlrecError(
                    f"{self._name} asks for {name!r}. A script can ask for "
                    f"{', '.join(_OFFERED)}.{suggest(name, _OFFERED)}"
                )
        return [p.name for p in parameters[skip:] if p.name in _OFFERED and p.name not in given]

    def start(self, turn: Turn) -> None:
        last = self._runs.get(turn)
        offered: dict[str, Any] = {"info": turn.info, "rng": turn.rng, "step": 0, "state": {}}
        space_names = [name for name in _SPACES if name in self._wants]
        for name in space_names:
            offered[name] = last.offered[name] if last else copy.deepcopy(getattr(self._task, name))
        if "env" in self._wants:
            offered["env"] = turn.own_environment(self._name)
        if self._resets:
            # Some environments are built anew for each episode.
            is_stale = (
                last and "env" in self._for_init and last.offered["env"] is not offered["env"]
            )
            agent = (
                last.agent if last and not is_stale else self._reusable_agent(offered, space_names)
            )
        for name in space_names:
            offered[name].seed(int(turn.rng.integers(2**31)))
        if self._resets:
            agent.reset(**_pick(offered, self._for_reset))
        else:
            agent = self._build(offered) if self._is_class else self._script
        turn.state = self._runs[turn] = _Run(getattr(agent, "act", agent), offered, agent)

    def _build(self, offered: dict[str, Any]) -> Any:
        return self._script(**_pick(offered, self._for_init), **self._settings)

    def _reusable_agent(self, offered: dict[str, Any], space_names: list[str]) -> Any:
        """One for each of the episodes that run at once. All are alike, whichever comes first."""
        if not self._is_class:
            return copy.deepcopy(self._script) if self._runs else self._script
        generator = offered["rng"].bit_generator
        state, generator.state = generator.state, np.random.PCG64(0).state
        for name in space_names:
            offered[name].seed(0)
        try:
            with globals_restored():
                seed_globals(0)
                return self._build(offered)
        finally:
            generator.state = state

    def act(self, turns: Sequence[Turn]) -> Sequence[tuple[Any, Outputs]]:
        settings = {} if self._is_class else self._settings
        decisions = []
        for turn in turns:
            run = turn.state
            run.offered.update(info=turn.info, step=turn.step)
            result = run.act(turn.observation, **_pick(run.offered, self._for_act), **settings)
            action, outputs = _unpack(result) if type(result) is Decision else (result, NO_OUTPUTS)
            decisions.append((snapshot(action), outputs))  # the next call may reuse its buffer
        return decisions

    def describe(self) -> list[dict[str, Any]]:
        return [{"name": self._name, "kind": "script", "hash": hash_source(self._script)}]


def _pick(offered: dict[str, Any], names: list[str]) -> dict[str, Any]:
    return {name: offered[name] for name in names}


def _unpack(decision: Decision) -> tuple[Any, Outputs]:
    outputs: dict[str, Any] = {}
    if decision.log_prob is not None:
        outputs["log_probs"] = float(decision.log_prob)
    if decision.value is not None:
        outputs["values"] = float(decision.value)
    if decision.extras:
        outputs["extras"] = snapshot_info(decision.extras)
    return decision.action, outputs
