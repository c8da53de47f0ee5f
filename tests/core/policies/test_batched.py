"""Scripts that act on batches, `load_policy`, and --device on a machine without a GPU."""

import os
import tomllib

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import rlrec
from tests.core.policies.helpers import EXAMPLE
from tests.support.envs import walk
from tests.support.shell import run


def lean(observation, rng, step, state):
    state["sum"] = state.get("sum", 0.0) + float(observation[2])
    action = int(observation[2] + rng.normal(0, 0.3) > 0)
    extras = {"memory": {"sum": state["sum"]}, "first": step == 0, "seen": observation[:2]}
    return rlrec.Decision(action, log_prob=-0.5 * step, value=observation[0], extras=extras)


@rlrec.batched
def lean_at_once(observations, rngs, steps, states, is_first):
    for state, angle in zip(states, observations[:, 2].tolist()):
        state["sum"] = state.get("sum", 0.0) + angle
    noise = np.array([rng.normal(0, 0.3) for rng in rngs])
    sums = [state["sum"] for state in states]
    extras = {"memory": {"sum": sums}, "first": is_first, "seen": observations[:, :2]}
    return rlrec.Decision(observations[:, 2] + noise > 0, -0.5 * steps, observations[:, :1], extras)


def assert_same_columns(first, second):
    """A batched script is never asked for a final value."""
    paths, others = (set(each.columns) - {"episodes/final_values"} for each in (first, second))
    assert first.digest == second.digest and paths == others
    for path in paths:
        np.testing.assert_equal(first.column(path), second.column(path))


@pytest.mark.parametrize(
    "options",
    [{}, {"num_envs": 1}, {"num_envs": 7, "epsilon": 0.2}, {"vector": True, "num_envs": 9},
     {"vector": True, "num_envs": 9, "epsilon": 0.2}],
    ids=str,
)  # fmt: skip
def test_a_batched_script_records_what_its_twin_for_one_row_does(options, tmp_path):
    first, second = (
        rlrec.collect("CartPole-v1", tmp_path / name, episodes=90, policy=policy, **options)
        for name, policy in (("a.h5", lean), ("b.h5", lean_at_once))
    )
    assert_same_columns(first, second)


@pytest.mark.parametrize("vector", [False, True])
def test_a_class_is_built_once_and_sees_one_shape_and_no_ended_episode(vector, tmp_path):
    built, sizes = [], []

    @rlrec.batched
    class Agent:
        def __init__(self, action_space, device):
            built.append((action_space, device))

        def act(self, observations):
            sizes.append(len(observations))
            assert (abs(observations[:, 2]) <= 0.21).all()  # past that, an episode has ended
            return np.zeros(len(observations), int)

    options = {"policy": Agent, "num_envs": 8, "vector": vector}
    rlrec.collect("CartPole-v1", tmp_path / "a.h5", episodes=43, **options)
    assert built == [(spaces.Discrete(2), "cpu")] and set(sizes) == {8}


@pytest.mark.parametrize("vector", [False, True])
def test_an_episode_keeps_its_row(vector, tmp_path):
    @rlrec.batched
    def act(observations):
        return rlrec.Decision(observations[:, 3] > 1, extras={"row": np.arange(5)})

    options = {"policy": act, "num_envs": 5, "vector": vector}
    dataset = rlrec.collect("CartPole-v1", tmp_path / "a.h5", episodes=40, **options)
    rows = [set(episode.extras["row"].tolist()) for episode in dataset]
    assert rows[:5] == [{0}, {1}, {2}, {3}, {4}] and set(map(len, rows)) == {1}


def test_a_script_that_takes_envs_gets_no_spare_row(tmp_path):
    sizes = set()

    @rlrec.batched
    def act(observations, envs):
        sizes.add(len(observations))
        states = np.float32([env.unwrapped.state for env in envs])
        return rlrec.Decision(observations[:, 3] > 1, extras={"state": states})

    dataset = rlrec.collect("CartPole-v1", tmp_path / "a.h5", episodes=96, policy=act, num_envs=3)
    np.testing.assert_array_equal(dataset.column("extras/state"), dataset.column("observations"))
    assert max(sizes) == 3 > min(sizes)  # the batch shrinks as its block of episodes runs out


