"""The same episodes, saved in each layout, give the same dataset."""

import contextlib
import json
import pickle
import subprocess
import sys
import warnings
from collections import defaultdict, deque

import h5py
import numpy as np
import pytest
import zarr

import rlrec
from tests.core.formats.support import (
    EPISODES,
    NESTED,
    assert_episodes,
    counting,
    endings,
    flat,
    quietly,
    record,
    write_flat,
)
from tests.support.shell import run

S = sum(len(each["actions"]) for each in EPISODES)
STOPS = np.cumsum([len(each["actions"]) for each in EPISODES])
LENGTHS = np.diff(STOPS, prepend=0)
IS_LAST = np.isin(np.arange(S) + 1, STOPS)


@pytest.fixture
def load(tmp_path):
    """Imports arrays. Every warning must be one of `warns`, and each of those must come."""

    def load(arrays, *warns, name="in.npz", **options):
        source = write_flat(tmp_path / name, **arrays) if isinstance(arrays, dict) else arrays
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", rlrec.RlrecWarning)
            dataset = rlrec.import_dataset(source, tmp_path / "out.h5", overwrite=True, **options)
        given = [str(each.message) for each in caught if each.category is rlrec.RlrecWarning]
        assert len(given) == len(warns) and all(map(str.__contains__, given, warns)), given
        assert rlrec.verify(dataset)["problems"] == []
        return dataset

    return load


def found_in(dataset):
    return dataset.manifest["history"][0]["inputs"][0]


@pytest.mark.parametrize(
    "name, names",
    [
        ("in.npz", "obs acts rew next_obs terminated truncated"),
        ("in.h5", "States Actions REWARDS nextStates is_terminal TimeOuts"),
        (
            "in.zarr",
            "data/state data/action data/reward data/next_state data/terminal data/timeout",
        ),
    ],
)
def test_usual_names(load, name, names, blocks):
    dataset = load(dict(zip(names.split(), flat().values())), name=name)
    assert_episodes(dataset)
    assert found_in(dataset)["arrays"][names.split()[2]] == "rewards"


@pytest.mark.parametrize(
    "marker",
    [
        {"dones": IS_LAST},
        {"episode_terminals": IS_LAST.astype(np.float32)},
        {"episode_starts": np.roll(IS_LAST, 1)},
        {"episode_starts": STOPS - LENGTHS},
        {"episode_ends": IS_LAST},
        {"meta/episode_ends": STOPS},
        {"episode_ends": STOPS - 1},
        {"indices": STOPS[:-1]},
        {"lengths": LENGTHS},
        {"episode_id": np.repeat(["x", "b", "a", "d"], LENGTHS)},
    ],
    ids=lambda marker: next(iter(marker)),
)
@pytest.mark.parametrize("finals", ["T", "T+1"])
def test_what_marks_an_end(load, marker, finals, blocks):
    arrays = flat("observations", "actions", "rewards", "terminals") | marker
    if finals == "T+1":
        arrays["observations"] = np.concatenate([each["observations"] for each in EPISODES])
    assert_episodes(load(arrays), has_finals=finals == "T+1")


def test_dones_beside_timeouts(load):
    arrays = flat() | {"dones": IS_LAST}
    del arrays["terminals"]
    assert_episodes(load(arrays))


@pytest.mark.parametrize("options", [{}, {"episode_length": 1000}])
def test_bare_dones_are_terminations_where_the_lengths_show_no_limit(load, options):
    dataset = load(counting(6, dones=[0, 1, 0, 0, 0, 1]), **options)
    assert endings(dataset) == [(2, 1, 0, 0), (4, 1, 0, 0)]


