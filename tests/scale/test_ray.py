import fnmatch
import json
import os
import shutil
import socket
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path
from subprocess import PIPE

import pytest

import rlrec
from rlrec.recording.workers import pool
from rlrec.recording.workers.cluster import how_it_died
from rlrec.stores.kinds import place_of
from tests.support.envs import Walk
from tests.support.shell import ENVS, ROOT, run, run_json, start, wait_until

DRIVER = Path(__file__).with_name("driver.py")
NODE = {"num_cpus": 1, "object_store_memory": 100 << 20}


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    """A head with no cores, as an autoscaling cluster has. `client` is its ray:// address."""
    from ray.cluster_utils import Cluster

    # Without this file, a head asks the cloud metadata services where it runs.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("RAY_USAGE_STATS_REPORT_URL", "none")
    # Otherwise a client's server may crash at its fork.
    monkeypatch.setenv("GRPC_ENABLE_FORK_SUPPORT", "0")
    # By default, Ray takes 15 seconds to find that a node is gone.
    monkeypatch.setenv("RAY_health_check_period_ms", "500")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    head = {"num_cpus": 0, "include_dashboard": False, "ray_client_server_port": port}
    cluster = Cluster(initialize_head=True, head_node_args=NODE | head)
    cluster.client = f"ray://127.0.0.1:{port}"
    try:
        yield cluster
    finally:
        cluster.shutdown()


def workers_past_their_trials(log):
    """A worker's first episodes are trials, and one that dies in them has no work to lose."""
    starts = Counter(log.read_text().splitlines() if log.exists() else [])
    return sum(count > 40 for count in starts.values())


def test_nodes_that_join_one_that_is_killed_and_files_that_travel(cluster, tmp_path):
    project, out, log = tmp_path / "project", tmp_path / "a.h5", tmp_path / "log"
    hold = tmp_path / "hold"
    project.mkdir()
    shutil.copy(ENVS, project)
    (project / "beside.py").write_text("ACTIONS = 3\n")
    (project / "agent.py").write_text(
        "import os, time\nfrom beside import ACTIONS\n"
        "def act(observation, rng, step):\n"
        f"    if step == 0: print(__file__, os.getpid(), file=open({str(log)!r}, 'a'))\n"
        f"    while os.path.exists({str(hold)!r}):\n"
        f"        open(f'{hold}-{{os.getpid()}}', 'w').close(); time.sleep(0.1)\n"
        "    return rng.integers(ACTIONS)\n"
    )
    arguments = "envs.py:Walk", "--env-arg", "pause=0.01", "--policy", f"{project}/agent.py:act"
    with start(
        "collect", *arguments, "--episodes", 400, "--ray", cluster.address, "-o", out, cwd=project
    ) as job:
        try:
            for count in (1, 2):
                cluster.add_node(**NODE)
                wait_until(lambda n=count: workers_past_their_trials(log) == n)
            # A worker outlives its node for a while, and must not finish its work in that time.
            hold.touch()
            wait_until(lambda: len(list(tmp_path.glob("hold-*"))) == 2)
            cluster.remove_node(next(iter(cluster.worker_nodes)), allow_graceful=False)
            held = list(tmp_path.glob("hold-*"))
            wait_until(lambda: any(each.stat().st_mtime < time.time() - 3 for each in held))
            hold.unlink()
            errors = job.communicate(timeout=120)[1]
        finally:
            job.kill()
    assert job.returncode == 0 and "node was lost" in errors, errors
    # The nodes are on one machine, so they share one copy.
    (copy,) = {line.split()[0] for line in log.read_text().splitlines()}
    assert copy != f"{project}/agent.py" and not os.path.exists(copy)
    alone = rlrec.collect(Walk, tmp_path / "b.h5", episodes=400, policy=f"{project}/agent.py:act")
    assert rlrec.open(out).digest == alone.digest


