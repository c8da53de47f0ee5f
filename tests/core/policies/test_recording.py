"""Checkpoints, exploration and mixtures through rlrec.collect."""

import json
import subprocess
import sys

import h5py
import numpy as np
import pytest

import rlrec
from rlrec.base.errors import RlrecError
from tests.core.policies.helpers import EXAMPLE, decide, edited, policy_for, task_of

EXPLORING = {"stochastic": True, "epsilon": 0.3, "max_episode_steps": 60}


def record(path, env="CartPole-v1", **options):
    """The digest and the policy's columns, read with plain h5py."""
    rlrec.collect(env, path, **{"policy": EXAMPLE, **options}).close()
    names = ("observations", "actions", "log_probs", "values", "masks/values")
    names += ("episodes/sources", "episodes/returns", "episodes/lengths")
    with h5py.File(path) as file:
        found = {name: file[name][()] for name in names if name in file}
        return {**found, "digest": json.loads(file.attrs["rlrec"])["digest"]}


def test_the_example_is_an_expert_and_rows_line_up(tmp_path):
    got = record(tmp_path / "a.h5", episodes=5)
    assert got["episodes/returns"].tolist() == [500] * 5
    again = decide(policy_for(EXAMPLE, task_of("CartPole-v1")), got["observations"])
    for name, column in again.items():
        np.testing.assert_array_equal(got[name], column)
    assert got["values"].dtype == got["log_probs"].dtype == np.float32


@pytest.mark.parametrize(
    "options",
    [
        {"episodes": 12, **EXPLORING},
        {"steps": 333, **EXPLORING},
        {"episodes": 12, "policy": [EXAMPLE, "random", "heuristic"], "epsilon": 0.5},
        {"episodes": 3, "env": "Pendulum-v1", "policy": "heuristic", "action_noise": 0.3},
    ],
)
def test_num_envs_changes_no_bit(tmp_path, options):
    first, *others = (record(tmp_path / f"{n}.h5", num_envs=n, **options) for n in (1, 5, None))
    np.testing.assert_equal(others, [first, first])


def test_a_resumed_mixture_is_the_unbroken_one(tmp_path):
    options = {"policy": [EXAMPLE, "random"], "weights": [1, 3], **EXPLORING}
    record(tmp_path / "a.h5", episodes=5, **options)
    resumed = record(tmp_path / "a.h5", episodes=16, resume=True, **options)
    np.testing.assert_equal(resumed, record(tmp_path / "b.h5", episodes=16, **options))
    sources = resumed["episodes/sources"]
    assert np.bincount(sources).tolist() == [4, 12]
    by_step = np.repeat(sources == 0, resumed["episodes/lengths"])
    np.testing.assert_array_equal(resumed["masks/values"], by_step)


def test_a_resume_refuses_a_changed_checkpoint(tmp_path):
    record(tmp_path / "a.h5", policy=edited(EXAMPLE, tmp_path / "p.zip"), episodes=1)
    changed = edited(EXAMPLE, tmp_path / "p.zip", num_timesteps=1)
    with pytest.raises(RlrecError, match="policy"):
        record(tmp_path / "a.h5", policy=changed, episodes=2, resume=True)


def test_a_misfit_leaves_no_output(tmp_path):
    with pytest.raises(RlrecError, match="does not fit"):
        record(tmp_path / "a.h5", "Acrobot-v1", episodes=1)
    assert not list(tmp_path.iterdir())


def test_no_framework_is_imported(tmp_path):
    code = f"""
import sys, rlrec
rlrec.collect("CartPole-v1", {str(tmp_path / "a.h5")!r}, policy={str(EXAMPLE)!r}, steps=10)
print(sorted(sys.modules.keys() & {{"torch", "stable_baselines3", "yaml", "onnxruntime", "gym"}}))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
