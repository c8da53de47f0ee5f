"""Which action a person's keys, sticks and mouse give."""

import tomllib

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import rlrec
from rlrec.recording.play.controls import Hands, controls_from
from rlrec.recording.play.defaults import default_controls
from tests.support.pages import blocks_of

BOX = spaces.Box(-2, 4, (1,), np.float32)


def actions(controls, *held):
    """Returns the action of each step, given its keys as text or its analog axes as a dict."""
    found = [None]
    for each in held:
        hands = Hands(each.split(), {}) if type(each) is str else Hands([], each)
        found.append(controls.action(hands, found[-1]))
    return [None if each is None else each.tolist() for each in found[1:]]


def defaults_of(env):
    return controls_from(default_controls(env, "it", True), env.action_space)


@pytest.mark.parametrize(
    ("name", "dimension"),
    [("CartPole-v1", 1), ("MountainCar-v0", 1), ("MountainCarContinuous-v0", 1)],
)
def test_the_arrows_push_their_own_way(name, dimension):
    env, speeds = gymnasium.make(name), []
    for key in ("left", "right"):
        env.reset(seed=0)
        speeds.append(env.step(defaults_of(env).action(Hands([key], {}), None))[0][dimension])
    assert speeds[0] < speeds[1]


def test_the_arrows_walk_their_own_way():
    env = gymnasium.make("FrozenLake-v1", is_slippery=False, desc=["FFF", "FSF", "FFG"])
    for key, place in {"left": 3, "right": 5, "up": 1, "down": 7}.items():
        env.reset()
        assert env.step(defaults_of(env).action(Hands([key], {}), None))[0] == place


def test_without_a_key_the_action_is_the_idle_one_or_else_the_last():
    held = "", "left", "", "left right", "right left"
    assert actions(defaults_of(gymnasium.make("CartPole-v1")), *held) == [None, 0, 0, 1, 0]
    assert actions(defaults_of(gymnasium.make("Acrobot-v1")), *held) == [1, 0, 1, 2, 0]


def test_axes():
    def axis(**table):
        return controls_from({"axes": [{"less": "a", "more": "d"} | table]}, BOX)

    assert actions(axis(), "", "a", "d", "a d") == [[0], [-2], [4], [0]]
    assert actions(axis(step=1.5, rest=1), "", "d", "", "d", "d") == [[1], [2.5], [2.5], [4], [4]]
    assert actions(axis(analog="-left-y", high=1), {"left-y": 0.1}, {"left-y": -1}) == [[0], [1]]
    assert actions(axis(analog="mouse-x"), {}, {"mouse-x": 0}, {"mouse-x": 7}) == [None, [1], [4]]


def test_the_files_in_the_manual():
    lander, arm = (tomllib.loads(t) for kind, t in blocks_of("docs/playing.md") if kind == "toml")
    assert actions(controls_from(lander, spaces.Discrete(4)), "pad-a", "", "left") == [2, 0, 1]
    controls = controls_from(arm, spaces.Box(-1, 1, (2,), np.float64))
    assert actions(controls, "w d", "d", "") == [[1, 0.05], [0, 0.1], [0, 0.1]]


@pytest.mark.parametrize(
    ("text", "space", "message"),
    [
        ("", BOX, "either"),
        ("[axes]\nless = 'a'", BOX, r"under \[\[axes\]\]"),
        ("[[axes]]\n[[axes]]", BOX, "2 .* for an action of 1"),
        ("[[axes]]\nmore = 'rihgt'", BOX, "Did you mean right"),
        ("[[axes]]\nanalog = 'wheel'", BOX, "mouse-x"),
        ("[[axes]]\nrest = 9", BOX, "from -2 to 4"),
        ("actions = [{keys = ['a', 'A'], action = 0}]", BOX, "a is given twice"),
        ("turn_based = true\nactions = [{keys = ['a', 'a+b'], action = 0}]", BOX, "own move"),
        ("[[axes]]", spaces.Discrete(2), "Use .*actions"),
        ("[[actions]]\nkey = 'a'", BOX, "Did you mean keys"),
        ("[[actions]]\nkeys = 'a'\naction = 2", spaces.Discrete(2), "2 is not in"),
        ("[[actions]]\nkeys = 'a'\naction = 0.5", spaces.Discrete(2), "0.5 is not in"),
        ("[[actions]]\nkeys = 'a'\naction = 'go'", BOX, "'go' is not in"),
        ("[[actions]]\nkeys = 'a'\naction = 0", spaces.Dict(a=BOX), "--wrapper"),
    ],
)
def test_a_mistake_is_named(text, space, message):
    with pytest.raises(rlrec.UsageError, match=message):
        controls_from(tomllib.loads(text), space)
