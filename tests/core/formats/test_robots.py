"""The robot-learning formats that need no extra, read with plain h5py and zarr."""

import json
import re

import h5py
import numpy as np
import pytest
import zarr
from click.testing import CliRunner
from gymnasium import spaces

import rlrec
from rlrec.cli.main import cli
from tests.core.formats import support
from tests.core.formats.support import assert_same, endings, quietly
from tests.support import robot
from tests.support.robot import joined


@pytest.fixture(scope="module")
def demos(tmp_path_factory):
    return robot.record(tmp_path_factory.mktemp("demos") / "demos.h5")


@pytest.fixture(scope="module")
def states(tmp_path_factory):
    return robot.record(tmp_path_factory.mktemp("states") / "states.h5", cameras=False)


def test_robomimics_states_are_those_of_the_rows_own_observation(demos, tmp_path, blocks):
    rlrec.export(demos, tmp_path / "out.hdf5", format="robomimic")
    with h5py.File(tmp_path / "out.hdf5") as file:
        assert file["data"].attrs["total"] == demos.lengths.sum()
        for episode in demos:
            demo = file[f"data/demo_{episode.index}"]
            assert_same(demo["states"][:], episode.observations["state"])
            frames = episode.observations["pixels"]["top"]
            assert_same(demo["obs/top_image"][:], frames)
            following = [*frames[1:], episode.final_observation["pixels"]["top"]]
            assert_same(demo["next_obs/top_image"][:], np.array(following))
            assert json.loads(demo.attrs["ep_meta"]) == {"lang": episode.task}


def test_d4rls_states_are_too_and_come_back(states, tmp_path, blocks):
    rlrec.export(states, tmp_path / "out.hdf5", format="d4rl")
    with h5py.File(tmp_path / "out.hdf5") as file:
        for group, seen in (("infos", "observations"), ("next_infos", "next_observations")):
            assert_same(np.hstack([file[f"{group}/qpos"], file[f"{group}/qvel"]]), file[seen][:])
    back = rlrec.import_dataset(tmp_path / "out.hdf5", tmp_path / "back.h5")
    for found, wanted in zip(back, states, strict=True):
        assert_same((found.infos, found.reset_info), (wanted.infos, wanted.reset_info))


def test_states_of_d4rls_own_files_stay_in_their_rows(tmp_path):
    arrays = support.flat()
    arrays["infos/qpos"] = arrays["observations"]
    dataset = rlrec.import_dataset(
        support.write_flat(tmp_path / "in.h5", **arrays), tmp_path / "d.h5"
    )
    for name, array in (("d4rl", "infos/qpos"), ("robomimic", "data/demo_0/states")):
        options = {"format": name, "raw_actions": name == "robomimic"}
        quietly(rlrec.export, dataset, tmp_path / f"{name}.h5", **options)
        with h5py.File(tmp_path / f"{name}.h5") as file:
            assert_same(file[array][:3], arrays["observations"][:3])


def test_a_robomimic_export_comes_back(states, tmp_path, blocks):
    rlrec.export(states, tmp_path / "out.hdf5", format="robomimic", validation=0.5)
    back = rlrec.import_dataset(tmp_path / "out.hdf5", tmp_path / "back.h5")
    assert back.digest == states.digest
    assert [(each.seed, each.task) for each in back] == [(each.seed, each.task) for each in states]
    valid = rlrec.import_dataset(tmp_path / "out.hdf5", tmp_path / "valid.h5", split="valid")
    assert len(valid) == 3
    assert [e.seed for e in valid] == [e.seed for e in back if "valid" in e.splits]
    with pytest.raises(rlrec.UsageError, match="no mask 'test'. It has train, valid"):
        rlrec.import_dataset(tmp_path / "out.hdf5", tmp_path / "test.h5", split="test")


def test_a_diffusion_policy_export_comes_back(states, tmp_path, blocks):
    for _ in range(2):
        rlrec.export(states, tmp_path / "out.zarr", format="diffusion-policy", overwrite=True)
    back = rlrec.import_dataset(tmp_path / "out.zarr", tmp_path / "back.h5")
    for name in ("observations", "actions", "rewards", "terminateds", "truncateds"):
        assert_same(joined(back, name), joined(states, name))
    assert [each.task for each in back] == [each.task for each in states]
    with pytest.raises(rlrec.UsageError, match="--split is for"):
        rlrec.import_dataset(tmp_path / "out.zarr", tmp_path / "test.h5", split="test")


def test_tasks_come_back_from_flat_exports_as_text(states, tmp_path):
    rlrec.export(states, tmp_path / "out.npz", format="npz")
    back = rlrec.import_dataset(tmp_path / "out.npz", tmp_path / "back.h5")
    assert [each.task for each in back] == [each.task for each in states]


