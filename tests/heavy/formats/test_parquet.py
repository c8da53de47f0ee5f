import json

import datasets
import numpy as np
import pandas
import pyarrow.parquet
import pytest
from gymnasium import spaces

import rlrec
from rlrec.base.tree import flatten
from tests.core.commands.test_splits import SPLITS, members, with_splits
from tests.core.commands.test_step_tasks import labels, tasks_of
from tests.core.formats.support import NESTED, assert_same, record, steps_of, without_finals
from tests.support import robot

READERS = {
    "pyarrow": lambda path: pyarrow.parquet.read_table(path).to_pylist(),
    "pandas": lambda path: pandas.read_parquet(path).to_dict("records"),
    "datasets": lambda path: list(
        datasets.Dataset.from_parquet(str(path), cache_dir=str(path.parent / "cache"))
    ),
}


def as_lists(value):
    return [*map(as_lists, value)] if isinstance(value, list | np.ndarray) else value


@pytest.mark.parametrize("reader", READERS)
def test_every_row(tmp_path, monkeypatch, reader):
    observations = spaces.Dict({"parts": NESTED, "say": spaces.Text(4)})
    dataset = record(tmp_path / "in.h5", observations)
    monkeypatch.setattr("rlrec.datasets.view.MAX_BLOCK_ROWS", 7)
    rlrec.export(dataset, tmp_path / "out.parquet", format="parquet")
    rows = READERS[reader](tmp_path / "out.parquet")
    for row, (episode, t, step) in zip(rows, steps_of(dataset), strict=True):
        assert (row["episode"], row["step"], row["seed"]) == (episode.index, t, episode.seed)
        for name, value in step._asdict().items():
            for path, leaf in flatten(value, name).items():
                found = json.loads(row[path]) if path == "info/word" else as_lists(row[path])
                assert_same(found, leaf)
        assert (row["info/rare"] is None) == (t != 1)


@pytest.mark.parametrize("reader", READERS)
def test_what_is_unknown_is_null(tmp_path, reader):
    rlrec.export(without_finals(tmp_path), tmp_path / "out.parquet", format="parquet")
    rows = READERS[reader](tmp_path / "out.parquet")
    following = [as_lists(row["next_observation"]) for row in rows]
    assert following == [[2], [3], None, [5], None, None, [8], None]
    assert all(pandas.isna(row["seed"]) for row in rows)


def test_splits_and_changing_tasks_come_back(tmp_path):
    split = with_splits(robot.record(tmp_path / "in.h5", False), tmp_path / "split.h5", SPLITS)
    dataset = rlrec.transform(split, tmp_path / "both.h5", map=lambda e: {"tasks": labels(e)})
    assert (
        "tasks" not in rlrec.export(dataset, tmp_path / "o.parquet", format="parquet")["left_out"]
    )
    stored = pandas.read_parquet(tmp_path / "o.parquet")
    assert stored["task"].tolist() == np.concatenate(tasks_of(dataset)).tolist()
    back = rlrec.import_dataset(tmp_path / "o.parquet", tmp_path / "back.h5")
    assert (tasks_of(back), members(back)) == (tasks_of(dataset), SPLITS)
