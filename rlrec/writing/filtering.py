"""Filters applied to columns."""

import contextlib
import copy
from collections.abc import Callable, Hashable

import numpy as np

from rlrec.base.errors import Notify, RlrecError
from rlrec.base.generators import global_states, globals_restored
from rlrec.base.keys import escape, unescape
from rlrec.base.tree import flatten
from rlrec.filters.chain import EpisodeFilters, FilterChain, Stretches
from rlrec.values.batches import batch_of
from rlrec.values.columns import (
    ACTIONS,
    AGENTS,
    EXPERT_ACTIONS,
    EXTRAS,
    FINAL_OBSERVATIONS,
    INFOS,
    LOG_PROBS,
    OBSERVATIONS,
    RESET_INFOS,
    REWARDS,
    TERMINATEDS,
    TRUNCATEDS,
    Block,
    Column,
    paths_under,
    rewards_column,
    rows_of,
    spread,
    under_mask,
)
from rlrec.values.packing import unpack_batch
from rlrec.values.schema import join_blocks, presence
from rlrec.values.snapshot import same
from rlrec.values.spaces import leaves
from rlrec.values.types import Batch, Space
from rlrec.writing.encoder import Encoder


class BlockFilter:
    """Applies a chain of filters to blocks, which are dicts of columns by their paths.

    `state` is the filters' state in one episode. With several agents, each agent has its own chain,
    which starts afresh for each of its lives: the runs of steps from its arrival to its end.
    """

    def __init__(self, chain: FilterChain, notify: Notify) -> None:
        self.chain = chain
        self._encoder = Encoder((chain.observation_space, chain.action_space), notify)
        self._agents = {agent: BlockFilter(own, notify) for agent, own in chain.agents.items()}
        self._frames = BlockFilter(chain.rendered_frames, notify) if chain.rendered_frames else None
        if chain.user_file_hashes and not chain.agents and self._is_random(*chain.given_spaces):
            notify(
                "random filter",
                "A filter draws random numbers, so this run cannot be repeated. "
                "Add noise in a --wrapper that draws from self.np_random, or when training.",
            )

    def _is_random(self, *spaces: Space) -> bool:
        """Returns whether the filters give other results twice, or draw from a global generator."""
        with contextlib.suppress(Exception), globals_restored():  # a sample need not suit them
            batches = [batch_of(space, [copy.deepcopy(space).sample()]) for space in spaces]
            before = global_states()
            first, second = (
                (each.observations(batches[0]), each.actions(batches[1]), each.rewards(np.ones(1)))
                for each in (self.chain.start(), self.chain.start())
            )
            return global_states() != before or not same(first, second)
        return False

    def whole_episodes(
        self, steps: Block, episodes: Block, lengths: np.ndarray
    ) -> tuple[Block, Block]:
        """Filters the step columns and the episode columns of episodes with these lengths."""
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
        """Filters the step columns of an episode's next steps, with the episode's `state`."""
        changes = self.chain.changes
        block = self._without_dropped_infos(block, INFOS)
        if paths_under(block, EXPERT_ACTIONS):
            check_filters_for_labels(self.chain)
        if self._agents:
            return self._steps_of_agents(block, state)
        if "observations" in changes:
            block = self._mapped(block, OBSERVATIONS, state.observations)
        if "actions" in changes:
            given, stored = self.chain.given_spaces[1], self.chain.action_space
            block = self._mapped(block, ACTIONS, state.actions)
            block = with_labels_mapped(block, state.actions, given, stored)
        if "rewards" in changes:
            rewards = np.asarray(state.rewards(block[REWARDS].values), np.float64)
            block[REWARDS] = rewards_column(rewards, block[REWARDS].mask)
        shift_log_probs(block, self.chain)
        return block

    def ends(self, block: Block, state: EpisodeFilters) -> Block:
        """Filters episode columns, once the episodes' steps have passed through `state`."""
        block = self._without_dropped_infos(block, RESET_INFOS)
        if self._agents:
            block = self._with_frames(block, FINAL_OBSERVATIONS, state)
            for agent, own in state.agents.items():
                lives = [(slice(None), own.of_life)]
                block = self._mapped_for(agent, block, FINAL_OBSERVATIONS, lives)
        elif "observations" in self.chain.changes:
            block = self._mapped(block, FINAL_OBSERVATIONS, state.observations)
        return block

    def _steps_of_agents(self, block: Block, state: EpisodeFilters) -> Block:
        """Filters each agent's step columns, and sums their rewards into `rewards` again."""
        block = self._with_frames(block, OBSERVATIONS, state)
        rewards = []
        for agent, filters in state.agents.items():
            chain, name = self.chain.agents[agent], escape(agent)
            observed, acted = (self._presence_of(agent, block, r) for r in (OBSERVATIONS, ACTIONS))
            reward, terminated, truncated = (
                block[f"{AGENTS}/{name}/{key}"] for key in (REWARDS, TERMINATEDS, TRUNCATEDS)
            )
            lives = filters.lives(observed, presence(reward), terminated.values | truncated.values)
            block = self._mapped_for(agent, block, OBSERVATIONS, lives)
            block = self._mapped_for(agent, block, ACTIONS, filters.turns(acted))
            if "rewards" in chain.changes:
                reward = block[f"{AGENTS}/{name}/{REWARDS}"] = _agents_rewards(reward, lives)
            rewards.append(reward.values.tolist())
        if "rewards" in self.chain.changes:  # added up as a step adds them, to the same bits
            block[REWARDS] = Column(np.array(list(map(sum, zip(*rewards))), np.float64))
        shift_log_probs(block, self.chain)
        return block

    def _root_of(self, agent: Hashable, root: str) -> str:
        """Returns the path of an agent's observations, final observations or actions."""
        parents = () if root == ACTIONS else self.chain.agents_path
        return "/".join([root, *parents, escape(agent)])

    def _presence_of(self, agent: Hashable, block: Block, root: str) -> np.ndarray:
        """Flags the rows in which an agent has a value under `root`."""
        return presence(block[paths_under(block, self._root_of(agent, root))[0]])

    def _mapped_for(self, agent: Hashable, block: Block, root: str, stretches: Stretches) -> Block:
        """Filters one agent's columns under `root`, in the rows where the agent is present.

        `stretches` pairs each range of rows with the filters' state for it.
        """
        agent_filter, what = self._agents[agent], ACTIONS if root == ACTIONS else OBSERVATIONS
        if what not in agent_filter.chain.changes:
            return block
        agent_root, present = self._root_of(agent, root), self._presence_of(agent, block, root)
        paths = paths_under(block, agent_root)
        agent_columns = {
            root + p.removeprefix(agent_root): block[p]._replace(mask=None) for p in paths
        }
        rows = np.arange(len(present))
        # Where the agent is never present, an empty batch gives the columns their types.
        nonempty = [each for each in stretches if present[each[0]].any()] or stretches[:1]
        mapped = join_blocks(
            [
                agent_filter._mapped(
                    rows_of(agent_columns, rows[span][present[span]]), root, getattr(filters, what)
                )
                for span, filters in nonempty
            ]
        )
        return {path: column for path, column in block.items() if path not in paths} | {
            agent_root + path.removeprefix(root): each if present.all() else spread(each, present)
            for path, each in mapped.items()
        }

    def _with_frames(self, block: Block, root: str, state: EpisodeFilters) -> Block:
        """Filters the frames that are rendered beside the observations of several agents."""
        if not (self._frames and state.rendered_frames):
            return block
        paths = leaves(self._frames.chain.given_spaces[0], root)
        frames = self._frames._mapped(
            {p: block[p] for p in paths}, root, state.rendered_frames.observations
        )
        return {path: column for path, column in block.items() if path not in paths} | frames

    def _mapped(self, block: Block, root: str, function: Callable[[Batch], Batch]) -> Block:
        """Returns the block with `function` applied to the batch of values under `root`."""
        if root == ACTIONS:
            before, after = self.chain.given_spaces[1], self.chain.action_space
        else:
            before, after = self.chain.given_spaces[0], self.chain.observation_space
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


