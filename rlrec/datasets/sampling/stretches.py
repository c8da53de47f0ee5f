"""What a stream's buffer is filled with: whole episodes, and pieces of those that are too long."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from rlrec.datasets.contents import Contents
from rlrec.datasets.sampling.arrays import ColumnArrays
from rlrec.values.columns import REWARDS
from rlrec.values.returns import sums_to_go

_SHORTEST_PIECE = 256


class Stretches:
    """A dataset's episodes, with long ones cut into pieces that fit a sampler's memory buffer.

    A piece overlaps its neighbours, so that no sample mistakes its edge for the episode's.
    """

    def __init__(self, contents: Contents, starts: np.ndarray, span: int, longest: int) -> None:
        """Cuts pieces of about `longest` steps, for samples of `span` steps.

        `starts` says for each episode how many of its first steps can begin a sample.
        """
        whole, size = contents.view, max(longest, span, _SHORTEST_PIECE)
        counts = np.maximum(1, -(-starts // size))
        self._contents, self._episodes = contents, np.repeat(np.arange(len(whole)), counts)
        first = (np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)) * size
        self.starts = np.minimum(starts[self._episodes] - first, size)
        """For each piece, how many samples begin in it."""
        self.skipped = np.minimum(first, 1)
        """For each piece, 1 if it has an extra first step that only holds an info, and else 0."""
        view, self._begins = whole.select(self._episodes), first - self.skipped
        self._ends = np.minimum(first + size + span + 1, view.lengths)
        self._is_piece = counts[self._episodes] > 1
        lengths = self._ends - self._begins
        self.view = replace(view, origins=view.origins + self._begins, lengths=lengths)
        self._returns_after = functools.cache(self._work_out_returns)

    def groups(self) -> Iterator[tuple[int, int]]:
        """Yields ranges of episodes to read together. A piece of an episode has its own range."""
        for start, stop in self.view.groups():
            pieces = (start + np.flatnonzero(self._is_piece[start:stop])).tolist()
            bounds = sorted({start, stop, *pieces, *(piece + 1 for piece in pieces)})
            yield from itertools.pairwise(bounds)

    def arrays(self, chosen: np.ndarray) -> ColumnArrays:
        """Returns the columns of the `chosen` pieces, with where each lies in its episode."""
        arrays = ColumnArrays(replace(self._contents, view=self.view).select(chosen), None)
        arrays.earlier_steps = self._begins[chosen]
        arrays.returns_after = lambda discount: self._returns_after(discount)[chosen]
        return arrays

    def _work_out_returns(self, discount: float) -> np.ndarray:
        """Returns for each piece the discounted sum of its episode's rewards after it."""
        whole = self._contents.view
        after = np.zeros((len(self.view), *whole.schema[REWARDS].shape))
        is_cut = self._ends < whole.lengths[self._episodes]
        for index in np.flatnonzero(is_cut)[::-1].tolist():
            episode = self._episodes[index]
            has_next = index + 1 < len(self.view) and self._episodes[index + 1] == episode
            stop = self._ends[index + 1] if has_next else whole.lengths[episode]
            low, high = (whole.offsets[episode] + [self._ends[index], stop]).tolist()
            rewards = whole.read_steps(low, high, [REWARDS])[REWARDS].values
            following = after[index + 1] if has_next else 0
            after[index] = sums_to_go(rewards, discount, np.zeros(len(rewards)), following)[0]
        return after
