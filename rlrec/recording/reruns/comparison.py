"""Comparing episodes that were run again with the stored ones."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rlrec.base.errors import RlrecError
from rlrec.datasets.contents import Contents
from rlrec.datasets.costs import cost_paths
from rlrec.datasets.cuts import cut
from rlrec.datasets.journal.segment import Segment
from rlrec.datasets.journal.segment_table import view_of
from rlrec.datasets.manifest import Source, recipe_of_source
from rlrec.datasets.provenance import transformed
from rlrec.datasets.trims import stored_cuts, trimmed_steps
from rlrec.datasets.view import View
from rlrec.values import columns
from rlrec.values.agents import STATE_INFO
from rlrec.values.columns import Block, paths_under, rewards_column
from rlrec.values.differences import Difference, differences

_OF_STEPS = (
    columns.OBSERVATIONS, columns.REWARDS, columns.TERMINATEDS, columns.TRUNCATEDS, columns.AGENTS,
    columns.INFOS,
)  # fmt: skip
_OF_EPISODES = (columns.FINAL_OBSERVATIONS, columns.RESET_INFOS)
_GAME_STATES = [f"{root}/{STATE_INFO}" for root in (columns.INFOS, columns.RESET_INFOS)]


class Mismatch(NamedTuple):
    """Where a stored episode and its rerun first differ."""

    step: int
    column: str | None
    """The column that differs, or None if the rerun raised."""
    text: str


class Diverged(RlrecError):
    """A replayed step differs from the stored one."""

    def __init__(self, text: str, column: str | None = None) -> None:
        super().__init__(text)
        self.column = column


class Comparison:
    """Compares episodes that were run again with the stored ones, and keeps the mismatches.

    The reruns arrive in segments, which are encoded groups of whole episodes. A rerun's episode
    number is the stored episode's index in the stored dataset.
    """

    def __init__(
        self,
        stored: Contents,
        reading: contextlib.AbstractContextManager[object],
        source: Source,
        tolerance: float,
    ) -> None:
        """`reading` is a lock on the dataset, which the step loop reads too."""
        self._view = view = stored.view
        self._reading, self._tolerance, self._cost_paths = reading, tolerance, cost_paths(stored)
        finals = map(columns.final_path, transformed(source, columns.OBSERVATIONS))
        self._unchecked = [*source.get("transformed", []), *finals, columns.MINARI_OPTIONS]
        if not recipe_of_source(source).infos:
            self._unchecked += columns.FREE_ROOTS
        self._has_agents = bool(paths_under(view.schema, columns.AGENTS))
        # Only `collect` has a run's seed. Anyone else's loop may have cut an episode at any step.
        self._may_be_cut_anywhere = source.get("seed") is None
        self.mismatches: dict[int, Mismatch] = {}
        """The first mismatch of each episode whose transitions differ, by its index."""
        self.infos: dict[str, tuple[int, Mismatch]] = {}
        """For each column of infos that differs, the first such episode and its mismatch."""

    def add(self, segment: Segment) -> None:
        with segment.payload, self._reading:
            episodes, rerun = np.array(segment.header["numbers"]), view_of(segment)
            if cuts := stored_cuts(self._view.select(episodes)):
                rerun = cut(rerun, cuts.within(rerun.lengths), self._cost_paths)
            self._compare(episodes, rerun)

    def _compare(self, episodes: np.ndarray, rerun: View) -> None:
        """Compares many episodes at once and, if any differs, each of them alone."""
        infos: dict[str, tuple[int, Mismatch]] = {}
        for index, found in self._differences(self._view.select(episodes), rerun):
            if paths_under([str(found.column)], *columns.FREE_ROOTS):
                infos.setdefault(str(found.column), (int(episodes[index]), found))
            elif len(episodes) == 1:
                self.mismatches[int(episodes[0])] = found
                return
            else:
                for alone in np.arange(len(episodes))[:, None]:
                    self._compare(episodes[alone], rerun.select(alone))
                return
        for path, first in infos.items():
            self.infos[path] = min(self.infos.get(path, first), first)

    def _differences(self, whole: View, rerun: View) -> Iterator[tuple[int, Mismatch]]:
        """Yields an episode's index and a mismatch, for each column that differs in each block."""
        stored = replace(whole, lengths=rerun.lengths)  # the environment may end one early
        paths = [self._comparable_paths(each, _OF_STEPS) for each in (stored, rerun)]
        size = min(stored.block_rows(paths[0]), rerun.block_rows(paths[1]))
        was_cut, is_cut = (each.column(columns.UNFINISHED).values for each in (stored, rerun))
        _, at_end, _, merged_at_end = trimmed_steps(whole)
        may_be_cut = was_cut | (at_end > merged_at_end) | self._may_be_cut_anywhere
        for start in range(0, rerun.steps, size):
            stop = min(start + size, rerun.steps)
            old = stored.read_steps(start, stop, paths[0])
            new = rerun.read_steps(start, stop, paths[1])
            if columns.TRUNCATEDS in old:
                # A rerun stops at the stored length, which only the environment's own end confirms.
                episodes = rerun.episodes_at(np.arange(start, stop))
                truncateds = new[columns.TRUNCATEDS].values
                truncateds &= ~is_cut[episodes]
                truncateds |= may_be_cut[episodes] & old[columns.TRUNCATEDS].values
            if rewards := old.get(columns.REWARDS):
                new[columns.REWARDS] = rewards_column(new[columns.REWARDS].values, rewards.mask)
            for found in self._sorted_differences(old, new, stop - start, start):
                index, step = rerun.locate(int(found.rows[0]))
                yield index, _mismatch(step, found)
        old, new = (
            v.read_episodes(0, len(v), self._comparable_paths(v, _OF_EPISODES))
            for v in (stored, rerun)
        )
        for path in paths_under(old, columns.FINAL_OBSERVATIONS):  # an import can lack them
            new[path] = columns.under_mask(new[path], old[path].mask)
        for found in self._sorted_differences(old, new, len(rerun), 0):
            index, is_first = int(found.rows[0]), found.path.startswith(columns.RESET_INFOS)
            yield index, _mismatch(0 if is_first else int(rerun.lengths[index]) - 1, found)

    def _comparable_paths(self, view: View, roots: tuple[str, ...]) -> list[str]:
        """Returns the view's columns under `roots` that a rerun is expected to reproduce."""
        unchecked = paths_under(view.schema, *self._unchecked)
        return [path for path in paths_under(view.schema, *roots) if path not in unchecked]

    def _sorted_differences(
        self, old: Block, new: Block, count: int, start: int
    ) -> list[Difference]:
        """Returns the differences between stored and rerun rows, with the earliest first."""
        # rlrec 0.2 did not record a game's state, also in the first episodes of a resumed run.
        for path in paths_under(new, *_GAME_STATES) if self._has_agents else ():
            if path in old:
                new[path] = columns.under_mask(new[path], old[path].mask)
            else:
                del new[path]
        found = differences(old, new, count, start, self._tolerance)
        return sorted(found, key=lambda each: each.rows[0])


def _mismatch(step: int, found: Difference) -> Mismatch:
    text = f"{found.path} holds {found.first}, but the environment gave {found.second}"
    return Mismatch(step, found.path, text)
