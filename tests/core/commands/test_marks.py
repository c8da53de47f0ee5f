"""`select --marks`, with files as the viewer writes them and as people edit them."""

import json

import numpy as np
import pytest

import rlrec
from rlrec.datasets.dataset import contents_of
from rlrec.datasets.marks import Mark, MarksFile, TaskStretch
from tests.support.shell import run

MARKS = {
    0: Mark("keep", (2, 8), (TaskStretch(0, 5, "schiebe über"), TaskStretch(4, 6, "halt"))),
    1: Mark("drop"),
    3: Mark(None, (0, 4)),
}


@pytest.fixture
def pole(tmp_path):
    return rlrec.collect("CartPole-v1", tmp_path / "pole.h5", episodes=5, task="balance")


@pytest.fixture
def marks(pole, tmp_path):
    file = MarksFile(tmp_path / "marks.json", contents_of(pole))
    for episode, mark in MARKS.items():
        file.save(episode, mark)
    return file.path


def test_marks_drop_trim_and_label(pole, marks, out):
    run("select", pole.path, "--marks", marks, "-o", out)
    clean = rlrec.open(out)
    for new, old in zip(clean, [pole[0][2:8], pole[2], pole[3][:4], pole[4]], strict=True):
        np.testing.assert_array_equal(new.next_observations, old.next_observations)
    assert list(clean[0].tasks) == ["schiebe über"] * 2 + ["halt"] * 2 + ["balance"] * 2
    assert [each.task for each in clean] == ["schiebe über", *["balance"] * 3]
    assert rlrec.verify(clean, replay=True)["ok"]


def test_the_other_options_see_the_marked_episodes(pole, marks, tmp_path):
    def seeds(**options):
        chosen = rlrec.select(pole, tmp_path / "out.h5", marks=marks, overwrite=True, **options)
        return [pole.seeds.tolist().index(seed) for seed in chosen.seeds]

    assert seeds(only_kept=True) == seeds(task="halt") == [0]
    assert seeds(max_length=6) == [0, 3]
    assert seeds(episodes="1,2") == [2]
    assert seeds(episodes="0", invert=True) == [2, 3, 4]


def test_marks_fit_a_dataset_that_was_converted_or_has_grown(marks, tmp_path):
    grown = rlrec.collect("CartPole-v1", tmp_path / "more.zarr", episodes=8)
    assert len(rlrec.select(grown, tmp_path / "out.h5", marks=marks)) == 7


def test_marks_for_other_data_are_refused(pole, marks, tmp_path):
    others = (
        rlrec.collect("CartPole-v1", tmp_path / "seed.h5", episodes=5, seed=1),
        rlrec.select(pole, tmp_path / "fewer.h5", episodes=":3"),
        rlrec.select(pole, tmp_path / "clean.h5", marks=marks),
        rlrec.transform(pole, tmp_path / "paid.h5", map=lambda e: {"rewards": 2 * e.rewards}),
    )
    for other in others:
        with pytest.raises(rlrec.RlrecError, match=r"made for other data \(pole.h5\)"):
            rlrec.select(other, tmp_path / "out.h5", marks=marks)
    assert not (tmp_path / "out.h5").exists()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_an_editor_saved(encoding, pole, marks, tmp_path):
    found = json.loads(marks.read_bytes())
    found["episodes"].append({"episode": 4, "verdict": "drop"})
    marks.write_text(json.dumps(found, indent=2, ensure_ascii=False), encoding, newline="\r\n")
    clean = rlrec.select(pole, tmp_path / "out.h5", marks=marks)
    assert (len(clean), clean[0].task) == (3, "schiebe über")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"drop"', '"delete"', "episode 1 is wrong: its verdict"),
        ('"trim": [0, 4]', '"trim": [4, 4000]', r"\[4, 4000\] is not a start and a later stop"),
        ('"trim": [0, 4]', '"trims": [0, 4]', "Did you mean trim"),
        ('"episode": 3', '"episode": 1', "two marks for episode 1"),
        ('"episode": 3', '"episode": "3"', "needs an index"),
        ('"trim": [0, 4]', '"trim": [true, 4]', "not a start"),
        ('"halt"', "7", "printable text"),
        ("\n]", ",\n]", "not valid JSON"),
        ("rlrec_marks", "other", "not a file of marks"),
    ],
)
def test_a_mistake_in_the_file_is_named(old, new, message, pole, marks, tmp_path):
    marks.write_bytes(marks.read_bytes().replace(old.encode(), new.encode()))
    with pytest.raises(rlrec.UsageError, match=message):
        rlrec.select(pole, tmp_path / "out.h5", marks=marks)


def test_an_empty_file_takes_marks_but_has_none_to_apply(pole, tmp_path):
    (path := tmp_path / "new.json").touch()
    with pytest.raises(rlrec.UsageError, match="There are no marks"):
        rlrec.select(pole, tmp_path / "out.h5", marks=path)
    MarksFile(path, contents_of(pole)).save(0, Mark("drop"))
    assert len(rlrec.select(pole, tmp_path / "out.h5", marks=path)) == 4


def test_two_viewers_keep_each_others_marks(pole, marks):
    first, second = (MarksFile(marks, contents_of(pole)) for _ in range(2))
    first.save(2, Mark("drop"))
    second.save(4, Mark("keep"))
    first.save(1, Mark())
    assert [each["episode"] for each in json.loads(marks.read_bytes())["episodes"]] == [0, 2, 3, 4]
