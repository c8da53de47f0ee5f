"""Dataset cards. Their commands are run, in a folder that holds only the inputs."""

import re
import shutil
import subprocess

import pytest
import yaml

import rlrec
from tests.support.pages import with_our_python
from tests.support.shell import run
from tests.support.systems import posix_only


@pytest.fixture
def dataset(tmp_path):
    meta = {"Licence": "CC BY 4.0", "author": "A lab", "description": "Poles.", "round": 2}
    return rlrec.collect("CartPole-v1", tmp_path / "my poles.h5", episodes=8, seed=1, meta=meta)


def parts_of(path):
    _, front, body = path.read_text().split("---\n", 2)
    return yaml.safe_load(front), body


def follow(card, folder, *inputs):
    folder.mkdir()
    for each in inputs:
        shutil.copy(each, folder)
    blocks = dict(re.findall(r"^```(\w+)\n(.*?)^```$", card.read_text(), re.M | re.S))
    (folder / "recipe.toml").write_text(blocks.get("toml", ""))
    assert "rlrec verify" in blocks["sh"]
    subprocess.run(["bash", "-ec", blocks["sh"]], cwd=folder, env=with_our_python(), check=True)


@pytest.mark.slow
@posix_only
def test_it_describes_the_dataset_and_makes_it_again(dataset, tmp_path):
    run("inspect", dataset.path, "--card", card := tmp_path / "README.md")
    front, body = parts_of(card)
    assert front == {
        "pretty_name": "my poles.h5",
        "license": "cc-by-4.0",
        "size_categories": ["n<1K"],
        "task_categories": ["reinforcement-learning"],
        "tags": ["rlrec"],
    }
    steps = f"8 episodes and {dataset.lengths.sum()} steps of CartPole-v1"
    for fact in (
        steps,
        "Poles.",
        "| author | A lab |",
        "| round | 2 |",
        f"{dataset.returns.mean():.4g} ±",
    ):
        assert fact in body
    assert str(tmp_path) not in body
    follow(card, tmp_path / "again")
    assert rlrec.open(tmp_path / "again/my poles.h5").digest == dataset.digest
    assert "--overwrite" in run("inspect", dataset.path, "--card", card, status=1).stderr


@posix_only
def test_a_derived_dataset_is_made_from_its_inputs(dataset, tmp_path):
    options = {"episodes": "1:", "source": 0, "ended": "terminated", "top": 0.5, "invert": True}
    best = rlrec.select(dataset, tmp_path / "best.h5", **options, filters=["clip-rewards:-0.5,0.5"])
    rlrec.inspect(best, card=tmp_path / "README.md")
    follow(tmp_path / "README.md", tmp_path / "again", dataset.path)
    assert rlrec.open(tmp_path / "again/best.h5").digest == best.digest


@pytest.mark.slow
@posix_only
def test_the_minari_export_has_one(dataset, tmp_path):
    rlrec.export(dataset, tmp_path / "poles-v0", format="minari", filters=["clip-rewards:0,0.5"])
    _, body = parts_of(tmp_path / "poles-v0/README.md")
    assert f"{dataset.returns.mean() / 2:.4g} ±" in body
    assert str(tmp_path) not in body
    follow(tmp_path / "poles-v0/README.md", tmp_path / "again")
    again = rlrec.import_dataset(tmp_path / "again/poles-v0", tmp_path / "back.h5")
    assert again.returns.tolist() == (dataset.returns / 2).tolist()


def test_a_slice_claims_no_recipe(dataset, tmp_path):
    rlrec.inspect(dataset[:2], card=tmp_path / "README.md")
    _, body = parts_of(tmp_path / "README.md")
    assert "2 episodes" in body
    assert "recipe.toml" not in body


@pytest.mark.parametrize(
    ("given", "wanted"),
    [
        ({}, {}),
        ({"license": "MIT"}, {"license": "mit"}),
        ({"license": "Lab's own: v2"}, {"license": "other", "license_name": "lab-s-own-v2"}),
    ],
)
def test_licences(tmp_path, given, wanted):
    dataset = rlrec.collect("Pendulum-v1", tmp_path / "in.h5", episodes=5, meta=given)
    rlrec.inspect(dataset, card=tmp_path / "README.md")
    front, _ = parts_of(tmp_path / "README.md")
    assert {key: each for key, each in front.items() if "license" in key} == wanted
    assert front["size_categories"] == ["1K<n<10K"]
