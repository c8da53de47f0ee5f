"""The viewer in a real Chromium: opening many episodes, seeking in a long one, and marking."""

import contextlib
import functools
import json
import random
import re
import subprocess
import time
from pathlib import Path

import rlrec
from scripts.benchmarks.measuring import Figure, Race, folder
from tests.support.shell import command

SEEKS, MARKED = 20, 200
# Resolves once the frame of a step is on the screen.
SEEK = """step => new Promise(resolve => {
    const scrubber = document.querySelector("input[type=range]");
    scrubber.value = step;
    scrubber.dispatchEvent(new Event("input"));
    const check = () => document.querySelector(".frames[aria-busy=false]")
        ? resolve() : setTimeout(check, 1);
    check();
})"""


@contextlib.contextmanager
def served(path):
    """Starts `rlrec view`, and yields its process and its address."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    with subprocess.Popen(command("view", path, "--port", 0), **pipes) as process:
        try:
            yield process, process.stdout.readline().strip()
        finally:
            process.kill()


def open_table(page, path):
    start = time.perf_counter()
    with served(path) as (_, url):
        page.goto(url)
        page.wait_for_function("() => document.querySelector('tbody tr')", polling=5)
        return 1, time.perf_counter() - start


def seek(page, url, length):
    """Times seeks to random steps, each on a page that has fetched only the first frames."""
    seconds = 0
    for _ in range(SEEKS):
        page.goto("about:blank")
        page.goto(f"{url}#episode=0&t=0")
        page.wait_for_selector(".frames[aria-busy=false]")
        page.wait_for_timeout(100)
        start = time.perf_counter()
        page.evaluate(SEEK, random.randrange(100, length))
        seconds += time.perf_counter() - start
    return SEEKS, seconds


def peak_megabytes(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024 / 1e6


def opening(page, path):
    runs = {}
    for name, count in (("many", 100_000), ("few", 1000)):
        rlrec.collect("CartPole-v1", path / f"{name}.h5", episodes=count, task="balance").close()
        runs[name] = functools.partial(open_table, page, path / f"{name}.h5")
    title = "from `rlrec view` to the table, 100,000 episodes / 1,000"
    yield Race(cores=2, **runs).time(title, "many", "few", 1.25, "start")


def seeking(page, path):
    lengths = {"long": 27_000, "short": 270}
    with contextlib.ExitStack() as stack:
        runs, processes = {}, {}
        for name, length in lengths.items():
            # Without FIRE no ball comes, so the episode lasts until its limit.
            options = {"steps": length, "policy": lambda observation, rng: rng.integers(2, 4)}
            assert len(rlrec.collect("ALE/Breakout-v5", path / f"{name}.h5", **options)) == 1
            processes[name], url = stack.enter_context(served(path / f"{name}.h5"))
            runs[name] = functools.partial(seek, page, url, length)
        title = "a seek among 27,000 Breakout frames / among 270"
        yield Race(cores=2, **runs).time(title, "long", "short", 1.25, "seek")
        long, short = map(peak_megabytes, processes.values())
    detail = f"{long:.0f} against {short:.0f} MB; the frames hold 2,722 MB"
    yield Figure("the server's peak memory in those", long / short, detail=detail)


def marking(page, path):
    options = {"episodes": MARKED + 1, "pixels": True, "pixel_size": "192x128"}
    rlrec.collect("CartPole-v1", path / "frames.h5", **options).close()
    with served(path / "frames.h5") as (_, url):
        page.goto(f"{url}#episode=0")
        start = time.perf_counter()
        for episode in range(MARKED):
            shown = f"""() => document.querySelector(".frames[aria-busy=false]")
                && document.querySelector("h2").textContent === "Episode {episode}" """
            page.wait_for_function(shown, polling=5)
            page.keyboard.press("k")
        page.get_by_role("heading", name=f"Episode {MARKED}").wait_for()
        seconds = time.perf_counter() - start
    assert len(json.loads((path / "frames.h5.marks.json").read_text())["episodes"]) == MARKED
    yield Figure("seconds to keep 200 episodes, each once its first frame shows", seconds)


def viewer():
    from tests.support.browser import chromium

    with chromium() as browser, folder() as path:
        page = browser.new_page(viewport={"width": 1366, "height": 768}, bypass_csp=True)
        for figures in (opening, seeking, marking):
            yield from figures(page, path)
