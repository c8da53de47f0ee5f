"""From blocks of steps to segments: the last stage of every job that makes new episodes."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rlrec.datasets.journal.segment import Segment, SegmentBuilder
from rlrec.filters.chain import EpisodeFilters
from rlrec.values.columns import LENGTHS, RETURNS, REWARDS, Block, Column
from rlrec.values.returns import episode_sums
from rlrec.writing.filtering import BlockFilter


@dataclass
class _LongEpisode:
    builder: SegmentBuilder
    filters: EpisodeFilters
    total_reward: Any = 0.0


class Segmenter:
    """Filters the steps, adds up the returns, and hands on each segment once its episodes end."""

    def __init__(
        self, filters: BlockFilter, scratch: str | None, emit: Callable[[Segment], None]
    ) -> None:
        self._filters, self._scratch, self._emit = filters, scratch, emit
        self._long: dict[Hashable, _LongEpisode] = {}

    def add_episodes(self, numbers: Sequence[int], steps: Block, episodes: Block) -> None:
        lengths = episodes[LENGTHS].values
        steps, episodes = self._filters.whole_episodes(steps, episodes, lengths)
        returns = episode_sums(steps[REWARDS].values, lengths)
        builder = SegmentBuilder(self._scratch)
        builder.add_steps(steps)
        self._emit(builder.finish(numbers, episodes | {RETURNS: Column(returns)}))

    def add_stretch(self, number: int, steps: Block) -> None:
        """The next steps of an episode that is too long to hold."""
        if number not in self._long:
            builder = SegmentBuilder(self._scratch)
            self._long[number] = _LongEpisode(builder, self._filters.chain.start())
        episode = self._long[number]
        steps = self._filters.steps(steps, episode.filters)
        rewards = np.insert(steps[REWARDS].values, 0, episode.total_reward, axis=0)
        episode.total_reward = episode_sums(rewards, np.array([len(rewards)]))[0]
        episode.builder.add_steps(steps)

    def end_stretches(self, number: int, row: Block) -> None:
        """Finish a long episode, given its row of the episode columns."""
        episode = self._long.pop(number)
        row = self._filters.ends(row, episode.filters)
        returns = Column(np.array([episode.total_reward]))
        self._emit(episode.builder.finish([number], row | {RETURNS: returns}))

    def forget(self, number: int) -> None:
        if episode := self._long.pop(number, None):
            episode.builder.discard()
