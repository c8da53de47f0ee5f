"""Action repeat, limits, pixels and FilteredEnv, on environments that need no extra package."""

import subprocess
import sys

import gymnasium
import numpy as np
import pytest
from gymnasium import wrappers
from gymnasium.spaces import Box

from rlrec.base.errors import RlrecError, UsageError
from rlrec.envs.filtered import FilteredEnv
from rlrec.envs.make import make_env, time_limit_of
from rlrec.filters.chain import FilterChain
from rlrec.options.recipe import EnvSettings


class Painter(gymnasium.Env):
    """Counts to 7, draws noise that its seed determines, and ruins each action that it is given."""

    observation_space = Box(0, 7, (1,), np.float32)
    action_space = Box(-1, 1, (1,), np.float32)

    def __init__(self, render_mode=None):
        self.render_mode = render_mode

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = 0
        return self.observe(), {}

    def step(self, action):
        self.count += 1
        reward = np.float32([action[0], 0.1])
        action[:] = 0
        info = {"count": self.count, "more": {"a": 1, "b": 2}}
        return self.observe(), reward, self.count == 7, False, info

    def observe(self):
        self.frame = self.np_random.integers(0, 256, (8, 12, 3), np.uint8)
        return np.float32([self.count])

    def render(self):
        return self.frame


def make(env, **settings):
    return make_env(EnvSettings(env, **settings))


def play(env, seed=3):
    env.action_space.seed(seed)
    steps = [env.reset(seed=seed)]
    while len(steps) == 1 or not (steps[-1][2] or steps[-1][3]):
        steps.append(env.step(env.action_space.sample()))
    return steps


def test_action_repeat_sums_rewards_and_stops_at_the_end():
    env = make(Painter, action_repeat=3)
    env.reset(seed=0)
    steps = [env.step(np.float32([0.5])) for _ in range(3)]
    tenth = float(np.float32(0.1))
    assert [step[1].tolist() for step in steps] == [[1.5, 3 * tenth]] * 2 + [[0.5, tenth]]
    assert [step[2] for step in steps] == [False, False, True]
    assert [step[4]["count"] for step in steps] == [3, 6, 7]


@pytest.mark.parametrize(
    ("settings", "steps"),
    [
        ({}, 200),
        ({"action_repeat": 3}, 67),
        ({"action_repeat": 3, "max_episode_steps": 90}, 90),
        ({"max_episode_steps": 7}, 7),
    ],
)
def test_the_cap_counts_recorded_steps_also_when_the_spec_rebuilds_it(settings, steps):
    settings = EnvSettings("Pendulum-v1", **settings)
    env = make_env(settings)
    played = play(env)
    assert len(played) - 1 == time_limit_of(env) == steps
    spec = type(env.spec).from_json(env.spec.to_json())
    np.testing.assert_equal(play(gymnasium.make(spec)), played)


def test_no_cap():
    for settings in (EnvSettings(Painter), EnvSettings("Pendulum-v1", max_episode_steps=0)):
        assert time_limit_of(make_env(settings)) is None


def test_pixels_are_the_frames_of_the_same_moment_as_the_state():
    env = make(Painter, pixels=True)
    assert list(env.observation_space.spaces) == ["state", "pixels"]
    plain = wrappers.AddRenderObservation(Painter("rgb_array"), render_only=False)
    np.testing.assert_equal(play(env), play(plain))


def test_pixel_size_is_width_by_height():
    frames = [play(make(Painter, pixels=True, pixel_size=size))[2][0] for size in (None, "6x2")]
    means = frames[0]["pixels"].reshape(2, 4, 6, 2, 3).mean(axis=(1, 3))
    np.testing.assert_array_equal(frames[1]["pixels"], np.floor(means + 0.5))


def test_an_environment_that_cannot_render_is_refused():
    class Blank(Painter):
        def render(self):
            return None

    for env in (lambda: Painter(), Blank):
        with pytest.raises(RlrecError, match="render_mode='rgb_array'"):
            make(env, pixels=True)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"action_repeat": 0}, "--action-repeat takes a whole number"),
        ({"action_repeat": 1.5}, "--action-repeat takes a whole number"),
        ({"max_episode_steps": -1}, "--max-episode-steps"),
        ({"pixel_size": "64x64"}, "Add --pixels"),
        ({"pixels": True, "pixel_size": "0x4"}, "1 to 4096"),
        ({"pixels": True, "env_args": {"render_mode": "human"}}, "render_mode"),
        ({"sim_state": True}, "for MuJoCo"),
        ({"preset": "atary"}, "Did you mean atari"),
        ({"preset": "atari"}, "games of ale-py"),
        ({"preset_args": {"stack": 2}}, "Add --preset atari"),
        ({"preset": "atari", "preset_args": {"noop": 2}}, "Did you mean noops"),
        ({"preset": "atari", "preset_args": {"sticky": 25}}, "probability"),
        ({"preset": "atari", "preset_args": {"fire": "yes"}}, "true or false"),
        ({"preset": "atari", "preset_args": {"stack": 10**9}}, "1 to 64"),
    ],
)
def test_settings_that_make_no_sense(settings, message):
    with pytest.raises(UsageError, match=message):
        make("CartPole-v1", **settings)


def filtered(env, *specs):
    return FilteredEnv(env, FilterChain(specs, env.observation_space, env.action_space))


def test_filtered_frames_equal_those_of_gymnasiums_wrappers_in_every_episode():
    ours = filtered(make(Painter, pixels=True), "pick:pixels", "grey", "stack:3", "cast:float32")
    theirs = wrappers.GrayscaleObservation(wrappers.AddRenderObservation(Painter("rgb_array")))
    theirs = wrappers.DtypeObservation(wrappers.FrameStackObservation(theirs, 3), np.float32)
    assert ours.observation_space == theirs.observation_space
    for seed in (0, 1):
        np.testing.assert_equal(play(ours, seed), play(theirs, seed))


def test_filtered_actions_and_rewards_equal_those_of_gymnasiums_wrappers():
    ours = filtered(make("Pendulum-v1"), "scale-actions", "clip-rewards:-5,0")
    theirs = wrappers.RescaleAction(gymnasium.make("Pendulum-v1"), np.float32(-1), np.float32(1))
    theirs = wrappers.ClipReward(theirs, -5, 0)
    np.testing.assert_equal(play(ours), play(theirs))
    np.testing.assert_equal(play(gymnasium.make(ours.spec)), play(theirs))


def test_filtered_infos():
    assert play(filtered(Painter(), "keep-infos:more/b"))[1][4] == {"more": {"b": 2}}
    assert play(filtered(Painter(), "drop-infos:more"))[1][4] == {"count": 1}


def test_a_plain_run_imports_nothing_for_pixels():
    code = (
        "import sys, rlrec.filters.chain; from rlrec.envs.make import EnvSettings, make_env;"
        "make_env(EnvSettings('CartPole-v1')).reset();"
        "print(*{'cv2', 'pygame', 'mujoco', 'ale_py', 'OpenGL'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""
