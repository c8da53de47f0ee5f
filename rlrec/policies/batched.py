"""A script that acts for all the running episodes at once."""

import contextlib
import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar, cast, overload

import numpy as np
from gymnasium import spaces

from rlrec.base.errors import RlrecError, UsageError
from rlrec.base.generators import globals_restored, seed_globals
from rlrec.base.optional import require
from rlrec.base.tree import Tree, map_leaves
from rlrec.base.types import JsonObject
from rlrec.policies.policy import NO_OUTPUTS, Choice, Outputs, Policy, Task, Turn
from rlrec.policies.script import Decision, Script, SplitChunk, SquashedActions, as_decision
from rlrec.values.batches import stack_rows, unstack_rows
from rlrec.values.columns import ACTIONS, EXTRAS, LOG_PROBS, VALUES, text_array
from rlrec.values.numbers import BadValue, show
from rlrec.values.snapshot import as_numpy, snapshot, snapshot_info
from rlrec.values.spaces import ARRAY_SPACES, members, split_members
from rlrec.values.types import Batch, Space

Target = TypeVar("Target")
_MARK, _TENSORS = "rlrec_batched", "tensors"
_PER_TURN = ("infos", "pixels", "tasks", "task", "rngs", "states")
_FIXED = ("device", "observation_space", "action_space")
_FOR_INIT = ("env", *_FIXED)
_FOR_ACT = (*_PER_TURN, "is_first", "steps", "envs", *_FIXED)


@overload
def batched(script: Target) -> Target: ...
@overload
def batched(*, tensors: bool) -> Callable[[Target], Target]: ...
def batched(script: Any = None, *, tensors: bool | None = None) -> Any:
    """Marks a function or class as a policy that acts for all running episodes in one call.

    Write `@rlrec.batched` above it, or `@rlrec.batched(tensors=True)`.

    Args:
        script: A function, or a class with a method `act`. It takes observations stacked on a first
            axis, and returns as many actions, or a `Decision` of batches. It also gets those of
            `infos`, `pixels`, `tasks`, `rngs`, `states`, `envs`, `is_first`, `steps`, `device`,
            `observation_space` and `action_space` for which it has a parameter.
        tensors: Whether it takes PyTorch tensors in place of NumPy arrays. A PyTorch simulator's
            observations then stay on their device.

    Returns:
        The same function or class.
    """
    if script is None and tensors is not None:
        return functools.partial(batched, tensors=tensors)
    if not callable(script):
        raise UsageError("Write @rlrec.batched above a function or a class, with no arguments.")
    setattr(script, _MARK, _TENSORS if tensors else True)
    return script


def _marks(script: Script) -> list[object]:
    target = getattr(script.target, "func", script.target)  # unwraps a functools.partial
    return [getattr(each, _MARK, None) for each in (target, getattr(target, "act", None))]


def is_batched(script: Script) -> bool:
    return any(_marks(script))


