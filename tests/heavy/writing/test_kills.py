"""Real processes, really killed."""

import os
import random
import resource
import signal
import subprocess
import sys
import time

import pytest

import rlrec
from tests.support import plain
from tests.support.envs import Chatty, Walk
from tests.support.failed_writes import without_bytecode
from tests.support.shell import ENVS, ROOT, command, committed, run, start, wait_until


@pytest.mark.parametrize("case", ["fresh", "overwrite", "extend"])
def test_a_kill_at_each_step_of_committing_and_finishing(case, out):
    arguments = ["-m", "tests.support.kill_points", out.parent, out.suffix, case]
    done = subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert int(done.stdout) > 20


def test_kills_at_random_moments(out):
    arguments = "collect", f"{ENVS}:Chatty", "--env-arg", "pause=0.005", "--steps", 2000, "-o", out
    moments, kept = random.Random(out.suffix), 0
    for _ in range(3):
        with start(*arguments, "--resume") as process:
            if not kept:
                wait_until(lambda: committed(out))
            time.sleep(moments.uniform(0, 2.5))
            process.kill()
        assert committed(out) >= max(kept, 1)
        kept = committed(out)
    run(*arguments, "--resume")
    plain.assert_same_arrays(out, rlrec.collect(Chatty, out.with_stem("unbroken"), steps=2000).path)


@pytest.fixture
def stuck(out):
    """A run that has finished 20 episodes, and hangs in the next."""
    seed = rlrec.collect(Walk, out.with_stem("seeds"), episodes=21).seeds[20]
    arguments = f"{ENVS}:Trap", "--env-arg", f"seeds=[{seed}]", "--env-arg", "how=hang"
    with start("collect", *arguments, "--episodes", 30, "-o", out) as process:
        yield process
        process.kill()


def test_finished_episodes_are_committed_while_the_next_hangs(stuck, out):
    wait_until(lambda: committed(out) == 20)
    with pytest.raises(rlrec.RlrecError, match="Another process is writing"):
        rlrec.collect(Walk, out, episodes=1, overwrite=True)
    stuck.kill()
    text = run("inspect", out).stdout
    assert "20 episodes" in text and "incomplete" in text and "--resume" in text


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_commits_the_finished_episodes(number, out, tmp_path):
    script = tmp_path / "stop.py"
    script.write_text(
        "import itertools, os, time\n"
        "episodes = itertools.count()\n"
        "def act(observation, step):\n"
        "    if step == 0 and next(episodes) == 12:\n"
        f"        os.kill(os.getpid(), {int(number)})\n"
        "        time.sleep(600)\n"
        "    return 0\n"
    )
    arguments = "CartPole-v1", "--policy", f"{script}:act", "--episodes", 99, "-o", out
    assert "--resume" in run("collect", *arguments, status=128 + number).stderr
    assert committed(out) == 12


@pytest.mark.parametrize(("most_bytes", "steps"), [(100_000, 2000), (2_500_000, 2000)])
def test_a_full_disk(most_bytes, steps, out):
    """A limit on the size of files fails writes just as a full disk does."""
    if out.suffix == ".zarr":
        most_bytes = min(most_bytes, 900_000)

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (most_bytes, most_bytes))

    arguments = "collect", f"{ENVS}:Chatty", "--steps", steps, "-o", out, "--resume"
    rlrec.collect(f"{ENVS}:Chatty", out, steps=30)
    message = run(*arguments, status=1, preexec_fn=limit, env=without_bytecode()).stderr
    assert "File too large" in message and len(message.splitlines()) == 1
    assert plain.manifest(out)["steps"] == 30 <= rlrec.open(out).steps
    run(*arguments)
    plain.assert_same_arrays(
        out, rlrec.collect(Chatty, out.with_stem("unbroken"), steps=steps).path
    )


def test_a_signal_that_the_users_code_swallows_and_a_forked_child_that_lives_on(tmp_path):
    (tmp_path / "rude.py").write_text(
        "import os, signal, time\n"
        "reader = int(os.environ['READER'])\n"
        "def act(observation, calls=[]):\n"
        "    calls.append(1)\n"
        "    if len(calls) == 100:\n"
        "        started, starts = os.pipe()\n"
        "        if not os.fork():\n"
        "            os.write(starts, b'!'), os.read(reader, 1), os._exit(0)\n"
        "        os.read(started, 1)  # a child holds the lock until it is first scheduled\n"
        "        try: os.kill(os.getpid(), int(os.environ['SIGNAL'])); time.sleep(60)\n"
        "        except: pass\n"
        "    return 0\n"
    )
    out, (reader, writer) = tmp_path / "a.h5", os.pipe()
    arguments = "CartPole-v1", "--policy", f"{tmp_path}/rude.py:act", "--episodes", 10**8, "-o", out
    try:
        for number, status in ((signal.SIGTERM, 143), (signal.SIGKILL, -9)):
            variables = os.environ | {"READER": str(reader), "SIGNAL": str(int(number))}
            line = command("collect", *arguments, "--resume")
            assert subprocess.call(line, env=variables, pass_fds=[reader], timeout=60) == status
        assert len(rlrec.collect(Walk, out, episodes=1, overwrite=True)) == 1
    finally:
        os.close(writer)  # which lets the children end


def test_a_slow_filter_gets_small_batches(tmp_path):
    """Or else a signal would wait for minutes of filtering, and a kill would lose them."""
    counts = {"acted": 0, "filtered": 0, "most behind": 0}

    def act(observation):
        counts["acted"] += 1
        counts["most behind"] = max(counts["most behind"], counts["acted"] - counts["filtered"])
        return 0

    def slow(observation):
        counts["filtered"] += 1
        time.sleep(0.003)
        return observation

    rlrec.collect(Walk, tmp_path / "a.h5", steps=600, policy=act, filters=[slow])
    assert counts["most behind"] < 200