def test_the_ways_to_say_how_episodes_end(load):
    arrays = counting(6, dones=[0, 1, 0, 0, 0, 1])
    assert endings(load(arrays, episode_length=4)) == [(2, 1, 0, 0), (4, 0, 1, 0)]
    for options in ({"unknown_ends": "truncated"}, {"keys": {"timeouts": "dones"}}):
        assert endings(load(arrays, **options)) == [(2, 0, 1, 0), (4, 0, 1, 0)]
    arrays = counting(6, lengths=[2, 4])
    assert endings(load(arrays, unknown_ends="truncated")) == [(2, 0, 1, 0), (4, 0, 1, 0)]
    dataset = load(arrays, unknown_ends="terminated", episode_length=4)
    assert endings(dataset) == [(2, 1, 0, 0), (4, 0, 1, 0)]


def test_without_flags_a_break_in_the_chain_ends_an_episode(load):
    arrays = counting(5, next_observations=np.float32([[2], [9], [4], [5], [6]]))
    dataset = load(arrays, unknown_ends="truncated")
    assert endings(dataset) == [(2, 0, 1, 0), (3, 0, 1, 0)]
    assert [each.final_observation[0] for each in dataset] == [9, 6]


@pytest.mark.parametrize("name", ["not_done", "masks", "infos/TimeLimit.truncated", "Terminated"])
def test_a_further_flag_beside_both_end_flags_is_kept(load, name):
    dataset = load(flat() | {name: IS_LAST})
    assert_episodes(dataset)
    assert dataset.column(name if "/" in name else f"extras/{name}").tolist() == IS_LAST.tolist()


def test_an_array_that_only_has_a_markers_name_is_kept(load):
    dataset = load(flat() | {"lengths": np.full(S, 0.5), "step": np.arange(S) % 2})
    assert_episodes(dataset)
    assert dataset[0].extras.keys() == {"lengths", "step"}


def test_keys(load):
    steps = flat()
    arrays = {"x": steps["observations"][:, 0], "rest": steps["observations"][:, 1:]}
    arrays |= {"log/u": steps["actions"], "r": steps["rewards"], "dead": steps["terminals"]}
    arrays |= {"over": IS_LAST, "actions": np.ones(S)}
    with pytest.raises(
        rlrec.RlrecError, match=r"x \(11,\), rest \(11, 2\).*--key observations=PATH"
    ):
        load(arrays)
    keys = ["obs=x,re*", "action=/log/u", "rewards=r", "terminals=dead", "dones=over"]
    dataset = load(arrays, keys=keys)
    assert_episodes(dataset, has_finals=False)
    assert dataset[0].extras.keys() == {"actions"}
    dataset = load(arrays, keys=["obs/a=x", "obs/b=rest", *keys[1:]])
    assert dataset[0].observations.keys() == {"a", "b"}


@pytest.mark.parametrize(
    "keys, message",
    [
        (["rewards"], "NAME=PATH"),
        (["rewords=r"], "Did you mean rewards"),
        (["rewards=reward"], "no array 'reward'. Did you mean rewards"),
        (["obs=a", "observations/x=b"], "twice"),
        (["rewards/x=a"], "have parts"),
        (["lengths=rewards"], "Check --key lengths"),
    ],
)
def test_bad_keys(load, keys, message):
    with pytest.raises(rlrec.RlrecError, match=message):
        load(flat(), keys=keys)


def test_two_equal_candidates_are_not_chosen_between(load):
    arrays = {f"{part}/{name}": each for part in ("a", "b") for name, each in flat().items()}
    with pytest.raises(rlrec.RlrecError, match="a/actions, b/actions.*--key actions=a/actions"):
        load(arrays, name="in.h5")
    assert_episodes(load(arrays, name="in.h5", keys=["actions=b/actions"]))


