"""Help, its examples, completion, `envs` and `cache`."""

import os
import re
import shlex
import subprocess

import gymnasium
import numpy as np
import pytest
from click.testing import CliRunner

import rlrec
from rlrec.cli.main import cli
from rlrec.formats.table import FORMATS
from tests.support.shell import command, run, run_json
from tests.support.systems import posix_only


def help_of(name):
    return CliRunner().invoke(cli, [name, "--help"], catch_exceptions=False).output


@pytest.mark.parametrize("name", cli.commands)
def test_help_shows_each_option_once_in_short_groups(name):
    text = help_of(name)
    flags = [max(each.opts, key=len) for each in cli.commands[name].params if "-" in each.opts[0]]
    shown = re.findall(r"^  (?:-\w, )?(--[\w-]+)", text.partition("\nGeneral:")[0], re.MULTILINE)
    assert sorted([*shown, "--json", "--debug"]) == sorted(flags)
    assert max(len(re.findall(r"^  -", group, re.M)) for group in text.split("\n\n")) <= 10
    assert not ("Options:" in text and cli.commands[name].groups)


def test_every_example_runs_as_it_is_shown(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RLREC_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(rlrec.Viewer, "wait", rlrec.Viewer.close)
    sparse = "def sparse(episode):\n    return {'rewards': 0 * episode.rewards}\n"
    (tmp_path / "relabel.py").write_text(sparse)
    for name in dict.fromkeys(["collect", "concat", "select", *cli.commands]):
        lines = re.findall(r"^  rlrec (.*)", help_of(name).partition("Examples:")[2], re.MULTILINE)
        assert 2 <= len(lines) <= 3
        for line in lines:
            done = CliRunner().invoke(cli, shlex.split(line))
            needs_extra = ("--pixels" in line or name == "view") and "pip install" in done.output
            assert line.startswith(name) and (done.exit_code == 0 or needs_extra), done.output


def offered(line):
    """Returns the completions that bash would be offered for a command line."""
    words = f"rlrec {line}"
    asked = {"COMP_WORDS": words, "COMP_CWORD": str(words.count(" "))}
    done = run(env=os.environ | asked | {"_RLREC_COMPLETE": "bash_complete"})
    assert not done.stderr
    return done.stdout.split()


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("col", ["plain,collect"]),
        ("collect CartPole-v1 --episodes-p", ["plain,--episodes-per-source"]),
        ("collect --seed 1 --seed 2 Pend", ["plain,Pendulum-v1"]),
        ("collect Pendulum-v1 --policy heu", ["plain,heuristic"]),
        ("collect Pendulum-v1 --policy runs/", ["file,runs/"]),
        ("import old.npz --env Acro", ["plain,Acrobot-v1"]),
        ("export a.h5 --format ", [f"plain,{name}" for name in FORMATS]),
        ("select a.h5 --filter fla", ["plain,flatten"]),
        ("diff a.h5 b", ["file,b"]),
        ("concat a.h5 -o ", ["file,"]),
    ],
)
def test_completion(line, expected):
    assert offered(line) == expected


@posix_only
def test_completion_in_bash(tmp_path):
    (tmp_path / "rlrec").write_text(f'#!/bin/sh\nexec {shlex.join(command())} "$@"\n')
    (tmp_path / "rlrec").chmod(0o755)
    script = """
        eval "$(_RLREC_COMPLETE=bash_source rlrec)"
        COMP_WORDS=(rlrec collect MountainCarC) COMP_CWORD=2
        $(complete -p rlrec | grep -o '_rlrec[a-z_]*') rlrec
        echo "${COMPREPLY[@]}"
    """
    variables = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    done = subprocess.run(["bash", "-c", script], env=variables, capture_output=True, text=True)
    assert done.stdout == "MountainCarContinuous-v0\n", done.stderr


def test_envs_lists_what_records_and_what_has_a_heuristic(tmp_path):
    listed = {each["id"]: each["heuristic"] for each in run_json("envs", "c*")["envs"]}
    assert {"CartPole-v1": True}.items() <= listed.items() and False in listed.values()
    assert "Pendulum-v1" not in listed
    for name in ("CartPole-v1", next(each for each in listed if each.startswith("Cliff"))):
        options = {"steps": 5, "overwrite": True, "policy": "heuristic"}
        if listed[name]:
            rlrec.collect(name, tmp_path / "a.h5", **options)
        else:
            with pytest.raises(rlrec.RlrecError, match="no heuristic"):
                rlrec.collect(name, tmp_path / "a.h5", **options)


@pytest.mark.parametrize(
    ("pattern", "package"),
    [("Hopper-v", "mujoco"), ("ALE/Qbert-v5", "ale-py"), ("atari", "ale-py"), ("Lunar", "box2d")],
)
def test_envs_says_what_to_install(pattern, package, monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    monkeypatch.setattr(gymnasium, "registry", {"Hopper-v5": gymnasium.spec("Hopper-v5")})
    found = rlrec.list_envs(pattern)
    assert found["envs"] == [] and [package in each["install"] for each in found["missing"]] == [
        True
    ]


def test_the_cache_is_listed_and_cleared_of_its_own_files_alone(tmp_path, monkeypatch):
    monkeypatch.setenv("RLREC_CACHE", str(cache := tmp_path / "cache"))
    assert "is empty" in run("cache").stdout
    dataset = rlrec.collect("CartPole-v1", tmp_path / "a.h5", episodes=5)
    first = next(iter(dataset.transitions(8, serve="mmap", seed=0)))
    files = list(cache.glob("*.npy"))
    expected = {"dataset": (tmp_path / "a.h5").as_posix(), "files": len(files)}
    expected["bytes"] = sum(file.stat().st_size for file in files)
    assert files and run_json("cache")["datasets"] == [expected]
    np.save(cache / "mine.npy", 1)
    for folder, age in (("tmpabandone", 0), ("tmpunderway", None)):
        (cache / folder).mkdir()
        (cache / folder / "new").touch()
        os.utime(cache / folder / "new", age if age is None else (age, age))
    assert "Deleted" in run("cache", cache, "--clear").stdout
    assert sorted(os.listdir(cache)) == ["mine.npy", "tmpunderway"]
    again = next(iter(dataset.transitions(8, serve="mmap", seed=0)))
    assert (again["observations"] == first["observations"]).all()
    assert "no folder" in run("cache", tmp_path / "typo", status=1).stderr
