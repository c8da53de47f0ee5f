"""The commands that run environments: `collect`, `replay` and `envs`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

import rlrec
from rlrec.base.errors import UsageError
from rlrec.base.types import Keywords, Progress
from rlrec.cli import flags
from rlrec.cli.command import Command, printed_as
from rlrec.cli.summary import summary_of, written_text
from rlrec.cli.text import table
from rlrec.options.declare import PAIRS
from rlrec.options.recipe import REPLAY_CHANGES
from rlrec.options.sources import SWEEP

if TYPE_CHECKING:
    from rlrec.commands.results import DatasetSummary, EnvList


@click.command(
    cls=Command,
    examples={
        "Record a random policy": "rlrec collect CartPole-v1 --episodes 100 -o random.h5",
        "Record a built-in controller with noise, on all cores": (
            "rlrec collect CartPole-v1 --policy heuristic --epsilon 0.1 --steps 5000 "
            "--workers auto -o good.h5"
        ),
        "Record until 20 episodes have a return of 40, and continue the run if it was killed": (
            "rlrec collect CartPole-v1 --episodes 20 --min-return 40 --resume -o long.zarr"
        ),
    },
    groups={
        "How much to record": "--episodes --steps --seed --config",
        "Output": (
            "--output --resume --allow-changes --overwrite --compression --filter --no-infos "
            "--meta --strict"
        ),
        "Policy": (
            "--policy --weights --action-chunk --squashed --policy-key --vecnormalize "
            "--trust-checkpoint --device"
        ),
        "Playing yourself, with --policy human": "--controls --host --port",
        "Exploration": "--stochastic --epsilon --action-noise",
        "Corrections": (
            "--expert --expert-share --expert-when --expert-option --start-from --start-step "
            "--trust-code"
        ),
        "Environment": (
            "--env-arg --wrapper --max-episode-steps --action-repeat --cost-key --reset-option "
            "--reset-options-from --sim-state"
        ),
        "Pixels": "--preset --preset-arg --pixels --camera --depth --pixel-size --fast-frames",
        "Which episodes to keep": (
            "--success --min-return --max-return --max-cost --min-length --max-length --ended "
            "--where --end-on-success --max-attempts"
        ),
        "Tasks and sweeps": "--task --task-from --sweep --episodes-per-source",
        "Speed and clusters": (
            "--workers --num-envs --vector --autoreset-mode --shards --shard --store --ray"
        ),
        "Failing episodes": "--max-failures --episode-timeout",
    },
)
@click.argument("env", required=False)
@flags.of_collect(*(flags.COLLECT_OPTIONS.keys() - {"env", "sources"}))
@click.option(
    "--config", metavar="RECIPE.toml", help="Take options from a TOML file. Flags override it."
)
@printed_as(written_text)
def collect(progress: Progress, config: str | None, **words: Any) -> DatasetSummary:
    """Record a policy in an environment.

    ENV is a registered id such as CartPole-v1, module:id, or file.py:name for a class or function
    that makes a Gymnasium or PettingZoo parallel environment.
    """
    source_of = click.get_current_context().get_parameter_source
    given = {
        name: option.kind.parse(words[name], option.flag)
        for name, option in flags.COLLECT_OPTIONS.items()
        if name in words and source_of(name) is not ParameterSource.DEFAULT
    }
    if config is not None:
        given = _override_recipe(rlrec.read_recipe(config), given)
    if "start_from" in given:
        given.setdefault("env", None)
    for name, usage in (("env", "an environment, as in CartPole-v1"), ("output", "-o OUT")):
        if name not in given:
            raise UsageError(f"Give {usage}. `rlrec collect --help` lists the options.")
    return summary_of(rlrec.collect(**given, progress=progress))


def _override_recipe(recipe: Keywords, given: Keywords) -> Keywords:
    """Returns a recipe file's arguments, with those `given` on the command line laid over them.

    A flag also clears the settings that it conflicts with. A K=V flag replaces only its own key.
    """
    if given.keys() & {"episodes", "steps"}:
        given = {"episodes": None, "steps": None} | given
    if given.keys() & {"task", "task_from"}:
        given = {"task": None, "task_from": None} | given
    if "policy" in given:
        given = {"weights": None, "vecnormalize": None} | given
    pairs = [name for name in given if flags.COLLECT_OPTIONS[name].kind in (PAIRS, SWEEP)]
    return recipe | given | {name: recipe.get(name, {}) | given[name] for name in pairs}


@click.command(
    cls=Command,
    examples={
        "Add frames to a dataset of states": (
            "rlrec replay best.h5 --pixels --pixel-size 64x64 -o frames.zarr"
        ),
        "Record the same episodes through a wrapper": (
            "rlrec replay best.h5 --wrapper gymnasium.wrappers:TimeAwareObservation -o timed.h5"
        ),
    },
    groups={
        "What to add": (
            "--pixels --camera --depth --pixel-size --fast-frames --sim-state --wrapper --filter"
        ),
        "Output": "--output --compression --overwrite --resume",
        "Running": "--workers --trust-code --env-arg --allow-incomplete --drop-transforms",
    },
)
@flags.inputs
@flags.output
@flags.of_collect(*REPLAY_CHANGES, "filters", "workers", "resume")
@flags.trust_code
@click.option(
    "--drop-transforms",
    is_flag=True,
    help="Store the environment's own values in columns that `rlrec transform` had changed.",
)
@flags.allow_incomplete
@flags.credentials
@printed_as(written_text)
def replay(**options: Any) -> DatasetSummary:
    """Record a dataset's episodes again, with other cameras or wrappers.

    Each episode is run from its stored seed and actions. The command stops if the environment does
    not give the stored observations, rewards and end flags.
    """
    return summary_of(rlrec.replay(**flags.parse(options, "workers", "env_args")))


def _envs_text(found: EnvList) -> str:
    """Formats the result of `envs` for a terminal."""
    envs = [
        (each["id"], "--policy heuristic" if each["heuristic"] else "") for each in found["envs"]
    ]
    sections = [table(envs) or "No environment that is installed matches."]
    if missing := found["missing"]:
        rows = [(each["family"], each["example"], each["install"]) for each in missing]
        sections.append(table([("not installed", "such as", "to install it"), *rows]))
    return "\n\n".join(sections)


@click.command(
    cls=Command,
    examples={
        "List every installed environment": "rlrec envs",
        "Find an id": "rlrec envs pendulum",
        "See what to install for Atari": "rlrec envs atari",
    },
)
@click.argument("pattern", default="")
@printed_as(_envs_text)
def envs(pattern: str, progress: Progress) -> EnvList:
    """List the environments that can be recorded here.

    The list marks those that have a built-in policy, and says how to install the well-known
    families that are missing. PATTERN is a glob, or a part of an id or of a family's name. It
    ignores case.
    """
    return rlrec.list_envs(pattern)
