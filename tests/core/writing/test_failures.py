"""Writes that fail, and files that must not be replaced."""

import os
import shutil

import numpy as np
import pytest
import zarr
from gymnasium import spaces

import rlrec
from rlrec.formats.table import FORMATS
from tests.support.envs import Chatty, Trap, Walk, walk
from tests.support.failed_writes import NEED_PACKAGES, assert_fails_cleanly
from tests.support.systems import posix_only


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    rlrec.collect("CartPole-v1", folder / "short.h5", episodes=300)
    images = walk(
        2000,
        observation_space=spaces.Box(0, 255, (16, 16, 3), np.uint8),
        observe=lambda self: self.np_random.integers(0, 256, (16, 16, 3), np.uint8),
    )
    rlrec.collect(images, folder / "long.h5", episodes=2)
    rlrec.export(folder / "short.h5", folder / "flat.npz", format="npz")
    return folder


@pytest.mark.parametrize("format", sorted(FORMATS.keys() - NEED_PACKAGES))
@posix_only
@pytest.mark.slow
def test_each_export_fails_with_one_message(inputs, tmp_path, format):
    name = "x-v0" + "".join(FORMATS[format].suffixes[:1])
    arguments = ["export", inputs / "long.h5", "--format", format, "-o"]
    assert_fails_cleanly(arguments, tmp_path / "out" / name, 50_000)


@pytest.mark.parametrize(("format", "name"), [("minari", "x-v0"), ("d3rlpy", "x.h5")])
@pytest.mark.parametrize("size", [3000, 150_000, 400_000])
@posix_only
@pytest.mark.slow
def test_hdf5_of_many_small_arrays_fails_with_one_message(inputs, tmp_path, format, name, size):
    arguments = ["export", inputs / "short.h5", "--format", format, "-o"]
    assert_fails_cleanly(arguments, tmp_path / "out" / name, size)


@pytest.mark.parametrize(
    ("command", "given", "suffix"),
    [
        *(
            (command, "long.h5", suffix)
            for command in ("concat", "pad")
            for suffix in (".h5", ".zarr")
        ),
        ("pad", "long.h5", ".npz"),
        ("select", "long.h5", ".h5"),
        ("import", "flat.npz", ".h5"),
    ],
)
@posix_only
@pytest.mark.slow
def test_each_other_writer_fails_with_one_message(inputs, tmp_path, command, given, suffix):
    assert_fails_cleanly([command, inputs / given, "-o"], tmp_path / "out" / f"x{suffix}", 50_000)


@pytest.mark.parametrize("added", ["notes.txt", "episode_0000000099-5.npz", "runs/log"])
def test_overwrite_leaves_an_export_that_the_user_added_to(inputs, tmp_path, added):
    few, out = rlrec.open(inputs / "short.h5")[:3], tmp_path / "replay"
    rlrec.export(few, out, format="dreamer")
    (out / added).parent.mkdir(exist_ok=True)
    (out / added).write_text("mine")
    with pytest.raises(rlrec.RlrecError, match=f"did not write, so it is left alone: {added}"):
        rlrec.export(few[:1], out, format="dreamer", overwrite=True)
    assert (out / added).read_text() == "mine"
    (out / added).rename(out / ".DS_Store")
    assert rlrec.export(few[:1], out, format="dreamer", overwrite=True)["episodes"] == 1


def test_overwrite_leaves_an_export_that_does_not_list_its_files(inputs, tmp_path):
    few, out = rlrec.open(inputs / "short.h5")[:3], tmp_path / "replay"
    rlrec.export(few, out, format="dreamer")
    (out / ".rlrec").write_bytes(b"")
    with pytest.raises(rlrec.RlrecError, match="no readable list .* Delete it yourself"):
        rlrec.export(few[:1], out, format="dreamer", overwrite=True)
    assert len(list(out.glob("*.npz"))) == 3


def test_a_file_added_to_a_zarr_dataset_during_its_replacement_is_kept(tmp_path):
    out = tmp_path / "a.zarr"
    rlrec.collect(Chatty, out, episodes=2)

    def add_a_file(*progress):
        (out / "README.md").write_text("mine")

    with pytest.raises(rlrec.RlrecError, match=r"left alone: README\.md"):
        rlrec.collect(Chatty, out, episodes=3, overwrite=True, progress=add_a_file)
    shutil.move(out / "README.md", tmp_path)
    assert len(rlrec.collect(Chatty, out, episodes=3, resume=True)) == 3
    assert sorted(os.listdir(tmp_path)) == ["README.md", "a.zarr"]


def test_an_array_added_to_a_zarr_dataset_is_kept(tmp_path):
    rlrec.collect(Chatty, out := tmp_path / "a.zarr", episodes=2)
    zarr.open_group(out).create_array("labels", data=np.arange(2))
    with pytest.raises(rlrec.RlrecError, match="left alone: labels/c/0, labels/zarr.json"):
        rlrec.collect(Chatty, out, episodes=3, resume=True)


def test_a_failed_extension_leaves_the_dataset_as_it_was(out, tmp_path):
    whole, armed = rlrec.collect(Walk, tmp_path / "whole.h5", episodes=9), tmp_path / "armed"
    armed.touch()
    options = {"env_args": {"seeds": [whole[7].seed], "how": "step", "armed": str(armed)}}
    before = rlrec.collect(Trap, out, episodes=5, **options).digest
    with pytest.raises(rlrec.RlrecError, match="Episode 7"):
        rlrec.collect(Trap, out, episodes=9, resume=True, **options)
    report = rlrec.verify(out, digest=before)
    assert report["ok"]
    assert "--resume" in report["warnings"][0]
    assert rlrec.collect(Trap, out, episodes=5, resume=True, **options).digest == before
    armed.unlink()
    assert rlrec.collect(Trap, out, episodes=9, resume=True, **options).digest == whole.digest
