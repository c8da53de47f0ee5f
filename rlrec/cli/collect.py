"""`rlrec collect`."""

from typing import Any

import click
from click.core import ParameterSource

import rlrec
from rlrec.base.errors import UsageError
from rlrec.base.types import Progress
from rlrec.cli.command import command
from rlrec.cli.flags import flags
from rlrec.cli.help import Command
from rlrec.cli.summary import summary_of, written
from rlrec.commands.results import DatasetSummary
from rlrec.options.declare import PAIRS, options_of
from rlrec.options.run import CollectOptions
from rlrec.options.sources import SWEEP

_EXAMPLES = {
    "Record a random policy": "rlrec collect CartPole-v1 --episodes 100 -o random.h5",
    "Record a built-in controller with noise, on all cores": (
        "rlrec collect CartPole-v1 --policy heuristic --epsilon 0.1 --steps 5000 --workers auto "
        "-o good.h5"
    ),
    "Go on until 20 episodes qualify, and from where a killed run stopped": (
        "rlrec collect CartPole-v1 --episodes 20 --min-return 40 --resume -o long.zarr"
    ),
}
_GROUPS = {
    "How much to record": "--episodes --steps --seed --config",
    "Output": (
        "--output --resume --allow-changes --overwrite --compression --filter --no-infos --meta "
        "--strict"
    ),
    "Policy": (
        "--policy --weights --stochastic --epsilon --action-noise --squashed --vecnormalize "
        "--trust-checkpoint --device"
    ),
    "Environment": (
        "--env-arg --wrapper --max-episode-steps --action-repeat --reset-option "
        "--reset-options-from --sim-state"
    ),
    "Pixels": "--preset --preset-arg --pixels --camera --depth --pixel-size --fast-frames",
    "Which episodes to keep": (
        "--success --min-return --max-return --min-length --max-length --ended --where "
        "--end-on-success --max-attempts"
    ),
    "Tasks and sweeps": "--task --task-from --sweep --episodes-per-source",
    "Speed and clusters": (
        "--workers --num-envs --vector --autoreset-mode --shards --shard --store --ray"
    ),
    "Failing episodes": "--max-failures --episode-timeout",
}
_OPTIONS = {each.name: each for each in options_of(CollectOptions)}


@click.command(cls=Command, examples=_EXAMPLES, groups=_GROUPS)
@click.argument("env", required=False)
@flags([each for each in _OPTIONS.values() if each.name not in ("env", "sources")])
@click.option(
    "--config", metavar="RECIPE.toml", help="Take options from a file. Flags override it."
)
@command(written)
def collect(progress: Progress, config: str | None, **words: Any) -> DatasetSummary:
    """Record a policy in an environment.

    ENV is a registered id, module:id, or file.py:name for a class or factory. That can give a
    PettingZoo parallel environment.
    """
    source_of = click.get_current_context().get_parameter_source
    given = {
        name: option.kind.parse(words[name], option.flag)
        for name, option in _OPTIONS.items()
        if name in words and source_of(name) is not ParameterSource.DEFAULT
    }
    if config is not None:
        given = _overridden(rlrec.read_recipe(config), given)
    for name, usage in (("env", "an environment, as in CartPole-v1"), ("output", "-o OUT")):
        if name not in given:
            raise UsageError(f"Give {usage}. `rlrec collect --help` lists the options.")
    return summary_of(rlrec.collect(**given, progress=progress))


def _overridden(recipe: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """A flag replaces the recipe's setting, and a K=V flag its one key."""
    if given.keys() & {"episodes", "steps"}:
        given = {"episodes": None, "steps": None} | given
    if given.keys() & {"task", "task_from"}:
        given = {"task": None, "task_from": None} | given
    if "policy" in given:
        given = {"weights": None, "vecnormalize": None} | given
    pairs = [name for name in given if _OPTIONS[name].kind in (PAIRS, SWEEP)]
    return recipe | given | {name: recipe.get(name, {}) | given[name] for name in pairs}
