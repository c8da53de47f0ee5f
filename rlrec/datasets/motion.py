"""What moves in a dataset's steps, and in which of them nothing does."""

import functools
import math
from collections.abc import Iterator

import numpy as np

from rlrec.datasets.contents import Contents
from rlrec.datasets.dimensions import MAX_GRID_DIMENSIONS
from rlrec.datasets.view import View
from rlrec.values.columns import (
    ACTIONS,
    OBSERVATIONS,
    Block,
    ColumnType,
    final_path,
    paths_under,
)
from rlrec.values.schema import presence

STILL_SHARE = 0.01
"""A dimension is still while it stays within this share of its range."""
STILL_SECONDS, STILL_STEPS = 0.5, 10
"""How long a pause must be to count as idle, with a known frame rate and without one."""
_NOISE_BAND = 6
"""A noisy dimension is still while it stays within this many standard deviations of its noise."""
_NOISE_IN_A_MEDIAN_BEND = 0.6745 * math.sqrt(6)
_MOST_NOISE = 0.1
"""A dimension is erratic if its band of noise is more than this share of its range."""
_TREMOR = 0.005
"""The share of the largest range in a column by which its other dimensions may vary too."""
_STEPS_OF_A_TURN = 3
"""A movement that turns round is slow for a few steps. So few are idle only if nothing changes."""
_PAUSES_TO_DRIFT = 5
"""A number that would take longer than this to leave its band drifts, and does not move."""
_IMAGE_DIMENSIONS = 64
_SAMPLED_EPISODES, _SAMPLED_BYTES = (8, 1000), 1 << 24
_NO_NUMBER = 1e30
"""Stands for NaN and infinity, which thus count as a jump, and can still be calculated with."""


