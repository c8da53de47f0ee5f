"""Logs of plain loops come in row for row, or are refused with flags that then give those rows."""

import csv
import functools
import shutil

import gymnasium
import h5py
import numpy as np
import pytest
import zarr

import rlrec
from tests.core.formats.support import (
    EPISODES,
    assert_episodes,
    assert_same,
    counting,
    endings,
    flat,
    imports,
    quietly,
    write_flat,
)

NAMES = ("observations", "actions", "rewards", "next_observations", "terminals", "timeouts")
STEP = NAMES[:3]


@functools.cache
def logged(env_id, episodes, seed=0):
    """A plain loop's log. In MountainCar, every other episode reaches the goal."""
    env, rows = gymnasium.make(env_id), []
    env.action_space.seed(seed)
    for number in range(episodes):
        observation, _ = env.reset(seed=1000 * seed + number)
        while True:
            action = env.action_space.sample()
            if env_id == "MountainCar-v0" and number % 2:
                action = np.int64(2 * (observation[1] >= 0))
            following, reward, terminated, truncated, _ = env.step(action)
            rows.append((observation, action, reward, following, terminated, truncated))
            observation = following
            if terminated or truncated:
                break
    log = dict(zip(NAMES, map(np.array, zip(*rows))))
    return log | {"dones": log["terminals"] | log["timeouts"]}


@pytest.fixture
def save(tmp_path):
    def save(log, *names, to="in.npz", **others):
        return write_flat(tmp_path / to, **{name: log[name] for name in names}, **others)

    return save


def assert_log(dataset, log):
    assert isinstance(dataset, rlrec.Dataset), dataset.message
    for column, name in zip((*STEP, "terminateds", "truncateds"), (*STEP, *NAMES[4:])):
        np.testing.assert_allclose(dataset.column(column), log[name], 1e-6, err_msg=column)


def test_dones_at_a_time_limit_are_no_terminations(save):
    log = logged("Pendulum-v1", 3)
    source = save(log, *STEP, "dones")
    assert_log(imports(source, "--env", "Pendulum-v1"), log)
    for reading in ("cut off", "met a time limit"):
        assert_log(imports(source).follow(reading), log)


def test_dones_under_another_limit_than_the_environments(save):
    log = counting(90, dones=np.arange(90) % 30 == 29)
    log["observations"] = np.zeros((90, 3), np.float32)
    found = imports(save({}, **log), "--env", "Pendulum-v1").follow("met a time limit")
    assert endings(found) == [(30, 0, 1, 0)] * 3


def test_dones_of_both_kinds(save):
    log = logged("MountainCar-v0", 4)
    source = save(log, *STEP, "dones")
    assert_log(imports(source, "--env", "MountainCar-v0"), log)
    assert_log(imports(source).follow("met a time limit"), log)
    source = save(log, *STEP, dones=log["terminals"])
    assert_log(imports(source, "--env", "MountainCar-v0").follow("limit of --env"), log)


def test_dones_whose_lengths_show_no_limit_need_no_flag(save):
    log = logged("CartPole-v1", 20)
    assert_log(imports(save(log, *STEP, "dones")), log)


def test_dones_under_the_name_terminals(save):
    log = logged("Pendulum-v1", 3)
    source = save(log, *NAMES[:4], terminals=log["dones"])
    assert_log(imports(source).follow("it is one"), log)
    assert imports(source).follow("terminated too").column("terminateds").sum() == 3


@pytest.mark.parametrize("flags", [(), ("--env", "CartPole-v1")])
def test_starts_do_not_say_how_episodes_end(save, flags):
    log = logged("CartPole-v1", 20)
    source = save(log, *STEP, episode_starts=np.roll(log["dones"], 1))
    assert_log(imports(source, *flags).follow("they terminated"), log)


@pytest.mark.parametrize("env, episodes", [("CartPole-v1", 20), ("MountainCar-v0", 4)])
def test_td3s_not_done(save, env, episodes):
    log = logged(env, episodes)
    arrays = dict(zip(("state", "action", "reward", "next_state"), log.values()))
    assert_log(imports(save({}, **arrays, not_done=1.0 - log["terminals"][:, None])), log)
    masks = {"masks": 1.0 - log["terminals"], "dones_float": 1.0 * log["dones"]}
    assert_log(imports(save(log, *NAMES[:4], **masks)), log)


