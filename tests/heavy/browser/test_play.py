"""A person who plays, with real presses of keys."""

import signal
import time

import numpy as np
import pytest
from playwright.sync_api import expect

import rlrec
from tests.core.commands.helpers import CHECKPOINT
from tests.support.shell import committed, run, wait_until

ENDED = "The episode has ended"


@pytest.fixture
def play(page, serve, tmp_path):
    """A function that starts `collect` for a person, opens its page, and returns the process."""

    def started(env, *arguments, player=("--policy", "human")):
        arguments += () if {"--episodes", "--steps"} & {*arguments} else ("--episodes", 1)
        process, url = serve("collect", env, *player, "-o", "out.h5", *arguments, cwd=tmp_path)
        page.goto(url)
        expect(page.get_by_role("button", name="Try again")).to_be_visible()
        return process

    return started


@pytest.fixture
def result(page, tmp_path):
    """A function that keeps the last episode, and returns the dataset once it has replayed."""

    def finished(process):
        expect_the_end(page)
        page.keyboard.press("Enter")
        expect(page.get_by_text("All done")).to_be_visible()
        assert process.wait(60) == 0, process.stderr.read()
        report = rlrec.verify(tmp_path / "out.h5", replay=True)
        assert report["ok"], report["problems"]
        return rlrec.open(tmp_path / "out.h5")

    return finished


def step_shown(page):
    return int(page.locator(".score dd").first.inner_text())


def expect_the_end(page):
    """Waits until the episode ends. The page pauses if a busy machine leaves it unanswered."""
    title = page.locator(".message strong")

    def has_ended():
        shown = title.all_inner_texts()
        if shown == ["Paused"]:
            page.keyboard.press("Enter")
        return shown == [ENDED]

    wait_until(has_ended)


def hold_to_the_end(page, *keys):
    expect(page.get_by_text("Ready", exact=True)).to_be_visible()
    for key in keys:
        page.keyboard.down(key)
    expect_the_end(page)
    for key in keys:
        page.keyboard.up(key)


def test_cart_pole_with_a_retry_a_discard_and_a_resume(page, play, result, tmp_path):
    seeds = rlrec.collect("CartPole-v1", tmp_path / "random.h5", episodes=3).seeds
    process = play("CartPole-v1", "--episodes", 2)
    expect(page.get_by_text("push left")).to_be_visible()
    for key, then in (("ArrowRight", "r"), ("ArrowLeft", "Enter"), ("ArrowLeft", "x")):
        hold_to_the_end(page, key)
        page.keyboard.press(then)
    expect(page.get_by_text("Ready", exact=True)).to_be_visible()
    process.terminate()
    expect(page.get_by_text("rlrec has stopped")).to_be_visible()
    process.wait(60)

    process = play("CartPole-v1", "--episodes", 2, "--resume")
    expect(page.get_by_text("1 of 2 episodes kept")).to_be_visible()
    hold_to_the_end(page, "ArrowRight")
    dataset = result(process)
    assert [set(episode.actions) for episode in dataset] == [{0}, {1}]
    assert dataset.seeds.tolist() == seeds[[0, 2]].tolist()
    assert dataset.observation_space.shape == (4,)
    assert dataset.manifest["sources"][0]["policy"]["name"] == "human"


def test_an_episode_that_the_page_counts_as_kept_survives_a_kill(page, play, tmp_path):
    process = play("FrozenLake-v1", "--episodes", 9, "--max-episode-steps", 1)
    for kept in (1, 2, 3):
        page.keyboard.press("ArrowLeft")
        expect_the_end(page)
        page.keyboard.press("Enter")
        expect(page.get_by_text(f"{kept} of 9 episodes kept")).to_be_visible()
    process.kill()
    process.wait(60)
    assert committed(tmp_path / "out.h5") == 3


