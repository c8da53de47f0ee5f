"""Filters applied in order, to spaces and to batches of values.

A batch that is passed in is never changed, but the one that comes back may share its arrays.

With several agents, each has a chain of its own, and so have the frames that are rendered beside
them. Batches then go to those chains, since each agent is present in other rows.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, cast

import numpy as np
from gymnasium.spaces import Dict, Discrete

from rlrec.base.errors import RlrecError, UsageError, describe_error
from rlrec.base.loading import name_of
from rlrec.base.tree import KeyPath, map_part
from rlrec.filters.agents import (
    agents_filtered_by,
    frame_spaces,
    is_for_frames,
    path_of_agents,
    spaces_by_agent,
)
from rlrec.filters.batch_filter import BatchFilter
from rlrec.filters.specs import ParsedFilter, is_user_filter, parse_filter
from rlrec.values.agents import AgentResult, TeamReward
from rlrec.values.batches import batch_of, row_of
from rlrec.values.spaces import AgentDict, replace_space, with_members
from rlrec.values.types import Batch, Space, Value

MAX_FILTERS = 64


def runs_user_code(specs: Sequence[str]) -> bool:
    """Returns whether building a chain of `specs` would import code that they name."""
    return any(map(is_user_filter, specs))


class FilterChain:
    """Filters to apply in order, each fitted to the spaces that the one before it gives.

    A spec is a filter's text, such as "resize:64x64", and a link is a parsed filter.
    """

    def __init__(
        self,
        specs: Sequence[str],
        observation_space: Space,
        action_space: Space,
        agent: str | None = None,
    ) -> None:
        """Parses and binds the filters. `agent` is set for the chain of one of several agents."""
        if isinstance(specs, str):
            raise UsageError(f"Give the filters as a list, as in [{specs!r}].")
        if len(specs) > MAX_FILTERS:
            raise UsageError(f"There are {len(specs)} filters, and the limit is {MAX_FILTERS}.")
        self.given_spaces = observation_space, action_space
        """The observation space and the action space before the filters."""
        self.agent = agent
        self.observation_space, self.action_space = self.given_spaces
        self.links: list[ParsedFilter] = []
        self.agents: dict[Any, FilterChain] = {}
        """The chain of each of several agents, if there are any filters."""
        self.agents_path: KeyPath = ()
        """The key path in the observation of the dict that has a member for each agent."""
        self.rendered_frames: FilterChain | None = None
        """The chain of the frames that are rendered beside the observations of several agents."""
        if specs and isinstance(action_space, AgentDict) and agent is None:
            self._bind_to_agents(specs)
        else:
            self._bind(specs)
        filters = [link.filter for link in self.links]

        self.settings = [link.spec for link in self.links]
        """The specs from which this chain can be built again."""
        self.user_file_hashes = [link.source_hash for link in self.links if link.source_hash]
        """The hashes of the files that hold the user's own filters."""
        self.stateful = any(each.stateful for each in filters)
        """Whether a filter keeps state, so that rows of several episodes cannot share a batch."""
        self.changes: frozenset[str] = frozenset().union(*(each.changes for each in filters))
        """Which of "observations", "actions", "rewards" and "infos" the chain touches."""
        bound = [link.filter for each in self.agents.values() or [self] for link in each.links]
        self.actions_restore_exactly = all(each.restores_exactly for each in bound)
        self.log_prob_shift = sum((each.log_prob_shift for each in bound), 0.0)
        """The log-density of one agent's stored action, less that of the action as it was taken."""

    def _bind(self, specs: Sequence[str]) -> None:
        """Parses each filter, and passes the spaces through it."""
        for spec in specs:
            with naming_the_filter(name_of(spec), self.agent):
                link = parse_filter(spec)
                if link.agent is not None and self.agent is None:
                    raise UsageError("There is only one agent. Drop agent=.")
                spaces = link.filter.bind(self.observation_space, self.action_space)
            self.observation_space, self.action_space = spaces
            self.links.append(link)

    def _bind_to_agents(self, specs: Sequence[str]) -> None:
        """Builds a chain for each agent and for the frames. Filters of infos stay in this one."""
        input_spaces = self.given_spaces
        spaces, frames = spaces_by_agent(*input_spaces), frame_spaces(*input_spaces)
        specs_of_agent: dict[Any, list[str]] = {agent: [] for agent in spaces}
        for spec in specs:
            with naming_the_filter(name_of(spec)):
                link = parse_filter(spec)
                for agent in agents_filtered_by(link, *input_spaces):
                    specs_of_agent[agent].append(spec)
                if link.filter.changes == {"infos"}:
                    link.filter.bind(*input_spaces)
            self.links.append(link)
        self.agents = {
            agent: FilterChain(specs_of_agent[agent], *spaces[agent], str(agent))
            for agent in specs_of_agent
        }
        self.agents_path = path_of_agents(*input_spaces)
        if of_frames := [link.spec for link in self.links if is_for_frames(link, frames)]:
            self.rendered_frames = FilterChain(of_frames, Dict(list(frames.items())), Discrete(1))
            members = (
                cast(Dict, input_spaces[0]).spaces
                | cast(Dict, self.rendered_frames.observation_space).spaces
            )
            self.observation_space = with_members(input_spaces[0], members)
        chains = self.agents.items()
        observed = AgentDict([(agent, each.observation_space) for agent, each in chains])
        self.observation_space = replace_space(self.observation_space, self.agents_path, observed)
        self.action_space = AgentDict([(agent, each.action_space) for agent, each in chains])

    def changing(self, what: str) -> list[ParsedFilter]:
        """Returns the filters that change `what`, such as "rewards"."""
        return [link for link in self.links if what in link.filter.changes]

    def keeps_info(self, keys: KeyPath) -> bool:
        for link in self.changing("infos"):
            with naming_the_filter(link.spec):
                if not link.filter.keeps_info(keys):
                    return False
        return True

    def start(self) -> "EpisodeFilters":
        """Returns the filters with the state of a new episode."""
        return EpisodeFilters(self)