@pytest.mark.parametrize("capacity", [1000, 50])
def test_a_ring_buffer_gives_its_filled_rows_in_order(save, capacity):
    log = logged("CartPole-v1", 5)
    count, ring = len(log["dones"]), {}
    for name in NAMES:
        ring[name] = np.zeros((capacity, *log[name].shape[1:]), log[name].dtype)
        for row, value in enumerate(log[name]):
            ring[name][row % capacity] = value
    found = imports(save(ring, *NAMES, ptr=count % capacity, size=min(count, capacity)))
    assert_log(found, {name: each[-capacity:] for name, each in log.items()})


def test_terminals_alone_need_the_time_limit(save):
    log = logged("MountainCar-v0", 4)
    source = save(log, *STEP, "terminals")
    assert "--episode-length N" in imports(source).message
    assert_log(imports(source, "--env", "MountainCar-v0"), log)
    assert_log(imports(source, "--episode-length", "200"), log)


def test_demonstrations_are_not_taken_for_ogbenchs(save):
    log = logged("CartPole-v1", 20)
    refusal = imports(save(log, "observations", "actions", "terminals"))
    found = refusal.follow("every episode terminated")
    assert_same(found.column("observations"), log["observations"])
    assert_same(found.column("terminateds"), log["terminals"])
    found = refusal.follow("OGBench")
    assert_same(found.column("observations"), log["observations"][~log["terminals"]])


@pytest.mark.parametrize("name, value", [("over", True), ("alive", False)])
def test_an_unknown_flag_is_named_or_dismissed(save, name, value):
    log = logged("CartPole-v1", 20)
    refusal = imports(save(log, *STEP, **{name: log["dones"] == value}), "--episode-length", "1000")
    for reading in ("every end", "terminations"):
        assert_log(refusal.follow(reading), log)
    dismissed = refusal.follow("ends no episode")
    assert len(dismissed) == 1 and name in dismissed[0].extras


def test_a_gripper_is_not_taken_for_an_end_flag(save):
    arrays = counting(40, closed=np.arange(40) % 20 > 12)
    found = imports(save({}, **arrays), "--episode-length", "20")
    assert endings(found) == [(20, 0, 1, 0)] * 2
    assert_same(found.column("extras/closed"), arrays["closed"])


def lanes_of(steps=64, count=3):
    """Each array as (steps, environments, ...), and the log of each environment in turn."""
    logs = [logged("CartPole-v1", 8, seed) for seed in range(count)]
    stacked = {name: np.stack([log[name][:steps] for log in logs], 1) for name in logs[0]}
    return stacked, in_turn(stacked)


def in_turn(stacked):
    log = {name: np.concatenate(each.swapaxes(0, 1)) for name, each in stacked.items()}
    steps = len(stacked["rewards"])
    log["timeouts"][steps - 1 :: steps] |= ~log["terminals"][steps - 1 :: steps]
    return log


def test_a_rollout_is_not_read_along_its_environments(save):
    stacked, log = lanes_of()
    for flags in (["dones"], ["terminals", "timeouts"]):
        source = save(stacked, *STEP, *flags)
        assert_log(imports(source, "--env", "CartPole-v1").follow("64 steps of 3"), log)
    assert_log(imports(save(stacked, *NAMES)), log)
    swapped = {name: each.swapaxes(0, 1) for name, each in stacked.items()}
    assert_log(imports(save(swapped, *STEP, *NAMES[4:])).follow("3 episodes or"), log)


def test_cleanrls_dones_come_a_row_late(save):
    stacked, log = lanes_of()
    late = np.insert(stacked["dones"][:-1], 0, False, axis=0)
    source = save(stacked, *STEP, dones=late, logprobs=stacked["rewards"])
    found = imports(source, "--time-major").follow("as there").follow("they terminated")
    log["terminals"][63::64], log["timeouts"][63::64] = False, True  # the file lacks the last flag
    assert_log(found, log)


def test_the_log_of_a_vector_environment_that_resets_on_the_next_step(save):
    envs = gymnasium.make_vec("CartPole-v1", 2, vectorization_mode="sync")
    envs.action_space.seed(0)
    (observations, _), rows = envs.reset(seed=0), []
    for _ in range(80):
        following, *outcome, _ = envs.step(actions := envs.action_space.sample())
        rows.append((observations, actions, outcome[0], following, *outcome[1:]))
        observations = following
    stacked = dict(zip(NAMES, map(np.array, zip(*rows))))
    log = in_turn(stacked)
    log = {name: each[log["rewards"] != 0] for name, each in log.items()}
    longer = {"observations": np.concatenate([stacked["observations"], [observations]])}
    short = (*STEP, *NAMES[4:])
    for arrays, names in ((stacked, NAMES), (stacked, short), (stacked | longer, short)):
        found = imports(save(arrays, *names), "--time-major").follow("Gymnasium")
        assert_log(found, log)
        assert_same(found[0].final_observation, log["next_observations"][len(found[0]) - 1])


