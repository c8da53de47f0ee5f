"""The viewer, as a person uses it."""

import hashlib
import json
import re
import signal

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from playwright.sync_api import expect

import rlrec
from tests.core.commands.helpers import COUNTER
from tests.support.shell import committed, run, start, wait_until

MARKUP = '<img src=x onerror="throw 1">'


class Clock(gymnasium.Env):
    """Two cameras, whose colours tell the step."""

    frame = spaces.Box(0, 255, (24, 48, 3), np.uint8)
    observation_space = spaces.Dict(top=frame, side=frame, t=spaces.Box(0, 1e6, (1,)))
    action_space = spaces.Discrete(2)

    def __init__(self, lengths=(20, 60)):
        self.lengths = lengths

    def observe(self):
        colours = {"top": (*divmod(self.t, 256), 0), "side": (*divmod(self.t, 256), 255)}
        frames = {name: np.full((24, 48, 3), each, np.uint8) for name, each in colours.items()}
        return frames | {"t": np.float32([self.t])}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.length = 0, self.np_random.integers(*self.lengths)
        return self.observe(), {}

    def step(self, action):
        self.t += 1
        info = {"is_success": self.length % 2 == 0, "twice": 2 * self.t, "note": MARKUP}
        return self.observe(), float(action), self.t == self.length, False, info


@pytest.fixture(scope="module")
def clocks(tmp_path_factory):
    sources = [{"task": "wind the clock"}, {"task": MARKUP}]
    path = tmp_path_factory.mktemp("clocks") / "clocks.h5"
    return rlrec.collect(Clock, path, episodes=130, sources=sources)


@pytest.fixture
def url(clocks, tmp_path):
    with rlrec.view(clocks, marks=tmp_path / "marks.json", port=0) as viewer:
        yield viewer.url


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def expect_listed(page, episodes):
    expect(page.locator("tbody td:first-child")).to_have_text(list(map(str, episodes)))


def pixels(page):
    """Returns the pixels of each camera on the screen."""
    read = """canvases => canvases.map(c =>
        [c.height, [...c.getContext("2d").getImageData(0, 0, c.width, c.height).data]])"""
    found = page.locator(".frames canvas").evaluate_all(read)
    return [np.reshape(data, (height, -1, 4))[..., :3] for height, data in found]


def expect_step(page, *steps):
    """Waits until the side and the top camera of each episode show its step."""
    wanted = [[*divmod(step, 256), blue] for step in steps for blue in (255, 0)]
    wait_until(lambda: sorted(each[12, 24].tolist() for each in pixels(page)) == sorted(wanted))


def test_the_table_sorts_and_filters(page, url, clocks):
    page.goto(url)
    expect_listed(page, range(100))
    press(page, "ArrowRight")
    expect_listed(page, range(100, 130))
    page.get_by_role("link", name="Return", exact=True).click()
    by_return = np.argsort(-clocks.returns, kind="stable")
    expect_listed(page, by_return[:100])

    page.get_by_label("Filter").fill("length >= 40 WIND")
    page.get_by_label("success").select_option("yes")
    wanted = [
        e for e in by_return if len(clocks[e]) in range(40, 60, 2) and "wind" in clocks[e].task
    ]
    expect_listed(page, wanted)
    page.reload()
    expect_listed(page, wanted)

    page.get_by_label("Filter").fill("length>99")
    expect(page.get_by_text("No episode matches")).to_be_visible()
    page.get_by_label("Filter").fill("lenght>9")
    expect(page.get_by_text("Did you mean length")).to_be_visible()


def test_a_bar_of_a_histogram_leads_to_its_episodes(page, url, clocks):
    page.goto(url)
    expect(page.locator(".of-jerk, .of-return").first).to_be_visible()
    bar = page.locator(".of-return .bars a").nth(5)
    count, low, high = map(int, re.findall(r"\d+", bar.get_attribute("title")))
    bar.click()
    wanted = np.flatnonzero((clocks.returns >= low) & (clocks.returns < high))
    expect_listed(page, wanted)
    assert len(wanted) == count


def test_the_cameras_and_plots_follow_the_playhead(page, url, clocks):
    page.goto(url + "#episode=3")
    expect_step(page, len(clocks[3]))  # it plays to the final observation
    press(page, "Home", "Shift+ArrowRight", "ArrowRight", "ArrowRight", "ArrowLeft")
    expect_step(page, 11)
    page.get_by_label("Add a plot").select_option("infos/twice")
    values = [f"{clocks[3].rewards[11]:g}", str(clocks[3].actions[11]), "11", "24"]
    expect(page.locator(".legend b")).to_have_text(values)

    expect(page).to_have_url(re.compile("t=11"))
    page.reload()
    expect_step(page, 11)
    expect(page.locator(".legend b")).to_have_text(values)
    page.get_by_label("Step", exact=True).fill("5")
    expect_step(page, 5)

    short, long = clocks.lengths.argmin(), clocks.lengths.argmax()
    page.goto(url + f"#episode={long}&with={short}&t=45")
    expect_step(page, 45, len(clocks[short]))


