"""`load_policy`: any policy of `collect`, for the user's own code to call."""

import contextlib
import copy
import operator
from collections.abc import Mapping, Sequence
from typing import Any, cast

import gymnasium
import numpy as np
from gymnasium.vector import VectorEnv

from rlrec.base.checks import as_tuple, whole_number
from rlrec.base.devices import CPU
from rlrec.base.errors import UsageError
from rlrec.base.tree import map_leaves
from rlrec.base.types import PathLike, Spec
from rlrec.envs.batched.batches import lanes_and_spaces
from rlrec.envs.batched.making import make_vector_env, own_setting
from rlrec.envs.make import make_env
from rlrec.options.recipe import Behaviour, EnvSettings, batched_prefix
from rlrec.policies.make import make_policy
from rlrec.policies.policy import Choice, Policy, Task, Turn, task_of_env
from rlrec.policies.script import Decision
from rlrec.values.batches import stack_rows, unstack_rows
from rlrec.values.columns import OUTPUT_ROOTS
from rlrec.values.numbers import BadValue
from rlrec.values.packing import pack_rows
from rlrec.values.types import Batch, Env, Info, Value

_ONE_QUEUE = "This policy has one queue of actions for a whole batch."


class _CallersTurn(Turn):
    """A running episode whose steps the caller of `load_policy` takes."""

    __slots__ = ("env",)

    def __init__(self, env: Env | None) -> None:
        self.env, self.step = env, -1

    def environment(self) -> Env | None:
        return self.env


class LoadedPolicy:
    """A policy from `load_policy`. Call it at each step, and `reset` it between episodes."""

    def __init__(self, policy: Policy, task: Task, env: Env | None, seed: int) -> None:
        self._policy, self._task, self._env = policy, task, env
        self._turn, self._episodes = _CallersTurn(env), 0
        self._turn.rng = np.random.default_rng(seed)
        self._turns: dict[np.random.Generator, _CallersTurn] = {}

    def __deepcopy__(self, memo: dict[int, object]) -> "LoadedPolicy":
        """Returns a policy for another episode at the same time, which shares the network."""
        if self._policy.starts_together:
            raise UsageError(f"{_ONE_QUEUE} Call load_policy for each episode that runs at once.")
        other, turn = copy.copy(self), _CallersTurn(self._env)
        other._turn, turn.rng = turn, copy.deepcopy(self._turn.rng)
        return other

    def reset(self, rng: np.random.Generator | None = None) -> None:
        """Begins a new episode.

        Args:
            rng: The generator that the episode draws from. By default the last one goes on.
        """
        self._turn.step, self._turn.rng = -1, rng or self._turn.rng

    def __call__(
        self,
        observation: Value,
        info: Info | None = None,
        pixels: Value = None,
        task: str | None = None,
    ) -> Value:
        """Returns the action for the episode's next step.

        Args:
            observation: One observation, as the environment returns it.
            info: The info that came with it. A policy may read `action_mask` from it.
            pixels: The frames that came with it, for a policy that looks at them.
            task: The episode's instruction, for a policy that reads it.
        """
        return self.decide(observation, info, pixels, task).action

    def decide(
        self,
        observation: Value,
        info: Info | None = None,
        pixels: Value = None,
        task: str | None = None,
    ) -> Decision:
        """Returns the next action, with its log-probability and value where they are known.

        Args:
            observation: One observation, as the environment returns it.
            info: The info that came with it. A policy may read `action_mask` from it.
            pixels: The frames that came with it, for a policy that looks at them.
            task: The episode's instruction, for a policy that reads it.
        """
        rows = self._checked_rows(observation, is_batch=False)
        self._turn.pixels, self._turn.task = pixels, task
        ((action, outputs),) = self._act([self._turn], rows, [info])
        return Decision(action, *map(outputs.get, OUTPUT_ROOTS))

    def decide_batch(
        self,
        observations: Batch,
        rngs: Sequence[np.random.Generator],
        is_first: Sequence[bool],
        infos: Sequence[Info] | None = None,
        pixels: Batch = None,
        tasks: Sequence[str | None] | None = None,
    ) -> Decision:
        """Returns a `Decision` of batches for several episodes, as a batched script does.

        Args:
            observations: An observation of each episode, stacked on a first axis.
            rngs: Each episode's own generator, by which the policy tells the episodes apart.
            is_first: For each row, whether its episode has just begun.
            infos: The info that came with each observation.
            pixels: The frames that came with them, stacked in the same way.
            tasks: Each episode's instruction.
        """
        rows = self._checked_rows(observations, is_batch=True)
        infos = [{}] * len(rows) if infos is None else infos
        tasks = [None] * len(rows) if tasks is None else tasks
        lists = {"rngs": rngs, "is_first": is_first, "infos": infos, "tasks": tasks}
        for name, each in lists.items():
            if len(each) != len(rows):
                raise UsageError(
                    f"decide_batch got {len(rows)} observations, but {len(each)} in `{name}`. "
                    "Give one for each."
                )
        if self._policy.starts_together and any(is_first) != all(is_first):
            raise UsageError(f"{_ONE_QUEUE} Begin all episodes of a batch in the same step.")
        for row, (rng, begins) in enumerate(zip(rngs, is_first)):
            if rng not in self._turns:
                self._turns[rng] = _CallersTurn(None)
            turn = self._turns[rng]
            turn.rng, turn.step = rng, -1 if begins else turn.step
            turn.pixels = None if pixels is None else map_leaves(operator.itemgetter(row), pixels)
            turn.task = tasks[row]
        turns = [self._turns[rng] for rng in rngs]
        actions, outputs = zip(*self._act(turns, rows, infos))
        shared = (
            map_leaves(lambda *leaves: np.array(leaves), *(each[key] for each in outputs))
            if all(key in each for each in outputs)
            else None
            for key in OUTPUT_ROOTS
        )
        return Decision(stack_rows(self._task.action_space, actions), *shared)

    def _checked_rows(self, given: Batch, is_batch: bool) -> list[Value]:
        """Returns one observation or a batch as a list, and raises unless it fits the space."""
        space = self._task.observation_space
        try:
            rows = unstack_rows(space, given, "observation") if is_batch else [given]
            pack_rows(space, rows, "observation", lambda *_: None)
        except BadValue as bad:
            raise UsageError(
                f"The policy was loaded for {self._task.name}, but its {bad}. Give it what the "
                "environment in load_policy returns, and a batch only through decide_batch."
            ) from None
        return rows

    def _act(
        self,
        turns: Sequence[Turn],
        observations: list[Value],
        infos: Sequence[Info | None],
    ) -> Sequence[Choice]:
        """Gives each episode its observation, starts any new episode, and has the policy act."""
        for turn, observation, info in zip(turns, observations, infos):
            turn.observation, turn.info = observation, info or {}
            if self._policy.sees_frames and turn.pixels is None:
                raise UsageError("The policy looks at frames. Pass them to it as `pixels`.")
            turn.step += 1
            if not turn.step:
                turn.number, turn.source, self._episodes = self._episodes, 0, self._episodes + 1
                self._policy.start(turn)
        return self._policy.act(turns)


