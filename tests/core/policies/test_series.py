"""A folder or a glob of checkpoints."""

import gc
import os
import shutil
from pathlib import Path

import gymnasium
import pytest

import rlrec
from rlrec.options import checkpoint_series
from rlrec.policies.checkpoints.policy import CheckpointPolicy
from tests.core.policies.helpers import EXAMPLE, edited

STEPS = {"run_900_steps.zip": 900, "best_model.zip": 950, "run_1000_steps.zip": 1000}
OPTIONS = {"stochastic": True, "max_episode_steps": 5}


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "run").mkdir()
    for name, steps in STEPS.items():
        edited(EXAMPLE, folder / name, num_timesteps=steps)
    (folder / "progress.csv").write_text("")
    return folder


def collect(output, policy, **options):
    return rlrec.collect("CartPole-v1", output, policy=policy, **OPTIONS | options)


def names(dataset):
    return [Path(source["policy"]["name"]).name for source in dataset.manifest["sources"]]


def test_a_folder_is_the_mixture_of_its_checkpoints_in_training_order(folder, tmp_path):
    dataset = collect(tmp_path / "a.h5", [folder, "random"], weights=[3, 1], episodes=8)
    files = [folder / name for name in STEPS]
    listed = collect(tmp_path / "b.h5", [*files, "random"], episodes=8)
    assert names(dataset) == [*STEPS, "random"] and dataset.digest == listed.digest
    assert [each.source for each in dataset] == [each.source for each in listed]
    (tmp_path / "again.toml").write_text(rlrec.recipe_of(dataset))
    again = rlrec.collect(**rlrec.read_recipe(tmp_path / "again.toml"), output=tmp_path / "c.h5")
    assert again.digest == dataset.digest


def test_a_glob_with_a_count_for_each_checkpoint_in_workers(folder, tmp_path):
    pattern = f"{folder}/run_*"
    dataset = collect(tmp_path / "a.h5", pattern, episodes_per_source=2, workers=2)
    assert names(dataset) == ["run_900_steps.zip", "run_1000_steps.zip"]
    assert [each.source for each in dataset] == [0, 1, 0, 1]


@pytest.mark.parametrize("extent", [{"episodes": 9}, {"episodes_per_source": 3}])
@pytest.mark.slow
def test_a_large_run_has_only_the_running_checkpoint_in_memory(
    extent, folder, tmp_path, monkeypatch
):
    def loaded():
        return sum(type(each) is CheckpointPolicy for each in gc.get_objects())

    class Counting(gymnasium.Wrapper):
        def step(self, action):
            counts.add(loaded() - before)
            return self.env.step(action)

    options = {"wrappers": [Counting], "max_episode_steps": 1, "epsilon": 0.5, **extent}
    gc.collect()
    counts, before = set(), loaded()
    resident = collect(tmp_path / "a.h5", folder, **options)
    assert max(counts) == 3
    monkeypatch.setattr(checkpoint_series, "RESIDENT_BYTES", 0)
    gc.collect()
    counts, before = set(), loaded()
    on_demand = collect(tmp_path / "b.h5", folder, **options)
    assert max(counts) == 1 and on_demand.digest == resident.digest
    assert (on_demand.column("log_probs") == resident.column("log_probs")).all()


def test_a_checkpoint_that_is_saved_again_during_the_run_stops_it(folder, tmp_path, monkeypatch):
    def replace_one(*_):
        edited(EXAMPLE, folder / "best_model.zip", num_timesteps=2000)

    monkeypatch.setattr(checkpoint_series, "RESIDENT_BYTES", 0)
    with pytest.raises(rlrec.RlrecError, match="best_model.zip has changed since the run began"):
        collect(tmp_path / "a.h5", folder, episodes=9, progress=replace_one)


def test_a_resume_refuses_a_folder_that_has_grown(folder, tmp_path):
    collect(tmp_path / "a.h5", folder, episodes=3)
    shutil.copy(EXAMPLE, folder / "final.zip")
    with pytest.raises(rlrec.RlrecError, match="different recipe"):
        collect(tmp_path / "a.h5", folder, episodes=6, resume=True)


def test_other_kinds_go_by_the_numbers_in_their_paths(tmp_path):
    files = [f"v2/step_{steps}/actor.onnx" for steps in (9, 10, 100)]
    for file in files:
        (tmp_path / file).parent.mkdir(parents=True)
        (tmp_path / file).write_bytes(b"")
    found = checkpoint_series.series_of(f"{tmp_path}/v2/*")
    assert [os.path.relpath(each, tmp_path) for each in found] == list(map(os.path.normpath, files))
    (tmp_path / "v2/final.onnx").write_bytes(b"")
    with pytest.raises(rlrec.UsageError, match="which final.onnx lacks"):
        checkpoint_series.series_of(f"{tmp_path}/v2/*")
    with pytest.raises(rlrec.UsageError, match="matches no"):
        checkpoint_series.series_of(f"{tmp_path}/v3/*")
