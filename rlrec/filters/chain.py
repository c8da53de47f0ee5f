"""Filters applied in order, to spaces and to batches of values.

A batch is nested like its space, with time as the first axis of each array. Leaves that are no
arrays of one shape, such as text, are one-dimensional arrays of objects. A batch that is passed in
is never changed, but the one that comes back may share its arrays.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from gymnasium.spaces import Space

from rlrec.base.errors import RlrecError, UsageError, describe_error
from rlrec.base.loading import name_of
from rlrec.filters.batch_filter import BatchFilter
from rlrec.filters.rows import batch_of, row_of
from rlrec.filters.specs import Parsed, is_users, parse_filter

MAX_FILTERS = 64


def runs_user_code(specs: Sequence[str]) -> bool:
    """Whether building a chain of `specs` would import code that they name."""
    return any(map(is_users, specs))


class FilterChain:
    def __init__(self, specs: Sequence[str], observation_space: Space, action_space: Space) -> None:
        if isinstance(specs, str):
            raise UsageError(f"Give the filters as a list, as in [{specs!r}].")
        if len(specs) > MAX_FILTERS:
            raise UsageError(f"There are {len(specs)} filters, and the limit is {MAX_FILTERS}.")
        self.given_spaces = observation_space, action_space
        """Before the filters."""
        self.links: list[Parsed] = []
        for spec in specs:
            with naming_the_filter(name_of(spec)):
                link = parse_filter(spec)
                observation_space, action_space = link.filter.bind(observation_space, action_space)
            self.links.append(link)
        filters = [link.filter for link in self.links]

        self.observation_space = observation_space
        self.action_space = action_space
        self.settings = [link.spec for link in self.links]
        """Specs that build this chain again."""
        self.hashes = [link.source_hash for link in self.links if link.source_hash]
        """Those of the files that hold the user's filters."""
        self.stateful = any(each.stateful for each in filters)
        """If not, rows of many episodes may share a batch."""
        self.changes: frozenset[str] = frozenset().union(*(each.changes for each in filters))
        """Which of "observations", "actions", "rewards" and "infos" the chain touches."""
        self.actions_restore_exactly = all(each.restores_exactly for each in filters)
        self.log_prob_shift = sum((each.log_prob_shift for each in filters), 0.0)
        """Added to the log-density of an action, this gives that of the stored action."""

    def changing(self, what: str) -> list[Parsed]:
        return [link for link in self.links if what in link.filter.changes]

    def keeps_info(self, keys: tuple[Any, ...]) -> bool:
        for link in self.changing("infos"):
            with naming_the_filter(link.spec):
                if not link.filter.keeps_info(keys):
                    return False
        return True

    def restore_action(self, stored_action: Any) -> Any:
        """One stored action as the environment takes it, without the state of an episode."""
        return self.start().restore_action(stored_action)

    def start(self) -> "EpisodeFilters":
        """The filters with the state of a new episode."""
        return EpisodeFilters(self)


class EpisodeFilters:
    """Maps an episode's rows in order. Where the batches are cut makes no difference."""

    def __init__(self, chain: FilterChain) -> None:
        self._chain = chain
        self._started: dict[str, list[tuple[str, BatchFilter]]] = {}

    def observations(self, batch: Any) -> Any:
        return self._map("observations", batch)

    def actions(self, batch: Any) -> Any:
        return self._map("actions", batch)

    def rewards(self, rewards: np.ndarray) -> np.ndarray:
        return self._map("rewards", np.asarray(rewards, np.float64))

    def restore_action(self, stored_action: Any) -> Any:
        """The episode's next stored action as the environment takes it."""
        if "actions" not in self._chain.changes:
            return stored_action
        batch = batch_of(self._chain.action_space, [stored_action])
        for spec, each in reversed(self._filters("actions")):
            with naming_the_filter(spec):
                batch = each.restore_actions(batch)
        return row_of(self._chain.given_spaces[1], batch, 0)

    def _filters(self, what: str) -> list[tuple[str, BatchFilter]]:
        # A state for each stream, or results would depend on how their batches interleave.
        if what not in self._started:
            self._started[what] = []
            for link in self._chain.changing(what):
                with naming_the_filter(link.spec):
                    self._started[what].append((link.spec, link.filter.start()))
        return self._started[what]

    def _map(self, what: str, batch: Any) -> Any:
        for spec, each in self._filters(what):
            with naming_the_filter(spec):
                batch = getattr(each, what)(batch)
        return batch


@contextlib.contextmanager
def naming_the_filter(spec: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        kind = UsageError if isinstance(error, UsageError) else RlrecError
        raise kind(f"Filter {spec:.200}: {describe_error(error)}") from error