def test_steps_by_agents(save):
    stacked, _ = lanes_of(8)
    refusal = imports(save(stacked, *STEP))
    found = refusal.follow("environments or agents").follow("cut off")
    assert_same([each.observations for each in found], list(stacked["observations"].swapaxes(0, 1)))


@pytest.mark.parametrize("counts_episodes", [False, True])
def test_a_table_in_which_environments_take_turns(tmp_path, counts_episodes):
    stacked, log = lanes_of()
    episodes = np.cumsum(stacked["dones"], axis=0) - stacked["dones"]
    with open(tmp_path / "in.csv", "w", newline="") as file:
        names = ["env_id", "obs", "action", "reward", "terminated", "truncated", "episode"]
        columns = [stacked[name] for name in (*STEP, *NAMES[4:])] + [episodes]
        rows = [[at[1], *(c[at].tolist() for c in columns)] for at in np.ndindex(episodes.shape)]
        csv.writer(file).writerows(row[: 6 + counts_episodes] for row in [names, *rows])
    found = imports(tmp_path / "in.csv")
    order = np.argsort([each.extras["env_id"][0] for each in found], kind="stable")
    assert_log(found[order.tolist()], log)


def after(episode):
    """An episode's rows with each action beside its result, and zeros beside the reset."""
    rows = {name: np.insert(each, 0, 0, axis=0) for name, each in episode.items()}
    return rows | {"observations": episode["observations"]}


def test_alignment_after(save, blocks):
    arrays = {name: np.concatenate([after(e)[name] for e in EPISODES]) for name in EPISODES[0]}
    assert_episodes(imports(save({}, **arrays), "--alignment", "after"))
    arrays["dones"] = arrays.pop("timeouts") | arrays["terminals"]
    assert_episodes(imports(save({}, **arrays)).follow("is the reset"))
    assert imports(save({}, **arrays)).follow("each row is a step").steps == len(arrays["dones"])


def test_alignment_after_without_a_row_for_the_reset_keeps_the_first_action(save):
    found = imports(save({}, **counting(5, timeouts=[0, 0, 1, 0, 1])), "--alignment", "after")
    assert [each.observations[:, 0].tolist() for each in found] == [[1, 2], [4]]
    assert [each.rewards.tolist() for each in found] == [[2, 3], [5]]
    assert [each.reset_info["spare_row"]["rewards"] for each in found] == [1, 4]


def test_next_observations_rule_out_the_alignment_after(save):
    assert_episodes(imports(save({}, **flat()), "--alignment", "after").follow("that is so"))


@pytest.mark.parametrize("env", ["Pendulum-v1", "CartPole-v1"])
def test_rlrecs_own_dreamer_export(tmp_path, env):
    filters = ["scale-actions"] if env == "Pendulum-v1" else []
    own = rlrec.collect(
        env, tmp_path / "own.h5", episodes=12, max_episode_steps=20, filters=filters
    )
    rlrec.export(own, tmp_path / "episodes", format="dreamer")
    back = imports(tmp_path / "episodes", *([] if filters else ["--env", env]))
    for ours, theirs in zip(back, own, strict=True):
        for name in ("observations", "actions", "rewards", "final_observation", "terminateds"):
            assert_same(getattr(ours, name), getattr(theirs, name))
    assert len(imports(min((tmp_path / "episodes").glob("*.npz")))[0]) == len(own[0])


def drq_rows(episode):
    rows = after(episode)
    signals = {"reward": rows["rewards"][:, None], "discount": 1.0 - rows["terminals"][:, None]}
    return {"observation": rows["observations"], "action": rows["actions"]} | signals


def test_episode_files_of_drq_and_exorl(tmp_path, blocks):
    for number, episode in zip((2, 9, 10, 100), EPISODES):
        name = f"episode_{number}_{len(episode['actions'])}.npz"
        np.savez(tmp_path / name, **drq_rows(episode), physics=2 * episode["observations"])
    found = imports(tmp_path)
    assert_episodes(found)
    assert_same(found[1].infos["physics"], 2 * found[1].next_observations)
    assert_same(found[1].reset_info["physics"], 2 * found[1].observations[0])


