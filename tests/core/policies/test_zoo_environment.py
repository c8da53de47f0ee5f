"""The environment that the Zoo's settings describe is the one recorded, or the run is refused."""

import functools
import re
import shlex
import shutil

import gymnasium
import numpy as np
import pytest
from click.testing import CliRunner

import rlrec
from rlrec.cli.main import cli
from tests.core.policies.helpers import EXAMPLE

pytestmark = pytest.mark.filterwarnings("error::rlrec.RlrecWarning")
HERE = "tests.core.policies.test_zoo_environment"
ENV = "Tilted-v0"
ARGS = """!!python/object/apply:collections.OrderedDict
- - [algo, ppo]
  - [env_kwargs, {}]
"""


class Tilted(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-99, 99, (4,))
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, gravity=10.0, start=(0, 0), label="", shape=None):
        self.gravity, self.start, self.label = gravity, start, label

    def reset(self, *, seed=None, options=None):
        self.state = np.float32([*self.start, len(self.label), 0])
        return self.state, {}

    def step(self, action):
        self.state = self.state + np.float32([0, 0, 0, self.gravity / 10])
        return self.state, 1.0, False, False, {}


class Shift(gymnasium.ObservationWrapper):
    def __init__(self, env, by=1):
        super().__init__(env)
        self._by = by

    def observation(self, observation):
        return observation + self._by


class Double(gymnasium.ObservationWrapper):
    def observation(self, observation):
        return observation * 2


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    spec = gymnasium.envs.registration.EnvSpec(ENV, Tilted, max_episode_steps=6)
    monkeypatch.setitem(gymnasium.registry, ENV, spec)


def zoo(folder, config="", args=None):
    (folder / "config.yml").write_text(f"n_timesteps: 1\n{config}")
    if args:
        (folder / "args.yml").write_text(ARGS.format(args))
    return shutil.copy(EXAMPLE, folder)


def collect(policy, folder, env=ENV, **options):
    return rlrec.collect(env, folder / "a.h5", policy=policy, episodes=1, **options)


