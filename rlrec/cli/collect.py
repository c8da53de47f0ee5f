"""`rlrec collect`."""

from typing import Any

import click
from click.core import ParameterSource

import rlrec
from rlrec.base.errors import UsageError
from rlrec.base.literals import parse_pairs, parse_weights
from rlrec.base.progress import Progress
from rlrec.cli.command import Result, command
from rlrec.cli.summary import written

_PAIRS = {
    "env_args": "--env-arg",
    "reset_options": "--reset-option",
    "preset_args": "--preset-arg",
    "meta": "--meta",
}


def _flag(name: str, help: str) -> Any:
    return click.option(name, is_flag=True, help=help)


def _value(name: str, metavar: str, kind: type, help: str) -> Any:
    return click.option(name, metavar=metavar, type=kind, help=help)


def _several(name: str, key: str, metavar: str, help: str) -> Any:
    return click.option(name, key, metavar=metavar, multiple=True, help=f"{help} Repeatable.")


@click.command()
@click.argument("env", required=False)
@click.option("-o", "--output", metavar="OUT", help="Ends in .h5, .hdf5 or .zarr.")
@_value("--episodes", "N", int, "Record N episodes.")
@_value("--steps", "N", int, "Record exactly N steps, cutting the last episode.")
@_value("--seed", "N", int, "The run's seed. By default 0.")
@_several("--env-arg", "env_args", "K=V", "An argument of the environment.")
@_several("--reset-option", "reset_options", "K=V", "An option of each reset.")
@_several("--wrapper", "wrappers", "MODULE:NAME", "Wrap the environment.")
@_value("--max-episode-steps", "N", int, "The cap on an episode. 0 lifts it.")
@_value("--action-repeat", "N", int, "Take each action N times, and sum the rewards.")
@_value("--preset", "NAME", str, "atari: the standard DQN pipeline.")
@_several("--preset-arg", "preset_args", "K=V", "A setting of the preset.")
@_flag("--pixels", "Store rendered frames beside the state.")
@_value("--pixel-size", "WxH", str, "The size of those frames.")
@_flag("--sim-state", "Add MuJoCo's qpos and qvel to the infos.")
@_flag("--strict", "Make a NaN or a value out of bounds an error.")
@_value("--max-failures", "N", int, "Skip up to N episodes that raise.")
@_several(
    "--policy", "policy", "SPEC", "random (default), heuristic, file.py:name or a checkpoint."
)
@_value("--weights", "A,B", str, "The share of episodes for each policy.")
@_flag("--stochastic", "Sample from a checkpoint's own distribution.")
@_value("--epsilon", "P", float, "Take a random action with probability P.")
@_value("--action-noise", "STD", float, "Gaussian noise, as a share of half the action range.")
@_several("--vecnormalize", "vecnormalize", "FILE", "A checkpoint's observation statistics.")
@_flag("--trust-checkpoint", "Allow a checkpoint to run code when it loads.")
@_several("--filter", "filters", "SPEC", "Change what is stored.")
@click.option("--no-infos", "infos", flag_value=False, default=True, help="Store no infos.")
@_several("--meta", "meta", "K=V", "A note for the manifest.")
@click.option(
    "--compression",
    type=click.Choice(["gzip", "zstd", "none"]),
    help="By default gzip in HDF5 and zstd in Zarr.",
)
@_flag("--resume", "Go on from what OUT holds.")
@_flag("--overwrite", "Replace OUT, once the new one is whole.")
@_value("--config", "RECIPE.toml", str, "Take options from a file. Flags override it.")
@_value("--workers", "N|auto", str, "Record in N processes.")
@_value("--num-envs", "N", int, "Run N episodes side by side, for a batched policy.")
@_value("--episode-timeout", "SECONDS", float, "Count an episode that takes longer as failed.")
@_value("--shard", "I/N", str, "Record part I of N, counted from 0.")
@_value("--ray", "ADDRESS", str, "Record on a Ray cluster. 'local' starts one.")
@_flag("--vector", "Use the environment's own batched simulator.")
@click.option(
    "--autoreset-mode",
    type=click.Choice(["next-step", "same-step", "disabled"]),
    help="For a simulator that does not declare it.",
)
@command(written)
def collect(progress: Progress, **options: Any) -> Result:
    """Record a policy in an environment.

    ENV is a registered id, module:id, or file.py:name for a class or factory.
    """
    source_of = click.get_current_context().get_parameter_source
    given = {k: v for k, v in options.items() if source_of(k) is not ParameterSource.DEFAULT}
    for name in given.keys() & _PAIRS:
        given[name] = parse_pairs(given[name], _PAIRS[name])
    if "weights" in given:
        given["weights"] = parse_weights(given["weights"])
    if given.get("workers", "").isdecimal():
        given["workers"] = int(given["workers"])
    if "config" in given:
        given = _overridden(rlrec.read_recipe(given.pop("config")), given)
    for name, usage in (("env", "an environment, as in CartPole-v1"), ("output", "-o OUT")):
        if name not in given:
            raise UsageError(f"Give {usage}. `rlrec collect --help` lists the options.")
    return rlrec.inspect(rlrec.collect(**given, progress=progress))


def _overridden(recipe: dict[str, Any], flags: dict[str, Any]) -> dict[str, Any]:
    """A flag replaces the recipe's setting, and a K=V flag its one key."""
    if flags.keys() & {"episodes", "steps"}:
        flags = {"episodes": None, "steps": None} | flags
    if "policy" in flags:
        flags = {"weights": None, "vecnormalize": None} | flags
    return (
        recipe
        | flags
        | {name: recipe.get(name, {}) | flags[name] for name in flags.keys() & _PAIRS}
    )
