"""Folders of episodes, images stored as bytes, pickled objects, and robomimic's relatives."""

import collections
import json
import pickle

import h5py
import numpy as np
import pytest

import rlrec
from tests.core.formats.support import (
    EPISODES,
    assert_episodes,
    assert_same,
    endings,
    flat,
    imports,
    write_flat,
)
from tests.support.shell import run

NUMBERS = (1, 2, 10, 11)


@pytest.mark.parametrize("suffix", [".hdf5", ".npz", ".pkl", ".zarr"])
def test_a_folder_is_one_dataset_in_numeric_order(tmp_path, suffix, blocks, monkeypatch):
    monkeypatch.setattr("rlrec.formats.containers.opening._MAX_OPEN_FILES", 2)
    for number, episode in zip(NUMBERS, EPISODES):
        if (path := tmp_path / f"episode_{number}{suffix}").suffix == ".pkl":
            path.write_bytes(pickle.dumps(episode))
        else:
            write_flat(path, **episode)
    for stray in ("episode_1.mp4", "._episode_1.npz", "notes.txt"):
        (tmp_path / stray).write_text("no arrays")
    assert_episodes(imports(tmp_path))
    assert_episodes(imports(tmp_path / f"episode_*{suffix}"))


def test_files_as_a_shell_lists_them(tmp_path):
    paths = [write_flat(tmp_path / f"e{n}.npz", **each) for n, each in zip(NUMBERS, EPISODES)]
    run("import", *sorted(paths), "-o", tmp_path / "out.h5")
    assert_episodes(rlrec.open(tmp_path / "out.h5"))


def test_what_does_not_belong_in_a_folder_is_named(tmp_path):
    for number, episode in enumerate(EPISODES):
        write_flat(tmp_path / f"e{number}.npz", **episode)
    (tmp_path / "stats.pkl").write_bytes(pickle.dumps({}))
    assert "*.npz" in imports(tmp_path).message
    (tmp_path / "stats.pkl").unlink()
    (tmp_path / "e2.npz").write_bytes((tmp_path / "e2.npz").read_bytes()[:-40])
    assert "e2.npz is damaged" in imports(tmp_path).message


def test_a_folder_of_whole_datasets_is_not_read_as_episodes(tmp_path):
    groups = {f"ep{n}/{key}": each for n, e in enumerate(EPISODES) for key, each in e.items()}
    for name in ("a.h5", "b.h5"):
        write_flat(tmp_path / name, **groups)
    assert "`rlrec concat`" in imports(tmp_path).message


def test_a_part_that_some_episodes_lack(tmp_path):
    for number, episode in enumerate(EPISODES):
        arrays = {key: each for key, each in episode.items() if key != "observations"}
        arrays["obs/state"] = episode["observations"]
        if number != 2:
            arrays |= {"obs/wrist": episode["observations"], "force": episode["rewards"]}
        write_flat(tmp_path / f"e{number}.h5", **arrays)
    assert "missing from e2.h5" in imports(tmp_path).message
    assert "--key observations/wrist=" in imports(tmp_path).message
    found = imports(tmp_path, "--key", "observations/wrist=")
    assert found[0].observations.keys() == {"state"}
    assert found.column("extras/force").tolist()[7:10] == [
        EPISODES[1]["rewards"][-1],
        None,
        EPISODES[3]["rewards"][0],
    ]


Transition = collections.namedtuple("Transition", list(flat()))


class Buffer:
    def __init__(self, steps):
        self.buffer, self.capacity = collections.deque(steps, 100), 100


class Slotted:
    __slots__ = ("buffer",)

    def __init__(self, steps):
        self.buffer = [*steps, None, None]


@pytest.mark.parametrize("holder", [Buffer, Slotted])
@pytest.mark.parametrize("step", [tuple, list, Transition._make])
def test_keys_reach_into_a_pickled_object(tmp_path, holder, step):
    (tmp_path / "in.pkl").write_bytes(pickle.dumps(holder(map(step, zip(*flat().values())))))
    assert "buffer/0 (11, 3)" in imports(tmp_path / "in.pkl").message
    keys = [f"--key={name}=buffer/{place}" for place, name in enumerate(flat())]
    assert_episodes(imports(tmp_path / "in.pkl", *keys))


def test_keys_reach_into_steps_of_plain_numbers(tmp_path):
    (tmp_path / "in.pkl").write_bytes(pickle.dumps(Buffer([(0, 1, 0.5, False), (4, 2, 1.0, True)])))
    keys = [f"--key={name}=buffer/{at}" for at, name in enumerate(["obs", "act", "rew", "done"])]
    (episode,) = imports(tmp_path / "in.pkl", *keys)
    assert_same(episode[1][:3], (4, 2, 1.0))


