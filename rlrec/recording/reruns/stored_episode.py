"""Checking a single environment against a stored episode, one step at a time."""

from collections.abc import Mapping
from contextlib import AbstractContextManager

import numpy as np

from rlrec.base.tree import flatten
from rlrec.datasets.contents import Contents
from rlrec.datasets.manifest import Source, recipe_of_source
from rlrec.datasets.provenance import changes_to, filters_changing
from rlrec.filters.chain import FilterChain, runs_user_code
from rlrec.filters.images import ImageFilter
from rlrec.filters.keys import Drop, Keep
from rlrec.filters.specs import parse_filter
from rlrec.recording.reruns.comparison import Diverged
from rlrec.values.columns import (
    OBSERVATIONS,
    REWARDS,
    TERMINATEDS,
    TRUNCATEDS,
    Block,
    final_path,
    paths_under,
)
from rlrec.values.numbers import show
from rlrec.values.schema import presence
from rlrec.values.spaces import ARRAY_SPACES, leaves
from rlrec.values.types import StepResult, Value


class StoredEpisode:
    """An episode of a dataset, whose checks raise `Diverged` if the environment departs from it.

    Frames are not compared, nor are the columns that were changed in a way that is not given.
    """

    def __init__(
        self,
        contents: Contents,
        source: Source,
        index: int,
        reading: AbstractContextManager[object],
        chain: FilterChain | None = None,
    ) -> None:
        """`source` is the manifest's entry for the episode, and `reading` a lock on the dataset.

        With `chain`, the source's filters, observations are compared after those.
        """
        self._chain = None if recipe_of_source(source).renders else chain
        self._view, self._index, self._reading = contents.view, index, reading
        self.length: int = contents.view.lengths.item(index)
        self._root = f"{OBSERVATIONS}/state" if recipe_of_source(source).renders else OBSERVATIONS
        self._observation_paths = paths_under(
            _comparable(contents, source, bool(self._chain)), self._root
        )
        self._checks_rewards = not changes_to([source], REWARDS)
        self._paths = [*self._observation_paths, REWARDS, TERMINATEDS, TRUNCATEDS]
        self._block_rows, self._first = self._view.block_rows(self._paths), -1

    def check_start(self, observation: Value) -> None:
        self._filters = self._chain.start() if self._chain else None
        self._check_observation(0, observation)

    def check_step(self, step: int, result: StepResult) -> None:
        """Checks the reward, the termination and the next observation that a step gave."""
        observation, reward, terminated, *_ = result
        block, row = self._row_of(step)
        if self._checks_rewards and presence(block[REWARDS])[row]:
            _check_equal(REWARDS, block[REWARDS].values[row], reward)
        _check_equal(TERMINATEDS, block[TERMINATEDS].values[row], bool(terminated))
        self._check_observation(step + 1, observation)

    def checked_truncation(self, step: int, truncated: bool) -> bool:
        """Returns a step's stored flag, which the recording may have set on its own."""
        block, row = self._row_of(step)
        if truncated:
            _check_equal(TRUNCATEDS, block[TRUNCATEDS].values[row], True)
        return bool(block[TRUNCATEDS].values[row])

    def _row_of(self, step: int) -> tuple[Block, int]:
        """Returns the stored block that holds a step, and the step's row in it."""
        first = step - step % self._block_rows
        if first != self._first:
            start, stop = self._view.offsets[self._index : self._index + 2].tolist()
            rows = start + first, min(start + first + self._block_rows, stop)
            with self._reading:
                self._first, self._block = first, self._view.read_steps(*rows, self._paths)
        return self._block, step - first

    def _check_observation(self, step: int, observation: Value) -> None:
        if step < self.length:
            (block, row), stored_paths = self._row_of(step), self._observation_paths
        else:
            row, stored_paths = 0, list(map(final_path, self._observation_paths))
            with self._reading:
                block = self._view.read_episodes(self._index, self._index + 1, stored_paths)
        observation = self._filters.observation(observation) if self._filters else observation
        given = flatten(_with_plain_dicts(observation), self._root)
        for path, stored_path in zip(self._observation_paths, stored_paths):
            if presence(column := block[stored_path])[row]:
                _check_equal(path, column.values[row], given.get(path))


def _comparable(contents: Contents, source: Source, is_filtered: bool) -> list[str]:
    """Returns the arrays of observations that must equal the environment's, filtered or not."""
    specs = [] if is_filtered else filters_changing(source, OBSERVATIONS)
    filters = [] if runs_user_code(specs) else [parse_filter(spec).filter for spec in specs]
    if len(specs) > sum(isinstance(each, ImageFilter | Keep | Drop) for each in filters):
        return []
    changes_images = any(isinstance(each, ImageFilter) for each in filters)
    return [
        path
        for path, leaf in leaves(contents.observation_space, OBSERVATIONS).items()
        if isinstance(leaf, ARRAY_SPACES)
        and not (changes_images and len(leaf.shape) > 1)
        and not paths_under([path], *source.get("transformed", []))
    ]


def _with_plain_dicts(value: Value) -> Value:
    """Returns a value with every mapping in it converted to a dict."""
    if isinstance(value, Mapping):
        return {key: _with_plain_dicts(each) for key, each in value.items()}
    return value


def _check_equal(path: str, stored: np.ndarray, given: Value) -> None:
    """Raises `Diverged` unless the environment gave exactly the stored value. NaN equals NaN."""
    if given is None or np.shape(given) != np.shape(stored):
        raise Diverged(
            f"{path} holds {show(stored.tolist())}, but the environment gave {show(given)}", path
        )
    given = np.asarray(given)
    both_nan = (stored != stored) & (given != given)
    differs = (stored != given) & ~both_nan
    if differs.any():
        index = tuple(np.argwhere(differs)[0].tolist())
        at = str(list(index)) if index else ""
        raise Diverged(
            f"{path}{at} holds {stored[index]}, but the environment gave {given[index]}", path
        )
