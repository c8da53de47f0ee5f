"""Exports as robomimic reads them, and imports of what it and ManiSkill wrote."""

import json

import h5py
import numpy as np
import pytest
import torch
from robomimic.algo import algo_factory
from robomimic.config import config_factory
from robomimic.utils import file_utils, obs_utils, train_utils
from robomimic.utils.dataset import SequenceDataset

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
    found = rlrec.import_dataset(folder / "low_dim.hdf5", tmp_path / "out.h5")
    assert endings(found) == [(length, True, False, False) for length in truth["lengths"]]
    assert_same(joined(found, "actions"), truth["actions"])
    assert_same(joined(found, "extras")["states"], truth["states"])
    seen = joined(found, "observations")["robot0_eef_pos"]
    np.testing.assert_allclose(seen, truth["observations/robot0_eef_pos"], atol=1e-3)
    assert (found.meta["fps"], found[0].splits) == (2, ("train",))

    rlrec.export(found, tmp_path / "back.hdf5", format="robomimic")
    assert_same_files(tmp_path / "back.hdf5", folder / "low_dim.hdf5")


def everything_in(path):
    """Each array and attribute under `data` with its dtype, and the members of each mask."""
    found = {}

    def note(name, member):
        values = {f"{name}@{key}": value for key, value in member.attrs.items()}
        if isinstance(member, h5py.Dataset):
            values[name] = np.sort(member[()]) if name.startswith("mask/") else member[()]
        for key, value in values.items():
            array = np.asarray(value)
            found[key] = array.dtype.kind in "biuf" and array.dtype, array.shape, array.tolist()

    with h5py.File(path) as file:
        file.visititems(note)
    return found


def assert_same_files(found, wanted):
    found, wanted = everything_in(found), everything_in(wanted)
    assert found.keys() == wanted.keys()
    assert [name for name in wanted if found[name] != wanted[name]] == []


def test_import_of_robosuites_states_alone(unpack, tmp_path):
    folder, truth = unpack("robomimic-0.3.0")
    found = quietly(rlrec.import_dataset, folder / "demo.hdf5", tmp_path / "out.h5")
    assert_same(joined(found, "observations"), truth["states"])
    rlrec.export(found, tmp_path / "back.hdf5", format="robomimic")
    assert_same_files(tmp_path / "back.hdf5", folder / "demo.hdf5")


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


