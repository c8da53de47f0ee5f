"""`rlrec.open`, over both stores."""

import json
import pickle
import shutil
import sys

import h5py
import numpy as np
import pytest
import zarr

import rlrec
from rlrec.stores import store
from rlrec.stores.place import LocalPlace
from tests.support import plain
from tests.support.envs import Chatty, Walk, walk
from tests.support.shell import ROOT
from tests.support.systems import posix_only


def test_episodes_by_iteration_index_and_step(out):
    rlrec.collect(Chatty, out, episodes=25)
    arrays, start = plain.read(out), 0
    with rlrec.open(out) as dataset:
        assert list(dataset.observation_space) == ["walk", "image"]
        for index, iterated in enumerate(dataset):
            rows = slice(start, start := start + arrays["episodes/lengths"][index])
            final = arrays["episodes/final_observations/walk"][index]
            following = np.vstack([arrays["observations/walk"][rows][1:], final])
            for episode in (iterated, dataset[index], dataset[index - 25]):
                assert episode.seed == arrays["episodes/seeds"][index]
                np.testing.assert_array_equal(episode.actions, arrays["actions"][rows])
                np.testing.assert_array_equal(episode.next_observations["walk"], following)
                np.testing.assert_array_equal(
                    episode[1:3].next_observations["walk"], following[1:3]
                )
                assert (
                    episode.infos["name"][-1] == episode[-1].info["name"] == f"step {len(episode)}"
                )
        with pytest.raises(IndexError):
            dataset[25]
    assert len(dataset[3].rewards) == len(pickle.loads(pickle.dumps(dataset))[3].rewards)


def test_parts_of_a_dataset(out):
    dataset = rlrec.collect(Walk, out, episodes=50)
    for which in (slice(3, 40, 7), [9, 2, 2, 49], dataset.lengths > 5):
        indices = np.arange(50)[which]
        expected = np.concatenate([dataset[index].observations for index in indices])
        np.testing.assert_array_equal(dataset[which].column("observations"), expected)
    assert dataset.filter(lambda episode: len(episode) > 5).digest == dataset[which].digest
    assert dataset[:].digest == dataset.digest


def test_changing_what_was_read_changes_no_later_read(out):
    dataset = rlrec.collect(Walk, out, episodes=3)
    dataset[0].rewards[:] = -1
    assert dataset[0].rewards[0] == 0.1


def test_many_chunks_and_shards(out, monkeypatch):
    monkeypatch.setattr(store, "MAX_CHUNK_ROWS", 2)
    dataset = rlrec.collect(Chatty, out, steps=263)
    plain.assert_matches_a_plain_loop(out, Chatty())
    assert dataset[:].digest == dataset.digest


def test_a_missing_foreign_cut_off_or_newer_file(out):
    def refused(message):
        with pytest.raises(rlrec.RlrecError, match=message):
            rlrec.open(out)

    def root(mode):
        return zarr.open_group(out, mode=mode) if out.suffix == ".zarr" else h5py.File(out, mode)

    refused("no dataset at")
    out.write_text("observations,actions\n")
    refused("not an rlrec dataset")
    out.unlink()
    root("w").attrs["other"] = 1
    refused("not an rlrec dataset: it has no manifest")
    (shutil.rmtree if out.is_dir() else type(out).unlink)(out)
    manifest = rlrec.collect(Walk, out, episodes=2).manifest
    root("r+").attrs["rlrec"] = json.dumps({"format_version": manifest["format_version"] + 1})
    refused("newer.*Upgrade rlrec")
    file = out / "zarr.json" if out.is_dir() else out
    file.write_bytes(file.read_bytes()[:-40])
    refused("cut off")


@pytest.mark.parametrize("compression", [None, "gzip", "none"])
def test_a_flipped_bit_is_never_read_as_data(compression, out):
    rlrec.collect(Walk, out, episodes=50, compression=compression)
    if out.is_dir():
        file, offset = out / "observations/c/0/0", 300
    else:
        with h5py.File(out) as opened:
            file, offset = out, opened["observations"].id.get_chunk_info(0).byte_offset + 300
    content = bytearray(file.read_bytes())
    content[offset] ^= 4
    file.write_bytes(content)
    with pytest.raises(rlrec.DamagedError, match="observations"):
        rlrec.open(out)[0].observations.sum()


