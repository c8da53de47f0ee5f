import os
import signal
import subprocess

import gymnasium
import pytest

import rlrec
from rlrec.base.threads import usable_cpus
from tests.support import plain
from tests.support.envs import GlobalDraws, Trap, Walk, noisy_script
from tests.support.shell import ENVS, ROOT, committed, run, start, wait_until
from tests.support.systems import posix_only

CHECKPOINT = {"policy": ROOT / "examples" / "ppo-cartpole.zip", "stochastic": True}


@pytest.fixture
def reference(tmp_path):
    return rlrec.collect(Walk, tmp_path / "reference.h5", episodes=40)


@pytest.mark.parametrize("extent", [{"episodes": 24}, {"steps": 2222}])
@pytest.mark.parametrize("policy", [{}, CHECKPOINT])
@pytest.mark.slow
def test_one_result_for_any_workers_and_batch(policy, extent, tmp_path):
    options = {"max_episode_steps": 120, **policy, **extent}
    alone = rlrec.collect("CartPole-v1", tmp_path / "alone.h5", num_envs=1, **options)
    for name, workers, num_envs in (("a.zarr", 2, None), ("b.h5", 3, 5)):
        spread = rlrec.collect(
            "CartPole-v1", tmp_path / name, workers=workers, num_envs=num_envs, **options
        )
        assert spread.digest == alone.digest
        plain.assert_same_arrays(spread.path, alone.path)


@pytest.mark.parametrize("policy", [{}, CHECKPOINT])
def test_shards_in_order_are_a_single_run(policy, tmp_path):
    options = {"episodes": 10, "max_episode_steps": 60, **policy}
    shards = [
        rlrec.collect("CartPole-v1", tmp_path / f"{i}.h5", shard=f"{i}/3", **options)
        for i in range(3)
    ]
    assert [len(shard) for shard in shards] == [3, 3, 4]
    whole = rlrec.collect("CartPole-v1", tmp_path / "whole.h5", **options)
    assert rlrec.concat(shards, tmp_path / "joined.zarr").digest == whole.digest


def test_workers_take_lambdas_filters_and_ids_registered_here(tmp_path):
    gymnasium.register("RegisteredHere-v0", GlobalDraws)
    options = {"episodes": 12, "policy": lambda o: noisy_script(o), "filters": ["stack:2"]}
    alone = rlrec.collect("RegisteredHere-v0", tmp_path / "a.h5", **options)
    assert (
        rlrec.collect("RegisteredHere-v0", tmp_path / "b.h5", workers=2, **options).digest
        == alone.digest
    )


def test_a_worker_that_dies_is_replaced(reference, tmp_path):
    (armed := tmp_path / "armed").touch()
    trap = {"seeds": [int(reference.seeds[17])], "how": "die", "armed": str(armed), "once": True}
    with pytest.warns(rlrec.RlrecWarning, match="done again.*(SIGKILL|status 9)"):
        dataset = rlrec.collect(Trap, tmp_path / "a.h5", episodes=40, env_args=trap, workers=2)
    assert dataset.digest == reference.digest


@pytest.mark.parametrize(
    ("how", "options", "reason"),
    [
        ("die", {"workers": 2}, "(SIGKILL|status 9)"),
        ("hang", {"episode_timeout": 1.0}, "timeout of 1 s"),
        ("step", {"workers": 2}, "trap sprang"),
    ],
)
@pytest.mark.filterwarnings("ignore::rlrec.RlrecWarning")
@pytest.mark.slow
def test_an_episode_that_fails_again_ends_the_run_or_is_skipped(
    how, options, reason, reference, tmp_path
):
    seed = int(reference.seeds[17])
    options |= {"episodes": 40, "env_args": {"seeds": [seed], "how": how}, "resume": True}
    with pytest.raises(rlrec.RlrecError, match=rf"Episode 17 \(seed {seed}\).*{reason}"):
        rlrec.collect(Trap, tmp_path / "a.h5", **options)
    assert committed(tmp_path / "a.h5") == 17
    dataset = rlrec.collect(Trap, tmp_path / "a.h5", max_failures=1, **options)
    assert dataset.digest == reference[[i for i in range(40) if i != 17]].digest


def children(process):
    listing = subprocess.run(["ps", "-A", "-o", "pid=,ppid="], capture_output=True, text=True)
    pairs = [line.split() for line in listing.stdout.splitlines()]
    return [pid for pid, parent in pairs if int(parent) == process.pid]


def alive(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", pid], capture_output=True, text=True).stdout
    return bool(state.strip()) and not state.strip().startswith("Z")


@pytest.mark.parametrize("name", ["SIGKILL", "SIGTERM"])
@pytest.mark.slow
@posix_only
def test_a_stuck_episode_stalls_no_other_and_no_worker_outlives_its_parent(
    name, reference, tmp_path
):
    out, armed = tmp_path / "a.zarr", tmp_path / "armed"
    armed.touch()
    trap = [f"seeds=[{reference.seeds[0]}]", "how=hang", f"armed={armed}"]
    arguments = ["collect", f"{ENVS}:Trap", "--episodes", 40, "-o", out, "--resume"]
    arguments += [word for setting in trap for word in ("--env-arg", setting)]

    def others_are_done():
        return (tmp_path / "a.zarr.partial/run.json").exists() and "39 later" in rlrec.inspect(out)[
            "note"
        ]

    with start(*arguments, "--workers", 2) as process:
        try:
            wait_until(others_are_done)
            workers = children(process)
            process.send_signal(signal.Signals[name])
            process.wait(30)
        finally:
            process.kill()
    assert len(workers) == 2
    wait_until(lambda: not any(map(alive, workers)), seconds=10)
    armed.unlink()
    run(*arguments, "--workers", 3)
    assert rlrec.open(out).digest == reference.digest


@pytest.mark.parametrize("policy", [[], ["--policy", CHECKPOINT["policy"], "--stochastic"]])
@pytest.mark.slow
def test_a_kill_and_a_resume_with_other_workers_under_a_budget_of_steps(policy, tmp_path):
    out, arguments = tmp_path / "a.h5", ["collect", "CartPole-v1", *policy]
    with start(*arguments, "-o", out, "--steps", 10**9, "--workers", 2) as process:
        try:
            wait_until(lambda: committed(out))
        finally:
            process.kill()
    steps = rlrec.open(out).steps + 3333
    run(*arguments, "-o", out, "--steps", steps, "--workers", 3, "--resume")
    run(*arguments, "-o", tmp_path / "b.h5", "--steps", steps)
    assert rlrec.open(out).digest == rlrec.open(tmp_path / "b.h5").digest


@pytest.mark.parametrize(
    ("files", "most"),
    [
        ({"cpu.max": "50000 100000\n"}, 1),
        ({"cpu.max": "max 100000\n"}, 64),
        ({"cpu.max": "250000 100000\n"}, 3),
        ({"cpu.max": "9900000 100000\n"}, 64),
        ({"cpu/cpu.cfs_quota_us": "100000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 64),
    ],
)
def test_auto_respects_a_containers_quota(files, most, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(64), raising=False)
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert usable_cpus(tmp_path) == most
