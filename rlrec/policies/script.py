"""The user's own function or class as a policy, and the scaling of its actions by --squashed."""

import contextlib
import copy
import functools
import inspect
from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from gymnasium.spaces import Discrete

from rlrec.base.devices import device_entry, torch_device
from rlrec.base.errors import RlrecError, UsageError, describe_error, suggest
from rlrec.base.generators import globals_restored, seed_globals
from rlrec.base.loading import hash_source, load_object, name_of, split_arguments
from rlrec.base.tree import map_part
from rlrec.base.types import JsonObject, Keywords, Spec
from rlrec.filters.numeric import ScaleActions
from rlrec.policies.policy import NO_OUTPUTS, Choice, Outputs, Policy, Task, Turn
from rlrec.policies.shared import key_of_spaces
from rlrec.values.batches import batch_of, row_of
from rlrec.values.columns import VALUES
from rlrec.values.snapshot import as_numpy, snapshot, snapshot_info
from rlrec.values.types import Batch, Space, Value

_SPACES = ("observation_space", "action_space")
_OFFERED = ("info", "pixels", "task", "rng", "step", "state", "env", "device", *_SPACES)

_ROUNDING = 1e-3


@dataclass(frozen=True)
class Decision:
    """What a script returns to have more than its action recorded.

    In a batched script, each field has a row for each observation. Tensors serve as arrays.

    Args:
        action: The action to take.
        log_prob: The action's log-probability, which is stored in the column `log_probs`.
        value: The observation's estimated value, which is stored in the column `values`.
        extras: Further values by name, each of which is stored in a column `extras/NAME`.
    """

    action: Value
    log_prob: Any = None
    value: Any = None
    extras: Mapping[str, Any] | None = None


SplitChunk = Callable[[Decision], list[Decision]]
"""A function that splits what a script gave for several steps into a decision for each step."""


def as_decision(result: Value | Decision) -> Decision:
    return result if type(result) is Decision else Decision(result)


@dataclass
class _Run:
    """A script's function for one episode, the arguments on offer to it, and its instance."""

    act: Callable[..., Any]
    offered: Keywords
    agent: Any = None


class Script:
    """The user's policy function, class or object, and the optional parameters that it takes.

    rlrec offers values such as `info` and `rng`, and passes those that a signature names.
    """

    def __init__(self, given: Spec, device: str | None, task: Task) -> None:
        self.name, self.target, self._task = name_of(given), given, task
        self._identity = given if isinstance(given, str) else id(given)
        self.settings: Keywords = {}
        if isinstance(given, str):
            spec, self.settings = split_arguments(given)
            self.target = load_object(spec)
        self.is_class = inspect.isclass(self.target)
        owner = "object", id(getattr(self.target, "__self__", self.target))
        if task.models.count_use(owner) > 1 and task.is_for_labels:
            self.target = self._own_copy()
        self._takes_device, self.device = False, torch_device(device)
        self._keep_their_defaults = {"device"} if device is None else set()
        """The parameters that keep their own defaults, since the run has nothing to give them."""
        if task.pixel_space is None:
            self._keep_their_defaults.add("pixels")
        if not task.has_instructions:
            self._keep_their_defaults |= {"task", "tasks"}

    def _own_copy(self) -> Any:
        """Copies an object that is both policy and expert, so that each has its own memory."""
        try:
            return copy.deepcopy(self.target)
        except Exception as error:
            raise UsageError(
                f"{self.name} is also the policy, and cannot be copied ({describe_error(error)}). "
                "Name its class instead."
            ) from error

    def instances(self, for_init: Sequence[str], spaces: Sequence[Space]) -> dict[Any, Any]:
        """Returns a dict for the script's instances, which the sources that name it share.

        `for_init` is what its constructor takes. An instance that took anything of an episode
        stays with its source, and one that may hold `spaces` is shared only where those are equal.
        """
        if _takes_from_episode(for_init):
            return {}
        key = self._identity, self.device, key_of_spaces(*spaces)
        return self._task.models.shared(key, {})

    def wanted_by_act(self, offered: Sequence[str]) -> list[str]:
        """Returns the `offered` names that the script's acting function has as parameters."""
        target = self.target
        if not self.is_class:
            function = getattr(target, "act", target)
            if not callable(function):
                raise RlrecError(f"{self.name} is neither a function nor a class.")
            return self.wanted(function, offered, skip=1, given=self.settings)
        method_name = "act" if hasattr(target, "act") else "__call__"
        if not any(method_name in vars(base) for base in target.__mro__):
            raise RlrecError(f"{self.name} needs a method act(self, observation).")
        method = inspect.getattr_static(target, method_name)
        unbound = not isinstance(method, staticmethod | classmethod)
        return self.wanted(getattr(target, method_name), offered, skip=2 if unbound else 1)

    def wanted_by_init(self, offered: Sequence[str]) -> list[str]:
        return self.wanted(self.target, offered, 0, self.settings) if self.is_class else []

    def wanted(
        self,
        function: Callable[..., object],
        offered: Sequence[str],
        skip: int,
        given: Container[str] = (),
    ) -> list[str]:
        """Returns the `offered` names that a function takes, and raises if it needs any other.

        Its first `skip` parameters, and those that the user has `given`, are not considered.
        """
        parameters = list(inspect.signature(function).parameters.values())
        if len(parameters) < skip:
            raise RlrecError(f"{self.name} must take the observation as its first argument.")
        names = []
        for parameter in (each for each in parameters[skip:] if each.name not in given):
            name = parameter.name
            variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
            required = parameter.default is parameter.empty and not variadic
            if required and name not in offered:
                raise RlrecError(
                    f"{self.name} asks for {name!r}. There it can ask for "
                    f"{', '.join(offered)}.{suggest(name, offered)}"
                )
            if required and name == "pixels" and name in self._keep_their_defaults:
                raise UsageError(f"{self.name} asks for pixels. Add --pixels or --camera NAME.")
            if name in offered and (required or name not in self._keep_their_defaults):
                names.append(name)
        self._takes_device |= "device" in names
        return names

    def describe(self) -> JsonObject:
        entry = {"name": self.name, "kind": "script", "hash": hash_source(self.target)}
        return entry | (device_entry(self.device) if self._takes_device else {})


