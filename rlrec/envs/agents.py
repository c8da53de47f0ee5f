"""A PettingZoo parallel environment as one Gymnasium environment, whose spaces are of agents."""

from typing import Any

import gymnasium

from rlrec.base.errors import RlrecError
from rlrec.values.agents import AgentResult, TeamReward
from rlrec.values.spaces import AgentDict


def as_one_environment(made: Any, name: str) -> Any:
    """Anything that is not PettingZoo's stays as it is."""
    bases = {
        base.__name__ for base in type(made).__mro__ if base.__module__.startswith("pettingzoo")
    }
    if "AECEnv" in bases:
        raise RlrecError(
            f"{name} is turn-based, and rlrec records agents that act at the same time. Give the "
            "module's parallel_env, if it has one."
        )
    if "ParallelEnv" in bases and not hasattr(made, "possible_agents"):
        raise RlrecError(f"{name} makes up its agents as it goes. List them in possible_agents.")
    return ParallelAgents(made) if "ParallelEnv" in bases else made


class ParallelAgents(gymnasium.Env):
    """An agent that is absent observes None. The episode ends when no agent is left."""

    def __init__(self, inner: Any) -> None:
        self.inner, self._names = inner, list(inner.possible_agents)
        self.observation_space = AgentDict([(a, inner.observation_space(a)) for a in self._names])
        self.action_space = AgentDict([(a, inner.action_space(a)) for a in self._names])
        self.render_mode = getattr(inner, "render_mode", None)
        self.metadata = getattr(inner, "metadata", self.metadata)

    @property
    def agents(self) -> list[Any]:
        """Those that act in the next step."""
        return self.inner.agents

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        observations, infos = self.inner.reset(seed=seed, options=options)
        return self._for_all(observations), _without_empty(infos)

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        actions = {agent: action[agent] for agent in self.agents}
        observations, rewards, terminations, truncations, infos = self.inner.step(actions)
        self._for_all(rewards)
        results = {
            agent: AgentResult(
                float(rewards.get(agent, 0)),
                bool(terminations.get(agent)),
                bool(truncations.get(agent)),
            )
            for agent in self._names
            if agent in rewards or agent in terminations
        }
        is_over = not self.agents
        terminated = is_over and all(each.terminated for each in results.values())
        truncated = is_over and (not terminated or any(each.truncated for each in results.values()))
        reward = TeamReward.of(results)
        return self._for_all(observations), reward, terminated, truncated, _without_empty(infos)

    def _for_all(self, values: dict[Any, Any]) -> dict[Any, Any]:
        """With None for each absent agent. A key that is no agent is refused."""
        if unknown := values.keys() - self._names:
            raise RlrecError(f"{min(map(str, unknown))!r} is not among the possible_agents")
        return {agent: values.get(agent) for agent in self._names}

    def render(self) -> Any:
        return self.inner.render()

    def close(self) -> None:
        self.inner.close()


def _without_empty(infos: dict[Any, Any]) -> dict[Any, Any]:
    return {agent: info for agent, info in infos.items() if not isinstance(info, dict) or info}
