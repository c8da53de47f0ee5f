import json
import tempfile
from pathlib import Path

import gymnasium
import h5py
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

import rlrec
from tests.core.formats.support import (
    IMAGE,
    NESTED,
    assert_same,
    counting,
    endings,
    quietly,
    record,
    steps_of,
    write_flat,
)


@pytest.fixture(params=["in.hdf5", "in.npz"])
def imported(request, tmp_path):
    def run(arrays, **options):
        source = write_flat(tmp_path / request.param, **arrays)
        return rlrec.import_dataset(source, tmp_path / "out.h5", overwrite=True, **options)

    return run


def test_the_next_episodes_first_observation_is_not_a_final_one(imported):
    dataset = imported(counting(4, terminals=[0, 1, 0, 0], timeouts=[0, 0, 0, 1]))
    assert endings(dataset) == [(2, True, False, False), (2, False, True, False)]
    assert [(each.final_observation, each.seed) for each in dataset] == [(None, None)] * 2
    assert dataset[0].next_observations[:, 0].tolist() == [2, None]


def test_float_flags_in_columns_and_an_unfinished_tail(imported, blocks):
    flags = np.zeros((2, 12, 1), np.float32)
    flags[0, 1], flags[:, 7] = 1, 1
    following = np.array([2, 20, 4, 5, 6, 7, 8, 80, 10, 11, 12, 13], ">f4")[:, None]
    extra = {"infos/qpos": np.asfortranarray(np.arange(24.0).reshape(12, 2)), "goal": np.ones(12)}
    arrays = counting(12, terminals=flags[0], timeouts=flags[1], next_observations=following)
    arrays |= extra | {"rewards": arrays["rewards"][:, None], "metadata/algorithm": "SAC"}
    with pytest.warns(rlrec.RlrecWarning, match="not imported: metadata/weights"):
        dataset = imported(arrays | {"metadata/weights": np.ones((12, 3))})
    assert endings(dataset) == [(2, 1, 0, 0), (6, 1, 1, 0), (4, 0, 1, 1)]
    assert [each.final_observation[0] for each in dataset] == [20, 80, 13]
    assert dataset.returns.tolist() == [3, 33, 42]
    assert_same(dataset[1].infos["qpos"][:-1], extra["infos/qpos"][3:8])
    assert_same(dataset.column("extras/goal"), extra["goal"])
    assert dataset.meta == {"algorithm": "SAC"}


def test_a_maze(imported):
    maze = counting(6, terminals=[0, 0, 1, 1, 1, 0], timeouts=[0, 0, 0, 0, 0, 1])
    with pytest.raises(rlrec.RlrecError, match="add --split-on-timeouts"):
        imported(maze)
    assert imported(maze, keys=["terminals=terminals"]).lengths.tolist() == [3, 1, 1, 1]
    dataset = imported(maze, split_on_timeouts=True)
    assert endings(dataset) == [(6, False, True, False)]
    assert dataset[0].infos["terminals"].tolist() == maze["terminals"]


def test_without_flags_the_length_is_asked_for(imported):
    arrays = counting(7, terminals=np.zeros(7), timeouts=np.zeros(7))
    with pytest.raises(rlrec.RlrecError, match="--episode-length N"):
        imported(arrays)
    assert endings(imported(arrays, episode_length=3)) == [(3, 0, 1, 0)] * 2 + [(1, 0, 1, 1)]


def test_without_timeouts_the_limit_counts_from_each_start(imported):
    arrays = counting(8, terminals=[0, 1, 0, 0, 0, 0, 0, 1])
    with pytest.raises(rlrec.RlrecError, match="--episode-length N"):
        imported(arrays)
    assert endings(imported(arrays, episode_length=3)) == [(2, 1, 0, 0), (3, 0, 1, 0), (3, 1, 0, 0)]


@settings(max_examples=20, deadline=None, derandomize=True, database=None)
@given(st.lists(st.tuples(st.booleans(), st.booleans(), st.booleans()), min_size=1, max_size=12))
def test_every_transition_is_kept_as_it_is(rows):
    terminals, timeouts, jumps = np.array([*rows, (True, False, False)]).T
    arrays = counting(len(jumps), terminals=terminals, timeouts=timeouts)
    arrays["next_observations"] = arrays["observations"] + 1 + np.float32(0.5) * jumps[:, None]
    with tempfile.TemporaryDirectory() as folder:
        source = write_flat(Path(folder, "in.npz"), **arrays)
        with quietly(rlrec.import_dataset, source, f"{folder}/out.h5") as dataset:
            steps = [step for _, _, step in steps_of(dataset)]
    observations, _, _, following, terminated, truncated, _ = map(np.array, zip(*steps))
    assert_same((observations, following), (arrays["observations"], arrays["next_observations"]))
    assert_same((terminated, truncated), (terminals, timeouts | (jumps & ~terminals)))