class EpisodeFilters:
    """A chain of filters with the state of one episode. It maps the episode's steps in order.

    The methods with plural names take batches of any size, and the others take one value.
    """

    def __init__(self, chain: FilterChain) -> None:
        self._chain = chain
        self._started: dict[str, list[tuple[str, BatchFilter]]] = {}
        self.agents = {agent: AgentFilters(own) for agent, own in chain.agents.items()}
        self.rendered_frames = chain.rendered_frames.start() if chain.rendered_frames else None

    def observation(self, observation: Value) -> Value:
        """Returns the episode's next observation as it is stored."""
        chain = self._chain
        if not self.agents:
            if "observations" not in chain.changes:
                return observation
            batch = self.observations(batch_of(chain.given_spaces[0], [observation]))
            return row_of(chain.observation_space, batch, 0)
        if chain.rendered_frames and self.rendered_frames:
            keys = cast(Dict, chain.rendered_frames.observation_space).keys()
            observation = observation | self.rendered_frames.observation(
                {k: observation[k] for k in keys}
            )
        return map_part(
            observation,
            chain.agents_path,
            lambda seen: {a: own.observation(seen[a]) for a, own in self.agents.items()},
        )

    def reward(self, reward: Any) -> Any:
        """Returns the episode's next reward, filtered. Call it before `observation` in a step."""
        if self.agents:
            results = {a: own.result(reward.results.get(a)) for a, own in self.agents.items()}
            return TeamReward.of({agent: each for agent, each in results.items() if each})
        return self.rewards(np.array([reward]))[0] if "rewards" in self._chain.changes else reward

    def observations(self, batch: Batch) -> Batch:
        return self._map("observations", batch)

    def actions(self, batch: Batch) -> Batch:
        return self._map("actions", batch)

    def rewards(self, rewards: np.ndarray) -> np.ndarray:
        return np.asarray(self._map("rewards", np.asarray(rewards, np.float64)))

    def restore_action(self, stored_action: Value) -> Value:
        """Returns the episode's next stored action as the environment takes it."""
        if "actions" not in self._chain.changes:
            return stored_action
        if self.agents:
            return {a: own.restore_action(stored_action.get(a)) for a, own in self.agents.items()}
        batch = self.restore_actions(batch_of(self._chain.action_space, [stored_action]))
        return row_of(self._chain.given_spaces[1], batch, 0)

    def restore_actions(self, batch: Batch) -> Batch:
        """Returns the next stored actions of one agent's episode as the environment takes them."""
        for spec, each in reversed(self._filters("actions")):
            with naming_the_filter(spec, self._chain.agent):
                batch = each.restore_actions(batch)
        return batch

    def _filters(self, what: str) -> list[tuple[str, BatchFilter]]:
        """Returns this episode's spec and instance of each filter that changes `what`."""
        # Observations, actions and rewards each get their own state, or the results would depend on
        # the order in which their batches come.
        if what not in self._started:
            self._started[what] = []
            for link in self._chain.changing(what):
                with naming_the_filter(link.spec):
                    self._started[what].append((link.spec, link.filter.start()))
        return self._started[what]

    def _map(self, what: str, batch: Batch) -> Batch:
        for spec, each in self._filters(what):
            with naming_the_filter(spec, self._chain.agent):
                batch = getattr(each, what)(batch)
        return batch