def check_filters_for_labels(chain: FilterChain) -> None:
    """Raises unless an expert's actions can be filtered just as those that were taken."""
    for link in chain.changing(ACTIONS):
        if link.filter.stateful or chain.agents:
            why = "is for several agents" if chain.agents else "has a memory"
            raise RlrecError(
                f"The filter {link.spec} {why}, so it cannot also change {EXPERT_ACTIONS}. Apply "
                "it in the export or transform that has --expert-labels."
            )


def with_labels_mapped(
    block: Block, function: Callable[[Batch], Batch], before: Space, after: Space
) -> Block:
    """Returns the block with a function of actions applied to the expert's, if it has those.

    `before` and `after` are the spaces of what the function takes and gives.
    """
    wanted = leaves(before, EXPERT_ACTIONS)
    if any(p not in block or block[p].values.shape[1:] != each.shape for p, each in wanted.items()):
        return block
    mask = block[next(iter(wanted))].mask
    bare = {path: Column(block[path].values) for path in wanted}
    mapped = flatten(function(unpack_batch(before, bare, EXPERT_ACTIONS)), EXPERT_ACTIONS)
    return {path: column for path, column in block.items() if path not in wanted} | {
        path: under_mask(Column(np.asarray(mapped[path])), mask)
        for path in leaves(after, EXPERT_ACTIONS)
    }


def shift_log_probs(block: Block, chain: FilterChain, sign: int = 1) -> None:
    """Turns a block's log-densities into those of the filtered actions, or with -1 back again."""
    joint_shift: float | np.ndarray = 0.0 if chain.agents else chain.log_prob_shift
    for agent, own in chain.agents.items():
        _shift(block, f"{EXTRAS}/{escape(agent)}/{LOG_PROBS}", sign * own.log_prob_shift)
        acted = presence(block[paths_under(block, f"{ACTIONS}/{escape(agent)}")[0]])
        joint_shift = joint_shift + own.log_prob_shift * acted
    _shift(block, LOG_PROBS, sign * joint_shift)


def _shift(block: Block, path: str, shift: float | np.ndarray) -> None:
    """Adds to the present rows of a column of log-probabilities, if the block has it."""
    if path in block and np.any(shift):
        values, mask, _ = block[path]
        block[path] = Column(values + np.asarray(shift, values.dtype) * presence(block[path]), mask)


def _agents_rewards(given: Column, lives: Stretches) -> Column:
    """Returns one agent's filtered rewards, which stay 0 in the steps where it is absent.

    `lives` pairs each range of rows with the filters' state for it.
    """
    values, present = given.values.astype(np.float64), presence(given)
    for span, filters in lives:
        if (own := present[span]).any():
            mapped = filters.rewards(values[span][own])
            if mapped.ndim > 1:
                raise RlrecError("A filter must give each agent one number as its reward.")
            values[span][own] = mapped
    return Column(values, given.mask)
