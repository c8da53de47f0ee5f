"""A user's functional environment and jitted policy, and what the compiled rollout does."""

import math
from pathlib import Path

import h5py
import jax
import minari
import numpy as np
import pytest

import rlrec
from rlrec.recording.compiled import loop
from rlrec.recording.vector import buffer
from tests.core.recording.test_every_loop import replays
from tests.jax import own
from tests.jax.plain_loops import assert_close, assert_follows, key_at
from tests.support.pages import run_page
from tests.support.shell import run

OWN = own.__file__
DRIFT, HOMING = f"{OWN}:Drift", f"{OWN}:homing"


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def collect(env=DRIFT, output="a.h5", **options):
    return rlrec.collect(
        env, output, **{"episodes": 40, "num_envs": 7, "overwrite": True} | options
    )


def assert_plain(episode, env):
    def step(*arguments):
        state, observation, reward, terminated, _, info = env.step(*arguments)
        return state, observation, reward, terminated, info

    assert_follows(episode, lambda key: env.reset(key)[:2], step)


@pytest.mark.parametrize("policy", ["random", HOMING, f"{OWN}:homing_in_numpy"])
def test_episodes_are_those_of_a_plain_loop(policy):
    dataset = collect(policy=policy, env_args={"push": 0.4})
    for episode in dataset:
        assert_plain(episode, own.Drift(0.4))
        assert episode.reset_info["start"] == episode.observations[0, 0]
        assert episode.truncateds[-1] == (len(episode) == 12 and not episode.terminateds[-1])
    assert {each.terminateds[-1] for each in dataset} == {True, False}
    assert len({each.observations[0, 0] for each in dataset}) == 40
    assert replays(dataset) == 40


def test_a_jitted_policy_gets_the_keys_that_the_manual_gives():
    for episode in collect(policy=f"{HOMING}(gain=2.0)", episodes=9):
        for index, observation in enumerate(episode.observations):
            wanted = own.homing(observation[None], key_at(episode, "policy", index), 2.0)
            assert_close(episode.actions[index], wanted.action[0])
        assert_close(episode.values, episode.observations[:, 0])
        assert_close(episode.extras["twice"], 2 * episode.observations)


def test_a_jitted_policy_also_acts_in_gymnasium():
    @rlrec.jitted
    def leaning(observations, key):
        return (observations[:, 2] > 0.01 * jax.random.normal(key)).astype(int)

    dataset = rlrec.collect("CartPole-v1", "a.h5", episodes=3, policy=leaning)
    angles, actions = dataset.column("observations")[:, 2], dataset.column("actions")
    assert (actions == (angles > 0))[abs(angles) > 0.05].all() and (actions != (angles > 0)).any()


def test_neither_the_form_of_its_name_nor_vector_changes_the_episodes():
    digests = {
        rlrec.collect(env, "a.h5", episodes=3, overwrite=True, vector=vector).digest
        for env, vector in ((DRIFT, False), (f"{OWN}:drift", False), (own.Drift, True))
    }
    assert len(digests) == 1


def test_a_folder_may_have_the_name_of_a_family():
    Path("brax").mkdir()
    Path("brax/env.py").write_text("import gymnasium\nmake = lambda: gymnasium.make('CartPole-v1')")
    assert "vector" not in rlrec.recipe_of(rlrec.collect("brax/env.py:make", "a.h5", episodes=1))


def test_neither_the_length_of_a_call_nor_the_room_for_steps_changes_a_bit(monkeypatch):
    options = {"env": "gymnax/Pendulum-v1", "episodes": 30, "num_envs": 11, "max_episode_steps": 70}
    usual = collect(**options).digest
    monkeypatch.setattr(buffer, "HELD_LANE_BYTES", 700)
    assert collect(**options).digest == usual
    monkeypatch.setattr(loop, "_CALL_SECONDS", 0)
    assert collect(**options).digest == usual


