"""No credential is stored, and nothing that is published names a folder outside the working one."""

import json
import os
import zipfile
from pathlib import Path

import gymnasium
import h5py
import pytest

import rlrec
from rlrec.base.private_paths import as_published, as_stored
from tests.core.commands.helpers import edit_manifest
from tests.support.shell import run

KEY, PASSWORD = "k3y-0f-the-lab", "pa55/w@rd"
URL = f"https://alice:{PASSWORD}@sim.example/v1"
REMOTE = f"""
import gymnasium

def make(api_key, url, table):
    assert (api_key, url) == ({KEY!r}, {URL!r}), "not allowed"
    open(table).close()
    return gymnasium.make("CartPole-v1")

def signed(env, token, level=0):
    assert token == {KEY!r}
    return env

def act(observation, rng):
    if rng.random() < 0.02:
        raise ConnectionError("the server turned down {KEY}, says " + __file__)
    return int(rng.integers(2))
"""
GIVEN = {"api_key": KEY, "url": URL, "token": KEY}
FORMATS = {
    "minari": "remote-v0", "d4rl": "a.hdf5", "d3rlpy": "b.h5", "npz": "a.npz", "dreamer": "dreamer",
    "torchrl": "torchrl", "robomimic": "c.hdf5", "diffusion-policy": "a.zarr",
}  # fmt: skip

pytestmark = pytest.mark.filterwarnings("ignore::rlrec.RlrecWarning")


@pytest.fixture
def recipe(tmp_path, monkeypatch):
    home = tmp_path / "alices-home"
    (folder := home / "private lab").mkdir(parents=True)
    (folder / "remote.py").write_text(REMOTE)
    (folder / "table.txt").touch()
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(home))
    return {
        "env": f"{folder}/remote.py:make",
        "env_args": {"api_key": KEY, "url": URL, "table": f"{folder}/table.txt"},
        "wrappers": [f"{folder}/remote.py:signed(token={KEY!r}, level=2)"],
        "policy": f"{folder}/remote.py:act",
        "meta": {"wandb_token": KEY, "log": f"{folder}/log.txt"},
        "max_failures": 20,
    }


def all_text(path):
    """Returns the content of a file or folder, with archives unpacked and NumPy's text decoded."""
    found = b""
    for file in filter(Path.is_file, [Path(path), *Path(path).rglob("*")]):
        found += file.read_bytes()
        if zipfile.is_zipfile(file):
            with zipfile.ZipFile(file) as archive:
                found += b"".join(map(archive.read, archive.namelist()))
    return found.replace(b"\0", b"").decode("latin-1")


def assert_names_none(path, *words):
    text = all_text(path)
    assert [word for word in (KEY, PASSWORD, "alices-home", *words) if word in text] == []


@pytest.mark.parametrize("options", [{}, {"workers": 2}, {"shards": 2}], ids=str)
def test_a_dataset_holds_no_credential_and_does_not_name_the_home(recipe, options):
    output = Path("out" if "shards" in options else "out.h5").absolute()
    dataset = rlrec.collect(output=output, episodes=10, **recipe, **options)
    assert "turned down <hidden>, says ~" in rlrec.inspect(dataset)["failures"][0]["error"]
    assert dataset.manifest["sources"][0]["recipe"]["env"] == "~/private lab/remote.py:make"
    assert_names_none(output)
    rlrec.collect(output=output, episodes=10, resume=True, **recipe, **options)
    assert_names_none(rlrec.select(output, "part.h5", episodes="0:2").path, os.getcwd())


@pytest.mark.slow
def test_what_makes_the_environment_again_asks_for_the_credentials_and_takes_them(recipe):
    dataset = rlrec.collect(output="a.h5", episodes=4, **recipe)
    asked = "lacks api_key, url, token.*--env-arg api_key=... --env-arg url=..."
    with pytest.raises(rlrec.RlrecError, match=asked):
        dataset.make_env(trust_code=True)
    assert "--env-arg api_key" in run("verify", "a.h5", "--replay", "--trust-code", status=1).stdout
    given = [word for name, value in GIVEN.items() for word in ("--env-arg", f"{name}={value}")]
    run("verify", "a.h5", "--replay", "--trust-code", *given)
    run("replay", "a.h5", "-o", "b.h5", "--trust-code", *given)
    assert_names_none("b.h5")
    start, _ = dataset.make_env(trust_code=True, env_args=GIVEN).reset(seed=dataset[0].seed)
    assert start.tolist() == dataset[0].observations[0].tolist()
    with pytest.raises(rlrec.UsageError, match="table is not one"):
        dataset.make_env(trust_code=True, env_args=GIVEN | {"table": "other.txt"})
    Path("again.toml").write_text(rlrec.recipe_of(dataset))
    assert (
        "lacks api_key" in run("collect", "--config", "again.toml", "-o", "c.h5", status=1).stderr
    )


def test_a_resume_takes_a_renewed_key_and_says_when_it_has_none(tmp_path):
    def make(api_key=None):
        return gymnasium.make("CartPole-v1")

    for episodes, key in enumerate(("first-key", "second-key"), 1):
        options = {"episodes": episodes, "env_args": {"api_key": key}, "resume": True}
        assert len(rlrec.collect(make, tmp_path / "a.h5", **options)) == episodes
    with pytest.raises(rlrec.RlrecError, match="a credential that --env-arg must give"):
        rlrec.collect(make, tmp_path / "a.h5", episodes=3, resume=True)


