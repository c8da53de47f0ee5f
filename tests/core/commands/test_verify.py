import shutil

import gymnasium
import h5py
import numpy as np
import pytest

import rlrec
from tests.core.commands.helpers import (
    COUNTER,
    ENVS,
    arrays,
    change,
    edit_manifest,
    forge,
    manifest,
)


def problems(path, **options):
    report = rlrec.verify(path, **options)
    assert report["ok"] == (not report["problems"])
    return " ".join(report["problems"])


def replay(path, **options):
    return rlrec.verify(path, replay=True, trust_code=True, **options)


def counter(tmp_path, trait, **options):
    path = tmp_path / "counter.h5"
    return rlrec.collect(COUNTER, path, episodes=6, env_args={"trait": trait}, **options).path


def test_a_sound_dataset_passes_and_replays(motley):
    report = replay(motley)
    assert (report["problems"], report["warnings"]) == ([], [])
    assert report["passed"] == ["layout", "checksums", "spaces", "invariants", "replay"]
    assert report["replay"]["episodes"] == manifest(motley)["episodes"]
    assert replay(motley, sample=3, seed=1)["replay"]["episodes"] == 3


def test_one_changed_value_in_any_column(motley, tmp_path):
    columns = arrays(motley)
    assert {"masks/infos/late", "infos/note", "log_probs", "episodes/seeds"} < columns.keys()
    for name, column in columns.items():
        path, index = shutil.copy(motley, tmp_path / "changed.h5"), (-1,) * column.ndim
        old = column[index]
        change(path, name, index, b"1" if column.dtype == object else not old)
        assert name in problems(path)


def test_damage_is_reported_column_by_column(copy):
    with h5py.File(copy) as file:
        offset = file["actions"].id.get_chunk_info(0).byte_offset
    change(copy, "rewards", 0, 9)
    with open(copy, "r+b") as file:
        file.seek(offset + 20)
        file.write(bytes(20))
    found = problems(copy, replay=True)
    assert "actions, from row 0, cannot be read" in found
    assert "rewards fails its checksum" in found
    copy.write_bytes(copy.read_bytes()[:5000])
    assert "cut off" in problems(copy)


@pytest.mark.parametrize(
    ("column", "index", "value", "message"),
    [
        ("terminateds", 6, True, "terminateds is set at episode 1, step 1, before"),
        ("terminateds", 14, False, "nor truncateds set in 1 episode, first in episode 2"),
        ("rewards", 16, 7, "not the sum of the rewards in 1 episode, first in episode 3"),
        ("episodes/sources", 4, 1, "names no source in 1 episode, first in episode 4"),
        ("episodes/unfinished", 5, True, "without a truncation"),
        ("actions", 11, 2, "actions is outside its space in 1 row, first at episode 2, step 1"),
    ],
)
def test_invariants_hold_without_the_checksums(tmp_path, column, index, value, message):
    path = counter(tmp_path, None)
    forge(path, column, index, value)
    assert message in problems(path)
    assert "checksums" in rlrec.verify(path)["passed"]


def test_a_manifest_that_is_wrong(copy):
    edit_manifest(copy, lambda found: found.update(digest="0" * 64))
    assert "but the manifest says 000" in problems(copy)
    edit_manifest(copy, lambda found: found["columns"].pop("truncateds"))
    assert "truncateds is missing" in problems(copy)


@pytest.mark.parametrize(("trait", "problem"), [("nan", "NaN"), ("outside", "outside its space")])
def test_anomalies(tmp_path, trait, problem):
    with pytest.warns(rlrec.RlrecWarning):
        path = counter(tmp_path, trait)
    message = f"observations is {problem} in 6 rows, first at episode 0, step 3"
    assert message in problems(path)
    report = replay(path, allow_anomalies=True)
    assert report["ok"]
    assert message in report["warnings"][0]


def test_gates(motley):
    columns, digest = arrays(motley), manifest(motley)["digest"]
    mean = columns["episodes/returns"][:-1].mean()  # the last one is unfinished
    count = len(columns["episodes/returns"])
    rate = columns["infos/is_success"].sum() / (count - 1)
    gates = {"min_mean_return": mean, "min_success_rate": rate, "min_episodes": count}
    assert not problems(motley, digest=digest, **gates)
    for name, limit in gates.items():
        higher = limit + (1 if name == "min_episodes" else 1e-6)
        assert name.replace("_", "-") in problems(motley, **{name: higher})
    assert f"The digest is {digest}" in problems(motley, digest="abc")
    with pytest.raises(rlrec.UsageError, match="empty"):
        rlrec.verify(motley, digest="")


def test_an_incomplete_run_fails(tmp_path):
    with pytest.raises(rlrec.RlrecError, match="a bad seed"):
        counter(tmp_path, "raises")
    assert "incomplete" in problems(tmp_path / "counter.h5")


@pytest.mark.parametrize(
    ("column", "index", "episode", "step"),
    [("observations", (13, 0), 2, 3), ("episodes/final_observations", (4, 1), 4, 4)],
)
def test_replay_catches_a_recomputed_digest(tmp_path, column, index, episode, step):
    path = counter(tmp_path, None)
    forge(path, column, index, 0.25)
    assert not problems(path)
    report = replay(path)
    assert report["replay"]["first_difference"] == {
        "episode": episode,
        "step": step,
        "column": column,
    }
    assert f"episode {episode}, step {step}: {column} holds 0.25" in report["problems"][0]


