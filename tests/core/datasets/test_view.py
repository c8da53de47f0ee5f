"""Views by themselves, against plain slices of the arrays behind them."""

from unittest import mock

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

from rlrec.datasets import view
from rlrec.datasets.narrowing import narrowest_dtypes
from rlrec.datasets.table import Table
from rlrec.datasets.view import View
from rlrec.values.columns import Column, ColumnType


class Numbered(Table):
    """Row `r` of table `t` holds 1000 t + r. Odd tables have an info too."""

    def __init__(self, number):
        self.number, self.is_open = number, False
        self.schema = {"rewards": ColumnType("float64"), "episodes/seeds": ColumnType("int64")}
        self.schema |= {"infos/odd": ColumnType("int64")} if number % 2 else {}

    def read(self, paths, start, stop):
        self.is_open = True
        rows = 1000 * self.number + np.arange(start, stop)
        return {path: Column(rows.astype(self.schema[path].dtype)) for path in paths}

    def release(self):
        self.is_open = False


def view_of(episodes, tables):
    schema = tables[1].schema | {"infos/odd": ColumnType("int64", masked=True)}
    return View(tables, schema, *map(np.array, zip(*episodes)))


# An episode is its table, its row there, its first step there, and its length.
EPISODES = st.lists(
    st.tuples(st.integers(0, 6), st.integers(0, 9), st.integers(0, 30), st.integers(1, 6)),
    min_size=1,
    max_size=12,
)


@settings(max_examples=150)
@given(EPISODES, st.integers(1, 9), st.data())
def test_episodes_in_any_order_read_as_if_they_lay_end_to_end(episodes, block_rows, data):
    tables = [Numbered(number) for number in range(7)]
    whole = view_of(episodes, tables)
    expected = [1000 * t + first + step for t, _, first, count in episodes for step in range(count)]
    start = data.draw(st.integers(0, len(expected)))
    stop = data.draw(st.integers(start, len(expected)))
    assert whole.read_steps(start, stop)["rewards"].values.tolist() == expected[start:stop]
    with mock.patch.object(view, "MAX_BLOCK_ROWS", block_rows):
        odd = whole.column("infos/odd")
        assert odd.values.tolist() == [value * (value // 1000 % 2) for value in expected]
        seeds = whole.select(slice(None, None, -1)).column("episodes/seeds").values
        assert seeds.tolist() == [1000 * table + row for table, row, *_ in episodes[::-1]]
        groups = list(whole.groups())
    assert [each for first, last in groups for each in range(first, last)] == [*range(len(whole))]
    assert sum(table.is_open for table in tables) <= view.MAX_RECENT


def test_partly_read_tables_stay_open_within_a_budget(monkeypatch):
    monkeypatch.setattr(view, "MAX_PARTLY_READ_BYTES", 30)
    monkeypatch.setattr(Numbered, "partly_read_bytes", 10)
    tables = [Numbered(number) for number in range(20)]
    whole = view_of([(number, 0, 0, 1) for number in range(20)], tables)
    whole.column("rewards")
    assert [table.number for table in tables if table.is_open] == list(range(13, 20))
    whole.release()
    assert not any(table.is_open for table in tables)


@pytest.mark.parametrize(
    ("order", "masked", "tables_read"),
    [([1, 0, 3], True, 2), ([0, 2, 3], True, 3), ([1, 3, 0], True, 3), ([1, 3, 5], False, 3)],
)
def test_narrowing_reads_until_a_mask_is_sure_to_stay(order, masked, tables_read):
    tables = [Numbered(number) for number in range(7)]
    whole = view_of([(number, 0, 0, 2) for number in order], tables)
    with mock.patch.object(view, "MAX_BLOCK_ROWS", 2):
        narrowed, _ = narrowest_dtypes(whole, spaces.Dict(), spaces.Dict())
    assert narrowed.schema["infos/odd"].masked == masked
    assert sum(table.is_open for table in tables) == tables_read
