"""Settings and statistics beside a checkpoint."""

import contextlib
import pickle
import shutil

import numpy as np
import pytest
from gymnasium import spaces

from rlrec.base.errors import RlrecError, RlrecWarning
from rlrec.options.recipe import Behaviour
from rlrec.policies.make import files_of, value_function
from rlrec.policies.policy import Task
from tests.core.policies.helpers import (
    EXAMPLE,
    OLD,
    TORQUES,
    VECTOR,
    decide,
    edited,
    pickled,
    policy_for,
    started,
    task_of,
)
from tests.support.systems import posix_only

CARTPOLE = task_of("CartPole-v1")
OBSERVATIONS = np.random.default_rng(0).normal(size=(8, 4)).astype(np.float32)
HEADER = "!!python/object/apply:collections.OrderedDict\n- - - gamma\n    - 0.99\n"
NORMALISED = "  - - normalize\n    - true\n"
RETURN_DEVIATION = 3


def instance(name, **state):
    """The instructions that pickle an object, from those that pickle its attributes."""
    items = b"".join(body(key) + value for key, value in state.items())
    return b"c" + name.replace(" ", "\n").encode() + b"\n)\x81}(" + items + b"ub"


def body(value):
    return pickle.dumps(value, 2)[2:-1]


def write_statistics(path, mean=(1.0, 0.0, -1.0, 0.5), norm_reward=False):
    def running(mean, variance):
        name = "stable_baselines3.common.running_mean_std RunningMeanStd"
        return instance(name, mean=body(np.array(mean)), var=body(np.array(variance)))

    path.parent.mkdir(parents=True, exist_ok=True)
    state = {"epsilon": 0.0, "clip_obs": 0.8, "norm_obs": bool(mean), "norm_reward": norm_reward}
    saved = instance(
        "stable_baselines3.common.vec_env.vec_normalize VecNormalize",
        obs_rms=running(mean or [], [4.0] * len(mean or [])),
        ret_rms=running(0.0, RETURN_DEVIATION**2.0),
        **{key: body(value) for key, value in state.items()},
    )
    path.write_bytes(saved + b".")
    return path


def values(spec, observations=OBSERVATIONS, task=CARTPOLE, **options):
    return decide(policy_for(spec, task, **options), observations)["values"]


@pytest.fixture
def normalised_values():
    return values(EXAMPLE, np.clip((OBSERVATIONS - [1, 0, -1, 0.5]) / 2, -0.8, 0.8))


def zoo_run(tmp_path, settings, name="CartPole-v1.zip"):
    folder = tmp_path / "CartPole-v1_1" / "CartPole-v1"
    folder.mkdir(parents=True)
    (folder / "config.yml").write_text(settings)
    edited(EXAMPLE, folder.parent / name, _last_obs=None)  # so that only the settings tell
    return folder.parent / name, folder


@pytest.mark.parametrize("name", ["CartPole-v1.zip", "best_model.zip"])
@posix_only
def test_statistics_in_the_zoo(tmp_path, name, normalised_values):
    path, folder = zoo_run(tmp_path, HEADER + NORMALISED, name)
    with pytest.raises(RlrecError, match=r"CartPole-v1/vecnormalize\.pkl is missing"):
        policy_for(path, CARTPOLE)
    statistics = write_statistics(folder / "vecnormalize.pkl")
    (tmp_path / "link.zip").symlink_to(path)
    for spec in (path, path.parent, str(path.with_suffix("")), tmp_path / "link.zip"):
        np.testing.assert_array_equal(values(spec), RETURN_DEVIATION * normalised_values)
    with pytest.warns(RlrecWarning, match="go to extras/unscaled_values"):
        without = decide(policy_for(path, CARTPOLE, vecnormalize=("none",)), OBSERVATIONS)
    assert [each["unscaled_values"] for each in without["extras"]] == values(EXAMPLE).tolist()
    assert files_of(Behaviour((path, "random"))) == [path, folder / "config.yml", statistics]


def test_statistics_of_the_moment_come_before_the_final_ones(tmp_path, normalised_values):
    path, folder = zoo_run(tmp_path, HEADER + NORMALISED, "rl_model_500_steps.zip")
    write_statistics(folder / "vecnormalize.pkl", mean=[9.0] * 4)
    write_statistics(path.with_name("rl_model_vecnormalize_500_steps.pkl"))
    np.testing.assert_array_equal(values(path), RETURN_DEVIATION * normalised_values)