def write_demos(path, tool, seed):
    """A file as `tool` lays it out, with a seeded choice of what may differ among such files."""
    rng, has_obs = np.random.default_rng(seed), tool not in ("robosuite", "bare Isaac Lab")
    names = [f"demo_{number}" for number in ([0, 1, 2, 3], [1, 2, 9, 10], [0, 1, 2, 3])[seed]]
    with h5py.File(path, "w") as file:
        data, total = file.create_group("data"), 0
        data.attrs["env_args"] = json.dumps({"env_name": "Lift", "type": 1, "env_kwargs": {}})
        for index, name in enumerate(names):
            demo, steps = data.create_group(name), int(rng.integers(3, 7))
            demo["actions"] = 2 * rng.normal(size=(steps, 3)).astype(["f4", "f8"][seed % 2])
            seen = {
                "pos": rng.normal(size=(steps + 1, 2)),
                "token": rng.integers(9, size=steps + 1),
            }
            seen["view_image"] = rng.integers(255, size=(steps + 1, 16, 16, 3), dtype="u1")
            if has_obs:
                demo.update({f"obs/{key}": rows[:-1] for key, rows in seen.items()})
            if tool != "robosuite":
                demo.attrs["num_samples"], total = steps, total + steps
            if "Isaac" in tool:
                for key in "articulation/robot/joint_position", "rigid_object/cube/root_pose":
                    states = rng.normal(size=(steps + 1, 4)).astype("f4")
                    demo[f"initial_state/{key}"], demo[f"states/{key}"] = states[:1], states[1:]
                demo["processed_actions"] = rng.normal(size=(steps, 4)).astype("f4")
                demo.attrs.update(success=bool(index % 2), **({"seed": index} if seed else {}))
                continue
            width = 5 + index * (seed == 1 and has_obs)
            more = index % 3 * (seed == 2 and tool != "LIBERO")
            demo["states"] = rng.normal(size=(steps + more * has_obs, width))
            demo.attrs["model_file"] = f"<mujoco model='größe {index}'/>"
            if tool == "robosuite":
                continue
            done_from = steps - [1, index % 2, 2 + index][seed]
            dones = np.arange(steps) >= done_from
            demo["dones"] = dones.astype("u1" if tool == "LIBERO" else "i8")
            demo["rewards"] = dones.astype("u1") if tool == "LIBERO" else rng.random(steps, "f4")
            if tool == "LIBERO":
                demo["robot_states"] = rng.normal(size=(steps, 9))
                demo.attrs["init_state"] = demo["states"][0]
                continue
            if seed != 1:
                demo.update({f"next_obs/{key}": rows[1:] for key, rows in seen.items()})
            if seed:
                demo["action_dict/gripper"] = rng.normal(size=(steps, 1)).astype("f4")
                demo["score"], demo["controller_info"] = np.float32(index), np.zeros((steps, 0))
                demo.attrs["ep_meta"] = json.dumps({"layout": index, "lang": f"task {index % 2}"})
            if seed and index:
                demo["interventions"] = rng.integers(2, size=steps).astype(bool)
                demo["speeds"] = rng.random(steps)
        if tool == "LIBERO":
            data.attrs["problem_info"] = json.dumps({"language_instruction": "open the drawer"})
            data.attrs.update(bddl_file_name="libero/drawer.bddl", num_demos=4)
        if tool == "robosuite":
            del data.attrs["env_args"]
            data.attrs.update(
                env="Lift", env_info=json.dumps({"control_freq": 20}), date="1-2-2024"
            )
        else:
            data.attrs["total"] = total
        if seed != 1:
            masks = {"train": names[::2], "valid": names[1:2], "50_percent": names[:2], "none": []}
            file.update({f"mask/{key}": np.array(each, "S") for key, each in masks.items()})


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "tool", ["robomimic", "robosuite", "LIBERO", "Isaac Lab", "bare Isaac Lab"]
)
def test_a_round_trip_gives_the_same_file(tmp_path, monkeypatch, tool, seed):
    monkeypatch.setattr("rlrec.datasets.view.MAX_BLOCK_ROWS", [1000, 1000, 2][seed])
    given, back = tmp_path / "in.hdf5", tmp_path / "back.hdf5"
    write_demos(given, tool, seed)
    found = quietly(rlrec.import_dataset, given, tmp_path / "found.h5")
    rlrec.export(found, back, format="robomimic")
    assert_same_files(back, given)
    if tool in ("robosuite", "bare Isaac Lab"):  # the loader needs observations
        return
    obs_utils.initialize_obs_utils_with_obs_specs(
        {"obs": {"low_dim": ["pos"], "rgb": ["view_image"]}}
    )
    options = {"obs_keys": ["pos", "view_image"], "dataset_keys": ["actions", "rewards", "dones"]}
    if tool == "Isaac Lab":
        options["dataset_keys"] = ["actions"]
    options["filter_by_attribute"] = None if seed == 1 else "train"
    options["load_next_obs"] = tool == "robomimic" and seed != 1
    loaded = [SequenceDataset(str(path), **options) for path in (back, given)]
    assert loaded[0].demos == loaded[1].demos
    assert_same(*(tuple(each[row] for row in range(len(each))) for each in loaded))


def test_extras_and_infos_go_where_key_puts_them(demos, tmp_path):
    relabelled = rlrec.transform(
        demos, tmp_path / "in.h5", map=lambda episode: {"extras/expert": episode.actions * 3}
    )
    keys = ["obs/joints=infos/qpos", "taken=actions", "action=extras/expert"]
    options = {"format": "robomimic", "keys": keys}
    with pytest.raises(rlrec.RlrecError, match="--raw-actions"):
        rlrec.export(relabelled, tmp_path / "out.hdf5", **options)
    rlrec.export(relabelled, tmp_path / "out.hdf5", raw_actions=True, **options)
    with h5py.File(tmp_path / "out.hdf5") as file:
        for episode, demo in zip(demos, file["data"].values(), strict=True):
            assert_same(
                (demo["taken"][:], demo["actions"][:]), (episode.actions, episode.actions * 3)
            )
            for group in "obs", "next_obs":
                assert_same(demo[f"{group}/joints"][:], demo[f"{group}/flat"][:, :2])
