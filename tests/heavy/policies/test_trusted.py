"""What runs through Stable-Baselines3 itself."""

import shutil
import warnings

import ale_py
import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import A2C
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecFrameStack

import rlrec
from rlrec.base.errors import RlrecError
from rlrec.policies.make import value_function
from rlrec.policies.policy import Task
from tests.core.policies.helpers import (
    CHOICE,
    TORQUES,
    VECTOR,
    check_old_case,
    columns,
    decide,
    policy_for,
    started,
    task_of,
)
from tests.heavy.policies.models import Spaces, batched, make_model, samples, saved
from tests.heavy.policies.test_algorithms import CASES

gymnasium.register_envs(ale_py)
TRUST = {"trust_checkpoint": True}
SMALL_CNN = {"features_extractor_kwargs": {"features_dim": 8}, "spread": 0.02}
ATARI_SETTINGS = """!!python/object/apply:collections.OrderedDict
- - - env_wrapper
    - - stable_baselines3.common.atari_wrappers.AtariWrapper
  - - frame_stack
    - 4
"""


class Doubling(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, spaces.flatdim(space))

    def forward(self, observations):
        return 2 * observations.flatten(1)


@pytest.mark.parametrize(
    "name",
    [
        *("ppo-box", "ppo-parts", "ppo-switches", "ppo-sde", "ppo-sde-squashed", "a2c"),
        *("dqn", "qrdqn", "sac", "sac-sde", "tqc", "ddpg", "ars", "ars-discrete", "ppo-dict"),
    ],
)
def test_agrees_with_the_numpy_path(tmp_path, name):
    algorithm, seen, done, settings = CASES[name]
    env, observations = Spaces(seen, done), samples(seen)
    model = make_model(algorithm, env, activation_fn=torch.nn.ReLU, **settings)
    if "DQN" in algorithm:
        model.exploration_rate = 0.3
    model.save(tmp_path / "plain.zip")
    # The same function under a name that NumPy does not know.
    model.policy_kwargs["activation_fn"] = lambda: torch.nn.ReLU()
    path = saved(model, tmp_path)
    with pytest.raises(RlrecError, match="--trust-checkpoint"):
        policy_for(path, task_of(env))
    for stochastic in {False, algorithm not in ("DDPG", "ARS")}:
        options = {"stochastic": stochastic, "epsilon": 0.3, **TRUST}
        policies = [policy_for(p, task_of(env), **options) for p in (path, tmp_path / "plain.zip")]
        assert ["packages" in policy.describe()[0] for policy in policies] == [True, False]
        got, expected = (decide(policy, observations) for policy in policies)
        assert got.keys() == expected.keys()
        for column in got:
            np.testing.assert_allclose(got[column], expected[column], atol=1e-4, rtol=1e-3)


IMAGE = spaces.Box(0, 255, (36, 40, 3), np.uint8)


@pytest.mark.parametrize(
    ("algorithm", "seen", "done", "settings", "reason"),
    [
        ("PPO", VECTOR, TORQUES, {"features_extractor_class": Doubling}, "Doubling|cloudpickle"),
        ("SAC", IMAGE, TORQUES, {"policy": "CnnPolicy", **SMALL_CNN}, "CnnPolicy"),
        ("A2C", spaces.Dict({"i": IMAGE, "v": VECTOR}), TORQUES, {"spread": 0.01}, "CNN"),
        ("CrossQ", VECTOR, TORQUES, {"net_arch": [8], "spread": 0.1}, "CrossQPolicy"),
    ],
)
def test_acts_as_predict(tmp_path, algorithm, seen, done, settings, reason):
    env, observations = Spaces(seen, done), samples(seen, 6)
    model = make_model(algorithm, env, **settings)
    path = saved(model, tmp_path)
    with pytest.raises(RlrecError, match=f"({reason}).*--trust-checkpoint"):
        policy_for(path, task_of(env))
    expected = [model.predict(observation, deterministic=True)[0] for observation in observations]
    got = decide(policy_for(path, task_of(env), **TRUST), observations)
    np.testing.assert_allclose(got["actions"], expected, atol=1e-5)


