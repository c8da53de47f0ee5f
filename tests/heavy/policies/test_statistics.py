"""Real training runs, with and without VecNormalize: the right statistics, or a refusal."""

import functools
import shutil

import gymnasium
import numpy as np
import pytest
import stable_baselines3
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import CheckpointCallback, EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

import rlrec
from rlrec.base.errors import RlrecError, RlrecWarning
from tests.core.policies.helpers import decide, policy_for, task_of
from tests.heavy.policies.models import OFF_POLICY, batched
from tests.heavy.policies.test_exported import Function, export

pytestmark = pytest.mark.filterwarnings(
    "error::rlrec.RlrecWarning", "ignore::DeprecationWarning", "ignore::FutureWarning"
)
STEPS = 320


class Drift(gymnasium.Env):
    """A random walk around 50, with no bounds and no angles that could betray a VecNormalize."""

    def __init__(self, dtype=np.float32, nested=False):
        self.dtype, self.nested, self.action_space = dtype, nested, spaces.Discrete(2)
        box = spaces.Box(-np.inf, np.inf, (3,), dtype)
        self.observation_space = spaces.Dict(at=box, side=spaces.Discrete(2)) if nested else box

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.at = self.np_random.normal(50, 5, 3)
        return self.step(0)[0], {}

    def step(self, action):
        self.at = self.at + self.np_random.normal(size=3)
        at = self.at.astype(self.dtype)
        ends = self.np_random.random() < 0.1
        return {"at": at, "side": action} if self.nested else at, 7.0, ends, False, {}


ENVS = {
    "float32": Drift,
    "float64": functools.partial(Drift, np.float64),
    "dict32": functools.partial(Drift, nested=True),
    "dict64": functools.partial(Drift, np.float64, True),
    **{name: functools.partial(gymnasium.make, name) for name in ("Pendulum-v1", "CartPole-v1")},
    **{name: functools.partial(gymnasium.make, name) for name in ("Hopper-v5", "MountainCar-v0")},
}


def train(algorithm, env, normalise=True, lanes=1, seed=0, stack=1, callback=None, **settings):
    envs = make_vec_env(ENVS[env], lanes, seed)
    envs = VecFrameStack(envs, stack) if stack > 1 else envs
    if normalise:
        envs = VecNormalize(envs, norm_obs_keys=["at"] if "dict" in env else None, **settings)
    options = {"n_steps": 32, "batch_size": 32, "n_epochs": 1}
    if algorithm in OFF_POLICY:
        options = {"buffer_size": 999, "batch_size": 8, "train_freq": 16}
    model = getattr(stable_baselines3, algorithm)(
        "MultiInputPolicy" if "dict" in env else "MlpPolicy",
        envs,
        policy_kwargs={"net_arch": [8]},
        seed=seed,
        **options,
    )
    return model.learn(STEPS, callback)


def save(model, path, statistics=None):
    model.save(path)
    if statistics:
        model.get_vec_normalize_env().save(path.parent / statistics)
    return path


def load(path, env, **options):
    return policy_for(path, task_of(ENVS[env]()), **options)


@torch.no_grad()
def assert_acts_as(model, policy, env):
    """Against `predict`, and the model's own values in the environment's units."""
    observations = [ENVS[env]().reset(seed=seed)[0] for seed in range(8)]
    got, seen = decide(policy, observations), batched(observations)
    if normalised := model.get_vec_normalize_env():
        seen = normalised.normalize_obs(seen)
    expected, _ = model.predict(seen, deterministic=True)
    np.testing.assert_allclose(got["actions"], expected, atol=1e-5)
    tensor, _ = model.policy.obs_to_tensor(seen)
    if hasattr(model, "q_net"):
        values = model.q_net(tensor).amax(dim=1).numpy()
    elif hasattr(model.policy, "predict_values"):
        values = model.policy.predict_values(tensor)[:, 0].numpy()
    else:
        return
    values = normalised.unnormalize_reward(values) if normalised else values
    np.testing.assert_allclose(got["values"], values, rtol=1e-4, atol=1e-4)


SHOWN_BY_THE_ZIP = [
    ("SAC", "Hopper-v5", 1),
    ("TD3", "Pendulum-v1", 1),
    ("SAC", "Pendulum-v1", 2),
    ("DQN", "MountainCar-v0", 1),
    ("DQN", "CartPole-v1", 1),
    ("DQN", "float64", 1),
    ("DQN", "dict64", 1),
    ("DQN", "float32", 4),
    ("DQN", "dict32", 4),
    ("PPO", "float32", 2),
    ("PPO", "dict64", 1),
]


