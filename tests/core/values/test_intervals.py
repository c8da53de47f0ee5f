"""Intervals cover the truth as often as they claim: counted exactly, or by simulation."""

import math

import numpy as np
import pytest

from rlrec.values import intervals

RATES = [0, 0.01, 0.05, 0.1, 0.2, 0.3, 0.5, 0.8, 0.97, 1]
DRAWS = 1500
LEAST = 0.95 - 2.5 * math.sqrt(0.95 * 0.05 / DRAWS)
"""The least coverage that a simulation of an exact interval can plausibly show."""
# Each kind of return has a function that draws some, and its true mean.
RETURNS = {
    "normal": (lambda rng, n: rng.normal(100, 20, n), 100),
    "uniform": (lambda rng, n: rng.uniform(-3, 1, n), -1),
    "skewed": (lambda rng, n: rng.exponential(50, n), 50),
    "skewed down": (lambda rng, n: -rng.lognormal(0, 0.5, n), -math.exp(0.125)),
    "capped": (lambda rng, n: np.minimum(rng.exponential(1, n), 1), 1 - math.exp(-1)),
    "two modes": (lambda rng, n: 100 * (rng.random(n) < 0.3) + rng.normal(0, 3, n), 30),
    "sparse": (lambda rng, n: 10.0 * (rng.random(n) < 0.1), 1),
}


def covers(estimate, truth):
    return estimate.interval[0] - 1e-12 <= truth <= estimate.interval[1] + 1e-12


def chance(successes, count, rate):
    return math.comb(count, successes) * rate**successes * (1 - rate) ** (count - successes)


def coverage(estimates, truth):
    return np.mean([covers(each, truth) for each in estimates if each.interval])


@pytest.mark.parametrize("count", [1, 10, 50])
def test_a_rate(count):
    for rate in RATES:
        covering = (k for k in range(count + 1) if covers(intervals.of_rate(k, count), rate))
        assert sum(chance(k, count, rate) for k in covering) >= 0.95


@pytest.mark.parametrize(("successes", "count"), [(0, 10), (3, 10), (10, 10), (17, 400)])
def test_each_end_of_a_rate_leaves_a_tail_of_exactly_two_and_a_half_percent(successes, count):
    low, high = intervals.of_rate(successes, count).interval
    at_least = sum(chance(k, count, low) for k in range(successes, count + 1))
    at_most = sum(chance(k, count, high) for k in range(successes + 1))
    assert low == 0 if successes == 0 else at_least == pytest.approx(0.025)
    assert high == 1 if successes == count else at_most == pytest.approx(0.025)


def test_a_rate_of_many_episodes_has_the_normal_interval():
    reach = 1.959964 * math.sqrt(0.25 * 0.75 / 10**8)
    wanted = 0.25 - reach, 0.25 + reach
    assert intervals.of_rate(25 * 10**6, 10**8).interval == pytest.approx(wanted, abs=2e-8)


@pytest.mark.parametrize(("count", "quantile"), [(3, 4.3027), (10, 2.2622), (1001, 1.9623)])
def test_a_symmetric_sample_has_students_interval(count, quantile):
    values = np.arange(count, dtype=float)
    reach = quantile * values.std(ddof=1) / math.sqrt(count)
    low, high = intervals.of_mean(values).interval
    assert (values.mean() - low, high - values.mean()) == pytest.approx((reach, reach), 1e-4)


@pytest.mark.parametrize("count", [10, 100])
@pytest.mark.parametrize("kind", RETURNS)
def test_a_mean(kind, count):
    (draw, truth), rng = RETURNS[kind], np.random.default_rng(0)
    covered = coverage((intervals.of_mean(draw(rng, count)) for _ in range(DRAWS)), truth)
    assert LEAST <= covered <= (0.975 if count == 100 and kind != "sparse" else 1)


@pytest.mark.parametrize("kind", RETURNS)
def test_a_difference_of_ten_returns(kind):
    (draw, _), rng = RETURNS[kind], np.random.default_rng(1)
    samples = [(draw(rng, 10), draw(rng, 10)) for _ in range(DRAWS)]
    for estimate in (intervals.of_paired_means, intervals.of_unpaired_means):
        assert coverage((estimate(*each) for each in samples), 0) >= LEAST


@pytest.mark.parametrize("count", [10, 30])
def test_a_difference_of_rates(count):
    counts = range(count + 1)
    paired = {
        (w, n): intervals.of_paired_rates(w, n, count) for w in counts for n in counts[: -w or None]
    }
    rates = [intervals.of_rate(each, count) for each in counts]
    unpaired = {(a, b): intervals.of_difference(rates[a], rates[b]) for a in counts for b in counts}
    for one in RATES:
        for other in RATES:
            found = (pair for pair, each in unpaired.items() if covers(each, other - one))
            assert sum(chance(a, count, one) * chance(b, count, other) for a, b in found) >= 0.95
            # A pair is won with the chance `one`, and else lost with the chance `other`.
            found = (pair for pair, each in paired.items() if covers(each, one - (1 - one) * other))
            assert (
                sum(chance(w, count, one) * chance(n, count - w, other) for w, n in found) >= 0.95
            )


def test_equal_returns_give_no_interval_and_huge_ones_a_finite_one():
    assert intervals.of_mean(np.zeros(10)) == (0, None)
    assert intervals.of_mean(np.array([3.0])) == (3, None)
    assert np.isfinite(intervals.of_mean(np.array([1e200, 2e200, 9e200])).interval).all()


def test_intervals_cover_when_values_come_in_groups():
    rng, groups = np.random.default_rng(0), np.repeat(np.arange(10), [1, 2, 3, 4, 5] * 2)
    means, rates = [], []
    for _ in range(1000):
        luck = rng.normal(size=10)[groups]
        means.append(intervals.of_mean(luck + 0.3 * rng.normal(size=30), groups).interval)
        rates.append(intervals.of_rate(int((luck > 0).sum()), 30, groups).interval)
    for truth, found in ((0, means), (0.5, rates)):
        assert np.mean([low <= truth <= high for low, high in found]) > 0.93
