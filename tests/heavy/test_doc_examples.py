"""The examples in the docs run as they are written.

The guides to CI, clusters, offline RL and robots have test files of their own.
"""

import base64
import itertools
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import ale_py
import gymnasium
import numpy as np
import pytest
from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.vec_env import VecFrameStack

import rlrec
from tests.support.pages import run_page


@pytest.mark.parametrize(
    "name",
    [
        "collect",
        "exploration",
        "scripts",
        "evaluation",
        "corrections",
        "durability",
        "editing",
        "format",
        "python",
        "training",
        "costs",
        "demonstrations",
        "agents",
        "robots",
        "simulators",
    ],
)
def test_a_page(name, tmp_path):
    run_page(name, tmp_path)


def test_a_recipe_can_be_printed_and_used_again(tmp_path):
    run_page("batch-jobs", tmp_path)
    assert rlrec.open(tmp_path / "mixed.h5").digest == rlrec.open(tmp_path / "again.zarr").digest


def test_the_clone_in_the_guide_to_dagger_improves(tmp_path):
    run_page("guides/dagger", tmp_path)
    tests = [tmp_path / f"test{round_}.h5" for round_ in (0, 1, 3)]
    for before, after in itertools.pairwise(tests):
        assert rlrec.inspect(before, after)["differences"][0]["returns"]["interval"][0] > 200
    assert rlrec.open(tests[-1]).returns.mean() > -200


def save_a_dqn_as_the_zoo_does(root, game):
    """Saves an untrained DQN with the wrappers, settings and folders of the RL Zoo's agents."""
    folder = root / "dqn" / f"{game}_1"
    (folder / game).mkdir(parents=True)
    (folder / game / "config.yml").write_text(
        "env_wrapper: [stable_baselines3.common.atari_wrappers.AtariWrapper]\nframe_stack: 4\n"
    )
    gymnasium.register_envs(ale_py)
    env = VecFrameStack(make_atari_env(game), 4)
    DQN("CnnPolicy", env, buffer_size=1, seed=0).save(folder / f"{game}.zip")
    env.close()


def test_the_guide_to_a_world_model(tmp_path):
    save_a_dqn_as_the_zoo_does(tmp_path, "BreakoutNoFrameskip-v4")
    assert "(16, 51, 64, 64, 3) (16, 50)" in run_page("guides/world-model", tmp_path)
    dataset = rlrec.open(tmp_path / "breakout.zarr")
    trained = rlrec.open(tmp_path / "trained.zarr")
    assert trained.observation_space == dataset.observation_space
    assert trained.manifest["sources"][0]["policy"]["name"] == "dqn/BreakoutNoFrameskip-v4_1"
    train, held_out = (sorted(tmp_path.glob(f"{name}_eps/*.npz")) for name in ("train", "eval"))
    assert len(train) + len(held_out) == len(dataset) and 0 < len(held_out) < len(train)
    first = rlrec.open(tmp_path / "train.zarr")[0]
    assert np.array_equal(np.load(train[0])["image"][:-1], first.observations[:, 0])


class Hub(BaseHTTPRequestHandler):
    """A stand-in for the Hugging Face Hub, which saves uploads in its server's `folder`."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        url = f"http://{self.headers['Host']}/datasets/my-lab/cart"
        answer = {"url": url, "commitUrl": f"{url}/commit/{'a' * 40}", "commitOid": "a" * 40}
        if "/preupload/" in self.path:
            how = {"uploadMode": "regular", "shouldIgnore": False}
            answer = {"files": [{"path": each["path"]} | how for each in json.loads(body)["files"]]}
        elif self.path.startswith("/api/datasets/my-lab/cart/commit/"):
            for line in map(json.loads, body.splitlines()):
                if line["key"] == "file":
                    content = base64.b64decode(line["value"]["content"])
                    (self.server.folder / line["value"]["path"]).write_bytes(content)
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())


def test_the_guide_to_publishing(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        hub.folder = tmp_path / "hub"
        hub.folder.mkdir()
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        printed = run_page(
            "guides/publishing",
            tmp_path,
            HF_ENDPOINT=f"http://127.0.0.1:{hub.server_port}",
            HF_HOME=str(tmp_path / "home"),
            HF_TOKEN="none",
            HF_HUB_DISABLE_TELEMETRY="1",
            HF_HUB_DISABLE_UPDATE_CHECK="1",
            HF_HUB_DISABLE_XET="1",
        )
        hub.shutdown()
    assert "raw.h5 needs cleaning" in printed
    assert sorted(each.name for each in hub.folder.iterdir()) == ["README.md", "cart.h5"]
    assert "license: cc-by-4.0" in (hub.folder / "README.md").read_text()
    checked = rlrec.verify(hub.folder / "cart.h5", digest=rlrec.open(tmp_path / "clean.h5").digest)
    assert (checked["ok"], checked["episodes"]) == (True, 10)
