import re

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import rlrec
from rlrec.recording.guarded_env import GuardedEnv
from tests.support.envs import ANY, Walk, walk


def at_step_two(bad, good=lambda self: np.array([self.t, self.np_random.random()])):
    return lambda self: bad if self.t == 2 else good(self)


def test_no_step_after_the_end_or_after_close():
    closes = []
    env = GuardedEnv(walk(close=lambda self: closes.append(1))(), {}, False)
    env.reset(0)
    env.step(0)
    env.end_episode()
    with pytest.raises(rlrec.RlrecError, match="reset first"):
        env.step(0)
    env.close()
    env.close()
    assert closes == [1]
    for use in (env.step, env.reset):
        with pytest.raises(rlrec.RlrecError, match="closed"):
            use(0)


def interrupt(observation):
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    "options",
    [
        {"num_envs": 3},
        {"policy": lambda observation: 1 / 0, "num_envs": 3},
        {"policy": interrupt},
        {"policy": "nonsense"},
        {"filters": ["nonsense"]},
        {"wrappers": ["nowhere:Wrapper"]},
    ],
)
def test_environments_are_closed_on_every_way_out(options, tmp_path):
    open_ones = []

    class Counted(Walk):
        def __init__(self):
            super().__init__()
            open_ones.append(self)

        def close(self):
            open_ones.remove(self)

    try:
        rlrec.collect(Counted, tmp_path / "a.h5", episodes=5, **options)
    except (rlrec.RlrecError, KeyboardInterrupt):
        assert list(tmp_path.iterdir()) == []
    assert open_ones == []


NESTED = {
    "observation_space": spaces.Dict(a=spaces.Tuple([ANY, spaces.Discrete(2)])),
}


def nested(bad):
    return NESTED | {"observe": at_step_two(bad, lambda self: {"a": (np.zeros(2), 1)})}


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"observe": at_step_two(np.zeros(3))}, r"step 2: observations has shape \(3,\).*\(2,\)"),
        ({"observe": at_step_two(None)}, "step 2: observations is None"),
        ({"observe": at_step_two(np.zeros((1, 2)))}, r"step 2: observations has shape \(1, 2\)"),
        ({"reward": at_step_two(None, lambda self: 1)}, "step 1: rewards is None"),
        ({"reward": at_step_two([1, 2], lambda self: 1)}, r"step 1: rewards has shape \(2,\)"),
        (nested({"b": 1}), "step 2: observations lacks the key 'a' and has a key 'b'"),
        (nested({"a": (np.zeros(2),)}), "step 2: observations/a is .* not a tuple of 2"),
        (nested({"a": (np.zeros(2), "1")}), "step 2: observations/a/1 is '1'"),
    ],
)
def test_a_wrong_shape_names_the_episode_step_and_path(members, message, tmp_path):
    with pytest.raises(rlrec.RlrecError, match=rf"Episode 0 \(seed \d+\), {message}"):
        rlrec.collect(walk(5, **members), tmp_path / "a.h5", episodes=2)


def test_a_wrong_shape_is_named_even_if_it_makes_something_raise(tmp_path):
    env = walk(5, observe=at_step_two(np.zeros(1)))
    with pytest.raises(rlrec.RlrecError, match="step 2: observations has shape"):
        rlrec.collect(env, tmp_path / "a.h5", episodes=1, policy=lambda o: int(o[1] > 0.5))
    with pytest.raises(rlrec.RlrecError, match=r"step 0: actions has shape \(2,\)"):
        rlrec.collect("CartPole-v1", tmp_path / "a.h5", episodes=1, policy=lambda o: [0, 1])


def test_the_episodes_before_a_wrong_shape_are_kept(out):
    bad_seed = rlrec.collect(Walk, out.with_stem("good"), episodes=8).seeds[6]
    env = walk(observe=lambda self: np.full(2 + (self.seed == bad_seed), self.t))
    with pytest.raises(rlrec.RlrecError, match="Episode 6"):
        rlrec.collect(env, out, episodes=8)
    assert len(rlrec.open(out)) == 6


@pytest.mark.parametrize(("bad", "kind"), [(50.0, "out_of_bounds"), (np.nan, "nan")])
def test_anomalies_are_recorded_counted_and_warned_of_once(bad, kind, out):
    env = walk(
        4,
        observation_space=spaces.Box(0, 9, (2,), np.float64),
        observe=at_step_two(np.full(2, bad)),
    )
    with pytest.warns(rlrec.RlrecWarning, match="step 2: observations") as caught:
        dataset = rlrec.collect(env, out, episodes=5)
    assert len(caught) == 1
    np.testing.assert_array_equal(dataset[4].observations[2], [bad, bad])
    assert rlrec.inspect(out)["anomalies"] == {kind: {"observations": 5}}
    with pytest.raises(rlrec.RlrecError, match=r"Episode 0 .* step 2: observations .*--strict"):
        rlrec.collect(env, out, episodes=5, strict=True, overwrite=True)


def test_an_action_out_of_bounds_is_stored_as_it_was_passed(out):
    with pytest.warns(rlrec.RlrecWarning, match="actions is outside its space"):
        dataset = rlrec.collect("Pendulum-v1", out, steps=3, policy=lambda o: np.float32([7]))
    assert dataset[0].actions.tolist() == [[7]] * 3


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ("CartPol-v1", "Did you mean CartPole-v1"),
        ("cartpole-v1", "Did you mean CartPole-v1"),
        ("nowhere:Thing-v0", "Cannot import nowhere"),
        ("missing.py:Env", "no file missing.py"),
        ("tests.support.envs:Chaty", "Did you mean Chatty"),
        (lambda: 3, "not a gymnasium.Env"),
        (gymnasium.Env, "must set observation_space"),
        (walk(reset=lambda self, seed: np.zeros(2)), r"not \(observation, info\)"),
    ],
)
def test_an_environment_that_cannot_be_used(env, message, tmp_path):
    with pytest.raises(rlrec.RlrecError, match=message):
        rlrec.collect(env, tmp_path / "a.h5", episodes=1)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    "value, problem",
    [
        (10.5, r"element \[137\] is 10.5, above the bound 10.0"),
        (-1, r"element \[137\] is -1.0, below the bound 0.0"),
        (np.nan, r"is NaN: element \[137\] is nan"),
    ],
)
def test_a_value_outside_its_space_is_named(tmp_path, value, problem):
    def make():
        env, observation = gymnasium.make("CartPole-v1"), np.ones(300, np.float32)
        observation[137] = value
        space = spaces.Box(0, 10, (300,))
        return gymnasium.wrappers.TransformObservation(env, lambda _: observation, space)

    with pytest.warns(rlrec.RlrecWarning, match=problem):
        dataset = rlrec.collect(make, tmp_path / "a.h5", episodes=1)
    assert re.search(problem.removeprefix("is NaN: "), rlrec.verify(dataset)["problems"][0])


def test_a_bare_assertion_in_a_constructor_shows_its_line(tmp_path):
    (tmp_path / "maze.py").write_text("def make(size):\n    assert size > 2\n")
    with pytest.raises(rlrec.RlrecError, match=r"`assert size > 2` \(maze.py, line 2\).*--env-arg"):
        rlrec.collect(f"{tmp_path}/maze.py:make", tmp_path / "a.h5", env_args={"size": 1}, steps=1)