def test_the_hash_covers_the_statistics(tmp_path):
    hashes = set()
    for mean in (0.0, 1.0):
        statistics = write_statistics(tmp_path / "s.pkl", [mean] * 4)
        hashes.add(policy_for(EXAMPLE, CARTPOLE, vecnormalize=(statistics,)).describe()[0]["hash"])
    assert len(hashes | {policy_for(EXAMPLE, CARTPOLE).describe()[0]["hash"]}) == 3


def test_each_checkpoint_of_a_mixture_has_its_own_statistics(tmp_path, normalised_values):
    options = {"weights": (1, 0, 1), "vecnormalize": (write_statistics(tmp_path / "s"), "none")}
    mixed = values([EXAMPLE, "random", EXAMPLE], **options)
    assert (mixed == normalised_values).sum() == (mixed == values(EXAMPLE)).sum() == 4


def test_statistics_of_another_shape(tmp_path):
    statistics = write_statistics(tmp_path / "s.pkl", [0.0] * 3)
    with pytest.raises(RlrecError, match=r"\(3,\).*\(4,\)"):
        policy_for(EXAMPLE, CARTPOLE, vecnormalize=(statistics,))


def test_without_settings_the_checkpoint_tells_whether_it_needs_statistics(
    tmp_path, normalised_values
):
    needy = edited(EXAMPLE, tmp_path / "needy.zip", _last_original_obs=pickled(b""))
    with pytest.raises(RlrecError, match="trained inside VecNormalize"):
        policy_for(needy, CARTPOLE)
    write_statistics(tmp_path / "vec_normalize.pkl")
    np.testing.assert_array_equal(values(needy), normalised_values)
    np.testing.assert_array_equal(values(edited(EXAMPLE, tmp_path / "b.zip")), values(EXAMPLE))


@pytest.mark.parametrize(
    ("settings", "needed"),
    [
        (HEADER, False),
        (HEADER + "  - - normalize\n    - false\n", False),
        (HEADER + "  - - normalize_advantage\n    - true\n", False),
        (HEADER + "  - - normalize\n    - dict(norm_obs=True, norm_reward=False)\n", True),
        (HEADER + "  - - normalize\n    - '{''norm_obs'': False, ''norm_reward'': True}'\n", False),
        (HEADER + "  - - normalize\n    - norm_obs: true\n      norm_reward: false\n", True),
        (HEADER + "  - [normalize, true]\n", True),
        (HEADER + "  - [normalize, false]\n", False),
        ("policy: MlpPolicy\nnormalize: true  # as tuned\n", True),
        ("theme: dark\n", False),
        ("theme: {{ dark\n", False),
        ("n_timesteps: 1\nnormalize: off\n", False),
        ("n_timesteps: 1\nnormalize: ~\n", False),
        ("normalize: {norm_obs: no, norm_reward: yes}\n", False),
        ("a: &flag false\nnormalize: *flag\n", False),
        ("{n_timesteps: 1, normalize: true}", True),
        ('"normalize": true\r\n', True),
        ("normalize: dict(norm_obs=False)\n", False),
    ],
)
def test_the_ways_to_write_normalize(tmp_path, settings, needed):
    path, folder = zoo_run(tmp_path, settings)
    if needed:
        with pytest.raises(RlrecError, match="needs its observation statistics"):
            policy_for(path, CARTPOLE)
    else:
        write_statistics(folder / "vecnormalize.pkl", mean=None)
        scale = RETURN_DEVIATION if "norm_reward" in settings or "norm_obs" in settings else 1
        np.testing.assert_array_equal(values(path), scale * values(EXAMPLE))


@pytest.mark.parametrize(
    "entry",
    ["    - my.wrappers.Shift\n", "    - - my.wrappers.Shift:\n          by: other.thing\n"],
)
def test_a_missing_wrapper_is_named(tmp_path, entry):
    path, _ = zoo_run(tmp_path, HEADER + "  - - env_wrapper\n" + entry)
    with pytest.raises(RlrecError, match=r"--wrapper '?my\.wrappers:Shift"):
        policy_for(path, CARTPOLE)
    wrapped = task_of("CartPole-v1", wrappers=("Shift",))
    np.testing.assert_array_equal(values(path, task=wrapped), values(EXAMPLE))


