"""Brax's checkpoints, against Brax's own inference."""

import functools
import json
import os
import shutil
import subprocess
import sys

import flax.linen
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from brax.training import networks
from brax.training.acme import running_statistics
from brax.training.agents.ppo import checkpoint as ppo_checkpoint
from brax.training.agents.ppo import networks as ppo
from brax.training.agents.sac import checkpoint as sac_checkpoint
from brax.training.agents.sac import networks as sac
from gymnasium import spaces
from scipy import stats

import rlrec
from rlrec.policies.checkpoints.brax import _ACTIVATIONS
from tests.jax import own
from tests.jax.plain_loops import QUICK_COMPILING, assert_close, key_at

TRAINING = """
import sys
import jax
from brax import envs
from brax.training.agents.ppo import train as ppo
from brax.training.agents.sac import train as sac

# Brax still calls this, which JAX 0.10 has removed.
jax.device_put_replicated = lambda tree, devices: jax.tree.map(lambda x: jax.numpy.array([x]), tree)
usual = dict(episode_length=16, num_envs=8, num_eval_envs=1, normalize_observations=True)
ppo.train(
    envs.get_environment("fast"), num_timesteps=1500, num_evals=4, batch_size=8, num_minibatches=2,
    run_evals=False, save_checkpoint_path=sys.argv[1] + "/ppo", **usual,
)
sac.train(
    envs.get_environment("fast"), num_timesteps=400, num_evals=2, batch_size=16, min_replay_size=32,
    checkpoint_logdir=sys.argv[1] + "/sac", **usual,
)
"""
LIBRARIES = {
    "ppo": (ppo_checkpoint, ppo.make_ppo_networks, ppo.make_inference_fn),
    "sac": (sac_checkpoint, sac.make_sac_networks, sac.make_inference_fn),
}


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("logs")
    flags = " ".join(f"--{name}={value}".lower() for name, value in QUICK_COMPILING.items())
    variables = os.environ | {"XLA_FLAGS": flags}
    subprocess.run([sys.executable, "-c", TRAINING, folder], env=variables, check=True)
    return folder


def brax_networks(algorithm, sizes, **settings):
    return LIBRARIES[algorithm][1](*sizes, running_statistics.normalize, **settings)


def assert_acts_as_brax(dataset, algorithm, own_networks, folders, stochastic):
    """Runs Brax's own inference on the stored observations, with the keys that the manual gives."""
    checkpoint, _, make_inference = LIBRARIES[algorithm]
    distribution = own_networks.parametric_action_distribution
    for source, folder in enumerate(folders):
        weights = checkpoint.load(folder)
        episode = next(each for each in dataset if each.source == source)
        keys = jnp.stack([key_at(episode, "policy", step) for step in range(len(episode))])
        policy = make_inference(own_networks)(weights, deterministic=not stochastic)
        assert_close(episode.actions, jax.vmap(policy)(episode.observations, keys)[0])
        if stochastic:
            logits = own_networks.policy_network.apply(*weights[:2], episode.observations)
            drawn = jax.vmap(distribution.sample_no_postprocessing)(logits, keys)
            assert_close(episode.log_probs, distribution.log_prob(logits, drawn))


@pytest.mark.parametrize("stochastic", [False, True])
@pytest.mark.parametrize("algorithm", LIBRARIES)
def test_a_trained_run_acts_as_its_trainer_does(logs, tmp_path, algorithm, stochastic):
    options = {"episodes": 6, "num_envs": 3, "max_episode_steps": 16, "stochastic": stochastic}
    dataset = rlrec.collect("brax/fast", tmp_path / "a.h5", policy=logs / algorithm, **options)
    folders = sorted((logs / algorithm).iterdir())
    assert len(folders) == (3 if algorithm == "ppo" else 1)
    assert_acts_as_brax(dataset, algorithm, brax_networks(algorithm, (2, 1)), folders, stochastic)