def test_a_pause_and_a_lost_connection_record_nothing(page, play, result):
    sockets = []
    page.route_web_socket("**/api/play", lambda own: sockets.append((own, own.connect_to_server())))
    process = play("Pendulum-v1", "--max-episode-steps", 60)
    page.get_by_label("Speed").select_option("0.25")  # so that the episode outlasts the pauses
    page.keyboard.down("ArrowLeft")
    for interrupt in (
        lambda: page.keyboard.press("Escape"),
        lambda: [s.close() for s in sockets[0]],
    ):
        before = step_shown(page)
        wait_until(lambda: step_shown(page) > before + 3)  # noqa: B023
        interrupt()
        expect(page.get_by_text("Paused", exact=True)).to_be_visible()
        page.wait_for_timeout(700)
        paused_at = step_shown(page)
        page.wait_for_timeout(500)
        assert step_shown(page) == paused_at < 60
        page.keyboard.press("Enter")
    assert len(sockets) == 2
    page.keyboard.press("Escape")
    page.get_by_label("Speed").select_option("1")
    started = time.monotonic()
    page.keyboard.press("Enter")
    expect_the_end(page)
    steps_a_second = (60 - paused_at) / (time.monotonic() - started)
    assert steps_a_second < 1.25 * 20, "it ran faster than Pendulum's own rate"
    assert result(process)[0].actions.ravel().tolist() == [2] * 60


def test_a_turn_based_game_waits_for_each_key_and_has_conditions(page, play, result):
    process = play("MiniGrid-Empty-5x5-v0", "--max-episode-steps", 6, "--min-return", 0.5)
    expect(page.get_by_text("get to the green goal square")).to_be_visible()
    for key in ["ArrowLeft"] * 6:
        page.keyboard.press(key)
    expect(page.get_by_text(ENDED)).to_be_visible()
    page.keyboard.press("Enter")
    expect(page.get_by_text("did not meet the conditions")).to_be_visible()
    for key in ("ArrowUp", "ArrowUp", "r", "ArrowRight", "ArrowUp", "ArrowUp"):
        page.keyboard.press(key)
    (episode,) = result(process)
    assert (episode.actions.tolist(), episode.number) == ([2, 2, 1, 2, 2], 1)


def test_atari_takes_chords(page, play, result):
    process = play("ALE/Pong-v5", "--preset", "atari", "--steps", 12)
    hold_to_the_end(page, "ArrowLeft", " ")
    assert result(process)[0].actions[-1] == 5  # LEFTFIRE


def test_push_t_follows_the_mouse(page, play, result):
    process = play("gym_pusht/PushT-v0", "--max-episode-steps", 5)
    wait_until(lambda: page.locator("canvas").get_attribute("width"))
    box = page.locator("canvas").bounding_box()
    page.mouse.click(box["x"] + box["width"] / 2 + box["height"] / 4, box["y"] + box["height"] / 4)
    np.testing.assert_allclose(result(process)[0].actions, [[384, 128]] * 5, atol=2)


def test_meta_world_with_a_gamepad(page, play, result):
    # Chromium cannot be given a gamepad, so only the call that reads one is replaced.
    page.add_init_script("""
        window.pad = {axes: [0, 0, 0, 0], buttons: Array.from({length: 17}, () => ({}))};
        navigator.getGamepads = () => [null, pad];
    """)
    process = play("Meta-World/MT1", "--env-arg", "env_name=reach-v3", "--max-episode-steps", 8)
    page.evaluate("pad.axes = [0.575, 0.1, 0, -1]; pad.buttons[0].pressed = true")
    np.testing.assert_allclose(result(process)[0].actions, [[0.5, 0, 1, 1]] * 8, atol=1e-6)


