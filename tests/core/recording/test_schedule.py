"""The schedule by itself, against a plain loop."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rlrec
from rlrec.base.types import silent
from rlrec.datasets.journal.index import CommitIndex
from rlrec.datasets.journal.series import Series
from rlrec.recording.schedule import Failure, Result, Schedule, fits_budget
from rlrec.recording.seeds import Seeds
from rlrec.recording.units import Dealing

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
        number, limit, *_ = running.pop(random.randrange(len(running)))
        length, fails = episode(number)
        if fails and length < limit:
            latest[number] = None
            schedule.failed(Failure(number, 0, length, "it raised"))
        else:
            latest[number] = min(length, limit)
            schedule.finished(
                [number], [latest[number]], [number] if length > limit or fails else []
            )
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
    schedule.finished([0], [1])
    with pytest.raises(rlrec.RlrecError, match=r"Episode 1 \(seed 11\) failed: early"):
        schedule.failed(Failure(1, 11, 0, "early"))


def test_an_error_that_ends_a_batch_counts_once():
    schedule = schedule_for(episodes=5, max_failures=1)
    assert [schedule.take().number for _ in range(5)] == [0, 1, 2, 3, 4]
    schedule.finished([0], [1])
    for number in (1, 2, 3):
        schedule.failed(Failure(number, 0, 0, "it raised", batch=1))
    with pytest.raises(rlrec.RlrecError, match="add --max-failures 2"):
        schedule.failed(Failure(4, 0, 0, "it raised", batch=4))


@given(st.lists(st.integers(0, 7), min_size=1, max_size=6).filter(any), st.booleans())
def test_an_episodes_number_follows_from_its_place_in_its_source(shares, takes_turns):
    dealing, dealt = Dealing(shares, takes_turns), [[] for _ in shares]
    for number in range(100):
        source, place = dealing.place_of(number)
        assert place == len(dealt[source])
        dealt[source].append(number)
    for source, numbers in enumerate(dealt):
        assert dealing.numbers_of(source, range(len(numbers))).tolist() == numbers


@pytest.mark.parametrize("lanes", [1, 3, 1000, 65_536])
def test_no_two_lanes_of_a_run_share_a_seed(lanes):
    shares, seeds = [1, 5, 2], Seeds(3)
    # The beginnings of the shards of a search, for each source.
    firsts = [Dealing(shares, False).place_of(2**29 * s + n) for s in range(4) for n in range(8)]
    places = {(source, first + later) for source, first in firsts for later in range(0, 4000, 7)}
    found = {seeds.for_lane(source, place, shares, lanes): place for source, place in places}
    assert len(found) == len(places) and max(found) < 2**31
    assert all(seed % lanes == place % lanes for seed, place in found.items())
