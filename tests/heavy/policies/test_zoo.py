"""Real Zoo checkpoints, against what Stable-Baselines3 gave for them."""

import math
import shutil

import numpy as np
import pytest
from gymnasium import spaces

import rlrec
from rlrec.base.errors import RlrecError
from rlrec.policies.checkpoints import Request
from rlrec.policies.checkpoints.load import load_checkpoint, locate
from tests.core.policies.helpers import decide, own_log_probs, policy_for, task_of
from tests.heavy.policies.zoo import REFERENCE, checkpoint


def case(name):
    task = task_of(REFERENCE[name]["env"])
    observations = np.array(REFERENCE[name]["observations"], task.observation_space.dtype)
    return REFERENCE[name], task, observations


@pytest.mark.parametrize("name", REFERENCE)
def test_actions_and_values(name):
    reference, task, observations = case(name)
    policy = policy_for(checkpoint(name), task)
    got = decide(policy, observations)
    assert policy.describe()[0]["algorithm"].replace("-", "").lower() == name.split("/")[0]
    np.testing.assert_allclose(got["actions"], reference["actions"], atol=1e-5)
    if "values" in reference:
        unscaled = got["values"] / policy.describe()[0].get("reward_scale", 1)
        np.testing.assert_allclose(unscaled, np.ravel(reference["values"]), atol=1e-4)


@pytest.mark.parametrize("name", [name for name in REFERENCE if "log_probs" in REFERENCE[name]])
def test_log_probabilities_at_the_mode(name):
    reference, task, observations = case(name)
    if isinstance(task.action_space, spaces.Discrete):
        sampler = policy_for(checkpoint(name), task, stochastic=True)
        got = own_log_probs(sampler, observations, reference["actions"])
    else:
        # The reference is taken before clipping, so the bounds are moved out of the way.
        loaded = load_checkpoint(locate(spec := str(checkpoint(name))), Request(spec), task)
        bounds = loaded.network._bounds
        bounds.low, bounds.high = bounds.low - 1000, bounds.high + 1000
        inputs = loaded.inputs.of_batch(observations, np.arange(len(observations)))
        distribution, _ = loaded.network.evaluate(inputs, [])
        got = [distribution.log_prob(row, mode) for row, mode in enumerate(distribution.mode())]
    np.testing.assert_allclose(got, np.ravel(reference["log_probs"]), atol=1e-4)


@pytest.mark.parametrize("name", REFERENCE)
def test_returns(tmp_path, name):
    reference = REFERENCE[name]
    with rlrec.collect(
        reference["env"], tmp_path / "a.h5", policy=checkpoint(name), episodes=10
    ) as dataset:
        returns = np.array([episode.rewards.sum() for episode in dataset])
    # The episodes have other seeds, so the two means differ by their standard errors.
    error = math.hypot(reference["std_return"], returns.std()) / math.sqrt(10)
    assert returns.mean() == pytest.approx(reference["mean_return"], abs=3 * error + 1e-9)


def test_removed_statistics_are_named(tmp_path):
    source = checkpoint("a2c/Hopper-v3")
    shutil.copytree(source.parent, tmp_path / "run", ignore=shutil.ignore_patterns("*.pkl"))
    with pytest.raises(RlrecError, match=r"Hopper-v3/vecnormalize\.pkl is missing"):
        policy_for(tmp_path / "run" / source.name, task_of("Hopper-v5"))


def test_a_zip_taken_from_its_folder_is_refused(tmp_path):
    with pytest.raises(RlrecError, match="trained inside VecNormalize"):
        policy_for(shutil.copy(checkpoint("ars/Hopper-v3"), tmp_path), task_of("Hopper-v5"))
    with pytest.raises(RlrecError, match=r"\(9,\).*\(8,\).*time feature"):
        policy_for(shutil.copy(checkpoint("ppo/Swimmer-v3"), tmp_path), task_of("Swimmer-v5"))
