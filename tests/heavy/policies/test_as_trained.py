"""A recording takes the actions that the trainer's own evaluation takes."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from sb3_contrib.common.maskable.utils import get_action_masks
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize

import rlrec
from rlrec.base.errors import RlrecError, RlrecWarning, UsageError
from rlrec.policies.policy import Task
from tests.core.formats.support import quietly
from tests.core.policies.helpers import VECTOR, decide, policy_for, repeat, task_of
from tests.heavy.policies.models import Spaces, batched, make_model, samples, saved
from tests.heavy.policies.test_exported import Function, export

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
CUSTOM = {"activation_fn": torch.nn.PReLU}
"""NumPy does not cover it, so Stable-Baselines3 itself runs the policy."""


@pytest.mark.parametrize("layers", [{}, CUSTOM], ids=["NumPy", "trusted"])
@pytest.mark.parametrize(
    "done", [spaces.Discrete(3, start=-1), spaces.MultiDiscrete([3, 2], start=[1, -1])]
)
def test_discrete_spaces_that_do_not_start_at_0(tmp_path, done, layers):
    env = Spaces(spaces.Discrete(9, start=1), done)
    model, observations = make_model("PPO", env, spread=2, **layers), list(range(1, 9))
    with pytest.warns(RlrecWarning, match="counts actions from 0.*can leave"):
        policy = policy_for(saved(model, tmp_path), task_of(env), trust_checkpoint=True)
    expected, _ = model.predict(np.array(observations), deterministic=True)
    np.testing.assert_array_equal(decide(policy, observations)["actions"], expected)


def test_log_probs_where_epsilon_draws_what_the_network_cannot(tmp_path):
    env = Spaces(VECTOR, spaces.Discrete(3, start=-1))
    path, state = saved(make_model("PPO", env, spread=0), tmp_path), np.zeros(4, np.float32)
    policy = quietly(policy_for, path, task_of(env), stochastic=True, epsilon=0.5)
    got = repeat(policy, state, 500)
    chances = dict(zip(got["actions"].tolist(), np.exp(got["log_probs"])))
    assert chances == pytest.approx({-1: 1 / 6, 0: 1 / 3, 1: 1 / 3, 2: 1 / 6}, abs=0.01)


@pytest.mark.parametrize("settings", [None, "frame_stack: 3"])
@pytest.mark.parametrize("stack_first", [True, False])
def test_stacked_and_normalised_in_either_order(tmp_path, stack_first, settings):
    envs = DummyVecEnv([lambda: gymnasium.make("CartPole-v1")])
    normalised = VecNormalize(VecFrameStack(envs, 3) if stack_first else envs)
    envs = normalised if stack_first else VecFrameStack(normalised, 3)
    model = make_model("PPO", envs, options={"n_steps": 64, "n_epochs": 1}).learn(64)
    normalised.save(tmp_path / "vecnormalize.pkl")
    if settings:
        (tmp_path / "config.yml").write_text(f"{settings}\nnormalize: true")
    path, normalised.training = saved(model, tmp_path), False
    dataset = quietly(rlrec.collect, "CartPole-v1", tmp_path / "a.h5", policy=path, episodes=3)
    for episode in dataset:
        envs.seed(episode.seed)
        observation = envs.reset()
        for action, value in zip(episode.actions, episode.values):
            assert model.predict(observation, deterministic=True)[0] == [action]
            expected = model.policy.predict_values(torch.tensor(observation)).item()
            assert value == pytest.approx(normalised.unnormalize_reward(expected), abs=1e-3)
            observation, *_ = envs.step([action])


def test_stacking_that_the_bounds_cannot_show_is_asked_for(tmp_path):
    env = Spaces(VECTOR, spaces.Discrete(2))
    path = saved(make_model("PPO", VecFrameStack(DummyVecEnv([lambda: env]), 3)), tmp_path)
    with pytest.raises(RlrecError, match="config.yml beside it that says frame_stack: 3"):
        policy_for(path, task_of(env))
    (tmp_path / "config.yml").write_text("frame_stack: 3")
    assert len(decide(policy_for(path, task_of(env)), samples(VECTOR))["actions"]) == 24


class Forbids(gymnasium.Wrapper):
    """Allows two of four actions, and says which only through `action_masks`."""

    def __init__(self, env):
        super().__init__(env)
        self.action_space = spaces.Discrete(4)

    def action_masks(self):
        return [(action // 2 == 0) == (self.unwrapped.state[0] > 0) for action in range(4)]

    def step(self, action):
        assert self.action_masks()[action]
        return self.env.step(action % 2)


def test_maskable_ppo_reads_the_environments_masks(tmp_path):
    env = Forbids(gymnasium.make("CartPole-v1"))
    model = make_model("MaskablePPO", env, spread=1)
    options = {"policy": saved(model, tmp_path), "wrappers": [Forbids], "episodes": 6}
    for episode in rlrec.collect("CartPole-v1", tmp_path / "a.h5", num_envs=3, **options):
        observation, _ = env.reset(seed=episode.seed)
        for action in episode.actions:
            masks = get_action_masks(env)
            assert model.predict(observation, deterministic=True, action_masks=masks)[0] == action
            observation, *_ = env.step(action)
    explored = rlrec.collect("CartPole-v1", tmp_path / "b.h5", epsilon=0.5, **options)
    assert set(explored.column("actions")) == {0, 1, 2, 3} and "infos" not in explored.columns


@pytest.mark.parametrize("kind", ["onnx", "script"])
def test_a_squashed_actor(tmp_path, kind):
    env = gymnasium.make("Pendulum-v1")
    model, task = make_model("SAC", env, spread=0.05), task_of(env)
    observations, trust = samples(env.observation_space), {"trust_checkpoint": True}
    actor = Function(lambda observation: model.actor(observation, deterministic=True))
    actor.actor = model.actor
    path = export(actor, kind, tmp_path, torch.zeros(1, 3))
    with pytest.raises(RlrecError, match="seem squashed.*--squashed.*--no-squashed"):
        policy_for(path, task, **trust)
    got = decide(policy_for(path, task, squashed=True, **trust), observations)
    expected, _ = model.predict(batched(observations), deterministic=True)
    np.testing.assert_allclose(got["actions"], expected, atol=1e-5)
    got = decide(policy_for(path, task, squashed=False, **trust), observations)
    np.testing.assert_allclose(got["actions"], expected / 2, atol=1e-5)
    with pytest.raises(UsageError, match="scaled already"):
        policy_for(saved(model, tmp_path), task, squashed=True)


@pytest.mark.parametrize("high", [1, 2])
def test_the_mean_of_a_squashed_actor_is_not_taken_for_its_action(tmp_path, high):
    env = Spaces(VECTOR, spaces.Box(-high, high, (2,)))
    model, observations = make_model("SAC", env, spread=0.05), samples(VECTOR)
    names = ("mean", "log_std")
    actor = Function(lambda seen: dict(zip(names, model.actor.get_action_dist_params(seen))))
    actor.actor = model.actor
    path = export(actor, "onnx", tmp_path)
    with pytest.raises(RlrecError, match="before tanh.*--squashed.*--no-squashed"):
        policy_for(path, task_of(env))
    got = decide(policy_for(path, task_of(env), squashed=True), observations)
    expected, _ = model.predict(batched(observations), deterministic=True)
    np.testing.assert_allclose(got["actions"], expected, atol=1e-5)


def test_a_deviation_that_is_constant_as_ppos_needs_no_flag(tmp_path):
    actor = Function(lambda seen: {"mean": seen / 2, "log_std": seen * 0 - 1})
    policy = policy_for(export(actor, "onnx", tmp_path), Task("E", VECTOR, VECTOR))
    got = decide(policy, samples(VECTOR))
    np.testing.assert_array_equal(got["actions"], batched(samples(VECTOR)) / 2)


@pytest.mark.filterwarnings("error::rlrec.RlrecWarning")
@pytest.mark.parametrize(
    "function, low, high",
    [
        (lambda x: 2 * x.tanh(), -2, 2),
        (lambda x: x / 9, -2, 2),
        (torch.tanh, -1, 1),
        (torch.sigmoid, 0, 1),
    ],
)
def test_an_actor_that_is_not_squashed_or_need_not_be_scaled(tmp_path, function, low, high):
    path = export(Function(function), "onnx", tmp_path)
    policy = policy_for(path, Task("E", VECTOR, spaces.Box(low, high, (4,))))
    expected = function(torch.tensor(batched(samples(VECTOR))))
    np.testing.assert_allclose(decide(policy, samples(VECTOR))["actions"], expected, atol=1e-6)


@pytest.mark.parametrize("in_graph", [True, False])
def test_a_tensor_that_requires_grad(tmp_path, in_graph):
    def act(observation):
        action = torch.full((1,), 0.5, requires_grad=True)
        return action * 1 if in_graph else action

    dataset = rlrec.collect("Pendulum-v1", tmp_path / "a.h5", policy=act, episodes=1)
    assert set(dataset[0].actions.ravel()) == {0.5}
    with pytest.raises(RlrecError, match=r"requires grad.*tensor\.detach\(\)"):
        rlrec.collect("Pendulum-v1", tmp_path / "b.h5", policy=lambda o: [*act(o)], episodes=1)