class BatchedPolicy(Policy):
    """Runs a user's `@rlrec.batched` script, which acts for all running episodes in one call.

    A turn is a running episode. A spare row fills a place in the batch that has no episode. The
    script is built when it first acts, and so only in a worker.
    """

    batch_size = 64
    runs_user_code = True

    def __init__(self, script: Script, task: Task, squashed: SquashedActions | None) -> None:
        self._script, self.task, self._squashed = script, task, squashed
        self._for_init = script.wanted_by_init(_FOR_INIT)
        self._for_act = script.wanted_by_act(_FOR_ACT)
        self.needs_turns = bool({*_PER_TURN, "envs", "env"} & {*self._for_init, *self._for_act})
        own_spaces = copy.deepcopy([task.observation_space, task.action_space])
        self.takes_tensors = _TENSORS in _marks(script)
        self._torch: Any = require("torch", script.name) if self.takes_tensors else None
        self._device = (self.takes_tensors and task.device) or script.device
        self._fixed = dict(zip(_FIXED, (self._device, *own_spaces)))
        self._settings = {} if script.is_class else script.settings
        self.sees_frames = "pixels" in self._for_act
        held = [getattr(task, name) for name in self._for_init if name.endswith("_space")]
        self._built: dict[str, Callable[..., Batch | Decision]] = script.instances(
            self._for_init, held
        )
        """The script's acting function under its device, once it is built."""
        knows_starts = {"is_first", "steps", "states"} & {*self._for_act}
        if getattr(script.target, "reset", None) and not knows_starts:
            raise RlrecError(
                f"{script.name} is batched, so its reset is not called, and what it remembers "
                "would pass from one episode into another. Give act a parameter `is_first` or "
                "`states`. If it needs no reset, write `reset = None` in the class."
            )
        self._first = Turn()
        """The first step of the latest episode, which a spare row shows."""
        self._spare_rng = np.random.default_rng(0)
        self._spare_state = self._spare_rng.bit_generator.state

    def _build(self, turns: Sequence[Turn | None]) -> Callable[..., Batch | Decision]:
        """Returns the script's acting function. A class is instantiated first, with fixed seeds."""
        script, offered = self._script, dict(self._fixed)
        if "env" in self._for_init:
            offered["env"] = next(filter(None, turns)).own_environment(script.name)
        agent = script.target
        if script.is_class:
            with globals_restored():
                seed_globals(0)
                agent = agent(**{name: offered[name] for name in self._for_init}, **script.settings)
        return cast(Callable[..., Batch], getattr(agent, "act", agent))

    def start(self, turn: Turn) -> None:
        turn.state = {}
        first = self._first
        first.observation, first.info, first.task = snapshot(turn.observation), turn.info, turn.task
        first.pixels = turn.pixels if self.sees_frames else None

    def act(self, turns: Sequence[Turn]) -> Sequence[Choice]:
        return [choice for (choice,) in self.act_ahead(turns, lambda decision: [decision])]

    def act_ahead(self, turns: Sequence[Turn], by_step: SplitChunk) -> list[Sequence[Choice]]:
        """Returns each turn's next choices, for a script that gives a chunk of actions."""
        rows, batch = self._placed(turns)
        observations = [(turn or self._first).observation for turn in batch]
        stacked = stack_rows(self.task.observation_space, observations)
        steps = np.array([0 if turn is None else turn.step for turn in batch])
        choices = []
        for decision in by_step(self._call_with_arrays(stacked, steps, batch)):
            actions, outputs = self._checked(decision, len(batch))
            own = unstack_rows(self.task.action_space, actions, ACTIONS)
            choices.append([(own[row], outputs[row] if outputs else NO_OUTPUTS) for row in rows])
        return list(zip(*choices))

    def _placed(self, turns: Sequence[Turn]) -> tuple[Sequence[int], Sequence[Turn | None]]:
        """Returns each turn's row in the batch, and each row's turn or None for a spare row.

        The last bits of a matrix product depend on the size of the batch and on the row, so both
        stay fixed. Only a script that takes `envs` has no spare rows, which have no environment.
        """
        if (first := turns[0].row()) is None or "envs" in self._for_act:
            return range(len(turns)), turns
        by_row = {place[0]: turn for turn in turns if (place := turn.row())}
        return list(by_row), [by_row.get(row) for row in range(first[1])]

    def decide(
        self, observations: Batch, steps: np.ndarray, turns: Sequence[Turn | None]
    ) -> tuple[Batch, list[Outputs]]:
        """Returns the script's batch of actions, and each row's outputs if there are any.

        `turns` can be empty unless `needs_turns`. It has None for a spare row, which the script
        sees as the start of an episode.
        """
        return self._checked(self._call_with_arrays(observations, steps, turns), len(steps))

    def _call_with_arrays(
        self, observations: Batch, steps: np.ndarray, turns: Sequence[Turn | None]
    ) -> Decision:
        if self.takes_tensors:
            observations = map_leaves(self.as_tensor, observations)
        return self.call(observations, steps, turns)

    def _checked(self, decision: Decision, count: int) -> tuple[Batch, list[Outputs]]:
        """Returns a batch of `count` actions in the environment's units, and any outputs."""
        actions = self._checked_actions(self.task.action_space, decision.action, ACTIONS, count)
        columns: dict[str, Sequence[Any]] = {}
        for name, given in ((LOG_PROBS, decision.log_prob), (VALUES, decision.value)):
            if given is not None:
                values = as_numpy(given)
                if values.shape not in ((count,), (count, 1)):
                    raise self.misfit(name, f"shape {values.shape}", count, (count,))
                columns[name] = values.ravel().astype(float).tolist()
        if self._squashed:
            actions = self._squashed.scale_batch(actions)
            if LOG_PROBS in columns:
                shift = self._squashed.log_prob_shift
                columns[LOG_PROBS] = [each + shift for each in columns[LOG_PROBS]]
        if decision.extras:
            columns[EXTRAS] = self._extras_by_row(snapshot_info(decision.extras), EXTRAS, count)
        return actions, [dict(zip(columns, row)) for row in zip(*columns.values())]

    @property
    def stays_on_device(self) -> bool:
        """Whether the script takes tensors, and needs nothing that only the host holds."""
        return self.takes_tensors and not (self.needs_turns or self._squashed)

    def as_tensor(self, rows: Any) -> Any:
        return self._torch.as_tensor(rows, device=self._device)

    def call(
        self, observations: Batch, steps: np.ndarray, turns: Sequence[Turn | None]
    ) -> Decision:
        """Calls the script with the optional arguments that it asks for."""
        if self._device not in self._built:
            self._built[self._device] = self._build(turns)
        asked = {name: self._argument(name, steps, turns) for name in self._for_act}
        if self.takes_tensors:
            arrays = asked.keys() & {"is_first", "steps", "pixels"}
            asked |= {name: map_leaves(self.as_tensor, asked[name]) for name in arrays}
        with self._torch.no_grad() if self.takes_tensors else contextlib.nullcontext():
            result = self._built[self._device](observations, **asked, **self._settings)
        return as_decision(result)

    def _argument(self, name: str, steps: np.ndarray, turns: Sequence[Turn | None]) -> object:
        """Returns the value of the script's optional parameter `name` for this batch."""
        if name == "infos":
            return [(turn or self._first).info for turn in turns]
        if name in ("tasks", "task"):
            return [(turn or self._first).task for turn in turns]
        if name == "pixels":
            frames = [(turn or self._first).pixels for turn in turns]
            return map_leaves(lambda *rows: np.array(rows), *frames)
        if name == "states":
            return [turn.state if turn else {} for turn in turns]
        if name == "rngs":
            self._spare_rng.bit_generator.state = self._spare_state
            return [turn.rng if turn else self._spare_rng for turn in turns]
        if name == "envs":
            return [turn.own_environment(self._script.name) for turn in filter(None, turns)]
        if name == "is_first":
            return steps == 0
        return steps if name == "steps" else self._fixed[name]

    def _checked_actions(self, space: Space, given: Batch, path: str, count: int) -> Batch:
        """Returns a copy of the script's actions, and raises unless each part has `count` rows."""
        if (inside := members(space)) is not None:
            if not isinstance(given, Mapping if isinstance(space, spaces.Dict) else tuple | list):
                raise self.misfit(path, show(given), count, "a batch for each part")
            try:
                split = split_members(space, given, 0, path)
            except BadValue as bad:
                raise RlrecError(f"{self._script.name}'s batch of {bad}") from None
            parts = {
                key: self._checked_actions(member, part, f"{path}/{name}", count)
                for (key, (name, member)), part in zip(inside.items(), split)
            }
            return parts if isinstance(space, spaces.Dict) else tuple(parts.values())
        is_array = isinstance(space, ARRAY_SPACES)
        if is_array and type(given) is tuple and any(each is None for each in given):
            raise self.misfit(path, "a tuple, as SB3's predict gives", count, "its first item")
        values = as_numpy(given).copy() if is_array else text_array(map(snapshot, given))
        if values.shape != (shape := (count, *(space.shape or () if is_array else ()))):
            raise self.misfit(path, f"shape {values.shape}", count, shape)
        return values.astype(space.dtype) if values.dtype == bool else values

    def _extras_by_row(self, given: Tree, path: str, count: int) -> Sequence[Any]:
        """Returns nested batches of extras as a value for each row, or raises if sizes differ."""
        if type(given) is dict and given:
            parts = [
                self._extras_by_row(each, f"{path}/{key}", count) for key, each in given.items()
            ]
            return [dict(zip(given, row)) for row in zip(*parts)]
        if not ((type(given) is list or np.ndim(given)) and len(given) == count):
            raise self.misfit(path, show(given), count, "a row for each")
        return list(given)

    def misfit(self, what: str, found: str, count: int, wanted: object) -> RlrecError:
        """Returns the error for an output of the script that does not match the batch."""
        return RlrecError(
            f"{self._script.name} got a batch of {count:,} and gave {what} of {found}, where "
            f"{wanted} is expected"
        )

    def describe(self) -> list[JsonObject]:
        return [self._script.describe() | {"batched": True}]
