"""A simulator whose batches are PyTorch tensors, and how those reach the host.

A lane is one of the environments that step side by side. These simulators draw from one global
generator, so a round, which is one episode in every lane, is the least that can be run again.
"""

from abc import abstractmethod
from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

from rlrec.base.errors import USERS_ERRORS
from rlrec.base.tree import Tree, flatten, map_leaves
from rlrec.envs.batched.simulator import Build, DeviceLanes, Simulator
from rlrec.values.types import Batch, ResetOptions, VectorReset, VectorStep

Tensors: TypeAlias = Any
"""A tensor with a row for each lane, or nested dicts and tuples of them."""

_BLOCK_STEPS, _BLOCK_BYTES = 32, 64 << 20
_SKIPPED_INFOS = ("final_obs", "final_observation", "final_info", "log", "time_outs")
"""What an automatic reset adds to the infos, the training log, and what rsl_rl's wrappers add."""


class TensorStep(NamedTuple):
    """The results of one step of all lanes. An ended lane has its final observation and info."""

    observations: Tensors
    rewards: Tensors
    terminateds: Tensors
    truncateds: Tensors
    infos: Tensors


def copied(tensors: Tensors) -> Tensors:
    """Returns copies on the same device, since simulators reuse their buffers."""
    if isinstance(tensors, Mapping):
        return {key: copied(each) for key, each in tensors.items()}
    if isinstance(tensors, tuple):
        return tuple(map(copied, tensors))
    return torch.as_tensor(tensors).detach().clone()


def to_host(tensors: Tensors) -> Batch:
    """Returns tensors as NumPy arrays, with one transfer for each dtype however many there are."""
    alike = defaultdict(list)
    for tensor in flatten(tensors, "").values():
        alike[tensor.device, tensor.dtype].append(tensor)
    arrays: dict[int, np.ndarray] = {}
    for (_, dtype), group in alike.items():
        joined = torch.cat([each.reshape(-1) for each in group])
        flat = (joined.float() if dtype == torch.bfloat16 else joined).numpy(force=True)
        parts = np.split(flat, np.cumsum([each.numel() for each in group])[:-1])
        arrays |= {id(each): part.reshape(each.shape) for each, part in zip(group, parts)}
    return map_leaves(lambda tensor: arrays[id(tensor)], tensors)


def fills_a_block(steps: int, observations: Tensors) -> bool:
    """Returns whether this many steps with such observations should now cross to the host."""
    size = sum(each.nbytes for each in flatten(observations, "").values())
    return steps >= _BLOCK_STEPS or bool(steps * size >= _BLOCK_BYTES)


def in_lanes(is_chosen: Tensors, chosen: Tensors, others: Tensors) -> Tensors:
    """Returns a batch with the rows of `chosen` where `is_chosen`, and else those of `others`."""

    def select(other_rows: Tensors, rows: Tensors) -> Tensors:
        return torch.where(is_chosen.reshape(-1, *[1] * (rows.ndim - 1)), rows, other_rows)

    return map_leaves(select, others, chosen)


class TensorLanes(DeviceLanes):
    """A PyTorch simulator. A subclass knows one library's calls, and `raw` is its environment."""

    raw: Any
    resets_by_itself = False
    """Whether a step resets the lanes that end in it, and returns their next first observations."""
    is_built_for_each_round = False
    """Whether it keeps state from one round to the next that only a new instance lacks."""

    def adapter(self, build: Build) -> Simulator:
        return TensorSimulator(self, build, self.autoreset_mode)

    @abstractmethod
    def reset_all(self, seed: int, options: ResetOptions) -> tuple[Tensors, Mapping[str, Any]]:
        """Resets every lane for the round with this seed, and returns what the library does."""

    def reset_ended(self, has_ended: Tensors) -> None:
        """Resets the lanes that ended in the step before, if they cannot be stepped otherwise."""

    def lane_infos(self, infos: Mapping[str, Any]) -> Tensors:
        """Returns copies of the infos that have a row for each lane, and describe this step."""
        kept = {}
        for key, value in infos.items():
            if key in _SKIPPED_INFOS or str(key).startswith("_"):
                continue
            if isinstance(value, Mapping) and (inner := self.lane_infos(value)):
                kept[key] = inner
            elif torch.is_tensor(value) and value.shape[:1] == (self.num_envs,) and value.numel():
                kept[key] = copied(value)
        return kept

    def as_step(self, result: tuple[Any, ...]) -> TensorStep:
        """Copies what the library's `step` returned, with final observations in the ended lanes."""
        observations, rewards, terminateds, truncateds = copied(result[:4])
        infos = result[4]
        # Isaac Lab leaves an earlier step's there when no lane ends, so only the flags can tell.
        finals = infos.get("final_obs", infos.get("final_observation"))
        if self.resets_by_itself and self.has_finals and finals is not None:
            observations = in_lanes(terminateds | truncateds, finals, observations)
        own_infos = self.lane_infos(infos.get("final_info", infos))
        return TensorStep(observations, rewards, terminateds, truncateds, own_infos)

    def close_extras(self, **options: Any) -> None:
        self.raw.close()