class Motion:
    """A dataset's observations and actions as one vector for each step, and their usual ranges.

    Images count only if the observations have no other numbers, since cameras are noisy and see
    more than the robot. The ranges come from a sample of the episodes.
    """

    def __init__(self, contents: Contents) -> None:
        schema = contents.view.schema
        self.paths = motion_paths(contents.view)
        self.view = contents.view.with_schema({path: schema[path] for path in self.paths})
        self._contents = contents
        self._sizes = [_size_of(schema[path]) for path in self.paths]
        self.is_action = self._by_dimension([path.startswith(ACTIONS) for path in self.paths])
        self.is_real = self._by_dimension([schema[p].numpy_dtype.kind == "f" for p in self.paths])
        rate = contents.manifest.noted_frame_rate or contents.manifest.sources[0].get("fps")
        self.pause = max(2, round(rate * STILL_SECONDS)) if rate else STILL_STEPS
        """How many steps a pause lasts at least."""

        sample = self._sample()
        self.low, self.high = sample.min(axis=0), sample.max(axis=0)
        usual = np.subtract(*np.quantile(sample, (0.995, 0.005), axis=0))
        # A gripper that closes in few steps lies outside the quantiles.
        self.scale = np.where(
            usual > STILL_SHARE * (self.high - self.low), usual, self.high - self.low
        )
        """The range of each dimension, without its outliers."""
        self._band = self._still_band(sample)

    def _by_dimension(self, flags: list[bool]) -> np.ndarray:
        return np.repeat(np.array(flags, bool), self._sizes)

    def dimensions_of(self, path: str) -> slice:
        """Returns where a column's values lie in the vectors."""
        first = sum(self._sizes[: (index := self.paths.index(path))])
        return slice(first, first + self._sizes[index])

    def _sample(self) -> np.ndarray:
        """Returns the vectors of some episodes that are spread evenly over the dataset."""
        view, row_bytes = self.view, sum(kind.row_bytes for kind in self.view.schema.values())
        fitting = _SAMPLED_BYTES * len(view) // max(1, row_bytes * view.steps)
        count = min(len(view), int(np.clip(fitting, *_SAMPLED_EPISODES)))
        sample = self.vectors(view.select(np.linspace(0, len(view) - 1, count).astype(int)))
        is_number = np.abs(sample) < _NO_NUMBER
        for dimension in np.flatnonzero(~is_number.all(axis=0)):  # those must not set a range
            numbers = sample[is_number[:, dimension], dimension]
            sample[~is_number[:, dimension], dimension] = np.median(numbers) if len(numbers) else 0
        return sample

    def _still_band(self, sample: np.ndarray) -> np.ndarray:
        """Returns by how much each dimension may vary in steps that count as idle."""
        band = STILL_SHARE * self.scale
        # Second differences take out smooth movement, and leave the noise.
        bends = np.median(np.abs(np.diff(sample, 2, axis=0)), axis=0) if len(sample) > 2 else 0
        is_image = self._by_dimension([_is_image(kind) for kind in self.view.schema.values()])
        noise = _NOISE_BAND * bends / _NOISE_IN_A_MEDIAN_BEND * (self.is_real | is_image)
        is_erratic = noise > _MOST_NOISE * self.scale
        for own in map(self.dimensions_of, self.paths):
            # A joint that is hardly used trembles by as much as the others do.
            tremor = _TREMOR * self.scale[own].max()
            band[own] = np.clip(tremor, band[own], _MOST_NOISE * self.scale[own])
            # Erratic values are the noise of an unused joint only if they are small beside others.
            smooth_scale = self.scale[own].max(where=~is_erratic[own], initial=0)
            noise[own] *= ~is_erratic[own] | (self.scale[own] < STILL_SHARE * smooth_scale)
        return np.asarray(np.maximum(band, np.where(is_erratic & (noise > 0), np.inf, noise)))

    def vectors(self, episodes: View) -> np.ndarray:
        """Returns a row for each step of some of the dataset's episodes."""
        parts = [self._joined(block) for _, block in episodes.step_blocks(self.paths)]
        return np.concatenate(parts) if parts else np.zeros((episodes.steps, 0))

    def _joined(self, block: Block) -> np.ndarray:
        parts = []
        for column in block.values():
            rows = column.values.reshape(len(column.values), -1)
            parts.append(_projected(rows) if _is_image(column.type()) else rows)
        joined = np.concatenate(parts, axis=1, dtype=np.float64)
        return np.asarray(np.nan_to_num(joined, False, _NO_NUMBER).clip(-_NO_NUMBER, _NO_NUMBER))

    def groups(self) -> Iterator[tuple[slice, View, np.ndarray]]:
        """Yields neighbouring episodes as a slice and as a view, with their steps' vectors."""
        for start, stop in self.view.groups():
            episodes = self.view.select(slice(start, stop))
            yield slice(start, stop), episodes, self.vectors(episodes)

    def idle_shares(self, episodes: View, vectors: np.ndarray) -> np.ndarray:
        """Returns for each episode the share of its steps that lie in a pause."""
        firsts, highs, lows, width = episodes.offsets[:-1], vectors, vectors, 1
        while width < self.pause:
            shift = min(width, self.pause - width)
            highs, lows = (
                np.maximum(highs[:-shift], highs[shift:]),
                np.minimum(lows[:-shift], lows[shift:]),
            )
            width += shift
        starts = np.flatnonzero((highs - lows <= self._band).all(axis=1))
        starts = starts[episodes.episodes_at(starts) == episodes.episodes_at(starts + width - 1)]
        changes = np.zeros(len(vectors) + 1, int)
        changes[starts] += 1
        changes[starts + width] -= 1
        shares = np.add.reduceat(changes.cumsum()[:-1] > 0, firsts) / episodes.lengths
        ranges = np.maximum.reduceat(vectors, firsts) - np.minimum.reduceat(vectors, firsts)
        never_moves = (ranges <= self._band).all(axis=1) & (episodes.lengths > 1)
        return np.where(never_moves, 1.0, shares)

    def moving_stretches(self, which: slice, vectors: np.ndarray) -> Iterator[tuple[int, int]]:
        """Yields the start and the stop of each episode's steps without those idle at its ends.

        An episode in which nothing moves keeps its first step.
        """
        view = self._contents.view.select(which)
        final_paths = [final_path(path) for path in paths_under(self.paths, OBSERVATIONS)]
        finals = view.read_episodes(0, len(view), final_paths)
        is_known = np.all([presence(column) for column in finals.values()], axis=0)
        last_rows = self._joined(finals)
        for index, rows in enumerate(np.split(vectors, view.offsets[1:-1])):
            seen = rows[:, ~self.is_action]
            seen = np.vstack([seen, last_rows[index]]) if is_known[index] else seen
            actions = rows[:, self.is_action]
            start, stop = self._first_move(seen, actions), self._end_of_moves(seen, actions)
            yield (start, stop) if start < stop else (0, 1)

    def _first_move(self, seen: np.ndarray, actions: np.ndarray) -> int:
        """Returns an episode's first step that has a new action or leads to a new observation."""
        step = min(self._rows_at_rest(seen, False) - 1, self._rows_at_rest(actions, True))
        is_turn = step <= _STEPS_OF_A_TURN and (seen[: step + 1] != seen[0]).any()
        return 0 if is_turn else step

    def _end_of_moves(self, seen: np.ndarray, actions: np.ndarray) -> int:
        """Returns the step after an episode's last move. `seen` may lack the final observation."""
        length, at_rest = len(actions), self._rows_at_rest(seen[::-1], False)
        stop = len(seen) - at_rest if at_rest > 1 else length
        # The last new action can matter without showing in an observation, as a release can. It is
        # no move only if it merely ends one, by going back to the action before the first move.
        last_new = length - self._rows_at_rest(actions[::-1], True)
        is_as_at_first = (np.abs(actions[-1] - actions[0]) <= self._band[self.is_action]).all()
        only_ends_a_move = last_new == stop and is_as_at_first and length - stop > _STEPS_OF_A_TURN
        if last_new and not only_ends_a_move:
            stop = max(stop, last_new + 1)
        is_turn = length - stop <= _STEPS_OF_A_TURN and (seen[stop:] != seen[-1]).any()
        return length if is_turn else stop

    def _rows_at_rest(self, rows: np.ndarray, are_actions: bool) -> int:
        """Returns how many rows lie near the first, without the slow start of a movement."""
        band = self._band[self.is_action == are_actions]
        has_left = np.abs(rows - rows[0]) > band
        if not has_left.any():
            return len(rows)
        row = int(has_left.any(axis=1).argmax())
        leaving, band = rows[: row + 1, has_left[row]], band[has_left[row]]
        progress = np.diff(leaving, axis=0) * np.sign(leaving[-1] - leaving[0])
        is_on_its_way = progress > band / (_PAUSES_TO_DRIFT * self.pause)
        steps_on_its_way = int(np.cumprod(is_on_its_way[::-1], axis=0).sum(axis=0).max())
        return row + 1 - max(1, steps_on_its_way)


