"""The ogbench export, as OGBench's own loader reads it."""

import numpy as np
import ogbench
import pytest

import rlrec
from tests.core.formats.support import assert_same, quietly, without_finals
from tests.support import robot


@pytest.fixture(scope="module")
def demos(tmp_path_factory):
    return robot.record(tmp_path_factory.mktemp("ogbench") / "demos.h5", cameras=False, episodes=10)


def loaded(path):
    options = {"dataset_path": str(path), "dataset_only": True, "add_info": True}
    return ogbench.make_env_and_datasets("arm-play-v0", **options)


@pytest.mark.parametrize(("validation", "held_out", "block_rows"), [(None, 1, 1000), (0.4, 4, 4)])
def test_the_loader_gives_every_step(
    demos, tmp_path, monkeypatch, validation, held_out, block_rows
):
    monkeypatch.setattr("rlrec.datasets.view.MAX_BLOCK_ROWS", block_rows)
    result = rlrec.export(demos, tmp_path / "arm.npz", format="ogbench", validation=validation)
    assert "rewards" in result["left_out"]
    assert result["bytes"] == sum(path.stat().st_size for path in tmp_path.iterdir())
    by_start = {episode[0].observation.tobytes(): episode for episode in demos}
    for rows, count in zip(loaded(tmp_path / "arm.npz"), (10 - held_out, held_out)):
        stops = np.flatnonzero(rows.pop("terminals")) + 1
        assert len(stops) == count
        for start, stop in zip([0, *stops], stops):
            found = {name: values[start:stop] for name, values in rows.items()}
            episode = by_start.pop(found["observations"][0].tobytes())
            seen = episode.observations
            wanted = {"observations": seen, "qpos": seen[:, :2], "qvel": seen[:, 2:]}
            wanted |= {"actions": episode.actions, "next_observations": episode.next_observations}
            assert_same(found, wanted)
    assert not by_start


def test_no_final_observation_is_made_up(tmp_path):
    options = {"format": "ogbench", "validation": 0, "allow_missing_finals": True}
    quietly(rlrec.export, without_finals(tmp_path), tmp_path / "out.npz", **options)
    rows = ogbench.load_dataset(tmp_path / "out.npz")
    assert rows["observations"][:, 0].tolist() == [1, 2, 4, 7]
    assert rows["next_observations"][:, 0].tolist() == [2, 3, 5, 8]


def test_the_twin_is_replaced_only_with_its_file(demos, tmp_path):
    out, twin = tmp_path / "arm.npz", tmp_path / "arm-val.npz"
    twin.write_text("mine")
    with pytest.raises(rlrec.RlrecError, match=r"arm-val.npz exists. Add --overwrite"):
        rlrec.export(demos, out, format="ogbench")

    def stop_in_the_twin(what, done, total):
        if what == "steps exported" and done == total:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        rlrec.export(demos, out, format="ogbench", overwrite=True, progress=stop_in_the_twin)
    assert list(tmp_path.iterdir()) == [twin] and twin.read_text() == "mine"
    rlrec.export(demos, out, format="ogbench", overwrite=True, validation=0)
    assert list(tmp_path.iterdir()) == [out]
    with pytest.raises(rlrec.UsageError, match="End the name in .npz"):
        rlrec.export(demos, tmp_path / "arm", format="ogbench")


def test_other_bounds_are_refused(tmp_path):
    dataset = rlrec.collect("Pendulum-v1", tmp_path / "in.h5", episodes=2, max_episode_steps=3)
    with pytest.raises(rlrec.RlrecError, match="--filter scale-actions"):
        rlrec.export(dataset, tmp_path / "out.npz", format="ogbench")


@pytest.mark.parametrize("seed", range(3))
def test_a_round_trip_gives_the_same_arrays(tmp_path, seed):
    rng = np.random.default_rng(seed)
    for name, episodes in ("in.npz", 4), ("in-val.npz", 2):
        terminals = np.tile(np.arange(5) == 4, episodes)
        rows = len(terminals)
        floats = {key: rng.normal(size=(rows, 3)).astype("f4") for key in ("qpos", "qvel")}
        np.savez(
            tmp_path / name,
            observations=rng.integers(
                255, size=(rows, 16, 16, 3) if seed else (rows, 4), dtype="u1"
            ),
            actions=rng.integers(5, size=rows, dtype="i4") if seed == 1 else floats["qvel"] * 2,
            terminals=terminals,
            button_states=rng.integers(2, size=(rows, 9)),
            **floats,
        )
    found = quietly(rlrec.import_dataset, tmp_path / "in*.npz", tmp_path / "found.h5")
    rlrec.export(found, tmp_path / "out.npz", format="ogbench")
    assert_same(loaded(tmp_path / "out.npz"), loaded(tmp_path / "in.npz"))
    for ending in ".npz", "-val.npz":
        back, given = (dict(np.load(tmp_path / f"{name}{ending}")) for name in ("out", "in"))
        assert_same(back, given)
