"""Which steps go into which row of a batch, and reading a column that way."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from rlrec.base.errors import RlrecError
from rlrec.base.wording import counted
from rlrec.datasets.view import View
from rlrec.values.columns import FINAL_OBSERVATIONS, OBSERVATIONS, Column, paths_under
from rlrec.values.schema import presence

OVERLONG = ("error", "cut", "split")


@dataclass(frozen=True)
class Rows:
    length: int
    episodes: np.ndarray
    """For each row, like the next two."""
    starts: np.ndarray
    """The step of its episode at which it begins."""
    valids: np.ndarray

    @classmethod
    def of(cls, lengths: np.ndarray, length: int | None, overlong: str) -> "Rows":
        length = length or int(lengths.max())
        too_long = np.flatnonzero(lengths > length)
        if len(too_long) and overlong == "error":
            raise RlrecError(
                f"--length {length} is too short for {counted(len(too_long), 'episode')}: episode "
                f"{too_long[0]} has {lengths[too_long[0]]} steps. Give --length {lengths.max()}, "
                "or --overlong cut or --overlong split."
            )
        episodes = np.arange(len(lengths))
        starts = np.zeros(len(lengths), np.int64)
        if len(too_long) and overlong == "split":
            counts = -(-lengths // length)
            episodes = np.repeat(episodes, counts)
            starts = (np.arange(len(episodes)) - (np.cumsum(counts) - counts)[episodes]) * length
        valids = np.minimum(lengths[episodes] - starts, length).astype(np.int32)
        return cls(length, episodes, starts, valids)

    def __len__(self) -> int:
        return len(self.valids)

    def tiles(self, rows: int, steps: int) -> Iterator[tuple[slice, slice]]:
        """The batch in pieces of this size, in C order. A piece is whole rows, or part of one."""
        for first in range(0, len(self), rows):
            for start in range(0, self.length, steps):
                yield (
                    slice(first, min(first + rows, len(self))),
                    slice(start, min(start + steps, self.length)),
                )

    def valids_in(self, rows: slice, steps: slice) -> np.ndarray:
        return np.clip(
            self.valids[rows].astype(np.int64) - steps.start, 0, steps.stop - steps.start
        )

    def read_steps(self, view: View, path: str, rows: slice, steps: slice) -> Column:
        """The valid steps of a tile, end to end."""
        starts = self.starts[rows] + steps.start
        return _read_runs(view, path, self.episodes[rows], starts, self.valids_in(rows, steps))

    def read_episodes(self, view: View, path: str, rows: slice) -> Column:
        """An episode column. A row that stops before its episode does ends on its next step."""
        episodes = self.episodes[rows]
        column = view.select(episodes).read_episodes(0, len(episodes), [path])[path]
        if not paths_under([path], FINAL_OBSERVATIONS):
            return column
        stops = self.starts[rows] + self.valids[rows]
        early = stops < view.lengths[episodes]
        observations = OBSERVATIONS + path.removeprefix(FINAL_OBSERVATIONS)
        ones = np.ones(early.sum(), np.int64)
        following = _read_runs(view, observations, episodes[early], stops[early], ones)
        column.values[early] = following.values
        return column._replace(mask=presence(column) | early)


def _read_runs(
    view: View, path: str, episodes: np.ndarray, starts: np.ndarray, counts: np.ndarray
) -> Column:
    runs = view.select(episodes)
    runs = replace(runs, origins=runs.origins + starts, lengths=counts)
    return runs.read_steps(0, runs.steps, [path])[path]
