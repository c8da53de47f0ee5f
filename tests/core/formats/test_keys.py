"""Infos, extras and other actions in a robot export, read from Diffusion Policy's arrays."""

import numpy as np
import pytest
import zarr
from gymnasium import spaces

import rlrec
from tests.core.formats import support
from tests.core.formats.support import assert_same
from tests.support import robot
from tests.support.robot import joined

STAMP = 2**60 + 1


def annotated(episode):
    steps = np.arange(len(episode))
    return {
        "extras/expert": -episode.actions,
        "extras/word": [f"größe {t}" for t in steps],
        "extras/score": np.ma.masked_array(steps / 2, steps == 1),
        "extras/count": np.ma.masked_array(steps, steps == 1),
        "extras/stamp": STAMP + steps,
    }


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    folder = tmp_path_factory.mktemp("keys")
    return rlrec.transform(robot.record(folder / "a.h5", False), folder / "b.h5", map=annotated)


def exported(dataset, folder, *keys):
    result = rlrec.export(dataset, folder / "out.zarr", format="diffusion-policy", keys=keys)
    data = zarr.open_group(folder / "out.zarr")["data"]
    return {name: array[:] for name, array in data.arrays()}, result


def test_an_info_goes_with_the_observation_that_it_describes(dataset, tmp_path, blocks):
    keys = "sim=infos/qpos,infos/qvel", "after=next_infos/qpos", "won=infos/success"
    data, result = exported(dataset, tmp_path, *keys)
    assert_same(data["sim"], data["state"])
    assert_same(data["after"], joined(dataset, "next_observations")[:, :2])
    assert_same(data["won"][:, 0], joined(dataset, "infos")["success"])
    assert not [path for path in result["left_out"] if "infos" in path]


def test_extras_stay_in_their_rows_with_text_and_gaps(dataset, tmp_path, blocks):
    data, _ = exported(dataset, tmp_path, *(f"{k}=extras/{k}" for k in ("word", "score", "stamp")))
    steps = np.concatenate([np.arange(length) for length in dataset.lengths])
    assert data["word"].tolist() == [f"größe {t}" for t in steps]
    assert_same(data["score"][:, 0], np.where(steps == 1, np.nan, steps / 2))
    assert data["stamp"][:, 0].tolist() == (STAMP + steps).tolist()


@pytest.mark.parametrize("keeps_taken", [False, True])
def test_other_actions_take_the_place_of_those_taken(dataset, tmp_path, keeps_taken):
    keys = ["action=extras/expert", "taken=actions"] if keeps_taken else ["action=extras/expert"]
    data, result = exported(dataset, tmp_path, *keys)
    assert_same(data["action"], -joined(dataset, "actions"))
    assert ("actions" in result["left_out"]) != keeps_taken
    assert not keeps_taken or (data["taken"] == -data["action"]).all()


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("count=extras/count", "lacks some rows. Fill them"),
        ("action=extras/score", "lacks some rows"),
        ("action=extras/word", "is text"),
        ("both=extras/stamp,extras/expert", "would be rounded.*--key NAME=extras/stamp"),
        ("state/inner=extras/expert", "that name is taken"),
        ("x=extras/expret", "no column 'extras/expret'.*extras/expert"),
    ],
)
def test_what_a_format_cannot_hold_is_refused(dataset, tmp_path, key, message):
    with pytest.raises(rlrec.RlrecError, match=message):
        exported(dataset, tmp_path, key)


def test_large_whole_numbers_stay_out_of_a_state_of_floats(tmp_path):
    parts = {"arm": support.VECTOR, "stamp": spaces.Box(STAMP, STAMP + 10**6, (1,), np.int64)}
    dataset = support.record(tmp_path / "in.h5", spaces.Dict(parts))
    data, _ = exported(dataset, tmp_path)
    seen = joined(dataset, "observations")
    assert (data["stamp"].tolist(), data["state"].shape[1]) == (seen["stamp"].tolist(), 2)
