"""A policy for each of several agents, as one policy over their Dict spaces."""

import fnmatch
import hashlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np

from rlrec.base.errors import UsageError, suggest
from rlrec.base.types import JsonObject, Spec
from rlrec.base.wording import listed
from rlrec.policies.policy import Choice, Policy, Task, Turn
from rlrec.values.spaces import AgentDict
from rlrec.values.types import Env


class _AgentTurn(Turn):
    """What one agent sees of an episode. Its steps count from when it joined."""

    __slots__ = ("_whole",)

    def __init__(self, whole: Turn) -> None:
        self._whole, self.source = whole, 0

    def environment(self) -> Env | None:
        return self._whole.environment()

    def seat(self) -> Hashable:
        return self._whole.seat()


class AgentsPolicy(Policy):
    """Combines a policy for each agent into one policy over the agents' Dict spaces.

    A turn is a running episode as a policy sees it. Each agent's policy gets a turn of its own.
    """

    def __init__(
        self,
        task: Task,
        for_all: Spec,
        by_pattern: Mapping[str, Spec],
        make: Callable[[Spec, Task], Policy],
    ) -> None:
        """Makes each agent's policy from the first pattern in `own` that fits, or `for_all`."""
        observations = cast(AgentDict, task.observation_space)
        actions = cast(AgentDict, task.action_space)
        names = list(map(str, actions))
        for pattern in by_pattern:
            if not fnmatch.filter(names, pattern):
                raise UsageError(
                    f"{task.name} has no agent {pattern!r}.{suggest(pattern, names)} "
                    f"Its agents are {listed(names)}."
                )
        self._policies = {}
        for agent, name in zip(actions, names):
            spec = next(
                (by_pattern[each] for each in by_pattern if fnmatch.fnmatchcase(name, each)),
                for_all,
            )
            part = replace(task, observation_space=observations[agent], action_space=actions[agent])
            self._policies[agent] = make(spec, part)
        if any(each.describe()[0]["kind"] == "lerobot" for each in self._policies.values()):
            raise UsageError(
                "A LeRobot policy has one queue of actions, and cannot play one of several agents. "
                "Call it from a script, with rlrec.load_policy."
            )
        self.inherit_needs(*self._policies.values())
        self.deterministic = all(each.deterministic for each in self._policies.values())
        # Policies keep state by turn, so each place in a batch keeps its agents' turns.
        self._turns: dict[Turn, dict[str, _AgentTurn]] = {}

    def start(self, turn: Turn) -> None:
        turns = self._turns.setdefault(turn, {agent: _AgentTurn(turn) for agent in self._policies})
        for agent_turn, seed in zip(turns.values(), turn.rng.integers(2**63, size=len(turns))):
            agent_turn.number, agent_turn.step, agent_turn.rng = (
                turn.number,
                -1,
                np.random.default_rng(seed),
            )

    def act(self, turns: Sequence[Turn]) -> Sequence[Choice]:
        return list(map(self._act, turns))

    def _act(self, turn: Turn) -> Choice:
        """Returns the present agents' actions in one turn, with their outputs as extras."""
        actions, extras = dict.fromkeys(self._policies), {}
        env: Any = turn.own_environment("A policy of several agents").unwrapped
        for agent in env.agents:
            agent_turn, policy = self._turns[turn][agent], self._policies[agent]
            agent_turn.observation, agent_turn.info = (
                turn.observation[agent],
                turn.info.get(agent, {}),
            )
            if (
                isinstance(agent_turn.observation, Mapping)
                and "action_mask" in agent_turn.observation
            ):
                agent_turn.info = {
                    "action_mask": agent_turn.observation["action_mask"],
                    **agent_turn.info,
                }
            agent_turn.task = turn.task
            agent_turn.pixels = turn.pixels if self.sees_frames else None
            agent_turn.step += 1
            if not agent_turn.step:
                policy.start(agent_turn)
            ((actions[agent], outputs),) = policy.act([agent_turn])
            if outputs:
                extras[agent] = {**outputs.get("extras", {}), **outputs}
                extras[agent].pop("extras", None)
        log_probs: list[Any] = [extras.get(agent, {}).get("log_probs") for agent in env.agents]
        joint = {} if None in log_probs else {"log_probs": sum(log_probs)}
        return actions, joint | ({"extras": extras} if extras else {})

    def describe(self) -> list[JsonObject]:
        """Returns one manifest entry: the agents' shared policy, or else a summary of all."""
        entries = {str(agent): each.describe()[0] for agent, each in self._policies.items()}
        first, *others = entries.values()
        if all(each == first for each in others):
            return [first]
        packages = {package for each in entries.values() for package in each.pop("packages", ())}
        name = ", ".join(f"{agent}={each['name']}" for agent, each in entries.items())
        contents = " ".join(each.get("hash") or each["name"] for each in entries.values())
        digest = "sha256:" + hashlib.sha256(contents.encode()).hexdigest()
        whole: JsonObject = {"name": name, "kind": "agents", "hash": digest, "agents": entries}
        for each in entries.values():
            whole |= {key: each[key] for key in ("device", "gpu") if key in each}
        return [whole | {"packages": sorted(packages)}]
