"""What old releases of other tools saved imports as those releases read it."""

import json
import shutil
from pathlib import Path

import gymnasium
import h5py
import numpy as np
import pytest

import rlrec
from rlrec.base.tree import flatten
from tests.core.formats.support import quietly

ARCHIVES = sorted(Path(__file__).with_name("old_releases").glob("*.zip"))
LAYOUTS = {
    "minari": "a dataset of Minari",
    "d3rlpy": "d3rlpy 1's dump",
    "imitation": "imitation's trajectories",
    "stable_baselines": "Stable Baselines' expert file",
    "stable_baselines3": "Stable-Baselines3's replay buffer",
}


def unpacked(name, folder):
    shutil.unpack_archive(ARCHIVES[0].with_name(f"{name}.zip"), folder)
    return json.loads((folder / "expected.json").read_text())


@pytest.mark.parametrize("name", [each.stem for each in ARCHIVES])
def test_the_episodes_are_those_that_the_tool_reads(tmp_path, name):
    for number, (source, episodes) in enumerate(unpacked(name, tmp_path).items()):
        told = {"unknown_ends": "truncated"} if name.startswith("stable_baselines-") else {}
        output = tmp_path / f"{number}.h5"
        dataset = quietly(rlrec.import_dataset, tmp_path / source, output, **told)
        assert LAYOUTS[name.split("-")[0]] in dataset.manifest["history"][0]["inputs"][0]["layout"]
        assert rlrec.verify(dataset)["problems"] == []
        for ours, theirs in zip(dataset, episodes, strict=True):
            flags = ours.terminateds[-1], ours.truncateds[-1]
            assert flags == (theirs["terminated"], theirs["truncated"])
            assert ours.rewards.tolist() == np.ravel(theirs["rewards"]).tolist()
            assert ours.actions.ravel().tolist() == np.ravel(theirs["actions"]).tolist()
            finals = flatten(ours.final_observation, "")
            for path, rows in flatten(theirs["observations"], "").items():
                final = [] if finals[path] is None else [finals[path].tolist()]
                assert flatten(ours.observations, "")[path].tolist() + final == rows


def test_every_tool_has_a_release_here():
    assert {each.stem.split("-")[0] for each in ARCHIVES} == LAYOUTS.keys()


def test_minari_0_3_replays_with_the_spaces_of_its_environment(tmp_path):
    unpacked("minari-0.3.1", tmp_path)
    source = tmp_path / "swing-dice-v0"
    with pytest.warns(rlrec.RlrecWarning, match="--env Pendulum-v1 gives the true ones"):
        rlrec.import_dataset(source, tmp_path / "a.h5")
    dataset = rlrec.import_dataset(source, tmp_path / "b.h5", env="Pendulum-v1")
    assert dataset.action_space == gymnasium.make("Pendulum-v1").action_space
    assert dataset.manifest["sources"][0]["recipe"]["max_episode_steps"] == 14


def test_linked_episodes_whose_dataset_is_gone_or_is_none(tmp_path):
    unpacked("minari-0.4.0", tmp_path)
    (tmp_path / "pole-dice-v0").rename(tmp_path / "elsewhere")
    with pytest.raises(rlrec.RlrecError, match="pole-dice-v0, which is missing") as raised:
        rlrec.import_dataset(tmp_path / "pole-twice-v0", tmp_path / "out.h5")
    assert not isinstance(raised.value, rlrec.DamagedError)
    with h5py.File(tmp_path / "pole-twice-v0/data/main_data.hdf5", "a") as file:
        del file["episode_0"]
        file["episode_0"] = h5py.ExternalLink(str(tmp_path / "private.h5"), "/")
    with pytest.raises(rlrec.RlrecError, match="no Minari dataset and is not opened"):
        rlrec.import_dataset(tmp_path / "pole-twice-v0", tmp_path / "out.h5")
