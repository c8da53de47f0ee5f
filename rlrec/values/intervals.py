"""95% confidence intervals for means and rates, and for their differences.

Each is chosen to keep its promise with as few as ten episodes, and so is wider than the textbook's
when there are few. `tests/core/values/test_intervals.py` measures how often they cover.

`groups`, where a function takes it, has a label for each value. Values with the same label may
depend on one another, as episodes from one start do, and so count as one.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

FEWEST_THAT_TELL = 6
"""The fewest pairs that can all go one way without chance explaining it, at 95% confidence."""
_TAIL = 0.025
_HALVINGS = 60


class Estimate(NamedTuple):
    """A mean or a difference, with the ends of its interval if the sample gives one."""

    value: float
    interval: tuple[float, float] | None


def of_rate(successes: int, count: int, groups: np.ndarray | None = None) -> Estimate:
    """Estimates a probability, with the exact interval of Clopper and Pearson.

    With groups, it allows for the worst case, in which a group's members all go one way.
    """
    sizes = np.ones(1) if groups is None else np.unique(groups, return_counts=True)[1]
    worth = float(sizes.sum() / np.square(sizes).sum())  # of one value, by Kish's formula
    low, high = (
        _lowest_rate(worth * each, worth * count) for each in (successes, count - successes)
    )
    return Estimate(successes / count, (low, 1 - high))


def of_mean(values: np.ndarray, groups: np.ndarray | None = None) -> Estimate:
    """Estimates a mean. There is no interval if all the values are equal.

    The interval is Student's, widened where the sample is skewed to that of Willink (2005). If
    there are just two different values, as with a sparse reward, it is widened to that of a rate.
    """
    if groups is not None and values.min() < values.max():
        values = _one_for_each_group(values, groups)
    count, lowest, highest = len(values), float(values.min()), float(values.max())
    if lowest == highest:
        return Estimate(lowest, None)
    size = max(-lowest, highest)  # so that no power of a huge value overflows
    scaled = values / size
    mean, deviation = float(scaled.mean()), float(scaled.std(ddof=1))
    quantile, error = _student_quantile(count - 1), deviation / math.sqrt(count)
    reaches = [-quantile, quantile]
    if count > 2:
        cubes = float((((scaled - mean) / deviation) ** 3).sum())
        skewness = cubes * count / ((count - 1) * (count - 2))
        reaches += [-_unskewed(each, skewness / (6 * math.sqrt(count))) for each in reaches]
    ends = [size * (mean + reach * error) for reach in reaches]
    highs = int(np.count_nonzero(values == highest))
    if highs + np.count_nonzero(values == lowest) == count:
        ends += [lowest + (highest - lowest) * end for end in of_rate(highs, count).interval or ()]
    return Estimate(size * mean, (min(ends), max(ends)))


def _one_for_each_group(values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Returns a value for each group, with the same mean, and the spread that the mean gets."""
    _, labels = np.unique(groups, return_inverse=True)
    if (count := labels.max() + 1) == len(values):
        return values
    mean = (values / len(values)).sum()
    return np.asarray(mean + np.bincount(labels, (values - mean) * (count / len(values))))


def of_paired_rates(
    wins: int, losses: int, count: int, groups: np.ndarray | None = None
) -> Estimate:
    """Estimates a difference of two rates from `count` pairs, as the share won less that lost.

    `wins` are the pairs in which only the second succeeded, and `losses` only the first.
    """
    # A pair that is won cannot be lost, so the two shares are not independent.
    odds = [(each + 0.5) / (count - each + 0.5) for each in (wins, losses)]
    correlation = -min(1.0, math.sqrt(odds[0] * odds[1]))
    return of_difference(of_rate(losses, count, groups), of_rate(wins, count, groups), correlation)