@pytest.fixture
def older(recipe):
    """A dataset that holds credentials and private paths, as rlrec 0.2 stored them."""
    rlrec.collect(output="old.h5", episodes=4, **recipe)

    def as_it_was(manifest):
        (source,) = manifest["sources"]
        source["recipe"] |= {key: recipe[key] for key in ("env", "env_args", "wrappers")}
        source["recipe"]["policy"], source["policy"]["name"] = [recipe["policy"]], recipe["policy"]
        manifest.update(format_version=2, meta=recipe["meta"])

    edit_manifest("old.h5", as_it_was)
    return os.path.abspath("old.h5")


def test_an_older_dataset_still_replays_and_hands_nothing_private_on(older):
    assert rlrec.verify(older, replay=True, trust_code=True)["ok"]
    assert KEY not in json.dumps(rlrec.inspect(older)) + rlrec.recipe_of(older)
    rlrec.concat(older, "new/joined.zarr")
    rlrec.transform(older, "new/noted.h5", meta={"license": "mit"})
    rlrec.replay(older, "new/replayed.h5", trust_code=True)
    assert_names_none("new")
    rlrec.inspect(older, card="public/README.md")
    rlrec.pad(older, "public/batch.npz")
    for name, output in FORMATS.items():
        rlrec.export(older, f"public/{output}", format=name, trust_code=True)
    assert_names_none("public", "private lab", os.path.dirname(os.getcwd()))
    assert "remote.py:make" in Path("public/README.md").read_text()


def test_reset_options_lose_their_credentials_too(tmp_path):
    with rlrec.Recorder(gymnasium.make("CartPole-v1"), tmp_path / "a.h5") as env:
        env.reset(seed=0, options={"low": 0.0, "password": PASSWORD})
        env.step(0)
    with h5py.File(tmp_path / "a.h5") as file:
        stored = json.loads(file["episodes/reset_options"][0])
    assert stored == {"low": 0.0, "password": "<hidden>"}
    assert "lacks password" in rlrec.verify(tmp_path / "a.h5", replay=True)["problems"][0]
    assert rlrec.verify(tmp_path / "a.h5", replay=True, env_args={"password": PASSWORD})["ok"]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("apiKey", "abc"), ("HF_TOKEN", "abc"), ("db_password", 1234), ("client-secret", "abc"),
        ("headers", {"Authorization": "Basic abc"}), ("auth", ["me", "abc"]),
        ("url", "wss://h/x?a=1&access_token=abc"), ("dsn", "Server=h;Password=abc;"),
        ("blob", "https://h/c?sv=1&sig=abc"), ("argv", ["--api-key", "abc"]),
        ("cmd", "train.py --api-key abc --lr 3"), ("header", "Authorization: Basic abcabc1234"),
        ("yaml", "lr: 3\n  password: abc"), ("db_pass", "abc"), ("hftoken", "abc"),
        ("openai_key", "abc"), ("note", "sk-proj-" + "abc1" * 9), ("by_url", {"ws://me:abc@h": 1}),
        ("service_key", "abc45678-abc1-abc1-abc1-abc456789abc"),
        ("model", "hf_" + "abc" * 11), ("wandb_key", "abc1" * 10), ("spec", '{"token": "abc"}'),
    ],
)  # fmt: skip
def test_credentials_are_told_by_their_names_and_shapes(name, value):
    stored = json.dumps(as_stored({"env_args": {name: value}}))
    assert "<hidden>" in stored and "abc" not in stored and "1234" not in stored


def test_ordinary_arguments_stay_as_they_are():
    arguments = {
        "max_tokens": 9, "eos_token": "</s>", "key": "red", "obs_key": "state", "secret": 7,
        "has_password": False, "author": "Ada", "topic": "/camera/rgb", "prim": "/World/Robot",
        "sort_key": "episode_return_top_10_percent_v2", "name": "sk-learn-baseline-for-cartpole",
        "cmd": "train.py --auth --lr 3", "render_pass": "depth",
        "url": "http://host:8080/a@b", "task": "take the token: a red one / or two",
    }  # fmt: skip
    assert as_published({"env_args": arguments}) == {"env_args": arguments}


def test_a_path_that_is_a_key_is_changed_too_and_no_note_is_lost(recipe):
    sizes = {str(Path.home() / folder / "k.csv"): size for size, folder in enumerate("ab")}
    dataset = rlrec.collect("CartPole-v1", "a.h5", episodes=1, meta={"sizes": sizes})
    assert_names_none("a.h5")
    assert as_published(dataset.meta) == {"sizes": {"<hidden>/k.csv": 0, "<hidden>/k.csv (2)": 1}}


def test_the_printed_recipe_finds_a_file_in_the_home_folder(recipe):
    dataset = rlrec.collect(output="a.h5", episodes=4, **recipe)
    Path("again.toml").write_text(rlrec.recipe_of(dataset))
    again = rlrec.read_recipe("again.toml")
    again["env_args"] |= {"api_key": KEY, "url": URL}
    again["wrappers"] = recipe["wrappers"]
    assert rlrec.collect(output="b.h5", **again).digest == dataset.digest
