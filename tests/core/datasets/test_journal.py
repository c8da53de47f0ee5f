"""The journal by itself: its threads, its merges, and how much of it is read."""

import os
import threading
import tracemalloc

import numpy as np
import pytest

import rlrec
from rlrec.datasets.journal import journal, segment
from rlrec.datasets.journal.index import CommitIndex
from rlrec.datasets.journal.journal import Journal
from rlrec.stores.place import LocalPlace
from rlrec.values.columns import Column


def segment_of(numbers, length, scratch, value=None, is_whole=False):
    """Each step's reward is its episode's number, unless `value` is given."""
    builder = segment.SegmentBuilder(scratch, is_whole)
    rewards = np.repeat(numbers if value is None else [value] * len(numbers), length)
    builder.add_steps({"rewards": Column(rewards.astype(float))})
    episodes = {
        "episodes/lengths": Column(np.full(len(numbers), length)),
        "episodes/unfinished": Column(np.zeros(len(numbers), bool)),
    }
    return builder.finish(numbers, episodes)


@pytest.fixture
def parts(tmp_path, monkeypatch):
    monkeypatch.setattr(journal, "COMMIT_SECONDS", 3600)
    return LocalPlace(str(tmp_path / "parts"))


@pytest.fixture
def opened(parts, tmp_path):
    opened = Journal(parts, str(tmp_path))
    yield opened
    opened.close()


def view_of(parts):
    index = CommitIndex()
    index.add_journal(parts)
    return index.view()


def rewards_in(view):
    return view.column("rewards").values.tolist()


@pytest.fixture
def held_commit(opened, parts, monkeypatch):
    """Starts a commit of episode 0 in a thread, and holds it just before its part lands."""
    arrived, go_on, receive = threading.Event(), threading.Event(), LocalPlace.receive

    def slow_receive(place, file):
        if not arrived.is_set():
            arrived.set()
            go_on.wait()
        receive(place, file)

    monkeypatch.setattr(LocalPlace, "receive", slow_receive)
    opened.append(segment_of([0], 1, None))
    thread = threading.Thread(target=opened.commit)
    thread.start()
    arrived.wait()
    yield go_on.set
    go_on.set()
    thread.join()


def test_a_commit_waits_for_the_one_that_is_under_way(opened, parts, held_commit):
    second = threading.Thread(target=opened.commit)
    second.start()
    second.join(0.2)
    assert second.is_alive()
    held_commit()
    second.join()
    assert rewards_in(view_of(parts)) == [0]


def test_appending_does_not_wait_and_the_later_recording_counts(opened, parts, held_commit):
    opened.append(segment_of([0], 2, None, value=7))
    held_commit()
    opened.commit()
    assert rewards_in(view_of(parts)) == [7, 7]


