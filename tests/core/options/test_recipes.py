import shutil

import pytest

import rlrec
from tests.support.shell import ENVS, run, run_json

RECIPE = """\
env = "code/envs.py:Walk"
output = "data/walk.h5"
episodes = 4
max-episode-steps = 3
policy = 'code/envs.py:noisy_script'

[env_args]
length = 9
pause = 0
"""


@pytest.fixture
def recipe(tmp_path):
    (tmp_path / "project/code").mkdir(parents=True)
    shutil.copy(ENVS, tmp_path / "project/code")
    (tmp_path / "project/recipe.toml").write_text(RECIPE)
    return tmp_path / "project/recipe.toml"


def test_paths_are_relative_to_the_file_and_flags_override_it(recipe, tmp_path):
    arguments = "collect", "--config", "project/recipe.toml"
    assert run_json(*arguments, cwd=tmp_path)["steps"] == 12
    assert (tmp_path / "project/data/walk.h5").exists()
    summary = run_json(
        *arguments, "-o", "b.h5", "--steps", 5, "--env-arg", "length=2", cwd=tmp_path
    )
    assert (summary["episodes"], summary["steps"]) == (3, 5)
    assert summary["sources"][0]["recipe"]["env_args"] == {"length": 2, "pause": 0}


def test_a_recipe_saved_on_windows(recipe):
    expected = rlrec.read_recipe(recipe)
    text = RECIPE.replace("'code/envs", "'code\\envs").replace("\n", "\r\n")
    recipe.write_bytes(text.encode("utf-8-sig"))
    assert rlrec.read_recipe(recipe) == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"epsiodes = 3", "Did you mean episodes"),
        (b"max-episode-step = 3", "Did you mean max-episode-steps"),
        (b"env = CartPole-v1", "not valid TOML.*line 1"),
        (b'resume = "no"', "resume takes true or false"),
        (b"filter = 'grey'\nfilters = ['grey']", "sets filters twice"),
        (b'policy = "agents\\best.zip"', "single"),
        ("seed = 1".encode("utf-16"), "Save it as UTF-8"),
        (b"a = " + b"[" * 5000, "not valid TOML"),
        (b"#" * 2**21, "larger than 1 MiB"),
    ],
    ids=range(9),
)
def test_a_recipe_that_is_wrong(content, message, recipe):
    recipe.write_bytes(content)
    with pytest.raises(rlrec.UsageError, match=message):
        rlrec.read_recipe(recipe)


@pytest.mark.parametrize(
    "options",
    [
        {"env": "FrozenLake-v1", "steps": 40, "seed": 3, "infos": False,
         "meta": {'é "x"': (1, 2)},
         "env_args": {"desc": ["SF", "FG"], "map_name": None}, "filters": ["flatten"]},
        {"env": "CartPole-v1", "episodes": 9, "shard": "1/3", "policy": ["random", "heuristic"],
         "weights": [1, 2], "epsilon": 0.5, "reset_options": {"low": -0.01}},
        {"env": "CartPole-v1", "episodes": 9, "vector": True, "num_envs": 4},
    ],
)  # fmt: skip
def test_the_printed_recipe_makes_the_dataset_again(options, tmp_path):
    first = rlrec.collect(output=tmp_path / "a.h5", **options)
    (tmp_path / "again.toml").write_text(run("inspect", first.path, "--recipe").stdout)
    again = rlrec.collect(**rlrec.read_recipe(tmp_path / "again.toml"), output=tmp_path / "b.h5")
    assert again.manifest == first.manifest
