"""What the first release (commit 31927aa) made, today's code makes too, or goes on from.

The digests of the recipes with `vector` are those of version 0.3.
"""

import shutil
import warnings

import numpy as np
import pytest

import rlrec
from tests.support import plain
from tests.support.envs import Chatty, GlobalDraws, Goal, Steered, noisy_script, steer_left
from tests.support.shell import ROOT

CHECKPOINT = ROOT / "examples" / "ppo-cartpole.zip"
# Short episodes, so that the last bits of a machine's sine never reach a float32.
CARTPOLE = {"env": "CartPole-v1", "max_episode_steps": 25}
LAKE = {"env": "FrozenLake-v1"}
RECIPES = {
    "random": LAKE | {"episodes": 20},
    "seed and arguments": LAKE | {"episodes": 9, "seed": 7, "env_args": {"map_name": "8x8"}},
    "shard": LAKE | {"episodes": 20, "shard": "1/3"},
    "steps": LAKE | {"steps": 333},
    "tuples": {"env": "Blackjack-v1", "episodes": 30},
    "heuristic": CARTPOLE | {"episodes": 8, "policy": "heuristic"},
    "checkpoint": CARTPOLE | {"episodes": 8, "policy": CHECKPOINT},
    "sampled checkpoint": CARTPOLE | {"episodes": 8, "policy": CHECKPOINT, "stochastic": True},
    "epsilon": CARTPOLE | {"episodes": 8, "policy": "heuristic", "epsilon": 0.3},
    "action noise": {"env": Steered, "episodes": 8, "policy": steer_left, "action_noise": 0.2},
    "mixture": CARTPOLE | {"episodes": 12, "policy": ["random", "heuristic"], "weights": [1, 2]},
    "global generators": {"env": GlobalDraws, "episodes": 8, "policy": noisy_script},
    "filters": {"env": Chatty, "episodes": 8, "filters": ["grey", "stack:2", "clip-rewards"]},
    "action repeat": CARTPOLE | {"episodes": 8, "action_repeat": 2},
    "reset options": CARTPOLE | {"episodes": 8, "reset_options": {"low": -0.01, "high": 0.01}},
    "vector": CARTPOLE | {"episodes": 50, "vector": True, "num_envs": 8},
    "vector steps": CARTPOLE | {"steps": 555, "vector": True, "num_envs": 8},
    "vector heuristic": CARTPOLE | {"episodes": 9, "vector": True, "policy": "heuristic"},
}
DIGESTS = {
    "random": "0dae5bdbc281dbee0854969c96669e97aec96e907280ce31760becd051940084",
    "seed and arguments": "ca51d799bfb13ab72477d9897a044b1802553c0d677a7c93ea5f71a10813dc70",
    "shard": "396ff46487aa2abbda8d81994964eb2a07594fa437621d67f62b1c7b70122a07",
    "steps": "dec3bad37ec038ea2deaf34237c27f94810e3f7bf1fe058e1ae05c709e862f9b",
    "tuples": "cb82f8395bef22557248c89a1e2202edecd5fe16c3b3dc8efe79a8764ac1449e",
    "heuristic": "ac9dd6110feac4ad60c0c1b2c4d05caa1726801685e029a4aaec018c032335ae",
    "checkpoint": "22f65e529abf9cdde5fde5203705423df38a267d8494e935f88088a7845113f1",
    "sampled checkpoint": "8ddf1088f627c6f2cc6305e87fe4e7fa91bbffe60a1346c90fd97446ac8a054b",
    "epsilon": "3ba43e6f719501010cb3c428e45e5a1b7efa6e51cb99183c5ec92b1e1ab875c5",
    "action noise": "fa788ff464cfc8d6b43d365ffc5d48cfbdc853f12a10d09e331ed01a7b646a73",
    "mixture": "bcef97fe13055a8cd42b4af75e8115935948971681ba3110c1ba627aa1e94625",
    "global generators": "6df9bb3fbe7f63787daf98dcc53756fef9f80f243ba10f3e14c0f3b1586c01ba",
    "filters": "b254401fedf6ebdbccb4904228f99820b7d24bbc7c3dc2bc20b1516a6071a126",
    "action repeat": "52dd8a071843bde8e0178f6471f9df9b073629db05d257b3656e261e3da864bc",
    "reset options": "23249c57484ec4153053c924311fc612152e8d2ec1d522b0fe34529a5a3aed53",
    "vector": "29fc74dfd01e284e128adf1b8a6a7cc8d31759c85f33cd9fdf49a0fd553e402d",
    "vector steps": "f60fee8a17a31fc4b854a3dadab957ce32427478747e389ccd59da09720640ca",
    "vector heuristic": "b0c9ca95ddc930e441b4a9f6a1336b311d78891f41422bf16dad79d8d29ab1b2",
}


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_keeps_its_digest(name, tmp_path):
    assert rlrec.collect(output=tmp_path / "a.h5", **RECIPES[name]).digest == DIGESTS[name]