class Seen(own.Drift):
    """Observes a dict, of which a policy takes one part."""

    def reset(self, key):
        state, position, info = super().reset(key)
        return state, {"state": position, "other": jnp.tile(position, 2) + 3}, info

    def step(self, state, action, key):
        state, position, *rest = super().step(state, action, key)
        return state, {"state": position, "other": jnp.tile(position, 2) + 3}, *rest


def saved(folder, algorithm, sizes=(2, 2), **settings):
    """Has Brax save a network with random weights, and returns the network and the folder."""
    checkpoint, make, _ = LIBRARIES[algorithm]
    own_networks = brax_networks(algorithm, sizes, **settings)
    shapes = sizes[0] if isinstance(sizes[0], dict) else (sizes[0],)
    zeros = jax.tree.map(jnp.zeros, shapes, is_leaf=lambda each: isinstance(each, tuple))
    rng = np.random.default_rng(0)
    batch = jax.tree.map(lambda each: rng.normal(1, 2, (9, *each.shape)), zeros)
    normaliser = running_statistics.update(running_statistics.init_state(zeros), batch)
    weights = own_networks.policy_network.init(jax.random.PRNGKey(0))
    weights = jax.tree.map(
        lambda each: each + np.float32(rng.uniform(0, 0.02, each.shape)), weights
    )
    config = checkpoint.network_config(*sizes, True, functools.partial(make, **settings))
    checkpoint.save(folder, 1, (normaliser, weights), config)
    return own_networks, next(folder.iterdir())


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        ("ppo", {"distribution_type": "normal", "mean_clip_scale": 2.0}),
        (
            "ppo",
            {"distribution_type": "normal", "noise_std_type": "log", "activation": flax.linen.gelu},
        ),
        (
            "ppo",
            {"distribution_type": "normal", "noise_std_type": "log", "state_dependent_std": True},
        ),
        ("ppo", {"policy_obs_key": "other", "policy_hidden_layer_sizes": ()}),
        ("sac", {"policy_network_layer_norm": True, "hidden_layer_sizes": (16, 8)}),
    ],
)
@pytest.mark.filterwarnings("ignore:.*outside its space")
def test_the_settings_of_a_network(tmp_path, algorithm, settings):
    has_dict = algorithm == "ppo"
    sizes = ({"state": (2,), "other": (4,)} if has_dict else 2), 2
    own_networks, folder = saved(tmp_path / "run", algorithm, sizes, **settings)
    options = {"policy": folder, "episodes": 1, "num_envs": 2, "stochastic": True}
    dataset = rlrec.collect(Seen if has_dict else own.Drift, tmp_path / "a.h5", **options)
    assert_acts_as_brax(dataset, algorithm, own_networks, [folder], stochastic=True)


class Space(gymnasium.Env):
    observation_space = spaces.Box(-9, 9, (2,), np.float32)
    action_space = own.Drift.action_space


@pytest.mark.parametrize("name", _ACTIVATIONS)
def test_each_activation_in_numpy_and_in_jax(tmp_path, name):
    from rlrec.policies import traced
    from rlrec.policies.checkpoints.layers import ACTIVATIONS

    inputs = np.linspace(-8, 8, 101, dtype=np.float32)
    for table in (ACTIVATIONS, traced._ACTIVATIONS):
        assert_close(table[_ACTIVATIONS[name]](inputs), networks.ACTIVATION[name](inputs))


def test_a_checkpoint_acts_outside_a_jax_simulator_too(tmp_path):
    own_networks, folder = saved(tmp_path / "run", "sac", policy_network_layer_norm=True)
    wanted = sac.make_inference_fn(own_networks)(sac_checkpoint.load(folder), deterministic=True)
    policy = rlrec.load_policy(folder, Space())
    for observation in np.random.default_rng(0).normal(size=(5, 2)).astype(np.float32):
        assert_close(policy(observation), wanted(observation, None)[0])