@pytest.mark.parametrize("settings", [{}, {"enable_critic_lstm": False}])
def test_recurrent_state_is_per_episode(tmp_path, settings):
    env = Spaces(VECTOR, TORQUES)
    model = make_model("RecurrentPPO", env, "MlpLstmPolicy", 0.1, lstm_hidden_size=8, **settings)
    path = saved(model, tmp_path)
    policy = policy_for(path, task_of(env), **TRUST)
    episodes = batched(samples(VECTOR, 15)).reshape(3, 5, 4)
    turns, steps = [started(policy, None, number) for number in range(2)], []
    for step in range(5):
        for turn, episode in zip(turns, episodes):
            turn.observation = episode[step]
        steps.append(policy.act(turns))
    played = [columns(episode) for episode in zip(*steps)]
    policy.start(turns[0])
    played.append(columns([policy.act(turns[:1])[0] for turns[0].observation in episodes[2]]))
    for episode, got in zip(episodes, played):
        state = None
        for observation, action in zip(episode, got["actions"]):
            expected, state = model.predict(observation, state, deterministic=True)
            np.testing.assert_allclose(action, expected, atol=1e-6)
    with pytest.raises(RlrecError, match="earlier observations"):
        value_function(path, task_of(env), True)


@pytest.mark.parametrize(("name", "done"), [("ppo", CHOICE), ("dqn", CHOICE), ("sac", TORQUES)])
def test_cnns_from_the_days_of_gym(name, done):
    check_old_case(f"1.0-cnn-{name}", spaces.Box(0, 255, (4, 36, 36), np.uint8), done, **TRUST)


@pytest.fixture(scope="module")
def pong(tmp_path_factory):
    """A Zoo-like checkpoint, its first stacked observations, and their values."""
    folder = tmp_path_factory.mktemp("pong")
    env = VecFrameStack(make_atari_env("ALE/Pong-v5", seed=0, env_kwargs={"frameskip": 1}), 4)
    model = make_model("A2C", env, "CnnPolicy", **SMALL_CNN)
    stacks = [env.reset()[0].copy()] + [env.step([2])[0][0].copy() for _ in range(7)]
    env.close()
    values = model.policy.predict_values(model.policy.obs_to_tensor(np.array(stacks))[0])
    (folder / "config.yml").write_text(ATARI_SETTINGS)
    return saved(model, folder), np.array(stacks), values.detach().numpy()[:, 0]


@pytest.mark.parametrize(
    "layout",
    [
        lambda stack: stack,
        lambda stack: stack.transpose(2, 0, 1),
        lambda stack: stack.transpose(2, 0, 1)[..., None],
        lambda stack: stack[None, :, :, -1],
        lambda stack: stack[:, :, -1],
        lambda stack: stack[:, :, -1:],
    ],
)
def test_atari_frames_arrive_as_in_training(pong, layout):
    path, stacks, expected = pong
    seen = spaces.Box(0, 255, layout(stacks[0]).shape, np.uint8)
    task = Task(
        "ALE/Pong-v5", seen, spaces.Discrete(6), wrappers=("RewardSign", "AtariPreprocessing")
    )
    policy = policy_for(path, task, **TRUST)
    turn = started(policy, None)
    got = columns([policy.act([turn])[0] for turn.observation in map(layout, stacks)])
    assert np.ptp(expected) > 1e-4
    np.testing.assert_allclose(got["values"], expected, atol=1e-5)


def test_an_atari_checkpoint_asks_for_the_preset(pong):
    with pytest.raises(RlrecError, match="--preset atari"):
        policy_for(pong[0], task_of("ALE/Pong-v5"), **TRUST)


def test_values_of_clipped_rewards_are_not_stored_beside_the_games_own(tmp_path, pong):
    options = {"policy": pong[0], "preset": "atari", "steps": 2, **TRUST}
    with pytest.warns(rlrec.RlrecWarning, match="--preset-arg clip_rewards=true"):
        dataset = rlrec.collect("ALE/Pong-v5", tmp_path / "a.h5", **options)
    assert "values" not in dataset.columns and "extras/unscaled_values" in dataset.columns