CASES = {
    "config": ("env_kwargs: {gravity: 2.0}", None, lambda: gymnasium.make(ENV, gravity=2.0)),
    "args": ("", "{gravity: 1.0e-05}", lambda: gymnasium.make(ENV, gravity=1e-5)),
    "args replace config": (
        "env_kwargs: {gravity: 2.0}",
        "{start: !!python/tuple [1, 2], render_mode: human}",
        lambda: gymnasium.make(ENV, start=(1, 2)),
    ),
    "text": ('env_kwargs: {label: "it\'s a, b"}', None, lambda: gymnasium.make(ENV, label="x" * 9)),
    "digits": ("env_kwargs: {label: '007'}", None, lambda: gymnasium.make(ENV, label="007")),
    "limit": (
        "env_kwargs: {max_episode_steps: 9}",
        None,
        lambda: gymnasium.make(ENV, max_episode_steps=9),
    ),
    "limit as a wrapper": (
        "env_wrapper: [gymnasium.wrappers.time_limit.TimeLimit: {max_episode_steps: 3}]",
        None,
        lambda: gymnasium.make(ENV, max_episode_steps=3),
    ),
    "all at once": (
        f"env_wrapper: [{HERE}.Shift: {{by: 3}}, {HERE}.Double]",
        "{gravity: 5}",
        lambda: Double(Shift(gymnasium.make(ENV, gravity=5), by=3)),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_the_flags_in_the_refusal_record_the_environment_of_the_training(tmp_path, case):
    config, args, make = CASES[case]
    path = zoo(tmp_path, config, args)
    with pytest.raises(rlrec.RlrecError, match="lacks what .* was trained with") as refusal:
        collect(path, tmp_path)
    flags = shlex.split(re.search("Record with `(.*)`", str(refusal.value))[1])
    command = ["collect", ENV, "--policy", path, "--episodes", "1", "-o", str(tmp_path / "a.h5")]
    result = CliRunner().invoke(cli, [*command, *flags])
    assert result.exit_code == 0 and "Warning" not in result.output, result.output

    env, ended = make(), False
    observations = [env.reset()[0]]
    while not ended:
        observation, _, _, ended, _ = env.step(0)
        observations.append(observation)
    np.testing.assert_array_equal(rlrec.open(tmp_path / "a.h5")[0].observations, observations[:-1])
    with pytest.raises(rlrec.RlrecError, match="Give load_policy an environment"):
        rlrec.load_policy(path, ENV)
    if case != "text":
        rlrec.load_policy(path, env)


@pytest.mark.parametrize(
    "config",
    [
        "env_kwargs: {gravity: 10, start: [0, 0], render_mode: rgb_array, max_episode_steps: 6}",
        "env_wrapper: [gym.wrappers.TimeLimit: {max_episode_steps: 500}]",
        "env_kwargs: ~",
    ],
)
def test_settings_that_the_environment_has_anyway_need_no_flag(tmp_path, config):
    assert len(collect(zoo(tmp_path, config, "null"), tmp_path)[0]) == 6


@pytest.mark.parametrize("wrapper", [f"{HERE}:Shift", Shift, lambda env: Shift(env)])
def test_a_wrapper_without_its_arguments_is_refused(tmp_path, wrapper):
    path = zoo(tmp_path, f"env_wrapper: [{HERE}.Shift: {{by: 3}}]")
    with pytest.raises(rlrec.RlrecError, match=rf"Shift's by.*--wrapper '{HERE}:Shift\(by=3\)'"):
        collect(path, tmp_path, wrappers=[wrapper])
    collect(path, tmp_path, wrappers=[functools.partial(Shift, by=3)])


def test_wrappers_in_another_order_are_refused(tmp_path):
    path = zoo(tmp_path, f"env_wrapper: [{HERE}.Shift, {HERE}.Double]")
    with pytest.raises(rlrec.RlrecError, match="Double in its place.*Shift --wrapper .*Double"):
        collect(path, tmp_path, wrappers=[Double, Shift])


def test_another_value_is_the_users_choice(tmp_path):
    path = zoo(tmp_path, f"env_kwargs: {{gravity: 2}}\nenv_wrapper: [{HERE}.Shift: {{by: 3}}]")
    with pytest.warns(rlrec.RlrecWarning, match="trained with gravity=2, by=3"):
        collect(path, tmp_path, env_args={"gravity": 10.0}, wrappers=[f"{HERE}:Shift(by=1)"])


def test_a_value_that_is_code_is_not_offered_as_a_flag(tmp_path):
    path = zoo(tmp_path, "env_kwargs: {shape: !!python/name:no.such.function ''}")
    with pytest.raises(rlrec.RlrecError, match="No flag can give the value of shape"):
        collect(path, tmp_path)
    collect(path, tmp_path, lambda: gymnasium.make(ENV, shape=print))


def test_a_value_that_aliases_make_enormous_is_not_written_out(tmp_path):
    lists = "".join(f"k{n + 1}: &k{n + 1} [*k{n}, *k{n}]\n" for n in range(60))
    path = zoo(tmp_path, f"k0: &k0 [1]\n{lists}env_kwargs: {{start: *k60}}")
    with pytest.raises(rlrec.RlrecError, match="No flag can give the value of start"):
        collect(path, tmp_path)


@pytest.mark.parametrize(
    ("config", "options", "advice"),
    [
        ("vec_env_wrapper: my.VecThing", {}, "wraps a VecEnv"),
        ("env_kwargs: {sutton_barto_reward: true}", {"vector": True}, "sutton_barto_reward=True`."),
        ("env_wrapper: utils.wrappers.FrameSkip", {"vector": True}, "rl_zoo3.*without --vector"),
        ("env_wrapper: [a.TimeFeatureWrapper, b.FrameSkip]", {}, "a:TimeFeatureWrapper --wrapper"),
    ],
)
def test_the_advice_fits_the_case(tmp_path, config, options, advice):
    with pytest.raises(rlrec.RlrecError, match=advice):
        collect(zoo(tmp_path, config), tmp_path, "CartPole-v1", **options)


def test_values_of_rewards_with_an_offset_are_kept_apart(tmp_path):
    path = zoo(tmp_path, "env_wrapper: [a.TruncatedOnSuccessWrapper: {reward_offset: 1}]")
    with pytest.warns(rlrec.RlrecWarning, match="rewards with an offset"):
        assert "values" not in collect(path, tmp_path).columns
