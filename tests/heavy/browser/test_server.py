"""Whom the server answers, and with what."""

import http.client
import json
import socket
from urllib.parse import urlsplit

import numpy as np
import pytest

import rlrec
from rlrec.commands.view import plots
from tests.core.commands.helpers import MOTLEY, VALUED
from tests.support.games import shifts
from tests.support.shell import run


@pytest.fixture(scope="module")
def pole(tmp_path_factory):
    return rlrec.collect("Pendulum-v1", tmp_path_factory.mktemp("pole") / "pole.h5", episodes=3)


@pytest.fixture
def viewer(pole, tmp_path):
    with rlrec.view(pole, marks=tmp_path / "marks.json", port=0) as running:
        yield running


def ask(viewer, path, method="GET", body=None, **headers):
    """Returns the status and the body of the answer. A relative path follows the token."""
    address = urlsplit(viewer.url)
    connection = http.client.HTTPConnection(address.hostname, address.port)
    connection.request(method, path if path[:1] == "/" else address.path + path, body, headers)
    with connection.getresponse() as response:
        return response.status, response.read()


def test_it_listens_on_loopback_with_a_new_token_each_time(viewer, pole):
    with rlrec.view(pole) as first, rlrec.view(pole) as second:
        addresses = [urlsplit(each.url) for each in (viewer, first, second)]
    assert {each.hostname for each in addresses} == {"127.0.0.1"}
    assert len({each.path for each in addresses}) == len({each.port for each in addresses}) == 3
    assert len(addresses[0].path) > 30
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", addresses[2].port))


def test_a_request_needs_the_token_and_the_pages_own_host_and_origin(viewer, tmp_path):
    port, mark = urlsplit(viewer.url).port, ("api/episodes/0/mark", "PUT", '{"verdict": "drop"}')
    for path in ("/", "/api/session", "/wrong/api/session", "/main.js", "/%C3%A9/"):
        assert ask(viewer, path)[0] == 403
    for headers in (
        {"Host": f"example.invalid:{port}"},
        {"Origin": "http://example.invalid"},
        {"Origin": f"http://127.0.0.1:{port + 1}"},
        {"Origin": "null"},
    ):
        assert ask(viewer, "", **headers)[0] == ask(viewer, *mark, **headers)[0] == 403
    assert not (tmp_path / "marks.json").exists()
    assert ask(viewer, *mark, Host="localhost:9000", Origin="http://localhost:9000")[0] == 200


def test_it_serves_no_other_file(viewer):
    assert ask(viewer, "main.js")[0] == 200
    for path in ("../server.py", "..%2Fserver.py", "types.d.ts", "pole.h5", "marks.json"):
        assert ask(viewer, path)[0] in (403, 404)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["api/episodes/3"], "There is no episode 3"),
        (["api/episodes?q=ending%3Dlate"], "terminated, truncated, unfinished"),
        (["api/episodes?sort=colour"], "no column 'colour'"),
        (["api/episodes/0/points?path=episodes/seeds"], "no column"),
        (["api/episodes/0/strips/99"], "no such frames"),
        (["api/episodes/0/mark", "PUT", '{"trim": [5, 201]}'], "its 200 steps"),
    ],
)
def test_a_bad_request_gets_its_reason(arguments, message, viewer):
    status, body = ask(viewer, *arguments)
    assert status == 400 and message in json.loads(body)["error"]


def test_a_long_plot_keeps_its_peaks(viewer, pole, monkeypatch):
    def points():
        body = ask(viewer, "api/episodes/1/points?path=observations")[1]
        return np.frombuffer(body, "<f4").reshape(-1, 3)

    np.testing.assert_array_equal(points(), pole[1].observations)
    monkeypatch.setattr(plots, "_MAX_VALUES", 120)
    runs = pole[1].observations.reshape(20, 10, 3)
    np.testing.assert_array_equal(points()[::2], runs.min(axis=1))
    np.testing.assert_array_equal(points()[1::2], runs.max(axis=1))


@pytest.mark.parametrize("options", [{"env": MOTLEY, "policy": VALUED}, {"env": shifts}])
def test_awkward_columns_and_several_agents(options, tmp_path):
    with rlrec.view(
        rlrec.collect(**options, output=tmp_path / "a.h5", episodes=3), port=0
    ) as viewer:
        plottable = json.loads(ask(viewer, "api/session")[1])["plottable"]
        paths = [f"api/episodes/1/points?path={each['path']}" for each in plottable]
        for path in ("api/episodes?sort=-task", "api/episodes/1", "api/episodes/1/steps/0", *paths):
            assert ask(viewer, path)[0] == 200, path


def test_a_drawing_gives_way_to_the_next_episode_and_can_begin_again(tmp_path):
    options = {"episodes": 2, "max_episode_steps": 50_000}
    dataset = rlrec.collect("Pendulum-v1", tmp_path / "long.h5", **options)
    with rlrec.view(dataset, port=0) as viewer:
        first, other, again = (ask(viewer, f"api/episodes/{e}/strips/1") for e in (0, 1, 0))
        assert first == again != other and other[0] == 200
        assert ask(viewer, "api/episodes/0/strips/9")[0] == 200


def test_what_is_refused_at_the_start(viewer, pole, tmp_path):
    port = urlsplit(viewer.url).port
    assert "it is in use" in run("view", pole.path, "--port", port, status=1).stderr
    ask(viewer, "api/episodes/0/mark", "PUT", '{"verdict": "drop"}')
    other = rlrec.collect("Pendulum-v1", tmp_path / "other.h5", episodes=3, seed=1)
    for marks, message in ((viewer.marks, "other data"), (other.path, "JSON"), ("no/m", "folder")):
        with pytest.raises(rlrec.RlrecError, match=message):
            rlrec.view(other, marks=marks)