def test_missing_rewards_are_masked_everywhere(load, tmp_path):
    recorded = rlrec.collect("CartPole-v1", tmp_path / "own.h5", episodes=3)
    arrays = {name: recorded.column(name) for name in ("observations", "actions", "terminateds")}
    arrays |= {"lengths": recorded.lengths, "s": recorded.seeds}
    dataset = load(arrays, "has no rewards", env="CartPole-v1", keys={"seeds": "s"})
    assert dataset[0].rewards.mask.all() and np.isnan(dataset.returns).all()
    with h5py.File(dataset.path) as file:
        assert np.isnan(file["rewards"][:]).all() and not file["masks/rewards"][:].any()
    assert np.isnan(next(iter(dataset.transitions(4)))["rewards"]).all()
    assert rlrec.inspect(dataset, stats=True)["returns"]["mean"] is None
    assert rlrec.verify(dataset, replay=True)["problems"] == []
    with pytest.raises(rlrec.UsageError, match="has no rewards"):
        rlrec.select(dataset, tmp_path / "top.h5", top=0.5)
    signs = rlrec.select(dataset, tmp_path / "signs.h5", filters=["clip-rewards"])
    assert signs[0].rewards.mask.all()
    with pytest.warns(rlrec.RlrecWarning, match="NaN stands for them"):
        rlrec.export(dataset, tmp_path / "out.npz", format="npz")
    assert load(tmp_path / "out.npz")[0].rewards.mask.all()


def padded(name, width=5, fill=0):
    rows = [np.asarray(each[name]) for each in EPISODES]
    batch = np.full((len(rows), width, *rows[0].shape[1:]), fill, rows[0].dtype)
    for row, values in zip(batch, rows):
        row[: len(values)] = values[:width]
    return batch


MASK = np.arange(5) < LENGTHS[:, None]


@pytest.mark.parametrize("name", ["in.npz", "in.h5", "in.zarr"])
@pytest.mark.parametrize("told", [{"mask": MASK}, {"lengths": LENGTHS}, {}], ids=list)
def test_padded_episodes(load, told, name, blocks):
    fill = 7 if told else 0
    arrays = {key: padded(key, fill=fill) for key in ("actions", "rewards")}
    arrays |= {key: padded(key) for key in ("terminals", "timeouts")}
    arrays["observations"] = padded("observations", 6, fill)
    assert_episodes(load(arrays | told, name=name))


def test_padding_on_the_left_and_a_flag_for_each_episode(load):
    arrays = {key: padded(key) for key in ("actions", "rewards")}
    arrays |= {"observations": padded("observations") * MASK[..., None], "attention_mask": MASK}
    arrays = {
        key: np.stack([np.roll(row, 5 - length, 0) for row, length in zip(batch, LENGTHS)])
        for key, batch in arrays.items()
    }
    arrays["terminal"] = [each["terminals"][-1] for each in EPISODES]
    arrays["final_obs"] = [each["observations"][-1] for each in EPISODES]
    assert_episodes(load(arrays))


@pytest.mark.parametrize("fill", [0, 1])
def test_episodes_of_one_length(load, fill):
    shapes = {"observations": (2, 5, 3), "actions": (2, 5, 1), "rewards": (2, 5)}
    arrays = {name: np.full(shape, fill, np.float32) for name, shape in shapes.items()}
    for told in ({"episode_length": 5}, {"time_major": False, "unknown_ends": "truncated"}):
        dataset = load(arrays, **told)
        assert endings(dataset) == [(5, 0, 1, 0)] * 2 and dataset[0].rewards.shape == (5,)


def test_vector_rewards_are_no_axis_of_steps(load):
    arrays = {name: np.ones((4, 2)) for name in ("observations", "actions", "rewards")}
    assert load(arrays | {"timeouts": [0, 1, 0, 1]}).returns.tolist() == [[2, 2], [2, 2]]


def test_rollouts_with_time_first(load):
    lanes = {name: np.stack([each, each], axis=1) for name, each in flat().items()}
    dataset = load(lanes, time_major=True)
    assert_episodes(dataset[:4])
    assert_episodes(dataset[4:])
    swapped = {name: each.swapaxes(0, 1) for name, each in lanes.items()}
    assert load(swapped).digest == load(lanes).digest == dataset.digest


