"""The guide to cleaning, from a dataset that LeRobot wrote to one that it loads."""

import itertools

import numpy as np
from lerobot.datasets.lerobot_dataset import LeRobotDataset

from tests.support import robot
from tests.support.pages import run_page

# The Hub is out of reach, and the guide to publishing tests an upload. The person at the viewer
# drops episode 1, and gives the start of episode 2 a task.
STAND_INS = r"""
hf() { echo "hf $*"; }
rlrec() {
    [[ $1 == view ]] || { command rlrec "$@"; return; }
    coproc viewer { exec rlrec "$@" --port 0; }
    read -r url <&"${viewer[0]}"
    python mark.py "$url"
    kill "$viewer_PID"
}
"""
MARK = """
import json, sys, urllib.request
marks = {1: {"verdict": "drop"}, 2: {"tasks": [{"start": 0, "stop": 5, "task": "reach"}]}}
for episode, mark in marks.items():
    url = f"{sys.argv[1]}api/episodes/{episode}/mark"
    urllib.request.urlopen(urllib.request.Request(url, json.dumps(mark).encode(), method="PUT"))
"""
WAIT, MOVE, SHAKY = 12, 30, 3


def write_demonstrations(root):
    """Writes six episodes that wait, move and wait again. One is shaky."""
    joints = {"dtype": "float32", "shape": (3,), "names": ["pan", "lift", "gripper"]}
    camera = {"dtype": "video", "shape": (48, 64, 3), "names": ["height", "width", "channels"]}
    features = {"observation.state": joints, "action": joints, "observation.images.top": camera}
    writer, rng = LeRobotDataset.create("local/demos", 30, features, root), np.random.default_rng(0)
    for episode in range(6):
        path = np.linspace(*rng.uniform(-90, 90, (2, 3)), MOVE + 1)
        path[1:-1] += rng.normal(0, 3, (MOVE - 1, 3)) * (episode == SHAKY)
        states = np.pad(path, ((WAIT, WAIT), (0, 0)), "edge").astype(np.float32)
        for t, (state, target) in enumerate(itertools.pairwise(states)):
            frame = {"observation.state": state, "action": target, "task": "pick up the cube"}
            writer.add_frame(
                frame | {"observation.images.top": robot.picture((48, 64), episode, t)}
            )
        writer.save_episode(parallel_encoding=False)
    writer.finalize()
    return LeRobotDataset("local/demos", root=root, video_backend="pyav")


def test_the_guide_to_cleaning(tmp_path):
    raw = write_demonstrations(tmp_path / "demos")
    (tmp_path / "mark.py").write_text(MARK)
    assert "hf upload my-lab/pick-clean pick-clean" in run_page(
        "guides/cleaning", tmp_path, STAND_INS
    )
    clean = LeRobotDataset("local/clean", root=tmp_path / "pick-clean", video_backend="pyav")
    assert (clean.num_episodes, len(clean), clean.fps) == (4, 4 * MOVE, 30)
    assert clean.features["action"]["names"] == ["pan", "lift", "gripper"]
    for place, episode in enumerate([0, 2, 4, 5]):
        for t in (0, MOVE - 1):
            new, old = clean[place * MOVE + t], raw[episode * (2 * WAIT + MOVE) + WAIT + t]
            assert new["action"].tolist() == old["action"].tolist()
            assert new["task"] == ("reach" if (episode, t) == (2, 0) else "pick up the cube")
            frames = (each["observation.images.top"] for each in (new, old))
            assert (next(frames) - next(frames)).abs().mean() < 0.02
    assert "license: apache-2.0" in (tmp_path / "pick-clean/README.md").read_text()