def test_env_gives_the_spaces(imported):
    arrays = counting(2, timeouts=[0, 1], actions=np.zeros((2, 1), np.int32))
    with pytest.raises(rlrec.RlrecError, match=r"does not fit their space.*--env"):
        imported(arrays, env="CartPole-v1")
    arrays["observations"] = np.zeros((2, 4))
    assert imported(arrays).action_space == spaces.Discrete(1)
    dataset = imported(arrays, env="CartPole-v1")
    assert dataset.action_space == spaces.Discrete(2)
    assert dataset[0].observations.dtype == np.float32
    assert dataset.manifest["sources"][0]["recipe"] == {"env": "CartPole-v1"}


@pytest.mark.parametrize(
    "change, message",
    [
        ({"actions": None}, "lacks actions"),
        ({"observations": np.zeros((5, 1))}, "3 actions but 5 rows of observations"),
        ({"terminals": [0, 0.99, 1]}, "terminals must hold a 0 or a 1"),
        ({"next_observations": np.zeros((3, 2))}, "not shaped like"),
    ],
)
def test_bad_files(imported, tmp_path, change, message):
    arrays = counting(3, terminals=[0, 0, 1], timeouts=[0, 0, 0]) | change
    with pytest.raises(rlrec.RlrecError, match=message):
        imported({name: array for name, array in arrays.items() if array is not None})
    assert len(list(tmp_path.iterdir())) == 1


def test_nothing_is_unpickled(tmp_path):
    class Touches:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    objects = np.array([Touches()] * 2)
    source = write_flat(tmp_path / "in.npz", **counting(2, timeouts=[0, 1], infos=objects))
    with pytest.warns(rlrec.RlrecWarning, match="not imported: infos"):
        rlrec.import_dataset(source, tmp_path / "out.h5")
    write_flat(source, **counting(2, timeouts=[0, 1], actions=objects))
    with pytest.raises(rlrec.RlrecError, match=r"actions in .* is pickled"):
        rlrec.import_dataset(source, tmp_path / "other.h5")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["in.hdf5", "in.npz"])
def test_a_file_that_is_cut_off(tmp_path, name):
    source = write_flat(tmp_path / name, **counting(500, timeouts=np.ones(500)))
    source.write_bytes(source.read_bytes()[:-900])
    with pytest.raises(rlrec.DamagedError, match="Copy it again"):
        rlrec.import_dataset(source, tmp_path / "out.h5")


def write_minari(folder, episodes, total=None):
    (folder / "data").mkdir(parents=True)
    space = json.dumps({"type": "Discrete", "dtype": "int64", "start": 0, "n": 99})
    metadata = {"observation_space": space, "action_space": space, "data_format": "hdf5"}
    metadata["total_episodes"] = total or len(episodes)
    (folder / "data/metadata.json").write_text(json.dumps(metadata))
    usual = {"observations": [1, 2, 3], "actions": [7, 8], "rewards": [1.0, 2.0]}
    usual |= {"terminations": [False, False], "truncations": [False, True]}
    with h5py.File(folder / "data/main_data.hdf5", "w") as file:
        for index, arrays in enumerate(episodes):
            file.create_group(f"episode_{index}").update(usual | arrays)
    return folder


def test_a_minari_episode_of_t_observations(tmp_path):
    source = write_minari(tmp_path / "in", [{}, {"observations": [4, 5]}, {}])
    dataset = rlrec.import_dataset(source, tmp_path / "out.h5")
    assert dataset.column("observations").tolist() == [1, 2, 4, 5, 1, 2]
    assert [episode.final_observation for episode in dataset] == [3, None, 3]


def test_a_minari_episode_without_a_step_is_left_out(tmp_path):
    empty = {
        "observations": [1],
        "actions": [],
        "rewards": [],
        "terminations": [],
        "truncations": [],
    }
    source = write_minari(tmp_path / "in", [{}, empty, {}])
    with pytest.warns(rlrec.RlrecWarning, match="no step are left out: 1 episode"):
        assert rlrec.import_dataset(source, tmp_path / "out.h5").lengths.tolist() == [2, 2]


def test_minaris_reset_options_are_stored_once(tmp_path):
    source = write_minari(tmp_path / "in", [{}, {}])
    with h5py.File(source / "data/main_data.hdf5", "a") as file:
        file["episode_1"].attrs["options/level"] = 3
    first, second = rlrec.import_dataset(source, tmp_path / "out.h5")
    assert not first.reset_options and second.reset_options == {"level": 3}
    assert not second.reset_info


