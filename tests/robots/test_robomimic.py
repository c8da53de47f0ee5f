"""Exports as robomimic reads them, and imports of what it and ManiSkill wrote."""

import h5py
import numpy as np
import pytest
import torch
from robomimic.algo import algo_factory
from robomimic.config import config_factory
from robomimic.utils import file_utils, obs_utils, train_utils

import rlrec
from tests.core.formats.support import assert_same, endings, quietly
from tests.support.robot import assert_holds, joined

KEYS = ["flat", "top_image", "wrist_image"]


@pytest.fixture
def config(demos, tmp_path):
    rlrec.export(demos, tmp_path / "out.hdf5", format="robomimic", validation=0.3)
    config = config_factory("bc")
    with config.values_unlocked():
        config.train.data = str(tmp_path / "out.hdf5")
        config.train.hdf5_filter_key, config.train.hdf5_validation_filter_key = "train", "valid"
        config.train.hdf5_load_next_obs, config.train.hdf5_cache_mode = True, "low_dim"
        config.experiment.validate = True
        config.observation.modalities.obs.low_dim = KEYS[:1]
        config.observation.modalities.obs.rgb = KEYS[1:]
    obs_utils.initialize_obs_utils_with_config(config)
    return config


def test_a_batch_of_its_loader_equals_the_rows(demos, config):
    def named(seen):
        return dict(zip(KEYS, (seen["state"], seen["pixels"]["top"], seen["pixels"]["wrist"])))

    train, valid = train_utils.load_data_for_training(config, KEYS)
    assert (len(train.demos), len(valid.demos)) == (4, 2)
    assert sorted(train.demos + valid.demos) == [f"demo_{number}" for number in range(6)]
    for loaded in (train, valid):
        (batch,) = torch.utils.data.DataLoader(loaded, len(loaded))
        episodes = [demos[int(name.removeprefix("demo_"))] for name in loaded.demos]
        steps = [episode[t] for episode in episodes for t in range(len(episode))]
        assert len(steps) == len(loaded)
        for row, step in enumerate(steps):
            for group, seen in (("obs", step.observation), ("next_obs", step.next_observation)):
                assert_same({key: batch[group][key][row, 0].numpy() for key in KEYS}, named(seen))
            found = tuple(batch[name][row, 0].numpy() for name in ("actions", "rewards", "dones"))
            assert_same(found, (step.action, step.reward, step.terminated or step.truncated))
    assert file_utils.get_env_metadata_from_dataset(config.train.data)["type"] == 2


def test_robomimic_trains_on_it(config):
    shapes = file_utils.get_shape_metadata_from_dataset(config.train.data, KEYS)
    model = algo_factory("bc", config, shapes["all_shapes"], shapes["ac_dim"], torch.device("cpu"))
    train, _ = train_utils.load_data_for_training(config, KEYS)
    loader = torch.utils.data.DataLoader(train, len(train))
    losses = [train_utils.run_epoch(model, loader, n, num_steps=1)["Loss"] for n in range(5)]
    assert losses[-1] < losses[0]


def test_import_of_what_robomimic_wrote_and_the_way_back(unpack, tmp_path):
    folder, truth = unpack("robomimic-0.3.0")
    with pytest.warns(rlrec.RlrecWarning, match="dones"):
        found = rlrec.import_dataset(folder / "low_dim.hdf5", tmp_path / "out.h5")
    assert endings(found) == [(length, True, False, False) for length in truth["lengths"]]
    assert_same(joined(found, "actions"), truth["actions"])
    assert_same(joined(found, "extras")["states"], truth["states"])
    seen = joined(found, "observations")["robot0_eef_pos"]
    np.testing.assert_allclose(seen, truth["observations/robot0_eef_pos"], atol=1e-3)
    assert (found.meta["fps"], found[0].reset_info["mask"]) == (2, {"train": True, "valid": False})

    rlrec.export(found, tmp_path / "back.hdf5", format="robomimic")
    with h5py.File(folder / "low_dim.hdf5") as wanted, h5py.File(tmp_path / "back.hdf5") as back:
        assert dict(back["data"].attrs) == dict(wanted["data"].attrs)
        for own, demo in zip(back["data"].values(), wanted["data"].values(), strict=True):
            assert dict(own.attrs) == dict(demo.attrs)
            nested = [f"{group}/{key}" for group in ("obs", "next_obs") for key in demo[group]]
            for name in ("actions", "rewards", "states", *nested):
                assert_same(own[name][:], demo[name][:])


def test_import_of_robosuites_states_alone(unpack, tmp_path):
    folder, truth = unpack("robomimic-0.3.0")
    found = quietly(rlrec.import_dataset, folder / "demo.hdf5", tmp_path / "out.h5")
    assert_same(joined(found, "observations"), truth["states"])


def test_import_of_what_maniskill_wrote(unpack, tmp_path):
    folder, truth = unpack("mani_skill-3.0.1")
    found = rlrec.import_dataset(folder / "trajectory.h5", tmp_path / "out.h5")
    assert_holds(found, truth)
    assert [episode.seed for episode in found] == truth["seeds"].tolist()
    assert found.meta["env_info"]["env_id"] == "PickCube-v1"
    assert_same(joined(found, "infos")["success"], truth["success"])
    cube = "env_states/actors/cube"
    assert_same(found[0].reset_info["env_states"]["actors"]["cube"], truth[cube][0])
    assert_same(found[0].infos["env_states"]["actors"]["cube"][:-1], truth[cube][1 : len(found[0])])

    (folder / "none.json").unlink()
    with pytest.warns(rlrec.RlrecWarning, match="no none.json beside"):
        bare = rlrec.import_dataset(folder / "none.h5", tmp_path / "bare.h5")
    assert_same(joined(bare, "observations")["actors"]["cube"], truth[cube])