class SquashedActions:
    """Scales a script's actions from -1 to 1 to their bounds, undoing `scale-actions`."""

    def __init__(self, name: str, task: Task) -> None:
        self._name, self._space, self._filter = name, task.action_space, ScaleActions()
        try:
            _, unit_space = self._filter.bind(task.observation_space, task.action_space)
        except UsageError:
            raise needs_bounds(task) from None
        self.task = replace(task, action_space=unit_space)
        """The task as the script sees it, with actions from -1 to 1."""
        self.log_prob_shift = -self._filter.log_prob_shift
        """What to add to the log-density of a squashed action, to get that of the scaled one."""

    def scale_batch(self, actions: Batch) -> Batch:
        for path, scale in self._filter.scales.items():
            actions = map_part(actions, path, functools.partial(self._clipped, scale.dtype))
        return self._filter.restore_actions(actions)

    def scale(self, action: Value) -> Value:
        try:
            batch = batch_of(self._space, [action])
        except RlrecError as error:
            raise RlrecError(f"{self._name} gave an action that does not fit. {error}") from None
        return row_of(self._space, self.scale_batch(batch), 0)

    def _clipped(self, dtype: np.dtype, unit: np.ndarray) -> np.ndarray:
        """Clips actions to between -1 and 1, and raises if one is outside beyond rounding."""
        if (outside := np.abs(unit) > 1 + _ROUNDING).any():
            raise RlrecError(
                f"--squashed takes actions from -1 to 1, but {self._name} gave "
                f"{unit[outside][0]:.4g}. Clip them in the script, or drop --squashed if they are "
                "in the environment's units"
            )
        return np.asarray(np.clip(unit, -1, 1).astype(dtype))


def needs_bounds(task: Task) -> UsageError:
    return UsageError(
        f"--squashed needs continuous actions with finite bounds, and {task.name} takes "
        f"{task.action_space}. Drop it."
    )


