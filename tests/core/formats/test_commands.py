import json
import subprocess
import sys

import pytest
from click.testing import CliRunner

import rlrec
from rlrec.cli.main import cli


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rlrec.collect("Pendulum-v1", "in.h5", episodes=2, max_episode_steps=5)
    return lambda line: CliRunner().invoke(cli, line.split())


def test_json_of_both_commands(run):
    exported = json.loads(run("export in.h5 --format minari -o root/a-v0 --json").stdout)
    imported = json.loads(run("import a-v0 -o back.zarr --json").stdout)
    for key in ("episodes", "steps", "digest", "returns", "lengths"):
        assert exported[key] == imported[key] == rlrec.inspect("in.h5")[key]
    for result in (exported, imported):
        assert result["bytes"] > 0
        assert result["columns"]["observations"]["shape"] == [10, 3]


def test_a_refusal_names_the_filter(run):
    result = run("export in.h5 --format d3rlpy -o out.h5")
    assert result.exit_code == 1 and "--filter scale-actions" in result.stderr
    result = run("export in.h5 --format d3rlpy -o out.h5 --raw-actions")
    assert "2 episodes, 10 steps" in result.stdout and "left out" in result.stdout
    result = run("export in.h5 --format d3rlpy -o out.h5 --filter scale-actions --overwrite")
    assert (result.exit_code, result.stderr) == (0, "")


@pytest.mark.parametrize(
    "line, status, message",
    [
        ("export in.h5 --format tfrecord -o out", 2, "The formats are"),
        ("export in.h5 --format npz -o s3://bucket/out.npz", 2, "local path"),
        ("export in.h5 --format npz -o out.npz --filter flaten", 2, "flatten"),
        ("export nothing.h5 --format npz -o out.npz", 1, "no dataset"),
        ("import nothing -o out.h5", 1, "no file or folder"),
        ("import in.h5 -o out.h5", 1, "needs no import"),
        ("import in.h5 -o out.txt", 2, "picks no store"),
        ("import in.h5 -o out.h5 --episode-length 0", 2, "from 1 up"),
    ],
)
def test_errors_are_one_line(run, tmp_path, line, status, message):
    result = run(line)
    assert (result.exit_code, result.stdout) == (status, "")
    assert message in result.stderr and result.stderr.count("\n") == 1
    assert [path.name for path in tmp_path.iterdir()] == ["in.h5"]


def test_the_commands_load_nothing_heavy():
    code = "import sys, rlrec.cli.exchange; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"gymnasium", "h5py", "zarr", "numpy"} & set(loaded)


def test_only_harmless_wrappers_are_built_without_trust(run, tmp_path):
    def spec_of(wrapper, flag=""):
        rlrec.collect("Pendulum-v1", "w.h5", steps=3, wrappers=[wrapper], overwrite=True)
        (tmp_path / "ran").unlink(missing_ok=True)
        result = run(f"export w.h5 --format minari -o w-v0 --overwrite {flag}")
        metadata = json.loads((tmp_path / "w-v0/data/metadata.json").read_text())
        return metadata.get("env_spec"), result.stderr

    spec, warnings = spec_of("gymnasium.wrappers:ClipReward(min_reward=-1, max_reward=0)")
    assert "ClipReward" in spec and not warnings
    (tmp_path / "mine.py").write_text(
        "def wrap(env):\n    open('ran', 'w').close()\n    return env"
    )
    spec, warnings = spec_of("mine.py:wrap")
    assert spec is None and "--trust-code" in warnings and not (tmp_path / "ran").exists()
    assert "Pendulum-v1" in spec_of("mine.py:wrap", "--trust-code")[0]