def test_each_row_gets_its_own_info(tmp_path):
    @rlrec.batched
    def last_allowed(observations, infos):
        return [np.flatnonzero(info["action_mask"])[-1] for info in infos]

    for episode in rlrec.collect("Taxi", tmp_path / "a.h5", episodes=5, policy=last_allowed):
        masks = [episode.reset_info["action_mask"], *episode.infos["action_mask"][:-1]]
        assert episode.actions.tolist() == [np.flatnonzero(mask)[-1] for mask in masks]


def test_nested_spaces_are_nested_batches(tmp_path):
    space = spaces.Dict(a=spaces.Box(-1, 1, (2,)), b=spaces.Tuple([spaces.Discrete(9)]))

    @rlrec.batched
    def act(observations, steps):
        return {"a": np.tile(np.float32([0.5, -1]), (len(steps), 1)), "b": (steps % 9,)}

    env = walk(action_space=space)
    for episode in rlrec.collect(env, tmp_path / "a.h5", episodes=4, policy=act, num_envs=3):
        assert (episode.actions["a"] == [0.5, -1]).all()
        np.testing.assert_array_equal(episode.actions["b"][0], np.arange(len(episode)) % 9)


NESTED = spaces.Dict(a=spaces.Discrete(2), b=spaces.Tuple([spaces.Discrete(9)]))
MISFITS = [
    (lambda rows: {"a": rows}, "lacks the key 'b'"),
    (lambda rows: {"a": rows, "b": (rows,), "c": rows}, "has a key 'c' that its space lacks"),
    (lambda rows: {"a": rows, "b": (rows, rows)}, "/b is .*not a tuple of 1"),
    (lambda rows: {"a": rows, "b": ()}, "/b is .*not a tuple of 1"),
    (lambda rows: {"a": rows, "b": ([*rows, 0],)}, "actions/b/0 of shape|parts of 2 and of 3 rows"),
    (lambda rows: {"a": 0, "b": (rows,)}, "actions/a of shape|observation/a is 0, not a batch"),
]


@pytest.mark.parametrize(("nest", "problem"), MISFITS)
def test_a_batch_of_actions_must_have_the_parts_of_its_space(nest, problem, tmp_path):
    policy = rlrec.batched(lambda observations: nest([0] * len(observations)))
    with pytest.raises(rlrec.RlrecError, match=problem):
        rlrec.collect(walk(action_space=NESTED), tmp_path / "a.h5", episodes=2, policy=policy)


@pytest.mark.parametrize(("nest", "problem"), MISFITS)
def test_a_batch_for_a_loaded_policy_must_have_the_parts_of_its_space(nest, problem):
    policy = rlrec.load_policy(
        lambda observation: observation["a"] + observation["b"][0], walk(observation_space=NESTED)()
    )
    rngs = np.random.default_rng(0).spawn(2)
    fitting = policy.decide_batch({"b": ([0, 1],), "a": [0, 1]}, rngs, [True, True])
    assert fitting.action.tolist() == [0, 2]
    with pytest.raises(rlrec.UsageError, match=problem):
        policy.decide_batch(nest([0, 0]), rngs, [True, True])


def test_the_recipe_holds_the_size_of_the_batch(tmp_path):
    options = {"env": "CartPole-v1", "output": tmp_path / "a.h5", "policy": lean_at_once}
    dataset = rlrec.collect(episodes=3, **options)
    assert tomllib.loads(rlrec.recipe_of(dataset))["num_envs"] == 64
    assert rlrec.verify(dataset, replay=True)["ok"]
    with pytest.raises(rlrec.RlrecError, match="num_envs was 64 and is now 8"):
        rlrec.collect(episodes=5, num_envs=8, resume=True, **options)


@pytest.mark.slow
def test_each_worker_builds_it_once_and_the_parent_never(tmp_path):
    (tmp_path / "agent.py").write_text(
        "import os, rlrec\n@rlrec.batched\nclass Agent:\n"
        "    def __init__(self, side):\n"
        "        self.side = side\n"
        "        print(os.getpid(), os.getppid(), file=open('built', 'a'), flush=True)\n"
        "    def __call__(self, observations):\n"
        "        return observations[:, 2] > self.side\n"
    )
    words = ["collect", "CartPole-v1", "--policy", "agent.py:Agent(side=0)", "--episodes", 300]
    run(*words, "--workers", 2, "--num-envs", 4, "-o", "a.h5", cwd=tmp_path)
    builders, parents = np.loadtxt(tmp_path / "built", int, ndmin=2).T
    assert len(set(builders)) == len(builders) <= 2
    assert os.getpid() not in parents  # the command itself is this process's child
    dataset = rlrec.open(tmp_path / "a.h5")
    assert (dataset.column("actions") == (dataset.column("observations")[:, 2] > 0)).all()


