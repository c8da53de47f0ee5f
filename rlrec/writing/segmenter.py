"""From columns to segments, which the sink takes from any thread or process."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from rlrec.base.errors import Notify
from rlrec.datasets.journal.segment import Segment, SegmentBuilder
from rlrec.filters.chain import EpisodeFilters, FilterChain
from rlrec.values.columns import LENGTHS, RETURNS, REWARDS, Block, Column
from rlrec.values.returns import episode_sums
from rlrec.writing.filtering import BlockFilter

Labeller = Callable[[Sequence[int], Block], Block]
"""A function of some episodes' numbers and columns that returns more columns for them."""


@dataclass
class _LongEpisode:
    """The state of an episode whose steps arrive in several pieces."""

    builder: SegmentBuilder
    filters: EpisodeFilters
    total_reward: float | np.ndarray = 0.0


class Segmenter:
    """Filters columns of steps, adds each episode's return, and passes whole episodes to `emit`.

    They leave as a segment, which is a group of whole episodes encoded for storage. An episode that
    is too long to hold arrives in pieces, and is emitted once it has ended.
    """

    def __init__(
        self,
        chain: FilterChain,
        notify: Notify,
        scratch: str,
        emit: Callable[[Segment], None],
        label: Labeller = lambda numbers, episodes: {},
    ) -> None:
        self._label = label
        self._filters, self.scratch, self._emit = BlockFilter(chain, notify), scratch, emit
        self._long: dict[int, _LongEpisode] = {}

    def add(self, numbers: Sequence[int], steps: Block, episodes: Block) -> None:
        """Takes whole episodes, or a piece of one that is too long to hold.

        Of those pieces only the last has episode columns, and it may lack steps.
        """
        if episodes and numbers[0] not in self._long:
            self._add_whole(numbers, steps, episodes)
            return
        (number,) = numbers
        if steps:
            self._add_steps(number, steps)
        if episodes:
            episode = self._long.pop(number)
            row = self._filters.ends(episodes, episode.filters)
            returns = Column(np.array([episode.total_reward]))
            self._finish(episode.builder, numbers, row | {RETURNS: returns})

    def move_to_disk(self, number: int) -> None:
        """Keeps the pieces of an episode out of memory, for a caller that has many under way."""
        self._long[number].builder.move_to_disk()

    def discard(self, number: int) -> None:
        """Drops the pieces of an episode that will not end."""
        if episode := self._long.pop(number, None):
            episode.builder.discard()

    def _add_whole(self, numbers: Sequence[int], steps: Block, episodes: Block) -> None:
        lengths = episodes[LENGTHS].values
        steps, episodes = self._filters.whole_episodes(steps, episodes, lengths)
        returns = episode_sums(steps[REWARDS].values, lengths)
        builder = SegmentBuilder(self.scratch, is_whole=True)
        builder.add_steps(steps)
        self._finish(builder, numbers, episodes | {RETURNS: Column(returns)})

    def _finish(self, builder: SegmentBuilder, numbers: Sequence[int], episodes: Block) -> None:
        self._emit(builder.finish(numbers, episodes, self._label(numbers, episodes)))

    def _add_steps(self, number: int, steps: Block) -> None:
        """Filters and keeps a piece of a long episode, and adds its rewards to the return."""
        if number not in self._long:
            builder = SegmentBuilder(self.scratch)
            self._long[number] = _LongEpisode(builder, self._filters.chain.start())
        episode = self._long[number]
        steps = self._filters.steps(steps, episode.filters)
        rewards = np.insert(steps[REWARDS].values, 0, episode.total_reward, axis=0)
        episode.total_reward = episode_sums(rewards, np.array([len(rewards)]))[0]
        episode.builder.add_steps(steps)
