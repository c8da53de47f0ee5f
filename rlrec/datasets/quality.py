"""Scores that point to the bad episodes of a dataset, each by comparison with the others."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from gymnasium import spaces

from rlrec.base.errors import RlrecError
from rlrec.base.types import Progress, silent
from rlrec.datasets.contents import Contents
from rlrec.datasets.motion import Motion, fixed_weights
from rlrec.datasets.outcomes import summed_returns
from rlrec.datasets.view import View
from rlrec.options.quality import QualityLimits
from rlrec.values.columns import ACTIONS, SOURCES, TASKS, paths_under
from rlrec.values.spaces import leaves

NEAR_A_BOUND = 0.005
"""An action is saturated within this share of its range from a bound, which tanh never reaches."""
NEAR_DUPLICATE = 0.02
"""Near-duplicates differ by less than this share of the ranges, as a root mean square."""
_LIKE_LENGTH = 0.1
_OUTLINE_STEPS, _OUTLINE_SIZE = 16, 48
_COMPARED_AT_ONCE, _MOST_NEIGHBOURS = 256, 1024
_FEWEST_OF_A_TASK = 10


class Quality(NamedTuple):
    """The scores of all episodes. NaN stands for one that an episode does not have."""

    idle: np.ndarray
    """The share of the steps that lie in a pause."""
    jerk: np.ndarray
    """How rough the actions are, as a multiple of the median episode's roughness."""
    saturated: np.ndarray
    """The share of the real-valued actions that are at a bound."""
    unusual_length: np.ndarray
    """The robust z-score of an episode's length among the episodes of its source or task."""
    unusual_return: np.ndarray
    """The robust z-score of an episode's return among the episodes of its source or task."""
    duplicate_of: np.ndarray
    """The index of an earlier episode that is nearly the same."""


def quality_of(contents: Contents, progress: Progress = silent) -> Quality:
    """Reads the observations and actions of a dataset that has episodes, and scores each one."""
    view, motion = contents.view, Motion(contents)
    idle, jerk, saturated = np.full((3, len(view)), np.nan)
    outlines = np.zeros((len(view), _OUTLINE_SIZE), np.float32)
    varies = motion.scale > 0
    real_actions = motion.is_real & motion.is_action
    has_jerk = varies & (real_actions if real_actions.any() else motion.is_real)
    is_bounded, low, high = _action_bounds(contents, motion)
    for which, episodes, vectors in motion.groups():
        if not motion.is_action.all():
            idle[which] = motion.idle_shares(episodes, vectors)
        if has_jerk.any():
            jerk[which] = _jerks(episodes, vectors[:, has_jerk] / motion.scale[has_jerk])
        if is_bounded.any():
            is_at_bound = (vectors[:, is_bounded] <= low) | (vectors[:, is_bounded] >= high)
            saturated[which] = _episode_means(episodes, is_at_bound.mean(axis=1))
        if varies.any():
            outlines[which] = _outlines(
                episodes, (vectors - motion.low)[:, varies] / motion.scale[varies]
            )
        progress("episodes scored", which.stop, len(view))
    known = jerk[jerk > 0]
    returns = summed_returns(view)
    groups = list(_like_episodes(view))
    return Quality(
        idle,
        jerk / np.median(known) if len(known) else jerk,
        saturated,
        _deviations(view.lengths.astype(float), groups),
        _deviations(returns, groups),
        _earlier_twins(outlines, view.lengths) if varies.any() else np.full(len(view), np.nan),
    )


def _episode_means(episodes: View, values: np.ndarray) -> np.ndarray:
    return np.asarray(np.add.reduceat(values, episodes.offsets[:-1]) / episodes.lengths)


def _jerks(episodes: View, vectors: np.ndarray) -> np.ndarray:
    """Returns the root mean square of each episode's third differences, or NaN if it has none."""
    squares = np.zeros(len(vectors))
    squares[3:] = np.square(np.diff(vectors, 3, axis=0)).mean(axis=1)
    steps = np.arange(len(vectors)) - episodes.offsets[:-1].repeat(episodes.lengths)
    sums = np.add.reduceat(squares * (steps >= 3), episodes.offsets[:-1])
    return np.asarray(np.sqrt(sums / np.where(episodes.lengths > 3, episodes.lengths - 3, np.nan)))


