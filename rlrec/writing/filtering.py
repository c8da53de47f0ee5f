"""Filters applied to columns."""

import contextlib
import copy
from typing import Any

import numpy as np

from rlrec.base.generators import global_states, globals_restored
from rlrec.base.keys import unescape
from rlrec.filters.chain import EpisodeFilters, FilterChain
from rlrec.filters.rows import batch_of
from rlrec.values.columns import (
    ACTIONS,
    FINAL_OBSERVATIONS,
    INFOS,
    LOG_PROBS,
    OBSERVATIONS,
    RESET_INFOS,
    REWARDS,
    Block,
    Column,
    paths_under,
    rows_of,
    spread,
)
from rlrec.values.infos import Notify
from rlrec.values.packing import pack_batch, unpack_batch
from rlrec.values.schema import concatenate, conform, merge_schemas, schema_of
from rlrec.values.snapshot import same


class BlockFilter:
    def __init__(
        self, chain: FilterChain, observation_space: Any, action_space: Any, notify: Notify
    ) -> None:
        self.chain, self._notify = chain, notify
        self._spaces = {
            OBSERVATIONS: (observation_space, chain.observation_space),
            FINAL_OBSERVATIONS: (observation_space, chain.observation_space),
            ACTIONS: (action_space, chain.action_space),
        }

        if chain.hashes and self._is_random(observation_space, action_space):
            notify(
                "random filter",
                "A filter draws random numbers, so this run cannot be repeated. "
                "Add noise in a --wrapper that draws from self.np_random, or when training.",
            )

    def _is_random(self, *spaces: Any) -> bool:
        """Filters run in blocks and apart from any episode, so they have no seed to draw from."""
        with contextlib.suppress(Exception), globals_restored():  # a sample need not suit them
            batches = [batch_of(space, [copy.deepcopy(space).sample()]) for space in spaces]
            before = global_states()
            first, second = (
                (each.observations(batches[0]), each.actions(batches[1]), each.rewards(np.ones(1)))
                for each in (self.chain.start(), self.chain.start())
            )
            return global_states() != before or not same(first, second)
        return False

    def whole_episodes(self, steps: Block, episodes: Block, lengths: Any) -> tuple[Block, Block]:
        if not self.chain.stateful:
            state = self.chain.start()
            return self.steps(steps, state), self.ends(episodes, state)
        ends, step_parts, episode_parts = np.cumsum(lengths).tolist(), [], []
        for index, (start, stop) in enumerate(zip([0, *ends], ends)):
            state = self.chain.start()
            step_parts.append(self.steps(rows_of(steps, slice(start, stop)), state))
            episode_parts.append(self.ends(rows_of(episodes, slice(index, index + 1)), state))
        return _joined(step_parts), _joined(episode_parts)

    def steps(self, block: Block, state: EpisodeFilters) -> Block:
        changes = self.chain.changes
        block = self._without_dropped_infos(block, INFOS)
        if "observations" in changes:
            block = self._mapped(block, OBSERVATIONS, state.observations)
        if "actions" in changes:
            block = self._mapped(block, ACTIONS, state.actions)
        if "rewards" in changes:
            block[REWARDS] = Column(np.asarray(state.rewards(block[REWARDS].values), np.float64))
        if self.chain.log_prob_shift and LOG_PROBS in block:
            values, mask, _ = block[LOG_PROBS]
            shift = np.float32(self.chain.log_prob_shift) * (True if mask is None else mask)
            block[LOG_PROBS] = Column(values + shift, mask)
        return block

    def ends(self, block: Block, state: EpisodeFilters) -> Block:
        """Episode columns, once the episodes' steps have passed through `state`."""
        block = self._without_dropped_infos(block, RESET_INFOS)
        if "observations" in self.chain.changes:
            block = self._mapped(block, FINAL_OBSERVATIONS, state.observations)
        return block

    def _mapped(self, block: Block, root: str, function: Any) -> Block:
        before, after = self._spaces[root]
        paths = paths_under(block, root)
        mask = block[paths[0]].mask if paths else None
        bare = {path: block[path]._replace(mask=None) for path in paths}
        mapped = pack_batch(after, function(unpack_batch(before, bare, root)), root, self._notify)
        if mask is not None:  # an import can lack final observations
            mapped = {path: spread(column.rows(mask), mask) for path, column in mapped.items()}
        return {path: column for path, column in block.items() if path not in bare} | mapped

    def _without_dropped_infos(self, block: Block, root: str) -> Block:
        dropped = [
            path
            for path in (paths_under(block, root) if "infos" in self.chain.changes else ())
            if not self.chain.keeps_info(tuple(map(unescape, path[len(root) :].split("/")[1:])))
        ]
        return {path: column for path, column in block.items() if path not in dropped}


def _joined(blocks: list[Block]) -> Block:
    schema = merge_schemas(map(schema_of, blocks))
    counts = [len(next(iter(block.values())).values) for block in blocks]
    return concatenate([conform(block, count, schema) for block, count in zip(blocks, counts)])