def test_the_time_feature_is_added_for_the_policy(tmp_path):
    wrapper = "  - - env_wrapper\n    - utils.wrappers.TimeFeatureWrapper\n"
    path, _ = zoo_run(tmp_path, HEADER + wrapper)
    task = Task("Custom", spaces.Box(-9, 9, (3,)), spaces.Discrete(2), max_episode_steps=10)
    raw, steps = OBSERVATIONS[:, :3], np.arange(8)
    expected = values(EXAMPLE, np.column_stack([raw, 1 - steps / 10]))
    np.testing.assert_array_equal(values(path, raw, task), expected)
    np.testing.assert_array_equal(value_function(path, task)(raw, steps), expected)
    wrapped = task_of("CartPole-v1", wrappers=("TimeFeatureWrapper",))
    np.testing.assert_array_equal(values(path, task=wrapped), values(EXAMPLE))


def test_frames_are_stacked_for_the_policy(tmp_path):
    path, _ = zoo_run(tmp_path, HEADER + "  - - frame_stack\n    - 2\n")
    task = Task("Custom", spaces.Box(-9, 9, (2,)), spaces.Discrete(2))
    policy = policy_for(path, task)
    turn, got = started(policy, None), []
    for turn.observation in np.float32([[1, 2], [3, 4], [5, 6]]):
        got.append(policy.act([turn])[0][1]["values"])
    assert got == values(EXAMPLE, [[0, 0, 1, 2], [1, 2, 3, 4], [3, 4, 5, 6]]).tolist()
    with pytest.raises(RlrecError, match="earlier observations"):
        value_function(path, task)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_observations_of_half_precision_get_no_warning_of_an_overflow():
    task = Task("Custom", spaces.Box(-9, 9, (4,), np.float16), spaces.Discrete(2))
    halves = np.float16([[0.5, 0.25, -0.125, 1]])
    np.testing.assert_array_equal(values(EXAMPLE, halves, task), values(EXAMPLE, halves))


def test_a_name_that_tells_of_another_environment(tmp_path):
    shutil.copy(EXAMPLE, tmp_path / "ppo-Walker2d-v3.zip")
    with pytest.warns(RlrecWarning, match="trained on Walker2d"):
        policy_for(tmp_path / "ppo-Walker2d-v3.zip", CARTPOLE)


@pytest.mark.parametrize(
    "name, changes, message",
    [
        ("ppo-Hopper-v3.zip", {"name": "Hopper-v5"}, "trained on Hopper-v3. The dynamics"),
        ("Hopper-v5_1/best_model.zip", {"name": "Hopper-v5"}, None),
        ("CartPole-v0.zip", {}, None),
        ("SAC-v2.zip", {}, None),
        (
            "PongNoFrameskip-v4_1/best_model.zip",
            {"name": "ALE/Pong-v5", "sticky_actions": 0.25, "wrappers": ("AtariPreprocessing",)},
            "--preset-arg sticky=0",
        ),
        ("ppo-PongNoFrameskip-v4.zip", {"name": "ALE/Pong-v5", "sticky_actions": 0.0}, None),
        (
            "dqn-ALE-Pong-v5.zip",
            {"name": "PongNoFrameskip-v4", "sticky_actions": 0.0},
            "--env-arg repeat_action_probability=0.25",
        ),
    ],
)
@pytest.mark.filterwarnings("error")
def test_a_name_that_tells_of_other_dynamics(tmp_path, name, changes, message):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    with pytest.warns(RlrecWarning, match=message) if message else contextlib.nullcontext():
        policy_for(shutil.copy(EXAMPLE, tmp_path / name), task_of("CartPole-v1", **changes))


@pytest.fixture
def off_policy(tmp_path):
    """Its file does not show whether it needs statistics."""
    return edited(EXAMPLE, tmp_path / "sac_v2.zip", _last_obs=None)