def _action_bounds(contents: Contents, motion: Motion) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Flags the dimensions that can saturate, and returns the values at which those do.

    Where the space has no bound, as in most imports, the most extreme action stands for it.
    """
    low, high, boxes = motion.low.copy(), motion.high.copy(), leaves(contents.action_space, ACTIONS)
    for path in paths_under(motion.paths, ACTIONS):
        box, own = boxes.get(path), motion.dimensions_of(path)
        if isinstance(box, spaces.Box) and box.low.size == own.stop - own.start:
            for bounds, given in ((low, box.low.ravel()), (high, box.high.ravel())):
                bounds[own] = np.where(np.abs(given) < 1e30, given, bounds[own])
    is_bounded, margin = (
        motion.is_action & motion.is_real & (high > low),
        NEAR_A_BOUND * (high - low),
    )
    return is_bounded, (low + margin)[is_bounded], (high - margin)[is_bounded]


def _outlines(episodes: View, vectors: np.ndarray) -> np.ndarray:
    """Returns a short vector for each episode, whose distances are those of evenly spaced steps."""
    places = np.linspace(episodes.offsets[:-1], episodes.offsets[1:] - 1, _OUTLINE_STEPS, axis=1)
    before, after = vectors[np.floor(places).astype(int)], vectors[np.ceil(places).astype(int)]
    points = (before + (after - before) * (places % 1)[..., None]).reshape(len(episodes), -1)
    weights = fixed_weights(points.shape[1], _OUTLINE_SIZE)
    return np.asarray(points.clip(-1e3, 1e3) @ weights / math.sqrt(weights.size))


def _earlier_twins(outlines: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Returns for each episode the first earlier one of like length with a near outline, or NaN.

    Near outlines are also near along any one direction, so only neighbours along it are compared.
    """
    centred = outlines - outlines.mean(axis=0)
    places = centred @ np.linalg.eigh(centred.T @ centred)[1][:, -1]
    order = np.argsort(places, kind="stable")
    points, places, lengths = centred[order].astype(np.float64), places[order], lengths[order]
    squares, twins = np.square(points).sum(axis=1), np.arange(len(order))
    for start in range(0, len(order), _COMPARED_AT_ONCE):
        own = slice(start, min(start + _COMPARED_AT_ONCE, len(order)))
        reach = int(places.searchsorted(places[own.stop - 1] + NEAR_DUPLICATE, "right"))
        near = slice(start, min(reach, own.stop + _MOST_NEIGHBOURS))
        distances = squares[own, None] + squares[near] - 2 * points[own] @ points[near].T
        first, second = start + np.array(np.nonzero(distances < NEAR_DUPLICATE**2))
        is_like = np.abs(lengths[first] - lengths[second]) <= _LIKE_LENGTH * lengths[first]
        pairs = order[first[is_like]], order[second[is_like]]
        np.minimum.at(twins, np.maximum(*pairs), np.minimum(*pairs))
    return np.where(twins < np.arange(len(twins)), twins, np.nan)


def _like_episodes(view: View) -> Iterator[np.ndarray]:
    """Yields the episodes of each source, and then those of each of its tasks that has enough."""
    sources = view.column(SOURCES).values.astype(np.int64)
    groupings = [(sources, 1)]
    if TASKS in view.schema:
        tasks = np.unique(view.column(TASKS).values, return_inverse=True)[1]
        groupings.append((sources * len(view) + tasks, _FEWEST_OF_A_TASK))
    for keys, fewest in groupings:
        order = np.argsort(keys, kind="stable")
        groups = np.split(order, np.flatnonzero(np.diff(keys[order])) + 1)
        yield from (group for group in groups if len(group) >= fewest)


def _deviations(values: np.ndarray, groups: list[np.ndarray]) -> np.ndarray:
    """Returns each value's robust z-score in the last of the groups that it is in."""
    scores = np.full(len(values), np.nan)
    for group in groups:
        if len(group := group[np.abs(values[group]) < 1e300]):
            above = values[group] - np.median(values[group])
            # Both equal the standard deviation of normal values. The first is 0 if most are equal.
            spread = 1.4826 * np.median(np.abs(above)) or 1.2533 * np.abs(above).mean()
            scores[group] = above / (spread or 1)
    return scores


def within_limits(limits: QualityLimits, contents: Contents, progress: Progress) -> np.ndarray:
    """Flags the episodes that have no score above its limit."""
    keep = np.ones(len(contents.view), bool)
    if not limits.are_set:
        return keep
    scores = quality_of(contents, progress)
    unusual = np.fmax(np.abs(scores.unusual_length), np.abs(scores.unusual_return))
    for flag, limit, values, needs in (
        ("--max-idle", limits.max_idle, scores.idle, "numbers in the observations"),
        ("--max-jerk", limits.max_jerk, scores.jerk, "real values that change over four steps"),
        ("--max-saturated", limits.max_saturated, scores.saturated, "real-valued actions"),
        ("--max-unusual", limits.max_unusual, unusual, "episodes"),
    ):
        if limit is not None:
            if np.isnan(values).all():
                raise RlrecError(f"{flag} needs {needs}, which {contents.place} lacks. Drop it.")
            keep &= ~(values > limit)
    return keep & np.isnan(scores.duplicate_of) if limits.drop_duplicates else keep
