"""The splits of a dataset, and those that an export is given."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import rlrec
from rlrec.datasets.contents import load
from rlrec.formats.exporting.job import ExportOptions, Job
from rlrec.formats.exporting.splits import disjoint_splits, splits_to_write
from tests.core.formats.support import quietly
from tests.support import robot

SPLITS = {"train": [0, 1, 2, 3], "valid": [3, 4], "a/b": [1, 5]}


def with_splits(dataset, path, splits, root="episodes/splits"):
    """Returns the dataset with these splits, by way of its npz export."""
    rlrec.export(dataset, flat := path.with_suffix(".npz"), format="npz")
    with np.load(flat) as file:
        arrays = dict(file)
    for name, indices in splits.items():
        arrays[f"{root}/{name.replace('/', '%2F')}"] = np.isin(range(len(dataset)), indices)
    np.savez(flat, **arrays)
    return rlrec.import_dataset(flat, path)


def members(dataset):
    names = {name for episode in dataset for name in episode.splits}
    return {name: [each.index for each in dataset if name in each.splits] for name in names}


def written(dataset, disjoint=False, share=None):
    options = replace(ExportOptions(), validation=share)
    job = Job("any", load(dataset.path), [], None, options, None, None)
    splits = disjoint_splits(job, "val") if disjoint else splits_to_write(job, 0.1, "val")
    return {name: each.tolist() for name, each in splits.items()}


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return robot.record(tmp_path_factory.mktemp("plain") / "plain.h5", cameras=False)


@pytest.fixture(scope="module")
def split(plain, tmp_path_factory):
    return with_splits(plain, tmp_path_factory.mktemp("split") / "split.h5", SPLITS)


def test_they_are_read_counted_and_selected(plain, split, tmp_path):
    assert members(split) == SPLITS
    assert rlrec.inspect(split)["splits"] == {"train": 4, "valid": 2, "a/b": 2}
    assert rlrec.verify(split)["ok"]
    valid = rlrec.select(split, tmp_path / "valid.h5", split="valid")
    assert valid.seeds.tolist() == plain.seeds[3:5].tolist()
    with pytest.raises(rlrec.UsageError, match="no split 'test'. It has train, valid"):
        rlrec.select(split, tmp_path / "test.h5", split="test")


def test_commands_keep_them(plain, split, tmp_path):
    changed = rlrec.transform(split, tmp_path / "changed.h5", map=lambda episode: {"task": "go"})
    again = rlrec.replay(split, tmp_path / "again.h5", trust_code=True)
    joined = quietly(rlrec.concat, [split, plain], tmp_path / "joined.h5")
    assert members(changed) == members(again) == members(joined) == SPLITS
    assert rlrec.verify(joined)["ok"]
    assert written(joined)["train"] == [0, 1, 2, 3, *range(6, 12)]


def test_they_come_back_from_minari_and_from_a_padded_batch(split, tmp_path):
    quietly(rlrec.export, split, tmp_path / "out-v0", format="minari", trust_code=True)
    rlrec.pad(split, tmp_path / "out.npz")
    for name in ("out-v0", "out.npz"):
        assert members(rlrec.import_dataset(tmp_path / name, tmp_path / f"{name}.h5")) == SPLITS


def test_an_export_is_given_the_datasets_own(split):
    assert written(split) == {"train": [0, 1, 2, 3], "val": [3, 4], "a/b": [1, 5]}
    assert written(split, disjoint=True) == {"train": [0, 1, 2], "val": [3, 4], "a/b": [5]}


def test_a_new_draw_is_spread_over_the_tasks_and_leaves_test_episodes_out(tmp_path):
    sources = [{"task": "often", "weight": 8}, {"task": "rare", "weight": 1}]
    dataset = rlrec.collect("CartPole-v1", tmp_path / "d.h5", sources=sources, episodes=90)
    tasks = [dataset[index].task for index in written(dataset, share=0.2)["val"]]
    assert (tasks.count("often"), tasks.count("rare")) == (16, 2)
    own = {"test": list(range(10)), "half_train": list(range(50))}
    drawn = written(with_splits(dataset, tmp_path / "own.h5", own), share=0.5)
    assert drawn.keys() == {"train", "val", "test"}
    assert sorted(drawn["train"] + drawn["val"]) == list(range(10, 90))


def test_one_task_gives_the_draw_that_earlier_releases_gave(tmp_path):
    dataset = rlrec.collect("CartPole-v1", tmp_path / "d.h5", episodes=30)
    assert written(dataset)["val"] == sorted(np.random.RandomState(0).permutation(30)[:3])


def test_the_masks_that_release_0_2_kept_as_reset_infos_are_splits():
    old = rlrec.open(Path(__file__).parents[2] / "data/masks-2.h5")
    assert members(old) == {"train": [0, 2], "valid": [1]}
    assert written(old) == {"train": [0, 2], "val": [1]}


def in_ogbenchs_files(dataset, path, **options):
    """Returns the indices of the episodes in the training file and in its twin."""
    rlrec.export(dataset, path, format="ogbench", raw_actions=True, **options)
    firsts = [episode.observations[0].tolist() for episode in dataset]
    files = (np.load(each)["observations"].tolist() for each in (path, f"{path}"[:-4] + "-val.npz"))
    return [[index for index, first in enumerate(firsts) if first in rows] for rows in files]


@pytest.fixture(scope="module")
def poles(tmp_path_factory):
    return rlrec.collect("CartPole-v1", tmp_path_factory.mktemp("poles") / "d.h5", episodes=6)


@pytest.mark.parametrize(
    "splits",
    [
        {"train": [0, 1, 2, 3], "val_seen": [4], "valUnseen": [5]},
        {"Training": range(6), "Valid": [4, 5]},
        {"fold1_train": [0, 1, 2, 3], "fold1_valid": [4, 5], "train_val": range(6)},
        {"validation": [4, 5], "better": [0, 4]},
    ],
)
def test_no_held_out_episode_is_trained_on(poles, tmp_path, splits):
    dataset = with_splits(poles, tmp_path / "in.h5", splits)
    assert in_ogbenchs_files(dataset, tmp_path / "out.npz") == [[0, 1, 2, 3], [4, 5]]
    assert written(dataset, share=0.5).keys() - {"better"} == {"train", "val"}


@pytest.mark.parametrize(
    ("more", "advice"), [({"test_unseen": [4, 5]}, "--split test_unseen"), ({}, "--validation")]
)
def test_ogbench_has_no_place_for_other_episodes(poles, tmp_path, more, advice):
    dataset = with_splits(poles, tmp_path / "in.h5", {"train": [0, 1, 2], "valid": [3]} | more)
    with pytest.raises(rlrec.RlrecError, match=advice):
        in_ogbenchs_files(dataset, tmp_path / "out.npz")


@pytest.mark.parametrize(("format", "name"), [("npz", "out.npz"), ("minari", "out-v0")])
def test_a_new_draw_keeps_the_names_where_a_format_has_none(poles, tmp_path, format, name):
    own = {"training": [0, 1, 2], "validation": [3], "test": [4, 5]}
    dataset = with_splits(poles, tmp_path / "in.h5", own)
    rlrec.export(dataset, tmp_path / name, format=format, validation=0.5)
    found = members(rlrec.import_dataset(tmp_path / name, tmp_path / "back.h5"))
    assert {name: len(each) for name, each in found.items()} == dict.fromkeys(own, 2)
