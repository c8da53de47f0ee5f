"""The schedule by itself, against a plain loop."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rlrec
from rlrec.base.progress import silent
from rlrec.datasets.journal.index import CommitIndex
from rlrec.datasets.journal.series import Series
from rlrec.recording.schedule import Failure, Result, Schedule, fits_budget

FAILURE = Failure(0, 0, 0, "it raised")


@pytest.mark.parametrize(
    ("result", "fits_with"),
    [
        (Result(5), [5, 6]),
        (Result(5, unfinished=True), [5]),
        (Result(5, failure=FAILURE), [6]),
    ],
    ids=["ended", "cut", "failed"],
)
def test_which_budgets_a_result_fits(result, fits_with):
    assert [left for left in (4, 5, 6) if fits_budget(result, left)] == fits_with


def schedule_for(episodes=None, steps=None, max_failures=1000, skipped=None):
    on_skip = [].append if skipped is None else skipped.append
    return Schedule(
        CommitIndex(), Series(range(episodes or 2**31)), steps, max_failures, on_skip, silent
    )


def plain_loop(episode, episodes, steps):
    """The length of each episode, or None for one that fails."""
    lengths, left = [], steps or np.inf
    while left and len(lengths) != episodes:
        length, fails = episode(len(lengths))
        lengths.append(None if fails and length < left else min(length, left))
        left -= lengths[-1] or 0
    return lengths


@settings(max_examples=300)
@given(
    st.lists(st.tuples(st.integers(1, 9), st.booleans()), max_size=12),
    st.sampled_from(["episodes", "steps"]),
    st.integers(1, 30),
    st.integers(1, 6),
    st.randoms(use_true_random=False),
)
def test_any_order_of_finishing_gives_the_plain_loops_result(first, unit, amount, width, random):
    def episode(number):
        return first[number] if number < len(first) else (3, False)

    extent = {"episodes": None, "steps": None, unit: amount}
    skipped, running, latest = [], [], {}
    schedule = schedule_for(**extent, skipped=skipped)
    while not schedule.done:
        while len(running) < width and (assignment := schedule.take()):
            running.append(assignment)
        number, limit, _ = running.pop(random.randrange(len(running)))
        length, fails = episode(number)
        if fails and length < limit:
            latest[number] = None
            schedule.failed(Failure(number, 0, length, "it raised"))
        else:
            latest[number] = min(length, limit)
            schedule.finished(number, latest[number], length > limit or fails)
    expected, (outcome,) = plain_loop(episode, **extent), schedule.outcome()
    assert [latest[number] for number in outcome.numbers] == expected
    assert outcome.steps == sum(filter(None, expected))
    failed = [number for number, length in enumerate(expected) if length is None]
    assert [each["episode"] for each in outcome.failures] == failed
    assert [each.episode for each in skipped] == failed


def test_the_failure_that_stops_a_run_is_the_first_by_number():
    schedule = schedule_for(episodes=3, max_failures=0)
    assert [schedule.take().number for _ in range(3)] == [0, 1, 2]
    schedule.failed(Failure(2, 22, 0, "late"))
    schedule.finished(0, 1, False)
    with pytest.raises(rlrec.RlrecError, match=r"Episode 1 \(seed 11\) failed: early"):
        schedule.failed(Failure(1, 11, 0, "early"))


def test_a_simulators_episode_that_passes_the_budget_is_reported_until_it_is_cut():
    schedule = schedule_for(steps=10)
    assert schedule.finished_together(np.array([4, 8, 1]), np.zeros(3, bool)) == 2
    assert (schedule.next_is_too_long, schedule.settled, schedule.steps_left) == (True, 1, 6)
    schedule.finished_together(np.array([6]), np.array([True]))
    assert schedule.done
    assert schedule.outcome() == [(range(2), 2, 10, [])]