@pytest.mark.filterwarnings("ignore:The policy raised on a batch")
@pytest.mark.parametrize("vector", [False, True])
@pytest.mark.parametrize(
    ("result", "message"),
    [
        (lambda n: 1, r"actions of shape \(\), where \(\d,\)"),
        (lambda n: [0] * (n + 1), "actions of shape"),
        (lambda n: rlrec.Decision([0] * n, value=np.zeros((n, 2))), "values of shape"),
        (lambda n: rlrec.Decision([0] * n, extras={"a": {"b": 3}}), "extras/a/b of 3"),
    ],
)
def test_a_result_without_a_row_for_each_is_named(result, message, vector, tmp_path):
    policy = rlrec.batched(lambda observations: result(len(observations)))
    with pytest.raises(rlrec.RlrecError, match=message):
        rlrec.collect(
            "CartPole-v1", tmp_path / "a.h5", episodes=4, policy=policy, vector=vector, num_envs=4
        )


def test_a_script_that_fails_only_on_batches_is_not_passed_over_in_silence(tmp_path):
    policy = rlrec.batched(lambda observations, is_first: [0] * (64 - is_first.all()))
    with pytest.raises(rlrec.RlrecError, match="On a batch of 64 episodes"):
        rlrec.collect("CartPole-v1", tmp_path / "b.h5", episodes=4, policy=policy)


def test_the_episode_that_a_script_fails_on_is_found_among_its_batch(tmp_path):
    @rlrec.batched
    def act(observations, steps):
        assert not ((observations[:, 0] == 2) & (observations[:, 1] > 0.8)).any()
        return steps % 3

    options = {"env": walk(4), "episodes": 30, "num_envs": 4}
    whole = rlrec.collect(output=tmp_path / "whole.h5", **options)
    with pytest.warns(rlrec.RlrecWarning, match="one at a time|Skipped"):
        dataset = rlrec.collect(output=tmp_path / "a.h5", policy=act, max_failures=30, **options)
    harmless = [episode.seed for episode in whole if episode.observations[2, 1] <= 0.8]
    assert [episode.seed for episode in dataset] == harmless and len(harmless) < 30


def test_a_reset_that_will_not_be_called_is_refused(tmp_path):
    @rlrec.batched
    class Ported:
        def reset(self):
            raise AssertionError

        def act(self, observations):
            return [0] * len(observations)

    class WithoutMemory(Ported):
        reset = None

    class Aware(Ported):
        def act(self, observations, is_first):
            return [0] * len(observations)

    with pytest.raises(rlrec.RlrecError, match="reset is not called.*is_first.*reset = None"):
        rlrec.collect("CartPole-v1", tmp_path / "a.h5", episodes=2, policy=Ported)
    for policy in (WithoutMemory, Aware):
        path = tmp_path / f"{policy.__name__}.h5"
        dataset = rlrec.collect("CartPole-v1", path, episodes=2, policy=policy)
        assert len(dataset) == 2 and not dataset.column("actions").any()


@pytest.mark.slow
@pytest.mark.filterwarnings("error::rlrec.RlrecWarning")
def test_workers_record_a_batched_script_as_one_process_does_and_do_not_warn(tmp_path):
    options = {"episodes": 40, "policy": lean_at_once, "num_envs": 4}
    alone = rlrec.collect("CartPole-v1", tmp_path / "a.h5", **options)
    assert_same_columns(
        rlrec.collect("CartPole-v1", tmp_path / "b.h5", workers=2, **options), alone
    )


def test_the_name_for_one_row_suggests_that_for_a_batch(tmp_path):
    policy = rlrec.batched(lambda observations, rng: 0)
    with pytest.raises(rlrec.RlrecError, match="Did you mean rngs"):
        rlrec.collect("CartPole-v1", tmp_path / "a.h5", episodes=1, policy=policy)


SAMPLED = {"stochastic": True, "epsilon": 0.1}