@pytest.mark.parametrize(
    "options",
    [
        ["--episodes", 300],
        ["--steps", 4321, "--policy", ROOT / "examples/ppo-cartpole.zip", "--stochastic"],
        ["--episodes", 600, "--vector", "--num-envs", 8, "--min-return", 15],
    ],
)
def test_a_local_cluster_gives_the_digest_of_one_process(options, tmp_path):
    run("collect", "CartPole-v1", *options, "-o", tmp_path / "a.h5")
    summary = run_json(
        "collect", "CartPole-v1", *options, "-o", tmp_path / "b.zarr", "--ray", "local"
    )
    assert summary["digest"] == rlrec.open(tmp_path / "a.h5").digest


def test_an_episode_that_always_kills_its_actor_is_not_retried_for_ever(tmp_path):
    start = rlrec.collect("CartPole-v1", tmp_path / "b.h5", episodes=1)[0].observations[0].tolist()
    (tmp_path / "agent.py").write_text(
        "import os, time\ndef act(observation):\n"
        f"    if observation.tolist() != {start}: return 0\n"  # a worker's trial episodes pass
        "    actor = os.getppid()\n"
        # An orphan's parent is somebody else's process, such as the user's session.
        "    if open(f'/proc/{actor}/cmdline').read().startswith('ray::'): os.kill(actor, 9)\n"
        "    time.sleep(60)\n"
    )
    arguments = "CartPole-v1", "--policy", "agent.py:act", "--episodes", 1, "--ray", "local"
    done = run("collect", *arguments, "-o", "a.h5", status=1, cwd=tmp_path)
    assert f"Episode 0 lost its worker {pool.MAX_LOSSES} times" in done.stderr


def test_rays_errors_are_told_apart():
    from ray import exceptions

    assert "out of memory" in how_it_died(exceptions.OutOfMemoryError("killed"), exceptions)
    for lost in (exceptions.ActorDiedError(), exceptions.NodeDiedError("gone")):
        assert how_it_died(lost, exceptions) is None
    with pytest.raises(rlrec.RlrecError, match="Ray failed with ActorUnschedulableError"):
        how_it_died(exceptions.ActorUnschedulableError("no such node"), exceptions)


def test_the_drivers_traffic_does_not_grow_with_the_steps(bucket, cluster, tmp_path):
    """Through ray:// and to S3, so that all of it crosses a socket. Each run loses a node."""
    cluster.add_node(**NODE)
    runs = [(5, 4), (2500, 4), *[(5, 16)] * ("RLREC_DRIVER_COSTS" in os.environ)]
    costs = []
    for number, (length, shards) in enumerate(runs):
        node, out = cluster.add_node(**NODE), f"{bucket}/{number}"
        go = tmp_path / f"go{number}"
        command = [sys.executable, DRIVER, cluster.client, out, str(length), str(shards), go]
        with subprocess.Popen(command, text=True, stdout=PIPE, stderr=PIPE) as job:
            try:
                wait_until(lambda out=out: len(being_written(out)) == 2 or job.poll())
                cluster.remove_node(node, allow_graceful=False)
                go.touch()
                printed, errors = job.communicate(timeout=240)
            finally:
                job.kill()
        assert job.returncode == 0 and "node was lost" in errors, errors
        costs.append(json.loads(printed.splitlines()[-1]) | {"shards": shards})
    small, large, *_ = costs
    assert large["steps"] == 500 * small["steps"] and large["bytes"] < 1.5 * small["bytes"]
    single = rlrec.collect(Walk, tmp_path / "single.h5", episodes=48, env_args={"length": 2500})
    assert rlrec.verify(f"{bucket}/1", digest=single.digest)["ok"]
    if file := os.environ.get("RLREC_DRIVER_COSTS"):  # for the benchmark
        Path(file).write_text(json.dumps(costs))


def being_written(folder):
    return fnmatch.filter(place_of(folder).names(), "shard-*.partial")