Stretches = list[tuple[slice, EpisodeFilters]]
"""Slices of consecutive rows, each with the filters that its rows pass through."""


class AgentFilters:
    """The filters of one of several agents in one episode, which start afresh when it rejoins.

    A life is an unbroken run of steps in which the agent is present. A stretch is a slice of rows,
    paired with the filters' state for those rows.
    """

    def __init__(self, chain: FilterChain) -> None:
        self._chain = chain
        self.of_life = chain.start()
        """The filters that the agent's next observation and reward pass through."""
        self._of_actions = chain.start()
        self._has_ended = self._was_observed = False

    def lives(self, observed: np.ndarray, has_result: np.ndarray, ended: np.ndarray) -> Stretches:
        """Splits the next steps where the filters of observations and rewards start afresh.

        That is after a step from which the agent was absent, and after one in which it came back
        from its end. Each argument has a flag for each step.
        """
        came_back = np.append(self._has_ended, ended[:-1]) & ~ended
        self._has_ended = bool(ended[-1])
        stretches, self.of_life = self._split(~(observed & has_result) | came_back, self.of_life)
        return stretches

    def turns(self, acted: np.ndarray) -> Stretches:
        """Splits the next steps where the filters of actions start afresh, which is after a gap."""
        stretches, self._of_actions = self._split(~acted, self._of_actions)
        return stretches

    def _split(
        self, is_last: np.ndarray, first: EpisodeFilters
    ) -> tuple[Stretches, EpisodeFilters]:
        """Returns the stretches that end where `is_last` is true, and the filters after them."""
        stops = (np.flatnonzero(is_last) + 1).tolist() if self._chain.stateful else []
        filters = [first, *(self._chain.start() for _ in stops)]
        return list(zip(map(slice, [0, *stops], [*stops, len(is_last)]), filters)), filters[-1]

    def observation(self, observation: Value) -> Value:
        """Returns the agent's next observation, filtered. None stands for its absence."""
        self._was_observed = observation is not None
        return self.of_life.observation(observation) if self._was_observed else None

    def result(self, result: AgentResult | None) -> AgentResult | None:
        """Returns the agent's next reward and end flags, filtered, or None if it has none."""
        if result:
            result = result._replace(reward=float(self.of_life.reward(result.reward)))
        ended = bool(result and (result.terminated or result.truncated))
        self.lives(np.array([self._was_observed]), np.array([bool(result)]), np.array([ended]))
        return result

    def restore_action(self, stored_action: Value) -> Value:
        """Returns the agent's next stored action as the environment takes it, or None."""
        filters = self.turns(np.array([stored_action is not None]))[0][1]
        return None if stored_action is None else filters.restore_action(stored_action)


@contextlib.contextmanager
def naming_the_filter(spec: str, agent: str | None = None) -> Iterator[None]:
    """Raises any error inside it again with the filter's spec, and the agent, in front."""
    try:
        yield
    except Exception as error:
        kind = UsageError if isinstance(error, UsageError) else RlrecError
        problem = describe_error(error)
        if agent is None:
            raise kind(f"Filter {spec:.200}: {problem}") from error
        if kind is UsageError and not is_user_filter(spec):
            problem += " Its setting agent=NAME limits a filter to the agents that it suits."
        raise kind(f"Filter {spec:.200}, for {agent}: {problem}") from error
