"""Formats that are a function of the user's, or of another package."""

import os

import pytest

import rlrec
from tests.core.formats import support
from tests.support.shell import ROOT, run, run_json

SCRIPT = """
def lengths(dataset, path):
    path.write_text(" ".join(str(len(episode)) for episode in dataset))

def folder(dataset, path):
    path.mkdir()
    lengths(dataset, path / "lengths.txt")

def fails(dataset, path):
    path.write_text("half")
    raise KeyError("camera")

def nothing(dataset, path):
    pass

def two(dataset, path):
    lengths(dataset, path)
    lengths(dataset, path.with_suffix(".json"))
"""


@pytest.fixture
def lengths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own.py").write_text(SCRIPT)
    return " ".join(map(str, support.record(tmp_path / "in.h5").lengths))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "file"), [("lengths", "out"), ("folder", "out/lengths.txt")])
def test_it_is_published_like_the_others(lengths, tmp_path, name, file):
    export = ["export", "in.h5", "-o", "out", "--format"]
    assert run_json(*export, f"own.py:{name}")["episodes"] == 24
    assert "--overwrite" in run(*export, f"own.py:{name}", status=1).stderr
    done = run(*export, "own.py:fails", "--overwrite", status=1)
    assert "own.py:fails failed: KeyError: 'camera'" in done.stderr
    assert (tmp_path / file).read_text() == lengths
    rlrec.export(rlrec.open("in.h5")[:1], "out", format=f"own.py:{name}", overwrite=True)
    assert (tmp_path / file).read_text() == lengths.split()[0]
    assert not (tmp_path / "out.partial").exists()


@pytest.mark.parametrize(("name", "message"), [("nothing", "nothing"), ("two", "out, out.json")])
def test_it_must_write_its_path_alone(lengths, name, message):
    with pytest.raises(rlrec.RlrecError, match=f"wrote {message}. It must write one"):
        rlrec.export("in.h5", "out", format=f"own.py:{name}")
    assert not os.path.exists("out")


def test_a_function_gets_the_filtered_rows(lengths, tmp_path):
    def largest(dataset, path):
        path.write_text(str(max(episode.rewards.max() for episode in dataset)))

    rlrec.export("in.h5", "out", format=largest, filters=["clip-rewards:-0.25,0.25"])
    assert (tmp_path / "out").read_text() == "0.25"


def test_an_entry_point(lengths, tmp_path):
    (package := tmp_path / "own-1.0.dist-info").mkdir()
    (package / "METADATA").write_text("Metadata-Version: 2.1\nName: own\nVersion: 1.0\n")
    (package / "entry_points.txt").write_text("[rlrec.exporters]\nlengths = own:lengths\n")
    environment = os.environ | {"PYTHONPATH": f"{tmp_path}{os.pathsep}{ROOT}"}
    run("export", "in.h5", "-o", "out", "--format", "lengths", env=environment)
    assert (tmp_path / "out").read_text() == lengths
    done = run("export", "in.h5", "-o", "new", "--format", "length", env=environment, status=2)
    assert "rlds, lengths, and" in done.stderr