@pytest.mark.parametrize("name", ["b.npz", "b.h5", "b.zarr"])
@pytest.mark.parametrize("options", [{}, {"length": 3, "overlong": "split"}])
def test_rlrecs_own_padded_batch(load, tmp_path, name, options):
    own = record(tmp_path / "own.h5", NESTED, steps=30)
    rlrec.pad(own, tmp_path / name, **options)
    back = load(tmp_path / name)
    assert back.digest == own.digest and back.manifest["sources"] == own.manifest["sources"]
    for path, entry in own.manifest["columns"].items():
        assert back.manifest["columns"][path]["checksum"] == entry["checksum"], path


def test_a_padded_batch_that_was_cut(load, tmp_path):
    own = record(tmp_path / "own.h5")
    rlrec.pad(own, tmp_path / "b.h5", length=4, overlong="cut")
    for whole, cut in zip(own, load(tmp_path / "b.h5"), strict=True):
        assert cut.unfinished == (len(whole) > 4)
        np.testing.assert_array_equal(cut.next_observations, whole.next_observations[:4])


def test_rlrecs_own_d3rlpy_export(load, tmp_path):
    own = record(tmp_path / "own.h5")
    quietly(rlrec.export, own, tmp_path / "d.h5", format="d3rlpy")
    for ours, back in zip(own, load(tmp_path / "d.h5"), strict=True):
        assert back.rewards.tolist() == ours.rewards.tolist()
        assert back.terminateds.tolist() == ours.terminateds.tolist()
        final = None if ours.terminateds[-1] else ours.final_observation
        np.testing.assert_array_equal(back.final_observation, final)


def test_a_group_or_a_dict_for_each_episode(load, tmp_path, blocks):
    numbers = (1, 2, 10, 11)
    groups = {
        f"data/demo_{number}/{name}": each
        for number, episode in zip(numbers, EPISODES)
        for name, each in episode.items()
    }
    assert_episodes(load(groups, name="in.h5"))
    for protocol in (2, 4, 5):
        for saved in (EPISODES, flat()):
            (tmp_path / "in.pkl").write_bytes(pickle.dumps(saved, protocol))
            assert_episodes(load(tmp_path / "in.pkl"))


def test_a_pickle_runs_nothing(load, tmp_path):
    class Touches:
        def __reduce__(self):
            return type(tmp_path).touch, (tmp_path / "ran",)

    (tmp_path / "in.pkl").write_bytes(pickle.dumps(flat() | {"hook": Touches()}))
    assert_episodes(load(tmp_path / "in.pkl", "not imported: hook"))
    assert not (tmp_path / "ran").exists()


def test_rows_that_hold_only_a_final_observation(load, blocks):
    def with_last(name, last):
        return np.concatenate([[*each[name], last(each)] for each in EPISODES])

    observations = np.concatenate([each["observations"] for each in EPISODES])
    arrays = {"observation": observations, "action": with_last("actions", lambda _: [9, 9])}
    arrays["reward"] = with_last("rewards", lambda _: 9)
    arrays["is_last"] = np.isin(np.arange(S + 4), STOPS + np.arange(4))
    arrays["is_terminal"] = arrays["is_last"] & np.repeat([True, False, False, True], LENGTHS + 1)
    arrays["action"] = arrays["action"].astype(np.float32)
    with pytest.raises(rlrec.RlrecError, match="--key final_rows=is_last"):
        load(arrays)
    assert load(arrays, alignment="before").steps == S + 4
    assert_episodes(load(arrays, keys=["final_rows=is_last"]))


def test_final_rows_of_an_episode_without_steps_or_of_none(load):
    arrays = counting(7, terminals=np.zeros(7), final=[1, 0, 1, 1, 0, 0, 0])
    dataset = load(arrays, "2 episodes", keys=["final_rows=final"])
    found = [(each.rewards.tolist(), each.next_observations[:, 0].tolist()) for each in dataset]
    assert found == [([2], [3]), ([5, 6, 7], [6, 7, None])]