def test_minari_infos_are_told_apart_by_length(tmp_path):
    source = write_minari(tmp_path / "in", [{"infos/x": [10, 11, 12]}, {"infos/x": [21, 22]}])
    dataset = rlrec.import_dataset(source, tmp_path / "out.h5")
    assert dataset.column("infos/x").tolist() == [11, 12, 21, 22]
    assert [episode.reset_info for episode in dataset] == [{"x": 10}, {}]


def test_minari_flags_in_odd_places(tmp_path):
    source = write_minari(tmp_path / "in", [{"terminations": [1, 0]}, {"truncations": [0, 0]}])
    with pytest.warns(rlrec.RlrecWarning, match="infos/early_terminations"):
        dataset = rlrec.import_dataset(source, tmp_path / "out.h5")
    assert endings(dataset) == [(2, 0, 1, 0), (2, 0, 1, 1)]
    assert dataset.column("infos/early_terminations").tolist() == [True, None, None, None]


@pytest.mark.parametrize(
    "episodes, total, message",
    [([{}], 2, "1 of its 2 episodes"), ([{"actions": [1]}], 1, "2 rewards but 1 rows of actions")],
)
def test_a_damaged_minari_dataset(tmp_path, episodes, total, message):
    with pytest.raises(rlrec.DamagedError, match=message):
        rlrec.import_dataset(write_minari(tmp_path / "in", episodes, total), tmp_path / "out.h5")


@pytest.mark.parametrize("format, name", [("minari", "toy-v0"), ("npz", "toy.npz")])
@pytest.mark.parametrize(
    "case",
    [
        {"observations": NESTED, "actions": spaces.Tuple([spaces.Discrete(2), spaces.Text(3)])},
        {"observations": spaces.Dict({"50%": IMAGE, "say": spaces.Text(5)}), "reward_size": 2},
    ],
)
def test_the_way_out_and_back_keeps_everything(tmp_path, format, name, case, blocks):
    dataset = record(tmp_path / "in.h5", **case, steps=30, meta={"by": "me"})
    quietly(rlrec.export, dataset, tmp_path / name, format=format)
    back = quietly(rlrec.import_dataset, tmp_path / name, tmp_path / "back.h5")
    assert back.digest == dataset.digest
    own, new = dataset.manifest, back.manifest
    for key in ("spaces", "sources", "meta", "outcomes"):
        assert new[key] == own[key]
    for path in own["columns"]:
        for key in ("checksum", "mask_checksum", "dtype"):
            assert new["columns"][path].get(key) == own["columns"][path].get(key), path


@pytest.mark.parametrize("format, name", [("minari", "a-v0"), ("npz", "a.npz"), ("d4rl", "a.hdf5")])
def test_infos_that_are_one_json_column_come_back(tmp_path, format, name):
    class Chatty(gymnasium.Wrapper):
        def step(self, action):
            return *self.env.step(action)[:4], {f"key{i}": i for i in range(1_100)}

    dataset = quietly(rlrec.collect, "CartPole-v1", tmp_path / "in.h5", steps=2, wrappers=[Chatty])
    quietly(rlrec.export, dataset, tmp_path / name, format=format)
    back = rlrec.import_dataset(tmp_path / name, tmp_path / "back.h5")
    assert "infos" in back.columns and back[0][1].info == dataset[0][1].info


@pytest.fixture
def mixture(tmp_path):
    options = {"policy": ["random", "heuristic"], "max_episode_steps": 5, "episodes": 4}
    return rlrec.collect("CartPole-v1", tmp_path / "mixture.h5", **options)


@pytest.mark.parametrize("env, cap", [("CartPole-v1", 5), ("CartPole-v0", None)])
@pytest.mark.filterwarnings("ignore:.*out of date")
def test_an_export_still_replays_after_naming_its_environment(mixture, tmp_path, env, cap):
    rlrec.export(mixture, tmp_path / "out.npz", format="npz")
    back = rlrec.import_dataset(tmp_path / "out.npz", tmp_path / "back.h5", env=env)
    assert rlrec.inspect(back)["sources"][0]["recipe"].get("max_episode_steps") == cap
    report = rlrec.verify(back, replay=True)
    assert report["ok"] and report["replay"]["episodes"] == 4


def test_a_mixture_keeps_its_environment_through_d4rl(mixture, tmp_path):
    rlrec.export(mixture, tmp_path / "out.hdf5", format="d4rl")
    back = rlrec.import_dataset(tmp_path / "out.hdf5", tmp_path / "back.h5")
    (source,) = rlrec.inspect(back)["sources"]
    assert source["recipe"] == rlrec.inspect(mixture)["sources"][0]["recipe"]
