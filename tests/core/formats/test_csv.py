"""CSV as programs and spreadsheets save it."""

import gzip

import numpy as np
import pytest

import rlrec
from rlrec.formats.containers import csv_table
from tests.core.formats.support import endings, quietly

CLEAN = """episode,obs_0,obs_1,action,reward,terminated,truncated
0,0.5,1234.5,1,1,False,False
0,-0.25,2,0,0.5,True,False
1,1e-05,3,2,-1,False,True
"""
GERMAN = CLEAN.replace(",", ";").replace(".", ",")
HEADER, *ROWS = CLEAN.splitlines()


@pytest.fixture(params=["one batch", "a batch a row"])
def load(tmp_path, request, monkeypatch):
    if request.param == "a batch a row":
        monkeypatch.setattr(csv_table, "_BATCH_CELLS", 1)

    def load(text, name="in.csv", **options):
        (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
        arguments = tmp_path / name, tmp_path / "out.h5"
        return quietly(rlrec.import_dataset, *arguments, overwrite=True, **options)

    return load


def assert_clean(dataset):
    assert dataset.column("observations").tolist() == [[0.5, 1234.5], [-0.25, 2], [1e-05, 3]]
    assert dataset.column("actions").tolist() == [1, 0, 2] and dataset.action_space.n == 3
    assert dataset.column("rewards").tolist() == [1, 0.5, -1]
    assert endings(dataset) == [(2, 1, 0, 0), (1, 0, 1, 0)]


def lists(first, second, third):
    rows = (row.split(",") for row in ROWS)
    cells = ([row[0], f'"{each}"', *row[3:]] for row, each in zip(rows, (first, second, third)))
    return "\n".join([HEADER.replace("obs_0,obs_1", "obs"), *map(",".join, cells)])


SAVED = {
    "clean": CLEAN,
    "Excel": "\ufeff" + CLEAN.replace("\n", ",,\r\n").upper() + ",,,,,,,,\r\n",
    "German": "sep=;\n" + GERMAN.replace("1234", "1.234").replace("True", "WAHR"),
    "thousands": CLEAN.replace("1234.5", '"1,234.5"').replace("-", "−"),
    "tabs": CLEAN.replace(",", "\t"),
    "title": "Run 7, as recorded,,\n\n" + CLEAN.replace(",", " , ").replace("\n0 ", "\n\n0 "),
    "pandas": "\n".join(f"{i or ''},{row}" for i, row in enumerate(CLEAN.splitlines())),
    "savetxt": "# " + CLEAN.replace("False", "0.0e+00").replace("True", "1.0e+00"),
    "points": CLEAN.replace(",1,1,", ",1.0,1.0,").replace(",0,0.5", ",0.0,0.5"),
    "brackets": CLEAN.replace("obs_0,obs_1", "obs[1],obs[2]"),
    "lists": lists("[0.5, 1234.5]", "(-0.25, 2)", "[1e-05, 3]"),
    "arrays": lists("[ 0.5\n 1234.5]", "[-0.25  2.  ]", "[1.e-05 3.e+00]"),
    "scalars": lists("[np.float32(0.5), np.float64(1234.5)]", "[-0.25, np.int64(2)]", "[1e-05, 3]"),
    "taking turns": "\n".join([HEADER, ROWS[0], ROWS[2], ROWS[1]]),
}


@pytest.mark.parametrize("text", SAVED.values(), ids=SAVED)
def test_as_it_is_saved(load, text):
    assert_clean(load(text))


def test_compressed(load):
    assert_clean(load(gzip.compress(CLEAN.encode()), "in.csv.gz"))


def test_columns_go_by_their_numbers(load):
    names = sorted(f"obs_{i}" for i in range(12))
    dataset = load(f"{','.join(names)},act,done\n{','.join(n[4:] for n in names)},0,1")
    assert dataset[0].observations.tolist() == [list(range(12))]


def test_rows_are_sorted_by_their_step(load):
    dataset = load("ep,t,obs,act,rew,done\n7,1,2,0,0,1\n3,0,5,0,0,1\n7,0,1,0,0,0")
    assert [each.observations.tolist() for each in dataset] == [[1, 2], [5]]
    assert dataset.column("extras/ep").tolist() == [7, 7, 3]


def test_other_columns_and_empty_cells(load):
    dataset = load("x,y,act,rew,done,note,n\n1,2,0,,0,ça,\n3,4,0,2,1,=1+1,5", keys=["obs=x,y"])
    assert dataset[0].observations.tolist() == [[1, 2], [3, 4]]
    assert dataset[0].rewards.tolist() == [None, 2]
    assert {key: each.tolist() for key, each in dataset[0].extras.items()} == {
        "note": ["ça", "=1+1"],
        "n": [None, 5],
    }


def test_the_text_of_a_float32_is_that_float32(load, tmp_path):
    own = rlrec.collect("CartPole-v1", tmp_path / "own.h5", episodes=2)
    lines = ["obs0,obs1,obs2,obs3,action,reward,terminal,next_obs0,next_obs1,next_obs2,next_obs3"]
    for step in (episode[t] for episode in own for t in range(len(episode))):
        cells = [*step.observation, step.action, step.reward, step.terminated]
        lines.append(",".join(map(str, [*cells, *step.next_observation])))
    dataset = load("\n".join(lines), env="CartPole-v1")
    assert dataset[0].observations.dtype == np.float32 and dataset.digest == own.digest


@pytest.mark.parametrize(
    "text, message",
    [
        (CLEAN.replace("-0.25", "#N/A"), "line 3 .*obs_0 is '#N/A'"),
        (CLEAN.replace("-0.25", ""), "line 3 .*obs_0 is empty"),
        (CLEAN.replace(",2,-1", ",2,lost"), "line 4 .*reward is 'lost'"),
        (CLEAN.replace("True,", "maybe,"), "line 3 .*terminated is 'maybe'"),
        (CLEAN + "Total,,,,0.5,,\n", "line 5 .* is empty"),
        (CLEAN.replace("1234.5", "1,234.5"), "Line 2 .* 8 cells, but there are 7 names"),
        (CLEAN.replace("obs_1", "obs_3"), "no such column numbered 1"),
        (CLEAN.replace("obs_1", "obs_0"), "several columns named 'obs_0'"),
        (CLEAN.encode("utf-16"), "CSV UTF-8"),
        ("\n".join(["1,2,3", "4,5,6"]), "no line of column names"),
        (HEADER, "holds no steps"),
        ("obs;act;done\n1.234;0;1", "line 2 .*obs is '1.234'.*decimal mark or a thousands"),
        (lists("[1 ... 2]", "[1 2]", "[1 2]"), r"line 2 .*obs is '\[1 ... 2\]'"),
        (lists("[1 2]", "[1 2 3]", "[1 2]"), "obs (is|holds lists)"),
    ],
)
def test_what_cannot_be_read_is_named(load, text, message):
    with pytest.raises(rlrec.RlrecError, match=message) as raised:
        load(text)
    assert not isinstance(raised.value, rlrec.DamagedError)
