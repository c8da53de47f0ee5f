"""Filters applied to columns."""

import contextlib
import copy
from typing import Any

import numpy as np

from rlrec.base.errors import Notify
from rlrec.base.generators import global_states, globals_restored
from rlrec.base.keys import unescape
from rlrec.base.tree import flatten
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
    rewards_column,
    rows_of,
    spread,
)
from rlrec.values.packing import unpack_batch
from rlrec.values.schema import join_blocks
from rlrec.values.snapshot import same
from rlrec.values.spaces import leaves
from rlrec.writing.encoder import Encoder


class BlockFilter:
    """Runs a filter chain over blocks of columns."""

    def __init__(self, chain: FilterChain, notify: Notify) -> None:
        self.chain = chain
        self._encoder = Encoder((chain.observation_space, chain.action_space), notify)
        if chain.hashes and self._is_random(*chain.given_spaces):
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
        return join_blocks(step_parts), join_blocks(episode_parts)

    def steps(self, block: Block, state: EpisodeFilters) -> Block:
        changes = self.chain.changes
        block = self._without_dropped_infos(block, INFOS)
        if "observations" in changes:
            block = self._mapped(block, OBSERVATIONS, state.observations)
        if "actions" in changes:
            block = self._mapped(block, ACTIONS, state.actions)
        if "rewards" in changes:
            rewards = np.asarray(state.rewards(block[REWARDS].values), np.float64)
            block[REWARDS] = rewards_column(rewards, block[REWARDS].mask)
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
        which = int(root == ACTIONS)
        before = self.chain.given_spaces[which]
        after = (self.chain.observation_space, self.chain.action_space)[which]
        paths = paths_under(block, root)
        mask = block[paths[0]].mask if paths else None
        bare = {path: block[path]._replace(mask=None) for path in paths}
        arrays = flatten(function(unpack_batch(before, bare, root)), root)
        mapped = self._encoder.space_columns(root, {p: arrays[p] for p in leaves(after, root)})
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
