"""The Atari preset, against Gymnasium's wrappers and the bare emulator."""

import itertools
from unittest import mock

import ale_py
import gymnasium
import h5py
import numpy as np
import pytest
from gymnasium.wrappers import AtariPreprocessing, FrameStackObservation

import rlrec
from rlrec.base.errors import UsageError
from rlrec.envs import atari_fast
from rlrec.envs.make import make_env, time_limit_of
from rlrec.envs.traits import sticky_actions
from rlrec.options.recipe import EnvSettings
from tests.support.shell import run

gymnasium.register_envs(ale_py)


def preset(game, arguments=None, **settings):
    return make_env(EnvSettings(game, preset="atari", preset_args=arguments or {}, **settings))


def gymnasiums(game, stack=4, sticky=None, **options):
    arguments = {} if sticky is None else {"repeat_action_probability": sticky}
    env = AtariPreprocessing(gymnasium.make(game, frameskip=1, **arguments), **options)
    return FrameStackObservation(env, stack)


def play(env, steps, seed=5):
    env.action_space.seed(seed)
    return [env.reset(seed=seed), *(env.step(env.action_space.sample()) for _ in range(steps))]


@pytest.mark.parametrize(
    ("game", "cap"),
    [("ALE/Breakout-v5", None), ("PongNoFrameskip-v4", 80), ("ALE/MsPacman-v5", 150)],
)
def test_stored_frames_equal_gymnasiums_pixel_for_pixel(tmp_path, game, cap):
    out = tmp_path / "game.h5"
    rlrec.collect(game, out, preset="atari", episodes=2, max_episode_steps=cap).close()
    env, row = gymnasiums(game), 0
    with h5py.File(out) as file:
        frames, actions, rewards = file["observations"][:], file["actions"][:], file["rewards"][:]
        lives, episodes = file["infos/lives"][:], file["episodes"]
        assert (frames.dtype, frames.shape[1:]) == (np.uint8, (4, 84, 84))
        for index in range(2):
            frame, _ = env.reset(seed=int(episodes["seeds"][index]))
            for _ in range(episodes["lengths"][index]):
                assert np.array_equal(frames[row], frame)
                frame, reward, terminated, _, info = env.step(actions[row])
                assert (rewards[row], lives[row]) == (reward, info["lives"])
                row += 1
            assert np.array_equal(episodes["final_observations"][index], frame)
            if cap is None:  # an episode is a whole game
                assert terminated and lives[row - 1] == 0


@pytest.mark.parametrize("game", ["ALE/Pong-v5", "PongNoFrameskip-v4", "Pong-v4"])
def test_frames_are_skipped_once(game):
    numbers = [step[-1]["episode_frame_number"] for step in play(preset(game), 5)]
    assert 1 <= numbers[0] <= 30
    assert np.diff(numbers).tolist() == [4] * 5


def test_each_setting_reaches_its_part():
    settings = {"size": 42, "stack": 2, "noops": 3, "sticky": 0.8, "grey": False, "frame_skip": 3}
    options = {"screen_size": 42, "noop_max": 3, "grayscale_obs": False, "frame_skip": 3}
    np.testing.assert_equal(
        play(preset("PongNoFrameskip-v4", settings), 40),
        play(gymnasiums("PongNoFrameskip-v4", stack=2, sticky=0.8, **options), 40),
    )


GAMES = sorted(name for name in gymnasium.registry if name.startswith("ALE/") and "v5" in name)
WITHOUT_NO_OP = ["ALE/Backgammon-v5", "ALE/VideoCheckers-v5"]
TALLER_SCREENS = [f"ALE/{name}-v5" for name in ("AirRaid", "Carnival", "JourneyEscape", "Pooyan")]
# Each is the preset's setting, and then Gymnasium's wrappers'.
SETTINGS = [
    ({}, {}),
    ({"sticky": 0.9, "noops": 1}, {"sticky": 0.9, "noop_max": 1}),
    ({"grey": False, "stack": 2}, {"grayscale_obs": False, "stack": 2}),
    ({"size": 64, "frame_skip": 1}, {"screen_size": 64, "frame_skip": 1}),
    ({"size": 42, "frame_skip": 2, "stack": 1}, {"screen_size": 42, "frame_skip": 2, "stack": 1}),
    ({"size": 105, "sticky": 0.0, "noops": 0}, {"screen_size": 105, "sticky": 0.0, "noop_max": 0}),
    ({"size": 168, "frame_skip": 7}, {"screen_size": 168, "frame_skip": 7}),
]


def assert_same_play(ours, theirs, steps):
    """After another game, since a reset must leave nothing of that."""
    assert isinstance(ours.env, atari_fast.FrameStackObservation)
    for seed in (3, 4):
        np.testing.assert_equal(play(ours, steps, seed), play(theirs, steps, seed))
        states = [e.unwrapped.clone_state(include_rng=True).serialize() for e in (ours, theirs)]
        assert states[0] == states[1]


