"""The report, as Chromium sees it."""

import html
import json
import re
import subprocess

import numpy as np
import pytest

import rlrec
from rlrec.commands.inspect.distributions import BINS, distribute
from rlrec.datasets.contents import load
from rlrec.datasets.dimensions import measure
from tests.core.commands.helpers import COUNTER, ENVS, MOTLEY, PLANES, edit_manifest

pytestmark = pytest.mark.filterwarnings("ignore::rlrec.RlrecWarning")

# The report runs no script, so a page around it asks the browser what it made of it.
OBSERVER = """<iframe src="report.html" width="1200" height="900"></iframe><pre></pre><script>
onload = () => {
  const page = frames[0].document, root = page.documentElement;
  document.querySelector("pre").textContent = JSON.stringify({
    title: page.title,
    text: page.body.textContent,
    tags: [...new Set([...page.querySelectorAll("*")].map(each => each.localName))],
    images: [...page.images].map(each => [each.src.slice(0, 5), each.naturalWidth, each.alt]),
    sources: [...page.querySelector("#returns tr").cells].map(cell => {
      const range = page.createRange();
      range.selectNodeContents(cell);
      return [cell.textContent, range.getClientRects().length];
    }),
    scrolls: [...page.querySelectorAll(".scroll")].some(e => e.scrollWidth > e.clientWidth),
    overflows: root.scrollWidth > root.clientWidth,
  });
};
</script>"""


def in_browser(dataset, folder):
    rlrec.inspect(dataset, html=folder / "report.html")
    (folder / "observer.html").write_text(OBSERVER)
    flags = "--headless --no-sandbox --disable-gpu --disable-background-networking --no-first-run"
    command = [
        "chromium", *flags.split(), f"--user-data-dir={folder / 'profile'}",
        "--allow-file-access-from-files", "--dump-dom", (folder / "observer.html").as_uri(),
    ]  # fmt: skip
    dom = subprocess.run(command, capture_output=True, text=True, check=True, timeout=90).stdout
    seen = json.loads(html.unescape(re.search("<pre>(.*?)</pre>", dom, re.S)[1]))
    assert seen["images"]
    assert all(scheme == "data:" and width for scheme, width, _ in seen["images"])
    assert not {"script", "link", "iframe", "a"} & set(seen["tags"])
    assert not seen["overflows"]
    return seen


def test_markup_stays_text(tmp_path):
    key = "<img src=x onerror=alert(1)><marquee>&amp;"
    name = "</title></h1><script>document.title='run'</script><marquee>"
    path = tmp_path / "<marquee>.h5"
    rlrec.collect(MOTLEY, path, episodes=9, env_args={"key": key}, meta={"</pre><marquee>": 1})

    def rename(manifest):
        manifest["sources"][0]["recipe"]["env"] = name
        manifest["sources"][0]["policy"]["name"] = '"><marquee>'

    edit_manifest(path, rename)
    seen = in_browser(path, tmp_path)
    assert "marquee" not in seen["tags"]
    assert seen["title"].endswith(name)
    for text in (f"infos/{key}", name, '"><marquee>', "</pre><marquee>"):
        assert text in seen["text"]


def test_the_table_of_sources_can_be_read(tmp_path):
    path = tmp_path / "a.h5"
    rlrec.collect("CartPole-v1", path, episodes=4, policy=["random", "heuristic"]).close()

    def rename(manifest):
        manifest["sources"][1]["policy"]["name"] = "runs/" + "long_name_" * 12 + "model.zip"

    edit_manifest(path, rename)
    seen = in_browser(path, tmp_path)
    lines = dict(seen["sources"])
    assert all(count <= len(heading.split()) for heading, count in lines.items())
    assert "policy" in lines and not {"task", "success"} & lines.keys()
    assert not seen["scrolls"]


def test_frames_of_two_planes(tmp_path):
    seen = in_browser(rlrec.collect(PLANES, tmp_path / "p.zarr", episodes=2), tmp_path)
    assert ["data:", 128, "episode 1, step 3"] in seen["images"]
    for title in ("Returns and lengths", "Frames", "Distributions", "Columns", "Recipe"):
        assert title in seen["text"]


@pytest.mark.parametrize(
    ("env", "options", "expected"),
    [
        (COUNTER, {"env_args": {"trait": "nan"}}, "observations has NaN or infinity at [1]"),
        (COUNTER, {"env_args": {"trait": "outside"}}, "outside its space in 4 rows"),
        (COUNTER, {"env_args": {"trait": "vector"}}, "observations is constant at [1]"),
        ("MountainCarContinuous-v0", {"action_noise": 9}, "actions is saturated at [0]"),
        (PLANES, {"policy": lambda observation: 1}, "3 of 4 equal an earlier one"),
        ("Pendulum-v1", {"policy": f"{ENVS}:full_throttle"}, None),
    ],
)
def test_warnings(tmp_path, env, options, expected):
    dataset = rlrec.collect(env, tmp_path / "d.h5", episodes=4, max_episode_steps=50, **options)
    warnings = rlrec.inspect(dataset, html=tmp_path / "r.html")["html"]["warnings"]
    if expected is None:
        assert warnings == []
    else:
        assert expected in " ".join(warnings)
        assert expected in (tmp_path / "r.html").read_text()


def test_histograms_equal_numpys(tmp_path):
    dataset = rlrec.collect("Acrobot-v1", tmp_path / "d.h5", steps=300)
    contents, silent = load(dataset.path), lambda *_: None
    found = distribute(contents, measure(contents.view, silent), silent)
    for counts, values in zip(found["observations"].counts, dataset.column("observations").T):
        assert counts.tolist() == np.histogram(values.astype(float), BINS)[0].tolist()
    assert (
        found["actions"].counts[0, :3].tolist() == np.bincount(dataset.column("actions")).tolist()
    )
