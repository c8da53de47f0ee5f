"""Minari's episodes in groups that are laid out alike, since work for each one is what costs."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from rlrec.datasets.view import rows_in_block
from rlrec.formats.importing.rows import Rows, Taken
from rlrec.formats.minari.files import StoredEpisode
from rlrec.values.columns import REWARDS


class EpisodeGroup:
    """Each array has the T rows of every episode, or their T+1."""

    def __init__(self, index: int, episodes: list[StoredEpisode], block_rows: int) -> None:
        self.index, self.block_rows = index, block_rows
        """The number of the first episode, and how many steps to read at once."""
        self.attributes = [episode.attributes for episode in episodes]
        self.first = episodes[0].arrays
        self.lengths = np.array([_length(episode) for episode in episodes], np.int64)
        self.stops = np.cumsum(self.lengths)
        self._arrays = dict(self.first)
        if len(episodes) > 1:
            for name in filter(lambda name: self.surplus(name) is not None, self.first):
                self._arrays[name] = np.concatenate([each.arrays[name][:] for each in episodes])

    def surplus(self, name: str) -> int | None:
        """0 for an array of T rows, 1 for one of T+1, and else None."""
        return _surplus(self.first[name], int(self.lengths[0]))

    def steps(self, name: str, start: int, stop: int, shift: int = 0) -> np.ndarray:
        """With a `shift` of 1, the rows after those of the steps."""
        if len(self.stops) == 1 or not self.surplus(name):
            return self._arrays[name][start + shift : stop + shift]
        rows = np.arange(start, stop)
        return self._arrays[name][rows + shift + self.stops.searchsorted(rows, "right")]

    def ends(self, name: str, last: bool) -> np.ndarray:
        """Of an array of T+1 rows, each episode's first or last."""
        rows = self.stops + np.arange(len(self.stops)) - (0 if last else self.lengths)
        return Taken(self._arrays[name], len(rows), rows.take)[:]


def _length(episode: StoredEpisode) -> int:
    rewards = episode.arrays.get(REWARDS)
    return rewards.shape[0] if rewards is not None and rewards.shape else 0


def _surplus(array: Rows, length: int) -> int | None:
    surplus = array.shape[0] - length if array.shape else None
    return surplus if surplus in (0, 1) else None


def grouped(episodes: Iterable[StoredEpisode], leaf_bytes: int) -> Iterator[EpisodeGroup]:
    """`leaf_bytes` is the size of a step's observation and action, once images are decoded."""
    waiting: list[StoredEpisode] = []
    waiting_layout: Any = None
    first = steps = size = 0
    for index, episode in enumerate(episodes):
        length, arrays = _length(episode), episode.arrays
        layout = {n: (a.dtype, a.shape[1:], _surplus(a, length)) for n, a in arrays.items()}
        if waiting and (layout != waiting_layout or steps + length > size or not steps * length):
            yield EpisodeGroup(first, waiting, size)
            waiting = []
        if not waiting:
            stored = sum(dtype.itemsize * math.prod(shape) for dtype, shape, _ in layout.values())
            size = rows_in_block(max(stored, leaf_bytes))
            waiting_layout, first, steps = layout, index, 0
        if length > size:  # it is read in blocks, while its file is still open
            yield EpisodeGroup(index, [episode], size)
            continue
        for name, array in arrays.items():  # now, so that few arrays are open at once
            arrays[name] = array[:] if layout[name][2] is not None else array
        waiting.append(episode)
        steps += length
    if waiting:
        yield EpisodeGroup(first, waiting, size)
