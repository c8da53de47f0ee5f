"""`rlrec collect`."""

from typing import Any

import click
from click.core import ParameterSource

import rlrec
from rlrec.base.errors import UsageError
from rlrec.base.progress import Progress
from rlrec.cli.command import command
from rlrec.cli.flags import Command, flags
from rlrec.cli.summary import summary_of, written
from rlrec.commands.results import DatasetSummary
from rlrec.options.declare import PAIRS, options_of
from rlrec.options.run import CollectOptions
from rlrec.options.sources import SWEEP

_OPTIONS = {each.name: each for each in options_of(CollectOptions)}


@click.command(cls=Command)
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