@pytest.mark.parametrize("compression", ["zstd", "gzip", "none"])
def test_zarr_shards_are_read_by_the_chunk(compression, tmp_path, monkeypatch):
    monkeypatch.setattr(store, "CHUNK_BYTES", 64)
    env = walk(500, info=lambda self: {"note": f"step {self.t}"})
    dataset = rlrec.collect(env, tmp_path / "a.zarr", episodes=1, compression=compression)
    group = zarr.open_group(dataset.path, mode="r")
    assert group["observations"].shards and group["infos/note"].shards
    assert dataset[0].observations[:, 0].tolist() == list(range(500))
    assert dataset[0].infos["note"].tolist() == [f"step {t + 1}" for t in range(500)]

    def read_only_the_index(file, start=0, *size, read=LocalPlace.read):
        if "note/c" in str(file) and not start:
            raise rlrec.RlrecError("an outage")
        return read(file, start, *size)

    monkeypatch.setattr(LocalPlace, "read", read_only_the_index)
    with pytest.raises(rlrec.RlrecError, match=r"^an outage$"):
        rlrec.open(dataset.path).column("infos/note")


def test_a_missing_chunk_is_never_read_as_zeros(out):
    rlrec.collect(Walk, out, episodes=5)
    if out.is_dir():
        (out / "rewards/c/0").unlink()
    else:
        with h5py.File(out, "r+") as file:
            shape = file.pop("rewards").shape
            file.create_dataset("rewards", shape, "f8", chunks=True)
    with pytest.raises(rlrec.DamagedError, match="missing"):
        rlrec.open(out)[0].rewards.sum()


def test_a_damaged_journal_is_never_read_as_data(tmp_path):
    def act(observation, step):
        assert step < 10
        return 0

    with pytest.raises(rlrec.RlrecError, match="failed"):
        rlrec.collect(Walk, tmp_path / "a.h5", episodes=99, policy=act)
    part = next((tmp_path / "a.h5.partial/parts").iterdir())
    content = part.read_bytes()
    for damaged in (b"\xff" + content[1:], content[:-5]):
        part.write_bytes(damaged)
        with pytest.raises(rlrec.DamagedError, match="Delete that file"):
            rlrec.open(tmp_path / "a.h5")[0].observations.sum()


def test_a_dataset_that_was_replaced_is_not_mixed_with_its_successor(out):
    old = rlrec.collect(Walk, out, episodes=5)
    rlrec.collect(Walk, out, episodes=5, seed=1, overwrite=True)
    with pytest.raises(rlrec.RlrecError, match="has changed"):
        old[0].rewards.sum()


@pytest.mark.parametrize("name", ["version-1.h5", "version-1.zarr"])
def test_a_released_version_1_dataset_opens_whole(name):
    """These files are never made again. They are `Chatty`, with steps=20."""
    dataset = rlrec.open(ROOT / "tests/data" / name)
    assert (
        dataset.digest
        == dataset[:].digest
        == "785b78d53593275c1d5eac7c4ca315e9d7d3c96c41ae569df76ec457cc6e0690"
    )
    assert dataset.meta == {"purpose": "compatibility"}
    env = Chatty()
    for episode in dataset:
        observation, info = env.reset(seed=episode.seed)
        assert episode.reset_info == info
        for t in range(len(episode)):
            step = episode[t]
            np.testing.assert_equal(step.observation, observation)
            observation, reward, terminated, _, info = env.step(step.action)
            assert (step.reward, step.terminated, step.info) == (reward, terminated, info)
        np.testing.assert_equal(episode.final_observation, observation)


def test_a_dataset_that_is_replaced_while_open_never_gives_its_successors_rows(out):
    old = rlrec.collect(Walk, out, episodes=5, env_args={"length": 3})
    expected = plain.read(out)["observations"][:3]
    old[0].rewards.sum()
    rlrec.collect(Walk, out, episodes=5, env_args={"length": 3}, seed=1, overwrite=True)
    if out.is_dir() or sys.platform == "win32":  # where the old file cannot be kept open
        with pytest.raises(rlrec.RlrecError, match="has changed"):
            old[0].observations.sum()
    else:
        np.testing.assert_array_equal(old[0].observations, expected)


@posix_only
def test_a_link_to_a_file_without_an_ending(out):
    digest = rlrec.collect(Walk, out, episodes=2).digest
    out.symlink_to(out.rename(out.with_name("blob")))
    assert rlrec.open(out)[:].digest == digest


def test_changing_observations_in_place_leaves_the_next_ones_alone(out):
    episode = rlrec.collect(Walk, out, episodes=1, env_args={"length": 3})[0]
    episode.observations[:] = -1
    assert episode.next_observations[:, 0].tolist() == [1, 2, 3]