@pytest.mark.parametrize(("algorithm", "env", "lanes"), SHOWN_BY_THE_ZIP)
def test_a_model_is_refused_without_its_statistics_and_finds_them_by_their_content(
    tmp_path, algorithm, env, lanes
):
    model = train(algorithm, env, lanes=lanes)
    path = save(model, tmp_path / "model.zip")
    with pytest.raises(RlrecError, match="trained inside VecNormalize.*--vecnormalize FILE"):
        load(path, env)
    other = train(algorithm, env, lanes=lanes, seed=9)
    save(other, tmp_path / "other.zip", "vecnormalize.pkl")
    with pytest.raises(RlrecError, match="another run of the same length"):
        load(path, env)
    model.get_vec_normalize_env().save(tmp_path / "other_stats.pkl")
    assert_acts_as(model, load(path, env), env)
    assert_acts_as(other, load(tmp_path / "other.zip", env), env)


@pytest.mark.parametrize(("algorithm", "env", "lanes"), SHOWN_BY_THE_ZIP)
def test_a_plain_model_is_never_given_the_statistics_beside_it(tmp_path, algorithm, env, lanes):
    model = train(algorithm, env, normalise=False, lanes=lanes)
    path = save(model, tmp_path / "model.zip")
    assert_acts_as(model, load(path, env), env)
    train(algorithm, env, lanes=lanes).get_vec_normalize_env().save(tmp_path / "vecnormalize.pkl")
    if algorithm == "DQN" and "64" not in env:  # nothing in such a zip shows that it is plain
        with pytest.raises(RlrecError, match="may have been trained.*--vecnormalize none"):
            load(path, env)
    else:
        assert_acts_as(model, load(path, env), env)
    assert_acts_as(model, load(path, env, vecnormalize="none"), env)
    with pytest.raises(RlrecError, match="are not those of"):
        load(path, env, vecnormalize=tmp_path / "vecnormalize.pkl")


@pytest.mark.parametrize("normalise", [True, False])
def test_stacked_frames_of_an_off_policy_model(tmp_path, normalise):
    model = train("DQN", "CartPole-v1", normalise, stack=3)
    path = save(model, tmp_path / "model.zip", normalise and "vecnormalize.pkl")
    (tmp_path / "config.yml").write_text("frame_stack: 3")
    envs = model.get_env()
    envs.training = False
    for episode in rlrec.collect("CartPole-v1", tmp_path / "a.h5", policy=path, episodes=3):
        envs.seed(episode.seed)
        observation = envs.reset()
        for action, value in zip(episode.actions, episode.values):
            assert model.predict(observation, deterministic=True)[0] == [action]
            best = model.q_net(torch.tensor(observation)).max().item()
            expected = envs.unnormalize_reward(best) if normalise else best
            assert value == pytest.approx(expected, abs=1e-4)
            observation, *_ = envs.step([action])


@pytest.mark.parametrize(("algorithm", "env"), [("SAC", "Hopper-v5"), ("PPO", "CartPole-v1")])
def test_each_checkpoint_of_a_run_gets_the_statistics_of_its_step(tmp_path, algorithm, env):
    logs, evaluated = tmp_path / "logs", VecNormalize(make_vec_env(ENVS[env]), training=False)
    best = EvalCallback(evaluated, n_eval_episodes=1, eval_freq=200, best_model_save_path=logs)
    model = train(algorithm, env, callback=[CheckpointCallback(40, logs, "run", False, True), best])
    save(model, logs / "final.zip", "vecnormalize.pkl")
    found = {each["name"].split("/")[-1]: each["statistics"] for each in load(logs, env).describe()}
    assert found == {
        **{f"run_{n}_steps.zip": f"run_vecnormalize_{n}_steps.pkl" for n in range(40, 321, 40)},
        "best_model.zip": "run_vecnormalize_200_steps.pkl",
        "final.zip": "vecnormalize.pkl",
    }
    for file in logs.glob("run_*.pkl"):
        file.unlink()
    for name, step in {"best_model.zip": 200, "run_40_steps.zip": 40}.items():
        message = f"from step 321, and it is from step {step}.*anyway with --vecnormalize"
        with pytest.raises(RlrecError, match=message):
            load(logs / name, env)
        load(logs / name, env, vecnormalize=logs / "vecnormalize.pkl")


@pytest.mark.parametrize("algorithm", ["DQN", "PPO"])
@pytest.mark.parametrize("model_first", [True, False])
def test_statistics_that_were_saved_a_little_apart(tmp_path, algorithm, model_first):
    model = train(algorithm, "float32", lanes=2).learn(4 * STEPS, reset_num_timesteps=False)
    saves = [
        lambda: model.save(tmp_path / "model.zip"),
        lambda: model.get_vec_normalize_env().save(tmp_path / "vecnormalize.pkl"),
    ]
    saves[not model_first]()
    model.learn(32, reset_num_timesteps=False)
    saves[model_first]()
    (entry,) = load(tmp_path / "model.zip", "float32").describe()
    assert entry["statistics"] == "vecnormalize.pkl"