def test_a_file_of_controls(page, play, result, tmp_path):
    table = 'turn_based = true\n[[actions]]\nlabel = "<b>brake"\nkeys = ["R", 1]\naction = [-1.5]'
    (tmp_path / "keys.toml").write_text(table)
    process = play("Pendulum-v1", "--controls", "keys.toml", "--max-episode-steps", 2)
    expect(page.get_by_text("<b>brake")).to_be_visible()
    for key in "r1":
        page.keyboard.press(key)
    assert result(process)[0].actions.tolist() == [[-1.5], [-1.5]]


def test_a_person_takes_over_while_a_key_is_held(page, play, result):
    process = play("CartPole-v1", player=("--policy", CHECKPOINT, "--expert", "human"))
    page.keyboard.press("Enter")
    wait_until(lambda: step_shown(page) > 5)
    page.keyboard.down("ArrowRight")
    dataset = result(process)
    (episode,), policy = dataset, rlrec.load_policy(CHECKPOINT, "CartPole-v1")
    is_taken, labels = episode.extras["is_intervention"], episode.extras["expert_actions"]
    first = int(is_taken.argmax())
    assert first > 5 and is_taken[first:].all() and set(episode.actions[first:]) == {1}
    assert (labels.mask == ~is_taken).all() and set(labels[first:]) == {1}
    assert episode.actions[:first].tolist() == list(map(policy, episode.observations[:first]))


def test_a_person_goes_on_from_the_policys_last_action(page, play, result, tmp_path):
    (tmp_path / "own.py").write_text("def act(observation):\n    return [1.0]\n")
    (tmp_path / "keys.toml").write_text('turn_based = true\n[[axes]]\nmore = "d"\nstep = 0.25')
    player = "--policy", "own.py:act", "--expert", "human", "--controls", "keys.toml"
    process = play("Pendulum-v1", "--max-episode-steps", 4, player=player)
    for key in (".", "d", "Enter", "d", "."):
        page.keyboard.press(key)
    (episode,) = result(process)
    assert episode.actions.ravel().tolist() == [1, 1.25, 1.5, 1]
    assert episode.extras["is_intervention"].tolist() == [False, True, True, False]


def test_a_run_that_fails_is_not_called_done(page, play):
    process = play("CartPole-v1", "--max-attempts", 1)
    page.keyboard.press("x")
    expect(page.get_by_text("rlrec has stopped")).to_be_visible()
    assert process.wait(60) == 1


def test_ctrl_c_keeps_an_ended_episode_and_a_resume_checks_the_environment(page, play, tmp_path):
    source = (
        "import gymnasium\n"
        "def make(render_mode=None):\n"
        "    env = gymnasium.make('CartPole-v1', render_mode=render_mode)\n"
        "    env.unwrapped.gravity = {}\n"
        "    return env\n"
    )
    (tmp_path / "own.py").write_text(source.format(9.8))
    process = play("own.py:make", "--episodes", 2)
    hold_to_the_end(page, "ArrowLeft")
    process.send_signal(signal.SIGINT)
    assert process.wait(60) == 130 and committed(tmp_path / "out.h5") == 1
    (tmp_path / "own.py").write_text(source.format(20.25))
    again = "collect own.py:make --policy human -o out.h5 --episodes 2 --resume"
    assert "of a stored episode" in run(*again.split(), cwd=tmp_path, status=1).stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"workers": 2}, "one episode at a time"),
        ({"vector": True}, "batched simulator"),
        ({"policy": ["human", "random"]}, "the only --policy"),
        ({"policy": "random", "expert": "human", "expert_share": 0.5}, "by holding a key"),
        ({"policy": "random", "port": 1}, "Add --policy human"),
        ({"env": "Humanoid-v5"}, "Give --controls FILE"),
        ({"controls": "none.toml"}, "There is no file of controls"),
    ],
)
def test_what_is_refused(options, message, tmp_path):
    given = {"env": "CartPole-v1", "policy": "human", "episodes": 1} | options
    with pytest.raises(rlrec.UsageError, match=message):
        rlrec.collect(output=tmp_path / "out.h5", **given)