def motion_paths(view: View) -> list[str]:
    """Returns the columns of observations and then of actions that `Motion` reads."""
    numbers = [
        p for p, kind in view.schema.items() if kind.numpy_dtype.kind in "biuf" and kind.row_bytes
    ]
    observed = paths_under(numbers, OBSERVATIONS)
    vectors = [path for path in observed if not _is_image(view.schema[path])]
    return (vectors or observed) + paths_under(numbers, ACTIONS)


def _is_image(kind: ColumnType) -> bool:
    return math.prod(kind.shape) > MAX_GRID_DIMENSIONS


def _size_of(kind: ColumnType) -> int:
    return _IMAGE_DIMENSIONS if _is_image(kind) else math.prod(kind.shape)


def _projected(images: np.ndarray) -> np.ndarray:
    """Returns a few weighted sums of each flattened image, which any change in it alters."""
    folded = images[:, : images.shape[1] // _IMAGE_DIMENSIONS * _IMAGE_DIMENSIONS]
    folded = folded.reshape(len(images), -1, _IMAGE_DIMENSIONS)
    return np.asarray(np.einsum("npd,pd->nd", folded, fixed_weights(*folded.shape[1:])))


@functools.lru_cache(8)
def fixed_weights(rows: int, columns: int) -> np.ndarray:
    """Returns random weights with a variance of 1, which are the same in every NumPy."""
    uniform = np.random.PCG64(0).random_raw((rows, columns)) / 2.0**64
    return np.asarray((uniform - 0.5) * math.sqrt(12))
