"""Files in robomimic's layout that are joined, uneven, or have attributes in unusual places."""

import json

import h5py
import numpy as np
import pytest

import rlrec
from tests.core.formats.support import assert_same, quietly

LIFT = {"env_name": "Lift", "type": 1, "env_kwargs": {"robots": ["Panda"]}}


def write(path, first=0, edit=None, has_next=True, **attributes):
    with h5py.File(path, "w") as file:
        data = file.create_group("data")
        data.attrs.update({"env_args": json.dumps(LIFT)} | attributes)
        for index in range(2):
            demo, rows = data.create_group(f"demo_{index}"), first + 10 * index + np.arange(5.0)
            demo.attrs["num_samples"] = 4
            for key in "pos", "speed":
                demo[f"obs/{key}"] = rows[:-1, None]
                if has_next:
                    demo[f"next_obs/{key}"] = rows[1:, None]
            demo["actions"], demo["rewards"] = rows[:-1, None] / 100, rows[:-1]
            demo["dones"], demo["grip"] = np.arange(4) // 3, -rows[:-1]
        if edit:
            edit(file)
    return quietly(rlrec.import_dataset, path, path.with_suffix(".h5"))


def everything_in(path):
    found = {}

    def note(name, member):
        values = {f"{name}@{key}": each for key, each in member.attrs.items()}
        values |= {name: member[()]} if isinstance(member, h5py.Dataset) else {}
        for key, array in zip(values, map(np.asarray, values.values())):
            found[key] = array.dtype.kind in "biuf" and array.dtype, array.tolist()

    with h5py.File(path) as file:
        file.visititems(note)
        note("", file)
    return {name: each for name, each in found.items() if name != "@rlrec_export"}


def joined_and_exported(datasets, folder):
    joined = quietly(rlrec.concat, datasets, folder / "joined.h5")
    quietly(rlrec.export, joined, folder / "out.hdf5", format="robomimic")
    return joined, everything_in(folder / "out.hdf5")


def libero(path, first, task):
    about = {"problem_info": json.dumps({"language_instruction": task}), "bddl_file_name": task}
    return write(path, first, has_next=False, num_demos=2, **about)


@pytest.mark.parametrize("task", ["open", "close", None])
def test_joined_files_of_libero_keep_each_action_with_its_observation(tmp_path, task):
    other = libero(tmp_path / "b.hdf5", 50, task) if task else write(tmp_path / "b.hdf5", 50)
    joined, found = joined_and_exported([libero(tmp_path / "a.hdf5", 0, "open"), other], tmp_path)
    again = quietly(rlrec.import_dataset, tmp_path / "out.hdf5", tmp_path / "again.h5")
    assert again.digest == joined.digest
    assert [each.task for each in again] == ["open", "open", task, task]
    assert found["data@num_demos"][1] == 4
    for name in (f"data/demo_{index}" for index in range(4)):
        assert_same(-np.array(found[f"{name}/grip"][1]), np.ravel(found[f"{name}/obs/pos"][1]))


@pytest.mark.parametrize("change", [{"env_version": "1.4.1"}, {"env_kwargs": {"robots": ["UR5"]}}])
def test_joined_files_name_an_environment_only_if_it_is_that_of_all(tmp_path, change):
    other = write(tmp_path / "b.hdf5", 50, env_args=json.dumps(LIFT | change))
    _, found = joined_and_exported([write(tmp_path / "a.hdf5"), other], tmp_path)
    arguments = json.loads(found["data@env_args"][1])
    assert arguments == LIFT if "env_version" in change else arguments["env_name"] == ""


def attributes_everywhere(file):
    file["mask/train"] = np.array([b"demo_0"])
    for name in "/", "data", "data/demo_1", "data/demo_0/obs", "data/demo_0/actions", "mask/train":
        texts = {"names": ["a", "b"], "codes": np.array([b"a", b"bc"]), "unit": "m"}
        file[name].attrs.update(texts | {"gain": np.float32(0.1)})


def text_among_the_observations(file):
    for demo in file["data"].values():
        demo["obs/lang"] = demo["next_obs/lang"] = np.array(["lift"] * 4, object)


def without(*names):
    return lambda file: [file.pop(f"data/{name}") for name in names]


@pytest.mark.parametrize(
    "edit",
    [
        attributes_everywhere,
        text_among_the_observations,
        without("demo_0/dones"),
        without("demo_0/next_obs"),
        without("demo_1/obs/speed", "demo_1/next_obs/speed"),
        without("demo_0/next_obs/speed", "demo_1/next_obs/speed"),
    ],
)
def test_an_uneven_file_needs_no_flag_and_comes_back(tmp_path, edit):
    dataset = write(tmp_path / "in.hdf5", edit=edit)
    assert dataset.meta["env_args"] and dataset[1].terminateds[-1]
    assert dataset[1].observations["pos"].ravel().tolist() == [10, 11, 12, 13]
    rlrec.export(dataset, tmp_path / "out.hdf5", format="robomimic")
    assert everything_in(tmp_path / "out.hdf5") == everything_in(tmp_path / "in.hdf5")


def test_each_steps_task_can_be_an_array(tmp_path):
    dataset = libero(tmp_path / "in.hdf5", 0, "open")
    changed = rlrec.transform(dataset, tmp_path / "t.h5", map=lambda _: {"tasks": list("aab")})
    rlrec.export(changed, tmp_path / "out.hdf5", format="robomimic", keys=["said=tasks"])
    assert everything_in(tmp_path / "out.hdf5")["data/demo_1/said"][1] == [b"", b"a", b"a", b"b"]


def test_an_import_with_every_second_step_no_longer_names_its_environment(tmp_path):
    lift = LIFT | {"env_kwargs": {"control_freq": 20}}
    imported = write(tmp_path / "a.hdf5", env_args=json.dumps(lift))
    thinned = rlrec.transform(imported, tmp_path / "thinned.h5", every=2)
    quietly(rlrec.export, thinned, tmp_path / "out.hdf5", format="robomimic")
    arguments = json.loads(everything_in(tmp_path / "out.hdf5")["data@env_args"][1])
    assert (arguments["env_name"], arguments["env_kwargs"]) == ("", {})
