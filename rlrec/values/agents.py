"""Each agent's reward and end flags, on their way from a step to the columns under `agents`."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from rlrec.values.columns import AGENTS, REWARDS, TERMINATEDS, TRUNCATEDS, Block, Column, spread
from rlrec.values.numbers import BadValue
from rlrec.values.spaces import AgentDict, members

STATE_INFO = "state"
"""The key in an info that holds the result of a multi-agent game's `state()`."""


class AgentResult(NamedTuple):
    reward: float
    terminated: bool
    truncated: bool


class TeamReward(float):
    """The sum of the agents' rewards, which also carries each agent's own reward and end flags."""

    results: dict[Any, AgentResult]

    @classmethod
    def of(cls, results: dict[Any, AgentResult]) -> Self:
        total = cls(sum(each.reward for each in results.values()))
        total.results = results
        return total


def agent_columns(space: AgentDict, rewards: Sequence[TeamReward], cut: np.ndarray) -> Block:
    """Returns each agent's columns of rewards and end flags, masked where the agent is absent.

    `cut` flags the steps that truncate the whole episode, and with it each agent that has not just
    terminated.
    """
    for row, each in enumerate(rewards):
        if not isinstance(each, TeamReward):
            problem = "of the agents was lost to a --wrapper that changes it"
            raise BadValue(row, REWARDS, problem)
    block = {}
    for agent, (name, _) in (members(space) or {}).items():
        present = np.array([agent in each.results for each in rewards])
        results = [each.results[agent] for each in rewards if agent in each.results]
        agent_rewards, terminated, truncated = np.array(results, np.float64).reshape(-1, 3).T
        arrays = {
            REWARDS: agent_rewards,
            TERMINATEDS: terminated > 0,
            TRUNCATEDS: (truncated > 0) | (cut[present] & (terminated == 0)),
        }
        for key, values in arrays.items():
            column = Column(values) if present.all() else spread(Column(values), present)
            block[f"{AGENTS}/{name}/{key}"] = column
    return block