@pytest.mark.parametrize(
    ("game", "settings"),
    list(zip([*WITHOUT_NO_OP, *TALLER_SCREENS, *GAMES[::7]], itertools.cycle(SETTINGS))),
)
def test_a_game_equals_gymnasiums_frame_for_frame(game, settings):
    assert len(GAMES) > 100
    ours, theirs = settings
    if game in WITHOUT_NO_OP:
        ours, theirs = ours | {"noops": 0}, theirs | {"noop_max": 0}
    assert_same_play(preset(game, ours), gymnasiums(game, **theirs), 25)


@pytest.mark.parametrize(("ours", "theirs"), SETTINGS)
def test_every_setting_equals_gymnasiums_past_the_end_of_a_game(ours, theirs):
    limit = {"max_num_frames_per_episode": 203}
    plain = gymnasium.make("ALE/Breakout-v5", frameskip=1, repeat_action_probability=0.5, **limit)
    theirs = {key: value for key, value in theirs.items() if key != "sticky"}
    stack = theirs.pop("stack", 4)
    assert_same_play(
        preset("ALE/Breakout-v5", ours | {"sticky": 0.5}, env_args=limit),
        FrameStackObservation(AtariPreprocessing(plain, **theirs), stack),
        210 // ours.get("frame_skip", 4),
    )


def test_the_resized_bands_that_are_remembered_stay_few(monkeypatch):
    monkeypatch.setattr(atari_fast, "_MOST_REMEMBERED_BYTES", 8000)
    monkeypatch.setattr(atari_fast, "_resized_bands", remembered := {})
    assert_same_play(preset("ALE/Enduro-v5"), gymnasiums("ALE/Enduro-v5"), 60)
    assert 0 < sum(map(len, remembered.values())) <= 10 + 42


@pytest.mark.parametrize(("game", "loads"), [("Pong", 0), ("Berzerk", 1), ("DoubleDunk", 1)])
def test_the_rom_is_loaded_again_only_where_the_quick_reset_is_not_exact(game, loads):
    env = preset(f"ALE/{game}-v5")
    env.reset(seed=0)
    with mock.patch.object(env.unwrapped, "load_game", wraps=env.unwrapped.load_game) as load:
        env.reset(seed=1)
    assert load.call_count == loads
    assert_same_play(env, gymnasiums(f"ALE/{game}-v5"), 40)


def test_a_setting_that_the_users_code_changes_takes_effect_at_the_next_reset():
    envs = preset("ALE/Breakout-v5"), gymnasiums("ALE/Breakout-v5")
    for env in envs:
        env.reset(seed=0)
        env.unwrapped.ale.setFloat("repeat_action_probability", 0.95)
    assert_same_play(*envs, 40)


def test_fire_starts_breakout():
    def loses_a_life_standing_still(fire):
        env = preset("BreakoutNoFrameskip-v4", {"fire": fire})
        env.reset(seed=0)
        return [env.step(0) for _ in range(100)][-1][4]["lives"] < 5

    assert loses_a_life_standing_still(True)
    assert not loses_a_life_standing_still(False)


def test_clipped_rewards_leave_the_raw_ones_in_the_infos_also_when_repeated():
    raw = [step[1] for step in play(preset("ALE/MsPacman-v5", action_repeat=2), 70)[1:]]
    env = preset("ALE/MsPacman-v5", {"clip_rewards": True}, action_repeat=2)
    clipped = play(env, 70)[1:]
    assert sum(raw) >= 10
    assert [step[4]["raw_reward"] for step in clipped] == raw
    assert [step[1] for step in clipped] == [reward / 10 for reward in raw]  # a dot gives 10


@pytest.mark.parametrize(("asked", "cap"), [(None, 27_000), (0, None)])
def test_the_presets_cap_is_the_only_one(asked, cap):
    settings = EnvSettings("ALE/Pong-v5", preset="atari", max_episode_steps=asked)
    env = make_env(settings)
    assert time_limit_of(env) == cap
    assert env.unwrapped.ale.getInt("max_num_frames_per_episode") == 0


def test_the_spec_rebuilds_the_preset():
    env = preset("ALE/Breakout-v5", {"fire": True, "clip_rewards": True}, max_episode_steps=12)
    played = play(env, 12)
    assert [step[3] for step in played[1:]] == [False] * 11 + [True]
    rebuilt = gymnasium.make(type(env.spec).from_json(env.spec.to_json()))
    np.testing.assert_equal(play(rebuilt, 12), played)


def test_a_second_frame_skip_is_refused():
    with pytest.raises(UsageError, match="--preset-arg frame_skip"):
        preset("ALE/Pong-v5", env_args={"frameskip": 4})
    with pytest.raises(UsageError, match="frameskip=1"):
        preset(lambda: gymnasium.make("ALE/Pong-v5"))


def test_a_run_ends_without_a_report_of_leaks(tmp_path):
    done = run("collect", "ALE/Pong-v5", "--preset", "atari", "--steps", 5, "-o", tmp_path / "a.h5")
    assert "nanobind" not in done.stderr and "leaked" not in done.stderr


@pytest.mark.parametrize("game, sticky", [("ALE/Pong-v5", 0.25), ("PongNoFrameskip-v4", 0)])
def test_a_policy_is_told_of_sticky_actions(game, sticky):
    with preset(game) as env:
        assert sticky_actions(env) == sticky