def test_many_threads_lose_nothing(opened, parts):
    def work(first):
        for number in range(first, 200, 4):
            opened.append(segment_of([number], 1, None))
            opened.commit()

    threads = [threading.Thread(target=work, args=(first,)) for first in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert rewards_in(view_of(parts)) == list(range(200))


def test_many_commits_leave_few_files_and_an_open_reader_follows_them(opened, parts):
    views = []
    for number in range(300):
        opened.append(segment_of([number], 1, None))
        opened.commit()
        assert len(parts.names()) < journal.MERGE_PARTS
        if number in (5, 40):
            views.append(view_of(parts))
    assert [rewards_in(view) for view in views] == [list(range(6)), list(range(41))]
    assert rewards_in(view_of(parts)) == list(range(300))


def test_a_merge_keeps_the_order_around_a_large_part(opened, parts, monkeypatch):
    monkeypatch.setattr(journal, "MERGE_PARTS", 3)
    monkeypatch.setattr(journal, "SMALL_PART_BYTES", 4000)
    for number, length in ((0, 1), (1, 1), (0, 1000), (2, 1), (3, 1), (4, 1)):
        opened.append(segment_of([number], length, None))
        opened.commit()
    assert len(parts.names()) == 4
    assert view_of(parts).lengths.tolist() == [1000, 1, 1, 1, 1]


def test_a_merge_between_listing_and_reading_loses_nothing(opened, parts, monkeypatch):
    monkeypatch.setattr(journal, "MERGE_PARTS", 3)
    for number in range(2):
        opened.append(segment_of([number], 1, None))
        opened.commit()
    names = LocalPlace.names

    def names_then_merge(place):
        monkeypatch.setattr(LocalPlace, "names", names)
        listed = names(place)
        opened.append(segment_of([2], 1, None))
        opened.commit()
        return listed

    monkeypatch.setattr(LocalPlace, "names", names_then_merge)
    assert rewards_in(view_of(parts)) == [0, 1, 2]


def test_a_part_that_is_gone_for_good_is_named(opened, parts):
    opened.append(segment_of([0], 1, None))
    opened.commit()
    view = view_of(parts)
    parts.remove()
    with pytest.raises(rlrec.DamagedError, match=r"000000001\.part is gone"):
        rewards_in(view)


def test_episodes_that_ran_side_by_side_are_read_once(opened, parts, monkeypatch):
    for first in range(40):  # each segment has every fortieth episode
        opened.append(segment_of(list(range(first, 8000, 40)), 100, None))
    opened.commit()
    sizes, read = [], LocalPlace.read

    def counted(place, *span):
        sizes.append(len(content := read(place, *span)))
        return content

    monkeypatch.setattr(LocalPlace, "read", counted)
    assert rewards_in(view_of(parts)) == np.repeat(range(8000), 100).tolist()
    assert sum(sizes) < 1.1 * sum(os.path.getsize(f"{parts}/{name}") for name in parts.names())


@pytest.mark.parametrize("is_read_first", [False, True])
def test_whole_episodes_have_the_same_payload_as_pieces(is_read_first, opened, parts):
    whole, pieces = (segment_of([0, 1], 9, None, is_whole=each) for each in (True, False))
    assert whole.header == pieces.header and whole.payload.tell() == pieces.payload.tell()
    if is_read_first:
        whole.payload.seek(0), pieces.payload.seek(0)
        assert whole.payload.read() == pieces.payload.read()
    opened.append(whole)
    opened.commit()
    assert rewards_in(view_of(parts)) == [0] * 9 + [1] * 9


@pytest.mark.parametrize("episodes", [[0], [0, 1], [1, 0], [2, 0, 1], [0, 0]])
def test_rows_that_are_read_belong_to_the_caller(episodes, opened, parts):
    for numbers in ([0, 1], [2]):
        opened.append(segment_of(numbers, 3, None))
    opened.commit()
    view = view_of(parts).select(np.array(episodes))
    view.read_steps(0, view.steps)["rewards"].values[:] = -1
    assert rewards_in(view) == np.repeat(episodes, 3).tolist()


def test_a_narrow_column_is_read_without_holding_the_wide_ones(opened, parts):
    noise = np.random.default_rng(0).integers(256, size=(32, 1 << 19), dtype=np.uint8)
    builder = segment.SegmentBuilder(None, is_whole=True)
    builder.add_steps({"rewards": Column(np.zeros(32)), "observations": Column(noise)})
    ends = {"episodes/lengths": np.array([32]), "episodes/unfinished": np.array([False])}
    opened.append(builder.finish([0], {path: Column(each) for path, each in ends.items()}))
    opened.commit()
    view = view_of(parts)
    tracemalloc.start()
    try:
        assert rewards_in(view) == [0] * 32
        assert tracemalloc.get_traced_memory()[1] < noise.nbytes / 4
    finally:
        tracemalloc.stop()


def test_the_last_pass_uncaches_only_what_it_has_read(opened, parts, monkeypatch):
    opened.append(segment_of([0], 3 * segment.FRAME_BYTES // 8, None))
    opened.commit()
    view, spans, uncache = view_of(parts), [], LocalPlace.uncache
    monkeypatch.setattr(LocalPlace, "uncache", lambda *a: (spans.append(a[1:]), uncache(*a)))
    expected = rewards_in(view)
    assert not spans
    view.begin_last_pass()
    assert rewards_in(view) == expected
    view.column("episodes/lengths")
    assert spans == [(0, frames * segment.FRAME_BYTES) for frames in (1, 2, 3)]