def load_policy(
    spec: Spec,
    env: str | Env | VectorEnv[Any, Any, Any],
    *,
    weights: Sequence[float] | None = None,
    stochastic: bool = False,
    squashed: bool | None = None,
    epsilon: float = 0.0,
    action_noise: float = 0.0,
    action_chunk: int | None = None,
    policy_keys: Mapping[str, str] | None = None,
    vecnormalize: PathLike | Sequence[PathLike] | None = None,
    trust_checkpoint: bool = False,
    device: str | None = None,
    seed: int = 0,
) -> LoadedPolicy:
    """Loads any policy that `--policy` takes, for your own code to call.

    Args:
        spec: `random`, `heuristic`, a checkpoint, a script such as `file.py:name`, or a function or
            class. A list of these is a mixture, whose policies take turns by episode.
        env: The environment to act in, or its id. A policy that reads its environment, as
            Meta-World's experts do, needs the environment itself.
        weights: The share of the episodes for each policy of a mixture.
        stochastic: Sample from a checkpoint's own distribution, instead of taking its best action.
        squashed: Whether a script or an exported model acts from -1 to 1, and so is scaled to the
            bounds of the actions.
        epsilon: The probability of taking a random action instead.
        action_noise: The standard deviation of Gaussian noise on the actions, as a share of half
            their range.
        action_chunk: For a policy that gives at least this many actions at once, after how many
            steps to ask it again.
        policy_keys: For a LeRobot policy, the part of the observation that goes into each of its
            inputs, where that is not what an export calls by the input's name.
        vecnormalize: The file of a checkpoint's observation statistics, `auto` to look for it, or
            `none`. A list has one for each checkpoint.
        trust_checkpoint: Allow a checkpoint to run code when it loads.
        device: Where a checkpoint or a script runs: `cpu` (the default), `cuda` or `auto`.
        seed: The seed of the policy's random numbers, until `reset` is given a generator.

    Returns:
        A policy to call with each observation, and to `reset` between episodes.
    """
    behaviour = Behaviour(
        spec, cast(tuple[float, ...] | None, weights), stochastic, squashed, epsilon, action_noise,
        action_chunk, dict(policy_keys or {}), as_tuple(vecnormalize), trust_checkpoint, device,
    )  # fmt: skip
    if prefix := batched_prefix(env):
        with contextlib.closing(make_vector_env(EnvSettings(env), 1, 0, device or CPU)) as lanes:
            limit = own_setting(lanes, "max_episode_steps") or getattr(lanes, "time_limit", None)
            task = Task(str(env).removeprefix(prefix), *lanes_and_spaces(lanes)[1:], limit)
    elif isinstance(env, str):
        with contextlib.closing(make_env(EnvSettings(env))) as made:
            task = task_of_env(made, env)
    elif isinstance(env, gymnasium.Env):
        task = task_of_env(env, type(env.unwrapped).__name__)
    elif isinstance(env, gymnasium.vector.VectorEnv):
        name = getattr(env.spec, "id", type(env).__name__)
        task = Task(name, *lanes_and_spaces(env)[1:], getattr(env.spec, "max_episode_steps", None))
    else:
        raise UsageError(
            f"load_policy takes a Gymnasium environment or its id, not a {type(env).__name__}."
        )
    own = env if isinstance(env, gymnasium.Env) else None
    return LoadedPolicy(make_policy(behaviour, task), task, own, whole_number(seed, "seed", 0))