class Wrapping:
    def __init__(self, env):
        self.expert = rlrec.load_policy(EXAMPLE, env, **SAMPLED)

    def reset(self, rng):
        self.expert.reset(rng)

    def act(self, observation, info):
        return self.expert.decide(observation, info)


@rlrec.batched
class WrappingAtOnce:
    def __init__(self):
        self.expert = rlrec.load_policy(EXAMPLE, "CartPole-v1", **SAMPLED)

    def act(self, observations, rngs, is_first):
        return self.expert.decide_batch(observations, rngs, is_first)


@pytest.mark.parametrize("script", [Wrapping, WrappingAtOnce])
def test_a_script_around_a_loaded_checkpoint_records_what_the_checkpoint_does(script, tmp_path):
    options = {"episodes": 7, "num_envs": 3, "max_episode_steps": 30}
    direct = rlrec.collect("CartPole-v1", tmp_path / "a.h5", policy=EXAMPLE, **options, **SAMPLED)
    wrapped = rlrec.collect("CartPole-v1", tmp_path / "b.h5", policy=script, **options)
    assert_same_columns(direct, wrapped)
    loaded = rlrec.load_policy(EXAMPLE, "CartPole-v1", **SAMPLED)
    itself = rlrec.collect("CartPole-v1", tmp_path / "c.h5", policy=loaded, **options)
    assert itself.digest == direct.digest


@pytest.mark.parametrize("spec", ["heuristic", EXAMPLE, [EXAMPLE, "heuristic"]])
def test_a_loaded_policy_balances_the_pole_in_a_plain_loop(spec):
    env = gymnasium.make("CartPole-v1")
    policy, (observation, _) = rlrec.load_policy(spec, env), env.reset(seed=0)
    for step in range(500):
        observation, _, terminated, _, _ = env.step(policy(observation))
        assert not terminated, step


@pytest.mark.parametrize("spec", ["heuristic", EXAMPLE])
@pytest.mark.parametrize(
    ("observation", "problem"),
    [
        (np.zeros(5), r"has shape \(5,\), where \(4,\) is expected"),
        (np.zeros((2, 2)), r"has shape \(2, 2\), where"),
        ((np.zeros(4), {}), "not real numbers"),
        (None, "is None"),
    ],
)
def test_a_loaded_policy_refuses_what_is_no_observation(spec, observation, problem):
    policy = rlrec.load_policy(spec, "CartPole-v1")
    with pytest.raises(rlrec.UsageError, match=f"loaded for CartPole-v1.*{problem}"):
        policy(observation)
    with pytest.raises(rlrec.UsageError, match=problem):
        policy.decide_batch([observation], [np.random.default_rng(0)], [True])


@pytest.mark.parametrize("spec", ["heuristic", EXAMPLE])
def test_a_loaded_policy_takes_a_list_and_pushes_under_a_leaning_pole(spec):
    policy = rlrec.load_policy(spec, "CartPole-v1")
    assert [policy([0, 0, angle, angle]) for angle in (-0.2, 0.2)] == [0, 1]


def test_a_batch_needs_a_generator_for_each_observation():
    policy = rlrec.load_policy("heuristic", "CartPole-v1")
    with pytest.raises(rlrec.UsageError, match="2 observations, but 1 in `rngs`"):
        policy.decide_batch(np.zeros((2, 4)), [np.random.default_rng(0)], [True, True])


def test_cuda_without_a_gpu_is_an_error_and_auto_is_the_cpu(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    words = ["collect", "CartPole-v1", "--policy", EXAMPLE, "--episodes", 1]
    failed = run(*words, "--device", "cuda", "-o", tmp_path / "a.h5", status=1)
    assert "needs an NVIDIA GPU" in failed.stderr and not list(tmp_path.iterdir())
    run(*words, "--device", "auto", "-o", tmp_path / "a.h5")
    assert "device" not in rlrec.recipe_of(tmp_path / "a.h5")


@pytest.mark.parametrize(("given", "expected"), [(None, "own"), ("cpu", "cpu")])
def test_a_script_keeps_its_own_default_device_unless_one_is_given(given, expected, tmp_path):
    def act(observation, device="own"):
        return rlrec.Decision(0, extras={"device": device})

    dataset = rlrec.collect("CartPole-v1", tmp_path / "a.h5", episodes=1, policy=act, device=given)
    assert set(dataset[0].extras["device"]) == {expected}
    assert dataset.manifest["sources"][0]["recipe"].get("device") == given
