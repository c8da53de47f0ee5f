"""A status of 0 means done, a gate can fail, and a message gives only advice that can help."""

import errno
import os
import stat
from pathlib import Path

import gymnasium
import numpy as np
import pytest

import rlrec
from tests.support import shell
from tests.support.envs import Walk
from tests.support.failed_writes import without_bytecode
from tests.support.systems import posix_only

EXITS = """
import sys, gymnasium, rlrec
from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv

def quits(*arguments):
    sys.exit()

@rlrec.batched
def batch(observations):
    sys.exit(0)

class Simulator(CartPoleVectorEnv):
    step = quits
"""
HANGS = """
import pathlib, time

def third(episode):
    if episode.number == 2:
        pathlib.Path("hanging").touch()
        time.sleep(600)
    return True
"""
RECORD = ("collect", "--episodes", 3, "-o", "out.h5")


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "arguments",
    [
        (*RECORD, "CartPole-v1", "--where", "mine.py:quits"),
        (*RECORD, "CartPole-v1", "--filter", "mine.py:quits"),
        (*RECORD, "CartPole-v1", "--wrapper", "mine.py:quits"),
        (*RECORD, "mine.py:quits"),
        (*RECORD, "CartPole-v1", "--vector", "--policy", "mine.py:batch"),
        (*RECORD, "mine.py:Simulator", "--vector", "--autoreset-mode", "next-step"),
        (
            "select",
            shell.ROOT / "tests/data/version-2.h5",
            "-o",
            "out.h5",
            "--where",
            "mine.py:quits",
        ),
    ],
    ids=["where", "filter", "wrapper", "factory", "batched script", "simulator", "select"],
)
def test_an_exit_in_the_users_code_is_an_error(arguments):
    Path("mine.py").write_text(EXITS)
    assert "SystemExit" in shell.run(*arguments, status=1).stderr
    assert not Path("out.h5").exists()


@pytest.mark.slow
@posix_only
def test_a_condition_that_hangs_does_not_keep_a_stopped_job_alive():
    Path("mine.py").write_text(HANGS)
    with shell.start(*RECORD, "CartPole-v1", "--where", "mine.py:third") as job:
        try:
            shell.wait_until(Path("hanging").exists)
            job.terminate()
            assert job.wait(60) == 143
        finally:
            job.kill()


@pytest.mark.slow
def test_the_timeout_covers_a_condition_that_hangs():
    Path("mine.py").write_text(HANGS)
    limits = "--episode-timeout", 1, "--max-failures", 1
    shell.run(*RECORD, "CartPole-v1", "--where", "mine.py:third", *limits)
    assert rlrec.open("out.h5").column("episodes/numbers").tolist() == [0, 1, 3]


class Wide(Walk):
    """Actions within ±3 do not come back from ±1 bit for bit."""

    action_space = gymnasium.spaces.Box(-3, 3, (1,))
    bonus = 0

    def reward(self):
        return self.bonus


def test_a_replay_never_passes_without_taking_the_steps(monkeypatch):
    dataset = rlrec.collect(Wide, "a.h5", episodes=3, filters="scale-actions")
    (problem,) = rlrec.verify(dataset, replay=True, trust_code=True)["problems"]
    assert "cannot give back the exact actions" in problem and "--tolerance" in problem
    near = {"replay": True, "trust_code": True, "tolerance": 1e-4}
    assert rlrec.verify(dataset, **near)["ok"]
    monkeypatch.setattr(Wide, "bonus", 1)
    assert rlrec.verify(dataset, **near)["replay"]["differing"] == 3


def test_a_replay_of_only_some_episodes_has_to_be_asked_for():
    with rlrec.Recorder(gymnasium.make("CartPole-v1"), "a.h5") as env:
        for seed in (0, None):
            env.reset(seed=seed)
            env.step(0)
    assert "--sample 1.0" in rlrec.verify("a.h5", replay=True)["problems"][0]
    assert rlrec.verify("a.h5", replay=True, sample=1.0)["ok"]