def write_demos(path, demos, **attributes):
    with h5py.File(path, "w") as file:
        file.create_group("data").attrs.update({"env_args": '{"env_name": "Lift"}'} | attributes)
        for name, arrays in demos.items():
            file.create_group(f"data/{name}").update(arrays)
    return path


def demo(length, first=0, **others):
    """Row t observes `first` + t, and its action is the negative of that."""
    rows = first + np.arange(length, dtype=np.float64)[:, None]
    return {"obs/at": rows, "actions": -rows, "states": rows.repeat(3, 1)} | others


@pytest.mark.filterwarnings("ignore:.*has no rewards")
def test_libero_pairs_each_action_with_the_observation_before_it(tmp_path, blocks):
    def as_libero(length, first):
        arrays = demo(length, first, rewards=np.arange(length) == length - 1)
        return arrays | {"obs/at": arrays["obs/at"] + 1, "dones": arrays["rewards"]}

    info = json.dumps({"language_instruction": "open the drawer"})
    demos = {"demo_0": as_libero(6, 10), "demo_1": as_libero(3, 50)}
    source = write_demos(tmp_path / "in.hdf5", demos, problem_info=info, bddl_file_name="a.bddl")
    found = imports(source)
    assert endings(found) == [(5, 1, 0, 0), (2, 1, 0, 0)] and found.returns.tolist() == [1, 1]
    for episode, first in zip(found, (10, 50)):
        seen = episode.observations["at"]
        assert_same((episode.actions, episode.extras["states"][:, :1]), (-seen, seen))
        assert episode.final_observation["at"] == seen[-1] + 1
        assert episode.reset_info["spare_row"]["actions"] == -first
        assert episode.task == "open the drawer"
    assert imports(source, "--alignment", "before").lengths.tolist() == [6, 3]


@pytest.mark.parametrize("has_observations", [True, False])
def test_states_of_several_widths(tmp_path, has_observations):
    demos = {"demo_0": demo(3), "demo_1": demo(2, states=np.full((2, 5), 0.1))}
    for arrays in () if has_observations else demos.values():
        del arrays["obs/at"]
    for episode, arrays in zip(imports(write_demos(tmp_path / "in.hdf5", demos)), demos.values()):
        states = episode.extras["states"] if has_observations else episode.observations
        assert_same(np.array(list(states)), arrays["states"])


def test_states_with_further_rows(tmp_path):
    demos = {"demo_0": demo(3), "demo_1": demo(2, states=demo(4, 7)["states"])}
    found = imports(write_demos(tmp_path / "in.hdf5", demos))
    assert found.column("extras/states")[:, 0].tolist() == [0, 1, 2, 7, 8]
    assert_same(found[1].reset_info["spare_row"]["states"], demo(2, 9)["states"])


def test_no_demonstration_is_lost_unnoticed(tmp_path):
    twice = write_demos(tmp_path / "twice.hdf5", {"demo_1": demo(3), "demo_01": demo(2)})
    assert "have the same number" in imports(twice).message
    short = write_demos(tmp_path / "short.hdf5", {"demo_0": demo(3)}, total=5)
    assert "3 of the 5 steps" in imports(short).message
    assert len(imports(short, "--allow-incomplete")) == 1
    demos = {"demo_0": demo(0), "demo_1": demo(2, rewards=[0, 1]), "demo_2": {}}
    with pytest.warns(rlrec.RlrecWarning, match="left out: demo_0, demo_2"):
        found = rlrec.import_dataset(write_demos(tmp_path / "in.hdf5", demos), tmp_path / "out.h5")
    assert found.manifest["history"][0]["inputs"][0]["arrays"]["demo_2"].startswith("left out")


def test_isaac_labs_states_stand_in_for_missing_observations(tmp_path):
    def as_isaac(length, first):
        rows = demo(length + 1, first)["obs/at"]
        return {"actions": -rows[:-1], "initial_state/joint": rows[:1], "states/joint": rows[1:]}

    demos = {"demo_0": as_isaac(3, 0), "demo_1": as_isaac(2, 20)}
    for episode in imports(write_demos(tmp_path / "in.hdf5", demos)):
        assert_same(episode.observations["joint"], -episode.actions)
        assert_same(episode.next_observations["joint"], 1 - episode.actions)
