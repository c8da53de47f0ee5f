"""No command accepts damaged rows, or gives them a new checksum."""

import shutil

import h5py
import numpy as np
import pytest
import zarr
from gymnasium import spaces

import rlrec
from tests.core.commands.helpers import change
from tests.support.envs import walk

FRAMES = walk(
    40,
    observation_space=spaces.Box(0, 255, (200, 200), np.uint8),
    observe=lambda self: np.full((200, 200), self.t, np.uint8),
)
READERS = {
    "diff": lambda bad, good, out: rlrec.diff(good, bad),
    "diff of other digests": lambda bad, good, out: rlrec.diff(rlrec.open(good)[:1], bad),
    "concat": lambda bad, good, out: rlrec.concat([good, bad], out / "a.zarr"),
    "select": lambda bad, good, out: rlrec.select(bad, out / "a.h5", episodes="0:2"),
    "filter": lambda bad, good, out: rlrec.transform(bad, out / "a.h5", filters="clip-rewards"),
    "export": lambda bad, good, out: rlrec.export(bad, out / "a.npz", format="npz"),
    "pad": lambda bad, good, out: rlrec.pad(bad, out / "a.npz"),
    "replay": lambda bad, good, out: rlrec.replay(bad, out / "a.h5", trust_code=True),
    "card": lambda bad, good, out: rlrec.inspect(bad, card=out / "README.md"),
    "statistics": lambda bad, good, out: rlrec.inspect(bad, stats=True),
    "column": lambda bad, good, out: rlrec.open(bad).column("observations"),
    "sampler": lambda bad, good, out: rlrec.open(bad).transitions(4),
}

pytestmark = pytest.mark.filterwarnings("ignore::rlrec.RlrecWarning")


@pytest.fixture(scope="module", params=["CartPole-v1", FRAMES], ids=["states", "frames"])
def edited(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("edited")
    rlrec.collect(request.param, folder / "good.h5", episodes=4)
    change(shutil.copy(folder / "good.h5", folder / "bad.h5"), "observations", 3, 0)
    return folder / "bad.h5", folder / "good.h5"


@pytest.mark.parametrize("reader", READERS)
def test_an_edited_row_is_found_and_nothing_is_written(reader, edited, tmp_path):
    with pytest.raises(rlrec.DamagedError, match="bad.h5 is damaged: observations fails its check"):
        READERS[reader](*edited, tmp_path)
    assert list(tmp_path.iterdir()) == []


def test_a_column_that_an_export_leaves_out_is_checked_too(tmp_path):
    rlrec.collect("CartPole-v1", tmp_path / "a.h5", episodes=3)
    change(tmp_path / "a.h5", "log_probs", 0, 1)
    with pytest.raises(rlrec.DamagedError, match="log_probs fails"):
        rlrec.export(tmp_path / "a.h5", tmp_path / "b.h5", format="d3rlpy")


def test_iterating_finds_an_edit_each_time(tmp_path):
    rlrec.collect("CartPole-v1", tmp_path / "a.h5", episodes=3)
    change(tmp_path / "a.h5", "rewards", 0, 7)
    dataset = rlrec.open(tmp_path / "a.h5")
    for _ in range(2):
        with pytest.raises(rlrec.DamagedError, match="rewards fails"):
            [episode.rewards for episode in dataset]


def test_a_lost_chunk_fails_diff_and_the_other_episodes_can_be_saved(tmp_path):
    good = rlrec.collect(FRAMES, tmp_path / "good.zarr", episodes=4)
    bad = shutil.copytree(good.path, tmp_path / "bad.zarr")
    chunk = 130 // (rows := zarr.open_array(bad / "observations").chunks[0])
    shutil.rmtree(bad / f"observations/c/{chunk}")
    with pytest.raises(rlrec.DamagedError, match=f"observations, from row {chunk * rows},"):
        rlrec.diff(good, bad)
    saved = rlrec.select(bad, tmp_path / "saved.h5", episodes="0:3")
    with h5py.File(saved.path) as file:
        assert file["observations"][:, 0, 0].tolist() == list(range(40)) * 3


def test_a_dataset_that_has_failed_once_is_not_trusted_afterwards(edited, tmp_path):
    bad = rlrec.open(edited[0])
    assert not rlrec.verify(bad)["ok"]
    for name in ("a.h5", "b.zarr"):
        with pytest.raises(rlrec.DamagedError):
            rlrec.concat(bad, tmp_path / name)