def test_import_of_isaac_labs_layout(tmp_path):
    """As its `HDF5DatasetFileHandler` and recorder terms write: states follow their step."""
    joints = "articulation/robot/joint_position"
    with h5py.File(tmp_path / "in.hdf5", "w") as file:
        env_args = {
            "env_name": "Isaac-Lift-v0",
            "type": 2,
            "sim_args": {"dt": 0.01, "decimation": 5},
        }
        file.create_group("data").attrs.update({"total": 7, "env_args": json.dumps(env_args)})
        for number, length in ((0, 4), (2, 1), (10, 2)):
            rows = np.arange(length + 1, dtype=np.float32)[:, None] + [100 * number, 0]
            demo = file.create_group(f"data/demo_{number}")
            demo.attrs.update({"num_samples": length, "seed": number + 1, "success": number != 2})
            demo.update({"actions": -rows[:-1], "processed_actions": rows[:-1] / 2})
            demo.update({"obs/joint_pos": rows[:-1], f"states/{joints}": rows[1:]})
            demo[f"initial_state/{joints}"] = rows[:1]
        file.create_group("data/demo_11").attrs["num_samples"] = 0
    found = quietly(rlrec.import_dataset, tmp_path / "in.hdf5", tmp_path / "out.h5")
    assert [(len(each), each.seed) for each in found] == [(4, 1), (1, 3), (2, 11)]
    assert (found.meta["fps"], rlrec.inspect(found)["success_rate"]) == (20, 2 / 3)
    for episode in found:
        seen = episode.observations["joint_pos"]
        first, later = (
            infos["states"]["articulation"]["robot"]["joint_position"]
            for infos in (episode.reset_info, episode.infos)
        )
        assert_same((first, later, episode.actions), (seen[0], seen + 1, -seen))

    cut = quietly(rlrec.import_dataset, tmp_path / "in.hdf5", tmp_path / "cut.h5", episode_length=3)
    assert [(len(each), each.seed) for each in cut] == [(3, 1), (1, None), (1, 3), (2, 11)]


def test_a_flag_in_the_middle_of_a_demonstration_ends_nothing(tmp_path):
    arrays = {"obs": np.ones((5, 2)), "actions": np.ones((4, 1)), "rewards": np.ones(4)}
    arrays |= {"terminated": np.array([0, 1, 0, 0], bool), "truncated": np.zeros(4, bool)}
    support.write_flat(
        tmp_path / "in.h5", **{f"traj_0/{key}": each for key, each in arrays.items()}
    )
    with pytest.warns(rlrec.RlrecWarning, match="no in.json"):
        found = rlrec.import_dataset(tmp_path / "in.h5", tmp_path / "out.h5")
    assert endings(found) == [(4, False, True, False)]
    assert_same(found[0].extras, {"terminated": arrays["terminated"]})


@pytest.mark.parametrize(
    ("keys", "wanted"),
    [
        ([], {"state": (5,), "img": (36, 40, 3)}),
        (["agent_pos=arm"], {"agent_pos": (2,), "state": (3,), "img": (36, 40, 3)}),
        (["img=front", "both=goal,arm"], {"both": (5,), "front": (36, 40, 3)}),
    ],
)
def test_names(tmp_path, keys, wanted):
    parts = {"arm": support.VECTOR, "goal": spaces.Box(0, 1, (3,)), "rgb": support.IMAGE}
    dataset = support.record(tmp_path / "in.h5", spaces.Dict(parts))
    rlrec.export(dataset, tmp_path / "out.zarr", format="diffusion-policy", keys=keys)
    data = dict(zarr.open_group(tmp_path / "out.zarr")["data"].arrays())
    signals = {"action": (1,), "reward": (), "terminated": (), "truncated": ()}
    assert {name: array.shape[1:] for name, array in data.items()} == wanted | signals
    if "both" in wanted:
        seen = joined(dataset, "observations")
        assert_same(data["both"][:], np.hstack([seen["goal"], seen["arm"]]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["lerobot"], "needs each episode's task, and 24 of 24 have none.*--task TEXT"),
        (["lerobot", "--task", "go"], "needs the frame rate.*--fps N"),
        (["rlds"], "--task TEXT"),
        (["rlds", "--task", " "], "--task takes the instruction"),
        (["lerobot", "--fps", "nan"], "--fps"),
        (["npz", "--fps", "10"], "--fps is for lerobot, .*not for npz"),
        (["robomimic", "--validation", "2"], "--validation"),
        (["robomimic", "--key", "top"], "--key takes NAME=PATH"),
        (["robomimic", "--key", "top=nothing"], "no column 'nothing'"),
        (["robomimic", "--key", "../up=observations"], "cannot name an array"),
        (["diffusion-policy", "--key", "reward=observations"], "that name is taken"),
        (["lerobott"], "no format 'lerobott'.*lerobot"),
    ],
)
def test_what_is_missing_is_asked_for(tmp_path, options, message):
    support.record(tmp_path / "in.h5")
    arguments = ["export", str(tmp_path / "in.h5"), "-o", str(tmp_path / "out"), "--format"]
    done = CliRunner().invoke(cli, [*arguments, *options])
    assert done.exit_code in (1, 2)
    assert re.search(message, done.output), done.output
    assert [path.name for path in tmp_path.iterdir()] == ["in.h5"]
