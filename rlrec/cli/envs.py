"""`rlrec envs`."""

import click

import rlrec
from rlrec.base.types import Progress
from rlrec.cli.command import command
from rlrec.cli.help import Command
from rlrec.cli.text import table
from rlrec.commands.results import EnvList

_EXAMPLES = {
    "List all that are installed": "rlrec envs",
    "Find an id": "rlrec envs pendulum",
    "See what a family needs": "rlrec envs atari",
}


def _render(found: EnvList) -> str:
    envs = [(each["id"], "--policy heuristic" * each["heuristic"]) for each in found["envs"]]
    sections = [table(envs) or "No environment that is installed matches."]
    if missing := found["missing"]:
        rows = [(each["family"], each["example"], each["install"]) for each in missing]
        sections.append(table([("not installed", "such as", "to install it"), *rows]))
    return "\n\n".join(sections)


@click.command(cls=Command, examples=_EXAMPLES)
@click.argument("pattern", default="")
@command(_render)
def envs(pattern: str, progress: Progress) -> EnvList:
    """List the environments that can be recorded here.

    It marks those that have a built-in policy, and says how to install the well-known families that
    are missing. PATTERN is a part of an id or of a family's name, or a glob, in any case.
    """
    return rlrec.list_envs(pattern)
