"""huggingface_hub against a local server that holds a Zoo agent as its Hub repository does."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import numpy as np
import onnx
import pytest
from huggingface_hub import constants

from rlrec.base.errors import RlrecError
from rlrec.policies.checkpoints.load import locate
from tests.core.policies.helpers import decide, policy_for, task_of
from tests.heavy.policies.test_exported import OBSERVATIONS, Heads, export
from tests.heavy.policies.zoo import REFERENCE, ZOO

COMMIT, PULL_COMMIT = "a" * 40, "b" * 40
RUN = ZOO / "ppo" / "Acrobot-v1_1"
AGENT = {
    "ppo-Acrobot-v1.zip": (RUN / "Acrobot-v1.zip").read_bytes(),
    "config.yml": (RUN / "Acrobot-v1" / "config.yml").read_bytes(),
    "vec_normalize.pkl": (RUN / "Acrobot-v1" / "vecnormalize.pkl").read_bytes(),
    "train_eval_metrics.zip": b"metrics",
    "replay.mp4": b"video",
}
LEROBOT = {
    "config.json": b'{"input_features": {}}',
    "model.safetensors": b"weights",
    "policy_preprocessor.json": b"{}",
    "policy_preprocessor_step_3_normalizer_processor.safetensors": b"statistics",
    "policy_postprocessor.json": b"{ }",
}
REPOSITORIES = {
    "lab/act": {**LEROBOT, "replay.mp4": b"video"},
    "lab/run": {f"{step}/{name}": each for name, each in LEROBOT.items() for step in (10, 20)},
    "zoo/agent": AGENT,
    "zoo/nested": {f"runs/1/{name}": content for name, content in AGENT.items()},
    "zoo/proposed@pull": AGENT,
    "datasets/zoo/runs": AGENT,
    "zoo/two": {**AGENT, "other.zip": b"other"},
    "zoo/bare": {name: content for name, content in AGENT.items() if "normalize" not in name},
}
ACROBOT = task_of("Acrobot-v1")


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        kind, name, rest = re.fullmatch(
            r"(?:/api)?(?:/models)?/(datasets/)?(\w+/\w+)/?(.*)", path
        ).groups()
        pull, rest = "@pull" * ("refs/pr/1" in rest), rest.replace("refs/pr/1", "pull").split("/")
        commit = PULL_COMMIT if pull or PULL_COMMIT in rest else COMMIT
        files = REPOSITORIES.get(f"{kind or ''}{name}{'@pull' * (commit == PULL_COMMIT)}")
        if files is None:
            return self.answer(404, b"", {"X-Error-Code": "RepoNotFound"})
        if rest[:1] == ["resolve"]:
            content = files["/".join(rest[2:])]
            return self.answer(200, content, {"X-Repo-Commit": commit, "ETag": oid(content)})
        if rest[:1] == ["tree"]:
            facts = [
                {"type": "file", "path": name, "size": len(content), "oid": oid(content)}
                for name, content in files.items()
            ]
        else:
            siblings = [{"rfilename": name} for name in files]
            facts = {"id": name, "sha": commit, "siblings": siblings}
        return self.answer(200, json.dumps(facts).encode(), {})

    do_HEAD = do_GET

    def answer(self, status, content, headers):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(content)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    def log_message(self, *arguments):
        pass


def oid(content):
    return hashlib.sha1(content).hexdigest()


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    address = f"http://127.0.0.1:{server.server_port}"
    template = address + "/{repo_id}/resolve/{revision}/{filename}"
    # What HF_ENDPOINT and the like would have set when the library was imported.
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    yield
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize(
    "spec",
    [
        "hf://zoo/agent",
        f"hf://zoo/agent@{COMMIT}",
        "hf://zoo/proposed@refs/pr/1",
        "hf://zoo/proposed@refs/pr/1/ppo-Acrobot-v1.zip",
        "hf://zoo/proposed@refs%2Fpr%2F1",
        "hf://datasets/zoo/runs/ppo-Acrobot-v1.zip",
        "hf://zoo/two/ppo-Acrobot-v1.zip",
        "hf://zoo/nested@main/runs/1/ppo-Acrobot-v1.zip",
    ],
)
def test_an_agent_comes_with_its_statistics_and_then_from_the_cache(spec, tmp_path, monkeypatch):
    reference = REFERENCE["ppo/Acrobot-v1"]
    for offline in (False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
        got = decide(policy_for(spec, ACROBOT), np.float32(reference["observations"]))
        np.testing.assert_allclose(
            got["values"] / 19.460573, np.ravel(reference["values"]), atol=1e-5
        )
    fetched = {path.name for path in tmp_path.glob("*/snapshots/**/*.*")}
    assert fetched == {"ppo-Acrobot-v1.zip", "config.yml", "vec_normalize.pkl"}


@pytest.mark.parametrize("spec", ["hf://lab/act", "hf://lab/run/20"])
def test_a_policy_of_lerobot_comes_with_its_processors(spec, tmp_path):
    assert {path.name for path in locate(spec).parent.iterdir()} == LEROBOT.keys()
    assert len(list(tmp_path.glob("*/snapshots/**/*.*"))) == len(LEROBOT)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("hf://zoo/two", "several checkpoints: other.zip, ppo-Acrobot-v1.zip"),
        ("hf://zoo/bare", r"vec_normalize\.pkl is missing"),
        ("hf://zoo/agent/absent.zip", "has no file absent.zip"),
        ("hf://zoo/absent", "Cannot fetch hf://zoo/absent"),
    ],
)
def test_refusals(spec, message):
    with pytest.raises(RlrecError, match=message):
        policy_for(spec, ACROBOT)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "folder, spec", [("", "hf://zoo/model"), ("v1/", "hf://zoo/model/v1/m.onnx")]
)
def test_external_data_of_any_name(tmp_path, monkeypatch, folder, spec):
    path, task = export(Heads(logits=2, value=1), "onnx", tmp_path), task_of("CartPole-v1")
    expected = decide(policy_for(path, task), OBSERVATIONS)
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="w.bin", size_threshold=0)
    files = {folder + name: (tmp_path / name).read_bytes() for name in ("m.onnx", "w.bin")}
    monkeypatch.setitem(REPOSITORIES, "zoo/model", files)
    got = decide(policy_for(spec, task), OBSERVATIONS)
    np.testing.assert_array_equal(got["values"], expected["values"])