@contextlib.contextmanager
def writer_of(path):
    code = "import h5py, sys; f = h5py.File(sys.argv[1], 'a'); print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code, path], **pipes) as process:
        process.stdout.readline()
        yield
        process.communicate(b"\n")


def test_a_file_that_is_open_is_not_damaged(load, tmp_path):
    source = write_flat(tmp_path / "in.h5", **flat())
    for mode, locking in [("r", None), ("a", None), ("r", False)]:
        with h5py.File(source, mode, locking=locking):
            assert_episodes(load(source))
    own = rlrec.import_dataset(source, tmp_path / "own.h5")
    own.close()
    for path, action in [(source, load), (own.path, rlrec.open)]:
        with (
            writer_of(path),
            pytest.raises(rlrec.RlrecError, match="is open in a program") as raised,
        ):
            action(path)
        assert not isinstance(raised.value, rlrec.DamagedError)


def test_unknown_versions_are_not_damage(load, tmp_path):
    source = write_flat(tmp_path / "new.h5", **flat())
    source.write_bytes(source.read_bytes().replace(b"\x1a\n\x00", b"\x1a\n\x09", 1))
    dump = write_flat(tmp_path / "dump.h5", columns=["a"], num_episodes=1, version="3.0")
    (tmp_path / "in.pkl").write_bytes(b"\x80\x06N.")
    for path in (source, dump, tmp_path / "in.pkl"):
        with pytest.raises(rlrec.RlrecError, match="version|protocol") as raised:
            load(path)
        assert not isinstance(raised.value, rlrec.DamagedError)


def test_the_command_says_what_it_found(tmp_path):
    source = write_flat(tmp_path / "in.npz", **counting(2, over=[0, 1], note=[5, 6]))
    said = run("import", source, "-o", "out.h5", "--key", "timeouts=over", cwd=tmp_path).stdout
    lines = [" ".join(line.split()) for line in said.splitlines()]
    assert lines[0] == "in.npz: a row for each step (npz)"
    assert {"over truncateds", "note extras/note", "rewards rewards"} <= set(lines)


@pytest.mark.parametrize(
    "marker",
    [{"meta/episode_ends": STOPS}, {"episode": np.repeat(range(4), LENGTHS)}, {"lengths": LENGTHS}],
    ids=list,
)
def test_the_channels_of_images_are_no_axis_of_steps(load, marker):
    arrays = {"obs": np.ones((S, 3, 4, 4), np.uint8), "action": np.ones((S, 2))}
    dataset = load(arrays | marker, "has no rewards", unknown_ends="truncated")
    assert dataset.lengths.tolist() == LENGTHS.tolist()
    assert load(arrays, "has no rewards", episode_length=S).lengths.tolist() == [S]


def test_the_log_of_a_vector_environment_of_one(load):
    dataset = load({name: each[:, None] for name, each in flat().items()})
    assert dataset.lengths.tolist() == LENGTHS.tolist()


def test_rows_without_flags_may_be_time(load):
    arrays = {name: np.ones((8, 2, 3)) for name in ("obs", "action")}
    arrays |= {"reward": np.ones((8, 2)), "dones": np.zeros((8, 2))}
    with pytest.raises(rlrec.RlrecError, match="add --time-major"):
        load(arrays)
    assert endings(load(arrays, time_major=True)) == [(8, 0, 1, 1)] * 2


