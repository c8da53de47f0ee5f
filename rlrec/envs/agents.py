"""A PettingZoo parallel environment as one Gymnasium environment, whose spaces are of agents."""

from collections.abc import Iterable
from typing import Any, cast

from rlrec.base.errors import RlrecError, describe_error, warn
from rlrec.base.loading import inherits_from
from rlrec.values.agents import STATE_INFO, AgentResult, TeamReward
from rlrec.values.spaces import AgentDict
from rlrec.values.types import Env, Info, ResetOptions, ResetResult, StepResult, Value

SHARED_OBSERVATIONS = "observations"
"""The key of the info that holds the observations that are no agent's, such as `common`."""


def as_one_environment(made: Any, name: str) -> Any:
    """Wraps a PettingZoo parallel environment as a Gymnasium one. Anything else stays as is."""
    if inherits_from(made, "pettingzoo", "AECEnv"):
        raise RlrecError(
            f"{name} is turn-based, and rlrec records agents that act at the same time. Give the "
            "module's parallel_env, if it has one."
        )
    if not inherits_from(made, "pettingzoo", "ParallelEnv"):
        return made
    if not hasattr(made, "possible_agents"):
        raise RlrecError(f"{name} makes up its agents as it goes. List them in possible_agents.")
    return ParallelAgents(made)


class ParallelAgents(Env):
    """A PettingZoo parallel game as one environment, whose episode ends with its last agent.

    An agent that is absent observes None. An observation under a key that is not an agent has no
    space, and so goes into the info, as does the game's `state()`.
    """

    def __init__(self, inner: Any) -> None:
        self.inner, self._names = inner, list(inner.possible_agents)
        self._known = set(self._names)
        self.observation_space = AgentDict([(a, inner.observation_space(a)) for a in self._names])
        self.action_space = AgentDict([(a, inner.action_space(a)) for a in self._names])
        self.render_mode = getattr(inner, "render_mode", None)
        self.metadata = getattr(inner, "metadata", self.metadata)
        self.ended: set[Any] = set()
        """The agents whose latest result was an end, but which the game still lists in `agents`."""
        self._has_state = callable(getattr(inner, "state", None))
        self._has_warned = False

    @property
    def agents(self) -> list[Any]:
        """The agents that act in the next step."""
        return cast(list[Any], self.inner.agents)

    def reset(self, *, seed: int | None = None, options: ResetOptions | None = None) -> ResetResult:
        observations, infos = self.inner.reset(seed=seed, options=options)
        self.ended.clear()
        return self._observation_and_info(observations, infos)

    def step(self, action: Value) -> StepResult:
        """Steps the game. The reward is the agents' sum, and carries each one's own result."""
        actions = {agent: action[agent] for agent in self.agents}
        observations, rewards, terminations, truncations, infos = self.inner.step(actions)
        self._check_agents(rewards)
        results = {
            agent: AgentResult(
                float(rewards.get(agent, 0)),
                bool(terminations.get(agent)),
                bool(truncations.get(agent)),
            )
            for agent in self._names
            if agent in rewards or agent in terminations or agent in truncations
        }
        self.ended -= results.keys()
        self.ended |= {a for a, each in results.items() if each.terminated or each.truncated}
        self.ended.intersection_update(self.agents)
        is_over = self.ended.issuperset(self.agents)
        terminated = is_over and all(each.terminated for each in results.values())
        truncated = is_over and (not terminated or any(each.truncated for each in results.values()))
        observation, info = self._observation_and_info(observations, infos)
        return observation, TeamReward.of(results), terminated, truncated, info

    def _observation_and_info(self, observations: dict[Any, Value], infos: Info) -> ResetResult:
        """Returns an observation for every agent, and the info with the game's shared data."""
        info = _without_empty(infos)
        if not observations.keys() <= self._known:
            self._check_agents(self.agents)
            if SHARED_OBSERVATIONS in info:
                raise RlrecError(
                    f"The info has a key {SHARED_OBSERVATIONS!r}, which rlrec needs for the "
                    "observations that are no agent's. Rename it."
                )
            info[SHARED_OBSERVATIONS] = {
                key: value for key, value in observations.items() if key not in self._known
            }
        if self._has_state and STATE_INFO not in info and (state := self._state()) is not None:
            info[STATE_INFO] = state
        return {agent: observations.get(agent) for agent in self._names}, info

    def _state(self) -> object:
        """Returns the game's `state()`, or None if it has none now."""
        try:
            return self.inner.state()
        except NotImplementedError:
            self._has_state = False
        except Exception as error:  # some games have no state once their agents have left
            if not self._has_warned:
                self._has_warned = True
                warn(
                    f"infos/{STATE_INFO} is masked where the environment's state() raises "
                    f"{describe_error(error)}"
                )
        return None

    def _check_agents(self, agents: Iterable[Any]) -> None:
        if unknown := set(agents) - self._known:
            raise RlrecError(f"{min(map(str, unknown))!r} is not among the possible_agents")

    def render(self) -> Any:
        return self.inner.render()

    def close(self) -> None:
        self.inner.close()


def _without_empty(infos: Info) -> Info:
    return {agent: info for agent, info in infos.items() if not isinstance(info, dict) or info}
