"""Holding each action for several steps of the environment."""

from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.wrappers import TimeLimit

from rlrec.base.errors import RlrecError
from rlrec.base.tree import split_key
from rlrec.envs.agents import ParallelAgents
from rlrec.envs.costs import COST, CostSums
from rlrec.envs.wrapper import RebuildableWrapper
from rlrec.values.agents import AgentResult, TeamReward
from rlrec.values.snapshot import snapshot, snapshot_info
from rlrec.values.types import Env, Info, StepResult, Value


class ActionRepeat(RebuildableWrapper):
    """Takes each action several times, or until the episode ends, and sums the rewards.

    The info is the last step's, except that the cost and the keys in `reward_infos` are summed too.
    """

    def __init__(
        self, env: Env, times: int, reward_infos: Sequence[str] = (), cost_key: str = COST
    ) -> None:
        super().__init__(env, times=times, reward_infos=list(reward_infos), cost_key=cost_key)
        self._cost_path = split_key(cost_key)
        self.times = times
        self.reward_infos = tuple(reward_infos)

    def step(self, action: Value) -> StepResult:
        if isinstance(game := self.unwrapped, ParallelAgents):
            return self._step_agents(game, action)
        total: Any = 0.0
        info_totals = dict.fromkeys(self.reward_infos, 0.0)
        costs = CostSums([self._cost_path])
        for _ in range(self.times):
            # A copy each time, since some environments change the action in place.
            observation, reward, terminated, truncated, info = self.env.step(snapshot(action))
            # In float64, as rewards are stored: a sum of float32 ones would be rounded.
            is_plain = isinstance(reward, float | int)
            total = total + (reward if is_plain else np.asarray(reward, np.float64))
            costs.add(info)
            for key in info_totals:
                info_totals[key] += info[key]
            if terminated or truncated:
                break
        if info_totals:
            info = {**info, **info_totals}
        return observation, total, terminated, truncated, costs.put_in(info)

    def _step_agents(self, game: ParallelAgents, action: Value) -> StepResult:
        """Repeats a step of several agents. One that leaves keeps what its last step gave it.

        The repeat stops early if an agent joins, since it has no action yet. It also stops if an
        agent ends but stays in the game, since its next observation would replace its final one.
        """
        results: dict[Any, AgentResult] = {}
        last_observations: dict[Any, Value] = {}
        last_infos: Info = {}
        costs = CostSums([self._cost_path, *((agent, *self._cost_path) for agent in game.agents)])
        for _ in range(self.times):
            acting, ended = set(game.agents), set(game.ended)
            reward: Any
            observation, reward, terminated, truncated, info = self.env.step(snapshot(action))
            if returned := last_observations.keys() & set(game.agents):
                raise RlrecError(
                    f"{min(map(str, returned))} left and came back within one repeated step, which "
                    "has no place for both its last and its first observation. Lower "
                    "--action-repeat"
                )
            costs.add(info)
            for agent, latest in reward.results.items():
                earlier = results.get(agent, latest._replace(reward=0.0))
                flags = earlier if agent in last_observations else latest
                results[agent] = flags._replace(reward=earlier.reward + latest.reward)
            for agent in acting.difference(game.agents):
                last_observations[agent] = snapshot(observation[agent])
                if agent in info:
                    last_infos[agent] = snapshot_info(info[agent])
            if terminated or truncated or not acting.issuperset(game.agents) or game.ended - ended:
                break
        total = TeamReward.of({agent: results[agent] for agent in observation if agent in results})
        info = costs.put_in(info | last_infos)
        return observation | last_observations, total, terminated, truncated, info


class OuterTimeLimit(TimeLimit):
    """A `TimeLimit` that `gymnasium.make(env.spec)` rebuilds outside the frame-skipping wrappers.

    A plain TimeLimit would be rebuilt innermost, where it counts frames and not steps.
    """

    spec = gymnasium.Wrapper.spec