def test_a_mixture_gives_each_policy_its_share_whether_it_is_compiled_or_not():
    options = {"policy": ["random", HOMING, f"{OWN}:homing_in_numpy"], "weights": [1, 2, 1]}
    dataset = collect(**options)
    assert np.bincount(dataset.column("episodes/sources")).tolist() == [10, 20, 10]
    assert [each["policy"]["weight"] for each in dataset.manifest["sources"]] == [0.25, 0.5, 0.25]
    with h5py.File(dataset.path) as file:
        is_homing = np.repeat(file["episodes/sources"][:] == 1, file["episodes/lengths"][:])
        assert (
            (file["extras/twice"][:] == 2 * file["observations"][:]).all(axis=1) == is_homing
        ).all()
    assert replays(dataset) == 40
    assert collect(output="b.h5", workers=2, **options).digest == dataset.digest


def test_an_episode_ends_some_steps_after_its_first_success():
    whole, cut = collect(), collect(output="b.h5", end_on_success=1)
    wanted = [min([len(e), *np.flatnonzero(e.infos["success"]) + 2]) for e in whole]
    assert cut.lengths.tolist() == wanted != whole.lengths.tolist()
    assert replays(cut) == 40
    assert all(each.infos["success"].any() for each in collect(success=True, episodes=9))


def test_a_repeated_action_sums_its_rewards_and_stops_at_the_end():
    env = own.Drift()

    def step(state, action, key):
        total = 0
        for index in range(3):
            result = env.step(state, action, jax.random.fold_in(key, index))
            state, observation, reward, terminated, _, info = result
            total += reward
            if terminated:
                break
        return state, observation, total, terminated, info

    dataset = collect(action_repeat=3)
    for episode in dataset:
        assert_follows(episode, lambda key: env.reset(key)[:2], step)
    assert dataset.lengths.max() == 4


def test_a_repeated_action_sums_its_costs():
    for episode in collect(action_repeat=3, cost_key="deep/time"):
        times = np.append(0, episode.infos["deep"]["time"].cumsum())
        # The times 1, 2, ... add up to triangular numbers, of which the last may be any.
        assert times[:-1].tolist() == [0, 6, 21, 45][: len(episode)]
        assert times[-1] in np.arange(1, 13).cumsum()[3 * len(episode) - 3 :][:3]


def test_random_actions_obey_the_mask_and_have_its_log_probabilities():
    dataset = collect(f"{OWN}:Doors", infos=False)
    is_open, actions = dataset.column("observations/open"), dataset.column("actions")
    assert is_open[np.arange(len(actions)), actions + 1].all() and set(actions) == {-1, 0, 1, 2}
    assert_close(dataset.column("log_probs"), -np.log(is_open.sum(axis=1)))
    assert not dataset[0].infos and replays(dataset) == 40


@pytest.mark.parametrize("log_prob", [0.0, -0.5])
def test_epsilon_stores_the_probability_of_the_mixture_where_that_is_known(log_prob):
    @rlrec.jitted
    def first_door(observations, key):
        return rlrec.Decision(np.zeros(1, int), log_prob=np.full(1, log_prob))

    dataset = collect(f"{OWN}:Doors", policy=first_door, epsilon=0.4)
    is_own, by_chance = (
        dataset.column("actions") == 0,
        0.4 / dataset.column("observations/open").sum(1),
    )
    assert abs(is_own.mean() - (0.6 + by_chance).mean()) < 0.05
    stored = dataset.column("log_probs")
    assert_close(np.asarray(stored[is_own]), np.log(0.6 * math.exp(log_prob) + by_chance[is_own]))
    if log_prob:  # the policy does not say how the rest of its probability is spread
        assert np.ma.getmaskarray(stored).tolist() == (~is_own).tolist()
    else:
        assert_close(stored[~is_own], np.log(by_chance[~is_own]))


def test_filters_and_exports_apply():
    dataset = collect(filters=["scale-rewards:2"], episodes=5)
    assert_close(dataset[0].rewards[-1], 2 * dataset[0].final_observation.sum())
    rlrec.export(dataset, "drift-v0", format="minari")
    exported = minari.MinariDataset("drift-v0/data")[4]
    np.testing.assert_array_equal(exported.observations[-1], dataset[4].final_observation)


