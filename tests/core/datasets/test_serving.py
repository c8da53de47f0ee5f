"""Where a sampler's rows come from: the compressed chunks, their layout, and the cache."""

import os
import re
import shutil
import subprocess
import sys
import threading
import tracemalloc

import h5py
import numpy as np
import pytest
import zarr

import rlrec
from rlrec.stores.hdf5 import Hdf5Reader
from rlrec.writing import chunk_rows
from tests.support.envs import Frames, walk
from tests.support.samples import first
from tests.support.shell import wait_until


@pytest.fixture(scope="module")
def frames(tmp_path_factory):
    return rlrec.collect(Frames, tmp_path_factory.mktemp("frames") / "a.h5", steps=400)


def plain_array(path, name="observations"):
    return h5py.File(path)[name] if str(path).endswith(".h5") else zarr.open_array(f"{path}/{name}")


def size_of(path):
    return sum(each.stat().st_size for each in [path, *path.rglob("*")] if each.is_file())


@pytest.mark.parametrize(
    ("name", "compression", "still", "rows"),
    [
        ("a.h5", None, True, 1),  # gzip sees no further back than a frame
        ("a.zarr", None, True, 16),
        *(("a.zarr", each, False, 1) for each in (None, "gzip", "none")),
    ],
)
def test_a_chunk_has_few_frames_where_that_costs_little_room(
    name, compression, still, rows, tmp_path, monkeypatch
):
    options = {"env_args": {"still": still}, "compression": compression, "steps": 150}
    dataset = rlrec.collect(Frames, tmp_path / name, **options)
    assert plain_array(dataset.path).chunks[0] == rows
    monkeypatch.setattr(chunk_rows, "MIN_CHUNK_BYTES", 1 << 20)
    large = rlrec.collect(Frames, tmp_path / f"large-{name}", **options)
    assert plain_array(large.path).chunks[0] == 16 and large.digest == dataset.digest
    assert size_of(tmp_path / name) <= 1.25 * size_of(tmp_path / f"large-{name}")
    assert sum(each.is_file() for each in (tmp_path / name / "observations").rglob("*")) < 12
    np.testing.assert_equal(plain_array(dataset.path)[60:70], dataset.column("observations")[60:70])
    expected = first(dataset.transitions(9, serve="memory"), 3)
    for each in (dataset, large):
        np.testing.assert_equal(first(each.transitions(9, serve="stream"), 3), expected)


def test_chunks_read_no_frame_that_they_do_not_return(frames, monkeypatch):
    read, encoded_chunks = [], Hdf5Reader.encoded_chunks

    def noted(reader, name, indices):
        read.extend(indices if name.endswith("observations") else ())
        return encoded_chunks(reader, name, indices)

    monkeypatch.setattr(Hdf5Reader, "encoded_chunks", noted)
    (batch,) = frames.chunks(500, horizon=8, history=1, serve="stream", epochs=1)
    assert sorted(read) == list(range(400))
    read.clear()
    sampler = frames.chunks(5, horizon=8, history=2, serve="stream", epochs=1)
    sampler.load_state_dict(sampler.state_dict() | {"batch": len(sampler) - 1})
    (batch,) = sampler
    steps = np.maximum(batch["timesteps"][:, None] + [-1, 0], 0)
    rows = (frames.lengths.cumsum() - frames.lengths)[batch["episode_indices"], None] + steps
    assert sorted(read) == np.unique(rows).tolist()


def test_a_dataset_that_does_not_fit_is_streamed_in_its_memory(frames, tmp_path, monkeypatch):
    monkeypatch.setenv("RLREC_CACHE", str(tmp_path / "cache"))
    tracemalloc.start()
    sampler = frames.transitions(4, memory=5_000_000)
    count = sum(1 for _ in zip(range(150), sampler))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (count, sampler.served_from) == (150, "stream") and not (tmp_path / "cache").exists()
    assert 2_500_000 < peak < 9_000_000  # of 30 MB. Each thread also holds a chunk or two


def test_a_stopped_run_is_streamed(tmp_path):
    def stop(observation, step):
        if stop.left == 0:
            raise KeyboardInterrupt
        stop.left -= 1
        return 0

    stop.left = 60
    with pytest.raises(KeyboardInterrupt):
        rlrec.collect(Frames, tmp_path / "a.h5", episodes=99, policy=stop)
    dataset = rlrec.open(tmp_path / "a.h5")
    assert not dataset.complete
    streamed = first(dataset.windows(9, 3, serve="stream", memory=1), 3)
    np.testing.assert_equal(streamed, first(dataset.windows(9, 3), 3))