def test_noise_and_epsilon_are_drawn_and_scored_inside_the_rollout(tmp_path):
    own_networks, folder = saved(tmp_path / "run", "ppo")
    inference = ppo.make_inference_fn(own_networks)(ppo_checkpoint.load(folder), deterministic=True)
    options = {"policy": folder, "episodes": 400, "action_noise": 0.6}

    def scored(dataset):
        """Returns each action's distance from the mean in stds, and its noise's log-probability."""
        actions, means = (
            dataset.column("actions"),
            inference(dataset.column("observations"), None)[0],
        )
        normal = stats.norm(np.asarray(means), 0.6)
        tails = np.where(actions > 0, normal.logsf(1), normal.logcdf(-1))
        return (actions - means) / 0.6, np.where(
            abs(actions) == 1, tails, normal.logpdf(actions)
        ).sum(1)

    noisy = rlrec.collect(own.Drift, tmp_path / "a.h5", **options)
    scores, log_probs = scored(noisy)
    assert abs(np.mean(abs(scores) < 0.5) - 0.383) < 0.03
    assert_close(noisy.column("log_probs"), log_probs, 1e-4)

    mixed = rlrec.collect(own.Drift, tmp_path / "b.h5", epsilon=0.3, **options)
    is_clipped = (abs(mixed.column("actions")) == 1).any(axis=1)
    wanted = np.log(0.7 * np.exp(scored(mixed)[1]) + 0.3 / 4 * ~is_clipped)
    assert_close(mixed.column("log_probs"), wanted, 1e-4)
    assert (
        abs(is_clipped.mean() / (abs(noisy.column("actions")) == 1).any(axis=1).mean() - 0.7) < 0.12
    )


def test_the_folder_of_a_playground_run_and_a_changed_checkpoint(logs, tmp_path):
    shutil.copytree(logs / "ppo", tmp_path / "run" / "checkpoints")
    options = {
        "policy": tmp_path / "run",
        "num_envs": 3,
        "max_episode_steps": 9,
        "stochastic": True,
    }
    dataset = rlrec.collect("brax/fast", tmp_path / "a.h5", episodes=3, **options)
    first, _, last = folders = sorted((tmp_path / "run" / "checkpoints").iterdir())
    names = [each["policy"]["name"] for each in dataset.manifest["sources"]]
    assert [os.path.basename(each) for each in names] == [each.name for each in folders]
    shutil.rmtree(first)
    shutil.copytree(last, first)
    with pytest.raises(rlrec.RlrecError, match="policy"):
        rlrec.collect("brax/fast", tmp_path / "a.h5", episodes=6, resume=True, **options)


def test_a_checkpoint_that_does_not_fit_or_is_damaged(logs, tmp_path):
    folder = shutil.copytree(min((logs / "ppo").iterdir()), tmp_path / "one")
    with pytest.raises(rlrec.RlrecError, match="takes 2 numbers, but the observations of Pend"):
        rlrec.load_policy(folder, "gymnax/Pendulum-v1")
    with pytest.raises(rlrec.RlrecError, match="gives 1 numbers, but the actions"):
        rlrec.load_policy(folder, Space())
    with pytest.raises(rlrec.RlrecError, match="Drop --vecnormalize"):
        rlrec.load_policy(folder, Space(), vecnormalize="none")
    config = json.loads((file := folder / "ppo_network_config.json").read_text())
    config["network_factory_kwargs"]["activation"] = "softmax"
    file.write_text(json.dumps(config))
    with pytest.raises(rlrec.RlrecError, match="not one of Brax's plain MLPs"):
        rlrec.load_policy(folder, Space())
    shutil.rmtree(folder / "ocdbt.process_0")
    shutil.rmtree(folder / "d")
    with pytest.raises(rlrec.RlrecError, match="cut off or damaged"):
        rlrec.load_policy(folder, Space())
