"""Every algorithm, against what Stable-Baselines3 itself computes."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from rlrec.base.errors import RlrecError, UsageError
from rlrec.policies.checkpoints.layers import ACTIVATIONS
from tests.core.policies.helpers import (
    CHOICE,
    TORQUES,
    VECTOR,
    decide,
    policy_for,
    repeat,
    task_of,
)
from tests.heavy.policies.models import Spaces, batched, make_model, samples, saved

PARTS = spaces.MultiDiscrete([2, 4, 3])
SWITCHES = spaces.MultiBinary(3)
GRID = spaces.Box(-1, 3, (2, 2))
PICTURE = spaces.Box(0, 255, (4, 5, 3), np.uint8)
MIXED = spaces.Dict([("z", VECTOR), ("a", CHOICE), ("m", PARTS), ("b", SWITCHES), ("g", GRID)])
SMALL = {"net_arch": [8, 6]}
SDE = {"options": {"use_sde": True}, **SMALL}
CASES = {
    "ppo": ("PPO", VECTOR, CHOICE, {"spread": 0.1}),
    "ppo-box": ("PPO", VECTOR, TORQUES, SMALL),
    "ppo-grid": ("PPO", GRID, GRID, SMALL),
    "ppo-picture": ("PPO", PICTURE, CHOICE, SMALL),
    "ppo-parts": ("PPO", PARTS, PARTS, SMALL),
    "ppo-switches": ("PPO", SWITCHES, SWITCHES, SMALL),
    "ppo-dict": ("PPO", MIXED, TORQUES, {"net_arch": {"pi": [5], "vf": []}}),
    "ppo-unshared": ("PPO", VECTOR, CHOICE, {"share_features_extractor": False, **SMALL}),
    "ppo-deep": ("PPO", VECTOR, CHOICE, {"net_arch": [5] * 7}),
    "ppo-sde": ("PPO", VECTOR, TORQUES, {**SDE, "use_expln": True}),
    "ppo-sde-squashed": (
        "PPO",
        VECTOR,
        TORQUES,
        {**SDE, "squash_output": True, "log_std_init": -2},
    ),
    "a2c": ("A2C", spaces.Discrete(7), CHOICE, SMALL),
    "a2c-sde": ("A2C", VECTOR, TORQUES, {**SDE, "full_std": False}),
    "trpo": ("TRPO", VECTOR, TORQUES, SMALL),
    "dqn": ("DQN", VECTOR, CHOICE, SMALL),
    "dqn-dict": ("DQN", MIXED, CHOICE, {"net_arch": []}),
    "qrdqn": ("QRDQN", VECTOR, CHOICE, {**SMALL, "n_quantiles": 7}),
    "qrdqn-dict": ("QRDQN", MIXED, CHOICE, SMALL),
    "sac": ("SAC", VECTOR, TORQUES, {**SMALL, "spread": 0.1}),
    "sac-dict": ("SAC", MIXED, GRID, {**SMALL, "spread": 0.1}),
    "sac-sde": ("SAC", VECTOR, TORQUES, {**SDE, "clip_mean": 0.3}),
    "sac-sde-unclipped": ("SAC", VECTOR, TORQUES, {**SDE, "clip_mean": 0}),
    "tqc": ("TQC", VECTOR, TORQUES, {**SMALL, "spread": 0.1}),
    "tqc-dict": ("TQC", MIXED, TORQUES, SDE),
    "td3": ("TD3", VECTOR, TORQUES, {"spread": 0.02}),
    "td3-dict": ("TD3", MIXED, TORQUES, SMALL),
    "ddpg": ("DDPG", VECTOR, TORQUES, SMALL),
    "ars": ("ARS", VECTOR, TORQUES, SMALL),
    "ars-unsquashed": ("ARS", VECTOR, TORQUES, {**SMALL, "squash_output": False}),
    "ars-discrete": ("ARS", VECTOR, CHOICE, SMALL),
    "ars-linear": ("ARS", VECTOR, TORQUES, {"policy": "LinearPolicy"}),
    "ars-linear-squashed": (
        "ARS",
        VECTOR,
        TORQUES,
        {"policy": "LinearPolicy", "squash_output": True, "with_bias": True},
    ),
}
SAMPLERS = [name for name, case in CASES.items() if case[0] in ("PPO", "A2C", "TRPO", "SAC", "TQC")]


def build(name, folder):
    algorithm, seen, done, settings = CASES[name]
    env = Spaces(seen, done)
    model = make_model(algorithm, env, **settings)
    return model, saved(model, folder), task_of(env)


def distribution_of(model, observations):
    tensor, _ = model.policy.obs_to_tensor(batched(observations))
    if hasattr(model.policy, "get_distribution"):
        return model.policy.get_distribution(tensor)
    model.actor(tensor, deterministic=True)
    return model.actor.action_dist


@pytest.mark.parametrize("name", CASES)
def test_actions_and_values(tmp_path, name):
    model, path, task = build(name, tmp_path)
    observations = samples(task.observation_space)
    policy = policy_for(path, task)
    got = decide(policy, observations)
    assert policy.describe()[0]["algorithm"].replace("-", "") == CASES[name][0]
    expected = [model.predict(observation, deterministic=True)[0] for observation in observations]
    np.testing.assert_allclose(got["actions"], expected, atol=2e-5)
    assert all(task.action_space.contains(action) for action in got["actions"])
    tensor, _ = model.policy.obs_to_tensor(batched(observations))
    if hasattr(model.policy, "predict_values"):
        values = model.policy.predict_values(tensor)[:, 0]
    elif hasattr(model, "q_net"):
        values = model.q_net(tensor).amax(dim=1)
    elif hasattr(model, "quantile_net"):
        values = model.quantile_net(tensor).mean(dim=1).amax(dim=1)
    else:
        assert "values" not in got
        return
    np.testing.assert_allclose(got["values"], values.detach(), atol=2e-5)


@pytest.mark.parametrize("name", SAMPLERS)
@torch.no_grad()
def test_log_probabilities_of_samples(tmp_path, name):
    model, path, task = build(name, tmp_path)
    observations, space = samples(task.observation_space, 60), task.action_space
    got = decide(policy_for(path, task, stochastic=True), observations)
    own = distribution_of(model, observations)
    actions = torch.tensor(got["actions"]).float()
    if not isinstance(space, spaces.Box):
        expected = own.log_prob(actions)
    elif model.policy.squash_output:
        unit = torch.tensor(model.policy.scale_action(got["actions"])).flatten(1)
        expected = own.log_prob(unit) - np.log((space.high - space.low) / 2).sum()
        # Near the bounds, Stable-Baselines3 adds 1e-6 to a slope that is hardly larger.
        precise = (unit.abs() < 0.99).all(dim=1).numpy()
        assert precise.sum() > 10
        expected, got["log_probs"] = expected[precise], got["log_probs"][precise]
    else:
        flat, normal = actions.flatten(1).double(), own.distribution
        scores = (flat - normal.mean) / normal.stddev
        parts = normal.log_prob(flat)
        parts = torch.special.log_ndtr(scores).where(flat == torch.tensor(space.low.ravel()), parts)
        top = flat == torch.tensor(space.high.ravel())
        expected = torch.special.log_ndtr(-scores).where(top, parts).sum(dim=1)
    np.testing.assert_allclose(got["log_probs"], expected, atol=1e-3)


@pytest.mark.parametrize("name", SAMPLERS)
@torch.no_grad()
def test_samples_are_distributed_as_its_own(tmp_path, name):
    model, path, task = build(name, tmp_path)
    (observation,), count = samples(task.observation_space, 1), 4000
    ours = repeat(policy_for(path, task, stochastic=True), observation, count)["actions"]
    if model.use_sde:
        model.policy.reset_noise(count)
    theirs, _ = model.predict(batched([observation] * count), deterministic=False)
    for first, second in zip(ours.reshape(count, -1).T, theirs.reshape(count, -1).T):
        points = np.unique(second) + 1e-5
        first, second = (np.searchsorted(np.sort(x), points) / count for x in (first, second))
        assert np.abs(first - second).max() < 0.055  # Kolmogorov-Smirnov, at about 1e-5


@pytest.mark.parametrize("name", ["dqn", "qrdqn"])
def test_a_q_network_samples_at_its_saved_exploration_rate(tmp_path, name):
    model, _, task = build(name, tmp_path)
    model.exploration_rate = np.float64(0.3)
    (observation,) = samples(VECTOR, 1)
    got = repeat(policy_for(saved(model, tmp_path), task, stochastic=True), observation, 4000)
    greedy = got["actions"] == model.predict(observation, deterministic=True)[0]
    assert greedy.mean() == pytest.approx(0.8, abs=0.03)
    np.testing.assert_allclose(np.exp(got["log_probs"]), np.where(greedy, 0.8, 0.1))


@pytest.mark.parametrize("name", ["td3", "ars"])
def test_stochastic_is_refused_without_a_distribution(tmp_path, name):
    _, path, task = build(name, tmp_path)
    with pytest.raises(UsageError, match="no distribution"):
        policy_for(path, task, stochastic=True)


@pytest.mark.filterwarnings("ignore:Implicit dimension")
@pytest.mark.parametrize("name", sorted(ACTIVATIONS.keys() - {"TanhGELU"}))  # that is JAX's
def test_activations(tmp_path, name):
    env = Spaces(VECTOR, CHOICE)
    model = make_model("A2C", env, spread=1, activation_fn=getattr(torch.nn, name), net_arch=[16])
    observations = samples(VECTOR)
    got = decide(policy_for(saved(model, tmp_path), task_of(env)), observations)
    expected = model.policy.predict_values(torch.tensor(batched(observations))).detach()[:, 0]
    np.testing.assert_allclose(got["values"], expected, atol=3e-5)


@pytest.mark.parametrize(("seen", "keys"), [(VECTOR, None), (MIXED, ["z", "g"])])
def test_statistics_that_vecnormalize_saved(tmp_path, seen, keys):
    env = Spaces(seen, TORQUES)
    normalised = VecNormalize(DummyVecEnv([lambda: env]), norm_obs_keys=keys, clip_obs=1.2)
    model = make_model("A2C", normalised, **SMALL).learn(20)
    path = saved(model, tmp_path)
    with pytest.raises(RlrecError, match="trained inside VecNormalize"):
        policy_for(path, task_of(env))
    normalised.save(tmp_path / "vec_normalize.pkl")
    observations = samples(seen)
    expected, _ = model.predict(normalised.normalize_obs(batched(observations)), deterministic=True)
    got = decide(policy_for(path, task_of(env)), observations)
    np.testing.assert_allclose(got["actions"], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("done", "mask"),
    [(CHOICE, [0, 1, 1]), (PARTS, [1, 1, 0, 1, 0, 1, 1, 0, 0]), (SWITCHES, [1, 0, 1, 1, 0, 1])],
)
@pytest.mark.parametrize("activation", [torch.nn.Tanh, torch.nn.PReLU])
def test_maskable_ppo(tmp_path, done, mask, activation):
    env = Spaces(VECTOR, done)
    model = make_model("MaskablePPO", env, activation_fn=activation, **SMALL)
    path, observations, info = saved(model, tmp_path), samples(VECTOR), {"action_mask": mask}
    policy = policy_for(path, task_of(env), trust_checkpoint=True)
    masks = np.array([mask] * len(observations), bool)
    expected, _ = model.predict(batched(observations), deterministic=True, action_masks=masks)
    np.testing.assert_array_equal(decide(policy, observations, info)["actions"], expected)
    sampler = policy_for(path, task_of(env), stochastic=True, trust_checkpoint=True)
    got = decide(sampler, observations, info)
    _, log_probs, _ = model.policy.evaluate_actions(
        torch.tensor(batched(observations)), torch.tensor(got["actions"]).long(), masks
    )
    np.testing.assert_allclose(got["log_probs"], log_probs.detach(), atol=1e-5)
    with pytest.raises(RlrecError, match="trained with action masks"):
        decide(policy, observations)


def test_a_live_model_is_told_to_be_saved():
    env = Spaces(VECTOR, CHOICE)
    model = make_model("A2C", env)
    for live in (model, model.policy, model.predict):
        with pytest.raises(UsageError, match=r"model\.save"):
            policy_for(live, task_of(env))