def test_shards_of_v_d4rl_may_part_an_episode(tmp_path):
    arrays = {
        name: np.concatenate([drq_rows(e)[name] for e in EPISODES])
        for name in drq_rows(EPISODES[0])
    }
    arrays["step_type"] = np.concatenate([[0, *[1] * (len(e["actions"]) - 1), 2] for e in EPISODES])
    for number, rows in enumerate((slice(6), slice(6, None))):
        write_flat(tmp_path / f"shard_{number}.hdf5", **{n: a[rows] for n, a in arrays.items()})
    assert_episodes(imports(tmp_path))


def test_d3rlpy_before_1_has_each_reward_a_row_late(save):
    def with_last(episode):
        rows = after(episode)
        rows["actions"] = np.roll(rows["actions"], -1, axis=0)
        rows["episode_terminals"] = rows.pop("timeouts") | rows["terminals"]
        return rows

    episodes = list(map(with_last, EPISODES))
    arrays = {name: np.concatenate([each[name] for each in episodes]) for name in episodes[0]}
    assert_episodes(imports(save({}, to="in.h5", **arrays, discrete_action=False)))


def test_d4rls_simulator_state_goes_with_its_own_observation(save, tmp_path, blocks):
    found = imports(save({}, to="in.hdf5", **flat(), **{"infos/qpos": flat()["observations"]}))
    for episode in found:
        assert_same(episode.reset_info["qpos"], episode.observations[0])
        assert_same(episode.infos["qpos"][:-1], episode.observations[1:])
        assert episode.infos["qpos"].mask[-1].all()
    batch = next(iter(found.transitions(32, infos="qpos")))
    assert_same(batch["infos"]["qpos"], batch["observations"])
    quietly(rlrec.export, found, tmp_path / "maze-v0", format="minari")
    with h5py.File(tmp_path / "maze-v0/data/main_data.hdf5") as file:
        assert_same(file["episode_1/infos/qpos"][:-1], file["episode_1/observations"][:-1])


def test_terminals_that_mark_a_goal(save):
    steps = np.arange(90)
    maze = counting(90, terminals=steps % 30 // 2 == 5, timeouts=steps % 30 == 29)
    assert imports(save({}, **maze)).follow("a goal").lengths.tolist() == [30] * 3


def test_episodes_of_one_step_need_no_flag(tmp_path):
    own = rlrec.collect(
        "FrozenLake-v1", tmp_path / "own.h5", episodes=40, env_args={"desc": ["SH", "HG"]}
    )
    names = {"terminals": "terminateds", "timeouts": "truncateds"} | dict(zip(STEP, STEP))
    source = write_flat(
        tmp_path / "in.npz", **{name: own.column(path) for name, path in names.items()}
    )
    assert imports(source).lengths.tolist() == own.lengths.tolist()


@pytest.mark.parametrize("name", ["in.h5", "in.zarr"])
def test_rows_that_were_never_written_are_refused_at_once(tmp_path, name):
    names = ("observations", "actions", "rewards", "terminals", "timeouts")
    if name == "in.h5":
        with h5py.File(tmp_path / name, "w") as file:
            for each in names:
                file.create_dataset(each, (10**11,), "f4", chunks=(1000,) if each < "r" else None)
    else:
        root = zarr.open_group(tmp_path / name, mode="w")
        for each in names:
            root.create_array(each, shape=(10**11,), dtype="f4", chunks=(1000,))
    assert "100,000,000,000 rows, of which almost none" in imports(tmp_path / name).message


@pytest.mark.parametrize("is_zipped", [False, True])
@pytest.mark.parametrize(
    "layout",
    [{"zarr_format": 2}, {"zarr_format": 3}, {"zarr_format": 3, "shards": (500,)}],
    ids=str,
)
def test_a_zarr_array_is_refused_only_if_almost_none_is_written(
    tmp_path, monkeypatch, layout, is_zipped
):
    monkeypatch.setattr("rlrec.formats.importing.rows.MAX_UNWRITTEN_BYTES", 1000)

    def buffer_with(written_rows):
        path = tmp_path / f"{written_rows}.zarr"
        root = zarr.open_group(path, mode="w", zarr_format=layout["zarr_format"])
        for name in ("observations", "actions", "rewards", "terminals", "timeouts"):
            array = root.create_array(
                name, shape=(60_000,), dtype="f4", chunks=(250,), shards=layout.get("shards")
            )
            array[:written_rows] = np.arange(written_rows) % 10 == 9
        return shutil.make_archive(path, "zip", path) if is_zipped else path

    with pytest.raises(rlrec.RlrecError, match="60,000 rows, of which almost none"):
        rlrec.import_dataset(buffer_with(500), tmp_path / "a.h5")
    assert rlrec.import_dataset(buffer_with(1000), tmp_path / "b.h5").steps >= 1000
