"""An import that goes back to its own format has the arrays that it had."""

import h5py
import numpy as np
import pytest

import rlrec
from tests.core.formats.support import IMAGE, assert_same, quietly, record, write_flat

SEEDS = range(6)


def arrays_in(path):
    found = {}
    with h5py.File(path) as file:
        file.visititems(
            lambda name, each: found.update({name: each[()]} if hasattr(each, "dtype") else {})
        )
    return found


def assert_identical(found, wanted):
    assert_same(found, wanted)
    for name, each in wanted.items():
        assert np.asarray(found[name]).dtype == np.asarray(each).dtype, name


def round_trip(source, format, name, **options):
    dataset = quietly(rlrec.import_dataset, source, source.parent / "d.h5", **options)
    rlrec.export(dataset, source.parent / name, format=format)
    again = quietly(rlrec.import_dataset, source.parent / name, source.parent / "e.h5", **options)
    assert again.digest == dataset.digest
    return dataset, again


@pytest.mark.parametrize("seed", SEEDS)
def test_d4rl(tmp_path, seed, blocks):
    rng, is_maze = np.random.default_rng(seed), seed % 3 == 2
    shapes = {"observations": (40, 3), "actions": (40, 2), "rewards": 40, "goal": (40, 2)}
    shapes |= {"infos/qpos": (40, 4), "infos/action_log_probs": 40}
    arrays = {name: rng.random(shape, np.float32) for name, shape in shapes.items()}
    arrays |= {"terminals": rng.random(40) < 0.1, "timeouts": np.arange(40) % 13 == 12}
    if seed % 2:
        ends = arrays["timeouts"] | (arrays["terminals"] & (not is_maze))
        arrays["next_observations"] = np.roll(arrays["observations"], -1, 0) + ends[:, None]
    source = write_flat(tmp_path / "in.hdf5", **arrays, **{"metadata/algorithm": "SAC"})
    options = {"split_on_timeouts": True} if is_maze else {"keys": ["terminals=terminals"]}
    dataset, again = round_trip(source, "d4rl", "out.hdf5", **options)
    assert_identical(arrays_in(tmp_path / "out.hdf5"), arrays_in(source))
    assert again.column("infos/qpos").tolist() == dataset.column("infos/qpos").tolist()


@pytest.mark.parametrize("seed", SEEDS)
def test_dreamer(tmp_path, seed, blocks):
    rng, episodes = np.random.default_rng(seed), []
    (tmp_path / "in").mkdir()
    for number, rows in enumerate(rng.integers(2, 9, 3)):
        shapes = {"position": (rows, 3), "height": rows, "action": (rows, 2), "reward": rows}
        shapes |= {"logprob": rows, "log_success": rows}
        arrays = {name: rng.random(shape, np.float32) for name, shape in shapes.items()}
        arrays["action"][0] = arrays["reward"][0] = 0
        arrays["image"] = rng.integers(256, size=(rows, 16, 16, 3), dtype=np.uint8)
        arrays |= {"is_first": np.arange(rows) == 0, "is_last": np.arange(rows) == rows - 1}
        arrays["is_terminal"] = arrays["is_last"] & (rng.random() < 0.5)
        arrays["discount"] = np.float32(0.99) * ~arrays["is_terminal"]
        np.savez(tmp_path / f"in/2024010{number}T000000-{rng.integers(99)}-{rows}.npz", **arrays)
        episodes.append(arrays)
    round_trip(tmp_path / "in", "dreamer", "out")
    for path, arrays in zip(sorted((tmp_path / "out").glob("*.npz")), episodes, strict=True):
        with np.load(path) as found:
            assert_identical(dict(found), arrays)


@pytest.mark.parametrize("seed", SEEDS[:3])
def test_pl_dreamer(tmp_path, seed):
    own = record(tmp_path / "own.h5", IMAGE, episodes=5, seed=seed)
    rlrec.export(own, tmp_path / "in", format="pl-dreamer")
    dataset, _ = round_trip(tmp_path / "in", "pl-dreamer", "out", unknown_ends="truncated")
    assert dataset.lengths.tolist() == own.lengths.tolist()
    for path in (tmp_path / "in").glob("*.npz"):
        with np.load(path) as wanted, np.load(tmp_path / "out" / path.name) as found:
            assert_identical(dict(found), dict(wanted))