@pytest.mark.filterwarnings("ignore::rlrec.RlrecWarning")
def test_replay_exposes_leaking_state(tmp_path):
    report = replay(counter(tmp_path, "leaks"))
    assert not report["ok"]
    assert report["replay"]["first_difference"] == {
        "episode": 0,
        "step": 2,
        "column": "observations",
    }


def test_infos_that_differ_are_a_warning(tmp_path):
    report = replay(counter(tmp_path, "clock"))
    assert report["ok"]
    assert "infos/time" in report["warnings"][0]


@pytest.mark.parametrize(
    ("env", "options"),
    [
        (COUNTER, {"env_args": {"trait": "globals"}}),
        (COUNTER, {"env_args": {"trait": "vector"}}),
        (COUNTER, {"env_args": {"trait": "clock"}, "infos": False}),
        ("Taxi", {"filters": ["drop-infos:prob"], "max_episode_steps": 7}),
        ("CartPole-v1", {"policy": ["random", "heuristic"], "steps": 700, "episodes": None}),
        ("Pendulum-v1", {"filters": ["stack:2", "scale-actions", "clip-rewards"]}),
        ("Pendulum-v1", {"policy": f"{ENVS}:full_throttle", "action_repeat": 2}),
    ],
)
def test_recipes_replay(tmp_path, env, options):
    dataset = rlrec.collect(env, tmp_path / "out.h5", **{"episodes": 3} | options)
    before = np.random.get_state()[1].tolist()
    report = replay(dataset)
    assert (report["problems"], report["warnings"]) == ([], [])
    assert report["replay"]["episodes"] == len(dataset)
    assert np.random.get_state()[1].tolist() == before


def test_a_filter_that_loses_the_actions_is_named(tmp_path):
    script = tmp_path / "rounding.py"
    script.write_text(
        "import rlrec\n\nclass Round(rlrec.Filter):\n"
        "    def action(self, action):\n        return action.round()\n"
    )
    path = tmp_path / "out.h5"
    rlrec.collect("Pendulum-v1", path, episodes=2, filters=[f"{script}:Round"])
    report = replay(path)
    assert (report["ok"], report["replay"]["episodes"]) == (False, 0)
    assert "Round cannot give back the exact actions" in report["problems"][0]


def test_named_code_runs_only_when_trusted(copy, tmp_path):
    script, mark = tmp_path / "other.py", tmp_path / "ran"
    script.write_text(f"open({str(mark)!r}, 'w').close()\n{ENVS.read_text()}")
    edit_manifest(copy, lambda found: found["sources"][0]["recipe"].update(env=f"{script}:Motley"))
    assert "--trust-code" in problems(copy, replay=True)
    assert not mark.exists()
    assert replay(copy)["ok"]
    assert mark.exists()


def test_a_replay_that_can_check_nothing_fails(copy):
    edit_manifest(copy, lambda found: found["sources"][0]["recipe"].pop("env"))
    assert "does not say how to make" in problems(copy, replay=True)


def test_a_loop_that_resets_early_and_not_always_with_a_seed(tmp_path):
    with rlrec.Recorder(gymnasium.make("CartPole-v1"), tmp_path / "out.h5") as env:
        for seed in (1, None, 2):
            env.reset(seed=seed)
            for action in (0, 1, 0):
                env.step(action)
    report = rlrec.verify(tmp_path / "out.h5", replay=True, sample=1.0)
    assert (report["ok"], report["replay"]["episodes"]) == (True, 2)
    assert report["warnings"] == ["1 episode cannot be replayed: no seed is stored."]


def test_collect_cuts_nowhere_but_at_its_limits(tmp_path):
    path = counter(tmp_path, None)
    forge(path, "truncateds", 9, True)
    edit_manifest(path, lambda found: found["outcomes"].update(terminated=5, both=1))
    first = replay(path)["replay"]["first_difference"]
    assert first == {"episode": 1, "step": 4, "column": "truncateds"}


def test_replay_after_a_filter_made_numbers_of_vector_rewards(tmp_path):
    script = tmp_path / "weigh.py"
    script.write_text(
        "import rlrec\n"
        "class Weigh(rlrec.Filter):\n"
        "    def reward(self, value): return value @ [1, 10]\n"
    )
    vector = rlrec.collect(COUNTER, tmp_path / "v.h5", episodes=3, env_args={"trait": "vector"})
    path = tmp_path / "weighed.h5"
    with rlrec.select(vector, path, filters=[f"{script}:Weigh"]) as weighed:
        assert weighed[1].rewards.tolist() == (1 + 10 * vector[1].actions).tolist()
    assert not problems(path, replay=True, trust_code=True)
    forge(path, "rewards", slice(5, 7), arrays(path)["rewards"][5:7] + np.array([1, -1]))
    assert "episode 1, step 0: rewards" in problems(path, replay=True, trust_code=True)