def hold_back(page, pattern):
    """Delays the next request that matches, and returns a function that lets it through."""
    held = []
    page.route(pattern, lambda route: held.append(route), times=1)

    def let_through():
        wait_until(lambda: page.wait_for_timeout(600) or held)
        held[0].continue_()

    return let_through


def test_a_seek_does_not_reach_an_episode_that_is_slow_to_load(page, url, clocks):
    page.goto(url + "#episode=3&t=0")
    expect_step(page, 0)
    let_through = hold_back(page, "**/api/episodes/4?*")
    press(page, "ArrowRight")
    page.goto(url + "#episode=4&t=9")
    let_through()
    expect_step(page, 9)

    let_through = hold_back(page, "**/api/episodes/5?*")
    press(page, "ArrowRight", "ArrowDown")
    let_through()
    expect_step(page, len(clocks[5]))  # it plays, since its link names no step


def test_a_page_that_is_slow_to_load_does_not_reach_the_next_link(page, url):
    let_through = hold_back(page, "**/api/episodes?*")
    with page.expect_request("**/api/episodes?*"):
        page.goto(url + "#page=1")
    page.goto(url + "#sort=-episode")
    let_through()
    expect_listed(page, range(129, 29, -1))


def test_the_chosen_plots_stay_after_a_click_on_another_episode(page, url):
    page.goto(url + "#episode=3&t=0")
    expect(page.get_by_text("Jerk")).to_be_visible()  # the scores redraw the links too
    page.get_by_label("Add a plot").select_option("infos/twice")
    page.locator(".nearby a", has=page.get_by_text("4", exact=True)).click()
    expect(page.get_by_role("heading", name="Episode 4")).to_be_visible()
    expect(page.locator(".legend b")).to_have_count(4)


def test_text_from_the_dataset_stays_text(page, url):
    page.goto(url)
    expect(page.locator("tbody tr").nth(1)).to_contain_text(MARKUP)
    press(page, "ArrowDown", "Enter")
    page.get_by_text("This step").click()
    expect(page.locator(".task")).to_have_text(MARKUP)
    expect(page.locator("details pre")).to_contain_text("<img src=x")
    assert page.locator("img").count() == 0


def test_marks_survive_a_restart_and_are_applied(page, serve, tmp_path):
    path = tmp_path / "demos.h5"
    whole = rlrec.collect(Clock, path, episodes=6)
    content = hashlib.sha256(path.read_bytes()).digest()
    process, url = serve("view", path)
    page.goto(url)
    expect_listed(page, range(6))
    press(page, "Enter", "k", "d", "d", "z")  # at once, without waiting for the episodes
    press(page, "Home", "ArrowRight", "ArrowRight", "i", "t", "Shift+ArrowRight", "t")
    page.get_by_label("Task", exact=True).fill("turn the hand")
    press(page, "Enter", "ArrowRight", "o", "k")
    expect(page.get_by_role("heading", name="Episode 3")).to_be_visible()
    process.kill()
    press(page, "d")
    expect(page.get_by_role("alert")).to_contain_text("The mark was not saved")

    process, url = serve("view", path)
    page.goto(url)
    marks = page.locator("tbody td:nth-child(2)")
    expect(marks).to_have_text(["keep", "drop", "keeptrimtask", "", "", ""])
    page.get_by_label("verdict").select_option("none")
    expect_listed(page, [3, 4, 5])
    press(page, "d")
    expect_listed(page, [4, 5])
    process.send_signal(signal.SIGINT)
    assert process.wait(30) == 0

    run("select", path, "--marks", f"{path}.marks.json", "-o", tmp_path / "clean.h5")
    clean = rlrec.open(tmp_path / "clean.h5")
    assert clean.seeds.tolist() == whole.seeds[[0, 2, 4, 5]].tolist()
    assert clean[1].observations["t"].ravel().tolist() == list(range(2, 14))
    assert list(clean[1].tasks) == ["turn the hand"] * 11 + [""]
    assert hashlib.sha256(path.read_bytes()).digest() == content