@pytest.mark.parametrize(
    "name", ["sac_v2_vecnormalize.pkl", "vec_normalize-SAC-v2.pkl", "sac_v2.pkl", "env_stats.pkl"]
)
def test_statistics_under_another_name(off_policy, name, normalised_values):
    write_statistics(off_policy.with_name(name))
    write_statistics(off_policy.with_name("td3_vecnormalize.pkl"), mean=(0.0,) * 4)
    off_policy.with_name("sac_v2_replay_buffer.pkl").write_bytes(pickle.dumps([]))
    np.testing.assert_allclose(values(off_policy), normalised_values, atol=1e-5)
    assert policy_for(off_policy, CARTPOLE).describe()[0]["statistics"] == name


@pytest.mark.filterwarnings("error")
def test_statistics_that_may_be_its_own_must_be_named_or_declined(off_policy):
    shutil.copy(EXAMPLE, off_policy.with_name("td3.zip"))
    write_statistics(off_policy.with_name("td3_vecnormalize.pkl"))
    raw = values(off_policy)
    for name in ("final_norm.pkl", "stats.pkl"):
        write_statistics(off_policy.with_name(name))
    with pytest.raises(RlrecError, match=r"--vecnormalize \S+final_norm\.pkl.*--vecnormalize none"):
        values(off_policy)
    np.testing.assert_array_equal(values(off_policy, vecnormalize=("none",)), raw)


@pytest.mark.parametrize(
    "own, other, name",
    [("model", "best_model", "model_vecnormalize.pkl"), ("sac_norm", "sac", "sac_norm.vecnorm")],
)
def test_statistics_go_to_the_checkpoint_whose_name_they_start_with(off_policy, own, other, name):
    own, other = (shutil.copy(off_policy, off_policy.with_stem(each)) for each in (own, other))
    statistics = write_statistics(off_policy.with_name(name))
    assert statistics in files_of(Behaviour((own,)))
    if other.stem == "best_model":  # it may share the statistics of any checkpoint of its run
        with pytest.raises(RlrecError, match=f"may have been trained inside VecNormalize.*{name}"):
            files_of(Behaviour((other,)))
    else:
        assert files_of(Behaviour((other,))) == [other]


def test_value_function(tmp_path, normalised_values):
    many = np.tile(OBSERVATIONS, (40, 1))
    got = value_function(EXAMPLE, CARTPOLE)(many, np.zeros(len(many)))
    assert got.dtype == np.float32
    np.testing.assert_array_equal(got, np.tile(values(EXAMPLE), 40))
    statistics = write_statistics(tmp_path / "s.pkl", norm_reward=True)
    got = value_function(EXAMPLE, CARTPOLE, False, statistics)(OBSERVATIONS, np.zeros(8))
    np.testing.assert_allclose(got, RETURN_DEVIATION * normalised_values, 1e-6)
    with pytest.raises(RlrecError, match="no state values"):
        value_function(OLD / "1.7.0-tqc.zip", Task("Custom", VECTOR, TORQUES))
    with pytest.raises(RlrecError, match="Name a checkpoint"):
        value_function("random", CARTPOLE)


def test_nothing_that_the_settings_name_is_run(tmp_path):
    made = tmp_path / "made"
    settings = f"""{HEADER}  - - callback
    - !!python/object/apply:os.mkdir ['{made}']
  - - policy_kwargs
    - activation_fn: !!python/name:no.such.Module ''
      betas: !!python/tuple [0.9, 0.99]
"""
    path, folder = zoo_run(tmp_path, settings)
    np.testing.assert_array_equal(values(path), values(EXAMPLE))
    assert folder / "config.yml" in files_of(Behaviour((path,))) and not made.exists()


def test_merges_of_merges_are_read(tmp_path):
    merges = "".join(f"k{n + 1}: &k{n + 1} {{<<: [*k{n}, *k{n}]}}\n" for n in range(60))
    settings = f"k0: &k0 {{normalize: true}}\n{merges}<<: *k60\n"
    with pytest.raises(RlrecError, match="needs its observation statistics"):
        policy_for(zoo_run(tmp_path, settings)[0], CARTPOLE)


@pytest.mark.parametrize("value", ["[true\n", "[" * 600], ids=["cut off", "deep"])
def test_settings_that_cannot_be_read_are_named(tmp_path, value):
    settings = f"normalize: {value}"
    with pytest.raises(RlrecError, match=r"Cannot read the Zoo's settings in .*config\.yml"):
        policy_for(zoo_run(tmp_path, settings)[0], CARTPOLE)