@pytest.mark.parametrize(
    "side",
    [
        {"indices": np.arange(S)},
        {"trajectory": np.linspace(0, 1, 2 * S).reshape(S, 2)},
        {"next_state": np.ones((S, 7))},
        {"episode": np.repeat(range(4), LENGTHS), "steps": np.repeat(LENGTHS, LENGTHS)},
        {"episode": np.repeat(range(4), LENGTHS), "steps": np.repeat(STOPS, LENGTHS) - range(S)},
        {"episode": np.zeros(S, int), "t": np.arange(S) // 2},
    ],
    ids=list,
)
def test_side_arrays_do_not_override_the_flags(load, side):
    dataset = load(flat("observations", "actions", "rewards", "terminals", "timeouts") | side)
    assert dataset.column("actions").tolist() == flat()["actions"].tolist()
    assert dataset.lengths.tolist() == LENGTHS.tolist() and dataset[0].extras.keys() == side.keys()


def test_ids_that_contradict_the_flags_or_the_next_observations(load):
    with pytest.raises(rlrec.RlrecError, match="where no flag is set"):
        load(flat() | {"ep": np.arange(S)})
    assert_episodes(load(flat() | {"ep": np.arange(S)}, keys=["episode_ids="]))
    assert_episodes(load(flat() | {"env_id": np.arange(S) % 2}))


def test_masks_that_are_one_minus_dones_or_mark_the_padding(load):
    arrays = {key: padded(key) for key in ("observations", "actions", "rewards")}
    dones = np.arange(5) >= LENGTHS[:, None] - 1
    dataset = load(arrays | {"dones": dones, "masks": ~dones}, unknown_ends="terminated")
    assert dataset.lengths.tolist() == LENGTHS.tolist()
    with pytest.raises(rlrec.RlrecError, match="--key mask=not:mask"):
        load(arrays | {"mask": ~MASK}, time_major=False)
    dataset = load(arrays | {"mask": ~MASK}, keys=["mask=not:mask"], unknown_ends="truncated")
    assert dataset.lengths.tolist() == LENGTHS.tolist()


def test_an_inverted_flag(load):
    arrays = flat("observations", "actions", "rewards", "timeouts") | {"not_done": 1.0 - IS_LAST}
    for keys in ([], ["dones=not:not_done"]):
        assert_episodes(load(arrays, keys=keys), has_finals=False)


def test_a_flag_that_stays_set_ends_its_group_once(load):
    demo = {"obs": np.ones((4, 2)), "actions": np.ones((4, 1)), "rewards": np.ones(4)}
    demo["dones"] = np.array([0, 0, 1, 1])
    arrays = {f"data/demo_{n}/{key}": each for n in range(3) for key, each in demo.items()}
    dataset = load(arrays, name="in.h5", unknown_ends="terminated")
    assert endings(dataset) == [(4, 1, 0, 0)] * 3
    assert dataset[2].extras["dones"].tolist() == [0, 0, 1, 1]


def steps_of(arrays):
    return [dict(zip(arrays, row)) for row in zip(*arrays.values())]


@pytest.mark.parametrize("protocol", [0, 4])
@pytest.mark.parametrize(
    "shape",
    [
        steps_of,
        lambda arrays: deque(steps_of(arrays), 100),
        lambda arrays: defaultdict(list, {key: deque(each) for key, each in arrays.items()}),
        lambda arrays: {key: np.split(each, STOPS[:-1]) for key, each in arrays.items()},
    ],
    ids=["steps", "deque", "defaultdict", "ragged"],
)
def test_pickles_as_people_log_them(load, tmp_path, shape, protocol):
    (tmp_path / "log.pkl").write_bytes(pickle.dumps(shape(flat()), protocol))
    assert_episodes(load(tmp_path / "log.pkl"))


def test_pickled_tuples_go_by_position(load, tmp_path):
    (tmp_path / "log.pkl").write_bytes(pickle.dumps(list(zip(*flat().values()))))
    assert_episodes(load(tmp_path / "log.pkl", keys={key: n for n, key in enumerate(flat())}))


def test_pickled_objects_in_zarr_are_left_out(load, tmp_path):
    root = zarr.open_group(tmp_path / "in.zarr", mode="w", zarr_format=2)
    for name, each in (flat() | {"infos": np.zeros(S)}).items():
        root[name] = each
    described = tmp_path / "in.zarr/infos/.zarray"
    pickled = {"dtype": "|O", "filters": [{"id": "pickle", "protocol": 5}]}
    described.write_text(json.dumps(json.loads(described.read_text()) | pickled))
    assert_episodes(load(tmp_path / "in.zarr", "not imported: infos"))