def test_a_tab_that_is_out_of_date_loses_no_mark(page, url, tmp_path):
    other = page.context.new_page()
    other.goto(url + "#episode=5&t=8")
    expect(other.get_by_role("heading", name="Episode 5")).to_be_visible()
    page.goto(url + "#episode=5&t=3")
    expect_step(page, 3)
    press(page, "i", "k")
    expect(page.get_by_role("heading", name="Episode 6")).to_be_visible()
    press(other, "o")
    expect(other.locator("h2 .badge")).to_have_text(["keep", "trim"])
    press(page, "z")
    expect(page.get_by_role("alert")).to_contain_text("marked elsewhere")
    (mark,) = json.loads((tmp_path / "marks.json").read_text())["episodes"]
    assert (mark["verdict"], mark["trim"]) == ("keep", [3, 9])


def test_keys_mark_the_episode_that_was_meant(page, url):
    page.goto(url)
    expect_listed(page, range(100))
    page.get_by_label("verdict").focus()  # as after a list was opened and dismissed
    press(page, "d", "z", "k")
    for _ in range(5):
        page.keyboard.down("d")  # held, so that it repeats
    page.keyboard.up("d")
    press(page, "ArrowDown", "k")
    marks = ["keep", "drop", "", "keep", *[""] * 96]
    expect(page.locator("tbody td:nth-child(2)")).to_have_text(marks)


def test_states_are_drawn_by_replay(page, tmp_path):
    dataset = rlrec.collect("CartPole-v1", tmp_path / "pole.h5", episodes=2)
    env = gymnasium.make("CartPole-v1", render_mode="rgb_array")
    env.reset(seed=dataset[1].seed)
    for action in dataset[1].actions[:7]:
        env.step(action)
    with rlrec.view(dataset, port=0) as viewer:
        page.goto(viewer.url + "#episode=1&t=7")
        expect(page.locator(".frames")).to_have_attribute("aria-busy", "false")
        assert np.abs(pixels(page)[0] - env.render()).mean() < 0.05


def test_the_code_that_a_recipe_names_needs_trust(page, tmp_path):
    script = tmp_path / "own.py"
    script.write_text(
        "import gymnasium, pathlib\n"
        "def make(render_mode=None):\n"
        "    pathlib.Path(__file__).with_name('ran').touch()\n"
        "    return gymnasium.make('CartPole-v1', render_mode=render_mode)\n"
    )
    dataset = rlrec.collect(f"{script}:make", tmp_path / "own.h5", episodes=1)
    (tmp_path / "ran").unlink()
    for is_trusted, text in ((False, "--trust-code"), (True, "drawn by replay")):
        with rlrec.view(dataset, port=0, trust_code=is_trusted) as viewer:
            page.goto(viewer.url + "#episode=0")
            expect(page.locator(".frames[aria-busy=false]")).to_contain_text(text)
        assert (tmp_path / "ran").exists() == is_trusted


def test_a_seek_in_a_long_episode_reads_few_frames(page, tmp_path):
    options = {"episodes": 1, "env_args": {"lengths": (27_000, 27_001)}, "infos": False}
    dataset, strips = rlrec.collect(Clock, tmp_path / "long.zarr", **options), []
    page.on("request", lambda request: "/strips/" in request.url and strips.append(request))
    with rlrec.view(dataset, port=0) as viewer:
        page.goto(viewer.url + "#episode=0&t=0")
        expect_step(page, 0)
        press(page, "9")
        expect_step(page, 24_300)
    assert len(strips) <= 12


def test_a_folder_and_a_stopped_run(page, tmp_path):
    rlrec.collect(COUNTER, tmp_path / "shards", episodes=4, shards=2)
    with rlrec.view(tmp_path / "shards", port=0) as viewer:
        page.goto(viewer.url)
        expect_listed(page, range(4))
        press(page, "ArrowDown", "d")
        expect(page.get_by_role("status")).to_contain_text("1 dropped")
        page.goto(viewer.url + "#episode=9")
        expect(page.get_by_text("There is no episode 9")).to_be_visible()
    assert json.loads((tmp_path / "shards.marks.json").read_text())["episodes"][0]["episode"] == 1

    with start("collect", "CartPole-v1", "--episodes", 10**8, "-o", tmp_path / "run.h5") as process:
        wait_until(lambda: committed(tmp_path / "run.h5") >= 3)
        process.kill()
    with rlrec.view(tmp_path / "run.h5", port=0) as viewer:
        page.goto(viewer.url)
        expect(page.get_by_text("This dataset is incomplete")).to_be_visible()
        press(page, "Enter", "d")
        expect(page.get_by_role("heading", name="Episode 1")).to_be_visible()
    options = {"marks": viewer.marks, "allow_incomplete": True, "episodes": ":3"}
    assert len(rlrec.select(tmp_path / "run.h5", tmp_path / "rest.h5", **options)) == 2