def test_a_stream_reports_damage_and_a_replaced_dataset(tmp_path):
    dataset = rlrec.collect(Frames, tmp_path / "a.zarr", steps=30)
    sampler = dataset.transitions(30, serve="stream", epochs=1)
    shutil.rmtree(tmp_path / "a.zarr/observations/c/7")
    with pytest.raises(rlrec.DamagedError, match="observations, from row 7,"):
        list(sampler)
    assert sampler.state_dict()["batch"] == 0
    rlrec.collect(Frames, tmp_path / "a.zarr", steps=30, seed=1, overwrite=True)
    with pytest.raises(rlrec.RlrecError, match="has changed since it was opened"):
        list(sampler)


def test_reading_ahead_ends_with_the_pass_and_with_the_program(frames):
    first(frames.transitions(4, serve="stream"), 3)
    wait_until(lambda: all(each.name != "rlrec read-ahead" for each in threading.enumerate()))
    program = (
        f"import rlrec; dataset = rlrec.open({frames.path!r})\n"
        "batches = iter(dataset.transitions(64, serve='stream'))\n"
        "for _ in range(6): next(batches)"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=100)
    assert (done.returncode, done.stderr) == (0, b"")


def test_a_cache_is_made_only_on_request_and_says_so(frames, tmp_path, capsys):
    assert frames.transitions(4, cache=tmp_path).served_from == "memory"
    for said in (rf"Unpacking \d.* MB of {frames.path} into {tmp_path}\.\n", ""):
        assert frames.transitions(4, cache=tmp_path, memory=1000).served_from == "mmap"
        assert re.fullmatch(said, capsys.readouterr().err)


def test_a_full_cache_drops_what_was_unused_for_longest(tmp_path):
    cache = tmp_path / "cache"
    datasets = [rlrec.collect(Frames, tmp_path / f"{i}.h5", steps=40, seed=i) for i in range(3)]

    def use(index):
        for file in cache.glob("*.npy"):  # the clock may be coarse
            os.utime(file, (file.stat().st_mtime - 10,) * 2)
        datasets[index].transitions(4, serve="mmap", cache=cache, cache_limit=7_000_000)
        listed = rlrec.list_cache(cache)
        assert listed["bytes"] <= 7_000_000
        return {each["dataset"][-4] for each in listed["datasets"] if each["bytes"] > 1_000_000}

    assert [use(index) for index in (0, 1, 0, 2)] == [{"0"}, {"0", "1"}, {"0", "1"}, {"0", "2"}]
    with pytest.warns(rlrec.RlrecWarning, match="more than cache_limit"):
        sampler = datasets[1].transitions(4, serve="mmap", cache=cache, cache_limit=1000)
    assert sampler.served_from == "stream" and len(rlrec.list_cache(cache)["datasets"]) >= 2


def test_a_cache_never_serves_another_dataset(tmp_path):
    for reward in (1, 2):
        env = walk(5, reward=lambda self, reward=reward: reward)
        dataset = rlrec.collect(env, tmp_path / "a.h5", episodes=2, overwrite=True)
        (batch,) = first(dataset.transitions(4, serve="mmap", cache=tmp_path / "cache"), 1)
        assert batch["rewards"].tolist() == [reward] * 4


@pytest.mark.slow
def test_streams_and_a_loop_read_one_hdf5_file_at_once(frames):
    expected = first(frames.transitions(32), 12)
    streams = [iter(frames.transitions(32, serve="stream", memory=1 << 23)) for _ in range(2)]
    for batch in expected:
        for stream in streams:
            np.testing.assert_equal(next(stream), batch)
        assert len(frames.column("observations")) == 400


def test_a_cached_file_that_was_cut_off_is_made_again(frames, tmp_path):
    expected = first(frames[:2].transitions(4), 1)
    for length in (0, 0, 130):  # the first time, there is no file yet
        for file in tmp_path.glob("*.npy"):
            os.truncate(file, length)
        np.testing.assert_equal(
            first(frames[:2].transitions(4, serve="mmap", cache=tmp_path), 1), expected
        )