@pytest.mark.parametrize("algorithm", ["DQN", "PPO"])
def test_a_run_that_goes_on_from_another_and_counts_its_steps_anew(tmp_path, algorithm):
    model = train(algorithm, "float64")
    model.learn(STEPS, CheckpointCallback(100, tmp_path, "run", save_vecnormalize=True))
    assert_acts_as(model, load(save(model, tmp_path / "a.zip", "stats.pkl"), "float64"), "float64")
    (entry,) = load(tmp_path / "run_100_steps.zip", "float64").describe()
    assert entry["statistics"] == "run_vecnormalize_100_steps.pkl"


@pytest.mark.parametrize(("algorithm", "env"), [("DQN", "float32"), ("PPO", "float64")])
def test_only_the_rewards_were_normalised(tmp_path, algorithm, env):
    model = train(algorithm, env, norm_obs=False)
    path = save(model, tmp_path / "model.zip")
    with pytest.warns(RlrecWarning, match="go to extras/unscaled_values"):
        dataset = rlrec.collect(ENVS[env], tmp_path / "a.h5", policy=path, episodes=2)
    assert "values" not in dataset.columns and "extras/unscaled_values" in dataset.columns
    assert dataset.manifest["sources"][0]["policy"]["reward_scale"] is None
    with pytest.raises(RlrecError, match="not in the units.*--vecnormalize FILE"):
        rlrec.pad(dataset, tmp_path / "b.npz", value_from=path)
    assert_acts_as(model, load(save(model, path, "vecnormalize.pkl"), env), env)


@pytest.mark.parametrize("norm_reward", [True, False])
def test_statistics_that_were_saved_for_evaluation(tmp_path, norm_reward):
    """The Zoo's repositories on the Hub hold such a file."""
    model = train("PPO", "CartPole-v1", norm_reward=norm_reward)
    path, envs = save(model, tmp_path / "model.zip", "vec_normalize.pkl"), model.get_env()
    assert (load(path, "CartPole-v1").describe()[0]["reward_scale"] == 1) != norm_reward
    envs.training = envs.norm_reward = False
    evaluate_policy(model, envs, 1)
    envs.save(tmp_path / "vec_normalize.pkl")
    with pytest.warns(RlrecWarning, match="saved for evaluation"):
        load(path, "CartPole-v1")
    (tmp_path / "config.yml").write_text(f"normalize: {{norm_reward: {norm_reward}}}")
    envs.norm_reward = norm_reward
    assert_acts_as(model, load(path, "CartPole-v1"), "CartPole-v1")


def test_an_export_beside_statistics_must_say_whether_it_needs_them(tmp_path):
    model = train("PPO", "CartPole-v1")
    heads = Function(lambda x: dict(zip(["action", "value"], model.policy(x, deterministic=True))))
    heads.policy = model.policy
    path = export(heads, "onnx", tmp_path)
    save(model, tmp_path / "ppo.zip", "ppo_vecnormalize.pkl")
    with pytest.raises(RlrecError, match=r"--vecnormalize \S+ppo_vec.*--vecnormalize none"):
        load(path, "CartPole-v1")
    policy = load(path, "CartPole-v1", vecnormalize=tmp_path / "ppo_vecnormalize.pkl")
    assert_acts_as(model, policy, "CartPole-v1")
    assert policy.describe()[0]["reward_scale"] > 1
    shutil.copy(tmp_path / "ppo.zip", path.with_suffix(".zip"))  # now they are another's by name
    assert "statistics" not in load(path, "CartPole-v1").describe()[0]


def test_advantages_are_those_of_the_trainers_own_rollout_buffer(tmp_path):
    model = train("PPO", "CartPole-v1")
    path, envs = save(model, tmp_path / "model.zip", "vecnormalize.pkl"), model.get_env()
    dataset = rlrec.collect("CartPole-v1", tmp_path / "a.h5", policy=path, epsilon=1, episodes=1)
    (episode,) = dataset
    buffer = RolloutBuffer(len(episode), envs.observation_space, envs.action_space, "cpu", 0.95)
    buffer.rewards[:, 0] = envs.normalize_reward(episode.rewards)
    seen = torch.tensor(envs.normalize_obs(episode.observations))
    buffer.values[:] = model.policy.predict_values(seen).detach()
    buffer.compute_returns_and_advantage(torch.zeros(1), np.ones(1))
    expected = envs.unnormalize_reward(buffer.advantages.T)
    for options in ({}, {"value_from": path}):
        rlrec.pad(dataset, tmp_path / "b.npz", discount=0.99, gae=0.95, overwrite=True, **options)
        np.testing.assert_allclose(np.load(tmp_path / "b.npz")["advantages"], expected, atol=1e-3)