def test_a_replay_draws_the_episodes_and_make_env_plays_them():
    dataset = collect(episodes=30, max_episode_steps=4)
    assert any(len(each) == 4 and each.terminateds[-1] for each in dataset)
    drawn = rlrec.replay(dataset, "drawn.h5", pixels=True, trust_code=True)
    env = dataset.make_env(trust_code=True)
    for episode, with_frames in zip(dataset, drawn, strict=True):
        np.testing.assert_array_equal(with_frames.observations["state"], episode.observations)
        assert with_frames.observations["pixels"][:, 0, 0, 0].tolist() == [
            *range(0, 10 * len(episode), 10)
        ]
        env.reset(seed=episode.seed)
        observation, _, *ends, _ = [env.step(action) for action in episode.actions][-1]
        np.testing.assert_array_equal(observation, episode.final_observation)
        assert ends == [episode.terminateds[-1], episode.truncateds[-1]]
    assert replays(drawn) == 30


@pytest.mark.parametrize("policy", ["random", f"{OWN}:homing_in_numpy"])
def test_a_batch_that_differs_from_unbatched_calls_is_refused(policy):
    with pytest.raises(rlrec.RlrecError, match="gives number 1\\d another first step"):
        collect(f"{OWN}:WrongInLateLanes", num_envs=20, policy=policy)
    assert not Path("a.h5").exists()
    assert len(collect(f"{OWN}:WrongInLateLanes", num_envs=8, policy=policy)) == 40


def test_the_user_is_told_of_compiling_and_the_next_run_finds_the_result(monkeypatch):
    monkeypatch.setenv("RLREC_CACHE", "cache")
    monkeypatch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    Path("slow.py").write_text(
        "import time, rlrec\n@rlrec.jitted\ndef act(seen, key):\n time.sleep(2.2)\n return -seen"
    )
    job = "collect", DRIFT, "--policy", "slow.py:act", "--episodes", 3, "-o", "a.h5", "--overwrite"
    assert f"Compiling {DRIFT}." in run(*job).stderr
    monkeypatch.setenv("JAX_LOG_COMPILES", "1")
    assert "cache hit for 'jit__advance'" in run(*job).stderr
    assert list(Path("cache/jax").glob("jit__advance*"))


def changed(**members):
    return type("Changed", (own.Drift,), members)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"policy": rlrec.jitted(lambda seen, key: seen[0])}, r"shape \(2,\), where .*\(1, 2\)"),
        ({"policy": rlrec.jitted(lambda seen, key: (seen, {}))}, "Return its first item"),
        ({"policy": rlrec.jitted(lambda seen, key: np.sin(seen))}, "Cannot compile .* its policy"),
        ({"policy": HOMING, "squashed": True}, "--squashed does not apply"),
        ({"policy": rlrec.jitted(lambda seen, key: np.random.rand(1, 2))}, "Draw with jax.random"),
        ({"env": changed(reset=lambda self, key: (0, np.random.rand(2), {}))}, "jax.random"),
        ({"env": changed(reset=lambda self, key: (0, 0))}, r"return \(state, observation, info\)"),
        (
            {"env": changed(step=lambda self, s, a, k: (s, a[0], 0, 0, 0, {}))},
            "same parts and shapes",
        ),
        ({"env": changed(observation_space=own.Doors.action_space)}, "Mend its observation_space"),
        ({"pixels": True}, "afterwards with `rlrec replay`"),
        ({"reset_options": {"a": 1}}, "takes no reset options"),
        ({"reset_options_from": lambda number: {}}, "takes no reset options"),
        ({"wrappers": ["builtins:str"]}, "must give an rlrec.FunctionalEnv"),
        ({"env_args": {"push": "far"}}, "Cannot compile .*Drift: TypeError"),
        ({"env": "gymnax/Cartpole-v1"}, "no task .* Did you mean gymnax/CartPole-v1"),
        ({"env": "gymnax/CartPole-v1", "env_args": {"gravty": 1}}, "gravty"),
        ({"env": "maniskill/PickCube-v1"}, "needs ManiSkill. .* pip install mani_skill"),
        ({"device": "cuda"}, "--device cuda needs"),
    ],
)
def test_a_mistake_gets_one_clear_message(options, message):
    with pytest.raises(rlrec.RlrecError, match=message):
        collect(**options)
    assert not list(Path().glob("a.h5*"))


def test_the_examples_of_the_manual(tmp_path):
    assert "the same episode" in run_page("gpu-simulators", tmp_path)