@pytest.mark.filterwarnings("ignore:Since the earlier run")
@pytest.mark.parametrize("suffix", [".h5", ".zarr"])
def test_a_dataset_of_version_1_extends(suffix, tmp_path):
    released, out = ROOT / f"tests/data/version-1{suffix}", tmp_path / f"a{suffix}"
    (shutil.copytree if released.is_dir() else shutil.copy)(released, out)
    env = rlrec.open(out).manifest["sources"][0]["recipe"]["env"]
    rlrec.collect(env, out, steps=60, resume=True)
    plain.assert_same_arrays(out, rlrec.collect(Chatty, tmp_path / "b.h5", steps=60).path)
    assert plain.manifest(out)["format_version"] == 3


SEARCH = {"env": Goal, "success": True, "sources": [{"episodes": 3, "task": "a"}, {"episodes": 2}]}


def test_a_dataset_of_version_2_opens_whole_and_extends(tmp_path):
    """The file is never made again. It is `SEARCH`."""
    out = shutil.copy(ROOT / "tests/data/version-2.h5", tmp_path / "a.h5")
    plain.assert_same_arrays(out, rlrec.collect(output=tmp_path / "b.h5", **SEARCH).path)
    assert rlrec.verify(out)["problems"] == [] and rlrec.inspect(out)["attempts"] == 8
    more = SEARCH | {"sources": [each | {"episodes": 5} for each in SEARCH["sources"]]}
    with warnings.catch_warnings(action="ignore"):  # of other versions of packages
        extended = rlrec.collect(output=out, resume=True, **more)
    assert extended.digest == rlrec.collect(output=tmp_path / "c.h5", **more).digest


@pytest.mark.filterwarnings("ignore:Since the earlier run")
@pytest.mark.parametrize(("version", "committed"), [(1, 12), (2, 13)])
def test_a_run_that_was_stopped_resumes(version, committed, tmp_path):
    """Each journal is of `collect FrozenLake-v1 --episodes 20`, and is never made again."""
    shutil.copytree(ROOT / f"tests/data/stopped-{version}.h5.partial", tmp_path / "a.h5.partial")
    assert (len(stopped := rlrec.open(tmp_path / "a.h5")), stopped.complete) == (committed, False)
    resumed = rlrec.collect(output=tmp_path / "a.h5", resume=True, **RECIPES["random"])
    assert resumed.digest == DIGESTS["random"]
    unbroken = rlrec.collect(output=tmp_path / "b.h5", **RECIPES["random"])
    found, expected = plain.read(resumed.path), plain.read(unbroken.path)
    assert found.keys() == expected.keys()
    for path in found:  # Gymnasium's versions differ in the last bit of infos/prob
        np.testing.assert_allclose(found[path], expected[path], rtol=1e-15, err_msg=path)


VALUED = CARTPOLE | {"episodes": 3, "policy": "examples/ppo-cartpole.zip", "max_episode_steps": 9}


def test_a_dataset_of_version_3_opens_whole(tmp_path, monkeypatch):
    """The file is never made again. It is shard 0 of 1 of `VALUED`."""
    monkeypatch.chdir(ROOT)
    released = rlrec.open("tests/data/version-3.h5")
    assert rlrec.verify(released, replay=True)["problems"] == []
    again = rlrec.collect(output=tmp_path / "a.h5", shard=(0, 1), **VALUED)
    assert (released.digest, released.columns) == (again.digest, again.columns)
    assert released[0].final_value == pytest.approx(again[0].final_value)
    both = rlrec.concat([released, again], tmp_path / "b.h5", allow_incomplete=True)
    assert len(both) == 6  # its traces are still those of the recipe


def test_a_stopped_run_of_a_simulator_without_seeds_opens_and_says_how_to_keep_it(tmp_path):
    """The journal is of version 2, and is never made again."""
    shutil.copytree(ROOT / "tests/data/stopped-vector-2.h5.partial", tmp_path / "a.h5.partial")
    options = CARTPOLE | {"vector": True, "num_envs": 4, "episodes": 20, "resume": True}
    with pytest.raises(rlrec.RlrecError, match="To keep its episodes, run `rlrec concat"):
        rlrec.collect(output=tmp_path / "a.h5", **options)
    kept = rlrec.concat([tmp_path / "a.h5"], tmp_path / "b.h5", allow_incomplete=True)
    assert kept.digest == "19bf990e20278302150e4749e627b5525862e9e9150ce75c303a791a5ae0e491"
    assert rlrec.verify(kept)["ok"]
