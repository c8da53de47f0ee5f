"""An option is declared once, and all else that knows of it follows."""

import dataclasses
import inspect
import json

import pytest

import rlrec
from rlrec.base.checks import as_tuple
from rlrec.cli.record import collect
from rlrec.options.declare import PAIRS, options_of
from rlrec.options.recipe import Recipe
from rlrec.options.run import CollectOptions
from rlrec.options.sources import SOURCES, SWEEP
from rlrec.options.stored import recipe_from_json, recipe_to_json
from tests.support.shell import run

OPTIONS = options_of(CollectOptions)


def test_the_signature_of_collect_has_each_declared_option_with_its_default():
    parameters = dict(inspect.signature(rlrec.collect).parameters)
    del parameters["progress"]
    assert parameters.keys() == {option.name for option in OPTIONS}
    for option in OPTIONS:
        given = parameters[option.name].default
        if given is not inspect.Parameter.empty:
            assert as_tuple(given) == as_tuple(option.default), option.name


def test_the_flags_of_the_first_release_are_all_there():
    released = """-o --output --episodes --steps --seed --env-arg --reset-option --wrapper
    --max-episode-steps --action-repeat --preset --preset-arg --pixels --pixel-size --sim-state
    --strict --max-failures --policy --weights --stochastic --epsilon --action-noise --vecnormalize
    --trust-checkpoint --filter --no-infos --meta --compression --resume --overwrite --config
    --workers --num-envs --episode-timeout --shard --ray --vector --autoreset-mode --json --debug"""
    assert set(released.split()) <= {flag for each in collect.params for flag in each.opts}


@pytest.mark.parametrize("option", OPTIONS, ids=lambda option: option.name)
def test_a_recipe_file_takes_an_option_by_its_name_and_by_its_flag(option, tmp_path):
    value = "{epsilon = 1}" if option.kind in (PAIRS, SWEEP) else "'1'"
    value = "[]" if option.kind is SOURCES else value
    value = "true" if option.kind.word_type is bool else value
    for key in (option.name, option.flag):
        (tmp_path / "r.toml").write_text(f"{key} = {value}")
        assert list(rlrec.read_recipe(tmp_path / "r.toml")) == [option.name]


def test_only_options_of_the_recipe_reach_the_manifests_recipe(out):
    dataset = rlrec.collect(
        "CartPole-v1", out, episodes=2, epsilon=0.5, infos=False, strict=True, num_envs=2
    )
    recipe = dataset.manifest["sources"][0]["recipe"]
    assert recipe == {
        "env": "CartPole-v1", "policy": ["random"], "epsilon": 0.5, "infos": False, "seed": 0,
    }  # fmt: skip
    assert recipe.keys() <= {field.name for field in dataclasses.fields(Recipe)}


def test_a_recipe_comes_back_from_its_json_with_the_same_values_and_types():
    recipe = Recipe(
        env="Pendulum-v1", env_args={"g": 2.0, "size": (3, 4)}, wrappers=("a:B",), pixels=True,
        pixel_size="64", policy=("random", "heuristic"), weights=(1, 3), ended=("truncated",),
        success=False, filters=("resize:8",), infos=True, seed=2**63 + 1,
    )  # fmt: skip
    stored = recipe_from_json(json.loads(json.dumps(recipe_to_json(recipe))))
    for option in options_of(Recipe):
        assert repr(getattr(stored, option.name)) == repr(getattr(recipe, option.name))
    assert (stored.run_seed, stored.lanes) == (2**63 + 1, 0)


def test_a_flag_that_takes_one_value_and_is_given_twice_warns(tmp_path):
    out = tmp_path / "a.h5"
    twice = "--epsilon", 0.1, "--epsilon", 0.5, "--meta", "a=1", "--meta", "b=2"
    done = run("collect", "CartPole-v1", "--episodes", 2, "-o", out, *twice, "--strict", "--strict")
    assert done.stderr == "Warning: --epsilon is given 2 times. The last counts.\n"
    assert rlrec.open(out).manifest["sources"][0]["recipe"]["epsilon"] == 0.5
    done = run("select", out, "-o", tmp_path / "b.h5", "-o", tmp_path / "c.h5")
    assert "--output is given 2 times" in done.stderr