def of_paired_means(
    first: np.ndarray, second: np.ndarray, groups: np.ndarray | None = None
) -> Estimate:
    """Estimates the mean of `second` less that of `first`, whose rows are pairs."""
    differences = second - first
    if len(levels := np.unique([first, second])) != 2:
        return of_mean(differences, groups)
    wins, losses = int((differences > 0).sum()), int((differences < 0).sum())
    return _times(float(levels[1] - levels[0]), of_paired_rates(wins, losses, len(first), groups))


def of_unpaired_means(
    first: np.ndarray, second: np.ndarray, groups: Sequence[np.ndarray | None] = (None, None)
) -> Estimate:
    """Estimates the mean of `second` less that of `first`, which are independent samples."""
    if len(levels := np.union1d(first, second)) != 2:
        return of_difference(of_mean(first, groups[0]), of_mean(second, groups[1]))
    rates = [
        of_rate(int((each == levels[1]).sum()), len(each), own)
        for each, own in zip((first, second), groups)
    ]
    return _times(float(levels[1] - levels[0]), of_difference(rates[0], rates[1]))


def _times(factor: float, estimate: Estimate) -> Estimate:
    value, ends = estimate
    return Estimate(factor * value, ends and (factor * ends[0], factor * ends[1]))


def of_difference(first: Estimate, second: Estimate, correlation: float = 0.0) -> Estimate:
    """Estimates `second` less `first`, from their own intervals, as Newcombe (1998) does."""
    value = second.value - first.value
    if not (first.interval or second.interval):
        return Estimate(value, None)
    (first_low, first_high), (second_low, second_high) = (
        each.interval or (each.value, each.value) for each in (first, second)
    )

    def together(one: float, other: float) -> float:
        return math.hypot(one - correlation * other, math.sqrt(1 - correlation**2) * other)

    below = together(second.value - second_low, first_high - first.value)
    above = together(second_high - second.value, first.value - first_low)
    return Estimate(value, (value - below, value + above))


def _unskewed(quantile: float, skew: float) -> float:
    """Returns a quantile of the t statistic, corrected by the inverse of Hall's transformation."""
    if abs(skew) < 1e-9:
        return quantile
    return (math.cbrt(1 + 6 * skew * (quantile - skew)) - 1) / (2 * skew)


@functools.lru_cache(4096)
def _lowest_rate(successes: float, count: float) -> float:
    """Returns the rate at which at least so many successes have the probability `_TAIL`."""
    if not successes:
        return 0.0
    return _solve(lambda rate: _beta_cdf(rate, successes, count - successes + 1), _TAIL)


@functools.lru_cache(4096)
def _student_quantile(freedom: int) -> float:
    """Returns the value that Student's t exceeds with the probability `_TAIL`."""
    share = _solve(lambda x: _beta_cdf(x, 0.5, freedom / 2), 1 - 2 * _TAIL)
    return math.sqrt(freedom * share / (1 - share))


def _solve(rising: Callable[[float], float], wanted: float) -> float:
    """Returns the number between 0 and 1 at which a rising function has the value `wanted`."""
    low, high = 0.0, 1.0
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        low, high = (middle, high) if rising(middle) < wanted else (low, middle)
    return low


def _beta_cdf(x: float, a: float, b: float) -> float:
    """Returns the regularised incomplete beta function, by the continued fraction DLMF 8.17.22."""
    if not 0 < x < 1:
        return x
    if x * (a + b + 2) > a + 1 and (1 - x) * (a + b + 2) < b + 1:  # the mirror image converges
        return 1 - _beta_cdf(1 - x, b, a)
    fraction = 1.0
    for m in range(50 + 2 * math.isqrt(int(min(a, b))), 0, -1):
        even = m * (b - m) * x / ((a + 2 * m - 1) * (a + 2 * m))
        odd = -(a + m - 1) * (a + b + m - 1) * x / ((a + 2 * m - 2) * (a + 2 * m - 1))
        fraction = 1 + odd / (1 + even / fraction)
    log_beta = math.lgamma(a) + math.lgamma(b) - math.lgamma(a + b)
    return math.exp(a * math.log(x) + b * math.log1p(-x) - log_beta) / (a * fraction)