class ScriptPolicy(Policy):
    """Calls the user's function or class with the observation, and any extras that it names.

    Those extras, such as `info` and `rng`, are `offered`. A turn is a running episode.
    """

    runs_user_code = True

    def __init__(self, script: Script, task: Task, squashed: SquashedActions | None) -> None:
        self._script, self._task, self._squashed = script, task, squashed
        self._log_prob_shift = squashed.log_prob_shift if squashed else 0.0
        self._for_init = script.wanted_by_init(_OFFERED)
        self._for_act = script.wanted_by_act(_OFFERED)
        self._settings = {} if script.is_class else script.settings
        self._for_reset = []
        self._resets = hasattr(script.target, "reset")
        if self._resets:
            self._for_reset = script.wanted(
                script.target.reset, _OFFERED, skip=int(script.is_class)
            )
        self._wants = {*self._for_init, *self._for_act, *self._for_reset}
        self._is_discrete = isinstance(task.action_space, Discrete)
        self.sees_frames = "pixels" in self._wants
        own_spaces = [getattr(task, name) for name in _SPACES if name in self._wants]
        self._runs: dict[Hashable, _Run] = script.instances(self._for_init, own_spaces)
        """An instance and its spaces for each of the episodes that run at once."""

    def start(self, turn: Turn) -> None:
        """Builds or resets the script for a new episode, and seeds the spaces that it gets."""
        # An instance that may hold a turn's environment or generator can serve only that turn.
        seat = turn if _takes_from_episode(self._for_init) else turn.seat()
        last = self._runs.get(seat)
        offered: Keywords = {"info": turn.info, "rng": turn.rng, "step": 0, "state": {}}
        offered["device"], offered["task"] = self._script.device, turn.task
        if self.sees_frames:
            offered["pixels"] = snapshot(turn.pixels)
        space_names = [name for name in _SPACES if name in self._wants]
        for name in space_names:
            offered[name] = last.offered[name] if last else copy.deepcopy(getattr(self._task, name))
        if "env" in self._wants:
            offered["env"] = turn.own_environment(self._script.name)
        if self._resets:
            # An agent is built again if the environment or task that its constructor took is new.
            held = {"env", "task"}.intersection(self._for_init)
            if last and all(last.offered[name] == offered[name] for name in held):
                agent = last.agent
            else:
                agent = self._reusable_agent(offered, space_names)
        for name in space_names:
            offered[name].seed(int(turn.rng.integers(2**31)))
        if self._resets:
            agent.reset(**_pick(offered, self._for_reset))
        else:
            agent = self._build(offered) if self._script.is_class else self._script.target
        turn.state = self._runs[seat] = _Run(getattr(agent, "act", agent), offered, agent)

    def _build(self, offered: Keywords) -> Any:
        return self._script.target(**_pick(offered, self._for_init), **self._script.settings)

    def _reusable_agent(self, offered: Keywords, space_names: list[str]) -> Any:
        """Returns an instance of a script that has `reset`, built with fixed random numbers.

        Each of the episodes that run at once needs one, and all must be alike.
        """
        if not self._script.is_class:
            return copy.deepcopy(self._script.target) if self._runs else self._script.target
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

    def act(self, turns: Sequence[Turn]) -> Sequence[Choice]:
        return [self._choice(self._call(turn)) for turn in turns]

    def act_ahead(self, turns: Sequence[Turn], by_step: SplitChunk) -> list[Sequence[Choice]]:
        """Returns each turn's next choices, for a script that gives a chunk of actions."""
        chunks = (by_step(as_decision(self._call(turn))) for turn in turns)
        return [list(map(self._choice, steps)) for steps in chunks]

    def _choice(self, result: Any) -> Choice:
        """Returns what the script gave, an action or a `Decision`, as the step loop takes it."""
        action, outputs = result, NO_OUTPUTS
        if type(result) is Decision:
            action, outputs = result.action, _outputs_of(result, self._log_prob_shift)
        # An environment may expect a tensor, so only tensors that none could use are converted.
        if hasattr(action, "detach") and (
            self._is_discrete or action.requires_grad or not action.is_cpu
        ):
            action = as_numpy(action)[()]
        if self._squashed:
            action = self._squashed.scale(action)
        return snapshot(action), outputs  # the next call may reuse its buffer

    def _call(self, turn: Turn) -> Any:
        run = turn.state
        run.offered.update(info=turn.info, step=turn.step)
        if self.sees_frames:
            run.offered["pixels"] = snapshot(turn.pixels)
        return run.act(turn.observation, **_pick(run.offered, self._for_act), **self._settings)

    def final_value(self, turn: Turn) -> float | None:
        """Returns the value that one more call of the script gives, or None if it gives none."""
        # Other episodes must draw what they would have, and a script may expect no further step.
        with globals_restored(), contextlib.suppress(Exception):
            return self.act([turn])[0][1].get(VALUES)
        return None

    def describe(self) -> list[JsonObject]:
        return [self._script.describe()]


def _takes_from_episode(parameters: Sequence[str]) -> bool:
    return not {"device", *_SPACES}.issuperset(parameters)


def _pick(offered: Keywords, names: list[str]) -> Keywords:
    return {name: offered[name] for name in names}


def _outputs_of(decision: Decision, log_prob_shift: float) -> Outputs:
    outputs: dict[str, Any] = {}
    if decision.log_prob is not None:
        outputs["log_probs"] = float(as_numpy(decision.log_prob).item()) + log_prob_shift
    if decision.value is not None:
        outputs["values"] = float(as_numpy(decision.value).item())
    if decision.extras:
        outputs["extras"] = snapshot_info(decision.extras)
    return outputs
