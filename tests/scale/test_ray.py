import shutil

import pytest

import rlrec
from tests.support.envs import Walk
from tests.support.shell import ENVS, ROOT, committed, run, run_json, start, wait_until


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    """Two nodes of one core each."""
    from ray.cluster_utils import Cluster

    # Without this file, a head asks the cloud metadata services where it runs.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("RAY_USAGE_STATS_REPORT_URL", "none")
    node = {"num_cpus": 1, "object_store_memory": 100 << 20}
    cluster = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
    try:
        cluster.add_node(**node)
        cluster.wait_for_nodes()
        yield cluster
    finally:
        cluster.shutdown()


def test_a_node_killed_in_mid_run_and_files_that_travel(cluster, tmp_path):
    project, out, log = tmp_path / "project", tmp_path / "a.h5", tmp_path / "log"
    project.mkdir()
    shutil.copy(ENVS, project)
    (project / "beside.py").write_text("ACTIONS = 3\n")
    (project / "agent.py").write_text(
        "import os\nfrom beside import ACTIONS\n"
        "def act(observation, rng, step):\n"
        f"    if step == 0: print(__file__, file=open({str(log)!r}, 'a'))\n"
        "    return rng.integers(ACTIONS)\n"
    )
    arguments = "envs.py:Walk", "--env-arg", "pause=0.01", "--policy", f"{project}/agent.py:act"
    with start(
        "collect", *arguments, "--episodes", 250, "--ray", cluster.address, "-o", out, cwd=project
    ) as job:
        try:
            wait_until(lambda: committed(out) and len(set(log.read_text().split())) == 2)
            assert committed(out) < 250
            cluster.remove_node(next(iter(cluster.worker_nodes)), allow_graceful=False)
            errors = job.communicate(timeout=120)[1]
        finally:
            job.kill()
    assert job.returncode == 0 and "node was lost" in errors, errors
    assert f"{project}/agent.py" not in log.read_text().split()  # each node ran its own copy
    alone = rlrec.collect(Walk, tmp_path / "b.h5", episodes=250, policy=f"{project}/agent.py:act")
    assert rlrec.open(out).digest == alone.digest


@pytest.mark.parametrize(
    "options",
    [
        ["--episodes", 300],
        ["--steps", 4321, "--policy", ROOT / "examples/ppo-cartpole.zip", "--stochastic"],
    ],
)
def test_a_local_cluster_gives_the_digest_of_one_process(options, tmp_path):
    run("collect", "CartPole-v1", *options, "-o", tmp_path / "a.h5")
    summary = run_json(
        "collect", "CartPole-v1", *options, "-o", tmp_path / "b.zarr", "--ray", "local"
    )
    assert summary["digest"] == rlrec.open(tmp_path / "a.h5").digest
