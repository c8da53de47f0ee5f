"""Extending and joining copy the chunks that are in place, and give what a fresh write would."""

import h5py
import numpy as np
import pytest
import zarr
from gymnasium import spaces

import rlrec
from rlrec.stores.chunks import ChunkWriter
from tests.support import plain
from tests.support.envs import walk

STORES = pytest.mark.parametrize("suffix", [".h5", ".zarr"])
# About five rows to a chunk, and some of them out of bounds.
Wide = walk(
    observation_space=spaces.Box(0, 8, (200, 1000), np.uint8),
    observe=lambda self: np.full((200, 1000), self.t + self.seed % 2, np.uint8),
)
pytestmark = pytest.mark.filterwarnings("ignore::rlrec.RlrecWarning")


@pytest.fixture
def copied(monkeypatch):
    names, append = [], ChunkWriter.append_encoded
    monkeypatch.setattr(
        ChunkWriter, "append_encoded", lambda *call: (names.append(call[1]), append(*call))
    )
    return names


def rows_per_chunk(path):
    if path.suffix == ".zarr":
        return zarr.open_array(path / "observations").chunks[0]
    with h5py.File(path) as file:
        return file["observations"].chunks[0]


def assert_same(path, fresh):
    np.testing.assert_equal(plain.read(path)["observations"], fresh.column("observations"))
    found = rlrec.open(path).manifest
    assert found["anomalies"] and rlrec.verify(path, allow_anomalies=True)["ok"]
    for key in ("digest", "anomalies", "outcomes"):
        assert found[key] == fresh.manifest[key]


@STORES
def test_an_extension_whose_last_episode_was_cut(tmp_path, suffix, copied):
    out = tmp_path / f"a{suffix}"
    with rlrec.collect(Wide, out, steps=61) as first:
        assert first[-1].unfinished
        chunks_before_the_cut_episode = first.lengths[:-1].sum() // rows_per_chunk(out)
    rlrec.collect(Wide, out, steps=70, resume=True)
    assert copied == ["observations"] * chunks_before_the_cut_episode != []
    assert_same(out, rlrec.collect(Wide, tmp_path / "fresh.h5", steps=70))


@STORES
def test_a_concat_copies_only_between_like_stores(tmp_path, suffix, copied):
    parts = [
        rlrec.collect(Wide, tmp_path / f"{index}{suffix}", episodes=12, shard=(index, 2))
        for index in range(2)
    ]
    fresh = rlrec.collect(Wide, tmp_path / "fresh.h5", episodes=12)
    rlrec.concat(parts, tmp_path / f"plain{suffix}", compression="none")
    rlrec.concat([parts[0][1:], parts[1]], tmp_path / f"part{suffix}", allow_incomplete=True)
    assert not copied
    rlrec.concat(parts, tmp_path / f"both{suffix}")
    rows_before_the_last_episode = parts[0].lengths[:-1].sum()
    chunks = rows_before_the_last_episode // rows_per_chunk(tmp_path / f"0{suffix}")
    assert copied == ["observations"] * chunks != []
    assert_same(tmp_path / f"both{suffix}", fresh)


def test_a_changed_row_does_not_get_a_new_checksum(tmp_path):
    rlrec.collect(Wide, tmp_path / "a.h5", episodes=6).close()
    with h5py.File(tmp_path / "a.h5", "r+") as file:
        file["observations"][2, 0, 0] = 7
    damaged = (tmp_path / "a.h5").read_bytes()
    with pytest.raises(rlrec.DamagedError, match="observations fails its checksum"):
        rlrec.collect(Wide, tmp_path / "a.h5", episodes=7, resume=True)
    assert (tmp_path / "a.h5").read_bytes() == damaged


@STORES
def test_new_notes_need_no_chunk_encoded_and_leave_none_of_the_old(tmp_path, suffix, monkeypatch):
    first = rlrec.collect(Wide, tmp_path / f"a{suffix}", episodes=12, meta={"key": "a-secret"})
    monkeypatch.delattr(ChunkWriter, "append")
    out = tmp_path / f"b{suffix}"
    assert rlrec.transform(first, out, meta={"key": None, "new": 1}).meta == {"new": 1}
    assert_same(out, first)
    assert b"a-secret" not in (out / "zarr.json" if out.is_dir() else out).read_bytes()