Choose = Callable[[Tensors, int], tuple[Tensors, dict[str, Tree]]]
"""A policy from a batch of observations and the round's step to actions and its other outputs."""


class TensorSimulator(Simulator):
    """Steps a PyTorch simulator. A lane is a sub-environment, and a round one episode in each.

    With a policy on the same device, `run_ahead` takes a block of steps there. Calls of `step` then
    hand out those results in turn.
    """

    env: Any

    def __init__(self, env: TensorLanes, build: Build, mode: str) -> None:
        super().__init__(env, build, mode)
        self.device = env.device
        self.observations: Tensors = None
        """The latest observations, on the device."""
        self.steps = 0
        """How many steps the round has taken on the device."""
        self._has_ended: Tensors = None
        self._ahead: deque[VectorStep | BaseException] = deque()

    def begin(self, seed: int, options: ResetOptions) -> VectorReset:
        if self.env is None or self.env.is_built_for_each_round:
            self.close()
            self.env = self._build(seed)
        self._ahead.clear()
        observations, infos = self.env.reset_all(seed, options)
        self.observations, self.steps, self._has_ended = copied(observations), 0, None
        observations, infos = to_host((self.observations, self.env.lane_infos(infos)))
        return observations, infos

    def as_tensors(self, batch: Batch) -> Tensors:
        return map_leaves(lambda rows: torch.tensor(rows, device=self.device), batch)

    def step(self, actions: Batch, is_running: np.ndarray) -> VectorStep:
        if not self._ahead:
            self._ahead.append(to_host(tuple(self._step_on_device(self.as_tensors(actions)))))
        if isinstance(result := self._ahead.popleft(), BaseException):
            raise result
        return result

    def _step_on_device(self, actions: Tensors) -> TensorStep:
        with torch.no_grad():
            if self._has_ended is not None:
                self.env.reset_ended(self._has_ended)
            step: TensorStep = self.env.as_step(self.env.raw.step(actions))
        self.observations, self.steps = step.observations, self.steps + 1
        self._has_ended = step.terminateds | step.truncateds
        return step

    def run_ahead(
        self, choose: Choose, is_running: np.ndarray, idle_actions: Batch, most_steps: int
    ) -> list[tuple[Batch, dict[str, Tree]] | BaseException]:
        """Takes a block of steps on the device, and returns each one's actions and policy outputs.

        A lane that is not running, or whose episode ends on the way, gets its `idle_actions`. An
        error of the policy's ends the list, so that the steps before it are not lost.
        """
        runs, idle = self.as_tensors((is_running, idle_actions))
        choices, failure, policy_failure, results = [], [], [], list[Tensors]()
        while len(results) < most_steps and not fills_a_block(len(results), self.observations):
            try:
                actions, outputs = choose(self.observations, self.steps)
            except USERS_ERRORS as error:
                policy_failure.append(error)
                break
            choices.append((actions := in_lanes(runs, actions, idle), outputs))
            try:
                results.append(tuple(self._step_on_device(copied(actions))))
            except USERS_ERRORS as error:  # the steps before it stand
                failure.append(error)
                break
            if not (runs := runs & ~self._has_ended).any():
                break
        host_choices, host_results = to_host((tuple(choices), tuple(results)))
        self._ahead.extend([*host_results, *failure])
        return [*host_choices, *policy_failure]
