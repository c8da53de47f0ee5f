"""Exports to trainers that assume actions from -1 to 1."""

from dataclasses import replace

import h5py
import numpy as np
import pytest
from gymnasium import spaces

import rlrec
from rlrec.datasets.manifest import ATTRIBUTE, Manifest
from tests.core.formats.support import IMAGE, counting, quietly, record, write_flat


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    path = tmp_path_factory.mktemp("range") / "wide.h5"
    return record(path, IMAGE, spaces.Box(-2, 2, (2,)), episodes=3)


def exported_actions(path):
    with h5py.File(path) as file:
        return file["data/demo_0/actions"][:]


@pytest.mark.parametrize("format", ["d3rlpy", "dreamer", "pl-dreamer", "robomimic"])
def test_other_bounds_are_refused(wide, tmp_path, format):
    with pytest.raises(rlrec.RlrecError, match=r"-2 and 2.*--filter scale-actions.*--raw-actions"):
        rlrec.export(wide, tmp_path / "out", format=format)
    assert not list(tmp_path.iterdir())
    result = rlrec.export(wide, tmp_path / "out", format=format, raw_actions=True)
    assert result["digest"] == wide.digest


def test_either_choice_gives_its_actions(wide, tmp_path):
    rlrec.export(wide, tmp_path / "raw.h5", format="robomimic", raw_actions=True)
    rlrec.export(wide, tmp_path / "unit.h5", format="robomimic", filters=["scale-actions"])
    np.testing.assert_array_equal(exported_actions(tmp_path / "raw.h5"), wide[0].actions)
    np.testing.assert_array_equal(exported_actions(tmp_path / "unit.h5"), wide[0].actions / 2)
    with pytest.raises(rlrec.UsageError, match="--raw-actions is for d3rlpy"):
        rlrec.export(wide, tmp_path / "out.npz", format="npz", raw_actions=True)


@pytest.mark.parametrize("last", [-1.0, -1.5])
def test_unknown_bounds_go_by_the_actions(tmp_path, last):
    arrays = counting(2, actions=[[0.5], [last]], terminals=[0, 1], timeouts=[0, 0])
    dataset = rlrec.import_dataset(write_flat(tmp_path / "in.npz", **arrays), tmp_path / "in.h5")
    if last == -1:
        rlrec.export(dataset, tmp_path / "out.h5", format="robomimic")
        assert exported_actions(tmp_path / "out.h5").tolist() == [[0.5], [-1.0]]
        return
    with pytest.raises(rlrec.RlrecError, match=r"size of 1.5. Add --raw-actions") as caught:
        rlrec.export(dataset, tmp_path / "out.h5", format="robomimic")
    assert "scale-actions" not in str(caught.value)


def test_data_goes_back_to_its_own_format_as_it_is(wide, tmp_path):
    rlrec.export(wide, tmp_path / "raw.h5", format="robomimic", raw_actions=True)
    found = quietly(rlrec.import_dataset, tmp_path / "raw.h5", tmp_path / "in.h5")
    rlrec.export(found, tmp_path / "again.h5", format="robomimic")
    np.testing.assert_array_equal(exported_actions(tmp_path / "again.h5"), wide[0].actions)
    with pytest.raises(rlrec.RlrecError, match="--raw-actions"):
        rlrec.export(found, tmp_path / "other", format="dreamer")

    with h5py.File(found.path, "r") as file:
        manifest = Manifest.from_text(file.attrs[ATTRIBUTE], found.path)
    found.close()
    as_of_0_2 = [{k: v for k, v in each.items() if k != "origin"} for each in manifest.sources]
    with h5py.File(found.path, "r+") as file:
        file.attrs[ATTRIBUTE] = replace(manifest, sources=as_of_0_2).to_text()
    rlrec.export(found.path, tmp_path / "older.h5", format="robomimic")
    np.testing.assert_array_equal(exported_actions(tmp_path / "older.h5"), wide[0].actions)


def test_other_actions_have_the_same_bounds(wide, tmp_path):
    def label(episode):
        return {"extras/expert": episode.actions / 4, "extras/one": episode.actions[:, 0]}

    def export(column, **options):
        keys = [f"action=extras/{column}", "taken=actions"]
        rlrec.export(dataset, tmp_path / "out.h5", format="robomimic", keys=keys, **options)

    dataset = rlrec.transform(wide, tmp_path / "in.h5", map=label)
    with pytest.raises(rlrec.RlrecError, match="bounds of extras/expert are -2 and 2"):
        export("expert")
    with pytest.raises(rlrec.RlrecError, match="Drop --filter scale-actions"):
        export("one", filters=["scale-actions"])
    export("expert", filters=["scale-actions"])
    np.testing.assert_array_equal(exported_actions(tmp_path / "out.h5"), wide[0].actions / 8)


def test_only_the_files_own_actions_go_back_unasked(wide, tmp_path):
    rlrec.export(wide, tmp_path / "raw.h5", format="robomimic", raw_actions=True)
    with h5py.File(tmp_path / "raw.h5", "r+") as file:
        for demo in file["data"].values():
            demo["copy"] = demo["actions"][:]
    found = quietly(rlrec.import_dataset, tmp_path / "raw.h5", tmp_path / "in.h5")
    changed = rlrec.transform(found, tmp_path / "t.h5", map=lambda e: {"actions": e.actions * 9})
    for dataset, keys in (found, ["action=extras/copy"]), (changed, []):
        with pytest.raises(rlrec.RlrecError, match="--raw-actions"):
            rlrec.export(dataset, tmp_path / "out.h5", format="robomimic", keys=keys)