def test_the_arguments_of_the_atari_wrapper_become_those_of_the_preset(tmp_path, pong):
    path = shutil.copy(pong[0], tmp_path)
    (tmp_path / "config.yml").write_text(
        "frame_stack: 4\nenv_wrapper:\n- stable_baselines3.common.atari_wrappers.AtariWrapper:\n"
        "    {frame_skip: 2, action_repeat_probability: 0.1, terminal_on_life_loss: false}"
    )
    options = {"policy": path, "preset": "atari", "steps": 2, **TRUST}
    flags = "--preset-arg frame_skip=2 --preset-arg sticky=0.1`"
    with pytest.raises(RlrecError, match=f"frame_skip, .*action_repeat_probability.*{flags}"):
        rlrec.collect("ALE/Pong-v5", tmp_path / "a.h5", **options)
    settings = {"frame_skip": 2, "sticky": 0.1, "clip_rewards": True}
    with warnings.catch_warnings(action="error", category=rlrec.RlrecWarning):
        rlrec.collect("ALE/Pong-v5", tmp_path / "a.h5", preset_args=settings, **options)


@pytest.mark.parametrize("stack", [1, 4])
def test_an_atari_checkpoint_records_with_the_preset(tmp_path, pong, stack):
    options = {
        "preset": "atari",
        "preset_args": {"stack": stack, "clip_rewards": True},
        "steps": 8,
        **TRUST,
    }
    with rlrec.collect("ALE/Pong-v5", tmp_path / "a.h5", policy=pong[0], **options) as dataset:
        episode = dataset[0]
        frames, values = episode.observations, episode.values
    assert frames.shape == (8, stack, 84, 84)
    last = frames[-4:, -1].transpose(1, 2, 0)
    policy = A2C.load(pong[0], device="cpu").policy
    expected = policy.predict_values(policy.obs_to_tensor(last)[0]).item()
    assert values[-1] == pytest.approx(expected, abs=1e-5)


def test_num_envs_changes_no_bit_of_a_recurrent_recording(tmp_path):
    model = make_model("RecurrentPPO", "Pendulum-v1", "MlpLstmPolicy", lstm_hidden_size=8)
    options = {"episodes": 5, "max_episode_steps": 9, "stochastic": True, **TRUST}
    path, recorded = saved(model, tmp_path), []
    for count in (1, 3):
        out = tmp_path / f"{count}.h5"
        with rlrec.collect("Pendulum-v1", out, policy=path, num_envs=count, **options) as dataset:
            recorded.append([(e.actions, e.log_probs, e.values) for e in dataset])
    np.testing.assert_equal(*recorded)


@pytest.mark.parametrize("algorithm", ["PPO", "DQN"])
def test_a_batch_through_the_cnn_gives_the_bits_of_single_rows(algorithm, tmp_path, monkeypatch):
    import stable_baselines3

    from rlrec.policies.checkpoints.sb3 import trusted

    game = {"env": "ALE/Breakout-v5", "preset": "atari", "max_episode_steps": 12, "episodes": 7}
    env = rlrec.collect(**game | {"episodes": 1}, output=tmp_path / "random.h5").make_env()
    small = {"buffer_size": 1} if algorithm == "DQN" else {"n_steps": 64}
    getattr(stable_baselines3, algorithm)("CnnPolicy", env, seed=0, **small).save(
        tmp_path / "a.zip"
    )
    game |= {"policy": tmp_path / "a.zip", "trust_checkpoint": True, "stochastic": True}
    sizes, take = set(), trusted._by_rows

    def watched(*arguments, **options):
        layer = take(*arguments, **options)
        return lambda batch: (sizes.add(len(batch)), layer(batch))[1]

    monkeypatch.setattr(trusted, "_by_rows", watched)
    batched = rlrec.collect(**game, output=tmp_path / "batched.h5", num_envs=4)
    assert sizes >= {3, 4}
    monkeypatch.setattr(trusted, "_is_stock_cnn", lambda policy: False)
    rows = rlrec.collect(**game, output=tmp_path / "rows.h5")
    assert batched.manifest["columns"] == rows.manifest["columns"]
