"""Buffers, tables and folders as people's own loops leave them."""

import csv
import pickle

import numpy as np
import pytest

from tests.core.formats.support import (
    EPISODES,
    assert_episodes,
    assert_same,
    flat,
    imports,
    write_flat,
)
from tests.core.formats.test_conventions import NAMES, STEP, after, assert_log, lanes_of, logged
from tests.core.formats.test_episode_files import demo, write_demos
from tests.core.formats.test_layouts import LENGTHS, MASK, padded

FLAGS = NAMES[4:]


def write_table(path, columns):
    with open(path, "w", newline="") as file:
        rows = zip(*(np.asarray(each).tolist() for each in columns.values()))
        csv.writer(file).writerows([list(columns), *rows])
    return path


def taking_turns(stacked, **ids):
    return {name: np.concatenate(stacked[name]) for name in (*STEP, *FLAGS)} | ids


def test_a_table_in_a_folder_is_sorted_as_it_is_alone(tmp_path):
    stacked, log = lanes_of()
    write_table(tmp_path / "log_0.csv", taking_turns(stacked, env_id=np.arange(192) % 3))
    assert_log(imports(tmp_path), log)


def test_environments_under_an_unknown_name_or_two_names(tmp_path):
    (stacked, log), lanes = lanes_of(count=4), np.arange(256) % 4
    source = write_table(tmp_path / "in.csv", taking_turns(stacked, player=lanes))
    assert_log(imports(source).follow("take turns"), log)
    write_table(source, taking_turns(stacked, env_id=lanes // 2, agent_id=lanes % 2))
    assert_log(imports(source), log)


def test_two_logs_whose_ids_both_count_from_zero(tmp_path):
    log = logged("CartPole-v1", 6)
    ids = (np.cumsum(log["dones"]) - log["dones"]) % 3
    columns = {name: log[name] for name in STEP} | {"episode": ids}
    refusal = imports(write_table(tmp_path / "in.csv", columns), "--unknown-ends", "terminated")
    assert_log(refusal.follow("starts again"), log)
    assert_log(imports(write_table(tmp_path / "in.csv", columns | {"terminal": log["dones"]})), log)


def test_a_pickled_list_of_a_vector_environments_steps(tmp_path):
    stacked, log = lanes_of()
    steps = [{name: stacked[name][t] for name in (*STEP, *FLAGS)} for t in range(64)]
    (tmp_path / "in.pkl").write_bytes(pickle.dumps(steps))
    assert_log(imports(tmp_path / "in.pkl").follow("one step of 3"), log)


def test_a_folder_of_rollouts_is_refused(tmp_path):
    for number in range(2):
        write_flat(tmp_path / f"{number}.npz", **lanes_of()[0])
    assert "Import each alone" in imports(tmp_path).message


def test_next_observations_that_are_those_after_a_reset(tmp_path):
    stacked, log = lanes_of()
    stacked["next_observations"] = np.roll(stacked["observations"], -1, axis=0)
    found = (
        imports(write_flat(tmp_path / "in.npz", **stacked))
        .follow("next episode's first step")
        .follow("64 steps")
    )
    assert_log(found, log)
    assert found[0].final_observation is None


@pytest.mark.parametrize(
    "counters", [{}, {"_size": 11, "_pointer": 11}, {"idx": 11, "full": False}]
)
def test_the_unfilled_rows_of_a_buffer_are_no_steps(tmp_path, counters):
    fill = 7 if counters else 0
    arrays = {
        name: np.insert(each, [11] * 9, fill * (each.dtype != bool), 0)
        for name, each in flat().items()
    }
    assert_episodes(imports(write_flat(tmp_path / "in.npz", **arrays, **counters)))


def test_done_beside_trunc(tmp_path):
    arrays = flat(*STEP) | {"done": flat()["terminals"], "trunc": flat()["timeouts"]}
    assert_episodes(imports(write_flat(tmp_path / "in.npz", **arrays)), has_finals=False)


def test_next_observations_in_a_wider_type(tmp_path):
    wide = flat()["next_observations"].astype(np.float64) * (1 + 1e-10)
    found = imports(write_flat(tmp_path / "in.npz", **flat() | {"next_observations": wide}))
    assert found.lengths.tolist() == LENGTHS.tolist()


def test_a_demonstration_stays_whole_where_its_next_observations_are_noisy(tmp_path):
    arrays = demo(4) | {"next_obs/at": demo(4, 1.001)["obs/at"]}
    (episode,) = imports(write_demos(tmp_path / "in.hdf5", {"demo_0": arrays}))
    assert_same(episode.extras["next_obs"]["at"], arrays["next_obs/at"])


@pytest.mark.parametrize("dumps", [EPISODES, [EPISODES[:1], EPISODES[1:]]])
def test_a_pickle_that_was_added_to(tmp_path, dumps):
    (tmp_path / "in.pkl").write_bytes(b"".join(map(pickle.dumps, dumps)))
    assert_episodes(imports(tmp_path / "in.pkl"))


def test_pickled_lists_of_episodes_are_splits(tmp_path):
    (tmp_path / "in.pkl").write_bytes(pickle.dumps({"train": EPISODES[:3], "val": EPISODES[3:]}))
    assert_episodes(found := imports(tmp_path / "in.pkl"))
    assert [list(each.splits) for each in found] == [["train"]] * 3 + [["val"]]


def test_a_mask_that_is_not_done_among_padding_of_zeros(tmp_path):
    arrays = {name: padded(name) for name in (*STEP, *FLAGS)}
    arrays["masks"] = MASK & ~arrays["terminals"] & ~arrays["timeouts"]
    arrays["observations"] = padded("observations", 6)
    assert_episodes(imports(write_flat(tmp_path / "in.npz", **arrays)))


def test_padding_of_an_episode_without_a_flag_and_with_another_number(tmp_path):
    arrays = {name: padded(name, 7) for name in (*STEP, "terminals")}
    arrays["observations"] *= np.arange(7)[:, None] < LENGTHS[:, None, None]
    assert_episodes(imports(write_flat(tmp_path / "a.npz", **arrays)), has_finals=False)
    arrays = {name: padded(name, 7, -1) for name in STEP} | {
        name: padded(name, 7) for name in FLAGS
    }
    arrays["observations"][np.arange(7) >= LENGTHS[:, None]] = -1
    assert_episodes(imports(write_flat(tmp_path / "b.npz", **arrays)), has_finals=False)


def test_episode_files_with_both_flags_and_a_row_for_the_reset(tmp_path):
    for number, episode in enumerate(EPISODES):
        write_flat(tmp_path / f"{number}.npz", **after(episode), seed=10 + number)
    assert_episodes(found := imports(tmp_path).follow("is the reset"))
    assert [each.reset_info["seed"] for each in found] == [10, 11, 12, 13]


def test_crafters_episodes_have_whole_numbers_for_actions(tmp_path):
    log = logged("CartPole-v1", 1)
    rows = after({name: log[name] for name in (*STEP, "terminals")})
    frames = np.ones((len(rows["rewards"]), 8, 8, 3), np.uint8)
    discount = np.insert(1.0 - log["terminals"], 0, 0)
    signals = {"action": rows["actions"], "reward": rows["rewards"], "done": rows["terminals"]}
    write_flat(
        tmp_path / "e.npz", image=frames, semantic=frames[..., 0], discount=discount, **signals
    )
    (episode,) = imports(tmp_path)
    assert_same((episode.actions, episode.terminateds), (log["actions"], log["terminals"]))
    assert episode.observations.shape[1:] == (8, 8, 3)


def test_demonstrations_with_qpos_are_not_ogbenchs(tmp_path):
    log = logged("CartPole-v1", 6)
    arrays = {name: log[name] for name in ("observations", "terminals")}
    source = write_flat(
        tmp_path / "in.npz", **arrays, actions=log["actions"] + 1, qpos=log["rewards"]
    )
    assert imports(source).follow("every episode terminated").steps == len(log["dones"])


def test_a_table_whose_reset_rows_have_no_action(tmp_path):
    columns = {
        "obs": [1.5, 2.5, 3.5],
        "action": ["", 1, 0],
        "reward": ["", 1, 2],
        "done": [0, 0, 1],
    }
    source = write_table(tmp_path / "in.csv", columns)
    assert "--alignment after" in imports(source).message
    (episode,) = imports(source, "--alignment", "after")
    assert_same((episode.observations, episode.actions), ([1.5, 2.5], [1, 0]))


@pytest.mark.parametrize("stray", ["day2/9.npz", "9.csv.gz", "9.parquet"])
def test_no_file_of_a_folder_is_skipped_unnoticed(tmp_path, stray):
    for number, episode in enumerate(EPISODES):
        write_flat(tmp_path / f"{number}.npz", **episode)
    (tmp_path / "day2").mkdir()
    (tmp_path / stray).touch()
    assert "*." in imports(tmp_path).message