def test_a_failed_replay_names_a_policy_that_changes_its_environment():
    def meddler(observation, env):
        env.unwrapped.force_mag = 3.0
        return 0

    dataset = rlrec.collect("CartPole-v1", "a.h5", episodes=1, policy=meddler)
    assert "policy or a wrapper changed the" in rlrec.verify(dataset, replay=True)["problems"][0]
    with pytest.raises(rlrec.RlrecError, match="the policy changed the environment"):
        rlrec.replay(dataset, "b.h5")


def test_a_gate_says_that_it_judges_chosen_episodes():
    everything = rlrec.collect("CartPole-v1", "all.h5", episodes=200)
    attempts = np.flatnonzero(everything.returns >= 50)[2] + 1
    rlrec.collect("CartPole-v1", "kept.h5", episodes=3, min_return=50)
    said = shell.run("verify", "kept.h5", "--min-mean-return", 50).stderr
    assert f"kept {3 / attempts:.1%} of {attempts} attempts" in said
    best = rlrec.select(everything, "best.h5", top=0.1)
    assert "10.0% of 200" in rlrec.verify(best, min_mean_return=1)["warnings"][0]
    assert rlrec.verify(everything, min_mean_return=1)["warnings"] == []


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_an_action_of_the_wrong_shape_is_blamed_and_not_what_it_led_to():
    with pytest.raises(rlrec.RlrecError, match="step 0: actions .*Mend the policy"):
        rlrec.collect("Pendulum-v1", "a.h5", episodes=1, policy=lambda _: np.zeros((8, 1)))


@pytest.mark.parametrize(
    ("options", "helps"),
    [
        ({"policy": lambda observation: 1 / 0}, False),
        ({"policy": rlrec.batched(lambda observations: 0)}, False),
        ({"task_from": "mission"}, False),
        ({"policy": lambda observation, step: 0 // (step < 1), "max_failures": 2}, False),
        ({"policy": lambda observation, step, rng: int(rng.integers(2)) // (step < 40)}, True),
    ],
    ids=["at once", "batched", "no task", "every time", "rarely"],
)
@pytest.mark.filterwarnings("ignore:Skipped episode")
def test_skipping_is_advised_only_where_it_may_help(options, helps):
    with pytest.raises(rlrec.RlrecError) as raised:
        rlrec.collect("CartPole-v1", "a.h5", episodes=50, **options)
    assert ("--max-failures" in str(raised.value)) == helps


@posix_only
def test_an_output_that_cannot_be_replaced_is_refused_before_any_work():
    never_built = lambda: 1 / 0  # noqa: E731
    os.mkfifo("pipe.h5")
    with pytest.raises(rlrec.UsageError, match="a device or a pipe"):
        rlrec.collect(never_built, "pipe.h5", episodes=1, overwrite=True)
    assert stat.S_ISFIFO(os.stat("pipe.h5").st_mode)
    mount = next(each for each in ("/proc", "/dev") if os.path.ismount(each))
    dataset = rlrec.collect("CartPole-v1", "a.h5", episodes=1)
    with pytest.raises(rlrec.UsageError, match="a mount point"):
        rlrec.export(dataset, mount, format="dreamer")


@posix_only
def test_a_disk_without_room_is_not_blamed_on_the_input():
    import resource

    rows = (f"{row / 7},{row / 3},{row % 2},1,{int(row % 9 == 8)},0" for row in range(20_000))
    Path("log.csv").write_text("obs_0,obs_1,action,reward,terminal,timeout\n" + "\n".join(rows))
    small = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))  # noqa: E731
    said = shell.run(
        "import", "log.csv", "-o", "a.h5", status=1, preexec_fn=small, env=without_bytecode()
    ).stderr
    assert said.splitlines()[-1] == f"Error: {os.strerror(errno.EFBIG)}: a.h5."
