"""A checkpoint as a policy, and as a value function."""

import weakref
from collections.abc import Callable, Sequence

import numpy as np
from gymnasium import spaces

from rlrec.base.errors import RlrecError, UsageError, muted, warn
from rlrec.base.tree import map_leaves
from rlrec.base.types import JsonObject
from rlrec.policies.checkpoints.network import Checkpoint, Network
from rlrec.policies.distributions import Categorical, Distribution, noise_rows
from rlrec.policies.policy import NO_OUTPUTS, Choice, Outputs, Policy, Task, Turn
from rlrec.values.types import Batch, Value

UNSCALED_VALUES = "unscaled_values"
"""The key in `extras` of values that cannot be brought to the units of the rewards."""
_VALUE_BATCH = 256


class CheckpointPolicy(Policy):
    """Acts with a checkpoint's network, and gives its log-probabilities and values.

    A turn is a running episode, whose `state` holds its sampling noise and any recurrent state.
    """

    def __init__(self, checkpoint: Checkpoint, task: Task, stochastic: bool) -> None:
        self._checkpoint = checkpoint
        self._network = checkpoint.network
        self._task = task
        space = task.action_space
        self._outputs = NO_OUTPUTS if isinstance(space, spaces.Box) else {"log_probs": 0.0}
        self.batch_size = self._network.batch_size
        self.deterministic = not (stochastic and self._network.can_sample)
        if not self.deterministic and isinstance(space, spaces.Box) and space.dtype.kind != "f":
            raise UsageError(
                f"--stochastic cannot sample whole numbers for {space}. Use --epsilon."
            )
        self._scale = checkpoint.unit.scale
        if self._network.has_values and self._scale is None:
            warn(
                f"The values of {checkpoint.description['name']} go to extras/{UNSCALED_VALUES}, "
                f"since they are not in the units of the rewards: {checkpoint.unit.cause}."
            )
        # What the last `act` sampled from: a distribution for each batch.
        self._last: list[Distribution] = []

    def start(self, turn: Turn) -> None:
        turn.state = {}
        if not self.deterministic:
            turn.state["noise"] = noise_rows(self._task.action_space, turn.rng)

    def act(self, turns: Sequence[Turn]) -> Sequence[Choice]:
        self._last = []
        if (size := self._network.max_rows) is None:
            return self._act_at_once(turns)
        batches = (turns[start : start + size] for start in range(0, len(turns), size))
        return [decision for batch in batches for decision in self._act_at_once(batch)]

    def _act_at_once(self, turns: Sequence[Turn]) -> Sequence[Choice]:
        """Runs the network once for these episodes, and returns each one's action and outputs."""
        memories = [turn.state for turn in turns]
        inputs = self._checkpoint.inputs.of_turns(turns)
        distribution, values = self._network.evaluate(inputs, memories)
        if self._network.needs_mask:
            assert isinstance(distribution, Categorical)
            distribution = distribution.masked([self._mask(turn) for turn in turns])
        self._last.append(distribution)
        outputs: Sequence[Outputs]
        if self.deterministic:
            actions, outputs = distribution.mode(), [self._outputs] * len(turns)
        else:
            actions, log_probs = distribution.sample(np.array([next(m["noise"]) for m in memories]))
            outputs = [{"log_probs": log_prob} for log_prob in log_probs.tolist()]
        if values is not None and self._scale is not None:
            scaled = zip(outputs, values.tolist())
            outputs = [{**output, "values": value * self._scale} for output, value in scaled]
        elif values is not None:
            unscaled = zip(outputs, values.astype(np.float32))
            outputs = [{**output, "extras": {UNSCALED_VALUES: value}} for output, value in unscaled]
        return list(zip(actions, outputs))

    def final_value(self, turn: Turn) -> float | None:
        if not self._network.has_values or self._scale is None:
            return None
        _, values = self._network.evaluate(self._checkpoint.inputs.of_turns([turn]), [turn.state])
        return None if values is None else values.item() * self._scale

    def _mask(self, turn: Turn) -> Value:
        """Returns a turn's action mask, from the environment's `action_masks()` or the info."""
        env = turn.environment()
        if env is not None and env.has_wrapper_attr("action_masks"):
            # The mask goes into the info so that --epsilon finds it. The stored info was copied
            # before.
            turn.info = {**turn.info, "action_mask": env.get_wrapper_attr("action_masks")()}
        if (mask := turn.info.get("action_mask")) is None:
            raise RlrecError(
                f"{self._checkpoint.description['name']} was trained with action masks, but "
                f"{self._task.name} has neither action_masks() nor info['action_mask']. Add the "
                "--wrapper that gave them in training."
            )
        return mask

    def log_prob_of(self, row: int, action: Value) -> float | None:
        if self.deterministic:
            return None
        batch, row = divmod(row, self._network.max_rows or row + 1)
        return self._last[batch].log_prob(row, action)

    def describe(self) -> list[JsonObject]:
        return [dict(self._checkpoint.description)]


