import inspect
import json
import os
import subprocess
import sys

import pytest

import rlrec
from rlrec.base import progress
from rlrec.base.literals import parse_value
from rlrec.cli.main import cli
from tests.support.shell import ENVS, command, run
from tests.support.systems import posix_only


def test_the_main_job(out):
    assert "1,000 episodes" in run("collect", "CartPole-v1", "--episodes", 1000, "-o", out).stdout
    text = run("inspect", out).stdout
    for word in ("CartPole-v1", "random", "1,000 terminated", "###", "observations", "float32"):
        assert word in text
    assert f"seed        {rlrec.open(out)[7].seed}" in run("inspect", out, "--episode", 7).stdout


def test_json_is_alone_on_standard_output(tmp_path):
    done = run("collect", f"{ENVS}:Noisy", "--episodes", 2, "-o", tmp_path / "a.h5", "--json")
    summary = json.loads(done.stdout)
    assert "from C" in done.stderr and "from Python" in done.stderr
    assert summary == rlrec.inspect(tmp_path / "a.h5", quality=False)
    assert summary["bytes"] == (tmp_path / "a.h5").stat().st_size
    assert summary["columns"]["observations"]["shape"] == [summary["steps"], 2]
    assert summary["returns"].keys() == summary["lengths"].keys() == {"mean", "std", "min", "max"}


def test_typed_values_reach_the_environment_and_the_manifest(tmp_path):
    arguments = (
        "--env-arg",
        "is_slippery=false",
        "--env-arg",
        "map_name=8x8",
        "--meta",
        "size=[3,4]",
    )
    run("collect", "FrozenLake-v1", *arguments, "--episodes", 2, "-o", tmp_path / "a.h5")
    dataset = rlrec.open(tmp_path / "a.h5")
    assert (dataset.observation_space.n, dataset.meta) == (64, {"size": [3, 4]})
    assert set(dataset.column("infos/prob")) == {1.0}


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("false", False), ("False", False), ("null", None), ("9.81", 9.81), ("1e-3", 0.001),
        ("-2", -2), ("8x8", "8x8"), ("007", "007"), ('"7"', "7"), ("[3,4]", [3, 4]),
        ("(3, 4)", (3, 4)), ("[SF,FG]", ["SF", "FG"]), ('{"a": true}', {"a": True}), ("", ""),
    ],
)  # fmt: skip
def test_values_as_people_write_them(text, value):
    assert (parse_value(text), type(parse_value(text))) == (value, type(value))


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("CartPole-v1 -o a.h5", 2, "--episodes N or --steps N"),
        ("CartPole-v1 -o a.h5 --episodes 0", 2, "from 1 up"),
        ("CartPole-v1 --episodes 1", 2, "-o OUT"),
        ("CartPole-v1 -o a.csv --episodes 1", 2, ".h5, .hdf5, .zarr"),
        ("CartPole-v1 -o a.h5 --episodes 1 --env-arg g", 2, "KEY=VALUE"),
        ("CartPole-v1 -o a.h5 --episodes 1 --env-arg g=[1", 2, "brackets"),
        ("CartPole-v1 -o a.h5 --episodes 4 --shard 4/4", 2, "from 0 to N-1"),
        ("CartPole-v1 -o a.h5 --episodes 1 --env-arg g=1", 1, "unexpected keyword argument 'g'"),
        ("Nothing-v0 -o a.h5 --episodes 1", 1, "No environment is registered"),
        pytest.param(
            "CartPole-v1 -o /dev/null/a.h5 --episodes 1", 1, "Not a directory", marks=posix_only
        ),
    ],
)
def test_bad_input_gets_one_message_and_leaves_nothing(arguments, status, message, tmp_path):
    done = run("collect", *arguments.split(), status=status, cwd=tmp_path)
    assert message in done.stderr and not done.stdout
    assert list(tmp_path.iterdir()) == []


def test_debug_shows_the_traceback_and_json_the_error(tmp_path):
    done = run("inspect", tmp_path / "a.h5", "--debug", "--json", status=1)
    assert "Traceback" in done.stderr and "no dataset" in json.loads(done.stdout)["error"]


def test_help_imports_nothing_heavy():
    for name in ([], *([each] for each in cli.commands)):
        arguments = [sys.executable, "-X", "importtime", "-m", "rlrec", *name, "--help"]
        lines = subprocess.run(arguments, capture_output=True, text=True, check=True).stderr
        imported = {line.rpartition("|")[2].strip() for line in lines.splitlines()}
        assert "click" in imported and not imported & {"gymnasium", "h5py", "zarr", "numpy"}


@posix_only
def test_a_terminal_gets_a_bar(tmp_path):
    import pty
    import termios

    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 80))
    arguments = f"{ENVS}:Walk", "--env-arg", "pause=0.01", "--episodes", 25, "-o", tmp_path / "a.h5"
    subprocess.run(command("collect", *arguments), stderr=theirs, check=True)
    assert b"/25 [" in os.read(ours, 1 << 16)


def test_a_log_gets_a_plain_line_now_and_then(monkeypatch, capsys):
    reporter = progress.Reporter()
    reporter("episodes", 1, 8)
    later = progress.time.monotonic() + progress.LOG_EVERY_SECONDS
    monkeypatch.setattr(progress.time, "monotonic", lambda: later)
    reporter("episodes", 2, 8)
    reporter("episodes", 3, 8)
    assert capsys.readouterr().err == "2 of 8 episodes (25%)\n"


def test_every_option_of_collect_is_an_argument_in_python():
    options = {each.name for each in cli.commands["collect"].params} - {
        "as_json",
        "debug",
        "config",
    }
    assert options == inspect.signature(rlrec.collect).parameters.keys() - {"progress", "sources"}