class OnDemandPolicy(Policy):
    """A checkpoint that is loaded for the episodes that use it, and freed when none is running.

    Each such episode (a `Turn`) holds a reference to it, and this object only a weak one.
    """

    def __init__(self, load: Callable[[], CheckpointPolicy]) -> None:
        first = load()  # now, so that a bad one is refused before the first step
        self._load, self._loaded = load, weakref.ref(first)
        self._entries, self.deterministic = first.describe(), first.deterministic

    def _policy(self) -> CheckpointPolicy:
        """Returns the checkpoint's policy, and loads it again if no episode holds it any more."""
        if (policy := self._loaded()) is None:
            with muted():
                policy = self._load()
            if policy.describe() != self._entries:
                raise RlrecError(f"{self._entries[0]['name']} has changed since the run began")
            self._loaded = weakref.ref(policy)
        return policy

    def start(self, turn: Turn) -> None:
        turn.state = None  # so that the last episode's checkpoint is gone before this one comes
        policy = self._policy()
        policy.start(turn)
        turn.state["policy"] = policy

    def act(self, turns: Sequence[Turn]) -> Sequence[Choice]:
        return self._policy().act(turns)

    def final_value(self, turn: Turn) -> float | None:
        return self._policy().final_value(turn)

    def log_prob_of(self, row: int, action: Value) -> float | None:
        return self._policy().log_prob_of(row, action)

    def describe(self) -> list[JsonObject]:
        return list(map(dict, self._entries))


def network_of(policy: Policy) -> Network | None:
    """Returns the network of a policy that is a checkpoint, or None for any other policy."""
    if isinstance(policy, OnDemandPolicy):
        policy = policy._policy()
    return policy._network if isinstance(policy, CheckpointPolicy) else None


def values_of(
    checkpoint: Checkpoint, values_fit: bool
) -> Callable[[Batch, np.ndarray], np.ndarray]:
    """Returns a function from observations and their step numbers to a checkpoint's values.

    The values are scaled to the environment's rewards. If that scale is unknown it raises, unless
    `values_fit` says to take them as they are.
    """
    network, inputs, name = checkpoint.network, checkpoint.inputs, checkpoint.description["name"]
    if not network.has_values:
        raise RlrecError(
            f"{name} gives no state values. Use a checkpoint of PPO, A2C, TRPO, DQN or QR-DQN, "
            "or a model with an output named value or q_values."
        )
    if network.recurrent or inputs.stacked_frames > 1:
        raise RlrecError(
            f"The values of {name} depend on earlier observations, so one observation has none. "
            "Use a checkpoint that has no memory."
        )
    if checkpoint.unit.scale is None and not values_fit:
        raise RlrecError(
            f"The values of {name} are not in the units of the environment's rewards: "
            f"{checkpoint.unit.cause}. If they are in those of the stored ones, add --values-fit."
        )
    scale = checkpoint.unit.scale or 1.0
    size = network.max_rows or _VALUE_BATCH

    def values(observations: Batch, steps: np.ndarray) -> np.ndarray:
        result = np.empty(len(steps))
        for start in range(0, len(steps), size):
            rows = slice(start, start + size)
            batch = map_leaves(lambda leaf, rows=rows: np.asarray(leaf[rows]), observations)
            prepared = inputs.of_batch(batch, steps[rows])
            result[rows] = network.evaluate(prepared, [{} for _ in steps[rows]])[1]
        return (result * scale).astype(np.float32)

    return values
